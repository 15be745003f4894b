"""Sessions in which a script or a Stable-Baselines3 algorithm steps a vector of copies."""

import copy
import functools
import pickle
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, override

from rlwire.agents.user_code.script_copies import CopyResult
from rlwire.agents.user_code.session import PythonAgent, is_non_finite
from rlwire.glue.arrays import Ints
from rlwire.glue.errors import Diverged, ProtocolError
from rlwire.glue.interfaces import ALSO_TRUNCATED, Decision, RunInfo, Timestep
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import FIRST, MID, TERMINATED, Task
from rlwire.glue.user_code.base import UserFactory
from rlwire.glue.user_code.loading import wrap_user_error
from rlwire.glue.user_code.values import BatchWriter, copy_value


@dataclass
class _VectorState:
    """The timesteps that one run has received since its vector last stepped, and its counters."""

    episode_steps: list[int]  # For each copy.
    step_count: int = 0
    has_started: bool = False
    previous_results: list[CopyResult] = field(default_factory=list)
    results: dict[int, CopyResult] = field(default_factory=dict)  # By copy.


class VectorAgent(PythonAgent):
    """Collects the timesteps of a run's copies, and steps its script once it has all of them.

    Copies are consecutive lanes. A run's other requests, and its evaluation, name its first lane.
    """

    def __init__(
        self,
        factory: UserFactory,
        options: OptionTexts,
        seeds: Sequence[int],
        task: Task,
        runs: Sequence[RunInfo],
    ) -> None:
        self._copy_count = count = runs[0].num_envs if runs else 1
        if count > 1 and len(seeds) != count:
            raise ProtocolError(f"a run with num_envs {count} has {len(seeds)} lanes.")
        super().__init__(factory, options, seeds[::count], task, runs[::count])
        self.capabilities = factory.constructor.get_capabilities()
        self._step_budget = runs[0].steps if runs else 0
        self._states = [_VectorState([0] * count) for _ in self._instances]
        self._copy_writer = BatchWriter(task.actions, len(seeds), "action", factory.name)

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        if not self._is_learning:
            return super().step(lanes, timestep)
        self._global_rngs.swap_in()
        self._has_stepped = True
        observations = self._read_observations(timestep.observations)
        rewards = timestep.rewards.tolist()
        step_types = timestep.step_types.tobytes()
        diverged_lanes = []
        for row, lane in enumerate(lanes.tolist()):
            index, copy_index = divmod(lane, self._copy_count)
            info = copy_value(dict(timestep.info[row])) if timestep.info else {}
            state = self._states[index]
            self._add_result(
                state, copy_index, step_types[row], rewards[row], observations[row], info
            )
            if not self._is_complete(state):
                continue
            first_row = row - self._copy_count + 1
            actions = None
            try:
                actions = self._step_script(self._instances[index], state)
                for offset, action in enumerate(actions or ()):
                    self._copy_writer.write_value(first_row + offset, offset, action)
            except (Exception, SystemExit) as error:
                if not (isinstance(error, Diverged) or is_non_finite(actions)):
                    raise wrap_user_error(error, self._name)  # noqa: B904
                diverged_lanes += lanes[first_row : row + 1].tolist()
        return Decision(self._copy_writer.get_rows(len(step_types)), diverged_lanes)

    def _add_result(
        self,
        state: _VectorState,
        copy_index: int,
        step_type: int,
        reward: float,
        observation: Any,
        info: dict[str, Any],
    ) -> None:
        if step_type == FIRST:
            transition = state.results.get(copy_index, CopyResult(None, None)).transition
            if state.has_started and not transition:  # An abandoned episode appears truncated.
                previous = state.previous_results
                last_observation = previous[copy_index].get_latest()[0] if previous else observation
                transition = (last_observation, 0.0, False, True, {})
            state.results[copy_index] = CopyResult(transition, (observation, info))
            state.episode_steps[copy_index] = 0
            return
        state.step_count += 1
        state.episode_steps[copy_index] += 1
        terminated = step_type == TERMINATED
        truncated = bool(info.pop(ALSO_TRUNCATED, False)) or not (terminated or step_type == MID)
        is_last_step = 0 <= self._step_budget - state.step_count < self._copy_count
        if is_last_step and truncated and not terminated:  # The budget does not end an episode.
            truncated = state.episode_steps[copy_index] == self._task.step_limit
        transition = (observation, reward, terminated, truncated, info)
        state.results[copy_index] = CopyResult(transition, None)

    def _is_complete(self, state: _VectorState) -> bool:
        """Return whether every copy has its next observation, or the budget is exhausted."""
        if len(state.results) < self._copy_count:
            return False
        return 0 < self._step_budget == state.step_count or all(
            first or (transition and not (transition[2] or transition[3]))
            for transition, first in state.results.values()
        )

    def _step_script(self, agent: Any, state: _VectorState) -> list[Any] | None:
        """Return the results to the script, and return its next actions, or None at the end."""
        results = [state.results.pop(index) for index in range(self._copy_count)]
        state.previous_results = results
        if not state.has_started:
            state.has_started = True
            actions: list[Any] = agent.start(results, {})
        elif state.step_count == self._step_budget:
            agent.end(0.0, results, False, {})
            return None
        else:
            actions = agent.step_copies(results, state.step_count)
        return actions

    @override
    def _get_lane_state(self, lane: int) -> Any:
        state = self._states[lane]
        counters = {
            name: getattr(state, name) for name in ("episode_steps", "step_count", "has_started")
        }
        return super()._get_lane_state(lane) | {"copies": counters}

    @override
    def _set_lane_state(self, lane: int, state: Any) -> None:
        super()._set_lane_state(lane, state)
        self._states[lane].episode_steps = list(map(int, state["copies"]["episode_steps"]))
        self._states[lane].has_started = bool(state["copies"]["has_started"])
        self._states[lane].step_count = int(state["copies"]["step_count"])


