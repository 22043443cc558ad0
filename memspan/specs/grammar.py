"""The one grammar for everything that a user names: `kind[:target][,key=value...]`."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass

from memspan.errors import InputError

MAX_SPEC_CHARACTERS = 4096
MAX_NESTING = 8
_KIND = re.compile(r"[A-Za-z_][\w.-]*")
_KIND_ALIASES = {"summarize": "summarise"}
LABEL_OPTION = "label"  # names a part in reports; every spec takes it
_NEXT_OPTION = re.compile(r",\s*([A-Za-z_][\w-]*)\s*=")


@dataclass(frozen=True)
class Spec:
    kind: str
    target: str = ""
    options: tuple[tuple[str, str], ...] = ()

    def __str__(self) -> str:
        head = f"{self.kind}:{_quote_value(self.target)}" if self.target else self.kind
        return ",".join([head, *(f"{key}={_quote_value(value)}" for key, value in self.options)])


def parse_spec(text: str) -> Spec:
    """Only a comma followed by `key=` starts an option, so a path may hold commas. `[...]` nests a spec."""
    if len(text) > MAX_SPEC_CHARACTERS:
        raise InputError(f"a spec may have {MAX_SPEC_CHARACTERS} characters, and one has {len(text):,}")
    head, *option_texts = _split_options(text.strip().removesuffix(","))
    kind, _, target = (part.strip() for part in head.partition(":"))
    if not _KIND.fullmatch(kind):
        hint = "; give several specs one by one, by repeating the option" if "," in kind else ""
        raise InputError(f"cannot read the spec '{text}': write kind[:target][,key=value...]{hint}")
    options: dict[str, str] = {}
    for option_text in option_texts:
        key, _, value = option_text.partition("=")
        key = key.strip().lower().replace("-", "_")
        if key in options:
            raise InputError(f"'{kind}' is given the option '{key}' twice")
        options[key] = _unwrap_value(value.strip())
    return Spec(kind, _unwrap_value(target), tuple(options.items()))


def normalise_kind(kind: str) -> str:
    return _KIND_ALIASES.get(kind.lower(), kind.lower())


def split_label(text: str) -> tuple[str, str | None]:
    """Return the spec `text` without its `label=`, and that option's value if it has one."""
    if LABEL_OPTION not in text.lower():
        return text, None
    pieces, label = _split_options(text.strip().removesuffix(",")), None
    for piece in pieces[1:]:
        key, _, value = piece.partition("=")
        if key.strip().lower() == LABEL_OPTION:
            if label is not None:
                raise InputError(f"'{text}' is given the option '{LABEL_OPTION}' twice")
            label = _unwrap_value(value.strip())
            pieces.remove(piece)
    return ",".join(pieces), label


def split_list(text: str) -> list[str]:
    """Split `text` at the commas outside brackets, and unwrap each item."""
    return [_unwrap_value(item.strip()) for item in _split_at(text, re.compile(",")) if item.strip()]


def format_unknown_name(category: str, name: str, known_names: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with the nearest one."""
    known_names = sorted(known_names)
    close_matches = difflib.get_close_matches(name.lower(), known_names, n=1, cutoff=0.5)
    hint = f" Did you mean '{close_matches[0]}'?" if close_matches else ""
    return f"unknown {category} '{name}'.{hint} Choose from: {', '.join(known_names) or 'nothing; it takes none'}."


def _split_options(text: str) -> list[str]:
    return _split_at(text, _NEXT_OPTION)


def _split_at(text: str, separator: re.Pattern[str]) -> list[str]:
    """Split `text` at each comma outside brackets at which `separator` matches."""
    pieces, start, depth = [], 0, 0
    for index, character in enumerate(text):
        depth += (character == "[") - (character == "]")
        if not 0 <= depth <= MAX_NESTING:
            break
        if character == "," and depth == 0 and separator.match(text, index):
            pieces.append(text[start:index])
            start = index + 1
    if depth:
        raise InputError(f"the brackets in '{text}' do not match, or nest more than {MAX_NESTING} deep")
    return [*pieces, text[start:]]


def _is_wrapped(value: str) -> bool:
    depth = 0
    for index, character in enumerate(value):
        depth += (character == "[") - (character == "]")
        if depth == 0:
            return 0 < index == len(value) - 1
    return False


def _unwrap_value(value: str) -> str:
    return value[1:-1].strip() if _is_wrapped(value) else value


def _quote_value(value: str) -> str:
    is_ambiguous = _NEXT_OPTION.search(value) or _is_wrapped(value) or value.endswith(",")
    return f"[{value}]" if is_ambiguous else value
