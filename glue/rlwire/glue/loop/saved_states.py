"""The hook that reports each run's trained agent, for `--save-agents`."""

import math
from collections.abc import Iterator
from time import monotonic
from typing import override

from rlwire.glue.arrays import Array
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.events import SavedState
from rlwire.glue.loop.hooks import Hook, get_lanes
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.loop.reconnection import ReconnectingEnvironment

_SAVE_SECONDS = 1.0
_SAVE_TIME_SHARE = 0.02


class SavedStateHook(Hook):
    """Reports the agent's state and the normalization statistics of each run that ends.

    A run that an exact snapshot cannot resume also reports them as it trains, so that an
    interruption does not lose its agent.
    """

    def __init__(self, pair: Pair, loop: EpisodeLoop) -> None:
        self._agent = pair.agent
        self._environment = pair.environment
        self._lane_state = loop.lane_state
        is_exact = pair.snapshots and not isinstance(pair.environment, ReconnectingEnvironment)
        self._next_time = math.inf if is_exact else monotonic() + _SAVE_SECONDS

    @override
    def on_advance(self) -> Iterator[SavedState]:
        if (start_time := monotonic()) >= self._next_time:
            yield from self._save_lanes(~self._lane_state["finished"])
            elapsed_seconds = monotonic() - start_time
            self._next_time = start_time + max(_SAVE_SECONDS, elapsed_seconds / _SAVE_TIME_SHARE)

    @override
    def on_run_end(self, ended_mask: Array) -> Iterator[SavedState]:
        return self._save_lanes(ended_mask & ~self._lane_state["diverged"])

    def _save_lanes(self, mask: Array) -> Iterator[SavedState]:
        for lane in get_lanes(mask).tolist():
            run = int(self._lane_state["run"][lane])
            yield SavedState(run, self._agent.get_state(lane), self._read_normalization(lane))

    def _read_normalization(self, lane: int) -> bytes:
        """Read the statistics while they are frozen: only then do they include their transform."""
        environment = self._environment
        if not environment.has_normalization:
            return b""
        statistics = environment.get_normalization(lane)
        environment.set_normalization(lane, statistics, frozen=True)
        frozen_statistics = environment.get_normalization(lane)
        environment.set_normalization(lane, statistics, frozen=bool(self._agent.normalization))
        return frozen_statistics
