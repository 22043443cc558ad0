"""Accuracy by question type, and why answers failed."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Patch, Rectangle

from memspan.events import EvidenceLoss
from memspan.plots import formatting, outcomes
from memspan.plots.figures import captions
from memspan.plots.figures.axes import configure_proportion_axis
from memspan.plots.figures.chart import Cell, Chart, combine_cells
from memspan.plots.figures.facets import Facet, split_by_budget
from memspan.plots.figures.lines import build_arm_handles, build_coverage_handles, draw_points
from memspan.plots.figures.style import GRID_COLOUR, SECONDARY_COLOUR, TEXT_COLOUR, get_arm_style
from memspan.plots.figures.text import RowLabels
from memspan.plots.figures.tooltips import Tooltip, build_tooltips, describe_estimates
from memspan.plots.names import truncate_text
from memspan.plots.results import Panel
from memspan.plots.tables.breakdowns import estimate_by_question_type

_MAX_TYPE_LENGTH = 70
# Distinct from the arms' colours to avoid confusion, and hatched to stay distinguishable in greyscale.
_OUTCOME_FILLS: dict[str, tuple[str, str | None]] = {
    outcomes.CORRECT: ("#4d4d4d", None),
    outcomes.EVIDENCE_SEEN: ("#4d4d4d", None),
    EvidenceLoss.NEVER_STORED: ("#ffffff", "......"),
    EvidenceLoss.NOT_RETRIEVED: ("#44bb99", "//////"),
    EvidenceLoss.DROPPED: ("#aa88dd", "||||"),
    EvidenceLoss.LOST_FROM_SUMMARY: ("#ffcc66", "----"),
    EvidenceLoss.EVICTED: ("#ee8866", "xxxx"),
    outcomes.NOT_RECALLED: ("#ee8866", "//////"),
    outcomes.CORRECT_ONLY_UNDER_ORACLE: ("#ee8866", None),
    outcomes.MISREAD: ("#b0cdee", "\\" * 6),
    outcomes.WRONG_UNDER_ORACLE: ("#99ddff", "......"),
    outcomes.NOT_ABSTAINED: ("#ffaabb", "||||"),
    outcomes.UNKNOWN_CAUSE: ("#eedd88", None),
    "overflow": ("#ffffff", "xxxxx"),
    "error": ("#bbcc33", "-----"),
    "unjudged": ("#ffffff", None),
    outcomes.LOOP_COLLAPSED: ("#dddddd", "ooo"),
}


def build_category_charts(panels: Sequence[Panel]) -> Iterator[Chart]:
    panels = [panel for panel in panels if len(panel.rows)]
    type_estimates = [(panel, estimate_by_question_type(panel)) for panel in panels]
    for name, title in (("accuracy", "Accuracy"), ("evidence", "Evidence reaching the reader")):
        type_cells = (
            _build_type_cell(panel, facet)
            for panel, estimates in type_estimates
            if panel.metric_name == name and estimates["question_type"].nunique() > 1
            for facet in split_by_budget(panel, estimates)
        )
        yield from combine_cells(f"{name}_by_type", f"{title} by question type", type_cells)
    failure_cells = [
        _build_failure_cell(panel, facet)
        for panel in panels
        for facet in split_by_budget(
            panel, outcomes.compute_outcome_proportions(panel.comparable_rows, ["arm"]), has_arm_rows=True
        )
    ]
    if any((frame[outcomes.CORRECT] + frame[outcomes.EVIDENCE_SEEN] < 1).any() for _, frame in failure_cells):
        yield from combine_cells("failures", "Why answers failed", failure_cells)


def _build_type_cell(panel: Panel, facet: Facet) -> tuple[Cell, pd.DataFrame]:
    estimates = facet.estimates.reset_index(drop=True)
    type_indices, question_types = pd.factorize(estimates["question_type"])
    labels = RowLabels([truncate_text(name, _MAX_TYPE_LENGTH) for name in question_types])
    arm_indices, value_label = sorted(estimates["arm"].unique()), panel.metric_name.capitalize()
    y_values = type_indices + 0.8 * ((np.searchsorted(arm_indices, estimates["arm"]) + 0.5) / len(arm_indices) - 0.5)

    def draw_plot(axes: Axes) -> list[Tooltip]:
        labels.draw_labels(axes)
        configure_proportion_axis(axes, value_label, "x")
        for row_index in range(1, len(question_types), 2):
            axes.axhspan(row_index - 0.5, row_index + 0.5, color=GRID_COLOUR, alpha=0.5, linewidth=0, zorder=0)
        for arm_index, arm_estimates in estimates.groupby("arm"):
            arm, arm_y_values = panel.arms[arm_index], y_values[arm_estimates.index]
            axes.hlines(
                arm_y_values,
                arm_estimates["low"],
                arm_estimates["high"],
                color=get_arm_style(arm)["color"],
                linewidth=0.7,
                alpha=0.5,
            )
            is_partial = (arm_estimates["coverage"] < 1).to_numpy()
            draw_points(axes, arm, arm_estimates["value"].to_numpy(), arm_y_values, is_partial)
        names = [panel.arms[arm_index].name for arm_index in estimates["arm"]]
        texts = describe_estimates(estimates, names, map("Type: {}".format, estimates["question_type"]), value_label)
        return build_tooltips(estimates["value"], y_values, texts)

    scored_points = estimates[estimates["answered"] > 0].sort_values("arm")
    legend = [*build_arm_handles(panel, scored_points, has_line=False), *build_coverage_handles(scored_points)]
    note = f"{captions.format_panel_note(panel)} {captions.format_questions_note(panel)}"
    note += f" {captions.format_interval_note(estimates)}"
    if len(scored_points) < len(estimates):
        note += " No point: nothing scored."
    height = max(len(question_types) * max(0.06 * len(arm_indices) + 0.05, labels.row_height), 0.7)
    cell = Cell(
        facet.title,
        draw_plot,
        legend,
        note,
        captions.format_critical_warnings(panel),
        labels.width,
        height,
        panel.family,
    )
    return cell, panel.add_label_columns(facet.export_estimates).rename(columns={"value": panel.metric_name})


def _build_failure_cell(panel: Panel, facet: Facet) -> tuple[Cell, pd.DataFrame]:
    outcome_proportions = facet.estimates
    arms = [panel.arms[arm_index] for arm_index in outcome_proportions["arm"]]
    labels = RowLabels(list(map(panel.get_legend_name, arms)))
    fills: dict[str, dict[str, Any]] = {
        name: {
            "facecolor": colour,
            "hatch": hatch,
            "edgecolor": TEXT_COLOUR if hatch else SECONDARY_COLOUR,
            "linewidth": 0.4,
        }
        for name, (colour, hatch) in _OUTCOME_FILLS.items()
        if outcome_proportions[name].any()
    }

    def draw_plot(axes: Axes) -> list[Tooltip]:
        labels.draw_labels(axes)
        configure_proportion_axis(axes, "Share of questions", "x")
        axes.set_xlim(0, 1.002)
        tooltips = []
        for row_index, proportions in enumerate(outcome_proportions[list(fills)].to_numpy()):
            count_text = captions.format_count(outcome_proportions["asked"].iloc[row_index], "question")
            for name, width, right_edge in zip(fills, proportions, proportions.cumsum(), strict=True):
                if width > 0:
                    axes.add_artist(Rectangle((right_edge - width, row_index - 0.36), width, 0.72, **fills[name]))
                    text = f"{arms[row_index].name}\n{name}: {formatting.format_percent(width)} of {count_text}"
                    tooltips.append(Tooltip(right_edge - width / 2, row_index, text))
        return tooltips

    legend = [Patch(label=name, **fill) for name, fill in fills.items()]
    note = f"{captions.format_panel_note(panel)} {captions.format_questions_note(panel)}"
    height = len(arms) * max(labels.row_height, 0.16)
    cell = Cell(
        facet.title,
        draw_plot,
        legend,
        note,
        captions.format_critical_warnings(panel),
        labels.width,
        height,
        panel.family,
    )
    return cell, panel.add_label_columns(outcome_proportions)
