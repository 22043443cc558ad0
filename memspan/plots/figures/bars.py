"""A bar with an interval for each arm, which replaces a curve that has one length."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from memspan.plots.figures import captions
from memspan.plots.figures.axes import configure_proportion_axis
from memspan.plots.figures.chart import Cell
from memspan.plots.figures.facets import Facet
from memspan.plots.figures.style import CHANCE_STYLE, MIN_DRAWN_CHANCE, SECONDARY_COLOUR, TEXT_COLOUR, get_arm_style
from memspan.plots.figures.text import RowLabels, wrap_text
from memspan.plots.figures.tooltips import Tooltip, build_tooltips
from memspan.plots.results import Panel
from memspan.plots.tables.table import format_intervals

_MAX_AXIS_LABEL_WIDTH = 1.52  # inches


def build_bar_cell(panel: Panel, facet: Facet, label: str, is_proportion: bool, note: str) -> Cell:
    """Values that are not proportions have no natural origin, so they are points instead of bars."""
    estimates = facet.estimates
    arms = [panel.arms[arm_index] for arm_index in estimates["arm"]]
    row_labels = RowLabels([panel.get_legend_name(arm) for arm in arms])
    chance = estimates["chance"].iloc[0] if "chance" in estimates else 0
    is_scored, is_partial = (estimates["answered"] > 0).to_numpy(), (estimates["coverage"] < 1).to_numpy()
    values, y_values = estimates["value"].to_numpy(), np.arange(len(arms))
    # An axis label must fit between the row labels and the edge, so a long one moves to the title.
    is_label_long = len(wrap_text(label, _MAX_AXIS_LABEL_WIDTH, 7.5)) > 1
    title = f"{facet.title} · {label}" if is_label_long else facet.title
    axis_label = label.rpartition("(")[2].rstrip(")") if is_label_long else label

    def draw_plot(axes: Axes) -> list[Tooltip]:
        row_labels.draw_labels(axes)
        x_label = "".join(wrap_text(axis_label, _MAX_AXIS_LABEL_WIDTH, 7.5)[:1])
        if is_proportion:
            configure_proportion_axis(axes, x_label, "x")
            axes.set_xlim(0, 1.01)
        else:
            axes.set_xlabel(x_label)
            axes.locator_params(axis="x", nbins=3)
            axes.grid(axis="x")
        if chance >= MIN_DRAWN_CHANCE:
            axes.axvline(chance, **CHANCE_STYLE | {"zorder": 2.5})
        for index in np.flatnonzero(is_scored):
            style = get_arm_style(arms[index], has_line=False)
            fill_colour = "white" if is_partial[index] else style["color"]
            if is_proportion:
                axes.barh(index, values[index], 0.7, color=(fill_colour, 0.6), edgecolor=style["color"], linewidth=0.7)
            else:
                axes.plot(values[index], index, **style, markerfacecolor=fill_colour, zorder=4)
        bounds = np.column_stack([estimates["low"], estimates["high"], np.full(len(arms), np.nan)]).ravel()
        axes.plot(bounds, np.repeat(y_values, 3), color=TEXT_COLOUR, lw=0.7, marker="|", ms=3, mew=0.7, zorder=3)
        for index, reason in zip(y_values[~is_scored], format_intervals(estimates[~is_scored]), strict=True):
            axes.text(0.02, index, reason, color=SECONDARY_COLOUR, va="center", transform=axes.get_yaxis_transform())
        axes.set_xlim(axes.get_xlim())
        return build_tooltips(np.where(is_scored, values, axes.get_xlim()[0]), y_values, estimates["tooltip"])

    legend = [Line2D([], [], label="chance", **CHANCE_STYLE)] if chance >= MIN_DRAWN_CHANCE else []
    note += " Hollow: partly scored." if (is_scored & is_partial).any() else ""
    height = max(row_labels.total_height, 0.3)
    warning = captions.format_critical_warnings(panel)
    return Cell(title, draw_plot, legend, note, warning, row_labels.width, height, panel.legend_group)
