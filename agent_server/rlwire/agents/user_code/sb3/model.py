"""Builds a Stable-Baselines3 model from options, for any task whose spaces it can handle."""

import numbers
from typing import Any, override

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.preprocessing import is_image_space

from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.metrics import MetricLog
from rlwire.glue.spaces import Space

_MIN_CNN_INPUT_SIZE = 36  # The default convolutions reduce a smaller image to zero pixels.


class SpaceAdapter(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Makes discrete spaces start at 0, as the library assumes, and clips continuous actions.

    The library rescales actions in float32, which can exceed a bound by a rounding error.
    """

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.observation_space = _make_zero_based_space(env.observation_space)
        self.action_space = _make_zero_based_space(env.action_space)
        self._shifts_observations = self.observation_space != env.observation_space

    @override
    def reset(self, **keywords: Any) -> Any:
        observation, info = self.env.reset(**keywords)
        return self.convert_observation(observation), info

    @override
    def step(self, action: Any) -> Any:
        observation, *outcome = self.env.step(self.convert_action(action))
        return self.convert_observation(observation), *outcome

    def convert_observation(self, observation: Any) -> Any:
        """Convert the task's observation to the model's."""
        if not self._shifts_observations:
            return observation
        return _shift_by_start(self.env.observation_space, observation, -1)

    def restore_observation(self, observation: Any) -> Any:
        """Invert `convert_observation`."""
        return _shift_by_start(self.env.observation_space, observation, 1)

    def convert_action(self, action: Any) -> Any:
        """Convert the model's action to the task's."""
        space = self.env.action_space
        if isinstance(space, spaces.Box):
            return np.minimum(np.maximum(action, space.low), space.high)
        return action if space is self.action_space else _shift_by_start(space, action, 1)


def _make_zero_based_space(space: Space) -> Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _make_zero_based_space(item)) for key, item in space.items()])
    if isinstance(space, spaces.Discrete) and space.start:
        return spaces.Discrete(space.n)
    if isinstance(space, spaces.MultiDiscrete) and space.start.any():
        return spaces.MultiDiscrete(space.nvec)
    return space


def _shift_by_start(space: Space, value: Any, sign: int) -> Any:
    """Add `sign` times the `start` of each discrete subspace to `value`."""
    if isinstance(space, spaces.Dict):
        return {key: _shift_by_start(item, value[key], sign) for key, item in space.items()}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return value + sign * space.start
    return value


def resolve_model_arguments(keywords: dict[str, Any], observation_space: Space) -> dict[str, Any]:
    """Return `keywords` with the default policy chosen, and class names replaced by classes."""
    arguments = dict(keywords)
    if arguments.get("policy", "auto") == "auto":
        arguments["policy"] = _select_policy(observation_space)
    policy_arguments = arguments.get("policy_kwargs") or {}
    for key, module in (("activation_fn", torch.nn), ("optimizer_class", torch.optim)):
        if isinstance(name := policy_arguments.get(key), str):
            if not hasattr(module, name):
                suggestion = format_suggestion(name, dir(module))
                raise OptionError(
                    f"{key}={name:.80} is not a class in {module.__name__}. {suggestion:.200}"
                )
            policy_arguments[key] = getattr(module, name)
    return arguments


def _select_policy(space: Space) -> str:
    if isinstance(space, spaces.Dict):
        return "MultiInputPolicy"
    if is_image_space(space):
        _channels, min_extent, _max_extent = sorted(space.shape or ())
        if min_extent >= _MIN_CNN_INPUT_SIZE:
            return "CnnPolicy"
    return "MlpPolicy"


class MetricLogger(Logger):  # type: ignore[misc]
    """Forwards losses and the exploration rate to `log`. rlwire records returns itself."""

    def __init__(self, log: MetricLog) -> None:
        super().__init__(None, [])
        self._log = log

    def record(self, key: str, value: Any, exclude: object = None) -> None:
        """Receive one value from the algorithm."""
        is_forwarded = key.startswith("train/") or key == "rollout/exploration_rate"
        if is_forwarded and isinstance(value, numbers.Real):
            self._log(key, value)
