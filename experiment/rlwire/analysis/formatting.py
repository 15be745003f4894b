"""Formats numbers, intervals, labels and tables as plain text."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple, Self

from tabulate import tabulate

from rlwire.analysis.inference.hypothesis_tests import Difference
from rlwire.analysis.inference.intervals import Estimate

_UNKNOWN = "n/a"


class TextTable(NamedTuple):
    """A table whose cells are already formatted.

    Attributes:
        header: The title of each column.
        rows: The cells of each row.
        text_columns: The indices of the left-aligned columns. The others hold numbers.
        omitted_row_count: The number of further rows that are not included.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: Sequence[int] = (0,)
    omitted_row_count: int = 0

    @classmethod
    def from_columns(
        cls,
        columns: Mapping[str, Sequence[str]],
        text_columns: Sequence[int] = (0,),
        omitted_row_count: int = 0,
    ) -> Self:
        """Build a table from a mapping of each column's title to its cells."""
        rows = list(zip(*columns.values(), strict=True))
        return cls(list(columns), rows, text_columns, omitted_row_count)

    def format_lines(self, table_format: str = "plain") -> list[str]:
        """Return the table's lines in `table_format`, which is one of tabulate's formats."""
        header = list(map(escape_unprintable, self.header))
        rows = [list(map(escape_unprintable, row)) for row in self.rows]
        alignments = [
            "left" if index in self.text_columns else "right" for index in range(len(header))
        ]
        text = tabulate(rows, header, table_format, colalign=alignments, disable_numparse=True)
        lines = text.splitlines()
        if self.omitted_row_count:
            lines.append(f"And {self.omitted_row_count:,} more.")
        return lines


def escape_unprintable(text: str) -> str:
    """Replace control characters, which a terminal would interpret, with escape sequences."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def truncate_middle(text: str, max_length: int) -> str:
    """Shorten `text` to `max_length`. The end is kept, because a sweep's labels differ there."""
    text = escape_unprintable(text)
    if len(text) <= max_length:
        return text
    prefix_length = max_length // 3
    suffix_length = max_length - prefix_length - len("...")
    return f"{text[:prefix_length]}...{text[-suffix_length:]}"


def format_list(items: Sequence[object], max_items: int = 10) -> str:
    """Join the first `max_items` items with commas, and count the rest."""
    text = ", ".join(map(str, items[:max_items]))
    if len(items) > max_items:
        return f"{text} and {len(items) - max_items:,} more"
    return text


def format_number(value: float, precision: float = math.nan) -> str:
    """Format `value` with enough decimals to show two significant digits of `precision`.

    If `precision` is not positive and finite, show four significant digits of `value`.
    """
    if math.isnan(value):
        return _UNKNOWN
    if not 0 < precision < math.inf:
        precision = abs(value) / 100 or 10
    if not abs(value) < 1e9 or (value and max(abs(value), precision) < 1e-4):
        return f"{value:.3g}"
    decimal_count = min(max(1 - math.floor(math.log10(precision)), 0), 7)
    return f"{value:z,.{decimal_count}f}"


def choose_precision(column: Sequence[Estimate | Difference]) -> float:
    """Return one precision for a column: its median half-width, unless a cell needs a finer one."""
    half_widths = []
    relative_precisions = []
    cell_limits = []
    for cell in column:
        magnitude = abs(cell.mean)
        if not magnitude < math.inf:
            continue
        half_width = (cell.high - cell.low) / 2
        if half_width > 1e-9 * magnitude:
            half_widths.append(half_width)
            cell_limits.append(max(10 * half_width, magnitude / 100))
        elif magnitude:
            relative_precisions.append(magnitude / 100)
    if not (half_widths or relative_precisions):
        return math.nan
    return min([median(half_widths or relative_precisions), *cell_limits, *relative_precisions])


def format_interval(estimate: Estimate | Difference, precision: float | None = None) -> str:
    """Return text such as "1.5 [1.2, 1.8]", or the mean alone if the interval is unknown."""
    if precision is None:
        precision = choose_precision([estimate])
    mean = format_number(estimate.mean, precision)
    if math.isnan(estimate.high - estimate.low):
        return mean
    low = format_number(estimate.low, precision)
    high = format_number(estimate.high, precision)
    return f"{mean} [{low}, {high}]"


def format_interval_column(column: Sequence[Estimate | Difference]) -> list[str]:
    """Format every cell of `column` with the same precision."""
    precision = choose_precision(column)
    return [format_interval(cell, precision) for cell in column]
