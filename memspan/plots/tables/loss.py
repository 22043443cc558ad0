"""The comparison of arms on plain text."""

import pandas as pd

from memspan.plots import formatting
from memspan.plots.measures import compute_mean_costs, estimate_by_group
from memspan.plots.metrics import list_metrics
from memspan.plots.results import Panel
from memspan.plots.tables.metrics import format_metric_cells
from memspan.plots.tables.table import Section, format_lengths

LOSS_NOTE = (
    "Bits per byte at the length named; lower is better. Key: on words that only the distant history contains. "
    "Gain: the bits per byte saved against the same model with no memory. Brackets: 95% intervals over streams."
)
_OMITTED_METRIC = "nats_per_token"  # it does not compare across tokenizers


def build_loss_section(panel: Panel) -> Section | None:
    """Return a row for each arm that was asked at `panel.reference_length`."""
    if panel.rows.empty:
        return None
    counts = estimate_by_group(panel.reference_rows, ["arm"])[["arm", "answered", "asked", "overflowed"]]
    frame = counts.assign(length=panel.reference_length).set_index("arm")
    text_frame = pd.DataFrame({"length": format_lengths(panel, frame)}, index=frame.index)
    for metric in list_metrics(panel):
        if metric.name != _OMITTED_METRIC:
            estimates = metric.estimate_values(["arm", "length"]).set_index("arm")
            estimates = estimates[estimates["length"] == panel.reference_length]
            for suffix, column in (("", "value"), ("_low", "low"), ("_high", "high")):
                frame[metric.name + suffix] = estimates[column]
            text_frame[metric.name] = pd.Series(format_metric_cells(metric, estimates), estimates.index, dtype=object)
    frame = frame.join(compute_mean_costs(panel.reference_rows, ["arm"]).set_index("arm"))
    text_frame["working"] = frame["working_bytes"].map(formatting.format_bytes)
    return Section(panel, frame.reset_index(), text_frame.fillna("").reset_index())
