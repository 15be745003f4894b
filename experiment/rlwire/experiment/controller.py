"""Takes an experiment from its inputs to a finished results directory."""

import hashlib
import logging
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import override

from rlwire.experiment.config.validation import ExecutionOptions
from rlwire.experiment.incomplete import IncompleteError, describe_failures
from rlwire.experiment.manifest_builder import ManifestBuilder
from rlwire.experiment.metadata import FileDigests, mark_unrepeatable
from rlwire.experiment.preflight import Preflight
from rlwire.experiment.pretraining import Pretraining
from rlwire.experiment.progress import ProgressBar
from rlwire.experiment.reconciliation import Reconciler
from rlwire.experiment.recorder import EventRecorder, RunFailure
from rlwire.experiment.scheduling.pool import ExecutorPool
from rlwire.experiment.scheduling.queue import Batch, ConfigQueue, RunQueue
from rlwire.experiment.scheduling.scheduler import Scheduler
from rlwire.experiment.scheduling.sizing import CostModel
from rlwire.experiment.storage.directories import DirectoryLostError
from rlwire.experiment.storage.manifest import STUDY_COPY, Status
from rlwire.experiment.storage.results import Results
from rlwire.experiment.storage.successors import Successor
from rlwire.experiment.storage.tables import RunKey
from rlwire.experiment.storage.tensorboard import TensorBoardWriter, require_tensorboard
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.experiment.trust import TrustPolicy
from rlwire.experiment.work_item import Operation, WorkItem
from rlwire.experiment.work_item_builder import WorkItemBuilder
from rlwire.glue.errors import OptionError, RlwireError, UserCodeError, format_sentence
from rlwire.glue.interfaces import Closeable
from rlwire.glue.loop import snapshots
from rlwire.glue.user_code import provenance
from rlwire.glue.user_code.payload import read_code_payload

_log = logging.getLogger("rlwire")


