"""A damaged store is reported as damaged, and an intact one is readable without write permission."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import memspan
from memspan.store import ArmIds, Part, Row, RunReader
from memspan.store.writing import RunWriter


def add_rows(store, prompts):
    arm = ArmIds(*(store.register_part(Part(role, role, role))[0] for role in ("task", "strategy", "model")))
    texts = dict.fromkeys(("stream", "episode", "question_type", "question", "gold", "scoring"), "")
    rows = [
        Row(**texts, length=index, question_id="q", history_tokens=0, prompt=prompt)
        for index, prompt in enumerate(prompts)
    ]
    store.add_rows(arm, rows)


def read_prompts(directory):
    with RunReader(directory) as store:
        return [row["prompt"] for row in store.rows()]


@pytest.mark.parametrize("missing_bytes", [1, 1000, 4096, 5000, 40_000])
def test_truncated_store_is_reported_as_damaged(tmp_path, missing_bytes):
    with RunWriter(tmp_path) as store:
        add_rows(store, ["word " * 5000])
    os.truncate(tmp_path / "run.sqlite", (tmp_path / "run.sqlite").stat().st_size - missing_bytes)
    for open_store in (RunReader, RunWriter):
        with pytest.raises(memspan.InputError, match="damaged"):
            open_store(tmp_path)


def test_incomplete_page_is_not_damage_while_the_log_has_it(tmp_path):
    with RunWriter(tmp_path / "run") as store:
        add_rows(store, ["kept"])
        directory = shutil.copytree(tmp_path / "run", tmp_path / "copy")
    os.truncate(directory / "run.sqlite", (directory / "run.sqlite").stat().st_size + 1000)
    assert read_prompts(directory) == ["kept"]


@pytest.mark.parametrize("suffixes", [(), ("-wal",), ("-wal", "-shm")], ids=["finished", "log only", "killed"])
def test_read_only_store_is_read_whole_and_gains_no_file(tmp_path, monkeypatch, suffixes):
    directory = tmp_path / "read only?#"
    directory.mkdir()
    with RunWriter(tmp_path) as store:
        add_rows(store, ["kept"])
        if not suffixes:
            with closing(sqlite3.connect(tmp_path / "run.sqlite")) as connection:
                connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        paths = {shutil.copy(tmp_path / f"run.sqlite{suffix}", directory) for suffix in ("", *suffixes)}
    for path in (*paths, directory):
        Path(path).chmod(0o555)
    if os.geteuid() == 0:  # permissions do not bind root, so give it what a read-only mount reports
        monkeypatch.setattr(os, "access", lambda *_: False)
    with RunReader(directory) as store:
        assert [row["prompt"] for row in store.rows()] == ["kept"]
        assert set(map(str, directory.iterdir())) == paths
