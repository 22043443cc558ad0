"""The tables that a terminal shows."""

from collections.abc import Mapping
from typing import NamedTuple

import pandas as pd

from memspan.plots import formatting
from memspan.plots.tables.decision import format_question_count
from memspan.plots.tables.table import Section, Table, concat_text_frames


class TitledFrame(NamedTuple):
    title: str
    frame: pd.DataFrame


def build_summary(tables: Mapping[str, Table]) -> pd.DataFrame:
    """Return the decision table with each arm's span, or the losses, for all panels in one frame."""
    sections = _list_sections(tables)
    has_single_model = len({arm.model for section in sections for arm in section.panel.arms.values()}) == 1
    frames = []
    for section in sections:
        frame = section.get_full_frame()
        frames.append(frame.assign(arm=section.get_short_frame()["arm"]) if has_single_model else frame)
    return concat_text_frames(frames) if frames else pd.DataFrame(columns=["task", "arm", "accuracy"])


def list_terminal_tables(tables: Mapping[str, Table]) -> list[TitledFrame]:
    """Return a table for each panel, whose title has the task, the length and the judge; then the budgets' tables."""
    results = []
    for section in _list_sections(tables):
        panel, frame = section.panel, section.get_short_frame().drop(columns=["length", "coverage"], errors="ignore")
        if panel.rows["length"].nunique() == 1:
            frame = frame.drop(columns="span", errors="ignore")
        title = f"{panel.title}, {formatting.format_checkpoint(panel.reference_length, panel.unit)}."
        if panel.has_judge:
            title += f" Judged by {panel.judge_name}."
        if "tokens" in frame:
            title += f" Costs: one history and {format_question_count(section.numeric_frame['questions'][0])}."
        results.append(TitledFrame(title, frame))
    for section in tables["best_by_budget"].sections if "best_by_budget" in tables else ():
        frame = section.get_short_frame()[["budget", "arm", section.panel.metric_name, "not told apart"]]
        results.append(TitledFrame(f"{section.panel.title}: the best memory at each budget", frame))
    return results


def _list_sections(tables: Mapping[str, Table]) -> list[Section]:
    sections = []
    if "decision" in tables:
        for section, comparison in zip(tables["decision"].sections, tables["comparison"].sections, strict=True):
            frame = section.text_frame.copy()
            for name in ("span", "coverage"):
                values = frame["arm"].map(comparison.text_frame.set_index("arm")[name]).fillna("")
                frame.insert(list(frame.columns).index("verdict") + 1, name, values)
            sections.append(Section(section.panel, section.numeric_frame, frame))
    return [*sections, *(tables["loss"].sections if "loss" in tables else ())]
