"""A `Stepper` runs one agent on one environment under the caller's control."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from rlwire.experiment import Stepper
from rlwire.glue.errors import OptionError, ProtocolError, UnsupportedError, UserCodeError
from support import ROOT
from support.own_code import Corridor, RandomActionAgent, RecordingAgent, get_example_spec


class DiscountedCorridor(Corridor):
    metadata = {"discount": 0.5}


class GlobalRngAgent(RandomActionAgent):
    def start(self, observation):
        time.sleep(0)  # Lets another thread run between the swap and the draw.
        return 5 + (np.random.rand() + random.random() > 1)

    def step(self, reward, observation):
        return self.start(observation)


@pytest.fixture
def stepper():
    with Stepper(RecordingAgent, DiscountedCorridor) as stepper:
        yield stepper


def collect_actions(run_index=0, between_steps=lambda: None):
    actions = []
    with Stepper(GlobalRngAgent, Corridor, env_options={"length": 500}, run=run_index) as stepper:
        stepper.start()
        for _ in range(300):
            between_steps()
            actions.append(stepper.step().action)
    return actions


def test_step_returns_transitions_until_episode_ends(stepper):
    assert stepper.start() == ([0], 5)
    assert stepper.step() == (1, [1], 5, None)
    assert (stepper.episode_steps, stepper.episode_return, stepper.episodes) == (1, 1, 0)
    assert stepper.env_message("here") == "here at 1"
    assert stepper.step() == (1, [2], 5, None)
    assert stepper.step() == (1, [3], None, "terminated")
    with pytest.raises(ProtocolError, match=r"Call start\(\) first"):
        stepper.step()


def test_episode_returns_totals_and_outcome(stepper):
    assert stepper.episode() == (3, 3, 1.75, "terminated")
    assert stepper.episode(2) == (2, 2, 1.5, "truncated")
    assert stepper.episode(3).outcome == "terminated"


def test_abandoned_episode_is_not_counted(stepper):
    stepper.episode()
    stepper.start()
    stepper.step()
    assert stepper.start() == ([0], 5)
    assert (stepper.episodes, stepper.total_steps, stepper.episode_steps) == (1, 4, 0)


def test_closed_stepper_raises_protocol_error(stepper):
    stepper.close()
    with pytest.raises(ProtocolError, match="closed"):
        stepper.start()


def test_stepper_and_caller_have_independent_streams():
    np.random.seed(5)
    draws = []
    assert (
        collect_actions(between_steps=lambda: draws.append(np.random.rand())) == collect_actions()
    )
    assert draws == np.random.RandomState(5).rand(300).tolist()


def test_steppers_in_threads_have_independent_streams():
    expected = [collect_actions(run_index) for run_index in range(2)]
    barrier = threading.Barrier(2, timeout=60)
    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(collect_actions, range(2), [barrier.wait] * 2)) == expected


def test_episodes_match_experiment_run(run):
    rows = run("sarsa", "mountain-car", runs=3, episodes=4, seed=9).episodes
    with Stepper("sarsa", "mountain-car", seed=9, run=2) as stepper:
        lengths = [stepper.episode().steps for _ in range(3)]
        stepper.start()
        while not stepper.step().outcome:
            pass
        assert [*lengths, stepper.episode_steps] == rows["steps"][rows["run"] == 2].tolist()


def test_episode_limit_overrides_max_steps():
    with Stepper("random", "mountain-car", max_steps=4) as stepper:
        assert [stepper.episode(limit).steps for limit in (None, 6, None)] == [4, 6, 4]


def test_episode_of_continuing_task_stops_after_1000_steps():
    with Stepper("random", "random-chain") as stepper:
        assert stepper.episode().steps == 1_000


@pytest.fixture
def q_learning_stepper():
    agent = f"{ROOT}/examples/python/q_learning.py:QLearning"
    options = {"desc": ["SG"], "is_slippery": False}
    with Stepper(agent, "gym:FrozenLake-v1", env_options=options) as stepper:
        yield stepper


def test_agent_is_greedy_and_unchanged_while_learning_is_off(q_learning_stepper):
    q_learning_stepper.episode()
    assert q_learning_stepper.values(0).tolist() == [0, 0, 0.5, 0]
    q_learning_stepper.set_learning(False)
    assert [q_learning_stepper.episode().steps for _ in range(20)] == [1] * 20
    assert q_learning_stepper.values(0).tolist() == [0, 0, 0.5, 0]


def test_set_state_restores_saved_state(q_learning_stepper):
    initial_state = q_learning_stepper.get_state()
    q_learning_stepper.episode()
    q_learning_stepper.set_state(initial_state)
    assert not q_learning_stepper.values(0).any()


def test_frame_is_rgb_image(q_learning_stepper):
    q_learning_stepper.start()
    assert q_learning_stepper.frame().shape[2] == 3


def test_divergence_ends_run():
    with Stepper("sarsa", "mountain-car", agent_options={"alpha": 1e6}) as stepper:
        assert stepper.episode().outcome == "diverged"
        with pytest.raises(ProtocolError, match="has diverged"):
            stepper.start()


def test_exception_abandons_only_current_episode():
    with Stepper(RandomActionAgent, Corridor, agent_options={"fail_on": 1}) as stepper:
        with pytest.raises(UserCodeError, match="no such weight"):
            stepper.episode()
        with pytest.raises(ProtocolError, match="no episode"):
            stepper.step()
        assert stepper.episode() == (3, 3, 3, "terminated")


@pytest.mark.slow
def test_unsupported_request_keeps_remote_session_open(shared):
    with Stepper(
        shared("agent", get_example_spec("RandomActionAgent"), "--allow=fail_on"), Corridor
    ) as stepper:
        with pytest.raises(UnsupportedError, match="does not support messages"):
            stepper.agent_message("hello")
        assert stepper.episode().steps == 3


@pytest.mark.parametrize("flags", [{"seed": -1}, {"run": 0.5}, {"max_steps": -2}, {"timeuot": 1}])
def test_invalid_argument_is_named_in_error(flags):
    with pytest.raises(OptionError, match=next(iter(flags))):
        Stepper("random", "acrobot", **flags)
