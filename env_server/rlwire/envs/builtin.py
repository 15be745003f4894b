"""The base class and the factory of the built-in environments."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, override

import numpy as np

from rlwire.envs.registry import ENVIRONMENTS
from rlwire.glue.arrays import Batch, Bytes, Ints, select
from rlwire.glue.builtin import BuiltinFactory
from rlwire.glue.interfaces import Capability, Environment, EnvironmentFactory, Footprint, Timestep
from rlwire.glue.loop.compiled import CompilableEnvironment, allocate_timestep
from rlwire.glue.numerics.binding import KernelSequence
from rlwire.glue.numerics.lane_arrays import LaneArrays
from rlwire.glue.numerics.rng import create_rng_states
from rlwire.glue.options import Options, OptionTexts, parse_options, validate

_TABLE_BYTES_PER_STEP = 1_024  # Approximately how much of a lane's tables one step reads.


class BuiltinEnvironment[Settings: Options](Environment):
    """A subclass sets `task` in `set_up`, and its `step` fills the arrays that `reply` returns.

    A subclass that keeps all of a lane's state in `arrays` may set `snapshots` to `ANY_STEP`.
    """

    options_model: type[Settings]
    has_masks = False  # Whether the arrays that `reply` returns include `masks`.
    table_bytes = 0  # The size of each lane's constant tables, of which a step reads one row.
    capabilities: ClassVar[frozenset[Capability]] = frozenset({Capability.FRAME})

    def __init__(
        self,
        settings: Settings,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int] = (),
        exploring_starts: bool = False,
    ) -> None:
        self.settings = settings
        self.lane_count = len(seeds)
        self.arrays = LaneArrays(self.lane_count)
        self.rng_states = self.arrays.register(create_rng_states(seeds))
        self.set_up(dynamics_seeds or seeds, exploring_starts)
        self.options = self.settings.format_values()
        state_bytes = 2 * self.task.observations.lane_bytes + self.arrays.lane_bytes + 16
        self.footprint = Footprint(
            lane_bytes=state_bytes + self.table_bytes,
            step_bytes=state_bytes + min(self.table_bytes, _TABLE_BYTES_PER_STEP),
        )
        self._buffers = allocate_timestep(self.task, self.lane_count, self.has_masks)
        self._reply = self._buffers
        self._reply_size = self.lane_count

    @abstractmethod
    def set_up(self, dynamics_seeds: Sequence[int], exploring_starts: bool) -> None:
        """Set `task`, and allocate the state of `lane_count` lanes from `settings`.

        Args:
            dynamics_seeds: For each lane, the seed of randomly generated dynamics.
            exploring_starts: Whether episodes must start anywhere in the state space.
        """

    def reply(self, size: int) -> Timestep:
        """Return the output arrays for a step of `size` lanes. Every step reuses their memory."""
        if size != self._reply_size:
            self._reply = Timestep(
                self._buffers.step_types[:size],
                self._buffers.rewards[:size],
                select(self._buffers.observations, slice(size)),
                masks=None if self._buffers.masks is None else self._buffers.masks[:size],
            )
            self._reply_size = size
        return self._reply

    @override
    def snapshot(self, lane: int) -> bytes:
        return self.arrays.snapshot(lane)

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        self.arrays.restore(lane, snapshot)


class KernelEnvironment[Settings: Options](BuiltinEnvironment[Settings], CompilableEnvironment):
    """A subclass implements `bind_step` in place of `step`, and can run in the compiled loop."""

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        size = len(lanes)
        stages, reset_buffer, action_buffer = self._buffered_step
        reset_buffer[:size] = reset
        action_buffer[:size] = actions[0]
        stages.run(lanes)
        return self.reply(size)

    @cached_property
    def _buffered_step(self) -> tuple[KernelSequence, Bytes, Ints]:
        """The stages of `step`, and the buffers of its arguments `reset` and `actions`."""
        reset = np.zeros(self.lane_count, np.uint8)
        actions = np.zeros(self.lane_count, np.int32)
        return KernelSequence(self.bind_step(reset, actions, self._buffers)), reset, actions


class BuiltinEnvironmentFactory(BuiltinFactory, EnvironmentFactory):
    """Opens sessions of the environment that `ENVIRONMENTS` has under a name."""

    registry = ENVIRONMENTS

    @override
    def check_options(self, options: OptionTexts) -> None:
        validate(self.session_class.options_model, parse_options(options), self.name)

    @override
    def open(
        self,
        options: OptionTexts,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int],
        exploring_starts: bool = False,
    ) -> Environment:
        settings = validate(self.session_class.options_model, parse_options(options), self.name)
        environment: Environment = self.session_class(
            settings, seeds, dynamics_seeds, exploring_starts
        )
        return environment
