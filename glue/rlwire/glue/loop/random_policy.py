"""Uniform random actions in any space, for the `random` agent and for random walks."""

from collections.abc import Sequence
from typing import Any, NamedTuple, override

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Array, Bytes, Floats, Ints, RngStates
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Decision, Footprint, SnapshotSupport, Timestep
from rlwire.glue.limits import check_memory
from rlwire.glue.loop.compiled import CompilableAgent
from rlwire.glue.loop.snapshots import deserialize_lane, serialize_lane
from rlwire.glue.numerics.binding import BoundKernel, KernelSequence, copy_rows, step_kernel
from rlwire.glue.numerics.rng import create_rng_states, uniform
from rlwire.glue.spaces import Leaf
from rlwire.glue.task import FIRST, Task

_MAX_EXTRA_TEXT_LENGTH = 256  # Above the space's `min_length`.
_MAX_FINITE_BOUND = 1e15
# The rows of the array that `_compute_ranges` returns.
_LOW, _WIDTH, _IS_INTEGER = range(3)


class _OutputBuffer(NamedTuple):
    actions: Array
    samples: Floats
    text_space: spaces.Text | None


class RandomPolicy(CompilableAgent):
    """Samples an allowed action, and repeats it for `hold` steps on average."""

    trusted = True
    snapshots = SnapshotSupport.ANY_STEP

    def __init__(self, seeds: Sequence[int], task: Task, hold: float = 1.0) -> None:
        self._leaves = task.actions.leaves
        leaf_ranges = [_compute_ranges(leaf) for leaf in self._leaves]
        self._ranges = np.hstack(leaf_ranges)
        self._leaf_end_columns = np.cumsum([ranges.shape[1] for ranges in leaf_ranges])
        shape = len(seeds), self._leaf_end_columns[-1]
        check_memory(16 * shape[0] * shape[1], f"random actions for {len(seeds):,} lanes")
        self._unit_samples = np.zeros(shape)
        self._scaled_samples = np.zeros(shape)
        self._resample_probability = 1 / max(hold, 1.0)
        # Indexed by `_is_learning`.
        self._rng_states = (create_rng_states(seeds, purpose=1), create_rng_states(seeds))
        self._is_learning = True
        self._step_types = np.zeros(len(seeds), np.uint8)
        self._masks: Bytes | None = None
        self._sampler: KernelSequence | None = None
        self._resize_buffers(len(seeds))
        self.footprint = Footprint(self._unit_samples[0].nbytes + 8)

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        if len(lanes) != self._batch_size:
            self._resize_buffers(len(lanes))
        masks = timestep.masks
        if self._sampler is None or (masks is None) != (self._masks is None):
            lane_count = len(self._step_types)
            self._masks = (
                None if masks is None else np.zeros((lane_count, masks.shape[1]), np.uint8)
            )
            self._sampler = KernelSequence([self._bind_sampler(self._step_types, self._masks)])
        self._batch_step_types[...] = timestep[0]  # Indexing is faster than attribute access.
        if masks is not None and self._masks is not None:
            self._masks[: len(lanes)] = masks
        self._sampler.run(lanes)
        for actions, samples, text_space in self._buffers:
            if text_space is None:
                actions[...] = samples
            else:
                actions[...] = [_decode_text(text_space, row) for row in samples]
        return self._decision

    @override
    def bind_step(self, timestep: Timestep, choices: Ints) -> list[BoundKernel]:
        return [
            self._bind_sampler(timestep.step_types, timestep.masks),
            copy_rows.bind(self._scaled_samples, choices.reshape(-1, 1)),
        ]

    def _bind_sampler(self, step_types: Bytes, masks: Bytes | None) -> BoundKernel:
        return _sample_actions.bind(
            step_types,
            masks,
            self._rng_states[self._is_learning],
            self._resample_probability,
            self._ranges,
            self._unit_samples,
            self._scaled_samples,
        )

    def _resize_buffers(self, batch_size: int) -> None:
        """Allocate the arrays for steps of `batch_size` lanes, so that a step allocates none."""
        self._batch_size = batch_size
        self._batch_step_types = self._step_types[:batch_size]
        self._buffers: list[_OutputBuffer] = []
        leaf_samples = np.hsplit(self._scaled_samples[:batch_size], self._leaf_end_columns[:-1])
        for leaf, samples in zip(self._leaves, leaf_samples, strict=True):
            actions = np.empty((batch_size, *leaf.shape), leaf.dtype)
            if isinstance(leaf.space, spaces.Text):
                self._buffers.append(_OutputBuffer(actions, samples, leaf.space))
            else:
                self._buffers.append(_OutputBuffer(actions, samples.reshape(actions.shape), None))
        self._decision = Decision(tuple(buffer.actions for buffer in self._buffers))

    @override
    def set_learning(self, learning: bool) -> None:
        self._is_learning = learning
        self._sampler = None

    @override
    def snapshot(self, lane: int) -> bytes:
        return serialize_lane((self._unit_samples, *self._rng_states), lane)

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        try:
            deserialize_lane((self._unit_samples, *self._rng_states), lane, snapshot)
        except ValueError:
            raise OptionError("it is not a snapshot of this agent.") from None
        # A sample outside [0, 1) would give an invalid action.
        self._unit_samples[lane] = np.nan_to_num(self._unit_samples[lane]).clip(0, 1 - 2**-53)


