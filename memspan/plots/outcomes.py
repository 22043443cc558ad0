"""Classifies each answer's outcome, attributing a failure to the memory, the reader or the run."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from memspan.events import EvidenceLoss
from memspan.plots.results import Panel

CORRECT = "correct"
NOT_RECALLED = EvidenceLoss.NOT_RECALLED.value
EVIDENCE_LOSSES = tuple(loss.value for loss in EvidenceLoss)
MISREAD = "seen but misread"
WRONG_UNDER_ORACLE = "also wrong under oracle"
CORRECT_ONLY_UNDER_ORACLE = "right only under oracle"
NOT_ABSTAINED = "did not abstain"
UNKNOWN_CAUSE = "wrong, cause unknown"
LOOP_COLLAPSED = "loop collapsed"
EVIDENCE_SEEN = "evidence seen"  # the success outcome of a run with no reader
SCORED = "scored"  # the outcome of a loss
OUTCOMES = (
    *(CORRECT, EVIDENCE_SEEN, *EVIDENCE_LOSSES, CORRECT_ONLY_UNDER_ORACLE, MISREAD, WRONG_UNDER_ORACLE),
    *(NOT_ABSTAINED, UNKNOWN_CAUSE),
    *("overflow", "error", "unjudged", LOOP_COLLAPSED),
)


def classify_outcomes(panel: Panel) -> pd.Categorical:
    """Return the outcome of each row of `panel.all_rows`. The first matching rule applies."""
    rows = panel.all_rows
    rules = {"overflow": rows["overflow"], "error": rows["status"] == "error", LOOP_COLLAPSED: rows["loop_collapsed"]}
    loss_rules = {loss: rows["evidence_loss"] == loss for loss in EVIDENCE_LOSSES}
    loss_rules[NOT_RECALLED] |= rows["evidence_seen"] == 0  # the last rule; before store format 4 no cause is stored
    if panel.measures_loss:
        rules |= {"unjudged": rows["status"] == "unjudged", SCORED: rows["status"] == "ok"}
    elif panel.has_reader:
        oracle_scores = _get_oracle_scores(panel)
        rules |= {
            "unjudged": rows["status"] == "unjudged",
            CORRECT: rows["score"] >= 1,
            NOT_ABSTAINED: rows["unanswerable"],
            # Precedes the evidence rules: if the oracle scores no higher, no memory could have.
            WRONG_UNDER_ORACLE: oracle_scores <= rows["score"],
            **loss_rules,
            MISREAD: rows["evidence_seen"] == 1,
            # A state cannot be searched for evidence, but the oracle score shows that the evidence suffices.
            CORRECT_ONLY_UNDER_ORACLE: oracle_scores > rows["score"],
        }
    else:
        rules |= {EVIDENCE_SEEN: rows["evidence_seen"] == 1, **loss_rules}
    names = [*OUTCOMES, SCORED]
    default_code = names.index(UNKNOWN_CAUSE if panel.has_reader else "unjudged")
    codes = np.select(list(rules.values()), [names.index(name) for name in rules], default_code)
    return pd.Categorical.from_codes(codes, pd.Index(names))


def compute_outcome_proportions(rows: pd.DataFrame, group_columns: Sequence[str]) -> pd.DataFrame:
    """Return the proportion of each outcome in each group. A fractional score adds that fraction to `CORRECT`."""
    scores = rows["score"].fillna(0)
    groups = [rows[name] for name in group_columns]
    outcome_totals = (1 - scores).groupby([*groups, rows["outcome"]], observed=True).sum().unstack(fill_value=0.0)
    outcome_totals = outcome_totals.set_axis(list(outcome_totals.columns), axis=1).reindex(
        columns=OUTCOMES, fill_value=0.0
    )
    outcome_totals[CORRECT] = scores.groupby(groups).sum()
    question_counts = scores.groupby(groups).size()
    return outcome_totals.div(question_counts, axis=0).assign(asked=question_counts).reset_index()


def _get_oracle_scores(panel: Panel) -> np.ndarray:
    """Return, for each row, the score of the same model's `oracle` arm on the same question, or NaN."""
    arm_indices, scores = (panel.all_rows[name].to_numpy() for name in ("arm", "score"))
    question_indices = panel.all_rows.groupby(["seed", "question"], sort=False).ngroup().to_numpy()
    oracle_scores = np.full(len(arm_indices), np.nan)
    for arm_index, arm in panel.arms.items():
        if oracle_arm := panel.get_control_arm("oracle", arm):
            scores_by_question = np.full(question_indices.max() + 1, np.nan)
            scores_by_question[question_indices[arm_indices == oracle_arm.index]] = scores[
                arm_indices == oracle_arm.index
            ]
            oracle_scores[arm_indices == arm_index] = scores_by_question[question_indices[arm_indices == arm_index]]
    return oracle_scores
