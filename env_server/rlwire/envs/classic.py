"""The base class of mountain car and acrobot: a bounded state, three actions and a reward of −1."""

from collections.abc import Sequence
from typing import ClassVar, Literal, override

import numpy as np
from gymnasium import spaces
from pydantic import Field

from rlwire.envs.builtin import KernelEnvironment
from rlwire.glue.arrays import Bytes, Floats, Ints, RngStates
from rlwire.glue.interfaces import SnapshotSupport, Timestep
from rlwire.glue.numerics.binding import BoundKernel, StepKernel
from rlwire.glue.numerics.compilation import inline
from rlwire.glue.numerics.rng import uniform
from rlwire.glue.numerics.vectors import plain_range
from rlwire.glue.options import Options
from rlwire.glue.task import Task

STEP_LIMIT = 5_000


class ClassicOptions(Options):
    """The options of `mountain-car` and `acrobot`."""

    start: Literal["random", "rest", "uniform"] = Field(
        "random",
        description="Where episodes start: near rest, as in Gymnasium; at rest; or anywhere.",
    )


class ClassicEnvironment(KernelEnvironment[ClassicOptions]):
    """A classic control problem whose observation is its state.

    Attributes:
        bounds: The lower and upper bounds of the state, shaped (2, axes).
        start_bounds: The bounds of the initial state, for each value of the option `start`.
        step_kernel: Steps the given lanes, and writes their timestep.
    """

    options_model = ClassicOptions
    trusted = True
    snapshots = SnapshotSupport.ANY_STEP
    bounds: ClassVar[Floats]
    start_bounds: ClassVar[dict[str, Floats]]
    observation_names: ClassVar[tuple[str, ...]]
    action_names: ClassVar[tuple[str, ...]]
    step_kernel: ClassVar[StepKernel[...]]

    @override
    def set_up(self, dynamics_seeds: Sequence[int], exploring_starts: bool) -> None:
        low, high = self.bounds
        self.task = Task(
            spaces.Box(low, high, dtype=np.float64),
            spaces.Discrete(3),
            min_reward=-1.0,
            max_reward=-1.0,
            step_limit=STEP_LIMIT,
            exploring_starts=True,
            stationary=True,
            observation_names=self.observation_names,
            action_names=self.action_names,
        )
        self.states = self.arrays.zeros(low.shape, within=(low, high))
        start = "uniform" if exploring_starts else self.settings.start
        self._start_bounds = self.start_bounds[start]

    @override
    def bind_step(self, reset: Bytes, actions: Ints, timestep: Timestep) -> list[BoundKernel]:
        kernel = self.step_kernel.bind(
            reset,
            actions,
            self.states,
            self.rng_states,
            self._start_bounds,
            timestep.step_types,
            timestep.rewards,
            timestep.observations[0],
        )
        return [kernel]


@inline
def sample_start_state(states: Floats, rng_states: RngStates, lane: int, bounds: Floats) -> None:
    """Set `states[lane]` to a uniform sample from `bounds`, which is shaped (2, axes)."""
    for axis in plain_range(0, bounds.shape[1], 1):
        low = bounds[0, axis]
        high = bounds[1, axis]
        states[lane, axis] = low + uniform(rng_states, lane) * (high - low)
