"""Builds components from specs."""

import importlib
import importlib.util
import inspect
import os
import re
import sys
from dataclasses import MISSING, Field
from functools import cached_property
from types import FunctionType
from typing import Any, get_args, get_type_hints

from memspan.errors import InputError, refuse_secret, summarise_exception
from memspan.redaction import register_key_variable
from memspan.specs.component import REQUIRED, Component
from memspan.specs.grammar import LABEL_OPTION, Spec, format_unknown_name, normalise_kind, parse_spec, split_label
from memspan.specs.kinds import get_kinds
from memspan.specs.option_values import is_plain_data, validate_option
from memspan.specs.plug_in_source import is_plug_in

_DEFAULT_KINDS = {"filler": "file", "reranker": "cross"}  # so that a path or a model's name is enough
_PLUG_IN_HINT = "A class of your own is named as module:Class."
_HINTS = dict.fromkeys(("model", "judge"), "A model's kind comes first, as in hf:NAME, openai:NAME or twin:rwkv.")


def load_class(role: str, path: str) -> type[Component]:
    component_type = _import_attribute(role, path)
    if not (
        isinstance(component_type, type) and issubclass(component_type, Component) and component_type.part_role == role
    ):
        raise InputError(f"{path} is not a memspan {role} class")
    return component_type


def _get_instance_hint(role: str) -> str:
    advice = "; memspan.wrap_model makes one from a torch module" if role == "model" else ""
    return f"Give a spec or an instance of a {role} class{advice}."


def _import_attribute(role: str, path: str) -> Any:
    module, _, name = path.partition(":")
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot load the {role} {path}: {summarise_exception(error)}") from error


class Builder:
    """Builds the components of one run. A model that is named twice is built, and so loaded, once."""

    def __init__(self) -> None:
        self._instances: dict[Component, Component] = {}
        self._factory_results: dict[FunctionType, Any] = {}

    def build(self, role: str, source: str | Component) -> Any:
        """An instance is built again from its options, so it is never modified and nothing that it cached is reused."""
        if isinstance(source, Component):
            return self._build_from_instance(role, source, source.derive_spec(), {})
        refuse_secret(f"a {role} spec", source)
        unlabelled_source, name = split_label(source)
        component = self._build_from_spec(role, unlabelled_source)
        if name is None:
            return component
        if LABEL_OPTION in component.get_options():  # a plug-in's own option
            return self._build_from_spec(role, source)
        if component.custom_name not in (None, name):
            raise InputError(f"{component.label} is given two labels: '{component.custom_name}' and '{name}'")
        component.custom_name = name
        return component

    def _build_from_spec(self, role: str, source: str) -> Component:
        if (instance := self._load_named_instance(role, source)) is not None:
            spec = parse_spec(source)
            return self._build_from_instance(role, instance, spec, dict(spec.options))
        spec, cls = _resolve_spec(role, source)
        raw_options = dict(spec.options)
        if spec.target and spec.kind in get_kinds(role):
            if "target" not in cls.get_options():
                raise InputError(f"the {role} '{spec.kind}' takes nothing after a colon; options follow commas")
            raw_options["target"] = spec.target
        return self._create_component(spec, cls, raw_options)

    def build_and_prepare(self, role: str, source: str | Component) -> Any:
        """Built, and checked along with all that it names."""
        component_instance = self.build(role, source)
        for component in (*component_instance.iter_nested(), component_instance):
            component.prepare()
        return component_instance

    def find_class(self, role: str, text: str) -> tuple[Spec, type[Component]]:
        """Return the spec `text` and the class that it names, without validating its options."""
        instance = self._load_named_instance(role, text)
        return _resolve_spec(role, text) if instance is None else (parse_spec(text), type(instance))

    def _build_from_instance(self, role: str, instance: Component, spec: Spec, overrides: dict[str, str]) -> Component:
        if role == "judge" and instance.part_role == "model":
            model = self._build_from_instance("model", instance, spec, overrides)
            judge_type = load_class(role, get_kinds(role)["model"])
            return self._create_component(Spec("model", model.label), judge_type, {"target": model})
        if instance.part_role != role:
            raise InputError(f"{spec} is a {instance.part_role}, not a {role}")
        refuse_secret(f"a {role}'s options", str(instance.derive_spec()))
        return self._create_component(spec, type(instance), _get_instance_options(instance) | overrides)

    def _create_component(self, spec: Spec, cls: type[Component], raw_options: dict[str, Any]) -> Component:
        component = cls(**self._parse_options(spec, cls, raw_options))
        component.spec = spec
        if key_variable := getattr(component, "api_key_env", None):
            register_key_variable(key_variable)
        return self._instances.setdefault(component, component)

    def _load_named_instance(self, role: str, text: str) -> Component | None:
        """Return the instance that `module:name` is, or that it returns if it is a function; None for other specs."""
        match = re.match(r"\s*([\w.]+):([A-Za-z_]\w*)\s*(?:,|$)", text)
        kinds = {*get_kinds(role), *get_kinds("model")}
        if not match or not kinds.isdisjoint([match[1], normalise_kind(match[1])]) or not is_importable(match[1]):
            return None
        path = f"{match[1]}:{match[2]}"
        try:
            value = _import_attribute(role, path)
        except InputError as error:  # `module` may be a misspelt kind, as in transformers:gpt2
            raise InputError(f"{error}. {_HINTS.get(role, _PLUG_IN_HINT)}") from error
        if isinstance(value, type):
            return None
        if isinstance(value, FunctionType) and is_plug_in(value):
            if value not in self._factory_results:
                try:
                    self._factory_results[value] = value()
                except Exception as error:  # a user's function can raise any exception type
                    raise InputError(f"{path}() failed: {summarise_exception(error)}") from error
            value = self._factory_results[value]
        if not isinstance(value, Component):
            raise InputError(f"{path} gives a {type(value).__name__}, not a memspan {role}. {_get_instance_hint(role)}")
        return value

    def _parse_options(self, spec: Spec, cls: type[Component], raw_options: dict[str, Any]) -> dict[str, Any]:
        option_fields = cls.get_options()
        for name in raw_options:
            if name not in option_fields:
                message = format_unknown_name(f"option of {spec.kind}", name, option_fields.keys() - {"target"})
                if any(
                    option_fields[option_name].metadata.get("names")
                    for option_name in raw_options.keys() & option_fields.keys()
                ):
                    message += " A nested spec with options goes in brackets: writer=[hf:NAME,dtype=float32]."
                raise InputError(message)
        types = get_type_hints(cls, include_extras=True)
        values = {}
        for name, option in option_fields.items():
            value: Any = raw_options.get(name, option.default)
            if value is REQUIRED or (value is MISSING and option.default_factory is MISSING):
                usage = f"{spec.kind}:..." if name == "target" else f"{name}=..."
                raise InputError(f"'{spec.kind}' needs {usage} ({option.metadata.get('help', name)})")
            role = option.metadata.get("names") or (value.part_role if isinstance(value, Component) else None)
            if role and (value is not None or name in raw_options):
                is_disabled = str(value).lower() == "none" and type(None) in get_args(types[name])
                values[name] = None if is_disabled else self._build_nested(spec, name, role, value)
            elif name in raw_options:
                values[name] = validate_option(spec.kind, name, value, types[name])
                _check_option_value(spec.kind, option, values[name])
        return values

    def _build_nested(self, spec: Spec, name: str, role: str, value: Any) -> Component:
        if not isinstance(value, str | Component | os.PathLike):
            raise InputError(f"{spec.kind}: {name} is a {type(value).__name__}. {_get_instance_hint(role)}")
        return self.build(role, value if isinstance(value, Component) else os.fspath(value))


