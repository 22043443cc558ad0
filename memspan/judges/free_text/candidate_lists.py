"""Detect a response that contains the gold answer only as one of several candidates."""

import re

from memspan.judges.free_text.normalisation import MONTH_NAMES
from memspan.judges.free_text.tokenisation import FUNCTION_WORDS, extract_content_stems, tokenise_text

_SEPARATOR = re.compile(r"([,;/|\n\u3001]|\b(?:or|and)\b)")
_TRAILING_REMARK = re.compile(r"(?<=\.\n)\([^()]{1,200}\)")  # such as a citation
_MAX_ITEM_WORDS = 3
_ITEM_STOP_WORDS = frozenset(
    tokenise_text("a an the my your 's in at on maybe perhaps possibly it is was could might be")
)
_ELABORATION_MARKER = re.compile(r"\b(?:including|located|specifically|namely|especially|like)\b")
_DISCOURSE_STEMS = frozenset(
    extract_content_stems(
        "therefore thus hence however yes well sure actually information history conversation chat answer "
        "final mentioned indeed likely currently now notes reasoning earlier previously something similar "
        "json item value result source message confidence la le el der die das est es ist"
    )
)
_EXCLUSIVE_CATEGORIES = [
    frozenset(extract_content_stems(category))
    for category in (
        MONTH_NAMES,
        "monday tuesday wednesday thursday friday saturday sunday",
        "red orange yellow green blue purple pink brown black white grey gray",
    )
]


def _is_bare_item(segment: str) -> bool:
    item_tokens = [token for token in tokenise_text(segment) if token not in _ITEM_STOP_WORDS]
    return (
        len(item_tokens) <= _MAX_ITEM_WORDS
        and FUNCTION_WORDS.isdisjoint(item_tokens)
        and not _ELABORATION_MARKER.search(segment)
    )


def _count_adjacent_candidates(answer_index: int, direction: int, segments: list[str], known_stems: set[str]) -> int:
    """Count unknown items before (`direction` -1) or after (1) `answer_index`. An item joined by "or" counts as 2."""
    candidate_count = 0
    index = answer_index
    while 0 <= index + 2 * direction < len(segments) and candidate_count < 2:
        separator = segments[index + direction]
        index += 2 * direction
        stems = extract_content_stems(segments[index])
        is_bare_item = _is_bare_item(segments[index])
        if not is_bare_item:
            # The first item of a list is in the same segment as the introductory clause.
            is_first_item = direction < 0 and separator != "\n" and not segments[index].rstrip(" *").endswith(":")
            stems = stems[-1:] if is_first_item else stems[:1] if separator == "or" else []
        if any(stem not in known_stems for stem in stems):
            candidate_count += 2 if separator == "or" else 1
        if not is_bare_item:
            break
    return candidate_count


def _is_in_delimited_list(expected_stems: set[str], known_stems: set[str], text: str) -> bool:
    segments = _SEPARATOR.split(_TRAILING_REMARK.sub("", text))
    answer_index = next(
        (
            index
            for index in range(0, len(segments), 2)
            if expected_stems.intersection(extract_content_stems(segments[index]))
        ),
        None,
    )
    if answer_index is None:
        return False
    preceding_count = (
        _count_adjacent_candidates(answer_index, -1, segments, known_stems)
        if _is_bare_item(segments[answer_index].partition(".")[0])
        else 0
    )
    is_item_end = extract_content_stems(segments[answer_index])[-1] in known_stems and not segments[
        answer_index
    ].rstrip(' *"').endswith(".")
    can_list_continue = is_item_end or _is_bare_item(segments[answer_index])
    return (
        preceding_count
        + (_count_adjacent_candidates(answer_index, 1, segments, known_stems) if can_list_continue else 0)
        >= 2
    )


def _is_in_undelimited_list(expected_stems: set[str], known_stems: set[str], text: str) -> bool:
    """Return whether `expected_stems` occur among other stems with no function word or punctuation between them."""
    for phrase in re.split(r"[:\n]", text):
        if expected_stems.isdisjoint(extract_content_stems(phrase)):
            continue
        stem_sequences: list[list[str]] = [[]]
        for token in re.findall(r"\w+|[^\w\s*]", phrase.rstrip(". ")):
            if stems := extract_content_stems(token):
                stem_sequences[-1] += stems
            else:
                stem_sequences.append([])
        stem_sequence = next(
            (stem_sequence for stem_sequence in stem_sequences if expected_stems.intersection(stem_sequence)), []
        )
        return len(set(stem_sequence) - known_stems) >= (2 if len(stem_sequences) == 1 else 4)
    return False


def _has_same_category_candidate(expected_stems: set[str], known_stems: set[str], text: str) -> bool:
    lines = text.split("\n") if len(text.split()) > 2 * _MAX_ITEM_WORDS else [text]
    sentence = next((line for line in lines if expected_stems.intersection(extract_content_stems(line))), "")
    unknown_stems = set(extract_content_stems(sentence)) - known_stems
    if any(expected_stems <= category and unknown_stems & category for category in _EXCLUSIVE_CATEGORIES):
        return True
    type_prefixes = {stem[:5] for stem in expected_stems if stem.startswith(("date_", "time_"))}
    return sum(stem[:5] in type_prefixes for stem in unknown_stems) >= 2


def lists_competing_candidates(expected_stems: set[str], known_stems: set[str], text: str) -> bool:
    """Return whether `text` lists alternatives to `expected_stems`. `known_stems` are from the question and gold."""
    known_stems = known_stems | _DISCOURSE_STEMS
    if not any(stem.startswith("date_") for stem in expected_stems):  # a date does not compete with a name
        known_stems |= {stem for stem in extract_content_stems(text) if stem.startswith(("date_", "year_"))}
    return any(
        predicate(expected_stems, known_stems, text)
        for predicate in (_is_in_delimited_list, _is_in_undelimited_list, _has_same_category_candidate)
    )
