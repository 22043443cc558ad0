import pytest

import memspan
from memspan.plots import Report
from memspan.store import RunWarning
from memspan.store.writing import ArmIds, RunWriter
from tests.plots.stores import make_answer, write_store

COSTS = {"working_bytes": 4096, "write_tokens": 1000, "read_tokens": 30, "write_cost_usd": 0.5, "cost_usd": 0.01}


def make_answers(correct_count, stream_count=20, length=1024, **fields):
    return [make_answer(stream < correct_count, stream, length, **COSTS | fields) for stream in range(stream_count)]


def make_overflows(streams):
    return [make_answer(None, stream, 1024, status="overflow") for stream in streams]


def get_verdicts(directory, **options):
    return Report([directory], **options).tables()["decision"][["arm", "verdict"]].map(lambda text: text.split(" ·")[0])


def test_rows_are_ranked_and_tested_against_the_best(tmp_path):
    arms = {"none": make_answers(0), "oracle": make_answers(20), "rag": make_answers(17), "truncate": make_answers(18)}
    arms |= {"full": make_overflows(range(20)), "summarise": make_answers(20, length=256)}
    assert get_verdicts(write_store(tmp_path, arms)).to_numpy().tolist() == [
        ["truncate", "best"],
        ["rag", "not told apart"],
        ["none", "worse"],
        ["full", "overflow"],
        ["oracle", "control"],
        ["summarise", "not scored"],
    ]


def test_costs_are_one_write_and_n_reads_at_the_named_length(tmp_path):
    write_store(tmp_path, {"rag": [*make_answers(9), *make_answers(20, length=256, read_tokens=1, cost_usd=0)]})
    report = Report([tmp_path], questions=50)
    row = report.tables()["decision"].iloc[0]
    assert (row["length"], row["accuracy"], row["total_tokens"], row["total_cost_usd"]) == (1024, 0.45, 2500, 1.0)
    ((title, frame),) = report.list_terminal_tables()
    assert ("at 1k tokens" in title, "50 questions" in title) == (True, True)
    assert frame.loc[0, ["working", "tokens", "cost"]].tolist() == ["4 KiB", "2,500", "$1"]
    assert Report([tmp_path], at=256).tables()["decision"]["total_tokens"].tolist() == [1100]


def test_an_arm_that_overflows_on_some_histories_is_not_ranked_on_the_rest(tmp_path):
    write_store(tmp_path, {"full": [*make_answers(5, 5), *make_overflows(range(5, 20))], "rag": make_answers(18)})
    frame = Report([tmp_path]).format_table("decision")
    assert frame["verdict"].tolist() == ["best", "worse"]
    assert frame["accuracy"][1].startswith("25%")
    assert frame["accuracy"][1].endswith("(15 of 20 overflow)")


def test_too_few_streams_is_said_in_place_of_a_tie(tmp_path):
    write_store(tmp_path, {"full": make_answers(3, 3), "none": make_answers(0, 3)})
    assert Report([tmp_path]).summary()["verdict"].tolist() == ["best", "too few streams"]


def test_an_invalid_arm_is_never_the_best(tmp_path):
    write_store(tmp_path, {"full": make_answers(20), "rag": make_answers(3)})
    with RunWriter(tmp_path) as writer:
        writer.add_warnings(ArmIds(2, 3, 4), [RunWarning("test", "invalid", "it cheats")])
    assert get_verdicts(tmp_path)["verdict"].tolist() == ["best", "invalid"]


def test_a_memory_is_shown_at_the_smallest_of_its_best_budgets(tmp_path):
    for budget, correct_count in ((1024, 4), (2048, 19), (4096, 19)):
        write_store(tmp_path, {"truncate": make_answers(correct_count, working_bytes=budget)}, memory_budget=budget)
    assert Report([tmp_path]).tables()["decision"]["memory_budget"].tolist() == [2048]


def test_a_run_without_a_reader_prices_the_prompts(tmp_path):
    settings = {"task": "needle", "lengths": "1k", "strategy": ["full", "truncate,window=256"], "progress": False}
    result = memspan.run(out=tmp_path, model="none,price_in=2", **settings)
    expected = result.to_dataframe().groupby("strategy")["prompt_tokens"].mean()
    table = result.report(questions=10).tables()["decision"].set_index("strategy")
    assert table["total_cost_usd"].to_dict() == pytest.approx((expected * 10 * 2e-6).to_dict())


def test_an_arm_with_few_scores_is_not_the_best(tmp_path):
    errors = [make_answer(None, stream, 1024, status="error") for stream in range(2, 20)]
    write_store(tmp_path, {"full": [*make_answers(2, 2), *errors], "rag": make_answers(15)})
    assert get_verdicts(tmp_path).to_numpy().tolist() == [["rag", "best"], ["full", "mostly unscored"]]
