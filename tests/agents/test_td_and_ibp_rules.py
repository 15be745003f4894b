"""The kernels of `td` and `ibp-v`, against direct implementations of the papers' algorithms."""

import runpy
from typing import NamedTuple

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from rlwire.agents.ibp.batch import batch_ibp
from rlwire.glue.errors import LimitError, OptionError
from rlwire.glue.exact import Chain
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED, Task
from support import ROOT
from support.builtin_sessions import open_agent, send_timestep, step_agent

EXAMPLES = runpy.run_path(ROOT / "examples/python/numpy_prediction.py")
Rule = EXAMPLES["Rule"]
IbpV = EXAMPLES["IbpV"]
UNIT_SQUARE = spaces.Box(0, 1, (2,), np.float64)
BASES = [
    {"basis": "identity"},
    {"basis": "fourier", "order": 2},
    {"basis": "tiles", "tilings": 2, "order": 2},
]
seeds = st.integers(0, 10**6)
few_examples = settings(max_examples=6)


class Transition(NamedTuple):
    x: np.ndarray
    reward: float
    x_next: np.ndarray  # Zeros if the episode terminated.
    is_first: bool


def open_learner(name, space=UNIT_SQUARE, action_count=1, **options):
    task = Task(space, spaces.Discrete(action_count), discount=0.9)
    return open_agent(name, task, seeds=[5], precision="double", **options)


def feed_random_transitions(agent, seed, step_count=60):
    """Send random timesteps, with terminations and truncations, and return their transitions."""
    rng = np.random.default_rng(seed)
    transitions = []
    step_type = FIRST
    x = None
    is_first = True
    for _ in range(step_count):
        observation = rng.random(2)
        reward = rng.standard_normal()
        action = step_agent(agent, step_type, reward, observation)
        (x_next,) = agent.basis.matrix((observation[None],))
        if agent.name == "ibp-v":
            x_next = np.kron(np.eye(agent.actions.count)[action], x_next)
        if step_type != FIRST:
            transitions.append(Transition(x, reward, x_next * (step_type != TERMINATED), is_first))
        x = x_next
        is_first = step_type == FIRST
        step_type = FIRST if step_type > MID else rng.choice([MID] * 18 + [TERMINATED, TRUNCATED])
    return transitions


def get_flat_weights(agent):
    return agent.weights(0).transpose(1, 0, 2).ravel()


def get_step_sizes(agent, rule, alpha, action_count=1):
    basis = agent.basis
    scales = np.broadcast_to(basis.step_scales, (action_count * basis.blocks, basis.width))
    return alpha if rule.endswith("lstd") else alpha * scales.ravel()


@pytest.mark.parametrize("rule", ["td", "tdc", "lstd", "ilstd"])
@pytest.mark.parametrize("basis", BASES)
@few_examples
@given(seed=seeds, trace_decay=st.sampled_from([0, 0.1, 0.8]))
def test_td_matches_numpy_reference(rule, basis, seed, trace_decay):
    options = {"learner": rule, "alpha": 0.05, "lambda": trace_decay, "descents": 2, "ridge": 0.01}
    agent = open_learner("td", action_count=2, **basis, **options)
    step_sizes = get_step_sizes(agent, rule, 0.05)
    reference = Rule(rule, agent.basis.size, step_sizes, 0.9, trace_decay, descents=2)
    for x, reward, x_next, is_first in feed_random_transitions(agent, seed):
        reference.learn(x, x_next, reward + (0.9 * x_next - x) @ reference.w, is_first)
    if rule == "lstd":
        reference.w = np.linalg.solve(reference.a + 0.01 * np.eye(len(reference.w)), reference.mu)
    assert_allclose(get_flat_weights(agent), reference.w, atol=1e-8)


def test_tabular_ilstd_converges_to_true_values():
    agent = open_learner("td", spaces.Discrete(3), learner="ilstd", gamma=0.5)
    for step in range(600):
        step_agent(agent, MID if step else FIRST, 21 * (step % 3 == 1), step % 3)
    assert_allclose(get_flat_weights(agent), [24, 6, 12])


def test_lstd_saves_sums_in_format_1_shape():
    original, loaded = (open_learner("td", learner="lstd", order=1) for _ in range(2))
    feed_random_transitions(original, 0)
    assert original.learned(0)["system"].shape == (10, 8)  # Four features are padded to eight.
    loaded.set_state(0, original.get_state(0))
    assert get_flat_weights(loaded).tolist() == get_flat_weights(original).tolist() != [0] * 4


def test_online_ibp_matches_manual_calculation():
    options = {"variant": "paper", "gamma": 0.5, "alpha": 0.5, "primary_alpha": 0.5, "period": 2}
    agent = open_learner("ibp-v", spaces.Discrete(2), **options)
    for step in range(5):
        step_agent(agent, MID if step else FIRST, step % 2, step % 2)
    step_agent(agent, FIRST, 0, 0)  # A column is added at the start of the next step.
    learned = agent.learned(0)
    assert learned["mixing"][:, :2, 0].T.tolist() == [[1 / 2, 1 / 8], [1 / 2, 9 / 64]]
    assert learned["primary_weights"][0, :2].tolist() == [129 / 512, 0]


