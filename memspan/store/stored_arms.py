"""The arms that the commands in a run directory have planned, whether or not they have answers yet."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from memspan.errors import InputError
from memspan.specs import parse_spec
from memspan.store.part_names import is_same_spec
from memspan.store.schema import ROLES, Part

ARMS_KEY = "arms"  # in an invocation's settings: its arms' records
DROPPED_KEY = "dropped"  # in those of `drop`, whose arms replace all earlier ones
SCOPE_KEYS = ("lengths", "facts", "streams", "questions", "limit", "seed")
SWEEP_KEYS = ("tokenizer", "keep_prompts", "loglik", "allow_invalid")  # a group cannot override these


@dataclass(frozen=True)
class StoredArm:
    specs: tuple[str, ...]  # of the task, the strategy and the model, without labels
    keys: tuple[str | None, ...]  # of the same parts; None if the store has none
    memory_budget: int
    settings: Mapping[str, Any]  # those of `SCOPE_KEYS` and `SWEEP_KEYS` that are set

    @classmethod
    def decode_record(cls, record: Mapping[str, Any]) -> "StoredArm":
        return cls(tuple(record["specs"]), tuple(record["keys"]), record["memory_budget"], record["settings"])

    def encode_record(self) -> dict[str, Any]:
        return {"specs": self.specs, "keys": self.keys, "memory_budget": self.memory_budget, "settings": self.settings}

    @property
    def checkpoint_key(self) -> str:
        return "facts" if "facts" in self.settings else "lengths"

    @property
    def lengths(self) -> Sequence[int]:
        """Empty if the task chooses them."""
        return self.settings.get(self.checkpoint_key, ())


def select_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: settings[key] for key in (*SCOPE_KEYS, *SWEEP_KEYS) if settings.get(key)}


def list_stored_arms(invocations: Iterable[Mapping[str, Any]], parts: Sequence[Part]) -> list[StoredArm]:
    """Return the arms in the order of their first command, without those that a later one contains."""
    current_keys = {part.format1_key: part.key for part in parts if part.format1_key}
    arms_by_identity = defaultdict[tuple[Any, ...], list[StoredArm]](list)
    for config in (invocation["config"] for invocation in invocations):
        if DROPPED_KEY in config:
            arms_by_identity.clear()
        for arm in map(StoredArm.decode_record, config[ARMS_KEY]) if ARMS_KEY in config else _infer_arms(config, parts):
            arm = replace(arm, keys=tuple(current_keys.get(key, key) if key else None for key in arm.keys))
            arms = arms_by_identity[
                arm.memory_budget, *(key or spec for key, spec in zip(arm.keys, arm.specs, strict=True))
            ]
            if not any(_contains_settings(other.settings, arm.settings) for other in arms):
                arms[:] = [*(other for other in arms if not _contains_settings(arm.settings, other.settings)), arm]
    return [arm for arms in arms_by_identity.values() for arm in arms]


def _infer_arms(config: Mapping[str, Any], parts: Sequence[Part]) -> Iterator[StoredArm]:
    """Store formats 1 to 3 have only a sweep's settings. Each of their specs denotes its newest part."""
    for overrides in config.get("group") or [{}]:
        checkpoint_reset = dict.fromkeys(("lengths", "facts")) if overrides.keys() & {"lengths", "facts"} else {}
        group = {**config, **checkpoint_reset, **overrides}
        scope = group.get("seed", 0), "facts" if group.get("facts") else "tokens"
        scoped_parts = [
            part for part in parts if part.role != "task" or (part.detail.get("seed"), part.detail.get("unit")) == scope
        ]
        spec_key_pairs = [
            [(spec, _find_key(spec, role, scoped_parts)) for spec in group.get(role, ())] for role in ROLES
        ]
        for pairs, memory_budget in product(product(*spec_key_pairs), group.get("memory_budget") or [0]):
            specs, keys = zip(*pairs, strict=True)
            yield StoredArm(specs, keys, memory_budget, select_settings(group))


def _find_key(spec_text: str, role: str, parts: Sequence[Part]) -> str | None:
    try:
        spec = parse_spec(spec_text)
    except InputError:  # the name of a Python object
        return None
    return next((part.key for part in reversed(parts) if part.role == role and is_same_spec(part, spec)), None)


def _contains_settings(outer: Mapping[str, Any], inner: Mapping[str, Any]) -> bool:
    for key in outer.keys() | inner.keys():
        outer_value, inner_value = outer.get(key), inner.get(key)
        if key in ("lengths", "facts") and outer_value and inner_value:
            is_contained = {*inner_value} <= {*outer_value}
        elif key == "limit":  # a larger sample extends a smaller one
            is_contained = (inner_value or math.inf) <= (outer_value or math.inf)
        elif key in ("streams", "questions") and outer_value and inner_value:
            is_contained = inner_value <= outer_value
        else:
            is_contained = inner_value == outer_value or (inner_value is None and outer_value is True)
        if not is_contained:
            return False
    return True
