"""The statements that delete answers and everything that only they use. The journal is never touched."""

import json
import sqlite3
from collections.abc import Collection, Mapping

from memspan.store.conditions import build_condition
from memspan.store.schema import PART_ID_COLUMNS


def delete_answers(database: sqlite3.Connection, dropped_values: Mapping[str, Collection[int]]) -> None:
    """`dropped_values` is keyed by column of `answers`."""
    condition = build_condition(dropped_values)
    select_part_ids = f"SELECT DISTINCT {', '.join(PART_ID_COLUMNS)} FROM answers WHERE {condition}"
    part_ids = {part_id for row in database.execute(select_part_ids) for part_id in row}
    database.execute(f"DELETE FROM verdicts WHERE answer_id IN (SELECT id FROM answers WHERE {condition})")
    database.execute(f"DELETE FROM answers WHERE {condition}")
    database.execute(
        "DELETE FROM prompt_chunks WHERE id NOT IN (SELECT value FROM answers, json_each(answers.chunk_ids))"
    )
    if "length" not in dropped_values:
        database.execute(f"DELETE FROM states WHERE {condition}")
    if len(dropped_values) == 1:  # a part that was registered, but never answered, is deleted too
        part_ids.update(*(dropped_values.get(column, ()) for column in PART_ID_COLUMNS))
    part_ids.difference_update(*database.execute(f"SELECT DISTINCT {', '.join(PART_ID_COLUMNS)} FROM answers"))
    _delete_parts(database, part_ids)


def _delete_parts(database: sqlite3.Connection, part_ids: Collection[int]) -> None:
    """This frees their labels. SQLite reuses ids, so nothing may refer to them afterwards."""
    is_deleted, parameters = "IN (SELECT value FROM json_each(:ids))", {"ids": json.dumps(list(part_ids))}
    for table in ("states", "warnings"):
        condition = " OR ".join(f"{column} {is_deleted}" for column in PART_ID_COLUMNS)
        database.execute(f"DELETE FROM {table} WHERE {condition}", parameters)
    database.execute(f"DELETE FROM parts WHERE id {is_deleted}", parameters)
