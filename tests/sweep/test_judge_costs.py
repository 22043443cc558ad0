"""`--token-budget` and `--dry-run` cover a model judge."""

import json
import re

import pytest

import memspan
from tests.fake_server import make_completion
from tests.scripted import CONSTANT_MODEL

ANSWER_COUNT, TOKENS_PER_VERDICT = 8, 103


@pytest.fixture
def judge(server, monkeypatch):
    monkeypatch.setattr("memspan.cli.judge.write_report", lambda _: None)
    server.respond = lambda _: (200, make_completion("yes", TOKENS_PER_VERDICT - 3))
    return f"{server.spec},price_in=1"


@pytest.fixture
def settings(longmemeval, tmp_path):
    return {"task": f"longmemeval:{longmemeval}", "strategy": "none", "model": CONSTANT_MODEL, "out": tmp_path / "run"}


def parse_call_count(stdout):
    return int(re.search(r"judge \S+ +\d+ +(\d+)", stdout)[1])


def test_the_judge_spends_what_the_answers_left_of_the_budget(run_sweep, server, judge, settings):
    rows = run_sweep(**settings | {"out": None})
    reader_tokens = sum(row["prompt_tokens"] + 1024 for row in rows)
    with pytest.raises(memspan.MemspanError, match="is spent"):
        run_sweep(**settings, judge=judge, workers=1, token_budget=reader_tokens + 3 * TOKENS_PER_VERDICT)
    assert len(server.requests) == 3
    assert [row["score"] for row in run_sweep(**settings, judge=judge)] == [1] * ANSWER_COUNT
    assert len(server.requests) == ANSWER_COUNT


def test_judge_estimates_then_stops_at_its_budget(run_cli, run_sweep, server, judge, settings):
    run_sweep(**settings)
    arguments = ("judge", "run", "--judge", judge, "--workers", 1)
    assert (parse_call_count(run_cli(*arguments, "--dry-run")[1]) >= ANSWER_COUNT, server.requests) == (True, [])
    assert {row["judge"] for row in memspan.load("run").rows()} == {"match"}
    assert (run_cli(*arguments, "--token-budget", 2 * TOKENS_PER_VERDICT)[0], len(server.requests)) == (1, 2)
    assert (run_cli(*arguments)[0], len(server.requests)) == (0, ANSWER_COUNT)
    assert parse_call_count(run_cli(*arguments, "--dry-run")[1]) == 0


def test_a_hypothesis_file_is_budgeted_only_where_verdicts_are_kept(run_cli, server, judge, settings, tmp_path):
    (tmp_path / "answers.jsonl").write_text(
        "\n".join(json.dumps({"question_id": f"q{index}", "hypothesis": "Teal."}) for index in range(4))
    )
    arguments = ("judge", "answers.jsonl", "--task", settings["task"], "--judge", judge, "--workers", 1)
    assert parse_call_count(run_cli(*arguments, "--dry-run")[1]) >= 4
    assert (run_cli(*arguments, "--token-budget", 1)[0], server.requests) == (2, [])
    assert (run_cli(*arguments, "--token-budget", 1, "--out", "judged")[0], len(server.requests)) == (1, 1)
    assert (run_cli(*arguments, "--out", "judged")[0], len(server.requests)) == (0, 4)
