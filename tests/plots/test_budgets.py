"""Memory budgets, working bytes and money in a report."""

from itertools import combinations

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from memspan.errors import InputError
from memspan.plots import Report
from tests.plots.stores import make_answer, make_part, write_store
from tests.plots.test_figures import assert_text_legible, get_figure_texts, load_chart_data
from tests.plots.test_warnings import get_messages

KIB = 1024


def make_answers(correct_count, working_bytes, stream_count=20, **fields):
    return [
        make_answer(stream < correct_count, stream, working_bytes=working_bytes, **fields)
        for stream in range(stream_count)
    ]


def make_overflows(stream_count=20, **fields):
    return [make_answer(None, stream, status="overflow", **fields) for stream in range(stream_count)]


@pytest.fixture(scope="module")
def two_budget_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("two_budgets")
    small_arms = {"full": make_overflows(), "truncate": make_answers(2, 7000), "rag": make_answers(14, 8000)}
    large_arms = {"full": make_overflows(), "truncate": make_answers(4, 60_000), "rag": make_answers(13, 30_000)}
    write_store(directory, small_arms, memory_budget=8 * KIB)
    write_store(directory, large_arms, memory_budget=64 * KIB)
    write_store(directory, {"oracle": make_answers(20, 100)})
    return write_store(directory, {"recurrent": make_answers(17, 40_000)}, model=make_part("model", "hf:mamba"))


def test_each_budget_is_a_separate_arm_in_every_table_and_figure(two_budget_directory):
    frames = Report([two_budget_directory]).tables() | load_chart_data(two_budget_directory)
    del frames["best_by_budget"], frames["decision"]  # they show each memory at its best budget
    for name, frame in frames.items():
        truncate_arms = frame[frame["strategy"] == "truncate"][["arm", "memory_budget"]].drop_duplicates()
        assert truncate_arms.to_numpy().tolist() == [
            ["truncate · SmolLM2-135M ≤8 KiB", 8192],
            ["truncate · SmolLM2-135M ≤64 KiB", 65536],
        ], name
    assert frames["by_length"].query("strategy == 'truncate'")["accuracy"].tolist() == [0.1, 0.2]


def test_budgets_in_separate_directories_are_not_duplicates(tmp_path):
    for budget in (1000, 1001):
        write_store(tmp_path / str(budget), {"rag": make_answers(budget - 990, 900)}, memory_budget=budget)
    comparison = Report([tmp_path / "1000", tmp_path / "1001"]).format_table("comparison")
    assert comparison["arm"].tolist() == ["rag · SmolLM2-135M ≤1000 B", "rag · SmolLM2-135M ≤1001 B"]
    assert comparison["coverage"].tolist() == ["100% of 20"] * 2


def test_memory_figure_is_first_and_joins_budgets_at_true_positions(two_budget_directory):
    name, figure = next(iter(Report([two_budget_directory]).figures().items()))
    lines = [line for line in figure.axes[0].lines if line.get_marker() == "none"]
    assert name == "accuracy_by_memory"
    assert [line.get_xydata().tolist() for line in lines] == [
        [[7000, 0.1], [60_000, 0.2]],
        [[8000, 0.7], [30_000, 0.65]],
    ]
    (state_point,) = [line for line in figure.axes[0].lines if line.get_label() == "recurrent · mamba"]
    assert state_point.get_xydata().tolist() == [[40_000, 0.85]]
    text = " ".join(get_figure_texts(figure))
    assert "at 256 tokens" in text
    assert "Overflow: full · SmolLM2-135M (8 KiB, 64 KiB)." in text


def test_equal_points_keep_their_position_and_stay_visible(tmp_path):
    write_store(tmp_path, {name: make_answers(9, 42_000) for name in ("full", "truncate", "rag", "summarise")})
    (axes,) = Report([tmp_path]).figures()["accuracy_by_memory"].axes
    points = sorted((line for line in axes.lines if line.get_label()[0] != "_"), key=lambda line: -line.get_zorder())
    assert [point.get_xydata().tolist() for point in points] == [[[42_000, 0.45]]] * 4
    assert (np.diff([point.get_markersize() for point in points]) > 2).all()


def test_many_memories_are_legible_and_have_distinct_colours(budget_directory):
    figures = Report([budget_directory]).figures()
    assert_text_legible({name: figures[name] for name in ("accuracy_by_memory", "accuracy_by_facts")})
    facets_figure = figures["accuracy_by_facts"]
    assert (len(facets_figure.axes), len(facets_figure.legends)) == (4, 1)
    assert facets_figure.get_figheight() < 5.5
    handles = [line for line in figures["accuracy_by_memory"].legends[0].get_lines() if line.get_label() != "chance"]
    colours = [np.array(to_rgb(handle.get_color())) for handle in handles]
    assert len(colours) == 9  # full overflows at every budget
    assert min(np.linalg.norm(first - second) for first, second in combinations(colours, 2)) > 0.25
    assert "Model: twin:attention unless named." in " ".join(get_figure_texts(facets_figure))