@pytest.mark.parametrize("rule", ["td", "tdc", "ilstd"])
@pytest.mark.parametrize("basis", BASES)
@few_examples
@given(seed=seeds, method=st.sampled_from(["v-bebf", "bebf"]), corrected=st.booleans())
def test_online_ibp_matches_algorithm_2(rule, basis, seed, method, corrected):
    options = {"variant": "paper", "alpha": 0.1, "primary_alpha": 0.2, "period": 9, "descents": 2}
    agent = open_learner(
        "ibp-v", learner=rule, method=method, corrected=corrected, **basis, **options
    )
    space = spaces.Box(0, 1, (agent.basis.size,))
    reference = IbpV(space, rule, get_step_sizes(agent, rule, 0.1), 0.2, 0.9, period=9)
    reference.learner.gamma = 0.9 if method == "v-bebf" else 0
    reference.learner.descents = 2
    reference.primary.descents = 2
    for transition in feed_random_transitions(agent, seed):
        reference.learn(*transition)
    step_agent(agent, FIRST, 0, np.zeros(2))
    expected = reference.mixing @ reference.primary.w + corrected * reference.learner.w
    assert_allclose(get_flat_weights(agent), expected, atol=1e-8)


@pytest.mark.parametrize("basis", BASES)
@few_examples
@given(seed=seeds)
def test_ibp_control_matches_stable_variant(basis, seed):
    options = {"alpha": 0.02, "primary_alpha": 0.05, "period": 20, "columns": 3, "epsilon": 0.3}
    agent = open_learner("ibp-v", action_count=3, **basis, **options)
    feature_count = 3 * agent.basis.size
    projection = np.zeros((feature_count, 3))
    column_count = peak_squared_norm = mean_squared_correction = 0
    primary = Rule("td", 3, None, 0.9, 0.9)
    secondary = Rule("td", feature_count, get_step_sizes(agent, "td", 0.02, 3), 0.9, 0.9)
    transitions = feed_random_transitions(agent, seed, 150)
    for step, (x, reward, x_next, is_first) in enumerate(transitions, 1):
        delta = reward + (0.9 * x_next - x) @ (projection @ primary.w + secondary.w)
        mean_squared_correction += ((x @ secondary.w) ** 2 - mean_squared_correction) / 2
        squared_norm = np.sum((x @ projection) ** 2)
        peak_squared_norm = max(0.99 * peak_squared_norm, squared_norm, column_count, 1)
        primary.alpha = 0.05 / peak_squared_norm
        primary.learn(x @ projection, x_next @ projection, delta, is_first)
        secondary.learn(x, x_next, delta, is_first)
        if step % 20 == 0 and mean_squared_correction > 0:
            previous_weights = projection @ primary.w + secondary.w
            index = column_count if column_count < 3 else np.abs(primary.w).argmin()
            rms = np.sqrt(mean_squared_correction + primary.w[index] ** 2)
            projection[:, index] = (secondary.w + primary.w[index] * projection[:, index]) / rms
            primary.w[index] = rms
            primary.z[index] = 0
            secondary.w[:] = 0
            mean_squared_correction = 0
            column_count = min(column_count + 1, 3)
            assert_allclose(projection @ primary.w, previous_weights, atol=1e-12)
    assert column_count == 3
    assert_allclose(get_flat_weights(agent), projection @ primary.w + secondary.w, atol=1e-8)


@pytest.mark.parametrize("rule", ["td", "tdc", "ilstd"])
def test_each_column_uses_its_own_subset(rule):
    agent = open_learner("ibp-v", basis="fourier", order=3, subset=5, period=40, learner=rule)
    feed_random_transitions(agent, 0, 200)
    is_used = agent.learned(0)["mixing"][0, :4] != 0
    assert is_used.sum(axis=1).tolist() == [5] * 4
    assert is_used.any(axis=0).sum() > 5


def test_online_random_projection_is_td_on_fixed_columns():
    agent = open_learner("ibp-v", basis="fourier", method="random", variant="paper", period=5)
    projection = agent.learned(0)["mixing"][0].T.copy()
    primary = Rule("td", 10, 0.05, 0.9, 0)
    for x, reward, x_next, is_first in feed_random_transitions(agent, 0):
        delta = reward + (0.9 * x_next - x) @ projection @ primary.w
        primary.learn(x @ projection, x_next @ projection, delta, is_first)
    assert np.linalg.matrix_rank(projection) == 10
    assert_allclose(get_flat_weights(agent), projection @ primary.w, atol=1e-10)


def solve_lstd(x, x_next, rewards, gamma):
    return np.linalg.pinv(x.T @ (x - gamma * x_next), 1e-11) @ x.T @ rewards


