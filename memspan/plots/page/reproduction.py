"""The commands, versions and checksums with which a report can be repeated."""

import json
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from memspan.plots.results import Source
from memspan.store.schema import remove_label_number
from memspan.store.sweeps import StoredSweeps


class Environment(NamedTuple):
    description: str
    install_command: str


@dataclass(frozen=True)
class Reproduction:
    commands: list[str]
    problems: list[str]  # why `commands` do not repeat the whole run
    environments: list[Environment]
    fingerprints: list[tuple[str, str]]  # a spec, and its revisions and checksums


def build_reproduction(sources: Sequence[Source], report_arguments: Sequence[str], judge: str | None) -> Reproduction:
    """`judge` is the stored judge that the report chose, if it did. The repeated run then uses only that one."""
    commands, problems, directories = [], [], list[str]()
    for source in sources:
        directory = f"runs/{Path(source.directory).resolve().name}"
        while directory in directories:
            directory += "-2"
        directories.append(directory)
        sweeps = StoredSweeps.from_invocations(source.invocations, source.parts)
        if judge:
            sweeps = replace(sweeps, judge=remove_label_number(judge))
        commands += sweeps.format_commands(directory)
        if sweeps.python_objects:
            problems.append(
                f"No command can repeat {directory}, which was given Python objects: "
                f"{'; '.join(sweeps.python_objects)}. Run the program that created them."
            )
        elif not sweeps.groups:
            problems.append(f"No command can repeat {directory}, which has no stored sweep.")
    commands.append(shlex.join(["memspan", "report", *directories, *report_arguments]))
    environments = (
        _describe_environment(invocation["versions"])
        for source in sources
        for invocation in source.invocations
        if invocation["versions"]
    )
    fingerprints = (
        pair for source in sources for part in source.parts for pair in _iter_fingerprints(part.label, part.detail)
    )
    return Reproduction(commands, problems, list(dict.fromkeys(environments)), list(dict.fromkeys(fingerprints)))


def _describe_environment(versions: Mapping[str, str]) -> Environment:
    # A local version, such as 2.16.0+cpu, is not on the package index.
    requirements = [
        f"{package}=={version.partition('+')[0]}"
        for package, version in versions.items()
        if package not in ("python", "memspan") and version
    ]
    description = f"Run with memspan {versions.get('memspan', 'of an unknown version')}"
    description += f" on Python {versions['python']}" if "python" in versions else ""
    if not requirements:
        return Environment(f"{description}.", "")
    return Environment(f"{description}, and these packages:", shlex.join(["pip", "install", *requirements]))


def _iter_fingerprints(spec: str, detail: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    """Yield the fingerprint of a part, and those of the components in its options."""
    if fingerprint := detail.get("fingerprint"):
        yield spec, json.dumps(fingerprint, ensure_ascii=False).replace('"', "")[1:-1]
    for option_value in (detail.get("options") or {}).values():
        if isinstance(option_value, dict) and "spec" in option_value:
            yield from _iter_fingerprints(option_value["spec"], option_value)
