"""The style, panels, legends and axes that all figures share."""

import io
import itertools
import math
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from rlwire.analysis.formatting import truncate_middle
from rlwire.analysis.plots.palette import COLOURS
from rlwire.glue.arrays import Floats
from rlwire.glue.errors import OptionError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOTTED_VALUE = 1e100  # Matplotlib's tick locators overflow on much larger values.

_CHARACTER_WIDTH = 0.56  # Relative to the font size.
_LINE_HEIGHT = 1.55  # Relative to the font size.
_LEGEND_HANDLE_WIDTH = 7  # In characters.
_STYLE_BOUNDS = {"font.size": (1, 100), "figure.figsize": (0.5, 50)}  # In points and in inches.
# Matplotlib accepts some settings and then fails while drawing, such as TeX if it is not installed.
_DRAWING_ERRORS = (ArithmeticError, RuntimeError, TypeError, ValueError)
_DEFAULT_STYLE: Any = {
    "text.parse_math": False,  # Labels are user-specified text.
    "text.usetex": False,
    "axes.formatter.use_mathtext": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={COLOURS})",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titlesize": "medium",
    "axes.titley": 1.0,  # Otherwise Matplotlib measures every tick label to position the title.
    "figure.figsize": (5.5, 3.3),  # The text width of most papers.
    "font.size": 9,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "lines.markersize": 4,
    "pdf.fonttype": 42,  # Publishers reject Type 3 fonts.
}


