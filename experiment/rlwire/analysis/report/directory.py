"""Writes the figures and tables of a report into its output directory."""

import base64
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rlwire.analysis.formatting import TextTable
from rlwire.analysis.plots.layout import FigureFiles, FigureGrid, render_files
from rlwire.analysis.plots.renderer import start_drawing
from rlwire.analysis.report.table_formats import encode_csv, format_latex, format_markdown
from rlwire.experiment.storage.manifest import MANIFEST
from rlwire.glue.errors import OptionError

_INDEX_FILE = ".rlwire-report"  # Lists the files that the previous report wrote.
_REPORT_FILE_NAME = re.compile(
    r"report\.html|ranking\.csv|(\d+|all)-[a-z0-9-]+\.(png|pdf|gif|csv|tex|md)"
)
_MAX_SLUG_LENGTH = 60
_DPI = 200


class SavedFigure(NamedTuple):
    """A figure on the HTML page. `file_names` describes the files in which it was saved."""

    caption: str
    image_name: str
    file_names: str
    css_class: Literal["plot", "wide", "animation"]


class SavedTable(NamedTuple):
    """A table on the HTML page. `file_names` describes the files in which it was saved."""

    caption: str
    table: TextTable
    file_names: str


class ReportDirectory:
    """An output directory in which only the files of a previous report are ever replaced.

    Each `save_` method names its files PREFIX-NAME, where `prefix` is a section's number or "all".

    Args:
        path: The directory.
        style: The Matplotlib style in which figures are rendered.

    Raises:
        OptionError: Unless `path` is new, is empty or contains a previous report.
    """

    def __init__(self, path: Path, style: Any) -> None:
        self._path = path
        self._style = style
        self._pending_figures: dict[str, Callable[[], FigureFiles]] = {}
        self._images: dict[str, bytes] = {}
        self._index_path = path / _INDEX_FILE
        self._stem_counts: Counter[str] = Counter()
        if (path / MANIFEST).exists():
            raise OptionError(f"--out {path} contains results, expected a directory for a report.")
        is_reusable = path.is_dir() and (self._index_path.is_file() or not any(path.iterdir()))
        if path.exists() and not is_reusable:
            raise OptionError(
                f"--out {path} already exists, expected a new directory, an empty one or a "
                "previous report."
            )

    def clear(self) -> None:
        """Create the directory, or delete the files of the previous report in it."""
        self._path.mkdir(parents=True, exist_ok=True)
        if self._index_path.exists():
            previous_names = self._index_path.read_text("ascii", "replace").split()
            for name in filter(_REPORT_FILE_NAME.fullmatch, previous_names):
                (self._path / name).unlink(missing_ok=True)
        self._index_path.unlink(missing_ok=True)
        self._index_path.touch()

    def write_file(self, name: str, content: bytes) -> Path:
        """Write a new file, add it to the index, and return its path."""
        path = self._path / name
        if path.exists() or path.is_symlink():
            raise OptionError(
                f"{path} exists, and no previous report wrote it. Choose another --out."
            )
        with self._index_path.open("a") as index_file:
            index_file.write(name + "\n")
        path.write_bytes(content)
        return path

    def save_table(
        self, prefix: str, name: str, table: TextTable, caption: str, notes: Sequence[str] = ()
    ) -> SavedTable:
        """Save `table` as LaTeX and Markdown, with `notes` appended to the files' captions."""
        stem = self._reserve_stem(prefix, name)
        full_caption = " ".join([caption, *notes])
        self.write_file(f"{stem}.tex", format_latex(table, full_caption).encode())
        self.write_file(f"{stem}.md", format_markdown(table, full_caption).encode())
        return SavedTable(caption, table, f"{stem}.tex and .md")

    def save_figure(self, prefix: str, name: str, grid: FigureGrid, caption: str) -> SavedFigure:
        """Start to save `grid` as PNG and PDF, and its data as CSV. See `finish_figures`."""
        stem = self._reserve_stem(prefix, name)
        self.write_file(f"{stem}.csv", encode_csv(grid.csv_rows))
        css_class: Literal["plot", "wide"] = "wide" if len(grid.panels) > 1 else "plot"
        self._pending_figures[stem] = start_drawing(partial(render_files, grid, self._style, _DPI))
        return SavedFigure(caption, f"{stem}.png", f"{stem}.png, .pdf and .csv", css_class)

    def save_animation(self, prefix: str, name: str, gif: bytes, caption: str) -> SavedFigure:
        """Save a GIF file."""
        file_name = f"{self._reserve_stem(prefix, name)}.gif"
        self.write_file(file_name, gif)
        self._images[file_name] = gif
        return SavedFigure(caption, file_name, file_name, "animation")

    def finish_figures(self) -> dict[str, str]:
        """Wait until all figures are saved, and return a data URL for each `image_name`."""
        for stem, wait_for_files in self._pending_figures.items():
            png, pdf = wait_for_files()
            self.write_file(f"{stem}.png", png)
            self.write_file(f"{stem}.pdf", pdf)
            self._images[f"{stem}.png"] = png
        return {name: _encode_data_url(name, content) for name, content in self._images.items()}

    def _reserve_stem(self, prefix: str, name: str) -> str:
        slug = re.sub("[^a-z0-9]+", "-", name.lower())[:_MAX_SLUG_LENGTH].strip("-")
        stem = f"{prefix}-{slug}"
        self._stem_counts[stem] += 1
        count = self._stem_counts[stem]
        return stem if count == 1 else f"{stem}--{count}"


def _encode_data_url(file_name: str, content: bytes) -> str:
    image_format = Path(file_name).suffix.removeprefix(".")
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"
