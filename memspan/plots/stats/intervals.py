"""95% confidence intervals for a mean of answers that are clustered by stream."""

import math
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

ALPHA = 0.05


class VarianceComponent(NamedTuple):
    """One source's contribution to the variance of a mean."""

    variance: float
    degrees_of_freedom: int


def compute_seed_components(seed_means: np.ndarray) -> tuple[VarianceComponent, ...]:
    """Return the variance of the mean of `seed_means`, one for each training seed; nothing for fewer than two."""
    seed_means = seed_means[~np.isnan(seed_means)]
    seed_count = len(seed_means)
    return (VarianceComponent(float(seed_means.var(ddof=1)) / seed_count, seed_count - 1),) if seed_count > 1 else ()


class ClusterSums(NamedTuple):
    """Sufficient statistics for each cluster (stream): the count, sum and sum of squares of its values.

    Training seeds are crossed with streams, so their variance is separate, in `seed_components`.
    """

    counts: np.ndarray
    totals: np.ndarray
    squared_totals: np.ndarray
    seed_components: tuple[VarianceComponent, ...] = ()

    @classmethod
    def from_values(
        cls,
        values: np.ndarray,
        cluster_ids: np.ndarray,
        weights: np.ndarray | None = None,
        seed_ids: np.ndarray | None = None,
    ) -> ClusterSums:
        """Aggregate `values` by `cluster_ids`, excluding NaNs."""
        is_present = ~np.isnan(values)
        seed_components: tuple[VarianceComponent, ...] = ()
        if seed_ids is not None:
            seed_sums = cls.from_values(values, seed_ids, weights)
            seed_components = compute_seed_components(seed_sums.totals / seed_sums.counts)
        values, cluster_ids = values[is_present], cluster_ids[is_present]
        weights = np.ones(len(values)) if weights is None else weights[is_present]
        if len(weights):
            weights = weights * weights.sum() / (weights**2).sum()  # normalise to sum to Kish's effective sample size
        counts, totals, squared_totals = (np.bincount(cluster_ids, weights * values**power) for power in range(3))
        return cls(counts[counts > 0], totals[counts > 0], squared_totals[counts > 0], seed_components)

    @property
    def seed_count(self) -> int:
        return 1 + sum(component.degrees_of_freedom for component in self.seed_components)

    @property
    def cluster_count(self) -> int:
        return len(self.counts)

    @property
    def mean(self) -> float:
        return float(self.totals.sum() / self.counts.sum())


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


UNDEFINED_ESTIMATE = Estimate(np.nan, np.nan, np.nan)


def estimate_proportion(clusters: ClusterSums, alpha: float = ALPHA) -> Estimate:
    """Return the mean of scores in [0, 1], with a Wilson interval at the effective sample size."""
    if clusters.cluster_count < 2:
        return Estimate(clusters.mean, 0.0, 1.0) if clusters.cluster_count else UNDEFINED_ESTIMATE
    value = clusters.mean
    if _compute_answer_variance(clusters) < 1e-12:
        unobserved_fraction = _compute_zero_event_bound(clusters, alpha)
        return Estimate(value, value * (1 - unobserved_fraction), value + (1 - value) * unobserved_fraction)
    # `weight` is Wilson's z²/n, with n between the answer count (`min_weight`) and cluster count (`max_weight`).
    z_squared, answer_count, bernoulli_variance = (
        NormalDist().inv_cdf(1 - alpha / 2) ** 2,
        clusters.counts.sum(),
        value * (1 - value),
    )
    min_weight = z_squared * _compute_answer_variance(clusters) / bernoulli_variance / answer_count
    max_weight = z_squared * (clusters.counts**2).sum() / answer_count**2
    jackknife_weight = (
        _compute_t_quantile(clusters.cluster_count - 1, alpha) ** 2
        * compute_jackknife_variance(clusters)
        / bernoulli_variance
    )
    # Near 0 and 1, few clusters contain the minority outcome, so the jackknife underestimates the design effect.
    # Add the variance due to an intra-cluster correlation of 0.5**minority_cluster_count, by Kish's formula.
    # This term is not a published method; docs/statistics.md compares its coverage with those that are.
    minority_cluster_count = min((clusters.totals > 0).sum(), (clusters.totals < clusters.counts).sum())
    variance_inflation = (max_weight - z_squared / answer_count) * 0.5**minority_cluster_count
    weight = min(max(jackknife_weight + variance_inflation, min_weight), max_weight)
    weight += _compute_seed_margin(clusters, alpha) ** 2 / bernoulli_variance
    centre = (value + weight / 2) / (1 + weight)
    half_width = np.sqrt(weight * bernoulli_variance + weight**2 / 4) / (1 + weight)
    return Estimate(value, float(centre - half_width), float(centre + half_width))


