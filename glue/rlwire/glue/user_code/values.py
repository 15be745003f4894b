"""Converts between batches and the single Gymnasium values that a user's code handles."""

import copy
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Batch, assign, select
from rlwire.glue.spaces import Layout, Space
from rlwire.glue.validation.checks import ValueCheck

_FLOAT_DTYPES = (np.dtype(np.float64), np.dtype(np.float32))


class BatchWriter:
    """Copies each lane's value into a reused batch, so that a step allocates nothing.

    A value is copied immediately, because its owner may overwrite the same array.

    Args:
        layout: The layout of the values' space.
        lane_count: The number of rows in the batch.
        value_name: "observation" or "action", for error messages.
        component_name: The component that produces the values, for error messages.

    Attributes:
        write_value: Called with `(position, lane, value)` to write `value` into row `position`.
        validates_values: Whether `write_value` fully validates a value, as for a Discrete space.
    """

    def __init__(
        self, layout: Layout, lane_count: int, value_name: str, component_name: str
    ) -> None:
        self._layout = layout
        self._value_name = value_name
        self._component_name = component_name
        self._batch = layout.zeros(lane_count)
        self._leaf = layout.leaves[0]
        self._array = self._batch[0]
        # These need no conversion check. A float32 Box often receives float64 arrays.
        is_float = self._leaf.dtype in _FLOAT_DTYPES
        self._assignable_dtypes = (self._leaf.dtype, *(_FLOAT_DTYPES if is_float else ()))
        self.validates_values = isinstance(layout.space, spaces.Discrete)
        self.write_value = self._write_any_value
        if isinstance(layout.space, spaces.Discrete):
            self._start = int(layout.space.start)
            self._choice_count = int(layout.space.n)
            self._indices = self._array.data
            self.write_value = self._write_discrete_value
        elif isinstance(layout.space, spaces.Box):
            self.write_value = self._write_box_value
        elif isinstance(layout.space, spaces.Dict) and all(
            isinstance(subspace, spaces.Box) for subspace in layout.space.values()
        ):
            self._boxes = list(zip(layout.space, layout.leaves, self._batch, strict=True))
            self.write_value = self._write_dict_of_boxes

    def get_rows(self, count: int) -> Batch:
        """Return a view of the first `count` rows of the batch."""
        return select(self._batch, slice(count))

    def _write_discrete_value(self, position: int, lane: int, value: Any) -> None:
        try:
            index = operator.index(value) - self._start
        except TypeError:
            index = -1
        if 0 <= index < self._choice_count:
            self._indices[position] = index
        else:
            batch = self._write_any_value(position, lane, value)
            if not 0 <= self._indices[position] < self._choice_count:
                check = ValueCheck(self._layout, self._value_name, self._component_name)
                check(np.array([lane], np.int32), batch, np.zeros(1, np.uint8))

    def _write_box_value(self, position: int, lane: int, value: Any) -> None:
        if (
            type(value) is np.ndarray
            and value.dtype in self._assignable_dtypes
            and value.shape == self._leaf.shape
        ):
            self._array[position] = value
        else:
            self._write_any_value(position, lane, value)

    def _write_dict_of_boxes(self, position: int, lane: int, value: Any) -> None:
        for key, leaf, array in self._boxes:
            item = value.get(key) if type(value) is dict else None
            if type(item) is not np.ndarray or item.dtype != leaf.dtype or item.shape != leaf.shape:
                self._write_any_value(position, lane, value)
                return
            array[position] = item

    def _write_any_value(self, position: int, lane: int, value: Any) -> Any:
        batch = self._layout.stack([value], f"{self._component_name}'s {self._value_name}")
        assign(self._batch, slice(position, position + 1), batch)
        return batch


def make_batch_reader(layout: Layout) -> Callable[[Batch], list[Any]]:
    """Return `layout.unstack`, or a faster equivalent for a zero-based Discrete space."""
    if isinstance(layout.space, spaces.Discrete) and layout.space.start == 0:
        return lambda batch: batch[0].tolist()
    return layout.unstack


def copy_space_with_rng(space: Space, rng: np.random.Generator) -> Space:
    """Return a copy of `space` whose `sample` uses `rng`. It shares the arrays of bounds."""
    copied = copy.copy(space)
    copied._np_random = rng  # `Space.seed` accepts only an integer.
    if isinstance(copied, spaces.Dict):
        copied.spaces = {key: copy_space_with_rng(item, rng) for key, item in copied.spaces.items()}
    elif isinstance(copied, spaces.Tuple):
        copied.spaces = tuple(copy_space_with_rng(item, rng) for item in copied.spaces)
    return copied


def copy_value(value: Any) -> Any:
    """Copy the arrays, dicts, lists and tuples in `value` recursively. Other objects are shared."""
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return {key: copy_value(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(copy_value, value))
    return value
