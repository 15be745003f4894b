"""The episode loop. It treats local and remote sessions identically."""

from collections.abc import Callable, Sequence
from functools import cached_property
from time import monotonic
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rlwire.glue.arrays import Array, Batch, Bytes, Ints, assign, select
from rlwire.glue.interfaces import Agent, Environment, Timestep
from rlwire.glue.loop import snapshots
from rlwire.glue.loop.compiled import CompilableAgent, CompilableEnvironment, CompiledLoop
from rlwire.glue.loop.counters import (
    HAS_STOPPED,
    LANE_STATE,
    ROW_COUNT,
    ROWS_PER_REPORT,
    StepCounter,
)
from rlwire.glue.loop.events import ENDED_DIVERGED
from rlwire.glue.loop.plan import Budget
from rlwire.glue.numerics.binding import COMPLETED, KernelSequence, run_remaining_kernels
from rlwire.glue.validation.checks import ValueCheck

NEVER = 2**62
SECONDS_PER_REPORT = 0.1

# The fields of LANE_STATE that `restore` sets. The others come from the plan.
_RESTORED_FIELDS = (
    "episode_steps",
    "episode_return",
    "discounted_return",
    "reward_weight",
    "steps",
    "total_reward",
    "episodes",
    "in_episode",
)

# Called with `(lanes, actions, timestep)` after each environment step. It returns True to make
# `advance` return early, and must copy any array that it keeps.
Observer = Callable[[Ints, Batch, Timestep], bool]
# Called with `(lanes, timestep)` after each environment step that ends at least one episode.
EndObserver = Callable[[Ints, Timestep], None]


