import json

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from memspan.judges.free_text import is_correct_response
from perf.judge_agreement import compute_agreement, compute_coverage, judge_response, load_questions, load_verdicts

COUNT_QUESTION = "How many kites do I own?"
CITY_QUESTION = "Which city did I move to?"
COLOUR_QUESTION = "What colour is my kayak?"
CHOICE_QUESTION = "Which did I repair first, the fence or the garden shed?"
ORDER_QUESTION = "In what order did I visit the three ports?"
YES_NO_QUESTION = "Did I renew my library card?"
REASONING_TEMPLATE = "**Step 1: Notes**\n\n* Session 4: {}\n* Session 9: {}\n\n**Step 2: Reasoning**\n\n{}"

# A question, its gold answer, correct responses and incorrect responses.
CASES = [
    (
        COUNT_QUESTION,
        "12",
        [
            "twelve",
            "You own a dozen kites.",
            "12.0",
            "As of May 3, 2021, you own **12** kites.",
            "5 + 7 = 12",
        ],
        ["112", "1.2", "-12", "12,000", "13", "12 or 13", "12, 13, 14", "12 13 14", "12\n13\n14", "10-12"],
    ),
    (
        COUNT_QUESTION,
        "12",
        ["12 kites: 5 box kites and 7 deltas.", "Not 11, but 12.", "<think>11? 13?</think>12"],
        ["Not 12.", "I don't know if it is 12.", "It could be 12. It could be 13.", "12 kites or 14 kites"],
    ),
    (COUNT_QUESTION, "0", ["zero", "None."], ["1", "I have no idea."]),
    ("Which year did the mill open?", "2014", ["On May 3, 2014."], ["2015", "2013 or 2014"]),
    ("What was my previous target?", "100", ["It went from 100 to 150."], ["It went from 50 to 100."]),
    ("Which fruit?", "fig", ["A ripe fig."], ["fig plum pear", "It is fig. It is plum. It is pear."]),
    (COUNT_QUESTION, "I own three kites: 2 deltas and a box kite.", ["3"], ["2"]),
    ("How many kites and drones do I own?", "8", ["8 in all"], ["5 kites", "5 or 3"]),
    (
        "What did the piano cost?",
        "$2,500",
        ["2500 dollars", "$2.5k", "two thousand five hundred", "You paid $2,500.00 in 2019."],
        ["$250", "€2,500", "$2,501"],
    ),
    (
        "How long is the ferry ride?",
        "an hour and a half",
        ["90 minutes", "1.5 hours", "1 hour and 30 minutes", "one and a half hours"],
        ["1.5 days", "an hour", "30 minutes"],
    ),
    ("What is my best time?", "27 minutes and 5 seconds (or 27:05)", ["27:05"], ["27:50", "27 minutes"]),
    ("How often do I swim?", "Twice a week", ["two times per week"], ["twice a month", "once a week"]),
    ("How often do I swim?", "Once a week", ["weekly", "You swim every week."], ["daily"]),
    ("What share did I save?", "15%", ["fifteen percent"], ["$15", "5%"]),
    (
        "When is the recital?",
        "March 9th",
        ["9 March", "on Mar. 9, 2022", "2022-03-09", "3/9"],
        ["March 19", "May 9", "March 9, March 10, March 11", "March 9 or March 10"],
    ),
    ("When is the recital?", "March 9, 2022", ["9 March"], ["March 9, 2021"]),
    ("When do I get up?", "7:15 PM", ["19:15", "7:15 p.m.", "at 7:15"], ["7:15 am", "7:50 PM"]),
    (
        CITY_QUESTION,
        "Málaga",
        ["malaga", "Málaga, Spain", "You moved to Malaga, which you love.", "Not Porto but Malaga."],
        [
            "Porto",
            "Porto, not Malaga",
            "Malaga or Porto",
            "You moved to Porto or Malaga.",
            "Porto, Malaga, Lyon",
            "It is one of Porto, Lyon, Turin and Malaga.",
            "Porto Malaga Lyon Turin",
            "Malaga\nPorto\nLyon",
            "1. Porto\n2. Lyon\n3. Malaga",
            "Porto. Lyon. Malaga. Turin.",
            "I don't know whether it was Malaga.",
        ],
    ),
    (
        COLOUR_QUESTION,
        "blue",
        ["Blue.", "Your kayak is a deep blue."],
        ["red, blue, green or yellow", "red blue green", "blue\nred", "blueberry"],
    ),
    (
        "Where did I study?",
        "Royal College of Music (RCM)",
        ["RCM", "the Royal College of Music"],
        ["a college"],
    ),
    (
        "Which herbs did I plant?",
        "basil, thyme and sage",
        ["Sage, basil and thyme.", "- thyme\n- sage\n- basil"],
        [
            "basil and thyme",
            "basil, thyme, sage, mint, dill, chives",
            "mint, basil, dill, thyme, chives, sage",
        ],
    ),
    (
        ORDER_QUESTION,
        "Oslo, Riga, Gdansk",
        ["First Oslo, then Riga, and finally Gdansk.", "1. Oslo\n2. Riga\n3. Gdansk"],
        ["Riga, Oslo, Gdansk", "Oslo, Riga"],
    ),
    (
        CHOICE_QUESTION,
        "The fence",
        ["fence", "You repaired the fence before the garden shed.", "The garden shed came after the fence."],
        ["The shed", "the fence or the garden shed", "fence, garden shed", "The shed came before the fence."],
    ),
    ("Did I take the tram or the ferry?", "the ferry", ["You took the ferry."], ["tram", "tram or ferry"]),
    ("Who rang first, Ana, Bo or Cy?", "Ana", ["Ana rang first."], ["Bo", "Ana, Bo, Cy", "Ana or Bo"]),
    (
        YES_NO_QUESTION,
        "Yes.",
        ["Yes, last week.", "You renewed your library card."],
        ["No.", "yes and no", "yes no", "No, it was yesterday", "You did not renew your library card."],
    ),
    (
        YES_NO_QUESTION,
        "No",
        ["No, you didn't.", "You never renewed the card."],
        ["Yes", "yes or no", "I do not know."],
    ),
]


