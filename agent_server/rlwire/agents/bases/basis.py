"""The interface between bases and learners."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from rlwire.glue.arrays import Array, Batch, Bytes, Floats, Ints, select
from rlwire.glue.limits import check_memory
from rlwire.glue.numerics.binding import BoundKernel, create_python_stage
from rlwire.glue.numerics.compilation import inline
from rlwire.glue.numerics.lane_arrays import LaneArrays, allocate_aligned
from rlwire.glue.numerics.vectors import copy_entries, plain_range
from rlwire.glue.options import Options
from rlwire.glue.task import Model, Task, Transitions, Walks

_FLOAT64 = np.dtype(np.float64)
# Blocks are zero-padded to a multiple of this, so that they fill cache lines.
_WIDTH_ALIGNMENT = 16


class Features(NamedTuple):
    """For each observation, the indices of the active blocks and the features in each."""

    blocks: Ints  # (observations, active)
    values: Array  # (observations, active, padded width)


@inline
def copy_features(target: Features, source: Features) -> None:
    """Copy the features of one observation. Neither argument has the observation axis."""
    for k in plain_range(0, len(source.values), 1):
        target.blocks[k] = source.blocks[k]
        copy_entries(source.values[k], target.values[k])


@dataclass(frozen=True)
class Purpose:
    """The session that a basis is created for.

    Attributes:
        task: The task, whose observations the basis reads.
        lanes: The number of lanes.
        dtype: The floating-point type of the features.
        copies: How many numbers the learner stores for each feature, in each lane.
    """

    task: Task
    lanes: int = 1
    dtype: np.dtype[Any] = _FLOAT64
    copies: int = 1

    @cached_property
    def arrays(self) -> LaneArrays:
        """The allocator of all per-lane state, shared by the basis and its learner."""
        return LaneArrays(self.lanes)

    def estimate_lane_bytes(self, feature_count: float) -> float:
        """Return the learner's memory in each lane, for a basis of `feature_count` features."""
        return feature_count * self.copies * self.dtype.itemsize


def apply_defaults[Settings: Options](settings: Settings, defaults: Mapping[str, Any]) -> Settings:
    """Return a copy of `settings` in which each field that is None has its value in `defaults`."""
    update = {name: value for name, value in defaults.items() if getattr(settings, name) is None}
    return settings.model_copy(update=update)


class OptionDefaultsMixin[Settings: Options]:
    """A component whose `settings` are None wherever the default depends on the task."""

    settings: Settings

    def set_defaults(self, **defaults: Any) -> None:
        """Assign each of `defaults` whose field in `settings` is still None."""
        self.settings = apply_defaults(self.settings, defaults)


