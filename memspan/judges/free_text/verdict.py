"""Decide whether a response matches the gold answer, or decline if the evidence is mixed."""

import re

from memspan.judges.free_text.choice_answers import matches_option, matches_polarity, parse_options, parse_polarity
from memspan.judges.free_text.conclusion import ParsedResponse
from memspan.judges.free_text.gold_quantities import parse_accepted_quantities
from memspan.judges.free_text.normalisation import normalise_characters, normalise_numbers
from memspan.judges.free_text.phrase_answers import matches_order, matches_phrase, parse_ordered_items
from memspan.judges.free_text.quantity_answers import matches_quantity
from memspan.judges.free_text.refusals import is_refusal, refuses_question, remove_premises
from memspan.text.replies import strip_reasoning

_GUESS = re.compile(
    r"\b(?:(?:could|might|may)(?: also)? (?:be|have)|maybe|perhaps|possibly|either|alternatively|possibilities"
    r"|candidates)\b"
)
_ENGLISH_WORD = re.compile(r"\b(?:wh(?:at|ich|o|en|ere|y)|how|did|does|is|the|my|you|i)\b")
# Negations and disjunctions in other languages, whose scope the rules cannot parse.
_NON_ENGLISH_QUALIFIER = re.compile(
    r"\b(?:nicht|kein\w*|oder|pas|ou|nao|sino|niet|\u043d\u0435)\b|[\u4e0d\u6ca1\u6216]|\u306a\u3044|\u307e\u305b\u3093"
)
_REASONING_TAG = re.compile(r"<[^<>\s]{0,20}(?:think|thought)[^<>\s]{0,20}>")


def _normalise_for_exact_match(text: str) -> str:
    return " ".join(normalise_characters(text).split()).strip(" .?!\"'*")


def is_correct_response(
    question: str, gold: str, response: str, *, question_type: str = "", unanswerable: bool = False
) -> bool | None:
    """Return whether `response` matches `gold` as an answer to `question`, or None if the rules cannot decide.

    `question_type` may be one of LongMemEval's types. Counts of days, weeks and months may be off by
    one for `temporal-reasoning`, and `single-session-preference` is left unjudged because its gold
    answer is a rubric. If `unanswerable` is true, the correct response is a refusal.
    """
    if question_type == "single-session-preference" and not unanswerable:
        return None
    if (answer := strip_reasoning(response)) is None or _REASONING_TAG.search(answer):
        return None
    response = answer
    gold = str(gold)  # LongMemEval's files store some answers as integers
    normalised_response = _normalise_for_exact_match(response)
    if not response.strip():
        return False
    if normalised_response == _normalise_for_exact_match(gold):
        return True
    if normalised_response == _normalise_for_exact_match(question):
        return False
    if re.fullmatch(r"\+?[\d ().-]{8,24}", normalise_numbers(gold)) and re.search(r"\d{3}\)?[ -]\d{3}", gold):
        digits = re.findall(r"\d", gold)  # an identifier, such as a phone number, has arbitrary separators
        gold, response = "".join(digits), re.sub("[ ().-]{0,2}".join(digits), "".join(digits), response)
    parsed_response = ParsedResponse(response, question, gold)
    if parsed_response.is_copied_history or not parsed_response.conclusion:
        return False
    if unanswerable:
        return _matches_refusal(parsed_response)
    question, gold = normalise_numbers(normalise_characters(question)), normalise_numbers(normalise_characters(gold))
    is_match = _matches_gold(question, gold, parsed_response, question_type)
    if is_match is False and not _ENGLISH_WORD.search(question) and gold.strip() in parsed_response.text:
        return None
    return _confirm_match(gold, parsed_response) if is_match else is_match


def _matches_refusal(response: ParsedResponse) -> bool | None:
    if any(is_refusal(remove_premises(sentence)) for sentence in response.conclusion):
        return True
    return None if any(map(is_refusal, response.get_preceding_sentences(6) + response.conclusion)) else False


def _matches_gold(question: str, gold: str, response: ParsedResponse, question_type: str) -> bool | None:
    if (expected_polarity := parse_polarity(gold)) is not None:
        return matches_polarity(question, expected_polarity, response)
    if expected_items := parse_ordered_items(question, gold):
        return matches_order(expected_items, response)
    if expected_quantities := parse_accepted_quantities(question, gold):
        return matches_quantity(
            question, expected_quantities, response, allow_off_by_one=question_type == "temporal-reasoning"
        )
    if option_stems := parse_options(question, gold):
        return matches_option(question, *option_stems, response)
    return matches_phrase(question, gold, response)


def _confirm_match(gold: str, response: ParsedResponse) -> bool | None:
    """Return the verdict on a response that contains the gold answer, but may not commit to it."""
    if len(_GUESS.findall(response.text)) > 1 + len(_GUESS.findall(gold)):
        return False if " or " in response.text and " or " not in gold else None
    is_qualified = any(
        not predicate(gold) and any(map(predicate, response.conclusion))
        for predicate in (refuses_question, _NON_ENGLISH_QUALIFIER.search)
    )
    return None if is_qualified or response.exceeds_word_limit else True
