"""`run DIR` runs exactly the arms that were planned and not dropped, however they were spelled."""

import html
import re
import shlex

import pytest

import memspan
from tests.fake_server import make_completion
from tests.samples import make_record, write_json
from tests.scripted import CONSTANT_MODEL, PERFECT_MODEL

SETTINGS = {"task": "needle", "model": "none", "streams": 1, "questions": 1, "progress": False, "out": "run"}
pytestmark = pytest.mark.usefixtures("skip_reports", "run_cli")


def list_arm_lengths(directory="run"):
    return {
        (row["strategy"], row["model"], row["memory_budget"], row["length"]) for row in memspan.load(directory).rows()
    }


def assert_repeats_exactly(run_cli):
    expected = list_arm_lengths()
    assert run_cli("run", "run", "--out", "copy")[0] == run_cli("run", "run")[0] == 0
    assert list_arm_lengths() == expected
    assert len(memspan.load("copy").rows()) == len(memspan.load("run").rows())


@pytest.mark.parametrize(
    ("sweeps", "drop_arguments"),
    [
        ([{"strategy": ["rag", "truncate,window=256"]}, {"strategy": "rag", "lengths": "4k"}], "--length 512"),
        ([{"strategy": ["rag", "rag,items=session,turn"]}], "--strategy rag"),
        ([{"strategy": ["rag", "none"]}, {"strategy": "rag,retriever=bm25"}, {"strategy": "rag"}], "--strategy rag"),
        ([{"strategy": ["full", "recurrent", "none"], "model": PERFECT_MODEL}], "--strategy recurrent"),
        (
            [
                {"strategy": "rag,k=5,reading=direct", "model": "twin:attention", "lengths": 256} | budget
                for budget in ({}, {"memory_budget": "8m"})
            ],
            "--strategy rag,k=5,reading=direct",
        ),
    ],
)
def test_a_dropped_arm_stays_dropped_and_no_other_is_added(run_cli, sweeps, drop_arguments):
    for sweep in sweeps:
        memspan.run(**SETTINGS | sweep)
    original_count = len(list_arm_lengths())
    assert run_cli("drop", "run", *drop_arguments.split(), "--yes")[0] == 0
    assert 0 < len(list_arm_lengths()) < original_count
    assert_repeats_exactly(run_cli)


def test_a_renamed_arm_repeats_under_its_last_label(run_cli):
    for label, lengths in (("A", 256), ("B", 512)):
        memspan.run(**SETTINGS, strategy=f"rag,label={label}", lengths=lengths)
    assert_repeats_exactly(run_cli)
    assert "B (rag)" in run_cli("show", "copy")[1]


def test_a_length_without_answers_can_be_dropped(run_cli):
    settings = SETTINGS | {"model": PERFECT_MODEL, "strategy": "full"}
    memspan.run(**settings, lengths=256)
    with pytest.raises(memspan.MemspanError, match="is spent"):
        memspan.run(**settings | {"strategy": ["none", "full"]}, lengths="256,64k", token_budget=1)
    assert (
        run_cli("drop", "run", "--length", "64k", "--yes")[0] == run_cli("run", "run", "--token-budget", "1m")[0] == 0
    )
    assert {length for *_, length in list_arm_lengths()} == {256}


@pytest.fixture
def data_settings(tmp_path):
    """Of the two questions, only the first has evidence that fits 128 tokens."""
    filler_texts = [f"Remark {index} is about rain." for index in range(80)]
    records = [
        make_record(name, "Where is my loom?", "attic", "My loom is in the attic. " * count, filler_texts)
        for name, count in (("short", 1), ("long", 30))
    ]
    return SETTINGS | {"task": f"longmemeval:{write_json(tmp_path / 'data.json', records)}", "strategy": "full"}


def test_drop_counts_hidden_answers_and_reveals_those_that_a_dropped_length_hid(run_cli, data_settings):
    for lengths in (512, 128):
        memspan.run(**data_settings, lengths=lengths)
    assert {row["question_id"] for row in memspan.load("run").rows()} == {"short"}
    assert "removes 2 answers" in run_cli("drop", "run", "--length", 512)[1]
    assert run_cli("drop", "run", "--length", 128, "--yes")[0] == 0
    assert {row["question_id"] for row in memspan.load("run").rows()} == {"short", "long"}


def test_sweeps_with_different_settings_repeat_with_the_same_questions(run_cli, data_settings):
    memspan.run(**data_settings, lengths=128, keep_prompts=True)
    memspan.run(**data_settings, lengths=512)
    assert_repeats_exactly(run_cli)


def test_a_dry_run_counts_the_stored_answers_that_its_judge_would_score(run_cli, server, data_settings):
    server.respond = lambda _: (200, make_completion("yes", 100))
    for lengths in ("512,600,700", 128):
        memspan.run(**data_settings | {"model": CONSTANT_MODEL}, lengths=lengths)
    _, stdout, _ = run_cli("run", "run", "--strategy", "none", "--lengths", 128, "--judge", server.spec, "--dry-run")
    assert run_cli("run", "run", "--strategy", "none", "--lengths", 128, "--judge", server.spec)[0] == 0
    case_count = 5  # the short question at four lengths, and under none
    assert int(re.search(r"judge \S+ +(\d+)", stdout)[1]) >= len(server.requests) > 0
    assert sum(row["score"] == 1 for row in memspan.load("run").rows()) == case_count


def test_the_pages_commands_use_the_reports_judge_and_filters(run_cli, tmp_path):
    memspan.run(**SETTINGS | {"model": PERFECT_MODEL, "task": "pets"}, strategy="none", facts="10, 500")
    assert run_cli("judge", "run", "--judge", f"model:{CONSTANT_MODEL}")[0] == 0
    page = memspan.Report(["run"], judge="match", length=[10, 500]).write("paper").read_text(encoding="utf-8")
    commands = [
        shlex.split(html.unescape(line)) for line in re.findall(r"memspan (?:run|report) (?:--|runs/)[^<\n]+", page)
    ]
    assert [run_cli(*command[1:])[0] for command in commands] == [0, 0]
    assert {row["judge"] for row in memspan.load("runs/run").rows()} == {"match"}
