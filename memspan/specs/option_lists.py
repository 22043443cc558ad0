"""Expands a spec whose options hold lists, such as `truncate,window=256,1k`, into one spec for each combination."""

import math
import re
from collections.abc import Iterator
from dataclasses import Field, replace
from enum import Enum
from itertools import product
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from memspan.errors import InputError
from memspan.specs.grammar import Spec, split_list
from memspan.specs.kinds import get_kinds
from memspan.specs.registry import Builder
from memspan.specs.size_lists import split_sizes

MAX_COMBINATIONS = 10_000
_DECIMAL_COMMA = re.compile(r"0,\d+")


def expand_option_lists(builder: Builder, role: str, text: str) -> list[str]:
    """Return `[text]` if it has no list. The last option varies fastest."""
    if "=" not in text:
        return [text]
    spec, component_type = builder.find_class(role, text)
    option_fields, types = component_type.get_options(), get_type_hints(component_type)
    value_lists = [
        _list_values(builder, spec, option_fields[name], types[name], value) if name in option_fields else [value]
        for name, value in spec.options
    ]
    if value_lists == [[value] for _, value in spec.options]:
        return [text]
    if (combination_count := math.prod(map(len, value_lists))) > MAX_COMBINATIONS:
        raise InputError(f"{spec.kind} has {combination_count:,} combinations, and the limit is {MAX_COMBINATIONS:,}")
    names = [name for name, _ in spec.options]
    return [str(replace(spec, options=tuple(zip(names, values, strict=True)))) for values in product(*value_lists)]


def _list_values(builder: Builder, spec: Spec, option_field: Field[Any], annotation: Any, text: str) -> list[str]:
    if nested_role := option_field.metadata.get("names"):
        items = _split_specs(nested_role, text)
        return [value for item in items for value in expand_option_lists(builder, nested_role, item)]
    value_types = set(_iter_value_types(annotation))
    if not ("," in text or ".." in text) or not value_types <= {int, float, Enum}:
        return [text]
    prefix = f"{spec.kind}: {option_field.name}={text}"
    if float in value_types and _DECIMAL_COMMA.fullmatch(text):
        raise InputError(f"{prefix} can be a decimal or a list: write {text.replace(',', '.')}, or '0, {text[2:]}'")
    try:
        values = split_sizes(text) if value_types != {Enum} else split_list(text)
    except ValueError as error:
        raise InputError(f"{prefix}: {error}") from None
    if len(values) > 1 and not option_field.metadata.get("identity", True):
        raise InputError(
            f"{prefix} is a list, but this option takes one value: its values would be stored as one arm"
            + ". Write a decimal with a point" * (float in value_types)
        )
    return list(dict.fromkeys(values)) or [text]


def _split_specs(role: str, text: str) -> list[str]:
    """Commas separate specs only if every item starts with a kind, because a path may contain commas too."""
    items, kinds = split_list(text), {*get_kinds(role), "none"}
    is_list = len(items) > 1 and all(re.split("[:,]", item)[0].lower() in kinds for item in items)
    return list(dict.fromkeys(items)) if is_list else [text]


def _iter_value_types(annotation: Any) -> Iterator[Any]:
    """Yield the members of a union other than None. Every type with a fixed set of values is reported as Enum."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType, Annotated):
        for member in get_args(annotation)[: 1 if origin is Annotated else None]:
            yield from _iter_value_types(member)
    elif origin is Literal or annotation is bool or (isinstance(annotation, type) and issubclass(annotation, Enum)):
        yield Enum
    elif annotation is not NoneType:
        yield annotation
