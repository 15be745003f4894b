"""Derives the capabilities and the `Task` of a Gymnasium environment."""

import numbers
from typing import Any, override

import gymnasium
from gymnasium.wrappers import TimeLimit

from rlwire.envs.gymnasium.adapters import Env, convert_space, iterate_layers
from rlwire.envs.gymnasium.games import GameAdapter
from rlwire.envs.gymnasium.normalization import Normalization
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Capability
from rlwire.glue.task import Task
from rlwire.glue.user_code.constructor import UserConstructor

SPACES = ("observation_space", "action_space")
# A key in `metadata`. It is true if the constructor drew the dynamics from the dynamics seed.
OWN_DYNAMICS_KEY = "rlwire.own_dynamics"
_BUNDLED_PACKAGES = tuple(
    f"gymnasium.envs.{name}." for name in ("classic_control", "toy_text", "box2d", "mujoco")
)


def is_bundled_with_gymnasium(cls: object) -> bool:
    """Return whether `cls` is bundled with Gymnasium. Those classes keep no process-wide state."""
    return getattr(cls, "__module__", "").startswith(_BUNDLED_PACKAGES)


class EnvConstructor(UserConstructor):
    """Wraps an environment's class, or a function that returns an environment."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        if not self.unwrapped.__doc__:
            self.summary = ""  # An inherited docstring would describe gymnasium.Env.

    @override
    def get_capabilities(self) -> frozenset[Capability]:
        parameter = self.parameters.get("render_mode")
        render_mode = parameter.default if parameter else None
        return detect_capabilities(self.unwrapped, render_mode, hasattr(self.unwrapped, "message"))


def detect_capabilities(
    env: object, render_mode: object, has_message: bool
) -> frozenset[Capability]:
    """Return the capabilities of an environment's class or instance.

    Args:
        env: The class or instance.
        render_mode: Its render mode, or None if any mode in its metadata can still be set.
        has_message: Whether it, or one of its wrappers, has the method `message`.
    """
    metadata = getattr(env, "metadata", None)
    declared_modes = metadata.get("render_modes", ()) if isinstance(metadata, dict) else ()
    capabilities = {Capability.RESET_OPTIONS}
    if "rgb_array" in (declared_modes if render_mode is None else [render_mode]):
        capabilities.add(Capability.FRAME)
    if has_message:
        capabilities.add(Capability.MESSAGE)
    return frozenset(capabilities)


def build_task(env: Env, name: str, stationary: bool) -> Task:
    """Return the `Task` of `env`.

    Args:
        env: The environment, with its wrappers.
        name: Its name in error messages.
        stationary: Whether episodes of its class leave no state but that of `np_random`.
    """
    for attribute in SPACES:
        space = getattr(env, attribute, None)
        if not isinstance(space, gymnasium.Space):
            raise OptionError(
                f"{name} must set its {attribute} to a gymnasium.Space, not {space!r:.80}."
            )
    discount = env.metadata.get("discount", 1.0)
    if not (isinstance(discount, numbers.Real) and 0 <= float(discount) <= 1):
        raise OptionError(
            f"{name} has metadata['discount'] = {discount!r:.80}, expected a number from 0 to 1."
        )
    if isinstance(env, GameAdapter):
        return env.create_task(float(discount), stationary)
    time_limits = _find_outer_time_limits(env)
    step_limit = (env.spec and env.spec.max_episode_steps) or 0
    if not time_limits:
        # Most wrappers pass an inner truncation on, so a higher `max_steps` is still refused.
        inner_layers = [layer for layer in iterate_layers(env) if isinstance(layer, TimeLimit)]
        time_limits = [layer._max_episode_steps for layer in inner_layers]
        if time_limits:
            step_limit = 0  # The spec describes the episodes of an inner environment.
    own_dynamics = bool(env.metadata.get(OWN_DYNAMICS_KEY))
    task = Task(
        convert_space(env.observation_space),
        convert_space(env.action_space),
        float(discount),
        step_limit=step_limit,
        continuing=bool(env.metadata.get("continuing")),
        own_dynamics=own_dynamics,
        stationary=stationary and not own_dynamics,
        own_step_limit=min(time_limits, default=0),
        normalizes_observations=Normalization(iterate_layers(env)).normalizes_observations,
    )
    _ = task.observations, task.actions  # Raises if the protocol does not support a space.
    return task


def _find_outer_time_limits(env: Env) -> list[int]:
    """Return the limit of each `TimeLimit` whose truncation is certain to end an episode of `env`.

    A wrapper with a `step` of its own may join several inner episodes into one. A limit inside it
    still truncates the inner episodes, but says nothing about the outer one.
    """
    time_limits = []
    for layer in iterate_layers(env):
        if isinstance(layer, TimeLimit):
            time_limits.append(layer._max_episode_steps)
        elif not getattr(layer.step, "__module__", "").startswith("gymnasium."):
            break
    return time_limits
