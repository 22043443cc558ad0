"""A real local Ray instance, in a network namespace with only the loopback interface."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import memspan
from tests.scripted import PerfectBackbone
from tests.sweep.test_resume import REPOSITORY_ROOT, STRATEGIES, drop_timing_columns

NETWORK_ISOLATION_COMMAND = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SETTINGS = {
    "task": "needle",
    "strategy": STRATEGIES,
    "model": f"{__name__}:CrashingBackbone",
    "lengths": "512,2k",
    "streams": 4,
}


class CrashingBackbone(PerfectBackbone):
    """Logs each call, and kills its own process once, in the middle of an episode's summaries."""

    def generate(self, prompts):
        if log_directory := os.environ.get("CALL_LOG"):
            log_path, crash_marker = Path(log_directory, "calls"), Path(log_directory, "crashed")
            if (
                "running summary" in prompts[0].text
                and log_path.read_text().count("summary") >= 12
                and not crash_marker.exists()
            ):
                crash_marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            with log_path.open("a") as file:
                file.writelines(
                    f"{os.getpid()} {'summary' * ('running summary' in prompt.text)}\n" for prompt in prompts
                )
        return super().generate(prompts)


def test_ray_matches_local_rows_and_repeats_no_call_after_worker_is_killed(run_sweep, recorded_prompts, tmp_path):
    pytest.importorskip("ray")
    if (
        not shutil.which("unshare")
        or subprocess.run([*NETWORK_ISOLATION_COMMAND, "true"], capture_output=True).returncode
    ):
        pytest.skip("needs unshare and ip, to keep Ray on loopback")
    (tmp_path / "calls").touch()
    script = f"import memspan; memspan.run(out={str(tmp_path / 'ray')!r}, executor='ray', workers=2, **{SETTINGS!r})"
    environment = os.environ | {"CALL_LOG": str(tmp_path), "PYTHONPATH": str(REPOSITORY_ROOT)}
    environment["RAY_ADDRESS"] = "127.0.0.1:1"  # a cluster that the run must not try to join
    process = subprocess.run(
        [*NETWORK_ISOLATION_COMMAND, sys.executable, "-c", script],
        env=environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert drop_timing_columns(memspan.load(tmp_path / "ray").rows()) == drop_timing_columns(run_sweep(**SETTINGS))
    calls = (tmp_path / "calls").read_text().splitlines()
    assert (tmp_path / "crashed").exists()
    assert len({call.split()[0] for call in calls}) >= 2
    assert sum("summary" in call for call in calls) == sum(
        "running summary" in prompt.text for prompt in recorded_prompts
    )
