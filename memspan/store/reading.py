"""Reads a run directory of any format without changing it, also while its run is in progress."""

import hashlib
import json
import sqlite3
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any, Self

from memspan.errors import InputError
from memspan.store.conditions import INCLUDED_STREAM_CONDITION, build_condition
from memspan.store.connection import connect_for_reading, make_damage_error, read_format_version, translate_error
from memspan.store.format1_redaction import shadow_format1_tables
from memspan.store.prompt_chunks import WHOLE_PROMPT
from memspan.store.schema import (
    ADDED_COLUMNS,
    FILE_NAME,
    FORMAT_1_ROW_COLUMNS,
    FORMAT_2_ROW_COLUMNS,
    PART_ID_COLUMNS,
    SELECT_REPLIES,
    ArmIds,
    Part,
    RunWarning,
)

_ID_COLUMNS = ("id", *PART_ID_COLUMNS)
_FORMAT_2_EXPRESSIONS = {
    **{name: f"a.{name}" for name in FORMAT_2_ROW_COLUMNS},
    "memory_budget": "NULLIF(a.memory_budget, 0)",
    "metrics": "v.metrics",
}
_EXPRESSIONS = {
    "task": "t.label",
    "strategy": "s.label",
    "model": "m.label",
    "judge": ":judge_label",
    "score": "CASE WHEN a.status = 'ok' THEN v.score END",
    **{name: f"a.{name}" for name in FORMAT_1_ROW_COLUMNS},
    "status": "CASE WHEN a.status = 'ok' AND v.score IS NULL THEN 'unjudged' ELSE a.status END",
    "prompt": WHOLE_PROMPT,
    "judge_reply": "v.reply",
    **_FORMAT_2_EXPRESSIONS,
    **{name: f"a.{name}" for name in (*ADDED_COLUMNS, *_ID_COLUMNS)},
}
COLUMNS = tuple(name for name in _EXPRESSIONS if name not in (*_ID_COLUMNS, "scoring"))
_FORMAT_1_EXPRESSIONS = {
    **dict.fromkeys(_FORMAT_2_EXPRESSIONS, "NULL"),
    "cost_version": "1",
    "prompt": "a.prompt",
    "error": "redact(a.error)",
}


def read_task_lengths(directory: Path) -> dict[str, set[int]]:
    """Return the lengths that have stored answers, by task key. `directory` need not hold a run."""
    path, lengths_by_key = directory / FILE_NAME, dict[str, set[int]]()
    if not path.is_file():
        return lengths_by_key
    try:
        with closing(connect_for_reading(path)) as connection:
            if read_format_version(connection, path):
                query = "SELECT DISTINCT key, length FROM answers JOIN parts ON parts.id = task_id"
                for task_key, length in connection.execute(query):
                    lengths_by_key.setdefault(task_key, set()).add(length)
    except sqlite3.Error as error:
        raise translate_error(error, path) from None
    return lengths_by_key


