"""The staged rows of all unfinished runs: recent ones in memory, and all in one append-only file.

An entry in the file is a header line and then canonical lines. There are two kinds:

- `TABLE BYTE_COUNT CONFIG RUN FIRST_ROW IS_VISIBLE` replaces one run's rows from the index
  `FIRST_ROW` on. With no lines, it only sets the index of the run's next row.
- `TABLE BYTE_COUNT` appends each line to its run. It exists only for readers.

A reader needs no record of commits, since it takes only the rows that the table lacks.
"""

import io
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from rlwire.experiment.storage.directories import STAGING, rename_path
from rlwire.experiment.storage.tables import ROW_TABLES, RunKey, Table

_JOURNAL = f"{STAGING}/rows.journal"
_MAX_BUFFERED_BYTES = 2**22
_LINES_PER_PART = 2**14
_TABLES_BY_NAME = {table.name.encode(): table for table in ROW_TABLES}


class _Extent(NamedTuple):
    """Consecutive rows of one run, and the position of their lines in the file."""

    first_row: int
    offset: int
    size: int


@dataclass
class _TableState:
    """The staged rows in one table. A run has committed rows, then extents, then a buffer.

    Attributes:
        buffers: The lines in memory, by configuration and run.
        extents: The lines that have been moved out of memory.
        first_buffered_rows: The number of each run's rows that precede its buffer, unless zero.
    """

    buffers: dict[int, dict[int, list[str]]] = field(
        default_factory=lambda: defaultdict(lambda: defaultdict(list))
    )
    extents: dict[RunKey, list[_Extent]] = field(default_factory=dict)
    first_buffered_rows: dict[RunKey, int] = field(default_factory=dict)


class Journal:
    """Writes the journal of the results directory `root`, replacing any earlier one.

    `read_journal` does not return the rows of the configurations in `hidden_configs`. Call
    `flush_buffers` before that collection changes.
    """

    def __init__(self, root: Path, hidden_configs: Collection[int]) -> None:
        self._path = root / _JOURNAL
        self._hidden_configs = hidden_configs
        self._states = {table: _TableState() for table in ROW_TABLES}
        self._buffered_bytes = 0  # An upper bound, since commits do not reduce it.
        self._file = _create_file(self._path)

    def add_lines(
        self, table: Table, config: int, runs: Sequence[int], lines: Sequence[str]
    ) -> None:
        """Stage each of the canonical `lines` for the corresponding one of `runs`."""
        state = self._states[table]
        buffers = state.buffers[config]
        text = join_lines(lines)
        if config not in self._hidden_configs:
            for run in set(runs).difference(buffers) if state.first_buffered_rows else ():
                if first_row := state.first_buffered_rows.get((config, run)):
                    self._write_run_entry(table, (config, run), first_row, b"")
            self._file.write(b"%b %d\n%b" % (table.name.encode(), len(text), text))
            self._file.flush()
        for run, line in zip(runs, lines, strict=True):
            buffers[run].append(line)
        self._buffered_bytes += len(text)
        if self._buffered_bytes > _MAX_BUFFERED_BYTES:
            self.flush_buffers()

    def count_rows(self, table: Table, key: RunKey) -> int:
        """Return the number of the run's committed and staged rows."""
        config, run = key
        state = self._states[table]
        return state.first_buffered_rows.get(key, 0) + len(state.buffers[config].get(run, ()))

    def select_staged_runs(self, table: Table, config: int, runs: Iterable[int]) -> list[int]:
        """Return those of `runs` that have staged rows in `table`."""
        state = self._states[table]
        buffers = state.buffers[config]
        if not state.extents:
            return list(filter(buffers.__contains__, runs))
        return [run for run in runs if run in buffers or (config, run) in state.extents]

    def read_text(self, table: Table, config: int, runs: Iterable[int]) -> Iterator[bytes]:
        """Yield the staged lines of `runs`, newline-terminated, in parts of bounded size."""
        state = self._states[table]
        buffers = state.buffers[config]
        lines: list[str] = []
        for run in runs:
            for extent in state.extents.get((config, run), ()):
                yield _read_extent(self._file, extent)
            lines += buffers.get(run, ())
            if len(lines) >= _LINES_PER_PART:
                yield join_lines(lines)
                lines.clear()
        if lines:
            yield join_lines(lines)

    def release_rows(
        self, table: Table, config: int, runs: Iterable[int], has_ended: bool
    ) -> dict[RunKey, int]:
        """Forget the staged rows of `runs`, which have been committed.

        Returns:
            Each run's number of rows. Unless `has_ended`, further rows are counted from there.
        """
        state = self._states[table]
        buffers = state.buffers[config]
        counts = {(config, run): len(buffers.pop(run, ())) for run in runs}
        if state.first_buffered_rows:
            for key in counts:
                counts[key] += state.first_buffered_rows.pop(key, 0)
                state.extents.pop(key, None)
        if not has_ended:
            state.first_buffered_rows |= counts
        return counts

    def truncate_rows(self, table: Table, key: RunKey, row_count: int) -> None:
        """Discard the run's buffer and later extents, so that its next row has index `row_count`.

        Staged rows before that index must have been flushed before any later one was added.
        """
        config, run = key
        state = self._states[table]
        if self.count_rows(table, key) > row_count:
            self._write_run_entry(table, key, row_count, b"")
            self._file.flush()
        state.buffers[config].pop(run, None)
        extents = state.extents.pop(key, ())
        if kept_extents := [extent for extent in extents if extent.first_row < row_count]:
            state.extents[key] = kept_extents
        state.first_buffered_rows.pop(key, None)
        if row_count:
            state.first_buffered_rows[key] = row_count

    def flush_buffers(self) -> None:
        """Move the buffered lines to extents, and compact the file if most of it is obsolete."""
        live_bytes = 0
        for table, state in self._states.items():
            for config, buffers in state.buffers.items():
                for run, lines in buffers.items():
                    key = config, run
                    first_row = state.first_buffered_rows.get(key, 0)
                    extent = self._write_run_entry(table, key, first_row, join_lines(lines))
                    state.extents.setdefault(key, []).append(extent)
                    state.first_buffered_rows[key] = first_row + len(lines)
            state.buffers.clear()
            live_bytes += sum(size for extents in state.extents.values() for *_, size in extents)
        self._buffered_bytes = 0
        self._file.flush()
        if self._file.tell() > max(4 * live_bytes, _MAX_BUFFERED_BYTES):
            self._compact_file()

    def close(self) -> None:
        """Close the file, and delete it unless it has staged rows of interrupted runs."""
        with suppress(OSError):  # The write that left data in the buffer has raised already.
            self._file.close()
        states = self._states.values()
        if not any(state.extents or any(state.buffers.values()) for state in states):
            with suppress(OSError):
                self._path.unlink()
                self._path.parent.rmdir()

    def _write_run_entry(self, table: Table, key: RunKey, first_row: int, text: bytes) -> _Extent:
        config, run = key
        is_visible = config not in self._hidden_configs
        fields = table.name.encode(), len(text), config, run, first_row, is_visible
        self._file.write(b"%b %d %d %d %d %d\n" % fields)
        extent = _Extent(first_row, self._file.tell(), len(text))
        self._file.write(text)
        return extent

    def _compact_file(self) -> None:
        """Replace the file with one that has only the extents. The buffers must be empty."""
        temporary_path = self._path.with_suffix(".partial")
        with self._file as old_file, _create_file(temporary_path) as self._file:
            for table, state in self._states.items():
                for key, extents in state.extents.items():
                    for index, extent in enumerate(extents):
                        text = _read_extent(old_file, extent)
                        extents[index] = self._write_run_entry(table, key, extent.first_row, text)
        rename_path(temporary_path, self._path)  # Windows cannot rename a file that is open.
        self._file = self._path.open("r+b")
        self._file.seek(0, io.SEEK_END)


