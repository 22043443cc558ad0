"""Finding an interpreter, and the advice given for a missing extra."""

import subprocess
import sys
from pathlib import Path

import pytest

from memspan.errors import InputError, require_extra

FIND_PYTHON = Path(__file__).parents[1] / "scripts" / "find-python"
VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"


@pytest.mark.parametrize("location", [f"bin/python{VERSION}", "bin/python3", f".pyenv/versions/{VERSION}.1/bin/python"])
def test_find_python_skips_broken_interpreters(location, tmp_path):
    (tmp_path / location).parent.mkdir(parents=True)
    (tmp_path / location).symlink_to(Path(sys.executable).resolve())
    (tmp_path / "bin").mkdir(exist_ok=True)
    (tmp_path / "bin/python").write_text("#!/bin/sh\nexit 127\n")
    (tmp_path / "bin/python").chmod(0o755)
    environment = {"PATH": str(tmp_path / "bin"), "HOME": str(tmp_path)}
    output = subprocess.check_output([FIND_PYTHON, "3.99", VERSION], env=environment, text=True)
    assert output.strip() == str(tmp_path / location)


def test_find_python_says_in_one_line_what_to_install(tmp_path):
    environment = {"PATH": str(tmp_path), "HOME": str(tmp_path)}
    process = subprocess.run([FIND_PYTHON, "3.14"], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr.count("\n")) == (1, "", 1)
    assert "Python 3.14" in process.stderr


@pytest.mark.parametrize(
    ("version", "name", "needs_older_python"),
    [(14, "vllm", False), (15, "vllm", True), (15, "ray", True), (15, "accelerate", False)],
)
def test_missing_extra_advice_depends_on_the_python_version(version, name, needs_older_python, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with monkeypatch.context() as patch, pytest.raises(InputError, match=f"pip install {name}") as error:
        patch.setattr(sys, "version_info", (3, version, 0))
        require_extra(name, "this option")
    assert ("Python 3.14" in str(error.value)) == needs_older_python
