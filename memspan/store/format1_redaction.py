"""Format 1 could store secrets in settings, labels and errors. These SQL expressions read them redacted."""

import json
import sqlite3
from functools import lru_cache

from memspan.redaction import redact_record, redact_secrets

_EXPRESSIONS = {
    "config": "redact_json(config)",
    "detail": "redact_json(detail)",
    "error": "redact(error)",
    # Labels that differ only in a secret are numbered, since they must stay unique.
    "label": """redact(label) || CASE WHEN redact(label) != label AND EXISTS (
        SELECT 1 FROM {table} other WHERE other.id != {table}.id AND redact(other.label) = redact({table}.label)
        AND other.role = {table}.role
    ) THEN ' #' || id ELSE '' END""",
}


def redact_columns(columns: str, table: str) -> str:
    """Return a select list for the comma-separated `columns` of a format-1 `table`."""
    return ", ".join(f"{_EXPRESSIONS.get(name, name).format(table=table)} AS {name}" for name in columns.split(", "))


def create_redaction_functions(connection: sqlite3.Connection) -> None:
    connection.create_function("redact", 1, lru_cache(1024)(lambda text: text and redact_secrets(text)))
    connection.create_function("redact_json", 1, lambda text: json.dumps(redact_record(json.loads(text))))


def shadow_format1_tables(connection: sqlite3.Connection) -> None:
    """Create redacted temporary copies of the small tables. SQLite resolves their names before the stored ones."""
    create_redaction_functions(connection)
    for table, columns in (
        ("invocations", "id, started, config, versions"),
        ("parts", "id, role, key, label, detail, last_invocation"),
    ):
        connection.execute(
            f"CREATE TEMP TABLE {table} AS SELECT {redact_columns(columns, f'main.{table}')} FROM main.{table}"
        )
