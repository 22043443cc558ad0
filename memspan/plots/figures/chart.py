"""A figure's content, which is independent of its size and of the text that is drawn."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from memspan.plots.figures.tooltips import Tooltip

COLUMN_WIDTH = 3.4  # inches
PAGE_WIDTH = 2 * COLUMN_WIDTH


@dataclass
class Cell:
    """One plot. `draw_plot` returns its tooltips in data coordinates."""

    title: str
    draw_plot: Callable[[Axes], list[Tooltip]]
    legend: Sequence[Artist] = ()
    note: str = ""
    warning: str = ""
    left_margin: float = 0.5  # inches reserved for the y-axis labels
    height: float = 1.85  # of the axes
    group: str = ""  # cells of one group share a legend, so equal labels must have equal styles


@dataclass
class Chart:
    name: str
    title: str
    numeric_frame: pd.DataFrame
    cells: list[Cell]
    cell_width: float = COLUMN_WIDTH  # if the report has no `width` option
    min_cell_width: float = 3.0


def combine_cells(
    name: str, title: str, cell_results: Iterable[tuple[Cell, pd.DataFrame] | None], is_wide: bool = False
) -> Iterator[Chart]:
    """Yield one chart of the (cell, data) pairs in `cell_results`, or nothing if all are None.

    If `is_wide`, each cell spans the page, and its legend is beside the axes.
    """
    if nonempty_results := [pair for pair in cell_results if pair]:
        frame = pd.concat([frame for _, frame in nonempty_results], ignore_index=True)
        yield Chart(name, title, frame, [cell for cell, _ in nonempty_results], PAGE_WIDTH if is_wide else COLUMN_WIDTH)