class RunReader:
    """One consistent view of a run, scored by `judge`, or by default by the judge used last."""

    def __init__(self, directory: str | Path, judge: str | None = None) -> None:
        self.directory = Path(directory)
        self._path = self.directory / FILE_NAME
        self.allowed_values: Mapping[str, Collection[int]] = {}  # restricts the rows, by integer column
        self.reads_excluded_streams = False
        if not self._path.is_file():
            raise InputError(f"{self.directory} is not a run directory: it has no {FILE_NAME}")
        with ExitStack() as resources:
            resources.enter_context(self._translate_errors())
            self._connection = resources.enter_context(closing(connect_for_reading(self._path)))
            self._format_version = read_format_version(self._connection, self._path)
            if not self._format_version:
                raise InputError(f"{self.directory} holds no run yet")
            self._expressions = _EXPRESSIONS | {
                name: "NULL" for name, (version, _) in ADDED_COLUMNS.items() if version > self._format_version
            }
            if self._format_version == 1:
                self._expressions |= _FORMAT_1_EXPRESSIONS
                shadow_format1_tables(self._connection)
            self._connection.execute("PRAGMA query_only = ON")
            self._select_judge(judge)
            self._resources = resources.pop_all()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise translate_error(error, self._path) from None

    def _select_judge(self, judge: str | None) -> None:
        query = "SELECT label, id FROM parts WHERE role = 'judge' ORDER BY last_invocation, id"
        judge_ids: dict[str, int] = dict(self._connection.execute(query))
        if judge is not None and judge not in judge_ids:
            raise InputError(f"{self.directory} has no such judge. Its judges: {'; '.join(judge_ids)}")
        self.judge: str | None = judge or next(reversed(judge_ids), None)
        self.judge_id = judge_ids.get(self.judge or "", 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        self._resources.__exit__(*exception_info)

    def _decode_json(self, text: str) -> Any:
        try:
            return json.loads(text)
        except ValueError as error:
            raise make_damage_error(self._path, f"a JSON value is invalid ({error})") from None

    def get_parts(self) -> list[Part]:
        return list(self.get_parts_by_id().values())

    def get_parts_by_id(self) -> dict[int, Part]:
        """Return the parts that the columns `task_id`, `strategy_id` and `model_id` refer to."""
        format1_key_column = "key" if self._format_version == 1 else "format1_key"
        cursor = self._connection.execute(
            f"SELECT id, role, key, label, detail, {format1_key_column} FROM parts ORDER BY id"
        )
        return {
            part_id: Part(role, key, label, self._decode_json(detail), format1_key)
            for part_id, role, key, label, detail, format1_key in cursor
        }

    def get_invocations(self) -> list[dict[str, Any]]:
        """Return each command that wrote here: when it `started`, its `config` and its package `versions`."""
        cursor = self._connection.execute("SELECT started, config, versions FROM invocations ORDER BY id")
        return [
            {"started": started, "config": self._decode_json(config), "versions": self._decode_json(versions)}
            for started, config, versions in cursor
        ]

    def get_warnings(self) -> list[tuple[ArmIds, RunWarning]]:
        if self._format_version == 1:
            return []
        cursor = self._connection.execute(
            "SELECT task_id, strategy_id, model_id, code, severity, message FROM warnings"
        )
        return [(ArmIds(*values[:3]), RunWarning(*values[3:])) for values in cursor]

    def get_namespace(self, model_key: str, format1_key: str | None) -> str:
        """Return the prefix of a model's journal keys."""
        if self._format_version == 1:
            return format1_key or model_key
        query = "SELECT namespace FROM journal_namespaces WHERE model_key = ?"
        return (self._connection.execute(query, (model_key,)).fetchone() or [format1_key or model_key])[0]

    def get_replies(self, keys: Sequence[str]) -> dict[str, str]:
        return dict(self._connection.execute(SELECT_REPLIES, (json.dumps(list(keys)),)))

    def list_sizes(self, column: str, allowed_values: Mapping[str, Collection[int]] | None = None) -> list[int]:
        """Return the stored values of `length` or `memory_budget` in ascending order, with 0 for none."""
        condition = build_condition(allowed_values or {}, self._expressions)
        query = f"SELECT DISTINCT coalesce({self._expressions[column]}, 0) FROM answers a WHERE {condition} ORDER BY 1"
        return [size for (size,) in self._connection.execute(query)]

    def compute_content_digest(self) -> str:
        """Return a hash that changes when a command changes anything that a report shows. It reads no reply."""
        queries = [
            "SELECT id, key, label, detail FROM parts",
            "SELECT id, config, versions FROM invocations",
            # An answer that is computed again has another duration, status or log-likelihood.
            "SELECT status, count(*), total(id * (seconds + write_seconds + 1)), total(gold_loglik), "
            f"count({self._expressions['cost_usd']}) FROM answers a GROUP BY status",
            "SELECT judge_id, count(*), count(score), total(answer_id * score), total(length(reply)) FROM verdicts "
            "GROUP BY judge_id",
        ]
        tables = [self._connection.execute(query).fetchall() for query in queries]
        return hashlib.sha256(repr([self.judge, sorted(map(repr, self.get_warnings())), tables]).encode()).hexdigest()

    def select_columns(self, columns: Sequence[str], ids: Sequence[int] | None = None) -> sqlite3.Cursor:
        """Return tuples of `columns`, in an order that does not depend on which answer finished first."""
        # CROSS JOIN makes `answers` the outer loop. Its unique index then gives the order, and rows stream unsorted.
        return self._connection.execute(
            f"""SELECT {", ".join(self._expressions[name] for name in columns)} FROM answers a
            CROSS JOIN parts t ON t.id = a.task_id CROSS JOIN parts s ON s.id = a.strategy_id
            CROSS JOIN parts m ON m.id = a.model_id
            LEFT JOIN verdicts v ON v.answer_id = a.id AND v.judge_id = :judge
            WHERE {"TRUE" if self.reads_excluded_streams else INCLUDED_STREAM_CONDITION}
            AND {build_condition(self.allowed_values, self._expressions)}
            {"" if ids is None else "AND a.id IN (SELECT value FROM json_each(:ids))"}
            ORDER BY a.task_id, a.strategy_id, a.model_id, a.episode, a.length, a.question_id
            {", a.memory_budget" if self._format_version > 1 else ""}""",
            {"judge": self.judge_id, "judge_label": self.judge, "ids": json.dumps(list(ids or ()))},
        )

    def rows(self, columns: Sequence[str] = COLUMNS, ids: Sequence[int] | None = None) -> Iterator[dict[str, Any]]:
        decoders: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(("evidence_seen", "unanswerable", "loop_collapsed"), bool),
            **dict.fromkeys(("sampling", "metrics"), self._decode_json),
        }
        for values in self.select_columns(columns, ids):
            row = dict(zip(columns, values, strict=True))
            for column, decode_value in decoders.items():
                if row.get(column) is not None:
                    row[column] = decode_value(row[column])
            yield row
