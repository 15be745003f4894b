"""The text of the settings `load` and `dataset`: `DIR`, `DIR#CONFIG` or `minari:ID`."""

import re
from pathlib import Path

MINARI_PREFIX = "minari:"
SOURCE_SETTINGS = frozenset({"load", "dataset"})


def resolve_source(source: object, base_directory: Path) -> str:
    """Return `source` with its directory, if it names one, as an absolute path."""
    text = str(source)
    if text.startswith(MINARI_PREFIX):
        return text
    return str((base_directory / Path(text).expanduser()).resolve())


def split_config_index(source: str) -> tuple[str, int | None]:
    """Return the directory, and the configuration that a suffix such as `#2` selects, if any."""
    match = re.fullmatch(r"(.+)#([0-9]{1,9})", source)
    if match and not Path(source).is_dir():
        return match[1], int(match[2])
    return source, None
