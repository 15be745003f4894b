"""The hook that records a run's transitions."""

from collections.abc import Sequence
from typing import override

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Batch, Ints, assign, select
from rlwire.glue.errors import LimitError
from rlwire.glue.interfaces import Timestep
from rlwire.glue.limits import MIB
from rlwire.glue.loop import snapshots
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.hooks import Hook
from rlwire.glue.task import FIRST, Task, Transitions, concatenate_transitions

_BYTES_PER_REPORT = 8 * MIB
_MAX_RECORDED_TEXT_LENGTH = 65_536


class RecordingHook(Hook):
    """Buffers the transitions of `loop`. `Transitions.lanes` holds the run indices."""

    def __init__(self, task: Task, loop: EpisodeLoop) -> None:
        self._runs = loop.lane_state["run"].astype(np.int32)
        self._last_observations = task.observations.zeros(len(self._runs))
        self._transition_bytes = task.transition_bytes
        self._chunks: list[Transitions] = []
        self._transition_count = 0
        loop.observers.append(self._record_step)

    @override
    def take_events(self) -> list[Transitions]:
        chunks = self._chunks
        self._chunks = []
        self._transition_count = 0
        return [merge_transitions(chunks)] if chunks else []

    @override
    def snapshot(self, lane: int) -> bytes:
        return snapshots.serialize_lane(self._last_observations, lane)

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        snapshots.deserialize_lane(self._last_observations, lane, snapshot)

    def _record_step(self, lanes: Ints, actions: Batch, timestep: Timestep) -> bool:
        indices = np.flatnonzero(timestep.step_types != FIRST)
        if len(indices):
            self._chunks.append(
                Transitions(
                    self._runs[lanes[indices]],
                    select(self._last_observations, lanes[indices]),
                    select(actions, indices),
                    timestep.rewards[indices],
                    select(timestep.observations, indices),
                    timestep.step_types[indices],
                )
            )
            self._transition_count += len(indices)
        assign(self._last_observations, lanes, timestep.observations)
        return self._transition_count * self._transition_bytes >= _BYTES_PER_REPORT


def check_recordable(task: Task) -> None:
    """Raise `LimitError` for a large Text space, since each value is stored at `max_length`."""
    for leaf in (*task.observations.leaves, *task.actions.leaves):
        space = leaf.space
        if isinstance(space, spaces.Text) and space.max_length > _MAX_RECORDED_TEXT_LENGTH:
            raise LimitError(
                f"--record keeps text of up to {_MAX_RECORDED_TEXT_LENGTH:,} characters, "
                f"but this task's may have {space.max_length:,}."
            )


def merge_transitions(chunks: Sequence[Transitions]) -> Transitions:
    """Concatenate `chunks`, sorted by lane and in chronological order within each lane."""
    merged = concatenate_transitions(chunks)
    return merged.select_rows(np.argsort(merged.lanes, kind="stable"))
