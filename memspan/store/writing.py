"""The only code that writes a run store."""

import json
import sqlite3
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from memspan.errors import InputError
from memspan.files import encode_json
from memspan.redaction import get_secret_values, redact_record, redact_secrets, redact_values
from memspan.store.conditions import INCLUDED_STREAM_CONDITION
from memspan.store.connection import read_format_version, translate_error
from memspan.store.deletion import delete_answers
from memspan.store.incomplete_replies import INCOMPLETE_REPLY
from memspan.store.migration import migrate_store
from memspan.store.prompt_chunks import PromptWriter
from memspan.store.schema import (
    FILE_NAME,
    ROW_COLUMNS,
    SELECT_REPLIES,
    ArmIds,
    Part,
    Row,
    RunWarning,
    Verdict,
    make_unique_label,
)

_STORED_COLUMNS = (*ROW_COLUMNS, "chunk_ids")
_GENERATED_COLUMNS = ("response", "raw_reply", "recalled", "notes")  # text from a model or a memory
_INSERT_ROW = (
    f"INSERT INTO answers (task_id, strategy_id, model_id, memory_budget, {', '.join(_STORED_COLUMNS)}) "
    f"VALUES ({', '.join('?' * (len(ArmIds._fields) + len(_STORED_COLUMNS)))}) "
    f"ON CONFLICT DO UPDATE SET {', '.join(f'{name} = excluded.{name}' for name in _STORED_COLUMNS)} "
    # A failed retry never replaces a complete answer.
    f"WHERE excluded.status != 'error' OR status = 'error' OR {INCOMPLETE_REPLY} "
    "RETURNING id"
)
_EPISODE_CONDITION = "task_id = ? AND strategy_id = ? AND model_id = ? AND memory_budget = ? AND episode = ?"
_STATE_COLUMNS = "sessions, write_seconds, write_tokens, memory"
_PAGE_SIZE = 256
_COMPLETENESS_CONDITIONS = {
    "prompt": "prompt IS NOT NULL",
    "gold_loglik": "gold_loglik IS NOT NULL",
    # A reply from store format 1 may not be in the journal under its present key, and would be paid for again.
    "cost_usd": "(cost_usd IS NOT NULL OR cost_version = 1)",
}


class UnjudgedAnswer(NamedTuple):
    id: int
    question: str
    scoring: str
    response: str
    raw_reply: str | None
    finish_reason: str | None


class SavedMemory(NamedTuple):
    session_count: int  # the episode's sessions that were written to it
    write_seconds: float
    write_tokens: float
    memory: bytes