class Basis[Settings: Options](OptionDefaultsMixin[Settings], ABC):
    """Maps an observation to `blocks` blocks of `width` features, of which `active` are nonzero.

    A dense basis has one block. A table has many blocks of one feature. Each of the `active`
    positions must select from blocks that no other position uses.

    A subclass fixes its shape in `set_up`, before `prepare` is called, and records the defaults
    that it chooses with `set_defaults`.

    Attributes:
        options_model: The class of `settings`. No option may have the name of a learner's option.
        blocks: The number of blocks.
        width: The number of features in a block.
        active: The number of nonzero blocks for each observation.
        step_scales: The step size multiplier of each feature in a block, or one for all.
        squared_norm: A bound on Σ step scale × feature², which divides the default step size.
        unknown_norm: If `squared_norm` is only an estimate, the reason.
        is_sparse: Whether each active block is a single feature with the value 1.
        version: A digest of the code of a user's basis.
        adapts: Whether the basis must `observe` the training observations.
        wants_model: Whether `prepare` needs the environment's model.
        wants_walks: The random walks that `prepare` needs, if any.
    """

    options_model: type[Settings]
    blocks: int = 1
    width: int = 1
    active: int = 1
    step_scales: Floats | float = 1.0
    squared_norm: float = 1.0
    unknown_norm: str = ""
    is_sparse: bool = False
    version: str = ""
    adapts: bool = False
    wants_model: bool = False
    wants_walks: Walks | None = None

    def __init__(self, settings: Settings, purpose: Purpose) -> None:
        self.settings = settings
        self.purpose = purpose
        self.set_up()
        check_memory(purpose.estimate_lane_bytes(self.size), f"a run with {self.size:,} features")
        aligned_width = math.ceil(self.width / _WIDTH_ALIGNMENT) * _WIDTH_ALIGNMENT
        self.padded_width = 1 if self.width == 1 else aligned_width

    @abstractmethod
    def set_up(self) -> None:
        """Set `blocks`, `width` and `active`, and allocate state from `purpose.arrays`."""

    @abstractmethod
    def fill(self, lanes: Ints, observations: Batch, features: Features) -> None:
        """Compute the features of a batch of observations.

        Args:
            lanes: The lane of each observation.
            observations: One observation for each entry of `lanes`.
            features: A buffer from `new_features`. Write its first `len(lanes)` entries.
        """

    def bind_step(
        self, observations: Batch, features: Features | None, observes: bool
    ) -> list[BoundKernel]:
        """Return the stages that read the buffer `observations` in each step.

        Args:
            observations: A buffer with an entry for each stepped lane. It may be longer.
            features: The buffer to `fill`, or None if the learner needs no features.
            observes: Whether to `observe` first.
        """

        def compute_features(lanes: Ints) -> None:
            batch = select(observations, slice(len(lanes)))
            if observes:
                self.observe(lanes, batch)
            if features is not None:
                self.fill(lanes, batch, features)

        return [create_python_stage(compute_features)]

    def prepare(self, lanes: Ints, model: Model | None, walks: Transitions | None) -> None:
        """Receive the `model` or `walks` requested by `wants_model` or `wants_walks`."""

    def get_prepared_arrays(self, lane: int) -> dict[str, Array]:
        """Return what `prepare` built, so that a saved agent needs no environment."""
        return {}

    def load_prepared_arrays(self, lane: int, arrays: Mapping[str, Floats]) -> None:
        """Validate and load the result of `get_prepared_arrays`, which replaces `prepare`."""

    def observe(self, lanes: Ints, observations: Batch) -> None:
        """Adapt to the training `observations` of `lanes`. Called only if `adapts` is true."""

    def learned(self, lane: int) -> dict[str, Array]:
        """Return the arrays that `observe` has updated, to be saved with the weights."""
        return {}

    def load_learned(self, lane: int, learned: dict[str, Floats]) -> None:
        """Restore the arrays that the method `learned` returned."""

    def refresh(self) -> None:
        """Recompute all that is derived from the lanes' arrays, after a snapshot is restored."""

    def close(self) -> None:
        """Release resources when the learner's session ends."""

    @cached_property
    def table_flags(self) -> Bytes:
        """Whether each lane's features are a table. A flag may be cleared, but is never set again.

        In a table, each state has one nonzero feature, whose scaled square is `squared_norm`.
        """
        return np.full(self.purpose.lanes, self.is_sparse and self.active == 1, np.uint8)

    @property
    def size(self) -> int:
        """The total number of features."""
        return self.blocks * self.width

    @property
    def observation_bytes(self) -> int:
        """The size of one observation's features and block indices."""
        return self.active * (self.padded_width * self.purpose.dtype.itemsize + 4)

    def new_features(self, count: int) -> Features:
        """Allocate a zeroed buffer for the features of `count` observations."""
        check_memory(count * self.observation_bytes, f"the features of {count:,} observations")
        values = allocate_aligned((count, self.active, self.padded_width), self.purpose.dtype)
        return Features(np.zeros((count, self.active), np.int32), values)

    def lane_features(self) -> Features:
        """Allocate a buffer for one observation's features in each lane, included in snapshots."""
        arrays = self.purpose.arrays
        blocks = arrays.zeros((self.active,), np.int32, within=(0, self.blocks - 1))
        return Features(blocks, arrays.zeros((self.active, self.padded_width), self.purpose.dtype))

    def features(self, observations: Batch, lane: int = 0) -> Features:
        """Return the features of `observations`, as `lane` computes them, in a new buffer."""
        count = len(observations[0])
        features = self.new_features(count)
        self.fill(np.full(count, lane, np.int32), observations, features)
        return features

    def matrix(self, observations: Batch, lane: int = 0) -> Floats:
        """Return the features of `observations` as a dense matrix with `size` columns."""
        blocks, values = self.features(observations, lane)
        check_memory(8 * len(blocks) * self.size, f"a matrix of {len(blocks):,} × {self.size:,}")
        dense = np.zeros((len(blocks), self.blocks, self.width))
        dense[np.arange(len(blocks))[:, None], blocks] = values[:, :, : self.width]
        return dense.reshape(len(blocks), self.size)
