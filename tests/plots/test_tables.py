"""Report tables and warnings for stores with known expected values."""

import subprocess
import sys

import pandas as pd
import pytest

from memspan.errors import InputError
from memspan.plots import Report
from memspan.store import Verdict
from memspan.store.writing import RunWriter
from tests.plots import stores
from tests.plots.stores import make_answer, make_part, write_store


def make_answers(*values, **fields):
    return [make_answer(value, stream, **fields) for stream, value in enumerate(values)]


def load_table(directory, name, **options):
    return Report([directory], **options).tables()[name]


def test_failed_calls_lower_coverage_not_accuracy(tmp_path):
    failed_answers = [make_answer(None, stream, status="error", error="timeout") for stream in range(1, 10)]
    report = Report([write_store(tmp_path, {"full": [make_answer(1), *failed_answers]})])
    assert report.summary().loc[0, ["accuracy", "coverage"]].tolist() == ["100% [0, 100] (1 of 10 scored)", "10% of 10"]
    assert any("9 of 10 answers are errors" in warning for warning in report.warnings)


def test_confounds_produce_warnings(tmp_path):
    write_store(
        tmp_path,
        {
            "rag": make_answers(0, 0, dropped=5) + make_answers(0, length=512),
            "full": make_answers(1),
        },
    )
    write_store(tmp_path, {"none": make_answers(None, question_type="single-session-preference")})
    warning_text = " ".join(Report([tmp_path]).warnings)
    assert "match cannot score preference questions" in warning_text
    assert "in 2 of 3 answers, rag recalled items that did not fit" in warning_text
    assert "some lengths have 2 streams, and others as few as 1" in warning_text


def test_arm_with_unobservable_evidence_produces_warning(tmp_path):
    arms = {"rag": make_answers(None, evidence_seen=True, evidence_age=9), "mine": make_answers(None, evidence_age=9)}
    report = Report([write_store(tmp_path, arms, model=make_part("model", "none"))])
    assert ["mine is not shown" in warning for warning in report.warnings if "not shown" in warning] == [True]


def test_figure_csv_includes_task_spec_and_history_tokens(tmp_path):
    answers = make_answers(1, 0, history_tokens=196, seconds=1) + make_answers(1, length=512, seconds=2)
    Report([write_store(tmp_path, {"full": answers}, task=make_part("task", "pets,ask=age"))]).write()
    for name in ("accuracy_by_length", "seconds_by_length"):
        first_row = pd.read_csv(tmp_path / "figures" / f"{name}.csv").iloc[0]
        assert first_row[["task", "task_spec", "length", "history_tokens"]].tolist() == [
            "pets ask=age",
            "pets,ask=age",
            256,
            196,
        ]


def test_small_difference_is_not_significant(tmp_path):
    write_store(tmp_path, {"full": make_answers(*[1] * 8, *[0] * 22), "rag": make_answers(*[1] * 6, *[0] * 24)})
    row = load_table(tmp_path, "differences").iloc[0]
    assert (row["difference"], row["p"]) == pytest.approx((2 / 30, 0.5))
    assert row["verdict"] == "not shown"


@pytest.mark.parametrize(("stream_count", "verdict"), [(20, "worse"), (5, "too few streams")])
def test_significance_requires_minimum_stream_count(tmp_path, stream_count, verdict):
    write_store(tmp_path, {"full": make_answers(*[0] * stream_count), "rag": make_answers(*[1] * stream_count)})
    assert load_table(tmp_path, "differences")["verdict"].tolist() == [verdict]


def test_arms_are_compared_on_shared_questions(tmp_path):
    short_answers, long_answers = make_answers(*[1] * 12), make_answers(*[0] * 12, length=4096)
    extra_answers = make_answers(*[0] * 12, question=1) + long_answers
    report = Report([write_store(tmp_path, {"full": short_answers, "rag": short_answers + extra_answers})])
    assert report.tables()["comparison"][["accuracy", "shared_accuracy"]].values.tolist() == [
        [1, 1],
        [0.5, 1],
    ]
    assert report.tables()["differences"][["difference", "answered"]].values.tolist() == [[0, 12]]
    assert report.summary()["length"].tolist() == ["256", "256"]
    assert any("different questions" in warning for warning in report.warnings)


