"""Carries out the decisions of `decide_retry`, and keeps the counts that it depends on."""

import logging
import re
import threading
from collections import Counter, defaultdict
from dataclasses import replace

from rlwire.experiment.recorder import EventRecorder
from rlwire.experiment.scheduling.queue import Batch, Replica, RunQueue
from rlwire.experiment.scheduling.retries import Attempt, Retry, decide_retry
from rlwire.glue.errors import PeerLostError, RlwireError, format_error, format_sentence

EARLY_RUN_COUNT = 4  # If the first runs all fail with the same error, the others are not tried.
_SPLIT_COUNT = 16  # A failed batch is split into about this many, until the failing run is alone.
# After a lost connection, snapshots are taken this many times in the time that it had lasted.
_SNAPSHOTS_PER_CONNECTION = 4
_MIN_SNAPSHOT_SECONDS = 0.25
_NUMBERS = re.compile(r"0x\w+|[-+.\d]*\d")

_log = logging.getLogger("rlwire")


class FailureHandler:
    """Records what has failed permanently, and prepares the other runs for a retry."""

    def __init__(self, queue: RunQueue, recorder: EventRecorder) -> None:
        self._queue = queue
        self._recorder = recorder
        self._reconnect_counts: Counter[tuple[int, int]] = Counter()
        # By run, the largest `step_count` and `snapshot_step_count` of its lost attempts.
        self._furthest_steps: dict[tuple[int, int], tuple[float, float]] = {}
        self._reopen_counts: Counter[tuple[int, int]] = Counter()
        self._causes: dict[int, dict[int, str]] = defaultdict(dict)
        self._lock = threading.Lock()

    def handle_failure(
        self, batch: Batch, attempt: Attempt, error: RlwireError, unreachable: Replica | None
    ) -> list[list[int]]:
        """Return the batches to retry after `error`. `unreachable` is the failed replica."""
        config_index = batch.source.config.index
        runs = self._recorder.list_unfinished_runs(config_index, batch.runs)
        keys = [(config_index, run) for run in runs]
        with self._lock:
            if isinstance(error, PeerLostError):
                self._record_progress(keys, attempt)
            active_count = self._queue.active_count
            attempt = replace(
                attempt,
                has_other_batches=active_count > 1,
                is_overlapping=active_count > self._queue.worker_limit,
                unfinished_count=len(runs),
                has_other_replicas=self.drop_replica(batch, unreachable, error),
                reconnect_count=max((self._reconnect_counts[key] for key in keys), default=0),
                reopen_count=max((self._reopen_counts[key] for key in keys), default=0),
            )
            decision = decide_retry(error, attempt)
            retried_batches = self._apply_decision(
                decision, replace(batch, runs=runs), attempt, error
            )
        if retried_batches:
            from_seed = decision is Retry.RESTART_FROM_SEED
            self._recorder.roll_back_runs(config_index, runs, from_seed)
        if decision is Retry.RECONNECT:
            _log.warning("%s %s", format_sentence(error), self._describe_retry(config_index, runs))
        return retried_batches

    def drop_replica(self, batch: Batch, replica: Replica | None, error: RlwireError) -> bool:
        """Stop using the unreachable `replica` if there are others. Return whether there are."""
        lost_replicas = self._queue.lost_replicas
        for replicas in batch.source.replicas:
            if replica in replicas and set(replicas) - lost_replicas - {replica}:
                if replica not in lost_replicas:
                    lost_replicas.add(replica)
                    _log.warning("%s Continuing with the other replicas.", format_sentence(error))
                return True
        return False

    def _record_progress(self, keys: list[tuple[int, int]], attempt: Attempt) -> None:
        """Restore the retries of each run that, or whose snapshot, is further than ever before."""
        for key in keys:
            steps, snapshot_steps = self._furthest_steps.get(key, (0.0, 0.0))
            if attempt.step_count > steps or attempt.snapshot_step_count > snapshot_steps:
                self._furthest_steps[key] = (
                    max(attempt.step_count, steps),
                    max(attempt.snapshot_step_count, snapshot_steps),
                )
                self._reconnect_counts[key] = 0

    def _describe_retry(self, config_index: int, runs: list[int]) -> str:
        step_counts = self._recorder.read_snapshot_steps(config_index, runs)
        if not step_counts:
            return f"Starting {_format_runs(runs)} again."
        if len(runs) == 1:
            return f"Resuming run {runs[0]} at step {step_counts[0]:,}."
        return f"Resuming {len(step_counts):,} of {len(runs):,} runs from their snapshots."

    def _apply_decision(
        self, decision: Retry, batch: Batch, attempt: Attempt, error: RlwireError
    ) -> list[list[int]]:
        runs = batch.runs
        keys = [(batch.source.config.index, run) for run in runs]
        cause = format_sentence(error)
        runs_text = _format_runs(runs)
        match decision:
            case Retry.IGNORE:
                self._recorder.log_notice(f"{cause} That was on closing, so the runs are kept.")
                return []
            case Retry.FAIL_CONFIG:
                batch.source.is_abandoned = True
                self._recorder.fail_config(batch.source.config.index, error)
                return []
            case Retry.POSTPONE_RUN:
                self._recorder.fail_config(batch.source.config.index, error)
                return []
            case Retry.FAIL_RUN:
                self._fail_run(batch, attempt, error)
                return []
            case Retry.SPLIT:
                _log.warning("%s Trying %s separately.", cause, runs_text)
                size = max(len(runs) // _SPLIT_COUNT, 1)
                return [runs[start : start + size] for start in range(0, len(runs), size)]
            case Retry.RECONNECT:
                self._reconnect_counts.update(keys)
                if attempt.has_external_peer and attempt.is_connected:
                    seconds = attempt.elapsed_seconds / _SNAPSHOTS_PER_CONNECTION
                    batch.source.max_snapshot_seconds = min(
                        batch.source.max_snapshot_seconds, max(seconds, _MIN_SNAPSHOT_SECONDS)
                    )
            case Retry.REDUCE_CONCURRENCY:
                self._queue.reduce_concurrency()
                self._recorder.log_notice(f"{cause} Continuing with fewer runs at a time.")
            case Retry.RESTART_FROM_SEED:
                _log.warning("%s Restarting %s from the seed.", cause, runs_text)
            case Retry.REOPEN:
                self._reopen_counts.update(keys)
            case Retry.REOPEN_EXCLUSIVELY:
                self._queue.is_serial = True
        return [runs]

    def _fail_run(self, batch: Batch, attempt: Attempt, error: RlwireError) -> None:
        source = batch.source
        config_index = source.config.index
        (run,) = batch.runs
        if (
            attempt.is_exclusive
            and not attempt.is_opened
            and self._reopen_counts[config_index, run]
        ):
            self._queue.is_serial = False  # It fails alone too, so there was no conflict.
        self._recorder.fail_run(config_index, run, error, attempt.is_opened)
        causes = self._causes[config_index]
        causes[run] = _NUMBERS.sub("", format_error(error))
        # These are the first by index, not in time, since runs that fail tend to end sooner.
        early_causes = {causes.get(early_run) for early_run in source.runs[:EARLY_RUN_COUNT]}
        is_systematic = len(early_causes) == 1 and None not in early_causes
        if (
            is_systematic
            and source.batch_count
            and not self._recorder.has_finished_runs(config_index)
        ):
            source.is_abandoned = True
            _log.warning(
                "the first %d runs failed with the same error, so the rest are not tried.",
                EARLY_RUN_COUNT,
            )


def _format_runs(runs: list[int]) -> str:
    return f"run {runs[0]}" if len(runs) == 1 else f"{len(runs):,} runs"
