"""Snapshots in mid-episode, for an environment that can take them only between episodes.

The copies of a run rarely end their episodes at the same step. So a lane's snapshot is one from
before an earlier reset, with the actions since then, which `restore` replays.
"""

from time import monotonic
from typing import Any, override

import numpy as np

from rlwire.glue.arrays import Batch, Bytes, Ints
from rlwire.glue.forwarding import ForwardingEnvironment
from rlwire.glue.interfaces import Environment, SnapshotSupport, Timestep
from rlwire.glue.loop import snapshots
from rlwire.glue.task import TERMINATED
from rlwire.glue.validation.checks import ValueCheck

_MIN_REFRESH_SECONDS = 1.0
_TIME_SHARE = 0.02  # The inner snapshots of all lanes take at most this fraction of the time.


class ActionReplayEnvironment(ForwardingEnvironment):
    """Wraps `inner`, which has `lane_count` lanes, and takes snapshots at any step."""

    def __init__(self, inner: Environment, lane_count: int) -> None:
        self._inner = inner
        self._copy_attributes(inner)
        self.trusted = inner.trusted
        self.snapshots = SnapshotSupport.ANY_STEP
        self._refresh_times = [0.0] * lane_count
        self._bases: dict[int, bytes] = {}  # By lane. Empty if its latest snapshot failed.
        # For each lane and step since its base: the reset flag, the actions and its row in them.
        self._logs: list[list[tuple[int, Batch, int]]] = [[] for _ in range(lane_count)]

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        logged_actions = tuple([leaf.copy() for leaf in actions])
        for row, (lane, is_reset) in enumerate(zip(lanes.tolist(), reset.tobytes(), strict=True)):
            if is_reset and monotonic() >= self._refresh_times[lane]:
                self._refresh_base(lane)
            if self._bases[lane]:
                self._logs[lane].append((is_reset, logged_actions, row))
        return self._inner.step(lanes, reset, actions)

    @override
    def snapshot(self, lane: int) -> bytes:
        if lane not in self._bases:
            self._refresh_base(lane)
        if not self._bases[lane]:
            return b""
        steps = (
            bytes([is_reset]) + snapshots.serialize_lane(actions, row)
            for is_reset, actions, row in self._logs[lane]
        )
        return snapshots.join_sections([self._bases[lane], *steps])

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        base, *steps = snapshots.split_sections(snapshot)
        self._inner.restore(lane, base)
        self._bases[lane] = base
        self._logs[lane] = []
        lanes = np.array([lane], np.int32)
        check_actions = ValueCheck(self.task.actions, "action", "the snapshot")
        is_in_episode = False
        for step in steps:
            # A nondeterministic episode may end sooner this time. Verification then detects that.
            if not (step[0] or is_in_episode):
                continue
            reset = np.array([bool(step[0])], np.uint8)
            actions = self.task.actions.zeros(1)
            snapshots.deserialize_lane(actions, 0, step[1:])
            check_actions(lanes, actions, reset, 1)
            self._logs[lane].append((step[0], actions, 0))
            is_in_episode = self._inner.step(lanes, reset, actions).step_types[0] < TERMINATED

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        return getattr(self._inner, method_name)(*arguments.values())

    def _refresh_base(self, lane: int) -> None:
        start_time = monotonic()
        self._bases[lane] = self._inner.snapshot(lane)
        self._logs[lane] = []
        interval = (monotonic() - start_time) * len(self._logs) / _TIME_SHARE
        self._refresh_times[lane] = start_time + max(interval, _MIN_REFRESH_SECONDS)
