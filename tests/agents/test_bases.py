"""Each built-in basis against its formula, and the enumeration of actions."""

import itertools

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rlwire.agents.bases.products import TermSet, plan_products
from rlwire.glue.errors import LimitError, OptionError
from rlwire.glue.task import Task
from support.builtin_sessions import open_agent

interaction_orders = st.none() | st.integers(0, 3)


def open_sarsa(observation_space, action_space=None, **options):
    task = Task(observation_space, action_space or spaces.Discrete(2))
    return open_agent("sarsa", task, **{"precision": "double"} | options)


def create_box(axis_count):
    return spaces.Box(-1.0, 3.0, (axis_count,), np.float64)


def sample_inputs(axis_count, count=20):
    """Return inputs in [0, 1], including two corners, and their observations in `create_box`."""
    x = np.random.default_rng(0).random((count, axis_count))
    x[0] = 0
    x[1] = 1
    return x, (4 * x - 1,)


def get_max_axes(coupling, axis_count):
    return {"full": axis_count, "none": 1}.get(coupling, coupling)


def enumerate_terms(orders, coupling, interaction_order=None):
    """Return the allowed terms, by brute force."""
    terms = []
    for term in itertools.product(*[range(order + 1) for order in orders]):
        used_axes = set(np.flatnonzero(term).tolist())
        if isinstance(coupling, list):
            may_interact = any(used_axes <= set(group) for group in coupling)
        else:
            may_interact = len(used_axes) <= get_max_axes(coupling, len(orders))
        is_within_order = interaction_order is None or max(term) <= interaction_order
        if len(used_axes) < 2 or (may_interact and is_within_order):
            terms.append(term)
    return terms


def assert_equal_up_to_column_order(actual, expected):
    assert actual.shape == expected.shape
    projection = np.random.default_rng(1).normal(size=len(actual))
    actual, expected = (matrix[:, np.argsort(projection @ matrix)] for matrix in (actual, expected))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@st.composite
def draw_order_and_coupling(draw):
    orders = draw(st.lists(st.integers(0, 4), min_size=1, max_size=4))
    groups = st.lists(st.lists(st.integers(0, len(orders) - 1), max_size=4), max_size=3)
    return orders, draw(st.sampled_from(["full", "none", 2, 3]) | groups)


@given(draw_order_and_coupling(), interaction_orders, st.sampled_from(["cosine", "full"]))
def test_fourier_matches_formula(order_and_coupling, interaction_order, series):
    orders, coupling = order_and_coupling
    options = {"order": orders, "coupling": coupling, "interaction_order": interaction_order}
    basis = open_sarsa(create_box(len(orders)), basis="fourier", series=series, **options).basis
    terms = basis.terms
    expected_terms = enumerate_terms(orders, coupling, interaction_order)
    assert sorted(map(tuple, terms.tolist())) == expected_terms
    x, observations = sample_inputs(len(orders))
    expected = np.cos(np.pi * x @ terms.T)
    if series == "full":
        expected = np.hstack([expected, np.sin(np.pi * x @ terms[1:].T)])
        terms = np.vstack([terms, terms[1:]])
    np.testing.assert_allclose(basis.matrix(observations), expected, atol=1e-12)
    np.testing.assert_allclose(basis.step_scales, [1 / (np.linalg.norm(c) or 1) for c in terms])


def test_complete_fourier_series_spans_frequencies_of_either_sign():
    space = spaces.Box(0, 1, (3,), np.float64)
    basis = open_sarsa(space, order=2, series="complete", step_sizes="unscaled").basis
    x = np.random.default_rng(0).random((6, 3))
    features = basis.matrix((x,))
    frequencies = np.array(list(itertools.product(range(-2, 3), repeat=3)))
    cosines = np.cos(np.pi * (x[:, None] - x) @ frequencies.T)
    expected = (cosines.sum(axis=2) + 1) / 2  # c and −c are the same frequency.
    np.testing.assert_allclose(features * basis.step_scales @ features.T, expected, atol=1e-4)
    assert basis.width == 125
    assert basis.squared_norm == pytest.approx(63)


def test_unscaled_step_sizes_are_equal():
    basis = open_sarsa(create_box(2), order=3, step_sizes="unscaled").basis
    assert basis.step_scales.tolist() == [1] * 16


