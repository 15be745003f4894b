"""Agents, environments, and the factories that open sessions of them."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, Self

from rlwire.glue import limits
from rlwire.glue.arrays import Batch, Bytes, Floats, Ints
from rlwire.glue.errors import UnsupportedError
from rlwire.glue.options import OptionInfo, OptionTexts
from rlwire.glue.task import Model, Task, Transitions, Walks
from rlwire.glue.turns import Actions, GameCommand, Turn

Role = Literal["agent", "environment"]

# The `info` key that marks a step as both terminated and truncated.
ALSO_TRUNCATED = "rlwire.truncated"


class Timestep(NamedTuple):
    """The result of an environment step, with one entry for each lane that was stepped.

    The arrays belong to the environment. Its next step may overwrite them.
    """

    step_types: Bytes
    rewards: Floats
    observations: Batch
    info: Sequence[Mapping[str, Any]] = ()  # Gymnasium's `info` for each lane, or empty.
    masks: Bytes | None = None  # Shape (lanes, actions), with 1 for each allowed action.


class Decision(NamedTuple):
    """The result of an agent step, with one action for each lane that was stepped.

    The arrays belong to the agent. Its next step may overwrite them.
    """

    actions: Batch
    diverged: Sequence[int] = ()  # Lane numbers, not indices into `actions`. Their runs end.


class Footprint(NamedTuple):
    """The memory use of one lane, from which the lane count is chosen. 0 means unknown."""

    lane_bytes: int = 0
    step_bytes: int = 0  # The working set of one step, if it is smaller than `lane_bytes`.


class RunInfo(NamedTuple):
    """Metadata of the run in one of an agent's lanes."""

    number: int
    folder: str = ""  # The agent's output directory, which may not exist yet. May be empty.
    steps: int = 0  # The run's step budget. 0 if the budget is in episodes.
    num_envs: int = 1  # The number of lanes that the run spans. See `agent.proto`.


class SnapshotSupport(enum.IntEnum):
    """The points at which a session can take a snapshot of a lane."""

    NONE = 0
    BETWEEN_EPISODES = 1
    ANY_STEP = 2


class Closeable:
    """A context manager that calls `close` on exit."""

    def close(self) -> None:
        """Release all resources. This is idempotent."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Session(Closeable):
    """The interface that agents and environments have in common."""

    options: OptionTexts = MappingProxyType({})  # Effective options, equal in every lane.
    footprint: Footprint = Footprint()
    transport: str = ""  # "local" or "grpc", if the session is in another process.
    trusted: bool = False  # Whether its responses are known to be valid, and need no validation.
    snapshots: SnapshotSupport = SnapshotSupport.NONE

    def snapshot(self, lane: int) -> bytes:
        """Return the complete state of `lane`, without modifying it.

        The result is empty if the state cannot be serialized at this step.
        """
        raise UnsupportedError("it does not implement snapshot.")

    def restore(self, lane: int, snapshot: bytes) -> None:
        """Set the state of `lane` from a snapshot of any session with the same options."""
        raise UnsupportedError("it does not implement restore.")

    def message(self, lane: int, text: str) -> str:
        """Send RL-Glue's free-text message to `lane`, and return the response."""
        raise UnsupportedError("it does not implement message.")


class Environment(Session, ABC):
    """Independent instances of one task, one per lane. `lanes` is always in ascending order."""

    task: Task
    has_info: bool = False  # Whether `Timestep.info` can be non-empty.
    can_reseed: bool = False  # Whether it implements `reseed`.
    has_normalization: bool = False  # Whether it implements `get_` and `set_normalization`.

    @abstractmethod
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        """Start an episode in each of `lanes` where `reset` is 1, and apply `actions` in the rest.

        A lane whose episode ends returns its last observation, and is not reset automatically.
        TERMINATED marks a terminal state. TRUNCATED marks a time limit, so a learner should
        still bootstrap.
        """

    def step_players(self, command: GameCommand, actions: Actions) -> Sequence[Turn]:
        """Step a game, which has one lane, and return a turn for each player that acts or ends.

        The episode is over when no player must act. `environment.proto` documents each command.
        """
        raise UnsupportedError("it is not a game, so it does not implement step_players.")

    def set_reset_options(self, lane: int, options: Mapping[str, Any]) -> None:
        """Set Gymnasium's `options` for the next reset of `lane` only."""
        raise UnsupportedError("it does not implement set_reset_options.")

    def reseed(self, lane: int, seed: int) -> None:
        """Reseed the random number generators of `lane`, and keep the rest of its state.

        The lane's next step must be a reset.
        """
        raise UnsupportedError("it does not implement reseed.")

    def get_normalization(self, lane: int) -> bytes:
        """Return the running statistics with which `lane` normalizes observations or rewards."""
        raise UnsupportedError("it does not implement get_normalization.")

    def set_normalization(self, lane: int, statistics: bytes, frozen: bool) -> None:
        """Load `statistics` from `get_normalization`. Steps do not update them if `frozen`."""
        raise UnsupportedError("it does not implement set_normalization.")

    def frame(self, lane: int) -> Bytes:
        """Render `lane` as an RGB image of shape (height, width, 3)."""
        raise UnsupportedError("it does not implement frame.")

    def model(self, lane: int) -> Model:
        """Return the transition model of `lane`. Requires `task.has_model`."""
        raise UnsupportedError("it does not implement model.")


