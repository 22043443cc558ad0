"""Loads the sweeps of a preset, a sweep file or a run directory."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from memspan.errors import InputError
from memspan.store import RunReader
from memspan.store.stored_arms import SWEEP_KEYS
from memspan.store.sweeps import StoredSweeps
from memspan.sweep.config import Sweep, apply_overrides, get_presets, load_sweep


def load_sweeps(source: str | Path | None, overrides: Mapping[str, Any]) -> list[Sweep]:
    """A directory gives one sweep for each combination of the settings that groups cannot differ in."""
    if source is None or (isinstance(source, str) and source in get_presets()) or not Path(source).is_dir():
        return [load_sweep(source, overrides)]
    with RunReader(source) as reader:
        stored_sweeps = StoredSweeps.from_invocations(reader.get_invocations(), reader.get_parts())
    if not stored_sweeps.groups:
        raise InputError(f"{source} holds no sweep; name a task, a strategy and a model, with --out {source}")
    if python_objects := stored_sweeps.python_objects:
        raise InputError(
            f"{source} was run with Python objects that no spec can build ({'; '.join(python_objects)}); "
            "repeat the program that made them"
        )
    groups_by_settings = defaultdict(list)
    for group in stored_sweeps.groups:
        sweep_settings = tuple((key, group[key]) for key in SWEEP_KEYS if key in group)
        groups_by_settings[sweep_settings].append({key: group[key] for key in group if key not in SWEEP_KEYS})
    shared_settings = {"out": Path(source), "judge": stored_sweeps.judge or "match", **stored_sweeps.execution_settings}
    return [
        apply_overrides({**shared_settings, **dict(sweep_settings), "group": groups}, overrides)
        for sweep_settings, groups in groups_by_settings.items()
    ]
