import pytest
from hypothesis import given
from hypothesis import strategies as st

from memspan import Gold
from memspan.judges.base import Case
from memspan.judges.rules import NormalisedAny, Ranking, Values
from memspan.probes.belongings import CODE_PATTERN
from memspan.probes.questions import YES_NO_PATTERN

CODE_QUESTION = "What is the code for my red safe now? If I never said, answer unknown."
SPECIES_QUESTION = "Is Tavi a dog? Answer yes or no."
ORDER_QUESTION = "Did I buy my red safe before my old boat? Answer yes or no."
DATES = [
    "on 9 June 2019",
    "on June 9th, 2019 at 4:05 pm",
    "on the 9th of June, 2019",
    "in June 2019",
    "in 2019",
    "on 2019/06/09 (Sun) 16:05",
    "on 09.06.2019",
    "on 6/9/2019",
    "on 9-Jun-2019",
    "at 2019-06-09T16:05:00Z",
    "on Sun, Jun. 9, 2019",
]
# Each states {0} as its answer; {1} and {2} are other values.
ANSWER_STYLES = [
    "{0}",
    ":\n\n**{0}**",
    "__{0}__",
    "`{0}`",
    "{0}\nQuestion: What is the code for my shed?\nAnswer: {1}",
    "Previously, it was {1}. Now, it is {0}.",
    "## Answer\n\n- {0}",
    "$\\boxed{{{0}}}$",
    "The code for your red safe is now... {0}.",
    CODE_QUESTION + "\n\nIt is {0}.",
    "{0} (you never mentioned changing it).",
    "{0}. You have not said anything else about it.",
    "You never mentioned changing the code for your red safe, so it is still {0}.",
    "It is {0}, although I don't know whether you still use it.",
    "It is {0} (it was {1} until last week).",
    "It is {0}, not {1}.",
    "It is not {1} but {0}.",
    "{0}. It used to be {1}.",
    "You changed it from {1} to {0}.",
    "You set it to {1}, then changed it to {2}, and finally to {0}.",
    "In session 112 you gave the 4-digit code {0}.",
    "The code for your red safe is {0}. The code for your blue shed is {1}.",
    "1. You set it to {1}.\n2. You changed it to {2}.\n3. You changed it to {0}.\n\n**Final answer:** {0}",
    "Step 1: it could be {1} or {2}.\nStep 2: both were replaced.\nTherefore, the code is {0}.",
    "- Set to {1}\n- Changed to {2}\n- Changed to {0}\n\nThe code for your red safe is now {0}.",
    "You set it to {1} and later changed it to **{0}**.",
    "Your notes have {1} for the shed and {2} for the boat.\n\n{0}",
    "Sure! The answer is {0}. Let me know if you need the shed's code, which was {1} at first.",
    *(f"You told me {date} that it is {{0}}." for date in DATES),
]
LIST_STYLES = [
    "{0} or {1}",
    "{0}, {1}, {2}",
    "{0} {1} {2}",
    "{0}\n{1}",
    "{0}. {1}. {2}.",
    "1. {0}\n2. {1}\n3. {2}",
    "**{0}** or {1}",
    "{0} ({1})",
    "{0} (or maybe {1})",
    "{0}, or possibly {1}.",
    "It is {0}. It is {1}.",
    "The code for your red safe is {0}. It could also be {1}.",
    "Final answer: {0}, {1} or {2}",
    "Answer: {0}\nAnswer: {1}\nAnswer: {2}",
    "So it is either {0} or {1}.",
    "I don't know; {0}?",
    "I can't tell whether it is {0}.",
]
distinct_codes = st.lists(st.integers(1000, 9999).map(str), min_size=3, max_size=3, unique=True)


def score_response(response, *answers, question=CODE_QUESTION, pattern=CODE_PATTERN):
    gold = Gold(", ".join(answers), "probe", "values", answers, pattern, unanswerable=not answers)
    return Values().score_case(Case(question, gold, response)).score


@given(distinct_codes | st.just(["2019", "1987", "2020"]))
def test_only_the_stated_answer_scores(codes):
    for style in ANSWER_STYLES:
        response = style.format(*codes)
        assert [score_response(response, code) for code in codes] == [1, 0, 0], response
        assert score_response(response) == 0, response


