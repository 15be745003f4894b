"""The `observed` basis, with which each run chooses its features from its own observations.

A space rarely says that its floats are only bits, or that few of its states occur. So a lane starts
as a table of its distinct observations. If they prove too many, it changes once: to products of
pairs if nearly all axes have two values, and otherwise to random Fourier features.
"""

import itertools
import math
from typing import override

import numpy as np

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.bases.inputs import Inputs
from rlwire.agents.bases.random_fourier import RandomFourier, compute_random_features, standardize
from rlwire.agents.bases.scaling import MAX_MAGNITUDE
from rlwire.glue.arrays import Array, Batch, Bytes, Floats, Ints
from rlwire.glue.errors import OptionError
from rlwire.glue.numerics.binding import BoundKernel, step_kernel, vector_step_kernel
from rlwire.glue.numerics.compilation import inline, kernel

# Saved agents do not store these three constants, so they must never change.
MAX_FACTOR = 2.0  # The factors of a product are clipped at this many standard deviations.
MIN_SQUARED_NORM = 1e-6  # Added to that of the products before they are normalized.
_DEGREE_SHARES = (0.1, 0.2, 0.7)  # Of the squared norm: the constant, single axes, and pairs.

_PROBE_COUNT = 128  # If this many first observations are all distinct, a table will not suffice.
_MIN_BINARY_RATIO = 7  # Pairs need this many two-valued axes for each axis that has more values.

_STATE_COUNT, _OBSERVATION_COUNT, _USES_PAIRS = range(3)  # A lane's counters.
_VALUE_COUNT, _FIRST_VALUE, _SECOND_VALUE = range(3)  # What a lane has seen on each axis.


class Observed(RandomFourier):
    """A table, products of pairs, or random Fourier features, as the observations require.

    Attributes:
        key_weights: An observation's key in the table is its dot product with these.
        amplitudes: For each feature, the value whose scaled square is `squared_norm`.
        pair_axes: The two factors of each product. The index `inputs.size` is the constant 1.
        pair_weights: The relative multiplier of each product.
    """

    @override
    def set_up(self) -> None:
        axis_count = Inputs(self.purpose.task.observations).size
        self.set_defaults(frequencies=defaults.select_observed_frequencies(axis_count))
        super().set_up()
        arrays = self.purpose.arrays
        self.table_flags = arrays.zeros((), np.uint8)
        self.table_flags[:] = 1
        self._counters = arrays.zeros((3,), np.int64, within=(0, self._get_counter_limits()))
        self._keys = arrays.zeros((self.width,))
        self._axis_values = arrays.zeros((axis_count, 3))
        self.key_weights = np.random.RandomState(0).uniform(1, 2, axis_count)
        self.amplitudes = np.sqrt(self.squared_norm / np.asarray(self.step_scales))
        self.pair_axes = _list_pairs(axis_count, self.width)
        degrees = np.sum(self.pair_axes < axis_count, axis=1)
        term_counts = 1, axis_count, math.comb(axis_count, 2)
        self.pair_weights = np.sqrt(
            np.take(_DEGREE_SHARES, degrees) / np.take(term_counts, degrees)
        )
        self._factors = np.ones(axis_count + 1)

    def get_keys(self, lane: int) -> Floats:
        """Return the key of each state in the table of `lane`."""
        return self._keys[lane, : self._counters[lane, _STATE_COUNT]]

    def uses_pairs(self, lane: int) -> bool:
        """Return whether `lane` has changed to products of pairs."""
        return bool(self._counters[lane, _USES_PAIRS])

    def narrow_scale(self, lane: int, observations: Batch) -> bool:
        """Rescale to `observations` if an axis's scale is far too wide, and return whether it was.

        Early outliers can leave no resolution where a better policy acts. Each scale moves only
        to the geometric mean of the two, since the earlier observations still need features.
        """
        if self.table_flags[lane] or self.uses_pairs(lane):
            return False
        rows = np.clip(self.inputs.to_rows(observations), -MAX_MAGNITUDE, MAX_MAGNITUDE)
        means, scales = self.get_standardization(lane)
        deviations = rows.std(axis=0) * scales
        deviations[np.ptp(rows, axis=0) == 0] = 1  # A constant axis keeps its scale.
        if deviations.min() >= defaults.MIN_STANDARDIZED_DEVIATION:
            return False
        means[:] = rows.mean(axis=0)
        scales /= np.sqrt(deviations)
        return True

    @override
    def bind_fill(self, rows: Floats, features: Features) -> list[BoundKernel]:
        table = self.key_weights, self._keys, self.amplitudes
        pairs = self.pair_axes, self.pair_weights, self._factors
        fourier = self.frequencies, self._angles
        state = self.table_flags, self._counters, self._moments
        return [_fill_features.bind(rows, *state, table, pairs, fourier, features.values)]

    @override
    def bind_observe(self, rows: Floats) -> list[BoundKernel]:
        state = self.table_flags, self._counters, self._keys, self._axis_values
        return [*super().bind_observe(rows), _update_tables.bind(rows, self.key_weights, *state)]

    @override
    def learned(self, lane: int) -> dict[str, Array]:
        return super().learned(lane) | {
            "is_table": self.table_flags[lane : lane + 1],
            "counters": self._counters[lane],
            "keys": self._keys[lane],
            "axis_values": self._axis_values[lane],
        }

    @override
    def load_learned(self, lane: int, learned: dict[str, Floats]) -> None:
        counters = learned["counters"]
        limits = self._get_counter_limits()
        if np.any((counters < 0) | (counters > limits)):  # Kernels use them as indices.
            raise OptionError(f"array counters is {counters}, expected 0 to {limits}.")
        for name, array in self.learned(lane).items():
            array[...] = learned[name] != 0 if name == "is_table" else learned[name]

    def _get_counter_limits(self) -> Array:
        return np.array([self.width, _PROBE_COUNT, 1])


