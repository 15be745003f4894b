"""Proto-value functions, against graphs whose spectra are known."""

import dataclasses
from unittest import mock

import numpy as np
import pytest
from gymnasium import spaces
from scipy.spatial import KDTree

from rlwire.agents.bases.pvf import graphs
from rlwire.agents.bases.pvf.embedding import Embedding
from rlwire.agents.bases.pvf.neighbours import NeighbourIndex, sample_farthest_points
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.numerics.binding import KernelSequence
from rlwire.glue.task import MID, Model, Task, Transitions
from support import assert_same_rows
from support.builtin_sessions import FIRST_LANE, get_metric_values, open_agent, open_environment

PATH_SUCCESSORS = [*range(1, 40), 39]
PATH_NODES = np.arange(40)[:, None]
CUBE_TASK = Task(spaces.Box(0, 1, (4,), float), spaces.Discrete(1))


def create_pvf(task, **options):
    return open_agent("sarsa", task, basis="pvf", precision="double", **options).basis


def compute_graph_spectrum(successors, **options):
    """Return the features and eigenvalues of a task whose only action leads to `successors`."""
    count = len(successors)
    states = np.arange(count, dtype=np.int32)
    basis = create_pvf(Task(spaces.Discrete(count), spaces.Discrete(1), has_model=True), **options)
    model = Model(
        states=count,
        actions=1,
        observations=(states,),
        offsets=np.arange(count + 1, dtype=np.int32),
        successors=np.int32(successors),
        probabilities=np.ones(count),
        rewards=np.zeros(count),
        terminal=np.zeros(count, np.uint8),
        start=np.full(count, 1 / count),
    )
    basis.prepare(FIRST_LANE, model, None)
    return basis.matrix((states,)), basis.get_embedding().eigenvalues


def create_room_pvf(room_options=None, **options):
    """Return the basis of a room, and the centers of its cells."""
    room = open_environment("room", **room_options or {})
    basis = create_pvf(room.task, **options)
    model = room.model(0)
    basis.prepare(FIRST_LANE, model, None)
    return basis, model.observations[0]


def create_walk(states):
    step_count = len(states) - 1
    return Transitions(
        lanes=np.zeros(step_count, np.int32),
        observations=(states[:-1],),
        actions=(np.zeros(step_count, np.int32),),
        rewards=np.zeros(step_count),
        next_observations=(states[1:],),
        step_types=np.full(step_count, MID, np.uint8),
    )


def assert_equal_up_to_sign(actual, expected):
    expected = expected / np.abs(expected).max(axis=0)
    np.testing.assert_allclose(actual * np.sign(actual[0]), expected, atol=1e-9)


@pytest.mark.parametrize("count", [3, 40])
def test_combinatorial_laplacian_of_path_has_cosine_eigenvectors(count):
    k = np.arange(count)
    options = {"features": count, "laplacian": "combinatorial"}
    features, eigenvalues = compute_graph_spectrum(PATH_SUCCESSORS, **options)
    np.testing.assert_allclose(eigenvalues, 2 - 2 * np.cos(np.pi * k / 40), atol=1e-12)
    assert_equal_up_to_sign(features, np.cos(np.pi * k * (PATH_NODES + 0.5) / 40))


@pytest.mark.parametrize("count", [3, 40])
def test_normalized_laplacian_of_path_has_cosine_eigenvectors(count):
    k = np.arange(count)
    features, eigenvalues = compute_graph_spectrum(PATH_SUCCESSORS, features=count)
    np.testing.assert_allclose(eigenvalues, 1 - np.cos(np.pi * k / 39), atol=1e-12)
    degrees = np.where((PATH_NODES == 0) | (PATH_NODES == 39), 1, 2)
    assert_equal_up_to_sign(features, np.sqrt(degrees) * np.cos(np.pi * k * PATH_NODES / 39))


def test_room_without_walls_has_grid_spectrum():
    basis, _ = create_room_pvf({"walls": []}, laplacian="combinatorial", features=30)
    along_x, along_y = (2 - 2 * np.cos(np.pi * np.arange(size) / size) for size in (20, 12))
    expected = np.sort(np.add.outer(along_x, along_y).ravel())[:30]
    np.testing.assert_allclose(basis.get_embedding().eigenvalues, expected, atol=1e-12)


@pytest.mark.parametrize(("room_options", "nodes"), [({}, 2_000), ({"move": 0.125}, 300)])
def test_fiedler_vector_changes_sign_at_wall(room_options, nodes):
    basis, centers = create_room_pvf(room_options, nodes=nodes)
    fiedler_vector = basis.matrix((centers,))[:, 1]
    is_left = centers[:, 0] < 4
    is_below = centers[:, 1] < 3
    assert np.abs(fiedler_vector[is_left]).min() > 0.3
    assert len(set(np.sign(fiedler_vector[is_left]) * np.where(is_below[is_left], 1, -1))) == 1


def test_unknown_observation_uses_nearest_state():
    basis, centers = create_room_pvf()
    np.testing.assert_allclose(basis.matrix((centers + 0.1,)), basis.matrix((centers,)), atol=1e-12)


def test_features_distinguish_connected_components():
    features, _ = compute_graph_spectrum([1, 2, 0, 4, 3, 5], features=3, laplacian="combinatorial")
    np.testing.assert_allclose(features[:, 0], 1, atol=1e-6)
    np.testing.assert_allclose(features, features[[0, 0, 0, 3, 3, 5]], atol=1e-6)
    assert np.linalg.matrix_rank(features, 1e-3) == 3


def test_features_distinguish_isolated_nodes():
    features, _ = compute_graph_spectrum([0, 1, 2])
    assert np.linalg.matrix_rank(features, 1e-3) == 3


