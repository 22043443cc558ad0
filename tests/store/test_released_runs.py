"""A run stored by any release must open, whole, in every later one."""

import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

import memspan
from memspan.backbones.local.context import LocalContext
from memspan.store.schema import FORMAT_VERSION
from tests.fake_server import FakeServer

FIXTURES = Path(__file__).parent
STORED_SERVER_PORT = 18931  # part of the stored server arm's key
# Kills the process when the migration is about to run the statement that starts with argv[2].
KILLED_MIGRATION = """
import os, pathlib, signal, sqlite3, sys
from memspan.store.writing import RunWriter

def connect(path, connect=sqlite3.connect, **options):
    connection = connect(path, **options)
    connection.execute("PRAGMA cache_size = 1")  # so that uncommitted pages reach the disk
    kill_process = lambda: os.kill(os.getpid(), signal.SIGKILL)
    connection.set_trace_callback(lambda sql: sql.strip().startswith(sys.argv[2]) and kill_process())
    return connection

sqlite3.connect = connect
RunWriter(pathlib.Path(sys.argv[1]))
"""


@pytest.fixture(params=sorted(path.name for path in FIXTURES.glob("format-*")))
def released_run(request, tmp_path):
    return shutil.copytree(FIXTURES / request.param, tmp_path / "released")


@pytest.fixture
def format1_sweep(tmp_path, monkeypatch):
    directory = shutil.copytree(FIXTURES / "format-1-sweep", tmp_path / "released")
    monkeypatch.chdir(directory)
    monkeypatch.syspath_prepend(directory)
    yield directory
    sys.modules.pop("last_session", None)


@pytest.fixture
def stored_server(monkeypatch):
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    server = FakeServer.__new__(FakeServer)
    bind_server = FakeServer.server_bind

    def bind_stored_port(server):
        server.server_address = ("127.0.0.1", STORED_SERVER_PORT)
        bind_server(server)

    monkeypatch.setattr(FakeServer, "server_bind", bind_stored_port)
    server.__init__()
    with server:
        yield server


def read_exported_rows(directory):
    return [json.loads(line) for line in (directory / "rows.jsonl").read_text(encoding="utf-8").splitlines()]


def load_rows(directory, columns, judge=None):
    return [{column: row[column] for column in columns} for row in memspan.load(directory).rows(judge)]


def execute_sql(directory, statement):
    with closing(sqlite3.connect(directory / "run.sqlite")) as connection, connection:
        return connection.execute(statement).fetchall()


def test_every_format_has_a_stored_run():
    assert all((FIXTURES / f"format-{version}" / "run.sqlite").is_file() for version in range(1, FORMAT_VERSION + 1))


def test_reading_returns_the_released_rows_and_changes_no_byte(released_run):
    expected_rows, stored_bytes = read_exported_rows(released_run), (released_run / "run.sqlite").read_bytes()
    assert load_rows(released_run, expected_rows[0]) == expected_rows
    assert (released_run / "run.sqlite").read_bytes() == stored_bytes


def test_a_released_run_can_be_judged_reported_and_extended(released_run, run_cli, run_sweep):
    expected_rows = read_exported_rows(released_run)
    assert run_cli("judge", released_run)[0] == 0
    assert (released_run / "report.html").exists()
    assert load_rows(released_run, expected_rows[0], judge=expected_rows[0]["judge"]) == expected_rows
    rows = run_sweep(out=released_run, task="kv", strategy="none", model="none", streams=1, questions=1, lengths=256)
    assert len(rows) == len(expected_rows) + 1


@pytest.fixture
def forbid_twin_calls(monkeypatch):
    for method in ("prefill_batch", "generate_batch"):
        monkeypatch.setattr(LocalContext, method, lambda *_: pytest.fail("a local model was called"))


def test_repeating_a_format_1_sweep_calls_no_model(format1_sweep, stored_server, forbid_twin_calls):
    expected_rows = read_exported_rows(format1_sweep)
    count_query = "SELECT count(*) FROM parts WHERE role != 'judge'"
    expected_count = execute_sql(format1_sweep, count_query)
    for _ in range(2):  # the second run finds the parts under their new keys
        assert memspan.run("sweep.toml", judge="match", progress=False).errors == ()
    assert stored_server.requests == []
    assert execute_sql(format1_sweep, count_query) == expected_count
    assert execute_sql(format1_sweep, "PRAGMA user_version") == [(FORMAT_VERSION,)]
    assert load_rows(format1_sweep, expected_rows[0], judge=expected_rows[0]["judge"]) == expected_rows


def test_format_1_replies_of_local_models_are_found_in_the_journal(format1_sweep, stored_server, forbid_twin_calls):
    """A server's replies are not: its reply limit, which is part of their keys, has changed."""
    for table in ("verdicts", "answers", "states"):
        execute_sql(format1_sweep, f"DELETE FROM {table}")
    rows = memspan.run("sweep.toml", judge="match", progress=False).rows()

    def select_twin_responses(rows):
        return [(row["strategy"], row["response"]) for row in rows if row["model"].startswith("twin:")]

    assert select_twin_responses(rows) == select_twin_responses(read_exported_rows(format1_sweep))


