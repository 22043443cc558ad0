"""Heat maps of the depth of the evidence in its history: against length, or against memory if there is one length."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from memspan.plots import formatting
from memspan.plots.figures import captions
from memspan.plots.figures.chart import PAGE_WIDTH, Cell, Chart
from memspan.plots.figures.facets import Facet, split_by_budget
from memspan.plots.figures.style import TEXT_COLOUR
from memspan.plots.figures.text import RowLabels
from memspan.plots.figures.tooltips import Tooltip, build_tooltips, describe_estimates
from memspan.plots.measures import estimate_by_group
from memspan.plots.results import CONTROLS, Panel, ReportArm

_DEPTH_BIN_COUNT = 5
_MAX_LABELLED_LENGTHS = 7  # with more lengths, a cell is too narrow for its label
_MAX_NARROW_LENGTHS = 4  # two heat maps of this many lengths fit one column
_COLOUR_MAP = colormaps["viridis"]  # monotonic in lightness, so it is legible in greyscale
_DEPTH_LABEL = "Depth of the evidence"


def build_depth_charts(panels: Sequence[Panel]) -> Iterator[Chart]:
    for name, title in (("accuracy", "Accuracy"), ("evidence", "Evidence reaching the reader")):
        cells, tables, length_counts = [], [], []
        for panel in (panel for panel in panels if panel.metric_name == name):
            memory_arms = [arm_index for arm_index, arm in panel.arms.items() if arm.kind not in CONTROLS]
            rows = panel.rows[panel.rows["evidence_age"].notna() & panel.rows["arm"].isin(memory_arms)]
            depth = 1 - rows["evidence_age"] / rows["history_tokens"].clip(lower=1)
            rows = rows.assign(depth_bin=np.floor(depth * _DEPTH_BIN_COUNT).clip(0, _DEPTH_BIN_COUNT - 1).astype(int))
            if rows["depth_bin"].nunique() < 2:
                continue
            estimates = estimate_by_group(rows, ["arm", "length", "depth_bin"])
            cells += _build_cells(panel, estimates)
            length_counts.append(estimates["length"].nunique())
            depth_bins = estimates["depth_bin"]
            export_frame = estimates.assign(
                depth_from=depth_bins / _DEPTH_BIN_COUNT, depth_to=(depth_bins + 1) / _DEPTH_BIN_COUNT
            )
            tables.append(
                panel.add_label_columns(export_frame).rename(columns={"value": name}).drop(columns="depth_bin")
            )
        if cells:
            chart = Chart(f"{name}_by_depth", f"{title} by depth", pd.concat(tables, ignore_index=True), cells)
            if min(length_counts) > 1:  # there are no row labels, so the cells can be narrow
                chart.cell_width = PAGE_WIDTH / 3
                chart.min_cell_width = 1.6 if max(length_counts) <= _MAX_NARROW_LENGTHS else 2.2
            yield chart


def _build_cells(panel: Panel, estimates: pd.DataFrame) -> list[Cell]:
    lengths, note = sorted(estimates["length"].unique()), _format_note(panel, estimates)
    if len(lengths) == 1:
        facets = split_by_budget(panel, estimates, captions.format_checkpoint_title(panel, lengths[0]), True)
        return [_build_memory_cell(panel, facet, note) for facet in facets]
    return [
        _build_length_cell(panel, arms, estimates[estimates["arm"] == arms[0].index], lengths, note)
        for arms in _group_equal_arms(panel, estimates)
    ]


def _group_equal_arms(panel: Panel, estimates: pd.DataFrame) -> list[list[ReportArm]]:
    """Group the budgets of one memory whose heat maps are identical, as those of a fixed state are."""
    groups: dict[tuple[int, bytes], list[ReportArm]] = {}
    for arm_index, arm_estimates in estimates.groupby("arm"):
        arm = panel.arms[arm_index]
        groups.setdefault((arm.memory_index, arm_estimates.drop(columns="arm").to_numpy(float).tobytes()), []).append(
            arm
        )
    return list(groups.values())


def _build_length_cell(
    panel: Panel, arms: list[ReportArm], estimates: pd.DataFrame, lengths: list[int], note: str
) -> Cell:
    show_values = len(lengths) <= _MAX_LABELLED_LENGTHS

    def draw_plot(axes: Axes) -> list[Tooltip]:
        ticks = range(0, len(lengths), -(-len(lengths) // 5))
        axes.set_xticks(ticks, [formatting.format_length(lengths[index], "tokens") for index in ticks], size=6.5)
        axes.set_yticks([-0.5, _DEPTH_BIN_COUNT - 0.5], ["oldest", "newest"], size=6.5, rotation=90)
        for label, alignment in zip(axes.get_yticklabels(), ("top", "bottom"), strict=True):
            label.set_verticalalignment(alignment)  # type: ignore[arg-type]
        axes.set_xlabel(f"History length ({panel.unit})", size=7)
        axes.set_ylabel(_DEPTH_LABEL, size=7)
        tiles = estimates.assign(row=estimates["depth_bin"], column=np.searchsorted(lengths, estimates["length"]))
        return _draw_heat_map(axes, panel, tiles, (_DEPTH_BIN_COUNT, len(lengths)), show_values)

    legend_values = () if show_values else (0.0, 0.5, 1.0)
    legend = [Patch(color=_COLOUR_MAP(value), label=formatting.format_percent(value)) for value in legend_values]
    title = f"{captions.format_arm_list(panel, [arm.index for arm in arms])}\n{panel.title}"
    warning = captions.format_critical_warnings(panel, arms[0])
    return Cell(title, draw_plot, legend, note, warning, 0.38, 1.15, panel.title)


def _build_memory_cell(panel: Panel, facet: Facet, note: str) -> Cell:
    row_indices, arm_indices = pd.factorize(facet.estimates["arm"])
    labels = RowLabels([panel.get_legend_name(panel.arms[arm_index]) for arm_index in arm_indices])

    def draw_plot(axes: Axes) -> list[Tooltip]:
        labels.draw_labels(axes)
        axes.set_xticks([0, _DEPTH_BIN_COUNT - 1], ["oldest", "newest"])
        axes.set_xlabel(_DEPTH_LABEL)
        tiles = facet.estimates.assign(row=row_indices, column=facet.estimates["depth_bin"])
        return _draw_heat_map(axes, panel, tiles, (len(arm_indices), _DEPTH_BIN_COUNT), show_values=True)

    warning = captions.format_critical_warnings(panel)
    return Cell(facet.title, draw_plot, (), note, warning, labels.width, labels.total_height, panel.title)


def _draw_heat_map(
    axes: Axes, panel: Panel, tiles: pd.DataFrame, shape: tuple[int, int], show_values: bool
) -> list[Tooltip]:
    """Draw `tiles`, which are estimates with a `row` and a `column`."""
    grid = np.full(shape, np.nan)
    grid[tiles["row"], tiles["column"]] = tiles["value"]
    y_edges, x_edges = (np.arange(count + 1) - 0.5 for count in shape)
    axes.pcolormesh(x_edges, y_edges, grid, cmap=_COLOUR_MAP, vmin=0, vmax=1, ec="white", lw=0.4)
    axes.set(xlim=x_edges[[0, -1]], ylim=y_edges[[-1, 0]])
    if len(overflow_tiles := tiles[_is_overflow(tiles)]):
        axes.plot(overflow_tiles["column"], overflow_tiles["row"], "x", color=TEXT_COLOUR, ms=3.5, mew=0.8)
    for tile in tiles[tiles["answered"] > 0].to_dict("records"):
        if text := (f"{100 * tile['value']:.0f}" if show_values else "") + "*" * (tile["coverage"] < 1):
            colour = "white" if tile["value"] < 0.55 else TEXT_COLOUR
            axes.text(tile["column"], tile["row"] + 0.03, text, color=colour, size=6, ha="center", va="center")
    x_texts = [
        f"Depth {depth_bin / _DEPTH_BIN_COUNT:.0%} to {(depth_bin + 1) / _DEPTH_BIN_COUNT:.0%}, "
        + formatting.format_checkpoint(length, panel.unit)
        for depth_bin, length in tiles[["depth_bin", "length"]].to_numpy()
    ]
    names = [panel.arms[arm_index].name for arm_index in tiles["arm"]]
    texts = describe_estimates(tiles, names, x_texts, panel.metric_name.capitalize())
    return build_tooltips(tiles["column"], tiles["row"], texts)


def _is_overflow(estimates: pd.DataFrame) -> pd.Series:
    return (estimates["answered"] == 0) & (estimates["overflowed"] > 0)


def _format_note(panel: Panel, estimates: pd.DataFrame) -> str:
    scored_counts = estimates["answered"][estimates["answered"] > 0]
    notes = [
        captions.format_panel_note(panel),
        f"{panel.metric_name.capitalize()} (%), {captions.format_count_range(scored_counts, 'answer')} a cell."
        if len(scored_counts)
        else "",
        "Cross: overflow." if _is_overflow(estimates).any() else "",
        "*: partly scored." if estimates["coverage"].between(0, 1, inclusive="neither").any() else "",
    ]
    return " ".join(filter(None, notes))
