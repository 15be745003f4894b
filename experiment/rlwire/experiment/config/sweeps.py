"""The option values that a study tries: grids, options that vary together, and random search."""

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import Any, Self

from pydantic import Field, FiniteFloat, field_validator, model_validator

from rlwire.experiment.config.validation import Record
from rlwire.glue.errors import OptionError
from rlwire.glue.options import format_option, validate

MAX_CONFIGS = 10_000
_SIGNIFICANT_DIGITS = 4  # Enough for any sweep, and few enough for a legend.

Point = dict[str, Any]  # A value for each swept option.


class Range(Record):
    """Numbers between two endpoints, evenly spaced on a linear or a logarithmic scale."""

    linear: list[FiniteFloat] | None = None
    log: list[FiniteFloat] | None = None
    count: int | None = Field(None, ge=2, le=MAX_CONFIGS)
    integer: bool = False

    @model_validator(mode="after")
    def _check_endpoints(self) -> Self:
        if (self.linear and self.log) or len(self.linear or self.log or ()) != 2:
            raise ValueError("a range has either linear = [LOW, HIGH] or log = [LOW, HIGH]")
        start, stop = self.endpoints
        if not 0 < abs(stop - start) < math.inf:
            raise ValueError("a range needs two different endpoints")
        if self.log and min(self.log) <= 0:
            raise ValueError("log takes the two endpoints, such as [1e-4, 1e-1], both above 0")
        if self.integer and not (start.is_integer() and stop.is_integer()):
            raise ValueError("with integer = true, the endpoints must be integers")
        return self

    @property
    def endpoints(self) -> tuple[float, float]:
        """The first and the last value."""
        start, stop = self.linear or self.log or [0.0, 0.0]
        return start, stop

    def list_values(self, count: int) -> list[float]:
        """Return `count` values that include both endpoints, or fewer if rounding merges some."""
        start, stop = self.endpoints
        inner_values = [
            self._round_value(self._interpolate_value(index / (count - 1), start, stop))
            for index in range(1, count - 1)
        ]
        values = [start, *inner_values, stop]
        return list(dict.fromkeys(map(round, values) if self.integer else values))

    def compute_quantile(self, probability: float) -> float:
        """Map `probability`, a uniform sample from [0, 1), to a sample from the range."""
        low, high = sorted(self.endpoints)
        if self.integer:  # Each integer takes the unit interval above it, including `high`.
            return min(math.floor(self._interpolate_value(probability, low, high + 1)), int(high))
        value = self._round_value(self._interpolate_value(probability, low, high))
        return min(max(value, low), high)

    def _interpolate_value(self, fraction: float, start: float, stop: float) -> float:
        if self.log:
            return math.exp((1 - fraction) * math.log(start) + fraction * math.log(stop))
        value = start + fraction * (stop - start)
        return 0.0 if abs(value) < 1e-12 * abs(stop - start) else value

    def _round_value(self, value: float) -> float:
        if self.integer:
            return value
        start, stop = self.endpoints
        # The values of a narrow range, such as 0.99 to 0.999, share their leading digits.
        shared_digits = int(math.log10(max(abs(start), abs(stop)) / abs(stop - start)))
        return float(f"{value:.{_SIGNIFICANT_DIGITS + shared_digits}g}")


class Sweep(Record):
    """The keys of an agent's or an environment's table that choose its options."""

    options: dict[str, Any] = {}
    grid: dict[str, Any] = {}
    together: list[dict[str, Any]] = []
    random: dict[str, Any] = {}
    samples: int | None = Field(None, ge=1, le=MAX_CONFIGS)
    search_seed: int = Field(0, ge=0)

    @field_validator("together", mode="before")
    @classmethod
    def _require_list(cls, value: object) -> object:
        if isinstance(value, dict):
            raise ValueError("it takes a list of tables, like [{ a = 1, b = 2 }, { a = 3 }]")
        return value

    @model_validator(mode="after")
    def _require_sample_count(self) -> Self:
        if bool(self.random) != bool(self.samples):
            raise ValueError("a random search needs both random = { ... } and samples = N")
        return self

    def list_factors(self, table_name: str) -> list[list[Point]]:
        """Return lists of points whose Cartesian product is run. `table_name` is for errors."""
        self._require_unique_options(table_name)
        grid_factors = [
            [{name: value} for value in _list_grid_values(entry, f"{table_name}.grid.{name}")]
            for name, entry in self.grid.items()
        ]
        return [self.together or [{}], *grid_factors, self._sample_points(table_name) or [{}]]

    def _require_unique_options(self, table_name: str) -> None:
        names_by_key = {
            "options": self.options,
            "grid": self.grid,
            "together": dict.fromkeys(name for point in self.together for name in point),
            "random": self.random,
        }
        first_keys: dict[str, str] = {}
        for key, names in names_by_key.items():
            for name in names:
                if first_keys.setdefault(name, key) != key:
                    raise OptionError(
                        f"{table_name}.{key}.{name} is also under {first_keys[name]}. "
                        "Remove one of the two."
                    )

    def _sample_points(self, table_name: str) -> list[Point]:
        columns = []
        for name, entry in self.random.items():
            # With a generator for each option, more samples or options keep the earlier values.
            # Python guarantees that `random()` gives the same numbers in every version.
            generator = random.Random(f"{self.search_seed} {name}")
            probabilities = [generator.random() for _ in range(self.samples or 0)]
            columns.append(_sample_values(entry, probabilities, f"{table_name}.random.{name}"))
        points = (dict(zip(self.random, row, strict=True)) for row in zip(*columns, strict=True))
        return list({format_option(point): point for point in points}.values())


def combine_factors(factors: Sequence[list[Point]]) -> Iterator[Point]:
    """Yield one merged point for each element of the Cartesian product of `factors`."""
    for points in itertools.product(*factors):
        yield {name: value for point in points for name, value in point.items()}


def _list_grid_values(entry: object, key_path: str) -> list[Any]:
    values = _parse_list_or_range(entry, key_path)
    if isinstance(values, list):
        return values
    if not values.count:
        raise OptionError(f"{key_path} needs count = N, the number of values to try.")
    return values.list_values(values.count)


def _sample_values(entry: object, probabilities: list[float], key_path: str) -> list[Any]:
    values = _parse_list_or_range(entry, key_path)
    if isinstance(values, Range) and not values.count:
        return [values.compute_quantile(probability) for probability in probabilities]
    choices = _list_grid_values(entry, key_path)
    return [choices[int(probability * len(choices))] for probability in probabilities]


def _parse_list_or_range(entry: object, key_path: str) -> list[Any] | Range:
    if isinstance(entry, dict):
        return validate(Range, entry, key_path)
    if not (isinstance(entry, list) and entry):
        raise OptionError(
            f"{key_path} is {entry!r:.80}, expected a list of the values to try, such as [1, 2], "
            "or a range, such as { log = [1e-4, 1e-1], count = 7 }."
        )
    return entry