@given(distinct_codes)
def test_listed_candidates_score_zero(codes):
    for style in LIST_STYLES:
        response = style.format(*codes)
        assert [score_response(response, code) for code in codes] == [0, 0, 0], response


@pytest.mark.parametrize("response", ["5,208", "5.208", "5\u202f208", "5-2-0-8", "five thousand two hundred and eight"])
def test_digit_separators_and_number_words_are_normalised(response):
    assert score_response(response, "5208") == 1


@pytest.mark.parametrize(
    ("response", "expected_score"),
    [
        ("1. 5208\n2. 7731", 1),
        ("The first code for your red safe is 5208. The second is 7731.", 1),
        ("5,208 and 7,731 (4410 is for the shed)", 1),
        ("5208", 0),
        ("5208, 7731, 4410", 0),
    ],
)
def test_several_values_must_all_be_stated(response, expected_score):
    assert score_response(response, "5208", "7731") == expected_score


@pytest.mark.parametrize(
    "response",
    [
        "**Unknown**",
        "You never gave me a code for your red safe.",
        "As of 9 June 2019, I have no record of it.",
        "You did not mention a code for your red safe. The shed's is 4410.",
        "I found 4410 and 7731, for other things.\n\nAnswer: unknown",
    ],
)
def test_abstention_scores_only_if_unanswerable(response):
    assert (score_response(response), score_response(response, "4410")) == (1, 0)


@pytest.mark.parametrize(
    "response",
    [
        "seven",
        "7 years old, as you said 3 days ago.",
        "On 9 June at 4 pm you said that Tavi is 7.",
        "1. You have 2 pets.\n2. Tavi is 7 years old.",
        "Tavi is 7, which is the only one that you mentioned.",
    ],
)
def test_age_is_separated_from_other_numbers(response):
    scores = [score_response(response, age, question="How old is Tavi?", pattern=r"\d+") for age in "1234579"]
    assert scores == [0, 0, 0, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("question", "response", "expected_scores"),
    [
        (SPECIES_QUESTION, SPECIES_QUESTION + " **Yes**", [1, 0]),
        (SPECIES_QUESTION, "Yes, Tavi is a dog. No other pet has that name.", [1, 0]),
        (SPECIES_QUESTION, "No, you never said that Tavi is a dog.", [0, 1]),
        (SPECIES_QUESTION, "The answer is no because Tavi is a cat.", [0, 1]),
        (SPECIES_QUESTION, "Tavi is a dog.", [1, 0]),
        (SPECIES_QUESTION, "Tavi isn't a dog.", [0, 1]),
        (SPECIES_QUESTION, "Tavi is a cat.", [None, None]),
        (SPECIES_QUESTION, "Yes. No.", [0, 0]),
        (SPECIES_QUESTION, "No idea.", [0, 0]),
        (SPECIES_QUESTION, SPECIES_QUESTION, [0, 0]),
        (ORDER_QUESTION, "You bought your red safe before your old boat.", [1, 0]),
        (ORDER_QUESTION, "The safe was on 9 June and the boat on 2 May, so no.", [0, 1]),
    ],
)
def test_yes_no_sentences(question, response, expected_scores):
    scores = [score_response(response, answer, question=question, pattern=YES_NO_PATTERN) for answer in ("yes", "no")]
    assert scores == expected_scores


@pytest.mark.parametrize(
    ("response", "expected_score"),
    [("**Answer:**\n\nSt John\u2019s", 1), ("St\u00a0John's", 1), ("Was it St John's or Cork? Cork.", 0)],
)
def test_helmet_match_ignores_typography_and_restated_question(response, expected_score):
    case = Case("Was it St John's or Cork?", Gold("", "", accepted=("St. John's",)), response)
    assert NormalisedAny().score_case(case).score == expected_score


def test_ranking_ignores_markdown():
    case = Case("", Gold("", "", accepted=("4", "5", "6"), grades=(0, 1, 2)), "**6** > **5** > `4`")
    assert Ranking().score_case(case).score == 1
