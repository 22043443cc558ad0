"""SQL conditions that select answers."""

from collections.abc import Collection, Mapping

# True for a row `a` of `answers` whose stream its task does not leave out.
INCLUDED_STREAM_CONDITION = """a.task_id || '/' || a.stream NOT IN
    (SELECT p.id || '/' || value FROM parts p, json_each(p.detail, '$.excluded_streams'))"""


def build_condition(allowed_values: Mapping[str, Collection[int]], expressions: Mapping[str, str] | None = None) -> str:
    """Return an SQL condition. `expressions` gives the SQL for each column, which is by default its name."""
    conditions = [
        f"coalesce({(expressions or {}).get(column, column)}, 0) IN ({', '.join(str(int(value)) for value in values)})"
        for column, values in allowed_values.items()
    ]
    return " AND ".join(conditions) or "TRUE"
