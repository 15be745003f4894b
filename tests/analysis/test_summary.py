"""The summary and the plot that end an experiment, against pandas and values computed by hand."""

import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from rlwire.analysis.measure_names import Window
from rlwire.analysis.plots.curves import LEARNING_CURVE_FILE, draw_learning_curve
from rlwire.analysis.ranking.grouping import build_summary_groups
from rlwire.analysis.summary import format_summary
from rlwire.experiment.storage import tables
from support.report_files import format_flat_summary, make_runs, update_last_component
from support.simulated import SimulatedResults

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


def build_single_cohort(results):
    (group,) = build_summary_groups(results)
    (cohort,) = group.cohorts
    return group, cohort


@pytest.fixture
def sarsa_results(run, monkeypatch):
    """Real results, whose tables are read in many chunks."""
    monkeypatch.setattr(tables, "BLOCK_CHARACTERS", 500)
    return run("sarsa", "mountain-car", runs=8, episodes=10, evaluate=2, evaluate_every=4)


def test_training_scores_match_pandas(sarsa_results):
    group, cohort = build_single_cohort(sarsa_results)
    episodes = pd.DataFrame(sarsa_results.episodes)
    returns = episodes.pivot(index="run", columns="episode", values="return")
    windows = {Window.EARLY: [0, 1], Window.LATE: [8, 9], Window.WHOLE: returns.columns}
    for window, columns in windows.items():
        scores = group.score_cohort(cohort, "return", window).values
        np.testing.assert_allclose(scores, returns[columns].mean(axis=1))
    np.testing.assert_allclose(group.compute_curves(cohort, "return").values, returns)
    late_mean = round(returns[[8, 9]].to_numpy().mean())
    assert f"return last 2 episodes {late_mean}" in format_flat_summary(sarsa_results)


def test_evaluation_scores_match_pandas(sarsa_results):
    group, cohort = build_single_cohort(sarsa_results)
    returns = pd.DataFrame(sarsa_results.evaluation).pivot_table("return", "run", "episode")
    curves = group.compute_curves(cohort, "evaluation")
    assert curves.positions.tolist() == [4, 8, 10]
    np.testing.assert_allclose(curves.values, returns)
    final_scores = group.score_cohort(cohort, "evaluation", Window.LATE).values
    np.testing.assert_allclose(final_scores, returns[10])


def test_summary_ends_with_throughput_and_directory(sarsa_results):
    expected = f"steps/s, in-process link results in {sarsa_results.folder}"
    assert format_flat_summary(sarsa_results).endswith(expected)


def test_diverged_run_is_named_and_takes_worst_value(simulated):
    runs = [[-9.0, 2.0, 3.0, 4.0, 5.0], [1.0, 8.0, (-999.0, 1, "diverged")]]
    results = simulated.add("a", runs).save()
    group, cohort = build_single_cohort(results)
    assert group.compute_curves(cohort, "return").values[1].tolist() == [1, 8, -9, -9, -9]
    scores = {
        window: group.score_cohort(cohort, "return", window).values.tolist() for window in Window
    }
    assert scores == {Window.EARLY: [-9, 1], Window.LATE: [5, -9], Window.WHOLE: [1, -9]}
    assert "1 of 2 runs diverged: run 1." in format_flat_summary(results)


def test_failed_runs_are_named_and_take_worst_value(simulated):
    simulated.add("steady", [[1.0, 2.0]] * 3)
    results = simulated.add("brittle", [[9.0, 9.0], [-30.0, "failed"], ["failed"]]).save()
    (group,) = build_summary_groups(results)
    assert [score.values.tolist() for score in group.ranking] == [[1.5] * 3, [9, -30, -30]]
    expected = "brittle: 2 of 3 runs failed: runs 1, 2. Run 1, in episode 1: it raised"
    assert expected in format_flat_summary(results)


def test_partial_runs_form_separate_group(simulated):
    runs = [[1.0, 2.0, 3.0, 4.0], [50.0, 60.0, "partial"], [70.0, "partial"]]
    results = simulated.add("a", runs).save()
    ended, partial = build_summary_groups(results)
    assert ended.ranking[0].values.tolist() == [2.5]
    assert partial.ranking[0].values.tolist() == [55, 70]
    curves = partial.compute_curves(partial.cohorts[0], "return")
    np.testing.assert_array_equal(curves.values, [[50, 60], [70, np.nan]])
    summary = format_flat_summary(results)
    assert "4 episodes, partial, 2 runs" in summary
    assert "1 of 3 runs done" in summary
    draw_learning_curve(results)
    assert (results.folder / LEARNING_CURVE_FILE).exists()


