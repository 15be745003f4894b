"""Accumulates logged values in the process that logs them, so that logging each step is cheap."""

import collections
import functools
import math
import re
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from rlwire.glue import limits
from rlwire.glue.arrays import Floats
from rlwire.glue.errors import LimitError, ProtocolError, format_suggestion

Reducer = Literal["mean", "sum", "last", "min", "max"]

_REDUCERS: dict[str, Callable[[float, float], float]] = {
    "mean": float.__add__,
    "sum": float.__add__,
    "last": lambda _, value: value,
    "min": min,
    "max": max,
}
_UNSAFE_CHARACTERS = re.compile(r"^\W|[^\w ./-]")
# Indices into an entry of `MetricLog.entries`.
_ACCUMULATED = 0
_COUNT = 1


class MetricLog:
    """One run's logged values since the last `take`. A user's agent receives it as `log`.

    Attributes:
        entries: For each name, `[accumulated value, count, reducer]`. Snapshots store it as JSON.
    """

    def __init__(self) -> None:
        self.entries: dict[str, list[Any]] = {}

    def __call__(self, name: str, value: Any, reduce: Reducer = "mean") -> None:
        """Log a number or an array, as in `log("loss", loss)` or `log("updates", 1, "sum")`.

        Args:
            name: The metric's name in metrics.csv.
            value: Anything that `float` accepts, such as a tensor of one element. NaN is ignored.
                Each element of an array, a tensor or a list is logged as `name/index`.
            reduce: How the values between two rows of metrics.csv are combined. Rows become
                sparser as a run grows, so `"sum"` is the total since the start of the run.
        """
        try:
            number = float(value)
        except TypeError, ValueError, RuntimeError:
            return self._log_elements(name, value, reduce)
        entry = self.entries.get(name) or self._add_entry(name, reduce)
        if number == number:  # NaN means a missing value, as it does in the protocol.
            accumulated, count, reducer = entry
            entry[_ACCUMULATED] = _REDUCERS[reducer](accumulated, number) if count else number
            entry[_COUNT] = count + 1

    def take(self) -> dict[str, float]:
        """Return each sum, and the reduced value of each other name logged since the last call.

        No two of the returned names have the same `sanitize_metric_name`.
        """
        name_counts = collections.Counter(map(sanitize_metric_name, self.entries))
        values = {}
        for name, (accumulated, count, reducer) in self.entries.items():
            if not count:
                continue
            if reducer != "sum":
                self.entries[name][_COUNT] = 0
            sanitized = sanitize_metric_name(name)
            is_ambiguous = sanitized != name and name_counts[sanitized] > 1
            key = f"{name}-{_compute_checksum(name)}" if is_ambiguous else name
            values[key] = accumulated / count if reducer == "mean" else accumulated
        return values

    def _log_elements(self, name: str, value: Any, reduce: Reducer) -> None:
        _check_name(name)
        try:
            # `tolist` also reads a tensor that is on a GPU or requires a gradient.
            array = np.asarray(value.tolist() if hasattr(value, "tolist") else value)
        except TypeError, ValueError, RuntimeError:
            array = np.array(None)
        if array.dtype.kind not in "biuf":
            raise ProtocolError(
                f"{name!r:.80} must be a number or an array of numbers, not {value!r:.80}."
            ) from None
        if array.size > limits.MAX_METRIC_NAMES:
            raise LimitError(
                f"the array {name!r:.80} has {array.size:,} elements, but a run may log "
                f"{limits.MAX_METRIC_NAMES} names. Log a summary, or save the array in `folder`."
            ) from None
        array = array.reshape(()) if array.size == 1 else array  # As `float` treats a tensor.
        for index in np.ndindex(array.shape):
            self("/".join([name, *map(str, index)]), array[index], reduce)

    def _add_entry(self, name: str, reduce: str) -> list[Any]:
        _check_name(name)
        if reduce not in _REDUCERS:
            raise ProtocolError(
                f"there is no reducer {reduce!r:.80}. {format_suggestion(reduce, _REDUCERS)}"
            )
        if len(self.entries) >= limits.MAX_METRIC_NAMES:
            raise LimitError(
                f"the metric {name!r:.80} exceeds the limit of {limits.MAX_METRIC_NAMES} names in "
                "a run. Keep step and episode numbers out of the names."
            )
        return self.entries.setdefault(name, [0.0, 0, reduce])


def take_columns(logs: Sequence[MetricLog], lanes: Iterable[int]) -> dict[str, Floats]:
    """Take the values of `lanes` from `logs`, in the form that `Agent.take_metrics` returns."""
    rows = [logs[lane].take() for lane in lanes]
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row.get(name, math.nan) for row in rows]) for name in names}


@functools.lru_cache(maxsize=4 * limits.MAX_METRIC_NAMES)
def sanitize_metric_name(name: str) -> str:
    """Return `name` as metrics.csv stores it, with no character that a CSV reader interprets.

    A name over the length limit keeps its prefix and suffix. A checksum replaces the middle, so
    that different names stay different.
    """
    if len(name) > limits.MAX_METRIC_NAME_CHARACTERS:
        middle = f"-{_compute_checksum(name)}-"
        affix_length = (limits.MAX_METRIC_NAME_CHARACTERS - len(middle)) // 2
        name = name[:affix_length] + middle + name[-affix_length:]
    return _UNSAFE_CHARACTERS.sub("_", name) or "_"


def _check_name(name: object) -> None:
    if not (isinstance(name, str) and name):
        raise ProtocolError(f"a metric's name must be a non-empty string, not {name!r:.80}.")


def _compute_checksum(name: str) -> str:
    return f"{zlib.crc32(name.encode(errors='backslashreplace')):08x}"
