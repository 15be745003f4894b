"""Counts steps and returns, and decides when an episode is truncated or a lane stops."""

from functools import cached_property
from typing import Any

import numpy as np

from rlwire.glue.arrays import Array, Bytes, Floats, Ints
from rlwire.glue.loop.events import ENDED_BUDGET, ENDED_TERMINATED, ENDED_TRUNCATED, EPISODE
from rlwire.glue.numerics.binding import BoundKernel, step_kernel
from rlwire.glue.numerics.lane_arrays import make_record_dtype
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED

ROWS_PER_REPORT = 16_384

# The counters and the limits of one lane.
LANE_STATE = make_record_dtype(
    episode_steps="i8",
    episode_return="f8",
    discounted_return="f8",
    reward_weight="f8",
    steps="i8",
    total_reward="f8",
    discount="f8",
    max_steps="i8",
    step_budget="i8",
    pause_at_step="i8",
    episodes="i8",
    episode_budget="i8",
    pause_at_episode="i8",
    run="i8",
    in_episode="?",
    finished="?",
    diverged="?",
    truncated_by_budget="?",
)

ROW_COUNT, HAS_STOPPED = range(2)  # The entries of `StepCounter.status`.


class StepCounter:
    """The arrays of the kernel that follows each environment step.

    `step_types`, `rewards` and `reset` have an entry for each stepped lane, and may be longer.

    Attributes:
        lane_state: One LANE_STATE record per lane.
        step_types: An input. The kernel writes TRUNCATED where a limit of the loop ends an episode.
        rewards: An input.
        reset: An output: 1 where an episode has ended.
        rows: The buffer of ended episodes. Empty it once it has ROWS_PER_REPORT rows.
        status: The ROW_COUNT of `rows`, and the flag HAS_STOPPED, which the kernel sets when
            a lane finishes or pauses.
    """

    def __init__(self, lane_state: Array) -> None:
        lane_count = len(lane_state)
        self.lane_state = lane_state
        self.step_types: Bytes = np.zeros(lane_count, np.uint8)
        self.rewards: Floats = np.zeros(lane_count)
        self.reset: Bytes = np.zeros(lane_count, np.uint8)
        self.rows = np.empty(ROWS_PER_REPORT + lane_count, EPISODE)
        self.status = np.zeros(2, np.int64)

    def find_active_lanes(self) -> Ints:
        """Return the lanes that are neither finished nor paused."""
        return np.flatnonzero(is_active(self.lane_state)).astype(np.int32)

    @cached_property
    def kernel(self) -> BoundKernel:
        """Counts one step, and returns whether an episode has ended or a lane has stopped."""
        return _count_step.bind(
            self.step_types, self.rewards, self.reset, self.lane_state, self.rows, self.status
        )


def is_active(state: Any) -> Any:
    """Return whether a lane's record, or each in an array, is neither finished nor paused."""
    return (
        np.logical_not(state["finished"])
        & (state["steps"] < state["pause_at_step"])
        & (state["episodes"] < state["pause_at_episode"])
    )


@step_kernel
def _count_step(
    lanes: Ints,
    step_types: Bytes,
    rewards: Floats,
    reset: Bytes,
    lane_state: Array,
    rows: Array,
    status: Array,
) -> bool:
    has_event = False
    for i in range(len(lanes)):
        record = lane_state[np.uint32(lanes[i])]
        reset[i] = 0
        if step_types[i] == FIRST:
            record.in_episode = True
            record.episode_steps = 0
            record.episode_return = 0.0
            record.discounted_return = 0.0
            record.reward_weight = 1.0
            continue

        record.steps += 1
        record.episode_steps += 1
        record.total_reward += rewards[i]
        record.episode_return += rewards[i]
        record.discounted_return += record.reward_weight * rewards[i]
        # Denormal numbers are slow, and add nothing to the sum.
        weight = record.reward_weight * record.discount
        record.reward_weight = weight if weight > 1e-290 else 0.0
        if record.steps >= record.pause_at_step:
            has_event = True
            status[HAS_STOPPED] = 1

        if step_types[i] == TERMINATED:
            outcome = ENDED_TERMINATED
        elif step_types[i] != MID:
            outcome = ENDED_TRUNCATED
        elif record.episode_steps >= record.max_steps:
            outcome = ENDED_TRUNCATED
            step_types[i] = TRUNCATED
        elif record.steps >= record.step_budget:
            outcome = ENDED_BUDGET
            step_types[i] = TRUNCATED
            record.truncated_by_budget = True
        else:
            continue

        row = rows[status[ROW_COUNT]]
        row["run"] = record.run
        row["episode"] = record.episodes
        row["steps"] = record.episode_steps
        row["return"] = record.episode_return
        row["discounted_return"] = record.discounted_return
        row["outcome"] = outcome
        status[ROW_COUNT] += 1
        has_event = True
        reset[i] = 1
        record.in_episode = False
        record.episodes += 1
        record.finished = (
            record.steps >= record.step_budget or record.episodes >= record.episode_budget
        )
        if record.finished or record.episodes >= record.pause_at_episode:
            status[HAS_STOPPED] = 1
    return has_event
