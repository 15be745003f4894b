"""The loop of one run whose agent learns from several copies of the environment, in lockstep."""

from typing import Any, override

import numpy as np

from rlwire.glue.arrays import Array, Batch, Ints, assign, select
from rlwire.glue.interfaces import Agent, Decision, Timestep
from rlwire.glue.loop import snapshots
from rlwire.glue.loop.continuation import abandon_episodes, select_snapshot_sessions
from rlwire.glue.loop.digests import TimestepDigests
from rlwire.glue.loop.episodes import NEVER, EpisodeLoop
from rlwire.glue.loop.events import ENDED_BUDGET, ENDED_DIVERGED, EPISODE
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.loop.plan import Budget
from rlwire.glue.loop.reconnection import EpisodesLostError
from rlwire.glue.task import MID, TERMINATED, TRUNCATED


class _IdleAgent(Agent):
    """Stands in for the agent in the loop over the copies, whose actions `VectorLoop` sets."""

    def __init__(self, actions: Batch) -> None:
        self._actions = actions

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        return Decision(select(self._actions, slice(len(lanes))))


class VectorLoop(EpisodeLoop):
    """Presents the run to the hooks as one lane, whose counters are sums over its copies.

    An inner loop steps the copies, and counts and truncates their episodes. A copy whose episode
    ends is reset in the same step. The agent receives the ended copies first, and then all copies
    together, with FIRST in place of each end. So the run is always in an episode.

    Observers receive the steps of copy 0, which form a valid sequence for lane 0. The digests that
    verify a snapshot receive those of every copy.
    """

    def __init__(self, pair: Pair, memory: Any = None) -> None:
        budget = pair.budget
        copy_count = pair.plan.num_envs
        super().__init__(pair.agent, pair.environment, pair.run_indices, budget, memory=memory)
        self._copy_loop = EpisodeLoop(
            _IdleAgent(pair.task.actions.zeros(copy_count)),
            pair.environment,
            pair.run_indices * copy_count,
            Budget(steps=budget.steps // copy_count, max_steps=budget.max_steps),
        )
        self._copy_state = self._copy_loop.lane_state
        _, self._snapshot_session = select_snapshot_sessions(pair, self._copy_loop)
        self._copy_lanes = np.arange(copy_count, dtype=np.int32)
        self._run_lanes = np.zeros(copy_count, np.int32)
        self._record = self.lane_state[0]  # A view.
        self._row_chunks: list[Array] = []

    @override
    def step(self) -> Timestep:
        """Step every copy, reset those whose episodes end, and step the agent."""
        try:
            return self._step_copies()
        except EpisodesLostError:
            self._abandon_copies()
            raise

    def _step_copies(self) -> Timestep:
        record = self._record
        actions = self._copy_loop.actions
        timestep = self._copy_loop.step()
        if record["in_episode"]:
            record["steps"] += len(self._copy_lanes)
            record["total_reward"] += timestep.rewards.sum()
        record["in_episode"] = True
        record["episode_steps"] = self._copy_state["episode_steps"][0]
        self._notify_observers(self._copy_lanes, actions, timestep)
        has_ended = max(timestep.step_types.tobytes()) >= TERMINATED
        if has_ended:
            timestep = _select_rows(timestep, self._copy_lanes)  # The resets would overwrite it.
            is_diverged = self._end_episodes(timestep)
        else:
            is_diverged = self._step_agent(timestep)
        if has_ended or is_diverged:
            self._collect_rows(is_diverged)
        if has_ended or is_diverged or record["steps"] >= record["pause_at_step"]:
            self.update_active_lanes()
        return timestep

    @override
    def take_rows(self) -> Array:
        rows = np.concatenate([np.empty(0, EPISODE), *self._row_chunks])
        self._row_chunks = []
        return rows

    @override
    def snapshot(self, lane: int) -> bytes:
        """Serialize the counters, the actions, and every copy but the run's own lane 0."""
        copies = self._copy_lanes.tolist()
        sections = [
            super().snapshot(lane),
            *map(self._copy_loop.snapshot, copies),
            *map(self._snapshot_session.snapshot, copies[1:]),
        ]
        return snapshots.join_sections(sections) if all(sections) else b""

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        copies = self._copy_lanes.tolist()
        run_section, *sections = snapshots.split_sections(snapshot)
        super().restore(lane, run_section)
        for copy, section in zip(copies, sections[: len(copies)], strict=True):
            self._copy_loop.restore(copy, section)
        for copy, section in zip(copies[1:], sections[len(copies) :], strict=True):
            self._snapshot_session.restore(copy, section)
        self._copy_loop.update_active_lanes()

    def _notify_observers(self, copies: Ints, actions: Batch, timestep: Timestep) -> None:
        for observer in self.observers:
            for row in np.flatnonzero((copies == 0) | isinstance(observer, TimestepDigests)):
                rows = np.array([row], np.int32)
                step = select(actions, rows), _select_rows(timestep, rows)
                self._break_requested |= observer(self._run_lanes[:1], *step)

    def _step_agent(self, timestep: Timestep) -> bool:
        """Get the next action of every copy, and return whether the agent diverged."""
        actions, diverged_lanes = self._agent.step(self._copy_lanes, timestep)
        # An evaluation would overwrite the agent's arrays.
        self._copy_loop.actions = tuple([leaf.copy() for leaf in actions])
        self.actions = select(self._copy_loop.actions, slice(1))
        return bool(diverged_lanes)

    def _end_episodes(self, timestep: Timestep) -> bool:
        """Handle a step in which episodes ended, and return whether the agent diverged."""
        ended_lanes = self._copy_lanes[timestep.step_types >= TERMINATED]
        complete_lanes = ended_lanes[~self._copy_state["truncated_by_budget"][ended_lanes]]
        logged_lanes = complete_lanes[: self._count_remaining_episodes()]
        for end_observer in self.end_observers:
            end_observer(self._run_lanes[: len(logged_lanes)], _select_rows(timestep, logged_lanes))
        if self._agent.step(ended_lanes, _select_rows(timestep, ended_lanes)).diverged:
            return True
        if self._copy_state["finished"].all():
            return False
        self._copy_loop.pause_at(step=np.where(self._copy_state["in_episode"], 0, NEVER))
        reset_actions = self._copy_loop.actions
        try:
            first = self._copy_loop.step()
        except EpisodesLostError:  # The agent still receives this step of the other copies.
            if len(lanes := self._copy_lanes[timestep.step_types == MID]):
                timestep.step_types[lanes] = TRUNCATED
                self._agent.step(lanes, _select_rows(timestep, lanes))
            raise
        finally:
            self._copy_loop.pause_at()
        self._notify_observers(ended_lanes, reset_actions, first)
        return self._step_agent(_replace_rows(timestep, ended_lanes, first))

    def _count_remaining_episodes(self) -> int:
        # Abandoned episodes may have spent the budget, but they never end a run.
        return max(int(self._record["episode_budget"] - self._record["episodes"]), 1)

    def _abandon_copies(self) -> None:
        """End every copy's episode after a disconnection, so that the next step resets them all."""
        self._collect_rows(is_diverged=False)
        for event in abandon_episodes(self._copy_loop):
            self._add_rows(event.rows)
        self._record["in_episode"] = False

    def _add_rows(self, rows: Array) -> None:
        rows["episode"] = self._record["episodes"] + np.arange(len(rows))
        self._record["episodes"] += len(rows)
        self._row_chunks.append(rows)

    def _collect_rows(self, is_diverged: bool) -> None:
        """Number the episodes that ended in this step, and update the run's counters."""
        record = self._record
        if is_diverged:
            self._copy_loop._end_diverged_run(0)
        rows = self._copy_loop.take_rows()
        # Complete episodes come first, so that they keep their numbers under a larger budget.
        rows = rows[np.argsort(rows["outcome"] >= ENDED_BUDGET, kind="stable")]
        rows = rows[: self._count_remaining_episodes()]
        if is_diverged and ENDED_DIVERGED not in rows["outcome"]:
            rows["outcome"][-1] = ENDED_DIVERGED
        self._add_rows(rows)
        record["diverged"] = is_diverged
        record["finished"] = (
            is_diverged
            or record["steps"] >= record["step_budget"]
            or (len(rows) > 0 and record["episodes"] >= record["episode_budget"])
        )
        record["in_episode"] = not record["finished"]


def _select_rows(timestep: Timestep, rows: Ints) -> Timestep:
    """Return a copy of `rows` of `timestep`. Scripts read masks from `info`, so it has none."""
    info = timestep.info or [{}] * len(timestep.rewards)
    return Timestep(
        timestep.step_types[rows],
        timestep.rewards[rows],
        select(timestep.observations, rows),
        [info[row] for row in rows.tolist()],
    )


def _replace_rows(timestep: Timestep, rows: Ints, replacement: Timestep) -> Timestep:
    """Overwrite `rows` of `timestep`, which is a result of `_select_rows`, and return it."""
    timestep.step_types[rows] = replacement.step_types
    timestep.rewards[rows] = replacement.rewards
    assign(timestep.observations, rows, replacement.observations)
    info = list(timestep.info)
    for index, row in enumerate(rows.tolist()):
        info[row] = replacement.info[index] if replacement.info else {}
    return timestep._replace(info=info)
