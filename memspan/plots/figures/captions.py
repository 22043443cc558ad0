"""Captions, which are drawn inside each figure so that exported copies include them."""

from collections.abc import Iterable
from itertools import groupby

import pandas as pd

from memspan.plots import formatting
from memspan.plots.results import Panel, ReportArm
from memspan.plots.warnings import get_critical_warnings


def format_panel_note(panel: Panel) -> str:
    """Name the judge, and the model that the legend omits."""
    model_note = f"Model: {panel.default_model_name} unless named. " if panel.default_model_name else ""
    if panel.measures_loss:
        return f"{model_note}Plain text, with no template."
    return f"{model_note}Judge: {panel.judge_name}." if panel.has_reader else "No reader, so no judge."


def format_interval_note(estimates: pd.DataFrame) -> str:
    scored_points = estimates[estimates["answered"] > 0]
    if scored_points.empty:
        return "Nothing was scored."
    streams_text, answers_text = (
        format_count_range(scored_points["streams"], "stream"),
        format_count_range(scored_points["answered"], "answer"),
    )
    if scored_points["seeds"].max() > 1:
        streams_text += f" and {format_count_range(scored_points['seeds'], 'training seed')}"
    note = f"Error bars: 95% intervals over {streams_text}, {answers_text} a point."
    min_coverage = scored_points["coverage"].min()
    return note + (f" Lowest coverage of a point: {int(100 * min_coverage)}%." if min_coverage < 1 else "")


def format_questions_note(panel: Panel) -> str:
    """Describe the questions in `panel.comparable_rows`."""
    rows = panel.comparable_rows
    lengths_text = formatting.format_length_range(rows["length"].min(), rows["length"].max(), panel.unit)
    if panel.shared_rows.empty:
        return f"The arms share no question and do not compare. Lengths: {lengths_text}."
    return f"The {rows['question'].nunique():,} questions that every arm was asked. Lengths: {lengths_text}."


def format_critical_warnings(panel: Panel, arm: ReportArm | None = None) -> str:
    return " ".join(warning.message for warning in get_critical_warnings([arm] if arm else panel.arms.values()))


def format_scale_note(values: pd.Series) -> str:
    return "Log scale, with zero set apart." if (values <= 0).any() else ""


def format_arm_list(panel: Panel, arm_indices: Iterable[int]) -> str:
    """Name each memory once, followed by its budgets among `arm_indices`."""
    texts = []
    for name, group in groupby((panel.arms[index] for index in arm_indices), panel.get_legend_name):
        budgets = [arm.memory_budget for arm in group]
        budget_texts = (formatting.format_budget_size(budget) if budget else "no budget" for budget in budgets)
        texts.append(f"{name} ({', '.join(budget_texts)})" if any(budgets) else name)
    return "; ".join(texts)


def format_count_range(counts: pd.Series, noun: str) -> str:
    min_count, max_count = counts.min(), counts.max()
    return ("" if min_count == max_count else f"{min_count:,} to ") + format_count(max_count, noun)


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_checkpoint_title(panel: Panel, length: int) -> str:
    return f"{panel.title} · {formatting.format_checkpoint(length, panel.unit)}" if length else panel.title
