"""The spec `saved:DIR`, and the agreement of every way to use a saved agent."""

import shutil
import sys

import numpy as np
import onnxruntime
import pytest
from conformance.faulty import filter_by_status, run_check

from rlwire.agents.registry import BASES
from rlwire.cli.export import export_policy
from rlwire.experiment import Stepper, resume, run_study
from rlwire.glue.errors import OptionError
from support import assert_same_rows, list_returns
from support import frozen_cases as cases
from support.policy_client import call_act, open_policy_server

WALK = f"{cases.PATH}:Walk"
NORMALIZED_WALK = f"{cases.PATH}:make_normalized_walk"
COUNTER = f"{cases.PATH}:Counter"
SHORT = {"runs": 2, "episodes": 2, "max_steps": 200}
LINEAR = {"basis": "identity", "alpha": 0.01}
BASIS_OPTIONS = {"pvf": {"features": 9, "nodes": 40, "walks": 5}}


def export_model(directory, **flags):
    export_policy(directory, **flags)
    return onnxruntime.InferenceSession("policy.onnx")


@pytest.mark.parametrize(
    ("learner", "basis"),
    [
        *(("sarsa", basis) for basis in BASES),
        *((name, "fourier") for name in ("expected-sarsa", "q-learning", "fitted-q", "ibp-v")),
        ("fitted-q", "random-fourier"),
    ],
)
def test_every_interface_chooses_same_actions(train, forbid_environments, learner, basis):
    env = "room" if basis == "tabular" else "mountain-car"
    options = {"basis": basis, **BASIS_OPTIONS.get(basis, {})}
    results = train(learner, env, agent_options=options, runs=2, steps=1_200, max_steps=200)
    forbid_environments()
    flags = {"steps": 100, "max_steps": 10, "record": True, "save_agents": False}
    env_options = {} if env == "room" else {"start": "uniform"}
    records = train(f"saved:{results.folder}", env, env_options=env_options, **flags).transitions(0)
    observations, expected = np.array(records["observation"]), records["action"].tolist()
    assert len(set(expected)) > 1
    agent = results.load_agent()
    assert [agent.act(observation) for observation in observations] == expected
    with open_policy_server(agent) as channel:
        assert call_act(channel, observations=observations.tolist())["actions"] == expected
    model = export_model(results.folder)
    inputs = {"observation": observations.astype(agent.observation_space.dtype)}
    assert model.run(["action"], inputs)[0].tolist() == expected


@pytest.mark.parametrize("env", ["mountain-car", "room", "random-chain"])
def test_saved_pvf_graph_gives_same_features_as_environment(train, forbid_environments, env):
    options = {"basis": "pvf", "features": 6} | ({"walks": 5} if env == "mountain-car" else {})
    results = train("td", env, agent_options=options, runs=2)
    with Stepper("td", env, agent_options=options, run=1) as stepper:
        observations = [stepper.start().observation, stepper.step().observation]
        batch = stepper.task.observations.stack(observations, "observation")
        expected = stepper._agent.basis.matrix(batch)
    forbid_environments()
    actual = results.load_agent(run=1).basis.compute_features(observations)
    np.testing.assert_array_equal(actual, expected)


def test_saved_agent_repeats_evaluation_of_its_run(trained, run):
    flags = {"env_options": {"start": "rest"}, "max_steps": 500}
    loaded = run(
        "sarsa",
        "mountain-car",
        agent_options={"order": 3},
        load=trained.folder,
        runs=3,
        evaluate_only=True,
        evaluate=1,
        **flags,
    )
    spec = f"saved:{trained.folder}"
    frozen = run(spec, "mountain-car", agent_options={"run": 1}, runs=2, episodes=3, **flags)
    assert list_returns(frozen) == [loaded.evaluation["return"][1]] * 6


def test_results_name_the_selected_run(trained, run):
    results = run(f"saved:{trained.folder}", "mountain-car", **SHORT)
    assert results.configs[0].agent.options == {"config": 0, "run": trained.load_agent().run}


def test_study_sweeps_saved_runs(trained, tmp_path):
    shutil.copytree(trained.folder, tmp_path / "studies/trained")
    study = tmp_path / "studies/study.toml"
    study.write_text(
        '[agents.frozen]\nuse = "saved:trained"\ngrid = { run = [0, 2] }\n'
        "[environments.mountain-car]\n"
    )
    results = run_study(study, out="out", workers=1, picture=False, **SHORT)
    assert [config.agent.options["run"] for config in results.configs] == [0, 2]


def test_served_saved_agent_gives_same_rows(trained, run, serve):
    spec = f"saved:{trained.folder}"
    address = serve("agent", spec, "-Arun=0").address
    expected = run(spec, "mountain-car", agent_options={"run": 0}, evaluate=1, **SHORT)
    assert_same_rows(run(address, "mountain-car", evaluate=1, **SHORT), expected)


