"""The environment instance, the seeds and the normalization statistics of an evaluation."""

import threading
from dataclasses import replace
from pathlib import Path

import gymnasium
import numpy as np
import pytest

from rlwire.envs.gymnasium.factory import GymEnvironmentFactory
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.events import INCOMPLETE_SNAPSHOT_METRIC, SavedState
from rlwire.glue.loop.plan import PlannedRun
from support import get_fault_case_spec
from support.fault_cases.components import (
    ConstantAgent,
    CurriculumEnv,
    IncompleteSnapshotEnv,
    LockedCurriculumEnv,
    MemorizingAgent,
    OneStepEnv,
    RandomLevelEnv,
    make_wrapped_snapshot_env,
)
from support.plans import (
    execute_run,
    get_column,
    get_metric,
    get_notices,
    get_opened,
    select_events,
)

PERIODIC = {"episodes": 6, "evaluate_every": 2, "evaluation_episodes": 2}


class SingleSessionFactory(GymEnvironmentFactory):
    def __init__(self, env_type):
        super().__init__("test:SingleSession", env_type)

    def describe(self):
        return replace(super().describe(), max_sessions=1)


def train_and_save(agent, env, **settings):
    """Return the events of training, and a run that loads the trained agent."""
    events = execute_run(agent, env, save_agents=True, **settings)
    (saved,) = select_events(events, SavedState)
    return events, replace(
        PlannedRun.from_seed(0, 0), state=saved.state, normalization=saved.normalization
    )


@pytest.mark.parametrize(
    ("env", "expected_rule", "expected_returns"),
    [
        (CurriculumEnv, "snapshot", [3, 4, 5, 6, 7, 8]),
        (make_wrapped_snapshot_env, "snapshot", [3, 4, 5, 6, 7, 8]),
        (LockedCurriculumEnv, "fresh", [1, 2, 1, 2, 1, 2]),
    ],
)
@pytest.mark.parametrize("served", [False, True])
def test_second_instance_leaves_curriculum_unchanged(env, expected_rule, expected_returns, served):
    events = execute_run(ConstantAgent, env, served=served, **PERIODIC)
    assert get_column(events) == [1, 2, 3, 4, 5, 6]
    assert get_opened(events).evaluation == expected_rule
    assert get_column(events, evaluation=True) == expected_returns
    assert get_notices(events) == []


def test_plan_without_evaluation_has_no_rule():
    assert get_opened(execute_run(ConstantAgent, CurriculumEnv, episodes=1)).evaluation == ""


def test_single_session_environment_is_shared_and_restored():
    events = execute_run(ConstantAgent, SingleSessionFactory(CurriculumEnv), **PERIODIC)
    assert get_opened(events).evaluation == "shared"
    assert get_column(events) == [1, 2, 3, 4, 5, 6]
    assert get_column(events, evaluation=True) == [3, 4, 5, 6, 7, 8]


class ExclusiveDeviceEnv(OneStepEnv):
    def __init__(self):
        Path("device.lock").touch(exist_ok=False)


def test_second_instance_failure_selects_shared_evaluation():
    events = execute_run(ConstantAgent, ExclusiveDeviceEnv, **PERIODIC)
    assert get_opened(events).evaluation == "shared"
    (notice,) = get_notices(events)
    assert "evaluation shares the training environment" in notice
    assert "FileExistsError" in notice


class BecomesUnpicklableEnv(CurriculumEnv):
    def step(self, action):
        if self.episode_count > 2:
            self.lock = threading.Lock()
        return super().step(action)


def test_failed_environment_snapshot_is_reported_and_recorded():
    events = execute_run(ConstantAgent, BecomesUnpicklableEnv, **PERIODIC)
    assert get_column(events, evaluation=True) == [3, 4] * 3
    (notice,) = get_notices(events)
    assert "failed at step 4 of run 0" in notice
    assert get_metric(events, INCOMPLETE_SNAPSHOT_METRIC) == [(6, 1.0)]


@pytest.mark.parametrize("budget", [{"episodes": 6}, {"steps": 6}])
def test_incomplete_environment_snapshot_is_reported_and_recorded(budget):
    events = execute_run(ConstantAgent, IncompleteSnapshotEnv, evaluation_episodes=2, **budget)
    (notice,) = get_notices(events)
    assert "did not reproduce the training transitions" in notice
    assert get_metric(events, INCOMPLETE_SNAPSHOT_METRIC) == [(6, 1.0)]


