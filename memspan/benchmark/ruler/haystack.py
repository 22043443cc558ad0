"""Adds a RULER haystack to a history, and locates the evidence in it. HELMET's copies of RULER also use this."""

import re
from collections.abc import Sequence
from itertools import pairwise

from memspan.benchmark.datasets.dataset import DatasetHistory, QuestionEntry, get_session_indices, map_text_range
from memspan.episodes import Gold
from memspan.events import Question

TextRange = tuple[int, int]
_WORD_COUNT_FAMILIES = ("cwe", "fwe")
_DOCUMENT_START = re.compile(r"\bDocument \d+:")


def add_haystack_question(
    history: DatasetHistory, haystack: str, question_id: str, question: Question, gold: Gold, prefix: str = ""
) -> None:
    """Append `prefix + haystack` as one document, then the question. `gold.question_type` selects the evidence."""
    mappings = history.add_document(prefix + haystack)
    evidence_ranges, is_required = _find_evidence(haystack, question.text, gold)
    spans = tuple(
        span
        for start, end in evidence_ranges
        for span in map_text_range(mappings, len(prefix) + start, len(prefix) + end)
    )
    history.questions.append(
        QuestionEntry(
            question_id, question, gold, len(history), get_session_indices(spans), spans if is_required else ()
        )
    )


def _find_evidence(haystack: str, question: str, gold: Gold) -> tuple[list[TextRange], bool]:
    """Return the ranges that `oracle` reads, and whether all of them are known to be required."""
    family, outputs = gold.question_type, gold.accepted
    if family in _WORD_COUNT_FAMILIES:  # every word affects the counts, but a subset of the list may suffice
        return [(0, len(haystack))], False
    if family == "qa":
        document_ranges = _find_answer_documents(haystack, outputs)
        return document_ranges, len(document_ranges) == 1
    ranges_by_output = [_find_statements(family, haystack, question, output) for output in outputs]
    is_required = all(len(ranges) == 1 for ranges in ranges_by_output)
    return [text_range for ranges in ranges_by_output for text_range in ranges], is_required


def _find_statements(family: str, haystack: str, question: str, output: str) -> list[TextRange]:
    """Return the ranges of the statements that define `output`, or else of its occurrences."""
    output_pattern = re.escape(output)
    if family == "niah":
        needles = re.finditer(rf"One of the special magic \w+ for (\S+) is: {output_pattern}(?![\w-])", haystack)
        ranges = [match.span() for match in needles if match[1] in question]
    elif family == "vt":
        ranges = _find_ranges(rf"VAR {output_pattern} = (?:VAR )?\w+", haystack)
    elif family == "json-kv":
        ranges = _find_ranges(rf'{re.escape(question)}"?\s*:\s*"?{output_pattern}', haystack)
    else:
        ranges = []
    return ranges or _find_ranges(rf"(?<!\w){output_pattern}(?!\w)", haystack)


def _find_ranges(pattern: str, text: str) -> list[TextRange]:
    return [match.span() for match in re.finditer(pattern, text)]


def _find_answer_documents(haystack: str, answers: Sequence[str]) -> list[TextRange]:
    if {answer.lower() for answer in answers} & {"yes", "no"}:  # occurrences of these words do not locate evidence
        return []
    answer_pattern = re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, answers))})(?!\w)", re.IGNORECASE)
    boundaries = [0, *(match.start() for match in _DOCUMENT_START.finditer(haystack)), len(haystack)]
    return [(start, end) for start, end in pairwise(boundaries) if answer_pattern.search(haystack, start, end)]
