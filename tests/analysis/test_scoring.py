"""How rows become scores and curves, on values computed by hand and on random pairs of agents."""

import numpy as np
import pandas as pd
import pytest

from rlwire.analysis.aggregation.results_aggregates import ResultsAggregates
from rlwire.analysis.measure_names import STEP_WEIGHTED_RETURN, Window
from rlwire.analysis.options import ReportOptions
from rlwire.analysis.ranking.comparisons import compare_configs
from rlwire.analysis.ranking.grouping import build_groups
from rlwire.experiment import load, report, run_study
from rlwire.experiment.config.validation import BudgetSettings
from rlwire.experiment.storage import tables
from support import get_case_spec
from support.simulated import SimulatedResults

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

UNFINISHED_RUNS = [[(0.0, 10, "budget")]] * 2


def build_report_groups(results, **options):
    aggregates = ResultsAggregates(results, detailed=True, ranking_measure=options.get("by"))
    return build_groups([aggregates], ReportOptions(**options))


def build_single_group(results, **options):
    (group,) = build_report_groups(results, **options)
    return group


def score_windows(group, measure):
    """Return the first configuration's scores over the whole run, the first fifth and the last."""
    return [group.score_cohort(group.cohorts[0], measure, window).values for window in Window]


def compute_first_curves(group, measure):
    return group.compute_curves(group.cohorts[0], measure)


@pytest.fixture
def step_budget_group(simulated, monkeypatch):
    monkeypatch.setattr(tables, "BLOCK_CHARACTERS", 80)
    runs = [
        [(1.0, 1), (3.0, 5), (5.0, 3), (99.0, 1, "budget")],  # Shorter than the previous episode.
        [(2.0, 6), (4.0, 1), (-9.0, 3, "budget")],  # Longer than the previous episode.
        [(7.0, 10, "budget")],
        [(2.0, 2), (6.0, 5), (99.0, 3, "budget")],  # Shorter, but it covers the last fifth.
    ]
    return build_single_group(simulated.add("a", runs, steps=10).save())


@pytest.mark.parametrize("measure", ["return", STEP_WEIGHTED_RETURN])
def test_step_curve_has_return_of_current_episode(step_budget_group, measure):
    curves = compute_first_curves(step_budget_group, measure)
    assert curves.positions.tolist() == list(range(1, 11))
    expected = [[1] + [3] * 5 + [5] * 4, [2] * 6 + [4] + [-9] * 3, [7] * 10, [2] * 2 + [6] * 8]
    np.testing.assert_allclose(curves.values, expected, rtol=1e-15)


def test_step_weighted_return_counts_episode_once_per_step(step_budget_group):
    expected = [[3.6, -1.1, 7, 5.2], [2, 2, 7, 2], [5, -9, 7, 6]]
    np.testing.assert_allclose(score_windows(step_budget_group, STEP_WEIGHTED_RETURN), expected)


def test_return_counts_each_episode_once(step_budget_group):
    expected = [[3, -1, 7, 4], [2, 2, 7, 2], [5, -9, 7, 6]]
    np.testing.assert_allclose(score_windows(step_budget_group, "return"), expected)


def test_step_axis_under_episode_budget_ends_at_shortest_run(simulated):
    runs = [[(1.0, 2), (3.0, 2)], [(7.0, 9), (-50.0, 9)]]
    group = build_single_group(simulated.add("a", runs).save(), axis="step")
    values = compute_first_curves(group, "return").values
    np.testing.assert_allclose(values, [[1, 1, 3, 3], [7] * 4], rtol=1e-15)
    assert group.ranking[0].values.tolist() == [2, -21.5]


def test_episode_axis_under_step_budget_ends_at_shortest_run(simulated):
    runs = [[(1.0, 2), (3.0, 2), (5.0, 2)], [(7.0, 3), (8.0, 3)]]
    group = build_single_group(simulated.add("a", runs, steps=6).save(), axis="episode")
    assert compute_first_curves(group, "return").values.tolist() == [[1, 3], [7, 8]]


