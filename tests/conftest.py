import functools
import itertools
import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def reference_data():
    """The directory of real inputs and expected values, which is not part of the repository."""
    directory = os.environ.get("MEMSPAN_TEST_DATA")
    if not directory:
        pytest.skip("set MEMSPAN_TEST_DATA to the directory of reference data")
    return Path(directory)


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    os.environ["MEMSPAN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    from tests.tiny_models import save_llama

    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def tiny_rwkv(tmp_path_factory):
    import torch

    from tests.tiny_models import make_rwkv7_weights

    path = tmp_path_factory.mktemp("rwkv") / "tiny.pth"
    torch.save(make_rwkv7_weights(), path)
    return path


@pytest.fixture
def run_sweep(tmp_path):
    """A function that runs a sweep in `out`, by default a new directory, and returns its rows."""
    import memspan

    directories = (tmp_path / f"run-{index}" for index in itertools.count())
    return lambda out=None, **sweep_settings: memspan.run(
        out=out or next(directories), progress=False, **sweep_settings
    ).rows()


@pytest.fixture
def recorded_prompts():
    """The prompts that scripted models answer during the test."""
    from tests.scripted import RECORDED_PROMPTS

    RECORDED_PROMPTS.clear()
    return RECORDED_PROMPTS


@pytest.fixture
def longmemeval(tmp_path):
    from tests.samples import make_longmemeval_records, write_json

    return write_json(tmp_path / "longmemeval.json", make_longmemeval_records())


@pytest.fixture
def run_cli(capsys, monkeypatch, tmp_path):
    """A function that runs a command in this process, and returns its exit status, stdout and stderr."""
    from memspan.cli import main

    monkeypatch.chdir(tmp_path)

    def run_command(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run_command


@pytest.fixture
def server(monkeypatch):
    from tests.fake_server import FakeServer

    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("memspan.backbones.openai.connection._INITIAL_BACKOFF_SECONDS", 0.01)
    with FakeServer() as fake_server:
        yield fake_server


@functools.cache
def is_hub_reachable():
    from memspan import InputError
    from memspan.files import download_hub_file

    try:
        return bool(download_hub_file("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json"))
    except InputError:
        return False


def pytest_runtest_setup(item):
    if item.get_closest_marker("hub") and not is_hub_reachable():
        pytest.skip("Hugging Face cannot be reached")


@pytest.fixture
def skip_reports(monkeypatch):
    for command in ("run", "drop", "judge"):
        monkeypatch.setattr(f"memspan.cli.{command}.write_report", lambda _: None)
