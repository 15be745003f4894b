"""Observations as flat rows of numbers, and the `identity` basis, whose features are those rows."""

from abc import abstractmethod
from typing import Any, override

import numpy as np
from gymnasium import spaces

from rlwire.agents.bases.basis import Basis, Features
from rlwire.glue.arrays import Array, Batch, Floats, Ints, select
from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.numerics.binding import (
    BoundKernel,
    KernelSequence,
    copy_rows,
    create_python_stage,
)
from rlwire.glue.options import Options
from rlwire.glue.spaces import Layout

MAX_AXES = 65_536
MAX_FINITE_BOUND = 1e15  # A bound of larger magnitude is treated as infinite.
_MAX_MATRIX_SIZE = 1_024  # A larger multidimensional Box is assumed to be an image.


def get_leaf_order(layout: Layout) -> list[int]:
    """Return the indices of the leaves sorted by key, regardless of a Dict's insertion order."""
    keys = [[(isinstance(key, str), key) for key in leaf.path] for leaf in layout.leaves]
    return sorted(range(len(keys)), key=keys.__getitem__)


class Inputs:
    """Flattens observations into rows, with one axis for each element.

    Args:
        layout: The observation space.
        allow_any_size: Whether to accept images, and more than `MAX_AXES` axes.
    """

    def __init__(self, layout: Layout, allow_any_size: bool = False) -> None:
        leaf_order = get_leaf_order(layout)
        self.leaves = [layout.leaves[index] for index in leaf_order]
        leaf_sizes = [leaf.size for leaf in self.leaves]
        self.size = sum(leaf_sizes)
        self._check_supported(allow_any_size)
        self.low, self.high = np.concatenate([leaf.bounds() for leaf in self.leaves], axis=1)
        self._leaf_offsets = np.cumsum([0, *leaf_sizes])
        is_integer = np.repeat([leaf.dtype.kind != "f" for leaf in self.leaves], leaf_sizes)
        self.value_counts: Floats = np.full(self.size, np.inf)  # Infinite on a continuous axis.
        self.value_counts[is_integer] = (self.high[is_integer] - self.low[is_integer]) + 1
        self.is_discrete = all(leaf.counts is not None for leaf in self.leaves)
        self._nonempty_leaves = [
            (index, size) for index, size in zip(leaf_order, leaf_sizes, strict=True) if size
        ]
        first = self.leaves[0]
        self._is_flat = len(self.leaves) == len(first.shape) == 1 and first.dtype == np.float64

    def to_rows(self, observations: Batch) -> Floats:
        """Return `observations` as a float64 matrix, which may share their memory."""
        if self._is_flat:
            return observations[0]
        if len(observations) > 1:
            return np.concatenate(self.flatten_leaves(observations), 1, dtype=float)
        rows = np.ascontiguousarray(observations[0], float)
        return rows if rows.ndim == 2 else rows.reshape(-1, self.size)

    def write_rows(self, observations: Batch, rows: Array) -> None:
        """Write `observations` to the first rows and columns of the matrix `rows`."""
        offset = 0
        for leaf in self.flatten_leaves(observations):
            rows[: len(leaf), offset : offset + leaf.shape[1]] = leaf
            offset += leaf.shape[1]

    def bind_write(self, observations: Batch, rows: Array) -> BoundKernel:
        """Return a stage that calls `write_rows` with the entries of the stepped lanes."""
        if len(observations) == 1 and observations[0].dtype.char not in "eg":  # Not in Numba.
            return copy_rows.bind(observations[0].reshape(-1, self.size), rows)
        return create_python_stage(
            lambda lanes: self.write_rows(select(observations, slice(len(lanes))), rows)
        )

    def bind_rows(self, observations: Batch) -> tuple[Floats, list[BoundKernel]]:
        """Return a buffer like that of `to_rows`, and the stages that keep it up to date."""
        if self._is_flat:
            return observations[0], []
        rows = np.zeros((len(observations[0]), self.size))
        return rows, [self.bind_write(observations, rows)]

    def flatten_leaves(self, observations: Batch) -> list[Array]:
        """Return each leaf as a matrix of its own dtype, in the order of the axes."""
        return [observations[index].reshape(-1, size) for index, size in self._nonempty_leaves]

    def format_axis(self, axis: int) -> str:
        """Return a label for `axis`, such as `observation['arm'][2]`."""
        leaf_index = int(np.searchsorted(self._leaf_offsets, axis, "right")) - 1
        leaf = self.leaves[leaf_index]
        offset = axis - self._leaf_offsets[leaf_index]
        indices = np.unravel_index(offset, leaf.shape) if leaf.shape else ()
        return leaf.label("observation") + "".join(f"[{index}]" for index in indices)

    def find_axes(self, selector: int | str) -> range:
        """Return the axis with this index, or all axes under a key such as `arm` or `arm.angle`."""
        if isinstance(selector, int):
            if not 0 <= selector < self.size:
                raise OptionError(
                    f"the observation has no axis {selector}, expected 0 to {self.size - 1}."
                )
            return range(selector, selector + 1)
        keys = [".".join(map(str, leaf.path)) for leaf in self.leaves]
        matches = [index for index, key in enumerate(keys) if f"{key}.".startswith(f"{selector}.")]
        if not matches:
            hint = format_suggestion(selector, keys) if any(keys) else "Use an axis index, from 0."
            raise OptionError(f"the observation has no key {selector!r:.80}. {hint}")
        return range(self._leaf_offsets[matches[0]], self._leaf_offsets[matches[-1] + 1])

    def broadcast_option(self, option_name: str, value: int | tuple[int, ...]) -> list[int]:
        """Return a value for each axis, from an option that has one for all or one for each."""
        if isinstance(value, int):
            return [value] * self.size
        self.check_option_length(option_name, len(value))
        return list(value)

    def check_option_length(self, option_name: str, length: int) -> None:
        """Raise `OptionError` unless an option with `length` entries has one for each axis."""
        if length != self.size:
            raise OptionError(
                f"{option_name} has {length} entries, but the observation has {self.size} axes."
            )

    def _check_supported(self, allow_any_size: bool) -> None:
        remedy = "Use your own basis, as in basis=file.py:Name"
        for leaf in self.leaves:
            label = leaf.label("observation")
            if isinstance(leaf.space, spaces.Text):
                raise OptionError(
                    f"no built-in basis can read {label}, which is Text. {remedy}, "
                    "or remove that key with gymnasium.wrappers.FilterObservation "
                    "(on MiniGrid, minigrid.wrappers.ImgObsWrapper)."
                )
            dimension_count = sum(length > 1 for length in leaf.shape)
            is_large_matrix = dimension_count > 1 and leaf.size > _MAX_MATRIX_SIZE
            is_image = is_large_matrix and leaf.counts is None and leaf.dtype != bool
            if is_image and not allow_any_size:
                raise OptionError(
                    f"{label} looks like an image ({'×'.join(map(str, leaf.shape))}), and values "
                    f"are rarely linear in pixels. {remedy}, or set basis=identity."
                )
        if not self.size:
            raise OptionError("the observation has 0 numbers, expected at least 1.")
        if self.size > MAX_AXES and not allow_any_size:
            raise OptionError(
                f"the observation has {self.size:,} numbers, but this basis takes at most "
                f"{MAX_AXES:,}. {remedy}, or set basis=identity."
            )


