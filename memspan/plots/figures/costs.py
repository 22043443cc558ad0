"""The cost metrics, and charts of each against history length."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pandas as pd
from matplotlib.axes import Axes

from memspan.plots import formatting
from memspan.plots.figures import captions
from memspan.plots.figures.axes import configure_cost_axis, configure_size_axis
from memspan.plots.figures.chart import Cell, Chart, combine_cells
from memspan.plots.figures.facets import Facet, split_by_budget
from memspan.plots.figures.lines import (
    build_arm_handles,
    build_coverage_handles,
    compute_plot_height,
    draw_curves,
)
from memspan.plots.figures.tooltips import Tooltip
from memspan.plots.figures.x_axes import LENGTH_AXIS
from memspan.plots.measures import compute_mean_costs
from memspan.plots.results import Panel


class CostMetric(NamedTuple):
    column: str
    label: str
    format_tick: Callable[[float], str]
    tick_base: int = 10

    def describe_value(self, value: float) -> str:
        format_value = formatting.format_number if self.column == "tokens" else self.format_tick
        return f"{self.label}: {format_value(value)}"


WORKING_BYTES = CostMetric("working_bytes", "Working memory (model state)", formatting.format_bytes, 2)
STORED_BYTES = CostMetric("memory_bytes", "Stored memory", formatting.format_bytes, 2)
TIME = CostMetric("seconds", "Seconds: write + one read", formatting.format_number)
TOKENS = CostMetric("tokens", "Model tokens: write + one read", formatting.format_decimal_count)
MONEY = CostMetric("total_cost_usd", "US dollars: write + one read", formatting.format_usd)


def build_cost_charts(panels: Sequence[Panel]) -> Iterator[Chart]:
    curves = [(panel, _compute_costs_by_length(panel)) for panel in panels if panel.rows["length"].nunique() > 1]
    for name, title, cost in (
        ("working_bytes", "Working memory", WORKING_BYTES),
        ("memory", "Stored memory", STORED_BYTES),
        ("seconds", "Time", TIME),
    ):
        cell_results = [
            _build_growth_cell(panel, facet, cost)
            for panel, estimates in curves
            for facet in split_by_budget(panel, estimates)
        ]
        yield from combine_cells(f"{name}_by_length", f"{title} against history length", cell_results)


def _compute_costs_by_length(panel: Panel) -> pd.DataFrame:
    rows = LENGTH_AXIS.assign_bins(panel, panel.rows)
    is_answered = rows["status"].isin(["ok", "unjudged"])
    groups = rows.assign(is_answered=is_answered).groupby(["arm", "length", "x"])
    estimates = groups.agg(
        answered=("is_answered", "sum"), coverage=("is_answered", "mean"), overflowed=("overflow", "sum")
    )
    return estimates.reset_index().merge(compute_mean_costs(rows, ["arm", "length"]), how="left", on=["arm", "length"])


def _build_growth_cell(panel: Panel, facet: Facet, cost: CostMetric) -> tuple[Cell, pd.DataFrame] | None:
    estimates = facet.estimates
    values = estimates[cost.column]
    if not (values > 0).any():
        return None

    tooltip_texts = [
        f"{panel.arms[arm_index].name}\n{LENGTH_AXIS.describe_bin(panel, length, x_value)}\n"
        f"{cost.describe_value(value)}\nMean of {captions.format_count(answer_count, 'answer')}"
        for arm_index, length, x_value, answer_count, value in estimates[
            ["arm", "length", "x", "answered", cost.column]
        ].itertuples(index=False)
    ]

    def draw_plot(axes: Axes) -> list[Tooltip]:
        log2_width = configure_size_axis(axes, LENGTH_AXIS.label, estimates["x"])
        zero_position = configure_cost_axis(axes, "y", cost.label, values.dropna(), cost.format_tick, cost.tick_base)
        points = estimates.assign(value=values.mask(values <= 0, zero_position), tooltip=tooltip_texts)
        return draw_curves(axes, panel, points, log2_width)

    legend = [*build_arm_handles(panel, estimates), *build_coverage_handles(estimates)]
    note = f"{captions.format_panel_note(panel)} Means over answers. {captions.format_scale_note(values)}".strip()
    warning = captions.format_critical_warnings(panel)
    height = max(compute_plot_height(estimates, len(panel.memory_budgets)), 1.65)  # fits the y-axis label
    cell = Cell(facet.title, draw_plot, legend, note, warning, 0.7, height, panel.legend_group)
    return cell, panel.add_label_columns(LENGTH_AXIS.rename_for_export(panel.rows, facet.export_estimates))
