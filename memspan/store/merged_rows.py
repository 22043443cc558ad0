"""The rows of several run directories as one table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from memspan.store.reading import RunReader
from memspan.store.schema import PART_ID_COLUMNS, ROLES, STATUSES, Part, make_unique_label

_QUESTION_COLUMNS = ("memory_budget", "episode", "length", "question_id")


def unify_parts(readers: Sequence[RunReader]) -> list[dict[int, Part]]:
    """Return each reader's parts by id. Equal parts become one object, since labels are local to a directory."""
    part_tables = [reader.get_parts_by_id() for reader in readers]
    all_parts = [part for parts_by_id in part_tables for part in parts_by_id.values()]
    # A part that still has its format-1 key is the same as a newer part that had that key.
    current_keys = {part.format1_key: part.key for part in all_parts if part.format1_key not in (None, part.key)}
    unified_parts: dict[tuple[str, str], Part] = {}
    used_labels: dict[str, set[str]] = {part.role: set() for part in all_parts}
    for parts_by_id in part_tables:
        for part_id, part in parts_by_id.items():
            key = current_keys.get(part.key, part.key)
            if (part.role, key) not in unified_parts:
                used_labels[part.role].add(label := make_unique_label(part.label, used_labels[part.role]))
                unified_parts[part.role, key] = replace(part, key=key, label=label)
            parts_by_id[part_id] = unified_parts[part.role, key]
    return part_tables


def iter_merged_rows(readers: Sequence[RunReader], columns: Sequence[str]) -> Iterator[dict[str, Any]]:
    """An answer that is in several directories under one judge is yielded once, from the first that completed it."""
    if len(readers) == 1:
        yield from readers[0].rows(columns)
        return
    part_tables = unify_parts(readers)
    best_rows: dict[tuple[Any, ...], tuple[int, int, int]] = {}
    for reader_index, (reader, parts) in enumerate(zip(readers, part_tables, strict=True)):
        judge = parts.get(reader.judge_id)
        for row_id, status, *values in reader.select_columns(["id", "status", *PART_ID_COLUMNS, *_QUESTION_COLUMNS]):
            key = (judge, *map(parts.get, values[: len(ROLES)]), *values[len(ROLES) :])
            candidate = STATUSES.index(status), reader_index, row_id
            best_rows[key] = min(best_rows.get(key, candidate), candidate)
    selected_rows = {(reader_index, row_id) for _, reader_index, row_id in best_rows.values()}
    for reader_index, (reader, parts) in enumerate(zip(readers, part_tables, strict=True)):
        for row in reader.rows([*columns, "id", *PART_ID_COLUMNS]):
            if (reader_index, row["id"]) in selected_rows:
                row |= {role: parts[row[f"{role}_id"]].label for role in ROLES}
                row["judge"] = reader.judge and parts[reader.judge_id].label
                yield {column: row[column] for column in columns}