@pytest.mark.slow
def test_saved_agent_conforms_to_protocol(trained):
    outcomes = run_check("agent", f"saved:{trained.folder}")
    assert not filter_by_status("FAIL", outcomes)
    assert {"values", "masks", "snapshots"} <= filter_by_status("ok", outcomes).keys()


def test_saved_agent_acts_in_other_precision(trained):
    agent = trained.load_agent()
    with Stepper(f"saved:{trained.folder}", "gym:MountainCar-v0") as stepper:
        observation, action = stepper.start()
        assert action == agent.act(observation)
        np.testing.assert_array_equal(stepper.values(observation), agent.get_values(observation))


def test_other_task_is_refused_with_the_difference(trained):
    with pytest.raises(OptionError, match=r"observation has shape \(4,\), expected \(2,\)"):
        Stepper(f"saved:{trained.folder}", "acrobot")


def test_learning_option_is_refused(trained):
    with pytest.raises(OptionError, match="alpha"):
        Stepper(f"saved:{trained.folder}", "mountain-car", agent_options={"alpha": 0.1})


def test_resume_refuses_replaced_agent(trained, run):
    directory = shutil.copytree(trained.folder, "copy")
    results = run("saved:copy", "mountain-car", agent_options={"run": 0}, **SHORT)
    shutil.copy(f"{directory}/states/config-0/run-1.state", "copy/states/config-0/run-0.state")
    with pytest.raises(OptionError, match="saved:copy has changed"):
        resume(results.folder, runs=3, workers=1, picture=False)


@pytest.mark.slow
def test_stochastic_agent_draws_other_numbers_in_each_run(train, run):
    directory = train(COUNTER, WALK, agent_options={"is_stochastic": True}).folder
    flags = {"runs": 2, "steps": 40, "record": True}
    results = run(f"saved:{directory}", WALK, **flags)
    first, second = (results.transitions(index)["action"].tolist() for index in range(2))
    assert first != second
    evaluated = run(f"saved:{directory}", WALK, evaluate_every=1, evaluate=1, **flags)
    assert evaluated.transitions(1)["action"].tolist() == second


def test_class_from_main_module_is_sent_to_workers(train, run, monkeypatch):
    notebook_class = type("Notebook", (cases.Counter,), {"__module__": "__main__"})
    monkeypatch.setattr(sys.modules["__main__"], "Notebook", notebook_class, raising=False)
    directory = train(notebook_class, WALK).folder
    results = run(f"saved:{directory}", WALK, runs=1, episodes=1, record=True)
    assert results.transitions(0)["action"].tolist() == [1] * 10


def test_act_normalizes_and_clips_as_the_wrappers_do(train, forbid_environments):
    results = train(COUNTER, NORMALIZED_WALK, steps=2_000)
    forbid_environments()
    with results.load_agent() as agent:
        np.testing.assert_allclose(agent.get_values([60, -3])[1:], [1, 0], atol=0.1)
        assert agent.get_values([-100, 0])[1:].tolist() == [-1.5, 1.5]


@pytest.mark.parametrize("env", [WALK, NORMALIZED_WALK], ids=["raw", "normalized"])
@pytest.mark.parametrize("is_served", [False, True], ids=["local", "served"])
def test_saved_statistics_are_applied_once_and_stay_frozen(train, serve, env, is_served):
    results = train("sarsa", NORMALIZED_WALK, agent_options=LINEAR, steps=20)
    agent = results.load_agent()
    spec = f"saved:{results.folder}"
    with (
        Stepper("random", WALK) as raw,
        Stepper(serve("agent", spec).address if is_served else spec, env) as stepper,
    ):
        for _ in range(30):
            observation, action = stepper.start()
            raw_observation = raw.start().observation
            assert (
                stepper.values(observation).tolist() == agent.get_values(raw_observation).tolist()
            )
            assert action == agent.act(raw_observation)


def test_exported_builtin_policy_includes_normalization(train):
    results = train("sarsa", NORMALIZED_WALK, agent_options=LINEAR)
    observations = np.float32([[60, -3], [-100, 0]])
    (values,) = export_model(results.folder).run(["values"], {"observation": observations})
    np.testing.assert_allclose(values, results.load_agent().get_batch_values(observations), 1e-5)


def test_transform_that_cannot_be_repeated_is_refused(train):
    results = train(COUNTER, f"{cases.PATH}:make_squashed_walk")
    with pytest.raises(OptionError, match="TransformObservation does more than normalize and clip"):
        results.load_agent()
    with results.load_agent(normalize=False) as agent:
        assert agent.get_values([0.5, 0])[1] == 0.5


def test_agent_of_raw_observations_is_refused_on_normalized_ones(train):
    directory = train("sarsa", WALK).folder
    with pytest.raises(OptionError, match="trained on raw ones"):
        Stepper(f"saved:{directory}", NORMALIZED_WALK)
