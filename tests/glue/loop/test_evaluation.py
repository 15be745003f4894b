"""The schedule of evaluations, and their effect on the agent."""

import functools

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.glue.errors import OptionError, RlwireError
from rlwire.glue.loop.events import SavedState
from rlwire.glue.task import Transitions
from support import get_case_spec, get_fault_case_spec
from support.cases import FirstAction, Walk
from support.plans import (
    execute_run,
    find_snapshot_indices,
    get_column,
    get_notices,
    get_trained_steps,
    select_events,
)

EVERY_FOUR_STEPS = {"steps": 25, "evaluation_episodes": 1, "evaluate_steps": 4}


@pytest.fixture
def run(run):
    """Run in this process, since the loop is the same in a worker."""
    return functools.partial(run, in_process=True)


class StepCountingAgent(FirstAction):
    """Its action is its number of training steps."""

    learning = True
    step_count = 0

    def start(self, observation):
        return self.step_count

    def step(self, reward, observation):
        self.step_count += self.learning
        return self.step_count

    def set_learning(self, learning):
        self.learning = learning

    def get_state(self):
        return str(self.step_count).encode()

    def set_state(self, state):
        self.step_count = int(state)


class AlwaysCountingAgent(StepCountingAgent):
    """Counts evaluation steps too, as a careless exploration schedule does."""

    def set_learning(self, learning):
        pass


class UnpicklableCountingAgent(StepCountingAgent):
    def __init__(self):
        self.generator = (value for value in ())


class BecomesUnpicklableCountingAgent(StepCountingAgent):
    def start(self, observation):
        self.generator = (value for value in ())
        return self.step_count


class ActionRewardEnv(Walk):
    """Episodes of ten steps, whose return is the last action."""

    action_space = spaces.Discrete(100)
    limit = 10

    def step(self, action):
        *_, truncated, info = super().step(0)
        return 0, action * truncated, False, truncated, info


def test_evaluation_uses_drifted_environment(run):
    settings = {"agent_options": {"epsilon": 0.1}, "runs": 3, "episodes": 400, "evaluate": 10}
    results = run("sarsa", get_case_spec("NonStationaryBandit"), **settings)
    assert results.evaluation["return"].mean() == 1


@pytest.mark.parametrize(
    ("env", "schedule"),
    [
        ("mountain-car", {"evaluate_steps": 130}),
        ("gym:CartPole-v1", {"evaluate_steps": 130}),
        (get_case_spec("NonStationaryBandit"), {"evaluate_steps": 130}),
        (get_case_spec("SingleInstanceWalk"), {"evaluate_every": 2}),
    ],
    ids=["builtin", "gymnasium", "drifting", "single_instance"],
)
def test_evaluation_does_not_change_training_rows(run, env, schedule):
    budget = {"runs": 2, "steps": 600, "max_steps": 200}
    baseline = run("sarsa", env, **budget)
    evaluated = run("sarsa", env, evaluate=2, **budget, **schedule)
    np.testing.assert_array_equal(evaluated.episodes, baseline.episodes)
    assert len(evaluated.evaluation) > 2 * 2 * 2


def test_agent_that_changes_during_evaluation_is_restored():
    settings = {"episodes": 3, "evaluation_episodes": 1, "evaluate_every": 1, "save_agents": True}
    events = execute_run(AlwaysCountingAgent, ActionRewardEnv, **settings)
    assert get_column(events) == [9, 19, 29]
    assert [event.state for event in select_events(events, SavedState)] == [b"30"]


@pytest.mark.parametrize("env", ["acrobot", get_case_spec("Walk")], ids=["builtin", "python"])
def test_all_runs_are_evaluated_at_same_steps(run, env):
    results = run("sarsa", env, runs=3, steps=450, max_steps=170, evaluate=1, evaluate_steps=100)
    assert results.evaluation["trained_steps"].tolist() == [100, 200, 300, 400, 450] * 3


