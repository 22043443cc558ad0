"""The comparison table: effective span, accuracy, memory and cost of every arm."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import pandas as pd

from memspan.plots import formatting
from memspan.plots.measures import compute_mean_costs, estimate_by_group
from memspan.plots.results import Panel
from memspan.plots.stats.intervals import ClusterSums
from memspan.plots.stats.span import RETENTION_RATIO, ScoredLength, Span, estimate_effective_span
from memspan.plots.tables.table import (
    Section,
    format_cells,
    format_coverages,
    format_intervals,
    format_lengths,
)

_MONEY_COLUMN = "cost (write + read)"


def format_comparison_note(threshold: float | None) -> str:
    rule = f"keeps {RETENTION_RATIO:.0%} of its shortest history's score above chance"
    if threshold is not None:
        rule = f"scores at least {100 * threshold:g}%"
    return (
        "Scores and costs are those at the length named. Brackets: 95% intervals over streams. "
        "Coverage: the share of questions that got a score. "
        f"Span: the longest tested length up to which the arm {rule}. "
        "Working: the bytes of the model's state while it answers. Stored: the bytes kept between questions. "
        "Other costs are those of writing the history and of reading one answer."
    )


def build_comparison_section(panel: Panel, threshold: float | None) -> Section | None:
    """Return a row for each arm. Its scores and costs are all at `panel.reference_length`."""
    rows = panel.rows
    if rows.empty:
        return None
    overall_estimates = estimate_by_group(rows, ["arm"])
    arm_indices = overall_estimates["arm"]
    estimates = _estimate_for_arms(panel.reference_rows, arm_indices)
    estimates.insert(1, "length", panel.reference_length)
    length_bounds = rows.groupby("arm")["length"].agg(shortest="min", longest="max")
    length_bounds["overflow_from"] = rows["length"][rows["overflow"]].groupby(rows["arm"]).min()
    spans = {arm: _estimate_arm_span(panel, arm, group_rows, threshold) for arm, group_rows in rows.groupby("arm")}
    span_columns = pd.DataFrame(map(asdict, spans.values()), index=list(spans)).add_prefix("span_")
    estimates = estimates.join(length_bounds, on="arm").assign(unit=panel.unit)
    estimates = estimates.join(span_columns.rename(columns={"span_value": "span"}), on="arm")
    estimates = estimates.merge(compute_mean_costs(panel.reference_rows, ["arm"]), how="left", on="arm")
    estimates = estimates.join(_prefix_score_columns(overall_estimates, "overall", panel))
    text_columns = {
        "arm": arm_indices,
        "length": format_lengths(panel, estimates),
        panel.metric_name: format_intervals(estimates),
        "coverage": format_coverages(estimates),
    }
    if 0 < len(panel.shared_reference_rows) < len(panel.reference_rows):
        shared_estimates = _estimate_for_arms(panel.shared_reference_rows, arm_indices)
        text_columns["on shared questions"] = format_cells(shared_estimates)
        estimates = estimates.join(_prefix_score_columns(shared_estimates, "shared", panel))
    if estimates["overflow_from"].notna().any():
        text_columns["overflow"] = [_format_overflow(row, panel.unit) for row in estimates.itertuples()]
    text_columns["span"] = [_format_span(spans[arm], length_bounds["shortest"][arm], panel.unit) for arm in arm_indices]
    text_columns |= _format_cost_columns(estimates)
    return Section(panel, estimates.rename(columns={"value": panel.metric_name}), pd.DataFrame(text_columns))


def _estimate_for_arms(rows: pd.DataFrame, arm_indices: pd.Series) -> pd.DataFrame:
    """Return an estimate for each of `arm_indices`. The counts are 0 for an arm without `rows`."""
    estimates = arm_indices.to_frame().merge(estimate_by_group(rows, ["arm"]), how="left", on="arm")
    count_columns = ["answered", "asked", "overflowed", "streams", "seeds"]
    return estimates.fillna(dict.fromkeys(count_columns, 0)).astype(dict.fromkeys(count_columns, int))


def _prefix_score_columns(estimates: pd.DataFrame, prefix: str, panel: Panel) -> pd.DataFrame:
    scores = estimates[["value", "low", "high", "coverage"]]
    return scores.rename(columns={"value": panel.metric_name}).add_prefix(f"{prefix}_")


def _format_overflow(row: Any, unit: str) -> str:
    """Format the overflow count at the row's length if it is partial, and the shortest length that overflowed."""
    texts = [f"{row.overflowed:,} of {row.asked:,}"] if 0 < row.overflowed < row.asked else []
    if row.overflow_from > 0:
        texts.append(f"from {formatting.format_length(row.overflow_from, unit)}")
    return ", ".join(texts)


def _format_cost_columns(costs: pd.DataFrame) -> dict[str, Any]:
    columns = {}
    if costs["working_bytes"].notna().any():
        columns["working"] = costs["working_bytes"].map(formatting.format_bytes)
    columns["stored"] = costs["memory_bytes"].map(formatting.format_bytes)
    columns["seconds (write + read)"] = _format_cost_pairs(costs[["write_seconds", "read_seconds"]])
    columns["tokens (write + read)"] = _format_cost_pairs(costs[["write_tokens", "read_tokens"]])
    if costs["total_cost_usd"].notna().any():
        columns[_MONEY_COLUMN] = _format_cost_pairs(costs[["write_cost_usd", "cost_usd"]], formatting.format_usd)
    if costs["cost_version"].nunique() > 1:
        columns["cost version"] = costs["cost_version"].map(formatting.format_number)
    return columns


def _estimate_arm_span(panel: Panel, arm_index: int, rows: pd.DataFrame, threshold: float | None) -> Span:
    if panel.arms[arm_index].kind == "none":
        return Span(note="no memory")
    if not rows["length"].any():
        return Span(note="overflow" if rows["overflow"].all() else "one length")
    scored_lengths = []
    for length, group_rows in rows[rows["length"] > 0].groupby("length"):
        scores = ClusterSums.from_values(
            group_rows["value"].mask(group_rows["overflow"], 0).to_numpy(),
            group_rows["stream"].to_numpy(),
            seed_ids=group_rows["seed"].to_numpy(),
        )
        chance = group_rows["chance"].fillna(0).mean() if panel.has_reader else 0.0
        if scores.cluster_count:
            scored_lengths.append(ScoredLength(length, scores, chance, bool(group_rows["overflow"].all())))
    return estimate_effective_span(scored_lengths, threshold)


def _format_span(span: Span, min_length: int, unit: str) -> str:
    if math.isnan(span.value):
        return span.note

    def format_bound(length: float) -> str:
        return formatting.format_size(length) if length else f"<{formatting.format_size(min_length)}"

    value = ("≥" if span.at_least else "") + format_bound(span.value) + ("" if unit == "tokens" else f" {unit}")
    return f"{value} [{format_bound(span.low)}, {'∞' if math.isinf(span.high) else format_bound(span.high)}]"


def _format_cost_pairs(costs: pd.DataFrame, format_cost: Callable[[float], str] = formatting.format_cost) -> pd.Series:
    """Format the two columns of `costs`, those of writing and of reading."""
    texts = [" + ".join(map(format_cost, pair)) for pair in costs.to_numpy(float)]
    return pd.Series(texts, costs.index).mask(costs.isna().all(axis=1), formatting.MISSING_TEXT)
