"""Removes arms or lengths from a run directory. The journal stays, so no reply is paid for twice."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from memspan.episodes import rebuild_task
from memspan.errors import InputError, MemspanError
from memspan.store import Part, RunReader
from memspan.store.overview import list_arms
from memspan.store.row_filter import RowFilter, open_runs
from memspan.store.schema import PART_ID_COLUMNS
from memspan.store.stored_arms import ARMS_KEY, DROPPED_KEY, StoredArm, list_stored_arms, select_settings
from memspan.store.writing import RunWriter
from memspan.sweep.plan import make_task_part
from memspan.sweep.versions import get_package_versions


class DropPlan:
    """Describes what `row_filter` selects. Nothing changes until `drop_answers` is called."""

    def __init__(self, directory: Path, row_filter: RowFilter) -> None:
        self._directory, self._row_filter = directory, row_filter
        with open_runs([directory], None, row_filter) as (reader,):
            reader.reads_excluded_streams = True
            self.arms = list_arms(reader)
            self._dropped_values, self._digest = reader.allowed_values, reader.compute_content_digest()
            self._stored_arms = list_stored_arms(reader.get_invocations(), reader.get_parts())
            self._remaining_arms = list(_iter_remaining_arms(self._stored_arms, reader))

    def drop_answers(self) -> list[str]:
        """Return notes on the tasks whose questions depended on a dropped length."""
        config = {
            DROPPED_KEY: self._row_filter.list_arguments(),
            ARMS_KEY: [arm.encode_record() for arm in self._remaining_arms],
        }
        with RunWriter(self._directory) as store:
            with RunReader(self._directory) as reader:
                if reader.compute_content_digest() != self._digest:
                    raise MemspanError(f"{self._directory} changed since it was listed, so nothing was removed")
            store.drop_answers(self._dropped_values, config, get_package_versions())
            with RunReader(self._directory) as reader:
                tasks = [part for part in reader.get_parts() if part.role == "task"]
            return [note for task in tasks if (note := self._update_exclusions(task, store))]

    def _update_exclusions(self, part: Part, store: RunWriter) -> str | None:
        """A data set leaves out the questions that do not fit its shortest length, so a longer one admits more."""
        lengths = _list_lengths(self._remaining_arms, part)
        if (
            part.detail.get("unit") != "tokens"
            or not lengths
            or lengths[:1] == _list_lengths(self._stored_arms, part)[:1]
        ):
            return None
        settings = next(arm.settings for arm in reversed(self._remaining_arms) if arm.keys[0] == part.key)
        try:
            task, scope = rebuild_task(part.label, part.detail)
            counts = {key: settings[key] for key in ("streams", "questions", "limit") if key in settings}
            scope = replace(scope, lengths=lengths, **counts)
            new_part = make_task_part(task, scope, task.select(scope))
        except InputError as error:
            return f"{part.label} still leaves out what did not fit a dropped length, until it is run again: {error}"
        if part.key not in (new_part.key, new_part.format1_key):
            return (
                f"{part.label} has other questions without its shortest length, so running it again starts a new curve"
            )
        store.register_part(new_part)
        return None


def _list_lengths(arms: Sequence[StoredArm], task: Part) -> tuple[int, ...]:
    return tuple(sorted({length for arm in arms if arm.keys[0] == task.key for length in arm.lengths}))


def _iter_remaining_arms(arms: Sequence[StoredArm], reader: RunReader) -> Iterator[StoredArm]:
    """Yield what remains of `arms` without the rows that `reader` is restricted to."""
    dropped_values = reader.allowed_values
    ids_by_key: Mapping[str | None, int] = {part.key: part_id for part_id, part in reader.get_parts_by_id().items()}
    for arm in arms:
        values = {column: ids_by_key.get(key, 0) for column, key in zip(PART_ID_COLUMNS, arm.keys, strict=True)}
        values["memory_budget"] = arm.memory_budget
        if any(value not in dropped_values.get(column, [value]) for column, value in values.items()):
            yield arm
        elif "length" in dropped_values:
            lengths = arm.lengths or reader.list_sizes("length", {column: [values[column]] for column in values})
            lengths = [0] if not arm.lengths and 0 in lengths else lengths  # the history runs unchanged
            remaining_lengths = [length for length in lengths if length not in dropped_values["length"]]
            if len(remaining_lengths) == len(lengths):
                yield arm
            elif remaining_lengths:
                yield replace(arm, settings=select_settings({**arm.settings, arm.checkpoint_key: remaining_lengths}))