def test_summary_formats_spans(tmp_path):
    def make_length_answers(*values):
        return [
            make_answer(value, stream, 256 << index, status="overflow" if value is None else "ok", chance=0.5)
            for index, value in enumerate(values)
            for stream in range(60)
        ]

    curves = {"full": (1, 1, None), "truncate": (1, 0, 0), "rag": (1, 1, 1), "summarise": (0.5, 0.5, 0.5)}
    report = Report([write_store(tmp_path, {name: make_length_answers(*values) for name, values in curves.items()})])
    assert report.format_table("comparison")["span"].tolist() == [
        "512 [512, 512]",
        "256 [256, 256]",
        "≥1k [1k, ∞]",
        "at chance",
    ]
    assert report.summary().set_index("arm")["span"]["full"] == "512 [512, 512]"


def test_absolute_threshold_is_applied_to_span(tmp_path):
    write_store(tmp_path, {"full": make_answers(*[0.9] * 40) + make_answers(*[0.6] * 40, length=512)})
    assert [load_table(tmp_path, "comparison", threshold=threshold)["span"][0] for threshold in (None, 0.5, 0.95)] == [
        256,
        512,
        0,
    ]


def test_costs_sum_one_write_and_one_read(tmp_path):
    cost_fields = {
        "seconds": 0.5,
        "read_tokens": 30,
        "write_seconds": 4.0,
        "write_tokens": 512,
        "memory_bytes": 2000,
    }
    answers = [
        make_answer(1, 0, 256, seconds=9.0),
        *(make_answer(1, 0, 512, question, **cost_fields) for question in range(3)),
    ]
    write_store(tmp_path, {"full": [*answers, make_answer(None, 0, 1024, status="overflow")]})
    row = load_table(tmp_path, "comparison").iloc[0]
    assert row[["length", "memory_bytes", "seconds", "tokens"]].tolist() == [512, 2000, 4.5, 542]


def test_failure_table_classifies_outcomes(tmp_path):
    cases = [
        (1, 1, {"evidence_seen": True}),
        (0.5, 1, {"evidence_seen": True}),
        (0, 1, {"evidence_seen": False}),
        (0, 0, {"evidence_seen": False}),
        (0, 1, {}),
        (0, None, {}),
        (0, 1, {"unanswerable": True}),
        (None, 1, {"status": "overflow"}),
        (None, 1, {"status": "error"}),
        (None, 1, {}),
    ]
    answers = [make_answer(score, index, **fields) for index, (score, _, fields) in enumerate(cases)]
    write_store(tmp_path, {"rag": answers, "oracle": make_answers(*(oracle_score for _, oracle_score, _ in cases))})
    write_store(tmp_path, {"oracle": make_answers(*[0] * 10)}, model=make_part("model", "hf:weaker"))
    expected = {"correct": 0.15, "seen but misread": 0.05}
    expected |= dict.fromkeys(("evidence not recalled", "also wrong under oracle", "did not abstain"), 0.1)
    expected |= dict.fromkeys(("right only under oracle", "wrong, cause unknown"), 0.1)
    expected |= dict.fromkeys(("overflow", "error", "unjudged"), 0.1)
    assert load_table(tmp_path, "failures").iloc[0][list(expected)].to_dict() == pytest.approx(expected)


def test_longmemeval_metrics_match_worked_example(tmp_path):
    cases = [
        (1, "a", False),
        (1, "a", False),
        (1, "a", False),
        (0, "a", True),
        (0, "b", False),
        (1, "b", True),
    ]
    answers = [
        make_answer(score, index, 0, question_type=question_type, unanswerable=unanswerable)
        for index, (score, question_type, unanswerable) in enumerate(cases)
    ]
    write_store(tmp_path, {"rag": [*answers, make_answer(None, 9, 0, question_type="c")]}, task=stores.LONGMEMEVAL_TASK)
    actual = load_table(tmp_path, "longmemeval").set_index("metric")["accuracy"].dropna().to_dict()
    expected = {"overall": 4 / 6, "task-averaged": 5 / 8, "abstention": 0.5, "a": 0.75, "b": 0.5}
    assert actual == pytest.approx(expected)
    assert "longmemeval:s: 3 questions do not fit in 4k." in Report([tmp_path]).warnings


