"""Translates a plan of products into vector instructions, and executes them.

An instruction loads one vector of terms from `source`. For each column of the flattened table of
factors from `first_factor` to `stop_factor`, it stores the products at `target`, and then advances
`target` by `stride`. Deciding all this in advance leaves the kernels only two loops.
"""

import math
from typing import Any

import numpy as np

from rlwire.agents.bases.products import AXIS, DEGREE, LENGTH, SOURCE, TARGET, merge_rows
from rlwire.glue.arrays import Array, Ints
from rlwire.glue.numerics.compilation import inline, macro
from rlwire.glue.numerics.lane_arrays import make_record_dtype
from rlwire.glue.numerics.vectors import (
    HALF_REGISTER_BYTES,
    REGISTER_BYTES,
    SCALAR_BYTES,
    load_vector,
    multiply,
    plain_range,
    select_by_magnitude,
    store_vector,
)

INSTRUCTION = make_record_dtype(
    vector_bytes="u4", source="u4", target="u4", stride="u4", first_factor="u4", stop_factor="u4"
)
# Smaller features are set to zero, since their products would be subnormal, which is slow.
_MIN_FLOAT32_FEATURE = math.cbrt(np.finfo(np.float32).tiny)
_MIN_FLOAT64_FEATURE = math.cbrt(np.finfo(np.float64).tiny)


def plan_instructions(
    segments: Ints, dtype: np.dtype[Any], table_width: int, columns_per_degree: int = 1
) -> Array:
    """Return the INSTRUCTION records that compute `segments`.

    Args:
        segments: The plan.
        dtype: The type of the products.
        table_width: The number of columns for each axis in the table of factors.
        columns_per_degree: The number of columns of each factor. Degree 1 starts in column 1.
    """
    merged = _merge_degrees(segments)
    axes, degrees, sources, targets, lengths, degree_counts = merged.T.astype(np.int64)
    vector_bytes = np.select(
        [lengths * dtype.itemsize >= size for size in (REGISTER_BYTES, HALF_REGISTER_BYTES)],
        [REGISTER_BYTES, HALF_REGISTER_BYTES],
        SCALAR_BYTES,
    )
    vector_lengths = np.maximum(vector_bytes // dtype.itemsize, 1)
    # The remainder is one more vector, which overlaps the previous one. That would read a product
    # in place of its source if they have the same index, so the remainder is then scalar.
    whole_counts, remainders = np.divmod(lengths, vector_lengths)
    is_in_place = sources == targets
    counts = whole_counts + np.where(is_in_place, remainders, remainders > 0)
    owners = np.repeat(np.arange(len(merged)), counts)  # The segment of each instruction.
    ranks = np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
    is_scalar_remainder = is_in_place[owners] & (ranks >= whole_counts[owners])
    offsets = np.where(
        is_scalar_remainder,
        (lengths - counts)[owners] + ranks,
        np.minimum(ranks * vector_lengths[owners], (lengths - vector_lengths)[owners]),
    )
    first_factors = axes * table_width + 1 + columns_per_degree * (degrees - 1)
    instructions = np.zeros(len(owners), INSTRUCTION)
    instructions["vector_bytes"] = np.where(is_scalar_remainder, SCALAR_BYTES, vector_bytes[owners])
    instructions["source"] = sources[owners] + offsets
    instructions["target"] = targets[owners] + offsets
    instructions["stride"] = lengths[owners]
    instructions["first_factor"] = first_factors[owners]
    instructions["stop_factor"] = (first_factors + columns_per_degree * degree_counts)[owners]
    return instructions


def _merge_degrees(segments: Ints) -> Ints:
    """Merge the segments that multiply the same terms by consecutive factors, and count those."""
    segments = segments[np.lexsort(segments[:, [DEGREE, LENGTH, SOURCE, AXIS]].T)]
    expected = segments[:-1].copy()
    expected[:, DEGREE] += 1
    expected[:, TARGET] += expected[:, LENGTH]
    return merge_rows(segments, (segments[1:] == expected).all(axis=1))


@inline
def multiply_factors(instructions: Array, factors: Array, products: Array) -> None:
    """Execute `instructions` over a flat table of real `factors`. The caller sets product 0."""
    for index in plain_range(0, len(instructions), 1):
        instruction = instructions[index]
        if instruction.vector_bytes == REGISTER_BYTES:
            _multiply_terms(instruction, factors, products, REGISTER_BYTES)
        elif instruction.vector_bytes == HALF_REGISTER_BYTES:
            _multiply_terms(instruction, factors, products, HALF_REGISTER_BYTES)
        else:
            _multiply_terms(instruction, factors, products, SCALAR_BYTES)


@macro
def _multiply_terms(instruction: Any, factors: Array, products: Array, vector_bytes: int) -> None:
    threshold = _MIN_FLOAT32_FEATURE if products.itemsize == 4 else _MIN_FLOAT64_FEATURE
    terms = load_vector(products, instruction.source, vector_bytes)
    target = np.int64(instruction.target)
    stride = instruction.stride
    for column in plain_range(instruction.first_factor, instruction.stop_factor, 1):
        values = multiply(terms, factors[column])
        store_vector(products, target, select_by_magnitude(values, values, threshold, 0))
        target += stride
