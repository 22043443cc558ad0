"""The text that the page shows for a plotted point on hover or focus."""

from collections.abc import Iterable
from typing import NamedTuple

import pandas as pd

from memspan.plots import formatting
from memspan.plots.figures.captions import format_count
from memspan.plots.tables.table import IntervalFormatter, format_intervals


class Tooltip(NamedTuple):
    x: float
    y: float
    text: str


def describe_estimates(
    estimates: pd.DataFrame,
    names: Iterable[str],
    x_texts: Iterable[str],
    value_label: str,
    format_interval: IntervalFormatter = formatting.format_percent_interval,
) -> list[str]:
    """Return the tooltip text of each row of `estimates`: its arm, x, value, interval and counts."""
    return [
        f"{name}\n{x_text}\n{value_label}: {interval}\n{row.answered:,} of {format_count(row.asked, 'answer')} scored, "
        + format_count(row.streams, "stream")
        for name, x_text, interval, row in zip(
            names, x_texts, format_intervals(estimates, format_interval), estimates.itertuples(), strict=True
        )
    ]


def build_tooltips(x_values: Iterable[float], y_values: Iterable[float], texts: Iterable[str]) -> list[Tooltip]:
    return list(map(Tooltip, x_values, y_values, texts, strict=True))