class RunWriter:
    """Holds the directory's lock. Every method commits before it returns."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._invocation_id: int | None = None
        self._namespaces: dict[str, str] = {}
        self._transaction_lock = threading.RLock()  # a strategy's own threads also read and write the journal
        with ExitStack() as resources:
            try:
                directory.mkdir(parents=True, exist_ok=True)
                resources.enter_context(FileLock(directory / ".lock", blocking=False))
                connection = sqlite3.connect(directory / FILE_NAME, check_same_thread=False)
                self._connection = resources.enter_context(closing(connection))
            except Timeout:
                raise InputError(f"another memspan process is writing to {directory}") from None
            except (OSError, sqlite3.Error) as error:
                raise InputError(f"cannot write the run directory {directory}: {error}") from error
            with self._open_transaction() as database:
                stored_version = read_format_version(database, directory / FILE_NAME)
                # With a write-ahead log a report can read during a run, and a kill loses no commit.
                database.executescript("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;")
                migrate_store(database, stored_version)
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._transaction_lock, self._connection:
                yield self._connection
        except sqlite3.Error as error:
            raise translate_error(error, self.directory / FILE_NAME) from None

    def begin_invocation(self, config: Mapping[str, Any], versions: Mapping[str, str]) -> None:
        """A command that repeats the previous one continues its invocation."""
        with self._open_transaction() as database:
            self._invocation_id = _insert_invocation(database, config, versions)

    def drop_answers(
        self, dropped_values: Mapping[str, Collection[int]], config: Mapping[str, Any], versions: Mapping[str, str]
    ) -> None:
        """Delete the answers that have one of `dropped_values` in each of its columns, and record `config`."""
        with self._open_transaction() as database:
            _insert_invocation(database, config, versions)
            delete_answers(database, dropped_values)

    def register_part(self, part: Part) -> tuple[int, str]:
        """Return the part's id and its label here, which is numbered if another part has the same label."""
        # In an ASCII locale, the non-ASCII bytes of an argument arrive as surrogates, which SQLite cannot store.
        base_label = redact_secrets(part.label.encode(errors="surrogateescape").decode(errors="replace"))
        with self._open_transaction() as database:
            database.execute(  # a migrated part gets its current key the first time that it is registered
                "UPDATE OR IGNORE parts SET key = ? WHERE role = ? AND key = ?", (part.key, part.role, part.format1_key)
            )
            used_labels = {
                label for (label,) in database.execute("SELECT label FROM parts WHERE role = ?", (part.role,))
            }
            label = make_unique_label(base_label, used_labels)
            detail = _encode_redacted(_merge_detail_and_clear_stale_costs(database, part))
            return database.execute(
                """INSERT INTO parts (role, key, label, detail, last_invocation, format1_key) VALUES (?, ?, ?, ?, ?, ?)
                ON CONFLICT (role, key) DO UPDATE
                SET last_invocation = excluded.last_invocation, detail = excluded.detail
                RETURNING id, label""",
                (part.role, part.key, label, detail, self._invocation_id, part.format1_key),
            ).fetchall()[0]

    def add_warnings(self, arm: ArmIds, warnings: Sequence[RunWarning]) -> None:
        """A warning holds for the arm at every memory budget."""
        with self._open_transaction() as database:
            database.executemany(
                "INSERT OR REPLACE INTO warnings VALUES (?, ?, ?, ?, ?, ?)",
                [(*arm[:3], warning.code, warning.severity, redact_secrets(warning.message)) for warning in warnings],
            )

    def get_answered(self, arm: ArmIds, episode: str, required_columns: Sequence[str] = ()) -> set[tuple[int, str]]:
        """Return the finished (length, question id) pairs: not errors, nor rows with a null in `required_columns`."""
        completeness_condition = " AND ".join(_COMPLETENESS_CONDITIONS[column] for column in required_columns) or "TRUE"
        with self._open_transaction() as database:
            return set(
                database.execute(
                    f"""SELECT length, question_id FROM answers WHERE {_EPISODE_CONDITION}
                    AND (status = 'overflow'
                    OR status = 'ok' AND {completeness_condition} AND NOT {INCOMPLETE_REPLY})""",
                    (*arm, episode),
                )
            )

    def add_rows(
        self, arm: ArmIds, rows: Sequence[Row], judge_id: int = 0, verdicts: Mapping[int, Verdict] | None = None
    ) -> list[int]:
        """Commit `rows` together with `verdicts`, which are keyed by index in `rows`. Return the answer ids."""
        with self._open_transaction() as database:
            results = (
                database.execute(_INSERT_ROW, (*arm, *values)).fetchall() for values in _encode_rows(database, rows)
            )
            answer_ids = [result[0][0] if result else 0 for result in results]
            self.add_verdicts(judge_id, {answer_ids[index]: verdict for index, verdict in (verdicts or {}).items()})
        return answer_ids

    def load_memory(self, arm: ArmIds, episode: str) -> SavedMemory | None:
        with self._open_transaction() as database:
            query = f"SELECT {_STATE_COLUMNS} FROM states WHERE {_EPISODE_CONDITION}"
            return next((SavedMemory(*row) for row in database.execute(query, (*arm, episode)).fetchall()), None)

    def save_memory(self, arm: ArmIds, episode: str, saved_memory: SavedMemory | None) -> None:
        """Replace the episode's saved state. None deletes it."""
        with self._open_transaction() as database:
            database.execute(f"DELETE FROM states WHERE {_EPISODE_CONDITION}", (*arm, episode))
            if saved_memory:
                database.execute(
                    f"INSERT INTO states (task_id, strategy_id, model_id, memory_budget, episode, {_STATE_COLUMNS}) "
                    "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
                    (*arm, episode, *saved_memory),
                )

    def iter_unjudged_pages(self, judge_id: int) -> Iterator[list[UnjudgedAnswer]]:
        """Yield pages of the answers that have no usable verdict from this judge."""
        last_answer_id = 0
        while True:
            with self._open_transaction() as database:
                page = database.execute(
                    f"""SELECT a.id, question, scoring, response, raw_reply, finish_reason FROM answers a
                    JOIN parts m ON m.id = a.model_id
                    LEFT JOIN verdicts v ON v.answer_id = a.id AND v.judge_id = ?
                    WHERE a.id > ? AND status = 'ok' AND v.score IS NULL AND {INCLUDED_STREAM_CONDITION}
                    AND json_extract(m.detail, '$.kind') != 'none' ORDER BY a.id LIMIT ?""",
                    (judge_id, last_answer_id, _PAGE_SIZE),
                ).fetchall()
            if not page:
                return
            last_answer_id = page[-1][0]
            yield [UnjudgedAnswer(*row) for row in page]

    def add_verdicts(self, judge_id: int, verdicts: Mapping[int, Verdict]) -> None:
        secret_values = get_secret_values()
        with self._open_transaction() as database:
            database.executemany(
                "INSERT OR REPLACE INTO verdicts (answer_id, judge_id, score, reply, metrics) VALUES (?, ?, ?, ?, ?)",
                [
                    (
                        answer_id,
                        judge_id,
                        verdict.score,
                        verdict.reply and redact_values(verdict.reply, secret_values),
                        _encode_metrics(verdict.metrics),
                    )
                    for answer_id, verdict in verdicts.items()
                ],
            )

    def get_namespace(self, model_key: str, format1_key: str | None) -> str:
        """Return the prefix of a model's journal keys.

        Format 1 hashed replies under the model's key of that format, so the first model with that key inherits it.
        """
        if model_key not in self._namespaces:
            with self._open_transaction() as database:
                database.executemany(
                    "INSERT OR IGNORE INTO journal_namespaces VALUES (?, ?)",
                    [(model_key, namespace) for namespace in (format1_key, model_key) if namespace],
                )
                query = "SELECT namespace FROM journal_namespaces WHERE model_key = ?"
                (self._namespaces[model_key],) = database.execute(query, (model_key,)).fetchone()
        return self._namespaces[model_key]

    def get_replies(self, keys: Sequence[str]) -> dict[str, str]:
        with self._open_transaction() as database:
            return dict(database.execute(SELECT_REPLIES, (json.dumps(list(keys)),)))

    def add_replies(self, replies: Mapping[str, str]) -> None:
        secret_values = get_secret_values()
        with self._open_transaction() as database:
            database.executemany(
                "INSERT OR REPLACE INTO journal VALUES (?, ?)",
                [(key, redact_values(reply, secret_values)) for key, reply in replies.items()],
            )


