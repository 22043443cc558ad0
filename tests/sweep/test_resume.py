"""A run's results are unchanged by interrupting, extending or repeating it."""

import random
import resource
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

import memspan
from memspan import InputError
from memspan.store.writing import RunWriter
from tests.samples import make_longmemeval_records, write_json
from tests.scripted import PERFECT_MODEL, PROMPT_HASH_MODEL

REPOSITORY_ROOT = Path(__file__).parents[2]
STRATEGIES = ["full", "truncate,window=256", "rag", "recurrent", "summarise,budget=64", "none", "oracle"]


def drop_timing_columns(rows):
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in rows]


def load_rows(run_directory):
    return memspan.load(run_directory).rows()


def count_committed_answers(run_directory):
    try:
        with closing(sqlite3.connect(f"file:{run_directory}/run.sqlite?mode=rw", uri=True)) as connection:
            return connection.execute("SELECT count(*) FROM answers").fetchone()[0]
    except sqlite3.OperationalError:  # the database or table does not exist yet
        return 0


@contextmanager
def start_run_process(run_directory, *extra_arguments, model="tests.scripted:SlowBackbone", **popen_options):
    strategies = [argument for strategy in STRATEGIES for argument in ("--strategy", strategy)]
    command = [
        "run",
        "--task",
        "needle",
        *strategies,
        "--model",
        model,
        "--out",
        run_directory,
        "--lengths",
        "512,1k,2k",
        *extra_arguments,
    ]
    arguments = [sys.executable, "-m", "memspan", *map(str, command)]
    with subprocess.Popen(
        arguments, cwd=REPOSITORY_ROOT, stderr=subprocess.PIPE, text=True, **popen_options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.ingested_counts()
        time.sleep(0.03)


def test_repeated_sigkill_loses_no_answer_and_resume_matches_uninterrupted_run(run_sweep, tmp_path):
    run_directory, rng, previous_rows = tmp_path / "killed", random.Random(0), []
    for _ in range(20):
        with start_run_process(run_directory, "--streams", 14, "--workers", 2) as process:
            wait_until(
                lambda known_rows=previous_rows: count_committed_answers(run_directory) > len(known_rows), process
            )
            time.sleep(rng.uniform(0, 0.1))
            previous_rows = load_rows(run_directory)
            process.kill()
        current_rows = load_rows(run_directory)
        assert {*map(repr, previous_rows)} <= {*map(repr, current_rows)}
        previous_rows = current_rows
    settings = {
        "task": "needle",
        "strategy": STRATEGIES,
        "model": "tests.scripted:SlowBackbone",
        "lengths": "512,1k,2k",
        "streams": 14,
    }
    resumed_rows = run_sweep(out=run_directory, **settings)
    assert len(previous_rows) < len(resumed_rows)
    assert drop_timing_columns(resumed_rows) == drop_timing_columns(run_sweep(**settings))


def test_sigint_prints_resume_instructions_while_server_hangs(server, tmp_path):
    server.respond = lambda _: "hang"

    def restore_default_sigint():  # a background job inherits an ignored SIGINT
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    with start_run_process(tmp_path / "run", model=server.spec, preexec_fn=restore_default_sigint) as process:
        wait_until(lambda: server.requests, process)
        process.send_signal(signal.SIGINT)
        assert "repeat the same command to resume" in process.communicate(timeout=20)[1]
    assert process.returncode == 130


def test_full_disk_prints_one_message_and_leaves_store_readable(tmp_path):
    def limit_file_size():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    with start_run_process(
        tmp_path / "run",
        "--streams",
        200,
        "--keep-prompts",
        "--workers",
        1,
        model=PERFECT_MODEL,
        preexec_fn=limit_file_size,
    ) as process:
        message = process.communicate(timeout=120)[1]
    assert process.returncode == 1
    assert "disk is full" in message
    assert "Traceback" not in message
    assert {row["score"] == row["evidence_seen"] for row in load_rows(tmp_path / "run")} == {True}


def test_second_writer_process_is_rejected(tmp_path):
    with RunWriter(tmp_path / "run"), start_run_process(tmp_path / "run") as process:
        assert "another memspan process" in process.communicate(timeout=60)[1]
    assert process.returncode == 2


def test_rerun_makes_no_calls_and_extended_sweep_computes_only_new_rows(run_sweep, recorded_prompts, tmp_path):
    settings = {"task": "needle", "strategy": ["full", "summarise,budget=64"], "model": PROMPT_HASH_MODEL}
    initial_scope, extended_scope = (
        {"lengths": "1k", "streams": 2, "questions": 2},
        {"lengths": "512,1k,2k", "streams": 3, "questions": 3},
    )
    initial_rows, call_count = run_sweep(out=tmp_path / "run", **settings, **initial_scope), len(recorded_prompts)
    assert run_sweep(out=tmp_path / "run", **settings, **initial_scope) == initial_rows
    assert len(recorded_prompts) == call_count
    extended_rows, call_count = run_sweep(out=tmp_path / "run", **settings, **extended_scope), len(recorded_prompts)
    assert all(row in extended_rows for row in initial_rows)
    fresh_rows = run_sweep(**settings, **extended_scope)
    assert len(recorded_prompts) == 2 * call_count
    assert [row["response"] for row in extended_rows] == [row["response"] for row in fresh_rows]


def test_equivalent_specs_identify_the_same_arm(run_sweep, tmp_path):
    settings = {"out": tmp_path / "run", "model": PERFECT_MODEL, "lengths": 512}
    initial_rows = run_sweep(task="needle", strategy="truncate,window=1k", **settings)
    assert (
        run_sweep(task="Needle, every = 128", strategy="truncate,keep=NEWEST,window=1024", **settings) == initial_rows
    )


def test_changed_settings_or_data_create_separate_tasks(run_sweep, tmp_path, longmemeval):
    settings = {"out": tmp_path / "run", "strategy": "full", "model": PROMPT_HASH_MODEL}
    run_sweep(task="needle", seed=1, **settings)
    run_sweep(task="needle", seed=2, **settings)
    run_sweep(task=f"longmemeval:{longmemeval}", **settings)
    write_json(longmemeval, make_longmemeval_records(filler=3))
    rows = run_sweep(task=f"longmemeval:{longmemeval}", **settings)
    tasks = list(dict.fromkeys(row["task"] for row in rows))
    assert tasks == ["needle", "needle #2", f"longmemeval:{longmemeval}", f"longmemeval:{longmemeval} #2"]
    assert len({row["response"] for row in rows}) == len(rows)


def test_distinct_models_share_no_journal_entry(run_sweep):
    rows = run_sweep(task="needle", strategy="full", model=[PERFECT_MODEL, PROMPT_HASH_MODEL], lengths=512)
    assert {(row["model"], row["score"]) for row in rows} == {(PERFECT_MODEL, 1), (PROMPT_HASH_MODEL, 0)}


def test_prompts_and_likelihoods_can_be_added_to_completed_run(run_sweep, tmp_path, tiny_rwkv):
    settings = {"out": tmp_path / "run", "task": "needle", "strategy": ["recurrent", "rag,note_tokens=4", "oracle"]}
    settings |= {"model": f"rwkv:{tiny_rwkv}", "lengths": 256, "streams": 1}
    initial_rows, augmented_rows = run_sweep(**settings), run_sweep(**settings, keep_prompts=True, loglik=True)
    assert [row["response"] for row in initial_rows] == [row["response"] for row in augmented_rows]
    assert all(row["gold_loglik"] < 0 and row["question"] in row["prompt"] for row in augmented_rows)


def test_recurrent_stream_resumes_from_saved_state(run_sweep, tmp_path, tiny_rwkv, monkeypatch):
    from memspan.backbones.rwkv.engine import Rwkv7Engine

    ingested_counts, prefill = [], Rwkv7Engine.prefill

    def prefill_until_limit(engine, caches, token_lists):
        ingested_counts.append(sum(map(len, token_lists)))
        if sum(ingested_counts) > token_limit:
            raise KeyboardInterrupt
        return prefill(engine, caches, token_lists)

    monkeypatch.setattr(Rwkv7Engine, "prefill", prefill_until_limit)
    settings = {"task": "needle", "strategy": "recurrent", "model": f"rwkv:{tiny_rwkv}", "streams": 1, "loglik": True}
    token_limit = float("inf")
    uninterrupted_rows, total_tokens = run_sweep(**settings, lengths="512,4k"), sum(ingested_counts)
    monkeypatch.setattr("memspan.sweep.driver.SECONDS_BETWEEN_SAVES", 0)
    token_limit, ingested_counts[:] = 0.8 * total_tokens, []
    with pytest.raises(KeyboardInterrupt):
        run_sweep(**settings, lengths="512,4k", out=tmp_path / "run")
    token_limit, ingested_counts[:] = 0.3 * total_tokens, []
    resumed_rows = run_sweep(**settings, lengths="512,4k", out=tmp_path / "run")
    for column in ("response", "write_tokens", "prompt_tokens", "gold_loglik"):
        assert [row[column] for row in resumed_rows] == pytest.approx(
            [row[column] for row in uninterrupted_rows], abs=1e-3
        )

    # A checkpoint added before the saved state must not be answered from it.
    token_limit = float("inf")
    added_rows = [row for row in run_sweep(**settings, lengths="1k,4k", out=tmp_path / "run") if row["length"] == 1024]
    assert [row["response"] for row in added_rows] == [row["response"] for row in run_sweep(**settings, lengths="1k")]


def test_concurrent_episodes_match_sequential_episodes(run_sweep, tiny_llama):
    settings = {
        "task": "needle",
        "strategy": ["summarise,budget=16,recent=160", "rag,reading=con-separate,k=2,note_tokens=6"],
    }
    settings |= {"model": f"hf:{tiny_llama}", "lengths": 512, "streams": 3, "questions": 2, "keep_prompts": True}
    concurrent_results, sequential_results = (
        [(row["prompt"], row["response"]) for row in run_sweep(**settings, workers=worker_count)]
        for worker_count in (16, 1)
    )
    assert concurrent_results == sequential_results


def test_newer_store_format_is_rejected_and_unmodified(run_sweep, tmp_path):
    settings = {"out": tmp_path, "task": "needle", "strategy": "none", "model": PERFECT_MODEL}
    run_sweep(**settings)
    with sqlite3.connect(tmp_path / "run.sqlite") as connection:
        connection.execute("PRAGMA user_version = 99")
    for open_store in (lambda: memspan.load(tmp_path), lambda: run_sweep(**settings), lambda: run_sweep(**settings)):
        with pytest.raises(InputError, match=r"store format 99.*Upgrade memspan"):
            open_store()
