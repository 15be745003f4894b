"""User-defined bases."""

from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.experiment import resume
from rlwire.glue.errors import RlwireError
from rlwire.glue.task import FIRST, TERMINATED, Task
from support import PAPER, ROOT, assert_same_rows
from support.builtin_sessions import open_agent, open_environment, step_agent

BASES_SOURCE = """
import numpy as np

from rlwire.agents.bases.basis import Basis
from rlwire.glue.options import Options

class Powers:
    def __init__(self, observation_space, degree: int = 1):
        self.low = observation_space.low
        self.span = observation_space.high - observation_space.low
        self.degrees = np.arange(degree + 1)

    def __call__(self, observation):
        x, y = (observation - self.low) / self.span
        return np.outer(y**self.degrees, x**self.degrees).ravel()

class BatchedPowers(Powers):
    batched = True

    def __call__(self, observations):
        return [Powers.__call__(self, observation) for observation in observations]

class ScaledConstants:
    def __init__(self, scales=None):
        self.step_scales = scales

    def __call__(self, observation):
        return [1, 2]

class SharedOptionName:
    def __init__(self, gamma: float = 2.0):
        self.gamma = gamma

    def __call__(self, observation):
        return [self.gamma]

class CellOptions(Options):
    shift: int = 0

class Cells(Basis):
    options_model = CellOptions
    is_sparse = True

    def set_up(self):
        self.blocks = 20

    def fill(self, lanes, observations, features):
        features.blocks[: len(lanes), 0] = observations[0] + self.settings.shift
        features.values[: len(lanes)] = 1

class NegativeScaleCells(Cells):
    step_scales = -1.0

def add_bias(observation):
    return [1, *observation]

def return_ragged(observation):
    return [1] * (1 + (observation[0] > 5))

def divide_by_zero(observation):
    return 1 / 0

def return_infinity(observation):
    return [np.inf]
"""
CHAIN_FLAGS = {"env_options": {"states": 20, "actions": 3}, "runs": 2, "steps": 500}
SINGLE_STATE_TASK = Task(spaces.Discrete(1), spaces.Discrete(1))


