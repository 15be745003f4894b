"""A run that resumes from a snapshot has the events of an uninterrupted run, or is rejected."""

import json
import zlib
from dataclasses import replace
from pathlib import Path

import pytest

from rlwire.agents.user_code.factory import PythonAgentFactory
from rlwire.experiment import resume
from rlwire.glue.errors import OptionError, UserCodeError
from rlwire.glue.loop import execution, snapshots
from rlwire.glue.loop.events import Episodes, Metrics, Progress, SavedState, Snapshot
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun
from rlwire.glue.task import Transitions
from support import ROOT, get_case_spec, get_fault_case_spec
from support.fault_cases.components import (
    ConstantAgent,
    CurriculumEnv,
    IncompleteSnapshotEnv,
    OneStepEnv,
)
from support.plans import (
    create_factories,
    execute_run,
    find_snapshot_indices,
    generate_events,
    get_column,
    get_notices,
    select_events,
)

Q_LEARNING = f"{ROOT}/examples/python/q_learning.py:QLearning"
RUNS = [PlannedRun.from_seed(3, index) for index in range(3)]
EVALUATED = {"evaluation_episodes": 2, "save_agents": True}
PLANS = {
    "episodes": ("sarsa", "mountain-car", Budget(4, 0, 90), {"evaluate_every": 2, **EVALUATED}),
    "steps": ("sarsa", "room", Budget(0, 330, 70), {"evaluate_steps": 100, **EVALUATED}),
    "recorded": ("random", "acrobot", Budget(0, 300, 40), {"record": True}),
    "python": (Q_LEARNING, "gym:FrozenLake-v1", Budget(40), {"evaluate_every": 9, **EVALUATED}),
    "drifting": (
        "sarsa",
        get_case_spec("NonStationaryBandit"),
        Budget(130),
        {"evaluate_every": 50, **EVALUATED},
    ),
}
pytestmark = pytest.mark.usefixtures("snapshot_every_step")


def collect_records(plan, factories, run):
    """Return the `(table, value)` records of `run`, including its snapshots, in order."""
    records = []
    for event in execution.execute(plan, *factories):
        match event:
            case Episodes(rows, _, trained_steps):
                pairs = zip(rows.tolist(), trained_steps or [None] * len(rows), strict=True)
                records += [("episode", (row, steps)) for row, steps in pairs if row[0] == run]
            case Metrics(name, steps, runs, values):
                rows = zip(runs, steps, values, strict=True)
                records += [(name, row) for row in rows if row[0] == run]
            case Transitions():
                observations = event.observations[0][event.lanes == run]
                records += [("transition", row.tobytes()) for row in observations]
            case SavedState() if event.run == run:
                records.append(("state", event))
            case Snapshot() if event.run == run:
                records.append(("snapshot", event.data))
    return records


def group_by_table(records):
    tables = {}
    for table, value in records:
        if table != "snapshot":
            tables.setdefault(table, []).append(value)
    return tables


def assert_resumes_exactly(first_plan, resumed_plan, factories):
    """Take snapshots of run 1 in a three-lane `first_plan`, and resume it alone."""
    expected = collect_records(resumed_plan, factories, run=1)
    records = collect_records(replace(first_plan, snapshot_seconds=1e-9), factories, run=1)
    indices = [index for index, (table, _) in enumerate(records) if table == "snapshot"]
    assert len(indices) > 3
    for index in (indices[0], indices[len(indices) // 3], indices[len(indices) // 2], indices[-1]):
        _, snapshot = records[index]
        assert snapshots.is_compatible(snapshot, resumed_plan.budget)
        plan = replace(resumed_plan, runs=[replace(RUNS[1], snapshot=snapshot)])
        actual = records[:index] + collect_records(plan, factories, run=1)
        assert group_by_table(actual) == group_by_table(expected)


def take_last_snapshot(agent, env, **settings):
    events = execute_run(agent, env, snapshot_seconds=1e-9, **settings)
    return select_events(events, Snapshot)[-1].data


@pytest.mark.parametrize("name", PLANS)
@pytest.mark.parametrize("budget_factor", [1, 2])
def test_run_resumes_exactly_with_equal_or_longer_budget(name, budget_factor):
    agent, env, budget, settings = PLANS[name]
    plan = Plan(RUNS, budget=budget, **settings)
    resumed_budget = replace(
        budget, episodes=budget_factor * budget.episodes, steps=budget_factor * budget.steps
    )
    assert_resumes_exactly(plan, replace(plan, budget=resumed_budget), create_factories(agent, env))


def test_checkpoints_resume_exactly():
    plan = Plan(RUNS, {}, {"states": "12"}, Budget(steps=120), checkpoints=4)
    assert_resumes_exactly(plan, plan, create_factories("td", "random-chain"))


def test_snapshot_with_checkpoints_requires_same_budget():
    snapshot = take_last_snapshot("td", "random-chain", steps=120, checkpoints=4)
    assert snapshots.is_compatible(snapshot, Budget(steps=120))
    assert not snapshots.is_compatible(snapshot, Budget(steps=240))


class BudgetReadingFactory(PythonAgentFactory):
    """Opens agents that may read `RunInfo.steps`, as those in other languages may."""

    def open(self, *arguments):
        agent = super().open(*arguments)
        agent.ignores_step_budget = False
        return agent


def test_snapshot_of_budget_reading_agent_requires_same_steps():
    factory = BudgetReadingFactory("test:ConstantAgent", ConstantAgent)
    snapshot = take_last_snapshot(factory, OneStepEnv, steps=10)
    assert snapshots.is_compatible(snapshot, Budget(steps=10))
    assert not snapshots.is_compatible(snapshot, Budget(steps=20))
    with pytest.raises(OptionError, match=r"snapshot has .*steps=10.*this run has .*steps=20"):
        execute_run(factory, OneStepEnv, snapshot=snapshot, steps=20)


def test_snapshot_of_budget_reading_agent_allows_more_episodes():
    factory = BudgetReadingFactory("test:ConstantAgent", ConstantAgent)
    assert snapshots.is_compatible(take_last_snapshot(factory, OneStepEnv, episodes=10), Budget(20))


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda data: data[:-1],
        lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
        lambda data: b"text",
    ],
    ids=["truncated", "flipped_bit", "text"],
)
def test_corrupt_snapshot_is_rejected(corrupt):
    snapshot = corrupt(take_last_snapshot("sarsa", "room", steps=5, max_steps=2))
    assert not snapshots.is_compatible(snapshot, Budget(0, 5, 2))
    with pytest.raises(OptionError, match="run 0 cannot resume from its snapshot"):
        execute_run("sarsa", "room", snapshot=snapshot, steps=5, max_steps=2)


