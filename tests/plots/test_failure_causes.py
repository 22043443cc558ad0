"""Each kind of memory is made to lose its evidence in a known way, and the report must name that way."""

import pytest

import memspan
from memspan.plots import Report
from tests.samples import make_record, write_json
from tests.scripted import CONSTANT_MODEL, PERFECT_MODEL

SETTINGS = {"task": "needle,age=1k", "lengths": "2k", "streams": 2, "questions": 1, "progress": False}


def get_failure_shares(result):
    failures = Report([result.folder]).tables()["failures"]
    shares = failures.loc[0, "correct":"loop collapsed"]
    return shares[shares > 0].to_dict()


@pytest.mark.parametrize("model", ["none", PERFECT_MODEL])
@pytest.mark.parametrize(
    ("strategy", "window", "expected"),
    [
        ("none", "4k", "never stored"),
        ("truncate,window=64,keep=oldest", "4k", "never stored"),
        ("truncate,window=256", "4k", "evicted"),
        ("truncate", "512", "evicted"),
        ("truncate,window=4k", "512", "dropped to fit"),
        ("summarise,writer=extractive,budget=8,recent=64", "4k", "lost from the summary"),
        ("combine,first=[truncate,window=64],second=none", "4k", "evicted"),
        (
            "combine,first=[truncate,window=64],second=[summarise,writer=extractive,budget=8]",
            "4k",
            "lost from the summary",
        ),
        ("full", "512", "overflow"),
    ],
)
def test_the_cause_of_a_miss_is_named_with_and_without_a_reader(tmp_path, model, strategy, window, expected):
    result = memspan.run(out=tmp_path, strategy=strategy, model=f"{model},window={window}", **SETTINGS)
    assert get_failure_shares(result) == {expected: 1}


@pytest.mark.parametrize(
    ("strategy", "window", "expected"),
    [
        ("rag,k=1,items=turn", "64k", "not retrieved"),
        ("rag,k=9,items=turn,budget=48", "64k", "dropped to fit"),
        ("rag,k=9,items=turn", "256", "dropped to fit"),
        ("combine,first=none,second=[rag,k=1,items=turn]", "64k", "not retrieved"),
        ("rag,k=9,items=turn", "64k", "evidence seen"),
    ],
)
def test_a_retrieved_item_that_does_not_fit_is_told_from_one_that_was_not_retrieved(
    tmp_path, strategy, window, expected
):
    distractors = [f"Where is my loom? {'I wonder where it is. ' * 6}{index}" for index in range(4)]
    record = make_record("q", "Where is my loom?", "attic", "That thing went up to the attic.", distractors)
    task = f"longmemeval:{write_json(tmp_path / 'data.json', [record])}"
    result = memspan.run(out=tmp_path, task=task, strategy=strategy, model=f"none,window={window}", progress=False)
    assert get_failure_shares(result) == {expected: 1}


@pytest.mark.parametrize(
    ("writer", "expected"),
    [(f"{CONSTANT_MODEL},reply=They chatted.", "lost from the summary"), (PERFECT_MODEL, "seen but misread")],
)
def test_a_generated_summary_without_the_literal_gold_is_a_known_cause(tmp_path, writer, expected):
    strategy = f"summarise,budget=1k,recent=128,writer=[{writer}]"
    result = memspan.run(out=tmp_path, strategy=strategy, model=f"{CONSTANT_MODEL},reply=0000", **SETTINGS)
    assert get_failure_shares(result) == {expected: 1}


def test_a_bounded_cache_reports_the_evidence_that_it_evicted(run_sweep):
    """The twin's window of 300 entries is some 300 reference tokens, so `truncate` is an oracle away from the edge."""
    strategies = ["kv-cache,capacity=300", "kv-cache,capacity=1500", "kv-cache,capacity=300,policy=knorm"]
    rows = run_sweep(task="needle", lengths="1k", streams=3, model="twin:attention", strategy=strategies)
    window_rows, large_capacity_rows, norm_rows = (
        [row for row in rows if row["strategy"] == name] for name in strategies
    )
    states = {
        (row["evidence_age"] < 200, row["evidence_seen"], row["evidence_loss"])
        for row in window_rows
        if not 200 <= row["evidence_age"] <= 350
    }
    assert states == {(True, True, None), (False, None, "evicted")}
    assert {(row["evidence_seen"], row["evidence_loss"]) for row in large_capacity_rows} == {(True, None)}
    assert {row["evidence_loss"] for row in norm_rows} == {"evicted"}
