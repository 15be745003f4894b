"""Converts between the values of a Gymnasium space and lane-first batches of arrays."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces

from rlwire.glue import limits
from rlwire.glue.arrays import Array, Batch
from rlwire.glue.errors import LimitError, OptionError, ProtocolError

Space = spaces.Space[Any]
Path = tuple[str | int, ...]

_MAX_CHOICES = 2**31 - 1  # Indices are stored as int32.


@dataclass(frozen=True)
class Leaf:
    """A subspace that is stored as one array.

    Discrete values are stored as indices from 0, and text as `str` objects.

    Attributes:
        path: The keys and indices that lead from the root space to this subspace.
        space: The subspace.
        dtype: The array's element type.
        shape: The shape of one lane's value.
    """

    path: Path
    space: Space
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        """The number of elements in one lane's value."""
        return math.prod(self.shape)

    @property
    def lane_bytes(self) -> int:
        """The size of one lane's value in bytes."""
        if isinstance(self.space, spaces.Text):
            return 4 + self.space.max_length
        return self.size * self.dtype.itemsize

    @property
    def counts(self) -> Array | None:
        """The number of choices for each element, flattened, or None for a Box or Text."""
        if isinstance(self.space, spaces.Discrete):
            return np.array([self.space.n], np.int64)
        if isinstance(self.space, spaces.MultiDiscrete):
            return self.space.nvec.astype(np.int64).ravel()
        if isinstance(self.space, spaces.MultiBinary):
            return np.full(self.size, 2, np.int64)
        return None

    def bounds(self) -> tuple[Array, Array]:
        """Return each element's inclusive lower and upper bound, flattened. Text has none."""
        if isinstance(self.space, spaces.Box):
            return self.space.low.astype(float).ravel(), self.space.high.astype(float).ravel()
        counts = self.counts
        assert counts is not None
        return np.zeros(self.size), counts - 1.0

    def label(self, root_name: str) -> str:
        """Return the expression that selects this leaf, such as `observation['arm'][0]`."""
        return root_name + "".join(f"[{key!r}]" for key in self.path)

    def signature(self) -> str:
        """Return a short string that identifies the path, dtype, shape and bounds."""
        if isinstance(self.space, spaces.Text):
            return self.label("") + f"text of up to {self.space.max_length}"
        low, high = self.bounds()
        digest = zlib.crc32(np.add([low, high], 0.0).astype("<f8").tobytes())
        extent = f"from {low.min(initial=np.inf):g} to {high.max(initial=-np.inf):g}"
        return self.label("") + f"{self.dtype.name}{list(self.shape)} {extent} ({digest:08x})"

    @cached_property
    def _is_discrete(self) -> bool:
        return isinstance(self.space, spaces.Discrete | spaces.MultiDiscrete)

    @cached_property
    def _start(self) -> Any:
        """The value of index 0, or None if that is 0, which avoids an addition on every step."""
        start = getattr(self.space, "start", 0)
        return start if np.any(start) else None

    def stack(self, values: Sequence[Any]) -> Array:
        """Convert one Gymnasium value for each lane to an array.

        Raises:
            TypeError: If a value is not numeric, or not a string in a Text space.
            ValueError: If a value has another shape, or cannot be converted to `dtype` exactly.
        """
        dtype = self.dtype
        if dtype.hasobject:
            if not all(isinstance(value, str) for value in values):
                raise TypeError("it is not a string")
            return np.array(values, object)
        array = np.array(values)
        if array.dtype.kind not in "biuf":
            raise TypeError("it is not made of numbers")
        if array.shape[1:] != self.shape:
            if not array[0].size == self.size == 1:
                raise ValueError(f"its shape is {array.shape[1:]}, not {self.shape}")
            array = array.reshape(len(values), *self.shape)
        if self._start is not None:
            array = array - self._start
        if array.dtype == dtype:
            return array
        if "f" in (array.dtype.kind, dtype.kind):
            with np.errstate(invalid="ignore", over="ignore"):
                converted = array.astype(dtype)
        else:
            converted = array.astype(dtype)
        if dtype.kind != "f" and np.count_nonzero(converted != array):
            raise ValueError(f"its elements must be whole numbers in the range of {dtype}")
        return converted

    def values(self, array: Array) -> Array:
        """Return a new lane-first array of the Gymnasium values that `array` stores."""
        if not self._is_discrete:
            return array.copy()
        return (array if self._start is None else array + self._start).astype(self.space.dtype)

    def unstack(self, array: Array) -> list[Any]:
        """Return one Gymnasium value for each lane of `array`, sharing no memory with it."""
        if self.dtype.hasobject or isinstance(self.space, spaces.Discrete):
            scalars: list[Any] = (array if self._start is None else array + self._start).tolist()
            return scalars
        values = self.values(array)
        return [values[lane, ...] for lane in range(len(values))]


