"""`Results.load_agent`: which run it selects, what it exposes, and whom it trusts."""

import json
import random
import re
import shutil

import numpy as np
import pytest

from rlwire.experiment import Stepper, load, run_study
from rlwire.glue.errors import OptionError, UnsupportedError
from support import ROOT
from support.frozen_cases import PATH

OBSERVATION = [-0.5, 0.01]
WALK = f"{PATH}:Walk"
COUNTER = f"{PATH}:Counter"


def remove_signature(directory):
    path = directory / "experiment.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"signature": None}))


def test_values_match_those_of_the_learner(trained):
    with Stepper("sarsa", "mountain-car", agent_options={"order": 3}) as stepper:
        stepper.set_state(trained.state(1))
        expected = stepper.values(OBSERVATION)
    agent = trained.load_agent(run=1)
    np.testing.assert_allclose(agent.get_values(OBSERVATION), expected, rtol=1e-12)
    assert agent.act(OBSERVATION) == expected.argmax()


@pytest.mark.parametrize("basis", ["fourier", "tiles"])
def test_weights_times_features_equal_values(train, basis):
    agent = train("sarsa", "mountain-car", agent_options={"basis": basis}).load_agent()
    values = agent.weights @ agent.basis(OBSERVATION) + agent.value_offset
    assert values.any()
    np.testing.assert_allclose(values, agent.get_values(OBSERVATION), rtol=1e-6)


@pytest.mark.parametrize("basis", ["fourier", "tiles"])
def test_refined_features_combine_into_weights(train, basis):
    options = {"basis": basis, "period": 50, "corrected": False}
    agent = train("ibp-v", "mountain-car", agent_options=options, steps=220).load_agent()
    assert agent.refined_features.shape == (4, 3, agent.basis.size)
    combined = np.tensordot(agent.refined_weights, agent.refined_features, 1)
    np.testing.assert_allclose(combined, agent.weights, rtol=1e-4, atol=1e-6)


def test_missing_attribute_names_the_agents_that_have_it(trained):
    with pytest.raises(AttributeError, match="no model: only an sb3: agent"):
        _ = trained.load_agent().model


def test_values_do_not_depend_on_batch_size(trained):
    agent = trained.load_agent()
    observations = np.random.default_rng(0).uniform([-1.2, -0.07], [0.6, 0.07], (9_000, 2))
    expected = [agent.get_values(observation) for observation in observations[::97]]
    np.testing.assert_array_equal(agent.get_batch_values(observations)[::97], expected)


def test_act_obeys_action_mask(trained):
    agent = trained.load_agent()
    assert [agent.act(OBSERVATION, mask) for mask in np.eye(3)] == [0, 1, 2]


@pytest.mark.parametrize(
    ("observation", "message"),
    [([0.0], r"shape is \(1,\), not \(2,\)"), ([np.nan, 0], "finite"), ("left", "numbers")],
)
def test_act_rejects_invalid_observation(trained, observation, message):
    with pytest.raises(OptionError, match=message):
        trained.load_agent().act(observation)


def test_predictor_has_values_but_no_policy(train):
    agent = train("td", "mountain-car").load_agent()
    assert agent.get_values(OBSERVATION).shape == (1,)
    with pytest.raises(OptionError, match="no policy"):
        agent.act(OBSERVATION)


def test_python_agent_keeps_its_state_and_does_not_learn(train):
    with train(COUNTER, WALK).load_agent() as agent:
        assert agent.act_on_batch([[1, 0], [-1, 0]]) == [1, 0]
        assert agent.get_values([4, 5]).tolist() == [200, 4, 5]
        assert not agent.instance.learning


def test_python_agent_leaves_callers_generator_unchanged(train):
    results = train(COUNTER, WALK, agent_options={"is_stochastic": True})
    expected_state = random.getstate()
    with results.load_agent() as agent:
        assert {agent.act([0, 0]) for _ in range(30)} == {0, 1}
    assert random.getstate() == expected_state


def test_mask_that_python_agent_ignores_is_reported(train):
    with train(COUNTER, WALK).load_agent() as agent, pytest.raises(UnsupportedError, match="mask"):
        agent.act([1, 0], [1, 0])


def test_moved_code_can_be_named(train, tmp_path):
    original = shutil.copy(PATH, tmp_path / "original.py")
    results = train(f"{original}:Counter", WALK)
    original.unlink()
    with results.load_agent(agent=COUNTER) as agent:
        assert agent.instance.step_count == 200


def test_best_run_has_highest_final_training_return(train):
    with train(f"{PATH}:BestInRun2", WALK, runs=4).load_agent() as agent:
        assert agent.run == 2
        assert str(agent.origin).endswith("of 4 by mean return in the last tenth of training (10)")