def _list_pairs(axis_count: int, max_count: int) -> Ints:
    """Return the constant, then each axis, and then as many pairs as fit, the nearest first."""
    singles = ((axis, axis_count) for axis in range(axis_count))
    pairs = (
        (axis, axis + distance)
        for distance in range(1, axis_count)
        for axis in range(axis_count - distance)
    )
    terms = itertools.chain([(axis_count, axis_count)], singles, pairs)
    return np.array(list(itertools.islice(terms, max_count)), np.int32)


@kernel
def _compute_key(row: Floats, key_weights: Floats) -> float:
    """Use strict arithmetic, so that equal observations have equal keys on every machine."""
    key = 0.0
    for axis, value in enumerate(row):
        if value and abs(value) < MAX_MAGNITUDE:
            key += value * key_weights[axis]
    return key


@inline
def _find_key(keys: Floats, state_count: int, key: float) -> int:
    """Return the index of `key`, or `state_count` if it is absent."""
    for index in range(state_count):
        if keys[index] == key:
            return index
    return state_count


@step_kernel
def _update_tables(
    lanes: Ints,
    rows: Floats,
    key_weights: Floats,
    table_flags: Bytes,
    counters: Array,
    keys: Floats,
    axis_values: Floats,
) -> None:
    """Add each new observation to its lane's table, or choose the features that replace it."""
    capacity = keys.shape[1]
    for i, lane in enumerate(lanes):
        if not table_flags[lane]:
            continue
        _record_axis_values(rows[i], axis_values[lane])
        state_count = counters[lane, _STATE_COUNT]
        observation_count = counters[lane, _OBSERVATION_COUNT]
        is_last_probe = observation_count == _PROBE_COUNT - 1
        counters[lane, _OBSERVATION_COUNT] = min(observation_count + 1, _PROBE_COUNT)
        key = _compute_key(rows[i], key_weights)
        if _find_key(keys[lane], state_count, key) < state_count:
            continue
        if state_count == capacity or (is_last_probe and state_count == observation_count):
            table_flags[lane] = 0
            has_capacity = rows.shape[1] < capacity
            counters[lane, _USES_PAIRS] = has_capacity and _is_nearly_binary(axis_values[lane])
        else:
            keys[lane, state_count] = key
            counters[lane, _STATE_COUNT] += 1


@inline
def _record_axis_values(row: Floats, axis_values: Floats) -> None:
    """Count the distinct values of each axis, up to three."""
    for axis, value in enumerate(row):
        seen = axis_values[axis]
        if not abs(value) < MAX_MAGNITUDE:
            continue
        if seen[_VALUE_COUNT] == 0:
            seen[_VALUE_COUNT] = 1
            seen[_FIRST_VALUE] = value
        elif seen[_VALUE_COUNT] == 1 and value != seen[_FIRST_VALUE]:
            seen[_VALUE_COUNT] = 2
            seen[_SECOND_VALUE] = value
        elif value != seen[_FIRST_VALUE] and value != seen[_SECOND_VALUE]:
            seen[_VALUE_COUNT] = 3


@inline
def _is_nearly_binary(axis_values: Floats) -> bool:
    binary_count = 0
    other_count = 0
    for axis in range(len(axis_values)):
        binary_count += axis_values[axis, _VALUE_COUNT] == 2
        other_count += axis_values[axis, _VALUE_COUNT] == 3
    return binary_count >= _MIN_BINARY_RATIO * other_count


@vector_step_kernel
def _fill_features(
    lanes: Ints,
    rows: Floats,
    table_flags: Bytes,
    counters: Array,
    moments: Floats,
    table: tuple[Floats, Floats, Floats],
    pairs: tuple[Ints, Floats, Floats],
    fourier: tuple[Floats, Floats],
    features: Array,
) -> None:
    """An observation that is not in its lane's table has no nonzero feature."""
    key_weights, keys, amplitudes = table
    frequencies, angles = fourier
    for i, lane in enumerate(lanes):
        values = features[i, 0]
        if table_flags[lane]:
            values[:] = 0
            state_count = counters[lane, _STATE_COUNT]
            index = _find_key(keys[lane], state_count, _compute_key(rows[i], key_weights))
            if index < state_count:
                values[index] = amplitudes[index]
        elif counters[lane, _USES_PAIRS]:
            _compute_products(rows[i], moments[lane], pairs, amplitudes, values)
        else:
            compute_random_features(rows[i], moments[lane], frequencies, angles, values)


@inline
def _compute_products(
    row: Floats,
    moments: Floats,
    pairs: tuple[Ints, Floats, Floats],
    amplitudes: Floats,
    values: Array,
) -> None:
    """Normalize the products, so that one step size suits both rare and common bits."""
    pair_axes, pair_weights, factors = pairs
    for axis in range(len(row)):
        factors[axis] = min(max(standardize(row[axis], moments[axis]), -MAX_FACTOR), MAX_FACTOR)
    values[:] = 0
    squared_norm = MIN_SQUARED_NORM
    for j in range(1, len(pair_weights)):
        values[j] = pair_weights[j] * factors[pair_axes[j, 0]] * factors[pair_axes[j, 1]]
        squared_norm += values[j] ** 2
    scale = math.sqrt((1 - pair_weights[0] ** 2) / squared_norm)
    for j in range(1, len(pair_weights)):
        values[j] *= scale * amplitudes[j]
    values[0] = pair_weights[0] * amplitudes[0]
