"""Draws points with intervals at their true positions. Markers that coincide are nested, so that each stays visible."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from memspan.plots.figures.overlaps import draw_overlap_stripes
from memspan.plots.figures.tooltips import Tooltip, build_tooltips

_OVERLAP_POINTS = 2.0  # markers whose centres are nearer than this, in typographic points, hide each other
_NESTING_STEP = 3.0  # by which a marker is larger than the one in front of it
_MAX_LINE_MARKER_SIZE = 7.5
_SINGLE_POINT_SCALE = 1.4  # a marker without a line needs more weight


@dataclass(frozen=True)
class PointSeries:
    label: str
    style: dict[str, Any]
    points: (
        pd.DataFrame
    )  # `x`, `value`, `low`, `high`, `coverage` and `tooltip`, in the order in which a line joins them

    @property
    def has_line(self) -> bool:
        return len(self.points) > 1

    @property
    def marker_style(self) -> dict[str, Any]:
        scale = 1 if self.has_line else _SINGLE_POINT_SCALE
        return self.style | {"linestyle": "none", "markersize": scale * self.style["markersize"], "label": self.label}

    def build_handle(self) -> Line2D:
        return Line2D([], [], **self.style | {"label": self.label} if self.has_line else self.marker_style)


def draw_point_series(axes: Axes, all_series: Sequence[PointSeries], zero_position: float = 0.0) -> list[Tooltip]:
    """Draw `all_series` on `axes`, whose limits must be set. An `x` of 0 is drawn at `zero_position`."""
    lines, tooltips = [], []
    drawn_centres, drawn_sizes = np.empty((0, 2)), np.empty(0)
    # Single points go first, and therefore in front: a line shows where its hidden point is, but they have no line.
    for series in sorted(all_series, key=lambda series: series.has_line):
        points, style = series.points, series.style
        x_values, y_values = points["x"].clip(lower=zero_position).to_numpy(), points["value"].to_numpy()
        bounds = np.column_stack([points["low"], points["high"], np.full(len(points), np.nan)]).ravel()
        interval_style: dict[str, Any] = {
            "color": style["color"],
            "linewidth": 0.6,
            "alpha": 0.5,
            "marker": "_",
            "ms": 3,
            "mew": 0.6,
        }
        axes.plot(np.repeat(x_values, 3), bounds, zorder=2, **interval_style)
        if series.has_line:
            line_style: dict[str, Any] = style | {"marker": "none"}
            lines += axes.plot(x_values, y_values, zorder=3, **line_style)
        tooltips += build_tooltips(x_values, y_values, points["tooltip"])
        centres = axes.transData.transform(np.column_stack([x_values, y_values])) * 72 / axes.figure.dpi
        distances = np.linalg.norm(centres[:, None] - drawn_centres[None], axis=2)
        front_sizes = np.where(distances < _OVERLAP_POINTS, drawn_sizes, -np.inf).max(axis=1, initial=-np.inf)
        max_size = _MAX_LINE_MARKER_SIZE if series.has_line else None  # many lines can converge on one point
        sizes = np.clip(front_sizes + _NESTING_STEP, series.marker_style["markersize"], max_size)
        drawn_centres, drawn_sizes = np.concatenate([drawn_centres, centres]), np.concatenate([drawn_sizes, sizes])
        is_partial = (points["coverage"] < 1).to_numpy()
        for size, is_hollow in sorted({*zip(sizes, is_partial, strict=True)}):
            mask = (sizes == size) & (is_partial == is_hollow)
            marker_style: dict[str, Any] = (
                series.marker_style | {"markersize": size} | ({"markerfacecolor": "white"} if is_hollow else {})
            )
            z_order = 4 + (not series.has_line) + 1 / size
            axes.plot(x_values[mask], y_values[mask], zorder=z_order, clip_on=False, **marker_style)
    draw_overlap_stripes(axes, lines)
    return tooltips
