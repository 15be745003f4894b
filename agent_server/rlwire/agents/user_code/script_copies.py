"""The copies of the environment as a script sees them: one `gymnasium.Env` for each.

All copies step at once, in one call to a `ScriptEnv` whose actions and observations are lists.
Each copy then returns its part of the result, so a library's own synchronous vector can batch them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, override

import gymnasium

from rlwire.agents.user_code.script_env import Info, ScriptEnv
from rlwire.glue.errors import ProtocolError


class CopyResult(NamedTuple):
    """What one copy returns in one step of a vector.

    Attributes:
        transition: The result of `step`, or None before the first step.
        first: The result of `reset`, if an episode starts.
    """

    transition: tuple[Any, float, bool, bool, Info] | None
    first: tuple[Any, Info] | None

    def get_latest(self) -> tuple[Any, Info]:
        """Return the observation on which the next action depends, and its info."""
        if self.first or not self.transition:
            return self.first or (None, {})
        observation, *_, info = self.transition
        return observation, info


class _CopyEnv(gymnasium.Env[Any, Any]):
    def __init__(self, env: ScriptEnv) -> None:
        self.observation_space = env.observation_space
        self.action_space = env.action_space
        self.result = CopyResult(None, None)

    @override
    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        return self.result.get_latest()

    @override
    def step(self, action: Any) -> Any:
        return self.result.transition


class ScriptCopies:
    """Steps the `copy_count` copies behind `env`.

    Attributes:
        members: For each copy, an environment that returns its part of the latest result.
    """

    def __init__(self, env: ScriptEnv, copy_count: int, script_name: str) -> None:
        self.members = [_CopyEnv(env) for _ in range(copy_count)]
        self._env = env
        self._script_name = script_name

    def reset(self, options: Info | None = None) -> None:
        """Wait for the first observation of every copy."""
        if self._env.episode_steps:
            raise ProtocolError(
                f"{self._script_name} called envs.reset after envs.step. Call it once: a copy "
                "whose episode ends is reset in the same step."
            )
        results, _ = self._env.reset(options=options)
        self.set_results(results)

    def step(self, actions: list[Any]) -> None:
        """Apply one of `actions` to each copy, and wait for all results."""
        if len(actions) != len(self.members):
            raise ProtocolError(
                f"{self._script_name} gave {len(actions)} actions to envs.step, expected "
                f"{len(self.members)}: one for each copy."
            )
        results, *_ = self._env.step(actions)
        self.set_results(results)

    def set_results(self, results: Sequence[CopyResult]) -> None:
        """Give each member its result."""
        for member, result in zip(self.members, results, strict=True):
            member.result = result
