"""The settings with which each arm's replies were generated."""

import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from memspan.plots.results import Panel

HARDWARE_COLUMNS = ("device", "dtype", "kernel")


@dataclass(frozen=True)
class GenerationSettings:
    """The distinct values that an arm's replies recorded."""

    reply_count: int
    unrecorded_count: int  # replies that recorded no temperature
    sampling: dict[str, list[Any]]
    hardware: dict[str, list[str]]  # by the names in `HARDWARE_COLUMNS`


def collect_generation_settings(panel: Panel) -> dict[int, GenerationSettings]:
    """Return the settings of each arm that has replies, by arm index."""
    rows = panel.all_rows[["arm", "sampling", *HARDWARE_COLUMNS]]
    reply_rows = rows[panel.all_rows["status"].isin(["ok", "unjudged"]) & panel.has_reader]
    settings_by_arm = {}
    for arm_index, arm_rows in reply_rows.groupby("arm"):
        sampling_counts, unrecorded_count = arm_rows["sampling"].value_counts(sort=False), 0
        sampling: dict[str, dict[str, Any]] = defaultdict(dict)
        for sampling_json, reply_count in sampling_counts[sampling_counts > 0].items():
            reply_settings = json.loads(sampling_json or "{}")
            unrecorded_count += reply_count * ("temperature" not in reply_settings)
            for name, value in reply_settings.items():
                sampling[name][repr(value)] = value  # a value need not be hashable
        settings_by_arm[arm_index] = GenerationSettings(
            len(arm_rows),
            unrecorded_count,
            {name: list(values.values()) for name, values in sampling.items()},
            {name: sorted(filter(None, arm_rows[name].unique())) for name in HARDWARE_COLUMNS},
        )
    return settings_by_arm


def format_setting_values(values: list[Any]) -> str:
    """Format several numbers as their range, and other values as alternatives."""
    if all(isinstance(value, int | float) and not isinstance(value, bool) for value in values):
        return " to ".join(dict.fromkeys(f"{value:.10g}" for value in (min(values), max(values))))
    return " or ".join(sorted(map(str, values)))
