"""Judge answers to yes/no and multiple-choice questions."""

import re

from memspan.judges.free_text.conclusion import ParsedResponse
from memspan.judges.free_text.refusals import is_refusal, remove_refusal_clauses
from memspan.judges.free_text.tokenisation import compute_stem_recall, extract_content_stems

_YES_PATTERN = re.compile(r"\b(?:yes|yeah|yep)\b")
_NO_PATTERN = re.compile(r"\bnope\b|\bno\b(?! [a-z])|\bno (?:or|and|yes|i|you|it|they|he|she|we)\b")
_NEGATION = re.compile(r"\b(?:not|never|no|alone)\b|n't")
_OPTION_SEPARATOR = re.compile(r"[,:?] | or ")
_QUESTION_WORD = re.compile(r"\W*(?:which|what|who|when|where|how|did|do|does|was|were|is|are|have|had)\b")
_RANKING_MARKER = re.compile(r"\b(?:first|before|after|earlier|earliest|recently|last|later|more|most)\b|\*\*")
_NON_SELECTING_CLAUSE = re.compile(
    r"^(?:since|because)\b.{1,300},|\bbetween\b[^,]{1,200},|(?:\bnot|n't)\b[^,;.\n]{0,120}"
)
_COMPARISON = re.compile(r"\b(before|after|than|followed by|while|whereas|then|as|since|because|compared)\b")
_EARLIER_QUESTION = re.compile(r"\b(?:first|earlier)\b")


def parse_polarity(gold: str) -> bool | None:
    """Return True if `gold` starts with "yes", False if it starts with "no", and otherwise None."""
    prefix_match = re.match(r"\W*(yes\b|no\b(?! \w))", gold)
    return prefix_match[1] == "yes" if prefix_match else None


def matches_polarity(question: str, expected_polarity: bool, response: ParsedResponse) -> bool:
    has_yes, has_no = bool(_YES_PATTERN.search(response.text)), bool(_NO_PATTERN.search(response.text))
    if has_yes or has_no:
        return has_yes != has_no and has_yes == expected_polarity
    question_stems = set(extract_content_stems(question))
    statement = max(response.conclusion, key=lambda sentence: compute_stem_recall(question_stems, sentence))
    if statement.endswith("?") or compute_stem_recall(question_stems, statement) < 0.3 or is_refusal(statement):
        return False
    return bool(_NEGATION.search(statement)) != expected_polarity


def parse_options(question: str, gold: str) -> tuple[set[str], set[str]] | None:
    """Return the stems unique to the correct option and to the distractors, or None if `question` has no options."""
    question_prefix, _, last_option = question.rpartition(" or ")
    if not question_prefix:
        return None
    clauses = _OPTION_SEPARATOR.split(question_prefix)
    question_index = max((index for index, clause in enumerate(clauses) if _QUESTION_WORD.match(clause)), default=0)
    option_stems = [set(extract_content_stems(clause)) for clause in (*clauses[question_index + 1 :], last_option)]
    if len(option_stems) == 1 and re.match(r"\W*(?:wh|how)", clauses[question_index]):
        return None
    if len(option_stems) == 1:  # no comma separates the options, as in "Did I take the bus or the train?"
        option_stems.append(set(extract_content_stems(clauses[-1])[-len(option_stems[0]) :]))
    unique_stems = [
        stems.difference(*(other_stems for other_stems in option_stems if other_stems is not stems))
        for stems in option_stems
    ]
    correct_stems, *distractor_sets = sorted(
        unique_stems, key=lambda stems: compute_stem_recall(stems, gold), reverse=True
    )
    min_recall = max(0.3, 2 * compute_stem_recall(distractor_sets[0], gold))
    if not distractor_sets[0] or compute_stem_recall(correct_stems, gold) < min_recall:
        return None
    return correct_stems, set().union(*distractor_sets)


def _selects_correct_option(
    question: str, correct_stems: set[str], distractor_stems: set[str], statement: str
) -> bool | None:
    """Return whether `statement` selects the correct option, or None if it mentions no option."""
    main_clause, *remaining_segments = _COMPARISON.split(_NON_SELECTING_CLAUSE.sub("", statement))
    for segment in (main_clause, *remaining_segments[1::2]):
        mentioned_stems = [
            stem for stem in extract_content_stems(segment) if stem in correct_stems or stem in distractor_stems
        ]
        if not mentioned_stems:
            continue
        correct_recall = compute_stem_recall(correct_stems, segment)
        distractor_recall = compute_stem_recall(distractor_stems, segment)
        if min(correct_recall, distractor_recall) > 0.5 and re.search(r"\b(?:or|both)\b", segment):
            return False
        is_correct_option = (
            mentioned_stems[0] in correct_stems
            if correct_recall == distractor_recall
            else correct_recall > distractor_recall
        )
        # If `question` asks which came first, "A came after B" selects B.
        inverse_relation = "after" if _EARLIER_QUESTION.search(question) else "before"
        is_inverse_comparison = (
            segment is main_clause
            and inverse_relation in remaining_segments[:1]
            and compute_stem_recall(correct_stems | distractor_stems, " ".join(remaining_segments)) > 0
        )
        return is_correct_option != (is_inverse_comparison and " first" not in main_clause)
    return None


def matches_option(
    question: str, correct_stems: set[str], distractor_stems: set[str], response: ParsedResponse
) -> bool:
    statements = [remove_refusal_clauses(sentence) for sentence in response.conclusion]
    statements = [
        statement for statement in statements if compute_stem_recall(correct_stems | distractor_stems, statement)
    ]
    ranking_statements = [statement for statement in statements if _RANKING_MARKER.search(statement)]
    if (
        not ranking_statements
        and compute_stem_recall(distractor_stems, _NON_SELECTING_CLAUSE.sub("", "\n".join(statements))) >= 0.5
    ):
        return False
    selections = (
        _selects_correct_option(question, correct_stems, distractor_stems, statement)
        for statement in ranking_statements or statements
    )
    return next((selection for selection in selections if selection is not None), False)
