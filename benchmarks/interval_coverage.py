"""Simulates experiments, and prints the coverage of the intervals and the error rate of the tests.

python benchmarks/interval_coverage.py [--trials 4000] [TABLE...]

The tables are means, differences, winners, tasks, variants and improvements, as recorded in
docs/measured/coverage.md. Nothing is timed, and every random number is seeded.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from scipy import stats
from tabulate import tabulate

from rlwire.analysis.inference.hypothesis_tests import (
    apply_holm_correction,
    compare_paired,
    compare_unpaired,
)
from rlwire.analysis.inference.intervals import SIGNIFICANCE_LEVEL, estimate_column_means
from rlwire.analysis.inference.stratified_bootstrap import (
    aggregate_scores,
    estimate_improvement_probability,
)

type Sampler = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]
type Rows = Iterator[list[object]]  # The header, and then each row.

# Distributions of a run's score. The intervals' constants were tuned on the first seven.
DISTRIBUTIONS: dict[str, Sampler] = {
    "Normal": lambda rng, size: rng.normal(size=size),
    "Uniform": lambda rng, size: rng.random(size),
    "Exponential": lambda rng, size: rng.exponential(size=size),
    "Log-normal, σ = 1": lambda rng, size: rng.lognormal(size=size),
    "Student's t, 3 degrees of freedom": lambda rng, size: rng.standard_t(3, size),
    "Near −150, but a tenth near −1,000": lambda rng, size: (
        rng.normal(-150, 20, size) - 850 * (rng.random(size) < 0.1)
    ),
    "The win rate in 20 fair games": lambda rng, size: rng.binomial(20, 0.5, size) / 20,
    "Two clusters, 70% and 30% †": lambda rng, size: (
        rng.normal(size=size) + 8 * (rng.random(size) < 0.3)
    ),
    "Capped at 500, which 60% reach †": lambda rng, size: np.minimum(
        rng.exponential(980, size), 500
    ),
    "Beta(0.5, 0.5) †": lambda rng, size: rng.beta(0.5, 0.5, size),
    "Poisson, mean 1 †": lambda rng, size: 1.0 * rng.poisson(1, size),
    "Gumbel †": lambda rng, size: rng.gumbel(size=size),
    "Laplace †": lambda rng, size: rng.laplace(size=size),
    "Pareto, shape 2.5 †": lambda rng, size: rng.pareto(2.5, size),
    "Normal, but one in 50 is 30 σ lower †": lambda rng, size: (
        rng.normal(size=size) - 30 * (rng.random(size) < 0.02)
    ),
}
POPULATION_SIZE = 4_000_000  # The number of samples from which a true value is computed.
TASK_COUNT = 5
RUN_COUNTS = (5, 10, 30)
CORRELATIONS = (0, 0.5, 0.9)


def contains(estimate: Sequence[float], true_value: float) -> bool:
    """Return whether the interval of `estimate`, which starts (mean, low, high), has the value."""
    _, low, high, *_ = estimate
    return low <= true_value <= high


def simulate_means(trial_count: int) -> Rows:
    yield ["A run's score", "Mean, 30 runs", "10 runs", "5 runs"]
    for name, sample in DISTRIBUTIONS.items():
        rng = np.random.default_rng(1)
        true_mean = sample(rng, (POPULATION_SIZE,)).mean()
        coverages = []
        for run_count in reversed(RUN_COUNTS):
            _, low, high, _ = estimate_column_means(sample(rng, (run_count, trial_count)))
            coverages.append(np.mean((low <= true_mean) & (true_mean <= high)))
        yield [name, *coverages]


def simulate_differences(trial_count: int) -> Rows:
    """Compare with a low-variance agent of equal mean, so that the differences stay skewed."""
    yield ["A run's score", "Paired, 30 runs", "Plain t-test", "Unpaired"]
    for name, sample in DISTRIBUTIONS.items():
        rng = np.random.default_rng(2)
        population = sample(rng, (POPULATION_SIZE,))
        first = sample(rng, (trial_count, 30))
        second = rng.normal(population.mean(), population.std() / 4, (trial_count, 30))
        coverages = {}
        for compare in (compare_paired, compare_unpaired):
            differences = map(compare, first, second, strict=True)
            coverages[compare] = np.mean(
                [not (difference.low > 0 or difference.high < 0) for difference in differences]
            )
        plain_coverage = np.mean(stats.ttest_rel(first, second, axis=1).pvalue >= 0.05)
        yield [name, coverages[compare_paired], plain_coverage, coverages[compare_unpaired]]


def simulate_winners(trial_count: int) -> Rows:
    """Test all pairs of identical agents with 30 paired runs each, as a report does."""
    yield ["A run's score", "A winner of 2", "Any difference among 4"]
    for name, sample in DISTRIBUTIONS.items():
        rng = np.random.default_rng(3)
        error_rates = []
        for agent_count in (2, 4):
            error_count = 0
            for scores in sample(rng, (trial_count, agent_count, 30)):
                pairs = itertools.combinations(scores, 2)
                p_values = np.array([compare_paired(*pair).p_value for pair in pairs])
                error_count += apply_holm_correction(p_values).min() < SIGNIFICANCE_LEVEL
            error_rates.append(error_count / trial_count)
        yield [name, *error_rates]


class TaskSuite:
    """Five tasks, each with its own distribution, mean and standard deviation."""

    MEANS = np.linspace(0.3, 0.7, TASK_COUNT)[:, None]
    STDS = np.array([[1, 2, 1.5, 0.7, 1.2]]).T / 10

    def __init__(self, samplers: list[Sampler], rng: np.random.Generator) -> None:
        self._samplers = samplers
        self._rng = rng
        population = self._sample_raw_scores(POPULATION_SIZE // TASK_COUNT)
        self._raw_means = population.mean(axis=1, keepdims=True)
        self._raw_stds = population.std(axis=1, keepdims=True)

    def sample_scores(self, run_count: int) -> np.ndarray:
        """Return one agent's scores, shaped (tasks, runs)."""
        centred_scores = self._sample_raw_scores(run_count) - self._raw_means
        return self.MEANS + self.STDS * centred_scores / self._raw_stds

    def _sample_raw_scores(self, run_count: int) -> np.ndarray:
        return np.array([sample(self._rng, (run_count,)) for sample in self._samplers])


