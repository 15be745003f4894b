"""Weights w and their eligibility trace z (Sutton and Barto, 2018, chapter 12).

A learning rule needs five operations, where x is a feature vector, c is a scalar, and s holds each
feature's step size multiplier:

    compute_dot_products       w·x and z·x
    decay_trace                z ← cz
    accumulate_trace           z ← z + c s∘x
    add_features_to_weights    w ← w + c s∘x
    add_trace_to_weights       w ← w + cz

A row holds the weights and the trace of one block of features in one slot, such as an action.
`decay_trace` and `add_trace_to_weights` affect every row. In a table or a tile coding that would
dominate the cost of a step, and even a dense basis is slower if each step rewrites every action's
row. So both are lazy: they update two scalars, which `_flush_lazy_updates` periodically applies.

    z = trace_scale × the stored trace
    w = the stored weights + pending_update × the stored trace

A loop over a row has a body with the parameter `vector_bytes`. It handles as many whole vectors as
fit from the index `start`, and returns the index from which smaller vectors must continue.
"""

from typing import Any, NamedTuple

import numpy as np

from rlwire.agents.bases.basis import Features
from rlwire.glue.arrays import Array, Bytes, Ints
from rlwire.glue.numerics.compilation import inline, macro, subroutine
from rlwire.glue.numerics.vectors import (
    HALF_REGISTER_BYTES,
    LINE_BYTES,
    REGISTER_BYTES,
    SCALAR_BYTES,
    create_vector,
    get_vector_length,
    load_vector,
    multiply,
    multiply_add,
    plain_range,
    select_by_magnitude,
    store_vector,
    sum_vector,
)

WEIGHTS, TRACE = range(2)  # The vectors in a row. A rule may store more after these.

# The fields that this module uses in a lane's record.
TRACE_FIELDS = {
    "trace_scale": "f8",
    "pending_update": "f8",
    "traced_count": "i4",
    "slot_count": "i4",  # The number of rows in each block.
    "trace_lifetime": "u1",  # A row's trace is dropped after this many flushes without a visit.
}

MIN_TRACE_SCALE = 2.0**-8  # Below this, the stored weights would lose too much precision.
_MIN_TRACE_ENTRY = 1e-25  # Smaller entries are set to zero, since subnormal arithmetic is slow.
_SUM_BYTES = 4 * REGISTER_BYTES  # Four independent sums hide the latency of each addition.


class Traces(NamedTuple):
    """A kernel's view of one lane's weights and trace."""

    state: Any  # The lane's record, which includes `TRACE_FIELDS`.
    vectors: Array  # (rows, 2 or more, width)
    lifetimes: Bytes  # Each row's remaining number of flushes, or 0 if it has no trace.
    traced_rows: Ints  # The first `traced_count` entries are the rows that have a trace.
    step_scales: Array  # s, shaped (rows, width), or (1, width) if it is the same in each row.


@macro
def get_lane_traces(packed_traces: tuple[Array, ...], lane: int) -> Traces:
    """Return one lane of `LaneWeights.packed`."""
    records, vectors, lifetimes, traced_rows, step_scales = packed_traces
    lane_scales = step_scales[lane if len(step_scales) > 1 else np.uint32(0)]
    return Traces(records[lane], vectors[lane], lifetimes[lane], traced_rows[:, lane], lane_scales)


@inline
def get_row_index(block: int, slot_count: int, slot: int) -> Any:
    """Return the row of `block` and `slot`, unsigned so that it needs no negative-index check."""
    return np.uint32(block * slot_count + slot)


@macro
def get_step_scales(traces: Traces, row: Any) -> Array:
    """Return s for `row`."""
    scales: Array = traces.step_scales[row if len(traces.step_scales) > 1 else np.uint32(0)]
    return scales


@inline
def compute_dot_product(
    vectors: Array, vector_index: int, x: Features, slot_count: int, slot: int
) -> float:
    """Return the dot product of the features `x` with `vectors[:, vector_index]`.

    Args:
        vectors: Shaped (blocks × slot_count, vectors, width).
        vector_index: The vector to read in each row.
        x: The features of one observation.
        slot_count: The number of rows in each block.
        slot: The row to read in each active block.
    """
    total: float = vectors.dtype.type(0)
    for k in plain_range(0, len(x.values), 1):
        entries = vectors[get_row_index(x.blocks[k], slot_count, slot), vector_index]
        total, _ = _add_row_products(entries, entries, x.values[k], total, total)
    return total