@pytest.mark.parametrize(
    ("question", "gold", "response", "expected"),
    [
        (question, gold, response, expected)
        for question, gold, correct_responses, incorrect_responses in CASES
        for expected, responses in (
            (True, [gold, *correct_responses]),
            (False, [*incorrect_responses, "", " \n", question]),
        )
        for response in responses
    ],
)
def test_verdict_matches_expected_label(question, gold, response, expected):
    assert is_correct_response(question, gold, response) is expected


@pytest.mark.parametrize(("response", "expected"), [("8", True), ("ten days", True), ("11 days", False)])
def test_temporal_counts_may_be_off_by_one(response, expected):
    question = "How many days ago did I sail?"
    assert is_correct_response(question, "9 days", response, question_type="temporal-reasoning") is expected
    assert not is_correct_response(question, "9 days", response, question_type="multi-session")


def test_only_calendar_counts_may_be_off_by_one():
    assert not is_correct_response(COUNT_QUESTION, "9", "10", question_type="temporal-reasoning")


@pytest.mark.parametrize(
    ("question", "gold", "response", "expected"),
    [
        (COUNT_QUESTION, "7", "You previously had 4 kites, but now you own 7.", True),
        (COUNT_QUESTION, "7", "You had 4 kites, and now you have 7.", True),
        (COUNT_QUESTION, "7", "It went from 4 to 7.", True),
        (COUNT_QUESTION, "7", "You used to own 7 kites, but now you own 4.", False),
        (CITY_QUESTION, "Lyon", "You moved from Turin to Lyon.", True),
        (CITY_QUESTION, "Lyon", "You previously lived in Lyon, but now you live in Turin.", False),
    ],
)
def test_update_is_judged_by_current_value(question, gold, response, expected):
    assert is_correct_response(question, gold, response, question_type="knowledge-update") is expected