@step_kernel
def _sample_actions(
    lanes: Ints,
    step_types: Bytes,
    masks: Bytes | None,
    rng_states: RngStates,
    resample_probability: float,
    ranges: Floats,
    unit_samples: Floats,
    scaled_samples: Floats,
) -> None:
    """Resample `unit_samples`, and write them to `scaled_samples`, scaled to `ranges`.

    With `masks`, the one sample selects among the allowed actions instead.
    """
    for i, lane in enumerate(lanes):
        resamples = step_types[i] == FIRST or uniform(rng_states, lane) < resample_probability
        for j in range(unit_samples.shape[1]):
            if resamples:
                unit_samples[lane, j] = uniform(rng_states, lane)
            value = ranges[_LOW, j] + unit_samples[lane, j] * ranges[_WIDTH, j]
            scaled_samples[i, j] = np.floor(value) if ranges[_IS_INTEGER, j] else value
        if masks is not None:
            allowed_count = 0
            for is_allowed in masks[i]:
                allowed_count += int(is_allowed)
            rank = int(unit_samples[lane, 0] * allowed_count)
            for action, is_allowed in enumerate(masks[i]):
                if is_allowed and not rank:
                    scaled_samples[i, 0] = action
                rank -= int(is_allowed)


def _compute_ranges(leaf: Leaf) -> Floats:
    """Return the rows _LOW, _WIDTH and _IS_INTEGER, with a column per sample that `leaf` needs."""
    if isinstance(space := leaf.space, spaces.Text):  # The length, and then each character.
        max_length = min(space.max_length, space.min_length + _MAX_EXTRA_TEXT_LENGTH)
        low = np.array([space.min_length, *[0] * max_length])
        high = np.array([max_length, *[len(space.character_set) - 1] * max_length])
    else:
        # Replace an infinite bound with one at distance 2 from the other, or both with -1 and 1.
        low, high = leaf.bounds()
        is_unbounded_below = low < -_MAX_FINITE_BOUND
        is_unbounded_above = high > _MAX_FINITE_BOUND
        low = np.where(is_unbounded_below, np.where(is_unbounded_above, -1, high - 2), low)
        high = np.where(is_unbounded_above, low + 2, high)
    is_integer = np.full(len(low), leaf.dtype.kind != "f")
    return np.array([low, high - low + is_integer, is_integer], float)


def _decode_text(space: Any, samples: Floats) -> str:
    characters = sorted(space.character_set)
    length = int(samples[0])
    return "".join(characters[int(index)] for index in samples[1 : 1 + length])