class Layout:
    """The leaves of a space in depth-first order, with conversions between values and batches."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.leaves = tuple(_iterate_leaves(space, ()))
        self.lane_bytes = sum(leaf.lane_bytes for leaf in self.leaves)
        check_space_size(len(self.leaves), self.lane_bytes)

    def signature(self) -> str:
        """Return a short string that identifies the space, whatever the order of a Dict's keys."""
        return "; ".join(sorted(leaf.signature() for leaf in self.leaves))

    def zeros(self, lanes: int) -> Batch:
        """Return a batch of `lanes` rows, filled with zeros and empty strings."""
        limits.check_memory(lanes * self.lane_bytes, f"a batch of {lanes:,}", "Use fewer lanes.")
        return tuple(
            np.full(lanes, "", object)
            if leaf.dtype == object
            else np.zeros((lanes, *leaf.shape), leaf.dtype)
            for leaf in self.leaves
        )

    def stack(self, values: Sequence[Any], what: str) -> Batch:
        """Convert one Gymnasium value for each lane to a batch. `what` names them in errors."""
        try:
            return self._stack_leaves(values)
        except ValueError, TypeError, LookupError:
            pass
        for value in values:  # Convert each value separately, to report the invalid one.
            try:
                self._stack_leaves([value])
            except (ValueError, TypeError, LookupError) as error:
                reason = f"it has no key {error}" if isinstance(error, KeyError) else error
                raise ProtocolError(
                    f"{what} {value!r:.80} does not fit {self.space!s:.200}: {reason}."
                ) from None
        raise ProtocolError(f"{what} has different shapes in different lanes.")

    def unstack(self, batch: Batch) -> list[Any]:
        """Return one Gymnasium value for each lane of `batch`, sharing no memory with it."""
        if not self.leaves[0].path:  # The root space is the only leaf.
            return self.leaves[0].unstack(batch[0])
        columns = (leaf.unstack(array) for leaf, array in zip(self.leaves, batch, strict=True))
        return _assemble_values(self.space, columns)

    def _stack_leaves(self, values: Sequence[Any]) -> Batch:
        arrays = []
        for leaf in self.leaves:
            leaf_values = values
            for key in leaf.path:
                leaf_values = [value[key] for value in leaf_values]
            arrays.append(leaf.stack(leaf_values))
        return tuple(arrays)


def check_space_size(leaves: int, lane_bytes: int, depth: int = 0) -> None:
    """Raise LimitError if a space's leaf count, byte size or nesting depth is over its limit."""
    if depth > limits.MAX_SPACE_DEPTH:
        raise LimitError(
            f"a space has the nesting depth {depth}, but the limit is {limits.MAX_SPACE_DEPTH}."
        )
    if leaves > limits.MAX_SPACE_LEAVES:
        raise LimitError(
            f"a space has {leaves:,} or more leaves, but the limit is {limits.MAX_SPACE_LEAVES:,}."
        )
    if lane_bytes > limits.MAX_VALUE_BYTES:
        raise LimitError(
            f"one observation or action would take {limits.format_mib(lane_bytes)}, "
            f"but the limit is {limits.format_mib(limits.MAX_VALUE_BYTES)}."
        )


def _iterate_leaves(space: Space, path: Path) -> Iterator[Leaf]:
    check_space_size(0, 0, len(path))
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = (
            space.spaces.items() if isinstance(space, spaces.Dict) else enumerate(space.spaces)
        )
        if not space.spaces:
            raise OptionError(f"the space {space} is empty.")
        for key, subspace in children:
            yield from _iterate_leaves(subspace, (*path, key))
    elif isinstance(space, spaces.Box):
        yield Leaf(path, space, np.dtype(space.dtype), space.shape)
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        leaf = Leaf(path, space, np.dtype(np.int32), space.shape or ())
        if (choice_count := np.asarray(leaf.counts).max(initial=0)) > _MAX_CHOICES:
            raise LimitError(
                f"a discrete space has {choice_count:,} choices, but the limit is {_MAX_CHOICES:,}."
            )
        yield leaf
    elif isinstance(space, spaces.MultiBinary):
        yield Leaf(path, space, np.dtype(np.int8), space.shape)
    elif isinstance(space, spaces.Text):
        yield Leaf(path, space, np.dtype(object), ())
    else:
        raise OptionError(
            f"rlwire does not support a {type(space).__name__} space. Expected Box, Discrete, "
            "MultiDiscrete, MultiBinary, Text, Tuple or Dict. "
            "gymnasium.wrappers.FilterObservation or TransformObservation can drop or convert it."
        )


def _assemble_values(space: Space, columns: Iterator[list[Any]]) -> list[Any]:
    if isinstance(space, spaces.Dict):
        children = [_assemble_values(subspace, columns) for subspace in space.spaces.values()]
        return [dict(zip(space.spaces, row, strict=True)) for row in zip(*children, strict=True)]
    if isinstance(space, spaces.Tuple):
        children = [_assemble_values(subspace, columns) for subspace in space.spaces]
        return list(zip(*children, strict=True))
    return next(columns)