def test_snapshot_of_format_1_is_rejected():
    header = {"format": 1, "budget": [0, 5, 0], "can_grow": True}
    body = snapshots.join_sections([json.dumps(header).encode(), b"environment", b"agent"])
    snapshot = zlib.crc32(body).to_bytes(4, "little") + body
    assert not snapshots.is_compatible(snapshot, Budget(steps=5))
    with pytest.raises(OptionError, match="the snapshot has format 1, expected 2"):
        execute_run("sarsa", "room", snapshot=snapshot, steps=5)


class FailsAfterRestoreEnv(IncompleteSnapshotEnv):
    def set_snapshot(self, data):
        self.episode_count = None


class IncompleteSnapshotAgent(ConstantAgent):
    action = 0

    def start(self, observation):
        action = self.action
        self.action = 1
        return action

    get_snapshot = IncompleteSnapshotEnv.get_snapshot
    set_snapshot = IncompleteSnapshotEnv.set_snapshot


@pytest.mark.parametrize(
    ("agent", "env", "message"),
    [
        (ConstantAgent, IncompleteSnapshotEnv, "did not reproduce the transitions"),
        (IncompleteSnapshotAgent, OneStepEnv, "did not reproduce the transitions"),
        (ConstantAgent, FailsAfterRestoreEnv, "cannot resume from its snapshot.*TypeError"),
    ],
)
def test_incomplete_snapshot_is_rejected_before_any_event(agent, env, message):
    snapshot = take_last_snapshot(agent, env, episodes=3)
    events = []
    with pytest.raises(OptionError, match=message):
        events.extend(generate_events(agent, env, snapshot=snapshot, episodes=6))
    assert all(event == Progress(0) for event in events)


@pytest.mark.parametrize("budget", [{"episodes": 1_000}, {"steps": 1_000}])
def test_last_snapshot_is_followed_by_enough_steps_to_verify(monkeypatch, budget):
    monkeypatch.setattr("rlwire.glue.loop.snapshot_schedule._LAST_SNAPSHOT_SHARE", 0)
    events = execute_run(ConstantAgent, CurriculumEnv, snapshot_seconds=1e9, **budget)
    (index,) = find_snapshot_indices(events)
    assert 64 <= len(get_column(events[index:])) <= 100


class TemporarilyUnpicklableEnv(CurriculumEnv):
    def step(self, action):
        self.generator = (value for value in ()) if self.episode_count in (3, 4) else None
        return super().step(action)


def test_failed_snapshot_gives_one_notice_and_is_retried():
    events = execute_run(
        ConstantAgent, TemporarilyUnpicklableEnv, episodes=7, snapshot_seconds=1e-9
    )
    (notice,) = get_notices(events)
    assert "a snapshot failed, because the state of the environment" in notice
    episode_counts = [len(get_column(events[:index])) for index in find_snapshot_indices(events)]
    assert episode_counts == [1, 2, 5, 6]


def test_rows_after_pending_snapshot_are_reported_when_run_fails():
    class FailingEnv(CurriculumEnv):
        def compute_reward(self, action):
            return 1 / (4 - self.episode_count)

    events = []
    with pytest.raises(UserCodeError, match="ZeroDivisionError"):
        events.extend(generate_events(ConstantAgent, FailingEnv, episodes=9, snapshot_seconds=1e-9))
    assert get_column(events, "episode") == [0, 1, 2]


@pytest.mark.parametrize(
    "env_name",
    [
        "make_wrapped_snapshot_env",
        pytest.param("make_numba_env", marks=pytest.mark.slow),
        pytest.param("make_rising_gravity_env", marks=pytest.mark.slow),
    ],
)
def test_extended_experiment_has_rows_of_uninterrupted_one(run, env_name):
    if "gravity" in env_name:
        pytest.importorskip("mujoco")
    env = get_fault_case_spec(env_name)
    expected = run("random", env, runs=1, episodes=6).episodes
    run("random", env, runs=1, episodes=3, snapshot_seconds=1e-6, out="extended")
    assert list(Path("extended").glob("snapshots/*/*"))
    actual = resume("extended", episodes=6, picture=False).episodes
    assert actual.tolist() == expected.tolist()
