"""The kernels of the Fourier basis, which build each feature from one factor for each axis.

A table of `factors` has the same number of columns for each axis, one axis after another. Within
an axis, column 2c − 1 is cos(πcx), and column 2c is sin(πcx).
"""

from typing import Any

import numpy as np

from rlwire.agents.bases.instructions import multiply_factors
from rlwire.agents.bases.scaling import scale_input
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.limits import check_memory
from rlwire.glue.numerics.arithmetic import compute_exp_i_pi, multiply_complex
from rlwire.glue.numerics.binding import vector_step_kernel
from rlwire.glue.numerics.compilation import inline, macro
from rlwire.glue.numerics.vectors import (
    HALF_REGISTER_BYTES,
    REGISTER_BYTES,
    SCALAR_BYTES,
    copy_entries,
    load_vector,
    multiply,
    multiply_add,
    plain_range,
    store_vector,
)

# The factors of this many rows are computed together, so that their polynomials overlap in the CPU.
INTERLEAVED_ROWS = 8
_MAX_INTERLEAVED_BYTES = 8 * 1024


def allocate_phasor_factors(orders: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return a buffer with a table of factors for each interleaved row."""
    table_size = len(orders) * (2 * max(orders) + 1)
    table_bytes = table_size * dtype.itemsize
    check_memory(table_bytes, "the factors of this basis", "Lower order.")
    row_count = min(max(_MAX_INTERLEAVED_BYTES // table_bytes, 1), INTERLEAVED_ROWS)
    return np.zeros((row_count, table_size), dtype)


@vector_step_kernel
def fill_complete_series(
    lanes: Ints,
    rows: Floats,
    scaling: Floats,
    orders: Ints,
    table_width: int,
    factors: Array,
    instructions: Array,
    features: Array,
) -> None:
    """Compute each feature as a product of real factors, one sine or cosine from each axis."""
    for start in plain_range(0, len(lanes), len(factors)):
        row_count = min(len(factors), len(lanes) - start)
        _fill_factors(rows, start, row_count, scaling, orders, table_width, factors)
        for i in plain_range(0, row_count, 1):
            products = features[start + i, 0]
            products[0] = 1
            multiply_factors(instructions, factors[i], products)


@vector_step_kernel
def fill_cosine_series(
    lanes: Ints,
    rows: Floats,
    scaling: Floats,
    orders: Ints,
    table_width: int,
    factors: Array,
    instructions: Array,
    includes_sines: bool,
    sines: Array,
    features: Array,
) -> None:
    """Compute each cosine and sine as a product of factors exp(iπcx), one from each axis."""
    # The sines of the last axis's products are needed only as features.
    sine_factor_count = table_width * (len(orders) if includes_sines else len(orders) - 1)
    for start in plain_range(0, len(lanes), len(factors)):
        row_count = min(len(factors), len(lanes) - start)
        _fill_factors(rows, start, row_count, scaling, orders, table_width, factors)
        for i in plain_range(0, row_count, 1):
            cosines = features[start + i, 0]
            cosines[0] = 1
            arrays = factors[i], cosines, sines
            for index in plain_range(0, len(instructions), 1):
                instruction = instructions[index]
                needs_sines = instruction.first_factor < sine_factor_count
                if instruction.vector_bytes == REGISTER_BYTES:
                    _rotate_terms(instruction, arrays, needs_sines, REGISTER_BYTES)
                elif instruction.vector_bytes == HALF_REGISTER_BYTES:
                    _rotate_terms(instruction, arrays, needs_sines, HALF_REGISTER_BYTES)
                else:
                    _rotate_terms(instruction, arrays, needs_sines, SCALAR_BYTES)
            if includes_sines:
                copy_entries(sines[1:], cosines[len(sines) :])


@inline
def _fill_factors(
    rows: Floats,
    start: int,
    row_count: int,
    scaling: Floats,
    orders: Ints,
    table_width: int,
    factors: Array,
) -> None:
    for axis in plain_range(0, len(orders), 1):
        first_column = axis * table_width + 1
        stop_column = first_column + 2 * orders[axis]
        for i in plain_range(0, row_count if stop_column > first_column else 0, 1):
            power = phasor = compute_exp_i_pi(scale_input(rows[start + i, axis], scaling, axis))
            for column in plain_range(first_column, stop_column, 2):
                factors[i, column] = power.real
                factors[i, column + 1] = power.imag
                power = multiply_complex(power, phasor)


@macro
def _rotate_terms(
    instruction: Any, arrays: tuple[Array, ...], needs_sines: bool, vector_bytes: int
) -> None:
    """Execute `instruction` on the terms cos + i sin, with complex factors."""
    factors, cosines, sines = arrays
    cosine = load_vector(cosines, instruction.source, vector_bytes)
    sine = load_vector(sines, instruction.source, vector_bytes)
    target = np.int64(instruction.target)
    stride = instruction.stride
    for column in plain_range(instruction.first_factor, instruction.stop_factor, 2):
        real = factors[column]
        imag = factors[column + 1]
        store_vector(cosines, target, multiply_add(cosine, real, multiply(sine, -imag)))
        if needs_sines:
            store_vector(sines, target, multiply_add(sine, real, multiply(cosine, imag)))
        target += stride
