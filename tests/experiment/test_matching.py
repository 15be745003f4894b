"""Configurations are matched by their labels and options: for --load, and for an edited study."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from rlwire.experiment import load, resume, run_study
from rlwire.experiment.config.matching import SavedConfigIndex
from rlwire.experiment.config.study_file import read_study
from rlwire.experiment.config.validation import Settings
from rlwire.experiment.resumption import merge_study
from rlwire.glue.errors import OptionError
from support import ROOT, assert_same_rows

CAR = {"mountain-car": {"max_steps": 200}}


def make_configs(agents, environments=CAR, **settings):
    study = read_study({"agents": agents, "environments": environments})
    return study.make_experiment(Settings(**settings), {}).configs


def merge_studies(stored_agents, edited_agents, stored_settings=None, edited_settings=None):
    stored = {"agents": stored_agents, "environments": CAR, **(stored_settings or {})}
    edited = {"agents": edited_agents, "environments": CAR, **(edited_settings or {})}
    stored_study = read_study(stored)
    Path("study.toml").write_text(stored_study.text)
    experiment = stored_study.make_experiment(Settings(**stored_study.settings), {})
    return merge_study(experiment, Path(), read_study(edited), {})[0]


def make_table(**options):
    return {"use": "sarsa", "options": options}


def make_sweep(*alphas, **options):
    return {"sarsa": {"grid": {"alpha": alphas}, "options": options}}


def run_small_study(agents, out, **settings):
    plan = {"runs": 2, "episodes": 3, "agents": agents, "environments": CAR}
    return run_study(plan | settings, out=out, picture=False, workers=1)


@pytest.mark.parametrize(
    ("saved", "agents", "named", "expected"),
    [
        (make_sweep(1, 2), make_sweep(2.0, 1.0), True, [[1], [0]]),
        (make_sweep(1, 2), make_sweep(2, 3, epsilon=0), True, [[1], []]),
        (make_sweep(1, 2), {"best": make_table(alpha=2, epsilon=0)}, True, [[1]]),
        (make_sweep(1, 2), {"sarsa": {}}, True, [[]]),
        (
            {"a": make_table(epsilon=1), "b": make_table(epsilon=0)},
            {"a": make_table(epsilon=0)},
            True,
            [[0]],
        ),
        ({"sarsa": {}, "fast": make_table(alpha=2)}, {"sarsa": make_table(alpha=2)}, False, [[1]]),
        (
            {"a": make_table(alpha=1), "b": make_table(order=2)},
            {"c": make_table(alpha=1, order=2)},
            True,
            [[0, 1]],
        ),
        ({"only": make_table()}, make_sweep(1, 2), True, [[0], [0]]),
    ],
)
def test_saved_agents_match_by_label_and_options(saved, agents, named, expected):
    saved = SavedConfigIndex(make_configs(saved))
    assert [
        [s.index for s in saved.find_matches(c, named)] for c in make_configs(agents)
    ] == expected


def test_saved_agents_match_by_task():
    saved = SavedConfigIndex(make_configs(make_sweep(1, 2), {"room": {}, "acrobot": {}}))
    requested = make_configs(
        make_sweep(2), {"acrobot": {}, "renamed": {"use": "room"}, "mountain-car": {}}
    )
    assert [[s.index for s in saved.find_matches(c, True)] for c in requested] == [[3], [1], []]


def test_each_label_loads_its_own_weights():
    trained = run_small_study(make_sweep(0.01, 1e-6), "trained", save_agents=True)
    loaded = run_small_study(
        make_sweep(1e-6, 0.01), "loaded", load="trained", evaluate_only=True, save_agents=True
    )
    before, after = (
        [np.frombuffer(results.state(1, config).partition(b"\n")[2]) for config in (0, 1)]
        for results in (trained, loaded)
    )
    np.testing.assert_allclose(after, before[::-1], rtol=1e-6)
    assert not np.allclose(*before)
    with pytest.raises(OptionError, match=r"no saved agents that match sarsa alpha=0\.5"):
        run_small_study(make_sweep(0.5, 0.01), "refused", load="trained")


def test_diverged_run_stays_diverged_after_load():
    trained = run_small_study(make_sweep(0.01, 1e6), "trained", save_agents=True)
    outcomes = ["finished"] * 2 + ["diverged"] * 2
    assert trained.runs["outcome"].tolist() == outcomes
    loaded = run_small_study(make_sweep(0.01, 1e6), "loaded", load="trained", evaluate_only=True)
    assert loaded.runs["outcome"].tolist() == outcomes
    assert np.unique(loaded.evaluation["config"]).tolist() == [0]


def test_resume_accepts_extended_source_but_not_retrained_one():
    run_small_study(make_sweep(0.01), "trained", save_agents=True)
    run_small_study(make_sweep(0.01), "loaded", load="trained", evaluate_only=True)
    resume("trained", runs=3, picture=False)
    assert len(resume("loaded", runs=3, picture=False).runs) == 3
    shutil.rmtree("trained")
    run_small_study(make_sweep(0.01), "trained", save_agents=True, runs=4, episodes=1)
    with pytest.raises(OptionError, match="not those that this experiment began with"):
        resume("loaded", runs=4)


def test_format_1_agents_load_with_saved_basis(run):
    directory = ROOT / "tests/experiment/format-1"
    again = run("sarsa", "mountain-car", runs=2, load=directory, evaluate_only=True, evaluate=2)
    assert abs(again.evaluation["steps"] - load(directory).evaluation["steps"]).max() <= 2


def test_merged_study_has_rows_of_whole_study():
    run_small_study(make_sweep(0.02), "grown")
    whole = run_small_study(make_sweep(0.02, 0.01), "whole", runs=3)
    Path("edited.toml").write_text(Path("whole/study.toml").read_text())
    assert_same_rows(resume("grown", study="edited.toml", picture=False), whole)


def test_merged_study_keeps_config_indices():
    merged = merge_studies({"sarsa": make_table(alpha=1), "random": {}}, make_sweep(2, 1.0)).configs
    assert [(c.index, c.label, c.swept) for c in merged] == [
        (0, "sarsa alpha=1.0", {"agent.alpha": 1}),
        (1, "random", {}),
        (2, "sarsa alpha=2", {"agent.alpha": 2}),
    ]


def test_merged_study_refuses_incompatible_edits():
    with pytest.raises(OptionError, match="already hold sarsa alpha=1, with other options"):
        merge_studies(make_sweep(1), make_sweep(1, order=3))
    with pytest.raises(OptionError, match="seed is 0 in the results, but 1 in the study"):
        merge_studies(make_sweep(1), make_sweep(1), {}, {"seed": 1})


def test_merged_study_cannot_shrink_budget():
    run_small_study(make_sweep(0.01), "out")
    edited = {"runs": 2, "episodes": 2, "agents": make_sweep(0.01), "environments": CAR}
    with pytest.raises(OptionError, match=r"alpha=0\.01 have 3 episodes.*not 2 episodes"):
        resume("out", study=edited)


def test_merged_study_adds_runs():
    assert merge_studies(make_sweep(1), make_sweep(1), {"runs": 5}, {"runs": 7}).settings.runs == 7
