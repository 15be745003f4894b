"""Sweep selection and significance between configurations. `pytest -s` prints the error rates."""

import numpy as np
import pytest

from rlwire.analysis.aggregation.results_aggregates import ResultsAggregates
from rlwire.analysis.ranking.comparisons import compare_configs
from rlwire.analysis.ranking.grouping import build_groups, build_summary_groups
from support.report_files import make_runs, update_last_component
from support.simulated import SimulatedResults

DIVERGED_RUN = [(-1.0, 1, "diverged")]


def compare_single_group(simulated):
    (group,) = build_summary_groups(simulated.save())
    (family,) = compare_configs(group)
    return group, family


@pytest.mark.slow
@pytest.mark.parametrize("is_swept", [True, False], ids=["sweep", "named agents"])
def test_identical_agents_differ_at_most_at_significance_level(simulated, is_swept):
    """Each environment is one trial: 6 equal agents, 30 skewed runs, and noise shared by seed."""
    rng = np.random.default_rng(3)
    trial_count = 400
    for trial in range(trial_count):
        all_scores = rng.exponential(size=(6, 30)) + rng.normal(size=30) / 2
        for index, scores in enumerate(all_scores):
            if is_swept:
                simulated.add("agent", make_runs(*scores), {"x": index}, env=f"task {trial}")
            else:
                simulated.add(f"agent {index}", make_runs(*scores), env=f"task {trial}")
    groups = build_summary_groups(simulated.save())
    families = [family for group in groups for family in compare_configs(group)]
    winner_rate = np.mean([family.winner is not None for family in families])
    difference_rate = np.mean(
        [any(comparison.better for comparison in family.comparisons) for family in families]
    )
    print(f"a winner in {winner_rate:.1%} of trials, any difference in {difference_rate:.1%}")
    assert len(families) == trial_count
    assert winner_rate <= difference_rate <= 0.05
    if is_swept:
        top_mean = np.mean([group.ranking[0].estimate.mean for group in groups])
        held_out_mean = np.mean([family.selected.estimate.mean for family in families])
        print(f"true score 1, top row {top_mean:.2f}, held-out runs {held_out_mean:.2f}")
        assert top_mean > 1.15
        assert held_out_mean == pytest.approx(1, abs=0.04)


def test_sweep_selects_on_even_runs_and_scores_odd_runs(simulated):
    simulated.add("a", make_runs(5, 1, 5, 3), {"x": 0}).add("a", make_runs(4, 9, 4, 9), {"x": 1})
    group, sweep = compare_single_group(simulated)
    assert group.ranking[0].cohort.label == "a x=1"
    assert (sweep.selected.cohort.label, sweep.selected.estimate.mean) == ("a x=0", 2)
    assert (sweep.comparisons[0].difference.mean, sweep.winner) == (-7, None)


@pytest.mark.parametrize(
    ("seed", "is_repeatable", "expected_pair_count", "expected_winner"),
    [(0, True, 20, "new"), (1, True, 0, None), (0, False, 0, None)],
    ids=["same seeds", "other seeds", "not repeatable"],
)
def test_pairing_detects_small_gain_only_with_matching_seeds(
    tmp_path, seed, is_repeatable, expected_pair_count, expected_winner
):
    rng = np.random.default_rng(4)
    seed_effects = rng.normal(0, 100, 20)
    old = SimulatedResults(tmp_path / "old").add("old", make_runs(*seed_effects))
    new = SimulatedResults(tmp_path / "new", seed=seed)
    new.add("new", make_runs(*seed_effects + rng.normal(1, 0.1, 20)))
    update_last_component(new, "environment", repeatable=is_repeatable)
    (group,) = build_groups([ResultsAggregates(old.save()), ResultsAggregates(new.save())])
    (family,) = compare_configs(group)
    assert family.comparisons[0].pair_count == expected_pair_count
    assert (family.winner and family.winner.label) == expected_winner


def test_diverged_run_counts_as_worst_value_in_comparison(simulated):
    simulated.add("strong", [DIVERGED_RUN, *make_runs(*range(1_000, 1_029))])
    group, family = compare_single_group(simulated.add("weak", make_runs(*range(30))))
    strong, _ = group.ranking
    assert (strong.cohort.label, len(strong.values), strong.values[0]) == ("strong", 30, 0)
    assert family.comparisons[0].corrected_p_value < 0.001
    assert family.winner is strong.cohort


def test_tied_scores_rank_by_diverged_fraction(simulated):
    simulated.add("unstable", [DIVERGED_RUN, [1.0]]).add("stable", make_runs(1, 1))
    group, _ = compare_single_group(simulated)
    ranks = {score.cohort.label: rank for score, rank in group.ranks.items()}
    assert ranks == {"stable": 1, "unstable": 2}


def test_unfinished_configuration_cannot_win(simulated):
    simulated.add("finished", make_runs(*range(30)))
    simulated.add("short runs only", make_runs(*range(100, 140, 2)))
    _, family = compare_single_group(simulated)
    assert family.comparisons[0].corrected_p_value < 0.001
    assert family.winner is None


def test_many_named_agents_are_compared_as_sweep(simulated):
    rng = np.random.default_rng(5)
    for index in range(12):
        simulated.add(f"agent {index}", make_runs(*rng.normal(9 if index == 7 else 0, 1, 20)))
    _, family = compare_single_group(simulated)
    assert (family.winner.label, len(family.selected.values)) == ("agent 7", 10)
