"""The entry point of a process that runs one command."""

import atexit
import gc
import io
import logging
import os
import sys
from collections.abc import Sequence

from memspan.cli import main

_STDERR_DESCRIPTOR = 2


def run_process(arguments: Sequence[str] | None = None) -> None:
    """Like `main`, but skip the destruction of modules at exit, which takes two seconds once torch is loaded."""
    exit_status = None

    @atexit.register  # first, so that it runs after the handlers that the command registers
    def exit_without_teardown() -> None:
        if isinstance(exit_status, int) and "torch" in sys.modules and not _has_open_output_file():
            logging.shutdown()
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_status)

    try:
        main(arguments)
    except SystemExit as error:
        exit_status = error.code
        raise


def _has_open_output_file() -> bool:
    """Only the normal exit completes a file that a plug-in has left open."""
    files = (value for value in gc.get_objects() if type(value) is io.FileIO)
    return any(not file.closed and file.writable() and file.fileno() > _STDERR_DESCRIPTOR for file in files)
