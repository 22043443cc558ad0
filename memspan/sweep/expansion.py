"""Replaces each spec that abbreviates several, by an option list or a study's directory, with those specs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from memspan.errors import InputError
from memspan.specs import Builder, Component
from memspan.specs.grammar import LABEL_OPTION
from memspan.specs.option_lists import expand_option_lists
from memspan.store.schema import ROLES
from memspan.sweep.config import Group, Sweep

MAX_ARMS = 10_000
MAX_EPISODES = 2_000_000  # over all arms

type _Source = str | Component
type _SourceExpander = Callable[[str, _Source], Sequence[_Source]]  # takes the role first


def expand_sweep(builder: Builder, sweep: Sweep) -> Sweep:
    """Refuse an oversized sweep before its components are built."""
    for expand_source in (_expand_lists, _expand_abbreviation):
        _check_arm_count(sweep)
        sweep = _expand_groups(sweep, partial(expand_source, builder))
    _check_arm_count(sweep)
    return sweep


def _expand_groups(sweep: Sweep, expand_source: _SourceExpander) -> Sweep:
    """A key of `sweep` that every group replaces has no effect, so it is not validated."""

    def expand_roles(group: Group, roles: Sequence[str]) -> dict[str, object]:
        return {
            role: tuple(spec for source in getattr(group, role) for spec in expand_source(role, source))
            for role in roles
            if role in group.model_fields_set
        }

    if not sweep.group:
        return sweep.model_copy(update=expand_roles(sweep, ROLES))
    used_roles = [role for role in ROLES if any(role not in group.model_fields_set for group in sweep.group)]
    groups = tuple(group.model_copy(update=expand_roles(group, ROLES)) for group in sweep.group)
    return sweep.model_copy(update=expand_roles(sweep, used_roles) | {"group": groups})


def _expand_lists(builder: Builder, role: str, source: _Source) -> Sequence[_Source]:
    return expand_option_lists(builder, role, source) if isinstance(source, str) else [source]


def _expand_abbreviation(builder: Builder, role: str, source: _Source) -> Sequence[_Source]:
    component = builder.build(role, source)
    label_option = ((LABEL_OPTION, component.custom_name),) if component.custom_name else ()
    return [str(replace(spec, options=spec.options + label_option)) for spec in component.expand_specs()] or [source]


def _check_arm_count(sweep: Sweep) -> None:
    groups = sweep.get_groups()
    arm_counts = [
        math.prod(len(getattr(group, role)) for role in ROLES) * (len(group.memory_budget) or 1) for group in groups
    ]
    if sum(arm_counts) > MAX_ARMS:
        raise InputError(f"the sweep has {sum(arm_counts):,} arms, and the limit is {MAX_ARMS:,}")
    episode_count = sum(arm_count * group.streams for arm_count, group in zip(arm_counts, groups, strict=True))
    if episode_count > MAX_EPISODES:
        raise InputError(f"streams times arms is {episode_count:,}, and the limit is {MAX_EPISODES:,}")
