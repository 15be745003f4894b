"""Transitions from which agents learn offline, and the names of their columns."""

from dataclasses import dataclass, replace

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Array, Batch
from rlwire.glue.errors import OptionError
from rlwire.glue.space_comparison import describe_task_difference
from rlwire.glue.spaces import Layout, Leaf
from rlwire.glue.task import MID, TERMINATED, TRUNCATED, Task, Transitions


@dataclass(frozen=True)
class Dataset:
    """Consecutive episodes, each of which ends with TERMINATED or TRUNCATED.

    Attributes:
        name: Its source, for error messages.
        task: The spaces in which it was recorded. The other fields are unused.
        transitions: The steps, in the layouts of `task`.
    """

    name: str
    task: Task
    transitions: Transitions

    @property
    def episode_count(self) -> int:
        """The number of episodes."""
        return int(np.count_nonzero(self.transitions.step_types != MID))

    def create_agent_task(self, task: Task) -> Task:
        """Return `task` as it is given to an agent that will learn from this dataset.

        Raises:
            OptionError: If the dataset was recorded in other spaces than those of `task`.
        """
        if difference := describe_task_difference(self.task, task):
            raise OptionError(f"the dataset {self.name} does not fit the task: {difference}.")
        return replace(task, dataset_timesteps=self.transitions.count_timesteps())

    def convert_transitions(self, task: Task) -> Transitions:
        """Return read-only transitions in the layouts of a `task` that the dataset fits."""
        transitions = self.transitions
        observation_layouts = self.task.observations, task.observations
        actions = _convert_batch(transitions.actions, self.task.actions, task.actions)
        converted = replace(
            transitions,
            observations=_convert_batch(transitions.observations, *observation_layouts),
            actions=tuple(map(_clip_to_bounds, task.actions.leaves, actions, strict=True)),
            next_observations=_convert_batch(transitions.next_observations, *observation_layouts),
        )
        converted.set_read_only()
        return converted


def convert_to_columns(task: Task, transitions: Transitions) -> dict[str, Array]:
    """Return new arrays of Gymnasium's values, with one for each leaf of the spaces."""
    return {
        **_convert_batch_to_columns(task.observations, transitions.observations, "observation"),
        **_convert_batch_to_columns(task.actions, transitions.actions, "action"),
        "reward": transitions.rewards.copy(),
        **_convert_batch_to_columns(
            task.observations, transitions.next_observations, "next_observation"
        ),
        "terminated": transitions.step_types == TERMINATED,
        "truncated": transitions.step_types == TRUNCATED,
    }


def format_column_name(prefix: str, leaf: Leaf) -> str:
    """Return a name such as `observation.arm`. It is ASCII, since a .npy header holds it."""
    return ".".join([prefix, *map(str, leaf.path)]).encode("ascii", "backslashreplace").decode()


def _convert_batch_to_columns(layout: Layout, batch: Batch, prefix: str) -> dict[str, Array]:
    return {
        format_column_name(prefix, leaf): (
            array.astype(f"U{leaf.space.max_length}")
            if isinstance(leaf.space, spaces.Text)
            else leaf.values(array)
        )
        for leaf, array in zip(layout.leaves, batch, strict=True)
    }


def _convert_batch(batch: Batch, source: Layout, target: Layout) -> Batch:
    array_by_path = {leaf.path: array for leaf, array in zip(source.leaves, batch, strict=True)}
    return tuple(array_by_path[leaf.path].astype(leaf.dtype, copy=False) for leaf in target.leaves)


def _clip_to_bounds(leaf: Leaf, actions: Array) -> Array:
    """A bound in one precision can be outside the same bound in another."""
    if isinstance(leaf.space, spaces.Box):
        return np.clip(actions, leaf.space.low, leaf.space.high)
    return actions
