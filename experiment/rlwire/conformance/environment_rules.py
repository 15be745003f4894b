"""The rules for environments, which get random actions. Each docstring is user-facing."""

import math
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rlwire.conformance.context import CheckContext, CheckWarning, SkipRule
from rlwire.conformance.rollouts import (
    SAMPLED_VALUE_COUNT,
    SHORT_EPISODE_STEPS,
    Rollout,
    Trajectory,
    ValueDigest,
    plan_run,
)
from rlwire.glue.arrays import Array
from rlwire.glue.errors import ProtocolError, format_count
from rlwire.glue.interfaces import Capability, Timestep
from rlwire.glue.protocol.codec import encode_model
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED, Model
from rlwire.glue.validation.sessions import open_environment

# Both tolerances allow for rounding to float32.
_REWARD_RELATIVE_TOLERANCE = 1e-6
_PROBABILITY_TOLERANCE = 1e-4

_MIN_EPISODES_FOR_WARNING = 3
_MIN_TREND_EPISODES = 20
_MAX_TREND_EPISODES = 100
_TREND_EPISODE_STEPS = 10
_TREND_SIGNIFICANCE_LEVEL = 1e-4


def check_rewards(context: CheckContext) -> str:
    """Rewards are within the task's range, and are 0 on a reset."""
    statistics = context.statistics
    task = context.task
    if nonzero_rewards := statistics.reset_rewards - {0}:
        raise ProtocolError(
            f"{context.name} gave the reward {nonzero_rewards.pop():g} on a reset, expected 0. "
            "The return does not include the reward of an episode's first step."
        )
    low = statistics.min_reward
    high = statistics.max_reward
    tolerance = _REWARD_RELATIVE_TOLERANCE * max(abs(low), abs(high))
    if low < task.min_reward - tolerance or high > task.max_reward + tolerance:
        raise ProtocolError(
            f"{context.name} gave rewards from {low:g} to {high:g}, but its task declares "
            f"{task.min_reward:g} to {task.max_reward:g}. Widen min_reward and max_reward, or "
            "unset them."
        )
    return f"from {low:g} to {high:g}, and 0 on a reset"


def check_byte_order(context: CheckContext) -> str:
    """Observations are more plausible as little-endian than as big-endian numbers.

    The byte order of rewards is checked at every step.
    """
    for leaf_index, samples in context.statistics.float_samples.items():
        values = np.concatenate(samples)
        values = values[values != 0]
        swapped = values.byteswap()
        is_implausible = ~_is_plausible(values)
        if 2 * is_implausible.sum() > len(values) and _is_plausible(swapped).mean() > 0.95:
            label = context.task.observations.leaves[leaf_index].label("observation")
            index = is_implausible.argmax()
            raise ProtocolError(
                f"{label} contained {values[index]:g}, which is {swapped[index]:g} in the other "
                "byte order. It seems to write big-endian numbers, but arrays are little-endian."
            )
    return "its observations are plausible as little-endian numbers"


def check_bounds(context: CheckContext) -> str:
    """Warns if an observation is outside its Box."""
    if violation := context.statistics.bounds_violation:
        raise CheckWarning(f"{violation}. Learners scale their inputs by the bounds.")
    return "observations are within their bounds"


def check_masks(context: CheckContext) -> str:
    """Each mask has an entry for each action, and allows at least one."""
    if not (mask_count := context.statistics.mask_count):  # The `steps` rule validated each one.
        raise SkipRule("it gave no masks")
    return f"it gave {format_count(mask_count, 'valid mask')}"


