"""The failures that memspan explains to its user instead of showing a traceback."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING

from memspan.redaction import contains_secret, redact_secrets

if TYPE_CHECKING:
    from pydantic import ValidationError

_PYTHON_3_14_PACKAGES = ("ray", "vllm")


class MemspanError(Exception):
    """Ends a command with one message. Whatever was committed before it stays valid."""

    exit_status = 1

    def __str__(self) -> str:
        return redact_secrets(super().__str__())


class InputError(MemspanError):
    """Bad usage or input: a wrong spec, a missing file, an unreachable model."""

    exit_status = 2


class CallFailed(Exception):
    """A model call that a memory depends on failed, so its answers are errors rather than wrong."""


def refuse_secret(description: str, text: str) -> None:
    """Raise InputError if `text`, which is about to be stored or printed, contains a secret."""
    if contains_secret(text):
        raise InputError(
            f"{description} contains a key or password, or a URL with credentials, a query or a fragment. Settings "
            "are stored and printed, so put a secret in an environment variable, and give only that variable's name, "
            "as in api_key_env=NAME"
        )


def require_extra(name: str, needed_by: str) -> None:
    """Each of these extras is one package of the same name."""
    if find_spec(name) is not None:
        return
    # Not `memspan[NAME]`: where memspan is not installed, pip would fetch whatever has that name.
    advice = f'pip install {name} (or ".[{name}]" in memspan\'s checkout)'
    if name in _PYTHON_3_14_PACKAGES and sys.version_info >= (3, 15):
        advice = f"it has no release for this Python, so install memspan under Python 3.14, and there run {advice}"
    raise InputError(f"{needed_by} needs {name}: {advice}")


def summarise_exception(error: BaseException) -> str:
    """Return the first line of an exception's message, redacted, at most 300 characters."""
    lines = redact_secrets(str(error)).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def summarise_validation_error(error: "ValidationError") -> tuple[str, str]:
    """Return the dotted field path and the reason of pydantic's first error."""
    details = error.errors()[0]
    return ".".join(map(str, details["loc"])), details["msg"].removeprefix("Value error, ")
