"""Sets the point from which each pending run starts: its snapshot, or else its seed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from rlwire.experiment.storage import recovery
from rlwire.experiment.storage.agent_files import (
    REPAIR_SUFFIX,
    SUCCESSOR_SUFFIX,
    AgentFiles,
    format_directory_name,
)
from rlwire.experiment.storage.comparison import ExpectedEpisodes, extract_complete_episodes
from rlwire.experiment.storage.directories import LockedDirectory
from rlwire.experiment.storage.repair import RunRepair, prepare_repairs
from rlwire.experiment.storage.snapshots import SnapshotStore
from rlwire.experiment.storage.staging import StagingArea
from rlwire.experiment.storage.store import TableStore
from rlwire.experiment.storage.successors import Successor
from rlwire.experiment.storage.tables import EPISODES, ROW_TABLES, RunKey, Table, get_state_path
from rlwire.glue.arrays import Array

type CanResume = Callable[[int, bytes], bool]


class Attempts:
    """Where each run's output goes, what it starts from, and what it must reproduce.

    Args:
        directory: The results directory.
        store: Its tables.
        successor_stores: The tables of each configuration that has a successor.
        snapshots: Its snapshots.
        agent_files: Its agents' directories.

    Attributes:
        repairs: The finished runs that are being executed again, to restore what they lack.
        expected_episodes: The stored episodes with which runs' new episodes are compared.
    """

    def __init__(
        self,
        directory: LockedDirectory,
        store: TableStore,
        successor_stores: dict[int, TableStore],
        snapshots: SnapshotStore,
        agent_files: AgentFiles,
    ) -> None:
        self._root = directory.root
        self._store = store
        self._snapshots = snapshots
        self._agent_files = agent_files
        self.successor_stores = successor_stores
        self.staging = StagingArea(directory.root, hidden_configs=successor_stores.keys())
        self.repairs: dict[RunKey, RunRepair] = {}
        self.expected_episodes: dict[RunKey, ExpectedEpisodes] = {}

    def get_store(self, config: int) -> TableStore:
        """Return the tables to which a configuration's runs are committed."""
        return self.successor_stores.get(config, self._store)

    def get_directory_name(self, key: RunKey) -> str:
        """Return the relative path of the directory for the files of the run's agent."""
        if key in self.repairs:
            return format_directory_name(key, REPAIR_SUFFIX)
        config, _ = key
        if config in self.successor_stores and key in self._store.finished:
            # A run that continues from the stored run's snapshot continues in its directory too.
            name = format_directory_name(key, SUCCESSOR_SUFFIX)
            if key not in self._snapshots or (self._root / name).exists():
                return name
        return format_directory_name(key)

    def prepare_runs(
        self,
        pending: Collection[RunKey],
        can_resume: CanResume,
        successors: Mapping[int, Successor],
    ) -> None:
        """Prepare the first attempts of the `pending` runs. See `ResultsWriter.begin`."""
        inheritable = self._read_inheritable_counts(can_resume, successors)
        self._snapshots.redirect_configs(
            {config: store.root for config, store in self.successor_stores.items()}
        )
        keys_by_store = self._group_by_store(pending)
        restarted = set()
        for store in (self._store, *self.successor_stores.values()):
            keys = keys_by_store[store] - store.finished
            counts = self._read_snapshot_counts(keys, can_resume)
            resumed = recovery.roll_back_committed_rows(store, keys, counts)
            for key in resumed:
                self.staging.reset_run(key, counts[key])
            restarted |= keys - resumed
            self._prepare_repairs(store, keys_by_store[store] & store.finished)
        self._delete_progress(restarted)
        inherited = self._inherit_snapshots(inheritable, restarted)
        self._archive_directories((restarted - inherited) | self.repairs.keys())
        verified = {
            (config, run)
            for config, run in self._store.finished.intersection(pending)
            if config in successors and successors[config].verifies
        }
        self._expect_stored_episodes(self._store, verified)

    def roll_back_runs(self, config: int, keys: Collection[RunKey]) -> None:
        """Take the runs in `keys` back to their snapshots, or else to their seeds."""
        store = self.get_store(config)
        counts = self._read_snapshot_counts(keys, lambda *_: True)
        committed = {
            key
            for key in keys
            if key not in self.repairs and _has_rows_after(store, key, counts.get(key, {}))
        }
        resumed = {
            key
            for key in counts.keys() - committed
            if recovery.truncate_transitions(store, key, counts[key])
        }
        committed |= {key for key in counts.keys() - resumed if _has_rows_after(store, key, {})}
        if committed:  # Only if a snapshot has been lost, or a run had already failed.
            committed_counts = {key: counts[key] for key in committed & counts.keys()}
            resumed |= recovery.roll_back_committed_rows(store, committed, committed_counts)
        for key in keys:
            self.staging.reset_run(key, counts[key] if key in resumed else {})
        restarted = set(keys) - resumed
        self._delete_progress(restarted - self.repairs.keys())
        self._archive_directories(restarted)

    def restart_runs(self, config: int, keys: Collection[RunKey]) -> None:
        """Take the runs in `keys` back to their seeds, and expect the episodes that they had."""
        chunks = defaultdict(list)
        unverified = {key for key in keys if key not in self.expected_episodes}
        for key, rows in self.read_rows(EPISODES, unverified):
            chunks[key].append(extract_complete_episodes(rows))
        for key, run_chunks in chunks.items():
            if len(episodes := np.sort(np.concatenate(run_chunks))):
                self.expected_episodes[key] = ExpectedEpisodes(episodes, is_required=False)
        for key in keys:
            self._snapshots.remove(key)
        self.roll_back_runs(config, keys)

    def read_rows(self, table: Table, keys: Collection[RunKey]) -> Iterator[tuple[RunKey, Array]]:
        """Yield the committed and then the staged rows of the runs in `keys`, in chunks."""
        for store, store_keys in self._group_by_store(keys).items():
            yield from store.read_rows(table, store_keys - self.repairs.keys())
        for key in keys:
            for lines in self.staging.read_lines(table, key):
                yield key, table.parse_lines(lines)

    def commit_finished_runs(self, config: int, outcomes: Mapping[int, str]) -> None:
        """Commit all that the runs in `outcomes` have staged, and then list them in `runs.csv`."""
        store = self.get_store(config)
        new_outcomes = {(config, run): outcome for run, outcome in outcomes.items()}
        for key in self.repairs.keys() & new_outcomes.keys():
            self.repairs[key].commit_missing_data(self.staging, new_outcomes.pop(key))
            del self.repairs[key]
        self.staging.commit_saved_agents(store, new_outcomes)
        for key, outcome in new_outcomes.items():
            if outcome == "diverged":  # An earlier attempt may have saved an agent.
                get_state_path(store.root, *key).unlink(missing_ok=True)
        self.staging.commit_rows(store, config, [run for _, run in new_outcomes], has_ended=True)
        store.list_runs(new_outcomes)
        for run in outcomes if self.expected_episodes else ():
            self.expected_episodes.pop((config, run), None)

    def commit_failed_run(self, config: int, run: int) -> None:
        """Commit the run's rows and list it as failed, unless it is listed already."""
        key = config, run
        store = self.get_store(config)
        if key in self.repairs:
            self.staging.reset_run(key, {})
        elif key not in store.finished and key not in store.failed:
            self.staging.commit_rows(store, config, [run])
            store.list_runs({key: "failed"})

    def _group_by_store(self, keys: Iterable[RunKey]) -> dict[TableStore, set[RunKey]]:
        groups = defaultdict(set)
        for config, run in keys:
            groups[self.get_store(config)].add((config, run))
        return groups

    def _read_snapshot_counts(
        self, keys: Iterable[RunKey], can_resume: CanResume
    ) -> dict[RunKey, dict[str, int]]:
        counts = {}
        for config, run in keys:
            snapshot = self._snapshots.read((config, run))
            if snapshot and can_resume(config, snapshot.data):
                counts[config, run] = snapshot.counts
        return counts

    def _read_inheritable_counts(
        self, can_resume: CanResume, successors: Mapping[int, Successor]
    ) -> dict[RunKey, dict[str, int]]:
        """Return the counts in the stored snapshots from which successor runs could start."""
        keys = [
            (config, run)
            for config, run in self._snapshots.list_runs()
            if config in successors and successors[config].resumes
        ]
        store = self._store
        intact_keys = [
            key
            for key in keys
            if key not in store.damaged or all(store.is_intact(table, key) for table in ROW_TABLES)
        ]
        return self._read_snapshot_counts(intact_keys, can_resume)

    def _inherit_snapshots(
        self, inheritable: Mapping[RunKey, dict[str, int]], restarted: Collection[RunKey]
    ) -> set[RunKey]:
        """Start successor runs that have no progress of their own from the stored snapshots."""
        counts = {}
        for key, run_counts in inheritable.items():
            config, _ = key
            store = self.successor_stores[config]
            has_progress = key in self._snapshots or _has_rows_after(store, key, {})
            # A promotion would delete an unfinished run's snapshot, even if it is not pending.
            is_needed = key in restarted or key not in self._store.finished
            if is_needed and not has_progress and key not in store.finished:
                counts[key] = run_counts
        inherited = recovery.stage_inherited_rows(
            self._store, self.successor_stores, self.staging, counts
        )
        for key in inherited:
            self.staging.reset_run(key, counts[key])
            self._agent_files.archive_directory(format_directory_name(key, SUCCESSOR_SUFFIX))
        # Their successors may be promoted before they commit anything themselves.
        for config, run in inherited - self._store.finished:
            self.staging.commit_rows(self.successor_stores[config], config, [run])
        for key in inherited:
            self._snapshots.inherit_snapshot(key)
        return inherited

    def _prepare_repairs(self, store: TableStore, keys: Collection[RunKey]) -> None:
        self.repairs |= prepare_repairs(store, keys)
        self._expect_stored_episodes(store, keys)
        for key in keys:
            self._snapshots.hide_snapshot(key)

    def _expect_stored_episodes(self, store: TableStore, keys: Collection[RunKey]) -> None:
        for key, episodes in store.read_complete_episodes(keys).items():
            if len(episodes):
                self.expected_episodes[key] = ExpectedEpisodes(episodes, is_required=True)

    def _delete_progress(self, keys: Collection[RunKey]) -> None:
        """Delete the snapshots and transitions of runs that start from their seeds."""
        for store, store_keys in self._group_by_store(keys).items():
            has_transitions = (store.root / "transitions").exists()
            for key in store_keys:
                self._snapshots.remove(key)
                if has_transitions:
                    recovery.truncate_transitions(store, key, {})

    def _archive_directories(self, keys: Collection[RunKey]) -> None:
        for key in keys if self._agent_files.exists() else ():
            self._agent_files.archive_directory(self.get_directory_name(key))


def _has_rows_after(store: TableStore, key: RunKey, counts: Mapping[str, int]) -> bool:
    """Return whether the run is listed as failed, or has committed more rows than `counts`."""
    return key in store.failed or any(
        store.row_counts[table][key] > counts.get(table.name, 0) for table in ROW_TABLES
    )
