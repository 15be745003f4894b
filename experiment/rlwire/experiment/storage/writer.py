"""Writes results so that a kill at any point loses no finished run."""

import functools
import json
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Concatenate

import numpy as np

from rlwire.experiment.storage import tables
from rlwire.experiment.storage.agent_files import AgentFiles
from rlwire.experiment.storage.attempts import Attempts, CanResume
from rlwire.experiment.storage.comparison import RowMismatchError
from rlwire.experiment.storage.directories import (
    LockedDirectory,
    complete_transaction,
    replace_file,
)
from rlwire.experiment.storage.manifest import MANIFEST, Manifest, read_manifest
from rlwire.experiment.storage.snapshots import SnapshotStore, StoredSnapshot
from rlwire.experiment.storage.store import TableStore
from rlwire.experiment.storage.successors import (
    Successor,
    get_successor_directory,
    has_successor,
    prepare_successor_directories,
    promote_stores,
)
from rlwire.experiment.storage.tables import EPISODES, EVALUATION, METRICS, RUNS, RunKey, Table
from rlwire.experiment.storage.transitions import convert_to_records
from rlwire.glue.arrays import Array
from rlwire.glue.interfaces import Closeable
from rlwire.glue.loop.events import OUTCOMES, Episodes, Metrics
from rlwire.glue.task import Task, Transitions

type _Method[**Parameters] = Callable[Concatenate[ResultsWriter, Parameters], None]


