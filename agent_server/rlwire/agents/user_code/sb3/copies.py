"""The `VecEnv` through which a Stable-Baselines3 algorithm steps several copies."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv

from rlwire.agents.user_code.sb3.model import SpaceAdapter
from rlwire.agents.user_code.sb3.snapshots import RolloutRecorder
from rlwire.agents.user_code.script_copies import ScriptCopies


class CopiesVecEnv(DummyVecEnv):  # type: ignore[misc]
    """Steps all of `copies` at once, and then batches the results that `recorders` return.

    Args:
        copies: The copies.
        recorders: For each member of `copies`, the recorder that wraps it.
        adapter: Converts the model's actions.
    """

    def __init__(
        self, copies: ScriptCopies, recorders: Sequence[RolloutRecorder], adapter: SpaceAdapter
    ) -> None:
        super().__init__([lambda recorder=recorder: recorder for recorder in recorders])
        # As in `SubprocVecEnv`. With float32, a bootstrapped reward would be rounded twice.
        self.buf_rews = np.zeros(len(recorders), np.float64)
        self._copies = copies
        self._recorders = recorders
        self._adapter = adapter

    def reset(self) -> Any:
        """Return the first observations."""
        if not self._recorders[0].is_replaying:
            self._copies.reset()
        return super().reset()

    def step_async(self, actions: Any) -> None:
        """Step the copies, unless the recorders hold this step's results."""
        super().step_async(actions)
        if not self._recorders[0].is_replaying:
            for recorder, action in zip(self._recorders, actions, strict=True):
                recorder.last_action = action
            self._copies.step([self._adapter.convert_action(action) for action in actions])
