"""Formats tables as LaTeX, Markdown and CSV, with user-specified text escaped."""

import csv
import io
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from pylatexenc.latexencode import unicode_to_latex

from rlwire.analysis.formatting import TextTable, escape_unprintable

_MARKDOWN_SYNTAX = re.compile(r"[\\`*_\[\]<>|&$~]")
_NEGATIVE_NUMBER = re.compile(r"-[\d.]+(e[+-]?\d+)?")
_FORMULA_PREFIXES = ("=", "+", "-", "@")
_MAX_INLINE_INTERVALS = 2  # More intervals in a row do not fit a page, unless they are stacked.


def format_latex(table: TextTable, caption: str) -> str:
    """Return a `tabular` that shrinks to the line width. It needs booktabs and graphicx."""
    should_stack = any(
        sum(" [" in cell for cell in row[1:]) > _MAX_INLINE_INTERVALS for row in table.rows
    )
    rows = [
        [
            _escape_latex(cell)
            if index in table.text_columns
            else _format_latex_number(cell, should_stack)
            for index, cell in enumerate(row)
        ]
        for row in table.rows
    ]
    escaped_table = TextTable(list(map(_escape_latex, table.header)), rows, table.text_columns)
    # tabulate's booktabs format would escape the cells again, so replace the raw format's rules.
    begin, _, header, _, *body, _, end = escaped_table.format_lines("latex_raw")
    if table.omitted_row_count:
        text = f"And {table.omitted_row_count:,} more."
        body.append(rf"\multicolumn{{{len(table.header)}}}{{l}}{{{text}}} \\")
    lines = [
        f"% {escape_unprintable(caption)}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        begin,
        r"\toprule",
        header,
        r"\midrule",
        *body,
        r"\bottomrule",
        end + "}",
    ]
    return "\n".join(lines) + "\n"


def format_markdown(table: TextTable, caption: str) -> str:
    """Return a pipe table, followed by its caption."""
    rows = [
        [
            _escape_markdown(cell) if index in table.text_columns else cell
            for index, cell in enumerate(row)
        ]
        for row in table.rows
    ]
    escaped_table = table._replace(header=list(map(_escape_markdown, table.header)), rows=rows)
    # "Table:" marks a caption for Pandoc, and it keeps a leading # or - from being markup.
    lines = [*escaped_table.format_lines("pipe"), "", f"Table: {_escape_markdown(caption)}"]
    return "\n".join(lines) + "\n"


def encode_csv(rows: Sequence[Mapping[str, Any]]) -> bytes:
    """Return a CSV file in which NaN is empty. Its byte order mark is for spreadsheets."""
    buffer = io.StringIO()
    buffer.write(",".join(rows[0] if rows else ()) + "\n")
    writer = csv.writer(buffer, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows(map(_escape_csv_cell, row.values()) for row in rows)
    return buffer.getvalue().encode("utf-8-sig")


def _escape_latex(text: str) -> str:
    """Escape `text`, in braces so that a leading [ or * is not an argument of the line break."""
    escaped: str = unicode_to_latex(
        escape_unprintable(text), unknown_char_policy="keep", unknown_char_warning=False
    )
    return "{" + escaped.replace("|", r"\textbar{}").replace("--", "-{}-") + "}"


def _format_latex_number(cell: str, should_stack: bool) -> str:
    """Typeset a number. If `should_stack` is true, put its interval on a second line."""
    cell = re.sub(r"(?<!e)-", "$-$", cell).replace("<", "$<$").replace("%", r"\%")
    mean, _, interval = cell.partition(" [")
    if not (interval and should_stack):
        return cell
    return rf"\begin{{tabular}}{{@{{}}r@{{}}}}{mean}\\[-3pt]\scriptsize[{interval}\end{{tabular}}"


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", escape_unprintable(text))


def _escape_csv_cell(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate, even inside quotes."""
    if not isinstance(value, str):
        return "" if math.isnan(value) else value
    text = escape_unprintable(value)
    is_formula = text.lstrip().startswith(_FORMULA_PREFIXES)
    return f"'{text}" if is_formula and not _NEGATIVE_NUMBER.fullmatch(text) else text
