"""Adapts dm_env, OpenAI Gym and PettingZoo environments to Gymnasium's interface."""

import string
from collections.abc import Iterator, Mapping
from typing import Any, override

import gymnasium
import numpy as np
from gymnasium import spaces

from rlwire.envs.gymnasium.games import GameAdapter, adapt_game, is_game
from rlwire.glue.errors import OptionError
from rlwire.glue.spaces import Space
from rlwire.glue.user_code.constructor import get_parameters

Env = gymnasium.Env[Any, Any]

_MAX_MISSION_LENGTH = 1_024


def adapt_to_gymnasium(instance: Any, name: str) -> Env:
    """Return `instance` as a `gymnasium.Env`, in an adapter if it has another interface.

    Raises:
        OptionError: If it is not a single environment. `name` is its constructor's.
    """
    if hasattr(type(instance), "observation_spec"):
        return DmEnvAdapter(instance)
    if isinstance(instance, gymnasium.vector.VectorEnv) or hasattr(type(instance), "step_async"):
        raise OptionError(
            f"{name} returns a vector of environments, but each run needs a single one. Name a "
            "function that returns one, and rlwire will call it for each run."
        )
    if is_game(instance):
        return adapt_game(instance, name)
    if not all(callable(getattr(instance, method, None)) for method in ("reset", "step")):
        raise OptionError(
            f"{name} returns a value of type {type(instance).__name__}, expected a gymnasium.Env."
        )
    is_gymnasium = isinstance(instance, gymnasium.Env) and _accepts_keyword(instance.reset, "seed")
    is_legacy = any(parameter.name == "return_info" for parameter in get_parameters(instance.reset))
    return instance if is_gymnasium and not is_legacy else LegacyGymAdapter(instance)


def iterate_layers(env: Any) -> Iterator[Any]:
    """Yield the wrappers of `env` from the outermost inward, and then the unwrapped environment."""
    yield env
    if isinstance(env, gymnasium.Wrapper | DmEnvAdapter | LegacyGymAdapter):
        yield from iterate_layers(env.env)
    elif isinstance(env, GameAdapter):
        yield from env.iterate_game_layers()


def _accepts_keyword(method: Any, name: str) -> bool:
    return any(
        parameter.name == name or parameter.kind == parameter.VAR_KEYWORD
        for parameter in get_parameters(method)
    )


class LegacyGymAdapter(Env):
    """Adapts any past version of Gym's interface, or a plain class with `reset` and `step`."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = convert_space(getattr(env, "observation_space", None))
        self.action_space = convert_space(getattr(env, "action_space", None))
        self.metadata = dict(getattr(env, "metadata", {})) | {"render_modes": []}

    @override
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        keywords = {}
        if options:
            if not _accepts_keyword(self.env.reset, "options"):
                raise _create_reset_options_error(self.env, options)
            keywords["options"] = options
        if seed is not None and _accepts_keyword(self.env.reset, "seed"):
            keywords["seed"] = seed % 2**32
        elif seed is not None and callable(getattr(self.env, "seed", None)):
            self.env.seed(seed % 2**32)
        result = self.env.reset(**keywords)
        return result if self._includes_info(result) else (result, {})

    @override
    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if not (isinstance(result, tuple | list) and len(result) == 4):
            return result
        observation, reward, done, info = result
        truncated = bool(done and info and info.get("TimeLimit.truncated"))
        return observation, reward, bool(done) and not truncated, truncated, info

    @override
    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()

    def _includes_info(self, reset_result: Any) -> bool:
        match reset_result:
            case tuple((_, dict())):  # An observation of a Tuple space can have this form too.
                space = self.observation_space
                return not (isinstance(space, spaces.Tuple) and reset_result in space)
        return False


def convert_space(space: Any) -> Any:
    """Convert Gym's spaces and MiniGrid's mission to Gymnasium's. Any other is returned as is."""
    class_names = {cls.__name__ for cls in type(space).__mro__}
    if "Dict" in class_names:
        return spaces.Dict(
            [(key, convert_space(subspace)) for key, subspace in space.spaces.items()]
        )
    if "Tuple" in class_names:
        return spaces.Tuple(map(convert_space, space.spaces))
    if "MissionSpace" in class_names:
        return spaces.Text(_MAX_MISSION_LENGTH, min_length=0, charset=string.printable)
    if isinstance(space, gymnasium.Space):
        return space
    if "Box" in class_names:
        return spaces.Box(space.low, space.high, space.shape, space.dtype)
    if "Discrete" in class_names:
        return spaces.Discrete(space.n, start=getattr(space, "start", 0))
    if "MultiDiscrete" in class_names:
        return spaces.MultiDiscrete(space.nvec)
    return spaces.MultiBinary(space.n) if "MultiBinary" in class_names else space


class DmEnvAdapter(Env):
    """Adapts a `dm_env.Environment`. A last step is terminal only if its discount is 0."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.observation_space = _convert_spec_to_space(env.observation_spec())
        self.action_space = _convert_spec_to_space(env.action_spec())

    @override
    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if options:
            raise _create_reset_options_error(self.env, options)
        return self.env.reset().observation, {}

    @override
    def step(self, action: Any) -> Any:
        timestep = self.env.step(action)
        is_last = timestep.last()
        terminated = is_last and not np.any(timestep.discount)
        return timestep.observation, timestep.reward, terminated, is_last and not terminated, {}

    @override
    def close(self) -> None:
        self.env.close()


def _create_reset_options_error(env: Any, options: Any) -> OptionError:
    return OptionError(
        f"{type(env).__name__}.reset has no parameter options, so it cannot take {options!r:.80}."
    )


def _convert_spec_to_space(spec: Any) -> Space:
    if isinstance(spec, Mapping):
        return spaces.Dict([(key, _convert_spec_to_space(item)) for key, item in spec.items()])
    if isinstance(spec, list | tuple):
        return spaces.Tuple(map(_convert_spec_to_space, spec))
    if hasattr(spec, "num_values"):
        return spaces.Discrete(spec.num_values)
    low, high = (np.full(spec.shape, bound, spec.dtype) for bound in _get_spec_bounds(spec))
    return spaces.Box(low, high, spec.shape, spec.dtype)


def _get_spec_bounds(spec: Any) -> tuple[Any, Any]:
    if hasattr(spec, "minimum"):
        return spec.minimum, spec.maximum
    if spec.dtype.kind in "iu":
        return np.iinfo(spec.dtype).min, np.iinfo(spec.dtype).max
    return (0, 1) if spec.dtype.kind == "b" else (-np.inf, np.inf)
