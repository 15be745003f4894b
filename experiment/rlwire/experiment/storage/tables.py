"""The tables and per-run files of a results directory, and the parser of a table's rows."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlwire.glue.arrays import Array
from rlwire.glue.limits import MAX_PLAYER_NAME_CHARACTERS
from rlwire.glue.loop.events import OUTCOMES

type RunKey = tuple[int, int]  # The indices of a configuration and of one of its runs.

COMPLETE_OUTCOMES = ("terminated", "truncated")
BLOCK_CHARACTERS = 2**20  # How much of a file is read and parsed at once.

# Data frames write integers as 3.0 or 1e+05. But 1.000 may mean a thousand, so it is rejected.
_INTEGER_AS_FLOAT = re.compile(r"\d+\.0|\d(\.\d+)?[eE]\+?[01]?\d")


@dataclass(frozen=True, eq=False)
class Table:
    """The schema of a CSV table. Its first two columns are `config` and `run`.

    A *line* is a row in canonical form: these columns in order, separated by commas.

    Attributes:
        name: The file name, without its extension.
        dtype: The columns and their types.
        time_columns: The columns that order a run's rows, most significant first.
        outcomes: The valid values of the `outcome` column.
        defaults: The value of each column that an earlier format did not have.
    """

    name: str
    dtype: np.dtype[Any]
    time_columns: tuple[str, ...] = ()
    outcomes: tuple[str, ...] = ()
    defaults: Mapping[str, str] = field(default_factory=dict)

    @property
    def columns(self) -> tuple[str, ...]:
        """The column names."""
        return self.dtype.names or ()

    @property
    def file_name(self) -> str:
        """The name of the table's file in a results directory."""
        return f"{self.name}.csv"

    def parse_lines(self, lines: Sequence[str], columns: Sequence[str] = ()) -> Array:
        """Parse `columns`, or all columns if it is empty, into a structured array.

        Raises:
            ValueError: If a value is invalid. `describe_invalid_line` gives the details.
        """
        columns = columns or self.columns
        dtype = np.dtype([(name, self.dtype[name]) for name in columns])
        if not lines:
            return np.empty(0, dtype)
        # NumPy checks the number of values in a row only if it reads all the columns.
        indices = list(map(self.columns.index, columns)) if dtype != self.dtype else None
        load_text = partial(np.loadtxt, lines, dtype, None, ",", ndmin=1, usecols=indices)
        try:
            rows: Array = load_text()
        except ValueError:  # Converters are slow, so they are used only where they are needed.
            integer_columns = [name for name in columns if dtype[name].kind == "i"]
            converters = dict.fromkeys(map(self.columns.index, integer_columns), _parse_integer)
            rows = load_text(converters=converters)
        for name in columns:
            values = rows[name]
            if (
                (name == "outcome" and not np.isin(values, self.outcomes).all())
                or (name in ("name", "player") and (values == "").any())
                or (values.dtype.kind == "f" and np.isnan(values).any())
                or (values.dtype.kind == "i" and name != "trained_steps" and values.min() < 0)
            ):
                raise ValueError(name)
        return rows

    def describe_invalid_line(self, line: str) -> str:
        """Return why `line` cannot be parsed, or an empty string if it can."""
        values = line.split(",")
        if len(values) != len(self.columns):
            return f"it has {len(values)} values for {len(self.columns)} columns"
        for name, value in zip(self.columns, values, strict=True):
            try:
                self.parse_lines([line], [name])
            except ValueError:
                by_kind = {"i": "a non-negative integer", "f": "a number, such as -12.5"}
                expected = by_kind.get(self.dtype[name].kind, " or ".join(self.outcomes) or "text")
                return f"{name} is {value!r:.80}, expected {expected}"
        return ""


def _parse_integer(text: str) -> int:
    if _INTEGER_AS_FLOAT.fullmatch(text) and float(text).is_integer():
        return int(float(text))
    return int(text)


_KEY_FIELDS = [("config", "i8"), ("run", "i8")]
_EPISODE_FIELDS = [
    *_KEY_FIELDS,
    ("episode", "i8"),
    ("steps", "i8"),
    ("return", "f8"),
    ("discounted_return", "f8"),
    ("outcome", "U10"),
]

EPISODES = Table("episodes", np.dtype(_EPISODE_FIELDS), ("episode",), OUTCOMES)
EVALUATION = Table(
    "evaluation",
    np.dtype([*_EPISODE_FIELDS, ("trained_steps", "i8")]),
    ("trained_steps", "episode"),
    OUTCOMES,
    defaults={"trained_steps": "-1"},
)
METRICS = Table(
    "metrics",
    np.dtype([*_KEY_FIELDS, ("step", "i8"), ("name", "U64"), ("value", "f8")]),
    ("step",),
)
_PLAYER_FIELDS = [
    *_KEY_FIELDS,
    ("episode", "i8"),
    ("player", f"U{MAX_PLAYER_NAME_CHARACTERS}"),
    ("steps", "i8"),
    ("return", "f8"),
    ("outcome", "U10"),
]
PLAYERS = Table("players", np.dtype(_PLAYER_FIELDS), ("episode",), OUTCOMES)
PLAYER_EVALUATION = Table(
    "player_evaluation",
    np.dtype([*_PLAYER_FIELDS, ("trained_steps", "i8")]),
    ("trained_steps", "episode"),
    OUTCOMES,
)
ROW_TABLES = (EPISODES, EVALUATION, METRICS, PLAYERS, PLAYER_EVALUATION)

# A run has ended once it has a row here. That row counts its rows in each other table.
RUNS = Table(
    "runs",
    np.dtype([*_KEY_FIELDS, ("outcome", "U10"), *((table.name, "i8") for table in ROW_TABLES)]),
    outcomes=("finished", "diverged", "failed"),
    defaults={PLAYERS.name: "0", PLAYER_EVALUATION.name: "0"},
)


def get_state_path(directory: Path, config: int, run: int) -> Path:
    """Return the path of a run's saved agent."""
    return directory / f"states/config-{config}/run-{run}.state"


def get_normalization_path(directory: Path, config: int, run: int) -> Path:
    """Return the path of the normalization statistics that belong to a run's saved agent."""
    return directory / f"states/config-{config}/run-{run}.normalization"


def get_snapshot_path(directory: Path, config: int, run: int) -> Path:
    """Return the path of a run's latest snapshot."""
    return directory / f"snapshots/config-{config}/run-{run}.snapshot"


def get_transitions_path(directory: Path, config: int, run: int) -> Path:
    """Return the path of a run's recorded transitions."""
    return directory / f"transitions/config-{config}/run-{run}.npy"


def get_failure_path(directory: Path, config: int, run: int) -> Path:
    """Return the path of a failed run's cause and traceback."""
    return directory / f"failures/config-{config}/run-{run}.json"
