"""Judge answers that are names, phrases, dates, times or lists, by stem overlap with the gold answer."""

import re
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

from memspan.judges.free_text.candidate_lists import lists_competing_candidates
from memspan.judges.free_text.conclusion import ParsedResponse
from memspan.judges.free_text.normalisation import MONTH_NAMES
from memspan.judges.free_text.refusals import is_refusal, remove_refusal_clauses
from memspan.judges.free_text.retractions import remove_retractions
from memspan.judges.free_text.tokenisation import compute_stem_recall, extract_content_stems, tokenise_text

_MIN_ITEM_RECALL = 0.25  # an item of an ordered list only has to be identifiable
_MAX_GUESSABLE_STEMS = 5  # listing candidates is unlikely to match a longer answer
_MAX_EXACT_STEMS = 3  # in a gold answer of at most this many stems, one different word changes the meaning
_MIN_PARAPHRASE_RECALL = 0.4
_MIN_STEM_RECALL = 0.6  # of the gold stems that are not in the question; at 0.5, half of a two-word name would pass

_ORDER_QUESTION = re.compile(
    r"\b(?:order|sequence|chronological\w*)\b(?! (?:from|at) [^efs])|\b(?:first|earliest) to la"
)
_ORDER_MARKER = re.compile(
    r"\b(?:first(?:ly)?|second(?:ly)?|third(?:ly)?|then|next|finally|lastly|followed by|after that)\b"
    r"|(?:^| )\d[.)] |->|>"
)
_ITEM_SEPARATOR = re.compile(r"[,;\n]|\band\b")
_PARENTHETICAL = re.compile(r"\(([^()]{1,200})\)")
_QUOTED_TEXT = re.compile(r"(?<!\w)['\"](.{2,200}?)['\"](?!\w)")
_LOCATION_PREPOSITION = re.compile(r" (?:at|in|on) ")
_YEAR = re.compile(r"\byear_\d+")
_MONTH_STEMS = extract_content_stems(MONTH_NAMES)
_QUANTITY_STEMS = extract_content_stems("many much")
_URL_PREFIX = re.compile(r"\bhttps?://|\bwww\.")


def _split_items(gold: str, separator: re.Pattern[str]) -> list[set[str]]:
    return [stems for segment in separator.split(gold) if (stems := set(extract_content_stems(segment)))]


def parse_ordered_items(question: str, gold: str) -> list[set[str]]:
    """Return the stems unique to each item of `gold`, or [] if `question` does not ask for an order."""
    if not _ORDER_QUESTION.search(question) and not re.match(r"first\b.*\bthen\b", gold):
        return []
    gold = gold.partition(": ")[2] if re.match(r"[^,:]*\border\b[^,:]*: ", gold) else gold
    items = _split_items(gold, _ORDER_MARKER)
    if len(items) < 2:
        items = _split_items(gold, re.compile(r"[,;\n]"))
    unique_stems = [
        item_stems.difference(*(other_stems for other_stems in items if other_stems is not item_stems))
        for item_stems in items
    ]
    question_stems = set(extract_content_stems(question))
    unique_stems = [
        item_stems - question_stems
        if len(item_stems - question_stems) >= len(item_stems & question_stems)
        else item_stems
        for item_stems in unique_stems
        if item_stems
    ]
    return unique_stems if len(unique_stems) > 1 else []


def matches_order(items: list[set[str]], response: ParsedResponse) -> bool:
    stems = extract_content_stems("\n".join(map(remove_refusal_clauses, response.conclusion)))
    first_index_by_stem = {stem: index for index, stem in reversed(list(enumerate(stems)))}
    item_positions = []
    for item_stems in items:
        stem_indices = [first_index_by_stem[stem] for stem in item_stems if stem in first_index_by_stem]
        if len(stem_indices) < _MIN_ITEM_RECALL * len(item_stems):
            return False
        item_positions.append(median(stem_indices))
    return all(previous_position < next_position for previous_position, next_position in pairwise(item_positions))


def _expand_stems(text: str) -> set[str]:
    stems = extract_content_stems(text)
    actual_stems = set(stems)
    for stem in stems:
        if stem.startswith("time_"):  # with no a.m. or p.m., a time matches both
            actual_stems.update([stem[:-3]] if stem.endswith("m") else [stem + "_am", stem + "_pm"])
        elif stem.startswith("year_"):
            actual_stems.add(stem.removeprefix("year_"))
        elif stem.startswith("date_") and 1 <= (month := int(stem.split("_")[1])) <= 12:
            actual_stems.add(_MONTH_STEMS[month - 1])
    return actual_stems


def _has_numeric_mismatch(gold: str, expected_stems: set[str], text: str, actual_stems: set[str]) -> bool:
    """Dates, times and numbers must match exactly, but `text` may omit a year or an incidental count."""
    if any(stem.startswith(("date_", "time_")) for stem in expected_stems - actual_stems):
        return True
    years = set(_YEAR.findall(gold))
    if years and years.isdisjoint(actual_stems) and _YEAR.search(text):
        return True
    numbers = {stem for stem in expected_stems if stem[0].isdigit()}
    if numbers <= actual_stems:
        return False
    if len(numbers) > 1 or len(expected_stems) <= 3:
        return True
    counted_nouns = {stem for number, stem in pairwise(extract_content_stems(gold)) if number in numbers}
    return any(number[0].isdigit() and stem in counted_nouns for number, stem in pairwise(extract_content_stems(text)))