class EpisodeLoop:
    """Steps each lane until it is finished or reaches a pause.

    `advance` runs in compiled code if both sessions and all `observers` offer kernels, and there
    are no `end_observers`. Lanes then take turns, so their step counts may differ.

    The loop never writes to an array of a session, and holds none after `advance` returns.

    Attributes:
        lane_state: One LANE_STATE record per lane.
        lanes: The active lanes, which are neither finished nor paused.
        actions: The next action of each active lane.
    """

    def __init__(
        self,
        agent: Agent,
        environment: Environment,
        runs: Sequence[int],
        budget: Budget,
        *observers: Observer,
        memory: Any = None,
    ) -> None:
        self._agent = agent
        self._environment = environment
        self.observers = list(observers)
        self.end_observers: list[EndObserver] = []
        self.lane_state: Array = np.ndarray(len(runs), LANE_STATE, memory)
        self.lane_state[:] = np.zeros((), LANE_STATE)
        self.lane_state["run"] = runs
        self.lane_state["discount"] = environment.task.discount
        self.lane_state["step_budget"] = convert_limit(budget.steps)
        self.lane_state["episode_budget"] = convert_limit(budget.episodes)
        self.limit_episodes(budget.max_steps)
        self._counter = StepCounter(self.lane_state)
        self._status = self._counter.status.data  # A memoryview is faster to index.
        self._row_count = 0  # The value of ROW_COUNT before the current step.
        self._break_requested = False
        self._action_buffer = environment.task.actions.zeros(len(runs))  # Indexed by lane.
        self.lanes: Ints = np.arange(len(runs), dtype=np.int32)
        self.actions = self._action_buffer
        self.pause_at()

    def step(self) -> Timestep:
        """Step the environment and then the agent in each active lane.

        A lane that is between episodes is reset. The result is valid until the next step.
        """
        lanes = self.lanes
        timestep = self._environment.step(lanes, self._reset, self.actions)
        self._step_types[...] = timestep[0]  # Indexing is faster than attribute access.
        self._rewards[...] = timestep[1]
        has_event = run_remaining_kernels(self._count_table, 0, lanes) != COMPLETED
        if has_event and (row_count := self._status[ROW_COUNT]) != self._row_count:
            self._row_count = row_count
            timestep = Timestep(self._step_types, *timestep[1:])  # With the loop's truncations.
            for end_observer in self.end_observers:
                end_observer(lanes, timestep)
            self._break_requested |= row_count >= ROWS_PER_REPORT
        for observer in self.observers:
            if observer(lanes, self.actions, timestep):
                self._break_requested = True
        self.actions, diverged_lanes = self._agent.step(lanes, timestep)
        if diverged_lanes or (has_event and self._status[HAS_STOPPED]):
            for lane in diverged_lanes:
                self._end_diverged_run(lane)
            self.update_active_lanes()
        return timestep

    def advance(self, seconds: float) -> None:
        """Step at least once, until `seconds` have elapsed or a buffer must be emptied."""
        deadline = monotonic() + seconds
        compiled_loop = None if self.end_observers else self._compiled_loop
        if compiled_loop and (stages := compiled_loop.bind_stages(self.observers)):
            self._store_actions()
            try:
                compiled_loop.advance(stages, deadline, self._end_diverged_run)
            finally:
                self.update_active_lanes()
            return
        step = self.step
        self._break_requested = False
        while len(self.lanes):
            step()
            if self._break_requested or monotonic() >= deadline:
                self.actions = tuple([leaf.copy() for leaf in self.actions])
                break

    def abandon_episodes(self) -> None:
        """Discard the current episodes without logging them, so that each lane resets next."""
        self.lane_state["in_episode"] = False
        self.update_active_lanes()

    def limit_episodes(self, max_steps: int) -> None:
        """Truncate episodes after `max_steps` steps. 0 means no limit."""
        self.lane_state["max_steps"] = convert_limit(max_steps)

    def pause_at(self, *, step: ArrayLike = NEVER, episode: ArrayLike = NEVER) -> None:
        """Pause each lane when its run has taken `step` steps or ended `episode` episodes.

        Each argument is a scalar, or has one entry per lane.
        """
        self.lane_state["pause_at_step"] = step
        self.lane_state["pause_at_episode"] = episode
        self.update_active_lanes()

    def update_active_lanes(self) -> None:
        """Recompute `lanes` and `actions` from `lane_state`."""
        counter = self._counter
        assign(self._action_buffer, self.lanes, self.actions)
        self.lanes = counter.find_active_lanes()
        self.actions = select(self._action_buffer, self.lanes)
        lane_count = len(self.lanes)
        self._step_types = counter.step_types[:lane_count]
        self._rewards = counter.rewards[:lane_count]
        self._reset: Bytes = counter.reset[:lane_count]
        self._reset[...] = ~self.lane_state["in_episode"][self.lanes]
        self._status[HAS_STOPPED] = 0
        self._row_count = self._status[ROW_COUNT]

    def take_rows(self) -> Array:
        """Return the episodes that ended since the last call. Call it after each `advance`."""
        rows = self._counter.rows[: self._status[ROW_COUNT]].copy()
        self._status[ROW_COUNT] = self._row_count = 0
        return rows

    def snapshot(self, lane: int) -> bytes:
        """Serialize the counters and the next action of `lane`."""
        assign(self._action_buffer, self.lanes, self.actions)
        counters = self.lane_state[lane : lane + 1].tobytes()
        return counters + snapshots.serialize_lane(self._action_buffer, lane)

    def restore(self, lane: int, snapshot: bytes) -> None:
        """Restore `lane`, but not its limits. Call `update_active_lanes` before the next step."""
        record = self.lane_state[lane]
        (saved,) = np.frombuffer(snapshot, LANE_STATE, 1)
        for name in _RESTORED_FIELDS:
            record[name] = saved[name]
        record["finished"] = (
            record["steps"] >= record["step_budget"]
            or record["episodes"] >= record["episode_budget"]
        )
        if record["in_episode"]:
            self._store_actions()
            snapshots.deserialize_lane(self._action_buffer, lane, snapshot[LANE_STATE.itemsize :])
            check = ValueCheck(self._environment.task.actions, "action", "the snapshot")
            check.check_all(select(self._action_buffer, slice(lane, lane + 1)))

    @cached_property
    def _count_table(self) -> Any:
        return KernelSequence([self._counter.kernel]).table

    @cached_property
    def _compiled_loop(self) -> CompiledLoop | None:
        agent = self._agent
        environment = self._environment
        if isinstance(agent, CompilableAgent) and isinstance(environment, CompilableEnvironment):
            return CompiledLoop(agent, environment, self._counter, self._action_buffer[0])
        return None

    def _store_actions(self) -> None:
        """Move `actions` to the buffer, where `update_active_lanes` will not overwrite changes."""
        assign(self._action_buffer, self.lanes, self.actions)
        self.lanes = self.lanes[:0]
        self.actions = select(self.actions, slice(0))

    def _end_diverged_run(self, lane: int) -> None:
        record = self.lane_state[lane]
        rows = self._counter.rows
        row_count = self._status[ROW_COUNT]
        if record["in_episode"]:
            rows[row_count] = (
                *record[["run", "episodes", "episode_steps"]].item(),
                *record[["episode_return", "discounted_return"]].item(),
                ENDED_DIVERGED,
            )
            self._status[ROW_COUNT] += 1
        else:  # It diverged on the last step of an episode, whose row is still in the buffer.
            row_indices = np.flatnonzero(rows["run"][:row_count] == record["run"])
            rows["outcome"][row_indices[-1]] = ENDED_DIVERGED
        record["in_episode"] = False
        record["finished"] = True
        record["diverged"] = True


def convert_limit(limit: int) -> int:
    """Convert a `limit` in which 0 means none to a value that counters can be compared with."""
    return min(limit or NEVER, NEVER)
