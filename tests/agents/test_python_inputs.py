"""The arguments that rlwire supplies to a user's agent, such as `log`, `folder` and `info`."""

import numpy as np
import pytest

from rlwire.agents.user_code.factory import PythonAgentFactory
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import RunInfo
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.task import Task
from support.cases import Agent, Masked, Walk
from support.plans import execute_run, get_column, get_metric

TASK = Task(Walk.observation_space, Walk.action_space)


def test_logged_values_are_reduced_and_exclude_evaluation():
    class LoggingAgent(Agent):
        def __init__(self, log):
            self.log = log
            self.learning = True

        def step(self, reward, observation):
            self.log("position", observation if self.learning else 1_000)
            self.log("step count", 1, "sum")
            return 1

        def set_learning(self, learning):
            self.learning = learning

    events = execute_run(LoggingAgent, Walk, episodes=30, evaluation_episodes=1, evaluate_every=7)
    assert get_metric(events, "position") == [(250, 5), (300, 5)]
    assert get_metric(events, "step count") == [(250, 225), (300, 270)]


@pytest.fixture
def capture_arguments(tmp_path):
    """Return a function that opens and closes a session, and returns the agent's arguments."""

    def open_session(options, runs=()):
        arguments = {}

        class CapturingAgent(Agent):
            def __init__(self, run, folder, total_steps, log=False):
                arguments.update(run=run, folder=folder, total_steps=total_steps, log=log)
                (tmp_path / folder / "checkpoint").touch()

        PythonAgentFactory("test:Agent", CapturingAgent).open(options, [0], TASK, runs).close()
        return arguments

    return open_session


def test_run_index_directory_and_budget_are_supplied(capture_arguments, tmp_path):
    directory = tmp_path / "a/b"
    arguments = capture_arguments({}, [RunInfo(7, str(directory), 500)])
    assert arguments == {"run": 7, "folder": directory, "total_steps": 500, "log": False}
    assert (directory / "checkpoint").exists()


def test_options_override_supplied_arguments(capture_arguments):
    arguments = capture_arguments({"folder": ".", "total_steps": "9"})
    assert arguments == {"run": 0, "folder": ".", "total_steps": 9, "log": False}


def test_directory_is_temporary_outside_experiment(capture_arguments):
    assert not capture_arguments({"total_steps": "9"})["folder"].exists()


def test_total_steps_requires_step_budget(capture_arguments):
    with pytest.raises(OptionError, match="takes total_steps, but there is no step budget"):
        capture_arguments({}, [RunInfo(0)])


class CheckpointingAgent(Agent):
    def __init__(self, folder):
        (folder / "checkpoint").touch()


def test_server_removes_directory_of_unused_session(tmp_path):
    factory = PythonAgentFactory("test:Agent", CheckpointingAgent, served=True)
    factory.open({}, [0], TASK, [RunInfo(0)]).close()
    assert not list(tmp_path.iterdir())


def test_server_keeps_directory_of_run(tmp_path):
    execute_run(CheckpointingAgent, Walk, run=PlannedRun.from_seed(0, 3), served=True, episodes=1)
    assert len(list(tmp_path.glob("rlwire-files/run-3-*/checkpoint"))) == 1


def test_methods_receive_info_and_action_mask():
    info_values = []

    class MaskedAgent:
        def __init__(self, rng):
            self.rng = rng

        def start(self, observation, action_mask):
            assert action_mask.tolist() == [bool(observation % 2), True]
            return self.rng.choice(np.flatnonzero(action_mask))

        def step(self, reward, observation, info, action_mask):
            info_values.append(info["phase"])
            return self.start(observation, action_mask)

        def end(self, reward, info):
            info_values.append(info["is_success"])

    episode_lengths = get_column(execute_run(MaskedAgent, Masked, episodes=3), "steps")
    assert info_values.count(True) == 3
    assert info_values.count("walking") == sum(episode_lengths) - 3
    assert min(episode_lengths) > 10


def test_default_action_mask_allows_every_action():
    class MaskCheckingAgent(Agent):
        def start(self, observation, action_mask=None):
            return int(action_mask is not None and action_mask.tolist() == [True, True])

        def step(self, reward, observation):
            return 1

    assert get_column(execute_run(MaskCheckingAgent, Walk, episodes=1)) == [-10]
