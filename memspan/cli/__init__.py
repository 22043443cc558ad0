"""The command line. Commands import their dependencies lazily, so that `--help` starts quickly."""

import io
import os
import sys
import traceback
from collections.abc import Sequence
from typing import NoReturn

import typer

from memspan.cli import drop, export, judge, kinds, report, retrieve, run, show, train
from memspan.cli.output import print_stderr
from memspan.errors import MemspanError, refuse_secret

app = typer.Typer(
    help="How much of a long history does each kind of memory keep, and at what cost?",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("run")(run.run_sweep)
app.command("report")(report.run_report_command)
app.command("show")(show.show_run)
app.command("drop")(drop.drop_answers)
app.command("export")(export.export_run)
app.command("judge")(judge.judge_answers)
app.command("retrieve")(retrieve.evaluate_retriever)
app.command("train")(train.run_train_command)
app.command("list")(kinds.list_kinds)


def main(arguments: Sequence[str] | None = None) -> None:
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # suppress huggingface_hub's retry warnings
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # as on standard error: the locale may be ASCII
    try:
        _run_command(sys.argv[1:] if arguments is None else arguments)
    except MemspanError as error:
        _exit_with_message(f"memspan: {error}", error.exit_status)
    except BrokenPipeError:  # the reader has finished, as `head` does
        _exit_with_message("", 1)
    except OSError as error:
        if error.strerror is None:  # not raised by a system call
            _exit_with_message(traceback.format_exc(), 1)
        _exit_with_message(f"memspan: {error.filename or 'input or output failed'}: {error.strerror}", 1)
    except Exception:  # a bug in memspan or in a plug-in, whose message can contain a key
        _exit_with_message(traceback.format_exc(), 1)


def _run_command(arguments: Sequence[str]) -> None:
    for argument in arguments:  # before parsing, because usage errors quote arguments
        refuse_secret("an argument", argument)
    try:
        app(args=arguments, prog_name="memspan")
    finally:
        sys.stdout.flush()  # raises any write error here rather than at interpreter shutdown


def _exit_with_message(message: str, exit_status: int) -> NoReturn:
    try:
        sys.stdout.flush()
    except OSError:  # discard the buffered output, which the interpreter would try to write again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if message:
        print_stderr(message.rstrip())
    sys.exit(exit_status)
