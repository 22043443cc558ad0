"""Brings a store to the current format in one transaction, so that an interrupted migration changes nothing.

Keys are one-way hashes, and cannot be recomputed from what format 1 stored. A migrated part therefore keeps its key
until a sweep registers the same part, which `RunWriter.register_part` recognises by its `format1_key`.
"""

import sqlite3

from memspan.store.format1_redaction import create_redaction_functions, redact_columns
from memspan.store.schema import ADDED_COLUMNS, CREATE_TABLES, FORMAT_1_ROW_COLUMNS, FORMAT_VERSION

# The format-1 tables that are rewritten, with the columns to copy. `journal` is unchanged.
_FORMAT_1_COLUMNS = {
    "invocations": "id, started, config, versions",
    "parts": "id, role, key, label, detail, last_invocation",
    "answers": ", ".join(("id", "task_id", "strategy_id", "model_id", *FORMAT_1_ROW_COLUMNS)),
    "verdicts": "answer_id, judge_id, score, reply",
    "states": "task_id, strategy_id, model_id, episode, sessions, write_seconds, write_tokens, memory",
}
_MIGRATE_FORMAT_1 = "\n".join(
    [
        "DROP TRIGGER new_response;",
        *(f"ALTER TABLE {table} RENAME TO format1_{table};" for table in _FORMAT_1_COLUMNS),
        CREATE_TABLES,
        *(
            f"INSERT INTO {table} ({columns}) SELECT {redact_columns(columns, f'format1_{table}')} "
            f"FROM format1_{table}; DROP TABLE format1_{table};"
            for table, columns in _FORMAT_1_COLUMNS.items()
        ),
        "UPDATE parts SET format1_key = key;",
    ]
)
_SCRIPTS_BY_VERSION = {0: CREATE_TABLES, 1: _MIGRATE_FORMAT_1}


def migrate_store(connection: sqlite3.Connection, stored_version: int) -> None:
    if stored_version < FORMAT_VERSION:
        script = _SCRIPTS_BY_VERSION.get(stored_version) or "".join(
            f"ALTER TABLE answers ADD COLUMN {name} {column_type};"
            for name, (version, column_type) in ADDED_COLUMNS.items()
            if version > stored_version
        )
        create_redaction_functions(connection)
        # With secure_delete, the dropped tables' pages are zeroed, and with them the secrets that they held.
        connection.executescript(
            f"PRAGMA secure_delete = ON; BEGIN IMMEDIATE; {script} PRAGMA user_version = {FORMAT_VERSION}; COMMIT; "
            "PRAGMA secure_delete = OFF;"
        )
