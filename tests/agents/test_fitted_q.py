"""The targets, the regression, the memory and the policy selection of `fitted-q`."""

import numpy as np
import pytest
from gymnasium import spaces
from threadpoolctl import threadpool_limits

from rlwire.agents.fitted.iteration import RidgeRegression, update_gram_matrices
from rlwire.agents.fitted.kernel import RECORD_DTYPE
from rlwire.agents.fitted.memory import NO_ACTION, ReplayRows
from rlwire.agents.fitted.targets import (
    TargetParameters,
    accumulate_advantage_errors,
    accumulate_value_errors,
)
from rlwire.agents.fitted.trials import update_best_policy
from rlwire.glue.errors import LimitError, OptionError
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED, Task
from support import assert_same_rows
from support.builtin_sessions import (
    FIRST_LANE,
    get_table_values,
    open_agent,
    send_timestep,
    step_agent,
)

PLANE = spaces.Box(-np.inf, np.inf, (2,), float)
SMALL_OPTIONS = {"frequencies": 20, "period": 100, "memory": 1024, "sweeps": 2}

# The trajectory 0 → 1 → 2. In state 1 it takes the second action, which is 3 below the best.
STATE_VALUES = np.array([2.0, 6, 8])
ADVANTAGE_WEIGHTS = np.array([[0.5, 0], [1, -2], [0, 0]])[..., None]
PARAMETERS = TargetParameters(gamma=0.5, trace_decay=0.5, min_value=-99.0, max_value=99.0)


def open_fitted_q(observation_space, action_count=2, **options):
    return open_agent("fitted-q", Task(observation_space, spaces.Discrete(action_count)), **options)


def feed_random_episodes(agent, steps, lane=0):
    """Send episodes of seven random observations, and return the actions at non-terminal steps."""
    actions = []
    for step in steps:
        observation = np.random.default_rng(step).normal(size=2)
        step_type = {0: FIRST, 6: TERMINATED}.get(step % 7, MID)
        action = step_agent(agent, step_type, observation[0], observation, lane=lane)
        if step_type != TERMINATED:
            actions.append(action)
    return actions


def create_rows(actions, rewards, terminal, blocks, features):
    masks = np.ones((len(actions), 2), np.uint8)
    return ReplayRows(
        np.int32(actions), np.float64(rewards), np.uint8(terminal), masks, blocks, features
    )


def create_trajectory(is_terminal):
    blocks = np.int32([[0], [1], [2]])
    return create_rows(
        [0, 1, NO_ACTION], [0, 1, 4], [0, 0, is_terminal], blocks, np.ones((3, 1, 1))
    )


@pytest.mark.parametrize(
    ("is_terminal", "max_error", "errors"),
    [(False, np.inf, [1.5, 4]), (True, np.inf, [1.5, 0]), (False, 2.0, [1.5, 2])],
)
def test_advantage_errors_match_manual_calculation(is_terminal, max_error, errors):
    # e₀ = 1 + 6 / 2 − 2 − 0.5, and with bootstrapping e₁ = 4 + 8 / 2 − 6 + 2.
    rows = create_trajectory(is_terminal)
    value_weights = STATE_VALUES[:, None, None].copy()
    values = np.zeros(3)
    error_sums = np.zeros_like(ADVANTAGE_WEIGHTS)
    accumulate_advantage_errors(
        rows, PARAMETERS, value_weights, ADVANTAGE_WEIGHTS, max_error, values, error_sums
    )
    assert error_sums[..., 0].tolist() == [[errors[0], 0], [0, errors[1]], [0, 0]]
    assert values.tolist() == STATE_VALUES.tolist()