def test_prediction_task_shows_loop_metrics(run):
    results = run("td", "random-chain", env_options={"states": 10}, runs=2, steps=500, picture=True)
    group, cohort = build_single_cohort(results)
    metrics = pd.DataFrame(results.metrics)
    for name in ("value_error", "eta", "reward"):
        expected = metrics[metrics["name"] == name].pivot_table("value", "run", "step")
        curves = group.compute_curves(cohort, name)
        np.testing.assert_allclose(curves.positions, expected.columns)
        np.testing.assert_allclose(curves.values, expected)
    summary = format_flat_summary(results)
    assert "td_error" not in summary
    for title in ("value error", "η", "reward per step"):
        assert f"{title} last 100 steps" in summary
    with Image.open(results.folder / LEARNING_CURVE_FILE) as image:
        assert image.width > 2 * image.height  # Three panels.


EDGE_CASES = {
    "one episode": ({"runs": [[3.0]]}, "whole run 3.000 One run gives no interval"),
    "no whole episode": ({"runs": [[(-5.0, 5, "budget")]] * 2, "steps": 5}, "100% of the steps"),
    "stuck at the end": ({"runs": [[(1.0, 1), (0.0, 9, "budget")]], "steps": 10}, "90% of the"),
    "all failed": ({"runs": [["failed"]] * 2}, "n/a a: 2 of 2 runs failed"),
    "all failed by step": ({"runs": [["failed"]] * 2, "steps": 5}, "n/a a: 2 of 2 runs failed"),
    "all diverged": ({"runs": [[(0.0, 1, "diverged")]] * 9}, "n/a a: 9 of 9 runs diverged"),
    "huge": ({"runs": [[1e307, -1e307 * run] for run in range(9)]}, "e+307"),
    "not finite": ({"runs": [[np.inf, 1.0], [-np.inf, 2.0]]}, "had no finite score"),
    "sampled": ({"runs": [[1.0]], "sampling_steps": 5_000}, "5,000 sampling steps before"),
}


@pytest.mark.parametrize("case", EDGE_CASES)
def test_edge_case_is_explained_and_plotted(simulated, case):
    arguments, expected = EDGE_CASES[case]
    results = simulated.add("a", **arguments).save()
    assert expected in format_flat_summary(results)
    draw_learning_curve(results)
    with Image.open(results.folder / LEARNING_CURVE_FILE) as image:
        assert image.format == "PNG"


def test_summary_names_unfinished_and_failed_configs(tmp_path):
    simulated = SimulatedResults(tmp_path / "out", runs=3).add("unfinished", [[2.0]])
    summary = format_flat_summary(simulated.add("broken", [], error="it raised KeyError").save())
    assert "unfinished: 1 of 3 runs done." in summary
    assert "broken: 0 of 3 runs done. It failed: it raised KeyError" in summary


def test_summary_names_unrepeatable_component(simulated):
    update_last_component(simulated.add("noisy", [[1.0]]), "agent", repeatable=False)
    assert "Not repeatable: noisy." in format_summary(simulated.save())


@pytest.mark.parametrize(
    ("transport", "expected"),
    [
        (None, "direct link"),
        ("local", "direct link over the local channel"),
        ("grpc+local", "direct link over gRPC and the local channel"),
    ],
)
def test_summary_names_transport(simulated, transport, expected):
    results = simulated.add("a", [[1.0]], link="direct", transport=transport).save()
    assert f"{expected} results in" in format_flat_summary(results)


def test_large_sweep_is_truncated_but_shows_every_agent(simulated):
    simulated.add("\x1b[2Jbaseline", [[-1.0]] * 10)
    for index in range(300):
        simulated.add("swept", [[float(index)]] * 10, {"x": index})
    summary = format_summary(simulated.save())
    assert len(summary.splitlines()) < 20
    assert "And 291 more." in summary
    assert "swept x=299" in summary.splitlines()[2]
    assert "\\x1b[2Jbaseline" in summary


def test_episode_table_is_streamed_once(simulated, monkeypatch):
    results = simulated.add("a", [[1.0] * 30_000] * 2).save()
    monkeypatch.setattr(tables, "BLOCK_CHARACTERS", 2**14)
    tracemalloc.start()
    build_summary_groups(results)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 60_000 * tables.EPISODES.dtype.itemsize / 10
    (results.folder / "episodes.csv").unlink()
    draw_learning_curve(results)
    assert "last 6,000 episodes 1.000" in format_flat_summary(results)


def test_few_runs_warning_appears_once(simulated):
    simulated.add("a", [[1.0]] * 3).add("a", [[1.0]] * 3, env="other")
    assert format_summary(simulated.save()).count("3 runs are too few") == 1


@pytest.mark.slow
def test_short_summary_does_not_import_scipy_statistics(simulated):
    simulated.add("a", make_runs(1, 2, 3, 4), {"x": 0}).add("a", make_runs(2, 5, 4, 9), {"x": 1})
    script = """
import sys
from rlwire.analysis.plots.curves import draw_learning_curve
from rlwire.analysis.summary import format_summary
from rlwire.experiment import load
results = load(sys.argv[1])
format_summary(results)
draw_learning_curve(results)
print(*sys.modules)
"""
    command = [sys.executable, "-c", script, simulated.save().folder]
    modules = set(subprocess.check_output(command, text=True).split())
    assert "matplotlib" in modules
    assert not modules & {"scipy.special", "scipy.stats"}
