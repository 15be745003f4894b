"""The names, order and caveats of scores, as the summary, the report and its files show them."""

import numpy as np
import pytest

from rlwire.analysis.summary import format_summary
from rlwire.experiment import report
from support.report_files import (
    format_flat_summary,
    make_runs,
    read_report_csv,
    read_report_text,
    update_last_component,
)
from support.simulated import SimulatedResults

pytestmark = pytest.mark.usefixtures("skip_rendering")

DIVERGED_RUN = [(0.0, 1, "diverged")]
# The mean over episodes is 1,000 / 12, and the step-weighted mean is 406.
UNEQUAL_EPISODES = [(10.0, 10)] * 10 + [(450.0, 450)] * 2


@pytest.fixture
def step_budget_results(simulated):
    simulated.add("uneven", [UNEQUAL_EPISODES] * 2, steps=1_000)
    return simulated.add("even", [[(100.0, 100)] * 10] * 2, steps=1_000).save()


def test_summary_return_is_mean_over_complete_episodes(run):
    results = run("random", "gym:CartPole-v1", runs=1, steps=5_000)
    episodes = results.episodes[results.episodes["outcome"] != "budget"]
    rows = [" ".join(line.split()) for line in format_summary(results).splitlines()]
    assert f"return whole run {episodes['return'].mean():.2f}" in rows
    assert any(row.startswith("step-weighted return whole run") for row in rows)


def test_summary_ranks_by_named_step_weighted_return(step_budget_results):
    heading, header, first_row, *_ = format_summary(step_budget_results).splitlines()
    assert "mean step-weighted return" in heading
    assert header.endswith("return (per episode)")
    assert first_row.startswith("uneven")
    assert "406.0 [" in first_row
    assert "83.33 [" in first_row


def test_ranking_files_name_step_weighted_return(step_budget_results):
    written = report(step_budget_results, replay=False)
    top_row, _ = read_report_csv(written)
    assert (top_row["score"], float(top_row["mean"])) == ("step-weighted return, whole run", 406)
    assert float(top_row["return"]) == pytest.approx(1_000 / 12)
    for file_name in ("1-ranking.tex", "1-ranking.md", "report.html"):
        text = read_report_text(written, file_name)
        assert "Score: step-weighted return" in text
        assert "83.33 [" in text


@pytest.mark.parametrize(
    ("measure", "expected"),
    [
        ("return", 1_000 / 12),
        ("discounted_return", 500 / 12),
        ("steps", 1_000 / 12),
        ("step_weighted_discounted_return", 203),
        ("step_weighted_steps", 406),
    ],
)
def test_measure_is_step_weighted_only_if_named_so(step_budget_results, measure, expected):
    rows = read_report_csv(report(step_budget_results, by=measure, replay=False))
    means = {row["label"]: float(row["mean"]) for row in rows}
    assert means["uneven"] == pytest.approx(expected)


def test_return_figure_averages_over_episodes(step_budget_results):
    written = report(step_budget_results, smooth=1_000, replay=False)
    point, _ = read_report_csv(written, "1-return.csv")
    assert float(point["mean"]) == pytest.approx(1_000 / 12)
    point, _ = read_report_csv(written, "1-step-weighted-return.csv")
    assert float(point["mean"]) == pytest.approx(406)


@pytest.fixture
def one_diverged_run(simulated):
    """On two tasks, an agent that scores 500 and has 1 of 30 runs diverged, and a weak one."""
    for task in "xy":
        simulated.add("strong", [DIVERGED_RUN, *make_runs(*[500] * 29)], env=task)
        simulated.add("random", make_runs(*[20, 24] * 15), env=task)
    return simulated.save()


def test_one_diverged_run_does_not_demote_summary_row(one_diverged_run):
    _, _, first_row, *_ = format_summary(one_diverged_run).splitlines()
    assert first_row.split()[:3] == ["strong", "30", "484.0"]


def test_one_diverged_run_does_not_demote_report_ranking(one_diverged_run):
    written = report(one_diverged_run, replay=False)
    top_row, *_ = read_report_csv(written)
    assert (top_row["label"], top_row["rank"], top_row["diverged"]) == ("strong", "1", "1")
    assert "Winner: strong" in written.text
    assert [agent.label for agent in written.across_tasks.agents] == ["strong", "random"]