def test_features_beyond_node_count_are_zero():
    features, _ = compute_graph_spectrum([1, 2, 3, 0], features=9)
    assert np.linalg.matrix_rank(features[:, :4]) == 4
    assert not features[:, 4:].any()


@pytest.fixture
def ring_basis():
    """The basis of a walk around a ring of five states, which never visits state 5."""
    basis = create_pvf(Task(spaces.Discrete(6), spaces.Discrete(1)), laplacian="combinatorial")
    basis.prepare(FIRST_LANE, None, create_walk(np.int32([3, 0, 4, 1, 2, 3])))
    return basis


def test_walks_recover_finite_graph(ring_basis):
    expected = np.sort(2 - 2 * np.cos(2 * np.pi * np.arange(5) / 5))
    np.testing.assert_allclose(ring_basis.get_embedding().eigenvalues, expected, atol=1e-12)


def test_unvisited_discrete_state_gets_mean_features(ring_basis):
    features = ring_basis.matrix((np.arange(6, dtype=np.int32),))
    np.testing.assert_allclose(features[5], features[:5].mean(axis=0), atol=1e-12)


def test_samples_of_ellipse_give_first_harmonic():
    def to_points(angles):
        return np.stack([np.cos(angles), 100 * np.sin(angles)], axis=1)

    task = Task(spaces.Box(-np.inf, np.inf, (2,), float), spaces.Discrete(1))
    basis = create_pvf(task, nodes=256)
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 20_000)
    basis.prepare(FIRST_LANE, None, create_walk(to_points(angles)))
    queries = to_points(np.linspace(0, 2 * np.pi, 100))
    _, residuals, *_ = np.linalg.lstsq(queries, basis.matrix((queries,))[:, 1:3])
    assert np.sqrt(residuals / 100).max() < 0.05


@pytest.mark.parametrize("count", [1, 30, 500])
def test_interpolation_is_weighted_mean_of_nearest_nodes(count):
    rng = np.random.default_rng(0)
    nodes = rng.random((201, 3))
    queries = rng.random((50, 3))
    table = rng.random((201, 8))
    metric = np.array([1, 0.05, 3])
    actual = np.zeros((50, 1, 8))
    embedding = Embedding(table, np.zeros(8), None, NeighbourIndex(nodes, metric, count))
    KernelSequence([embedding.bind_fill(queries, actual)]).run(np.zeros(50, np.int32))
    ranks = range(1, min(count, 201) + 1)
    distances, nearest = KDTree(nodes * metric).query(queries * metric, ranks)
    weights = np.exp(-4 * (distances / distances[:, -1:]) ** 2)
    expected = np.einsum("qk,qkf->qf", weights, table[nearest]) / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(actual[:, 0], expected, atol=1e-5)


def test_subsampling_selects_farthest_distinct_points():
    assert sample_farthest_points(np.float32([[0, 1, 10, 4, 10, 0]]), 9).tolist() == [0, 2, 3, 1]


def test_graph_is_built_once_for_all_sessions(run, monkeypatch):
    spy = mock.Mock(wraps=graphs.compute_laplacian_eigenvectors)
    monkeypatch.setattr(graphs, "compute_laplacian_eigenvectors", spy)
    options = {"basis": "pvf", "walks": 37, "walk_steps": 1, "nodes": 70}
    results = run("sarsa", "mountain-car", agent_options=options, runs=6, lanes=2, steps=10)
    assert spy.call_count == 1
    assert results.configs[0].sampling_steps == 37
    assert results.episodes["steps"].sum() == 60


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chain_options", "graph"), [({}, "model"), ({"features": 2_000}, "model"), ({}, "samples")]
)
def test_each_run_uses_graph_of_its_own_chain(run, chain_options, graph):
    flags = {
        "agent_options": {"basis": "pvf", "graph": graph, "walks": 50},
        "env_options": {"states": 30, "discount": 0.5} | chain_options,
        "runs": 3,
        "steps": 2_000,
        "checkpoints": 1,
    }
    results = run("sarsa", "random-chain", **flags)
    assert_same_rows(results, run("sarsa", "random-chain", lanes=1, **flags))
    initial_errors, final_errors = get_metric_values(results, "value_error").reshape(3, 2).T
    assert (final_errors < 0.5 * initial_errors).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"graph": "model"}, "needs a model"),
        ({"exploring_starts": True}, "exploring_starts=true, but this task does not support"),
        ({"features": 100, "nodes": 50}, "Raise nodes"),
        ({"order": 9}, "more than 5,000 eigenvectors"),
        ({"order": 1, "features": 5}, "means 16 features"),
        ({"metric": [1, 1]}, "metric has 2 entries"),
        ({"walks": 10**6, "walk_steps": 10**6}, "walks × walk_steps"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        create_pvf(CUBE_TASK, **options)


def test_walk_filter_rejects_walks_without_terminal_state():
    basis = create_pvf(CUBE_TASK, walk_filter="terminated")
    with pytest.raises(OptionError, match="no walk reached a terminal state"):
        basis.prepare(FIRST_LANE, None, create_walk(np.zeros((9, 4))))


def test_features_require_prepare():
    with pytest.raises(ProtocolError, match="must be sent before the first step"):
        create_pvf(CUBE_TASK).matrix((np.zeros((1, 4)),))


def test_walks_repeat_actions_only_without_exploring_starts():
    task = Task(spaces.Box(0, 1, (2,)), spaces.Discrete(2))
    exploring_walks = create_pvf(dataclasses.replace(task, exploring_starts=True)).wants_walks
    assert create_pvf(task).wants_walks.hold > 1
    assert exploring_walks.hold == 1
    assert exploring_walks.exploring_starts