def simulate_tasks(trial_count: int) -> Rows:
    yield ["Distributions", "Runs", "IQM", "Mean", "Profile at the median", "Improvement"]
    rng = np.random.default_rng(4)
    gain = 0.05
    for start in range(0, len(DISTRIBUTIONS), TASK_COUNT):
        suite = TaskSuite(list(DISTRIBUTIONS.values())[start : start + TASK_COUNT], rng)
        population = suite.sample_scores(POPULATION_SIZE // TASK_COUNT)
        median = np.array([np.median(population)])
        true_values = [
            stats.trim_mean(population, 0.25, None),
            population.mean(),
            np.mean(population > median),
            np.mean(population > suite.sample_scores(POPULATION_SIZE // TASK_COUNT) - gain),
        ]
        for run_count in RUN_COUNTS:
            hits = []
            for _ in range(trial_count // 4):
                first = list(suite.sample_scores(run_count))
                second = list(suite.sample_scores(run_count) - gain)
                iqm, mean, profile = aggregate_scores(first, median)
                improvement = estimate_improvement_probability(first, second)
                estimates = [iqm, mean, profile[:, 0], improvement]
                hits.append(list(map(contains, estimates, true_values, strict=True)))
            yield [f"{start + 1} to {start + TASK_COUNT}", run_count, *np.mean(hits, axis=0)]


def simulate_variants(trial_count: int) -> Rows:
    """Measure the IQM's coverage on variants of one environment, whose runs share their seeds."""
    yield ["Correlation", "Runs", "Resampled together", "As if independent"]
    rng = np.random.default_rng(5)
    task_means = np.linspace(-1, 1, TASK_COUNT)[:, None]  # The true IQM is 0.
    for correlation, run_count in itertools.product(CORRELATIONS, RUN_COUNTS):
        hits = []
        for _ in range(trial_count // 4):
            seed_effects = correlation**0.5 * rng.normal(size=run_count)
            noise = (1 - correlation) ** 0.5 * rng.normal(size=(TASK_COUNT, run_count))
            scores = list(task_means + seed_effects + noise)
            clustered = aggregate_scores(scores, np.zeros(0), ["seeds"] * TASK_COUNT).iqm
            independent = aggregate_scores(scores, np.zeros(0)).iqm
            hits.append([contains(clustered, 0), contains(independent, 0)])
        yield [f"{correlation:.0%}", run_count, *np.mean(hits, axis=0)]


def simulate_improvements(trial_count: int) -> Rows:
    """Measure the probability of improvement's coverage if agents and variants share seeds."""
    yield ["Correlation", "Runs", "Paired by seed", "Width, relative to unpaired agents"]
    rng = np.random.default_rng(6)
    gain = 0.3
    true_probability = stats.norm.cdf(gain / np.sqrt(2))
    keys = ["seeds"] * TASK_COUNT
    other_keys = ["other seeds"] * TASK_COUNT
    for correlation, run_count in itertools.product(CORRELATIONS, RUN_COUNTS):
        hits = []
        width_ratios = []
        for _ in range(trial_count // 4):
            seed_effects = correlation**0.5 * rng.normal(size=run_count)
            noise = (1 - correlation) ** 0.5 * rng.normal(size=(2, TASK_COUNT, run_count))
            first, second = seed_effects + noise
            scores = (list(first + gain), list(second))
            paired = estimate_improvement_probability(*scores, keys, keys)
            unpaired = estimate_improvement_probability(*scores, keys, other_keys)
            hits.append(contains(paired, true_probability))
            width_ratios.append((paired.high - paired.low) / (unpaired.high - unpaired.low))
        yield [f"{correlation:.0%}", run_count, np.mean(hits), np.median(width_ratios)]


SIMULATIONS = {
    "means": simulate_means,
    "differences": simulate_differences,
    "winners": simulate_winners,
    "tasks": simulate_tasks,
    "variants": simulate_variants,
    "improvements": simulate_improvements,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=4_000)
    parser.add_argument("tables", nargs="*", default=list(SIMULATIONS))
    arguments = parser.parse_args()
    for name in arguments.tables:
        header, *rows = SIMULATIONS[name](arguments.trials)
        print(tabulate(rows, header, "github", floatfmt=".1%"), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