@given(draw_order_and_coupling(), interaction_orders, st.sampled_from(["power", "chebyshev"]))
def test_polynomial_matches_formula(order_and_coupling, interaction_order, family):
    orders, coupling = order_and_coupling
    options = {"order": orders, "coupling": coupling, "interaction_order": interaction_order}
    basis = open_sarsa(create_box(len(orders)), basis="polynomial", family=family, **options).basis
    expected_terms = enumerate_terms(orders, coupling, interaction_order)
    assert sorted(map(tuple, basis.terms.tolist())) == expected_terms
    x, observations = sample_inputs(len(orders))
    x = x[:, None]
    factors = x**basis.terms if family == "power" else np.cos(basis.terms * np.arccos(2 * x - 1))
    np.testing.assert_allclose(basis.matrix(observations), factors.prod(axis=2), atol=1e-12)


@given(draw_order_and_coupling(), st.sampled_from([0.5, 1, 3]))
def test_rbf_matches_formula(order_and_coupling, width):
    orders, coupling = order_and_coupling
    options = {"order": orders, "coupling": coupling, "width": width}
    basis = open_sarsa(create_box(len(orders)), basis="rbf", **options).basis
    x, observations = sample_inputs(len(orders))
    used_axis_count = np.count_nonzero(orders)
    center_counts = [order + 1 if order else 0 for order in orders]
    terms = np.array(enumerate_terms(center_counts, coupling))  # Degree n is the nth center.
    if not isinstance(coupling, list) and used_axis_count <= get_max_axes(coupling, len(orders)):
        terms = terms[np.count_nonzero(terms, axis=1) == used_axis_count]
    offsets = (x[:, None] * orders - (terms - 1)) * (terms > 0)
    expected = np.exp(-(offsets**2).sum(axis=2) / (2 * width**2))
    assert_equal_up_to_column_order(basis.matrix(observations), expected)


@pytest.mark.parametrize(("order", "axis_count"), [(3, 2), (5, 4), (200, 1)])
def test_rbf_with_paper_width_matches_formula(order, axis_count):
    basis = open_sarsa(create_box(axis_count), basis="rbf", order=order, width="paper").basis
    x, observations = sample_inputs(axis_count)
    grid = itertools.product(np.linspace(0, 1, order + 1), repeat=axis_count)
    centers = np.array(list(grid))[:, ::-1]
    variance = 2 / order
    squared_distances = ((x[:, None] - centers) ** 2).sum(axis=2)
    expected = np.exp(-squared_distances / (2 * variance)) / np.sqrt(2 * np.pi * variance)
    np.testing.assert_allclose(basis.matrix(observations), expected, rtol=1e-9)


@pytest.mark.parametrize("basis", ["fourier", "rbf", "polynomial"])
def test_single_precision_approximates_double(basis):
    _, observations = sample_inputs(4)
    single, double = (
        open_sarsa(create_box(4), basis=basis, order=7, precision=precision).basis
        for precision in ("single", "double")
    )
    np.testing.assert_allclose(single.matrix(observations), double.matrix(observations), atol=1e-6)


@given(draw_order_and_coupling(), st.integers(1, 9))
def test_tiles_match_offset_grids(order_and_coupling, tilings):
    orders, coupling = order_and_coupling
    options = {"order": orders, "coupling": coupling, "tilings": tilings}
    basis = open_sarsa(create_box(len(orders)), basis="tiles", **options).basis
    used_axes = set(np.flatnonzero(orders).tolist())
    if isinstance(coupling, list):
        axis_sets = [sorted(used_axes & set(group)) for group in coupling if used_axes & set(group)]
        axis_sets += [[axis] for axis in used_axes.difference(*coupling)]
    else:
        set_size = min(get_max_axes(coupling, len(orders)), len(used_axes))
        axis_sets = list(map(list, itertools.combinations(sorted(used_axes), set_size)))
    x, observations = sample_inputs(len(orders), 60)
    shared_tile_counts = np.zeros((60, 60))
    feature_count = 0
    for axes, tiling in itertools.product(axis_sets or [[]], range(tilings)):
        offsets = (2 * np.arange(len(axes)) + 1) * tiling % tilings / tilings
        tiles = np.floor((x * orders)[:, axes] + offsets)
        shared_tile_counts += (tiles[:, None] == tiles).all(axis=2)
        feature_count += np.prod(np.add(orders, 1)[axes])
    features = basis.matrix(observations)
    assert features.shape[1] == feature_count
    np.testing.assert_array_equal(features @ features.T, shared_tile_counts)


