"""Validates lanes, step types and rewards. `sender` names the source in each error."""

import numpy as np

from rlwire.glue.arrays import Bytes, Floats, Ints
from rlwire.glue.errors import ProtocolError
from rlwire.glue.interfaces import Timestep
from rlwire.glue.numerics.compilation import kernel
from rlwire.glue.task import FIRST, TERMINATED, TRUNCATED

_MIN_SWAPPED_REWARD_COUNT = 3


class EpisodeTracker:
    """Tracks which lanes are in an episode, in order to reject a step that is out of order."""

    def __init__(self, lane_count: int) -> None:
        self.in_episode = np.zeros(lane_count, np.uint8)

    def check_lane(self, lane: int, sender: str) -> None:
        """Check that the session has `lane`."""
        if not 0 <= lane < len(self.in_episode):
            raise ProtocolError(
                f"{sender} named lane {lane}, but this session has lanes 0 to "
                f"{len(self.in_episode) - 1}."
            )

    def check_lanes(self, lanes: Ints, flags: Bytes, sender: str, max_flag: int = 255) -> None:
        """Check that `lanes` ascend, and that each is in an episode or starts one.

        Args:
            lanes: The lanes of a request.
            flags: Their reset flags or step types. In both, 1 starts an episode.
            sender: Names the source of the request.
            max_flag: The largest valid flag.
        """
        if not len(lanes):
            raise ProtocolError(f"{sender} named no lanes, expected at least one.")
        if (index := _find_invalid_lane(lanes, flags, max_flag, self.in_episode)) < 0:
            return
        lane = lanes[index]
        self.check_lane(lane, sender)
        if flags[index] > max_flag:
            raise ProtocolError(
                f"{sender} gave the reset flag {flags[index]} in lane {lane}, expected 0 or 1."
            )
        if index and lane <= lanes[index - 1]:
            raise ProtocolError(
                f"{sender} named lane {lane} after lane {lanes[index - 1]}, expected distinct "
                "lanes in ascending order."
            )
        raise ProtocolError(
            f"{sender} stepped lane {lane} out of order: it has no episode in progress. "
            "A new or ended lane must start one first."
        )

    def record_step(self, lanes: Ints, flags: Bytes, timestep: Timestep, sender: str) -> None:
        """Check the step types and rewards, and update `in_episode`. See `check_lanes`."""
        step_types = timestep.step_types
        rewards = timestep.rewards
        if (index := _record_steps(lanes, flags, step_types, rewards, self.in_episode)) < 0:
            return
        value = f"step kind {step_types[index]}"
        if not np.isfinite(rewards[index]):
            value = f"the reward {rewards[index]}"
            constraint = "a reward must be a finite number"
        elif not FIRST <= step_types[index] <= TRUNCATED:
            constraint = "kinds go from 1 (first) to 4 (truncated)"
        else:
            constraint = "kind 1 (first) is for reset lanes, and only those"
        raise ProtocolError(f"{sender} gave {value} in lane {lanes[index]}, but {constraint}.")


class ByteOrderCheck:
    """Detects rewards that have a plausible magnitude only when their bytes are swapped.

    Attributes:
        is_undecided: True until a nonzero reward is plausible as it is. Call only while true.
    """

    def __init__(self, sender: str) -> None:
        self.is_undecided = True
        self._sender = sender
        self._reward_count = 0

    def __call__(self, rewards: Floats) -> None:
        """Raise ProtocolError once enough rewards have looked big-endian."""
        if not np.count_nonzero(rewards):
            return
        nonzero = rewards[rewards != 0]
        swapped = nonzero.byteswap()
        is_implausible = (np.abs(nonzero) < 1e-30) | (np.abs(nonzero) > 1e30)
        is_plausible_swapped = (np.abs(swapped) > 1e-6) & (np.abs(swapped) < 1e9)
        self.is_undecided = bool((is_implausible & is_plausible_swapped).all())
        self._reward_count += len(nonzero)
        if self.is_undecided and self._reward_count >= _MIN_SWAPPED_REWARD_COUNT:
            raise ProtocolError(
                f"{self._sender} gave the reward {nonzero[0]:g}, which is {swapped[0]:g} in the "
                "other byte order. It seems to write big-endian numbers, but arrays are "
                "little-endian."
            )


@kernel
def _find_invalid_lane(lanes: Ints, flags: Bytes, max_flag: int, in_episode: Bytes) -> int:
    """Return the index of the first lane that fails `check_lanes`, or -1."""
    previous_lane = -1
    for index, lane in enumerate(lanes):
        if not previous_lane < lane < len(in_episode) or flags[index] > max_flag:
            return index
        if not (flags[index] == 1 or in_episode[np.uint32(lane)]):
            return index
        previous_lane = lane
    return -1


@kernel
def _record_steps(
    lanes: Ints, flags: Bytes, step_types: Bytes, rewards: Floats, in_episode: Bytes
) -> int:
    """Update `in_episode`, and return the index of the first invalid step, or -1."""
    for index, step_type in enumerate(step_types):
        if not FIRST <= step_type <= TRUNCATED or (step_type == FIRST) != (flags[index] == 1):
            return index
        if not np.isfinite(rewards[index]):
            return index
        in_episode[np.uint32(lanes[index])] = step_type < TERMINATED
    return -1
