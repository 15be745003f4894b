"""The committed tables of one directory: a results directory, or a successor inside one."""

import itertools
import json
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlwire.experiment.storage import ordering
from rlwire.experiment.storage.comparison import extract_complete_episodes
from rlwire.experiment.storage.directories import STAGING, link_file, replace_file
from rlwire.experiment.storage.table_file import TableFile
from rlwire.experiment.storage.tables import (
    EPISODES,
    ROW_TABLES,
    RUNS,
    RunKey,
    Table,
    get_failure_path,
    get_state_path,
)
from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError

_UNLISTED_RUNS = f"{STAGING}/unlisted-runs.json"


class RowPrefixes(NamedTuple):
    """The earliest rows of some runs in one table.

    Attributes:
        row_indices: Each run's rows, as indices into the file. A run with too few is absent.
        row_count: The number of rows in the file.
    """

    row_indices: dict[RunKey, Array]
    row_count: int

    def create_selector(self, keys: Collection[RunKey]) -> Callable[[Array], Array]:
        """Return a function that takes each chunk in turn, and masks the prefixes of `keys`."""
        mask = np.zeros(self.row_count, bool)
        for key in keys:
            mask[self.row_indices[key]] = True
        start = 0

        def select_rows(rows: Array) -> Array:
            nonlocal start
            start += len(rows)
            return mask[start - len(rows) : start] if keys else np.zeros(len(rows), bool)

        return select_rows