class FigureGrid:
    """A figure with a grid of panels above one legend.

    Attributes:
        figure: The Matplotlib figure.
        panels: The axes of each panel, row by row.
        csv_rows: The plotted points, as the rows of a CSV file.
        panel_characters: The approximate number of characters that fit across a panel.
    """

    def __init__(self, panel_count: int = 1, max_columns: int = 1) -> None:
        from matplotlib import rcParams
        from matplotlib.figure import Figure

        column_count = min(panel_count, max_columns)
        row_count = math.ceil(panel_count / column_count)
        width, row_height = rcParams["figure.figsize"]
        if column_count > 1:  # Use a page's full width, with smaller panels.
            width *= 1.3
            row_height = 1.1 * row_height / column_count**0.5
        self.figure = Figure(figsize=(width, row_count * row_height), layout="constrained")
        self.panels = [
            self.figure.add_subplot(row_count, column_count, number)
            for number in range(1, panel_count + 1)
        ]
        self.csv_rows: list[dict[str, Any]] = []
        self._font_inches = rcParams["font.size"] / 72
        self._figure_characters = int(width / self._font_inches / _CHARACTER_WIDTH)
        self.panel_characters = max(self._figure_characters // column_count - 8, 16)

    def set_title(self, axes: Axes, title: str) -> None:
        """Set a panel's title, truncated to the panel's width."""
        axes.set_title(truncate_middle(title, self.panel_characters))

    def add_legend(self, handles: Mapping[str, Any], title: str = "") -> None:
        """Add a legend below the panels, and increase the figure's height to fit it.

        Args:
            handles: The Matplotlib artist for each label.
            title: The legend's title.
        """
        max_length = max(self._figure_characters - 8, 16)
        labels = [truncate_middle(label, max_length) for label in handles]
        row_count = next(count for count in itertools.count(1) if self._can_fit(labels, count))
        legend = self.figure.legend(
            list(handles.values()),
            ["label"] * len(labels),  # Matplotlib drops labels that start with an underscore.
            loc="outside lower center",
            ncols=math.ceil(len(labels) / row_count),
            columnspacing=1.4,
            title=title or None,
        )
        for text, label in zip(legend.get_texts(), labels, strict=True):
            text.set_text(label)
        line_count = row_count + 1 if title else row_count
        legend_height = line_count * _LINE_HEIGHT * self._font_inches
        self.figure.set_figheight(self.figure.get_figheight() + legend_height)

    def record_points(self, columns: Mapping[str, Floats], **constant_columns: str) -> None:
        """Append a row to `csv_rows` for each point of one line."""
        points = zip(*(column.tolist() for column in columns.values()), strict=True)
        for point in points:
            self.csv_rows.append(constant_columns | dict(zip(columns, point, strict=True)))

    def render_png(self, dpi: int) -> bytes:
        """Return the figure as a PNG file."""
        from matplotlib.backends.backend_agg import FigureCanvasAgg

        # With one canvas for both layout and rendering, each text is measured only once.
        self.figure.set_dpi(dpi)
        FigureCanvasAgg(self.figure)
        return self._render("png", dpi)

    def render_pdf(self, dpi: int) -> bytes:
        """Return the figure as a PDF file. `dpi` applies to its rasterised elements."""
        from rlwire.analysis.plots.fonts import use_font_subsets

        use_font_subsets(self.figure)
        return self._render("pdf", dpi, metadata={"CreationDate": None})

    def _can_fit(self, labels: list[str], row_count: int) -> bool:
        """Return whether a legend with `row_count` rows is no wider than the figure."""
        columns = list(itertools.batched(labels, row_count, strict=False))
        width = sum(max(map(len, column)) + _LEGEND_HANDLE_WIDTH for column in columns)
        return len(columns) <= 1 or width <= self._figure_characters

    def _render(self, file_format: str, dpi: int, **savefig_options: Any) -> bytes:
        # While a layout engine is attached, every `savefig` call draws the figure twice.
        if engine := self.figure.get_layout_engine():
            engine.execute(self.figure)
            self.figure.set_layout_engine(None)
        buffer = io.BytesIO()
        self.figure.savefig(buffer, format=file_format, dpi=dpi, **savefig_options)
        return buffer.getvalue()


class FigureFiles(NamedTuple):
    """The contents of a figure's files."""

    png: bytes
    pdf: bytes


def render_files(grid: FigureGrid, style: Any, dpi: int) -> FigureFiles:
    """Render `grid`, which was created in `style`, and then clear it."""
    with use_style(style):
        files = FigureFiles(grid.render_png(dpi), grid.render_pdf(dpi))
    grid.figure.clear()  # Reference cycles would keep its pixels until a full collection.
    return files


@contextmanager
def use_style(style: Any = None) -> Iterator[None]:
    """Apply the default style and then `style`. Create and render figures inside this context.

    Args:
        style: The name of a Matplotlib style, the path of a style file, or a dict of settings.

    Raises:
        OptionError: If `style` is invalid, or Matplotlib fails to draw a figure.
    """
    import matplotlib.style

    with matplotlib.rc_context(_DEFAULT_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        try:
            matplotlib.style.use(style or {})
        except (OSError, KeyError, RuntimeError, ValueError) as error:
            raise OptionError(f"style {style!r:.80} cannot be used: {error}") from None
        settings: Any = matplotlib.rcParams
        for name, (minimum, maximum) in _STYLE_BOUNDS.items():
            if not all(minimum <= size <= maximum for size in np.ravel(settings[name])):
                raise OptionError(
                    f"style: {name} is {settings[name]}, expected {minimum} to {maximum}."
                )
        # These would reattach a layout engine after `FigureGrid` has removed it.
        settings["figure.autolayout"] = False
        settings["figure.constrained_layout.use"] = False
        try:
            yield
        except OptionError:
            raise
        except _DRAWING_ERRORS as error:
            raise OptionError(f"a figure cannot be drawn: {error}") from error


def use_log_scale(axes: Axes, axis_name: Literal["x", "y"]) -> None:
    """Give one axis a logarithmic scale, with plain numbers as its tick labels."""
    from matplotlib.ticker import LogLocator, NullFormatter

    axes.set(**{f"{axis_name}scale": "log"})
    axis = axes.xaxis if axis_name == "x" else axes.yaxis
    low, high = axis.get_view_interval()
    if high < 300 * low:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def use_log_scale_if_wide(axes: Axes, means: Floats, min_ratio: float) -> None:
    """Use a logarithmic y axis if no mean is negative, and their ratio exceeds `min_ratio`."""
    positive_means = means[means > 0]
    if not len(positive_means) or (means < 0).any():
        return
    if positive_means.max() > min_ratio * positive_means.min():
        axes.set_ylim(positive_means.min() / 2, positive_means.max() * 2)
        use_log_scale(axes, "y")


def clip_to_plottable(values: Floats) -> Floats:
    """Clip `values` to the range that Matplotlib can draw."""
    return values.clip(-MAX_PLOTTED_VALUE, MAX_PLOTTED_VALUE)