class Controller(Closeable):
    """`check_configs` finds mistakes without writing anything, and `run_experiment` then runs.

    Args:
        builder: The experiment's inputs and metadata.
        execution: How to execute the runs.
        candidates: The configurations to check, each with the runs that it may need.
        pretraining: The saved agents and the datasets that runs start from.
        trust: The policy for the results directory.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        execution: ExecutionOptions,
        candidates: Mapping[int, Sequence[int]],
        pretraining: Pretraining,
        trust: TrustPolicy,
    ) -> None:
        if execution.tensorboard:
            require_tensorboard()
        self._builder = builder
        self._execution = execution
        self._candidates = candidates
        self._pretraining = pretraining
        configs = [builder.configs[index] for index in candidates]
        self._payload = read_code_payload(
            reference
            for config in configs
            for component in config.components
            for reference in component.list_code_references()
        )
        snapshot_seconds = 0 if execution.debug else execution.snapshot_seconds
        self._items = WorkItemBuilder(builder, pretraining, trust, snapshot_seconds)
        self._pool = ExecutorPool(configs, builder.settings, execution, self._payload)
        self._queues: list[ConfigQueue] = []
        self._successors: Mapping[int, Successor] = {}
        self._open_errors: dict[RunKey, RlwireError] = {}  # Each under the first run tried.
        self._diverged_runs: list[RunKey] = []  # In the training that `load` takes agents from.

    def start_processes(self) -> bool:
        """Start processes without waiting for them, and return whether there are any."""
        return self._pool.start_processes()

    def check_configs(self, reconciler: Reconciler | None = None) -> None:
        """Open one run of each candidate, and queue its pending runs.

        An exception in user code fails only its own configuration. Any other error is raised.

        Args:
            reconciler: Compares each configuration with its stored runs, on `resume`.
        """
        builder = self._builder
        preflight = Preflight(self._pool, self._items, self._execution.timeout)
        for index, runs in self._candidates.items():
            builder.update_metadata(index, error=None)
            try:
                self._check_config(index, runs, preflight, reconciler)
            except RlwireError as error:
                if len(builder.configs) == 1 or self._execution.debug:
                    raise
                if isinstance(error, UserCodeError) and not (
                    reconciler and reconciler.is_required(index)
                ):
                    self._open_errors[index, runs[0]] = error
                    continue
                config = builder.configs[index]
                tables = f"agents.{config.agent.label} on environments.{config.environment.label}"
                error_type = OptionError if isinstance(error, OptionError) else type(error)
                located_error = error_type(f"{tables}: {error}")
                located_error.traceback = error.traceback
                raise located_error from None
        if reconciler:
            reconciler.warn_of_damaged_runs()
            self._successors = reconciler.successors

    def run_experiment(self, writer: ResultsWriter, directory: Path, study_text: str) -> Results:
        """Execute the queued runs.

        Args:
            writer: The writer of the locked results directory.
            directory: That directory, as the user wrote its path.
            study_text: The study to copy into it, if any.

        Raises:
            IncompleteError: If some run does not finish.
        """
        resume_command = f"rlwire resume {shlex.quote(str(directory))}"
        try:
            self._begin_writing(writer, study_text)
            failures = self._execute_runs(writer)
        except KeyboardInterrupt:
            if writer.manifest.status == "running":  # It came outside the runs, or came twice.
                with suppress(OSError, DirectoryLostError):
                    writer.save_manifest(self._builder.build_manifest("interrupted"))
            _log.warning("interrupted. To continue: %s", resume_command)
            raise
        except DirectoryLostError:
            raise
        except (OSError, RlwireError) as error:
            is_os_error = isinstance(error, OSError)
            cause = (
                f"cannot write to {directory}: {error.strerror}."
                if isinstance(error, OSError)
                else format_sentence(error)
            )
            message = f"{cause} Finished runs are kept. To continue: {resume_command}"
            results = Results(directory, writer.manifest)
            raise IncompleteError(message, results) from (None if is_os_error else error)
        results = Results(directory, writer.manifest)
        if failures:
            configs = self._builder.configs
            message = describe_failures(failures, configs, writer, directory, resume_command)
            raise IncompleteError(message, results) from failures[0].error
        return results

    @override
    def close(self) -> None:
        self._pool.close()

    def _check_config(
        self, index: int, runs: Sequence[int], preflight: Preflight, reconciler: Reconciler | None
    ) -> None:
        builder = self._builder
        states = self._pretraining.get_states(builder.configs[index])
        loaded = builder.metadata[index].loaded
        diverged_runs = set()
        state_bytes = 0
        if states and loaded:
            diverged_runs = {run for run in runs if states.has_diverged(loaded.config, run)}
            state_bytes = states.get_max_state_bytes(loaded.config, runs)
        if viable_runs := [run for run in runs if run not in diverged_runs]:
            event = preflight.probe_config(builder.configs[index], viable_runs)
            if reconciler:
                runs = reconciler.reconcile_config(index, event, preflight)
            else:
                builder.configs[index], builder.metadata[index] = preflight.merge_observations(
                    builder.configs[index], builder.metadata[index], event
                )
            builder.store_task(index, event.task)
            config = builder.configs[index]
            if states and loaded:
                states.check_actions(config, loaded.config, builder.metadata[index].task)
            if viable_runs := [run for run in runs if run not in diverged_runs]:
                cost = CostModel(
                    config, event, self._pool.launch, self._execution.lanes, state_bytes
                )
                self._queues.append(ConfigQueue(config, cost, viable_runs))
        self._diverged_runs += [(index, run) for run in runs if run in diverged_runs]

    def _begin_writing(self, writer: ResultsWriter, study_text: str) -> None:
        builder = self._builder
        if self._execution.debug:
            self._select_debug_run(writer)
        source_files = self._record_provenance()
        pending_runs = [(queue.config.index, run) for queue in self._queues for run in queue.runs]
        pending_runs += [*self._diverged_runs, *self._open_errors]
        writer.begin(
            builder.build_manifest("running"), pending_runs, self._can_resume, self._successors
        )
        if writer.get_complete_successors():  # They have no finished run to replace.
            self._save_manifest(writer, "running")
        for path, text in source_files.items():
            writer.write_file(path, text)
        if study_text:
            writer.write_file(STUDY_COPY, study_text.encode())
        for index, run in self._diverged_runs:
            writer.finish_runs(index, [run], [True])

    def _select_debug_run(self, writer: ResultsWriter) -> None:
        """Keep only the first run that failed, or else the first pending one."""
        runs = [(queue, run) for queue in self._queues for run in queue.runs]
        failed_runs = [
            (queue, run) for queue, run in runs if (queue.config.index, run) in writer.failed
        ]
        self._queues = [
            ConfigQueue(queue.config, queue.cost, [run]) for queue, run in (failed_runs or runs)[:1]
        ]

    def _record_provenance(self) -> dict[str, bytes]:
        """Record versions, commits and isolation. Return the source files to copy, by path."""
        builder = self._builder
        builder.record_versions(provenance.get_library_versions(self._payload))
        commits = provenance.get_git_commits(self._payload)
        stored_commits = builder.stored.commits
        builder.set_fields(
            commits=stored_commits | commits if builder.reruns else commits | stored_commits
        )
        sources = self._payload.export_sources() if self._queues else {}
        source_id = hashlib.sha256(repr(sorted(sources.items())).encode()).hexdigest()[:12]
        for queue in self._queues:
            config = queue.config
            metadata = builder.metadata[config.index]
            if sources and source_id not in metadata.sources and self._pool.has_user_code(config):
                builder.update_metadata(config.index, sources=[*metadata.sources, source_id])
            if self._execution.is_inline and self._pool.has_user_code(config):
                builder.update_metadata(config.index, isolated=False)
        return {f"source/{source_id}/{path}": text for path, text in sources.items()}

    def _can_resume(self, index: int, snapshot: bytes) -> bool:
        return snapshots.is_compatible(
            snapshot, self._builder.configs[index].budget.to_loop_budget()
        )

    def _execute_runs(self, writer: ResultsWriter) -> list[RunFailure]:
        execution = self._execution
        tensorboard = None
        if execution.tensorboard:
            tensorboard = TensorBoardWriter(writer, writer.manifest.configs)
            tensorboard.rebuild()
        run_counts = {queue.config.index: len(queue.runs) for queue in self._queues}
        with ProgressBar(run_counts, execution.progress and not execution.debug) as progress_bar:
            recorder = EventRecorder(self._builder, writer, progress_bar, tensorboard)
            try:
                for (index, run), error in self._open_errors.items():
                    recorder.fail_run(index, run, error, has_started=False)
                if self._queues:
                    self._pool.plan_workers(self._queues)
                    queue = RunQueue(self._queues, self._pool.get_capacity)
                    build_item = partial(self._build_item, writer)
                    Scheduler(queue, self._pool, build_item, recorder).run_batches()
                self._pool.stop()
            except BaseException:
                with suppress(OSError, DirectoryLostError):  # The first error is the one to report.
                    self._finish_writing(writer, recorder, "interrupted")
                raise
        is_complete = (
            len(writer.finished) == len(self._builder.configs) * self._builder.settings.runs
        )
        if recorder.failures or writer.failed:
            self._finish_writing(writer, recorder, "failed")
        else:
            self._finish_writing(writer, recorder, "finished" if is_complete else "interrupted")
        return sorted(recorder.failures, key=lambda failure: (failure.config, failure.run or 0))

    def _build_item(self, writer: ResultsWriter, operation: Operation, batch: Batch) -> WorkItem:
        specs = [replica.spec for replica in batch.replicas]
        return self._items.build_item(
            operation, batch.source.config, batch.runs, specs, writer, batch.worker_index
        )

    def _finish_writing(
        self, writer: ResultsWriter, recorder: EventRecorder, status: Status
    ) -> None:
        builder = self._builder
        recorder.close()
        for index in writer.unrepeatable_configs:
            builder.metadata[index] = mark_unrepeatable(
                builder.configs[index], builder.metadata[index]
            )
            _log.warning(
                "%s is not repeatable: a restarted run differed.", builder.configs[index].label
            )
        if recorder.steps_per_second:
            builder.set_fields(steps_per_second=recorder.steps_per_second)
        file_digests = FileDigests()
        for queue in self._queues:
            index = queue.config.index
            builder.metadata[index] = file_digests.drop_modified_files(builder.metadata[index])
        self._save_manifest(writer, status)

    def _save_manifest(self, writer: ResultsWriter, status: Status) -> None:
        """Save the manifest, and with it replace the results that have a complete successor."""
        indices = writer.get_complete_successors()
        writer.promote_successors(indices, self._builder.build_manifest(status, indices))
        for index in indices:
            del self._builder.predecessors[index]