def test_final_evaluation_takes_precedence_over_training(train):
    options = {"evaluation_run": 1}
    results = train(f"{PATH}:BestInRun2", WALK, runs=4, agent_options=options, evaluate=2)
    with results.load_agent() as agent:
        assert agent.run == 1


def test_episode_truncated_by_budget_is_not_scored(run):
    results = run("sarsa", "mountain-car", runs=6, steps=3_000, save_agents=True)
    expected_means = []
    for index in range(6):
        rows = results.episodes[results.episodes["run"] == index]
        assert len(rows) <= 20  # The last two episodes are then scored.
        expected_means.append(rows[-2:][rows[-2:]["outcome"] != "budget"]["return"].mean())
    assert results.load_agent().run == np.argmax(expected_means)


@pytest.mark.parametrize("outcome", ["abandoned", "diverged"])
def test_incomplete_episode_is_not_scored(train, outcome):
    directory = train(f"{PATH}:BestInRun2", WALK, runs=3, steps=40).folder
    path = directory / "episodes.csv"
    text, count = re.subn(r"(?m)^0,0,3,.*$", f"0,0,3,10,999,999,{outcome}", path.read_text())
    path.write_text(text)
    with load(directory).load_agent() as agent:
        assert (count, agent.run) == (1, 2)


def test_best_predictor_has_lowest_value_error(run):
    results = run("td", "random-chain", runs=4, steps=200, save_agents=True)
    metrics = results.metrics
    errors = metrics[(metrics["name"] == "value_error") & (metrics["step"] == 200)]["value"]
    assert results.load_agent().run == errors.argmin()


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    study = {
        "agents": {"slow": {"use": "sarsa", "options": {"alpha": 1e-9}}, "sarsa": {}},
        "environments": {"mountain-car": {}},
    }
    flags = {"runs": 2, "episodes": 10, "max_steps": 500, "workers": 1, "picture": False}
    return run_study(study, out=tmp_path_factory.mktemp("sweep"), save_agents=True, **flags)


@pytest.mark.parametrize(("config", "expected"), [("slow", 0), (np.int64(1), 1), ("best", 1)])
def test_config_is_selected_by_label_index_or_score(sweep, config, expected):
    assert sweep.load_agent(config).config == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, r"has 2 configurations.*0 \(slow\)"),
        ({"config": 2}, "config=2 matches 0"),
        ({"config": 0, "run": -1}, "no saved agent for run -1"),
        ({"config": 0, "run": "worst"}, "Expected best, or 0 to 1"),
    ],
)
def test_invalid_selection_lists_the_choices(sweep, arguments, message):
    with pytest.raises(OptionError, match=message):
        sweep.load_agent(**arguments)


def test_results_without_saved_agents_are_reported(run):
    with pytest.raises(OptionError, match="Train with --save-agents"):
        run("sarsa", "mountain-car", runs=1, steps=5).load_agent()


def test_unsigned_builtin_agent_needs_no_trust(train):
    results = train("sarsa", WALK)
    remove_signature(results.folder)
    assert load(results.folder).load_agent().act([50, -3]) in (0, 1)


def test_unsigned_python_agent_needs_trust(train):
    directory = train(COUNTER, WALK).folder
    remove_signature(directory)
    with pytest.raises(OptionError, match="Add trust=True"):
        load(directory).load_agent()
    with pytest.raises(OptionError, match="Add -A trust=true"):
        Stepper(f"saved:{directory}", WALK)
    with load(directory).load_agent(trust=True) as agent:
        assert agent.instance.step_count == 200


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_agent_of_earlier_release_has_its_saved_weights(name):
    results = load(ROOT / "tests/experiment" / name)
    agent = results.load_agent(config=0, run=1)
    expected = np.frombuffer(results.state(1).partition(b"\n")[2], count=agent.weights.size)
    np.testing.assert_allclose(agent.weights.ravel(), expected, rtol=1e-6)
    assert agent.act(OBSERVATION) == agent.get_values(OBSERVATION).argmax()


def test_signature_of_format_2_does_not_cover_effective_basis(monkeypatch):
    directory = shutil.copytree(ROOT / "tests/experiment/format-2", "copy")
    monkeypatch.setattr("rlwire.glue.signing.is_signed", lambda *_: True)
    results = load(directory)
    results.configs[0].agent.options["basis"] = "other.py:Basis"
    with pytest.raises(OptionError, match="would run code named in the options of sarsa"):
        results.load_agent(config=0)


def test_environment_of_unsigned_earlier_release_needs_trust():
    with pytest.raises(OptionError, match="would run code named by fragile:Fragile"):
        load(ROOT / "tests/experiment/format-2").load_agent(config=1)