def test_one_diverged_run_does_not_change_sweep_selection(simulated):
    for task in "xy":
        simulated.add("a", make_runs(*[20] * 8), {"k": "weak"}, env=task)
        simulated.add("a", [DIVERGED_RUN, *make_runs(*[500] * 7)], {"k": "strong"}, env=task)
    written = report(simulated.save(), replay=False)
    assert "on the even runs: a k=strong." in written.text
    assert "a k=strong" in [agent.label for agent in written.across_tasks.agents]


def measure_improvement_width(simulated, scores_by_agent):
    """Run each agent on two variants of one environment, and return the interval's width."""
    for variant in range(2):
        for agent, scores in scores_by_agent.items():
            simulated.add(agent, make_runs(*scores[variant]))
            update_last_component(simulated, "environment", options={"variant": variant})
    (row,) = read_report_csv(report(simulated.save(), replay=False), "all-improvement.csv")
    return float(row["high"]) - float(row["low"])


def test_improvement_interval_keeps_pairing_across_variants(simulated):
    """With every seed, the weaker agent wins on exactly one of the two variants."""
    scores = {"strong": [[5] * 12, [5] * 12], "weak": [[0, 6] * 6, [6, 0] * 6]}
    assert measure_improvement_width(simulated, scores) == pytest.approx(0, abs=1e-9)


def test_improvement_interval_keeps_pairing_across_agents(simulated):
    """One agent gains the same amount with every seed, so the estimate has little variance."""
    seed_effects = np.random.default_rng(0).normal(size=30)
    scores = {"strong": [seed_effects + 0.3] * 2, "weak": [seed_effects] * 2}
    assert measure_improvement_width(simulated, scores) < 0.15  # Unpaired, it is about 0.3.


@pytest.fixture
def edge_sweep(simulated):
    """The largest alpha is selected. It scores 7 on all runs, but 5 on the held-out runs."""
    for alpha, scores in {0.1: (1, 1), 0.2: (2, 2), 0.4: (9, 5)}.items():
        simulated.add("a", make_runs(*scores * 2), {"alpha": alpha})
    return simulated.save()


@pytest.mark.parametrize("file_name", ["1-held-out.tex", "1-held-out.md", "report.html"])
def test_held_out_table_is_exported(edge_sweep, file_name):
    text = read_report_text(report(edge_sweep, replay=False), file_name)
    assert "5.000 [5.000, 5.000]" in text
    assert "alpha=0.4 (largest)" in text


def test_ranking_csv_has_held_out_score_of_selection(edge_sweep):
    selected, *others = read_report_csv(report(edge_sweep, replay=False))
    assert (float(selected["mean"]), float(selected["held_out_mean"])) == (7, 5)
    assert (selected["held_out_runs"], selected["grid_edge"]) == ("2", "alpha=0.4 (largest)")
    assert [row["held_out_mean"] for row in others] == ["", ""]


def test_summary_shows_held_out_score(edge_sweep):
    assert "Held-out score on the odd runs: 5.000 [" in format_summary(edge_sweep)


def test_selection_at_grid_edge_is_flagged(edge_sweep):
    warning = "At the edge of the grid: alpha=0.4 (largest)."
    assert warning in format_summary(edge_sweep)
    assert warning in report(edge_sweep, replay=False).text


def test_interior_or_categorical_selection_is_not_flagged(simulated):
    for alpha, score in {0.1: 1, 0.2: 9, 0.4: 2}.items():
        for basis in ("fourier", "tiles"):
            simulated.add("a", make_runs(score, score), {"alpha": alpha, "basis": basis})
    text = report(simulated.save(), replay=False).text
    assert "on the even runs: a alpha=0.2 basis=fourier." in text
    assert "edge" not in text


def test_held_out_table_marks_sweep_without_odd_runs(simulated):
    simulated.add("a", make_runs(1), {"x": 0}).add("a", make_runs(2), {"x": 1})
    text = read_report_text(report(simulated.save(), replay=False), "1-held-out.md")
    assert "selection runs (biased)" in text


def save_two_agents(directory, tasks, **environment_changes):
    simulated = SimulatedResults(directory)
    for task in tasks:
        for agent in "ab":
            simulated.add(agent, make_runs(1, 2), env=task)
            update_last_component(simulated, "environment", **environment_changes)
    return simulated.save()