def test_tabular_has_one_feature_per_state():
    space = spaces.Tuple([spaces.Discrete(49, start=-3), spaces.MultiBinary(2), spaces.Discrete(1)])
    agent = open_sarsa(space)
    states = [(a, [b, c], 0) for a in range(-3, 46) for b in (0, 1) for c in (0, 1)]
    batch = agent.task.observations.stack(states, "state")
    np.testing.assert_array_equal(agent.basis.matrix(batch), np.eye(196))


def test_tabular_divides_continuous_axes_into_bins():
    basis = open_sarsa(create_box(2), basis="tabular", bins=[4, 2]).basis
    observations = np.array([[-1, -1], [-0.01, 0.99], [0, 1], [3, 3], [9, -9]], float)
    assert basis.matrix((observations,)).argmax(axis=1).tolist() == [0, 0, 3, 7, 6]


def test_identity_returns_flattened_observation():
    agent = open_sarsa(spaces.Tuple([create_box(2), spaces.MultiBinary(2)]), basis="identity")
    batch = agent.task.observations.stack([([0.5, -1], [1, 0])], "state")
    assert agent.basis.matrix(batch).tolist() == [[0.5, -1, 1, 0]]


def test_random_fourier_features_are_sinusoids_of_standardized_inputs():
    basis = open_sarsa(spaces.Box(-1e9, 1e9, (3,), float), basis="random-fourier").basis
    x = np.random.default_rng(0).normal([5, -40, 2], [1e-3, 30, 0], (200, 3))
    basis.observe(np.zeros(200, np.int32), (x,))
    angles = (x - x.mean(0)) / [*x.std(0)[:2], 1] @ basis.frequencies
    expected = np.hstack([np.cos(angles), np.sin(angles)])
    np.testing.assert_allclose(basis.matrix((x,)), expected, atol=1e-8)


def test_random_fourier_frequencies_are_stable_across_releases():
    """Saved agents do not store their frequencies."""
    basis = open_sarsa(create_box(3), basis="random-fourier").basis
    assert basis.frequencies.sum() == pytest.approx(276.65118)


def test_bounds_option_overrides_task_bounds():
    basis = open_sarsa(create_box(2), basis="polynomial", order=1, bounds=[[0, 2], [0, 1]]).basis
    assert basis.matrix((np.array([[0.5, 2.0]]),)).tolist() == [[1, 0.25, 1, 0.25]]


def query_out_of_bounds_observation(**options):
    with open_sarsa(spaces.Box(-7, 7, (3,), np.float64), **options) as agent:
        agent.values(0, (np.array([[9.0, 0, 40]]),))


@pytest.mark.parametrize(
    "options", [{"basis": "identity"}, {"bounds": "adaptive"}, {"bounds": [[-50, 50]] * 3}]
)
def test_basis_without_clipping_logs_no_warning(caplog, options):
    query_out_of_bounds_observation(**options)
    assert not caplog.messages


def test_clipping_warning_names_axis_once(caplog):
    query_out_of_bounds_observation(basis="tiles")
    assert caplog.messages
    query_out_of_bounds_observation(basis="fourier")
    (message,) = caplog.messages
    assert "observation[2] went far outside its bounds of -7 to 7" in message


@pytest.mark.parametrize("basis", ["fourier", "rbf", "polynomial", "tiles", "tabular", "identity"])
def test_key_order_does_not_permute_features(basis):
    items = [("speed", create_box(1)), ("gear", spaces.Discrete(3)), ("xy", spaces.Box(0, 9, (2,)))]
    observation = {"speed": [0.3], "gear": 1, "xy": [2, 7]}
    agents = [open_sarsa(spaces.Dict(ordered), basis=basis) for ordered in (items, items[::-1])]
    assert len({agent.task.observations.leaves[0].path for agent in agents}) == 2
    first, second = (
        agent.basis.matrix(agent.task.observations.stack([observation], "observation"))
        for agent in agents
    )
    np.testing.assert_array_equal(first, second)


