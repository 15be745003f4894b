"""`make_basis`, and the coefficients of the Fourier basis."""

import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from rlwire.agents import make_basis
from rlwire.glue.errors import OptionError

BOX = spaces.Box(np.array([-1.0, 0, 2]), np.array([1.0, 4, 3]), dtype=float)
POINTS = np.random.default_rng(0).uniform(BOX.low, BOX.high, (9, 3))
UNBOUNDED = spaces.Box(-np.inf, np.inf, (2,), float)
SERIES = ["cosine", "full", "complete"]


def evaluate_coefficients(coefficients, series):
    angles = np.pi * ((POINTS - BOX.low) / (BOX.high - BOX.low))[:, None] * np.abs(coefficients)
    if series == "complete":
        return np.where(coefficients < 0, np.sin(angles), np.cos(angles)).prod(axis=2)
    sums = angles.sum(axis=2)
    return np.where((coefficients < 0).any(axis=1), np.sin(sums), np.cos(sums))


@pytest.mark.parametrize("series", SERIES)
def test_each_row_of_coefficients_defines_its_feature(series):
    basis = make_basis("fourier", BOX, order=[3, 1, 2], coupling=2, series=series)
    assert len(np.unique(basis.coefficients, axis=0)) == basis.size
    expected = evaluate_coefficients(basis.coefficients, series)
    np.testing.assert_allclose(basis.compute_features(POINTS), expected, atol=1e-9)


@pytest.mark.parametrize("series", SERIES)
def test_coefficients_select_features_in_the_given_order(series):
    whole = make_basis("fourier", BOX, order=3, series=series)
    indices = np.random.default_rng(1).permutation(whole.size)[:20]
    subset = make_basis(
        "fourier", BOX, order=3, series=series, coefficients=whole.coefficients[indices]
    )
    expected = whole.compute_features(POINTS)[:, indices]
    np.testing.assert_allclose(subset.compute_features(POINTS), expected, atol=1e-9)
    assert subset.coefficients.tolist() == whole.coefficients[indices].tolist()
    assert subset.step_scales.tolist() == whole.step_scales[indices].tolist()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("fourier", {"coefficients": [[0, 1]]}, "one integer for each of the 3 axes"),
        ("fourier", {"order": 2, "coefficients": [[0, 3, 0]]}, "not in the basis with .*order=2"),
        ("fourier", {"coefficients": [[1, 0, 0]] * 2}, r"\[1, 0, 0\] twice"),
        ("fourier", {"coefficients": []}, "coefficients"),
        ("fourier", {"ordr": 2}, "Did you mean order"),
        ("fourer", {}, "Did you mean fourier"),
        ("pvf", {}, "built from an environment"),
    ],
)
def test_invalid_arguments_are_refused(name, options, message):
    with pytest.raises(OptionError, match=message):
        make_basis(name, BOX, **options)


@pytest.mark.parametrize("name", ["fourier", "rbf", "polynomial", "tiles", "tabular", "identity"])
def test_call_equals_a_row_of_the_matrix(name):
    basis = make_basis(name, BOX)
    rows = [basis(point) for point in POINTS]
    np.testing.assert_array_equal(rows, basis.compute_features(POINTS))
    assert basis.step_scales.shape == (basis.size,)


def test_table_is_one_hot_over_gymnasium_values():
    assert make_basis("tabular", spaces.Discrete(4, start=10))(12).tolist() == [0, 0, 1, 0]


def test_adaptive_basis_needs_observations_first():
    with pytest.raises(OptionError, match=r"Call basis\.observe\(observation\)"):
        make_basis("fourier", UNBOUNDED)([0.1, 0.2])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copy_has_its_own_adaptive_scale(duplicate):
    basis = make_basis("fourier", UNBOUNDED, order=1)
    basis.observe([0, 0])
    basis.observe([2, 2])
    expected = basis([0.5, 3])
    copied = duplicate(basis)
    basis.observe([50, 50])
    assert basis([0.5, 3]).tolist() != expected.tolist()
    assert copied([0.5, 3]).tolist() == expected.tolist()
