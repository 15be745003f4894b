"""The compiled loop gives the results of the Python loop, and returns in time."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.envs.builtin import KernelEnvironment
from rlwire.glue.interfaces import SnapshotSupport
from rlwire.glue.loop.counters import ROWS_PER_REPORT
from rlwire.glue.loop.digests import TimestepDigests
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.events import ENDED_DIVERGED
from rlwire.glue.loop.plan import Budget
from rlwire.glue.numerics.binding import step_kernel
from rlwire.glue.options import Options
from rlwire.glue.task import FIRST, TERMINATED, Task
from support.builtin_sessions import open_agent, open_environment
from support.plans import execute_run, get_column

SEEDS = list(range(19))  # More than one group, and not a multiple of its size.
BUDGET = Budget(steps=450, max_steps=130)
CHAIN = {"states": 20, "actions": 2}
PREDICTION_CHAIN = {"states": 20, "features": 11}
PAIRS = [
    ("random", {}, "acrobot", {}),
    ("sarsa", {}, "mountain-car", {}),
    ("sarsa", {"order": 3, "bounds": "adaptive", "alpha_steps": 300}, "acrobot", {}),
    ("q-learning", {"basis": "tiles", "epsilon": 0.3, "epsilon_steps": 200}, "mountain-car", {}),
    ("expected-sarsa", {}, "random-chain", CHAIN),
    ("sarsa", {"basis": "rbf", "order": 4}, "room", {}),
    ("sarsa", {"basis": "polynomial", "order": 2}, "mountain-car", {}),
    ("sarsa", {"basis": "random-fourier", "frequencies": 16}, "acrobot", {}),
    ("sarsa", {"basis": "pvf", "features": 5}, "random-chain", CHAIN),
    ("sarsa", {"basis": "pvf", "features": 5}, "random-chain", CHAIN | {"chain_seed": 1}),
    ("td", {}, "random-chain", PREDICTION_CHAIN),
    ("ibp-v", {"period": 70}, "random-chain", PREDICTION_CHAIN),
    ("ibp-v", {"mode": "batch", "samples": 100}, "random-chain", PREDICTION_CHAIN),
    ("fitted-q", {"basis": "fourier", "order": 2, "period": 100, "sweeps": 1}, "mountain-car", {}),
]


def open_sessions(agent_name, agent_options, env_name, env_options, seeds=SEEDS):
    environment = open_environment(env_name, seeds, **env_options)
    agent = open_agent(agent_name, environment.task, seeds, **agent_options)
    if agent.wants_model:
        for lane in range(len(seeds)):
            agent.prepare(np.int32([lane]), environment.model(lane), None)
    return agent, environment


def create_loop(agent, environment, budget=BUDGET, is_compiled=True):
    """Return a loop that fails if it does not take the requested path."""
    loop = EpisodeLoop(agent, environment, range(environment.lane_count), budget)
    if is_compiled:
        loop.step = lambda: pytest.fail("the loop stepped in Python")
    else:
        loop.observers.append(lambda *_: False)
    return loop


def finish_loop(loop):
    batches = []
    while len(loop.lanes):
        loop.advance(0.1)
        batches.append(loop.take_rows())
    return np.sort(np.concatenate(batches), order=["run", "episode"])


@pytest.mark.slow
@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: f"{pair[0]}-{pair[1].get('basis', '')}")
def test_rows_and_states_equal_those_of_python_loop(pair):
    def compute_results(is_compiled):
        sessions = open_sessions(*pair)
        rows = finish_loop(create_loop(*sessions, is_compiled=is_compiled))
        return rows.tolist(), [session.snapshot(lane) for session in sessions for lane in SEEDS]

    assert compute_results(is_compiled=True) == compute_results(is_compiled=False)


@step_kernel
def step_masked_bandit(lanes, reset, actions, step_types, rewards, masks):
    for i in range(len(lanes)):
        step_types[i] = FIRST if reset[i] else TERMINATED
        rewards[i] = 0 if reset[i] else actions[i]
        for action in range(3):
            masks[i, action] = action != lanes[i] % 3


class MaskedBandit(KernelEnvironment):
    """The reward is the action. Lane n forbids the action n modulo 3."""

    has_masks = True
    snapshots = SnapshotSupport.ANY_STEP

    def set_up(self, dynamics_seeds, exploring_starts):
        self.task = Task(spaces.Discrete(1), spaces.Discrete(3))

    def bind_step(self, reset, actions, timestep):
        step_types, rewards, _, _, masks = timestep
        return [step_masked_bandit.bind(reset, actions, step_types, rewards, masks)]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "options"), [("random", {}), ("sarsa", {"epsilon": 1})])
def test_agent_takes_exactly_the_allowed_actions(name, options):
    environment = MaskedBandit(Options(), SEEDS)
    agent = open_agent(name, environment.task, SEEDS, **options)
    rows = finish_loop(create_loop(agent, environment, Budget(episodes=40)))
    for lane in SEEDS:
        assert set(rows["return"][rows["run"] == lane]) == {0, 1, 2} - {lane % 3}


def test_diverged_runs_equal_those_of_python_loop():
    def compute_rows(is_compiled):
        sessions = open_sessions("sarsa", {"order": 3, "alpha": 5}, "mountain-car", {})
        return finish_loop(create_loop(*sessions, is_compiled=is_compiled))

    rows = compute_rows(is_compiled=True)
    assert (rows["outcome"] == ENDED_DIVERGED).sum() == len(SEEDS)
    assert rows.tolist() == compute_rows(is_compiled=False).tolist()


def test_each_lane_stops_at_its_pause():
    loop = create_loop(*open_sessions("random", {}, "acrobot", {}))
    pause_steps = [7 * lane for lane in SEEDS]
    loop.pause_at(step=pause_steps)
    finish_loop(loop)
    assert loop.lane_state["steps"].tolist() == pause_steps


def test_full_row_buffer_ends_advance_without_losing_rows():
    budget = Budget(episodes=2_000, max_steps=1)
    loop = create_loop(*open_sessions("random", {}, "acrobot", {}), budget)
    loop.advance(60)
    first_rows = loop.take_rows()
    assert ROWS_PER_REPORT <= len(first_rows) < ROWS_PER_REPORT + len(SEEDS)
    assert len(first_rows) + len(finish_loop(loop)) == 2_000 * len(SEEDS)


def test_advance_of_zero_seconds_steps_each_lane_once():
    loop = create_loop(*open_sessions("random", {}, "acrobot", {}))
    for _ in range(20):
        loop.advance(0)
    assert loop.lane_state["steps"].tolist() == [19] * len(SEEDS)  # The first step is a reset.


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 15])
def test_advance_returns_within_its_time_slice(order):
    sessions = open_sessions("sarsa", {"order": order}, "acrobot", {}, seeds=[0])
    loop = create_loop(*sessions, Budget(steps=10**12, max_steps=500))
    loop.advance(0)  # This loads the kernels.
    for _ in range(3):
        start_time = time.thread_time()
        loop.advance(0.1)
        assert time.thread_time() - start_time < 0.2
        loop.take_rows()


def test_digests_equal_those_of_python_loop():
    def compute_digests(is_compiled):
        loop = create_loop(*open_sessions("random", {}, "acrobot", {}), is_compiled=is_compiled)
        digests = TimestepDigests(loop.lane_state)
        digests.set_enabled_lanes(SEEDS)
        loop.observers.append(digests)
        finish_loop(loop)
        return [digests.get_position(lane) for lane in SEEDS]

    expected = compute_digests(is_compiled=False)
    assert len(set(expected)) == len(SEEDS)
    assert compute_digests(is_compiled=True) == expected


def test_execution_trains_and_evaluates_without_python_steps(monkeypatch):
    monkeypatch.setattr(EpisodeLoop, "step", lambda _: pytest.fail("the loop stepped in Python"))
    events = execute_run("sarsa", "mountain-car", episodes=3, evaluation_episodes=2)
    assert len(get_column(events)) == 3
    assert len(get_column(events, evaluation=True)) == 2


@pytest.mark.slow
def test_weights_are_close_with_jit_disabled():
    script = """
from rlwire.agents.builtin import BuiltinAgentFactory
from rlwire.envs.builtin import BuiltinEnvironmentFactory
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.plan import Budget

environment = BuiltinEnvironmentFactory("mountain-car").open({}, [0], [0])
agent = BuiltinAgentFactory("sarsa").open({"order": "5"}, [0], environment.task)
loop = EpisodeLoop(agent, environment, [0], Budget(steps=60))
loop.advance(600)
print(*agent.weights(0).ravel())
"""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    command = [sys.executable, "-W", "error", "-c", script]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    sessions = open_sessions("sarsa", {"order": 5}, "mountain-car", {}, seeds=[0])
    finish_loop(create_loop(*sessions, Budget(steps=60)))
    expected = sessions[0].weights(0).ravel()
    np.testing.assert_allclose(list(map(float, output.split())), expected, atol=1e-4)
