"""The `value_error` and `eta` metrics of a task with one action and a model."""

import numpy as np
import pytest
from gymnasium import spaces
from numpy.testing import assert_allclose

from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.glue.errors import ProtocolError
from rlwire.glue.interfaces import Environment
from rlwire.glue.loop import prediction
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.options import format_options
from rlwire.glue.task import Model, Task
from support.cases import FirstAction

FIRST_LANE = np.zeros(1, np.int32)


class ObservationSumAgent(FirstAction):
    def values(self, observation):
        return np.sum(observation)


def select_metric(results, name, run=0):
    rows = results.metrics
    return rows[(rows["name"] == name) & (rows["run"] == run)]


def compute_expected_errors(options, dynamics_seed):
    """Return `value_error` and `eta` of `ObservationSumAgent`, by dense linear algebra."""
    state_count = options["states"]
    factory = BuiltinEnvironmentFactory("random-chain")
    model = factory.open(format_options(options), [0], [dynamics_seed]).model(0)
    transitions = np.zeros((state_count, state_count))
    source_states = np.arange(state_count).repeat(options["branching"])
    transitions[source_states, model.successors] = model.probabilities
    distribution = model.start @ np.linalg.matrix_power(transitions, 9999)
    operator = np.eye(state_count) - options["discount"] * transitions
    (observations,) = model.observations
    features = 1.0 * observations if options["features"] else np.eye(state_count)
    estimates = observations.sum(axis=1) if options["features"] else observations
    weighted = features.T * distribution
    weights = np.linalg.pinv(weighted @ operator @ features, 1e-12) @ weighted @ model.rewards
    fixed_point = features @ weights
    exact_values = np.linalg.solve(operator, model.rewards)
    value_error = np.sqrt(distribution @ (estimates - exact_values) ** 2)
    eta = distribution @ (estimates - fixed_point) ** 2 / (distribution @ fixed_point**2)
    return value_error, eta


@pytest.mark.parametrize("feature_count", [0, 6, 40])
def test_value_errors_use_chain_of_each_run(run, feature_count, monkeypatch):
    monkeypatch.setattr(prediction, "_MAX_REQUEST_BYTES", 64)
    monkeypatch.setattr(prediction, "_MAX_CACHE_BYTES", 1)
    options = {"states": 15, "branching": 3, "features": feature_count, "discount": 0.8}
    settings = {"runs": 2, "steps": 10, "checkpoints": 2, "in_process": True}
    results = run(ObservationSumAgent, "random-chain", env_options=options, **settings)
    for index in range(2):
        seed = PlannedRun.from_seed(results.manifest.settings.seed, index).dynamics_seed
        value_error, eta = compute_expected_errors(options, seed)
        assert select_metric(results, "eta", index)["step"].tolist() == [0, 5, 10]
        assert_allclose(select_metric(results, "value_error", index)["value"], value_error, 1e-6)
        assert_allclose(select_metric(results, "eta", index)["value"], eta, 1e-6)


@pytest.mark.parametrize(("agent", "action_count"), [("random", 1), ("td", 2)])
def test_value_errors_require_values_and_one_action(run, agent, action_count):
    options = {"actions": action_count}
    results = run(agent, "random-chain", env_options=options, runs=1, steps=50, in_process=True)
    assert set(results.metrics["name"]) - {"td_error"} == {"reward"}


@pytest.mark.slow
def test_eta_is_measured_on_five_thousand_states(run):
    options = {"states": 5000, "features": 300}
    results = run("ibp-v", "random-chain", env_options=options, runs=1, steps=5000, checkpoints=1)
    initial_eta, final_eta = select_metric(results, "eta")["value"]
    assert initial_eta == 1
    assert np.isfinite(final_eta)
    assert final_eta != 1


class AliasedChain(Environment):
    """States 0, 1 and 2 lead to the next with reward 1. States 0 and 1 share an observation."""

    def __init__(self, last_successor=3, probability=1.0):
        self.task = Task(spaces.Discrete(3), spaces.Discrete(1), has_model=True)
        self._model = Model(
            states=4,
            actions=1,
            observations=(np.array([0, 0, 1, 2]),),
            offsets=np.arange(5),
            successors=np.array([1, 2, last_successor, 3]),
            probabilities=np.full(4, probability),
            rewards=np.ones(4),
            terminal=np.array([0, 0, 0, 1]),
            start=np.array([1.0, 0, 0, 0]),
        )

    def step(self, lanes, reset, actions):
        raise NotImplementedError

    def model(self, lane):
        return self._model


class ConstantValueAgent:
    def values(self, lane, observations):
        return np.full((len(observations[0]), 1), 2.0)


def measure_errors(environment):
    return prediction.ValueErrors(ConstantValueAgent(), environment)(FIRST_LANE)


def test_value_errors_of_episodic_task_with_aliased_states():
    errors = measure_errors(AliasedChain())
    # The values are (3, 2, 1), and the TD fixed point is (3, 3, 1).
    assert_allclose(errors["value_error"], np.sqrt(2 / 3))
    assert_allclose(errors["eta"], 3 / 19)


def test_eta_is_undefined_for_undiscounted_continuing_task():
    assert np.isnan(measure_errors(AliasedChain(last_successor=0))["eta"])


def test_invalid_probabilities_are_protocol_error():
    with pytest.raises(ProtocolError, match="not a Markov chain"):
        measure_errors(AliasedChain(probability=2.0))
