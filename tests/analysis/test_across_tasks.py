"""The ranking across tasks: normalisation, sweep selection, exclusions and intervals."""

import numpy as np
import pandas as pd
import pytest

from rlwire.analysis.plots.across_tasks import plot_iqm
from rlwire.analysis.plots.palette import AgentStyles
from rlwire.analysis.ranking.across_tasks import AcrossTasks
from rlwire.analysis.ranking.grouping import build_summary_groups
from rlwire.experiment import report
from support import run_cli
from support.report_files import make_runs, read_report_text, update_last_component
from support.simulated import SimulatedResults

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def rank_across_tasks(simulated):
    return AcrossTasks(build_summary_groups(simulated.save()))


@pytest.fixture
def two_task_sweep(simulated):
    """On the even runs, x=0 is best on one task and x=2 on the other, but x=1 is best overall."""
    scores_by_task = {
        "small": [(10, 2), (8, 6), (0, 0)],
        "large": [(100, 100), (260, 180), (300, 200)],
    }
    for task, settings in scores_by_task.items():
        for x, scores in enumerate(settings):
            simulated.add("swept", make_runs(*scores * 2), {"x": x}, env=task)
        plain_score = 8 if task == "small" else 260
        simulated.add("plain", make_runs(*[plain_score] * 4), env=task)
    return simulated.add("only here", make_runs(1, 1, 1, 1), env="small")


def test_swept_agent_has_per_task_and_single_setting_rows(two_task_sweep):
    agents = rank_across_tasks(two_task_sweep).agents
    scores = {agent.label: np.concatenate(agent.normalised_scores).tolist() for agent in agents}
    assert scores == {
        "plain": [0.8] * 8,
        "swept x=1": [0.6, 0.6, 0.4, 0.4],
        "swept, best per task": [0.2, 0.2, 0.5, 0.5],
    }


def test_notes_name_excluded_agent_and_grid_edge(two_task_sweep):
    exclusion, grid_edge = rank_across_tasks(two_task_sweep).notes
    assert exclusion == "Excluded, because they did not run on every task: only here."
    assert grid_edge.endswith('a wider grid may improve these: "swept, best per task".')


def test_improvement_compares_each_agent_once(two_task_sweep):
    ((first, second, probability),) = rank_across_tasks(two_task_sweep).improvements
    assert (first.agent_label, second.agent_label, probability.mean) == ("plain", "swept", 1)


@pytest.mark.usefixtures("skip_rendering")
def test_choices_table_marks_grid_edges(two_task_sweep):
    text = read_report_text(report(two_task_sweep.save(), replay=False), "all-choices.md")
    assert "x=0 (smallest)" in text
    assert "x=2 (largest)" in text


@pytest.mark.slow
def test_cli_applies_labels_and_normalisation_to_files(two_task_sweep):
    results = two_task_sweep.save()
    flags = ["--label", "plain=Sarsa(λ) & co", "--label", "x=α", "--normalise", "small=0,20"]
    process = run_cli("report", results.folder, "--no-replay", *flags)
    assert process.returncode == 0, process.stderr
    assert "swept α=1" in process.stdout
    assert "On tasks without --normalise, 0 is the worst" in process.stdout
    directory = results.folder / "report"
    runs = pd.read_csv(directory / "all-runs.csv").query("label == 'Sarsa(λ) & co'")
    assert runs["normalised"].tolist() == [0.4] * 4 + [0.8] * 4
    assert pd.read_csv(directory / "all-iqm.csv")["value"][0] == pytest.approx(0.6)
    latex = " ".join((directory / "all-scores.tex").read_text().split())
    assert r"{Sarsa(\ensuremath{\lambda}) \& co} & 8.000 [" in latex
    for name in ("curves", "profile", "improvement"):
        assert (directory / f"all-{name}.pdf").exists()