@pytest.mark.parametrize("is_reordered", [False, True], ids=["as written", "reordered"])
def test_step_weighted_return_matches_per_step_expansion(simulated, monkeypatch, is_reordered):
    monkeypatch.setattr(tables, "BLOCK_CHARACTERS", 900)
    rng = np.random.default_rng(0)
    budget = 1_003
    runs = []
    step_returns = []
    for _ in range(12):
        end_steps = np.cumsum(rng.geometric(rng.choice([0.3, 0.02, 0.002]), 999))
        lengths = np.diff(np.unique(np.minimum(end_steps, budget)), prepend=0)
        returns = rng.normal(size=len(lengths))
        *complete, unfinished = zip(returns.tolist(), lengths.tolist(), strict=True)
        runs.append([*complete, (*unfinished, "budget")])
        if complete and lengths[-1] <= lengths[-2]:
            returns[-1] = returns[-2]
        step_returns.append(np.repeat(returns, lengths))
    step_returns = np.array(step_returns)
    directory = simulated.add("a", runs, steps=budget).save().folder
    if is_reordered:
        path = directory / "episodes.csv"
        pd.read_csv(path).sort_values("return").to_csv(path, index=False)

    group = build_single_group(load(directory))
    whole_means = step_returns.mean(1)
    expected = [whole_means, step_returns[:, :201].mean(1), step_returns[:, -201:].mean(1)]
    np.testing.assert_allclose(score_windows(group, STEP_WEIGHTED_RETURN), expected)
    curves = compute_first_curves(group, STEP_WEIGHTED_RETURN)
    np.testing.assert_allclose(np.average(curves.values, 1, curves.weights), whole_means)
    np.testing.assert_allclose(curves.values[:, 3], step_returns[:, 18:24].mean(1))


def run_case_study(agents, environment, steps):
    study = {"agents": agents, "environments": {"task": {"use": get_case_spec(environment)}}}
    return run_study(study, out="out", runs=12, steps=steps, in_process=True, picture=False)


@pytest.mark.slow
def test_agent_with_long_good_episodes_beats_steady_agent():
    agents = {
        "holder": {"use": get_case_spec("FixedDurationAgent"), "grid": {"learns": [False, True]}}
    }
    group = build_single_group(run_case_study(agents, "Pole", 5_000))
    assert compare_configs(group)[0].winner.label == "holder learns=true"
    means = [score.estimate.mean for score in group.ranking]
    assert means == pytest.approx([0.2 * 10 + 0.8 * 500, 100], rel=0.01)


@pytest.mark.slow
def test_stuck_agent_ranks_last():
    agents = {"stuck": {"use": get_case_spec("SingleSuccessAgent")}, "sarsa": {}}
    results = run_case_study(agents, "Unlimited", 1_000)
    for late, expected_score in ((False, (10 * -10 + 990 * -990) / 1_000), (True, -990)):
        group = build_single_group(results, late=late)
        assert compare_configs(group)[0].winner.label == "sarsa"
        assert group.ranking[1].estimate.mean == pytest.approx(expected_score)


def sample_run_pair(rng, has_step_budget, step_reward):
    """Return one run of a better agent and one of a worse agent.

    Under a step budget, one run has the other's episodes split into shorter ones.
    """
    lengths = rng.geometric(rng.choice([0.3, 0.03, 0.003]), 200 if has_step_budget else 8)
    if has_step_budget:
        end_steps = np.cumsum(lengths)
        more_end_steps = np.union1d(end_steps, rng.integers(1, 200, rng.choice([0, 1, 3, 40])))
        long_run = build_episodes(200, end_steps, step_reward)
        short_run = build_episodes(200, more_end_steps, step_reward)
    else:
        short_lengths = rng.integers(1, lengths + 1) if rng.random() < 0.8 else lengths
        long_run = [(float(step_reward * length), length) for length in lengths.tolist()]
        short_run = [(float(step_reward * length), length) for length in short_lengths.tolist()]
    better = long_run if step_reward > 0 else short_run
    worse = short_run if step_reward > 0 else long_run
    if rng.random() < 0.3:  # Use the same episodes for both, with returns of either sign.
        better = [(rng.normal(0, 50), *fields) for _, *fields in better]
        worse = [(total - rng.choice([0, 1, 30]), *fields) for total, *fields in better]
    if rng.random() < 0.1:  # The worse run is aborted, and sometimes the better one is too, later.
        ending = "failed" if rng.integers(2) == 0 else (0.0, 1, "diverged")
        worse = [*worse[: int(rng.random() * (len(worse) - 1))], ending]
        if rng.random() < 0.4:
            better = [*better[:-1], ending]
    return better, worse


def build_episodes(budget, end_steps, step_reward):
    lengths = np.diff(end_steps[end_steps <= budget], prepend=0).tolist()
    episodes = [(float(step_reward * length), length) for length in lengths]
    if remaining_steps := budget - sum(lengths):
        episodes.append((float(step_reward * remaining_steps), remaining_steps, "budget"))
    return episodes


