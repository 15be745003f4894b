"""Random Markov chains and decision processes, as in Sun, Gomez, Ring and Schmidhuber (2011)."""

import math
from collections.abc import Sequence
from typing import Self, override

import numpy as np
from gymnasium import spaces
from pydantic import Field, model_validator

from rlwire.envs.builtin import KernelEnvironment
from rlwire.glue import limits
from rlwire.glue.arrays import Array, Bytes, Floats, Ints, RngStates
from rlwire.glue.errors import LimitError
from rlwire.glue.interfaces import SnapshotSupport, Timestep
from rlwire.glue.numerics.binding import BoundKernel, step_kernel
from rlwire.glue.numerics.compilation import kernel
from rlwire.glue.numerics.rng import create_rng_states, uniform
from rlwire.glue.options import Options
from rlwire.glue.task import FIRST, MID, Model, Task

_MAX_MODEL_BYTES = limits.MAX_MESSAGE_BYTES - limits.MIB
# For each value of a byte, a 64-bit word whose eight bytes are its bits.
_UNPACKED_BYTES = np.unpackbits(np.arange(256, dtype=np.uint8)).view(np.uint64)


class ChainOptions(Options):
    """The options of `random-chain`."""

    states: int = Field(500, ge=1, le=1_000_000, description="The number of states.")
    branching: int | None = Field(
        None,
        ge=1,
        description="The number of successors of each state and action. By default 5, or the "
        "number of states if that is less.",
    )
    discount: float = Field(0.99, ge=0, lt=1, description="The task's discount.")
    actions: int = Field(1, ge=1, le=4_096, description="1 is a Markov chain; more is an MDP.")
    features: int = Field(
        0,
        ge=0,
        le=1_000_000,
        description="The number of binary features in an observation. With 0, the observation is "
        "the state's index.",
    )
    density: float = Field(0.2, gt=0, le=1, description="The probability that a feature is 1.")
    chain_seed: int | None = Field(
        None,
        ge=0,
        le=limits.MAX_SEED,
        description="The seed of one chain for all runs. By default each run has its own chain.",
    )

    @model_validator(mode="after")
    def _check_branching(self) -> Self:
        if self.branching and self.branching > self.states:
            raise ValueError(
                f"branching={self.branching} needs at least that many states, but "
                f"states={self.states}"
            )
        return self


class RandomChain(KernelEnvironment[ChainOptions]):
    """A continuing random Markov chain or MDP, which provides its model.

    Each state and action has distinct random successors, whose probabilities are the intervals
    between uniform cut points in [0, 1]. A run's transitions and rewards do not depend on
    `features`, `density` or `discount`. The model may take up to 127 MiB.

    - Observation: the state's index, or its binary features.
    - Reward: fixed for each state and action, and drawn from N(0, 1).
    - Start: in any state, uniformly.
    """

    options_model = ChainOptions
    capabilities = frozenset()
    trusted = True
    snapshots = SnapshotSupport.ANY_STEP

    @override
    def set_up(self, dynamics_seeds: Sequence[int], exploring_starts: bool) -> None:
        state_count = self.settings.states
        action_count = self.settings.actions
        feature_count = self.settings.features
        branching = self.settings.branching or min(5, state_count)
        settings = self.settings = self.settings.model_copy(update={"branching": branching})
        has_own_dynamics = settings.chain_seed is None
        chain_seeds = dynamics_seeds if settings.chain_seed is None else [settings.chain_seed]
        chain_count = len(chain_seeds)
        packed_width = math.ceil(feature_count / 8)

        transition_bytes = 12 * state_count * action_count * (branching + 1)
        model_bytes = transition_bytes + state_count * (feature_count + 13)
        if model_bytes > _MAX_MODEL_BYTES:
            raise LimitError(
                f"this chain would take {limits.format_mib(model_bytes)}, but the limit is "
                f"{limits.format_mib(_MAX_MODEL_BYTES)}. Use fewer states, actions or features."
            )
        chain_bytes = transition_bytes + state_count * packed_width
        limits.check_memory(
            chain_count * chain_bytes, f"{chain_count:,} chains", "Use fewer lanes."
        )
        self.table_bytes = chain_bytes if has_own_dynamics else 0
        self.task = Task(
            spaces.MultiBinary(feature_count) if feature_count else spaces.Discrete(state_count),
            spaces.Discrete(action_count),
            discount=settings.discount,
            continuing=True,
            own_dynamics=has_own_dynamics,
            exploring_starts=True,
            has_model=True,
            stationary=True,
            observation_names=() if feature_count else ("state",),
        )

        self.states = self.arrays.zeros((), np.int32, within=(0, state_count - 1))
        self._next_states = np.zeros(self.lane_count, np.int32)
        table_shape = (chain_count, state_count, action_count)
        self._successors = np.zeros((*table_shape, branching), np.int32)
        self._cut_points = np.zeros((*table_shape, branching - 1))  # Unsorted.
        self._rewards = np.zeros(table_shape)
        self._packed_features = np.zeros((chain_count, state_count, packed_width), np.uint8)
        self._packed_observations = np.zeros((self.lane_count, packed_width), np.uint8)
        for chain, seed in enumerate(chain_seeds):
            self._generate_chain(chain, seed)

    def _generate_chain(self, chain: int, seed: int) -> None:
        def create_rng(stream: int) -> np.random.Generator:
            """Return a separate generator, so that `features` does not affect the other tables."""
            return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[stream]))

        state_count, _, branching = self._successors.shape[1:]
        _sample_without_replacement(
            create_rng_states([int(create_rng(0).integers(2**53))]),
            np.arange(state_count, dtype=np.int32),
            self._successors[chain].reshape(-1, branching),
        )
        create_rng(1).random(out=self._cut_points[chain])
        create_rng(2).standard_normal(out=self._rewards[chain])
        if self.settings.features:
            # Equivalent to `random(dtype=np.float32) < density`, without creating the floats.
            word_count = 4 * self._packed_features[chain].size
            samples = create_rng(3).bit_generator.random_raw(word_count).view(np.uint32)
            bits = samples < 2**8 * math.ceil(2**24 * np.float32(self.settings.density))
            self._packed_features[chain] = np.packbits(bits).reshape(state_count, -1)

    @override
    def bind_step(self, reset: Bytes, actions: Ints, timestep: Timestep) -> list[BoundKernel]:
        (observations,) = timestep.observations
        transition = _step_lanes.bind(
            reset,
            actions,
            self.states,
            self.rng_states,
            self._successors,
            self._cut_points,
            self._rewards,
            timestep.step_types,
            timestep.rewards,
            self._next_states if self.settings.features else observations,
        )
        if not self.settings.features:
            return [transition]
        unpacking = _unpack_features.bind(
            self._next_states, self._packed_features, self._packed_observations, observations
        )
        return [transition, unpacking]

    @override
    def model(self, lane: int) -> Model:
        chain = lane if self.task.own_dynamics else 0
        state_count, action_count, branching = self._successors.shape[1:]
        observations: Array = np.arange(state_count, dtype=np.int32)
        if feature_count := self.settings.features:
            bits = np.unpackbits(self._packed_features[chain], axis=1, count=feature_count)
            observations = bits.view(np.int8)
        cut_points = np.sort(self._cut_points[chain])
        return Model(
            state_count,
            action_count,
            (observations,),
            offsets=np.arange(0, self._successors[chain].size + 1, branching, dtype=np.int32),
            successors=self._successors[chain].flatten(),
            probabilities=np.diff(cut_points, prepend=0.0, append=1.0).ravel(),
            rewards=self._rewards[chain].flatten(),
            terminal=np.zeros(state_count, np.uint8),
            start=np.full(state_count, 1 / state_count),
        )


