"""Counts the answers of a run by arm."""

from collections import Counter
from dataclasses import dataclass, field

from memspan.store.reading import RunReader
from memspan.store.schema import PART_ID_COLUMNS, Part


@dataclass
class ArmOverview:
    parts: tuple[Part, ...]  # the task, the strategy and the model
    memory_budget: int
    lengths: set[int] = field(default_factory=set)
    streams: set[str] = field(default_factory=set)
    status_counts: Counter[str] = field(default_factory=Counter)


def list_arms(reader: RunReader) -> list[ArmOverview]:
    """Return the arms that have answers within the restriction of `reader`."""
    parts_by_id, arms = reader.get_parts_by_id(), dict[tuple[int, ...], ArmOverview]()
    columns = [*PART_ID_COLUMNS, "memory_budget", "length", "stream", "status"]
    for *part_ids, memory_budget, length, stream, status in reader.select_columns(columns):
        if (key := (*part_ids, memory_budget or 0)) not in arms:
            arms[key] = ArmOverview(tuple(parts_by_id[part_id] for part_id in part_ids), key[-1])
        arms[key].lengths.add(length)
        arms[key].streams.add(stream)
        arms[key].status_counts[status] += 1
    return [arms[key] for key in sorted(arms)]
