"""The three x axes: how answers are binned along each, and which limits are marked on it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from memspan.plots import formatting
from memspan.plots.measures import round_up_to_power_of_two
from memspan.plots.results import Panel, ReportArm
from memspan.store import Part

TRUNCATE_WINDOW, MODEL_WINDOW, TRAINING_LIMIT = "truncate window", "model window", "trained to"
_MIN_FIRST_BIN_COUNT = 5


class AxisLimit(NamedTuple):
    kind: str
    label: str
    position: float


@dataclass(frozen=True)
class XAxis:
    name: str
    title: str
    label: str
    column: str  # the name of `x` in the exported data

    @property
    def is_age(self) -> bool:
        return self in (AGE_AXIS, MENTION_AGE_AXIS)

    def assign_bins(self, panel: Panel, rows: pd.DataFrame) -> pd.DataFrame:
        """Return `rows` with each row's bin as `group`, and the bin's position, common to all arms, as `x`."""
        lengths = rows["length"]
        if self is LENGTH_AXIS:
            median_tokens = rows.groupby("length")["history_tokens"].transform("median")
            bins, x_values = (
                lengths,
                lengths.where(lengths > 0, median_tokens) if panel.unit == "tokens" else median_tokens,
            )
        elif self is FACTS_AXIS and panel.unit == "facts" and (lengths > 0).all():
            bins = x_values = lengths
        else:
            bins = round_up_to_power_of_two(rows[self.column]).clip(lower=self._get_first_bin_edge(panel))
            x_values = rows[self.column].groupby(bins).transform("median")
        binned_rows = rows.assign(group=bins, x=np.maximum(x_values, 1))
        return binned_rows[bins.notna()] if bins.hasnans else binned_rows

    def describe_bin(self, panel: Panel, group: float, x_value: float) -> str:
        """Describe the bin `group`, which is plotted at `x_value`."""
        if self is LENGTH_AXIS and panel.unit == "tokens" and group:
            return f"{self.label}: {formatting.format_size(group)}"
        if self is LENGTH_AXIS:
            return f"{self.label}: median {x_value:,.0f}, {formatting.format_checkpoint(group, panel.unit)}"
        bin_text = "" if group == x_value else f" (median of the bin up to {formatting.format_size(group)})"
        return f"{self.label}: {x_value:,.0f}{bin_text}"

    def rename_for_export(self, rows: pd.DataFrame, estimates: pd.DataFrame) -> pd.DataFrame:
        """Rename the `group` and `x` columns of `estimates` to the names used in result rows."""
        if self is not LENGTH_AXIS:
            return estimates.rename(columns={"x": self.column, "group": "up_to"})
        median_tokens = rows.groupby("length")[self.column].median()  # can be less than the requested length
        estimates = estimates.rename(columns={"x": self.column, "group": "length"})
        return estimates.assign(history_tokens=estimates["length"].map(median_tokens))

    def _get_first_bin_edge(self, panel: Panel) -> float:
        """Return the first bin's upper edge. The lowest bins are sparse, so they merge, but never across a limit."""
        values = panel.rows.groupby("arm")[self.column]
        if not self.is_age or not values.count().any():
            return 1
        min_count_edge = round_up_to_power_of_two(values.nsmallest(_MIN_FIRST_BIN_COUNT)).max()
        return min(
            [
                min_count_edge,
                round_up_to_power_of_two(values.quantile(0.25)).max(),
                *(limit.position for limit in self.get_limits(panel)),
            ]
        )

    def get_limits(self, panel: Panel) -> list[AxisLimit]:
        """Return the labelled windows and training lengths of the arms of `panel`."""
        arms_by_limit: dict[tuple[str, float], dict[str, ReportArm]] = {}
        for arm in panel.arms.values():
            model_detail, options = arm.model.detail, arm.strategy.detail.get("options") or {}
            limit_values = {
                TRAINING_LIMIT: model_detail.get("training_facts" if self is FACTS_AXIS else "training_length")
            }
            if self is not FACTS_AXIS and arm.kind != "recurrent":
                limit_values[MODEL_WINDOW] = model_detail.get("window")
                limit_values[TRUNCATE_WINDOW] = (
                    options.get("window") if arm.kind == "truncate" and not arm.memory_budget else None
                )
            for kind, value in limit_values.items():
                if isinstance(value, int | float) and value > 0:
                    arms_by_limit.setdefault((kind, value), {})[arm.model_name] = arm
        limits = []
        for (kind, value), arms_by_model in sorted(arms_by_limit.items()):
            label, position = f"{kind} {formatting.format_size(value)}", value
            if kind == MODEL_WINDOW:
                position *= _estimate_token_ratio(panel, [arm.model for arm in arms_by_model.values()])
                label += "" if 0.9 < position / value < 1.1 else " own tokens"
            if kind != TRUNCATE_WINDOW and sum(other_kind == kind for other_kind, _ in arms_by_limit) > 1:
                label += f" ({', '.join(arms_by_model)})"
            limits.append(AxisLimit(kind, label, position))
        return limits


def _estimate_token_ratio(panel: Panel, models: list[Part]) -> float:
    """Return reference tokens (the axis's unit) per model token (a window's unit), measured on the `full` arms."""
    arms = [arm_index for arm_index, arm in panel.arms.items() if arm.kind == "full" and arm.model in models]
    rows = panel.rows[["arm", "length", "history_tokens", "prompt_tokens", "overflow"]]
    rows = rows[rows["arm"].isin(arms) & (rows["prompt_tokens"] > 0) & ~rows["overflow"]]
    means = rows.groupby("length")[["history_tokens", "prompt_tokens"]].mean().to_numpy()
    # Subtracting two lengths cancels the template's tokens.
    history_delta, prompt_delta = means[-1] - means[0] if len(means) > 1 else (0, 0)
    return float(history_delta / prompt_delta) if history_delta > 0 and prompt_delta > 0 else 1.0


LENGTH_AXIS = XAxis("length", "history length", "History length (tokens)", "history_tokens")
AGE_AXIS = XAxis("age", "evidence age", "Evidence age (tokens)", "evidence_age")
MENTION_AGE_AXIS = XAxis(
    "mention_age", "the age of the last mention", "Tokens since the last correct mention", "mention_age"
)
FACTS_AXIS = XAxis("facts", "competing facts", "Facts in the history", "facts")
