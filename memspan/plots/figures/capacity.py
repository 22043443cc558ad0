"""Facts recalled, and bits for each state number, against the size of a fixed state."""

from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.transforms import offset_copy

from memspan.plots import formatting
from memspan.plots.capacity import (
    ASSUMED_BYTES_PER_NUMBER,
    REFERENCE_NOTE,
    REFERENCE_VALUE_BITS,
    estimate_capacities,
    is_comparable_with_reference,
)
from memspan.plots.figures import captions
from memspan.plots.figures.axes import configure_cost_axis
from memspan.plots.figures.chart import Cell, Chart
from memspan.plots.figures.points import PointSeries, draw_point_series
from memspan.plots.figures.style import SECONDARY_COLOUR, TEXT_COLOUR, get_arm_style
from memspan.plots.figures.tooltips import Tooltip
from memspan.plots.results import Panel

_UP_ARROW = Path(
    [(0, -1), (0, 1), (-0.6, 0.2), (0, 1), (0.6, 0.2)],
    [Path.MOVETO, Path.LINETO, Path.MOVETO, Path.LINETO, Path.LINETO],
)
_UNREACHED_STYLE: dict[str, Any] = {
    "marker": _UP_ARROW,
    "ms": 7,
    "mew": 0.8,
    "mfc": "none",
    "ls": "none",
    "color": TEXT_COLOUR,
}
_REFERENCE_STYLE: dict[str, Any] = {"color": SECONDARY_COLOUR, "linewidth": 0.8, "linestyle": (0, (4, 2))}


def build_capacity_charts(panels: Sequence[Panel]) -> Iterator[Chart]:
    cells, frames = [], []
    for panel in panels:
        if len(capacities := estimate_capacities(panel)):
            cells += [_build_facts_cell(panel, capacities), _build_bits_cell(panel, capacities)]
            frames.append(panel.add_label_columns(capacities))
    if cells:
        yield Chart("capacity", "Capacity against state size", pd.concat(frames, ignore_index=True), cells)


def _build_facts_cell(panel: Panel, capacities: pd.DataFrame) -> Cell:
    note = (
        f"{captions.format_panel_note(panel)} Each state at its best load, corrected for chance. "
        f"{captions.format_interval_note(capacities.assign(coverage=1))}"
    )
    return _build_cell(panel, capacities, "facts_recalled", "Facts recalled", note)


def _build_bits_cell(panel: Panel, capacities: pd.DataFrame) -> Cell:
    note = f"Values alone, at {capacities['value_bits'].max():.1f} bits each; keys are not counted."
    assumed_names = [
        panel.arms[arm].model_name for arm in capacities["arm"][capacities["state_numbers_source"] != "model"]
    ]
    if assumed_names:
        note += f" State numbers are bytes / {ASSUMED_BYTES_PER_NUMBER} for {'; '.join(assumed_names)}."
    reference = REFERENCE_VALUE_BITS if is_comparable_with_reference(panel) else None
    return _build_cell(panel, capacities, "bits_per_number", "Bits per state number", note, reference)


def _build_cell(
    panel: Panel, capacities: pd.DataFrame, column: str, y_label: str, note: str, reference: float | None = None
) -> Cell:
    points = capacities.rename(
        columns={"state_bytes": "x", column: "value", f"{column}_low": "low", f"{column}_high": "high"}
    )
    points = points.assign(coverage=1).dropna(subset="value")
    points["tooltip"] = [
        f"{panel.arms[row['arm']].name}\nState size: {formatting.format_bytes(row['x'])}\n{y_label}: "
        + "{} [{}, {}]".format(*(formatting.format_number(row[name]) for name in ("value", "low", "high")))
        + f"\n{captions.format_count(row['answered'], 'answer')} at a load of {row['load']:,.0f} facts"
        for row in points.to_dict("records")
    ]
    unreached_points = points[~points["peak_reached"]]

    def draw_plot(axes: Axes) -> list[Tooltip]:
        configure_cost_axis(axes, "x", "State size", points["x"], formatting.format_bytes, tick_base=2)
        y_values = [*points["value"], *points["high"], *points["low"][points["low"] > 0], *filter(None, [reference])]
        zero_position = configure_cost_axis(axes, "y", y_label, y_values, formatting.format_number)
        if reference:
            axes.axhline(reference, **_REFERENCE_STYLE)
        clipped_points = points.assign(**points[["value", "low", "high"]].clip(lower=zero_position))
        tooltips = draw_point_series(axes, _build_series(panel, clipped_points))
        above_point = offset_copy(axes.transData, axes.get_figure(root=True), x=5, y=5, units="points")
        arrow_points = clipped_points.loc[unreached_points.index]
        axes.plot(
            arrow_points["x"], arrow_points["value"], transform=above_point, zorder=6, clip_on=False, **_UNREACHED_STYLE
        )
        return tooltips

    legend = [series.build_handle() for series in _build_series(panel, points)]
    if len(unreached_points):
        legend.append(Line2D([], [], label="peak not reached at these loads", **_UNREACHED_STYLE))
    if reference:
        legend.append(Line2D([], [], label=f"RWKV-7 paper: {REFERENCE_NOTE}", **_REFERENCE_STYLE))
    return Cell(
        panel.title, draw_plot, legend, note, captions.format_critical_warnings(panel), 0.62, 2.1, panel.legend_group
    )


def _build_series(panel: Panel, points: pd.DataFrame) -> list[PointSeries]:
    """Join the models of one architecture if their state sizes all differ. Otherwise each model is a point."""
    all_series = []
    for architecture, group in points.groupby("architecture", sort=False):
        arms = [panel.arms[arm_index] for arm_index in group["arm"]]
        if len(arms) > 1 and group["x"].is_unique:
            all_series.append(PointSeries(str(architecture), get_arm_style(arms[0]), group.sort_values("x")))
        else:
            all_series += [
                PointSeries(arm.model_name, get_arm_style(arm), group[group["arm"] == arm.index]) for arm in arms
            ]
    return all_series
