"""The `observed` basis, and the learners that follow its changes."""

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.agents.bases.basis import Purpose
from rlwire.agents.bases.observed import Observed
from rlwire.agents.bases.random_fourier import RandomFourier, RandomFourierOptions
from rlwire.glue.errors import OptionError
from rlwire.glue.task import FIRST, MID, TERMINATED, Task
from support.builtin_sessions import open_agent, step_agent

TASK = Task(spaces.Box(-np.inf, np.inf, (12,), float), spaces.Discrete(2))
ONE_HOT_ROWS = np.eye(12)


def observe_rows(rows, basis_class=Observed, frequencies=None):
    basis = basis_class(RandomFourierOptions(frequencies=frequencies), Purpose(TASK, lanes=2))
    basis.observe(np.zeros(len(rows), np.int32), (rows,))
    return basis


def feed_rows(agent, rows):
    """Send one-step episodes, and return their actions. The reward depends on the first axis."""
    actions = []
    for row in rows:
        actions.append(step_agent(agent, FIRST, 0, row))
        step_agent(agent, TERMINATED, (row[0] - 0.5) * actions[-1] + row[1], row)
    return actions


def test_each_distinct_observation_has_its_own_feature():
    basis = observe_rows(np.tile(ONE_HOT_ROWS[:5], (40, 1)))
    assert np.array_equal(basis.matrix((ONE_HOT_ROWS[:6],))[:, :6] > 0, np.diag([1] * 5 + [0]))


def test_continuous_observations_get_random_fourier_features():
    rows = np.random.default_rng(0).normal(size=(128, 12))
    expected = observe_rows(rows, RandomFourier).matrix((rows,))
    np.testing.assert_allclose(observe_rows(rows).matrix((rows,)), expected, atol=1e-12)


def test_other_lanes_stay_tables():
    basis = observe_rows(np.random.default_rng(0).normal(size=(128, 12)))
    assert basis.table_flags.tolist() == [0, 1]


def test_many_bit_patterns_get_products_that_span_parity():
    rows = np.random.default_rng(0).integers(2, size=(2_000, 12)).astype(float)
    basis = observe_rows(rows)
    features = basis.matrix((rows,))
    parity = (rows[:, 2] != rows[:, 9]).astype(float)
    weights, *_ = np.linalg.lstsq(features, parity)
    np.testing.assert_allclose(features @ weights, parity, atol=0.05)
    np.testing.assert_allclose(features**2 @ basis.step_scales, basis.squared_norm, rtol=1e-4)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "observed"),
        ({"alpha": 0.1}, "fourier"),
        ({"epsilon": 0.1}, "fourier"),
        ({"order": 1}, "fourier"),
    ],
)
def test_textbook_options_keep_fourier_basis(options, expected):
    assert open_agent("sarsa", TASK, **options).options["basis"] == expected


def test_sarsa_discards_weights_of_outgrown_table():
    agent = open_agent("sarsa", TASK, basis="observed", frequencies=2)
    for index, row in enumerate(ONE_HOT_ROWS[:4]):
        step_agent(agent, MID if index else FIRST, 1, row)
    assert agent.weights(0).any()
    step_agent(agent, MID, 1, ONE_HOT_ROWS[4])
    assert not agent.weights(0).any()


@pytest.mark.parametrize("name", ["sarsa", "fitted-q"])
def test_snapshot_of_table_resumes_through_change_of_features(name):
    options = {"basis": "observed", "frequencies": 10}
    if name == "fitted-q":
        options |= {"period": 40, "memory": 1_024}
    rng = np.random.default_rng(0)
    original, restored = (open_agent(name, TASK, **options) for _ in range(2))
    feed_rows(original, ONE_HOT_ROWS[rng.integers(12, size=700)])
    restored.restore(0, original.snapshot(0))
    rows = [*ONE_HOT_ROWS[rng.integers(12, size=200)], *rng.normal(size=(300, 12))]
    assert feed_rows(restored, rows) == feed_rows(original, rows)
    assert restored.get_state(0) == original.get_state(0)
    assert not restored.basis.table_flags[0]


@pytest.mark.parametrize("name", ["sarsa", "fitted-q"])
def test_saved_table_has_same_values(name):
    original, loaded = (open_agent(name, TASK) for _ in range(2))
    feed_rows(original, np.tile(ONE_HOT_ROWS, (60, 1)))
    loaded.set_state(0, original.get_state(0))
    values = loaded.values(0, (ONE_HOT_ROWS,))
    np.testing.assert_allclose(values, original.values(0, (ONE_HOT_ROWS,)), rtol=1e-6)
    assert values.argmax(axis=1).tolist() == [1] + [0] * 11


def test_saved_state_count_beyond_table_is_rejected():
    basis = observe_rows(ONE_HOT_ROWS)
    with pytest.raises(OptionError, match="array counters"):
        basis.load_learned(0, basis.learned(0) | {"counters": np.array([513.0, 0, 0])})
