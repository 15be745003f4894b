"""`--num-envs`: one script learns from several copies of the environment."""

import shlex
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import rlwire.experiment
from rlwire.glue.errors import Diverged, OptionError, ProtocolError
from rlwire.glue.loop.events import RunsEnded
from rlwire.glue.loop.plan import PlannedRun
from support import ROOT, assert_same_rows
from support.plans import (
    execute_run,
    find_snapshot_indices,
    get_column,
    get_metric,
    get_notices,
    get_opened,
    get_trained_steps,
    select_events,
)
from support.vector_cases import DisconnectingFactory, RandomLengths, act_forever, train_resumably

CASES = ROOT / "tests/support/vector_cases.py"
ENVIRONMENT_SEED = PlannedRun.from_seed(0, 0).environment_seed
TERMINATED, TRUNCATED, BUDGET, DIVERGED, ABANDONED = range(5)


def step_vector(envs, step_count, seed=None):
    results = [envs.reset(seed=seed)]
    for step in range(step_count):
        results.append(envs.step((np.arange(envs.num_envs) + step) % 2))
    return results


class TwoSteps(RandomLengths):
    """Action a ends the episode after a + 2 steps, each with a reward of 1."""

    def reset(self, *, seed=None, options=None):
        self.step_count = 0
        return np.zeros(2), {}

    def step(self, action):
        self.step_count += 1
        return np.zeros(2), 1.0, self.step_count == action + 2, False, {"steps": self.step_count}