@pytest.mark.parametrize("change", ["response = ''", "response = '**Answer:**'", "output_tokens = 256"])
def test_an_incomplete_format_1_reply_is_asked_again(format1_sweep, stored_server, forbid_twin_calls, change):
    ((answer_id, gold),) = execute_sql(format1_sweep, "SELECT id, gold FROM answers WHERE response LIKE '%, %' LIMIT 1")
    execute_sql(format1_sweep, f"UPDATE answers SET {change} WHERE id = {answer_id}")
    memspan.run("sweep.toml", judge="match", progress=False)
    assert len(stored_server.requests) == 1
    assert execute_sql(format1_sweep, "SELECT id, response FROM answers WHERE raw_reply IS NOT NULL") == [
        (answer_id, f"{gold}, {gold}")
    ]


def test_a_format_1_state_resumes_to_the_answers_of_a_fresh_run(format1_sweep, run_sweep):
    settings = {"task": "needle", "model": "twin:rwkv", "strategy": "recurrent", "streams": 1, "lengths": "1k"}
    assert execute_sql(format1_sweep, "SELECT count(*) FROM states") == [(1,)]
    resumed_rows = [row for row in run_sweep(out=format1_sweep, **settings) if row["length"] == 1024]
    assert [row["response"] for row in resumed_rows] == [row["response"] for row in run_sweep(**settings)]
    assert {(row["task"], row["strategy"], row["model"]) for row in resumed_rows} == {
        ("needle", "recurrent", "twin:rwkv")
    }


def test_format_1_rows_are_not_reused_after_a_template_change(format1_sweep, run_sweep, monkeypatch):
    monkeypatch.setattr("memspan.memory_strategies.templates.INTRODUCTION", "Read this.\n\n")
    rows = run_sweep(out=format1_sweep, task="needle", model="twin:attention", strategy="none", lengths=256, streams=1)
    assert {"none", "none #2"} <= {row["strategy"] for row in rows}


@pytest.mark.parametrize("statement", ["INSERT INTO answers", "DROP TABLE format1_states", "COMMIT"])
def test_a_killed_migration_leaves_the_run_whole(format1_sweep, statement):
    process = subprocess.run([sys.executable, "-c", KILLED_MIGRATION, format1_sweep, statement])
    assert process.returncode == -signal.SIGKILL
    expected_rows = read_exported_rows(format1_sweep)
    assert load_rows(format1_sweep, expected_rows[0]) == expected_rows
    assert execute_sql(format1_sweep, "PRAGMA user_version") == [(1,)]
    subprocess.run([sys.executable, "-c", KILLED_MIGRATION, format1_sweep, "no such statement"], check=True)
    assert load_rows(format1_sweep, expected_rows[0]) == expected_rows
    assert execute_sql(format1_sweep, "PRAGMA user_version") == [(FORMAT_VERSION,)]


def test_a_report_pools_a_format_1_run_with_a_new_run_of_the_same_arm(format1_sweep, run_sweep, run_cli, tmp_path):
    settings = {"task": "needle", "model": "twin:rwkv", "strategy": "recurrent", "lengths": "256", "streams": 2}
    run_sweep(out=tmp_path / "new", questions=2, **settings)
    assert run_cli("judge", format1_sweep)[0] == 0
    report = memspan.Report([format1_sweep, tmp_path / "new"])
    assert "2 answers are in more than one directory, and count once." in report.warnings


def test_a_format_1_directory_repeats_without_a_call_and_without_its_dropped_arms(
    format1_sweep, stored_server, forbid_twin_calls, run_cli, monkeypatch
):
    monkeypatch.setattr("memspan.cli.drop.write_report", lambda _: None)
    monkeypatch.chdir(format1_sweep)
    columns = ("task", "strategy", "model", "length", "question_id", "response")
    expected_rows = [row for row in load_rows(format1_sweep, columns) if row["strategy"] != "oracle"]
    assert run_cli("drop", format1_sweep, "--strategy", "oracle", "--yes")[0] == 0
    for _ in range(2):  # the second run finds the parts under their new keys
        assert memspan.run(format1_sweep, judge="match", progress=False).errors == ()
    assert (load_rows(format1_sweep, columns), stored_server.requests) == (expected_rows, [])


def test_every_reading_command_accepts_a_released_run_without_migrating_it(released_run, run_cli, monkeypatch):
    monkeypatch.setattr("memspan.plots.report.build_charts", lambda _: [])
    stored_bytes = (released_run / "run.sqlite").read_bytes()
    row = read_exported_rows(released_run)[0]
    filters = ("--strategy", row["strategy"], "--length", row["length"], "--memory-budget", "0")
    for command, *options in (
        ("report", *filters),
        ("export", released_run, *filters),
        ("show", *filters),
        ("show", "--question", row["question_id"]),
        ("show", "--wrong"),
        ("judge", "--dry-run"),
    ):
        status, _, stderr = run_cli(command, released_run, *options)
        assert status == 0, (command, stderr)
    assert (released_run / "run.sqlite").read_bytes() == stored_bytes


def test_dropping_an_arm_of_a_released_run_keeps_its_other_rows(released_run, run_cli):
    rows = read_exported_rows(released_run)
    assert run_cli("drop", released_run, "--strategy", rows[0]["strategy"], "--yes")[0] == 0
    assert load_rows(released_run, rows[0]) == [row for row in rows if row["strategy"] != rows[0]["strategy"]]
