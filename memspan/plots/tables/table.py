"""A table's numeric and text forms, concatenated from one section for each panel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import pandas as pd

from memspan.plots import formatting
from memspan.plots.results import Panel, ReportArm
from memspan.plots.seed_groups import SeedGroup
from memspan.plots.warnings import get_critical_warnings

type IntervalFormatter = Callable[[float, float, float], str]


@dataclass(frozen=True)
class Section:
    """One panel's rows. In both frames, the `arm` column holds arm indices."""

    panel: Panel
    numeric_frame: pd.DataFrame
    text_frame: pd.DataFrame
    omits_budget: bool = False  # from the arm names in `text_frame`

    def format_arm_names(self, get_name: Callable[[ReportArm], str]) -> dict[int, str]:
        return {
            index: get_name(arm).replace(f" {formatting.format_budget(arm.memory_budget)}", "")
            if self.omits_budget
            else get_name(arm)
            for index, arm in self.panel.arms.items()
        }

    def get_full_frame(self) -> pd.DataFrame:
        """Return `text_frame` with the task, and with names that include the model."""
        names = self.format_arm_names(attrgetter("full_name"))
        frame = self.text_frame.assign(arm=[names.get(index, "") for index in self.text_frame["arm"]])
        return frame.assign(task=self.panel.task_name)[["task", *frame.columns]]

    def get_short_frame(self, is_compact: bool = False) -> pd.DataFrame:
        """Return `text_frame` with the arms' names, without a model that the panel's title names.

        If `is_compact`, the names also omit the panel's default model.
        """
        arms, frame = self.panel.arms, self.text_frame
        names = self.format_arm_names(
            lambda arm: self.panel.omit_implied_model(arm, arm.name) if is_compact else arm.name
        )
        frame = frame.assign(arm=[names.get(index, "") for index in frame["arm"]])
        if "against" in frame:
            frame["against"] = frame["against"].map({arm.full_name: names[index] for index, arm in arms.items()})
        return frame


@dataclass(frozen=True)
class Table:
    name: str
    title: str
    note: str
    sections: Sequence[Section]

    @cached_property
    def numeric_frame(self) -> pd.DataFrame:
        """Numeric data, for CSV files and notebooks."""
        return pd.concat(
            [section.panel.add_label_columns(section.numeric_frame) for section in self.sections], ignore_index=True
        )

    @property
    def text_frame(self) -> pd.DataFrame:
        """Formatted text, for Markdown, LaTeX and the terminal."""
        return concat_text_frames([section.get_full_frame() for section in self.sections])

    @property
    def caption(self) -> str:
        panels = [section.panel for section in self.sections]
        judges = ", ".join(dict.fromkeys(panel.judge_name for panel in panels if panel.has_judge))
        warnings = get_critical_warnings(arm for panel in panels for arm in panel.arms.values())
        is_pooled = any(isinstance(arm.model, SeedGroup) for panel in panels for arm in panel.arms.values())
        seed_notes = ["For an arm of several training seeds, intervals and tests are over seeds too."] * is_pooled
        return " ".join(
            [
                self.note,
                *seed_notes,
                *([f"Judge: {judges}."] if judges else []),
                *(warning.message for warning in warnings),
            ]
        )


def concat_text_frames(frames: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate `frames` vertically. A column missing from some frames keeps its relative position."""
    column_order: list[str] = []
    for frame in frames:
        for index, name in enumerate(frame.columns):
            if name not in column_order:
                following_indices = [
                    column_order.index(other_name) for other_name in frame.columns[index:] if other_name in column_order
                ]
                column_order.insert(min(following_indices, default=len(column_order)), name)
    return pd.concat(frames, ignore_index=True)[column_order].fillna("")


def format_intervals(
    estimates: pd.DataFrame, format_interval: IntervalFormatter = formatting.format_percent_interval
) -> list[str]:
    """Format each estimate with its interval, or the reason that it is missing."""
    return [
        format_interval(row.value, row.low, row.high)
        if row.answered
        else ("overflow" if row.overflowed else "not scored" if row.asked else "not asked")
        for row in estimates.itertuples()
    ]


def format_coverages(estimates: pd.DataFrame) -> list[str]:
    return [formatting.format_coverage(*row) for row in estimates[["answered", "asked"]].itertuples(index=False)]


def format_cells(
    estimates: pd.DataFrame, format_interval: IntervalFormatter = formatting.format_percent_interval
) -> list[str]:
    """Format estimates for a table without a coverage column, appending the counts where coverage is below 100%."""
    return [
        interval + (f" ({row.answered:,} of {row.asked:,})" if 0 < row.coverage < 1 else "")
        for interval, row in zip(format_intervals(estimates, format_interval), estimates.itertuples(), strict=True)
    ]


def format_lengths(panel: Panel, estimates: pd.DataFrame) -> list[str]:
    return [formatting.format_length(length, panel.unit) for length in estimates["length"]]
