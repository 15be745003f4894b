"""Stages the rows, transitions and saved agents of unfinished runs, until they are committed."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from rlwire.experiment.storage import tables
from rlwire.experiment.storage.directories import replace_file
from rlwire.experiment.storage.journal import Journal
from rlwire.experiment.storage.store import TableStore
from rlwire.experiment.storage.tables import ROW_TABLES, RunKey, Table
from rlwire.experiment.storage.transitions import append_records
from rlwire.glue.arrays import Array

TRANSITIONS = "transitions"  # The key of a snapshot's count of transitions.


class _SavedAgent(NamedTuple):
    state: bytes
    normalization: bytes


class StagingArea:
    """What the current attempts have produced since their last commits.

    Rows are staged in `journal`, and saved agents in memory. Transitions have a file for each run,
    so they are staged at its end, after the snapshot's count.

    Args:
        root: The results directory.
        hidden_configs: The configurations whose staged rows `load` must not show.
    """

    def __init__(self, root: Path, hidden_configs: Collection[int]) -> None:
        self.journal = Journal(root, hidden_configs)
        self._saved_agents: dict[RunKey, _SavedAgent] = {}
        self._transition_counts: Counter[RunKey] = Counter()

    def get_counts(self, key: RunKey) -> dict[str, int]:
        """Return the run's committed and staged rows in each table, and its transitions."""
        counts = {table.name: self.journal.count_rows(table, key) for table in ROW_TABLES}
        return counts | {TRANSITIONS: self._transition_counts[key]}

    def add_transitions(self, store: TableStore, key: RunKey, records: Array) -> None:
        """Append `records` to the run's file in `store`."""
        append_records(tables.get_transitions_path(store.root, *key), records)
        self._transition_counts[key] += len(records)

    def add_saved_agent(self, key: RunKey, state: bytes, normalization: bytes) -> None:
        """Stage the run's saved agent."""
        self._saved_agents[key] = _SavedAgent(state, normalization)

    def list_saved_agents(self) -> list[RunKey]:
        """Return the runs that have a staged saved agent."""
        return list(self._saved_agents)

    def read_lines(self, table: Table, key: RunKey) -> Iterator[list[str]]:
        """Yield the run's staged canonical lines, in one or more parts."""
        config, run = key
        return (text.decode().splitlines() for text in self.journal.read_text(table, config, [run]))

    def commit_rows(
        self, store: TableStore, config: int, runs: Sequence[int], has_ended: bool = False
    ) -> None:
        """Append the staged rows of `runs` to the tables of `store`.

        If `has_ended`, the runs' counts are forgotten too.
        """
        for table in ROW_TABLES:
            if staged_runs := self.journal.select_staged_runs(table, config, runs):
                store.files[table].append_text(self.journal.read_text(table, config, staged_runs))
                counts = self.journal.release_rows(table, config, staged_runs, has_ended)
                dict.update(store.row_counts[table], counts)  # Counter.update would add them.

    def commit_saved_agents(self, store: TableStore, keys: Collection[RunKey]) -> None:
        """Write to `store` the staged saved agents of the runs in `keys` that have one."""
        for key in filter(self._saved_agents.__contains__, keys):
            agent = self._saved_agents.pop(key)
            normalization_path = tables.get_normalization_path(store.root, *key)
            if agent.normalization:
                replace_file(normalization_path, [agent.normalization])
            else:
                normalization_path.unlink(missing_ok=True)
            replace_file(tables.get_state_path(store.root, *key), [agent.state])

    def reset_run(self, key: RunKey, counts: Mapping[str, int]) -> None:
        """Discard what the run has staged after `counts`, which are as from `get_counts`.

        Its saved agent is kept until the next attempt replaces it, since there may be none.
        """
        self._transition_counts[key] = counts.get(TRANSITIONS, 0)
        for table in ROW_TABLES:
            self.journal.truncate_rows(table, key, counts.get(table.name, 0))
