"""Exposes any environment that `--env` accepts as a `gymnasium.Env`."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from rlwire.glue.interfaces import Timestep
from rlwire.gym.lanes import RENDER_FPS, ClientArguments, EnvironmentLanes


class RemoteEnv(gymnasium.Env[Any, Any]):
    """A Gymnasium environment whose task runs in a server, another program or this process.

    Further keywords are `spawn`, `transport`, `timeout`, `wait`, `token_file`, `tls_ca` and
    `insecure`, as for `run`. Any other is an option of the environment.

    Args:
        env: An environment spec, as for `--env`: an address, a built-in name and so on.
        render_mode: None or "rgb_array".
        max_steps: The episode length at which to truncate. The default is the task's limit, and 0
            removes it. A served Gymnasium task also applies its own limit.
        dynamics_seed: The seed of the dynamics of a task such as `random-chain`, or of
            FrozenLake's random map. `reset` does not change it.
        env_options: Options of the environment, for names that conflict with these parameters.

    Examples:
        >>> with RemoteEnv("127.0.0.1:5001") as env:  # doctest: +SKIP
        ...     observation, info = env.reset(seed=0)
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": RENDER_FPS}

    def __init__(
        self,
        env: str | Callable[..., Any],
        *,
        render_mode: str | None = None,
        max_steps: int | None = None,
        dynamics_seed: int = 0,
        env_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        arguments = ClientArguments(
            client_name=type(self).__name__,
            env=env,
            render_mode=render_mode,
            max_steps=max_steps,
            dynamics_seed=dynamics_seed,
            env_options=env_options,
            keywords=keywords,
        )
        self._environment = EnvironmentLanes(arguments)
        self.task = self._environment.task
        self.observation_space = self.task.observation_space
        self.action_space = self.task.action_space
        self.metadata = self._environment.metadata
        self.render_mode = render_mode
        self._lanes = np.zeros(1, np.int32)
        # The `reset` argument of the session's `step`, to take an action and to start an episode.
        self._step_flags = np.zeros(1, np.uint8)
        self._reset_flags = np.ones(1, np.uint8)
        self._has_been_reset = False
        self._in_episode = False

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode, and return its first observation and its info.

        A `seed` opens a new session, which constructs the environment again. `options` are passed
        to its `reset`, and must be plain data if it runs in another process.
        """
        super().reset(seed=seed)
        self._has_been_reset = self._in_episode = False
        if seed is not None:
            self._environment.reseed([seed])
        self._environment.set_reset_options(self._lanes, options)
        actions = self.task.actions.zeros(1)
        timestep, _, _ = self._environment.step(self._lanes, self._reset_flags, actions)
        self._has_been_reset = self._in_episode = True
        return self.task.observations.unstack(timestep.observations)[0], _get_info(timestep)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take `action`, and return the observation, reward, terminated, truncated and info."""
        if not self._in_episode:
            raise gymnasium.error.ResetNeeded("no episode is in progress. Call reset() first.")
        actions = self.task.actions.stack([action], "the action")
        timestep, terminations, truncations = self._environment.step(
            self._lanes, self._step_flags, actions
        )
        terminated = terminations.item()
        truncated = truncations.item()
        self._in_episode = not (terminated or truncated)
        observation = self.task.observations.unstack(timestep.observations)[0]
        return observation, timestep.rewards.item(), terminated, truncated, _get_info(timestep)

    def render(self) -> Any:
        """Return a frame shaped (height, width, 3), or None without a `render_mode`."""
        if self.render_mode is None:
            return None
        if not self._has_been_reset:
            raise gymnasium.error.ResetNeeded("there is no state to render. Call reset() first.")
        return self._environment.session.frame(0)

    def message(self, text: str) -> str:
        """Send the environment a free-text message, as in RL-Glue, and return its reply."""
        return self._environment.send_message(0, text)

    def close(self) -> None:
        """End the session, and any process that was started for it."""
        self._environment.close()


def _get_info(timestep: Timestep) -> dict[str, Any]:
    return dict(timestep.info[0]) if timestep.info else {}