@pytest.mark.parametrize("num_envs", [1, 3])
@pytest.mark.parametrize("env", [RandomLengths, "gym:CartPole-v1"])
def test_script_sees_what_gymnasium_vector_returns(env, num_envs):
    actual = []

    def train(envs, total_steps):
        actual.extend(step_vector(envs, total_steps // envs.num_envs))

    execute_run(train, env, steps=60 * num_envs, num_envs=num_envs)
    create_env = env if env is RandomLengths else lambda: gymnasium.make("CartPole-v1")
    reference = SyncVectorEnv([create_env] * num_envs, autoreset_mode=AutoresetMode.SAME_STEP)
    expected = step_vector(reference, 60, ENVIRONMENT_SEED)
    assert len(actual) == 61
    assert any("final_obs" in result[-1] for result in expected[:-1])
    for actual_result, expected_result in zip(actual[:-1], expected, strict=False):
        assert repr(actual_result) == repr(expected_result)
    np.testing.assert_equal(actual[-1][1:3], expected[-1][1:3])  # No copy is reset at the end.


def test_step_budget_counts_every_copy_and_ends_each_episode():
    events = execute_run(act_forever, TwoSteps, steps=12, num_envs=3)
    # Copy 0 ends at its steps 2 and 4, copy 1 at 3, and copy 2 at 4.
    assert get_column(events, "episode") == [0, 1, 2, 3, 4]
    assert get_column(events, "steps") == [2, 3, 2, 4, 1]
    assert get_column(events, "outcome") == [TERMINATED] * 4 + [BUDGET]
    assert get_metric(events, "info/steps") == [(12, 2.75)]


def test_episode_budget_counts_every_copy():
    events = execute_run(act_forever, TwoSteps, episodes=3, num_envs=3)
    assert get_column(events, "steps") == [2, 3, 2]


def test_step_limit_truncates_each_copy():
    events = execute_run(act_forever, TwoSteps, steps=9, max_steps=3, num_envs=3)
    assert get_column(events, "steps") == [2, 3, 3, 1]
    assert get_column(events, "outcome") == [TERMINATED, TERMINATED, TRUNCATED, BUDGET]


def test_divergence_ends_the_run():
    def diverge(envs):
        step_vector(envs, 1)
        raise Diverged

    events = execute_run(diverge, TwoSteps, steps=12, num_envs=3)
    assert get_column(events, "outcome") == [DIVERGED]
    assert select_events(events, RunsEnded) == [RunsEnded([0], [True])]


@pytest.mark.parametrize(
    ("failing_call", "expected_rows"),
    [
        # The second step is lost. Copy 0's episodes have 2 steps, and copy 1's have 3.
        (3, [(1, ABANDONED), (1, ABANDONED), (2, TERMINATED), (3, TERMINATED), (1, BUDGET)]),
        # Copy 0's reset is lost.
        (4, [(2, TERMINATED), (2, ABANDONED), (2, TERMINATED), (2, BUDGET)]),
    ],
)
def test_script_continues_after_copies_disconnect(failing_call, expected_rows):
    final_rewards = []

    def train(envs, total_steps):
        envs.reset()
        results = [envs.step(np.arange(2)) for _ in range(total_steps // 2)]
        final_rewards.extend(results[-1][1])

    events = execute_run(train, DisconnectingFactory(TwoSteps, failing_call), steps=8, num_envs=2)
    rows = zip(get_column(events, "steps"), get_column(events, "outcome"), strict=True)
    assert list(rows) == expected_rows
    assert get_column(events, "episode") == list(range(len(expected_rows)))
    assert final_rewards == [1, 1]


def test_script_with_one_environment_finishes_after_a_lost_step():
    def train(env, total_steps):
        env.reset()
        for _ in range(total_steps):
            if any(env.step(2)[2:4]):
                env.reset()

    events = execute_run(train, DisconnectingFactory(TwoSteps, 3), steps=7)
    assert get_column(events, "steps") == [1, 4, 2]


def test_unrepeatable_copies_resume_with_new_episodes(snapshot_every_step):
    def execute_with(**plan):
        env = DisconnectingFactory(RandomLengths, failing_call=0)
        plan |= {"steps": 90, "num_envs": 3, "evaluation_episodes": 1, "evaluate_steps": 60}
        return execute_run(train_resumably, env, **plan)

    first = execute_with(snapshot_seconds=1e-9)
    index = find_snapshot_indices(first)[2]
    events = first[:index] + execute_with(snapshot=first[index].data)
    assert ABANDONED in get_column(events, "outcome")
    assert sum(get_column(events, "steps")) == 90
    assert get_trained_steps(events) == [60, 90]


def test_evaluation_leaves_training_unchanged_and_starts_from_copy_0():
    plan = {"steps": 90, "num_envs": 3}
    plain = execute_run(train_resumably, RandomLengths, **plan)
    events = execute_run(
        train_resumably, RandomLengths, evaluation_episodes=1, evaluate_steps=40, **plan
    )
    assert get_column(events) == get_column(plain)
    assert get_trained_steps(events) == [42, 81, 90]
    assert (get_opened(events).evaluation, get_notices(events)) == ("snapshot", [])
    # The last reward is 1 or 2 times the episode count, which a new instance would start at 1.
    assert all(reward >= 4 for _, reward in get_metric(events, "evaluation/reward"))


def test_script_is_evaluated_without_training():
    events = execute_run(train_resumably, RandomLengths, evaluation_episodes=2, evaluate_only=True)
    assert len(get_column(events, evaluation=True)) == 2


@pytest.mark.parametrize(
    ("env", "num_envs"), [(RandomLengths, 3), (RandomLengths, 1), ("acrobot", 2)]
)
def test_resumed_run_has_the_rows_of_an_unbroken_run(env, num_envs, snapshot_every_step):
    plan = {"steps": 300, "max_steps": 5, "num_envs": num_envs}
    plan |= {"evaluation_episodes": 1, "evaluate_steps": 120}
    expected = execute_run(train_resumably, env, snapshot_seconds=1e-9, **plan)
    indices = find_snapshot_indices(expected)
    for index in indices[0], indices[len(indices) // 2]:
        resumed = execute_run(train_resumably, env, snapshot=expected[index].data, **plan)
        events = expected[:index] + resumed
        assert get_column(events) == get_column(expected)
        assert get_column(events, evaluation=True) == get_column(expected, evaluation=True)
        assert get_metric(events, "total") == get_metric(expected, "total")


@pytest.mark.parametrize(
    ("agent", "plan", "message"),
    [
        ("sarsa", {}, "needs an sb3: agent, or a training script that takes envs"),
        (act_forever, {"steps": 100}, "not a multiple of --num-envs 3. Pass --steps 102"),
        (act_forever, {"record": True}, "--record .* cannot take --num-envs 3"),
        (lambda envs, register_state: None, {}, "needs both register_state and allow_snapshot"),
    ],
)
def test_unsupported_plan_is_refused(agent, plan, message):
    with pytest.raises(OptionError, match=message):
        execute_run(agent, "acrobot", num_envs=3, **plan)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda envs: [step_vector(envs, 1), envs.reset()], "envs.reset after envs.step"),
        (lambda envs: [envs.reset(), envs.step(np.zeros(2, int))], "2 actions .* expected 3"),
        (lambda envs: [envs.reset(), envs.step(np.arange(1, 4))], "action = 3 in lane 2"),
        (lambda envs: step_vector(envs, 2), "returned after 6 steps"),
    ],
)
def test_misuse_of_envs_names_the_cause(train, message):
    with pytest.raises(ProtocolError, match=message):
        execute_run(train, TwoSteps, steps=30, num_envs=3)


@pytest.mark.slow
def test_each_copy_of_user_code_has_its_own_process(run):
    results = run(f"{CASES}:train_resumably", f"{CASES}:ProcessIds", runs=1, steps=6, num_envs=3)
    assert len(set(results.episodes["return"])) == 3


@pytest.mark.slow
def test_rows_are_equal_on_servers_and_after_an_extension(run):
    components = f"{CASES}:train_resumably", f"{CASES}:RandomLengths"
    flags = {"runs": 1, "num_envs": 3, "evaluate": 2, "evaluate_steps": 60}
    expected = run(*components, steps=150, **flags)
    served = run(*components, steps=90, spawn=True, **flags)
    assert served.configs[0].link == "direct"
    assert_same_rows(rlwire.experiment.resume(served.folder, steps=150, picture=False), expected)


@pytest.mark.slow
def test_programs_step_concurrently(run, tmp_path):
    # Each step waits until both programs have received theirs.
    (tmp_path / "program.py").write_text("""
import glob, json, os, sys, time
for request in map(json.loads, sys.stdin):
    if "action" in request:
        open(f"stepped-{os.getpid()}", "w").close()
        while len(glob.glob("stepped-*")) < 2:
            time.sleep(0.01)
    step = {"observation": 0, "reward": 1}
    print(json.dumps({"observations": 1, "actions": 2} if "open" in request else step), flush=True)
""")
    env = f"pipe:{shlex.quote(sys.executable)} program.py"
    results = run(f"{CASES}:act_forever", env, runs=1, steps=6, num_envs=2, timeout=20)
    assert results.episodes["return"].tolist() == [3, 3]