@inline
def compute_dot_products(traces: Traces, x: Features, slot: int) -> tuple[float, float]:
    """Return w·x and z·x, with `x` in `slot`."""
    state = traces.state
    vectors = traces.vectors
    weight_product = trace_product = vectors.dtype.type(0)
    if state.traced_count:  # One fused pass reads `x` once for both products.
        for k in plain_range(0, len(x.values), 1):
            row = get_row_index(x.blocks[k], state.slot_count, slot)
            weight_product, trace_product = _add_row_products(
                vectors[row, WEIGHTS],
                vectors[row, TRACE],
                x.values[k],
                weight_product,
                trace_product,
            )
    else:
        weight_product = compute_dot_product(vectors, WEIGHTS, x, state.slot_count, slot)
    return weight_product + state.pending_update * trace_product, state.trace_scale * trace_product


@inline
def _add_row_products(
    first: Array, second: Array, x: Array, first_total: float, second_total: float
) -> tuple[float, float]:
    """Return `first_total` + `first`·`x`, and `second_total` + `second`·`x`."""
    totals = first_total, second_total
    start = 0
    if len(x) > 1:
        start, totals = _add_products(first, second, x, totals, start, _SUM_BYTES)
        start, totals = _add_products(first, second, x, totals, start, HALF_REGISTER_BYTES)
    _, totals = _add_products(first, second, x, totals, start, SCALAR_BYTES)
    return totals


@macro
def _add_products(
    first: Array,
    second: Array,
    x: Array,
    totals: tuple[float, float],
    start: int,
    vector_bytes: int,
) -> tuple[int, tuple[float, float]]:
    length = get_vector_length(x, vector_bytes)
    stop = len(x) & -length
    if start < stop:
        first_sums = create_vector(totals[0], vector_bytes)
        second_sums = create_vector(totals[1], vector_bytes)
        for j in plain_range(start, stop, length):
            features = load_vector(x, j, vector_bytes)
            first_sums = multiply_add(load_vector(first, j, vector_bytes), features, first_sums)
            second_sums = multiply_add(load_vector(second, j, vector_bytes), features, second_sums)
        totals = sum_vector(first_sums), sum_vector(second_sums)
    return stop, totals


@inline
def compute_value(traces: Traces, x: Features, slot: int) -> float:
    """Return w·x, with `x` in `slot`."""
    value, _ = compute_dot_products(traces, x, slot)
    return value


@inline
def decay_trace(traces: Traces, factor: float) -> None:
    """Apply z ← factor × z. A `factor` of 0 clears the trace."""
    traces.state.trace_scale *= factor
    if traces.state.trace_scale < MIN_TRACE_SCALE:
        _flush_lazy_updates(traces)


@inline
def add_trace_to_weights(traces: Traces, scale: float) -> None:
    """Apply w ← w + scale × z."""
    traces.state.pending_update += scale * traces.state.trace_scale


@inline
def accumulate_trace(
    traces: Traces, x: Features, slot: int, scale: float, weight_scale: float = 0.0
) -> None:
    """Apply z ← z + scale × s∘x and, in the same pass, w ← w + weight_scale × s∘x."""
    vectors = traces.vectors
    float_type = vectors.dtype.type
    stored_scale = scale / traces.state.trace_scale
    trace_factor = float_type(stored_scale)
    # The pending update must not apply to what is added to the trace now.
    weight_factor = float_type(weight_scale - traces.state.pending_update * stored_scale)
    for k in plain_range(0, len(x.values), 1):
        row = get_row_index(x.blocks[k], traces.state.slot_count, slot)
        _mark_row_traced(traces, row)
        arrays = (
            vectors[row, WEIGHTS],
            vectors[row, TRACE],
            get_step_scales(traces, row),
            x.values[k],
        )
        start = _accumulate_entries(arrays, weight_factor, trace_factor, 0, LINE_BYTES)
        _accumulate_entries(arrays, weight_factor, trace_factor, start, SCALAR_BYTES)


@macro
def _accumulate_entries(
    arrays: tuple[Array, ...],
    weight_factor: float,
    trace_factor: float,
    start: int,
    vector_bytes: int,
) -> int:
    weights, trace, step_scales, x = arrays
    length = get_vector_length(x, vector_bytes)
    stop: int = len(x) & -length
    for j in plain_range(start, stop, length):
        scaled = multiply(
            load_vector(step_scales, j, vector_bytes), load_vector(x, j, vector_bytes)
        )
        old_trace = load_vector(trace, j, vector_bytes)
        old_weights = load_vector(weights, j, vector_bytes)
        store_vector(trace, j, multiply_add(scaled, trace_factor, old_trace))
        store_vector(weights, j, multiply_add(scaled, weight_factor, old_weights))
    return stop


