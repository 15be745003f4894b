"""One run that the caller steps, as in RL-Glue's experiment API."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple, override

import numpy as np

from rlwire.experiment.config.settings import LAUNCH, with_keywords
from rlwire.experiment.connections.owned import OwnedEndpoints, validate_integer
from rlwire.glue import limits
from rlwire.glue.arrays import Bytes, Floats
from rlwire.glue.errors import OptionError, ProtocolError, UnsupportedError
from rlwire.glue.interfaces import Capability, Closeable, Description, Timestep
from rlwire.glue.loop.episodes import NEVER, EpisodeLoop
from rlwire.glue.loop.events import OUTCOMES
from rlwire.glue.loop.pairing import open_pair
from rlwire.glue.loop.plan import CONTINUING_EPISODE_STEPS, Budget, Plan, PlannedRun
from rlwire.glue.options import parse_options
from rlwire.glue.user_code.global_rngs import borrow_generators

_SECONDS_PER_ADVANCE = 1.0


class Start(NamedTuple):
    """An episode's first observation, and the action that the agent chose."""

    observation: Any
    action: Any


class Step(NamedTuple):
    """The result of a step. `outcome` is None until the episode ends, and then `action` is."""

    reward: float
    observation: Any
    action: Any
    outcome: str | None


class Episode(NamedTuple):
    """The totals of an episode that has ended."""

    steps: int
    episode_return: float
    discounted_return: float
    outcome: str


