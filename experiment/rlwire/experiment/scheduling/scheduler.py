"""Keeps workers busy until the queue is empty. A worker is a thread that drives one executor."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from rlwire.experiment.recorder import EventRecorder
from rlwire.experiment.scheduling.executors import Executor
from rlwire.experiment.scheduling.failures import FailureHandler
from rlwire.experiment.scheduling.overlap import Load, OverlapController
from rlwire.experiment.scheduling.pool import ExecutorPool
from rlwire.experiment.scheduling.queue import Batch, ConfigQueue, Replica, RunQueue
from rlwire.experiment.scheduling.retries import Attempt
from rlwire.experiment.scheduling.sizing import ThroughputMeter
from rlwire.experiment.storage.directories import DirectoryLostError
from rlwire.experiment.work_item import (
    ConnectedEvent,
    Operation,
    UnreachableEvent,
    WorkEvent,
    WorkItem,
    check_connection,
    run_plan,
)
from rlwire.glue.errors import PeerLostError, PeerUnreachableError, RlwireError
from rlwire.glue.loop.events import Opened, Progress
from rlwire.glue.loop.snapshots import read_step_count

_POLL_SECONDS = 0.1
_PROBE_SECONDS = 0.3

_log = logging.getLogger("rlwire")


@dataclass
class _Outcome:
    """How the execution of one work item went."""

    attempt: Attempt
    meter: ThroughputMeter
    error: RlwireError | None = None
    unreachable: Replica | None = None
    is_preempted: bool = False


class Scheduler:
    """Runs all the batches in a queue.

    Args:
        queue: The pending runs.
        pool: Supplies the executors.
        build_item: Returns the work item that applies an operation to a batch.
        recorder: Receives every event of the runs.
    """

    def __init__(
        self,
        queue: RunQueue,
        pool: ExecutorPool,
        build_item: Callable[[Operation, Batch], WorkItem],
        recorder: EventRecorder,
    ) -> None:
        self._queue = queue
        self._pool = pool
        self._build_item = build_item
        self._recorder = recorder
        self._failures = FailureHandler(queue, recorder)
        self._worker_count = 0
        self._overlaps: dict[Hashable, OverlapController] = defaultdict(OverlapController)
        self._started_workers: set[int] = set()  # Those that have taken a training step.
        self._busy_workers: set[int] = set()
        self._fatal_error: BaseException | None = None

    def run_batches(self) -> None:
        """Return once every batch has ended, adding workers as they become useful."""
        try:
            if self._pool.is_inline:
                self._process_batches(self._pool.first_executor, 0)
            while not self._queue.done.is_set():
                target_count = self._pool.get_target_worker_count(self._recorder.step_count)
                self._queue.worker_limit = target_count
                overlap_limit = self._update_overlap(target_count)
                usable_count = self._queue.count_usable_workers(max(target_count, overlap_limit))
                while self._worker_count < max(usable_count, 1):
                    self._start_worker()
                if self._worker_count == 1:
                    self._pool.suggest_more_workers(self._queue)
                self._queue.done.wait(_POLL_SECONDS)
        finally:
            self._queue.cancel()
        if self._fatal_error:
            raise self._fatal_error

    def _update_overlap(self, worker_limit: int) -> int:
        """Return how many batches of the configurations in progress may be in flight."""
        queue = self._queue
        core_count = self._pool.count_overlap_cores()
        sources = queue.list_active_sources()
        if not (core_count and sources):
            return 0
        source = sources[-1]
        overlap = self._overlaps[source.pair_key]
        batch_count = queue.active_count
        is_steady = (
            batch_count >= worker_limit
            and queue.count_usable_workers(max(overlap.limit, 1)) <= batch_count
            and self._busy_workers <= self._started_workers  # Starting a process takes CPU time.
            and all(other.pair_key == source.pair_key for other in sources)
        )
        if is_steady and queue.peek_batch(0):
            load = Load(batch_count, self._recorder.step_count, core_count, source.cost.is_distant)
            overlap.update_limit(load, time.monotonic())
            overlap.limit = min(overlap.limit, source.cost.max_overlap)
            queue.overlap_limits[source.pair_key] = overlap.limit
        else:
            overlap.discard_sample()
        return overlap.limit

    def _start_worker(self) -> None:
        worker_index = self._worker_count
        executor = self._pool.first_executor
        if worker_index:
            executor = self._pool.add_executor(overlaps=worker_index >= self._queue.worker_limit)
        self._worker_count += 1
        threading.Thread(
            target=self._run_worker, args=(executor, worker_index), daemon=True
        ).start()

    def _run_worker(self, executor: Executor, worker_index: int) -> None:
        try:
            if worker_index == 0 or self._warm_up_executor(executor, worker_index):
                self._process_batches(executor, worker_index)
        except BaseException as error:
            if not self._queue.done.is_set():
                self._fatal_error = error
                self._queue.cancel()

    def _warm_up_executor(self, executor: Executor, worker_index: int) -> bool:
        """Connect before taking a batch, so that a slow start delays no run. False on failure."""
        needs_warm_up = self._pool.needs_warm_up and worker_index < self._queue.worker_limit
        batch = self._queue.peek_batch(worker_index) if needs_warm_up else None
        if not batch:
            return True
        outcome = self._execute_batch(executor, batch, check_connection)
        if outcome.error and outcome.unreachable:
            self._failures.drop_replica(batch, outcome.unreachable, outcome.error)
        elif outcome.error:
            _log.warning("continuing with one worker fewer: %s", outcome.error)
            return False
        return True

    def _process_batches(self, executor: Executor, worker_index: int) -> None:
        while batch := self._queue.take_batch(worker_index):
            start_time = time.monotonic()
            self._busy_workers.add(worker_index)
            outcome = self._execute_batch(executor, batch, run_plan, self._should_split_batch)
            self._busy_workers.discard(worker_index)
            if self._queue.done.is_set():
                return
            retried_batches: list[list[int]] = []
            if outcome.error:
                attempt = replace(
                    outcome.attempt,
                    has_other_workers=self._worker_count > 1,
                    elapsed_seconds=time.monotonic() - start_time,
                )
                retried_batches = self._failures.handle_failure(
                    batch, attempt, outcome.error, outcome.unreachable
                )
            elif outcome.is_preempted:
                retried_batches = self._split_batch(executor, batch, outcome.meter)
            else:
                batch.source.cost.correct_estimate(len(batch.runs), time.monotonic() - start_time)
                if batch.is_exclusive:
                    self._recorder.log_notice(
                        "only one instance can be open at a time, so the runs execute serially."
                    )
            has_replicas = any(len(replicas) > 1 for replicas in batch.source.replicas)
            if (
                has_replicas
                and isinstance(outcome.error, PeerLostError)
                and not outcome.unreachable
            ):
                self._wait_for_replica(executor, batch, retried_batches)
            else:
                self._queue.release_batch(batch, retried_batches)

    def _count_idle_workers(self, source: ConfigQueue) -> int:
        max_concurrency = self._pool.get_max_concurrency(source)
        return max_concurrency - self._queue.count_usable_workers(max_concurrency)

    def _should_split_batch(self, batch: Batch, meter: ThroughputMeter) -> bool:
        source = batch.source
        return source.cost.underestimates_step_time(meter) and self._count_idle_workers(source) > 0

    def _split_batch(
        self, executor: Executor, batch: Batch, meter: ThroughputMeter
    ) -> list[list[int]]:
        """Return the batches in which to repeat one that was preempted for being slow.

        More sessions help only if the time is spent on each lane, and not on each exchange, as it
        is with a distant server or a batch on a GPU. Timing one run alone distinguishes the two.
        """
        source = batch.source
        source.cost.is_uncertain = False
        runs = self._recorder.roll_back_runs(source.config.index, batch.runs)
        if not runs:
            return []
        # An error in the probe will recur when the run is repeated.
        probe = self._execute_batch(
            executor,
            replace(batch, runs=runs[:1]),
            run_plan,
            lambda _, probe_meter: probe_meter.elapsed_seconds > _PROBE_SECONDS,
        )
        runs = self._recorder.roll_back_runs(source.config.index, runs)
        speedup = meter.exchange_seconds / (probe.meter.exchange_seconds or meter.exchange_seconds)
        batch_count = max(min(round(speedup), self._count_idle_workers(source) + 1), 1)
        return [chunk.tolist() for chunk in np.array_split(runs, batch_count) if len(chunk)]

    def _wait_for_replica(
        self, executor: Executor, batch: Batch, retried_batches: list[list[int]]
    ) -> None:
        """Let the other replicas take the runs, while this worker waits for its own to restart."""
        self._queue.add_load(batch.replicas, 1)
        self._queue.release_batch(batch, retried_batches)
        outcome = self._execute_batch(executor, replace(batch, runs=[]), check_connection)
        if outcome.error:
            self._failures.drop_replica(batch, outcome.unreachable, outcome.error)
        self._queue.add_load(batch.replicas, -1)

    def _execute_batch(
        self,
        executor: Executor,
        batch: Batch,
        operation: Operation,
        should_preempt: Callable[[Batch, ThroughputMeter], bool] | None = None,
    ) -> _Outcome:
        attempt = Attempt(
            is_exclusive=batch.is_exclusive,
            has_external_peer=any(spec.is_started_by_user for _, spec in batch.replicas),
        )
        outcome = _Outcome(attempt, ThroughputMeter(len(batch.runs)))
        snapshots = []
        try:
            item = self._build_item(operation, batch)
            snapshot_seconds = min(item.plan.snapshot_seconds, batch.source.max_snapshot_seconds)
            item = replace(item, plan=replace(item.plan, snapshot_seconds=snapshot_seconds))
            snapshots = [run.snapshot for run in item.plan.runs if run.snapshot]
            attempt.has_snapshots = bool(snapshots)
            with closing(executor.execute_item(item)) as events:
                for event in events:
                    if self._queue.done.is_set():
                        break
                    _observe_event(outcome, batch, event)
                    if batch.runs:
                        self._recorder.record_event(batch.source.config.index, item.plan, event)
                    if isinstance(event, Progress) and event.steps:
                        self._started_workers.add(batch.worker_index)
                    if isinstance(event, Progress) and should_preempt:
                        outcome.is_preempted = should_preempt(batch, outcome.meter)
                        if outcome.is_preempted:
                            break
        except DirectoryLostError:
            raise
        except RlwireError as error:
            if not self._queue.done.is_set():
                _observe_error(outcome, batch, error, snapshots)
        return outcome


def _observe_error(
    outcome: _Outcome, batch: Batch, error: RlwireError, snapshots: list[bytes]
) -> None:
    outcome.error = error
    attempt = outcome.attempt
    run_count = max(len(batch.runs), 1)
    attempt.snapshot_step_count = sum(map(read_step_count, snapshots)) / run_count
    attempt.step_count = attempt.snapshot_step_count + outcome.meter.total_step_count / run_count
    if isinstance(error, PeerUnreachableError) and attempt.is_connected:  # The run has waited.
        attempt.is_unreachable = True
        if attempt.is_opened:  # Only an environment is reconnected in mid-run.
            _observe_event(outcome, batch, UnreachableEvent("environment"))


def _observe_event(outcome: _Outcome, batch: Batch, event: WorkEvent) -> None:
    match event:
        case ConnectedEvent():
            outcome.attempt.is_connected = True
        case Opened():
            outcome.attempt.is_opened = True
        case UnreachableEvent(role):
            outcome.attempt.is_unreachable = True
            outcome.unreachable = next(
                replica for replica in batch.replicas if replica.role == role
            )
        case _ if outcome.attempt.is_opened:  # Earlier steps are random walks, with no agent.
            outcome.meter.observe_event(event)