def _merge_detail_and_clear_stale_costs(database: sqlite3.Connection, part: Part) -> dict[str, Any]:
    """Return the detail to store. A name and prices stay until others are given, and new prices erase the old costs."""
    query = "SELECT id, detail FROM parts WHERE role = ? AND key = ?"
    part_id, stored_json = database.execute(query, (part.role, part.key)).fetchone() or (0, "{}")
    stored_detail = json.loads(stored_json)
    detail = {key: stored_detail[key] for key in ("name", "prices") if key in stored_detail} | part.detail
    price_key = "prices" if "prices" in stored_detail else "options"  # before format 4, only the options had them
    if "prices" in part.detail and json.loads(_encode_redacted(detail))[price_key] != stored_detail.get(price_key):
        statement = "UPDATE answers SET cost_usd = NULL, write_cost_usd = NULL WHERE ? IN (strategy_id, model_id)"
        database.execute(statement, (part_id,))
    return detail


def _insert_invocation(database: sqlite3.Connection, config: Mapping[str, Any], versions: Mapping[str, str]) -> int:
    values = _encode_redacted(config), json.dumps(versions)
    for last_id, *last_values in database.execute("SELECT id, config, versions FROM invocations ORDER BY -id LIMIT 1"):
        if tuple(last_values) == values:
            return last_id
    statement = "INSERT INTO invocations (started, config, versions) VALUES (?, ?, ?) RETURNING id"
    return database.execute(statement, (datetime.now(UTC).isoformat(timespec="seconds"), *values)).fetchall()[0][0]


def _encode_rows(database: sqlite3.Connection, rows: Sequence[Row]) -> Iterator[list[Any]]:
    """Yield each row's values for `_STORED_COLUMNS`, after storing the chunks of its prompt."""
    prompt_writer, secret_values = PromptWriter(database), get_secret_values()
    for row in rows:
        values: dict[str, Any] = vars(row) | {"error": row.error and redact_secrets(row.error), "chunk_ids": None}
        for name in _GENERATED_COLUMNS:
            values[name] = values[name] and redact_values(values[name], secret_values)
        if row.prompt:
            values["chunk_ids"], values["prompt"] = prompt_writer.store_chunks(redact_values(row.prompt, secret_values))
        yield [values[name] for name in _STORED_COLUMNS]


def _encode_redacted(record: Mapping[str, Any]) -> str:
    return json.dumps(redact_record(json.loads(encode_json(record))))


def _encode_metrics(metrics: Mapping[str, float]) -> str | None:
    return json.dumps({name: float(value) for name, value in metrics.items()}) if metrics else None