@kernel
def _sample_without_replacement(rng_states: RngStates, population: Ints, samples: Ints) -> None:
    """Fill each row of `samples` with distinct values, by a partial Fisher–Yates shuffle."""
    for row in range(len(samples)):
        for index in range(samples.shape[1]):
            swap_index = np.uint32(index + int(uniform(rng_states, 0) * (len(population) - index)))
            sample = population[swap_index]
            population[swap_index] = population[index]
            population[index] = sample
            samples[row, index] = sample


@step_kernel
def _step_lanes(
    lanes: Ints,
    reset: Bytes,
    actions: Ints,
    states: Ints,
    rng_states: RngStates,
    successors: Ints,
    cut_points: Floats,
    reward_table: Floats,
    step_types: Bytes,
    rewards: Floats,
    next_states: Ints,
) -> None:
    for i, lane in enumerate(lanes):
        sample = uniform(rng_states, lane)
        if reset[i]:
            states[lane] = int(sample * cut_points.shape[1])
            step_types[i] = FIRST
            rewards[i] = 0.0
        else:
            chain = min(lane, len(cut_points) - 1)
            state = states[lane]
            action = actions[i]
            branch = 0
            for cut_point in cut_points[chain, state, action]:
                branch += cut_point <= sample
            states[lane] = successors[chain, state, action, branch]
            step_types[i] = MID
            rewards[i] = reward_table[chain, state, action]
        next_states[i] = states[lane]


@step_kernel
def _unpack_features(
    lanes: Ints,
    states: Ints,
    packed_features: Bytes,
    packed_observations: Bytes,
    observations: Array,
) -> None:
    """Write each state's features. They are stored as bits, so that many chains fit in cache."""
    for i, lane in enumerate(lanes):  # A separate loop lets the lanes' cache misses overlap.
        packed = packed_features[min(lane, len(packed_features) - 1), states[i]]
        for j in range(len(packed)):
            packed_observations[i, j] = packed[j]
    full_byte_count = observations.shape[1] // 8
    for i in range(len(lanes)):
        words = observations[i, : 8 * full_byte_count].view(np.uint64)
        for j in range(full_byte_count):
            words[j] = _UNPACKED_BYTES[packed_observations[i, j]]
        for j in range(8 * full_byte_count, observations.shape[1]):
            observations[i, j] = packed_observations[i, full_byte_count] >> (7 - j % 8) & 1
