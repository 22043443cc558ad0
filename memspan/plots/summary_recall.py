"""Measures what a running summary recalls beyond the recent text that it keeps verbatim."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from memspan.plots.results import Panel, ReportArm
from memspan.plots.stats.intervals import ALPHA
from memspan.plots.stats.span import MIN_MARGIN_OVER_CHANCE

_MAX_TOKEN_RATIO = 2  # an upper bound on the reference tokens in one model token
_MIN_ANSWER_COUNT = 5  # with fewer, a perfect score on yes-or-no questions is not significant


class SummaryRecall(NamedTuple):
    """The scores on questions whose evidence is older than the verbatim text."""

    answer_count: int
    accuracy: float
    baseline: float
    baseline_name: str  # "chance" or "none", whichever scores higher on those questions

    @property
    def exceeds_baseline(self) -> bool:
        """Apply a one-sided binomial test. It ignores clustering, so few streams alone do not fail a summary."""
        from scipy.special import bdtrc  # a slow import

        p_value = bdtrc(round(self.accuracy * self.answer_count) - 1, self.answer_count, self.baseline)
        return p_value <= ALPHA and self.accuracy > self.baseline + MIN_MARGIN_OVER_CHANCE * (1 - self.baseline)


def measure_summary_recall(panel: Panel, arm: ReportArm) -> SummaryRecall | None:
    """Return None unless `arm` is a summary with enough scored questions about text older than its verbatim part."""
    if arm.kind != "summarise" or not panel.has_reader:
        return None
    rows = panel.rows[(panel.rows["arm"] == arm.index) & panel.rows["value"].notna()]
    rows = rows[rows["evidence_age"] > _get_max_verbatim_ages(rows, arm)]
    if len(rows) < _MIN_ANSWER_COUNT:
        return None
    baselines = {"chance": rows["chance"].fillna(0).mean()}
    if control_arm := panel.get_control_arm("none", arm):
        is_control = (panel.rows["arm"] == control_arm.index) & panel.rows["question"].isin(rows["question"])
        baselines["none"] = np.nan_to_num(panel.rows["value"][is_control].mean())
    baseline_name = max(baselines, key=baselines.__getitem__)
    return SummaryRecall(len(rows), rows["value"].mean(), baselines[baseline_name], baseline_name)


def _get_max_verbatim_ages(rows: pd.DataFrame, arm: ReportArm) -> pd.Series:
    """Return an upper bound on the age of verbatim text at each row's checkpoint.

    That text is the newest, so it ends before the youngest evidence that the reader did not see. It is also within
    the prompt, and within the `recent` option, whose default is twice `budget` unless a memory budget sets it.
    """
    options = arm.strategy.detail.get("options") or {}
    default_recent_tokens = None if arm.memory_budget else 2 * (options.get("budget") or 0)
    max_prompt_tokens = _MAX_TOKEN_RATIO * rows["prompt_tokens"].where(rows["prompt_tokens"] > 0)
    recent_tokens = np.fmin(max_prompt_tokens, options.get("recent") or default_recent_tokens or np.inf)
    unseen_ages = rows["evidence_age"].mask(rows["evidence_seen"] == 1)
    return np.fmin(unseen_ages.groupby([rows["stream"], rows["length"]]).transform("min"), recent_tokens)
