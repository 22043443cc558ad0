"""Paired comparisons of arms, on the questions that both were scored on."""

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np
import pandas as pd

from memspan.plots.stats.intervals import ALPHA, ClusterSums, compute_seed_components, estimate_difference
from memspan.plots.stats.significance import apply_holm_correction, compute_min_p_value, compute_p_value

TOO_FEW_STREAMS, NOT_SHOWN = "too few streams", "not shown"
_COLUMN_TYPES = {
    **dict.fromkeys(("arm", "other"), int),
    **dict.fromkeys(("difference", "low", "high"), float),
    **dict.fromkeys(("answered", "asked", "streams"), int),
    "p": float,
}


def compare_arm_pairs(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the difference and uncorrected p-value of each pair of arms in `rows` that shares a scored question."""
    return pd.DataFrame(_iter_pair_records(rows), columns=list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)


def add_verdicts(pairs: pd.DataFrame) -> pd.DataFrame:
    """Return `pairs` with p-values corrected over all of its rows, and the verdict on each row's `arm`."""
    adjusted_p_values = apply_holm_correction(pairs["p"].to_numpy())
    is_different = adjusted_p_values <= ALPHA
    is_underpowered = pairs["streams"].map(compute_min_p_value).to_numpy() * len(pairs) > ALPHA
    directions = np.where(pairs["difference"] > 0, "better", "worse")
    verdicts = np.select([is_different, is_underpowered], [directions, TOO_FEW_STREAMS], NOT_SHOWN)
    return pairs.assign(p_adjusted=adjusted_p_values, different=is_different, verdict=verdicts)


class _ArmScores(NamedTuple):
    """An arm's scores on every question of the comparison, NaN where it has none."""

    seeds: list[int]
    seed_scores: np.ndarray  # by seed and question
    mean_scores: np.ndarray  # by question
    is_asked: np.ndarray

    @classmethod
    def from_rows(cls, rows: pd.DataFrame, question_count: int) -> _ArmScores:
        seed_codes, seeds = pd.factorize(rows["seed"], sort=True)
        scores, is_asked = np.full((len(seeds), question_count), np.nan), np.zeros(question_count, bool)
        scores[seed_codes, rows["question"]], is_asked[rows["question"]] = rows["value"], True
        return cls(seeds.tolist(), scores, _compute_means(scores, axis=0), is_asked)


def _compute_means(values: np.ndarray, axis: int) -> np.ndarray:
    """Return `np.nanmean`, without its warning for a slice of only NaNs."""
    with np.errstate(invalid="ignore"):
        return np.nansum(values, axis) / (~np.isnan(values)).sum(axis)


def _sum_differences(first: _ArmScores, second: _ArmScores, stream_ids: np.ndarray) -> ClusterSums:
    differences = first.mean_scores - second.mean_scores
    # Two arms on the same models are paired by seed too. Otherwise their seeds are independent samples.
    samples = (
        [first.seed_scores - second.seed_scores]
        if first.seeds == second.seeds
        else [first.seed_scores, second.seed_scores]
    )
    seed_components = tuple(
        component
        for sample in samples
        if len(sample) > 1
        for component in compute_seed_components(_compute_means(sample[:, ~np.isnan(differences)], axis=1))
    )
    return ClusterSums.from_values(differences, stream_ids)._replace(seed_components=seed_components)


def _iter_pair_records(rows: pd.DataFrame) -> Iterator[tuple[float, ...]]:
    question_codes, questions = pd.factorize(rows["question"])
    stream_ids = np.zeros(len(questions), int)
    stream_ids[question_codes] = rows["stream"]
    groups = rows[["arm", "seed", "value"]].assign(question=question_codes).groupby("arm")
    scores = {arm: _ArmScores.from_rows(arm_rows, len(questions)) for arm, arm_rows in groups}
    for (first_arm, first), (second_arm, second) in combinations(scores.items(), 2):
        sums = _sum_differences(first, second, stream_ids)
        if sums.cluster_count:
            counts = int(sums.counts.sum()), int((first.is_asked & second.is_asked).sum()), sums.cluster_count
            yield first_arm, second_arm, *estimate_difference(sums), *counts, compute_p_value(sums)
