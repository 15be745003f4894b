"""Passes the executors' events to the results directory, one event at a time."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from rlwire.experiment.manifest_builder import ManifestBuilder
from rlwire.experiment.metadata import merge_descriptions, merge_session_details
from rlwire.experiment.progress import ProgressBar
from rlwire.experiment.storage.tensorboard import TensorBoardWriter
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.experiment.work_item import ConnectedEvent, WorkEvent
from rlwire.glue.errors import RlwireError, format_error
from rlwire.glue.loop.events import (
    Episodes,
    Metrics,
    Notice,
    Opened,
    Progress,
    RunsEnded,
    SavedState,
    Snapshot,
)
from rlwire.glue.loop.plan import Plan
from rlwire.glue.loop.snapshots import read_step_count
from rlwire.glue.task import Task, Transitions

_MAX_FAILURES_LOGGED = 20

_log = logging.getLogger("rlwire")


class RunFailure(NamedTuple):
    """A failed run, or with `run` None, a configuration that could not continue."""

    config: int
    run: int | None
    episode: int | None
    error: RlwireError

    def format_location(self) -> str:
        """Return the run and, if it is known, the episode."""
        if self.episode is None:
            return f"run {self.run}"
        return f"run {self.run}, in episode {self.episode}"


class EventRecorder:
    """The only caller of the writer while runs execute. Any thread may call it.

    Attributes:
        failures: The failures so far.
        step_count: The training steps so far.
    """

    def __init__(
        self,
        manifest_builder: ManifestBuilder,
        writer: ResultsWriter,
        progress_bar: ProgressBar,
        tensorboard: TensorBoardWriter | None,
    ) -> None:
        self._builder = manifest_builder
        self._writer = writer
        self._progress_bar = progress_bar
        self._tensorboard = tensorboard
        self._tasks: dict[int, Task] = {}
        self._configs_with_finished_runs = {config for config, _ in writer.finished}
        self._notices: set[str] = set()
        self._lock = threading.RLock()
        self._is_closed = False
        self._first_step_time = 0.0
        self._last_step_time = 0.0
        self.failures: list[RunFailure] = []
        self.step_count = 0

    @property
    def steps_per_second(self) -> float | None:
        """The rate between the first and the last training step."""
        elapsed_seconds = self._last_step_time - self._first_step_time
        return float(f"{self.step_count / elapsed_seconds:.4g}") if elapsed_seconds else None

    def record_event(self, config: int, plan: Plan, event: WorkEvent) -> None:
        """Record `event`, which came from executing `plan` for the configuration `config`."""
        with self._lock:
            if not self._is_closed:
                self._dispatch_event(config, plan, event)

    def list_unfinished_runs(self, config: int, runs: Sequence[int]) -> list[int]:
        """Return those of `runs` that have not ended."""
        with self._lock:
            return [run for run in runs if (config, run) not in self._writer.finished]

    def read_snapshot_steps(self, config: int, runs: Sequence[int]) -> list[int]:
        """Return the training steps before the snapshot of each of `runs` that has one."""
        with self._lock:
            snapshots = (self._writer.snapshots.read((config, run)) for run in runs)
            return [read_step_count(snapshot.data) for snapshot in snapshots if snapshot]

    def has_finished_runs(self, config: int) -> bool:
        """Return whether any run of the configuration has finished."""
        return config in self._configs_with_finished_runs

    def roll_back_runs(self, config: int, runs: Sequence[int], to_seed: bool = False) -> list[int]:
        """Roll the unfinished `runs` back to their snapshots or seeds, and return them."""
        with self._lock:
            runs = self.list_unfinished_runs(config, runs)
            if self._is_closed:
                return runs
            if to_seed:
                self._writer.restart_runs(config, runs)
            else:
                self._writer.discard_attempt(config, runs)
            if self._tensorboard:
                self._tensorboard.rebuild({(config, run) for run in runs})
            return runs

    def fail_run(self, config: int, run: int, error: RlwireError, has_started: bool) -> None:
        """Record that a run failed permanently. `has_started` says that its sessions opened."""
        with self._lock:
            if self._is_closed:
                return
            # A crash loses the latest rows, so the count in the crash report takes precedence.
            episode = getattr(error, "episode", None)
            if episode is None and has_started:
                episode = self._writer.get_episode_count(config, run)
            seed = self._builder.settings.seed
            details = {
                "seed": seed,
                "agent_seed": self._builder.seeds.agent[run],
                "environment_seed": self._builder.seeds.environment[run],
                "episode": episode,
                "cause": format_error(error),
                "traceback": error.traceback,
            }
            self._writer.fail_run(config, run, details)
            self._progress_bar.add_progress(config, runs=1)
            failure = RunFailure(config, run, episode, error)
            self._add_failure(failure, [f"seed {seed}", failure.format_location()])

    def fail_config(self, config: int, error: RlwireError) -> None:
        """Record that the remaining runs of a configuration cannot be tried."""
        with self._lock:
            if not any(
                failure.config == config and failure.run is None for failure in self.failures
            ):
                self._builder.update_metadata(config, error=format_error(error))
                self._progress_bar.hide_returns(config)
                self._add_failure(RunFailure(config, None, None, error), [])

    def log_notice(self, text: str) -> None:
        """Show `text` to the user, unless it has been shown already."""
        if text not in self._notices:
            self._notices.add(text)
            _log.warning("%s", text)

    def close(self) -> None:
        """Wait for the current write, ignore all later events, and save unfinished agents."""
        self._is_closed = True  # It is set first, since a second Ctrl-C may end the wait.
        with self._lock, suppress(OSError):  # A full disk may be why the runs are unfinished.
            if agent_count := self._writer.save_unfinished_agents():
                _log.warning("saved the agents of unfinished runs, as last seen: %d", agent_count)

    def _add_failure(self, failure: RunFailure, location: list[str]) -> None:
        cause = format_error(failure.error)
        if not self._builder.metadata[failure.config].error:
            self._builder.update_metadata(failure.config, error=cause)
        self.failures.append(failure)
        if len(self._builder.configs) > 1:
            location = [self._builder.configs[failure.config].label, *location]
        if location and len(self.failures) <= _MAX_FAILURES_LOGGED:
            _log.warning("failed (%s): %s", ", ".join(location), cause)

    def _dispatch_event(self, config: int, plan: Plan, event: WorkEvent) -> None:
        match event:
            case Progress(steps) if config in self._tasks:  # Earlier steps are random walks.
                self.step_count += steps
                self._last_step_time = time.monotonic()
                self._first_step_time = self._first_step_time or self._last_step_time
                self._progress_bar.add_progress(config, steps=steps)
            case Episodes():
                self._record_episodes(config, event)
            case Metrics():
                self._writer.add_metrics(config, event)
                if self._tensorboard:
                    self._tensorboard.add_metrics(config, event)
            case SavedState(run, state, normalization):
                self._writer.add_state(config, run, state, normalization)
            case Snapshot(run, data):
                self._writer.add_snapshot(config, run, data)
            case Transitions():
                self._writer.add_transitions(config, self._tasks[config], event)
            case RunsEnded(runs, diverged):
                self._writer.finish_runs(config, runs, diverged)
                self._configs_with_finished_runs.add(config)
                self._progress_bar.add_progress(config, runs=len(runs))
            case Notice(text):
                self.log_notice(text)
            case ConnectedEvent():
                builder = self._builder
                builder.metadata[config] = merge_descriptions(
                    builder.configs[config], builder.metadata[config], event
                )
            case Opened():
                self._record_opening(config, plan, event)

    def _record_episodes(self, config: int, event: Episodes) -> None:
        self._writer.add_episodes(config, event.rows, event.evaluation, event.trained_steps)
        if event.players:
            self._writer.add_player_episodes(config, event)
        if not event.evaluation:
            self._progress_bar.add_returns(config, event.rows)
            self._progress_bar.add_progress(config, episodes=len(event.rows))
        if self._tensorboard:
            self._tensorboard.add_episodes(config, event)

    def _record_opening(self, config: int, plan: Plan, event: Opened) -> None:
        builder = self._builder
        config_input = builder.configs[config]
        runs = {run.index for run in plan.runs}
        # Saving takes time in proportion to the study, so these details wait for the next save.
        builder.update_metadata(config, transport=event.transport or None)
        if event.evaluation and builder.metadata[config].evaluation != "shared":
            builder.update_metadata(config, evaluation=event.evaluation)
        previous_metadata = builder.metadata[config]
        builder.metadata[config] = merge_session_details(config_input, previous_metadata, event)
        builder.store_task(config, event.task)
        self._count_sampling_steps(config, runs, event)
        if builder.metadata[config] != previous_metadata:
            self._writer.save_manifest(builder.build_manifest("running"))

        self._tasks[config] = event.task
        self._progress_bar.set_budget(config, plan.budget.resolve_defaults(event.task))
        episode_count = sum(self._writer.get_episode_count(config, run) for run in runs)
        self._progress_bar.add_progress(config, episodes=episode_count)
        if plan.snapshot_seconds and not (event.snapshots or plan.evaluate_only):
            self.log_notice(
                f"{config_input.agent.label} on {config_input.environment.label} cannot take "
                "snapshots, so an interrupted run will start again from its seed."
            )

    def _count_sampling_steps(self, config: int, runs: set[int], event: Opened) -> None:
        builder = self._builder
        if not event.task.own_dynamics:  # All runs share one set of random walks.
            builder.update_metadata(config, sampling_steps=event.sampling_steps)
        elif event.sampling_steps:  # A restarted run repeats its walks, which count once.
            counted_runs = builder.sampled_runs.setdefault(config, set())
            new_steps = event.sampling_steps * len(runs - counted_runs) // len(runs)
            total_steps = builder.metadata[config].sampling_steps + new_steps
            builder.update_metadata(config, sampling_steps=total_steps)
            counted_runs |= runs
