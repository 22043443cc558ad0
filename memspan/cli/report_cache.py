"""Remembers what a report was drawn from, so that a command with nothing new to draw imports no plotting library."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from memspan.store import RunReader

_CACHE_NAME = ".report-cache"
_SOURCE_DIRECTORIES = [Path(__file__).parents[1] / name for name in ("plots", "store")]


class ReportCache:
    """Create it before the report is loaded, so that an answer stored in between invalidates it."""

    def __init__(self, directories: Sequence[Path], output_directory: Path, options: Mapping[str, Any]) -> None:
        self._output_directory, self._path = output_directory, output_directory / _CACHE_NAME
        inputs: list[Any] = [sorted(options.items())]
        for directory in directories:
            with RunReader(directory, options.get("judge")) as reader:
                inputs.append((str(directory), directory.resolve().name, reader.compute_content_digest()))
        sources = (
            path for directory in _SOURCE_DIRECTORIES for path in directory.rglob("*.*") if path.suffix != ".pyc"
        )
        self._input_digest = hashlib.sha256(repr([inputs, _list_file_versions(sources)]).encode()).hexdigest()

    def load_summary(self) -> dict[str, Any] | None:
        """Return None unless the inputs and every output file are as they were when the summary was saved."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads(self._path.read_bytes())
            if record["inputs"] == self._input_digest and record["outputs"] == self._list_output_versions():
                return record["summary"]
        return None

    def save_summary(self, summary: Mapping[str, Any]) -> None:
        record = {"inputs": self._input_digest, "outputs": self._list_output_versions(), "summary": summary}
        self._path.write_text(json.dumps(record), encoding="utf-8")

    def _list_output_versions(self) -> list[list[Any]]:
        patterns = ("report.html", "figures/*", "tables/*")
        return _list_file_versions(path for pattern in patterns for path in self._output_directory.glob(pattern))


def _list_file_versions(paths: Iterable[Path]) -> list[list[Any]]:
    return [[path.name, (status := path.stat()).st_size, status.st_mtime_ns] for path in sorted(paths)]
