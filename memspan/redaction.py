"""Detects secrets in text, by their syntax and by the values of the environment's credential variables."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

REDACTED = "REDACTED"

_MAX_WORD_LENGTH = 15  # a longer run of letters and digits is assumed to be random
_CREDENTIAL_VARIABLE = re.compile(r"(?:KEY|TOKEN|SECRET|PASSWORD|PASSWD)S?\d*(?:_|$)", re.IGNORECASE)
_VARIABLE_NAME = re.compile(rf"(?!\d)(?!.*[^\W_]{{{_MAX_WORD_LENGTH + 1}}})\w*", re.ASCII)
_NOT_AT_NEXT_OPTION = r"(?!,\s*[\w-]{1,64}\s*=|\]+(?!\w))"
_URL_CHARACTER = rf"(?:{_NOT_AT_NEXT_OPTION}[^\s'\"])"
_VALUE = rf"(?P<secret>\[[^\]\n]{{0,512}}\]|(?:{_NOT_AT_NEXT_OPTION}.)+)"
_NAME_PREFIX = r"(?<![A-Za-z0-9])"
_WORD_VALUE = rf"[ \t]*=[ \t]*(?P<secret>{_URL_CHARACTER}+)"

_registered_variables: set[str] = set()


def _is_random_string(value: str) -> bool:
    """Return false for short values, lower-case words, absolute paths, and markup such as `</s>`."""
    is_word_sequence = re.fullmatch(rf"[a-z]{{1,{_MAX_WORD_LENGTH}}}(?:[_.][a-z]{{1,{_MAX_WORD_LENGTH}}})*\.*", value)
    return len(value) >= 7 and not is_word_sequence and value[0].isalnum()


def _is_pasted_key(value: str) -> bool:
    return value not in os.environ and not _VARIABLE_NAME.fullmatch(value.rstrip(".;:)"))


# Each pattern has a group `secret`, and a predicate on that group's text. Repetitions that can fail are bounded, so
# that the time is linear in the text's length.
_SYNTAX_RULES: list[tuple[re.Pattern[str], Callable[[str], bool]]] = [
    (re.compile(pattern, re.IGNORECASE), is_secret)
    for pattern, is_secret in (
        # URL userinfo; a password may contain a slash, and the scheme may be missing before HOST:PORT.
        (rf"://(?P<secret>(?:[^/\s:]{{0,256}}:(?!\d+/){_URL_CHARACTER}{{0,512}}|[^/\s,]{{1,512}}))@", bool),
        (r"(?<![\w.-])(?P<secret>[\w.-]{1,64}:[^\s/@,=]{1,256})@[\w.-]{1,256}:\d+\b", bool),
        (r"(?:url|address|host)[ =]+(?P<secret>[\w.-]{1,64}:[^\s/@,]{1,256})@", bool),
        # A URL path segment with a long run of mixed letters and digits.
        (r"://[^\s,'\"]{1,256}?/(?P<secret>(?=[a-z]{0,64}\d)(?=\d{0,64}[a-z])[a-z\d]{24,256})(?=/v\d)", bool),
        # URL query and fragment.
        (rf"(?:://|url=)(?:(?![?#]|://){_URL_CHARACTER}){{1,512}}[?#](?P<secret>{_URL_CHARACTER}+)", bool),
        (
            rf"{_NAME_PREFIX}(?:(?:api|access|secret|private)[_-]?key|(?:access|api|auth|bearer|hf|hub)[_-]?token"
            rf"|(?<![_-])token|passw(?:or)?d|secret|authori[sz]ation|bearer)[ \t]*=[ \t]*{_VALUE}",
            bool,
        ),
        # These names also have harmless uses, such as `sort_key=date` and `stop_token=</s>`.
        (rf"{_NAME_PREFIX}(?:key|token|auth|pass|pwd|credentials?){_WORD_VALUE}", _is_random_string),
        (rf"key[_-]env{_WORD_VALUE}", _is_pasted_key),
        (r"\bbearer (?P<secret>[\w.~+/=-]+)", _is_random_string),
        # The key formats of OpenAI, Anthropic, OpenRouter, Hugging Face, Groq, xAI and Google.
        (r"(?<![\w-])(?P<secret>(?:sk-|hf_|gsk_|xai-|AIza)(?=[\w-]{0,64}[^\W_]{16})[\w-]+)", bool),
    )
]


def register_key_variable(name: str) -> None:
    """Treat the value of the environment variable `name` as a secret, whatever the name is."""
    _registered_variables.add(name)


def get_secret_values() -> list[str]:
    """Return the credential variables' values, longest first, without paths and placeholders such as `ollama`."""
    values = {
        os.environ[name].strip()
        for name in os.environ
        if name in _registered_variables or _CREDENTIAL_VARIABLE.search(name)
    }
    secret_values = [
        value
        for value in values
        if (len(value) > _MAX_WORD_LENGTH or (len(value) >= 8 and any(map(str.isdigit, value))))
        and not os.path.exists(value)  # noqa: PTH110 - Path.exists raises for an overlong name before Python 3.14
    ]
    return sorted(secret_values, key=len, reverse=True)


def redact_values(text: str, secret_values: Sequence[str]) -> str:
    """Replace only exact values. This suits model output, which the syntax rules could alter."""
    for value in secret_values:
        text = text.replace(value, REDACTED)
    return text


def redact_secrets(text: str) -> str:
    """Redact a spec, a setting or an error message. Redacting twice changes nothing more."""
    text = redact_values(text, get_secret_values())
    for pattern, is_secret in _SYNTAX_RULES:
        text = pattern.sub(partial(_redact_match, is_secret), text)
    return text


def _redact_match(is_secret: Callable[[str], bool], match: re.Match[str]) -> str:
    if not is_secret(match["secret"]):
        return match[0]
    return (
        match.string[match.start() : match.start("secret")] + REDACTED + match.string[match.end("secret") : match.end()]
    )


def contains_secret(text: str) -> bool:
    return redact_secrets(text) != text


def redact_record(record: Any, key: str = "") -> Any:
    """Redact every string of a JSON value. In a component's `options`, the name can mark a value as a secret."""
    if isinstance(record, str):
        return redact_secrets(record)
    if isinstance(record, list | tuple):
        return [redact_record(value) for value in record]
    if not isinstance(record, Mapping):
        return record
    return {
        name: REDACTED
        if key == "options" and isinstance(value, str) and contains_secret(f"{name}={value}")
        else redact_record(value, name)
        for name, value in record.items()
    }
