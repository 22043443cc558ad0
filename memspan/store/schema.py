"""The store's tables, and the records that go into them."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

FILE_NAME = "run.sqlite"
FORMAT_VERSION = 4
# The definition of the cost columns. In version 1, `read_tokens` was an answer's share of its batch.
COST_VERSION = 2

ROLES = ("task", "strategy", "model")  # of the parts of an arm
PART_ID_COLUMNS = tuple(f"{role}_id" for role in ROLES)
STATUSES = ("ok", "unjudged", "overflow", "error")  # in order of precedence among duplicate answers

type Severity = Literal["note", "warning", "invalid"]


@dataclass(frozen=True)
class Part:
    """A task, strategy, model or judge. Rows are pooled only when their parts have the same `key`."""

    role: str
    key: str  # a hash of everything that can change a result
    label: str  # the spec as typed; a second part with the same spec gets " #2"
    # `kind`, `options` and `fingerprint` (checksums, revisions) for all, and `name` if the spec had a `label=`.
    # Tasks: `seed`, `tokenizer`, and `unit`, which is "tokens" or "facts", whichever `length` counts.
    # Models: `window`, `training_length` (reference tokens), `training_facts` and `warning`, where they apply.
    detail: dict[str, Any] = field(default_factory=dict, compare=False)
    # The key of the same part in store format 1; None if its results differ from those stored then.
    format1_key: str | None = field(default=None, compare=False)

    @property
    def custom_name(self) -> str | None:
        return self.detail.get("name") or None


def remove_label_number(label: str) -> str:
    return re.sub(r" #\d+$", "", label)


def make_unique_label(label: str, used_labels: Container[str]) -> str:
    base_label, label_number = remove_label_number(label), 1
    while label in used_labels:
        label_number += 1
        label = f"{base_label} #{label_number}"
    return label


class ArmIds(NamedTuple):
    task: int
    strategy: int
    model: int
    memory_budget: int = 0  # 0 for an unbounded memory


@dataclass(frozen=True)
class RunWarning:
    code: str
    severity: Severity  # "invalid": the arm's scores do not measure its memory
    message: str


@dataclass(frozen=True)
class Verdict:
    score: float | None  # None: the judge gave no usable verdict
    reply: str | None = None
    failure: str | None = None  # the error of a failed judge call; reported, not stored
    metrics: Mapping[str, float] = field(default_factory=dict)  # named values besides `score`, such as F1


@dataclass(frozen=True, kw_only=True)
class Row:
    """One answer. docs/running.md explains each column."""

    stream: str
    episode: str
    length: int
    question_id: str
    question_type: str
    question: str
    gold: str
    scoring: str  # JSON: what a judge needs besides `gold`
    unanswerable: bool = False
    chance: float | None = None
    response: str = ""
    status: str = "ok"
    error: str | None = None
    history_tokens: int
    evidence_age: int | None = None
    facts: int | None = None
    evidence_seen: bool | None = None
    dropped: int = 0
    gold_loglik: float | None = None
    prompt_tokens: int | None = None
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None
    memory_bytes: int | None = None
    text_bytes: int | None = None
    index_bytes: int | None = None
    state_bytes: int | None = None
    seconds: float = 0.0
    read_tokens: int = 0
    write_seconds: float = 0.0
    write_tokens: int = 0
    recalled: str | None = None
    notes: str | None = None
    prompt: str | None = None
    raw_reply: str | None = None
    finish_reason: str | None = None
    device: str | None = None
    dtype: str | None = None
    kernel: str | None = None
    sampling: str | None = None  # JSON
    working_bytes: int | None = None
    cost_usd: float | None = None
    write_cost_usd: float | None = None
    cost_version: int = COST_VERSION
    mention_age: int | None = None
    loop_collapsed: bool | None = None
    evidence_loss: str | None = None


# The columns of `answers` that a Row fills, in export order.
FORMAT_1_ROW_COLUMNS = (
    "stream", "episode", "length", "question_id", "question_type", "question", "gold", "scoring", "unanswerable",
    "chance", "response", "status", "error", "history_tokens", "evidence_age", "facts", "evidence_seen", "dropped",
    "gold_loglik", "prompt_tokens", "output_tokens", "cached_tokens", "reasoning_tokens", "memory_bytes", "text_bytes",
    "index_bytes", "state_bytes", "seconds", "read_tokens", "write_seconds", "write_tokens", "recalled", "notes",
    "prompt",
)  # fmt: skip
FORMAT_2_ROW_COLUMNS = (
    "raw_reply",
    "finish_reason",
    "device",
    "dtype",
    "kernel",
    "sampling",
    "working_bytes",
    "cost_usd",
    "write_cost_usd",
    "cost_version",
)
# Each later column of `answers`, with the format that added it and its type.
ADDED_COLUMNS = {"mention_age": (3, "INTEGER"), "loop_collapsed": (3, "INTEGER"), "evidence_loss": (4, "TEXT")}
ROW_COLUMNS = (*FORMAT_1_ROW_COLUMNS, *FORMAT_2_ROW_COLUMNS, *ADDED_COLUMNS)

SELECT_REPLIES = "SELECT key, reply FROM journal WHERE key IN (SELECT value FROM json_each(?))"

# Text columns come last in `answers`, so that SQLite reads the numbers without following overflow pages.
CREATE_TABLES = """
CREATE TABLE invocations (
    id INTEGER PRIMARY KEY, started TEXT NOT NULL, config TEXT NOT NULL, versions TEXT NOT NULL
);
CREATE TABLE parts (
    id INTEGER PRIMARY KEY, role TEXT NOT NULL, key TEXT NOT NULL, label TEXT NOT NULL,
    detail TEXT NOT NULL, last_invocation INTEGER REFERENCES invocations, format1_key TEXT,
    UNIQUE (role, key), UNIQUE (role, label)
);
CREATE TABLE answers (
    id INTEGER PRIMARY KEY,
    task_id INTEGER NOT NULL REFERENCES parts,
    strategy_id INTEGER NOT NULL REFERENCES parts,
    model_id INTEGER NOT NULL REFERENCES parts,
    memory_budget INTEGER NOT NULL DEFAULT 0,
    stream TEXT NOT NULL, episode TEXT NOT NULL, length INTEGER NOT NULL,
    question_id TEXT NOT NULL, question_type TEXT NOT NULL, unanswerable INTEGER NOT NULL, chance REAL,
    status TEXT NOT NULL, history_tokens INTEGER NOT NULL, evidence_age INTEGER, facts INTEGER,
    evidence_seen INTEGER, dropped INTEGER NOT NULL, gold_loglik REAL,
    prompt_tokens INTEGER, output_tokens INTEGER, cached_tokens INTEGER, reasoning_tokens INTEGER,
    memory_bytes INTEGER, text_bytes INTEGER, index_bytes INTEGER, state_bytes INTEGER, working_bytes INTEGER,
    seconds REAL NOT NULL, read_tokens INTEGER NOT NULL,
    write_seconds REAL NOT NULL, write_tokens INTEGER NOT NULL,
    cost_usd REAL, write_cost_usd REAL, cost_version INTEGER NOT NULL DEFAULT 1,
    mention_age INTEGER, loop_collapsed INTEGER, evidence_loss TEXT,
    finish_reason TEXT, device TEXT, dtype TEXT, kernel TEXT, sampling TEXT,
    question TEXT NOT NULL, gold TEXT NOT NULL, scoring TEXT NOT NULL, response TEXT NOT NULL, error TEXT,
    raw_reply TEXT, recalled TEXT, notes TEXT, prompt TEXT, chunk_ids TEXT,
    UNIQUE (task_id, strategy_id, model_id, episode, length, question_id, memory_budget)
);
CREATE TABLE prompt_chunks (id INTEGER PRIMARY KEY, digest BLOB NOT NULL UNIQUE, text TEXT NOT NULL);
CREATE TABLE verdicts (
    answer_id INTEGER NOT NULL REFERENCES answers,
    judge_id INTEGER NOT NULL REFERENCES parts,
    score REAL, reply TEXT, metrics TEXT,
    PRIMARY KEY (answer_id, judge_id)
) WITHOUT ROWID;
CREATE TRIGGER new_response AFTER UPDATE OF response ON answers WHEN old.response != new.response
BEGIN DELETE FROM verdicts WHERE answer_id = old.id; END;
CREATE TABLE states (
    task_id INTEGER NOT NULL, strategy_id INTEGER NOT NULL, model_id INTEGER NOT NULL, episode TEXT NOT NULL,
    memory_budget INTEGER NOT NULL DEFAULT 0,
    sessions INTEGER NOT NULL, write_seconds REAL NOT NULL, write_tokens REAL NOT NULL, memory BLOB NOT NULL,
    PRIMARY KEY (task_id, strategy_id, model_id, episode, memory_budget)
);
CREATE TABLE warnings (
    task_id INTEGER NOT NULL REFERENCES parts,
    strategy_id INTEGER NOT NULL REFERENCES parts,
    model_id INTEGER NOT NULL REFERENCES parts,
    code TEXT NOT NULL, severity TEXT NOT NULL, message TEXT NOT NULL,
    PRIMARY KEY (task_id, strategy_id, model_id, code)
);
CREATE TABLE IF NOT EXISTS journal (key TEXT PRIMARY KEY, reply TEXT NOT NULL);
CREATE TABLE journal_namespaces (model_key TEXT PRIMARY KEY, namespace TEXT NOT NULL UNIQUE);
"""