@pytest.fixture
def groups_with_failed_runs(simulated):
    for task in "xy":
        simulated.add("brittle", [["failed"], *make_runs(*[9] * 7)], env=task)
        simulated.add("steady", make_runs(*range(8)), env=task)
    return build_summary_groups(simulated.save())


def test_failed_run_is_normalised_to_zero(groups_with_failed_runs):
    brittle, _ = AcrossTasks(groups_with_failed_runs).agents
    assert (brittle.label, brittle.normalised_scores[0].tolist()) == ("brittle", [0] + [1] * 7)


def test_iqm_figure_counts_failed_runs(groups_with_failed_runs):
    styles = AgentStyles(groups_with_failed_runs)
    (axes,) = plot_iqm(AcrossTasks(groups_with_failed_runs), styles).panels
    labels = [text.get_text() for text in axes.get_yticklabels()]
    assert labels == ["brittle (2 diverged or failed)", "steady"]


def test_notes_name_unscored_tasks_and_unfinished_agents(simulated):
    simulated.add("a", [["failed"]] * 2, env="broken")
    for task in "xy":
        simulated.add("a", make_runs(1, 2), env=task).add("b", make_runs(9), env=task)
    exclusion, unfinished = rank_across_tasks(simulated).notes
    assert exclusion.endswith("--evaluate-only: broken.")
    assert unfinished.endswith("may bias these: b.")


def test_rounding_error_is_not_improvement(simulated):
    for task, other_score in (("all tie", 0.3), ("some tie", 1.0)):
        simulated.add("a", make_runs(0.1 + 0.2, other_score), env=task)
        simulated.add("b", make_runs(0.3, other_score), env=task)
    (improvement,) = rank_across_tasks(simulated).improvements
    assert improvement.probability.mean == 0.5


@pytest.mark.usefixtures("skip_rendering")
def test_single_task_directories_are_aggregated(tmp_path):
    all_results = [
        SimulatedResults(tmp_path / f"{agent}-{task}")
        .add(agent, make_runs(score, 2), env=task)
        .save()
        for agent, score in (("a", 0), ("b", 4))
        for task in "xy"
    ]
    agents = report(*all_results, replay=False).across_tasks.agents
    means = [(agent.label, agent.aggregate.mean.mean) for agent in agents]
    assert means == [("b", 0.75), ("a", 0.25)]


def test_environment_variants_are_resampled_together(tmp_path):
    """A run has the same score on every variant, so five variants are no more data than two."""
    all_scores = np.random.default_rng(2).normal(size=(2, 12))

    def measure_interval_widths(task_count, are_variants):
        simulated = SimulatedResults(tmp_path / f"{task_count}-{are_variants}")
        for task in range(task_count):
            for agent, scores in zip("ab", all_scores, strict=True):
                name = "task" if are_variants else f"task {task}"
                simulated.add(agent, make_runs(*scores), env=name)
                update_last_component(simulated, "environment", options={"size": task})
        results = rank_across_tasks(simulated)
        estimates = [results.agents[0].aggregate.mean, results.improvements[0].probability]
        return np.array([estimate.high - estimate.low for estimate in estimates])

    widths = measure_interval_widths(5, are_variants=True)
    assert widths == pytest.approx(measure_interval_widths(2, are_variants=True))
    assert (widths > 2 * measure_interval_widths(5, are_variants=False)).all()


@pytest.mark.parametrize("outlier_task", ["x", "y"])
def test_held_out_run_does_not_affect_single_setting(simulated, outlier_task):
    for task, even_scores in {"x": (10, 5, 0), "y": (0, 6, 10)}.items():
        odd_score = 1_000 if task == outlier_task else 0
        for setting, even_score in enumerate(even_scores):
            simulated.add("a", make_runs(even_score, odd_score), {"k": setting}, env=task)
    agents = rank_across_tasks(simulated).agents
    assert [agent.label for agent in agents if agent.is_single_setting] == ["a k=1"]
