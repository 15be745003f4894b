"""The description of an environment that an agent receives: its spaces, model and samples."""

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from rlwire.glue.arrays import Array, Batch, Bytes, Floats, Ints, concatenate, select
from rlwire.glue.spaces import Layout, Space


class StepType(enum.IntEnum):
    """The position of a timestep in its episode. Values of TERMINATED or more end the episode."""

    FIRST = 1
    MID = 2
    TERMINATED = 3
    TRUNCATED = 4


# Plain integers, which NumPy and Numba handle faster than enum members.
FIRST, MID, TERMINATED, TRUNCATED = map(int, StepType)

MASK_KEY = "action_mask"
_SCALAR_BYTES_PER_TRANSITION = 13  # The lane, the reward and the step type.


@dataclass(frozen=True)
class Task:
    """The problem that an environment poses. `task.proto` documents each field."""

    observation_space: Space
    action_space: Space
    discount: float = 1.0
    min_reward: float = -math.inf
    max_reward: float = math.inf
    step_limit: int = 0
    continuing: bool = False
    own_dynamics: bool = False
    exploring_starts: bool = False
    has_model: bool = False
    notes: Mapping[str, str] = field(default_factory=dict)
    stationary: bool = False  # Whether no state persists between episodes.
    observation_names: tuple[str, ...] = ()  # One per number in an observation, or empty.
    action_names: tuple[str, ...] = ()  # One per Discrete action, or empty.
    own_step_limit: int = 0  # The step at which the environment itself truncates episodes.
    dataset_timesteps: int = 0  # The transitions plus the episodes that `learn_offline` receives.
    normalizes_observations: bool = False  # By statistics that `set_normalization` can replace.
    # In a game, each player's task. It is empty if the game generates its players as it runs.
    players: Mapping[str, Task] | None = None

    @property
    def is_game(self) -> bool:
        """Whether the environment has players, and is stepped with `step_players`."""
        return self.players is not None

    @cached_property
    def observations(self) -> Layout:
        """The array layout of `observation_space`."""
        return Layout(self.observation_space)

    @cached_property
    def actions(self) -> Layout:
        """The array layout of `action_space`."""
        return Layout(self.action_space)

    @property
    def transition_bytes(self) -> int:
        """The size of one row of `Transitions`."""
        array_bytes = 2 * self.observations.lane_bytes + self.actions.lane_bytes
        return array_bytes + _SCALAR_BYTES_PER_TRANSITION

    @cached_property
    def mask_leaf(self) -> int | None:
        """The leaf index of the `action_mask` entry of a Dict observation, or None."""
        paths = [leaf.path for leaf in self.observations.leaves]
        return paths.index((MASK_KEY,)) if (MASK_KEY,) in paths else None


@dataclass(frozen=True)
class Model:
    """The transition model of a finite task. Row `s * actions + a` is for action a in state s.

    `offsets`, `successors` and `probabilities` are the arrays of a CSR matrix.
    """

    states: int
    actions: int
    observations: Batch
    offsets: Ints
    successors: Ints
    probabilities: Floats
    rewards: Floats
    terminal: Bytes
    start: Floats


@dataclass(frozen=True)
class Walks:
    """A request for `count` random walks, each of one episode truncated after `steps` steps."""

    count: int
    steps: int
    exploring_starts: bool = False
    hold: float = 1.0  # The mean number of steps for which an action is repeated.


@dataclass(frozen=True)
class Transitions:
    """Recorded steps, in chronological order within each lane, walk or run."""

    lanes: Ints
    observations: Batch
    actions: Batch
    rewards: Floats
    next_observations: Batch
    step_types: Bytes

    def count_timesteps(self) -> int:
        """Return the number of transitions plus that of episodes, which must be consecutive."""
        return len(self.step_types) + int(np.count_nonzero(self.step_types[:-1] != MID)) + 1

    def select_rows(self, rows: Array | slice) -> Transitions:
        """Return the transitions at `rows`."""
        return Transitions(
            self.lanes[rows],
            select(self.observations, rows),
            select(self.actions, rows),
            self.rewards[rows],
            select(self.next_observations, rows),
            self.step_types[rows],
        )

    def set_read_only(self) -> None:
        """Prevent writes to the arrays, so that several runs can share them."""
        for value in vars(self).values():
            for array in value if isinstance(value, tuple) else (value,):
                array.flags.writeable = False


def concatenate_transitions(chunks: Sequence[Transitions]) -> Transitions:
    """Return new arrays with the rows of all `chunks`, in order."""
    return Transitions(
        np.concatenate([chunk.lanes for chunk in chunks]),
        concatenate([chunk.observations for chunk in chunks]),
        concatenate([chunk.actions for chunk in chunks]),
        np.concatenate([chunk.rewards for chunk in chunks]),
        concatenate([chunk.next_observations for chunk in chunks]),
        np.concatenate([chunk.step_types for chunk in chunks]),
    )
