"""Converts a dataset to the sequence of timesteps that a learner would have seen online."""

from typing import Any, NamedTuple

import numpy as np

from rlwire.agents.bases.basis import Basis
from rlwire.glue.arrays import Array, Batch, Bytes, Floats, select
from rlwire.glue.errors import OptionError
from rlwire.glue.task import FIRST, MID, Transitions


class DatasetTimesteps(NamedTuple):
    """A row for the start of each episode, and one for each transition."""

    step_types: Bytes
    rewards: Floats
    observations: Batch
    source_rows: Array  # For each transition, the row in which its action was taken.


def convert_to_timesteps(dataset: Transitions) -> DatasetTimesteps:
    """Return the timesteps of `dataset`, whose episodes are consecutive."""
    starts_episode = np.append(True, dataset.step_types[:-1] != MID)
    target_rows = np.arange(len(starts_episode)) + np.cumsum(starts_episode)
    source_rows = target_rows - 1
    row_count = target_rows[-1] + 1
    step_types = np.full(row_count, FIRST, np.uint8)
    step_types[target_rows] = dataset.step_types
    rewards = np.zeros(row_count)
    rewards[target_rows] = dataset.rewards
    observations = []
    for sources, targets in zip(dataset.observations, dataset.next_observations, strict=True):
        leaf = np.empty((row_count, *sources.shape[1:]), sources.dtype)
        leaf[source_rows] = sources
        leaf[target_rows] = targets
        observations.append(leaf)
    return DatasetTimesteps(step_types, rewards, tuple(observations), source_rows)


def observe_dataset(basis: Basis[Any], lane: int, timesteps: DatasetTimesteps) -> None:
    """Adapt `basis` to `timesteps`, shuffled because it weights its first observations most."""
    order = np.random.default_rng(0).permutation(len(timesteps.rewards))
    basis.observe(np.full(len(order), lane, np.int32), select(timesteps.observations, order))


def check_capacity(agent_name: str, option_name: str, actual: int, required: int) -> None:
    """Raise `OptionError` if a dataset needs `option_name` to be larger than `actual`."""
    if actual < required:
        raise OptionError(
            f"{agent_name} has {option_name}={actual}, but the whole dataset needs at least "
            f"{required}. Raise {option_name}, or leave it unset."
        )
