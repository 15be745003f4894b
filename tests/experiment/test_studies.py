import runpy
import sys
import textwrap
import threading
import tomllib

import numpy as np
import psutil
import pytest

from rlwire.experiment import load, run_study
from rlwire.experiment.config.validation import validate_settings
from rlwire.experiment.incomplete import IncompleteError
from rlwire.glue.errors import RlwireError
from support import ROOT, assert_same_rows, count_rows, run_cli, wait_until
from support.cases import FirstAction

SWEEP = """
runs = 6
episodes = 3
max_steps = 200

[agents.sarsa]
options = { order = 3 }
grid = { alpha = [0.001, 0.01], lambda = [0.5, 0.9] }

[agents.baseline]
use = "random"

[environments.car]
use = "mountain-car"
steps = 250

[environments.acrobot]
"""


@pytest.fixture
def study(tmp_path):
    def run_study_text(text, **flags):
        (tmp_path / "study.toml").write_text(textwrap.dedent(text))
        return run_study("study.toml", **{"picture": False, "workers": 1} | flags)

    return run_study_text


def test_study_config_equals_single_run(study, run):
    results = study(SWEEP)
    assert len(results.configs) == 10
    config = results.configs[2]
    assert config.label == "sarsa alpha=0.01 lambda=0.5 on car"
    assert config.swept == {"agent.alpha": 0.01, "agent.lambda": 0.5}
    options = {"order": 3, "alpha": 0.01, "lambda": 0.5}
    expected = run("sarsa", "mountain-car", agent_options=options, runs=6, steps=250, max_steps=200)
    rows = results.episodes[results.episodes["config"] == 2]
    rows["config"] = 0
    np.testing.assert_array_equal(rows, expected.episodes)
    assert (results.episodes["config"] == 9).sum() == 6 * 3
    assert (results.folder / "study.toml").read_text() == SWEEP


def test_flags_override_study_file(study):
    results = study(SWEEP, runs=2, episodes=1)
    assert len(results.episodes) == 10 * 2


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, (10, 5, None)),
        ({"evaluate": 0}, (0, None, None)),
        ({"evaluate_steps": 7}, (10, None, 7)),
        ({"evaluate_only": True}, (10, None, None)),
    ],
)
def test_flag_removes_contradicting_setting(flags, expected):
    settings, _ = validate_settings({"evaluate_every": 5}, flags)
    assert (settings.evaluate, settings.evaluate_every, settings.evaluate_steps) == expected


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("runs = 6", "rnus = 6", "rnus is not a key of a study. Did you mean runs?"),
        ("runs = 6", "runs = 0", "runs=0: it should be from 1"),
        ("runs = 6", "runs = true", "runs"),
        ("runs = 6", "runs = ", "not valid TOML"),
        ("options = { order = 3 }", "order = 3", "agents.sarsa.order is not a key"),
        ("order = 3", "ordr = 3", "agents.sarsa on environments.car: .* Did you mean order?"),
        ("order = 3", "alpha = 3", "agents.sarsa.grid.alpha is also under options"),
        ("[0.5, 0.9]", "[0.5, 1.9]", "agents.sarsa on .* lambda=1.9"),
        ("[0.5, 0.9]", "0.5", "agents.sarsa.grid.lambda is .*expected a list"),
        ("[0.5, 0.9]", "[]", "agents.sarsa.grid.lambda is .*expected a list"),
        ('use = "random"', 'use = "random"\nlabel = "sarsa"', "the same label as agents.sarsa"),
        ('use = "random"', 'use = ["random", "td"]', "replicas of one server"),
        ('use = "random"', "", "agents.baseline: there is no agent"),
        ("steps = 250", "steps = 250\nepisodes = 2", "environments.car: .* not both"),
        ("[environments.acrobot]", "[environments.acrobot]\nseed = 1", "environments.acrobot.seed"),
        ("[0.5, 0.9]", str(list(range(9_999))), "The limit is 10,000"),
    ],
    ids=lambda text: text[:20],
)
def test_invalid_study_is_refused_before_any_run(study, tmp_path, old, new, message):
    with pytest.raises(RlwireError, match=message):
        study(SWEEP.replace(old, new))
    assert not (tmp_path / "results").exists()


