"""`rlwire export` with no environment, and the errors of `--load`."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import onnxruntime
import pytest
from programs.commands import get_pipe_spec

from rlwire.cli.export import export_policy
from rlwire.experiment import Stepper, load, run_study
from rlwire.glue.errors import OptionError
from support import ROOT
from support.frozen_cases import PATH

PAIR = "sarsa", "mountain-car"
ORDER_3 = {"agent_options": {"order": 3}}
SHORT = {"episodes": 1, "max_steps": 50}


def make_faster_car():
    env = gymnasium.make("MountainCar-v0")
    low, high = np.float32([[-1.2, -0.07], [0.6, 0.09]])
    env.observation_space = gymnasium.spaces.Box(low, high)
    return env


def edit_config(directory, edit):
    path = directory / "experiment.json"
    manifest = json.loads(path.read_text())
    edit(manifest["configs"][0])
    path.write_text(json.dumps(manifest))


@pytest.mark.slow
def test_export_needs_no_server_of_the_environment(run, serve, monkeypatch):
    server = serve("env", f"{PATH}:Walk", env={"RLWIRE_TOKEN": "secret"})
    Path("token").write_text("secret")
    results = run("sarsa", server.address, runs=1, steps=20, save_agents=True, token_file="token")
    server.stop()
    export_policy(results.folder)
    assert onnxruntime.InferenceSession("policy.onnx").get_inputs()[0].shape == ["batch", 2]


def test_export_needs_no_program_of_the_environment(run, forbid_environments):
    results = run("sarsa", get_pipe_spec("walk"), runs=1, steps=20, save_agents=True)
    edit_config(results.folder, lambda config: config["environment"].update(spec="lines:1"))
    forbid_environments()
    export_policy(results.folder)
    assert onnxruntime.InferenceSession("policy.onnx").get_inputs()[0].name == "observation"


def test_earlier_results_of_a_program_give_upgrade_step_without_blocking(train):
    directory = train(*PAIR).folder
    edit_config(directory, lambda config: config["environment"].update(spec="lines:1"))
    edit_config(directory, lambda config: config["task"].pop("message"))
    with pytest.raises(OptionError, match="--evaluate-only --save-agents"):
        export_policy(directory, trust=True)


def test_export_writes_and_names_best_run(trained, capsys):
    final_returns = trained.episodes["return"].reshape(3, -1)[:, -2:].mean(axis=1)
    export_policy(trained.folder)
    best_run = final_returns.argmax()
    assert f"run {best_run} of sarsa on mountain-car, the best of 3" in capsys.readouterr().out
    model = onnxruntime.InferenceSession("policy.onnx")
    ((values,),) = model.run(["values"], {"observation": np.zeros((1, 2))})
    np.testing.assert_allclose(values, trained.load_agent(run=best_run).get_values([0, 0]), 1e-5)


def test_export_refuses_python_agent(train):
    with pytest.raises(OptionError, match="rlwire serve takes any saved agent"):
        export_policy(train(f"{PATH}:Counter", f"{PATH}:Walk").folder)


def test_load_with_another_order_names_order_first(trained, run):
    with pytest.raises(OptionError, match="saved with order = 3, but this agent has"):
        run(*PAIR, load=trained.folder, runs=3, **SHORT)


def test_load_with_another_bound_names_it(trained, run):
    expected = r"observation\[1\] ranges from -0.07 to 0.09, expected -0.07 to 0.07"
    with pytest.raises(OptionError, match=expected):
        run("sarsa", make_faster_car, load=trained.folder, in_process=True, **ORDER_3, **SHORT)


def test_load_with_ambiguous_match_names_the_differing_option(run):
    study = {
        "agents": {"sarsa": {"grid": {"alpha": [0.001, 0.002]}}},
        "environments": {"mountain-car": {}},
    }
    run_study(study, out="sweep", runs=1, save_agents=True, workers=1, picture=False, **SHORT)
    with pytest.raises(OptionError, match=r"2 saved agents that could match.*differ in alpha"):
        run(*PAIR, load="sweep", **SHORT)


def test_load_with_more_runs_than_saved_gives_both_counts(trained, run):
    with pytest.raises(OptionError, match="saved agents for 3 runs, but this experiment has 5"):
        run(*PAIR, load=trained.folder, runs=5, **ORDER_3, **SHORT)


def test_runs_default_to_saved_count(trained, run):
    assert len(run(*PAIR, load=trained.folder, **ORDER_3, **SHORT).runs) == 3


@pytest.mark.parametrize("is_earlier_release", [False, True])
def test_mountain_car_agent_loads_on_gymnasium_task(trained, is_earlier_release):
    results = load(ROOT / "tests/experiment/format-2") if is_earlier_release else trained
    agent = results.load_agent(config=0, run=0)
    options = {name: agent.options[name] for name in ("basis", "order", "bounds")}
    with Stepper("sarsa", "gym:MountainCar-v0", agent_options=options) as stepper:
        stepper.set_state(results.state(0))
        np.testing.assert_allclose(stepper.values([0, 0]), agent.get_values([0, 0]), 1e-4)
