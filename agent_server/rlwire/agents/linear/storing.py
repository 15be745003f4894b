"""A stage of a step that copies part of the timestep into a learner's memory."""

import numpy as np

from rlwire.glue.arrays import Array, Bytes, Ints
from rlwire.glue.numerics.binding import BoundKernel, create_python_stage, step_kernel


def bind_store(source: Array, target: Array, indices: Array) -> BoundKernel:
    """Return a stage that copies the stepped lanes' entries of `source` to `target[indices]`."""
    if not source.dtype.hasobject:
        source, target = (leaf.reshape(len(leaf), -1).view(np.uint8) for leaf in (source, target))
        return _store_entries.bind(source, target, indices)

    def store_texts(lanes: Ints) -> None:
        target[indices[: len(lanes)]] = source[: len(lanes)]

    return create_python_stage(store_texts)


@step_kernel
def _store_entries(lanes: Ints, source: Bytes, target: Bytes, indices: Array) -> None:
    for i in range(len(lanes)):
        for j in range(source.shape[1]):
            target[indices[i], j] = source[i, j]
