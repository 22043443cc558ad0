"""Wraps a legend's labels and chooses its column count."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from matplotlib.artist import Artist
from matplotlib.figure import Figure

from memspan.plots.figures.text import measure_text_width, wrap_text

_FONT_SIZE = 7.0
_ROW_HEIGHT, _HANDLE_WIDTH, _COLUMN_GAP = 0.13, 0.25, 0.1  # inches


@dataclass(frozen=True)
class LegendLayout:
    handles: Sequence[Artist]
    label_lines: list[list[str]]
    column_count: int

    @property
    def width(self) -> float:
        label_widths = (
            max(measure_text_width(line, _FONT_SIZE) for lines in column for line in lines)
            for column in self._split_columns()
        )
        return max(sum(_HANDLE_WIDTH + width + _COLUMN_GAP for width in label_widths) - _COLUMN_GAP, 0)

    @property
    def height(self) -> float:
        return max((_ROW_HEIGHT * sum(map(len, column)) + 0.04 for column in self._split_columns()), default=0)

    def _split_columns(self) -> list[list[list[str]]]:
        """Return the labels of each column, in matplotlib's order."""
        column_length, remainder = divmod(len(self.handles), self.column_count)
        edges = [index * column_length + min(index, remainder) for index in range(self.column_count + 1)]
        return [self.label_lines[start:end] for start, end in pairwise(edges) if start < end]

    def draw_legend(self, figure: Figure, top_left: tuple[float, float]) -> None:
        if self.handles:
            figure.legend(
                self.handles,
                ["\n".join(lines) for lines in self.label_lines],
                loc="upper left",
                bbox_to_anchor=top_left,
                ncols=self.column_count,
                fontsize=_FONT_SIZE,
                frameon=False,
                borderpad=0,
                borderaxespad=0,
                labelspacing=0.3,
                handlelength=2.1,
                handletextpad=0.4,
                columnspacing=1.0,
            )


def fit_legend(handles: Sequence[Artist], max_width: float, max_column_count: int = 6) -> LegendLayout:
    """Return the lowest layout within `max_width`. Labels are wrapped to half of it only if that saves three rows."""
    candidates = []
    for wrap_width, height_penalty in ((max_width, 0.0), ((max_width - _COLUMN_GAP) / 2, 2.5 * _ROW_HEIGHT)):
        label_lines = [
            wrap_text(str(handle.get_label()), wrap_width - _HANDLE_WIDTH, _FONT_SIZE) or [""] for handle in handles
        ]
        for column_count in range(1, max_column_count + 1):
            layout = LegendLayout(handles, label_lines, column_count)
            if column_count == 1 or layout.width <= max_width:
                candidates.append((layout.height + height_penalty, layout))
    return min(candidates, key=lambda candidate: candidate[0])[1]