class TableStore:
    """Reads the state of the tables in `root`. Nothing is written until a method does so.

    Args:
        root: The directory.
        requires_states: Whether a finished run should have a saved agent.
        has_lost_runs: Whether every run that has rows should be in `runs.csv`.

    Attributes:
        row_counts: The committed rows of each run, by table.
        listed_counts: For each run in `runs.csv`, the number of rows that it should have, by table.
        finished: The runs that finished or diverged.
        failed: The runs that failed.
        damaged: The finished runs that lack rows, their saved agent or their row in `runs.csv`.
    """

    def __init__(self, root: Path, requires_states: bool, has_lost_runs: bool = False) -> None:
        self.root = root
        self.files = {
            table: TableFile(table, root / table.file_name, skips_null_bytes=True)
            for table in (*ROW_TABLES, RUNS)
        }
        self.row_counts: dict[Table, Counter[RunKey]] = {
            table: self.files[table].count_rows_by_run() for table in ROW_TABLES
        }
        self.listed_counts: dict[RunKey, dict[Table, int]] = {}
        self.finished: set[RunKey] = set()
        self.failed: set[RunKey] = set()
        self.damaged: set[RunKey] = set()
        self._unclean_tables: set[Table] = set()
        self._read_runs(requires_states)
        self._unlisted = self._find_unlisted_runs(has_lost_runs)
        self.finished |= self._unlisted
        self.damaged |= self._unlisted

    def is_intact(self, table: Table, key: RunKey) -> bool:
        """Return whether the run has as many rows in `table` as `runs.csv` says."""
        counts = self.listed_counts.get(key)
        return counts is not None and counts[table] == self.row_counts[table][key]

    def save_unlisted_runs(self) -> None:
        """Record the finished runs that `runs.csv` lacks, since only the old status shows them."""
        if self._unlisted:
            replace_file(self.root / _UNLISTED_RUNS, [json.dumps(list(self._unlisted)).encode()])
        else:
            (self.root / _UNLISTED_RUNS).unlink(missing_ok=True)

    def read_rows(self, table: Table, keys: Collection[RunKey]) -> Iterator[tuple[RunKey, Array]]:
        """Yield the committed rows of the runs in `keys`, in one or more chunks for each run."""
        if any(self.row_counts[table][key] for key in keys):
            for chunk in self.files[table].read_chunks():
                rows = chunk[ordering.select_runs(chunk, keys)]
                for key, indices in ordering.group_by_run(rows):
                    yield key, rows[indices]

    def read_complete_episodes(self, keys: Collection[RunKey]) -> dict[RunKey, Array]:
        """Return `extract_complete_episodes` of each run in `keys`, sorted by episode."""
        chunks = defaultdict(list)
        for key, rows in self.read_rows(EPISODES, keys):
            chunks[key].append(extract_complete_episodes(rows))
        return {key: np.sort(np.concatenate(chunks.pop(key))) for key in list(chunks)}

    def find_prefixes(self, table: Table, counts: Mapping[RunKey, int]) -> RowPrefixes:
        """Find the earliest `counts[key]` rows of each run. A user may have sorted the file."""
        row_indices = {key: np.empty(0, np.int64) for key, count in counts.items() if not count}
        keys = counts.keys() - row_indices.keys()
        parts = defaultdict(list)
        row_count = 0
        unused_columns = set(table.columns) - {"config", "run", *table.time_columns}
        for chunk in self.files[table].read_chunks(unused_columns):
            for key, indices in ordering.group_by_run(chunk):
                if key in keys:
                    times = [chunk[name][indices] for name in reversed(table.time_columns)]
                    parts[key].append(np.stack([row_count + indices, *times]))
            row_count += len(chunk)
        for key, run_parts in parts.items():
            sort_keys = np.concatenate(run_parts, axis=1)
            indices, *times = sort_keys[:, np.lexsort(sort_keys)[: counts[key]]]
            has_gap = table is EPISODES and (times[0] != np.arange(len(indices))).any()
            if len(indices) == counts[key] and not has_gap:
                row_indices[key] = indices
        return RowPrefixes(row_indices, row_count)

    def roll_back_runs(
        self,
        keys: Collection[RunKey],
        prefixes: Mapping[Table, RowPrefixes],
        resumed: Collection[RunKey],
    ) -> None:
        """Remove rows of unfinished runs, and make each table ready to be appended to.

        A table is rewritten only if it has to change.

        Args:
            keys: The unfinished runs whose rows are removed, from `runs.csv` too.
            prefixes: The rows up to the snapshots, by table.
            resumed: Those of `keys` that keep their rows in `prefixes`.
        """
        if not self.failed.isdisjoint(keys) or self._needs_rewrite(RUNS):
            self._rewrite_table(RUNS, keys, lambda rows: np.zeros(len(rows), bool))
        self.failed.difference_update(keys)
        for table in ROW_TABLES:
            table_prefixes = prefixes.get(table, RowPrefixes({}, 0))
            kept_counts = {key: len(table_prefixes.row_indices[key]) for key in resumed}
            counts = self.row_counts[table]
            changed = [key for key in keys if counts.get(key, 0) != kept_counts.get(key, 0)]
            if changed or self._needs_rewrite(table):
                self._rewrite_table(table, keys, table_prefixes.create_selector(resumed))
            for key in changed:
                counts[key] = kept_counts.get(key, 0)
        for file in self.files.values():
            file.includes_tail = True  # No append is left incomplete while the writer is alive.

    def list_runs(self, outcomes: Mapping[RunKey, str]) -> None:
        """Append each run's outcome and committed row counts to `runs.csv`."""
        all_counts = [self.row_counts[table] for table in ROW_TABLES]
        lines = []
        for key, outcome in outcomes.items():
            config, run = key
            counts = ",".join([str(table_counts.get(key, 0)) for table_counts in all_counts])
            lines.append(f"{config},{run},{outcome},{counts}\n")
        self.files[RUNS].append_text(["".join(lines).encode()])
        for key, outcome in outcomes.items():
            (self.failed if outcome == "failed" else self.finished).add(key)

    def back_up_table(self, table: Table) -> None:
        """Keep the file under `backups/` if it has a user's columns, before rows are removed."""
        file = self.files[table]
        if file.read_layout().has_user_columns:
            paths = (self.root / f"backups/{table.name}-{n}.csv" for n in itertools.count(1))
            link_file(file.path, next(path for path in paths if not path.exists()))

    def _rewrite_table(
        self, table: Table, keys: Collection[RunKey], select_kept_rows: Callable[[Array], Array]
    ) -> None:
        """Remove the rows of the runs in `keys`, except those that `select_kept_rows` masks."""
        self.back_up_table(table)
        file = self.files[table]
        contents = file.generate_contents(
            lambda rows: select_kept_rows(rows) | ~ordering.select_runs(rows, keys)
        )
        replace_file(file.path, contents)
        self._unclean_tables.discard(table)

    def _needs_rewrite(self, table: Table) -> bool:
        file = self.files[table]
        # An append through a link would change a file outside this directory.
        is_link = file.path.is_symlink() or (file.path.exists() and file.path.stat().st_nlink > 1)
        return is_link or table in self._unclean_tables or bool(file.read_layout().missing_columns)

    def _read_runs(self, requires_states: bool) -> None:
        runs_file = self.files[RUNS]
        rows = [row for chunk in runs_file.read_chunks() for row in chunk.tolist()]
        last_row = self._parse_tail(RUNS)
        listed_rows = [*rows, last_row] if last_row else rows
        listed_keys = {(config, run) for config, run, *_ in listed_rows}
        # A run is listed after its rows are written, so a kill cannot have truncated those.
        for table in ROW_TABLES:
            match self._parse_tail(table):
                case (int(config), int(run), *_) if (config, run) in listed_keys:
                    self._accept_tail(table)
                    self.row_counts[table][config, run] += 1
        if last_row:
            config, run, _, *counts = last_row
            if counts == [self.row_counts[table][config, run] for table in ROW_TABLES]:
                self._accept_tail(RUNS)
                rows.append(last_row)
        self._unclean_tables = {table for table, file in self.files.items() if file.skipped_lines}

        for config, run, outcome, *counts in rows:
            key = config, run
            if key in self.listed_counts:
                raise OptionError(
                    f"{self.root.resolve() / RUNS.file_name} is damaged: run {run} of "
                    f"configuration {config} is listed twice."
                )
            self.listed_counts[key] = dict(zip(ROW_TABLES, counts, strict=True))
            if outcome == "failed":
                self.failed.add(key)
                continue
            self.finished.add(key)
            needs_state = requires_states and outcome == "finished"
            if not all(self.is_intact(table, key) for table in ROW_TABLES) or (
                needs_state and not get_state_path(self.root, config, run).exists()
            ):
                self.damaged.add(key)

    def _parse_tail(self, table: Table) -> tuple[int, ...] | None:
        """Return the last row of the file if it has no line ending and is otherwise valid."""
        with suppress(ValueError, IndexError):
            line = self.files[table].skipped_lines[-1]
            if line and "\0" not in line:
                row: tuple[int, ...] = table.parse_lines([line]).item()
                return row
        return None

    def _accept_tail(self, table: Table) -> None:
        self.files[table].includes_tail = True
        self.files[table].skipped_lines.pop()

    def _find_unlisted_runs(self, has_lost_runs: bool) -> set[RunKey]:
        keys: set[RunKey] = set()
        with suppress(FileNotFoundError, ValueError, TypeError):
            saved_keys = json.loads((self.root / _UNLISTED_RUNS).read_bytes())
            keys = {(int(config), int(run)) for config, run in saved_keys}
        if has_lost_runs:
            unlisted = set().union(*self.row_counts.values()) - self.listed_counts.keys()
            keys |= {key for key in unlisted if not get_failure_path(self.root, *key).exists()}
        return keys - self.listed_counts.keys()
