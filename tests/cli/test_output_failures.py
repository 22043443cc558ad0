"""Full disks, closed pipes and ASCII locales end a command with a true message, never a traceback."""

import errno
import io
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

import memspan
from tests.scripted import CONSTANT_MODEL, PERFECT_MODEL

ASCII_LOCALE = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    memspan.run(task="needle", strategy="full", model=PERFECT_MODEL, lengths=256, out=directory, progress=False)
    return directory


def run_process(*arguments, environment=(), stdout=subprocess.PIPE, **options):
    """Return the exit status and standard error of a command whose standard output is buffered."""
    process = subprocess.run(
        [sys.executable, "-m", "memspan", *arguments],
        env=os.environ | {"PYTHONUNBUFFERED": ""} | dict(environment),
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        **options,
    )
    return process.returncode, process.stderr


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("is_long", [True, False], ids=["long", "short"])
def test_export_to_a_full_device_prints_one_message(tmp_path, run_cli, is_long):
    """A long export fails in `write`, and a short one in the final `flush`."""
    settings = {"lengths": 256, "streams": 100 if is_long else 1, "questions": 4 if is_long else 1}
    memspan.run(task="needle", strategy="full", model=PERFECT_MODEL, **settings, out=tmp_path / "run", progress=False)
    output_size = len(run_cli("export", "run")[1])
    assert output_size > io.DEFAULT_BUFFER_SIZE if is_long else 0 < output_size < 4096
    with Path("/dev/full").open("w") as device:
        result = run_process("export", tmp_path / "run", stdout=device)
    assert result == (1, f"memspan: input or output failed: {os.strerror(errno.ENOSPC)}\n")


def test_export_to_a_closed_pipe_is_silent(run_directory):
    read_descriptor, write_descriptor = os.pipe()
    os.close(read_descriptor)
    with os.fdopen(write_descriptor, "w") as pipe:
        assert run_process("export", run_directory, stdout=pipe) == (1, "")


def test_report_under_a_file_size_limit_names_the_write_error(run_directory):
    status, stderr = run_process(
        "report", run_directory, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
    )
    assert (status > 0, os.strerror(errno.EFBIG) in stderr, "damaged" in stderr) == (True, True, False)
    assert "Traceback" not in stderr


def test_run_in_an_ascii_locale_keeps_non_ascii_labels(tmp_path):
    model = f"{CONSTANT_MODEL},reply=a,window=4k"
    (tmp_path / "café.txt").write_text("It rained all day. " * 400)
    task = f"needle,filler={tmp_path}/café.txt"
    arguments = ("--task", task, "--strategy", "none", "--model", model, "--lengths", "256", "--streams", "1")
    status, stderr = run_process("run", *arguments, "--out", tmp_path / "é", environment=ASCII_LOCALE)
    assert status == 0, stderr
    assert {row["task"] for row in memspan.load(tmp_path / "é").rows()} == {task}


def test_progress_prints_markup_and_emoji_codes_literally(capsys, tmp_path):
    strategy = "tests.cli.test_output_failures:LabelledStrategy,name=a:m:[bold]b[/bold]"
    memspan.run(task="needle", strategy=strategy, model=PERFECT_MODEL, lengths=256, streams=1, out=tmp_path)
    assert strategy in capsys.readouterr().err


class LabelledStrategy(memspan.TextMemory):
    name: str = ""

    def start(self):
        pass

    def write(self, session):
        pass

    def recall(self, question):
        return []

    def footprint(self):
        return memspan.Footprint()


PLUG_IN_WITH_OPEN_FILES = """
import atexit, pathlib, sys, types
from memspan.memory_strategies.controls import NoMemory

sys.modules["torch"] = types.ModuleType("torch")  # selects the fast exit
log = open("log.txt", "w")
log.write("buffered")
{last_statement}
atexit.register(pathlib.Path("handler.txt").touch)

class Logging(NoMemory):
    pass
"""


@pytest.mark.parametrize("last_statement", ["", "log.close()"])
def test_a_plug_ins_files_and_exit_handlers_survive_the_fast_exit(tmp_path, last_statement):
    (tmp_path / "plug_in.py").write_text(PLUG_IN_WITH_OPEN_FILES.format(last_statement=last_statement))
    arguments = ("--task", "needle", "--strategy", "plug_in:Logging", "--model", "none", "--dry-run")
    assert run_process("run", *arguments, cwd=tmp_path) == (0, "")
    assert ((tmp_path / "log.txt").read_text(), (tmp_path / "handler.txt").exists()) == ("buffered", True)