def test_best_memory_at_each_budget(two_budget_directory):
    tables = Report([two_budget_directory]).tables()
    columns = ["budget", "strategy", "accuracy", "not_told_apart", "worse", "overflow"]
    assert tables["best_by_budget"][columns].to_numpy().tolist() == [
        [8192, "rag", 0.7, "", "truncate · SmolLM2-135M", "full · SmolLM2-135M; recurrent · mamba"],
        [65536, "recurrent", 0.85, "rag · SmolLM2-135M", "truncate · SmolLM2-135M", "full · SmolLM2-135M"],
    ]
    large_budget = tables["differences_by_budget"].query("budget == 65536").set_index("strategy")
    assert large_budget["verdict"].tolist() == ["best", "not shown", "worse", "overflow"]
    assert large_budget.loc["rag", "memory_budget"] == 8192
    # Five arms of three memories form 8 pairs. McNemar's test on 13 discordant streams gives the second smallest p.
    expected = [-0.65, 2 * 0.5**13, 7 * 2 * 0.5**13]
    assert large_budget.loc["truncate", ["difference", "p", "p_adjusted"]].tolist() == pytest.approx(expected)


def test_best_memory_table_says_when_streams_are_too_few(tmp_path):
    write_store(tmp_path, {"rag": make_answers(5, 9, 5), "truncate": make_answers(0, 9, 5)}, memory_budget=KIB)
    assert Report([tmp_path]).format_table("best_by_budget")["not told apart"].tolist() == [
        "(too few streams) truncate"
    ]


def test_an_arm_fits_by_its_largest_answer_and_overflow_counts_as_wrong(tmp_path):
    write_store(tmp_path, {"full": [*make_answers(19, 10, 19), make_answer(1, 19, working_bytes=1025)]})
    arms = {"rag": make_answers(5, 900, 5) + make_overflows()[5:], "truncate": make_answers(8, 1024)}
    ranking = Report([write_store(tmp_path, arms, memory_budget=KIB)]).tables()["differences_by_budget"]
    assert ranking["strategy"].tolist() == ["truncate", "rag", "full"]
    assert ranking["accuracy"].tolist()[:2] == [0.4, 0.25]
    assert ranking["verdict"].tolist() == ["best", "not shown", "over budget"]


@pytest.mark.filterwarnings("error")
def test_a_budget_that_no_arm_fits_has_no_best_memory(tmp_path):
    report = Report([write_store(tmp_path, {"full": make_overflows()}, memory_budget=KIB)])
    (row,) = report.format_table("best_by_budget").to_dict("records")
    assert (row["arm"], row["accuracy"], row["overflow"]) == ("", "no arm competes", "full")
    assert "no arm competes" in report.write().read_text()


def test_comparison_is_at_one_named_length(tmp_path):
    def make_curve(*correct_counts):
        return [
            answer
            for length, count in zip((1024, 4096, 16384), correct_counts, strict=False)
            for answer in (
                make_overflows(length=length) if count is None else make_answers(count, length, length=length)
            )
        ]

    write_store(tmp_path, {"full": make_curve(20, None, None), "rag": make_curve(20, 10, 5)})
    columns = ["length", "accuracy", "overflow", "working"]
    assert Report([tmp_path]).format_table("comparison")[columns].to_numpy().tolist() == [
        ["16k", "overflow", "from 4k", "n/a"],
        ["16k", "25% [11, 47]", "", "16 KiB"],
    ]
    comparison = Report([tmp_path], at="4k").tables()["comparison"]
    assert comparison.loc[1, ["length", "accuracy", "working_bytes", "overall_accuracy"]].tolist() == [
        *(4096, 0.5, 4096),
        35 / 60,
    ]
    write_store(tmp_path, {"none": make_curve(0)})
    assert Report([tmp_path], at=4096).format_table("comparison")["accuracy"].iloc[-1] == "not asked"


def test_a_length_that_was_not_run_is_refused_or_reported(tmp_path):
    write_store(tmp_path, {"rag": make_answers(3, 9, length=512)})
    write_store(tmp_path, {"rag": make_answers(3, 9)}, task=make_part("task", "kv"))
    with pytest.raises(InputError, match=r"no answer has the length 1k\. Lengths: 256, 512"):
        Report([tmp_path], at="1k")
    with pytest.raises(InputError, match="at: 'long' is not a size"):
        Report([tmp_path], at="long")
    expected = "kv · SmolLM2-135M: no answer has the length 512, so the arms are compared at 256."
    assert expected in Report([tmp_path], at=512).warnings


