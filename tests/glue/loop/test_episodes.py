"""The loop's buffers, the walks that it samples, and the metrics at the end of a run."""

from contextlib import ExitStack

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.glue.interfaces import Agent, Decision, Environment, Timestep
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.events import Metrics, Notice
from rlwire.glue.loop.pairing import open_pair
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun
from rlwire.glue.task import FIRST, MID, TRUNCATED, Task, Walks
from support import get_case_spec
from support.fault_cases.components import ConstantAgent, LongMetricNamesAgent, OneStepEnv
from support.plans import (
    create_factories,
    execute_run,
    generate_events,
    get_column,
    get_metric,
    get_notices,
    select_events,
)


class EndlessEnvironment(Environment):
    """Keeps the step types that it returns, so that a test can see any write to them."""

    task = Task(spaces.Discrete(1), spaces.Discrete(2))

    def __init__(self):
        self.returned_step_types = []

    def step(self, lanes, reset, actions):
        step_types = np.where(reset, FIRST, MID).astype(np.uint8)
        self.returned_step_types.append(step_types)
        return Timestep(step_types, np.zeros(len(lanes)), (np.zeros(len(lanes), np.int32),))


class BufferReusingAgent(Agent):
    def __init__(self):
        self.actions = np.ones(1, np.int32)
        self.received_step_types = []

    def step(self, lanes, timestep):
        self.received_step_types += timestep.step_types.tolist()
        return Decision((self.actions,))


@pytest.mark.parametrize("budget", [Budget(episodes=1, max_steps=2), Budget(steps=2)])
def test_truncation_does_not_modify_arrays_of_environment(budget):
    agent = BufferReusingAgent()
    environment = EndlessEnvironment()
    EpisodeLoop(agent, environment, [0], budget).advance(60)
    assert agent.received_step_types == [FIRST, MID, TRUNCATED]
    assert np.concatenate(environment.returned_step_types).tolist() == [FIRST, MID, MID]


def test_loop_holds_no_array_of_agent_after_advance():
    agent = BufferReusingAgent()
    loop = EpisodeLoop(agent, EndlessEnvironment(), [0], Budget(steps=10))
    loop.advance(0)
    assert loop.actions[0].tolist() == [1]
    assert not np.shares_memory(loop.actions[0], agent.actions)


class WalkEditingAgent(Agent):
    wants_walks = Walks(count=2, steps=3)
    rejected_write_count = 0

    def __init__(self, seeds, task):
        pass

    def prepare(self, lanes, model, walks):
        arrays = [walks.lanes, walks.rewards, walks.step_types]
        for array in (*arrays, *walks.observations, *walks.actions, *walks.next_observations):
            with pytest.raises(ValueError, match="read-only"):
                array[0] = 0
            WalkEditingAgent.rejected_write_count += 1

    def step(self, lanes, timestep):
        raise NotImplementedError


def test_walks_are_read_only():
    factories = create_factories(WalkEditingAgent, "mountain-car")
    with ExitStack() as sessions:
        open_pair(Plan([PlannedRun.from_seed(0, 0)]), *factories, sessions)
    assert WalkEditingAgent.rejected_write_count == 6


def test_very_long_episode_gives_notice():
    events = generate_events(get_case_spec("SingleSuccessAgent"), get_case_spec("Unlimited"))
    notice = next(event for event in events if isinstance(event, Notice))
    events.close()
    assert "--max-steps" in notice.text


class TimeLimitedEnv(OneStepEnv):
    """Truncates each episode after five steps, and reports the step count in `info`."""

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return 0, {}

    def step(self, action):
        self.step_count += 1
        return 0, 0.0, False, self.step_count == 5, {"length": self.step_count}


@pytest.mark.parametrize(
    ("budget", "expected_rows"),
    [({"steps": 5}, [(5, 5.0)]), ({"steps": 3, "max_steps": 3}, [(3, 3.0)]), ({"steps": 4}, [])],
    ids=["environment_limit", "max_steps", "budget_only"],
)
def test_info_on_last_budget_step_is_logged_after_time_limit(budget, expected_rows):
    events = execute_run(ConstantAgent, TimeLimitedEnv, **budget)
    assert get_metric(events, "length") == expected_rows


@pytest.mark.parametrize("evaluation_episodes", [0, 1])
def test_metric_logged_in_cleanup_is_reported(evaluation_episodes):
    events = execute_run(
        LongMetricNamesAgent, OneStepEnv, episodes=3, evaluation_episodes=evaluation_episodes
    )
    assert len(select_events(events, Metrics)) == 5
    assert get_metric(events, "final_score") == [(3, 7.0)]


class FailingCleanupAgent(ConstantAgent):
    def __init__(self, log):
        self.log = log

    def end(self, reward):
        self.log("episodes", 1, "sum")

    def cleanup(self):
        self.log("final_score", 7.0)
        raise OSError("the disk is full")


def test_error_in_cleanup_keeps_rows_and_metrics():
    events = execute_run(FailingCleanupAgent, OneStepEnv, episodes=3)
    assert get_column(events) == [1, 1, 1]
    assert get_metric(events, "episodes") == [(3, 3.0)]
    assert get_metric(events, "final_score") == [(3, 7.0)]
    (notice,) = get_notices(events)
    assert "the disk is full" in notice
