"""Takes and restores the snapshots of runs, and verifies them by replay.

A snapshot is reported with the digest of the timesteps that follow it, so it stays pending until
the next episode has ended. A restored run must reproduce that digest before `Opened` is reported.

An environment that is not repeatable cannot reproduce a digest, so its runs' snapshots have none.
They are also more frequent, because what follows the last one cannot be recomputed.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import override

import numpy as np

from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError, ProtocolError, UserCodeError, format_error
from rlwire.glue.interfaces import SnapshotSupport
from rlwire.glue.loop.continuation import select_snapshot_sessions
from rlwire.glue.loop.digests import DigestPosition, TimestepDigests
from rlwire.glue.loop.episodes import NEVER, SECONDS_PER_REPORT, EpisodeLoop
from rlwire.glue.loop.events import Event, Progress, Snapshot
from rlwire.glue.loop.hooks import Hook, Pause, get_lanes
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.loop.snapshots import DECODE_ERRORS, RunSnapshot, SnapshotHeader

_TIME_SHARE = 0.02  # Slow snapshots are taken less often, to stay within this fraction of time.
# A run's last snapshot is the point from which it is extended. A plan that has taken less than
# this fraction of the snapshot interval is cheap to repeat, and takes none.
_LAST_SNAPSHOT_SHARE = 1 / 6
# A digest covers at least this many steps, unless they take longer than the snapshot interval.
_MIN_DIGEST_STEPS = 64
_MAX_DIGEST_STEPS = 30_000  # For an episode that may never end.
_MAX_UNREPEATABLE_INTERVAL = 1.0
_MAX_PENDING_BYTES = 64 * 2**20  # Above this, a lane with a pending snapshot takes no other.


@dataclass
class _PendingSnapshot:
    """A snapshot whose digest is incomplete."""

    placeholder: Snapshot  # Marks the snapshot's position in the event stream.
    lane: int
    sections: dict[str, bytes]
    start: DigestPosition
    start_step: int
    start_time: float
    next_episode: int  # The index of the first episode that starts after the snapshot.


class SnapshotHook(Hook):
    """Snapshots both sessions, `loop` and `hooks`. The constructor restores the plan's runs.

    Attributes:
        support: The points at which a run's snapshot can be taken.
    """

    def __init__(self, pair: Pair, loop: EpisodeLoop, hooks: Sequence[Hook]) -> None:
        lane_count = len(loop.lane_state)
        self._pair = pair
        self._loop = loop
        self._lane_state = loop.lane_state
        self._hooks = {type(hook).__name__: hook for hook in hooks}
        self._header = SnapshotHeader(
            pair.plan.budget,
            depends_on_budget=pair.task.continuing or any(hook.depends_on_budget for hook in hooks),
            depends_on_step_budget=not pair.agent.ignores_step_budget,
        )
        self._agent, self._environment = select_snapshot_sessions(pair, loop)
        self._is_verified = self._environment is pair.environment
        self.support = min(self._agent.snapshots, self._environment.snapshots)
        is_enabled = pair.plan.snapshot_seconds and self.support
        self._interval = pair.plan.snapshot_seconds if is_enabled else math.inf
        self._last_snapshot_time = monotonic() + _LAST_SNAPSHOT_SHARE * self._interval
        if is_enabled and not self._is_verified:
            self._interval = min(self._interval, _MAX_UNREPEATABLE_INTERVAL)
        self._next_time = monotonic() + self._interval
        self._earliest_attempt_time = 0.0
        is_extendable = not (
            self._header.depends_on_budget
            or (pair.budget.steps and self._header.depends_on_step_budget)
        )
        self._needs_last_snapshot = np.full(lane_count, bool(is_enabled) and is_extendable)
        self._requested_mask = np.zeros(lane_count, bool)
        self._first_failure_time: float | None = None
        self._has_reported_failure = False
        self._digests = TimestepDigests(loop.lane_state)
        self._pending: list[_PendingSnapshot] = []
        # By id of the placeholder: None while pending, and then the events that replace it.
        self._resolutions: dict[int, list[Snapshot] | None] = {}
        self._expected_digests: dict[int, int] = {}  # By lane, until the lane is verified.
        for lane, run in enumerate(pair.plan.runs):
            if run.snapshot:
                self._restore_run(lane, run.snapshot)
        self._verify_restored_runs()
        self._update_observer()

    def order_events(self, events: Iterable[Event]) -> Iterator[Event]:
        """Yield `events`, delaying those that follow a pending snapshot or an unverified restore.

        Raises:
            OptionError: If a restored run fails before it has reproduced its digest.
        """
        queue: deque[Event] = deque()
        try:
            for event in events:
                if self._expected_digests:
                    queue.append(event)
                    yield Progress(0)
                    continue
                yield from self._release_events(queue)
                if isinstance(event, Progress):
                    yield event
                else:
                    queue.append(event)
                    yield from self._release_events(queue)
        except Exception as error:
            if not self._expected_digests:
                yield from self._release_events(queue, discards_pending=True)
            elif isinstance(error, UserCodeError | ProtocolError):
                lane = next(iter(self._expected_digests))
                raise self._create_restore_error(lane, format_error(error)) from None
            raise

    @override
    def get_pause(self) -> Pause | None:
        state = self._lane_state
        episode = np.where(self._requested_mask, state["episodes"] + 1, NEVER)
        if monotonic() + SECONDS_PER_REPORT < self._last_snapshot_time:
            return Pause(episode=episode) if self._requested_mask.any() else None
        last = self._get_last_snapshot_point()
        ahead_mask = self._needs_last_snapshot & ~self._has_reached(last)
        return Pause(
            np.where(ahead_mask, last.step, NEVER),
            np.where(ahead_mask, np.minimum(last.episode, episode), episode),
        )

    @override
    def on_advance(self) -> Iterator[Event]:
        self._verify_restored_runs()
        self._resolve_pending_snapshots()
        now = monotonic()
        overdue_mask = self._requested_mask.copy()
        new_mask = self._update_requests(now)
        self._requested_mask &= ~self._lane_state["finished"]
        if self._requested_mask.any():
            ready_mask = ~self._lane_state["in_episode"]
            if self._pair.snapshots == SnapshotSupport.ANY_STEP:
                # A run with copies is never between episodes, so it retries at any step.
                ready_mask |= new_mask | (self._pair.plan.num_envs > 1)
            elif self.support == SnapshotSupport.ANY_STEP:
                # The restored run would abandon this episode, so the snapshot waits one interval.
                ready_mask |= new_mask & overdue_mask
            if now < self._earliest_attempt_time:  # Failed attempts are limited in time too.
                ready_mask &= new_mask
            for lane in get_lanes(self._requested_mask & ready_mask).tolist():
                yield from self._take_snapshot(lane)
            self._next_time = max(self._next_time, now + (monotonic() - now) / _TIME_SHARE)
        self._update_observer()

    def take_snapshots_now(self) -> Iterator[Event]:
        """Snapshot every unfinished run, if snapshots are enabled and possible at any step."""
        if self._interval < math.inf and self.support == SnapshotSupport.ANY_STEP:
            for lane in get_lanes(~self._lane_state["finished"]).tolist():
                yield from self._take_snapshot(lane)

    def _update_requests(self, now: float) -> Array:
        """Request the periodic and last snapshots that are due, and return their lanes' mask."""
        new_mask = np.zeros_like(self._requested_mask)
        if now >= self._next_time:
            self._next_time = now + self._interval
            new_mask[:] = True
            sizes = [len(data) for pending in self._pending for data in pending.sections.values()]
            if sum(sizes) > _MAX_PENDING_BYTES:
                new_mask[[pending.lane for pending in self._pending]] = False
        if now >= self._last_snapshot_time:
            reached_mask = self._has_reached(self._get_last_snapshot_point())
            new_mask |= self._needs_last_snapshot & reached_mask
            self._needs_last_snapshot &= ~reached_mask
        self._requested_mask |= new_mask
        return new_mask

    def _get_last_snapshot_point(self) -> Pause:
        """Return the latest point that is followed by a reset and by enough steps to digest."""
        budget = self._pair.budget
        state = self._lane_state
        step = NEVER
        if budget.steps:
            episode_steps = budget.max_steps or self._pair.task.own_step_limit or budget.steps // 50
            margin = min(episode_steps + _MIN_DIGEST_STEPS, budget.steps // 2)
            step = min(budget.steps - margin, NEVER)
        if not budget.episodes:
            return Pause(step)
        episodes = min(budget.episodes, NEVER)
        mean_length = np.maximum(state["steps"] // np.maximum(state["episodes"], 1), 1)
        episode_margin = np.minimum(-(-_MIN_DIGEST_STEPS // mean_length), episodes // 2)
        return Pause(step, episodes - episode_margin)

    def _has_reached(self, point: Pause) -> Array:
        state = self._lane_state
        reached_mask: Array = (state["steps"] >= point.step) | (state["episodes"] >= point.episode)
        return reached_mask

    def _take_snapshot(self, lane: int) -> Iterator[Snapshot]:
        """Yield a placeholder, which `order_events` replaces when the digest is complete."""
        start_time = monotonic()
        sections = {}
        for name, get_section in (
            ("agent", self._agent.snapshot),
            ("environment", self._environment.snapshot),
            ("loop", self._loop.snapshot),
        ):
            sections[name] = get_section(lane)
            if not sections[name]:
                return self._handle_failure(name, start_time)
        for name, hook in self._hooks.items():
            if (section := hook.snapshot(lane)) is None:
                return self._handle_failure("evaluation environment", start_time)
            if section:
                sections[name] = section
        self._first_failure_time = None
        self._requested_mask[lane] = False
        record = self._lane_state[lane]
        placeholder = Snapshot(int(record["run"]), b"")
        if not self._is_verified:
            header = replace(self._header, step_count=int(record["steps"]))
            snapshot = replace(placeholder, data=RunSnapshot(header, sections).encode())
            self._resolutions[id(placeholder)] = [snapshot]
            yield placeholder
            return
        self._resolutions[id(placeholder)] = None
        self._pending.append(
            _PendingSnapshot(
                placeholder,
                lane,
                sections,
                self._digests.get_position(lane),
                start_step=int(record["steps"]),
                start_time=start_time,
                next_episode=int(record["episodes"] + record["in_episode"]),
            )
        )
        yield placeholder

    def _handle_failure(self, component: str, start_time: float) -> None:
        now = monotonic()
        self._earliest_attempt_time = start_time + (now - start_time) / _TIME_SHARE
        self._first_failure_time = self._first_failure_time or now
        # A training script can be saved only at its own safe points, so it gets one interval.
        grace_seconds = self._interval if self._pair.agent.suspends else 0.0
        if not self._has_reported_failure and now - self._first_failure_time >= grace_seconds:
            self._has_reported_failure = True
            self._pair.add_notice(
                f"a snapshot failed, because the state of the {component} cannot be serialized or "
                "is too large to send. It is retried after later episodes. Until one succeeds, an "
                "interrupted run resumes from its previous snapshot, or restarts from its seed."
            )

    def _resolve_pending_snapshots(self) -> None:
        """Resolve each pending snapshot whose digest is complete or whose run has finished."""
        now = monotonic()
        remaining = []
        for pending in self._pending:
            record = self._lane_state[pending.lane]
            step_count = record["steps"] - pending.start_step
            covers_reset = (
                record["episodes"] > pending.next_episode
                or step_count >= _MAX_DIGEST_STEPS
                or (self._pair.is_single_episode and step_count > 0)
            )
            has_timed_out = now - pending.start_time >= self._interval
            is_long_enough = step_count >= _MIN_DIGEST_STEPS or has_timed_out or record["finished"]
            if covers_reset and is_long_enough and not record["diverged"]:
                self._resolutions[id(pending.placeholder)] = [self._create_event(pending)]
            elif record["finished"]:
                self._resolutions[id(pending.placeholder)] = []
            else:
                remaining.append(pending)
        self._pending = remaining

    def _create_event(self, pending: _PendingSnapshot) -> Snapshot:
        interval = self._digests.get_interval(pending.lane, pending.start)
        header = replace(self._header, step_count=pending.start_step, **interval._asdict())
        return Snapshot(pending.placeholder.run, RunSnapshot(header, pending.sections).encode())

    def _release_events(
        self, queue: deque[Event], discards_pending: bool = False
    ) -> Iterator[Event]:
        """Pop and yield the events that precede the first pending snapshot in `queue`."""
        while queue:
            if not isinstance(queue[0], Snapshot):
                yield queue.popleft()
            elif self._resolutions[id(queue[0])] is not None or discards_pending:
                yield from self._resolutions.pop(id(queue.popleft())) or ()
            else:
                return

    def _update_observer(self) -> None:
        """Observe the loop only while a digest is needed, since that slows each step."""
        observers = self._loop.observers
        if self._digests in observers:
            observers.remove(self._digests)
        if self._pending or self._expected_digests:
            pending_lanes = [pending.lane for pending in self._pending]
            self._digests.set_enabled_lanes([*pending_lanes, *self._expected_digests])
            observers.append(self._digests)

    def _restore_run(self, lane: int, data: bytes) -> None:
        try:
            snapshot = RunSnapshot.decode(data)
            snapshot.header.check_budget(self._pair.plan.budget)
            sections = dict(snapshot.sections)
            self._environment.restore(lane, bytes(sections.pop("environment")))
            self._agent.restore(lane, bytes(sections.pop("agent")))
            self._loop.restore(lane, bytes(sections.pop("loop")))
            expected_names = {name for name, hook in self._hooks.items() if hook.snapshot(lane)}
            if sections.keys() != expected_names:
                raise OptionError(
                    f"the snapshot has hooks {sorted(sections)}, expected {sorted(expected_names)}."
                )
            for name, section in sections.items():
                self._hooks[name].restore(lane, bytes(section))
            self._digests.set_mark(lane, snapshot.header.timestep_count)
        except DECODE_ERRORS as error:
            raise self._create_restore_error(lane, str(error)) from None
        if self._is_verified:
            self._expected_digests[lane] = snapshot.header.digest
        else:  # An abandoned episode may have spent the budget, but it never ends a run.
            self._lane_state["finished"][lane] = False

    def _verify_restored_runs(self) -> None:
        for lane, expected_digest in list(self._expected_digests.items()):
            digest = self._digests.get_digest_at_mark(lane)
            if digest == expected_digest:
                del self._expected_digests[lane]
            elif digest is not None or self._lane_state["finished"][lane]:
                raise self._create_restore_error(
                    lane,
                    "it did not reproduce the transitions that followed the snapshot. The agent "
                    "or the environment has state that its snapshot omits, or is nondeterministic.",
                )

    def _create_restore_error(self, lane: int, reason: str) -> OptionError:
        run = self._pair.run_indices[lane]
        return OptionError(f"run {run} cannot resume from its snapshot: {reason}")
