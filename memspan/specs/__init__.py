"""Specs such as `truncate,window=1k`: their grammar, their options, and the classes that they name."""

from memspan.specs.component import REQUIRED, Component, option
from memspan.specs.grammar import Spec, parse_spec
from memspan.specs.registry import Builder
from memspan.specs.settings import validate_settings
from memspan.specs.sizes import Size, format_size, parse_size

__all__ = [
    "REQUIRED",
    "Builder",
    "Component",
    "Size",
    "Spec",
    "format_size",
    "option",
    "parse_size",
    "parse_spec",
    "validate_settings",
]
