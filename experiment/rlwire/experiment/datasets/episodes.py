"""Assembles a `Dataset` from sequences of steps, whichever format they were stored in."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlwire.glue.arrays import Array, Batch
from rlwire.glue.datasets import Dataset
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.limits import check_memory
from rlwire.glue.spaces import Leaf
from rlwire.glue.task import MID, TERMINATED, TRUNCATED, Task, Transitions, concatenate_transitions


def stack_leaf(leaf: Leaf, values: Any) -> Array:
    """Convert a column of Gymnasium's values to the array of `leaf`, as `Leaf.stack` does."""
    return leaf.stack(list(map(str, values)) if leaf.dtype.hasobject else values)


def create_transitions(
    observations: Batch,
    actions: Batch,
    rewards: Array,
    next_observations: Batch,
    terminated: Array,
    truncated: Array,
) -> Transitions:
    """Return the steps as whole episodes.

    An episode is truncated at the last step, and wherever the next step does not continue it.

    Raises:
        ValueError: If the arrays differ in length.
    """
    arrays = (*observations, *actions, rewards, *next_observations, terminated, truncated)
    if len(lengths := {len(array) for array in arrays}) > 1:
        raise ValueError(f"its columns have the lengths {sorted(lengths)}, expected one length")
    is_truncated = np.array(truncated, bool)
    is_truncated[-1] = True
    for sources, targets in zip(observations, next_observations, strict=True):
        is_truncated[:-1] |= (sources[1:] != targets[:-1]).any(tuple(range(1, sources.ndim)))
    step_types = np.select(
        [np.asarray(terminated, bool), is_truncated], [TERMINATED, TRUNCATED], MID
    )
    return Transitions(
        np.zeros(len(rewards), np.int32),
        observations,
        actions,
        np.array(rewards, float).reshape(len(step_types)),
        next_observations,
        step_types.astype(np.uint8),
    )


def assemble_dataset(name: str, task: Task, chunks: Iterable[Transitions]) -> Dataset:
    """Concatenate and validate `chunks`, each of which is a result of `create_transitions`."""
    from rlwire.glue.validation.checks import check_transitions  # It imports Numba.

    stored_chunks: list[Transitions] = []
    byte_count = 0
    for chunk in chunks:
        byte_count += len(chunk.rewards) * task.transition_bytes
        check_memory(byte_count, f"the start of the dataset {name}", "Use fewer transitions.")
        stored_chunks.append(chunk)
    if not stored_chunks:
        raise OptionError(f"the dataset {name} has 0 transitions, expected at least 1.")
    transitions = concatenate_transitions(stored_chunks)
    ends_episode = transitions.step_types != MID
    episode_indices = (np.cumsum(ends_episode) - ends_episode).astype(np.int32)
    transitions = replace(transitions, lanes=episode_indices)
    try:
        check_transitions(transitions, task, f"the dataset {name}", "transitions")
    except ProtocolError as error:
        raise OptionError(str(error)) from None
    return Dataset(name, task, transitions)


def compute_digest(dataset: Dataset) -> str:
    """Return a digest of the transitions of `dataset`."""
    digest = hashlib.sha256()
    for value in vars(dataset.transitions).values():
        arrays: Sequence[Array] = value if isinstance(value, tuple) else (value,)
        for array in arrays:
            digest.update(ascii(array.tolist()).encode() if array.dtype.hasobject else array.data)
    return digest.hexdigest()[:16]