@pytest.mark.parametrize(
    "refusal",
    [
        "I don't know.",
        "I don't have the capability to look that up.",
        "Answer: not in the sessions.",
        "You never mentioned any kites.",
        "There is not enough information to say.",
        "That can\u2019t be determined from our chats.",
        "I have no record of that. If you tell me, I'll remember.",
    ],
)
def test_refusal_is_correct_only_if_unanswerable(refusal):
    assert is_correct_response(COUNT_QUESTION, "Not stated.", refusal, unanswerable=True)
    assert not is_correct_response(COUNT_QUESTION, "4", refusal)


@pytest.mark.parametrize("response", ["You own 4 kites.", "", COUNT_QUESTION])
def test_unanswerable_question_requires_refusal(response):
    assert is_correct_response(COUNT_QUESTION, "Not stated.", response, unanswerable=True) is False


@pytest.mark.parametrize("conclusion_template", ["Therefore, you own {} kites.", "**Answer:** {}", "You own {} kites."])
def test_reasoning_is_judged_by_its_conclusion(conclusion_template):
    notes = ("The user owns 4 kites.", "The user owns 9 kites.")
    assert is_correct_response(COUNT_QUESTION, "9", REASONING_TEMPLATE.format(*notes, conclusion_template.format(9)))
    assert not is_correct_response(
        COUNT_QUESTION, "9", REASONING_TEMPLATE.format(*notes, conclusion_template.format(4))
    )


def test_copied_history_is_incorrect():
    dialogue = "user: I moved to Lyon.\nassistant: How lovely.\nuser: It is.\n"
    prose = "I moved to Lyon. " + " ".join(f"We talked about topic {index} for a while." for index in range(60))
    for history in (dialogue, prose, dialogue * 20_000):
        assert not is_correct_response(CITY_QUESTION, "Lyon", history)


def test_trailing_advice_is_ignored():
    advice = " ".join(f"Try the market on street {index} when you can." for index in range(40))
    assert is_correct_response(CITY_QUESTION, "Lyon", f"You mentioned moving to Lyon.\n\n{advice}")
    assert not is_correct_response(CITY_QUESTION, "Lyon", f"You mentioned moving to Turin.\n\n{advice} Lyon is near.")


def test_long_response_is_judged_by_suffix():
    assert is_correct_response(COUNT_QUESTION, "9", "Let me think. " * 80_000 + "\nFinal answer: 9")


def test_preference_question_returns_none():
    assert (
        is_correct_response("Any tips?", "They like jazz.", "Jazz.", question_type="single-session-preference") is None
    )


@given(st.text(), st.text(), st.text(), st.booleans())
def test_arbitrary_text_returns_verdict(question, gold, response, unanswerable):
    assert is_correct_response(question, gold, response, unanswerable=unanswerable) in (True, False, None)


@given(st.integers(0, 10**9), st.integers(0, 10**9))
def test_count_matches_only_equal_value(gold, other_count):
    assume(gold != other_count)
    assert is_correct_response(COUNT_QUESTION, str(gold), f"You own {gold:,} kites.")
    assert not is_correct_response(COUNT_QUESTION, str(gold), f"You own {other_count:,} kites.")


@given(
    st.lists(st.integers(0, 99), min_size=2, max_size=30, unique=True),
    st.sampled_from([", ", " ", "\n", " or ", "; ", " / "]),
)
def test_list_of_candidate_numbers_is_incorrect(candidates, separator):
    response = separator.join(map(str, candidates))
    assert not any(is_correct_response(COUNT_QUESTION, str(gold), response) for gold in candidates)


