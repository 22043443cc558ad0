"""Accuracy, evidence, log-likelihood and named metrics against length, age and facts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from memspan.plots import formatting
from memspan.plots.figures import captions
from memspan.plots.figures.axes import configure_proportion_axis, configure_size_axis
from memspan.plots.figures.bars import build_bar_cell
from memspan.plots.figures.chart import Cell, Chart
from memspan.plots.figures.facets import Facet, split_by_budget
from memspan.plots.figures.fonts import escape_missing_glyphs
from memspan.plots.figures.lines import build_arm_handles, build_coverage_handles, compute_plot_height, draw_curves
from memspan.plots.figures.style import CHANCE_STYLE, MIN_DRAWN_CHANCE, SECONDARY_COLOUR
from memspan.plots.figures.text import measure_text_width
from memspan.plots.figures.tooltips import Tooltip, describe_estimates
from memspan.plots.figures.x_axes import (
    AGE_AXIS,
    FACTS_AXIS,
    LENGTH_AXIS,
    MENTION_AGE_AXIS,
    MODEL_WINDOW,
    TRAINING_LIMIT,
    TRUNCATE_WINDOW,
    XAxis,
)
from memspan.plots.measures import estimate_by_group
from memspan.plots.metrics import list_metrics
from memspan.plots.results import CONTROLS, Panel
from memspan.plots.stats.intervals import estimate_mean, estimate_proportion

_LIMIT_DASHES = {TRUNCATE_WINDOW: (4, 2), MODEL_WINDOW: (8, 1.5, 1, 1.5), TRAINING_LIMIT: (1, 1.5)}
_Y_LABEL_SIZE = 7.5
_LOSS_CURVE = "loss"
_GAIN_LABEL = "Log-likelihood gain over none (nats)"
_LOSS_LABELS = {
    "bits_per_byte": "Loss (bits per byte)",
    "nats_per_token": "Loss (nats per own token)",
    "key_bits_per_byte": "Loss on key words (bits per byte)",
    "gain": "Gain over none (bits per byte)",
    "key_gain": "Gain on key words (bits per byte)",
}


@dataclass(frozen=True)
class _Series:
    """The data of one panel's plot. The plotted quantity is `rows["value"]`."""

    rows: pd.DataFrame
    label: str
    is_proportion: bool = True
    has_chance: bool = False
    metric_name: str | None = None
    is_auxiliary: bool = False  # not plotted if it has a single point


def _iter_accuracy_series(panel: Panel) -> Iterator[_Series]:
    if panel.has_reader:
        yield _Series(panel.rows, "Accuracy", has_chance=True)


def _iter_evidence_series(panel: Panel) -> Iterator[_Series]:
    # A control's evidence is constant, so plot it only together with a non-control arm.
    arms = panel.evidence_rows["arm"].unique()
    if not panel.has_reader or any(panel.arms[arm].kind not in CONTROLS for arm in arms):
        yield _Series(panel.evidence_rows, "Evidence reached the reader", is_auxiliary=panel.has_reader)


def _iter_loglik_series(panel: Panel) -> Iterator[_Series]:
    """Yield gains for models that have a `none` arm and raw values for the rest, since their scales differ."""
    rows = panel.rows
    scored_arms = set(rows["arm"][rows["gold_loglik"].notna()].unique())
    controls = {arm_index: panel.get_control_arm("none", panel.arms[arm_index]) for arm_index in scored_arms}
    baselines = {
        arm_index: control.index
        for arm_index, control in controls.items()
        if control and control.index in scored_arms and control.index != arm_index
    }
    if baselines:
        baseline_rows = rows.loc[rows["arm"].isin(baselines.values()), ["arm", "seed", "question", "gold_loglik"]]
        baseline_rows.columns = ["baseline", "seed", "question", "baseline_loglik"]
        arm_rows = rows[rows["arm"].isin(baselines)]
        paired_rows = arm_rows.assign(baseline=arm_rows["arm"].map(baselines)).merge(
            baseline_rows, "left", ["baseline", "seed", "question"]
        )
        yield _Series(
            paired_rows.assign(value=paired_rows["gold_loglik"] - paired_rows["baseline_loglik"]),
            _GAIN_LABEL,
            is_proportion=False,
        )
    if unpaired_arms := scored_arms - {*baselines, *baselines.values()}:
        arm_rows = rows[rows["arm"].isin(unpaired_arms)]
        yield _Series(
            arm_rows.assign(value=arm_rows["gold_loglik"]),
            "Gold log-likelihood (nats)",
            is_proportion=False,
            is_auxiliary=True,
        )


