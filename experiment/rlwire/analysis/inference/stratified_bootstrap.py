"""Statistics over several tasks, after Agarwal, Schwarzer, Castro, Courville and Bellemare (2021).

An agent's scores are a list with one array of runs for each task. Tasks have equal weight, even
if their run counts differ. Intervals come from a bootstrap that resamples runs within each task.

Runs with the same seeds are not independent. So each array of scores can have a cluster key, and
arrays with equal keys are resampled together: a resample has run i of all of them, or of none.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rlwire.analysis.inference.intervals import RESAMPLE_COUNT, Estimate, compute_t_quantile
from rlwire.glue.arrays import Array, Floats

type TaskScores = Sequence[Floats]
type ClusterKeys = Sequence[Hashable]

_MAX_BATCH_CELLS = 500_000


class AggregateScores(NamedTuple):
    """One agent's statistics over all tasks.

    Attributes:
        iqm: The interquartile mean, which is the mean of the middle half of all runs.
        mean: The mean of the tasks' means.
        profile: The fraction of runs above each threshold, and the two endpoints of its
            interval, shaped (3, thresholds).
    """

    iqm: Estimate
    mean: Estimate
    profile: Floats


def aggregate_scores(
    scores: TaskScores, thresholds: Floats, cluster_keys: ClusterKeys = ()
) -> AggregateScores:
    """Estimate one agent's interquartile mean, mean and performance profile.

    Args:
        scores: The normalised score of each run, for each task.
        thresholds: The scores at which to evaluate the profile.
        cluster_keys: One key for each task. By default, all tasks are independent.
    """
    pooled_scores = np.concatenate(scores)
    order = np.argsort(pooled_scores)
    sorted_scores = pooled_scores[order]
    trimmed_fraction = len(pooled_scores) // 4 / len(pooled_scores)  # Whole runs are trimmed.
    threshold_indices = np.searchsorted(sorted_scores, thresholds, "right")

    def compute_statistics(weights: Floats) -> Floats:
        sorted_weights = weights[:, order] / len(scores)
        cumulative_weights = _accumulate_weights(sorted_weights)
        trimmed_weights = np.diff(cumulative_weights.clip(trimmed_fraction, 1 - trimmed_fraction))
        iqm = trimmed_weights / (1 - 2 * trimmed_fraction) @ sorted_scores
        profile = 1 - cumulative_weights[:, threshold_indices]
        return np.column_stack([iqm, sorted_weights @ sorted_scores, profile])

    estimates = _bootstrap(compute_statistics, scores, cluster_keys or range(len(scores)))
    return AggregateScores(
        iqm=Estimate(*estimates[:, 0].tolist()),
        mean=Estimate(*estimates[:, 1].tolist()),
        profile=estimates[:, 2:].clip(0, 1),
    )


def estimate_improvement_probability(
    first: TaskScores,
    second: TaskScores,
    first_keys: ClusterKeys = (),
    second_keys: ClusterKeys = (),
) -> Estimate:
    """Estimate the probability that a run of `first` beats a run of `second` on a random task.

    A tie counts as half a win.

    Args:
        first: The first agent's score in each run, for each task.
        second: The second agent's scores, on the same tasks.
        first_keys: The cluster key of each array in `first`. By default, all are independent.
        second_keys: The same for `second`. Equal keys on a task pair the two agents' runs.
    """
    task_count = len(first)
    first_keys = first_keys or range(task_count)
    second_keys = second_keys or range(task_count, 2 * task_count)
    first_run_count = sum(map(len, first))

    # `second` is sorted within each task, and its tasks are concatenated. The weights stay in run
    # order until they are indexed with `order`, so that resampling keeps the pairing by seed.
    offsets = np.cumsum([0, *map(len, second[:-1])])
    orders = []
    lower_counts = []
    lower_or_equal_counts = []
    for first_scores, second_scores, offset in zip(first, second, offsets, strict=True):
        orders.append(offset + np.argsort(second_scores))
        sorted_scores = np.sort(second_scores)
        lower_counts.append(sorted_scores.searchsorted(first_scores, "left"))
        lower_or_equal_counts.append(sorted_scores.searchsorted(first_scores, "right"))
    order = first_run_count + np.concatenate(orders)
    task_starts = np.repeat(offsets, list(map(len, first)))
    tie_starts = task_starts + np.concatenate(lower_counts)
    tie_ends = task_starts + np.concatenate(lower_or_equal_counts)

    def compute_probability(weights: Floats) -> Floats:
        cumulative = _accumulate_weights(weights[:, order])
        tie_midpoints = (cumulative[:, tie_starts] + cumulative[:, tie_ends]) / 2
        wins = weights[:, :first_run_count] * (tie_midpoints - cumulative[:, task_starts])
        return np.asarray(wins.sum(axis=1, keepdims=True) / task_count)

    pairing_bias = sum(
        _compute_pairing_bias(first[task], second[task]) / task_count
        for task in range(task_count)
        if first_keys[task] == second_keys[task]
    )
    # The bias is in the point estimate once, and resampling adds it a second time.
    estimates = _bootstrap(
        compute_probability, [*first, *second], [*first_keys, *second_keys], 2 * pairing_bias
    )
    return Estimate(*estimates[:, 0].clip(0, 1).tolist())


def _compute_pairing_bias(first: Floats, second: Floats) -> float:
    """Return how much the pairs with equal seeds raise the win rate over all pairs of runs.

    The probability of improvement is defined for independent runs, which those pairs are not.
    """
    run_count = len(first)
    if run_count < 2:
        return 0.0
    sorted_second = np.sort(second)
    ranks = sorted_second.searchsorted(first, "left") + sorted_second.searchsorted(first, "right")
    overall_win_rate = ranks.mean() / (2 * run_count)
    paired_win_rate = np.mean((first > second) + (first == second) / 2)
    return float(paired_win_rate - overall_win_rate) / (run_count - 1)


def _bootstrap(
    compute_statistics: Callable[[Floats], Floats],
    strata: TaskScores,
    cluster_keys: ClusterKeys,
    resample_bias: float = 0.0,
) -> Floats:
    """Compute statistics with their 95% percentile intervals.

    The plain percentile interval is too narrow with few runs, so it has two corrections. A
    resample has one run fewer than its stratum, which makes the variance unbiased. The percentiles
    move outwards, as Student's quantiles do from the normal ones.

    Args:
        compute_statistics: Maps weights shaped (resamples, runs) to values shaped
            (resamples, statistics). The weights of each stratum sum to 1.
        strata: The scores of each stratum.
        cluster_keys: One key for each stratum.
        resample_bias: Subtracted from the statistics of every resample.

    Returns:
        The point estimates and the two endpoints, shaped (3, statistics).
    """
    stratum_sizes = np.array([len(stratum) for stratum in strata])
    point = compute_statistics(np.repeat(1 / stratum_sizes, stratum_sizes)[None])[0]
    if stratum_sizes.min() < 2:
        return np.array([point, point * np.nan, point * np.nan])

    size_by_key = dict(zip(cluster_keys, stratum_sizes, strict=True))
    cluster_sizes = np.array(list(size_by_key.values()))
    cluster_columns = np.split(np.arange(cluster_sizes.sum()), cluster_sizes.cumsum()[:-1])
    columns_by_key = dict(zip(size_by_key, cluster_columns, strict=True))
    columns = np.concatenate([columns_by_key[key] for key in cluster_keys])

    rng = np.random.default_rng(0)
    batch_size = max(_MAX_BATCH_CELLS // stratum_sizes.sum(), 1)
    batches = []
    for start in range(0, RESAMPLE_COUNT, batch_size):
        weights = _sample_weights(rng, cluster_sizes, min(batch_size, RESAMPLE_COUNT - start))
        batches.append(compute_statistics(weights[:, columns]))
    degrees_of_freedom = int((cluster_sizes - 1).sum())
    tail = math.erfc(compute_t_quantile(degrees_of_freedom) / math.sqrt(2)) / 2
    low, high = np.quantile(np.vstack(batches), [tail, 1 - tail], axis=0) - resample_bias
    return np.array([point, np.minimum(low, point), np.maximum(high, point)])


def _sample_weights(rng: np.random.Generator, cluster_sizes: Array, resample_count: int) -> Floats:
    """Return each run's weight in each resample, shaped (resamples, runs)."""
    run_count = cluster_sizes.sum()
    draw_counts = cluster_sizes - 1
    uniforms = rng.random((resample_count, draw_counts.sum()))
    cells = (uniforms * np.repeat(cluster_sizes, draw_counts)).astype(int)
    cells += np.repeat(np.cumsum(cluster_sizes) - cluster_sizes, draw_counts)
    cells += run_count * np.arange(resample_count)[:, None]
    counts = np.bincount(cells.ravel(), minlength=resample_count * run_count)
    return np.asarray(counts.reshape(-1, run_count) / np.repeat(draw_counts, cluster_sizes))


def _accumulate_weights(weights: Floats) -> Floats:
    """Return an array whose column i is the sum of the first i columns of `weights`."""
    cumulative_weights: Floats = np.cumulative_sum(weights, axis=1, include_initial=True)
    return cumulative_weights
