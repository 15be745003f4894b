"""Metrics that the loop measures at evenly spaced steps: the reward rate and value errors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Self, override

import numpy as np

from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.interfaces import Capability, Description
from rlwire.glue.loop.episodes import NEVER, EpisodeLoop
from rlwire.glue.loop.events import Metrics
from rlwire.glue.loop.hooks import Hook, Pause, get_lanes
from rlwire.glue.loop.logs import create_metric_events
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.loop.snapshots import deserialize_record, serialize_record

_INTERVAL_WITHOUT_STEP_BUDGET = 1_000
_CHECKPOINT = np.dtype([("next_step", "i8"), ("last_step", "i8"), ("last_reward", "f8")])

Measure = Callable[[Ints], dict[str, Floats]]


class CheckpointHook(Hook):
    """Takes `measures`, and the reward rate of a continuing task, at the plan's checkpoints."""

    def __init__(self, pair: Pair, loop: EpisodeLoop, measures: Sequence[Measure]) -> None:
        budget = pair.budget
        self._lane_state = loop.lane_state
        self._records = np.zeros(len(loop.lane_state), _CHECKPOINT)
        self._next_step = self._records["next_step"]
        self._measures = list(measures)
        self._total_steps = budget.steps
        if pair.task.continuing:
            self._measures.insert(0, self._measure_reward_rate)
            self._total_steps = budget.steps or budget.episodes * budget.max_steps
        interval = -(-self._total_steps // pair.plan.checkpoints)
        self._interval = min(interval or _INTERVAL_WITHOUT_STEP_BUDGET, NEVER)
        self.depends_on_budget = bool(self._total_steps)

    @classmethod
    def create(cls, pair: Pair, loop: EpisodeLoop, agent_description: Description) -> Self | None:
        """Return a hook, or None if there is nothing to measure for `pair`."""
        task = pair.task
        if not pair.plan.checkpoints:
            return None
        measures: list[Measure] = []
        has_one_action = all(
            leaf.counts is not None and (leaf.counts == 1).all() for leaf in task.actions.leaves
        )
        has_values = Capability.VALUES in agent_description.capabilities
        if has_one_action and task.has_model and has_values:
            # Imported late, because it imports SciPy.
            from rlwire.glue.loop.prediction import ValueErrors

            measures.append(ValueErrors(pair.agent, pair.environment))
        return cls(pair, loop, measures) if measures or task.continuing else None

    @override
    def get_pause(self) -> Pause:
        return Pause(step=self._next_step)

    @override
    def get_due_mask(self) -> Array:
        due_mask: Array = self._lane_state["steps"] >= self._next_step
        due_mask &= ~self._lane_state["diverged"]
        return due_mask

    @override
    def on_pause(self, due_mask: Array) -> Iterator[Metrics]:
        lanes = get_lanes(due_mask)
        runs = self._lane_state["run"][lanes]
        steps = self._lane_state["steps"][lanes]
        for measure in self._measures:
            yield from create_metric_events(measure(lanes), runs, steps)
        final_step = min(self._total_steps, NEVER)
        upper_bounds = np.where(steps < final_step, final_step, NEVER)
        self._next_step[lanes] = np.minimum(steps + self._interval, upper_bounds)

    @override
    def snapshot(self, lane: int) -> bytes:
        return serialize_record(self._records, lane)

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        deserialize_record(self._records, lane, snapshot)

    def _measure_reward_rate(self, lanes: Ints) -> dict[str, Floats]:
        """Return the mean reward per step since the previous checkpoint."""
        current = self._lane_state[lanes]
        previous = self._records[lanes]
        self._records["last_step"][lanes] = current["steps"]
        self._records["last_reward"][lanes] = current["total_reward"]
        rewards = current["total_reward"] - previous["last_reward"]
        with np.errstate(invalid="ignore"):
            return {"reward": rewards / (current["steps"] - previous["last_step"])}
