"""Exposes any environment that `--env` accepts as a `gymnasium.vector.VectorEnv`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, override

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from rlwire.experiment.connections.owned import validate_integer
from rlwire.glue import limits
from rlwire.glue.arrays import Array, Batch, Floats, Ints, assign, concatenate, select
from rlwire.glue.errors import OptionError, ProtocolError, format_suggestion
from rlwire.glue.interfaces import Timestep
from rlwire.glue.spaces import Space
from rlwire.glue.user_code.values import copy_value
from rlwire.gym.lanes import ClientArguments, EnvironmentLanes


class RemoteVectorEnv(VectorEnv[Any, Any, Any]):
    """A Gymnasium vector environment. Other parameters are those of `RemoteEnv`.

    Args:
        env: An environment spec, as for `--env`.
        num_envs: The number of sub-environments.
        autoreset_mode: Any of Gymnasium's three modes. The default is next-step.
        num_sessions: The number of sessions among which the sub-environments are divided. A server
            steps sessions in parallel processes. The default is the server's core count for a
            user's environment, and for one of Gymnasium's on the local channel. Otherwise it is 1.

    Examples:
        >>> with RemoteVectorEnv("127.0.0.1:5001", num_envs=16) as envs:  # doctest: +SKIP
        ...     observations, infos = envs.reset(seed=0)
    """

    def __init__(
        self,
        env: str | Callable[..., Any],
        num_envs: int = 1,
        *,
        autoreset_mode: AutoresetMode | str = AutoresetMode.NEXT_STEP,
        num_sessions: int | None = None,
        render_mode: str | None = None,
        max_steps: int | None = None,
        dynamics_seed: int = 0,
        env_options: Mapping[str, Any] | None = None,
        **keywords: Any,
    ) -> None:
        self.num_envs = count = validate_integer(num_envs, "num_envs", 1, limits.MAX_LANES)
        try:
            self.autoreset_mode = AutoresetMode(autoreset_mode)
        except ValueError:
            suggestion = format_suggestion(
                str(autoreset_mode), [mode.value for mode in AutoresetMode]
            )
            raise OptionError(
                f"there is no autoreset_mode {autoreset_mode!r}. {suggestion}"
            ) from None
        arguments = ClientArguments(
            client_name=type(self).__name__,
            env=env,
            render_mode=render_mode,
            max_steps=max_steps,
            dynamics_seed=dynamics_seed,
            env_options=env_options,
            keywords=keywords,
            num_envs=count,
            num_sessions=num_sessions,
        )
        self._environment = EnvironmentLanes(arguments)
        self.task = task = self._environment.task
        self.single_observation_space = task.observation_space
        self.single_action_space = task.action_space
        self.observation_space = batch_space(task.observation_space, count)
        self.action_space = batch_space(task.action_space, count)
        self.metadata = self._environment.metadata | {"autoreset_mode": self.autoreset_mode}
        self.render_mode = render_mode
        self._lanes = np.arange(count, dtype=np.int32)
        self._ended = np.zeros(count, bool)
        # Every lane's observation, in one batch for each shard, which the next step may overwrite.
        self._observation_batches: list[Batch] | None = None

    def reset(
        self,
        *,
        seed: int | Sequence[int | None] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[Any, dict[str, Any]]:
        """Start episodes, and return the observations and the infos.

        As in `SyncVectorEnv`, an integer `seed` s expands to s, s + 1 and so on, and
        `options["reset_mask"]` selects the sub-environments to reset. Each receives the other
        `options`.
        """
        options = dict(options or {})
        mask = np.asarray(options.pop("reset_mask", np.ones(self.num_envs, bool)))
        if mask.dtype != bool or mask.shape != (self.num_envs,) or not mask.any():
            raise OptionError(
                f"reset_mask is {mask.tolist()!s:.80}, expected {self.num_envs} booleans, of which "
                "at least one is true."
            )
        seeds = self._expand_seed(seed)
        seeded = any(lane_seed is not None for lane_seed in seeds)
        if not mask.all() and (seeded or self._observation_batches is None):
            raise OptionError(
                "reset_mask must select every sub-environment in the first reset, and in any "
                "reset with a seed."
            )
        if seeded:
            super().reset(seed=seed if isinstance(seed, int) else None)
            self._observation_batches = None
            self._environment.reseed(seeds)
        lanes = self._lanes[mask]
        self._environment.set_reset_options(lanes, options)
        infos = zip(lanes, self._reset_lanes(lanes), strict=True)
        return self._copy_observations(), self._merge_infos(infos)

    def step(self, actions: Any) -> tuple[Any, Floats, Array, Array, dict[str, Any]]:
        """Take an action in each sub-environment, and return the results as new arrays."""
        mode = self.autoreset_mode
        if self._observation_batches is None or (
            mode is AutoresetMode.DISABLED and self._ended.any()
        ):
            raise gymnasium.error.ResetNeeded(
                "a sub-environment has no episode in progress. Call reset()."
            )
        reset = self._ended.view(np.uint8)
        batch = self._stack_actions(actions)
        timestep, terminated, truncated = self._environment.step(self._lanes, reset, batch)
        rewards = timestep.rewards.copy()
        self._ended = terminated | truncated
        shards = self._environment.shards
        self._observation_batches = shards.shard_observations if shards else [timestep.observations]
        if mode is AutoresetMode.SAME_STEP and self._ended.any():
            info = self._reset_ended_lanes(timestep)
            return self._copy_observations(), rewards, terminated, truncated, info
        info = self._merge_infos(enumerate(timestep.info)) if any(timestep.info) else {}
        observations = self._copy_observations(timestep.observations if shards else None)
        return observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        """Return a tuple of each sub-environment's frame, or None without a `render_mode`."""
        if self.render_mode is None:
            return None
        if self._observation_batches is None:
            raise gymnasium.error.ResetNeeded("there is no state to render. Call reset() first.")
        return tuple(self._environment.session.frame(lane) for lane in range(self.num_envs))

    def message(self, text: str) -> tuple[str, ...]:
        """Send each sub-environment a free-text message, and return the responses."""
        return tuple(self._environment.send_message(lane, text) for lane in range(self.num_envs))

    @override
    def close_extras(self, **keywords: Any) -> None:
        if hasattr(self, "_environment"):
            self._environment.close()

    def __enter__(self) -> RemoteVectorEnv:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _expand_seed(self, seed: Any) -> list[int | None]:
        if seed is None:
            return []
        if np.ndim(seed) == 0:
            first = validate_integer(seed, "seed", 0)
            return list(range(first, first + self.num_envs))
        if len(seed) != self.num_envs:
            raise OptionError(f"seed has {len(seed)} elements, expected num_envs={self.num_envs}.")
        return list(seed)

    def _reset_lanes(self, lanes: Ints) -> Sequence[Mapping[str, Any]]:
        """Reset `lanes`, and return their infos."""
        task = self.task
        observations = (
            concatenate(self._observation_batches)
            if self._observation_batches
            else task.observations.zeros(len(lanes))
        )
        reset = np.ones(len(lanes), np.uint8)
        actions = task.actions.zeros(len(lanes))
        timestep, _, _ = self._environment.step(lanes, reset, actions)
        assign(observations, lanes, timestep.observations)
        self._observation_batches = [observations]
        self._ended[lanes] = False
        return timestep.info or [{}] * len(lanes)

    def _reset_ended_lanes(self, timestep: Timestep) -> dict[str, Any]:
        """Reset the lanes that `timestep` ended, and return the infos of same-step mode."""
        ended = self._lanes[self._ended]
        # An environment in this process may overwrite the arrays in its info when it is reset.
        infos = [copy_value(dict(info)) for info in timestep.info or [{}] * self.num_envs]
        final_observations = self.task.observations.unstack(select(timestep.observations, ended))
        reset_infos = self._reset_lanes(ended)
        for lane, observation, info in zip(ended, final_observations, reset_infos, strict=True):
            infos[lane] = {"final_obs": observation, "final_info": infos[lane], **info}
        return self._merge_infos(enumerate(infos))

    def _merge_infos(self, infos: Iterable[tuple[Any, Mapping[str, Any]]]) -> dict[str, Any]:
        """Merge `(lane, info)` pairs into Gymnasium's dict of arrays and masks."""
        merged: dict[str, Any] = {}
        for lane, info in infos:
            merged = self._add_info(merged, dict(info), lane)
        return merged

    def _stack_actions(self, actions: Any) -> Batch:
        batch = []
        try:
            for leaf in self.task.actions.leaves:
                leaf_actions = actions
                for key in leaf.path:
                    leaf_actions = leaf_actions[key]
                if len(leaf_actions) != self.num_envs:
                    raise ValueError(f"there are {len(leaf_actions)}, expected {self.num_envs}")
                batch.append(np.ascontiguousarray(leaf.stack(leaf_actions)))
        except (ValueError, TypeError, LookupError) as error:
            raise ProtocolError(
                f"the actions {actions!r:.80} do not fit {self.action_space!s:.200}: {error}."
            ) from None
        return tuple(batch)

    def _copy_observations(self, owned_batch: Batch | None = None) -> Any:
        """Return the current observations as new arrays. `owned_batch` is an existing copy."""
        batch = owned_batch or concatenate(self._observation_batches or [])
        if type(self.single_observation_space) is spaces.Box:
            return batch[0]
        arrays = (
            array if isinstance(leaf.space, spaces.Box) else leaf.values(array)
            for leaf, array in zip(self.task.observations.leaves, batch, strict=True)
        )
        return _nest_arrays(self.task.observation_space, arrays)


def _nest_arrays(space: Space, arrays: Iterator[Array]) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _nest_arrays(subspace, arrays) for key, subspace in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_nest_arrays(subspace, arrays) for subspace in space.spaces)
    return tuple(next(arrays)) if isinstance(space, spaces.Text) else next(arrays)
