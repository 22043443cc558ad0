"""Finds the stored parts that a name or a spec denotes."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from memspan.errors import InputError
from memspan.specs import Spec, parse_size, parse_spec
from memspan.specs.grammar import normalise_kind, split_list
from memspan.specs.size_lists import split_sizes
from memspan.store.schema import Part, remove_label_number


def select_parts(parts: Sequence[Part], name: str) -> list[Part]:
    """Return the parts that `name` denotes, by the first rule that finds any.

    The rules are: the exact spec or `label=`; the same spec in another spelling; and its kind with some of its options.
    """
    if exact_parts := [part for part in parts if name in (part.label, part.custom_name)]:
        return exact_parts
    try:
        spec = parse_spec(name)
    except InputError:
        return []
    return [part for part in parts if is_same_spec(part, spec)] or [part for part in parts if _has_options(part, spec)]


def is_same_spec(part: Part, spec: Spec) -> bool:
    """Return whether `spec` is a spelling of `part`, or of another version of it."""
    target_and_option_names = spec.target, dict(spec.options).keys()
    return _has_options(part, spec) and any(
        (spelling.target, dict(spelling.options).keys()) == target_and_option_names
        for spelling in _list_spellings(part)
    )


def _list_spellings(part: Part) -> list[Spec]:
    specs = []
    for text in (remove_label_number(part.label), part.detail.get("spec", "")):
        with suppress(InputError):  # a plug-in's label need not be a spec
            specs.append(parse_spec(text))
    return specs


def _has_options(part: Part, spec: Spec) -> bool:
    spellings = _list_spellings(part)
    kinds = {part.detail.get("kind"), *(spelling.kind for spelling in spellings)}
    if kinds.isdisjoint([spec.kind, normalise_kind(spec.kind)]):
        return False
    if spec.target and spec.target not in {spelling.target for spelling in spellings}:
        return False
    option_tables = [part.detail.get("options") or {}, *(dict(spelling.options) for spelling in spellings)]
    return all(
        _contains_value(text, [options[name] for options in option_tables if name in options])
        for name, text in spec.options
    )


def _contains_value(text: str, stored_values: Iterable[Any]) -> bool:
    """`text` is one value or a list of them."""
    items = [text, *split_list(text)]
    with suppress(ValueError):
        items += split_sizes(text)
    values = [value.get("spec") if isinstance(value, dict) else value for value in stored_values]
    return not set(map(_normalise_value, items)).isdisjoint(map(_normalise_value, values))


def _normalise_value(value: Any) -> float | str:
    for parse_number in (float, parse_size):
        with suppress(ValueError):
            return parse_number(str(value))
    return str(value).casefold()