def test_absent_key_questions_are_excluded_from_accuracy(tmp_path):
    absent_answers = make_answers(1, 1, 1, question=1, question_type="absent", unanswerable=True)
    actual = Report([write_store(tmp_path, {"full": make_answers(0, 0, 0) + absent_answers})]).tables()
    assert actual["comparison"]["accuracy"].tolist() == actual["by_length"]["accuracy"].tolist() == [0]
    assert actual["absent_keys"]["abstained"].tolist() == [1]


def test_run_without_reader_reports_evidence(tmp_path):
    answers = [
        make_answer(None, index, evidence_seen=evidence_seen)
        for index, evidence_seen in enumerate((True, True, True, False, None))
    ]
    report = Report([write_store(tmp_path, {"rag": answers}, model=make_part("model", "none"))])
    assert "accuracy" not in report.summary()
    assert report.tables()["comparison"][["evidence", "coverage"]].values.tolist() == [[0.75, 1]]
    assert not any("unjudged" in warning for warning in report.warnings)


def test_duplicate_answers_across_directories_count_once(tmp_path):
    first_directory = write_store(tmp_path / "a", {"full": [make_answer(1, 0), make_answer(None, 1, status="error")]})
    second_directory = write_store(tmp_path / "b", {"rag": make_answers(0, 0), "full": make_answers(1, 1, 0)})
    report = Report([first_directory, second_directory])
    assert report.tables()["comparison"][["answered", "asked"]].values.tolist() == [[3, 3], [2, 2]]
    assert report.tables()["differences"]["answered"].tolist() == [2]
    assert "2 answers are in more than one directory, and count once." in report.warnings


@pytest.mark.parametrize(
    "overrides",
    [
        {"task": make_part("task", "needle", key="other", seed=1, unit="tokens")},
        {"judge": make_part("judge", "match", key="other")},
        {"judge": make_part("judge", "openai:judge")},
    ],
    ids=["seed", "judge prompt", "judge"],
)
def test_different_seeds_or_judges_are_not_pooled_or_paired(tmp_path, overrides):
    first_directory = write_store(tmp_path / "a", {"full": make_answers(1, 1)})
    report = Report([first_directory, write_store(tmp_path / "b", {"full": make_answers(0, 0)}, **overrides)])
    comparison = report.tables()["comparison"]
    assert comparison["accuracy"].tolist() == [1, 0]
    assert comparison["task"].is_unique
    assert "differences" not in report.tables()
    assert any("not pooled or paired" in warning for warning in report.warnings)


def test_model_families_are_not_paired(tmp_path):
    write_store(tmp_path, {"full": make_answers(1, 1)})
    write_store(tmp_path, {"full": make_answers(0, 0)}, model=make_part("model", "twin:rwkv", family="twins"))
    assert "differences" not in Report([tmp_path]).tables()


def test_judge_option_selects_verdicts(tmp_path):
    write_store(tmp_path, {"full": make_answers(1, 1)})
    with RunWriter(tmp_path) as writer:
        writer.begin_invocation({}, {})
        writer.add_verdicts(writer.register_part(make_part("judge", "hf:strict"))[0], {1: Verdict(0.0)})
    columns = ["judge", "accuracy", "coverage"]
    assert load_table(tmp_path, "comparison")[columns].values.tolist() == [["strict", 0, 0.5]]
    assert load_table(tmp_path, "comparison", judge="match")[columns].values.tolist() == [["match", 1, 1]]


def test_invalid_arguments_raise_input_error(tmp_path):
    with pytest.raises(InputError, match=r"not a run directory"):
        Report([tmp_path])
    with pytest.raises(InputError, match="at least one"):
        Report([])
    write_store(tmp_path, {"full": make_answers(1)})
    with pytest.raises(InputError, match="threshold"):
        Report([tmp_path], threshold=85.6)
    with pytest.raises(InputError, match="Its judges: match"):
        Report([tmp_path], judge="other")


def test_report_of_one_answer_imports_neither_torch_nor_scipy(tmp_path):
    write_store(tmp_path, {"full": make_answers(1)})
    code = (
        "import sys, memspan.plots as p; p.Report(sys.argv[1:]).figures(); print({'torch', 'scipy'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True).strip() == "set()"
