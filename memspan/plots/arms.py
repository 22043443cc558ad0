"""Assigns each arm its sort order, display name and style index."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain, count

from memspan.plots.formatting import format_budget
from memspan.plots.names import build_short_names, deduplicate_names
from memspan.plots.results import CONTROLS, NO_READER, ReportArm, get_model_family, get_part_kind
from memspan.plots.seed_groups import build_group_names
from memspan.store import Part, RunWarning

STANDARD_KINDS = ("full", "truncate", "rag", "summarise", "recurrent", *CONTROLS)
COLOUR_COUNT = 17


def get_strategy_rank(strategy: Part) -> int:
    """Return the sort rank: built-in strategies first, then plug-ins, then controls."""
    kind = get_part_kind(strategy)
    if kind in CONTROLS:
        return len(STANDARD_KINDS) + STANDARD_KINDS.index(kind)
    return STANDARD_KINDS.index(kind) if kind in STANDARD_KINDS else len(STANDARD_KINDS)


def attach_warnings(arm: ReportArm, warnings: Sequence[RunWarning]) -> ReportArm:
    """Return `arm` with `warnings`. An invalid arm is marked in its names, which every figure and table shows."""
    suffix = " (invalid)" if any(warning.severity == "invalid" for warning in warnings) else ""
    return replace(
        arm,
        memory_name=arm.memory_name + suffix,
        name=arm.name + suffix,
        full_name=arm.full_name + suffix,
        warnings=tuple(warnings),
    )


def _assign_style_indices(strategies: Sequence[Part]) -> list[int]:
    """The first strategy of each of `STANDARD_KINDS` has a fixed index, so its style is the same in every report."""
    kinds = list(map(get_part_kind, strategies))
    fixed_indices = {kinds.index(kind): index for index, kind in enumerate(STANDARD_KINDS) if kind in kinds}
    unused_indices = (index for index, kind in enumerate(STANDARD_KINDS) if kind not in kinds)
    free_indices = chain(range(len(STANDARD_KINDS), COLOUR_COUNT), unused_indices, count(COLOUR_COUNT))
    return [fixed_indices[index] if index in fixed_indices else next(free_indices) for index in range(len(kinds))]


def make_arms(budgets_by_pair: Mapping[tuple[Part, Part], Sequence[int]]) -> list[ReportArm]:
    """Return one arm for each budget of each (strategy, model) in `budgets_by_pair`, in that order."""
    pairs = list(budgets_by_pair)
    strategy_names, style_indices = dict[tuple[Part, Part], str](), dict[tuple[Part, Part], int]()
    for family in {get_model_family(model) for _, model in pairs}:  # families are never in one panel
        family_pairs = [pair for pair in pairs if get_model_family(pair[1]) == family]
        names = build_short_names(list(dict.fromkeys(strategy for strategy, _ in family_pairs)))
        strategy_names |= {(strategy, model): names[strategy.key] for strategy, model in family_pairs}
        style_indices |= zip(family_pairs, _assign_style_indices([pair[0] for pair in family_pairs]), strict=True)
    models = list(dict.fromkeys(model for _, model in pairs))
    group_names = build_group_names(models)
    model_names = build_short_names([model for model in models if model.key not in group_names])
    model_names |= deduplicate_names(group_names)
    full_names = deduplicate_names(
        {
            f"{strategy.key} {model.key}": strategy_names[strategy, model]
            + ("" if get_model_family(model) == NO_READER else f" · {model_names[model.key]}")
            for strategy, model in pairs
        }
    )
    arms: list[ReportArm] = []
    for memory_index, ((strategy, model), full_name) in enumerate(zip(pairs, full_names.values(), strict=True)):
        family = get_model_family(model)
        is_only_model = all(other_model == model for _, other_model in pairs if get_model_family(other_model) == family)
        name = strategy_names[strategy, model] if is_only_model else full_name
        for memory_budget in budgets_by_pair[strategy, model]:
            budget_suffix = f" {format_budget(memory_budget)}" if memory_budget else ""
            arms.append(
                ReportArm(
                    index=len(arms),
                    strategy=strategy,
                    model=model,
                    memory_budget=memory_budget,
                    memory_index=memory_index,
                    memory_name=name,
                    name=name + budget_suffix,
                    model_name=model_names[model.key],
                    full_name=full_name + budget_suffix,
                    style_index=style_indices[strategy, model],
                )
            )
    return arms