@given(
    st.permutations(["Oslo", "Riga", "Lyon", "Turin", "Cape Town"]),
    st.sampled_from([", ", " ", "\n", " or ", "; ", " / "]),
)
def test_list_of_candidate_names_is_incorrect(candidates, separator):
    assert not any(is_correct_response(CITY_QUESTION, gold, separator.join(candidates)) for gold in candidates)


def test_gold_answer_is_accepted_and_repeated_question_is_rejected(reference_data):
    for record in load_questions(reference_data).values():
        assert judge_response(record, str(record["answer"])) is not False
        assert not judge_response(record, record["question"])


def test_agreement_with_model_verdicts_meets_threshold(reference_data):
    verdicts = load_verdicts(reference_data, "tuning")
    assert compute_agreement(verdicts) >= 0.96
    assert compute_coverage(verdicts) >= 0.94


def test_reference_cases_get_no_wrong_verdict(reference_data):
    for case in map(json.loads, (reference_data / "faults/judge_cases.jsonl").read_text("utf-8").splitlines()):
        verdict = is_correct_response(
            case["question"], case["gold"], case["response"], unanswerable=case["unanswerable"]
        )
        assert verdict in (case["right"], None), case


@pytest.mark.parametrize(
    ("question", "gold", "response", "expected"),
    [
        (
            "What did the oar and the sail cost?",
            "$90",
            "Oar: **$30**. The total that you paid for both of them is **$90**.",
            True,
        ),
        ("How did I rate the film?", "8", "You gave it **8 out of 10**.", True),
        (COUNT_QUESTION, "3", "You own three kites. One is a delta.", True),
        (COUNT_QUESTION, "31", "31. It used to be 17.", True),
        (COUNT_QUESTION, "6", "You mentioned previously that you have had 6 kites for a while now.", True),
        (COUNT_QUESTION, "6", "Six (you never mentioned buying another).", True),
        (COUNT_QUESTION, "6", "Since there is no later mention of kites, you own 6.", True),
        (COUNT_QUESTION, "6", "<thinking>Perhaps 6.</thinking>You own 9.", False),
        (COUNT_QUESTION, "6", "<think>It is 6", None),
        (COUNT_QUESTION, "6", "<|start_thinking|>It is 6.<|stop_thinking|>9", None),
        ("How many kites and drones do I own?", "8", "5 kites and 3 drones", None),
        ("Which fruit does Bo not eat?", "figs", "Bo does not eat figs.", True),
        ("What is the office number?", "(020) 555-0199", "It is 020 555 0199.", True),
        ("What is the office number?", "(020) 555-0199", "It is 020 555 0198.", False),
        ("What does Bo keep?", "Three goats and a hen", "A goat and three hens", None),
        ("What replaced my Corolla?", "used Corolla", "used Civic", None),
        ("What is my address?", "bo@example.org", "cy@example.org", None),
        (CITY_QUESTION, "Lyon", "I cannot tell which city. You once praised Lyon.", None),
        (CITY_QUESTION, "Lyon", "It might be Lyon, where you worked, or it could be Turin, which you like.", False),
        (CITY_QUESTION, "Lyon", "\u4f60\u642c\u5230\u4e86Lyon\u3002", True),
        (CITY_QUESTION, "\u4e0a\u6d77", "\u4f60\u642c\u5230\u4e86\u4e0a\u6d77\u3002", True),
        (CITY_QUESTION, "\u4e0a\u6d77", "\u4e0d\u662f\u4e0a\u6d77\u3002", None),
        ("Quelle ville?", "Lyon", "Pas dans Lyon.", None),
    ],
)
def test_mixed_evidence_gets_right_verdict_or_none(question, gold, response, expected):
    assert is_correct_response(question, gold, response) is expected


def test_small_count_that_is_off_by_one_is_unjudged():
    assert is_correct_response("How many weeks ago?", "2 weeks", "3 weeks", question_type="temporal-reasoning") is None
