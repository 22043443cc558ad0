"""Explicit schemas for stored JSON records, so that renaming an attribute never changes a stored key."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

_VERSION_KEY = "v"  # absent in version 1


@dataclass(frozen=True)
class RecordSchema[Value]:
    """`attributes` maps each stored key to an attribute. A key that an older record lacks takes its default."""

    value_type: Callable[..., Value]
    version: int
    attributes: Mapping[str, str]

    def encode_record(self, value: Value) -> dict[str, Any]:
        record = {key: getattr(value, attribute) for key, attribute in self.attributes.items()}
        return record if self.version == 1 else {_VERSION_KEY: self.version, **record}

    def decode_record(self, record: Mapping[str, Any]) -> Value:
        arguments: dict[str, Any] = {
            attribute: tuple(record[key]) if isinstance(record[key], list) else record[key]
            for key, attribute in self.attributes.items()
            if key in record
        }
        return self.value_type(**arguments)
