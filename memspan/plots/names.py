"""Short names for specs, which show only what differs between them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from memspan.errors import InputError
from memspan.specs import Spec, format_size, parse_spec
from memspan.specs.grammar import LABEL_OPTION
from memspan.store import Part
from memspan.store.schema import remove_label_number

_TARGET_NAME_LENGTH = 20
_MAX_VALUE_LENGTH = 60
_MODEL_ROLES = ("model", "judge", "writer")
_MEMBER_OPTIONS = ("first", "second")  # of `combine`
# These select a different method, so they are named even without a sibling.
_METHOD_OPTIONS = ("writer", "policy", *_MEMBER_OPTIONS)
_SELF_DESCRIBING_OPTIONS = ("retriever", "reading", "policy", "first")  # the value is shown without the option's name
_WRITER_PATTERN = re.compile(r"\bwriter\s*=|\bself-talk:")
_URL_HOST_PATTERN = re.compile(r"\w+://(?:[^/]*@)?([^/]*)")
_FILE_SUFFIX_PATTERN = re.compile(r"(\.(pth|jsonl?|gz|gguf|safetensors|txt))+$")

type _Options = Mapping[str, str]


def build_short_names(parts: Sequence[Part]) -> dict[str, str]:
    """Map the key of each of `parts`, which have one role, to a unique display name."""
    if not parts:
        return {}
    specs = {part.key: _parse_part(part) for part in parts}
    settings = {part.key: _get_settings(part) for part in parts}
    names = {key: " ".join(words) for key, words in _name_specs(specs, parts[0].role, settings).items()}
    # Equal specs can resolve to different settings: append the stored settings that differ.
    for keys in _group_keys_by_value(names):
        differing_names = _find_differing_options([settings[key] for key in keys])
        option_texts = _format_options({key: settings[key] for key in keys}, sorted(differing_names))
        for key in keys:
            names[key] = " ".join(
                [names[key], *(text for text in option_texts[key].values() if text not in names[key])]
            )
    return deduplicate_names(names)


def deduplicate_names(names: dict[str, str]) -> dict[str, str]:
    """Return `names` with a `#N` suffix appended to each duplicate."""
    total_counts, occurrence_counts, unique_names = Counter(names.values()), Counter[str](), {}
    for key, name in names.items():
        occurrence_counts[name] += 1
        unique_names[key] = f"{name} #{occurrence_counts[name]}" if total_counts[name] > 1 else name
    return unique_names


def truncate_text(text: str, max_length: int) -> str:
    return text if len(text) <= max_length else f"{text[: max_length - 1].rsplit(' ', 1)[0]}…"


def _name_specs(specs: Mapping[str, Spec], role: str, settings: Mapping[str, _Options]) -> dict[str, list[str]]:
    """Return each spec's base name, followed by its displayed options. Specs with one base name are siblings."""
    labels = {key: label for key, spec in specs.items() if (label := dict(spec.options).get(LABEL_OPTION))}
    base_names = _shorten_base_names({key: _get_base_name(role, spec) for key, spec in specs.items()})
    words_by_key = {}
    for keys in _group_keys_by_value(base_names | labels):
        explicit_options = {key: _normalise_options(specs[key].options) for key in keys}
        option_names = list(dict.fromkeys(name for options in explicit_options.values() for name in options))
        resolved_options = {key: {**settings.get(key, {}), **explicit_options[key]} for key in keys}
        differing_names = _find_differing_options(list(resolved_options.values()))
        option_texts = _format_options(resolved_options, option_names)
        has_distinct_bases = len({base_names[key] for key in keys}) > 1
        for key in keys:
            # A default value is shown only if no explicit option distinguishes the spec from its siblings.
            shown_names = differing_names & explicit_options[key].keys() or differing_names
            if key not in labels:
                shown_names = shown_names | {
                    name
                    for name, value in resolved_options[key].items()
                    if name in _METHOD_OPTIONS
                    or _WRITER_PATTERN.search(value)
                    or (role == "task" and name in explicit_options[key])  # it changes the questions
                }
            words_by_key[key] = [
                labels.get(key, base_names[key]),
                *([base_names[key]] if has_distinct_bases and key in labels else []),
                *(text for name, text in option_texts[key].items() if name in shown_names),
            ]
    return {key: words_by_key[key] for key in specs}