@pytest.mark.parametrize(
    ("margin", "is_allowed", "errors"),
    [(0.0, True, [2, 5]), (1.0, True, [2, 4]), (0.0, False, [2.5, 2])],
)
def test_value_errors_match_manual_calculation(margin, is_allowed, errors):
    # G₁ = 4 + (3 − margin) + 8 / 2, and the trace is cut, so G₀ = 1 + 6 / 2. If the better action
    # is masked, there is no gap and no cut: G₁ = 8, and G₀ = 1 + (6 + (8 − 6) / 2) / 2.
    rows = create_trajectory(is_terminal=False)
    rows.masks[1, 0] = is_allowed
    error_sums = np.zeros((3, 1, 1))
    accumulate_value_errors(
        rows, PARAMETERS, STATE_VALUES, ADVANTAGE_WEIGHTS, margin, np.inf, np.zeros(2), error_sums
    )
    assert error_sums.ravel().tolist() == [*errors, 0]


def test_ridge_regression_matches_augmented_least_squares():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(60, 8))
    actions = rng.integers(2, size=60)
    targets = rng.random(60)
    prior_scales = rng.uniform(0.2, 1, 8)
    weights = rng.normal(size=(1, 2, 8))
    prior_mean = rng.normal(size=8)
    rows = create_rows(actions, targets, [0] * 60, np.zeros((60, 1), np.int32), features[:, None])
    gram_matrices = np.zeros((1, 2, 8, 8))
    update_gram_matrices(gram_matrices, rows, np.arange(60))
    errors = targets - np.sum(features * weights[0, actions], axis=1)
    error_sums = np.stack([features[actions == a].T @ errors[actions == a] for a in range(2)])
    regression = RidgeRegression(gram_matrices, prior_scales, 60, 0.1)
    regression.update_weights(weights, error_sums[None], prior_mean)

    prior = np.diag(np.sqrt(0.1 * np.sum((features * prior_scales) ** 2) / 60) / prior_scales)
    for action in range(2):
        inputs = np.vstack([features[actions == action], prior])
        outputs = np.concatenate([targets[actions == action], prior @ prior_mean])
        expected, *_ = np.linalg.lstsq(inputs, outputs)
        np.testing.assert_allclose(weights[0, action], expected, atol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_table_solves_empirical_mdp(seed):
    rng = np.random.default_rng(seed)
    agent = open_fitted_q(spaces.Discrete(5), 3, gamma=0.9, period=600)
    probabilities = rng.dirichlet(np.full(5, 0.3), (5, 3))
    mean_rewards = rng.normal(size=(5, 3))
    state = 0
    action = step_agent(agent, FIRST, 0, state)
    for _ in range(6000):
        reward = rng.normal(mean_rewards[state, action])
        state = rng.choice(5, p=probabilities[state, action])
        action = step_agent(agent, MID, reward, state)
    for _ in range(30):
        agent._fit_weights(0)

    rows = agent._memory.get_rows(0)
    (states,) = agent._memory.get_observations(0)
    state_actions = (states[:-1], rows.actions[:-1])
    visit_counts = np.zeros((5, 3))
    np.add.at(visit_counts, state_actions, 1)
    q = np.zeros((5, 3))
    for _ in range(200):
        target_sums = np.zeros((5, 3))
        np.add.at(target_sums, state_actions, rows.rewards[1:] + 0.9 * q.max(1)[states[1:]])
        q = target_sums / visit_counts
    np.testing.assert_allclose(get_table_values(agent), q, atol=0.01)


@pytest.mark.parametrize("is_masked", [False, True])
def test_table_converges_to_optimal_values_of_allowed_actions(is_masked):
    # Action 1 moves right, with reward 1 on leaving state 2. Action 0 stays, with reward 0.3.
    agent = open_fitted_q(spaces.Discrete(4), gamma=0.5, epsilon=1, memory=1024)
    for _ in range(400):
        state = 0
        action = step_agent(agent, FIRST, 0, state)
        while state < 3:
            assert not (is_masked and state == 1 and action == 0)
            reward = float(state == 2) if action else 0.3
            state += action
            mask = [not (is_masked and state == 1), 1]
            action = step_agent(agent, TERMINATED if state == 3 else MID, reward, state, mask)
    values = get_table_values(agent)
    state_1_value = 0.5 if is_masked else 0.6
    np.testing.assert_allclose(values[0], [0.6, state_1_value / 2], atol=0.005)
    np.testing.assert_allclose(values[2], [0.8, 1], atol=0.005)


def test_abandoned_episode_adds_no_transition():
    agent = open_fitted_q(spaces.Discrete(3), 1, gamma=0.5)
    for _ in range(1200):
        step_agent(agent, FIRST, 0, 0)
        step_agent(agent, MID, 1, 1)  # No transition ever leaves state 1.
        step_agent(agent, FIRST, 50, 2)
        step_agent(agent, TRUNCATED, 4, 0)
    np.testing.assert_allclose(get_table_values(agent)[:, 0], [1, 0, 4.5], atol=0.01)


@pytest.fixture(scope="module", params=["uniform", "newer"])
def agent_after_evictions(request):
    """An agent whose observation was the step number, for six times its memory's capacity."""
    agent = open_fitted_q(spaces.Box(0, 1e4, (1,), float), eviction=request.param, **SMALL_OPTIONS)
    for step in range(6000):
        step_agent(agent, MID if step else FIRST, 0, [step])
    return agent


def test_eviction_keeps_valid_transitions_of_expected_ages(agent_after_evictions):
    memory = agent_after_evictions._memory
    steps = memory.get_observations(0)[0][:, 0]
    starts = np.flatnonzero(memory.get_rows(0).actions != NO_ACTION)
    assert 700 < len(steps) < 1024
    assert (steps[0], steps[-1]) == (0, 5999)
    early_count = np.sum(steps < 1_024)
    assert (early_count > 200) == (agent_after_evictions.options["eviction"] == "newer")
    assert (steps[starts + 1] == steps[starts] + 1).all()


def test_eviction_keeps_gram_matrices_consistent(agent_after_evictions):
    agent = agent_after_evictions
    expected = np.zeros_like(agent._gram_matrices[0])
    row_indices = np.arange(agent._records[0].gram_row_count)
    update_gram_matrices(expected, agent._memory.get_rows(0), row_indices)
    np.testing.assert_allclose(agent._gram_matrices[0], expected, atol=1e-8)


@pytest.mark.parametrize(("keep", "expected_action"), [("best", 0), ("latest", 1)])
def test_keep_option_selects_evaluated_policy(keep, expected_action):
    agent = open_fitted_q(spaces.Discrete(2), keep=keep, epsilon=1, period=20)
    for action_rewards in [(1, 0), (-9, -5)]:
        for _ in range(80):
            action = step_agent(agent, FIRST, 0, 0)
            step_agent(agent, TERMINATED, action_rewards[action], 0)
    agent.set_learning(False)
    assert step_agent(agent, FIRST, 0, 0) == expected_action


def test_best_policy_is_replaced_or_averaged_by_score():
    state = np.zeros(1, RECORD_DTYPE)[0]
    state.best_score = -np.inf
    best_weights = np.zeros(1)
    # Each trial's two returns are 2 apart, so a difference of scores has a standard error of √2.
    for weight, score, expected in [(4, 10, 4), (8, 9, 6), (1, 5, 6), (3, 12, 3)]:
        state.episode_count = 2
        state.return_sum = 2 * score
        state.squared_return_sum = (score - 1) ** 2 + (score + 1) ** 2
        update_best_policy(state, np.float64([weight]), best_weights)
        assert best_weights[0] == expected


@pytest.mark.parametrize("snapshot_step", [150, 1403])
def test_snapshot_resumes_exactly_across_lanes_and_thread_counts(snapshot_step):
    original = open_fitted_q(PLANE, seeds=[5], **SMALL_OPTIONS)
    restored = open_fitted_q(PLANE, seeds=[1, 5], **SMALL_OPTIONS)
    feed_random_episodes(original, range(snapshot_step))
    feed_random_episodes(restored, range(300))
    restored.restore(1, original.snapshot(0))
    original.set_learning(False)  # An evaluation in mid-episode must have no effect.
    feed_random_episodes(original, range(10))
    original.set_learning(True)
    with threadpool_limits(1):
        expected_actions = feed_random_episodes(original, range(snapshot_step, 2200))
    with threadpool_limits(2):
        actions = feed_random_episodes(restored, range(snapshot_step, 2200), lane=1)
    assert actions == expected_actions
    assert restored.get_state(1) == original.get_state(0)


def test_loaded_agent_has_same_values_and_continues_learning():
    original = open_fitted_q(PLANE, **SMALL_OPTIONS)
    loaded = open_fitted_q(PLANE, seeds=[9], **SMALL_OPTIONS)
    feed_random_episodes(original, range(500))
    loaded.set_state(0, original.get_state(0))
    observations = (np.random.default_rng(0).normal(size=(5, 2)),)
    saved_values = original.values(0, observations)
    assert saved_values.all()
    np.testing.assert_array_equal(loaded.values(0, observations), saved_values)
    feed_random_episodes(loaded, range(2000))
    assert (loaded.values(0, observations) != saved_values).all()


@pytest.mark.parametrize(("late_deviation", "expected_scale"), [(10, 0.1), (0.1, 1)])
def test_scale_is_narrowed_only_if_early_observations_were_far_wider(
    late_deviation, expected_scale
):
    agent = open_fitted_q(PLANE, frequencies=4, sweeps=1, keep="latest")
    rng = np.random.default_rng(0)
    for step in range(12_000):
        deviation = 10 if step < 5_000 else late_deviation
        step_agent(agent, MID if step else FIRST, -1, rng.normal(size=2) * [deviation, 1])
    scales = agent.basis.get_standardization(0).scales
    np.testing.assert_allclose(scales, [expected_scale, 1], rtol=0.1)


def test_state_with_other_frequencies_is_rejected():
    state = open_fitted_q(PLANE, **SMALL_OPTIONS).get_state(0)
    with pytest.raises(OptionError, match="draw = 0, but this agent has 1"):
        open_fitted_q(PLANE, draw=1, **SMALL_OPTIONS).set_state(0, state)


def test_td_error_is_mean_since_previous_request():
    agent = open_fitted_q(spaces.Discrete(2))
    step_agent(agent, FIRST, 0, 0)
    step_agent(agent, MID, -3, 1)
    step_agent(agent, TERMINATED, 1, 0)
    assert agent.take_metrics(FIRST_LANE)["td_error"] == 2
    assert np.isnan(agent.take_metrics(FIRST_LANE)["td_error"])


def test_overflowing_rewards_report_divergence():
    agent = open_fitted_q(PLANE, **SMALL_OPTIONS)
    for step_type in [FIRST, TERMINATED] * 201:
        if diverged := list(send_timestep(agent, step_type, 1e300, [1, 1]).diverged):
            break
    assert diverged == [0]


def test_oversized_gram_matrices_are_rejected():
    with pytest.raises(LimitError, match="fewer lanes or features"):
        open_fitted_q(PLANE, frequencies=50_000)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"frequencies": 64}, {"basis": "fourier"}, {"basis": "tiles"}])
def test_fitted_q_learns_mountain_car(run, options):
    flags = {"agent_options": options, "runs": 1, "steps": 10_000, "evaluate": 3}
    results = run("fitted-q", "mountain-car", **flags)
    assert results.evaluation["return"].mean() > -250  # A random policy takes thousands of steps.


@pytest.mark.slow
def test_rows_are_independent_of_lanes_and_link(run, shared):
    flags = {"runs": 2, "steps": 1500, "evaluate": 1, "max_steps": 100}
    flags["agent_options"] = SMALL_OPTIONS
    expected = run("fitted-q", "mountain-car", lanes=1, **flags)
    assert "td_error" in expected.metrics["name"]
    assert_same_rows(expected, run(shared("agent", "fitted-q"), "mountain-car", lanes=2, **flags))