class PrivateGeneratorLevelEnv(RandomLevelEnv):
    """Draws its levels from a generator that only its constructor seeds."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self, *, seed=None, options=None):
        self.level = int(self.rng.integers(1_000_000))
        return self.level, {}


class GlobalGeneratorLevelEnv(RandomLevelEnv):
    def reset(self, *, seed=None, options=None):
        self.level = np.random.randint(1_000_000)
        return self.level, {}


class UnpicklableLevelEnv(RandomLevelEnv):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    "env",
    [
        RandomLevelEnv,
        PrivateGeneratorLevelEnv,
        GlobalGeneratorLevelEnv,
        UnpicklableLevelEnv,
        pytest.param(SingleSessionFactory(RandomLevelEnv), id="single_session"),
    ],
)
def test_loaded_agent_is_not_evaluated_on_its_training_levels(env):
    _, run = train_and_save(MemorizingAgent, env, episodes=100)
    events = execute_run(MemorizingAgent, env, run=run, evaluate_only=True, evaluation_episodes=100)
    assert 0.3 < np.mean(get_column(events, evaluation=True)) < 0.7


def test_next_generation_does_not_train_on_same_levels():
    _, loaded_run = train_and_save(MemorizingAgent, RandomLevelEnv, episodes=100)
    run = replace(PlannedRun.from_seed(0, 0, generation=1), state=loaded_run.state)
    events = execute_run(MemorizingAgent, RandomLevelEnv, run=run, episodes=100)
    assert 0.3 < np.mean(get_column(events)) < 0.7


def test_generation_changes_only_environment_seed():
    runs = [PlannedRun.from_seed(5, 2, generation) for generation in range(3)]
    assert len({run.environment_seed for run in runs} | {runs[0].evaluation_seed}) == 4
    assert [replace(run, environment_seed=0) for run in runs] == [
        replace(runs[0], environment_seed=0)
    ] * 3


class OffsetObservationEnv(OneStepEnv):
    """Shows 100 or 101. The rewarded action is the observation's sign, after normalization."""

    observation_space = gymnasium.spaces.Box(100, 101, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.bit = int(self.np_random.integers(2))
        return np.array([100 + self.bit], np.float32), {}

    def step(self, action):
        return np.array([100 + self.bit], np.float32), float(action == self.bit), True, False, {}


class SignAgent(MemorizingAgent):
    def start(self, observation):
        return int(observation[0] > 0)

    def end(self, reward):
        pass


class ObservationInfo(gymnasium.Wrapper):
    """Reports the number of observations in the normalization statistics."""

    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, {"count": round(self.env.obs_rms.count)}


def make_normalized_env(is_picklable: bool = True):
    env = OffsetObservationEnv()
    env.lock = None if is_picklable else threading.Lock()
    return ObservationInfo(gymnasium.wrappers.NormalizeObservation(env))


@pytest.mark.parametrize(
    ("env", "is_picklable", "expected_rule"),
    [
        (make_normalized_env, "true", "snapshot"),
        (make_normalized_env, "false", "fresh"),
        (SingleSessionFactory(make_normalized_env), "false", "shared"),
    ],
)
def test_normalization_is_copied_and_frozen_for_evaluation(env, is_picklable, expected_rule):
    events = execute_run(
        SignAgent,
        env,
        environment_options={"is_picklable": is_picklable},
        episodes=40,
        evaluate_every=20,
        evaluation_episodes=20,
    )
    assert get_opened(events).evaluation == expected_rule
    assert get_column(events, evaluation=True) == [1] * 40
    assert get_metric(events, "evaluation/count") == [(20, 40), (40, 80)]


def test_loaded_agent_is_evaluated_with_its_saved_normalization():
    _, run = train_and_save(SignAgent, make_normalized_env, episodes=40)
    events = execute_run(
        SignAgent, make_normalized_env, run=run, evaluate_only=True, evaluation_episodes=20
    )
    assert sum(get_column(events, evaluation=True)) == 20
    assert get_metric(events, "evaluation/count") == [(0, 80)]


def test_training_continues_from_loaded_normalization():
    _, run = train_and_save(SignAgent, make_normalized_env, episodes=40)
    events = execute_run(SignAgent, make_normalized_env, run=run, episodes=1)
    assert get_metric(events, "count") == [(1, 82)]


def test_loading_normalization_into_unnormalized_environment_gives_notice():
    _, run = train_and_save(SignAgent, make_normalized_env, episodes=1)
    (notice,) = get_notices(execute_run(SignAgent, OffsetObservationEnv, run=run, episodes=1))
    assert "has no normalization statistics to load" in notice


@pytest.mark.parametrize(
    ("statistics", "message"),
    [
        (b"[1]", "are malformed"),
        (b'{"obs_rms": [["object", 0], [null, 1], [null, 1]]}', "are malformed"),
        (
            b'{"obs_rms": [["float32", [0, 0]], ["float32", [1, 1]], [null, 1]]}',
            r"obs_rms.mean has shape \(2,\), expected \(1,\)",
        ),
    ],
)
def test_invalid_normalization_is_rejected(statistics, message):
    run = replace(PlannedRun.from_seed(0, 0), normalization=statistics)
    with pytest.raises(OptionError, match=message):
        execute_run(SignAgent, make_normalized_env, run=run, episodes=1)


@pytest.mark.parametrize(
    ("agent", "env", "settings"),
    [
        pytest.param(
            get_fault_case_spec("Agent", "self_play"),
            get_fault_case_spec("Env", "self_play"),
            {},
            id="self_play",
        ),
        pytest.param(
            get_fault_case_spec("ConstantAgent"),
            get_fault_case_spec("make_numba_env"),
            {},
            id="numba",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            get_fault_case_spec("ConstantAgent"),
            get_fault_case_spec("CurriculumEnv"),
            {"spawn": True},
            id="spawn",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_evaluation_does_not_change_process_state_of_training(run, agent, env, settings):
    baseline = run(agent, env, runs=1, episodes=6, **settings)
    evaluated = run(agent, env, runs=1, episodes=6, evaluate_every=2, **settings)
    assert len(set(baseline.episodes["return"])) == 6
    np.testing.assert_array_equal(evaluated.episodes, baseline.episodes)


def test_evaluation_uses_modified_mujoco_model():
    pytest.importorskip("mujoco")
    env = get_fault_case_spec("make_rising_gravity_env")
    events = execute_run("random", env, **PERIODIC)
    np.testing.assert_allclose(get_column(events), 9.81 + np.arange(1, 7))
    np.testing.assert_allclose(get_column(events, evaluation=True), 9.81 + np.arange(3, 9))
    assert get_notices(events) == []
