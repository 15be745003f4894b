"""`Chain`, against dense linear algebra and the examples of Sun and others (2011)."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rlwire.glue.errors import OptionError
from rlwire.glue.exact import Chain, eta
from support.builtin_sessions import open_environment

SWAP = [[0, 1], [1, 0]]
EMPTY_BASIS = np.zeros((2, 0))
seeds = st.integers(0, 10**6)


def compute_reduction_ratio(chain, basis, metric):
    """Return ρ, the fraction of the objective that remains after the BEBF is added to `basis`."""
    extended_basis = np.column_stack([basis, chain.bebf(basis, metric)])
    return chain.objective(extended_basis, metric) / chain.objective(basis, metric)


def create_dense_chain(seed):
    """Return a random chain of seven states, and three random features."""
    rng = np.random.default_rng(seed)
    chain = Chain(rng.dirichlet(np.ones(7), 7), rng.standard_normal(7), rng.uniform(0.1, 0.99))
    return chain, rng.standard_normal((7, 3))


def test_figure_1_worst_case_matches_paper():
    chain = Chain(SWAP, [2, 1], 0.8)
    assert_allclose(chain.value(), [70 / 9, 65 / 9])
    assert compute_reduction_ratio(chain, EMPTY_BASIS, "residual-gradient") == pytest.approx(0.64)


@given(st.floats(0, 2 * math.pi), st.floats(0, 0.99))
def test_figure_1_matches_closed_form(angle, gamma):
    chain = Chain(SWAP, [math.cos(angle), math.sin(angle)], gamma)
    sine = math.sin(2 * angle)
    expected = gamma**2 * (1 - sine**2) / (1 - 2 * gamma * sine + gamma**2)
    actual = compute_reduction_ratio(chain, EMPTY_BASIS, "residual-gradient")
    assert actual == pytest.approx(expected, abs=1e-9)


@given(seeds, st.sampled_from(["value", "residual-gradient"]))
def test_proposition_1_holds_for_standard_objectives(seed, metric):
    chain, basis = create_dense_chain(seed)
    assert compute_reduction_ratio(chain, basis, metric) <= chain.discount**2 + 1e-9


def test_proposition_1_fails_for_arbitrary_metric():
    chain = Chain(SWAP, [1, 0], 0.5)
    assert compute_reduction_ratio(chain, EMPTY_BASIS, np.diag([1, 4])) == pytest.approx(0.5)


def test_v_bebf_of_cycle_makes_values_exact():
    chain = Chain(np.roll(np.eye(3), 1, axis=1), [21, 0, 0], 0.5)
    basis = [1, 1, 0]
    assert_allclose(chain.value(), [24, 6, 12])
    assert_allclose(chain.fixed_point(basis), [14])
    assert_allclose(chain.bebf(basis), [14, -14, 7])
    assert_allclose(chain.v_bebf(basis), [10, -8, 12])
    extended_basis = np.column_stack([basis, chain.v_bebf(basis)])
    assert_allclose(chain.fixed_point(extended_basis), [14, 1])
    assert_allclose(chain.bellman_error(extended_basis @ [14, 1]), 0, atol=1e-10)


@given(seeds, st.sampled_from(["value", "residual-gradient", "gtd", "lstd"]))
def test_named_objective_matches_quadratic_form(seed, name):
    chain, basis = create_dense_chain(seed)
    transitions = chain.transitions.toarray()
    weighting = np.diag(np.linalg.matrix_power(transitions, 999)[0])
    operator = np.eye(7) - chain.discount * transitions
    projection = basis @ np.linalg.inv(basis.T @ weighting @ basis) @ basis.T @ weighting
    metric = {
        "value": weighting,
        "residual-gradient": operator.T @ weighting @ operator,
        "gtd": operator.T @ weighting @ basis @ basis.T @ weighting @ operator,
        "lstd": operator.T @ projection.T @ weighting @ projection @ operator,
    }[name]
    values = np.linalg.solve(operator, chain.rewards)
    errors = values - basis @ [1, 2, 3]
    assert chain.objective(basis, name, [1, 2, 3]) == pytest.approx(errors @ metric @ errors)
    best_weights = np.linalg.solve(basis.T @ metric @ basis, basis.T @ metric @ values)
    assert_allclose(chain.best_weights(basis, name), best_weights, rtol=1e-5, atol=1e-7)
    assert_allclose(basis @ best_weights + chain.v_bebf(basis, name), values, rtol=1e-5, atol=1e-5)


@given(seeds, st.integers(1, 3))
def test_distribution_handles_transient_periodic_and_disjoint_classes(seed, branching):
    environment = open_environment("random-chain", [seed], states=12, branching=branching)
    model = environment.model(0)
    chain = Chain.from_model(model, 0.9)
    # The lazy chain has the same long-run distribution, and is aperiodic.
    lazy_transitions = (np.eye(12) + chain.transitions.toarray()) / 2
    for _ in range(50):
        lazy_transitions = lazy_transitions @ lazy_transitions
        lazy_transitions /= lazy_transitions.sum(axis=1, keepdims=True)
    assert_allclose(chain.distribution, model.start @ lazy_transitions, atol=1e-7)


@pytest.mark.parametrize("branching", [1, 2, 5])
def test_large_chain_is_solved_accurately(branching, monkeypatch):
    if branching > 1:  # A factorization of these would be dense, so it must not be attempted.
        monkeypatch.delattr("rlwire.glue.exact.spsolve")
    model = open_environment("random-chain", states=5000, branching=branching).model(0)
    chain = Chain.from_model(model, 0.999)
    assert_allclose(chain.bellman_error(chain.value()), 0, atol=1e-9)
    assert_allclose(chain.distribution @ chain.transitions, chain.distribution, atol=1e-12)


def test_undiscounted_random_walk_matches_closed_form():
    transitions = (np.eye(5, k=1) + np.eye(5, k=-1)) / 2
    chain = Chain(transitions, [0, 0, 0, 0, 0.5], 1, start=[0, 0, 1, 0, 0])
    assert_allclose(chain.value(), np.arange(1, 6) / 6)
    assert_allclose(chain.distribution, np.array([1, 2, 3, 2, 1]) / 9)


@given(seeds, st.sampled_from([3, 8, 30]), st.integers(3, 60))
def test_fixed_point_of_samples_equals_lstd(seed, feature_count, sample_count):
    rng = np.random.default_rng(seed)
    trajectory = rng.integers(10, size=sample_count + 1)
    rewards = rng.standard_normal(sample_count)
    basis = rng.standard_normal((10, feature_count))
    states = trajectory[:-1]
    next_states = np.where(rng.random(sample_count) < 0.1, -1, trajectory[1:])
    x = basis[states]
    x_next = basis[next_states] * (next_states >= 0)[:, None]
    system = x.T @ (x - 0.9 * x_next) + 1e-9 * np.eye(feature_count)
    expected = x @ np.linalg.solve(system, x.T @ rewards)
    chain = Chain.from_samples(states, rewards, next_states, 0.9, 10)
    assert_allclose(x @ chain.fixed_point(basis), expected, rtol=1e-3, atol=1e-3)
    assert_allclose(chain.fixed_point_values(basis)[states], expected, rtol=1e-3, atol=1e-3)


def test_eta_matches_manual_calculation():
    assert eta(np.array([1, 0]), np.array([2, 4]), np.array([0.75, 0.25])) == 4.75 / 7


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: Chain([[1, 1], [0, 1]], [0, 0], 0.5), "rows of probabilities"),
        (lambda: Chain([[0, 1]], [0], 0.5), r"shape \(1, 2\), expected a square matrix"),
        (lambda: Chain(SWAP, [0], 0.5), "each of the 2 states"),
        (lambda: Chain(SWAP, [0, 1], 1).value(), "no value"),
        (lambda: Chain(SWAP, [0, 1], 0.5).objective([1, 0], "lsdt"), "Did you mean lstd"),
    ],
)
def test_invalid_argument_error_names_cause(invalid_call, message):
    with pytest.raises(OptionError, match=message):
        invalid_call()
