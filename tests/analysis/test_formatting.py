"""Numbers and tables as text and as LaTeX."""

import shutil
import subprocess

import pytest

from rlwire.analysis.formatting import TextTable, format_interval_column
from rlwire.analysis.inference.intervals import Estimate
from rlwire.analysis.report.table_formats import format_latex


def test_interval_column_has_one_precision():
    column = [
        Estimate(-206.54, -211.61, -202.2),
        Estimate(-492.1, -505, -480),
        Estimate(-1e3, -1e3, -1e3),
    ]
    assert format_interval_column(column) == [
        "-206.5 [-211.6, -202.2]",
        "-492.1 [-505.0, -480.0]",
        "-1,000.0 [-1,000.0, -1,000.0]",
    ]


def test_column_without_intervals_resolves_smallest_mean():
    assert format_interval_column([Estimate(0.0123), Estimate(45.6)]) == ["0.01230", "45.60000"]


def test_latex_table_uses_booktabs_rules():
    table = TextTable(["agent", "p"], [["a_b", "<0.001"]], omitted_row_count=2)
    lines = [" ".join(line.split()) for line in format_latex(table, "Caption").splitlines()]
    assert lines[2:] == [
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"{agent} & {p} \\",
        r"\midrule",
        r"{a\_b} & $<$0.001 \\",
        r"\multicolumn{2}{l}{And 2 more.} \\",
        r"\bottomrule",
        r"\end{tabular}}",
    ]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_latex_table_with_special_characters_compiles(tmp_path):
    labels = ["[a]", "*b", r"\undefined{", "50% & #1_x^2 ~ $", "α → β, η <|>"]
    rows = [[label, *["-1.5 [-2.0, -1e-05]"] * 5, "<0.001"] for label in labels]
    latex = format_latex(TextTable(["{", *"abcdef"], rows), "one\n\\two")
    (tmp_path / "table.tex").write_text(latex, "utf-8")
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}"
        r"\begin{document}\noindent\input{table}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "paper.tex"]
    process = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace"
    )
    assert process.returncode == 0, process.stdout
    assert "Overfull" not in process.stdout
