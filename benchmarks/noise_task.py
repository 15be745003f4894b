"""A cheap environment with configurable spaces. As a program, it is rlwire with it registered."""

from collections.abc import Sequence
from typing import override

import numpy as np
from gymnasium import spaces

from rlwire.cli import main
from rlwire.envs.builtin import BuiltinEnvironment
from rlwire.envs.registry import ENVIRONMENTS
from rlwire.glue.arrays import Batch, Bytes, Ints
from rlwire.glue.interfaces import Timestep
from rlwire.glue.options import Options
from rlwire.glue.task import MID, Task


class NoiseOptions(Options):
    """The sizes of the spaces. If `image` is set, an observation is 84 × 84 bytes."""

    axes: int = 6
    actions: int = 3
    image: bool = False


class Noise(BuiltinEnvironment[NoiseOptions]):
    """Returns random observations that do not depend on the actions."""

    options_model = NoiseOptions

    @override
    def set_up(self, dynamics_seeds: Sequence[int], exploring_starts: bool) -> None:
        settings = self.settings
        shape = (84, 84) if settings.image else (settings.axes,)
        dtype = np.uint8 if settings.image else np.float64
        observation_space = spaces.Box(0, 255, shape, dtype)
        action_space = spaces.Discrete(settings.actions)
        self.task = Task(observation_space, action_space, 0.9, -1, -1, step_limit=200)
        samples = np.random.default_rng(0).uniform(0, 255, (self.lane_count + 64, *shape))
        self._samples = samples.astype(dtype)
        self._step_count = 0

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        self._step_count += 1
        timestep = self.reply(len(lanes))
        timestep.step_types[:] = MID - reset
        timestep.rewards[:] = reset - 1.0
        timestep.observations[0][:] = self._samples[self._step_count % 64 :][: len(lanes)]
        return timestep


ENVIRONMENTS._import_paths = {**ENVIRONMENTS._import_paths, "noise": "noise_task:Noise"}

if __name__ == "__main__":
    main()