class KernelBasis[Settings: Options](Basis[Settings]):
    """A basis whose kernels read observations as the float64 rows of `inputs`."""

    inputs: Inputs
    _filled_features: Features | None = None  # The buffer to which `_fill_stages` are bound.

    def __getstate__(self) -> dict[str, Any]:
        # Bound stages hold the addresses of this object's arrays, which a copy must not use.
        return vars(self) | {"_filled_features": None, "_fill_stages": None}

    @abstractmethod
    def bind_fill(self, rows: Floats, features: Features) -> list[BoundKernel]:
        """Return the stages that compute the `features` of `rows`."""

    def bind_observe(self, rows: Floats) -> list[BoundKernel]:
        """Return the stages that adapt the basis to `rows`."""
        return []

    @override
    def bind_step(
        self, observations: Batch, features: Features | None, observes: bool
    ) -> list[BoundKernel]:
        rows, stages = self.inputs.bind_rows(observations)
        if observes:
            stages += self.bind_observe(rows)
        return stages if features is None else stages + self.bind_fill(rows, features)

    @override
    def fill(self, lanes: Ints, observations: Batch, features: Features) -> None:
        if features is not self._filled_features:
            self._rows = np.zeros((len(features.blocks), self.inputs.size))
            self._fill_stages = KernelSequence(self.bind_fill(self._rows, features))
            self._filled_features = features
        self.inputs.write_rows(observations, self._rows)
        self._fill_stages.run(lanes)

    @override
    def observe(self, lanes: Ints, observations: Batch) -> None:
        KernelSequence(self.bind_observe(self.inputs.to_rows(observations))).run(lanes)

    @override
    def refresh(self) -> None:
        self._filled_features = None


class Identity(Basis[Options]):
    """The observation's own numbers, for tasks whose observations are already features."""

    options_model = Options

    @override
    def set_up(self) -> None:
        inputs = self._inputs = Inputs(self.purpose.task.observations, allow_any_size=True)
        self.width = inputs.size
        max_magnitudes = np.maximum(np.abs(inputs.low), np.abs(inputs.high))
        is_bounded = max_magnitudes < MAX_FINITE_BOUND
        self.squared_norm = float(np.sum(np.where(is_bounded, max_magnitudes, 1.0) ** 2)) or 1.0
        if not is_bounded.all():
            self.unknown_norm = f"{inputs.format_axis(int(is_bounded.argmin()))} is unbounded"

    @override
    def fill(self, lanes: Ints, observations: Batch, features: Features) -> None:
        self._inputs.write_rows(observations, features.values[:, 0])  # Without a float64 copy.

    @override
    def bind_step(
        self, observations: Batch, features: Features | None, observes: bool
    ) -> list[BoundKernel]:
        if features is None:
            return []
        return [self._inputs.bind_write(observations, features.values[:, 0])]
