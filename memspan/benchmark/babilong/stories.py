"""Reads a bAbI file, whose lines are `N sentence` or `N question<tab>answer<tab>supporting line numbers`."""

import re
from pathlib import Path
from typing import NamedTuple

from memspan.benchmark.fields import normalise_unicode
from memspan.errors import InputError
from memspan.files import cache_by_file_version, read_text

MAX_FILE_CHARACTERS = 16 << 20
MAX_STORY_LINES = 1000
_NUMBERED_LINE = re.compile(r"(\d{1,9})\s+(\S.*)")
# After the question mark, spaces or `|` are accepted in place of tabs.
_FIELD_SEPARATOR = re.compile(r"[\s|]+")


class StoryQuestion(NamedTuple):
    location: str
    story_number: int
    line_number: int  # within the story
    facts: tuple[str, ...]  # the story's statements before the question
    question: str
    target: str
    supporting_indices: tuple[int, ...]  # into `facts`


def _parse_answer(text: str, fact_indices: dict[int, int], location: str) -> tuple[str, tuple[int, ...]]:
    """Parse the `text` after a question into its answer and the indices of its supporting facts."""
    fields = [field for field in _FIELD_SEPARATOR.split(text) if field]
    line_numbers = []
    while len(fields) > 1 and re.fullmatch(r"\d{1,9}", fields[-1]):
        line_numbers.append(int(fields.pop()))
    if not fields:
        raise InputError(f"{location}: the question has no answer")
    if unknown_numbers := set(line_numbers) - fact_indices.keys():
        raise InputError(f"{location}: the supporting line {min(unknown_numbers)} is not an earlier fact of its story")
    return " ".join(fields), tuple(sorted({fact_indices[number] for number in line_numbers}))


@cache_by_file_version
def load_story_questions(path: Path) -> list[StoryQuestion]:
    questions, facts, fact_indices = [], list[str](), dict[int, int]()
    story_number = previous_number = 0
    for file_line_number, line in enumerate(normalise_unicode(read_text(path, MAX_FILE_CHARACTERS)).split("\n"), 1):
        if not (line := line.strip()):
            continue
        location = f"{path}, line {file_line_number}"
        if not (match := _NUMBERED_LINE.fullmatch(line)):
            raise InputError(f"{location}: expected a line of a bAbI story, such as '1 Mary went to the office.'")
        if (number := int(match[1])) == 1:
            story_number, facts, fact_indices = story_number + 1, [], {}
        elif number != previous_number + 1:
            raise InputError(f"{location}: it has the number {number}; expected 1 or {previous_number + 1}")
        elif number > MAX_STORY_LINES:
            raise InputError(f"{location}: its story has more than the limit of {MAX_STORY_LINES:,} lines")
        previous_number = number
        text, question_mark, answer_text = match[2].partition("?")
        if question_mark:
            if not facts:
                raise InputError(f"{location}: the question precedes every fact of its story")
            target, supporting_indices = _parse_answer(answer_text, fact_indices, location)
            question = " ".join(text.split()) + "?"
            questions.append(
                StoryQuestion(location, story_number, number, (*facts,), question, target, supporting_indices)
            )
        elif re.search(r"[\t|]\s*\d[\d ]*$", text):
            raise InputError(f"{location}: it has supporting line numbers, but no question mark")
        else:
            fact_indices[number] = len(facts)
            facts.append(" ".join(text.split()))
    if not questions:
        raise InputError(f"{path} contains no questions")
    return questions
