"""A sweep's settings. The command line, sweep files and the Python API all take these keys."""

import os
import pickle
import re
import tomllib
from collections import Counter
from collections.abc import Iterable, Mapping
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from memspan.errors import InputError, refuse_secret, summarise_exception
from memspan.files import read_text, require_file
from memspan.specs import Component, Size, validate_settings
from memspan.specs.grammar import format_unknown_name
from memspan.specs.option_values import is_plain_data
from memspan.specs.size_lists import split_sizes
from memspan.store.sweeps import PYTHON_OBJECTS_KEY

MAX_LENGTH = 1 << 30
MAX_CHECKPOINTS = 1000
MAX_MEMORY_BUDGET = 1 << 50
_MAX_FILE_CHARACTERS = 1 << 20
_DEEPLY_NESTED_KEY = re.compile(r"""(?:\. *[\w"'-]+ *){64}""")  # tomllib's time grows with the square of a key's depth
_PLURALS = {"tasks": "task", "strategies": "strategy", "models": "model", "memory_budgets": "memory_budget"}


def _validate_spec(value: Any) -> Any:
    if isinstance(value, type) and issubclass(value, Component):
        raise ValueError(
            f"pass an instance or a spec, not a class: write {value.__name__}() or "
            f"'{value.__module__}:{value.__qualname__}'"
        )
    if not isinstance(value, str | Component):
        advice = "; pass a torch module through memspan.wrap_model" if hasattr(value, "state_dict") else ""
        raise ValueError(
            f"expected a spec, such as 'kind' or 'module:Class', or an instance of a memspan class, and got a "
            f"{type(value).__name__}{advice}"
        )
    return value


def _format_spec(value: str | Component) -> str:
    return value if isinstance(value, str) else str(value.derive_spec())


def _has_spec(instance: Component) -> bool:
    """Return whether another process could build `instance` from its spec."""
    return all(
        type(component).__module__ != "__main__"
        and "<locals>" not in type(component).__qualname__
        and all(
            isinstance(value := getattr(component, name), Component) or is_plain_data(value)
            for name in component.get_options()
        )
        for component in (instance, *instance.iter_nested())
    )


def _check_transferable(instance: Component) -> None:
    """A Ray worker must unpickle `instance`, and find the same source for its key."""
    prefix = f"executor=ray cannot send {instance.derive_spec()} to its workers"
    for component in (instance, *instance.iter_nested()):
        if type(component).__module__ == "__main__":
            raise ValueError(f"{prefix}: define {type(component).__name__} in a module that they can import")
    try:
        with Path(os.devnull).open("wb") as sink:
            pickle.dump(instance, sink)
    except Exception as error:  # an object's own reducer can raise any exception type
        raise ValueError(f"{prefix}, because it cannot be pickled: {summarise_exception(error)}") from error


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _split_sizes(value: Any) -> Any:
    value = _wrap_in_list(value)
    return split_sizes(" ".join(map(str, value))) if isinstance(value, list | tuple) else value


SpecOrInstance = Annotated[str | Component, PlainValidator(_validate_spec), PlainSerializer(_format_spec)]
Specs = Annotated[tuple[SpecOrInstance, ...], BeforeValidator(_wrap_in_list)]
type SizeList[Element] = Annotated[
    tuple[Element, ...],
    Field(max_length=MAX_CHECKPOINTS),
    BeforeValidator(_split_sizes),
    AfterValidator(lambda sizes: tuple(sorted(set(sizes)))),
]
Sizes = SizeList[Annotated[Size, Field(le=MAX_LENGTH)]]
ByteSizes = SizeList[Annotated[Size, Field(le=MAX_MEMORY_BUDGET)]]


