"""Takes unfinished runs back to their snapshots, and starts successors from stored snapshots."""

import shutil
from collections.abc import Collection, Mapping

import numpy as np

from rlwire.experiment.storage import ordering
from rlwire.experiment.storage.staging import TRANSITIONS, StagingArea
from rlwire.experiment.storage.store import RowPrefixes, TableStore
from rlwire.experiment.storage.tables import ROW_TABLES, RunKey, Table, get_transitions_path
from rlwire.experiment.storage.transitions import truncate_records

type SnapshotCounts = Mapping[RunKey, Mapping[str, int]]


def roll_back_committed_rows(
    store: TableStore, keys: Collection[RunKey], snapshot_counts: SnapshotCounts
) -> set[RunKey]:
    """Remove the committed rows of the unfinished runs in `keys` that follow their snapshots.

    There are such rows after a failure, after a kill during a commit, and in formats 1 and 2.

    Args:
        store: The runs' tables.
        keys: The runs.
        snapshot_counts: The counts in the usable snapshots of those runs.

    Returns:
        The runs that have everything that their snapshots count. The others lose all their rows.
    """
    prefixes, resumed = _find_snapshot_prefixes(store, snapshot_counts)
    resumed = {key for key in resumed if truncate_transitions(store, key, snapshot_counts[key])}
    store.roll_back_runs(keys, prefixes, resumed)
    return resumed


def truncate_transitions(store: TableStore, key: RunKey, counts: Mapping[str, int]) -> bool:
    """Truncate a run's transitions to `counts`. Return False if it has fewer."""
    return truncate_records(get_transitions_path(store.root, *key), counts.get(TRANSITIONS, 0))


def stage_inherited_rows(
    store: TableStore,
    successor_stores: Mapping[int, TableStore],
    staging: StagingArea,
    snapshot_counts: SnapshotCounts,
) -> set[RunKey]:
    """Give successor runs a copy of the stored runs' rows and transitions, up to their snapshots.

    The rows are only staged, so a run that then cannot use its snapshot rewrites no table.

    Returns:
        The runs of `snapshot_counts` for which `store` has everything that the snapshot counts.
    """
    prefixes, candidates = _find_snapshot_prefixes(store, snapshot_counts)
    inherited = set()
    for key in candidates:
        config, run = key
        source = get_transitions_path(store.root, config, run)
        if source.is_file():
            destination = get_transitions_path(successor_stores[config].root, config, run)
            destination.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, destination)
        if truncate_transitions(successor_stores[config], key, snapshot_counts[key]):
            inherited.add(key)
        else:
            truncate_transitions(successor_stores[config], key, {})
    for table in ROW_TABLES if inherited else ():
        select_rows = prefixes[table].create_selector(inherited)
        for block in store.files[table].read_blocks():
            selected = np.flatnonzero(select_rows(block.rows))
            for (config, run), indices in ordering.group_by_run(block.rows[selected]):
                lines = [block.lines[index] for index in selected[indices].tolist()]
                staging.journal.add_lines(table, config, [run] * len(lines), lines)
    staging.journal.flush_buffers()
    return inherited


def _find_snapshot_prefixes(
    store: TableStore, snapshot_counts: SnapshotCounts
) -> tuple[dict[Table, RowPrefixes], set[RunKey]]:
    """Return the rows up to the snapshots, and the runs that have all of those rows."""
    prefixes = {}
    complete_keys = set(snapshot_counts)
    for table in ROW_TABLES if snapshot_counts else ():
        counts = {key: by_name.get(table.name, 0) for key, by_name in snapshot_counts.items()}
        prefixes[table] = store.find_prefixes(table, counts)
        complete_keys &= prefixes[table].row_indices.keys()
    return prefixes, complete_keys