class _Replay(NamedTuple):
    """A snapshot from a call to `allow_snapshot`, and the session's steps since then."""

    snapshot: bytes
    steps: list[tuple[Ints, Timestep]]


class VectorScriptSession(VectorAgent):
    """Takes the snapshots of scripts that take `envs`.

    Such a script can be pickled only while it calls `allow_snapshot`, but a snapshot is requested
    while it waits in `envs.step`. So the first request fails, and has the script pickled at its
    next call. The second request returns that pickle with the steps to replay after it.
    """

    @override
    def _add_lane(self, seed: int) -> None:
        lane = len(self._instances)
        super()._add_lane(seed)
        self._instances[lane].on_snapshot_point = functools.partial(self._start_replay_log, lane)
        self._requested_lanes: set[int] = set()
        self._replays: dict[int, _Replay] = {}
        self._is_at_snapshot_point = False

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        if self._is_learning:
            for replay in self._replays.values():
                replay.steps.append(copy.deepcopy((lanes, timestep)))
        return super().step(lanes, timestep)

    def _start_replay_log(self, lane: int) -> None:
        # The steps of a session with several runs could not be replayed for one of them.
        if lane in self._requested_lanes and len(self._instances) == 1:
            self._requested_lanes.remove(lane)
            self._is_at_snapshot_point = True
            try:
                if snapshot := self.snapshot(lane):
                    self._replays[lane] = _Replay(snapshot, [])
            finally:
                self._is_at_snapshot_point = False

    @override
    def _get_named_objects(self, lane: int) -> dict[str, Any]:
        return super()._get_named_objects(lane) | {"envs": self._instances[lane].envs}

    @override
    def _get_object_states(self, lane: int) -> list[Any]:
        if self._is_at_snapshot_point:
            return super()._get_object_states(lane)
        if lane not in self._replays:
            self._requested_lanes.add(lane)
            raise pickle.PicklingError(f"{self._name} has not yet called allow_snapshot")
        return [self._replays.pop(lane)]

    @override
    def _set_object_states(self, lane: int, states: list[Any]) -> None:
        (replay,) = states
        if not isinstance(replay, _Replay):
            return super()._set_object_states(lane, states)
        self._states[lane].results.clear()
        self.restore(lane, replay.snapshot)
        self._instances[lane].continue_script()
        for lanes, timestep in replay.steps:
            self.step(lanes, timestep)
