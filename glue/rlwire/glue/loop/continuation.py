"""What a run keeps, and what it abandons, if its environment is not repeatable."""

from collections.abc import Iterator
from typing import override

import numpy as np

from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Agent, Session, SnapshotSupport
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.events import ENDED_ABANDONED, EPISODE, Episodes
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.loop.reconnection import ReconnectingEnvironment
from rlwire.glue.loop.snapshots import join_sections, split_sections

_ROW_FIELDS = ["run", "episodes", "episode_steps", "episode_return", "discounted_return"]


class _LearnedState(Session):
    """Stands in for an agent that has no snapshots, with what `--save-agents` stores of it."""

    snapshots = SnapshotSupport.ANY_STEP

    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    @override
    def snapshot(self, lane: int) -> bytes:
        return self._agent.get_state(lane)

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        self._agent.set_state(lane, snapshot)


class _PartialState(Session):
    """Stands in for an environment at any step, with as much of its state as it can save.

    If that is not its state at this step, the restored run abandons its episode.
    """

    snapshots = SnapshotSupport.ANY_STEP

    def __init__(self, environment: ReconnectingEnvironment, loop: EpisodeLoop) -> None:
        self._environment = environment
        self._in_episode = loop.lane_state["in_episode"]

    @override
    def snapshot(self, lane: int) -> bytes:
        environment = self._environment
        required_support = SnapshotSupport.BETWEEN_EPISODES + self._in_episode[lane]
        is_current = environment.snapshots >= required_support and environment.snapshot(lane)
        statistics = environment.get_normalization(lane) if environment.has_normalization else b""
        flags = bytes([bool(is_current) and environment.is_connected, environment.loss_count])
        return join_sections([flags, environment.get_latest_snapshot(lane), statistics])

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        environment = self._environment
        (is_current, environment.loss_count), state, statistics = split_sections(snapshot)
        try:
            if state:
                environment.restore(lane, state)
        except OptionError:  # That is no reason to discard the agent too.
            is_current = False
        if not is_current:
            environment.replace_session({lane: statistics} if statistics else {})


def select_snapshot_sessions(pair: Pair, loop: EpisodeLoop) -> tuple[Session, Session]:
    """Return what a run's snapshot saves in place of its agent, and of its environment."""
    if not isinstance(pair.environment, ReconnectingEnvironment):
        return pair.agent, pair.environment
    saves_learned_state = pair.plan.save_agents and not pair.agent.snapshots
    agent = _LearnedState(pair.agent) if saves_learned_state else pair.agent
    return agent, _PartialState(pair.environment, loop)


def abandon_episodes(loop: EpisodeLoop) -> Iterator[Episodes]:
    """End the episodes in progress, and yield their rows. A run always continues after one."""
    state = loop.lane_state
    abandoned_mask = state["in_episode"] & (state["episode_steps"] > 0)
    rows = [(*record, ENDED_ABANDONED) for record in state[abandoned_mask][_ROW_FIELDS].tolist()]
    state["episodes"] += abandoned_mask
    loop.abandon_episodes()
    if rows:
        yield Episodes(np.array(rows, EPISODE))
