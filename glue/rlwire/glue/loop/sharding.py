"""Presents the lanes of several sessions as those of one environment."""

import bisect
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, override

import numpy as np

from rlwire.glue.arrays import Batch, Bytes, Ints, concatenate, select
from rlwire.glue.forwarding import ForwardingEnvironment
from rlwire.glue.interfaces import Environment, Timestep


class ShardedEnvironment(ForwardingEnvironment):
    """Steps several sessions as one. Remote sessions step concurrently.

    The observations that `step` returns are new arrays, which the caller may keep.

    Args:
        sessions: The shards, in lane order. The caller closes them.
        lane_counts: The number of lanes in each session.

    Attributes:
        shard_observations: Each session's observations, which are valid until the next step.
    """

    def __init__(self, sessions: Sequence[Environment], lane_counts: Sequence[int]) -> None:
        self._sessions = sessions
        self._copy_attributes(sessions[0])
        self.trusted = sessions[0].trusted
        # Each session's first lane, followed by the total number of lanes.
        self._offsets = np.cumsum([0, *lane_counts]).tolist()
        self.shard_observations: list[Batch] = []

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        finishers: list[Callable[[], Timestep]] = []
        spans = pairwise(lanes.searchsorted(self._offsets).tolist())
        session: Any
        for session, offset, (start, stop) in zip(
            self._sessions, self._offsets, spans, strict=False
        ):
            if start < stop:
                rows = slice(start, stop)
                request = lanes[rows] - offset, reset[rows], select(actions, rows)
                if start_step := getattr(session, "start_step", None):
                    start_step(*request)
                    finishers.append(partial(session.finish_step, stop - start))
                else:  # It steps once every request has been sent.
                    finishers.append(partial(session.step, *request))
        timesteps = [finish_step() for finish_step in finishers]
        self.shard_observations = [shard.observations for shard in timesteps]
        masks = [shard.masks for shard in timesteps if shard.masks is not None]
        return Timestep(
            np.concatenate([shard.step_types for shard in timesteps]),
            np.concatenate([shard.rewards for shard in timesteps]),
            concatenate(self.shard_observations),
            [info for shard in timesteps for info in shard.info or [{}] * len(shard.rewards)],
            np.concatenate(masks) if len(masks) == len(timesteps) else None,
        )

    @override
    def close(self) -> None:
        pass

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        """Call the session that holds `arguments["lane"]`, with its local lane index."""
        index = bisect.bisect_right(self._offsets, arguments["lane"]) - 1
        arguments["lane"] -= self._offsets[index]
        return getattr(self._sessions[index], method_name)(*arguments.values())
