"""Runs the episode loop in compiled code, if the environment, the agent and each observer can.

A step is a sequence of bound kernels: the environment's, the counter's, the observers' and the
agent's. They are the kernels that each `step` method runs, so the rows do not depend on the loop.
Lanes are stepped in small groups. The lanes of a group hide each other's latency, and their
weights stay in the CPU's cache for many steps.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from rlwire.glue.arrays import Array, Bytes, Ints
from rlwire.glue.interfaces import Agent, Environment, Timestep
from rlwire.glue.limits import MAX_LANES
from rlwire.glue.loop.counters import ROW_COUNT, ROWS_PER_REPORT, StepCounter, is_active
from rlwire.glue.numerics.binding import COMPLETED, BoundKernel, KernelSequence, run_kernels
from rlwire.glue.numerics.compilation import inline, vector_kernel
from rlwire.glue.task import Task

MAX_GROUP_LANES = 16
GROUP_CACHE_BYTES = 32 * 1024  # A group has as many lanes as fit in this working set.
_CALL_SECONDS = 0.02  # The target duration of one compiled call, during which Ctrl-C must wait.


_is_lane_active = inline(is_active)


class CompilableEnvironment(Environment):
    """An environment with Discrete actions and no `info`, whose step consists of kernels."""

    has_masks = False  # Whether its kernels write `Timestep.masks`.

    @abstractmethod
    def bind_step(self, reset: Bytes, actions: Ints, timestep: Timestep) -> list[BoundKernel]:
        """Return kernels without handlers that read `reset` and `actions`, and write `timestep`."""


class CompilableAgent(Agent):
    """An agent whose step may consist of kernels."""

    max_batch_size = MAX_LANES  # The maximum length of the arrays that `bind_step` accepts.

    @abstractmethod
    def bind_step(self, timestep: Timestep, choices: Ints) -> list[BoundKernel]:
        """Return the stages that read `timestep`, and write each action's index to `choices`.

        They are valid until another method of the agent is called.
        """


class CompilableObserver(ABC):
    """An observer of the loop that offers kernels."""

    @abstractmethod
    def bind_step(self, actions: Sequence[Array], timestep: Timestep) -> list[BoundKernel]:
        """Return kernels without handlers that observe `actions` and the resulting `timestep`."""


class _Stop(NamedTuple):
    """Where `_step_groups` returned."""

    consumed_count: int  # The number of lanes in the groups that it started.
    step_count: int  # Summed over the lanes, including resets.
    stage: int  # The stage that requested its handler in the last group, or COMPLETED.
    group_size: int


class CompiledLoop:
    """Steps the active lanes of `counter` in turn.

    Args:
        agent: The agent session.
        environment: The environment session.
        counter: The lanes' counters and limits.
        next_actions: The next action of each lane, which is updated in place.
    """

    def __init__(
        self,
        agent: CompilableAgent,
        environment: CompilableEnvironment,
        counter: StepCounter,
        next_actions: Ints,
    ) -> None:
        self._agent = agent
        self._counter = counter
        self._next_actions = next_actions
        footprints = agent.footprint, environment.footprint
        step_bytes = sum(footprint.step_bytes or footprint.lane_bytes for footprint in footprints)
        cached_lane_count = max(GROUP_CACHE_BYTES // max(step_bytes, 1), 1)
        size = min(len(next_actions), MAX_GROUP_LANES, cached_lane_count, agent.max_batch_size)
        self._group_lanes = np.zeros(size, np.int32)
        self._actions = np.zeros(size, np.int32)
        self._timestep = allocate_timestep(environment.task, size, environment.has_masks)._replace(
            step_types=counter.step_types[:size], rewards=counter.rewards[:size]
        )
        self._counted_stages = [
            *environment.bind_step(counter.reset, self._actions, self._timestep),
            counter.kernel,
        ]
        self._waiting_lanes = self._group_lanes[:0]  # The rest of the current round.
        self._max_step_count = 1
        self._steps_per_second = 0.0

    def bind_stages(self, observers: Sequence[Any]) -> KernelSequence | None:
        """Return the stages of one step, or None if any of them needs Python in every step."""
        stages = list(self._counted_stages)
        for observer in observers:
            if not isinstance(observer, CompilableObserver):
                return None
            stages += observer.bind_step((self._actions,), self._timestep)
        sequence = KernelSequence([*stages, *self._agent.bind_step(self._timestep, self._actions)])
        return sequence if sequence.is_compiled else None

    def advance(
        self,
        stages: KernelSequence,
        deadline: float,
        end_diverged_run: Callable[[int], None],
    ) -> None:
        """Step until `deadline`, until no lane is active, or until the row buffer is full.

        Args:
            stages: The result of `bind_stages`.
            deadline: A time of `monotonic`. At least one step is taken.
            end_diverged_run: Called with each lane that diverges.
        """
        counter = self._counter
        has_stepped = False
        while len(active_lanes := counter.find_active_lanes()):
            if not len(self._waiting_lanes):
                self._waiting_lanes = active_lanes
            start_time = monotonic()
            is_full = counter.status[ROW_COUNT] >= ROWS_PER_REPORT
            if is_full or (has_stepped and start_time >= deadline):
                return
            seconds = min(deadline - start_time, _CALL_SECONDS)
            step_count = min(self._max_step_count, int(seconds * self._steps_per_second))
            stop = self._step_waiting_lanes(stages, max(step_count // len(active_lanes), 1))
            if stop.step_count:
                has_stepped = True
                # Growth is limited, because the steps so far may have been unusually cheap.
                self._max_step_count = max(self._max_step_count, 2 * stop.step_count)
                self._steps_per_second = stop.step_count / max(monotonic() - start_time, 1e-6)
            if stop.stage != COMPLETED:
                lanes = self._group_lanes[: stop.group_size]
                for lane in stages.resume(lanes, stop.stage):
                    end_diverged_run(lane)
                self._next_actions[lanes] = self._actions[: stop.group_size]

    def _step_waiting_lanes(self, stages: KernelSequence, steps_per_lane: int) -> _Stop:
        counter = self._counter
        result = _step_groups(
            stages.table,
            len(self._counted_stages),
            self._waiting_lanes,
            steps_per_lane,
            counter.lane_state,
            counter.status,
            self._next_actions,
            (self._group_lanes, counter.reset, self._actions),
        )
        stop = _Stop(*result)
        self._waiting_lanes = self._waiting_lanes[stop.consumed_count :]
        return stop


def allocate_timestep(task: Task, lane_count: int, has_masks: bool) -> Timestep:
    """Return zeroed arrays for a step of `lane_count` lanes. Masks require Discrete actions."""
    action_space: Any = task.action_space
    masks = np.zeros((lane_count, action_space.n), np.uint8) if has_masks else None
    step_types = np.zeros(lane_count, np.uint8)
    return Timestep(
        step_types, np.zeros(lane_count), task.observations.zeros(lane_count), (), masks
    )


@vector_kernel
def _step_groups(
    table: Any,
    counted_stage_count: int,
    lanes: Ints,
    steps_per_lane: int,
    lane_state: Array,
    status: Array,
    next_actions: Ints,
    group: tuple[Ints, Bytes, Ints],
) -> tuple[int, int, int, int]:
    """Step each group of `lanes` up to `steps_per_lane` times. Return the fields of `_Stop`."""
    group_lanes, _, actions = group
    consumed_count = step_count = 0
    while consumed_count < len(lanes) and status[ROW_COUNT] < ROWS_PER_REPORT:
        candidates = lanes[consumed_count : consumed_count + len(group_lanes)]
        consumed_count += len(candidates)
        remaining_count = steps_per_lane
        while remaining_count and status[ROW_COUNT] < ROWS_PER_REPORT:
            stepped_lanes = group_lanes[: _load_group(candidates, lane_state, next_actions, group)]
            if not len(stepped_lanes):
                break
            has_event = False  # The counter's result, after which the group may have to shrink.
            while remaining_count and not has_event:
                remaining_count -= 1
                step_count += len(stepped_lanes)
                has_event = run_kernels(table, 0, counted_stage_count, stepped_lanes) != COMPLETED
                stage = run_kernels(table, counted_stage_count, len(table), stepped_lanes)
                if stage != COMPLETED:
                    return consumed_count, step_count, stage, len(stepped_lanes)
            for i, lane in enumerate(stepped_lanes):
                next_actions[lane] = actions[i]
    return consumed_count, step_count, COMPLETED, 0


@inline
def _load_group(
    candidates: Ints, lane_state: Array, next_actions: Ints, group: tuple[Ints, Bytes, Ints]
) -> int:
    """Write the inputs of the active lanes among `candidates` to `group`. Return their count."""
    group_lanes, reset, actions = group
    size = 0
    for lane in candidates:
        if _is_lane_active(lane_state[lane]):
            group_lanes[size] = lane
            reset[size] = not lane_state[lane].in_episode
            actions[size] = next_actions[lane]
            size += 1
    return size