def _verify_directory[**Parameters](method: _Method[Parameters]) -> _Method[Parameters]:
    """Make `method` raise `DirectoryLostError` if the directory is lost before or during it."""

    @functools.wraps(method)
    def call_method(
        writer: ResultsWriter, /, *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> None:
        writer.directory.verify_identity()
        try:
            method(writer, *args, **kwargs)
        except OSError:
            writer.directory.verify_identity()
            raise

    return call_method


class ResultsWriter(Closeable):
    """Writes a results directory. It is not thread-safe. Call `begin` before adding anything.

    An attempt's output is staged, and is committed with a snapshot or at the run's end.

    Attributes:
        directory: The locked directory.
        manifest: The latest manifest that was passed in.
        snapshots: The snapshots from which runs resume.
        finished: The runs that finished or diverged. After `begin` it has no pending run.
        failed: The runs that failed. After `begin` it has no pending run.
        damaged: The finished runs that lack rows or their saved agent.
        unrepeatable_configs: The configurations in which a restarted run gave other rows.
    """

    def __init__(self, directory: LockedDirectory, manifest: Manifest) -> None:
        self.directory = directory
        self.manifest = manifest
        self._root = directory.root
        self._requires_states = manifest.settings.save_agents
        self._store = TableStore(self._root, self._requires_states, self._expects_all_runs_listed())
        self._agent_files = AgentFiles(directory)
        self._started_attempts: Attempts | None = None
        self._is_promoting = False
        self._has_failure_files = (self._root / "failures").exists()
        self.snapshots = SnapshotStore(self._root)
        self.finished = set(self._store.finished)
        self.failed = set(self._store.failed)
        self.damaged = set(self._store.damaged)
        self.unrepeatable_configs: set[int] = set()

    def get_successor_finished(self, config: int, token: str) -> set[int]:
        """Return the runs that the configuration's successor has finished, if it has `token`."""
        if not has_successor(self._root, config, token):
            return set()
        store = self._open_successor_store(config)
        return {run for _, run in store.finished - store.damaged}

    @_verify_directory
    def begin(
        self,
        manifest: Manifest,
        pending: Collection[RunKey] = (),
        can_resume: CanResume = lambda *_: True,
        successors: Mapping[int, Successor] | None = None,
    ) -> None:
        """Save `manifest`, and take each pending run back to its snapshot, or else to its seed.

        Args:
            manifest: It must describe the stored results, and not their successors.
            pending: The runs that are about to be executed. One that has finished is repaired:
                its new rows must match its stored rows, and only what is missing is added.
            can_resume: Called with a configuration and a snapshot's data. Returns whether a run
                of that configuration can resume from the snapshot.
            successors: The configurations whose runs are all executed again. From here on,
                `finished`, `failed`, `damaged` and `snapshots` describe their successors.
        """
        successors = successors or {}
        self._store.save_unlisted_runs()
        self.save_manifest(manifest)
        self._store.files[RUNS].create_if_missing()
        prepare_successor_directories(self._root, successors, self._agent_files)
        successor_stores = {config: self._open_successor_store(config) for config in successors}
        self._started_attempts = Attempts(
            self.directory, self._store, successor_stores, self.snapshots, self._agent_files
        )
        self._attempts.prepare_runs(pending, can_resume, successors)
        for keys in (self.finished, self.failed, self.damaged):
            keys.difference_update([(config, run) for config, run in keys if config in successors])
        for store in successor_stores.values():
            self.finished |= store.finished
            self.failed |= store.failed
            self.damaged |= store.damaged
        self.finished.difference_update(pending)
        self.failed.difference_update(pending)

    @_verify_directory
    def save_manifest(self, manifest: Manifest) -> None:
        """Atomically replace `experiment.json`.

        After `promote_successors` has raised, only the status is taken from `manifest`, since the
        caller cannot know whether the promotion was committed.
        """
        if self._is_promoting:
            complete_transaction(self._root)
            stored = read_manifest(self.directory.path)
            manifest = stored.model_copy(update={"status": manifest.status})
        replace_file(self._root / MANIFEST, [_encode_manifest(manifest)])
        self.manifest = manifest

    @_verify_directory
    def write_file(self, relative_path: str | Path, data: bytes) -> None:
        """Atomically replace the file at `relative_path` in the results directory."""
        replace_file(self._root / relative_path, [data])

    @_verify_directory
    def add_episodes(
        self, config: int, rows: Array, evaluation: bool, trained_steps: Sequence[int] = ()
    ) -> None:
        """Stage the fields of an `Episodes` event.

        Raises:
            RowMismatchError: If a run that must reproduce its stored episodes does not.
        """
        lines = [
            f"{config},{run},{episode},{steps},{total!r},{discounted!r},{OUTCOMES[outcome]}"
            for run, episode, steps, total, discounted, outcome in rows.tolist()
        ]
        if evaluation:
            # A server of version 0.1.0 does not send the steps. The reader then computes them.
            all_steps = trained_steps if len(trained_steps) else [-1] * len(lines)
            lines = [f"{line},{steps}" for line, steps in zip(lines, all_steps, strict=True)]
        elif expected_episodes := self._attempts.expected_episodes:
            for run in np.unique(rows["run"]).tolist():
                if expected := expected_episodes.get((config, run)):
                    difference = expected.describe_difference(rows[rows["run"] == run])
                    self._report_difference((config, run), difference)
        table = EVALUATION if evaluation else EPISODES
        self._attempts.staging.journal.add_lines(table, config, rows["run"].tolist(), lines)

    def add_player_episodes(self, config: int, event: Episodes) -> None:
        """Stage the players' rows of an `Episodes` event from a game."""
        keys = event.rows[["run", "episode"]].tolist()
        runs = []
        lines = []
        for index, player, steps, total, outcome in event.players:
            run, episode = keys[index]
            line = f"{config},{run},{episode},{player},{steps},{total!r},{OUTCOMES[outcome]}"
            runs.append(run)
            lines.append(f"{line},{event.trained_steps[index]}" if event.evaluation else line)
        table = tables.PLAYER_EVALUATION if event.evaluation else tables.PLAYERS
        self._attempts.staging.journal.add_lines(table, config, runs, lines)

    def add_metrics(self, config: int, metrics: Metrics) -> None:
        """Stage a `Metrics` event, without its NaN values, which mean that a run has none."""
        runs = []
        lines = []
        for run, step, value in zip(metrics.runs, metrics.steps, metrics.values, strict=True):
            if not math.isnan(value):
                runs.append(run)
                lines.append(f"{config},{run},{step},{metrics.name},{value!r}")
        self._attempts.staging.journal.add_lines(METRICS, config, runs, lines)

    def add_state(self, config: int, run: int, state: bytes, normalization: bytes = b"") -> None:
        """Stage a run's saved agent, with its environment's normalization statistics."""
        self._attempts.staging.add_saved_agent((config, run), state, normalization)

    def save_unfinished_agents(self) -> int:
        """Write the staged agents of the runs that have not ended, and return their number."""
        self.directory.verify_identity()
        attempts = self._attempts
        keys = set(attempts.staging.list_saved_agents()) - self.failed - attempts.repairs.keys()
        for config, run in keys:
            attempts.staging.commit_saved_agents(attempts.get_store(config), [(config, run)])
        return len(keys)

    @_verify_directory
    def add_transitions(self, config: int, task: Task, transitions: Transitions) -> None:
        """Stage a `Transitions` event, whose lanes are the indices of runs."""
        runs = transitions.lanes
        starts = np.flatnonzero(np.diff(runs, prepend=-1))
        parts = np.split(convert_to_records(task, transitions), starts[1:])
        store = self._attempts.get_store(config)
        for run, records in zip(runs[starts].tolist(), parts, strict=False):
            if (config, run) not in self._attempts.repairs:
                self._attempts.staging.add_transitions(store, (config, run), records)

    @_verify_directory
    def add_snapshot(self, config: int, run: int, data: bytes) -> None:
        """Commit the run's staged rows, and store the snapshot that follows them."""
        key = config, run
        if key not in self._attempts.repairs:
            staging = self._attempts.staging
            staging.commit_rows(self._attempts.get_store(config), config, [run])
            self.snapshots.write(key, StoredSnapshot(staging.get_counts(key), data))

    @_verify_directory
    def finish_runs(self, config: int, runs: Sequence[int], diverged: Sequence[bool]) -> None:
        """Commit all that the runs have staged, and then list them in `runs.csv`.

        Raises:
            RowMismatchError: If a run that must reproduce its stored rows has not.
        """
        keys = [(config, run) for run in runs]
        expected_episodes = self._attempts.expected_episodes
        for key in filter(expected_episodes.__contains__, keys):
            shortfall = expected_episodes[key].describe_shortfall(self.get_episode_count(*key))
            self._report_difference(key, shortfall)
        outcomes = ["diverged" if has_diverged else "finished" for has_diverged in diverged]
        self._attempts.commit_finished_runs(config, dict(zip(runs, outcomes, strict=True)))
        self.finished.update(keys)
        self.damaged.difference_update(keys)
        if self._has_failure_files and (self._root / f"failures/config-{config}").exists():
            for run in runs:
                tables.get_failure_path(self._root, config, run).unlink(missing_ok=True)

    @_verify_directory
    def fail_run(self, config: int, run: int, details: Mapping[str, Any]) -> None:
        """Write `details` under `failures/`, commit the run's rows so far and list it as failed.

        If the run was being repaired, it remains in `runs.csv` as finished.
        """
        text = json.dumps({"config": config, "run": run, **details}, indent=1)
        replace_file(tables.get_failure_path(self._root, config, run), [text.encode(), b"\n"])
        self._has_failure_files = True
        self._attempts.commit_failed_run(config, run)
        self.failed.add((config, run))

    @_verify_directory
    def discard_attempt(self, config: int, runs: Sequence[int]) -> None:
        """Discard what the unfinished `runs` have staged since their snapshots."""
        self._attempts.roll_back_runs(config, self._reopen_runs(config, runs))

    @_verify_directory
    def restart_runs(self, config: int, runs: Sequence[int]) -> None:
        """Take the unfinished `runs` back to their seeds, and delete their snapshots.

        If their episodes then differ from those that they had, `config` is added to
        `unrepeatable_configs`.
        """
        self._attempts.restart_runs(config, self._reopen_runs(config, runs))

    def get_complete_successors(self) -> set[int]:
        """Return the configurations in which every finished run has a finished successor."""
        stores = self._attempts.successor_stores
        incomplete = {
            config
            for config, run in self._store.finished
            if (store := stores.get(config))
            and ((config, run) not in store.finished or (config, run) in store.damaged)
        }
        return stores.keys() - incomplete

    @_verify_directory
    def promote_successors(self, configs: Collection[int], manifest: Manifest) -> None:
        """Atomically replace the results of `configs` by their successors, and save `manifest`.

        This rewrites every table, so promote as many configurations as possible in one call.

        Raises:
            ValueError: If one of `configs` has no complete successor.
        """
        if incomplete := set(configs) - self.get_complete_successors():
            raise ValueError(f"configurations {sorted(incomplete)} have no complete successor")
        if not configs or self._is_promoting:  # After an interrupted call, the stores are stale.
            self.save_manifest(manifest)
            return
        stores = {config: self._attempts.successor_stores[config] for config in sorted(configs)}
        self._attempts.staging.journal.flush_buffers()
        self._is_promoting = True
        promote_stores(self._store, stores, self._agent_files, _encode_manifest(manifest))
        self.manifest = manifest
        for config in stores:
            del self._attempts.successor_stores[config]
        self.snapshots.redirect_configs(dict.fromkeys(stores, self._root))
        self._is_promoting = False

    def get_episode_count(self, config: int, run: int) -> int:
        """Return the number of training episodes of an unfinished run, including staged ones."""
        return self._attempts.staging.journal.count_rows(EPISODES, (config, run))

    def get_agent_directory(self, config: int, run: int) -> str:
        """Return the absolute path of the directory in which the run's agent may write files."""
        return f"{self.directory.path}/{self._attempts.get_directory_name((config, run))}"

    def read_rows(self, table: Table, keys: Collection[RunKey]) -> Iterator[tuple[RunKey, Array]]:
        """Yield the rows of the runs in `keys`, including staged ones, in chunks of one run."""
        return self._attempts.read_rows(table, keys)

    def close(self) -> None:
        """Close the open files. `load(partial=True)` still shows rows that were left staged."""
        if self._started_attempts:
            self._started_attempts.staging.journal.close()

    @property
    def _attempts(self) -> Attempts:
        if self._started_attempts is None:
            raise RuntimeError("ResultsWriter.begin has not been called")
        return self._started_attempts

    def _expects_all_runs_listed(self) -> bool:
        """Return whether a run that has rows, but is not in `runs.csv`, must have been removed."""
        if not (self._root / MANIFEST).exists():
            return False
        stored = read_manifest(self.directory.path)
        is_list_deleted = stored.format >= 3 and not (self._root / RUNS.file_name).exists()
        return stored.status == "finished" or is_list_deleted

    def _open_successor_store(self, config: int) -> TableStore:
        return TableStore(get_successor_directory(self._root, config), self._requires_states)

    def _reopen_runs(self, config: int, runs: Sequence[int]) -> list[RunKey]:
        """Return the keys of the unfinished `runs`, and remove them from `failed`."""
        keys = [(config, run) for run in runs if (config, run) not in self.finished]
        self.failed.difference_update(keys)
        return keys

    def _report_difference(self, key: RunKey, difference: str) -> None:
        if not difference:
            return
        if self._attempts.expected_episodes[key].is_required:
            raise RowMismatchError(key, difference)
        config, _ = key
        self.unrepeatable_configs.add(config)


def _encode_manifest(manifest: Manifest) -> bytes:
    return manifest.model_dump_json(indent=1).encode() + b"\n"