def test_study_saved_on_windows_gives_same_rows(study, tmp_path):
    (tmp_path / "windows.toml").write_text(SWEEP, "utf-8-sig", newline="\r\n")
    assert_same_rows(run_study("windows.toml", picture=False), study(SWEEP))


def test_failing_config_does_not_stop_others(study, faulty_server):
    text = f"""
        runs = 2
        episodes = 2
        [agents.random]
        [environments.corridor]
        use = "{faulty_server}"
        grid = {{ fault = ["nan-reward", "none"] }}
    """
    with pytest.raises(IncompleteError, match=r"1 of 2 configurations failed.*nan") as failure:
        study(text)
    results = failure.value.results
    assert results.manifest.status == "failed"
    assert [bool(config.error) for config in results.configs] == [True, False]
    assert results.runs["outcome"].tolist() == ["failed"] * 2 + ["finished"] * 2
    assert set(results.episodes["config"]) == {1}


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/studies/*.toml")), ids=lambda p: p.name)
def test_example_study_runs(path):
    results = run_study(path, runs=2, steps=50, max_steps=20, picture=False)
    assert len(results.runs) == 2 * len(results.configs)


def test_dict_study_equals_file_and_may_hold_class(study):
    as_dict = tomllib.loads(SWEEP)
    results = run_study(as_dict, picture=False, workers=1)
    assert_same_rows(results, study(SWEEP))
    assert tomllib.loads((results.folder / "study.toml").read_text()) == as_dict

    agents = {"left": {"use": FirstAction, "label": "Always left"}}
    results = run_study(as_dict | {"agents": agents}, runs=1, picture=False, workers=1)
    assert results.configs[1].label == "Always left on acrobot"
    assert results.episodes["return"][-3:].tolist() == [-200] * 3


@pytest.mark.slow
def test_optuna_example_scores_choice_on_fresh_seeds(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["optuna_search.py", "3"])
    names = runpy.run_path(str(ROOT / "examples/studies/optuna_search.py"), run_name="__main__")
    search = names["search"]
    final = names["final"]
    assert len({trial.value for trial in search.trials}) > 1
    assert final.configs[0].agent.options["alpha"] == search.best_params["alpha"]
    assert final.manifest.settings.seed == 1
    assert final.episodes["return"].mean() == pytest.approx(search.best_value, rel=0.2)


@pytest.mark.slow
def test_cli_runs_study_with_two_workers(study):
    expected = study(SWEEP)
    result = run_cli("run", "study.toml", "--workers", 2, "--no-picture", "--out", "shared")
    assert result.returncode == 0, result.stderr
    assert_same_rows(load("shared"), expected)


@pytest.mark.slow
def test_dask_gives_same_rows_after_worker_is_killed(study, tmp_path):
    from distributed import Client, LocalCluster

    (tmp_path / "mine.py").write_text(
        "import time\n"
        "import gymnasium\n"
        "class Slow(gymnasium.Wrapper):\n"
        "    def __init__(self):\n"
        "        super().__init__(gymnasium.make('CartPole-v1'))\n"
        "        time.sleep(0.05)\n"
    )
    text = SWEEP.replace(", lambda = [0.5, 0.9]", "")
    text += "\n[environments.python]\nuse = 'mine.py:Slow'\n"
    expected = study(text, in_process=True)
    settings = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **settings) as cluster, Client(cluster) as client:
        worker = psutil.Process(next(iter(client.run(lambda: psutil.Process().pid).values())))

        def kill_worker():
            wait_until(lambda: count_rows(tmp_path / "dask/runs.csv") > 0, 120)
            (tmp_path / "mine.py").unlink()  # Workers get the file from the controller.
            worker.kill()

        killer = threading.Thread(target=kill_worker)
        killer.start()
        on_dask = study(text, dask=cluster.scheduler_address, workers=None, lanes=3, out="dask")
        killer.join()
    assert not worker.is_running()
    assert_same_rows(on_dask, expected)
