"""Ranks the memories of a panel, overall and at each memory budget, with paired tests against the best."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from memspan.plots.measures import estimate_by_group, select_answered_rows
from memspan.plots.pairs import NOT_SHOWN, add_verdicts, compare_arm_pairs
from memspan.plots.results import Panel

BEST, WORSE, OVERFLOW, OVER_BUDGET = "best", "worse", "overflow", "over budget"
_MIN_RELATIVE_COVERAGE = 0.5  # below this share of the best coverage, an arm's few scores could rank it by chance
_TEST_COLUMNS = ["difference", "difference_low", "difference_high", "p", "p_adjusted", "verdict"]


class Ranking:
    """The memories of `panel` at its `reference_length`. Each ranking is best first, and may have no rows."""

    def __init__(self, panel: Panel) -> None:
        self._panel = panel

    @cached_property
    def scored_rows(self) -> pd.DataFrame:
        """An overflow is wrong here. Otherwise an arm would be ranked on the shorter histories alone."""
        rows = self._panel.comparable_reference_rows
        return rows.assign(value=rows["value"].mask(rows["overflow"], 0))

    def rank_overall(self) -> pd.DataFrame:
        """Return a row for each memory, whatever its size."""
        return self._rank_within([math.inf]).drop(columns="budget", errors="ignore")

    @cached_property
    def by_budget(self) -> pd.DataFrame:
        """A row for each `budget` and memory."""
        return self._rank_within(self._panel.memory_budgets)

    def _rank_within(self, budgets: Sequence[float]) -> pd.DataFrame:
        if not budgets or self._panel.rows.empty or self._memory_rows.empty:
            return pd.DataFrame()
        rankings = [_rank_at_budget(self._candidates, self._pairs, budget) for budget in budgets]
        internal_columns = ["memory_index", "own_budget", "canonical_arm", "is_invalid"]
        return pd.concat(rankings, ignore_index=True).drop(columns=internal_columns)

    @cached_property
    def _memory_rows(self) -> pd.DataFrame:
        """The oracle is told where the evidence is, so it is not a memory that a user could choose."""
        arm_indices = [index for index, arm in self._panel.arms.items() if arm.kind != "oracle"]
        return self.scored_rows[self.scored_rows["arm"].isin(arm_indices)]

    @cached_property
    def _candidates(self) -> pd.DataFrame:
        return _build_candidates(self._panel, self._memory_rows)

    @cached_property
    def _pairs(self) -> pd.DataFrame:
        pairs = compare_arm_pairs(self._memory_rows[self._memory_rows["arm"].isin(self._candidates["canonical_arm"])])
        memory_indices = self._candidates.set_index("arm")["memory_index"]
        return pairs[pairs["arm"].map(memory_indices) != pairs["other"].map(memory_indices)]


def _build_candidates(panel: Panel, rows: pd.DataFrame) -> pd.DataFrame:
    """Return each arm's estimate and size. Arms of one memory with equal scores have one `canonical_arm`."""
    candidates = estimate_by_group(rows, ["arm", "length"])
    arms = [panel.arms[index] for index in candidates["arm"]]
    working_bytes = select_answered_rows(rows, ["arm", "working_bytes"]).groupby("arm")["working_bytes"].max()
    scores = rows.pivot_table("value", "arm", "question").reindex(candidates["arm"]).to_numpy()
    canonical_arms: dict[tuple[int, bytes], int] = {}
    return candidates.assign(
        max_working_bytes=candidates["arm"].map(working_bytes),
        memory_index=[arm.memory_index for arm in arms],
        is_invalid=[any(warning.severity == "invalid" for warning in arm.warnings) for arm in arms],
        own_budget=[arm.memory_budget or np.nan for arm in arms],
        canonical_arm=[
            canonical_arms.setdefault((arm.memory_index, arm_scores.tobytes()), arm.index)
            for arm, arm_scores in zip(arms, scores, strict=True)
        ],
    )


def _rank_at_budget(candidates: pd.DataFrame, pairs: pd.DataFrame, budget: float) -> pd.DataFrame:
    required_bytes = candidates["max_working_bytes"].fillna(candidates["own_budget"])
    has_score = candidates["answered"] > candidates["overflowed"]
    exclusions = {
        OVERFLOW: ~has_score & (candidates["overflowed"] > 0),
        "not scored": ~has_score,
        "invalid": candidates["is_invalid"],
        "mostly unscored": candidates["coverage"] < _MIN_RELATIVE_COVERAGE * candidates["coverage"][has_score].max(),
        OVER_BUDGET: required_bytes > budget,
        "size unknown": required_bytes.isna() & math.isfinite(budget),
    }
    entries = candidates.assign(
        competes=~np.any(list(exclusions.values()), axis=0),
        verdict=np.select(list(exclusions.values()), list(exclusions), NOT_SHOWN),
    )
    sort_keys = pd.DataFrame(
        {
            "score": -entries["value"].where(entries["competes"]),
            "size": required_bytes.where(entries["competes"]),
            "budget_distance": np.abs(np.log(entries["own_budget"]) - math.log(budget)),
            "arm": entries["arm"],
        }
    )
    entries = entries.loc[sort_keys.sort_values(list(sort_keys)).index]
    competing_arms = entries["canonical_arm"][entries["competes"]]
    entries = entries.drop_duplicates("memory_index").reset_index(drop=True)
    # The best arm is chosen from the data, so the correction covers every pair that could have been reported.
    pairs = add_verdicts(pairs[pairs["arm"].isin(competing_arms) & pairs["other"].isin(competing_arms)])
    tests = _orient_pairs(pairs, entries["canonical_arm"][0]).reindex(
        entries["canonical_arm"].where(entries["competes"])
    )
    tests = tests.reset_index(drop=True)
    tests["verdict"] = tests["verdict"].fillna(entries.pop("verdict"))
    if entries["competes"][0]:
        tests.loc[0, "verdict"] = BEST
    entries.insert(1, "budget", budget)
    return entries.join(tests)


def _orient_pairs(pairs: pd.DataFrame, best_arm: int) -> pd.DataFrame:
    """Return `_TEST_COLUMNS` for each other arm minus `best_arm`, indexed by the other arm."""
    reversed_pairs = pairs.assign(
        arm=pairs["other"],
        other=pairs["arm"],
        difference=-pairs["difference"],
        low=-pairs["high"],
        high=-pairs["low"],
        verdict=pairs["verdict"].replace({"better": WORSE, WORSE: "better"}),
    )
    pairs = pd.concat([pairs, reversed_pairs]).rename(columns={"low": "difference_low", "high": "difference_high"})
    return pairs[pairs["other"] == best_arm].set_index("arm")[_TEST_COLUMNS]
