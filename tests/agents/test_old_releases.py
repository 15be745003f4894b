"""Saved agents, stored options and defaults from earlier releases."""

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.agents.builtin import BuiltinAgentFactory
from rlwire.agents.linear.saved_state import read_basis_options
from rlwire.agents.migration import get_superseded_defaults, migrate_agent_options
from rlwire.glue.options import parse_options
from rlwire.glue.task import FIRST, MID, TERMINATED, Task
from support import ROOT
from support.builtin_sessions import get_table_values, open_agent, open_environment, step_agent

DENSE_TASK = Task(spaces.Box(0, 1, (2,), np.float64), spaces.Discrete(2))
POSITIVE_REWARD_TASK = Task(spaces.Discrete(3), spaces.Discrete(2), min_reward=0, max_reward=1)
# The output of `train_on_positive_rewards` in rlwire 0.1.0, with no options.
ACTIONS_IN_0_1_0 = [1, 0, 1] + [1, 1, 0] * 29
VALUES_IN_0_1_0 = [[1.0, 1.9749756], [0.92425, 1.4899843], [1.0, 0.85]]


def train_on_positive_rewards(**options):
    """Return the actions and the final values of `sarsa` in 30 episodes of three steps."""
    agent = open_agent("sarsa", POSITIVE_REWARD_TASK, **options)
    actions = []
    for _ in range(30):
        actions.append(step_agent(agent, FIRST, 0, 0))
        actions.append(step_agent(agent, MID, 0.5 * actions[-1], 1))
        actions.append(step_agent(agent, MID, 0.5 * actions[-1], 2))
        step_agent(agent, TERMINATED, 1 - actions[-1], 2)
    return actions, get_table_values(agent)


def test_gamma_epsilon_and_optimism_restore_old_defaults():
    actions, values = train_on_positive_rewards(gamma=0.99, epsilon=0.01, optimism=1)
    assert actions == ACTIONS_IN_0_1_0
    np.testing.assert_allclose(values, VALUES_IN_0_1_0, rtol=1e-6)


def test_upgrade_step_names_optimism():
    lines = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8").splitlines()
    (upgrade_step,) = [line for line in lines if "choose `gamma` and `epsilon`" in line]
    assert "optimism=1" in upgrade_step


def test_omitting_optimism_does_not_restore_old_defaults():
    _, values = train_on_positive_rewards(gamma=0.99, epsilon=0.01)
    assert not np.allclose(values, VALUES_IN_0_1_0, atol=0.1)


def test_state_saved_by_0_1_0_has_same_values():
    state = (ROOT / "tests/agents/sarsa-0.1.0.state").read_bytes()
    task = open_environment("mountain-car").task
    agent = BuiltinAgentFactory("sarsa").open(read_basis_options(state), [0], task)
    agent.set_state(0, state)
    values = agent.values(0, (np.array([[-0.5, 0], [0.2, 0.03]]),))
    expected = [[-155.4006, -196.1287, -187.8566], [-65.3271, -54.9846, -51.4801]]
    np.testing.assert_allclose(values, expected, atol=1e-4)


@pytest.mark.parametrize("name", ["sarsa", "fitted-q"])
def test_pvf_state_with_old_option_name_loads(name):
    agent = open_agent(name, DENSE_TASK, basis="pvf", features=4, walk_filter="terminated")
    state = agent.get_state(0)[:-8] + np.float64(3).tobytes()
    old_state = state.replace(b'"walk_filter"', b'"keep"')
    loaded = BuiltinAgentFactory(name).open(read_basis_options(old_state), [0], DENSE_TASK)
    loaded.set_state(0, old_state)
    assert loaded.get_state(0) == state != old_state


@pytest.mark.parametrize(
    ("name", "specified", "recorded", "expected"),
    [
        (
            "sarsa",
            {"basis": "pvf", "keep": "terminated"},
            {"keep": "terminated"},
            {"walk_filter": "terminated"},
        ),
        (
            "fitted-q",
            {"basis": "pvf", "keep": "latest"},
            {"keep": "all"},
            {"keep": "latest", "walk_filter": "all"},
        ),
        ("fitted-q", {"basis": "pvf"}, {"keep": "all"}, {"keep": "best", "walk_filter": "all"}),
        ("fitted-q", {"keep": "latest"}, {}, {"keep": "latest"}),
        (
            "sarsa",
            {"alpha_steps": 100},
            {"schedule": "linear", "alpha_end": 0.0},
            {"schedule": "linear", "alpha_end": 0.0, "alpha_steps": 100},
        ),
        (
            "sarsa",
            {"schedule": "harmonic"},
            {"alpha_steps": None, "alpha_end": 0.0},
            {"alpha_steps": None},
        ),
    ],
)
def test_migrated_options_reproduce_0_2_0_configuration(name, specified, recorded, expected):
    """`recorded` holds the effective options in which 0.2.0 differed from the current release."""
    current_specified = {key: value for key, value in specified.items() if key != "keep"}
    if name == "fitted-q":
        current_specified = specified
    old_effective = parse_options(open_agent(name, DENSE_TASK, **current_specified).options)
    old_effective.pop("walk_filter", None)
    migrated = migrate_agent_options(specified, old_effective | recorded, is_continuing=False)
    effective = parse_options(open_agent(name, DENSE_TASK, **migrated.specified).options)
    assert effective == migrated.effective
    assert expected.items() <= effective.items()


@pytest.mark.parametrize(
    ("name", "recorded", "expected"),
    [
        ("sarsa", {"traces": "true-online", "alpha_steps": 5_000}, {"visit_counts": "false"}),
        (
            "fitted-q",
            {"sweeps": 10, "basis": "random-fourier", "gamma": 0.99, "error_clip": 2.25},
            {
                "basis": "random-fourier",
                "gamma": "0.99",
                "error_clip": "2.25",
                "exploration": "random",
                "eviction": "newer",
            },
        ),
    ],
)
def test_0_2_0_defaults_are_pinned(name, recorded, expected):
    task = Task(spaces.Box(0, 1, (12,)), spaces.Discrete(2), discount=0.9)
    options = open_agent(name, task, **get_superseded_defaults(recorded)).options
    assert expected.items() <= options.items()
    assert options["basis"] != "observed"