@pytest.mark.parametrize("step_reward", [1, -1], ids=["rewards", "costs"])
@pytest.mark.parametrize("has_step_budget", [True, False], ids=["steps", "episodes"])
@pytest.mark.parametrize("run_count", [1, pytest.param(12, marks=pytest.mark.slow)])
def test_dominated_agent_never_ranks_first(simulated, run_count, has_step_budget, step_reward):
    rng = np.random.default_rng([run_count, has_step_budget, step_reward + 1])
    budget = BudgetSettings(steps=200) if has_step_budget else BudgetSettings(episodes=8)
    for trial in range(150):
        pairs = [sample_run_pair(rng, has_step_budget, step_reward) for _ in range(run_count)]
        better_runs, worse_runs = zip(*pairs, strict=True)
        for name, runs in (("worse", worse_runs), ("better", better_runs)):
            if trial % 2:
                simulated.add("swept", runs, {"is": name}, env=f"task {trial}", budget=budget)
            else:
                simulated.add(name, runs, env=f"task {trial}", budget=budget)
    results = simulated.save()
    untied_count = 0
    for late in (False, True):
        for group in build_report_groups(results, late=late):
            ranks = {score.cohort.label.split("=")[-1]: rank for score, rank in group.ranks.items()}
            assert ranks["better"] == 1
            untied_count += ranks["worse"] == 2
            (family,) = compare_configs(group)
            assert not (family.winner and family.winner.label.endswith("worse"))
    assert untied_count > 100


@pytest.fixture
def loss_directory(simulated):
    for name, last_loss in (("slow", 4.0), ("fast", 1.0)):
        losses = [("loss", 1, [10.0, 20.0]), ("loss", 2, [8.0, 8.0]), ("loss", 9, [last_loss] * 2)]
        simulated.add(name, UNFINISHED_RUNS, steps=10, metrics=losses)
    return simulated.add("silent", UNFINISHED_RUNS, steps=10).save().folder


@pytest.mark.parametrize("is_reordered", [False, True], ids=["as written", "reordered"])
def test_metric_values_are_weighted_by_steps(loss_directory, is_reordered):
    if is_reordered:
        path = loss_directory / "metrics.csv"
        pd.read_csv(path)[::-1].to_csv(path, index=False)
    group = build_single_group(load(loss_directory), by="loss", better="lower")
    assert [score.cohort.label for score in group.ranking] == ["fast", "slow"]
    np.testing.assert_allclose(score_windows(group, "loss"), [[5, 6], [9, 14], [4, 4]])


@pytest.mark.usefixtures("skip_rendering")
def test_config_without_ranking_metric_is_not_ranked(loss_directory):
    written = report(loss_directory, by="loss", replay=False)
    assert [score.cohort.label for score in written.findings[0].group.ranking] == ["slow", "fast"]
    assert "Not ranked, because they recorded no loss: silent." in written.text


def test_infinite_value_error_takes_worst_finite_value(simulated):
    for name, last_error in (("slow", 4.0), ("fast", 1.0)):
        errors = {0: [8.0, 8.0], 5: [6.0, np.inf], 10: [last_error, last_error + 1]}
        metrics = [("value_error", step, values) for step, values in errors.items()]
        simulated.add(name, UNFINISHED_RUNS, steps=10, metrics=metrics)
    group = build_single_group(simulated.save())
    assert [score.values.tolist() for score in group.ranking] == [[3.5, 8], [5, 8]]


def test_evaluation_curve_uses_step_axis_under_step_budget(tmp_path):
    runs = [[(0.0, 10)] * 10, [(0.0, 50)] * 2]
    evaluations = [(0, 5, 50, 1.0), (0, 5, 50, 3.0), (0, 10, 100, 4.0), (1, 2, 100, 9.0)]
    simulated = SimulatedResults(tmp_path / "out", evaluate_every=5)
    simulated.add("a", runs, steps=100, evaluations=evaluations)
    group = build_single_group(simulated.save(), by="evaluation")
    curves = compute_first_curves(group, "evaluation")
    assert curves.positions.tolist() == [50, 100]
    assert curves.values.tolist() == [[2, 4], [9, 9]]
    assert group.ranking[0].values.tolist() == [4, 9]


def test_evaluation_curve_has_points_at_evaluate_steps(run):
    results = run("sarsa", "mountain-car", runs=3, steps=900, max_steps=200, evaluate_steps=300)
    curves = compute_first_curves(build_single_group(results), "evaluation")
    expected = pd.DataFrame(results.evaluation).pivot_table("return", "run", "trained_steps")
    assert curves.positions.tolist() == [300, 600, 900]
    np.testing.assert_allclose(curves.values, expected)


def test_evaluation_curve_interpolates_between_evaluations(tmp_path):
    """Each run's return equals its step count, but the runs are evaluated at different steps."""
    evaluations = [(0, 1, step, float(step)) for step in (10, 20, 100)]
    evaluations += [(1, 1, step, float(step)) for step in (10, 90, 100)]
    simulated = SimulatedResults(tmp_path / "out", evaluate_every=1)
    simulated.add("a", [[(0.0, 100)]] * 2, steps=100, evaluations=evaluations)
    group = build_single_group(simulated.save(), by="evaluation")
    curves = compute_first_curves(group, "evaluation")
    assert curves.positions.tolist() == [10, 20, 90, 100]
    assert curves.values.tolist() == [[10, 20, 90, 100]] * 2