def _match_stems(gold: str, question_stems: set[str], text: str) -> set[str]:
    """Return the stems of `gold` that `text` contains, or an empty set if a required stem is missing."""
    stems = set(extract_content_stems(_YEAR.sub("", gold)))
    expected_stems = stems - question_stems or stems
    numbers = {stem for stem in expected_stems if stem[0].isdigit()}
    if len(numbers) > 1 and not question_stems.isdisjoint(_QUANTITY_STEMS):
        expected_stems = numbers
    actual_stems = _expand_stems(text)
    if _has_numeric_mismatch(gold, expected_stems, text, actual_stems):
        return set()
    items = [
        item_stems & expected_stems for item_stems in _split_items(gold, _ITEM_SEPARATOR) if item_stems & expected_stems
    ]
    is_list = len(items) > 2 or (" and " in gold and len(expected_stems) <= 6)
    if is_list and any(item_stems.isdisjoint(actual_stems) for item_stems in items):
        return set()
    return (
        expected_stems & actual_stems
        if len(expected_stems & actual_stems) >= _MIN_STEM_RECALL * len(expected_stems)
        else set()
    )


def _iter_answer_variants(gold: str, question_stems: set[str]) -> Iterator[str]:
    """Yield `gold` without parentheticals, then each substring that is a sufficient answer."""
    primary_answer = _PARENTHETICAL.sub("", gold)
    yield primary_answer
    yield from (
        parenthetical
        for parenthetical in _PARENTHETICAL.findall(gold)
        if " " not in parenthetical or parenthetical.startswith("or ")
    )
    if " or " in primary_answer and "," not in primary_answer:
        yield from (segment for segment in primary_answer.split(" or ") if not re.match("(?:an)?other", segment))
    titles = [
        title
        for title in _QUOTED_TEXT.findall(primary_answer)
        if not question_stems.issuperset(extract_content_stems(title))
    ]
    if len(titles) == 1:
        yield titles[0]
    # "The Blue Door on Mill Street" is matched by "The Blue Door".
    name_prefix = _LOCATION_PREPOSITION.split(primary_answer)[0]
    if (
        len(set(extract_content_stems(name_prefix)) - question_stems) > 1
        and not _ITEM_SEPARATOR.search(primary_answer)
        and len(primary_answer.split()) < 9
    ):
        yield name_prefix


def _substitutes_word(gold: str, text: str) -> bool:
    """Return whether `text` replaces a word of a short `gold`, or attaches one of its numbers to another noun."""
    expected_stems, actual_stems = extract_content_stems(gold), extract_content_stems(text)
    expected_pairs, actual_pairs = set(pairwise(expected_stems)), set(pairwise(actual_stems))
    return any(
        (left == other_left and (left[0].isdigit() and other_right in expected_stems))
        or (
            len(expected_stems) <= _MAX_EXACT_STEMS
            and (
                (left == other_left and right not in actual_stems)
                or (right == other_right and left not in actual_stems)
            )
        )
        for left, right in expected_pairs - actual_pairs
        for other_left, other_right in actual_pairs - expected_pairs
    )


def matches_phrase(question: str, gold: str, response: ParsedResponse) -> bool | None:
    question_stems = set(extract_content_stems(question))
    gold = _URL_PREFIX.sub("", gold)
    sentences = response.conclusion
    if not response.has_steps and not response.has_answer_marker and not any(map(is_refusal, sentences)):
        sentences = response.get_preceding_sentences(3) + sentences
    text = "\n".join(sentences)
    # Keep refusal and retraction clauses in `text` if `gold` itself contains one.
    if not is_refusal(gold):
        text = "\n".join(map(remove_refusal_clauses, sentences))
    if remove_retractions(question, gold) == gold:
        text = remove_retractions(question, text)
    text = _URL_PREFIX.sub("", text)
    if not extract_content_stems(gold):  # a name such as "The Who" is all function words
        return (
            bool(tokenise_text(gold)) and f" {' '.join(tokenise_text(gold))} " in f" {' '.join(tokenise_text(text))} "
        )
    known_stems = question_stems.union(extract_content_stems(gold))
    for variant in _iter_answer_variants(gold, question_stems):
        if matched_stems := _match_stems(variant, question_stems, text):
            if len(matched_stems) <= _MAX_GUESSABLE_STEMS and lists_competing_candidates(
                matched_stems, known_stems, text
            ):
                return False
            return None if _substitutes_word(variant, text) else True
    # Ignore whitespace in names: "Tech Corp" matches "TechCorp".
    if "".join(tokenise_text(gold)) == "".join(tokenise_text(text)) and not re.search(r"\d", gold):
        return True
    # A paraphrase of a long answer shares only some of its words.
    expected_stems = set(extract_content_stems(gold)) - question_stems
    is_paraphrase = _MIN_PARAPHRASE_RECALL <= compute_stem_recall(expected_stems, text) < _MIN_STEM_RECALL
    return None if is_paraphrase and not re.search(r"\d", gold) else False
