"""Measures and wraps the text of figures. Widths are in inches."""

import textwrap
from collections.abc import Sequence
from functools import cache
from itertools import pairwise
from statistics import fmean

from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from memspan.plots.figures.fonts import escape_missing_glyphs, get_font_families

_ROW_LABEL_SIZE = 6.5
_MAX_UNWRAPPED_WIDTH, _WRAPPED_WIDTH = 1.75, 1.45  # of row labels; one wrapped label makes every row higher


def measure_text_width(text: str, font_size: float, weight: str = "normal") -> float:
    """Kerning is ignored, so the result is an upper bound."""
    return font_size * sum(_measure_character_width(character, weight) for character in text) / 72


@cache
def _measure_character_width(character: str, weight: str) -> float:
    """Return the advance width in ems. The enclosing bars make a space and side bearings measurable."""
    font = FontProperties(family=list(get_font_families()), size=1, weight=weight)
    enclosed_width, bars_width = (
        text_to_path.get_text_width_height_descent(text, font, ismath=False)[0] for text in (f"|{character}|", "||")
    )
    return enclosed_width - bars_width


def wrap_text(text: str, max_width: float, font_size: float, weight: str = "normal") -> list[str]:
    """Return `text` as lines of at most `max_width`. All labels that contain user text pass through this."""
    lines: list[str] = []
    for word in escape_missing_glyphs(text).split():
        if lines and measure_text_width(f"{lines[-1]} {word}", font_size, weight) <= max_width:
            lines[-1] += f" {word}"
        else:
            lines += _split_word(word, max_width, font_size, weight)
    return lines


def _split_word(word: str, max_width: float, font_size: float, weight: str) -> list[str]:
    """Split a `word` that is too wide, after a hyphen if possible."""
    if (width := measure_text_width(word, font_size, weight)) <= max_width:
        return [word]
    for character_count in range(int(len(word) * max_width / width), 1, -1):
        pieces = textwrap.wrap(word, character_count)
        if all(measure_text_width(piece, font_size, weight) <= max_width for piece in pieces):
            return pieces
    return list(word)


class RowLabels:
    """The category labels of a y axis, first at the top."""

    def __init__(self, names: Sequence[str]) -> None:
        needs_wrapping = any(len(wrap_text(name, _MAX_UNWRAPPED_WIDTH, _ROW_LABEL_SIZE)) > 1 for name in names)
        max_width = _WRAPPED_WIDTH if needs_wrapping else _MAX_UNWRAPPED_WIDTH
        self._lines = [wrap_text(name, max_width, _ROW_LABEL_SIZE) or [""] for name in names]
        self.width = 0.14 + max(measure_text_width(line, _ROW_LABEL_SIZE) for lines in self._lines for line in lines)
        line_counts = list(map(len, self._lines))  # a label may extend into the free space of a shorter neighbour
        self.row_height = 0.05 + 0.095 * max(map(fmean, pairwise(line_counts)), default=line_counts[0])
        self.total_height = len(names) * self.row_height

    def draw_labels(self, axes: Axes) -> None:
        axes.tick_params(axis="y", left=False, length=0, pad=3)
        axes.set_yticks(
            range(len(self._lines)), ["\n".join(lines) for lines in self._lines], linespacing=1, size=_ROW_LABEL_SIZE
        )
        axes.set_ylim(len(self._lines) - 0.5, -0.5)
