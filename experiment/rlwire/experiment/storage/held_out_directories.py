"""Names the subdirectories that hold evaluations on held-out environments.

The first is `held-out`. If the trained agents change, the next is `held-out-2`, and so on.
"""

import re
from pathlib import Path

from rlwire.experiment.storage.manifest import MANIFEST

_NAME = "held-out"
_NAME_PATTERN = re.compile(rf"{_NAME}(?:-([0-9]{{1,9}}))?")


def find_latest_directory(results_directory: Path) -> Path | None:
    """Return the latest evaluation in `results_directory`, if it has any."""
    paths = _list_directories(results_directory)
    numbers = [number for number, path in paths.items() if (path / MANIFEST).is_file()]
    return paths[max(numbers)] if numbers else None


def choose_new_directory(results_directory: Path) -> Path:
    """Return the path for the next evaluation."""
    number = max(_list_directories(results_directory), default=0) + 1
    return results_directory / (_NAME if number == 1 else f"{_NAME}-{number}")


def _list_directories(results_directory: Path) -> dict[int, Path]:
    return {
        int(match[1] or 1): path
        for path in results_directory.glob(f"{_NAME}*")
        if (match := _NAME_PATTERN.fullmatch(path.name))
    }
