import re
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from memspan import Backbone, Completion, Gold, InputError
from memspan.judges.base import Case, JudgeRunner, build_judge
from memspan.judges.helmet.long_qa import MultipleChoice
from memspan.judges.helmet.overlap import compute_rouge_l, compute_token_f1
from memspan.judges.long_form import LongFormGold, decode_gold

WORDS = st.lists(st.sampled_from(["ox", "elk", "bee", "7"]), min_size=1, max_size=14)
FACTS = st.sets(st.sampled_from(["f1", "f2", "f3"]), min_size=1)


class FactChecker(Backbone):
    def generate(self, prompts):
        fact_lists = [[{*re.findall(r"f\d", part)} for part in prompt.text.split("Statement:")] for prompt in prompts]
        return [Completion("yes" if premise >= hypothesis else "no") for premise, hypothesis in fact_lists]


@given(WORDS, WORDS)
def test_rouge_l_matches_the_recursive_definition(response, answer):
    @cache
    def get_lcs_length(first, second):
        if not (first and second):
            return 0
        if first[0] == second[0]:
            return 1 + get_lcs_length(first[1:], second[1:])
        return max(get_lcs_length(first[1:], second), get_lcs_length(first, second[1:]))

    expected = 2 * get_lcs_length(tuple(response), tuple(answer)) / (len(response) + len(answer))
    assert compute_rouge_l(" ".join(response), [" ".join(answer)]) == pytest.approx(expected)


def test_rouge_l_is_undefined_without_ascii_words():
    assert compute_rouge_l("時間", ["時間"]) is None


def test_polar_answer_gets_no_partial_f1():
    assert (compute_token_f1("no idea", "No."), compute_token_f1("red idea", "Red.")) == (0, 2 / 3)


@pytest.mark.parametrize(
    ("response", "expected_score"),
    [
        *((text, 1) for text in ("B", "b", "(B)", "**B**", "B. John C. Reed", "The answer is B.", "john c reed")),
        *(
            (text, 0)
            for text in ("A", "A or B", "A, B, C", "B/C", "Piet", "A man did it", "", "B. John C. Reed\nC. Ana")
        ),
    ],
)
def test_multiple_choice_needs_exactly_the_right_option(response, expected_score):
    gold = Gold("B. John C. Reed", "", accepted=("Piet", "John C. Reed", "Ana"))
    assert MultipleChoice().score_case(Case("Who?", gold, response)).score == expected_score


@given(
    st.lists(FACTS, min_size=4, max_size=4),
    st.lists(st.tuples(FACTS, st.lists(st.integers(0, 5), max_size=4)), min_size=1, max_size=4),
)
def test_citation_metrics_match_their_set_definitions(passage_facts, statements):
    def is_supported(facts, numbers):
        return facts <= {fact for number in numbers for fact in passage_facts[number - 1]}

    supported_count = precise_count = citation_count = 0
    for facts, all_numbers in statements:
        numbers = all_numbers[:3] if {*all_numbers} <= {1, 2, 3, 4} else []
        citation_count += len(numbers)
        if is_supported(facts, numbers):
            supported_count += 1
            precise_count += sum(
                is_supported(facts, [number]) or not is_supported(facts, numbers[:index] + numbers[index + 1 :])
                for index, number in enumerate(numbers)
            )
    passages = tuple((number, " ".join(sorted(facts))) for number, facts in enumerate(passage_facts, 1))
    response = " ".join(
        f"Facts {' '.join(sorted(facts))} {''.join(f'[{number}]' for number in numbers)}."
        for facts, numbers in statements
    )
    gold = LongFormGold("", "asqa", "asqa", answer_groups=(("x",),), passages=passages)
    stored_gold = decode_gold(gold.select_cited_passages(response).to_json())
    judge = build_judge(f"match,entailment={__name__}:FactChecker")
    (verdict,) = JudgeRunner(judge, 1).judge_cases([Case("?", stored_gold, response)], None)
    assert verdict.metrics["citation_recall"] == supported_count / len(statements)
    assert verdict.metrics["citation_precision"] == precise_count / max(citation_count, 1)


def test_entailment_refuses_a_model_that_cannot_reply():
    with pytest.raises(InputError, match="use nli:NAME"):
        build_judge("match,entailment=extractive")
