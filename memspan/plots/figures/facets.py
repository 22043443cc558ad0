"""Splits a panel into a plot for each memory budget, since the budgets of one memory share a colour and marker."""

from typing import NamedTuple

import pandas as pd

from memspan.plots.formatting import format_budget
from memspan.plots.results import Panel


class Facet(NamedTuple):
    title: str
    estimates: pd.DataFrame
    export_estimates: pd.DataFrame  # `estimates` without the rows that an earlier facet has


def split_by_budget(panel: Panel, estimates: pd.DataFrame, title: str = "", has_arm_rows: bool = False) -> list[Facet]:
    """Split `estimates` by the budget of its `arm`. `title` defaults to the panel's.

    A memory that was run with no budget at all is in every facet, unless each arm takes a row of the plot.
    """
    title = title or panel.title
    if not panel.memory_budgets:
        return [Facet(title, estimates, estimates)]
    budgeted_memories = {arm.memory_index for arm in panel.arms.values() if arm.memory_budget or has_arm_rows}
    budgets = estimates["arm"].map({index: arm.memory_budget for index, arm in panel.arms.items()})
    is_common = estimates["arm"].map(
        {index: arm.memory_index not in budgeted_memories for index, arm in panel.arms.items()}
    )
    facets: list[Facet] = []
    for budget in sorted(set(budgets[~is_common]), key=lambda budget: (not budget, budget)):
        is_own = ~is_common & (budgets == budget)
        export_mask = is_own if facets else is_own | is_common
        facets.append(
            Facet(f"{title} · {format_budget(budget)}", estimates[is_own | is_common], estimates[export_mask])
        )
    return facets or [Facet(title, estimates, estimates)]
