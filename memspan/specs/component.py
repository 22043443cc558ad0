"""The base class of every task, strategy, model, retriever, filler, judge and scoring rule."""

from collections.abc import Callable, Iterator
from dataclasses import Field, dataclass, field, fields
from functools import cached_property
from pathlib import PurePath
from types import FunctionType
from typing import Any, ClassVar, cast, dataclass_transform, get_type_hints

from memspan.files import compute_digest
from memspan.specs.format1 import compute_format1_key
from memspan.specs.grammar import Spec
from memspan.specs.kinds import find_kind, get_built_in_kind
from memspan.specs.object_graph import describe_object_graph, iter_closure_values
from memspan.specs.option_values import format_option_value, is_plain_data
from memspan.specs.plug_in_files import compute_file_checksums
from memspan.specs.plug_in_source import get_source, is_plug_in

REQUIRED = "required"


def option(default: Any, help: str, *, names: str | None = None, identity: bool = True) -> Any:
    """Declare a spec option.

    `names` is the role of the component that the value names, as "model" for `writer=`. Pass
    `identity=False` when the option cannot change a result, or when `fingerprint` covers it.
    """
    return field(default=default, metadata={"help": help, "names": names, "identity": identity})


@dataclass_transform(kw_only_default=True)
class Component:
    """Subclasses are dataclasses whose fields are their options. Import heavy libraries on first use."""

    part_role: ClassVar[str]
    # Increment this when the same options and templates begin to give other results, so that no stored row is reused.
    behaviour: ClassVar[int] = 1

    def __init_subclass__(cls) -> None:
        dataclass(kw_only=True, unsafe_hash=True)(cls)

    def prepare(self) -> None:
        """Raise InputError for a missing file, an unreachable model or conflicting options."""

    def fingerprint(self) -> dict[str, Any]:
        """Return what a result depends on besides the options: checksums and revisions."""
        return {}

    def get_format1_fingerprint(self) -> dict[str, Any] | None:
        """Return the fingerprint as store format 1 had it, or None if results stored then must not be reused."""
        return self.fingerprint()

    def render_templates(self) -> dict[str, str]:
        """Return the fixed text that this component puts into prompts, by name, with placeholders for variable text."""
        return {}

    def load(self) -> None:
        """Load any weights, so that this is not counted as the cost of the first answer."""

    def unload(self) -> None:
        """Free the weights. They are loaded again on next use."""

    def expand_specs(self) -> list[Spec]:
        """Return the specs to run instead, if this spec abbreviates several."""
        return []

    @classmethod
    def get_options(cls) -> dict[str, Field[Any]]:
        return {option_field.name: option_field for option_field in fields(cast(Any, cls))}

    @cached_property
    def spec(self) -> Spec:
        """The spec that named this component; the builder replaces it with the user's spelling."""
        return self.derive_spec()

    @cached_property
    def custom_name(self) -> str | None:
        """The value of `label=` in the spec, which the builder sets. It is no part of the key."""
        return None

    def derive_spec(self) -> Spec:
        """Return the spec of the options' present values, without those that have their defaults."""
        types, options = get_type_hints(type(self), include_extras=True), {}
        for name, option_field in self.get_options().items():
            value = getattr(self, name)
            text = str(value.derive_spec()) if isinstance(value, Component) else format_option_value(value, types[name])
            if text != format_option_value(option_field.default, types[name]):
                options[name] = text
        if kind := find_kind(type(self), self.part_role):
            return Spec(kind, options.pop("target", ""), tuple(options.items()))
        return Spec(type(self).__module__, type(self).__name__, tuple(options.items()))

    @property
    def label(self) -> str:
        return str(self.spec)

    @property
    def short_name(self) -> str:
        """The label without its directories or address, for a progress bar."""
        return f"{self.spec.kind}:{PurePath(self.spec.target).name}" if self.spec.target else self.label

    @cached_property
    def key(self) -> str:
        """Equal for two components exactly when their results may be pooled."""
        return compute_digest(
            {
                "role": self.part_role,
                "kind": get_built_in_kind(type(self)) or type(self).__qualname__,
                "behaviour": self.behaviour,
                "source": get_source(type(self)),
                "options": self.get_identity_settings(lambda nested: nested.key),
                "fingerprint": self.fingerprint(),
                "templates": self.render_templates(),
                **_get_closure_identity(type(self)),
                **self._file_identity,
            }
        )

    @cached_property
    def format1_key(self) -> str | None:
        if self._file_identity and not self.fingerprint():  # format 1 did not record which files gave its results
            return None
        return compute_format1_key(self)

    @cached_property
    def _file_identity(self) -> dict[str, dict[str, str]]:
        """The checksums of the files that a plug-in's options name. Built-in classes fingerprint their own."""
        checksums = compute_file_checksums(self.get_identity_settings(lambda _: None)) if is_plug_in(type(self)) else {}
        return {"files": checksums} if checksums else {}

    def get_identity_settings(self, get_nested_key: Callable[["Component"], str | None]) -> dict[str, Any]:
        """Return the options that a key covers. Unset ones are omitted, so a new option orphans no stored row."""
        return {
            name: get_nested_key(value) if isinstance(value, Component) else value
            for name, option_field in self.get_options().items()
            if option_field.metadata.get("identity", True)
            and (value := getattr(self, name)) is not None
            and not (value is False and option_field.default is False)
        }

    def get_description(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.get_options()}
        return {
            "spec": self.label,
            "kind": self.spec.kind,
            "options": {
                name: value.get_description() if isinstance(value, Component) else value
                for name, value in values.items()
            },
            "fingerprint": self.fingerprint(),
            **self._file_identity,
            **({} if self.custom_name is None else {"name": self.custom_name}),
        }

    def iter_nested(self) -> Iterator["Component"]:
        """Yield the components that this component's options name, at any depth."""
        for name in self.get_options():
            if isinstance(value := getattr(self, name), Component):
                yield value
                yield from value.iter_nested()

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only the options; loaded resources are loaded again on first use."""
        return {name: getattr(self, name) for name in [*self.get_options(), "spec"]}


def _get_closure_identity(cls: type) -> dict[str, Any]:
    """Classes that one function defines share their source, and differ in the constants that they capture."""
    values = [
        value
        for base in cls.__mro__
        if "<locals>" in base.__qualname__
        for name, member in vars(base).items()
        if not name.startswith("__")
        for value in (dict(iter_closure_values(member)).values() if isinstance(member, FunctionType) else [member])
        if is_plain_data(value) or isinstance(value, FunctionType)
    ]
    return {"closure": list(describe_object_graph(values, lambda _: None).values())} if values else {}
