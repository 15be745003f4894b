"""Compares a run's new rows with its stored rows."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlwire.experiment.storage.tables import COMPLETE_OUTCOMES, RunKey, Table
from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.events import OUTCOMES

# A spreadsheet rounds numbers to about ten digits when it saves a table.
_RELATIVE_TOLERANCE = 1e-7
_ABSOLUTE_TOLERANCE = 1e-9
_IDENTIFYING_COLUMNS = ("config", "run", "episode", "step", "name", "player")
_COMPARED_FIELDS = np.dtype([("episode", "i8"), ("steps", "i8"), ("return", "f8")])

type _Row = tuple[Any, ...]


class RowMismatchError(OptionError):
    """A run that was executed again did not reproduce its stored rows."""

    def __init__(self, key: RunKey, difference: str) -> None:
        config, run = key
        super().__init__(
            f"run {run} of configuration {config} is not repeatable: {difference}. "
            "Its stored rows are kept."
        )


def extract_complete_episodes(rows: Array) -> Array:
    """Return the compared columns of the complete episodes among stored `rows`."""
    complete_rows = rows[np.isin(rows["outcome"], COMPLETE_OUTCOMES)]
    return complete_rows[list(_COMPARED_FIELDS.names or ())].astype(_COMPARED_FIELDS)


@dataclass
class ExpectedEpisodes:
    """The stored episodes that a run should reproduce.

    Attributes:
        rows: From `extract_complete_episodes`, sorted by episode.
        is_required: Whether a difference is an error. If not, the new rows replace these.
    """

    rows: Array
    is_required: bool

    def describe_difference(self, new_rows: Array) -> str:
        """Describe the first of `new_rows`, from an `Episodes` event, that differs, if any does."""
        indices = np.searchsorted(self.rows["episode"], new_rows["episode"])
        expected = self.rows[np.minimum(indices, len(self.rows) - 1)]
        is_equal = (expected["steps"] == new_rows["steps"]) & np.isclose(
            expected["return"], new_rows["return"], _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE
        )
        differing = np.flatnonzero((expected["episode"] == new_rows["episode"]) & ~is_equal)
        if not len(differing):
            return ""
        old_row = expected[differing[0]]
        new_row = new_rows[differing[0]]
        return (
            f"episode {new_row['episode']} has {new_row['steps']} steps and return "
            f"{new_row['return']} ({OUTCOMES[new_row['outcome']]}), but was stored with "
            f"{old_row['steps']} steps and return {old_row['return']}"
        )

    def describe_shortfall(self, episode_count: int) -> str:
        """Describe the difference if a run that ended with `episode_count` episodes has too few."""
        expected_count = self.rows["episode"][-1] + 1
        if episode_count >= expected_count:
            return ""
        return f"it has {episode_count} episodes, but {expected_count} were stored"


class RowIndex[Value]:
    """Maps rows to values, and matches other rows with them by run and by episode or step."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._key_columns = [name for name in table.columns if name in _IDENTIFYING_COLUMNS]
        # An evaluation has several rows with one key.
        self._entries: dict[_Row, list[tuple[_Row, Value]]] = defaultdict(list)

    def add_rows(self, rows: Array, values: Iterable[Value]) -> None:
        """Add each of `rows` with its value."""
        keys = rows[self._key_columns].tolist()
        for key, row, value in zip(keys, rows.tolist(), values, strict=True):
            self._entries[key].append((row, value))

    def pop_matches(self, rows: Array, requires_equality: bool = False) -> list[Value | None]:
        """Remove and return the value that matches each of `rows`, or None where none does.

        An equal row is the best match. Unless `requires_equality`, any with the same key matches.
        """
        keys = rows[self._key_columns].tolist()
        values: list[Value | None] = [None] * len(rows)
        for index, (key, row) in enumerate(zip(keys, rows.tolist(), strict=True)):
            entries = self._entries.get(key, [])
            for position, (stored_row, value) in enumerate(entries):
                if self._are_rows_equal(stored_row, row):
                    values[index] = value
                    del entries[position]
                    break
        for index, key in enumerate(() if requires_equality else keys):
            if values[index] is None and (entries := self._entries.get(key, [])):
                _, values[index] = entries.pop(0)
        return values

    def _are_rows_equal(self, stored_row: _Row, row: _Row) -> bool:
        for name, stored, value in zip(self._table.columns, stored_row, row, strict=True):
            if isinstance(value, float):
                if not math.isclose(
                    stored, value, rel_tol=_RELATIVE_TOLERANCE, abs_tol=_ABSOLUTE_TOLERANCE
                ):
                    return False
            elif stored != value and str(stored) != self._table.defaults.get(name):
                return False
        return True
