"""Parse the quantities that a gold answer accepts."""

import re
from dataclasses import replace

from memspan.judges.free_text.quantities import Quantity, get_unit, is_calculation_result, parse_quantities
from memspan.judges.free_text.tokenisation import extract_content_stems

_QUANTITY_QUESTION = re.compile(
    r"\bhow (?:many|much|long|old|often|far)\b|\bwhat(?:'s)?(?: \w+){0,4} "
    r"(?:total|amount|percentage|average|difference|cost|price|speed|age|time)\b"
)
_COUNTED_NOUN = re.compile(r"\b(?:how many|number of) (?:more |total |different )?(\w+)")
_QUALIFIER_STEMS = frozenset(extract_content_stems("approximately around roughly over nearly almost ago old"))


def exclude_question_quantities(question: str, quantities: list[Quantity]) -> list[Quantity]:
    """Return the `quantities` that do not occur in `question`."""
    question_quantities = {(quantity.low, quantity.noun.removesuffix("s")) for quantity in parse_quantities(question)}
    return [
        quantity
        for quantity in quantities
        if (quantity.low, quantity.noun.removesuffix("s")) not in question_quantities
    ]


def _is_entire_answer(quantity: Quantity, gold: str) -> bool:
    remaining_text = gold[: quantity.start] + " " + gold[quantity.end :]
    has_non_unit_noun = bool(quantity.noun) and not quantity.dimension
    return not has_non_unit_noun and _QUALIFIER_STEMS.issuperset(
        extract_content_stems(re.sub(r"\(.{0,200}?\)", "", remaining_text))
    )


def _is_alternative_answer(quantity: Quantity, gold: str) -> bool:
    sentence_suffix = gold[quantity.end :].partition(". ")[0]
    return "acceptable" in sentence_suffix or bool(re.search(r"\bor \W?$", gold[: quantity.start]))


def parse_accepted_quantities(question: str, gold: str) -> list[Quantity]:
    """Return the primary quantity followed by its alternatives, or [] if `gold` is not a single quantity."""
    quantities = parse_quantities(gold)
    quantities = exclude_question_quantities(question, quantities) or [
        quantity for quantity in quantities if _is_entire_answer(quantity, gold)
    ]
    if not quantities or not (_QUANTITY_QUESTION.search(question) or _is_entire_answer(quantities[0], gold)):
        return []
    has_multiple_questions = len(re.findall(r"\bhow (?:many|much|long|old|often|far)\b", question)) > 1
    if len(quantities) > 1 and has_multiple_questions:
        return []
    primary_quantity = next(
        (quantity for quantity in quantities if is_calculation_result(quantity, gold)), quantities[0]
    )
    accepted_quantities = [
        primary_quantity,
        *(
            quantity
            for quantity in quantities
            if quantity is not primary_quantity and _is_alternative_answer(quantity, gold)
        ),
    ]
    noun_match = _COUNTED_NOUN.search(question)
    dimension, unit_size = get_unit(noun_match[1] if noun_match else "")
    return [
        quantity if quantity.dimension else replace(quantity, dimension=dimension, unit_size=unit_size)
        for quantity in accepted_quantities
    ]
