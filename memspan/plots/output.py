"""Writes a report's files."""

from collections.abc import Mapping
from pathlib import Path

from memspan.errors import InputError
from memspan.files import write_atomically

_MANIFEST_NAME = ".report-files"


def write_files(output_directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` (relative path to content) to `output_directory`, and delete the last report's stale files."""
    manifest_path = output_directory / _MANIFEST_NAME
    try:
        previous_names = (
            set(manifest_path.read_text(errors="replace").splitlines()) if manifest_path.is_file() else set()
        )
        for path in (*output_directory.glob("figures/*"), *output_directory.glob("tables/*")):
            if (name := path.relative_to(output_directory).as_posix()) in previous_names and name not in files:
                path.unlink(missing_ok=True)
        for name, content in {_MANIFEST_NAME: "\n".join(files).encode(), **files}.items():
            with write_atomically(output_directory / name) as temporary_path:  # readers never see a partial file
                temporary_path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write the report to {output_directory}: {error}") from error
