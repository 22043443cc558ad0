"""Paired significance tests between two arms that answered the same questions."""

from statistics import NormalDist

import numpy as np

from memspan.plots.stats.intervals import ClusterSums, compute_jackknife_variance

_MAX_EXACT_CLUSTERS = 24


def compute_p_value(differences: ClusterSums) -> float:
    """Return the two-sided p-value of paired `differences`. With training seeds, both tests must reject."""
    p_value = compute_sign_flip_p_value(differences.totals)
    if differences.seed_components and differences.cluster_count > 1:
        return max(p_value, _compute_welch_p_value(differences))
    return p_value


def _compute_welch_p_value(differences: ClusterSums) -> float:
    """Apply a t test to the sum of the stream and seed variances, with Satterthwaite's degrees of freedom."""
    from scipy.special import stdtr  # a slow import

    stream_component = compute_jackknife_variance(differences), differences.cluster_count - 1
    variances, degrees_of_freedom = np.array([stream_component, *differences.seed_components]).T
    if variances.sum() < 1e-18:
        return 0.0
    pooled_degrees = variances.sum() ** 2 / (variances**2 / degrees_of_freedom).sum()
    # A few seeds can agree by chance, and Satterthwaite's formula then credits them with the streams' degrees.
    pooled_degrees = min(pooled_degrees, degrees_of_freedom[1:].sum())
    return float(2 * stdtr(pooled_degrees, -abs(differences.mean) / np.sqrt(variances.sum())))


def compute_sign_flip_p_value(totals: np.ndarray) -> float:
    """Return the two-sided p-value of a sign-flip permutation test on `totals`, the summed difference of each stream.

    Flipping whole streams makes no assumption about the correlation within a stream.
    """
    magnitudes = np.abs(totals[np.abs(totals) > 1e-9])
    observed_statistic = abs(totals.sum()) - 1e-9
    if observed_statistic <= 0:
        return 1.0
    if len(magnitudes) > _MAX_EXACT_CLUSTERS:
        # The normal approximation, with a continuity correction.
        return min(
            1.0, float(2 * NormalDist().cdf((magnitudes.min() - observed_statistic) / np.sqrt((magnitudes**2).sum())))
        )
    # Meet in the middle: enumerate each half and join by binary search, 2 * 2^12 sums instead of 2^24.
    left_sums, right_sums = _enumerate_signed_sums(magnitudes[::2]), np.sort(_enumerate_signed_sums(magnitudes[1::2]))
    extreme_count = (len(right_sums) - np.searchsorted(right_sums, observed_statistic - left_sums)).sum()
    return min(1.0, float(2 * extreme_count / 2 ** len(magnitudes)))


def compute_min_p_value(cluster_count: int) -> float:
    """Return the sign-flip p-value when all `cluster_count` differences have the same sign."""
    return min(1.0, 2 * 0.5**cluster_count)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return `p_values` adjusted by Holm's method, which controls the family-wise error rate."""
    sort_order = np.argsort(p_values, kind="stable")
    adjusted_p_values = np.empty(len(sort_order))
    adjusted_p_values[sort_order] = np.maximum.accumulate(p_values[sort_order] * np.arange(len(sort_order), 0, -1))
    return np.minimum(adjusted_p_values, 1.0)


def _enumerate_signed_sums(magnitudes: np.ndarray) -> np.ndarray:
    sums = np.zeros(1)
    for magnitude in magnitudes:
        sums = np.concatenate([sums - magnitude, sums + magnitude])
    return sums