def _format_options(options_by_key: Mapping[str, _Options], option_names: Iterable[str]) -> dict[str, dict[str, str]]:
    """Format `option_names` for each sibling. A nested spec is named against the siblings' values of that option."""
    texts: dict[str, dict[str, str]] = {key: {} for key in options_by_key}
    for name in sorted(option_names, key=lambda name: name not in _SELF_DESCRIBING_OPTIONS):
        specs = {key: _parse_value(options[name]) for key, options in options_by_key.items() if name in options}
        prefix = "" if name in _SELF_DESCRIBING_OPTIONS else "+ " if name in _MEMBER_OPTIONS else f"{name}="
        for key, (base_name, *nested_options) in _name_specs(specs, name, {}).items():
            texts[key][name] = prefix + base_name + (f" ({', '.join(nested_options)})" if nested_options else "")
    return texts


def _find_differing_options(sibling_options: Sequence[_Options]) -> set[str]:
    names = {name for options in sibling_options for name in options}
    return {name for name in names if len({options.get(name) for options in sibling_options}) > 1}


def _group_keys_by_value(values: Mapping[str, str]) -> list[list[str]]:
    groups = defaultdict(list)
    for key, value in values.items():
        groups[value].append(key)
    return list(groups.values())


def _parse_part(part: Part) -> Spec:
    spec = _parse_text(remove_label_number(part.label))
    return replace(spec, options=(*spec.options, (LABEL_OPTION, part.custom_name))) if part.custom_name else spec


def _parse_text(text: str) -> Spec:
    try:
        return parse_spec(text)
    except InputError:  # a scalar value, or a plug-in's custom label
        return Spec(text)


def _parse_value(value: str) -> Spec:
    if match := _URL_HOST_PATTERN.match(value):
        return Spec(match[1])
    spec = _parse_text(value)
    return replace(spec, kind=truncate_text(_get_path_stem(spec.kind), _MAX_VALUE_LENGTH))


def _get_path_stem(path: str) -> str:
    return _FILE_SUFFIX_PATTERN.sub("", path.rstrip("/").rpartition("/")[2])


def _get_base_name(role: str, spec: Spec) -> str:
    is_model_target = spec.kind == "self-talk"
    target = _get_base_name("model", _parse_text(spec.target)) if is_model_target else _get_path_stem(spec.target)
    if not target:
        return spec.kind
    # A file or repository name is unambiguous without its kind; the "s" of longmemeval:s is not.
    omit_kind = role in _MODEL_ROLES and spec.kind != "twin"
    return target if omit_kind or target.startswith(spec.kind) else f"{spec.kind}:{target}"


def _shorten_base_names(full_names: dict[str, str]) -> dict[str, str]:
    """Strip dashed suffixes (-Instruct, -ctx4096) from long names, unless another name has the resulting prefix."""
    base_names = {}
    for key, base_name in full_names.items():
        other_names = set(full_names.values()) - {base_name}
        while len(target := base_name.rpartition(":")[2]) > _TARGET_NAME_LENGTH and target.count("-") > 1:
            prefix = base_name.rpartition("-")[0]
            if any(other_name.startswith(prefix) for other_name in other_names):
                break
            base_name = prefix
        base_names[key] = base_name
    return base_names


def _normalise_options(options: Iterable[tuple[str, object]]) -> dict[str, str]:
    """Convert values to text in which equal values are equal: 1024 becomes 1k, and True becomes true."""
    texts = {}
    for name, value in options:
        # A component-valued option, such as a retriever, is stored as a dict that contains its spec.
        text = str(value.get("spec", value) if isinstance(value, dict) else value)
        if value is not None and name != LABEL_OPTION:
            is_size = text.isdecimal() and "seed" not in name
            texts[name] = format_size(int(text)) if is_size else text.lower() if isinstance(value, bool) else text
    return texts


def _get_settings(part: Part) -> dict[str, str]:
    detail_settings = {key: part.detail[key] for key in ("seed", "tokenizer") if key in part.detail}
    return _normalise_options(((part.detail.get("options") or {}) | detail_settings).items())
