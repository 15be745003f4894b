"""Checks by replay that an environment's snapshot is complete enough to evaluate from."""

from collections.abc import Generator, Iterable
from time import monotonic
from typing import NamedTuple, override

import numpy as np

from rlwire.glue.arrays import Batch, Ints, select
from rlwire.glue.errors import OptionError, ProtocolError, UserCodeError
from rlwire.glue.interfaces import Environment, SnapshotSupport, Timestep
from rlwire.glue.loop.episodes import NEVER, SECONDS_PER_REPORT, EpisodeLoop
from rlwire.glue.loop.events import Event, Progress
from rlwire.glue.loop.hooks import Hook, Pause
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.loop.snapshots import serialize_lane
from rlwire.glue.task import FIRST, TERMINATED

# State that a snapshot omits drifts during training, so the latest sample is the best. The earlier
# ones are for a run in which no later episode starts.
_SAMPLE_FRACTIONS = (0.0, 0.5, 0.9)
_MIN_SAMPLE_STEPS = 16
_MAX_SAMPLE_STEPS = 1_000
_LANE = 0  # All lanes run the same code.


class _RecordedStep(NamedTuple):
    is_reset: bool
    actions: Batch
    result_hash: int


class EnvironmentSnapshotCheck(Hook):
    """Samples a snapshot of the training environment, and records the steps that follow it.

    A sample covers a whole episode, up to _MAX_SAMPLE_STEPS steps.
    """

    def __init__(self, pair: Pair, loop: EpisodeLoop) -> None:
        budget = pair.budget
        self._environment = pair.environment
        self._observers = loop.observers
        self._record = loop.lane_state[_LANE]  # A view, which the loop updates.
        self._lane_count = len(loop.lane_state)
        self._counter = "steps" if budget.steps else "episodes"
        total = min(budget.steps or budget.episodes, NEVER)
        self._sample_points = sorted({int(fraction * total) for fraction in _SAMPLE_FRACTIONS})
        is_always_in_episode = pair.is_single_episode or pair.plan.num_envs > 1
        self._samples_mid_episode = (
            is_always_in_episode and self._environment.snapshots == SnapshotSupport.ANY_STEP
        )
        self._snapshot = b""
        self._steps: list[_RecordedStep] = []
        self._is_recording = False
        self._has_started = False

    @override
    def get_pause(self) -> Pause | None:
        if not self._has_started:  # Any run has been restored by now, and none has stepped.
            self._has_started = True
            self.on_advance()
        if not self._sample_points:
            return None
        limits = {name: np.full(self._lane_count, NEVER) for name in ("steps", "episodes")}
        if self._record[self._counter] >= self._sample_points[0]:
            limits["episodes"][_LANE] = self._record["episodes"] + 1
        else:
            limits[self._counter][_LANE] = self._sample_points[0]
        return Pause(limits["steps"], limits["episodes"])

    @override
    def on_advance(self) -> Iterable[Event]:
        position = self._record[self._counter]
        is_due = self._sample_points and position >= self._sample_points[0]
        can_sample = self._samples_mid_episode or not self._record["in_episode"]
        if is_due and can_sample and not self._record["finished"]:
            self._sample_points = [point for point in self._sample_points if point > position]
            if snapshot := self._environment.snapshot(_LANE):
                self._snapshot = snapshot
                self._steps = []
                self._is_recording = True
        if self._record_step in self._observers:
            self._observers.remove(self._record_step)
        if self._is_recording:
            self._observers.append(self._record_step)
        return ()

    def replay_steps(self, environment: Environment) -> Generator[Progress, None, bool]:
        """Return whether `environment` reproduces the latest sample. Yield heartbeats meanwhile."""
        if not self._steps:
            return True
        lanes = np.array([_LANE], np.int32)
        heartbeat_time = monotonic() + SECONDS_PER_REPORT
        try:
            environment.restore(_LANE, self._snapshot)
            for step in self._steps:
                reset = np.array([step.is_reset], np.uint8)
                if _hash_result(environment.step(lanes, reset, step.actions)) != step.result_hash:
                    return False
                if monotonic() >= heartbeat_time:
                    heartbeat_time = monotonic() + SECONDS_PER_REPORT
                    yield Progress(0)
        except OptionError, ProtocolError, UserCodeError:
            return False
        return True

    def _record_step(self, lanes: Ints, actions: Batch, timestep: Timestep) -> bool:
        if not self._is_recording or lanes[0] != _LANE:
            return False
        step_type = timestep.step_types[0]
        lane_actions = select(actions, np.array([0]))
        self._steps.append(_RecordedStep(step_type == FIRST, lane_actions, _hash_result(timestep)))
        max_steps = _MIN_SAMPLE_STEPS if step_type >= TERMINATED else _MAX_SAMPLE_STEPS
        self._is_recording = len(self._steps) < max_steps
        return not self._is_recording


def _hash_result(timestep: Timestep) -> int:
    """Hash the first lane of `timestep`, except for truncation, which the loop may have added."""
    step_type = timestep.step_types[0]
    reward = 0.0 if step_type == FIRST else float(timestep.rewards[0])
    observation = serialize_lane(timestep.observations, 0)
    return hash((bool(step_type == TERMINATED), reward.hex(), observation))
