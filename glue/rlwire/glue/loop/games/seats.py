"""One player's agent session, which sees an ordinary single-agent stream of timesteps."""

import os
from collections.abc import Mapping
from typing import override

from pydantic import Field

from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.interfaces import Agent, Capability, Closeable, RunInfo
from rlwire.glue.loop.games.entries import SELF_PLAY, LineupEntry
from rlwire.glue.loop.games.states import derive_player_seed
from rlwire.glue.loop.snapshots import join_sections, split_sections
from rlwire.glue.options import Options, OptionTexts, format_options, parse_options, validate
from rlwire.glue.task import Task
from rlwire.glue.validation.sessions import open_agent

_COUNT_BYTES = 8


class Seat(Closeable):
    """A session of `entry` on `task`, with one lane.

    Attributes:
        agent: The session.
        task: The player's task.
        is_remote: Whether the agent computes in another process, so that it can do so concurrently.
        has_state: Whether the agent can save what it has learned.
    """

    def __init__(self, entry: LineupEntry, seed: int, task: Task, run: RunInfo) -> None:
        self.entry = entry
        self.seed = seed
        self.task = task
        self.run = run
        self.agent = self._open_agent()
        self.is_remote = entry.factory.is_remote
        self.has_state = Capability.STATE in entry.factory.describe().capabilities

    @classmethod
    def open_for_player(
        cls, player: str, entry: LineupEntry, run_seed: int, task: Task, run: RunInfo
    ) -> Seat:
        """Open a seat whose seed and output directory depend on the name `player`."""
        seed = derive_player_seed(run_seed, player)
        directory = run.folder and os.path.join(run.folder, player)
        return cls(entry, seed, task, run._replace(folder=directory))

    @property
    def options(self) -> OptionTexts:
        """The effective options."""
        return self.agent.options

    def start_episode(self) -> None:
        """Prepare for a training episode."""

    def set_learning(self, learning: bool) -> None:
        """Start or end an evaluation."""
        self.agent.set_learning(learning)

    def snapshot(self) -> bytes:
        """Return the complete state between episodes, or no bytes if it cannot be serialized."""
        return self.agent.snapshot(0)

    def restore(self, snapshot: bytes) -> None:
        """Load a result of `snapshot`."""
        self.agent.restore(0, snapshot)

    @override
    def close(self) -> None:
        self.agent.close()

    def _open_agent(self) -> Agent:
        factory, options = self.entry
        agent = open_agent(factory, options, [self.seed], self.task, runs=[self.run])
        if agent.wants_model or agent.wants_walks:
            agent.close()
            raise OptionError(
                f"{factory.name} needs a model or random walks, which a game does not offer."
            )
        return agent


class SelfPlayOptions(Options):
    """The options of `self`."""

    of: str | None = Field(None, description="The player to copy. By default, the first learner.")
    every: int = Field(100, ge=1, description="Episodes between copies.")
    swap: bool = Field(False, description="Exchange seats with the learner in every other episode.")


class SelfPlaySeat(Seat):
    """A frozen copy of another seat's agent, which is renewed at a fixed interval of episodes.

    Args:
        player: The player whose seat this is.
        option_texts: The options of `self`.
        task: The player's task.
        seats: The other players' seats.

    Attributes:
        learner: The name of the player that is copied.
        is_swapped: Whether the learner and the copy have exchanged seats for this episode.
    """

    def __init__(
        self, player: str, option_texts: OptionTexts, task: Task, seats: Mapping[str, Seat]
    ) -> None:
        options = validate(SelfPlayOptions, parse_options(option_texts), SELF_PLAY)
        self.learner = _select_learner(player, options.of, task, seats)
        self.is_swapped = False
        self._options = options.model_copy(update={"of": self.learner})
        self._source = source = seats[self.learner]
        self._episode_count = 0
        self._frozen_state: bytes | None = None
        self._training_agent: Agent | None = None  # While another session is evaluated.
        # An agent may derive fixed features from its seed, which its state does not include.
        super().__init__(source.entry, source.seed, source.task, source.run._replace(folder=""))
        self.has_state = False

    @property
    @override
    def options(self) -> OptionTexts:
        return format_options(self._options.model_dump())

    @override
    def start_episode(self) -> None:
        if self._episode_count % self._options.every == 0:
            self._frozen_state = self._source.agent.get_state(0)
            self.agent.set_state(0, self._frozen_state)
        self.is_swapped = self._options.swap and self._episode_count % 2 == 1
        self._episode_count += 1

    @override
    def set_learning(self, learning: bool) -> None:
        """Evaluate in another session, so that the copy's random stream in training is unused."""
        self.is_swapped = False
        if not learning:
            agent = self._open_agent()
            self._training_agent = self.agent
            self.agent = agent
            agent.set_state(0, self._frozen_state or self._source.agent.get_state(0))
        elif self._training_agent:
            self.agent.close()
            self.agent = self._training_agent
            self._training_agent = None

    @override
    def snapshot(self) -> bytes:
        agent_snapshot = super().snapshot()
        count = self._episode_count.to_bytes(_COUNT_BYTES)
        return agent_snapshot and join_sections([agent_snapshot, count, self._frozen_state or b""])

    @override
    def restore(self, snapshot: bytes) -> None:
        agent_snapshot, count, self._frozen_state = split_sections(snapshot)
        self._episode_count = int.from_bytes(count)
        super().restore(agent_snapshot)

    @override
    def close(self) -> None:
        with self._training_agent or Closeable():
            super().close()

    @override
    def _open_agent(self) -> Agent:
        agent = super()._open_agent()
        try:
            agent.set_learning(False)
        except BaseException:
            agent.close()
            raise
        return agent


def _select_learner(
    player: str, requested: str | None, task: Task, seats: Mapping[str, Seat]
) -> str:
    learners = [
        name
        for name, seat in seats.items()
        if seat.has_state and seat.entry.factory.name != "random"  # It learns nothing.
    ]
    if not learners:
        raise OptionError(
            f"{player}={SELF_PLAY} needs another player whose agent learns and can save its state, "
            "and this game has none."
        )
    learner = requested or learners[0]
    if learner not in learners:
        raise OptionError(
            f"{player}.of is {learner!r:.80}, expected a player whose agent can save its state. "
            f"{format_suggestion(learner, learners)}"
        )
    learner_task = seats[learner].task
    for name in ("observation_space", "action_space"):
        if getattr(task, name) != getattr(learner_task, name):
            raise OptionError(
                f"{player} cannot be a copy of {learner}: its {name} is "
                f"{getattr(task, name)!s:.200}, expected {getattr(learner_task, name)!s:.200}."
            )
    return learner
