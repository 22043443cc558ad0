"""Selects rows by task, strategy, model, length and memory budget, in one or several run directories."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from memspan.errors import InputError
from memspan.specs import format_size, parse_size
from memspan.specs.size_lists import split_sizes
from memspan.store.part_names import select_parts
from memspan.store.reading import RunReader
from memspan.store.schema import ROLES
from memspan.store.stored_arms import list_stored_arms
from memspan.store.sweeps import format_arguments, format_option

SIZE_COLUMNS = ("length", "memory_budget")
type FilterValue = str | int | Sequence[str | int] | None


@dataclass(frozen=True)
class RowFilter:
    """A row is selected if each listed column has one of its values."""

    names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # by role
    sizes: Mapping[str, Sequence[int]] = field(default_factory=dict)  # by column; 0 is no length or no budget

    @classmethod
    def parse_options(cls, **options: FilterValue) -> "RowFilter":
        """The keys are `ROLES` and `SIZE_COLUMNS`. Each takes one value or several."""
        texts = {
            name: list(map(str, [value] if isinstance(value, str | int) else value))
            for name, value in options.items()
            if value not in (None, [], ())
        }
        return cls(
            {role: texts[role] for role in ROLES if role in texts},
            {column: _parse_sizes(column, texts[column]) for column in SIZE_COLUMNS if column in texts},
        )

    def __bool__(self) -> bool:
        return bool(self.names or self.sizes)

    def list_arguments(self) -> list[str]:
        """Return the command-line options that give this filter."""
        values = {**self.names, **self.sizes}
        return [argument for name in values for argument in format_arguments(name, values[name])]


def _parse_sizes(column: str, texts: Sequence[str]) -> list[int]:
    try:
        return [0 if item == "0" else parse_size(item) for item in split_sizes(" ".join(texts)) or texts]
    except ValueError as error:
        raise InputError(f"{format_option(column)}: {error}") from None


@contextmanager
def open_runs(
    directories: Sequence[Path], judge: str | None = None, row_filter: RowFilter | None = None
) -> Iterator[list[RunReader]]:
    """Yield a reader for each directory, restricted to `row_filter`. Each of its values must occur in one of them."""
    with ExitStack() as stack:
        readers = [stack.enter_context(RunReader(directory, judge)) for directory in directories]
        if row_filter:
            _restrict_readers(readers, row_filter)
        yield readers


def _restrict_readers(readers: Sequence[RunReader], row_filter: RowFilter) -> None:
    location = ", ".join(str(reader.directory) for reader in readers)
    parts, keys = [part for reader in readers for part in reader.get_parts()], {}
    for role, names in row_filter.names.items():
        role_parts = [part for part in parts if part.role == role]
        matches_by_name = [select_parts(role_parts, name) for name in names]
        if not all(matches_by_name):  # the name is not quoted: it could be a key
            labels = "; ".join(dict.fromkeys(part.label for part in role_parts))
            raise InputError(f"{location} has no such {role}. It has: {labels}")
        keys[role] = {part.key for matches in matches_by_name for part in matches}
    for column, sizes in row_filter.sizes.items():
        stored_sizes = sorted({size for reader in readers for size in _list_sizes(reader, column)})
        if unknown_sizes := [size for size in sizes if size not in stored_sizes]:
            raise InputError(
                f"{location} has nothing at {format_option(column)} {format_size(unknown_sizes[0])}. "
                f"It has: {', '.join(map(format_size, stored_sizes)) or 'no answers'}"
            )
    for reader in readers:
        parts_by_id = reader.get_parts_by_id().items()
        ids = {f"{role}_id": [part_id for part_id, part in parts_by_id if part.key in keys[role]] for role in keys}
        reader.allowed_values = {**ids, **row_filter.sizes}


def _list_sizes(reader: RunReader, column: str) -> list[int]:
    """Include the sizes that a command planned, which can be dropped before they have an answer."""
    arms = list_stored_arms(reader.get_invocations(), reader.get_parts())
    planned_sizes = [size for arm in arms for size in (arm.lengths if column == "length" else [arm.memory_budget])]
    return [*reader.list_sizes(column), *planned_sizes]