def _iter_metric_series(panel: Panel) -> Iterator[_Series]:
    labels = _LOSS_LABELS if panel.measures_loss else {}
    for metric in list_metrics(panel):
        yield _Series(metric.rows, labels.get(metric.name, metric.name), metric.is_proportion, metric_name=metric.name)


_CURVES: Sequence[tuple[str, str, Callable[[Panel], Iterator[_Series]], Sequence[XAxis]]] = (
    ("accuracy", "Accuracy", _iter_accuracy_series, (LENGTH_AXIS, AGE_AXIS, MENTION_AGE_AXIS, FACTS_AXIS)),
    ("evidence", "Evidence reaching the reader", _iter_evidence_series, (LENGTH_AXIS,)),
    ("loglik", "Log-likelihood of the gold answer", _iter_loglik_series, (LENGTH_AXIS, AGE_AXIS)),
    ("metrics", "Named metrics", _iter_metric_series, (LENGTH_AXIS,)),
    (_LOSS_CURVE, "Loss on plain text", _iter_metric_series, (LENGTH_AXIS,)),
)


def build_curve_charts(panels: Sequence[Panel]) -> Iterator[Chart]:
    for name, title, iter_series, x_axes in _CURVES:
        curve_panels = [panel for panel in panels if panel.measures_loss == (name == _LOSS_CURVE)]
        panel_series = [(panel, series) for panel in curve_panels for series in iter_series(panel)]
        for x_axis in x_axes:
            cells, tables, has_curves = [], [], False
            for panel, series in panel_series:
                rows = x_axis.assign_bins(panel, series.rows)
                is_curve = rows["group"].nunique() > 1
                has_bars = x_axis is LENGTH_AXIS and rows["arm"].nunique() > series.is_auxiliary
                if not is_curve and not has_bars:
                    continue
                estimates = estimate_by_group(
                    rows, ["arm", "group", "x"], "value", estimate_proportion if series.is_proportion else estimate_mean
                )
                if series.has_chance:
                    chance = rows["chance"].fillna(0).groupby(rows["group"]).mean()
                    estimates["chance"] = estimates["group"].map(chance)
                cells += _build_cells(panel, series, x_axis, estimates, is_curve)
                has_curves |= is_curve
                export_frame = panel.add_label_columns(x_axis.rename_for_export(rows, estimates))
                tables.append(_name_value_column(export_frame, series, name))
            if cells:
                chart_title = f"{title} against {x_axis.title}" if has_curves else f"{title} of each memory"
                yield Chart(f"{name}_by_{x_axis.name}", chart_title, pd.concat(tables, ignore_index=True), cells)


