"""Command output. Results go to standard output, and all other messages to standard error."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TextIO

import typer

from memspan.errors import InputError
from memspan.files import write_atomically
from memspan.redaction import redact_secrets

_MAX_PRINTED_ERRORS = 3
_SIGINT_EXIT_STATUS = 130
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def print_stderr(message: str) -> None:
    print(redact_secrets(message), file=sys.stderr)


def escape_control_characters(text: str) -> str:
    """Stored text can come from a model or a data file, and must not control the terminal."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]], title: str | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(
        *(Column(Text(name), overflow="fold") for name in columns),
        box=box.SIMPLE_HEAD,
        pad_edge=False,
        collapse_padding=True,
    )
    for row in rows:
        table.add_row(*(Text(escape_control_characters(str(cell))) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 160, highlight=False)
    if title:
        console.print(Text(title, "bold"))
    console.print(table)


def exit_if_errors(errors: Sequence[str]) -> None:
    if errors:
        print_stderr(f"{len(errors):,} failed and are not scored. Repeat the command to retry them.")
        for message, count in Counter(errors).most_common(_MAX_PRINTED_ERRORS):
            print_stderr(f"  {count:,} x {message}")
        raise typer.Exit(1)


def get_journal_path(output_path: Path) -> Path:
    """Returns the journal path for a command without a run directory, so that a rerun repeats no model call."""
    return output_path.with_name(f"{output_path.name}.journal")


@contextmanager
def exit_on_interrupt() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        print_stderr("\nmemspan: interrupted. Completed work is saved; repeat the same command to resume.")
        sys.stderr.flush()
        os._exit(_SIGINT_EXIT_STATUS)  # sys.exit would wait for every in-flight request


@contextmanager
def open_output(path: Path | None) -> Iterator[TextIO]:
    """Yields standard output if `path` is None, and otherwise a file that atomically replaces `path`."""
    if path is None:
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
        yield sys.stdout
        return
    if path.suffix == ".sqlite":
        raise InputError(f"{path} would overwrite a run store; choose another output path")
    is_device = path.exists() and not path.is_file()
    path_context = nullcontext(path) if is_device else write_atomically(path.resolve())
    try:
        with path_context as temporary_path, temporary_path.open("w", encoding="utf-8", newline="") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
