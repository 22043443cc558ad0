"""`run DIR`, `show`, `drop`, and filters over several directories."""

import json
import os
import shlex
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import memspan
from tests.scripted import CONSTANT_MODEL, PERFECT_MODEL, PROMPT_HASH_MODEL, PerfectBackbone

SETTINGS = {"task": "needle", "model": PERFECT_MODEL, "lengths": "256,512", "streams": 2, "questions": 1}
IDENTITY_COLUMNS = ("task", "strategy", "model", "memory_budget", "episode", "length", "question_id", "response")
pytestmark = pytest.mark.usefixtures("skip_reports")


def list_answers(directory):
    return sorted((tuple(row[name] for name in IDENTITY_COLUMNS) for row in memspan.load(directory).rows()), key=repr)


def export_rows(run_cli, *arguments):
    status, stdout, stderr = run_cli("export", *arguments)
    assert status == 0, stderr
    return list(map(json.loads, stdout.splitlines()))


@pytest.fixture
def run_directory(run_sweep, tmp_path):
    """Three commands, of which the second widens the first."""
    out = tmp_path / "run"
    run_sweep(out=out, **SETTINGS | {"lengths": 256}, strategy="full")
    run_sweep(out=out, **SETTINGS, strategy=["full", "truncate,window=128,256,label=Window"])
    run_sweep(out=out, task="kv", strategy="none", model=CONSTANT_MODEL, facts=4, streams=1, seed=3, keep_prompts=True)
    return out


def test_a_directory_repeats_elsewhere_and_resumes_in_place(run_cli, run_directory, recorded_prompts):
    recorded_prompts.clear()
    assert (run_cli("run", run_directory)[0], recorded_prompts) == (0, [])
    assert run_cli("run", run_directory, "--out", "copy")[0] == 0
    assert list_answers("copy") == list_answers(run_directory)
    assert {row["task"] for row in memspan.load("copy").rows() if row["prompt"]} == {"kv"}


def test_a_stopped_run_resumes_from_its_directory(run_cli, run_sweep, tmp_path):
    with pytest.raises(memspan.MemspanError, match="is spent"):
        run_sweep(out=tmp_path / "run", **SETTINGS, strategy=["full", "none"], token_budget=1, workers=1)
    assert run_cli("run", "run")[0] == 1  # the stored budget still applies
    assert len(memspan.run(tmp_path / "run", token_budget="1m", progress=False).rows()) == 8


def test_options_override_every_stored_sweep(run_cli, run_directory):
    assert run_cli("run", run_directory, "--streams", 3)[0] == 0
    rows = memspan.load(run_directory).rows()
    assert len({(row["strategy"], row["stream"]) for row in rows}) == 4 * 3


def test_the_commands_that_show_prints_repeat_the_run(run_cli, run_directory):
    _, stdout, _ = run_cli("show", "run")
    commands = [shlex.split(line) for line in stdout.splitlines() if line.startswith("  memspan run")]
    assert len(commands) == 2
    for command in commands:
        assert run_cli(*command[1:-1], "copy")[0] == 0
    assert list_answers("copy") == list_answers(run_directory)
    assert "Window (truncate,window=128)" in stdout


@pytest.mark.parametrize("lengths", [(256, 300), (500, 999), (300, 1000, 1024), (1000, 2500)])
def test_printed_lengths_are_read_back_unchanged(run_cli, run_sweep, tmp_path, lengths):
    run_sweep(out=tmp_path / "run", **SETTINGS | {"lengths": lengths}, strategy="none")
    assert run_cli(*shlex.split(run_cli("show", "run")[1].splitlines()[-1])[1:-1], "copy")[0] == 0
    assert list_answers("copy") == list_answers("run")


def test_a_format_1_directory_lists_its_sweeps(run_cli, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "store" / "format-1-sweep", tmp_path / "run")
    status, stdout, _ = run_cli("show", "run", "--length", "0,256")
    assert (status, stdout.count("  memspan run"), "as given" in stdout) == (0, 4, True)