def check_stationarity(context: CheckContext) -> str:
    """If the task claims to be stationary, its rewards and observations show no trend.

    The episodes of a stationary task are independent. The test is Kendall's τ over 20 to 100
    episodes, at p < 10⁻⁴.
    """
    if not context.task.stationary:
        raise SkipRule("it does not claim to be stationary")
    episode_count = context.step_count // _TREND_EPISODE_STEPS
    episode_count = min(max(episode_count, _MIN_TREND_EPISODES), _MAX_TREND_EPISODES)
    episode_means = []
    with Rollout(context.setup, max_steps=_TREND_EPISODE_STEPS) as rollout:
        for _ in range(episode_count):
            rows = [_flatten_timestep(rollout.loop.step())]
            while rollout.loop.lane_state["in_episode"][0]:
                rows.append(_flatten_timestep(rollout.loop.step()))
            episode_means.append(np.mean(rows, axis=0))
    columns = np.transpose(episode_means)
    for index, means in enumerate(columns):
        if compute_trend_p_value(means) * len(columns) < _TREND_SIGNIFICANCE_LEVEL:  # Bonferroni.
            label = f"element {index - 1} of the observation" if index else "the reward"
            raise ProtocolError(
                f"{context.name} claims to be stationary, but over {episode_count} episodes the "
                f"mean of {label} drifted from {means[:5].mean():g} to {means[-5:].mean():g}. "
                "Unset `stationary`, or agents will be evaluated on the task in its initial state."
            )
    return f"no trend over {episode_count} short episodes"


def check_episodes(context: CheckContext) -> str:
    """A lane can be reset in mid-episode, and a continuing task never terminates.

    Warns if all episodes terminate at the same length, or end on an initial observation.
    """
    with Rollout(context.setup, max_steps=2) as rollout:
        rollout.step(6)  # The step limit causes resets in mid-episode.
    checksums = context.statistics.observation_checksums
    lengths = context.statistics.episode_lengths[TERMINATED]
    if lengths and context.task.continuing:
        raise ProtocolError(
            f"{context.name} terminated an episode after {format_count(lengths[0], 'step')}, but "
            "its task is continuing. Unset `continuing`, or report TRUNCATED."
        )
    if len(lengths) >= _MIN_EPISODES_FOR_WARNING:
        if min(lengths) == max(lengths) > 1:
            raise CheckWarning(
                f"every episode terminated after {lengths[0]} steps. If that is a time limit, "
                "report TRUNCATED, or learners will not bootstrap from the last observation."
            )
        if checksums[TERMINATED] <= checksums[FIRST] and checksums[MID]:
            raise CheckWarning(
                "every episode ended on an initial observation. If the lane resets automatically, "
                "return the final observation instead, and wait for a reset request."
            )
    truncated_count = len(context.statistics.episode_lengths[TRUNCATED])
    return f"{len(lengths)} terminated, {truncated_count} truncated; it can be reset in mid-episode"


def check_frame(context: CheckContext) -> str:
    """A frame has its declared size, and rendering has no side effects."""
    context.require_capability(Capability.FRAME)
    with context.open_rollout() as rollout:
        rollout.step(2)
        height, width, _ = rollout.environment.frame(0).shape
        if not height * width:
            raise ProtocolError(
                f"{context.name} gave an empty frame of {width} by {height} pixels. "
                "Set its height and width."
            )
        context.verify_no_side_effects(rollout, "rendering a frame")
    return f"{width} by {height} pixels"


def check_model(context: CheckContext) -> str:
    """The model's probabilities sum to 1, explain the observed steps, and ignore the seed."""
    if not context.task.has_model:
        raise SkipRule("the task has no model")
    with context.open_rollout() as rollout:
        model = rollout.environment.model(0)
        context.verify_no_side_effects(rollout, "a model request")
    _verify_probability_sums(model)
    if isinstance(context.task.action_space, spaces.Discrete):
        _verify_trajectory(model, rollout.trajectories[0])
    with context.open_rollout([replace(plan_run(0), environment_seed=1)]) as rollout:
        if encode_model(rollout.environment.model(0)) != encode_model(model):
            raise ProtocolError(
                f"{context.name} gave different models for the seeds 0 and 1. Dynamics may depend "
                "only on the options, and on the dynamics seed if the task has `own_dynamics`."
            )
    return f"{format_count(model.states, 'state')}, consistent with the observed steps"


