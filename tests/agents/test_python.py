"""Agents that users write as Python classes."""

import functools
import json

import numpy as np
import pytest

import rlwire.experiment
from rlwire.agents.user_code.factory import PythonAgentFactory
from rlwire.experiment import Stepper
from rlwire.glue.errors import OptionError, ProtocolError, RlwireError, UserCodeError
from rlwire.glue.interfaces import Capability
from rlwire.glue.task import Task
from support import ROOT, assert_same_rows
from support.own_code import Corridor, RandomActionAgent, RecordingAgent, get_example_spec

Q_LEARNING = f"{ROOT}/examples/python/q_learning.py:QLearning"
FIRST_THREE_CALLS = [["start", 0], ["step", 1, 1], ["step", 1, 2]]


def record_episode_calls(agent, **env_options):
    with Stepper(agent, Corridor, env_options=env_options) as stepper:
        stepper.episode()
        return json.loads(stepper.agent_message(""))


@pytest.fixture
def agent_address(shared):
    return shared("agent", get_example_spec("RandomActionAgent"), "--allow=fail_on")


@pytest.mark.parametrize(
    ("ending", "last_call"),
    [("terminated", ["end", 1]), ("both", ["end", 1]), ("truncated", ["step", 1, 3])],
)
def test_end_is_called_only_at_terminal_state(ending, last_call):
    assert record_episode_calls(RecordingAgent, ending=ending) == [*FIRST_THREE_CALLS, last_call]


@pytest.mark.parametrize("ending", ["terminated", "truncated"])
def test_end_with_terminated_parameter_is_called_on_truncation_too(ending):
    class EndFlagAgent(RecordingAgent):
        def end(self, reward, obs, terminated):
            self.calls.append(["end", reward, obs, terminated])

    last_call = ["end", 1, 3, ending == "terminated"]
    assert record_episode_calls(EndFlagAgent, ending=ending) == [*FIRST_THREE_CALLS, last_call]


def test_mutating_observation_does_not_affect_environment():
    class MutatingAgent(RecordingAgent):
        def step(self, reward, observation):
            observation += 100
            return self.action

    with Stepper(MutatingAgent, Corridor) as stepper:
        stepper.start()
        assert [stepper.step().observation[0] for _ in range(3)] == [1, 2, 3]


def test_options_are_passed_to_constructor():
    with Stepper(RecordingAgent, Corridor, agent_options={"note": 12, "lambda": 0.9}) as stepper:
        assert json.loads(stepper.agent_message("options")) == ["12", 0.9]


def test_effective_options_include_defaults():
    with Stepper(RecordingAgent, Corridor) as stepper:
        assert stepper.agent_options == {"note": "", "lambda": 0.5}


class RequiredOptionAgent(RecordingAgent):
    def __init__(self, env):
        pass


class OutOfRangeAgent(RecordingAgent):
    def start(self, observation):
        return 7


class NoActionAgent(RecordingAgent):
    def start(self, observation):
        pass


class UnknownParameterAgent(RecordingAgent):
    def end(self, reward, done):
        pass


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (
            RecordingAgent,
            {"lamda": 1},
            r"RecordingAgent has no option 'lamda'. Did you mean lambda\?",
        ),
        (
            RandomActionAgent,
            {"fail_on": "soon"},
            "cannot take fail_on=soon: it takes integer values",
        ),
        (RandomActionAgent, {"action_space": 3}, "gets its action_space from rlwire"),
        (RequiredOptionAgent, {}, "needs the option env. rlwire itself supplies task, "),
        (Corridor, {}, r"has no method start\(observation\)"),
        (UnknownParameterAgent, {}, "UnknownParameterAgent.end cannot be given done"),
        (
            OutOfRangeAgent,
            {},
            "OutOfRangeAgent gave action = 2 in lane 0, but this task has choices 0 to 1",
        ),
        (NoActionAgent, {}, "NoActionAgent's action None does not fit Discrete"),
        (get_example_spec("Coridor"), {}, r"Did you mean Corridor\?"),
        (get_example_spec("json"), {}, "Name a class or a function"),
    ],
)
def test_invalid_agent_is_rejected(agent, options, message):
    with (
        pytest.raises((OptionError, ProtocolError), match=message),
        Stepper(agent, Corridor, agent_options=options) as stepper,
    ):
        stepper.episode()


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (get_example_spec("RecordingAgent"), {Capability.MESSAGE}),
        (Q_LEARNING, {Capability.VALUES, Capability.LEARNING, Capability.STATE}),
    ],
    ids=["message", "q_learning"],
)
def test_optional_methods_determine_capabilities(spec, expected):
    assert PythonAgentFactory(spec).describe().capabilities == expected


