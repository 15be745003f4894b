"""Names for the arrays that pass between agents and environments. All are lane-first."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float64]
Ints = NDArray[np.int32]
Bytes = NDArray[np.uint8]
RngStates = NDArray[np.uint64]

# Observations or actions: one contiguous array for each leaf of their space.
Batch = tuple[Array, ...]


def select(batch: Batch, index: Array | slice) -> Batch:
    """Return the lanes of `batch` at `index`."""
    return tuple(leaf[index] for leaf in batch)


def assign(batch: Batch, index: Array | slice, values: Batch) -> None:
    """Write `values` into the lanes of `batch` at `index`."""
    for leaf, leaf_values in zip(batch, values, strict=True):
        leaf[index] = leaf_values


def concatenate(batches: list[Batch]) -> Batch:
    """Return a new batch with the lanes of all `batches`."""
    if len(batches) == 1:  # A plain copy is faster, which matters in a cheap step.
        return tuple([leaf.copy() for leaf in batches[0]])
    return tuple(np.concatenate(leaves) for leaves in zip(*batches, strict=True))