class Agent(Session, ABC):
    """Independent learners, one per lane. `lanes` is always in ascending order."""

    wants_model: bool = False
    wants_walks: Walks | None = None
    wants_info: bool = False
    logs: bool = False  # Whether it implements `take_metrics`.
    logs_on_finish: bool = False  # Whether it implements `finish_runs`.
    suspends: bool = False  # Whether a training episode continues after `set_learning` toggles.
    ignores_step_budget: bool = False  # Whether its behavior is independent of `RunInfo.steps`.
    learns_offline: bool = False  # Whether it implements `learn_offline`.
    normalization: bytes = b""  # Statistics for the environment to load, and never to update.

    @abstractmethod
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        """Learn from `timestep`, and select the next action of each of `lanes`.

        FIRST may arrive in mid-episode. The action of a lane whose episode ended is ignored.
        """

    def prepare(self, lanes: Ints, model: Model | None, walks: Transitions | None) -> None:
        """Receive the `model` or `walks` requested by `wants_model` or `wants_walks`.

        It is called once for all lanes, or once per lane if `task.own_dynamics` is true. The
        arrays of `walks` are read-only.
        """
        raise UnsupportedError("it does not implement prepare.")

    def learn_offline(self, lane: int, dataset: Transitions) -> bool:
        """Train `lane` on `dataset` before its first step, and return whether it diverged.

        The episodes of `dataset` are consecutive, and each ends with TERMINATED or TRUNCATED.
        Its arrays are read-only, and every lane receives the same ones.
        """
        raise UnsupportedError("it does not implement learn_offline.")

    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        """Return the metrics that `lanes` logged since the last call. NaN means no value."""
        raise UnsupportedError("it does not implement take_metrics.")

    def finish_runs(self, lanes: Ints) -> Mapping[str, Floats]:
        """Clean up `lanes`, whose runs have ended, and return the metrics logged meanwhile."""
        raise UnsupportedError("it does not implement finish_runs.")

    def values(self, lane: int, observations: Batch) -> Floats:
        """Return one row per observation: the action values, or the state value."""
        raise UnsupportedError("it does not implement values.")

    def set_learning(self, learning: bool) -> None:
        """Enable or disable learning in all lanes.

        While `learning` is false, the agent acts greedily, draws from a separate random stream,
        and does not modify its training state.
        """
        raise UnsupportedError("it does not implement set_learning.")

    def get_state(self, lane: int) -> bytes:
        """Serialize what `lane` has learned."""
        raise UnsupportedError("it does not implement get_state.")

    def set_state(self, lane: int, state: bytes) -> None:
        """Load a `state` from `get_state` into `lane`."""
        raise UnsupportedError("it does not implement set_state.")


class Capability(enum.IntEnum):
    """An optional request, numbered as in the protocol."""

    MESSAGE = 1
    VALUES = 2
    LEARNING = 3
    STATE = 4
    FRAME = 5
    RESET_OPTIONS = 6
    VECTOR = 7


@dataclass(frozen=True)
class Description:
    """The metadata of a factory. `server.proto` documents each field."""

    name: str
    version: str = ""
    summary: str = ""
    options: tuple[OptionInfo, ...] = ()
    capabilities: frozenset[Capability] = frozenset()
    repeatable: bool = True
    max_lanes: int = limits.MAX_LANES
    max_sessions: int = limits.MAX_SESSIONS
    instance_id: str = ""
    isolated: bool = False  # Whether each instance needs its own process by default.


class SessionFactory(Closeable, ABC):
    """Opens sessions. Several threads may call it concurrently."""

    name: str  # For messages, such as "the agent at 127.0.0.1:5001".
    builtin: bool = False  # Whether it is rlwire's code, whose options any client may set.
    is_remote: bool = False  # Whether its sessions are in a server or in an external program.
    sessions_overlap: bool = False  # The caller sets it if it steps several sessions concurrently.

    @abstractmethod
    def describe(self) -> Description:
        """Return the metadata. A factory function's capabilities are known only after `open`."""

    def get_known_description(self) -> Description:
        """Return the metadata without a round trip. Call `describe` or `open` first."""
        return self.describe()

    def check_options(self, options: OptionTexts) -> None:
        """Raise `OptionError` if `options` are invalid for every task."""

    def wait_for_restart(self) -> None:
        """Block until `open` may succeed after a disconnection, or raise `PeerLostError`."""


class EnvironmentFactory(SessionFactory):
    """Opens sessions of one environment."""

    @abstractmethod
    def open(
        self,
        options: OptionTexts,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int],
        exploring_starts: bool = False,
    ) -> Environment:
        """Open a session with one lane per seed.

        Args:
            options: Overrides of the default options.
            seeds: For each lane, the seed of its initial states and its noise.
            dynamics_seeds: For each lane, the seed of its dynamics, if they are random.
            exploring_starts: Whether to sample initial states from the whole state space.
        """

    def open_separate(
        self, options: OptionTexts, seeds: Sequence[int], dynamics_seeds: Sequence[int]
    ) -> Environment:
        """Open a session that shares no process state with any open session.

        Raises:
            UnsupportedError: If no second instance of the environment can exist.
        """
        return self.open(options, seeds, dynamics_seeds)


class AgentFactory(SessionFactory):
    """Opens sessions of one agent."""

    @abstractmethod
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> Agent:
        """Open a session with one lane per seed.

        Args:
            options: Overrides of the default options.
            seeds: The seed of each lane.
            task: The task that the environment poses.
            runs: One entry per lane, or empty outside an experiment.
        """