def run_algorithm_1(x, rewards, x_next, method, columns, subset, seed):
    """Yield the weights of the raw features after each round."""
    rng = np.random.default_rng(seed)
    feature_count = x.shape[1]
    projection = np.zeros((feature_count, 0))
    theta = np.zeros(0)
    for _ in range(columns):
        if method == "random":
            column = rng.standard_normal(feature_count)
        else:
            indices = rng.choice(feature_count, subset, replace=False)
            errors = rewards + (0.9 * x_next - x) @ projection @ theta
            gamma = 0.9 if method == "v-bebf" else 0
            column = np.zeros(feature_count)
            column[indices] = solve_lstd(x[:, indices], x_next[:, indices], errors, gamma)
        projection = np.column_stack([projection, column])
        theta = solve_lstd(x @ projection, x_next @ projection, rewards, 0.9)
        yield projection @ theta


@pytest.mark.parametrize("method", ["v-bebf", "bebf", "random"])
@few_examples
@given(seed=seeds)
def test_batch_ibp_matches_algorithm_1(method, seed):
    rng = np.random.default_rng(seed)
    features = rng.random((30, 20)) < 0.3
    states = rng.integers(30, size=201)
    rewards = rng.standard_normal(200)
    chain = Chain.from_samples(states[:-1], rewards, states[1:], 0.9, 30)
    x = features[states].astype(float)
    expected = run_algorithm_1(x[:-1], rewards, x[1:], method, columns=10, subset=10, seed=1)
    for stage, weights in zip(batch_ibp(chain, features, method, seed=1), expected, strict=True):
        assert_allclose(stage.compute_weights(20), weights, atol=1e-6)
        assert_allclose(stage.values, features @ weights, atol=1e-6)


def test_full_v_bebf_is_exact_after_one_round():
    chain = Chain(np.roll(np.eye(3), 1, axis=1), [21, 0, 0], 0.5)
    for stage in batch_ibp(chain, np.eye(3), columns=3, subset=3):
        assert len(stage.columns) == 1
        assert_allclose(stage.values, [24, 6, 12])


@pytest.mark.parametrize("basis", BASES[1:])
def test_batch_agent_fits_latest_samples(basis):
    agent = open_learner("ibp-v", **basis, mode="batch", samples=150, columns=3, subset=4)
    transitions = feed_random_transitions(agent, 3, 400)
    # The first timestep of an episode also takes an entry in the window.
    entry_counts = np.cumsum([1 + transition.is_first for transition in reversed(transitions)])
    window = transitions[-int(np.searchsorted(entry_counts, 150) + 1) :]
    x, rewards, x_next, _ = map(np.array, zip(*window, strict=True))
    *_, weights = run_algorithm_1(x, rewards, x_next, "v-bebf", columns=3, subset=4, seed=5)
    assert_allclose(x @ get_flat_weights(agent), x @ weights, atol=1e-7)


@pytest.mark.slow
def test_batch_agent_fits_million_features_without_square_matrix():
    agent = open_learner("ibp-v", spaces.Discrete(10**6), mode="batch", columns=3, subset=500)
    for step, state in enumerate(range(0, 10**6, 1000)):
        step_agent(agent, MID if step else FIRST, 1, state)
    weights = get_flat_weights(agent)
    assert np.isfinite(weights).all()
    assert weights.any()


@pytest.mark.parametrize(
    ("name", "space", "options", "error_type", "message"),
    [
        ("ibp-v", UNIT_SQUARE, {"action_count": 2, "mode": "batch"}, OptionError, "only predicts"),
        ("ibp-v", UNIT_SQUARE, {"basis": "identity", "subset": 3}, OptionError, "has 2 features"),
        ("td", spaces.Box(0, np.inf), {"basis": "identity"}, OptionError, r"unbounded\. Set alpha"),
        ("ibp-v", spaces.Discrete(10**6), {"mode": "batch"}, LimitError, "multiplications"),
        ("td", spaces.Discrete(10**5), {"learner": "lstd"}, LimitError, "Use fewer"),
    ],
)
def test_unsupported_configuration_is_rejected(name, space, options, error_type, message):
    with pytest.raises(error_type, match=message):
        open_learner(name, space, **options)


def test_saved_state_with_too_many_columns_is_rejected():
    agent = open_learner("ibp-v")
    state = agent.get_state(0)[:-32] + np.array([11.0, 1, 0, 0]).tobytes()
    with pytest.raises(OptionError, match="column_count of at most 10"):
        agent.set_state(0, state)


@pytest.mark.slow
@pytest.mark.parametrize(("variant", "should_diverge"), [("stable", False), ("paper", True)])
def test_large_rewards_diverge_only_in_paper_variant(variant, should_diverge):
    rng = np.random.default_rng(0)
    features = (rng.random((20, 30)) < 0.2).astype(np.int8)
    options = {"basis": "identity", "variant": variant, "period": 500}
    agent = open_learner("ibp-v", spaces.MultiBinary(30), **options)
    diverged = any(
        send_timestep(agent, MID if step else FIRST, 1000, observation).diverged
        for step, observation in enumerate(features[rng.integers(20, size=20_000)])
    )
    assert diverged == should_diverge
    if not diverged:
        assert_allclose(agent.values(0, (features,)), 10_000, rtol=0.1)