def test_a_local_class_cannot_be_repeated_from_the_directory(run_cli, run_sweep, tmp_path):
    class LocalBackbone(PerfectBackbone):
        pass

    run_sweep(out=tmp_path / "run", **SETTINGS | {"model": LocalBackbone()}, strategy="none")
    status, _, stderr = run_cli("run", "run")
    assert (status, "Python objects" in stderr) == (2, True)


def test_a_label_renames_stored_rows_and_survives_a_command_without_it(run_cli, run_directory, run_sweep):
    expected = list_answers(run_directory)
    for strategy in ("full,label=Everything", "full"):
        run_sweep(out=run_directory, **SETTINGS, strategy=strategy)
    assert list_answers(run_directory) == expected
    assert {row["strategy"] for row in export_rows(run_cli, "run", "--strategy", "Everything")} == {"full"}


def test_show_prints_one_answer_with_its_memory_and_prompt(run_cli, run_sweep, tmp_path):
    settings = SETTINGS | {"model": f"{CONSTANT_MODEL},reply=\x1b[2Jcleared]", "keep_prompts": True}
    row = run_sweep(out=tmp_path / "run", **settings, strategy="truncate,window=128,256")[0]
    question = f"{row['episode']}/{row['question_id']}"
    status, stdout, _ = run_cli("show", "run", "--question", question, "--length", row["length"])
    assert (status, row["prompt"] in stdout, row["recalled"] in stdout, "\x1b" in stdout) == (0, True, True, False)
    assert "answers match" in run_cli("show", "run", "--question", row["question_id"])[2]
    status, _, stderr = run_cli("show", "run", "--question", "absent")
    assert (status, "An id looks like stream-0/" in stderr) == (2, True)


def test_drop_says_what_it_would_remove_and_needs_confirmation(run_cli, run_directory):
    expected = list_answers(run_directory)
    status, stdout, stderr = run_cli("drop", "run", "--strategy", "truncate,window=128")
    assert (status, "removes 4 answers" in stdout, "window=256" in stdout, "--yes" in stderr) == (1, True, False, True)
    assert run_cli("drop", "run", "--yes")[0] == run_cli("drop", "run", "--strategy", "rag", "--yes")[0] == 2
    assert list_answers(run_directory) == expected


def test_drop_keeps_replies_and_frees_everything_else(run_cli, run_directory, run_sweep, recorded_prompts):
    expected = list_answers(run_directory)
    assert run_cli("drop", "run", "--strategy", "Window", "--strategy", "none", "--yes")[0] == 0
    assert list_answers(run_directory) == [answer for answer in expected if answer[1] == "full"]
    with closing(sqlite3.connect(run_directory / "run.sqlite")) as database:
        assert database.execute("PRAGMA foreign_key_check").fetchall() == []
        assert database.execute("SELECT count(*) FROM parts").fetchone() == (4,)
    recorded_prompts.clear()
    run_sweep(out=run_directory, **SETTINGS, strategy="truncate,window=128,256")
    assert (len(list_answers(run_directory)), recorded_prompts) == (12, [])


@pytest.fixture(scope="module")
def grid_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("grid")
    settings = {"task": ["needle", "kv"], "strategy": ["none", "truncate,window=64,1k"], "streams": 1, "questions": 1}
    memspan.run(out=directory, model=[CONSTANT_MODEL, PROMPT_HASH_MODEL], progress=False, **settings)
    return directory


FILTERS = {
    "task": {"kv": ["kv"]},
    "strategy": {"none": ["none"], "truncate,window=1024": ["truncate,window=1k"]},
    "model": {CONSTANT_MODEL: [CONSTANT_MODEL]},
    "length": {"1k": [1024], "512,2k": [512, 2048]},
}


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.fixed_dictionaries({}, optional={name: st.sampled_from(list(FILTERS[name])) for name in FILTERS}).filter(bool)
)
def test_dropped_rows_do_not_return_when_the_directory_is_repeated(run_cli, grid_directory, tmp_path_factory, options):
    directory = shutil.copytree(grid_directory, tmp_path_factory.mktemp("dropped") / "run")
    expected = [
        answer
        for answer in list_answers(directory)
        if not all(answer[IDENTITY_COLUMNS.index(name)] in FILTERS[name][text] for name, text in options.items())
    ]
    assert run_cli("drop", directory, "--yes", *(f"--{name}={text}" for name, text in options.items()))[0] == 0
    assert list_answers(directory) == expected
    assert run_cli("run", directory, "--out", directory.with_name("copy"))[0] == 0
    assert list_answers(directory.with_name("copy")) == expected


