"""Lays charts out in inches, as rows of self-contained boxes: plots, and the legends that several plots share.

Matplotlib's own layout engines draw a figure again for every format saved, which would triple the time.
"""

import io
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from matplotlib.artist import Artist
from matplotlib.figure import Figure

from memspan.plots.figures.chart import PAGE_WIDTH, Cell, Chart
from memspan.plots.figures.legends import fit_legend
from memspan.plots.figures.options import WIDTH_INCHES, FigureOptions, extract_caption
from memspan.plots.figures.style import SECONDARY_COLOUR, use_report_style
from memspan.plots.figures.text import wrap_text
from memspan.plots.figures.tooltips import Tooltip

_MARGIN, _RIGHT_MARGIN, _X_LABEL_HEIGHT = 0.06, 0.19, 0.38
_TITLE_SIZE, _NOTE_SIZE = 8.0, 6.0
_LINE_HEIGHT = 1.3 / 72  # inches of height per point of font size
_MAX_SIDE_LEGEND_WIDTH, _MIN_WIDE_CELL_WIDTH = 2.7, 5.0
_WARNING_COLOUR = "#a32000"
# Omit dates so that the output is deterministic.
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"dpi": 200, "pil_kwargs": {"compress_level": 3}},
    "svg": {"metadata": {"Date": None}},
    "pdf": {"metadata": {"CreationDate": None}},
}


class _NotebookFigure(Figure):
    def _repr_png_(self) -> bytes:
        """IPython display hook, required for figures that are not registered with pyplot."""
        self.savefig(image := io.BytesIO(), format="png")
        return image.getvalue()


class Box(NamedTuple):
    """A region of a figure. All coordinates are inches from the figure's top left corner."""

    title: str
    left: float
    top: float
    width: float
    height: float
    tooltips: list[Tooltip]


@dataclass
class RenderedChart:
    chart: Chart
    figure: Figure
    boxes: list[Box]
    caption: str  # the text that the options left out of the figure

    def encode_image(self, image_format: str) -> bytes:
        with use_report_style():
            self.figure.savefig(image := io.BytesIO(), format=image_format, **_SAVE_OPTIONS[image_format])
        return image.getvalue()


class _BoxLayout:
    """The wrapped text and heights of a `cell`, or of a shared `legend` and `note` if `cell` is None."""

    def __init__(self, cell: Cell | None, legend: Sequence[Artist], note: str, width: float) -> None:
        text_width = width - 2 * _MARGIN
        self.cell, self.width = cell, width
        title, warning = (cell.title, cell.warning) if cell else ("", "")
        self.title_lines = [
            line for text in title.splitlines() for line in wrap_text(text, text_width, _TITLE_SIZE, "bold")
        ]
        self.warning_lines = wrap_text(warning, text_width, _NOTE_SIZE, "bold")
        self.note_lines = wrap_text(note, text_width, _NOTE_SIZE)
        self.has_side_legend = cell is not None and width > _MIN_WIDE_CELL_WIDTH
        self.legend = (
            fit_legend(legend, _MAX_SIDE_LEGEND_WIDTH, 1) if self.has_side_legend else fit_legend(legend, text_width)
        )
        header_points = len(self.title_lines) * _TITLE_SIZE + len(self.warning_lines) * _NOTE_SIZE
        self.header_height = _MARGIN + _LINE_HEIGHT * header_points + 0.05 * bool(header_points)
        self.axes_height = max(cell.height, self.legend.height * self.has_side_legend) if cell else 0
        # The offsets are from the bottom of the header.
        self.legend_offset = self.axes_height + _X_LABEL_HEIGHT if cell else 0
        self.note_offset = self.legend_offset + (0 if self.has_side_legend else self.legend.height)
        self.body_height = self.note_offset + len(self.note_lines) * _LINE_HEIGHT * _NOTE_SIZE + 0.03


@use_report_style()
def render_chart(chart: Chart, options: FigureOptions) -> RenderedChart:
    groups = _group_cells(chart.cells)
    chart = replace(chart, cells=[cell for group in groups for cell in group])
    cells, caption = extract_caption(chart, options)
    column_count, cell_width = _choose_grid(chart, options)
    rows = _arrange_rows(_group_cells(cells), column_count, cell_width)
    header_heights = [max(layout.header_height for layout in row) for row in rows]
    row_heights = np.add(header_heights, [max(layout.body_height for layout in row) for row in rows])
    figure = _NotebookFigure(figsize=(column_count * cell_width, row_heights.sum()), dpi=150)
    boxes = []
    for row, header_height, top in zip(rows, header_heights, row_heights.cumsum() - row_heights, strict=True):
        for column_index, layout in enumerate(row):
            left = column_index * cell_width
            tooltips = _draw_box(figure, layout, left, top, header_height)
            title = layout.cell.title if layout.cell else "legend and notes"
            boxes.append(Box(title, left, top, layout.width, header_height + layout.body_height, tooltips))
    return RenderedChart(chart, figure, boxes, caption)