def check_exploring_starts(context: CheckContext) -> str:
    """Exploring starts vary."""
    if not context.task.exploring_starts:
        raise SkipRule("the task has no exploring starts")
    factory, options, _ = context.setup.environment
    episode_count = SHORT_EPISODE_STEPS
    lanes = np.zeros(1, np.int32)
    reset = np.ones(1, np.uint8)
    checksums = set()
    with open_environment(factory, options, [0], [0], exploring_starts=True) as environment:
        for _ in range(episode_count):
            timestep = environment.step(lanes, reset, context.task.actions.zeros(1))
            checksums.add(ValueDigest.from_batch(timestep.observations, 0).checksum)
    if len(checksums) == 1:
        raise ProtocolError(
            f"{context.name} claims exploring starts, but started {episode_count} episodes with "
            "the same observation. If `exploring_starts` is set, sample the whole state space."
        )
    return f"{len(checksums)} distinct exploring starts in {episode_count} episodes"


def compute_trend_p_value(values: Array) -> float:
    """Return the two-sided p-value of the Mann-Kendall test for a trend in `values`.

    SciPy has this test, but importing it takes longer than all of the rules.
    """
    statistic = np.triu(np.sign(values[None, :] - values[:, None])).sum()
    _, tie_counts = np.unique(values, return_counts=True)
    counts = np.array([len(values), *tie_counts])
    untied_variance, *tie_corrections = counts * (counts - 1) * (2 * counts + 5) / 18
    variance = untied_variance - sum(tie_corrections)
    return math.erfc(abs(statistic) / math.sqrt(2 * variance)) if variance else 1.0


def _is_plausible(values: Array) -> Array:
    with np.errstate(invalid="ignore"):
        magnitudes = abs(values.astype(float))
    is_plausible: Array = (magnitudes > 1e-12) & (magnitudes < 1e12)
    return is_plausible


def _flatten_timestep(timestep: Timestep) -> Array:
    """Return the reward, followed by the first numbers of the observation."""
    arrays = [
        array.flat[:SAMPLED_VALUE_COUNT] for array in timestep.observations if array.dtype != object
    ]
    return np.concatenate([timestep.rewards, *arrays])[: 1 + SAMPLED_VALUE_COUNT]


def _verify_probability_sums(model: Model) -> None:
    row_count = len(model.rewards)
    entry_rows = np.repeat(np.arange(row_count), np.diff(model.offsets))
    sums = np.bincount(entry_rows, model.probabilities, row_count)
    is_terminal = np.repeat(model.terminal != 0, model.actions)
    is_invalid = (abs(sums - 1) > _PROBABILITY_TOLERANCE) & ~is_terminal
    if is_invalid.any():
        row = int(is_invalid.argmax())
        state, action = divmod(row, model.actions)
        raise ProtocolError(
            f"in the model, the probabilities of action {action} in state {state} sum to "
            f"{sums[row]:g}, expected 1."
        )
    if abs(model.start.sum() - 1) > _PROBABILITY_TOLERANCE:
        raise ProtocolError(
            f"the model's start probabilities sum to {model.start.sum():g}, expected 1."
        )


def _verify_trajectory(model: Model, trajectory: Trajectory) -> None:
    """Track the set of possible states, since several states may have the same observation."""
    possible_states: set[int] = set()
    for index, step in enumerate(trajectory):
        if isinstance(action := step["action"], ValueDigest):
            (action_index,) = action.preview
            rows = [state * model.actions + action_index for state in possible_states]
            next_states = {
                int(model.successors[entry])
                for row in rows
                for entry in range(model.offsets[row], model.offsets[row + 1])
                if model.probabilities[entry]
            }
        else:
            next_states = set(np.flatnonzero(model.start).tolist())
        observation = step["observation"]
        possible_states = {
            state
            for state in next_states
            if ValueDigest.from_batch(model.observations, state) == observation
        }
        if not possible_states:
            cause = f"action {action}" if action else "a reset"
            raise ProtocolError(
                f"at step {index}, {cause} led to the observation {observation}, which has "
                "probability 0 in the model. Row s * actions + a describes action a in state s."
            )