def test_dropping_one_seed_keeps_the_other(run_cli, run_sweep, tmp_path):
    for seed in (0, 1):
        run_sweep(out=tmp_path / "run", **SETTINGS, strategy="none", seed=seed)
    assert run_cli("drop", "run", "--task", "needle #2", "--yes")[0] == run_cli("run", "run")[0] == 0
    assert {answer[0] for answer in list_answers("run")} == {"needle"}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("rag", {"rag"}),
        ("RAG,K=2", {"rag,k=2"}),
        ("rag,items=turn", {"rag,k=2,items=turn"}),
        ("truncate", {"truncate,window=1k", "truncate,window=256"}),
        ("truncate,window=1024", {"truncate,window=1k"}),
        ("truncate,window=256..1k", {"truncate,window=1k", "truncate,window=256"}),
    ],
)
def test_a_filter_takes_any_spelling_or_part_of_a_spec(run_cli, run_sweep, tmp_path, name, expected):
    strategies = ["rag", "rag,k=2", "rag,k=2,items=turn", "truncate,window=1k,256"]
    run_sweep(out=tmp_path / "run", **SETTINGS | {"model": "none", "streams": 1}, strategy=strategies)
    assert {row["strategy"] for row in export_rows(run_cli, "run", "--strategy", name)} == expected


def test_export_merges_directories_without_pooling_different_parts(run_cli, run_sweep, tmp_path):
    run_sweep(out=tmp_path / "first", **SETTINGS, strategy=["full", "none"])
    run_sweep(out=tmp_path / "second", **SETTINGS | {"streams": 3}, strategy="full")
    run_sweep(out=tmp_path / "third", **SETTINGS, strategy="full", seed=1)
    rows = export_rows(run_cli, "first", "second", "third", "--strategy", "full", "--length", "512")
    expected = [("needle", f"stream-{index}") for index in range(3)] + [
        ("needle #2", f"stream-{index}") for index in (0, 1)
    ]
    assert [(row["task"], row["stream"]) for row in rows] == expected
    status, _, stderr = run_cli("export", "first", "second", "--length", "4k")
    assert (status, "It has: 256, 512" in stderr) == (2, True)


class HubBackbone(PerfectBackbone):
    revision: str | None = memspan.option(None, "a commit", identity=False)

    def fingerprint(self):
        return {"commit": self.revision or os.environ["LATEST_COMMIT"]}


def test_a_hub_model_stays_at_its_stored_commit(run_cli, run_sweep, tmp_path, monkeypatch):
    model = f"{__name__}:HubBackbone"
    monkeypatch.setenv("LATEST_COMMIT", "a" * 40)
    run_sweep(out=tmp_path / "run", **SETTINGS | {"model": [model, CONSTANT_MODEL]}, strategy="none")
    monkeypatch.setenv("LATEST_COMMIT", "b" * 40)
    assert run_cli("run", "run")[0] == run_cli("run", "run")[0] == 0
    assert {answer[2] for answer in list_answers("run")} == {model, CONSTANT_MODEL}
    assert run_cli("show", "run")[1].count(f"--model {model}") == run_cli("show", "run")[1].count("a" * 40) == 1
    assert run_cli("drop", "run", "--model", model, "--yes")[0] == run_cli("run", "run")[0] == 0
    assert {answer[2] for answer in list_answers("run")} == {CONSTANT_MODEL}


@pytest.mark.parametrize("model", ["none", PERFECT_MODEL])
def test_show_lists_the_wrong_answers(run_cli, run_sweep, tmp_path, model):
    run_sweep(out=tmp_path / "run", **SETTINGS | {"model": model}, strategy=["full", "none"])
    _, stdout, stderr = run_cli("show", "run", "--wrong")
    assert ("4 answers match" in stderr, "evidence_loss: never stored" in stdout) == (True, True)
    assert run_cli("show", "run", "--wrong", "--strategy", "full")[1] == "No wrong answers.\n"
