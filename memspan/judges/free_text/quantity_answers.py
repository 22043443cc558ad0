"""Judge numeric answers. One quantity is selected from the response, so listing candidates does not score."""

import re
from dataclasses import replace
from itertools import pairwise

from memspan.judges.free_text.conclusion import ParsedResponse
from memspan.judges.free_text.gold_quantities import exclude_question_quantities
from memspan.judges.free_text.quantities import Quantity, get_preceding_text, is_calculation_result, parse_quantities
from memspan.judges.free_text.refusals import is_refusal, remove_refusal_clauses
from memspan.judges.free_text.retractions import remove_retractions
from memspan.judges.free_text.tokenisation import extract_content_stems

_LIST_SEPARATOR = re.compile(r"(?:[\W_]|\b(?:or|and|maybe|perhaps|possibly|either|is|was|it|could|might|be)\b)*")
_EXPLANATION_MARKER = re.compile(r"[:=(]")
_PREMISE_CLAUSE = re.compile(r"(?:(?:^|\n)(?:since|given|as|if|while|although)\b|\bbecause\b|\()[^,)\n]*$")
_YEAR_CONTEXT = re.compile(r"\b(?:in|of|since|from|until|[a-z]+(?:ary|ber)) $")
# The rubric accepts a count that is off by one, but model judges reject it for a count up to this.
_MAX_DISPUTED_COUNT = 7


def _get_singular_noun(quantity: Quantity) -> str:
    return quantity.noun.removesuffix("s")


def _is_in_year_range(quantity: Quantity) -> bool:
    return 1900 < quantity.low < 2100 and not quantity.dimension


def _is_in_candidate_list(
    actual_quantity: Quantity, quantities: list[Quantity], text: str, expected_quantities: list[Quantity]
) -> bool:
    for left_quantity, right_quantity in pairwise(quantities):
        if actual_quantity not in (left_quantity, right_quantity):
            continue
        adjacent_quantity = right_quantity if actual_quantity is left_quantity else left_quantity
        is_alternative = any(quantity.equals_quantity(adjacent_quantity) for quantity in expected_quantities[1:])
        if is_alternative or adjacent_quantity.equals_quantity(actual_quantity):
            continue
        separator = text[left_quantity.end : right_quantity.start]
        left_noun, right_noun = _get_singular_noun(left_quantity), _get_singular_noun(right_quantity)
        are_same_kind = left_noun == right_noun or not left_noun or not right_noun
        are_same_kind = are_same_kind or left_quantity.dimension == right_quantity.dimension != ""
        if are_same_kind and _LIST_SEPARATOR.fullmatch(separator) and not _EXPLANATION_MARKER.search(separator):
            # A total may be adjacent to the list of its addends, on a separate line.
            return not is_calculation_result(actual_quantity, text) or "\n" not in separator
    return False


def _filter_candidates(
    question: str, expected_quantity: Quantity, text: str, quantities: list[Quantity]
) -> list[Quantity]:
    def is_year(quantity: Quantity) -> bool:
        return _is_in_year_range(quantity) and bool(_YEAR_CONTEXT.search(get_preceding_text(quantity, text)))

    if exclude_question_quantities(question, [expected_quantity]):
        quantities = exclude_question_quantities(question, quantities)
    return [
        quantity
        for quantity in quantities
        if quantity.dimension == expected_quantity.dimension
        or not quantity.dimension
        or not expected_quantity.dimension
        if not is_year(quantity) or _is_in_year_range(expected_quantity)
    ]


def _select_salient_quantity(
    question: str, expected_quantity: Quantity, text: str, candidates: list[Quantity]
) -> Quantity:
    """Return the candidate that `text` presents as its answer, using the unit but not the value of the gold."""
    question_stems = set(extract_content_stems(question))

    def compute_salience(quantity: Quantity) -> tuple[int, ...]:
        preceding_text = get_preceding_text(quantity, text)
        following_text = text[quantity.end : quantity.end + 25].partition("\n")[0]
        unit_stems = extract_content_stems(f"{quantity.noun} {following_text}")[:3]
        return (
            quantity.dimension == expected_quantity.dimension
            or not (quantity.dimension or (expected_quantity.dimension and _get_singular_noun(quantity))),
            not _PREMISE_CLAUSE.search(preceding_text)
            and ("ago" in question_stems or not following_text.lstrip("* ").startswith("ago")),
            quantity.start if preceding_text.rstrip(" *$").endswith("=") else 0,
            is_calculation_result(quantity, text),
            text.count("**", 0, quantity.start) % 2,
            quantity.unit_size == expected_quantity.unit_size,
            bool(expected_quantity.dimension)
            or not _get_singular_noun(quantity)
            or not question_stems.isdisjoint(unit_stems),
        )

    return max(candidates, key=compute_salience)


def _is_accepted_quantity(actual_quantity: Quantity, expected_quantities: list[Quantity]) -> bool:
    return any(quantity.equals_quantity(actual_quantity) for quantity in expected_quantities) or any(
        quantity.unit_size == actual_quantity.unit_size
        and quantity.low <= actual_quantity.low <= actual_quantity.high <= quantity.high
        for quantity in expected_quantities[1:]
    )


def _is_off_by_one(actual_quantity: Quantity, expected_quantity: Quantity) -> bool:
    adjacent_counts = (
        replace(expected_quantity, low=expected_quantity.low + offset, high=expected_quantity.high + offset)
        for offset in (-1, 1)
    )
    return actual_quantity.low > 0 and any(count.equals_quantity(actual_quantity) for count in adjacent_counts)


def matches_quantity(
    question: str, expected_quantities: list[Quantity], response: ParsedResponse, *, allow_off_by_one: bool
) -> bool | None:
    primary_quantity = expected_quantities[0]
    passages = [response.conclusion]
    if not any(map(is_refusal, response.conclusion)):
        passages += [[sentence] for sentence in reversed(response.get_preceding_sentences(3))]
    for sentences in passages:
        text = remove_retractions(question, "\n".join(map(remove_refusal_clauses, sentences)))
        if _is_in_year_range(primary_quantity):
            text = text.replace("year_", "")
        quantities = parse_quantities(text)
        if candidates := _filter_candidates(question, primary_quantity, text, quantities):
            actual_quantity = _select_salient_quantity(question, primary_quantity, text, candidates)
            if _is_in_candidate_list(actual_quantity, quantities, text, expected_quantities):
                return False
            if _is_accepted_quantity(actual_quantity, expected_quantities):
                return True
            if (
                allow_off_by_one
                and primary_quantity.is_calendar_count
                and _is_off_by_one(actual_quantity, primary_quantity)
            ):
                return True if primary_quantity.low > _MAX_DISPUTED_COUNT else None
            # Another quantity may be the answer, or the response may give the addends without their sum.
            total = sum(quantity.low for quantity in candidates)
            if " and " in question:
                candidates.append(replace(actual_quantity, low=total, high=total))
            return None if any(map(primary_quantity.equals_quantity, candidates)) else False
        if primary_quantity.high == 0:
            return bool(re.search(r"\bnone\b|\bno [a-z]", text))
        if primary_quantity.period and primary_quantity.low == 1:
            frequency_adverb = "daily" if primary_quantity.period == "day" else f"{primary_quantity.period}ly"
            return bool(re.search(rf"\b(?:{frequency_adverb}|(?:every|each) {primary_quantity.period})\b", text))
    return False
