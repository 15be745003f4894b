"""Reads, appends to and rewrites a table's CSV file, preserving what a user has changed in it."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import numpy as np

from rlwire.experiment.storage import tables
from rlwire.experiment.storage.comparison import RowIndex
from rlwire.experiment.storage.layout import TableLayout
from rlwire.experiment.storage.ordering import encode_run_keys
from rlwire.experiment.storage.tables import RunKey, Table
from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError

_SAMPLE_CHARACTERS = 2**14


@dataclass(frozen=True)
class Block:
    """Consecutive rows of a file: as stored, as canonical lines, and parsed."""

    records: list[str]
    lines: list[str]
    rows: Array


class TableFile:
    """A table's file, which may be absent.

    Args:
        table: The schema.
        path: The file.
        includes_tail: Whether to read the *tail*, a last record with no line ending. An editor may
            have saved it that way, but an interrupted write may also have truncated it.
        skips_null_bytes: Whether to skip records with null bytes, which a power failure can leave.

    Attributes:
        skipped_lines: The canonical lines that the last read skipped for one of those reasons.
    """

    def __init__(
        self, table: Table, path: Path, includes_tail: bool = False, skips_null_bytes: bool = False
    ) -> None:
        self.table = table
        self.path = path
        self.includes_tail = includes_tail
        self.skipped_lines: list[str] = []
        self._skips_null_bytes = skips_null_bytes
        self._header = ",".join(table.columns) + "\n"
        self._append_layout: TableLayout | None = None
        self._version_after_append: tuple[int, int] | None = None

    def read_layout(self) -> TableLayout:
        """Return the file's layout, or the canonical layout if it has no header."""
        with suppress(FileNotFoundError), self._open_text() as file:
            if header := self._read_header(file):
                sample = file.read(_SAMPLE_CHARACTERS)
                return TableLayout(self.table, self._get_display_path(), header, sample)
        return TableLayout(self.table, self.path, self._header)

    def read_chunks(self, without: Collection[str] = ()) -> Iterator[Array]:
        """Yield the rows in chunks. Parsing floats is slow, so omit unused columns by `without`."""
        return (block.rows for block in self.read_blocks(without))

    def read_blocks(self, without: Collection[str] = ()) -> Iterator[Block]:
        """Yield the non-empty rows in blocks, without parsing the columns in `without`.

        Raises:
            OptionError: If the header or a row is invalid.
        """
        columns = [name for name in self.table.columns if name not in without]
        line_number = 2
        for records, lines in self._read_records():
            valid_lines = lines
            if not all(lines):
                records = list(itertools.compress(records, lines))
                valid_lines = list(filter(None, lines))
            try:
                rows = self.table.parse_lines(valid_lines, columns)
            except ValueError:
                raise self._create_parse_error(lines, line_number) from None
            if len(rows):
                yield Block(records, valid_lines, rows)
            line_number += len(lines)

    def count_rows_by_run(self) -> Counter[RunKey]:
        """Validate every row, and return the number of rows that each run has."""
        counts: Counter[RunKey] = Counter()
        for rows in self.read_chunks():
            codes, code_counts = np.unique(encode_run_keys(rows), return_counts=True)
            for code, count in zip(codes.tolist(), code_counts.tolist(), strict=True):
                counts[divmod(code, 2**32)] += count
        return counts

    def create_if_missing(self) -> None:
        """Create the file with its header and no rows, unless it exists."""
        if not os.path.lexists(self.path):
            self.append_text([])

    def append_text(self, parts: Iterable[bytes]) -> None:
        """Append newline-terminated canonical lines, in the file's layout: all of them or none."""
        with open(self.path, "a+b", buffering=0) as file:
            status = os.fstat(file.fileno())
            prefix = b""
            layout = self._append_layout
            if layout is None or self._version_after_append != (status.st_ino, status.st_size):
                layout = self._append_layout = self.read_layout()
                file.seek(max(status.st_size - 1, 0))
                if not status.st_size:
                    prefix = self._header.encode()
                elif file.read(1) not in b"\r\n":
                    prefix = layout.line_ending.encode()
            size = status.st_size
            try:
                for data in itertools.chain([prefix], map(layout.convert_text, parts)):
                    size += len(data)
                    while data:
                        data = data[file.write(data) :]
            except BaseException:
                file.truncate(status.st_size)
                raise
            self._version_after_append = status.st_ino, size

    def generate_contents(
        self, select_rows: Callable[[Array], Array], replacements: Sequence[TableFile] = ()
    ) -> Iterator[bytes]:
        """Yield new contents for the file, in its layout and with any missing columns added.

        Args:
            select_rows: Called with each chunk in turn, and returns a mask of the rows to keep.
                Their records are copied unchanged.
            replacements: Files whose rows are added. One that replaces a removed row, such as the
                same episode of the same run, takes that row's cells in the user's columns.
        """
        old_layout = self.read_layout()
        separator = old_layout.separator
        missing_columns = old_layout.missing_columns
        header = separator.join([old_layout.header, *missing_columns])
        suffix = "".join(separator + self.table.defaults[name] for name in missing_columns)
        layout = self.read_layout()
        if missing_columns:
            layout = TableLayout(self.table, self.path, header + old_layout.line_ending)
        yield layout.encode_records([header])

        removed_records: RowIndex[str] = RowIndex(self.table)
        for block in self.read_blocks():
            is_kept = select_rows(block.rows)
            kept_records = itertools.compress(block.records, is_kept.tolist())
            yield layout.encode_records([record + suffix for record in kept_records])
            if replacements and layout.has_user_columns:
                records = itertools.compress(block.records, (~is_kept).tolist())
                removed_records.add_rows(block.rows[~is_kept], records)

        for block in itertools.chain.from_iterable(file.read_blocks() for file in replacements):
            if layout.has_user_columns:
                replaced = [record or "" for record in removed_records.pop_matches(block.rows)]
                yield layout.encode_records(
                    list(map(layout.convert_to_record, block.lines, replaced, strict=True))
                )
            else:
                yield layout.convert_text("\n".join([*block.lines, ""]).encode())

    def _open_text(self) -> TextIO:
        # Bytes that are not UTF-8, as in a user's notes, must survive a rewrite.
        return open(self.path, encoding="utf-8", errors="surrogateescape", newline="")

    def _get_display_path(self) -> Path:
        """Return `path` without the descriptor through which a writer accesses its directory."""
        return self.path.parent.resolve() / self.path.name

    def _read_header(self, file: TextIO) -> str:
        """Return the first line, or an empty string if it was truncated while being written."""
        header = file.readline(tables.BLOCK_CHARACTERS)
        if header != self._header and self._header.startswith(header):
            if header:
                self.skipped_lines = [header]
            return ""
        return header

    def _read_records(self) -> Iterator[tuple[list[str], list[str]]]:
        """Yield records and their canonical lines. A blank or skipped record has an empty line."""
        self.skipped_lines = []
        if not self.path.exists():
            return
        with self._open_text() as file:
            if not (header := self._read_header(file)):
                return
            layout = TableLayout(self.table, self._get_display_path(), header)
            while text := _read_whole_records(file):
                records, lines = _split_text(text, layout)
                has_tail = not text.endswith(("\n", "\r"))
                if self._skips_null_bytes and "\0" in text:
                    self.skipped_lines += [line for line in lines if "\0" in line]
                    lines = ["" if "\0" in line else line for line in lines]
                if has_tail and not self.includes_tail:
                    self.skipped_lines.append(lines[-1])
                    lines = [*lines[:-1], ""]
                yield records, lines
                if has_tail:  # A writer may since have appended the rest of that record.
                    return

    def _create_parse_error(self, lines: list[str], first_line_number: int) -> OptionError:
        path = self._get_display_path()
        for line_number, line in enumerate(lines, first_line_number):
            if line and (cause := self.table.describe_invalid_line(line)):
                return OptionError(f"{path} is damaged at line {line_number}: {cause}.")
        return OptionError(f"{path} is damaged after line {first_line_number}.")


def _read_whole_records(file: TextIO) -> str:
    """Read about one block, ending at a line ending that is not inside quotes."""
    parts = [file.read(tables.BLOCK_CHARACTERS), file.readline()]
    quote_count = sum(part.count('"') for part in parts)
    while quote_count % 2 and (line := file.readline()):
        parts.append(line)
        quote_count += line.count('"')
    return "".join(parts)


def _split_text(text: str, layout: TableLayout) -> tuple[list[str], list[str]]:
    """Return the records in `text`, and their canonical lines."""
    if layout.is_canonical and '"' not in text and " " not in text:
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        if ",\n" not in text:
            lines = text.removesuffix("\n").split("\n")
            return lines, lines
    records = []
    lines = []
    for record, cells in layout.split_records(text):
        records.append(record)
        lines.append(layout.convert_to_line(cells))
    return records, lines
