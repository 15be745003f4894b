"""Training scripts: functions that take `env` and run their own loop."""

import copy
import itertools
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from rlwire.glue.errors import ProtocolError, UserCodeError
from rlwire.glue.loop.events import Snapshot
from rlwire.glue.loop.plan import PlannedRun
from support import ROOT, assert_same_rows
from support.cases import Walk
from support.plans import execute_run, get_column, get_metric

EXAMPLE = f"{ROOT}/examples/python/training_script.py:train"


def run_episode(env):
    env.reset()
    terminated = False
    while not terminated:
        _, _, terminated, _, _ = env.step(1)


def test_script_receives_same_transitions_as_from_gymnasium():
    run = PlannedRun.from_seed(0, 0)

    def record_transitions(env, rng, total_steps):
        assert threading.current_thread() is threading.main_thread()
        env.reset()
        observation, _ = env.reset(seed=run.environment_seed)
        transitions = [observation.tolist()]
        for _ in range(total_steps):
            observation, reward, terminated, truncated, info = env.step(rng.integers(2))
            transitions.append([observation.tolist(), reward, terminated, truncated, info])
            if terminated or truncated:
                observation, _ = env.reset()
                transitions.append(observation.tolist())
        recordings.append(transitions)

    recordings = []
    options = {"max_episode_steps": "15"}
    events = execute_run(
        record_transitions, "gym:CartPole-v1", steps=200, environment_options=options
    )
    local_env = gymnasium.make("CartPole-v1", max_episode_steps=15)
    record_transitions(local_env, np.random.default_rng(run.agent_seed), 200)
    actual, expected = recordings
    assert actual == expected
    assert sum(get_column(events, "steps")) == 200


@pytest.mark.parametrize("budget", [{"episodes": 3}, {"steps": 30}, {"steps": 25}])
def test_infinite_script_is_stopped_at_end_of_budget(budget):
    finally_calls = []

    def train(env):
        try:
            while True:
                run_episode(env)
        finally:
            finally_calls.append(True)

    assert sum(get_column(execute_run(train, Walk, **budget), "steps")) == budget.get("steps", 30)
    assert finally_calls == [True]


def test_evaluation_uses_registered_policy():
    def train(env, set_policy):
        set_policy(lambda observation: int(episode >= 3))
        for episode in itertools.count():  # noqa: B007  The policy reads it.
            run_episode(env)

    events = execute_run(train, Walk, episodes=4, evaluation_episodes=1, evaluate_every=1)
    assert get_column(events) == [-10] * 4
    assert get_column(events, evaluation=True) == [-200, -200, -10, -10]


def set_policy_only(set_policy):
    set_policy(lambda observation: 1)


def set_policy_after_reset(env, set_policy):
    env.reset()
    set_policy(lambda observation: 1)


@pytest.mark.parametrize("script", [set_policy_only, set_policy_after_reset])
@pytest.mark.parametrize(
    ("plan", "training_returns"),
    [
        ({"steps": 1}, [-1]),
        ({"episodes": 2, "evaluate_every": 1}, [-10, -10]),
        ({"evaluate_only": True}, []),
    ],
)
def test_script_that_only_sets_policy_is_evaluated(script, plan, training_returns):
    events = execute_run(script, Walk, evaluation_episodes=2, **plan)
    assert get_column(events) == training_returns
    assert get_column(events, evaluation=True) == [-10] * 2 * max(len(training_returns), 1)


def create_script(step_count, last_call):
    """Return a script that takes `step_count` steps, and then calls `last_call(env)`."""

    def train(env):
        env.reset()
        for _ in range(step_count):
            env.step(1)
        last_call(env)

    return train


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (create_script(4, lambda env: env.reset()), "pass --max-steps 4"),
        (create_script(11, id), "called env.step after an episode's end"),
        (create_script(0, id), "returned without calling env.step or set_policy"),
        (create_script(4, id), "returned after 4 steps, before the budget was exhausted"),
        (create_script(10, id), "returned after 10 steps"),
        (create_script(4, lambda env: env.step(5)), "choices 0 to 1"),
        (create_script(4, lambda env: 1 / 0), r"ZeroDivisionError.*test_python_scripts.py"),
    ],
)
def test_invalid_script_is_reported(script, message):
    with pytest.raises((ProtocolError, UserCodeError), match=message):
        execute_run(script, Walk, episodes=2)