def _group_cells(cells: Sequence[Cell]) -> list[list[Cell]]:
    groups = defaultdict(list)
    for index, cell in enumerate(cells):
        groups[cell.group or index].append(cell)
    return list(groups.values())


def _choose_grid(chart: Chart, options: FigureOptions) -> tuple[int, float]:
    """Return the column count and the width of a cell."""
    if options.width is None:
        return min(len(chart.cells), math.floor(PAGE_WIDTH / chart.cell_width + 1e-6)), chart.cell_width
    figure_width = WIDTH_INCHES[options.width]
    column_count = min(len(chart.cells), math.floor(figure_width / chart.min_cell_width))
    return column_count, figure_width / column_count


def _arrange_rows(groups: Sequence[Sequence[Cell]], column_count: int, cell_width: float) -> list[list[_BoxLayout]]:
    """A group's shared legend and note follow its last cell, and fill the rest of the row."""
    rows: list[list[_BoxLayout]] = [[]]
    for group in groups:
        is_shared = len(group) > 1 and cell_width <= _MIN_WIDE_CELL_WIDTH
        shared_note = group[0].note if is_shared and len({cell.note for cell in group}) == 1 else ""
        shared_handles = {handle.get_label(): handle for cell in group for handle in cell.legend if is_shared}
        if is_shared and rows[-1]:
            rows.append([])
        for cell in group:
            legend, note = () if is_shared else cell.legend, "" if shared_note else cell.note
            rows[-1].append(_BoxLayout(cell, legend, note, cell_width))
            if len(rows[-1]) == column_count:
                rows.append([])
        if shared_handles or shared_note:
            width = cell_width * (column_count - len(rows[-1]))
            rows[-1].append(_BoxLayout(None, list(shared_handles.values()), shared_note, width))
            rows.append([])
    return [row for row in rows if row]


def _draw_box(figure: Figure, layout: _BoxLayout, left: float, top: float, header_height: float) -> list[Tooltip]:
    figure_width, figure_height = figure.get_size_inches()

    def to_figure_coordinates(x_inches: float, y_inches: float) -> tuple[float, float]:
        return (left + x_inches) / figure_width, 1 - (top + y_inches) / figure_height

    def draw_text_lines(lines: list[str], y_inches: float, font_size: float, **style: str) -> float:
        for line in lines:
            y_inches += font_size * _LINE_HEIGHT
            position = to_figure_coordinates(_MARGIN, y_inches - font_size * _LINE_HEIGHT / 4)
            figure.text(*position, line, {"size": font_size, **style})
        return y_inches

    title_bottom = draw_text_lines(layout.title_lines, _MARGIN, _TITLE_SIZE, weight="bold")
    draw_text_lines(layout.warning_lines, title_bottom, _NOTE_SIZE, weight="bold", color=_WARNING_COLOUR)
    draw_text_lines(layout.note_lines, header_height + layout.note_offset, _NOTE_SIZE, color=SECONDARY_COLOUR)
    right, legend_position = layout.width, (_MARGIN, header_height + layout.legend_offset)
    if layout.has_side_legend:
        right -= layout.legend.width + _MARGIN
        legend_position = right, header_height
    layout.legend.draw_legend(figure, to_figure_coordinates(*legend_position))
    if (cell := layout.cell) is None:
        return []
    axes_size = (right - cell.left_margin - _RIGHT_MARGIN) / figure_width, layout.axes_height / figure_height
    axes = figure.add_axes((*to_figure_coordinates(cell.left_margin, header_height + layout.axes_height), *axes_size))
    tooltips = [tooltip for tooltip in cell.draw_plot(axes) if not math.isnan(tooltip.x + tooltip.y)]
    # Fix the labels' positions, which matplotlib otherwise computes from the tick labels for every format saved.
    axes.xaxis.set_label_coords(0.5, -0.2 / layout.axes_height)
    axes.yaxis.set_label_coords((0.19 - cell.left_margin) / (axes_size[0] * figure_width), 0.5)
    axes.set_title("", y=1)
    positions = axes.transData.transform(np.reshape([tooltip[:2] for tooltip in tooltips], (-1, 2))) / figure.dpi
    return [Tooltip(x, figure_height - y, tooltip.text) for (x, y), tooltip in zip(positions, tooltips, strict=True)]
