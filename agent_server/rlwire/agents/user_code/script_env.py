"""The `gymnasium.Env` that a training script receives.

The script runs in a greenlet, so it stays on the main thread. Each call to `step` or `reset`
switches to the episode loop, which switches back with the result.
"""

import inspect
import os
from typing import Any, Never, override

import gymnasium
from greenlet import GreenletExit, greenlet

from rlwire.glue.errors import ProtocolError
from rlwire.glue.task import Task
from rlwire.glue.user_code.values import copy_value

Info = dict[str, Any]
# The file name and the line number of each frame in a call stack.
CallSite = tuple[tuple[str, int], ...]

_SINGLE_ENVIRONMENT_HINT = (
    "A run has one environment. Use env directly or in a synchronous vector of size 1. For more, "
    "take envs instead of env, and pass --num-envs."
)


class ScriptEnv(gymnasium.Env[Any, Any]):
    """The run's environment as a script sees it. `reset` ignores `seed`: the run's seed applies.

    Attributes:
        reset_result: The current episode's first observation and its info.
        requires_single_reset_site: Whether every call to `reset` must have the same call stack.
    """

    def __init__(self, task: Task, script_name: str) -> None:
        self.observation_space = task.observation_space
        self.action_space = task.action_space
        self.reset_result: tuple[Any, Info] = (None, {})
        self.episode_steps = 0
        self.in_episode = False
        self.is_budget_exhausted = False
        self.requires_single_reset_site = False
        self._script_name = script_name
        self._process_id = os.getpid()
        self._last_reset_site: CallSite = ()
        self._has_stepped_since_reset = False

    @property
    def has_been_reset(self) -> bool:
        """Whether the current call of the script has called `reset`."""
        return bool(self._last_reset_site)

    @override
    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[Any, Info]:
        if options:
            raise ProtocolError(
                f"{self._script_name} called env.reset with options={options!r:.80}, but a "
                "script cannot pass reset options."
            )
        # After the last step, the script may finish its update. Its next `step` stops it.
        if not self.is_budget_exhausted:
            self._check_reset_caller()
            if not self.in_episode:
                greenlet.getcurrent().parent.switch()
            elif self.episode_steps:
                raise ProtocolError(
                    f"{self._script_name} called env.reset {self.episode_steps:,} steps into an "
                    "episode that had not ended. To truncate episodes at that length, pass "
                    f"--max-steps {self.episode_steps}."
                )
        result: tuple[Any, Info] = copy_value(self.reset_result)
        return result

    @override
    def step(self, action: Any) -> Any:
        if self.is_budget_exhausted:
            raise GreenletExit
        if not self.in_episode:
            raise ProtocolError(
                f"{self._script_name} called env.step after an episode's end. "
                "Call env.reset once a step is terminated or truncated."
            )
        self.episode_steps += 1
        self._has_stepped_since_reset = True
        return greenlet.getcurrent().parent.switch(action)

    def clear_episode(self) -> None:
        """Return to the state before the first `reset`, for a new call of the script."""
        self.episode_steps = 0
        self.in_episode = False
        self.is_budget_exhausted = False
        self._last_reset_site = ()

    @override
    def __reduce__(self) -> Never:
        raise ProtocolError(
            f"{self._script_name} copied or pickled env, but a copy would share the original's "
            f"episode. {_SINGLE_ENVIRONMENT_HINT}"
        )

    def _check_reset_caller(self) -> None:
        """Reject a vector of references to this environment, which would share one episode."""
        if os.getpid() != self._process_id or greenlet.getcurrent().parent is None:
            raise ProtocolError(
                f"{self._script_name} called env.reset in another process or thread, as an "
                f"asynchronous vector does. {_SINGLE_ENVIRONMENT_HINT}"
            )
        site = _get_call_site()
        if site == self._last_reset_site and not self._has_stepped_since_reset:
            raise ProtocolError(
                f"{self._script_name} called env.reset in a loop with no step in between, as a "
                "vector that holds env several times does, but all its members would share one "
                f"episode. {_SINGLE_ENVIRONMENT_HINT}"
            )
        if self.requires_single_reset_site and self._last_reset_site not in ((), site):
            raise ProtocolError(
                f"{self._script_name} takes register_state, but calls env.reset from more than "
                "one line. A resumed script continues from its first call, so call env.reset "
                "only at the top of the episode loop."
            )
        self._last_reset_site = site
        self._has_stepped_since_reset = False


def _get_call_site() -> CallSite:
    """Return the current greenlet's call stack."""
    positions = []
    frame = inspect.currentframe()
    while frame:
        positions.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return tuple(positions)