def test_coupling_groups_accept_dict_keys():
    arm = spaces.Dict({"angle": create_box(1), "speed": create_box(1)})
    space = spaces.Dict({"arm": arm, "armour": create_box(1), "target": create_box(1)})
    terms = open_sarsa(space, order=1, coupling=[["arm"], ["arm.angle", "target"]]).basis.terms
    assert sorted(terms[terms.sum(axis=1) > 1].tolist()) == [[1, 0, 0, 1], [1, 1, 0, 0]]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6), st.integers(1, 6), st.integers(0, 5))
def test_term_count_matches_plan(orders, max_axes, max_order):
    terms = TermSet(tuple(orders), tuple(min(order, max_order) for order in orders), max_axes)
    assert terms.count() == len(plan_products(terms).squared_lengths)


@pytest.mark.parametrize("basis", ["fourier", "rbf", "polynomial", "tiles"])
@pytest.mark.parametrize("axis_count", [12, 3_000])
def test_oversized_basis_error_suggests_coupling_that_fits(basis, axis_count):
    with pytest.raises(LimitError, match=r"With coupling=\d+ it has") as error:
        open_sarsa(create_box(axis_count), basis=basis, order=5)
    coupling, _, _, size = str(error.value).split("coupling=")[1].split()[:4]
    agent = open_sarsa(create_box(axis_count), basis=basis, order=5, coupling=int(coupling))
    assert f"{agent.basis.size:,}," == size


@pytest.mark.parametrize(
    ("space", "options", "message"),
    [
        (create_box(2), {"order": [1, 2, 3]}, "order has 3 entries, but the observation has 2"),
        (create_box(2), {"order": -1}, "order=-1"),
        (create_box(2), {"coupling": 0}, "coupling=0"),
        (create_box(2), {"coupling": [[0, 2]]}, "no axis 2"),
        (spaces.Dict({"arm": create_box(2)}), {"coupling": [["arn"]]}, "Did you mean arm"),
        (create_box(2), {"bounds": [[0, 1]]}, "bounds has 1 entries"),
        (create_box(1), {"bounds": [[1, 1]]}, "low must be below its high"),
        (create_box(2), {"basis": "rbf", "series": "full"}, "rbf basis has no option 'series'"),
        (create_box(2), {"basis": "mine.py"}, r"basis=mine.py:Name"),
        (spaces.MultiBinary(2_000), {"basis": "tabular"}, "a table of every state"),
        (spaces.Box(-np.inf, 1, (2,)), {"basis": "identity"}, r"observation\[0\].*Set alpha"),
        (spaces.Dict({"say": spaces.Text(5)}), {}, r"observation\['say'\], which is Text"),
        (
            spaces.Dict({"camera": spaces.Box(0, 255, (84, 84, 3), np.uint8)}),
            {},
            r"observation\['camera'\] looks like an image \(84×84×3\)",
        ),
    ],
)
def test_invalid_basis_error_names_cause(space, options, message):
    with pytest.raises((OptionError, LimitError), match=message):
        open_sarsa(space, **options)


@pytest.mark.parametrize("direction", [1, -1])
def test_composite_actions_are_enumerated_in_key_order(direction):
    items = [("push", spaces.Box(-2, 2, (1,))), ("gear", spaces.Discrete(2, start=1))]
    agent = open_sarsa(create_box(1), spaces.Dict(items[::direction]), action_bins=3)
    actions = agent.task.actions.unstack(agent.actions.to_batch(np.arange(6, dtype=np.int32)))
    pairs = [(action["gear"], *action["push"].tolist()) for action in actions]
    assert pairs == list(itertools.product([1, 2], [-2, 0, 2]))


@pytest.mark.parametrize(
    ("action_space", "message"),
    [
        (spaces.Box(-1, 1, (17,)), "more than 4,096"),
        (spaces.Box(-np.inf, np.inf, (1,)), r"action\[0\], which is unbounded"),
        (spaces.Text(3), "which is Text"),
    ],
)
def test_non_enumerable_action_space_is_rejected(action_space, message):
    with pytest.raises(OptionError, match=message):
        open_sarsa(create_box(1), action_space)
