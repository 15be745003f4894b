"""Greedy episodes with learning disabled, during training and at its end."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple, override

import numpy as np

from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Description, Environment, SnapshotSupport
from rlwire.glue.limits import MIB
from rlwire.glue.loop import snapshots
from rlwire.glue.loop.episodes import SECONDS_PER_REPORT, EpisodeLoop, convert_limit
from rlwire.glue.loop.evaluation_environments import EvaluationEnvironment
from rlwire.glue.loop.events import Episodes, Event, Progress
from rlwire.glue.loop.hooks import Hook, Pause, get_lanes
from rlwire.glue.loop.logs import InfoLog, create_metric_events
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.loop.plan import CONTINUING_EPISODE_STEPS, Budget, derive_seeds
from rlwire.glue.loop.reconnection import EpisodesLostError
from rlwire.glue.loop.recording import RecordingHook
from rlwire.glue.metrics import sanitize_metric_name

_MAX_EPISODE_STEPS = 100_000  # A greedy policy can cycle forever.
_MAX_DEFERRED_BYTES_PER_LANE = 64 * MIB
_STEP_COUNT_BYTES = 8
_SCHEDULE = np.dtype([("next_episode", "i8"), ("next_step", "i8"), ("evaluation_count", "i8")])


class _DeferredAgent(NamedTuple):
    """A snapshot of the agent in mid-episode, to be evaluated when that episode ends."""

    trained_steps: int
    snapshot: bytes


class EvaluationHook(Hook):
    """Evaluates each run on the plan's schedule, in the environment that `source` provides.

    An evaluation that is due in mid-episode runs there if the agent and `source` support that.
    Otherwise it is deferred to the end of the episode. It then uses a snapshot of the agent from
    the step at which it was due, if the agent could take one.
    """

    defers_run_end = True  # The final evaluation is faster with all lanes in one batch.

    def __init__(
        self,
        pair: Pair,
        loop: EpisodeLoop,
        source: EvaluationEnvironment,
        agent_description: Description,
    ) -> None:
        plan = pair.plan
        agent = pair.agent
        self._pair = pair
        self._agent = agent
        self._source = source
        self._lane_state = loop.lane_state
        max_steps = CONTINUING_EPISODE_STEPS if pair.task.continuing else _MAX_EPISODE_STEPS
        self._budget = Budget(max_steps=pair.budget.max_steps or max_steps)
        # A training script is suspended with its state, which may be too large to copy.
        is_script = agent.suspends and agent_description.isolated
        agent_snapshots = SnapshotSupport.NONE if is_script else agent.snapshots
        self._can_snapshot_mid_episode = agent_snapshots == SnapshotSupport.ANY_STEP
        # User code may modify its state, such as a step counter, even with learning disabled.
        self._always_restores_agent = bool(agent_snapshots) and agent_description.isolated
        self._can_interrupt = source.supports_mid_episode and (
            agent.suspends or self._can_snapshot_mid_episode
        )
        self._step_interval = convert_limit(plan.evaluate_steps)
        self._episode_interval = convert_limit(plan.evaluate_every)
        self._schedule = np.zeros(len(plan.runs), _SCHEDULE)
        self._next_step = self._schedule["next_step"]
        self._next_episode = self._schedule["next_episode"]
        self._next_step[:] = self._step_interval
        self._next_episode[:] = self._episode_interval
        self._deferred_agents: dict[int, deque[_DeferredAgent]] = {}  # By lane.
        self._has_reported_failure = False
        if pair.is_single_episode and not plan.evaluate_only:
            self._check_single_episode_schedule()

    @override
    def get_pause(self) -> Pause:
        episode = self._next_episode.copy()
        for lane in self._deferred_agents:
            record = self._lane_state[lane]
            episode[lane] = record["episodes"] + record["in_episode"]
        return Pause(self._next_step, episode)

    @override
    def get_due_mask(self) -> Array:
        state = self._lane_state
        due_mask: Array = state["steps"] >= self._next_step
        due_mask |= state["episodes"] >= self._next_episode
        due_mask &= ~state["finished"]
        deferred_lanes = list(self._deferred_agents)
        due_mask[deferred_lanes] |= ~state["in_episode"][deferred_lanes]
        due_mask &= ~state["diverged"]
        return due_mask

    @override
    def on_pause(self, due_mask: Array) -> Iterator[Event]:
        """Evaluate the due lanes, or defer some of them. A lane may be due again afterwards."""
        in_episode = self._lane_state["in_episode"]
        lanes = get_lanes(due_mask).tolist()
        interrupted_lanes = [lane for lane in lanes if in_episode[lane]]
        if interrupted_lanes and not self._can_interrupt:
            for lane in interrupted_lanes:
                self._defer_evaluation(lane)
            return
        agent_snapshots = {
            lane: self._agent.snapshot(lane) for lane in lanes if self._needs_agent_snapshot(lane)
        }
        if failed_lanes := [lane for lane in interrupted_lanes if agent_snapshots.get(lane) == b""]:
            for lane in failed_lanes:
                self._report_agent_snapshot_failure(lane)
                self._skip_to_episode_end(lane)
            return
        trained_state = self._lane_state.copy()
        for lane in lanes:
            if lane in self._deferred_agents:
                self._load_deferred_agent(lane, trained_state, bool(agent_snapshots[lane]))
            else:
                self._schedule_next_evaluation(lane)
        yield from self._evaluate_lanes(due_mask, trained_state, is_final=False)
        for lane, snapshot in agent_snapshots.items():
            was_rolled_back = trained_state["steps"][lane] != self._lane_state["steps"][lane]
            try:
                if snapshot:
                    self._agent.restore(lane, snapshot)
            except OptionError as error:
                if in_episode[lane] or was_rolled_back:
                    raise
                self._always_restores_agent = False
                self._pair.add_notice(f"the agent cannot be restored after an evaluation: {error}")

    @override
    def on_run_end(self, ended_mask: Array) -> Iterator[Event]:
        evaluated_mask = ended_mask & ~self._lane_state["diverged"]
        if evaluated_mask.any():
            yield from self._evaluate_lanes(evaluated_mask, self._lane_state, is_final=True)

    @override
    def snapshot(self, lane: int) -> bytes:
        sections = [snapshots.serialize_record(self._schedule, lane)]
        for deferred in self._deferred_agents.get(lane, ()):
            sections += [deferred.trained_steps.to_bytes(_STEP_COUNT_BYTES), deferred.snapshot]
        return snapshots.join_sections(sections)

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        schedule, *sections = snapshots.split_sections(snapshot)
        snapshots.deserialize_record(self._schedule, lane, schedule)
        for step_count, agent_snapshot in zip(sections[::2], sections[1::2], strict=True):
            deferred = _DeferredAgent(int.from_bytes(step_count), agent_snapshot)
            self._deferred_agents.setdefault(lane, deque()).append(deferred)

    def _needs_agent_snapshot(self, lane: int) -> bool:
        if self._always_restores_agent or lane in self._deferred_agents:
            return True
        return bool(self._lane_state["in_episode"][lane]) and not self._agent.suspends

    def _schedule_next_evaluation(self, lane: int) -> None:
        steps, episodes = self._lane_state[["steps", "episodes"]][lane].item()
        self._next_step[lane] = (steps // self._step_interval + 1) * self._step_interval
        self._next_episode[lane] = (episodes // self._episode_interval + 1) * self._episode_interval

    def _defer_evaluation(self, lane: int) -> None:
        deferred_bytes = sum(len(agent.snapshot) for agent in self._deferred_agents.get(lane, ()))
        if not self._can_snapshot_mid_episode or deferred_bytes >= _MAX_DEFERRED_BYTES_PER_LANE:
            self._skip_to_episode_end(lane)
        elif snapshot := self._agent.snapshot(lane):
            deferred = _DeferredAgent(int(self._lane_state["steps"][lane]), snapshot)
            self._deferred_agents.setdefault(lane, deque()).append(deferred)
            self._next_step[lane] += self._step_interval
        else:
            self._report_agent_snapshot_failure(lane)
            self._skip_to_episode_end(lane)

    def _skip_to_episode_end(self, lane: int) -> None:
        """Replace the evaluation that is due with one of the agent at the end of the episode."""
        self._next_step[lane] += self._step_interval
        self._next_episode[lane] = self._lane_state["episodes"][lane] + 1

    def _load_deferred_agent(self, lane: int, trained_state: Array, is_reversible: bool) -> None:
        """Load the oldest deferred agent of `lane`, and set its counters in `trained_state`."""
        queue = self._deferred_agents.pop(lane)
        deferred = queue.popleft()
        if not is_reversible:
            return self._report_agent_snapshot_failure(lane)
        try:
            self._agent.restore(lane, deferred.snapshot)
        except OptionError:  # Some objects can be pickled, but not unpickled.
            return self._report_agent_snapshot_failure(lane)
        trained_state["steps"][lane] = deferred.trained_steps
        trained_state["episodes"][lane] -= 1
        if queue:
            self._deferred_agents[lane] = queue

    def _report_agent_snapshot_failure(self, lane: int) -> None:
        run, step = self._lane_state[["run", "steps"]][lane].item()
        failure = f"the snapshot of the agent failed at step {step:,} of run {run}"
        if self._pair.is_single_episode:
            raise OptionError(
                f"{failure}, so it cannot be evaluated in mid-episode, and this task's episodes "
                "never end. Keep the agent picklable, or set --max-steps."
            )
        if not self._has_reported_failure:
            self._has_reported_failure = True
            self._pair.add_notice(
                f"{failure}. Where that happens, the evaluations that are due in an episode are "
                "replaced by one at its end, as trained_steps shows."
            )

    def _evaluate_lanes(self, mask: Array, trained_state: Array, is_final: bool) -> Iterator[Event]:
        """Run one evaluation, whose rows get the `steps` and `episodes` in `trained_state`."""
        seeds = self._get_evaluation_seeds()
        self._schedule["evaluation_count"] += mask
        environment = self._source.start_evaluation(get_lanes(mask).tolist(), seeds, is_final)
        self._agent.set_learning(False)
        yield from self._run_episodes(environment, mask, trained_state)
        self._agent.set_learning(True)
        yield from self._source.end_evaluation(is_final)

    def _get_evaluation_seeds(self) -> list[int]:
        """Return each lane's seed for its next evaluation. The first is `evaluation_seed`."""
        counts = self._schedule["evaluation_count"].tolist()
        return [
            derive_seeds(run.evaluation_seed, (count,), 1)[0]
            if count and self._source.uses_seeds
            else run.evaluation_seed
            for run, count in zip(self._pair.plan.runs, counts, strict=True)
        ]

    def _run_episodes(
        self, environment: Environment, mask: Array, trained_state: Array
    ) -> Iterator[Event]:
        plan = self._pair.plan
        loop = EpisodeLoop(self._agent, environment, self._pair.run_indices, self._budget)
        info_log = InfoLog(loop.lane_state)
        if environment.has_info:
            loop.end_observers.append(info_log)
        is_recorded = plan.record and plan.evaluate_only
        recording = RecordingHook(self._pair.task, loop) if is_recorded else Hook()
        loop.pause_at(episode=mask * plan.evaluation_episodes)
        lane_by_run = {run: lane for lane, run in enumerate(self._pair.run_indices)}
        while len(loop.lanes):
            try:
                loop.advance(SECONDS_PER_REPORT)
            except EpisodesLostError:  # They are repeated, since an evaluation has no step budget.
                loop.abandon_episodes()
            if len(rows := loop.take_rows()):
                lanes = [lane_by_run[run] for run in rows["run"].tolist()]
                rows["episode"] = trained_state["episodes"][lanes]
                yield Episodes(rows, True, trained_state["steps"][lanes].tolist())
            yield from recording.take_events()
            yield Progress(0)
        logged = info_log.take_columns(np.arange(len(mask), dtype=np.int32))
        columns = {
            sanitize_metric_name(f"evaluation/{name}"): logged[name] for name in sorted(logged)
        }
        yield from create_metric_events(columns, trained_state["run"], trained_state["steps"])

    def _check_single_episode_schedule(self) -> None:
        if self._pair.plan.evaluate_every:
            raise OptionError(
                "--evaluate-every counts episodes, but this task's episodes never end. "
                "Use --evaluate-steps, or truncate the episodes with --max-steps."
            )
        if self._pair.plan.evaluate_steps and not self._can_interrupt:
            raise OptionError(
                "this task's episodes never end, and --evaluate-steps needs snapshots in "
                "mid-episode, which the agent or the environment does not support. "
                "Truncate the episodes with --max-steps."
            )
