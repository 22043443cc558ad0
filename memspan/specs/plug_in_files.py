"""The files that a plug-in's options name, so that replacing its weights or data gives it a new identity."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

from memspan.errors import InputError
from memspan.files import compute_checksum, compute_digest

MAX_DIRECTORY_FILES = 100_000
# A plug-in writes to these, so their content changes during every run, and hashing it would prevent resuming.
_OUTPUT_OPTION = re.compile(
    r"(?:^|_)(?:log|out|output|cache|tmp|temp|scratch|trace|dump|record|call|count|counter)s?(?:file|dir|path)?(?:_|$)"
)


def compute_file_checksums(options: Mapping[str, Any]) -> dict[str, str]:
    """Return a checksum for each option whose value is the path of an existing file or directory."""
    checksums = {}
    for name, value in options.items():
        # Values such as "", "." and "/" are separators more often than paths.
        if isinstance(value, str | Path) and re.search(r"\w", str(value)) and not _OUTPUT_OPTION.search(name):
            path = os.path.expanduser(value)  # noqa: PTH111 - pathlib raises for text that is no valid path
            if os.path.isdir(path):  # noqa: PTH112
                checksums[name] = _compute_directory_checksum(name, Path(path))
            elif os.path.isfile(path) and not path.endswith(".log"):  # noqa: PTH113
                checksums[name] = compute_checksum(Path(path))
    return checksums


def _compute_directory_checksum(option_name: str, directory: Path) -> str:
    paths = list(islice(_iter_input_files(directory), MAX_DIRECTORY_FILES + 1))
    if len(paths) > MAX_DIRECTORY_FILES:
        raise InputError(
            f"{option_name}={directory} has more than {MAX_DIRECTORY_FILES:,} files to checksum; declare the option "
            "with identity=False, and return what identifies its content from fingerprint()"
        )
    return compute_digest({path.relative_to(directory).as_posix(): compute_checksum(path) for path in paths})


def _iter_input_files(directory: Path) -> Iterator[Path]:
    """Skip hidden entries, bytecode, logs and run directories."""
    for parent, directory_names, file_names in directory.walk():
        is_run_directory = "run.sqlite" in file_names
        directory_names[:] = [
            name for name in directory_names if not (is_run_directory or name.startswith((".", "__pycache__")))
        ]
        paths = (parent / name for name in file_names if not (is_run_directory or name.startswith(".")))
        yield from (path for path in paths if path.is_file() and path.suffix != ".log")
