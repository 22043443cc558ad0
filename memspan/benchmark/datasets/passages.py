"""Splits a long text into passages by character count, because tokenising a whole data file takes minutes."""

import re
from collections.abc import Iterator

MAX_PASSAGE_CHARACTERS = 600  # about 100 words, as in retrieval benchmarks
_MIN_PASSAGE_CHARACTERS = MAX_PASSAGE_CHARACTERS // 4
# In order of preference: the end of a paragraph, a line, a sentence, a list item, a word.
_BOUNDARY_PATTERNS = [
    re.compile(pattern)
    for pattern in (r"\n\s*\n", r"\n", r"[.!?][\"')\]]* (?![a-z])|[\u3002\uff01\uff1f]", r"[,;] ", r"\s")
]
_NON_WHITESPACE = re.compile(r"\S")


def format_heading(title: str | None) -> str:
    """Return the prefix of each passage of a document with this `title`."""
    return f"({title}) " if title else ""


def iter_passage_spans(text: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end offsets of each passage. Only whitespace lies between passages."""
    boundary = 0
    while match := _NON_WHITESPACE.search(text, boundary):
        start = match.start()
        boundary = _find_next_boundary(text, start)
        yield start, start + len(text[start:boundary].rstrip())


def _find_next_boundary(text: str, start: int) -> int:
    max_end = start + MAX_PASSAGE_CHARACTERS
    if max_end >= len(text):
        return len(text)
    for pattern in _BOUNDARY_PATTERNS:
        if boundaries := [match.end() for match in pattern.finditer(text, start + _MIN_PASSAGE_CHARACTERS, max_end)]:
            return boundaries[-1]
    return max_end