def join_lines(lines: Sequence[str]) -> bytes:
    """Return `lines` as UTF-8, each with a newline."""
    return "\n".join([*lines, ""]).encode()


def _create_file(path: Path) -> io.BufferedRandom:
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    return path.open("x+b")


def _read_extent(file: io.BufferedRandom, extent: _Extent) -> bytes:
    file.seek(extent.offset)
    text = file.read(extent.size)
    file.seek(0, io.SEEK_END)
    return text


@dataclass
class StagedLines:
    """A run's staged rows in one table, of which the first has the index `first_row`."""

    first_row: int = 0
    lines: list[str] = field(default_factory=list)

    def get_lines_from(self, row_index: int) -> list[str]:
        """Return the rows from `row_index` on, or none if that would leave a gap."""
        return self.lines[row_index - self.first_row :] if row_index >= self.first_row else []

    def replace_lines_from(self, row_index: int, lines: list[str]) -> None:
        """Replace the rows from `row_index` on with `lines`."""
        if not 0 <= row_index - self.first_row <= len(self.lines):
            self.first_row = row_index
        self.lines[row_index - self.first_row :] = lines


def read_journal(directory: Path) -> dict[Table, dict[RunKey, StagedLines]]:
    """Return the visible staged rows in `directory`, up to the first incomplete entry."""
    staged: dict[Table, dict[RunKey, StagedLines]] = {
        table: defaultdict(StagedLines) for table in ROW_TABLES
    }
    with suppress(FileNotFoundError, ValueError, KeyError):
        for table, run_fields, lines in _read_entries(directory / _JOURNAL):
            if run_fields:
                config, run, first_row, is_visible = run_fields
                if is_visible:
                    staged[table][config, run].replace_lines_from(first_row, lines)
                continue
            for line in lines:
                config_text, run_text, _ = line.split(",", 2)
                staged[table][int(config_text), int(run_text)].lines.append(line)
    return staged


def _read_entries(path: Path) -> Iterator[tuple[Table, list[int], list[str]]]:
    """Yield each entry's table, the header's fields after the byte count, and its lines."""
    with path.open("rb") as file:
        file_size = file.seek(0, io.SEEK_END)
        file.seek(0)
        while (header := file.readline()).endswith(b"\n"):
            name, *fields = header.split()
            size, *run_fields = map(int, fields)
            if not 0 <= size <= file_size - file.tell() or b"\0" in (text := file.read(size)):
                return
            yield _TABLES_BY_NAME[name], run_fields, text.decode().splitlines()