def reset_in_thread(env):
    with ThreadPoolExecutor() as executor:
        executor.submit(env.reset).result()


@pytest.mark.parametrize(
    ("vectorize", "message"),
    [
        (lambda env: SyncVectorEnv([lambda: env] * 4).reset(), "holds env several times"),
        (lambda env: [member.reset() for member in [env] * 2], "holds env several times"),
        (lambda env: SyncVectorEnv([lambda: copy.deepcopy(env)] * 4), "copied or pickled env"),
        (copy.copy, "copied or pickled env"),
        (pickle.dumps, "copied or pickled env"),
        (reset_in_thread, "in another process or thread"),
    ],
)
def test_vector_of_script_env_is_rejected(vectorize, message):
    with pytest.raises(ProtocolError, match=f"{message}.*A run has one environment"):
        execute_run(lambda env: vectorize(env), Walk, episodes=2)


def test_vector_of_size_one_is_accepted():
    def train(env):
        envs = SyncVectorEnv([lambda: env])
        envs.reset()
        while True:
            envs.step([1])

    assert get_column(execute_run(train, Walk, episodes=3)) == [-10] * 3


def train_with_wrapper_in_state(env, rng, log, register_state):
    env.action_space.seed(3)
    state = register_state({"env": gymnasium.wrappers.NormalizeReward(env), "total": 0.0})
    while True:
        state["env"].reset()
        done = False
        while not done:
            action = max(env.action_space.sample(), rng.integers(2), np.random.randint(2))
            _, reward, terminated, truncated, _ = state["env"].step(action)
            state["total"] += reward
            done = terminated or truncated
        log("td_error", state["total"])


@pytest.mark.parametrize("served", [False, True])
@pytest.mark.parametrize(
    "script", [EXAMPLE, train_with_wrapper_in_state], ids=["example", "wrapper"]
)
def test_script_with_registered_state_resumes_exactly(script, served, snapshot_every_step):
    env = "gym:FrozenLake-v1"
    events = execute_run(script, env, served=served, episodes=12, snapshot_seconds=1e-9)
    index = [index for index, event in enumerate(events) if isinstance(event, Snapshot)][3]
    remainder = execute_run(script, env, served=served, episodes=12, snapshot=events[index].data)
    resumed = events[:index] + remainder
    assert 0 < len(get_column(remainder)) < 12
    assert get_column(resumed, "steps") == get_column(events, "steps")
    assert get_metric(resumed, "td_error") == get_metric(events, "td_error") != []


def test_script_without_registered_state_takes_no_snapshot(snapshot_every_step):
    def train(env):
        while True:
            run_episode(env)

    events = execute_run(train, Walk, episodes=3, snapshot_seconds=1e-9)
    assert not any(isinstance(event, Snapshot) for event in events)


def reset_from_two_lines(env, register_state):
    register_state({})
    run_episode(env)
    env.reset()


def register_after_reset(env, register_state):
    env.reset()
    register_state({})


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (reset_from_two_lines, "calls env.reset from more than one line"),
        (register_after_reset, "must call register_state once, before its first env.reset"),
        (lambda env, register_state: register_state(0), "Expected a mutable object"),
    ],
)
def test_script_that_cannot_resume_is_rejected(script, message):
    with pytest.raises(ProtocolError, match=message):
        execute_run(script, Walk, episodes=2)


@pytest.mark.slow
def test_example_learns_same_policy_in_worker_and_server(run, shared):
    flags = {"runs": 2, "episodes": 150, "evaluate": 1}
    results = run(EXAMPLE, "gym:CliffWalking-v1", **flags)
    assert results.evaluation["return"].tolist() == [-13, -13]
    assert "td_error" in results.metrics["name"]
    assert_same_rows(results, run(shared("agent", EXAMPLE), "gym:CliffWalking-v1", **flags))