class Group(BaseModel):
    """Tasks, strategies and models that are crossed with each other."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    task: Specs = ()
    strategy: Specs = ()
    model: Specs = ()
    lengths: Sizes = ()
    facts: Sizes = ()
    memory_budget: ByteSizes = ()
    streams: int = Field(5, ge=1, le=100_000)
    questions: int | None = Field(None, ge=1, le=1_000_000)
    limit: int | None = Field(None, ge=1)
    seed: int = 0


class Sweep(Group):
    group: tuple[Group, ...] = ()  # each replaces some of the keys above
    judge: SpecOrInstance = "match"
    tokenizer: SpecOrInstance = "world"
    out: Path | None = None
    keep_prompts: bool = False
    loglik: bool = False
    allow_invalid: bool = False
    workers: int | None = Field(None, ge=1, le=1024)
    executor: Literal["local", "ray"] = "local"
    ray_address: str | None = None
    token_budget: Size | None = None

    @model_validator(mode="after")
    def _check_instances_for_ray(self) -> "Sweep":
        if self.executor == "ray":
            for instance in self._list_instances():
                _check_transferable(instance)
        return self

    def _list_instances(self) -> list[Component]:
        sources = [source for group in (self, *self.group) for source in group.task + group.strategy + group.model]
        return [source for source in (*sources, self.judge, self.tokenizer) if isinstance(source, Component)]

    def dump_effective_settings(self) -> dict[str, Any]:
        """Return the settings to store: those that were given, except any that every group replaces."""
        replaced_keys = [group.model_fields_set for group in self.group]
        unused_keys = set.intersection(*replaced_keys) if replaced_keys else set()
        settings = self.model_dump(mode="json", exclude_unset=True, exclude=unused_keys)
        python_objects = [_format_spec(instance) for instance in self._list_instances() if not _has_spec(instance)]
        return settings | ({PYTHON_OBJECTS_KEY: python_objects} if python_objects else {})

    def get_groups(self) -> list[Group]:
        updates = [{key: getattr(group, key) for key in group.model_fields_set} for group in self.group]
        groups: list[Group] = [
            self.model_copy(update=dict.fromkeys(_get_replaced_keys(keys), ()) | keys) for keys in updates
        ]
        return groups or [self]


def _get_replaced_keys(keys: Mapping[str, Any]) -> set[str]:
    """`lengths` and `facts` are mutually exclusive, so either replaces both."""
    return {*keys, *(("lengths", "facts") if keys.keys() & {"lengths", "facts"} else ())}


def get_presets() -> dict[str, Path]:
    paths = sorted(Path(str(files("memspan") / "presets")).glob("*.toml"))
    return {path.stem: path for path in paths}


def load_sweep(source: str | Path | None, overrides: Mapping[str, Any]) -> Sweep:
    """A preset or sweep file, if any, with `overrides` replacing its keys everywhere."""
    if source is None:
        return apply_overrides({}, overrides)
    path = _find_sweep_file(str(source))
    return apply_overrides({"out": Path("runs", path.stem), **_read_sweep_file(path)}, overrides)


def apply_overrides(values: dict[str, Any], overrides: Mapping[str, Any]) -> Sweep:
    overrides = _normalise_keys({key: value for key, value in overrides.items() if value is not None})
    _refuse_secrets("", [values, overrides])  # including the values that are replaced below
    replaced_keys = _get_replaced_keys(overrides)

    def drop_replaced_keys(table: Mapping[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in _normalise_keys(table).items() if key not in replaced_keys}

    values = drop_replaced_keys(values) | overrides
    if isinstance(values.get("group"), dict):
        raise InputError("group is a list of groups; in a sweep file, write [[group]] with two brackets")
    if isinstance(groups := values.get("group"), list):
        keys_to_drop = replaced_keys if "group" not in overrides else ()
        values["group"] = [
            validate_settings(Group, drop_replaced_keys(group) if keys_to_drop else _normalise_keys(group))
            if isinstance(group, dict)
            else group
            for group in groups
        ]
    return validate_settings(Sweep, values)


def _refuse_secrets(key: str, value: Any) -> None:
    if isinstance(value, str | Path):
        refuse_secret(f"the setting '{key}'", f"{key}={value}")
    elif isinstance(value, Mapping):
        for nested_key, nested_value in value.items():
            _refuse_secrets(nested_key, nested_value)
    elif isinstance(value, list | tuple | set):
        for element in value:
            _refuse_secrets(key, element)


def _find_sweep_file(source: str) -> Path:
    if source in get_presets():
        return get_presets()[source]
    if re.fullmatch(r"\d+[kKmM]?", source):
        raise InputError(f"'{source}' belongs to no option; separate sizes with commas, as in --lengths 1k,4k")
    if Path(source).suffix or Path(source).exists():
        return require_file(source)
    if os.sep in source:
        raise InputError(f"no such run directory: {source}")
    raise InputError(format_unknown_name("preset", source, get_presets()))


def _read_sweep_file(path: Path) -> dict[str, Any]:
    text = read_text(path, _MAX_FILE_CHARACTERS)
    if _DEEPLY_NESTED_KEY.search(text):
        raise InputError(f"{path} has a dotted key that nests deeper than the limit of 64")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}") from error


def _normalise_keys(table: Mapping[str, Any]) -> dict[str, Any]:
    keys = [key.lower().replace("-", "_") for key in table]
    keys = [_PLURALS.get(key, key) for key in keys]
    if duplicate_keys := [key for key, count in Counter(keys).items() if count > 1]:
        raise InputError(f"the key '{duplicate_keys[0]}' is given twice, in two spellings")
    return dict(zip(keys, table.values(), strict=True))
