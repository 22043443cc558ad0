"""Scores by length, by question type and by cause of failure."""

import numpy as np
import pandas as pd

from memspan.plots import formatting
from memspan.plots.measures import estimate_by_group
from memspan.plots.outcomes import OUTCOMES, compute_outcome_proportions
from memspan.plots.results import LABEL_COLUMNS, Panel, get_part_kind, select_shared_questions
from memspan.plots.seed_groups import SeedGroup, format_seed_name
from memspan.plots.stats.intervals import ClusterSums, estimate_proportion
from memspan.plots.tables.table import Section, format_cells, format_coverages, format_intervals, format_lengths

CELLS_NOTE = "Brackets: 95% intervals over streams. Parentheses: answers scored, where not all were."
ABSTENTION_LABEL = "abstention"
ABSENT_LABEL = "absent (scored apart)"


def build_length_section(panel: Panel) -> Section | None:
    if panel.rows.empty:
        return None
    estimates = estimate_by_group(panel.rows, ["arm", "length"]).sort_values("length", kind="stable")
    text_frame = pivot_cells(
        estimates.assign(heading=format_lengths(panel, estimates)), ["arm"], "heading", format_cells(estimates)
    )
    estimates = estimates.sort_index().assign(unit=panel.unit)
    return Section(panel, estimates.rename(columns={"value": panel.metric_name}), text_frame)


def build_seed_section(panel: Panel) -> Section | None:
    """Return the score of each training seed of each pooled arm, at each length."""
    groups = {index: arm.model for index, arm in panel.arms.items() if isinstance(arm.model, SeedGroup)}
    rows = panel.rows[panel.rows["arm"].isin(groups)]
    if rows.empty:
        return None
    estimates = estimate_by_group(rows, ["arm", "seed", "length"]).drop(columns="seeds")
    models = {seed: model for group in groups.values() for seed, model in group.members.items()}
    by_length = estimates.sort_values("length", kind="stable")
    text_frame = pivot_cells(
        by_length.assign(heading=format_lengths(panel, by_length)), ["arm", "seed"], "heading", format_cells(by_length)
    )
    text_frame["seed"] = [format_seed_name(models[seed]).removeprefix("seed ") for seed in text_frame["seed"]]
    seed_models = [models[seed] for seed in estimates.pop("seed")]
    estimates.insert(1, "training_seed", [model.detail.get("training_seed") for model in seed_models])
    estimates["seed_model"] = [model.label for model in seed_models]
    return Section(panel, estimates.rename(columns={"value": panel.metric_name}), text_frame)


def estimate_by_question_type(panel: Panel) -> pd.DataFrame:
    """Estimate by `question_type` on `panel.comparable_rows`, with extra rows for unanswerable questions."""
    rows = panel.comparable_rows
    frames = [estimate_by_group(rows, ["arm", "question_type"]).sort_values("question_type", kind="stable")]
    if panel.has_reader:
        absent_rows = panel.all_rows[panel.all_rows["absent"]]
        shared_rows = select_shared_questions(absent_rows)
        rows_by_label = {
            ABSTENTION_LABEL: rows[rows["unanswerable"]],
            ABSENT_LABEL: shared_rows if len(shared_rows) else absent_rows,
        }
        frames += [
            estimate_by_group(group_rows, ["arm"], "score").assign(question_type=label)
            for label, group_rows in rows_by_label.items()
            if len(group_rows)
        ]
    return pd.concat(frames, ignore_index=True)


def build_question_type_section(panel: Panel) -> Section | None:
    estimates = estimate_by_question_type(panel)
    if estimates.empty:
        return None
    text_frame = pivot_cells(estimates, ["arm"], "question_type", format_cells(estimates))
    return Section(panel, estimates.rename(columns={"value": panel.metric_name}), text_frame)


def build_absent_key_section(panel: Panel) -> Section | None:
    absent_rows = panel.all_rows[panel.all_rows["absent"]]
    if absent_rows.empty or not panel.has_reader:
        return None
    estimates = estimate_by_group(absent_rows, ["arm", "length"], "score")
    text_columns = {
        "length": format_lengths(panel, estimates),
        "abstained": format_intervals(estimates),
        "coverage": format_coverages(estimates),
    }
    return Section(panel, estimates.rename(columns={"value": "abstained"}), estimates[["arm"]].assign(**text_columns))


def build_longmemeval_section(panel: Panel) -> Section | None:
    rows, group_columns = panel.rows, ["arm", "length"]
    if get_part_kind(panel.task) != "longmemeval" or not panel.has_reader:
        return None
    overall_estimates = estimate_by_group(rows, group_columns)
    averaged_estimates = overall_estimates.copy()
    averaged_estimates[["value", "low", "high"]] = [
        _estimate_task_average(group_rows) for _, group_rows in rows.groupby(group_columns)
    ]
    type_estimates = estimate_by_group(rows, [*group_columns, "question_type"]).rename(
        columns={"question_type": "metric"}
    )
    frames = [
        overall_estimates.assign(metric="overall"),
        averaged_estimates.assign(metric="task-averaged"),
        estimate_by_group(rows[rows["unanswerable"]], group_columns).assign(metric=ABSTENTION_LABEL),
        type_estimates.sort_values("metric", kind="stable"),
    ]
    estimates = pd.concat([frame for frame in frames if len(frame)], ignore_index=True)
    text_frame = pivot_cells(estimates, group_columns, "metric", format_cells(estimates))
    text_frame["length"] = format_lengths(panel, text_frame)
    text_frame["types averaged"] = (
        (type_estimates["answered"] > 0)
        .groupby([type_estimates[column] for column in group_columns])
        .sum()
        .astype(str)
        .to_numpy()
    )
    estimates = estimates[[*group_columns, "metric", *overall_estimates.columns[len(group_columns) :]]]
    return Section(panel, estimates.rename(columns={"value": "accuracy"}), text_frame)


def _estimate_task_average(rows: pd.DataFrame) -> tuple[float, float, float]:
    """Return the macro average over question types: a mean of answers weighted by inverse type frequency."""
    type_counts = rows.groupby("question_type", observed=True)["value"].transform("count").to_numpy()
    return estimate_proportion(
        ClusterSums.from_values(
            rows["value"].to_numpy(), rows["stream"].to_numpy(), 1 / np.maximum(type_counts, 1), rows["seed"].to_numpy()
        )
    )


def build_failure_section(panel: Panel) -> Section | None:
    if panel.rows.empty:
        return None
    estimates = compute_outcome_proportions(panel.rows, ["arm", "length"])
    text_columns = {"length": format_lengths(panel, estimates), "asked": estimates["asked"].map("{:,}".format)}
    text_columns |= {name: estimates[name].map(formatting.format_percent) for name in OUTCOMES if estimates[name].any()}
    return Section(panel, estimates, estimates[["arm"]].assign(**text_columns))


def pivot_cells(
    estimates: pd.DataFrame, index_columns: list[str], header_column: str, texts: list[str]
) -> pd.DataFrame:
    """Pivot `texts` to a column for each value of `header_column`, in order of first appearance."""
    wide_frame = estimates.assign(text=texts).pivot_table("text", index_columns, header_column, aggfunc="first")
    wide_frame = wide_frame[list(dict.fromkeys(estimates[header_column]))].fillna("")
    # Question types come from user data, so they can collide with the label columns.
    reserved_columns = (*LABEL_COLUMNS, "length", *index_columns)
    return wide_frame.set_axis(
        [f"{name} (type)" if name in reserved_columns else name for name in wide_frame], axis=1
    ).reset_index()
