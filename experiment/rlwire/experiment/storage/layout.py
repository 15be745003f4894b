"""Converts between canonical lines and a table as a spreadsheet or a data frame saved it."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from rlwire.experiment.storage.tables import Table
from rlwire.glue.errors import OptionError


class TableLayout:
    """The columns, separator, decimal mark and line ending of a table's file.

    A *record* is the text of one row in this layout, without its line ending.

    Args:
        table: The schema.
        path: The file, for error messages.
        header: Its first line, including the line ending.
        sample: Its first records, which show the decimal mark.

    Raises:
        OptionError: If `header` lacks or repeats one of the table's columns.
    """

    def __init__(self, table: Table, path: Path, header: str, sample: str = "") -> None:
        self._table = table
        self._path = path
        self.header = header.rstrip("\r\n")
        self.line_ending = header.removeprefix(self.header) or "\n"
        self.separator = max(",;\t", key=header.count)
        header_cells = self.split_record(self.header.removeprefix("\ufeff"))
        self._names = [name.strip().lower() for name in header_cells]
        self._require_columns()
        self.is_canonical = self.separator == "," and tuple(self._names) == table.columns
        self.has_user_columns = not set(self._names) <= set(table.columns)
        self.missing_columns = [name for name in table.columns if name not in self._names]
        self._float_columns = [name for name in table.columns if table.dtype[name].kind == "f"]
        # Spreadsheets use semicolons in locales that have a decimal comma.
        self._has_decimal_comma = self.separator == ";" and not any(
            re.search(r"\d\.\d", cell)
            for _, cells in self.split_records(sample)
            for name, cell in zip(self._names, cells, strict=False)
            if name in self._float_columns
        )

    def split_records(self, text: str) -> Iterator[tuple[str, list[str]]]:
        """Yield each record in `text` with its cells. A quoted cell may span several lines."""
        text_lines = io.StringIO(text, newline="").readlines()
        reader = csv.reader(text_lines, delimiter=self.separator, skipinitialspace=True)
        start = 0
        try:
            for cells in reader:
                yield "".join(text_lines[start : reader.line_num]).rstrip("\r\n"), cells
                start = reader.line_num
        except csv.Error as error:
            raise OptionError(f"{self._path} is not a CSV table: {error}.") from None

    def split_record(self, record: str) -> list[str]:
        """Return the cells of one record."""
        return next((cells for _, cells in self.split_records(record)), [])

    def convert_to_line(self, cells: Sequence[str]) -> str:
        """Return a record's canonical line, which is empty or invalid if the record is."""
        # A comma in a quoted cell, as in "1,000", must not split the value in two.
        comma = "." if self.separator == ";" else "\N{FULLWIDTH COMMA}"
        values = [cell.strip().replace(",", comma).replace("\n", " ") for cell in cells]
        if len(values) != len(self._names) or not any(values):
            return ",".join(values).strip(",")
        by_name = {**self._table.defaults, **dict(zip(self._names, values, strict=True))}
        return ",".join(by_name[name] for name in self._table.columns)

    def convert_to_record(self, line: str, replaced_record: str = "") -> str:
        """Return the record for `line`, with the user's cells of `replaced_record`, if any."""
        values = dict(zip(self._table.columns, line.split(","), strict=True))
        if self._has_decimal_comma:
            values |= {name: values[name].replace(".", ",") for name in self._float_columns}
        old_cells = self.split_record(replaced_record) if replaced_record else []
        old_cells += [""] * (len(self._names) - len(old_cells))
        cells = [values.get(name, old) for name, old in zip(self._names, old_cells, strict=False)]
        record = io.StringIO()
        csv.writer(record, delimiter=self.separator).writerow(cells)
        return record.getvalue().removesuffix("\r\n")

    def convert_text(self, text: bytes) -> bytes:
        """Convert newline-terminated canonical lines to this layout."""
        if self.is_canonical and self.line_ending == "\n":
            return text
        if self.is_canonical:
            return text.replace(b"\n", self.line_ending.encode())
        return self.encode_records(list(map(self.convert_to_record, text.decode().splitlines())))

    def encode_records(self, records: Sequence[str]) -> bytes:
        """Return `records` as they are stored, each with a line ending."""
        return self.line_ending.join([*records, ""]).encode(errors="surrogateescape")

    def _require_columns(self) -> None:
        for name in self._table.columns:
            count = self._names.count(name)
            if count > 1 or not (count or name in self._table.defaults):
                raise OptionError(
                    f"{self._path} has been changed: its first line needs one column named {name}. "
                    f"Save it as UTF-8, with the columns {','.join(self._table.columns)} "
                    f"on the first line, not {','.join(self._names)!r:.80}."
                )
