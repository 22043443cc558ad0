"""Charts of accuracy against cost at one length. A memory is a line through its budgets, or else a point."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from memspan.plots import formatting
from memspan.plots.figures import captions
from memspan.plots.figures.axes import configure_cost_axis, configure_proportion_axis
from memspan.plots.figures.chart import Cell, Chart, combine_cells
from memspan.plots.figures.costs import MONEY, STORED_BYTES, TIME, TOKENS, WORKING_BYTES, CostMetric
from memspan.plots.figures.lines import build_coverage_handles
from memspan.plots.figures.points import PointSeries, draw_point_series
from memspan.plots.figures.style import CHANCE_STYLE, MIN_DRAWN_CHANCE, get_arm_style
from memspan.plots.figures.tooltips import Tooltip, describe_estimates
from memspan.plots.measures import compute_mean_costs, estimate_by_group
from memspan.plots.results import Panel

_PARETO_FRONT_STYLE: dict[str, Any] = {"color": "#8c8c8c", "linewidth": 0.7, "linestyle": (0, (3, 2)), "zorder": 1}
_MAX_NARROW_MEMORY_COUNT = 6


def find_pareto_front(cost: np.ndarray, score: np.ndarray) -> np.ndarray:
    """Return a mask of the non-dominated points, minimising `cost` and maximising `score`."""
    weakly_dominates = (cost[None] <= cost[:, None]) & (score[None] >= score[:, None])
    return np.all(~weakly_dominates | weakly_dominates.T, axis=1)


def build_trade_off_charts(panels: Sequence[Panel]) -> Iterator[Chart]:
    # A single arm is no trade-off, unless it is compared with those of another panel.
    panels = [panel for panel in panels if panel.has_reader and len(panel.rows)]
    if sum(len(panel.arms) for panel in panels) < 2:
        return
    points = [(panel, _estimate_points(panel)) for panel in panels]
    is_wide = any(_count_memories(panel) > _MAX_NARROW_MEMORY_COUNT for panel, _ in points if panel.memory_budgets)
    memory_cells = [_build_memory_cell(panel, estimates) for panel, estimates in points]
    yield from combine_cells("accuracy_by_memory", "Accuracy against working memory", memory_cells, is_wide)
    for name, title, cost in (
        ("stored_bytes", "stored bytes", STORED_BYTES),
        ("tokens", "tokens", TOKENS),
        ("seconds", "seconds", TIME),
        ("cost", "money", MONEY),
    ):
        cell_results = [_build_cell(panel, estimates, cost) for panel, estimates in points]
        yield from combine_cells(f"accuracy_by_{name}", f"Accuracy against {title}", cell_results, is_wide)


def _count_memories(panel: Panel) -> int:
    return len({arm.memory_index for arm in panel.arms.values()})


def _estimate_points(panel: Panel) -> pd.DataFrame:
    """Estimate each arm at one length, since shorter histories are both cheaper and easier."""
    rows = panel.comparable_reference_rows
    estimates = estimate_by_group(rows, ["arm", "length"])
    estimates = estimates.merge(compute_mean_costs(rows, ["arm"]), how="left", on="arm")
    return estimates.assign(chance=rows["chance"].fillna(0).mean(), same_questions=len(panel.shared_reference_rows) > 0)


def _build_memory_cell(panel: Panel, estimates: pd.DataFrame) -> tuple[Cell, pd.DataFrame] | None:
    """Plot working bytes, or stored bytes if no memory has working bytes, as in a run of store format 1."""
    if (estimates["working_bytes"] > 0).any() or not (estimates["memory_bytes"] > 0).any():
        return _build_cell(panel, estimates, WORKING_BYTES) or _build_cell(panel, estimates, STORED_BYTES)
    return _build_cell(panel, estimates, STORED_BYTES, "Working bytes were not recorded.")


def _build_cell(
    panel: Panel, estimates: pd.DataFrame, cost: CostMetric, extra_note: str = ""
) -> tuple[Cell, pd.DataFrame] | None:
    costs = estimates[cost.column]
    if cost is TOKENS:  # the only cost whose definition depends on the version
        costs = costs.where(estimates["cost_version"] == estimates["cost_version"].max())
    points = estimates.assign(x=costs).dropna(subset=["value", "x"])
    if not (points["x"] > 0).any():
        return None
    names = [panel.arms[arm_index].name for arm_index in points["arm"]]
    points["tooltip"] = describe_estimates(points, names, map(cost.describe_value, points["x"]), "Accuracy")
    # Exclude the oracle, which receives the evidence, and arms that overflowed, which had easier questions.
    oracle_arms = [arm_index for arm_index, arm in panel.arms.items() if arm.kind == "oracle"]
    candidates = points[~points["arm"].isin(oracle_arms) & (points["overflowed"] == 0)]
    front_points = candidates[find_pareto_front(candidates["x"].to_numpy(), candidates["value"].to_numpy())]
    front_points = front_points.sort_values("x")
    all_series, chance = _build_series(panel, points), estimates["chance"].iloc[0]
    has_front = len(front_points) > 0 and not panel.memory_budgets  # it would be mistaken for a memory's line
    has_chance = chance >= MIN_DRAWN_CHANCE

    def draw_plot(axes: Axes) -> list[Tooltip]:
        zero_position = configure_cost_axis(axes, "x", cost.label, points["x"], cost.format_tick, cost.tick_base)
        configure_proportion_axis(axes, "Accuracy")
        if has_chance:
            axes.axhline(chance, **CHANCE_STYLE)
        if has_front:
            x_values = [*front_points["x"].clip(lower=zero_position), axes.get_xlim()[1]]
            y_values = [*front_points["value"], front_points["value"].iloc[-1]]
            axes.plot(x_values, y_values, drawstyle="steps-post", **_PARETO_FRONT_STYLE)
        return draw_point_series(axes, all_series, zero_position)

    legend = [*(series.build_handle() for series in all_series), *build_coverage_handles(points)]
    legend += [Line2D([], [], label="chance", **CHANCE_STYLE)] if has_chance else []
    legend += [Line2D([], [], label="Pareto front", **_PARETO_FRONT_STYLE)] if has_front else []
    title = captions.format_checkpoint_title(panel, panel.reference_length)
    note = " ".join(filter(None, [*_iter_notes(panel, estimates, points), extra_note]))
    height = 2.3 if panel.memory_budgets else 1.85
    cell = Cell(
        title, draw_plot, legend, note, captions.format_critical_warnings(panel), 0.55, height, panel.legend_group
    )
    export_frame = estimates.assign(on_front=estimates.index.isin(front_points.index), x_column=cost.column)
    return cell, panel.add_label_columns(export_frame.rename(columns={"value": "accuracy"}))


def _build_series(panel: Panel, points: pd.DataFrame) -> list[PointSeries]:
    """Return a series for the budgeted arms of each memory, and one for each arm without a budget."""
    arms = [panel.arms[arm_index] for arm_index in points["arm"]]
    budgeted_memories = {arm.memory_index for arm in arms if arm.memory_budget}
    keys = [[arm.memory_index for arm in arms], [not arm.memory_budget for arm in arms]]
    all_series = []
    for (memory_index, is_unbudgeted), series_points in points.groupby([np.array(key) for key in keys]):
        arm = panel.arms[series_points["arm"].iloc[0]]
        label, style = panel.get_legend_name(arm), get_arm_style(arm)
        if is_unbudgeted and memory_index in budgeted_memories:
            label, style = f"{label}, no budget", style | {"fillstyle": "left", "markersize": 1.4 * style["markersize"]}
        all_series.append(PointSeries(label, style, series_points.drop_duplicates(["x", "value"])))
    return all_series


def _iter_notes(panel: Panel, estimates: pd.DataFrame, points: pd.DataFrame) -> Iterator[str]:
    yield captions.format_panel_note(panel)
    yield "" if estimates["same_questions"].all() else "The arms were asked different questions."
    yield captions.format_interval_note(points)
    if budgets_text := ", ".join(map(formatting.format_budget_size, panel.memory_budgets)):
        yield f"{'Lines join the budgets' if len(panel.memory_budgets) > 1 else 'Budget:'} {budgets_text}."
    is_overflow = (estimates["answered"] == 0) & (estimates["overflowed"] > 0)
    is_scored, is_plotted = estimates["answered"] > 0, estimates.index.isin(points.index)
    for reason, arm_indices in (
        ("Overflow", estimates["arm"][is_overflow]),
        ("Not scored", estimates["arm"][~is_scored & ~is_overflow]),
        ("No comparable cost", estimates["arm"][is_scored & ~is_plotted]),
        ("Not asked at this length", sorted({*panel.arms} - {*estimates["arm"]})),
    ):
        yield f"{reason}: {captions.format_arm_list(panel, arm_indices)}." if len(arm_indices) else ""
    yield captions.format_scale_note(points["x"])
