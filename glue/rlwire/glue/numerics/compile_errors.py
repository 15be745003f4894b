"""Reduces Numba's report of a kernel that does not compile to its cause and its location."""

import linecache
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from numba.core.errors import NumbaError

from rlwire.glue.errors import UserCodeError

_LOCATION_PATTERN = re.compile(r'File "(?P<path>[^"]+)", line (?P<line>\d+)')
_COLOR_PATTERN = re.compile(r"\x1b\[[\d;]*m")


@contextmanager
def explain_compile_errors(kernel_name: str) -> Iterator[None]:
    """Raise a `NumbaError` from the compilation of a kernel as a `UserCodeError` of one line."""
    try:
        yield
    except NumbaError as error:
        report = _COLOR_PATTERN.sub("", str(error))
        raise UserCodeError(
            f"cannot compile {kernel_name}{_find_location(report)}: {_find_cause(report)}. "
            "A kernel cannot allocate arrays, and supports only part of NumPy. Use loops and "
            "scalar functions, or set NUMBA_DISABLE_JIT=1 to run it as plain Python."
        ) from None


def _find_location(report: str) -> str:
    """Numba lists the innermost call first, which may be in its own implementation of NumPy."""
    for match in _LOCATION_PATTERN.finditer(report):
        path = Path(match["path"]).resolve()
        if "numba" not in path.parts:
            source = linecache.getline(str(path), int(match["line"])).strip()
            return f" at {path.name}, line {match['line']} (`{source}`)"
    return ""


def _find_cause(report: str) -> str:
    lines = [line.strip() for line in report.splitlines()]
    lines = [line for line in lines if line and not line.startswith("Failed in nopython mode")]
    if len(lines) > 1 and lines[1].startswith(">>>"):  # The call that matches no signature.
        return f"Numba does not support {lines[1].removeprefix('>>> ')}"
    return lines[0].rstrip(".:") if lines else "Numba gave no cause"
