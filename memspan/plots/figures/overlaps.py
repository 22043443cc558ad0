"""Keeps coincident lines visible at their true positions, by alternating their colours."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

_STRIPE_POINTS = 4.0
_OVERLAP_POINTS = 0.9  # lines that are nearer than this hide each other


def draw_overlap_stripes(axes: Axes, lines: Sequence[Line2D]) -> None:
    """Where several of `lines` coincide, redraw each on its share of the stripes. The limits of `axes` must be set."""
    if len(lines) < 2:
        return
    pixels_per_point = axes.figure.dpi / 72
    x_edges = np.arange(axes.bbox.x0, axes.bbox.x1, _STRIPE_POINTS * pixels_per_point)
    y_edges = np.empty((len(lines), len(x_edges)))
    for index, line in enumerate(lines):
        vertices = axes.transData.transform(line.get_xydata())
        x_values, y_values = vertices[vertices[:, 0].argsort()].T
        y_edges[index] = np.interp(x_edges, x_values, y_values, left=np.nan, right=np.nan)
    is_near = np.abs(y_edges[:, None] - y_edges[None]) < _OVERLAP_POINTS * pixels_per_point
    for index, (line, is_overlap) in enumerate(zip(lines, is_near[..., :-1] & is_near[..., 1:], strict=True)):
        line_counts, ranks = is_overlap.sum(axis=0), is_overlap[:index].sum(axis=0)
        stripes = np.flatnonzero((line_counts > 1) & (np.arange(len(ranks)) % np.maximum(line_counts, 1) == ranks))
        if len(stripes):
            edge_indices = np.column_stack([stripes, stripes + 1, stripes + 1]).ravel()
            vertices = np.column_stack([x_edges[edge_indices], y_edges[index, edge_indices]])
            vertices = axes.transData.inverted().transform(vertices)
            vertices[2::3] = np.nan
            axes.plot(*vertices.T, color=line.get_color(), linewidth=1.3, solid_capstyle="butt", zorder=3.5)
