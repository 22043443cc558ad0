"""The options of figures for a paper, and the caption that holds the text that they omit."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from string import ascii_lowercase

from memspan.errors import InputError
from memspan.plots.figures.chart import Cell, Chart

WIDTH_INCHES = {"one-column": 3.25, "two-column": 6.75}


@dataclass(frozen=True)
class FigureOptions:
    titles: bool = True
    footnotes: bool = True
    width: str | None = None

    def __post_init__(self) -> None:
        if self.width is not None and self.width not in WIDTH_INCHES:
            raise InputError(f"width must be {' or '.join(WIDTH_INCHES)}; got {self.width!r}")


def extract_caption(chart: Chart, options: FigureOptions) -> tuple[list[Cell], str]:
    """Return the cells of `chart` without the text that `options` omits, and a caption with that text, if any."""
    cells = chart.cells
    if options.titles and options.footnotes:
        return cells, ""
    prefixes = [f"({_format_cell_letter(index)}) " for index in range(len(cells))] if len(cells) > 1 else [""]
    sentences, titles = [f"{chart.title}."], [cell.title for cell in cells]
    if not options.titles:
        common_title, titles = _split_titles(titles)
        sentences = [f"{chart.title}: {common_title}."] if common_title else sentences
        if any(titles):
            sentences.append("; ".join(prefix + title for prefix, title in zip(prefixes, titles, strict=True)) + ".")
    if not options.footnotes:
        sentences += _merge_notes([cell.note for cell in cells], prefixes)
    return [
        replace(cell, title=prefix + title, note=cell.note if options.footnotes else "")
        for cell, prefix, title in zip(cells, prefixes, titles, strict=True)
    ], " ".join(sentences)


def _format_cell_letter(index: int) -> str:
    repeat_count, letter_index = divmod(index, len(ascii_lowercase))
    return ascii_lowercase[letter_index] * (repeat_count + 1)


def _split_titles(titles: Sequence[str]) -> tuple[str, list[str]]:
    """Return the fields that all `titles` have, and the other fields of each."""
    title_fields = [re.split(r" · |\n", title) for title in titles]
    common_fields = [text for text in title_fields[0] if all(text in fields for fields in title_fields)]
    own_titles = [", ".join(text for text in fields if text not in common_fields) for fields in title_fields]
    return ", ".join(dict.fromkeys(common_fields)), own_titles


def _merge_notes(notes: Sequence[str], prefixes: Sequence[str]) -> list[str]:
    """Return each distinct sentence of `notes` once, after the `prefixes` of its cells unless all cells have it."""
    prefixes_by_sentence = defaultdict(list)
    for note, prefix in zip(notes, prefixes, strict=True):
        for sentence in dict.fromkeys(re.split(r"(?<=\.) (?=[A-Z*])", note)):
            prefixes_by_sentence[sentence].append(prefix)
    common_sentences = [text for text, owners in prefixes_by_sentence.items() if len(owners) == len(notes)]
    return common_sentences + [
        "".join(owners) + text for text, owners in prefixes_by_sentence.items() if text and len(owners) < len(notes)
    ]
