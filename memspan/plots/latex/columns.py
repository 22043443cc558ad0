"""Fits a table's columns to one column of a two-column article, by wrapping text and splitting the table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from memspan.plots.latex.text import escape_latex, estimate_text_width

LINE_WIDTH = 226.0  # points; a column of the `article` class with `twocolumn` has 229.5
_COLUMN_GAP = 5.0
_MAX_WORD_WIDTH = 60.0  # a wider word may break
_TEXT_COLUMN_WIDTH = 58.0  # a column of text is not wrapped to less than this
_INTERVAL_PATTERN = re.compile(r"\S+ \[\S+ \S+\]")
_ATOM_PATTERN = re.compile(r"\[[^][ ]+ [^][ ]+\]|≤?[\d.]+ (?:[KMGT]i)?B\b|\S+")


@dataclass(frozen=True)
class Column:
    heading: str
    cells: Sequence[str]
    is_text: bool  # aligned left

    @cached_property
    def natural_width(self) -> float:
        return max(map(estimate_text_width, {self.heading, *self.cells}))

    @cached_property
    def min_width(self) -> float:
        """The width with wrapped headings, and each interval below its value."""
        pieces = (piece for text in {self.heading, *self.cells} for piece in _split_pieces(text))
        piece_width = max((estimate_text_width(piece.rstrip()) for piece in pieces), default=0)
        has_long_text = self.is_text and max(map(estimate_text_width, self.cells)) > _TEXT_COLUMN_WIDTH
        return max(piece_width, _TEXT_COLUMN_WIDTH * has_long_text)

    @cached_property
    def interval_width(self) -> float:
        """The width with each interval beside its value."""
        intervals = (match[0] for cell in self.cells if (match := _INTERVAL_PATTERN.match(cell)))
        return max([self.min_width, *map(estimate_text_width, intervals)])


def split_columns(key_columns: list[Column], value_columns: list[Column]) -> list[list[Column]]:
    """Return groups of columns that fit `LINE_WIDTH`. Each begins with `key_columns`."""
    groups = [list(key_columns)]
    for column in value_columns:
        is_overfull = _compute_free_width([other.min_width for other in (*groups[-1], column)]) < 0
        if is_overfull and len(groups[-1]) > len(key_columns):
            groups.append(list(key_columns))
        groups[-1].append(column)
    return groups


def allocate_widths(columns: Sequence[Column]) -> list[float]:
    """Use the free width to join intervals to their values, then to unwrap text, then the other columns."""
    widths = [column.interval_width for column in columns]
    if _compute_free_width(widths) < 0:
        widths = [column.min_width for column in columns]
    for is_text in (True, False):
        deficits = [
            (column.natural_width - width) * (column.is_text == is_text)
            for column, width in zip(columns, widths, strict=True)
        ]
        fraction = min(max(_compute_free_width(widths), 0) / (sum(deficits) or 1), 1)
        widths = [width + fraction * deficit for width, deficit in zip(widths, deficits, strict=True)]
    return widths


def wrap_cell(text: str, max_width: float) -> list[str]:
    lines = [""]
    for piece in _split_pieces(text):
        if lines[-1] and estimate_text_width(lines[-1] + piece.rstrip()) > max_width + 1e-6:
            lines.append("")
        lines[-1] += piece
    return [escape_latex(line.strip()) for line in lines]


def _compute_free_width(widths: Sequence[float]) -> float:
    return LINE_WIDTH - sum(widths) - _COLUMN_GAP * (len(widths) - 1)


@lru_cache(4096)
def _split_pieces(text: str) -> tuple[str, ...]:
    """Split `text` where a line may break: at spaces, and within a long word after punctuation, or else anywhere."""
    pieces: list[str] = []
    for atom in _ATOM_PATTERN.findall(text):
        is_long = estimate_text_width(atom) > _MAX_WORD_WIDTH
        for part in re.findall(r".[^-_/:=,]*[-_/:=,]*", atom) if is_long else [atom]:
            pieces += part if estimate_text_width(part) > _MAX_WORD_WIDTH else [part]
        pieces[-1] += " "
    return tuple(pieces)
