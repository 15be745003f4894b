"""Restores what a finished run has lost, from a new execution that reproduces what is left."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from rlwire.experiment.storage.comparison import RowIndex, RowMismatchError
from rlwire.experiment.storage.journal import join_lines
from rlwire.experiment.storage.staging import StagingArea
from rlwire.experiment.storage.store import TableStore
from rlwire.experiment.storage.tables import (
    EPISODES,
    METRICS,
    ROW_TABLES,
    RunKey,
    Table,
    get_state_path,
)
from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError


class RunRepair:
    """The surviving rows of the finished run `key` in `store`."""

    def __init__(self, store: TableStore, key: RunKey) -> None:
        self._store = store
        self._key = key
        self._expected_counts = store.listed_counts.get(key, {})
        self.surviving_chunks: dict[Table, list[Array]] = defaultdict(list)
        config, run = key
        for table, expected_count in self._expected_counts.items():
            if (count := store.row_counts[table][key]) > expected_count:
                raise OptionError(
                    f"{store.root.resolve() / table.file_name} has {count:,} rows for run {run} of "
                    f"configuration {config}, but {expected_count:,} were written. Remove the "
                    "extra rows."
                )
        # Complete training episodes are compared as they arrive. If none is missing, and at least
        # one is complete, they verify the run, and its intact tables need no comparison.
        has_episodes = store.row_counts[EPISODES][key] > 1
        self._is_verified_by_episodes = has_episodes and store.is_intact(EPISODES, key)
        self.compared_tables = [
            table
            for table in ROW_TABLES
            if not (self._is_verified_by_episodes and store.is_intact(table, key))
        ]

    def commit_missing_data(self, staging: StagingArea, outcome: str) -> None:
        """Commit what the stored run lacks, from the new execution that has ended with `outcome`.

        Raises:
            RowMismatchError: If the new rows do not include every surviving row.
        """
        store = self._store
        key = self._key
        missing_lines = {
            table: self._find_missing_lines(
                table, list(itertools.chain.from_iterable(staging.read_lines(table, key)))
            )
            for table in self.compared_tables
        }
        for table, lines in missing_lines.items():
            if lines:
                store.files[table].append_text([join_lines(lines)])
                store.row_counts[table][key] += len(lines)
        if not get_state_path(store.root, *key).exists():
            staging.commit_saved_agents(store, [key])
        if not self._expected_counts:
            store.list_runs({key: outcome})
        store.damaged.discard(key)
        staging.reset_run(key, {})

    def _find_missing_lines(self, table: Table, new_lines: list[str]) -> list[str]:
        """Return those of `new_lines`, all of the run's rows in `table`, that the table lacks."""
        expected_count = self._expected_counts.get(table, len(new_lines))
        if len(new_lines) != expected_count:
            raise RowMismatchError(
                self._key,
                f"it has {len(new_lines):,} {table.name} rows, expected {expected_count:,}",
            )
        survivors = np.concatenate([np.empty(0, table.dtype), *self.surviving_chunks[table]])
        index: RowIndex[bool] = RowIndex(table)
        index.add_rows(survivors, [True] * len(survivors))
        # An agent may log values that never repeat, such as times.
        requires_equality = not (table is METRICS and self._is_verified_by_episodes)
        matches = index.pop_matches(table.parse_lines(new_lines), requires_equality)
        if unmatched_count := len(survivors) - matches.count(True):
            raise RowMismatchError(
                self._key, f"{unmatched_count:,} of its rows in {table.file_name} have changed"
            )
        return list(itertools.compress(new_lines, [not match for match in matches]))


def prepare_repairs(store: TableStore, keys: Collection[RunKey]) -> Mapping[RunKey, RunRepair]:
    """Return a repair for each of the finished runs in `keys`, reading each table at most once."""
    repairs = {key: RunRepair(store, key) for key in keys}
    for table in ROW_TABLES:
        compared = {key for key, repair in repairs.items() if table in repair.compared_tables}
        for key, rows in store.read_rows(table, compared):
            repairs[key].surviving_chunks[table].append(rows)
    return repairs
