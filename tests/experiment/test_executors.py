"""A small experiment ends before a second worker starts, so these tests call executors directly."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rlwire.experiment.config.components import make_component
from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.scheduling.executors import InlineExecutor
from rlwire.experiment.scheduling.process_executor import ProcessExecutor
from rlwire.experiment.work_item import WorkItem, run_plan
from rlwire.glue.errors import OptionError, PeerLostError
from rlwire.glue.loop.events import Episodes, RunsEnded
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    with ProcessExecutor(
        LaunchOptions(), directory=str(tmp_path_factory.mktemp("cwd"))
    ) as executor:
        yield executor


def make_item(agent, env, agent_options=None, **plan_fields):
    runs = [PlannedRun.from_seed(0, index) for index in range(3)]
    plan = Plan(runs, agent_options or {}, {}, Budget(steps=200), record=True, **plan_fields)
    agents = (make_component("agent", agent, {}, Path()),)
    return WorkItem(run_plan, agents, make_component("environment", env, {}, Path()), plan)


def collect_rows(executor, item):
    events = list(executor.execute_item(item))
    assert sum(len(event.runs) for event in events if isinstance(event, RunsEnded)) == 3
    rows = [event.rows for event in events if isinstance(event, Episodes)]
    return sorted(np.concatenate(rows).tolist())


@pytest.mark.parametrize(
    ("agent", "env", "plan_fields"),
    [
        ("random", "acrobot", {}),
        ("sarsa", "room", {"save_agents": True, "evaluation_episodes": 1}),
        ("ibp-v", "random-chain", {}),
        ("sarsa", "gym:CartPole-v1", {}),
    ],
)
def test_process_executor_matches_inline_executor(executor, agent, env, plan_fields):
    item = make_item(agent, env, **plan_fields)
    with InlineExecutor(LaunchOptions()) as inline_executor:
        assert collect_rows(executor, item) == collect_rows(inline_executor, item)


def test_process_executor_is_usable_after_error(executor):
    with pytest.raises(OptionError, match="no option 'speed'"):
        collect_rows(executor, make_item("random", "acrobot", {"speed": "1"}))
    assert collect_rows(executor, make_item("random", "acrobot"))


def test_process_executor_replaces_killed_process(executor):
    item = make_item("random", "acrobot")
    expected = collect_rows(executor, item)
    endless_plan = replace(item.plan, budget=Budget(steps=10**12), record=False)
    events = executor.execute_item(replace(item, plan=endless_plan))
    next(events)
    executor._busy_process.kill()
    with pytest.raises(PeerLostError, match="worker process died"):
        list(events)
    assert collect_rows(executor, item) == expected