class Stepper(Closeable):
    """One agent on one environment, a step or an episode at a time. It writes no files.

    A user's code draws from its own states of the global random generators, so the caller's
    streams are not affected. Further keywords are `spawn` and the connection flags of
    `rlwire run`, such as `timeout`.

    Args:
        agent: The agent, in any form that `run` accepts.
        env: The environment, in any form that `run` accepts.
        agent_options: The agent's options.
        env_options: The environment's options.
        seed: The seed of an experiment.
        run: The index of the run in that experiment.
        max_steps: The step limit of an episode. The default is the task's limit, and 0 is none.
            A Gymnasium task also keeps its own limit, which its option `max_episode_steps` sets.

    Attributes:
        task: The task that the agent receives, with its spaces and discount.

    Examples:
        >>> with Stepper("sarsa", "mountain-car") as stepper:  # doctest: +SKIP
        ...     print(stepper.episode().episode_return)
    """

    @with_keywords(*LAUNCH)
    def __init__(
        self,
        agent: str | Callable[..., Any],
        env: str | Callable[..., Any],
        *,
        agent_options: Mapping[str, Any] | None = None,
        env_options: Mapping[str, Any] | None = None,
        seed: int = 0,
        run: int = 0,
        max_steps: int | None = None,
        **keywords: Any,
    ) -> None:
        seed = validate_integer(seed, "seed", 0, limits.MAX_SEED)
        run = validate_integer(run, "run", 0)
        max_steps = None if max_steps is None else validate_integer(max_steps, "max_steps", 0)
        self._endpoints = OwnedEndpoints(self, keywords)
        self._is_closed = False
        self._runs_isolated_code = False
        try:
            agent_endpoint = self._endpoints.create_endpoint("agent", agent, agent_options)
            env_endpoint = self._endpoints.create_endpoint("environment", env, env_options)
            endpoints = {"agent": agent_endpoint, "environment": env_endpoint}
            for endpoint in endpoints.values():
                with borrow_generators():  # Importing a user's module swaps them too.
                    self._runs_isolated_code |= endpoint.connect().isolated and not endpoint.remote
            runs = [PlannedRun.from_seed(seed, run)]
            plan = Plan(runs, agent_endpoint.component.options, env_endpoint.component.options)
            with self._borrow_generators():
                pair = open_pair(
                    plan, agent_endpoint.factory, env_endpoint.factory, self._endpoints
                )
            if pair.task.is_game:
                raise OptionError(f"{env_endpoint.component.label} is a game, which needs run().")
            self._descriptions: dict[str, Description] = {
                role: endpoint.factory.describe() for role, endpoint in endpoints.items()
            }
        except BaseException:
            self.close()
            raise
        self._labels = {role: endpoint.component.label for role, endpoint in endpoints.items()}
        self._agent = pair.agent
        self._environment = pair.environment
        self.task = self._environment.task
        self.agent_options = parse_options(self._agent.options)
        self.env_options = parse_options(self._environment.options)
        self._max_steps = self.task.step_limit if max_steps is None else max_steps
        self._loop = EpisodeLoop(self._agent, self._environment, [run], Budget())
        self._lane_state = self._loop.lane_state[0]  # A view, which the loop keeps up to date.
        self._outcome: str | None = None

    @property
    def episode_return(self) -> float:
        """The return of the current episode, or else of the last one."""
        return float(self._lane_state["episode_return"])

    @property
    def discounted_return(self) -> float:
        """That episode's return under the task's discount."""
        return float(self._lane_state["discounted_return"])

    @property
    def episode_steps(self) -> int:
        """That episode's number of environment steps."""
        return int(self._lane_state["episode_steps"])

    @property
    def episodes(self) -> int:
        """The number of episodes that have ended, with any outcome."""
        return int(self._lane_state["episodes"])

    @property
    def total_steps(self) -> int:
        """The number of environment steps in all episodes."""
        return int(self._lane_state["steps"])

    def start(self) -> Start:
        """Start an episode, and abandon the current one, if any.

        Returns:
            The first `observation`, and the agent's `action`.
        """
        return Start(*self._get_observation_and_action(self._begin_episode(self._max_steps)))

    def step(self) -> Step:
        """Take the action that the agent chose, and let it learn and choose the next.

        Returns:
            `reward`, `observation`, `action` and `outcome`. The outcome is None until the episode
                ends. Then it is "terminated", "truncated" or "diverged", and there is no action.
        """
        self._require_open()
        if not self._lane_state["in_episode"]:
            raise ProtocolError("no episode is under way. Call start() first.")
        with self._guard_steps():
            timestep = self._loop.step()
        return Step(
            float(timestep.rewards[0]), *self._get_observation_and_action(timestep), self._outcome
        )

    def episode(self, max_steps: int | None = None) -> Episode:
        """Start an episode and run it to its end.

        Args:
            max_steps: A limit for this episode alone, or 0 for none. If no limit is given
                anywhere, an episode of a continuing task stops after 1,000 steps.

        Returns:
            Its `steps`, `episode_return`, `discounted_return` and `outcome`.
        """
        limit = (
            self._max_steps if max_steps is None else validate_integer(max_steps, "max_steps", 0)
        )
        self._begin_episode(limit or (CONTINUING_EPISODE_STEPS if self.task.continuing else 0))
        self._loop.pause_at(episode=self.episodes + 1)
        while self._outcome is None:
            with self._guard_steps():
                self._loop.advance(_SECONDS_PER_ADVANCE)
        return Episode(
            self.episode_steps, self.episode_return, self.discounted_return, self._outcome
        )

    def agent_message(self, text: str) -> str:
        """Send the agent a free-text message, as RL-Glue does, and return its reply."""
        self._require_capability("agent", Capability.MESSAGE, "does not support messages")
        with self._borrow_generators():
            return self._agent.message(0, text)

    def env_message(self, text: str) -> str:
        """Send the environment a free-text message, and return its reply."""
        self._require_capability("environment", Capability.MESSAGE, "does not support messages")
        with self._borrow_generators():
            return self._environment.message(0, text)

    def values(self, observation: Any) -> Floats:
        """Return the agent's value of each action at `observation`, or else of the state."""
        self._require_capability("agent", Capability.VALUES, "does not report values")
        batch = self.task.observations.stack([observation], "the observation")
        with self._borrow_generators():
            return np.array(self._agent.values(0, batch)[0])

    def set_learning(self, learning: bool) -> None:
        """Switch learning on or off, and abandon the current episode, if any.

        While it is off the agent acts greedily, in the same environment as before.
        """
        self._require_capability("agent", Capability.LEARNING, "cannot switch learning off")
        self._loop.abandon_episodes()
        with self._borrow_generators():
            self._agent.set_learning(bool(learning))

    def get_state(self) -> bytes:
        """Return the agent's learned state, as `--save-agents` would store it."""
        self._require_capability("agent", Capability.STATE, "cannot save its state")
        with self._borrow_generators():
            return self._agent.get_state(0)

    def set_state(self, state: bytes) -> None:
        """Load a saved `state` into the agent, and abandon the current episode, if any."""
        self._require_capability("agent", Capability.STATE, "cannot load a state")
        self._loop.abandon_episodes()
        with self._borrow_generators():
            self._agent.set_state(0, state)

    def frame(self) -> Bytes:
        """Return an RGB image of the environment, with shape (height, width, 3)."""
        self._require_capability("environment", Capability.FRAME, "does not render frames")
        with self._borrow_generators():
            return self._environment.frame(0)

    @override
    def close(self) -> None:
        """Close the agent and the environment, and stop any programs that were started for them."""
        self._is_closed = True
        with self._borrow_generators():
            self._endpoints.close()

    def _begin_episode(self, max_steps: int) -> Timestep:
        self._require_open()
        if self._lane_state["diverged"]:
            raise ProtocolError("the agent has diverged, so this run is over.")
        self._loop.abandon_episodes()
        self._loop.limit_episodes(max_steps)
        self._loop.pause_at(episode=NEVER)
        with self._guard_steps():
            return self._loop.step()

    @contextmanager
    def _guard_steps(self) -> Iterator[None]:
        try:
            with self._borrow_generators():
                yield
        except BaseException:  # One component may be a step ahead of the other.
            self._loop.abandon_episodes()
            self._loop.take_rows()
            raise
        has_ended = not self._lane_state["in_episode"]
        self._outcome = OUTCOMES[self._loop.take_rows()["outcome"][-1]] if has_ended else None

    def _get_observation_and_action(self, timestep: Timestep) -> tuple[Any, Any]:
        action = None if self._outcome else self.task.actions.unstack(self._loop.actions)[0]
        return self.task.observations.unstack(timestep.observations)[0], action

    def _borrow_generators(self) -> AbstractContextManager[None]:
        return borrow_generators() if self._runs_isolated_code else nullcontext()

    def _require_open(self) -> None:
        if self._is_closed:
            raise ProtocolError("this Stepper is closed.")

    def _require_capability(self, role: str, capability: Capability, problem: str) -> None:
        """Raise the error here, because a server's refusal would end its session."""
        self._require_open()
        if capability not in self._descriptions[role].capabilities:
            raise UnsupportedError(f"the {role} {self._labels[role]} {problem}.")