def _build_cells(panel: Panel, series: _Series, x_axis: XAxis, estimates: pd.DataFrame, is_curve: bool) -> list[Cell]:
    names = [panel.arms[arm_index].name for arm_index in estimates["arm"]]
    format_interval = formatting.format_percent_interval if series.is_proportion else formatting.format_mean_interval
    x_texts = [x_axis.describe_bin(panel, *values) for values in estimates[["group", "x"]].to_numpy()]
    estimates = estimates.assign(tooltip=describe_estimates(estimates, names, x_texts, series.label, format_interval))
    note = f"{captions.format_panel_note(panel)} {captions.format_interval_note(estimates)}"
    note += " Arms were not all asked the same questions." if panel.has_unshared_questions else ""
    if is_curve:
        facets = split_by_budget(panel, estimates)
        return [_build_curve_cell(panel, series, x_axis, facet, note, len(facets)) for facet in facets]
    title = captions.format_checkpoint_title(panel, estimates["group"].iloc[0])
    facets = split_by_budget(panel, estimates, title, has_arm_rows=True)
    return [build_bar_cell(panel, facet, series.label, series.is_proportion, note) for facet in facets]


def _name_value_column(export_frame: pd.DataFrame, series: _Series, curve_name: str) -> pd.DataFrame:
    if series.metric_name is not None:
        return export_frame.assign(metric=series.metric_name)
    export_frame = export_frame.rename(columns={"value": curve_name})
    return export_frame if series.is_proportion else export_frame.assign(measure=series.label)


def _build_curve_cell(panel: Panel, series: _Series, x_axis: XAxis, facet: Facet, note: str, facet_count: int) -> Cell:
    estimates = facet.estimates
    if x_axis.is_age:
        # Clip points away from their bin's edges, so that dodging moves none across a window limit.
        upper_edges = estimates["group"]
        lower_bounds = (upper_edges * 2**-0.75).where(upper_edges > upper_edges.min())
        estimates = estimates.assign(x=estimates["x"].clip(lower_bounds, upper_edges * 2**-0.25))
    x_values, y_label = estimates["x"], escape_missing_glyphs(series.label)
    # Omit limits far outside the tested range, which would compress the curves.
    limits: list[tuple[float, dict[str, Any]]] = [
        (
            limit.position,
            {"label": limit.label, "color": SECONDARY_COLOUR, "lw": 0.7, "ls": (0, _LIMIT_DASHES[limit.kind])},
        )
        for limit in x_axis.get_limits(panel)
        if x_values.min() / 2.1 <= limit.position <= x_values.max() * 2.1
    ]
    chance = estimates.groupby("x")["chance"].first() if series.has_chance else pd.Series(dtype=float)
    has_chance = (chance >= MIN_DRAWN_CHANCE).any()

    def draw_plot(axes: Axes) -> list[Tooltip]:
        log2_width = configure_size_axis(axes, x_axis.label, x_values, [limit_position for limit_position, _ in limits])
        if series.is_proportion:
            configure_proportion_axis(axes, y_label)
        else:
            axes.set_ylabel(y_label)
            axes.locator_params(axis="y", nbins=5)
            axes.grid(axis="y")
            if series.label in (_GAIN_LABEL, _LOSS_LABELS["gain"], _LOSS_LABELS["key_gain"]):
                axes.axhline(0, color=SECONDARY_COLOUR, linewidth=0.6)
        if has_chance:
            x_min, x_max = axes.get_xlim()
            axes.plot([x_min, *chance.index, x_max], [chance.iloc[0], *chance, chance.iloc[-1]], **CHANCE_STYLE)
        for limit_position, style in limits:
            axes.axvline(limit_position, zorder=1, **style)
        return draw_curves(axes, panel, estimates, log2_width)

    legend = [*build_arm_handles(panel, estimates), *build_coverage_handles(estimates)]
    legend += [Line2D([], [], label="chance", **CHANCE_STYLE)] if has_chance else []
    legend += [Line2D([], [], **style) for _, style in limits]
    left_margin = 0.55 if series.is_proportion else 0.66
    # The axes must be as high as the y-axis label is long.
    height = max(compute_plot_height(estimates, facet_count), measure_text_width(y_label, _Y_LABEL_SIZE))
    warning = captions.format_critical_warnings(panel)
    return Cell(facet.title, draw_plot, legend, note, warning, left_margin, height, panel.legend_group)
