"""Draws arms as points and curves."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from memspan.plots.figures.overlaps import draw_overlap_stripes
from memspan.plots.figures.style import TEXT_COLOUR, get_arm_style
from memspan.plots.figures.tooltips import Tooltip, build_tooltips
from memspan.plots.results import Panel, ReportArm

_OVERFLOW_STYLE: dict[str, Any] = {"marker": "x", "markersize": 6, "markeredgewidth": 1.4, "linestyle": "none"}


def build_arm_handles(panel: Panel, estimates: pd.DataFrame, has_line: bool = True) -> list[Line2D]:
    """Return legend handles for a facet, whose title names the budget."""
    arms = (panel.arms[arm_index] for arm_index in estimates["arm"].unique())
    return [Line2D([], [], label=panel.get_legend_name(arm), **get_arm_style(arm, has_line)) for arm in arms]


def compute_plot_height(estimates: pd.DataFrame, facet_count: int) -> float:
    """Return the axes height in inches. It grows with each arm beyond 6, unless there are many facets."""
    return 1.45 if facet_count > 2 else min(1.85 + 0.08 * max(estimates["arm"].nunique() - 6, 0), 2.4)


def build_coverage_handles(estimates: pd.DataFrame) -> list[Line2D]:
    handles = []
    if ((estimates["answered"] == 0) & (estimates["overflowed"] > 0)).any():
        handles.append(Line2D([], [], label="overflow", color=TEXT_COLOUR, **_OVERFLOW_STYLE))
    partial_coverages = estimates["coverage"][estimates["coverage"].between(0, 1, inclusive="neither")]
    if len(partial_coverages):
        label = "hollow: partly scored"
        handles.append(
            Line2D([], [], label=label, color=TEXT_COLOUR, marker="o", ms=3.8, mew=0.7, mfc="white", ls="none")
        )
    return handles


def draw_points(axes: Axes, arm: ReportArm, x_values: np.ndarray, y_values: np.ndarray, is_partial: np.ndarray) -> None:
    style = get_arm_style(arm, has_line=False)
    axes.plot(x_values, y_values, **style, zorder=4)
    if is_partial.any():
        axes.plot(x_values[is_partial], y_values[is_partial], **style, mfc="white", zorder=4)


def draw_intervals(axes: Axes, arm: ReportArm, x_values: np.ndarray, low: pd.Series, high: pd.Series) -> None:
    # One NaN-separated line renders much faster than a collection.
    endpoints = np.column_stack([low, high, np.full(len(x_values), np.nan)]).ravel()
    axes.plot(np.repeat(x_values, 3), endpoints, color=get_arm_style(arm)["color"], linewidth=0.7, alpha=0.4, zorder=2)


def draw_curves(axes: Axes, panel: Panel, estimates: pd.DataFrame, log2_width: float) -> list[Tooltip]:
    """Draw `estimates`, which has a row per arm and `x`. Arms are dodged so that equal values do not overlap."""
    lines, tooltips = [], []
    arm_count = estimates["arm"].nunique()
    log2_gaps = np.diff(np.log2(np.unique(estimates["x"])))
    dodge_width = min(
        0.016 * log2_width * (arm_count - 1), 0.1 * log2_width, 0.45 * (np.median(log2_gaps) if len(log2_gaps) else 1)
    )
    dodge_factors = 2 ** np.linspace(-dodge_width / 2, dodge_width / 2, arm_count)
    for dodge_factor, (arm_index, arm_estimates) in zip(
        dodge_factors, estimates.sort_values("x").groupby("arm"), strict=True
    ):
        arm, x_values, y_values = (
            panel.arms[arm_index],
            arm_estimates["x"].to_numpy() * dodge_factor,
            arm_estimates["value"].to_numpy(),
        )
        if "low" in arm_estimates:
            draw_intervals(axes, arm, x_values, arm_estimates["low"], arm_estimates["high"])
        line_style: dict[str, Any] = get_arm_style(arm) | {"marker": "none"}
        lines += axes.plot(x_values, y_values, zorder=3, **line_style)
        draw_points(axes, arm, x_values, y_values, (arm_estimates["coverage"] < 1).to_numpy())
        is_overflow = ((arm_estimates["answered"] == 0) & (arm_estimates["overflowed"] > 0)).to_numpy()
        _mark_overflow(axes, arm, x_values, y_values, is_overflow)
        tooltips += build_tooltips(x_values, y_values, arm_estimates["tooltip"])
    axes.set_ylim(axes.get_ylim())  # ends autoscaling, since stripes are computed in display coordinates
    draw_overlap_stripes(axes, lines)
    return tooltips


def _mark_overflow(
    axes: Axes, arm: ReportArm, x_values: np.ndarray, y_values: np.ndarray, is_overflow: np.ndarray
) -> None:
    """Draw a cross at the first overflowing length, at the height of the last scored point. It is not a score."""
    if not is_overflow.any():
        return
    overflow_index, colour = int(is_overflow.argmax()), get_arm_style(arm)["color"]
    scored_indices = np.flatnonzero(~np.isnan(y_values[:overflow_index]))
    if len(scored_indices):
        last_scored_index = scored_indices[-1]
        axes.plot(
            [x_values[last_scored_index], x_values[overflow_index]],
            [y_values[last_scored_index]] * 2,
            color=colour,
            linewidth=0.5,
            linestyle=(0, (1, 3)),
        )
        axes.plot(x_values[overflow_index], y_values[last_scored_index], color=colour, zorder=5, **_OVERFLOW_STYLE)
    else:
        axis_transform = axes.get_xaxis_transform()
        axes.plot(
            x_values[overflow_index],
            0,
            color=colour,
            transform=axis_transform,
            clip_on=False,
            zorder=5,
            **_OVERFLOW_STYLE,
        )