def test_periodic_evaluation_equals_final_evaluation_of_shorter_run(run):
    settings = {"runs": 3, "max_steps": 300, "evaluate": 3}
    long_rows = run(
        "sarsa", "mountain-car", steps=3_000, evaluate_steps=2_000, **settings
    ).evaluation
    short_rows = run("sarsa", "mountain-car", steps=2_000, **settings).evaluation
    periodic_rows = long_rows[long_rows["trained_steps"] == 2_000]
    assert periodic_rows["return"].tolist() == short_rows["return"].tolist()
    assert periodic_rows["return"].max() > -300


@pytest.mark.parametrize(
    ("agent", "served", "expected_steps", "expected_episodes"),
    [
        (StepCountingAgent, False, [4, 8, 12, 16, 20, 24, 25], [0, 0, 1, 1, 2, 2, 3]),
        (StepCountingAgent, True, [4, 8, 12, 16, 20, 24, 25], [0, 0, 1, 1, 2, 2, 3]),
        (UnpicklableCountingAgent, False, [10, 20, 25], [1, 2, 3]),
    ],
)
def test_deferred_evaluation_reports_step_of_evaluated_agent(
    agent, served, expected_steps, expected_episodes
):
    events = execute_run(agent, ActionRewardEnv, served=served, **EVERY_FOUR_STEPS)
    assert get_trained_steps(events) == get_column(events, evaluation=True) == expected_steps
    assert get_column(events, "episode", evaluation=True) == expected_episodes
    assert get_column(events) == [9, 19, 0]


def test_snapshot_includes_deferred_evaluations(snapshot_every_step):
    settings = EVERY_FOUR_STEPS | {"snapshot_seconds": 1e-9}
    events = execute_run(StepCountingAgent, ActionRewardEnv, **settings)
    snapshot = events[find_snapshot_indices(events)[0]].data
    resumed = execute_run(StepCountingAgent, ActionRewardEnv, snapshot=snapshot, **settings)
    assert get_column(resumed, evaluation=True) == [4, 8, 12, 16, 20, 24, 25]


def test_failed_agent_snapshot_defers_evaluation_with_one_notice():
    events = execute_run(BecomesUnpicklableCountingAgent, ActionRewardEnv, **EVERY_FOUR_STEPS)
    assert get_trained_steps(events) == [10, 20, 25]
    (notice,) = get_notices(events)
    assert "the snapshot of the agent failed at step 4 of run 0" in notice


def test_failed_agent_snapshot_is_error_on_continuing_task():
    with pytest.raises(OptionError, match="the snapshot of the agent failed at step 100 of run 0"):
        execute_run(
            get_fault_case_spec("BecomesUnpicklableAgent"),
            "random-chain",
            environment_options={"actions": "2"},
            steps=500,
            evaluation_episodes=1,
            evaluate_steps=100,
        )


CHAIN_SETTINGS = {
    "env_options": {"states": 9, "actions": 2},
    "runs": 1,
    "steps": 300,
    "evaluate": 1,
}


def test_continuing_task_rejects_evaluate_every(run):
    with pytest.raises(RlwireError, match="Use --evaluate-steps"):
        run("sarsa", "random-chain", evaluate_every=1, **CHAIN_SETTINGS)


def test_continuing_task_is_evaluated_by_steps(run):
    results = run("sarsa", "random-chain", evaluate_steps=100, **CHAIN_SETTINGS)
    assert results.evaluation["trained_steps"].tolist() == [100, 200, 300]


@pytest.mark.parametrize("evaluate_only", [True, False])
def test_record_has_evaluation_transitions_only_without_training(evaluate_only):
    events = execute_run(
        "random",
        "gym:CartPole-v1",
        episodes=2,
        evaluation_episodes=3,
        evaluate_only=evaluate_only,
        record=True,
    )
    transition_count = sum(len(event.lanes) for event in select_events(events, Transitions))
    assert transition_count == sum(get_column(events, "steps", evaluation=evaluate_only)) > 0