def test_q_learning_example_keeps_optimal_policy_after_loading(run):
    env = "gym:CliffWalking-v1"
    flags = {"runs": 2, "evaluate": 1, "in_process": True}
    trained = run(Q_LEARNING, env, episodes=200, save_agents=True, **flags)
    loaded = run(Q_LEARNING, env, load=trained.folder, evaluate_only=True, **flags)
    assert trained.evaluation["return"].tolist() == [-13, -13]
    assert loaded.evaluation["return"].tolist() == [-13, -13]


@pytest.mark.slow
def test_rows_depend_only_on_seed(run, shared, agent_address):
    env = "gym:CartPole-v1"
    flags = {"runs": 3, "episodes": 6}
    expected = run(RandomActionAgent, env, **flags)
    assert len({tuple(steps) for steps in expected.episodes["steps"].reshape(3, 6)}) == 3
    assert expected.configs[0].agent.repeatable
    assert expected.configs[0].environment.repeatable

    assert_same_rows(expected, run(RandomActionAgent, env, lanes=1, **flags))
    assert_same_rows(expected, run(agent_address, shared("env", env), **flags))
    evaluated = run(RandomActionAgent, env, evaluate=2, evaluate_every=2, in_process=True, **flags)
    np.testing.assert_array_equal(evaluated.episodes, expected.episodes)


def test_served_agent_reports_exception_location_and_keeps_serving(run, agent_address):
    message = (
        r"RandomActionAgent raised KeyError: 'no such weight' \(.*own_code.py, line \d+, in step\)"
    )
    with pytest.raises(RlwireError, match=message):
        run(agent_address, Corridor, agent_options={"fail_on": 2}, runs=1, in_process=True)
    results = run(agent_address, Corridor, runs=1, episodes=2, in_process=True)
    assert results.episodes["return"].tolist() == [3, 3]


def test_served_agent_rejects_option_that_is_not_allowed(run, agent_address):
    with pytest.raises(OptionError, match="--allow other"):
        run(agent_address, Corridor, agent_options={"other": 2}, in_process=True)


def test_cleanup_runs_once_in_every_lane_even_if_it_raises():
    cleaned_agents = []

    class FailingCleanupAgent(RecordingAgent):
        def cleanup(self):
            cleaned_agents.append(self)
            raise OSError("cleanup failed")

    task = Task(Corridor.observation_space, Corridor.action_space)
    session = PythonAgentFactory("test:Agent", FailingCleanupAgent).open({}, [1, 2, 3], task)
    with pytest.raises(UserCodeError, match="cleanup failed"):
        session.close()
    session.close()
    assert len(set(cleaned_agents)) == len(cleaned_agents) == 3


@pytest.mark.parametrize(
    "agent",
    [
        lambda action_space: RecordingAgent(action_space),
        functools.partial(RecordingAgent, note="x"),
    ],
    ids=["function", "partial"],
)
def test_callable_may_construct_agent(agent):
    assert record_episode_calls(agent)[:3] == FIRST_THREE_CALLS


@pytest.mark.slow
def test_resume_rejects_edited_source_file(run, tmp_path):
    source_path = tmp_path / "agent.py"
    source_path.write_text((ROOT / "examples/python/q_learning.py").read_text())
    directory = run("agent.py:QLearning", "gym:FrozenLake-v1", runs=1, episodes=2).folder
    assert len(rlwire.experiment.resume(directory, runs=2, workers=1, picture=False).episodes) == 4
    source_path.write_text(source_path.read_text().replace("values.max()", "values.min()"))
    with pytest.raises(OptionError, match="has changed since this experiment began"):
        rlwire.experiment.resume(directory, runs=3, workers=1, picture=False)