def test_command_line_selects_the_length_and_prints_the_best_memory(tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr(Report, "write", lambda *_: tmp_path / "report.html")
    write_store(tmp_path, {"rag": make_answers(15, 9) + make_answers(1, 9, length=512)}, memory_budget=KIB)
    exit_status, output, *_ = run_cli("report", tmp_path, "--at", "256")
    assert exit_status == 0
    assert "75%" in output.partition("the best memory at each budget")[2]


def test_costs_of_different_versions_are_not_pooled(tmp_path):
    old_answers = make_answers(9, None, read_tokens=100, cost_version=1)
    write_store(tmp_path, {"full": old_answers, "rag": old_answers[:10] + make_answers(9, 64, read_tokens=900)[10:]})
    comparison = Report([tmp_path]).tables()["comparison"]
    assert comparison[["read_tokens", "cost_version"]].to_numpy().tolist() == [[100, 1], [900, 2]]
    assert load_chart_data(tmp_path)["accuracy_by_tokens"]["on_front"].tolist() == [False, True]
    assert "some costs of full, rag follow older" in get_messages(tmp_path, "mixed_cost_versions")[0]


def test_run_without_working_bytes_plots_stored_bytes(tmp_path):
    write_store(tmp_path, dict.fromkeys(("rag", "full"), make_answers(9, None, memory_bytes=5000, cost_version=1)))
    (axes,) = Report([tmp_path]).figures()["accuracy_by_memory"].axes
    assert axes.get_xlabel() == "Stored memory"
    assert "Working bytes were not recorded." in " ".join(get_figure_texts(axes.figure))


def test_money_is_shown_where_the_model_has_prices(tmp_path):
    answers = make_answers(9, None, cost_usd=0.00025, write_cost_usd=0.012)
    report = Report([write_store(tmp_path, {"full": answers, "rag": answers})])
    assert report.format_table("comparison")["cost (write + read)"].tolist() == ["$0.012 + $0.00025"] * 2
    assert load_chart_data(tmp_path)["accuracy_by_cost"]["total_cost_usd"].tolist() == pytest.approx([0.01225] * 2)
    assert "cost" in report.summary()


@pytest.mark.parametrize(
    ("recent", "old_correct_count", "none_correct_count", "chance", "expected_text"),
    [
        (300, 0, 0, 0.0001, "On 40 questions about older text it scores 0%, against 0.1% for chance."),
        (300, 11, 0, 0.5, "it scores 55%, against 50% for chance."),
        (300, 8, 8, 0.0001, "it scores 40%, against 40% for none."),
        (4096, 0, 0, 0.0001, "On 20 questions"),  # a budget has shortened the verbatim text
        (300, 8, 0, 0.0001, None),
        (4096, 20, 0, 0.5, None),
    ],
)
def test_summary_that_adds_nothing_is_reported(
    tmp_path, recent, old_correct_count, none_correct_count, chance, expected_text
):
    def make_aged_answers(age, correct_count):
        fields = {"length": 1024, "question": age, "evidence_age": age, "chance": chance}
        return [
            make_answer(stream < correct_count, stream, evidence_seen=stream < correct_count or None, **fields)
            for stream in range(20)
        ]

    strategy = make_part("strategy", "summarise", options={"budget": 64, "recent": recent})
    arms = {
        strategy: make_aged_answers(100, 20)
        + make_aged_answers(500, old_correct_count)
        + make_aged_answers(900, old_correct_count),
        "none": [answer for age in (100, 500, 900) for answer in make_aged_answers(age, none_correct_count)],
    }
    messages = get_messages(write_store(tmp_path, arms), "ineffective_summary")
    assert [expected_text in message for message in messages] == ([True] if expected_text else [])


def test_by_budget_has_a_row_for_each_memory_and_a_column_for_each_budget(tmp_path):
    write_store(tmp_path, {"truncate": make_answers(5, 1000), "full": make_overflows()}, memory_budget=1024)
    write_store(tmp_path, {"truncate": make_answers(15, 2000), "full": make_answers(20, 2000)}, memory_budget=2048)
    frame = Report([tmp_path]).format_table("by_budget").set_index("arm")[["1 KiB", "2 KiB"]]
    assert {name.split(" ·")[0]: [cell.split()[0] for cell in row] for name, row in frame.iterrows()} == {
        "full": ["overflow", "100%"],
        "truncate": ["25%", "75%"],
    }
