"""Snapshots, saved states, action masks and metrics of the built-in components."""

import os
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import SnapshotSupport
from rlwire.glue.task import FIRST, MID, TERMINATED, Task
from support import ROOT
from support.builtin_sessions import (
    FIRST_LANE,
    SessionPair,
    get_metric_values,
    get_table_values,
    open_agent,
    step_agent,
)

CHAIN_OPTIONS = {"states": 20, "features": 12}


def open_tabular_agent(name, action_count, **options):
    task = Task(spaces.Discrete(2), spaces.Discrete(action_count), discount=0.5)
    return open_agent(name, task, **options)


@pytest.mark.parametrize(
    "components",
    [
        ("sarsa", {}, "mountain-car", {}),
        ("q-learning", {"basis": "tiles", "epsilon": 0.5, "epsilon_steps": 900}, "room", {}),
        ("expected-sarsa", {"bounds": "adaptive", "traces": "replacing"}, "acrobot", {}),
        ("td", {"learner": "ilstd", "lambda": 0.5}, "random-chain", CHAIN_OPTIONS),
        ("ibp-v", {"period": 50, "subset": 9, "columns": 3}, "mountain-car", {}),
        ("ibp-v", {"mode": "batch", "samples": 700}, "random-chain", CHAIN_OPTIONS),
    ],
)
@pytest.mark.parametrize("snapshot_step", [7, 501])
def test_snapshot_resumes_exactly_in_another_session(components, snapshot_step):
    original = SessionPair(*components, seeds=[3, 4, 5])
    restored = SessionPair(*components, seeds=[4])
    assert original.agent.snapshots == original.environment.snapshots == SnapshotSupport.ANY_STEP
    original.run_steps(snapshot_step)
    restored.agent.restore(0, original.agent.snapshot(1))
    restored.environment.restore(0, original.environment.snapshot(1))
    restored.reset[0] = original.reset[1]
    restored.actions[0] = original.actions[1]
    original.run_steps(400)
    restored.run_steps(400)
    assert restored.agent.get_state(0) == original.agent.get_state(1) != original.agent.get_state(0)
    assert restored.agent.snapshot(0) == original.agent.snapshot(1)
    assert restored.environment.snapshot(0) == original.environment.snapshot(1)


@pytest.mark.parametrize("env", ["acrobot", "room", "random-chain"])
def test_invalid_snapshot_is_rejected_without_side_effects(env):
    pair = SessionPair("sarsa", {}, env, {})
    pair.run_steps(5)
    for session in (pair.agent, pair.environment):
        snapshot = session.snapshot(0)
        for invalid_snapshot in (snapshot[:-1], b"\x7f" * len(snapshot)):
            with pytest.raises(OptionError, match=r"snapshot has .* expected"):
                session.restore(0, invalid_snapshot)
        assert session.snapshot(0) == snapshot


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: state[:-1], r"saved state has \d+ bytes, expected \d+"),
        (lambda state: state.replace(b"[2, 3, 1]", b"[3, 2, 1]"), r"weights has shape \[3, 2, 1\]"),
        (lambda state: state.replace(b"lift", b"left"), "has the arrays .*left.*expected"),
        (lambda state: state[:-8] + np.float64("nan").tobytes(), "array lift contains NaN"),
        (lambda state: state.replace(b'"format": 1', b'"format": 9'), "format 9, expected 1"),
        (lambda state: b"weights", "expected a JSON header"),
    ],
)
def test_invalid_saved_state_error_names_cause(corrupt, message):
    agent = open_tabular_agent("sarsa", 3)
    with pytest.raises(OptionError, match=message):
        agent.set_state(0, corrupt(agent.get_state(0)))


@pytest.mark.parametrize("name", ["sarsa", "expected-sarsa", "q-learning", "ibp-v", "td"])
def test_agent_selects_exactly_allowed_actions(name):
    agent = open_tabular_agent(name, 4, **({} if name == "td" else {"epsilon": 0.5}))
    mask = [0, 1, 0, 1]
    actions = {step_agent(agent, MID if step else FIRST, -1, 0, mask) for step in range(100)}
    assert actions == {1, 3}
    agent.set_learning(False)
    assert step_agent(agent, FIRST, 0, 0, mask) in (1, 3)


@pytest.mark.parametrize(("name", "next_value"), [("q-learning", 4), ("expected-sarsa", 3.5)])
def test_targets_exclude_masked_actions(name, next_value):
    agent = open_tabular_agent(name, 3, alpha=1, epsilon=0.5, **{"lambda": 0})
    for mask, reward in zip(np.eye(3), (100, 2, 4), strict=True):
        step_agent(agent, FIRST, 0, 1, mask)
        step_agent(agent, TERMINATED, reward, 1)
    step_agent(agent, FIRST, 0, 0, [1, 0, 0])
    step_agent(agent, MID, 1, 1, [0, 1, 1])
    assert get_table_values(agent)[0, 0] == 1 + 0.5 * next_value


@pytest.mark.slow
def test_masks_keep_taxi_actions_legal_and_shorten_episodes(run):
    class Taxi(gymnasium.Wrapper):
        def __init__(self, is_masked):
            super().__init__(gymnasium.make("Taxi-v4"))
            self.is_masked = is_masked

        def reset(self, *, seed=None, options=None):
            observation, info = self.env.reset(seed=seed)
            self.mask = info["action_mask"]
            return observation, info if self.is_masked else {}

        def step(self, action):
            assert self.mask[action] or not self.is_masked
            *transition, info = self.env.step(action)
            self.mask = info["action_mask"]
            return *transition, info if self.is_masked else {}

    flags = {"runs": 1, "episodes": 200, "in_process": True}
    flags["agent_options"] = {"visit_counts": False}  # Counts soon rule out the illegal actions.
    masked, unmasked = (
        run("sarsa", Taxi, env_options={"is_masked": is_masked}, **flags).episodes
        for is_masked in (True, False)
    )
    assert masked["steps"].mean() < 0.8 * unmasked["steps"].mean()


@pytest.mark.parametrize("name", ["sarsa", "td", "ibp-v"])
def test_td_error_metric_is_mean_magnitude(name):
    agent = open_tabular_agent(name, 1, alpha=0.5, **{"lambda": 0})
    for state, reward in [(0, -4), (1, -2)]:
        step_agent(agent, FIRST, 0, state)
        step_agent(agent, TERMINATED, reward, state)
    assert agent.take_metrics(FIRST_LANE)["td_error"] == 3
    assert np.isnan(agent.take_metrics(FIRST_LANE)["td_error"])


def test_ibp_v_logs_refined_feature_count(run):
    results = run("ibp-v", "mountain-car", runs=1, steps=1_800)
    assert set(get_metric_values(results, "refined_features")) == {0, 1, 2, 3}


@pytest.mark.slow
def test_kernels_run_with_jit_disabled():
    program = f"""
from rlwire.agents.sarsa.update import update_weights
from support.builtin_sessions import SessionPair

assert not hasattr(update_weights, "py_func")
SessionPair("sarsa", dict(order=2), "mountain-car", dict()).run_steps(100)
SessionPair("ibp-v", dict(order=2, period=9, learner="ilstd"), "room", dict()).run_steps(30)
SessionPair("td", dict(learner="tdc"), "random-chain", {CHAIN_OPTIONS}).run_steps(30)
"""
    variables = os.environ | {"NUMBA_DISABLE_JIT": "1", "PYTHONPATH": str(ROOT / "tests")}
    subprocess.run([sys.executable, "-Werror", "-c", program], env=variables, check=True)