def estimate_mean(clusters: ClusterSums, alpha: float = ALPHA) -> Estimate:
    """Return the mean of unbounded values with a jackknife t interval. The bounds are NaN for one cluster."""
    if clusters.cluster_count < 2:
        return Estimate(clusters.mean, np.nan, np.nan) if clusters.cluster_count else UNDEFINED_ESTIMATE
    # Few clusters can agree by chance, so bound the width below by that for independent answers.
    min_half_width = NormalDist().inv_cdf(1 - alpha / 2) * np.sqrt(
        _compute_answer_variance(clusters) / clusters.counts.sum()
    )
    half_width = float(
        max(
            _compute_t_quantile(clusters.cluster_count - 1, alpha) * np.sqrt(compute_jackknife_variance(clusters)),
            min_half_width,
        )
    )
    half_width = float(np.hypot(half_width, _compute_seed_margin(clusters, alpha)))
    return Estimate(clusters.mean, clusters.mean - half_width, clusters.mean + half_width)


def estimate_difference(clusters: ClusterSums, alpha: float = ALPHA) -> Estimate:
    """Return the mean paired difference, with a t interval that has nonzero width even if all clusters are equal."""
    if clusters.cluster_count < 2:
        return Estimate(clusters.mean, -1.0, 1.0) if clusters.cluster_count else UNDEFINED_ESTIMATE
    value, low, _ = estimate_mean(clusters, alpha)
    modal_cluster_count = np.unique((clusters.totals / clusters.counts).round(9), return_counts=True)[1].max()
    unobserved_fraction = _compute_zero_event_bound(clusters, alpha) * 0.5 ** (
        clusters.cluster_count - modal_cluster_count
    )
    lower_margin, upper_margin = (
        float(np.hypot(value - low, unobserved_fraction * max_deviation)) for max_deviation in (1 + value, 1 - value)
    )
    return Estimate(value, max(value - lower_margin, -1.0), min(value + upper_margin, 1.0))


def _compute_seed_margin(clusters: ClusterSums, alpha: float) -> float:
    """Return the half-width due to training seeds. Each component has its own t quantile, as in Banerjee's interval."""
    margins = (
        _compute_t_quantile(degrees_of_freedom, alpha) * math.sqrt(variance)
        for variance, degrees_of_freedom in clusters.seed_components
    )
    return math.hypot(*margins)


def _compute_zero_event_bound(clusters: ClusterSums, alpha: float) -> float:
    """Return the one-sided Clopper-Pearson upper bound at `alpha` for 0 events in `cluster_count` trials."""
    return float(1 - alpha ** (1 / clusters.cluster_count))


@cache
def _compute_t_quantile(degrees_of_freedom: int, alpha: float) -> float:
    from scipy.special import stdtrit  # a slow import, which a report of one stream does not need

    return float(stdtrit(degrees_of_freedom, 1 - alpha / 2))


def _compute_answer_variance(clusters: ClusterSums) -> float:
    return max(float(clusters.squared_totals.sum() / clusters.counts.sum()) - clusters.mean**2, 0.0)


def compute_jackknife_variance(clusters: ClusterSums) -> float:
    """Return the delete-one-cluster jackknife variance of the mean."""
    counts, totals = clusters.counts, clusters.totals
    leave_one_out_means = (totals.sum() - totals) / (counts.sum() - counts)
    return float((clusters.cluster_count - 1) * leave_one_out_means.var())