@pytest.fixture(autouse=True)
def bases_file(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(BASES_SOURCE)
    return path


@pytest.fixture
def train_in_room(run):
    def train(agent, **options):
        options |= PAPER | {"precision": "double", "epsilon": 0.1}
        flags = {"runs": 2, "episodes": 2, "max_steps": 300, "save_agents": True}
        return run(agent, "room", agent_options=options, **flags)

    return train


@pytest.fixture
def server_address(serve):
    return serve("agent", "sarsa", "-A", "basis=mine.py:Powers", "-A", "degree=2").address


def assert_matches_polynomial_basis(results, train_in_room):
    expected = train_in_room("sarsa", basis="polynomial", order=2)
    np.testing.assert_array_equal(results.episodes, expected.episodes)
    actual_weights, expected_weights = (
        np.frombuffer(experiment.state(1).partition(b"\n")[2]) for experiment in (results, expected)
    )
    assert actual_weights == pytest.approx(expected_weights)
    assert results.configs[0].agent.options["degree"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("basis", ["mine.py:Powers", "mine.py:BatchedPowers"])
def test_user_basis_matches_equivalent_builtin(train_in_room, basis):
    assert_matches_polynomial_basis(train_in_room("sarsa", basis=basis, degree=2), train_in_room)


@pytest.mark.slow
def test_served_user_basis_matches_equivalent_builtin(train_in_room, server_address):
    assert_matches_polynomial_basis(train_in_room(server_address), train_in_room)


@pytest.mark.slow
def test_server_rejects_client_overrides_of_user_basis(train_in_room, server_address):
    with pytest.raises(RlwireError, match="names code"):
        train_in_room(server_address, basis="mine.py:add_bias")
    with pytest.raises(RlwireError, match="--allow degree"):
        train_in_room(server_address, degree=3)


@pytest.mark.slow
def test_default_step_size_uses_sampled_feature_norm(run):
    results = run("sarsa", "room", agent_options={"basis": "mine.py:add_bias"}, runs=1, steps=200)
    # The squared norm is at most 1 + 10² + 6², and samples from the space approach that.
    assert 0.5 / 137 < results.configs[0].agent.options["alpha"] < 0.5 / 100


@pytest.mark.parametrize("name", ["sarsa", "td"])
def test_step_scales_multiply_each_feature_update(bases_file, name):
    basis = f"{bases_file}:ScaledConstants"
    agent = open_agent(name, SINGLE_STATE_TASK, basis=basis, scales=[1, 0.25], alpha=0.5)
    step_agent(agent, FIRST, 0, 0)
    step_agent(agent, TERMINATED, -1, 0)
    assert agent.weights(0).ravel().tolist() == [-0.5 * 1 * 1, -0.5 * 0.25 * 2]


def test_step_scales_weight_default_step_size(bases_file):
    basis = f"{bases_file}:ScaledConstants"
    agent = open_agent("sarsa", SINGLE_STATE_TASK, basis=basis, scales=[1, 0.25])
    assert agent.settings.alpha == 0.5 / (1 * 1**2 + 0.25 * 2**2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"basis": "mine.py:Power"}, "Did you mean Powers"),
        ({"basis": "mine.py:Powers", "degre": 2}, "Did you mean degree"),
        ({"basis": "mine.py:Powers", "degree": "two"}, "degree.*integer|integer.*degree"),
        ({"basis": "mine.py:return_ragged"}, r"one flat list of \d numbers"),
        ({"basis": "mine.py:divide_by_zero"}, r"ZeroDivisionError.*mine.py, line \d+"),
        ({"basis": "mine.py:return_infinity"}, "NaN or infinity"),
        ({"basis": "mine.py:ScaledConstants", "scales": [1, 1, 1]}, "step_scales=.*its 2 features"),
        ({"basis": "mine.py:ScaledConstants", "scales": "fast"}, "step_scales='fast'"),
        ({"basis": "mine.py:NegativeScaleCells"}, "step_scales=-1.0, expected one positive"),
        ({"basis": "mine.py:SharedOptionName"}, "both have an option named gamma"),
    ],
)
def test_invalid_user_basis_error_names_cause(tmp_path, options, message):
    task = open_environment("room").task
    with pytest.raises(RlwireError, match=message):
        open_agent("sarsa", task, **options | {"basis": f"{tmp_path}/{options['basis']}"})


@pytest.mark.slow
def test_effective_options_of_user_basis_repeat_run(run):
    options = {"basis": "mine.py:Powers", "alpha": 0.01}
    first = run("sarsa", "room", agent_options=options, runs=1, steps=50)
    effective_options = first.configs[0].agent.options
    assert_same_rows(first, run("sarsa", "room", agent_options=effective_options, runs=1, steps=50))


@pytest.mark.slow
def test_resume_rejects_edited_basis(run, bases_file):
    options = {"basis": "mine.py:Powers", "alpha": 0.01}
    results = run("sarsa", "room", agent_options=options, runs=1, steps=50)
    bases_file.write_text(BASES_SOURCE.replace("degree + 1", "degree + 2"))
    with pytest.raises(RlwireError, match="basis_version"):
        resume(results.folder, runs=2, workers=1, picture=False)


@pytest.mark.slow
def test_documented_basis_learns_mountain_car(run):
    page = (ROOT / "docs/how-to/add-a-component.md").read_text(encoding="utf-8")
    Path("bumps.py").write_text(page.split("```python\n")[1].split("```")[0])
    options = {"basis": "bumps.py:Bumps", "count": 200}
    results = run("sarsa", "mountain-car", agent_options=options, runs=8, episodes=20)
    assert results.episodes["steps"].reshape(8, 20)[:, -5:].mean() < 250


@pytest.mark.slow
def test_basis_subclass_matches_builtin_table(run):
    results = run("sarsa", "random-chain", agent_options={"basis": "mine.py:Cells"}, **CHAIN_FLAGS)
    assert_same_rows(results, run("sarsa", "random-chain", **CHAIN_FLAGS))


@pytest.mark.slow
def test_basis_subclass_block_indices_are_checked(run):
    options = {"basis": "mine.py:Cells", "shift": 5}
    with pytest.raises(RlwireError, match=r"block index 2\d, expected 0 to 19"):
        run("sarsa", "random-chain", agent_options=options, **CHAIN_FLAGS)
