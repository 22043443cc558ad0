"""Every strategy, task and command at input scales 1 and 10. The cost ratio should be at most 10."""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from memspan.specs.kinds import BUILT_IN
from perf.harness import INSTANT_MODEL_SPEC
from perf.timing import BenchmarkRunner, Row, time_call
from tests.samples import make_longmemeval_records, write_json
from tests.tiny_models import generate_small_talk

STRATEGIES = (
    *("full", "truncate,window=4k", "truncate,window=4k,keep=ends", "summarise", "none", "oracle"),
    *("rag", "rag,items=turn,reading=con-separate", "rag,expand=facts,time_aware=true"),
)
# `agent-loop` calls its model for every few tokens, so `features` times it at smaller sizes.
PROBES = [kind for kind, path in BUILT_IN["task"].items() if path.startswith("probes.") and kind != "agent-loop"]
# Prints the peak resident set size of a command, which runs as this script's only child.
_PEAK_MEMORY_SCRIPT = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "memspan", *sys.argv[1:]], check=True, capture_output=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
SettingsFactory = Callable[[int], dict[str, Any]]  # maps a scale factor to sweep settings


def iter_result_rows(bench: BenchmarkRunner) -> Iterator[Row]:
    for workload, make_settings in _iter_sweep_cases(bench.directory):
        base_seconds, scaled_seconds = (
            bench.time_sweep(**{"model": INSTANT_MODEL_SPEC, "streams": 1, "seed": scale} | make_settings(scale))[0]
            for scale in (1, 10)
        )
        yield format_growth_row(workload, base_seconds, scaled_seconds)
    for format_command in _iter_command_cases(bench.directory):
        commands = ([sys.executable, "-c", _PEAK_MEMORY_SCRIPT, *format_command(scale).split()] for scale in (1, 10))
        timed_runs = [
            time_call(partial(subprocess.run, arguments, check=True, capture_output=True)) for arguments in commands
        ]
        peak_memory = " and ".join(f"{int(process.stdout) / 1024:.0f}" for _, process in timed_runs)
        name = " ".join(
            argument
            for argument in format_command(1).split()
            if argument in ("--dry-run", format_command(1).split()[0])
        )
        yield format_growth_row(f"`memspan {name}`", timed_runs[0][0], timed_runs[1][0], f"{peak_memory} MiB")


def format_growth_row(workload: str, base_seconds: float, scaled_seconds: float, note: str = "") -> Row:
    return (
        f"{workload}, ten times the input",
        "itself",
        f"{base_seconds:.2f} s",
        f"{scaled_seconds:.2f} s",
        f"{scaled_seconds / base_seconds:.1f}x",
        note,
    )


def _iter_sweep_cases(directory: Path) -> Iterator[tuple[str, SettingsFactory]]:
    def make_length_settings(task: str, strategy: str, scale: int) -> dict[str, Any]:
        return {"task": task, "strategy": strategy, "lengths": [9_000 * scale * step for step in range(1, 11)]}

    yield from ((f"`{strategy}`", partial(make_length_settings, "needle", strategy)) for strategy in STRATEGIES)
    yield from ((f"`{probe}`", partial(make_length_settings, probe, "rag")) for probe in PROBES)
    rag_settings = {"task": "needle", "strategy": "rag"}
    yield (
        "`rag`, in checkpoints",
        lambda scale: rag_settings | {"lengths": list(range(900, 90_001 * scale, 900))[:1000]},
    )
    yield "`rag`, in questions", lambda scale: rag_settings | {"lengths": "700k", "questions": 500 * scale}
    yield "`rag`, in streams", lambda scale: rag_settings | {"lengths": 3000, "streams": 70 * scale}
    recurrent_settings = {"task": "needle", "strategy": "recurrent", "model": "twin:rwkv"}
    yield "`recurrent` on `twin:rwkv`", lambda scale: recurrent_settings | {"lengths": 30_000 * scale}
    for strategy in ("truncate,window=4k", "rag"):
        yield (
            f"`history` with `{strategy}`",
            lambda scale, strategy=strategy: {
                "task": f"history:{_write_chat_log(directory, 10_000 * scale)}",
                "strategy": strategy,
            },
        )


def _iter_command_cases(directory: Path) -> Iterator[Callable[[int], str]]:
    for scale in (1, 10):
        write_json(directory / f"{scale}.json", make_longmemeval_records(filler=50 * scale))
    run_command = f"run --task needle --strategy rag --model {INSTANT_MODEL_SPEC}"
    yield lambda scale: f"{run_command} --streams {100 * scale} --out {directory}/{scale}"
    yield lambda scale: f"{run_command} --streams {100 * scale} --dry-run"
    for command in ("report", "export", "judge"):
        yield lambda scale, command=command: f"{command} {directory}/{scale}"
    yield lambda scale: f"retrieve --task longmemeval:{directory}/{scale}.json"


def _write_chat_log(directory: Path, message_count: int) -> Path:
    """Writes `message_count` messages, with a question about an earlier message after every 100."""
    path = directory / f"log-{message_count}.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for index in range(message_count):
            text = f"{' '.join(generate_small_talk(2, str(index)))} Ticket {index} is closed."
            print(json.dumps({"role": ("user", "assistant")[index % 2], "content": text}), file=file)
            if index % 100 == 99:
                question_record = {
                    "question": f"What of ticket {index // 2}?",
                    "answer": "closed",
                    "quotes": f"Ticket {index // 2} is",
                }
                print(json.dumps(question_record), file=file)
    return path