@inline
def replace_trace(traces: Traces, x: Features, slot: int, scale: float) -> None:
    """Set each entry of z to that of scale × s∘x, unless its magnitude is already larger.

    For binary features this is the replacing trace of Singh and Sutton (1996).
    """
    vectors = traces.vectors
    float_type = vectors.dtype.type
    stored_scale = float_type(scale / traces.state.trace_scale)
    pending_update = float_type(traces.state.pending_update)
    for k in plain_range(0, len(x.values), 1):
        row = get_row_index(x.blocks[k], traces.state.slot_count, slot)
        _mark_row_traced(traces, row)
        arrays = (
            vectors[row, WEIGHTS],
            vectors[row, TRACE],
            get_step_scales(traces, row),
            x.values[k],
        )
        start = _replace_entries(arrays, stored_scale, pending_update, 0, LINE_BYTES)
        _replace_entries(arrays, stored_scale, pending_update, start, SCALAR_BYTES)


@macro
def _replace_entries(
    arrays: tuple[Array, ...], scale: float, pending_update: float, start: int, vector_bytes: int
) -> int:
    weights, trace, step_scales, x = arrays
    length = get_vector_length(x, vector_bytes)
    stop: int = len(x) & -length
    for j in plain_range(start, stop, length):
        scales = multiply(load_vector(step_scales, j, vector_bytes), scale)
        candidates = multiply(scales, load_vector(x, j, vector_bytes))
        old_trace = load_vector(trace, j, vector_bytes)
        new_trace = select_by_magnitude(candidates, candidates, old_trace, old_trace)
        store_vector(trace, j, new_trace)
        decrease = multiply_add(new_trace, -1, old_trace)
        old_weights = load_vector(weights, j, vector_bytes)
        store_vector(weights, j, multiply_add(decrease, pending_update, old_weights))
    return stop


@inline
def add_features_to_weights(
    traces: Traces, x: Features, slot: int, scale: float, vector_index: int = WEIGHTS
) -> None:
    """Apply w ← w + scale × s∘x, or the same update to the vector at `vector_index`."""
    factor = traces.vectors.dtype.type(scale)
    for k in range(len(x.blocks)):
        row = get_row_index(x.blocks[k], traces.state.slot_count, slot)
        step_scales = get_step_scales(traces, row)
        for j in range(x.values.shape[1]):
            traces.vectors[row, vector_index, j] += factor * step_scales[j] * x.values[k, j]


@inline
def _mark_row_traced(traces: Traces, row: Any) -> None:
    """Add `row` to `traced_rows` if it is absent, and reset its lifetime."""
    state = traces.state
    if not traces.lifetimes[row] and state.traced_count < len(traces.traced_rows):
        traces.traced_rows[np.uint32(state.traced_count)] = row
        state.traced_count += 1
    traces.lifetimes[row] = state.trace_lifetime


@subroutine
def _flush_lazy_updates(traces: Traces) -> None:
    """Store the true w and z, and drop the traces that have decayed below rounding error."""
    state = traces.state
    vectors = traces.vectors
    float_type = vectors.dtype.type
    retained_count = 0
    pending_update = float_type(state.pending_update)
    for index in plain_range(0, state.traced_count, 1):
        row = np.uint32(traces.traced_rows[index])
        scale = float_type(state.trace_scale)
        traces.lifetimes[row] -= 1
        if traces.lifetimes[row] and scale:
            traces.traced_rows[np.uint32(retained_count)] = row
            retained_count += 1
        else:
            traces.lifetimes[row] = 0
            scale = float_type(0)
        arrays = vectors[row, WEIGHTS], vectors[row, TRACE]
        start = _flush_entries(arrays, pending_update, scale, 0, LINE_BYTES)
        _flush_entries(arrays, pending_update, scale, start, SCALAR_BYTES)
    state.traced_count = retained_count
    state.trace_scale = 1.0
    state.pending_update = 0.0


@macro
def _flush_entries(
    arrays: tuple[Array, Array], pending_update: float, scale: float, start: int, vector_bytes: int
) -> int:
    weights, trace = arrays
    length = get_vector_length(trace, vector_bytes)
    stop: int = len(trace) & -length
    for j in plain_range(start, stop, length):
        entries = load_vector(trace, j, vector_bytes)
        old_weights = load_vector(weights, j, vector_bytes)
        store_vector(weights, j, multiply_add(entries, pending_update, old_weights))
        scaled = multiply(entries, scale)
        store_vector(trace, j, select_by_magnitude(scaled, entries, _MIN_TRACE_ENTRY, 0))
    return stop
