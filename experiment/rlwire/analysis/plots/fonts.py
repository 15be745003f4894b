"""Font subsets that make PDF files faster to write.

Matplotlib parses a whole font for every PDF file in which it embeds that font, which takes longer
than drawing the figure. A subset with only the common characters is parsed much faster.
"""

import functools
import io
import string
import tempfile
import zlib
from pathlib import Path

import matplotlib
from fontTools import subset  # type: ignore[import-untyped]
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, findfont, get_font
from matplotlib.text import Text

# A dollar sign may start mathtext, which needs the whole font family.
_COMMON_CHARACTERS = frozenset(string.printable + "−×±αβγδεηθλμστ") - {"$"}


def use_font_subsets(figure: Figure) -> None:
    """Switch each text in `figure` to a subset of its font, if that has all of its characters."""
    if matplotlib.rcParams["pdf.use14corefonts"]:  # No font is embedded.
        return
    for text in figure.findobj(Text):
        characters = text.get_text()
        if not characters or not _COMMON_CHARACTERS.issuperset(characters):
            continue
        font_file = findfont(text.get_fontproperties())
        glyph_indices = map(get_font(font_file).get_char_index, map(ord, characters))
        if font_file.endswith(".ttf") and all(glyph_indices):  # A .ttc file has several fonts.
            subset_path = _get_font_subset(font_file)
            text.set_fontproperties(FontProperties(fname=subset_path, size=text.get_fontsize()))


@functools.cache
def _get_font_subset(font_file: str) -> Path:
    """Return the subset's path in Matplotlib's cache directory, and create it if it is missing."""
    font_bytes = Path(font_file).read_bytes()
    characters = "".join(sorted(_COMMON_CHARACTERS))
    checksum = zlib.crc32(font_bytes + characters.encode())
    path = Path(matplotlib.get_cachedir(), f"rlwire-{checksum:08x}.ttf")
    if path.exists():
        return path
    options = subset.Options(layout_features=["kern"], legacy_kern=True, glyph_names=True)
    options.drop_tables += ["FFTM", "MATH"]
    font = subset.load_font(io.BytesIO(font_bytes), options)
    subsetter = subset.Subsetter(options)
    subsetter.populate(text=characters)
    subsetter.subset(font)
    # The rename is atomic, so a concurrent report never reads a partial file.
    with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
        temporary_path = Path(temporary_directory, path.name)
        font.save(temporary_path)
        temporary_path.replace(path)
    return path