def test_headings_name_differing_versions(tmp_path):
    old = save_two_agents(tmp_path / "old", ["car"], version="0.1.0")
    new = save_two_agents(tmp_path / "new", ["car"], version="0.2.0")
    written = report(old, new, replay=False)
    headings = ["car, version 0.1.0, 1 episode", "car, version 0.2.0, 1 episode"]
    assert set(headings) <= set(written.text.splitlines())
    assert {row["environment"] for row in read_report_csv(written)} == set(headings)
    assert "version 0.2.0" in read_report_text(written, "2-ranking.tex")
    assert read_report_csv(written, "2-return.csv")[0]["task"] == "car, version 0.2.0"
    assert written.across_tasks is None


def test_two_versions_count_once_across_tasks(tmp_path):
    old = save_two_agents(tmp_path / "old", ["car", "pole"], version="0.1.0")
    new = save_two_agents(tmp_path / "new", ["car"], version="0.2.0")
    text = report(old, new, replay=False).text
    assert "Normalised scores on 2 tasks" in text
    assert "another version of the task is used: car, version 0.2.0." in text


def test_headings_name_differing_default_options(tmp_path):
    flat = save_two_agents(tmp_path / "flat", ["car"], options={"slope": 0, "mass": 1})
    steep = save_two_agents(tmp_path / "steep", ["car"], options={"slope": 2, "mass": 1})
    headings = {row["environment"] for row in read_report_csv(report(flat, steep, replay=False))}
    assert headings == {"car, slope=0, 1 episode", "car, slope=2, 1 episode"}


@pytest.mark.parametrize(
    ("changes", "caveat"),
    [
        ({"evaluation": "shared"}, "Evaluation shared the training environment: task."),
        (
            {"metrics": [("evaluation/incomplete_snapshot", 1, [1.0])]},
            "Evaluation used an incomplete copy of the training environment: a.",
        ),
        ({"isolated": False}, "Runs were not isolated: a."),
        ({"accepted_changes": ["mine.py changed."]}, "Accepted change: mine.py changed."),
    ],
    ids=["shared evaluation", "incomplete snapshot", "not isolated", "accepted changes"],
)
def test_execution_caveat_is_in_summary_report_and_exports(simulated, changes, caveat):
    results = simulated.add("a", make_runs(1, 2), **changes).add("b", make_runs(1, 2)).save()
    written = report(results, replay=False)
    assert caveat in format_summary(results)
    assert caveat in written.text
    for file_name in ("report.html", "1-ranking.tex", "1-between-agents.md"):
        assert caveat in read_report_text(written, file_name)


def test_separate_evaluation_has_no_caveat(simulated):
    summary = format_summary(simulated.add("a", make_runs(1, 2), evaluation="fresh").save())
    assert not any(word in summary for word in ("shared", "isolated", "change"))


def test_evaluation_only_summary_names_loaded_agents(run):
    trained = run("sarsa", "room", runs=2, episodes=2, max_steps=20, save_agents=True)
    results = run("sarsa", "room", runs=2, max_steps=20, load=trained.folder, evaluate_only=True)
    summary = format_flat_summary(results)
    assert "evaluation return as loaded" in summary
    assert f"with no further training: the agents in {trained.folder}." in summary
    assert "Save and load agents with --runs 30." in summary


def test_evaluation_only_report_names_untrained_agents(tmp_path):
    evaluations = [(0, 0, 0, 1.0)]
    loaded = SimulatedResults(tmp_path / "loaded", load="trained", evaluate_only=True)
    loaded.add("a", [[]], steps=1, evaluations=evaluations, evaluation="shared")
    untrained = SimulatedResults(tmp_path / "untrained", evaluate_only=True)
    untrained.add("b", [[]], steps=1, evaluations=evaluations)
    written = report(loaded.save(), untrained.save(), replay=False)
    assert "Evaluated with no training and no --load: b." in written.text
    assert "shared the training environment" not in written.text
    assert "Learning curves" not in read_report_text(written, "report.html")


def test_loaded_results_from_seed_reusing_release_are_flagged(tmp_path):
    results = SimulatedResults(tmp_path / "out", load="trained").add("a", make_runs(1)).save()
    old_fields = {"format": 2, "versions": {"rlwire": "0.2.0"}}
    results.manifest = results.manifest.model_copy(update=old_fields)
    assert "rlwire 0.2.0 reused the training seeds after --load" in format_summary(results)
