"""rlwire's environments for Gymnasium. Importing this registers the built-in tasks."""

from typing import Any, NamedTuple

import gymnasium

from rlwire.gym.client import RemoteEnv
from rlwire.gym.vector import RemoteVectorEnv

__all__ = ["RemoteEnv", "RemoteVectorEnv"]


class _Registration(NamedTuple):
    name: str
    builtin_name: str
    step_limit: int | None  # Gymnasium applies it, so that `gymnasium.make` can override it.


_REGISTRATIONS = (
    _Registration("Acrobot", "acrobot", 5_000),
    _Registration("MountainCar", "mountain-car", 5_000),
    _Registration("Room", "room", 5_000),
    _Registration("RandomChain", "random-chain", None),
)


def _make_vector_env(max_episode_steps: int | None = None, **keywords: Any) -> RemoteVectorEnv:
    if max_episode_steps is not None:
        keywords["max_steps"] = 0 if max_episode_steps == -1 else max_episode_steps
    return RemoteVectorEnv(**keywords)


def _register_id(name: str, step_limit: int | None = None, **keywords: Any) -> None:
    gymnasium.register(
        f"rlwire/{name}-v0",
        f"{__name__}:RemoteEnv",
        vector_entry_point=f"{__name__}:_make_vector_env",
        max_episode_steps=step_limit,
        kwargs=keywords,
    )


_register_id("Remote")
for _entry in _REGISTRATIONS:
    _register_id(_entry.name, _entry.step_limit, env=_entry.builtin_name, max_steps=0)