def _resolve_spec(role: str, text: str) -> tuple[Spec, type[Component]]:
    kind = re.split("[:,]", text, maxsplit=1)[0].strip()
    normalised_kind = normalise_kind(kind)
    if kind in get_kinds(role) or normalised_kind in get_kinds(role):
        spec = parse_spec(text)
        spec = Spec(kind if kind in get_kinds(role) else normalised_kind, spec.target, spec.options)
        return spec, load_class(role, get_kinds(role)[spec.kind])
    if role == "judge" and normalised_kind in get_kinds("model"):
        judge_type = load_class(role, get_kinds(role)["model"])
        return _make_judge_spec(parse_spec(text), judge_type), judge_type
    if re.match(r"\s*[\w.]+:[A-Z]\w*\s*(,|$)", text) and is_importable(kind):
        spec = parse_spec(text)
        return spec, load_class(role, f"{spec.kind}:{spec.target}")
    if role in _DEFAULT_KINDS:
        return _resolve_spec(role, f"{_DEFAULT_KINDS[role]}:{text}")
    if role == "task" and re.search(r"\.(jsonl?|gz)\b", kind):
        data_kinds = "history:, longmemeval:, locomo:, babilong:, ruler: or helmet:"
        raise InputError(f"say what {kind} holds: write {data_kinds} before it")
    known_kinds = [*get_kinds(role), *(get_kinds("model") if role == "judge" else ())]
    raise InputError(f"{format_unknown_name(role, kind, known_kinds)} {_HINTS.get(role, _PLUG_IN_HINT)}")


def _make_judge_spec(spec: Spec, judge_type: type[Component]) -> Spec:
    """Any model spec names a judge. The options that `judge_type` declares go to it, and the rest to the model."""
    judge_options = tuple(pair for pair in spec.options if pair[0] in judge_type.get_options().keys() - {"target"})
    model = Spec(spec.kind, spec.target, tuple(pair for pair in spec.options if pair not in judge_options))
    return Spec("model", str(model), judge_options)


def _get_instance_options(instance: Component) -> dict[str, Any]:
    """Return the options that differ from their defaults. Raise InputError if the options do not define `instance`."""
    cls, option_fields = type(instance), instance.get_options()
    if inspect.signature(cls).parameters.keys() != {name for name, field in option_fields.items() if field.init}:
        raise InputError(f"{cls.__name__} must not define __init__; declare its parameters with memspan.option")
    options = {name: getattr(instance, name) for name, field in option_fields.items() if field.init}
    for name in vars(instance).keys() - vars(cls(**options)).keys():
        if not name.startswith("_") and not isinstance(getattr(cls, name, None), cached_property):
            raise InputError(
                f"this {cls.__name__} has the attribute '{name}', which is not one of its options, so a run would "
                "lose it; declare it with memspan.option, or pass a new instance"
            )
    return {name: value for name, value in options.items() if value is not option_fields[name].default}


def _check_option_value(kind: str, option: Field[Any], value: Any) -> None:
    type_name = type(value).__name__
    try:
        hash(value)
    except TypeError:
        raise InputError(f"{kind}: {option.name} is a {type_name}; an option must be hashable, as a tuple is") from None
    if option.metadata.get("identity", True) and not (is_plain_data(value) or isinstance(value, Component)):
        raise InputError(
            f"{kind}: {option.name} is a {type_name}, which a key cannot cover, so results for different values would "
            "be pooled; declare the option with identity=False, and return what identifies it from fingerprint()"
        )


def is_importable(module: str) -> bool:
    # The installed command does not search the current directory, where a first plug-in usually lives.
    if os.curdir not in sys.path:
        sys.path.append(os.curdir)
    try:
        return module in sys.modules or importlib.util.find_spec(module) is not None
    except (ImportError, ValueError):
        return False
