"""The sweeps that repeat a run directory's arms, as settings and as commands."""

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memspan.specs import parse_spec
from memspan.specs.grammar import LABEL_OPTION
from memspan.specs.size_lists import format_sizes
from memspan.store.schema import ROLES, Part
from memspan.store.stored_arms import DROPPED_KEY, StoredArm, list_stored_arms

type GroupSettings = dict[str, Any]  # a group's keys, with those of its sweep that affect what is stored

PYTHON_OBJECTS_KEY = "python_objects"  # in an invocation's settings: the specs of instances that no spec can build
_EXECUTION_KEYS = ("workers", "executor", "ray_address", "token_budget")


@dataclass(frozen=True)
class StoredSweeps:
    groups: list[GroupSettings]  # their specs have their parts' labels, and Hub models their stored commits
    judge: str | None  # the judge used last, if it was named
    execution_settings: dict[str, Any]  # of the last sweep
    python_objects: list[str]  # the specs that were instances, and cannot be built

    @classmethod
    def from_invocations(cls, invocations: Sequence[Mapping[str, Any]], parts: Sequence[Part]) -> "StoredSweeps":
        configs = [invocation["config"] for invocation in invocations if DROPPED_KEY not in invocation["config"]]
        last_sweep: Mapping[str, Any] = next((config for config in reversed(configs) if config.keys() != {"judge"}), {})
        judge = configs[-1].get("judge") if configs else None
        arms, parts_by_key = list_stored_arms(invocations, parts), {part.key: part for part in parts}
        python_objects = {spec for config in configs for spec in config.get(PYTHON_OBJECTS_KEY, ())}
        python_objects &= {judge, *(spec for arm in arms for spec in (*arm.specs, arm.settings.get("tokenizer")))}
        return cls(
            _merge_groups([_make_group(arm, parts_by_key) for arm in arms]),
            judge,
            {key: last_sweep[key] for key in _EXECUTION_KEYS if last_sweep.get(key)},
            sorted(python_objects),
        )

    def format_commands(self, output_directory: str) -> list[str]:
        """Return the `memspan run` commands that repeat the groups."""
        commands = []
        for group in self.groups:
            settings = group | {"judge": self.judge, "out": output_directory}
            arguments = [argument for key, value in settings.items() for argument in format_arguments(key, value)]
            commands.append(shlex.join(["memspan", "run", *arguments]))
        return commands


def format_option(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def format_arguments(key: str, value: Any) -> list[str]:
    """Return the command-line arguments that set `key` to `value`."""
    if key in ROLES:
        return [argument for spec in value for argument in (format_option(key), spec)]
    if value is None or value is True:
        return [format_option(key)] if value else []
    return [format_option(key), format_sizes(value) if isinstance(value, list | tuple) else str(value)]


def _make_group(arm: StoredArm, parts_by_key: Mapping[str, Part]) -> GroupSettings:
    specs = map(_complete_spec, arm.specs, (parts_by_key.get(key or "") for key in arm.keys))
    budget = {"memory_budget": [arm.memory_budget]} if arm.memory_budget else {}
    return {**{role: [spec] for role, spec in zip(ROLES, specs, strict=True)}, **arm.settings, **budget}


def _complete_spec(spec_text: str, part: Part | None) -> str:
    if part is None:
        return spec_text
    if "prices" in part.detail:  # the latest spelling has the latest prices
        spec_text = part.detail["spec"]
    options = {LABEL_OPTION: part.custom_name} if part.custom_name else {}
    if "revision" in part.detail["options"] and (commit := part.detail.get("fingerprint", {}).get("commit")):
        options = {"revision": commit} | options
    if not options:
        return spec_text
    spec = parse_spec(spec_text)
    return str(replace(spec, options=tuple((dict(spec.options) | options).items())))


def _merge_groups(groups: list[GroupSettings]) -> list[GroupSettings]:
    """Join groups that differ in one list, for each list in turn. The result has exactly the same arms."""
    for key in ("memory_budget", "strategy", "model", "task"):
        merged_groups: dict[str, GroupSettings] = {}
        for group in groups:
            merged_group = merged_groups.setdefault(json.dumps(group | {key: key in group}), group)
            if key in group:
                merged_group[key] = list(dict.fromkeys(merged_group[key] + group[key]))
        groups = list(merged_groups.values())
    return groups
