"""The options of a report. The terminal summary uses the defaults."""

import math
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, field_validator


class ReportOptions(BaseModel):
    """Validated arguments of `rlwire.experiment.report`, which documents each field."""

    only: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    player: str | None = None
    by: str | None = None
    better: Literal["higher", "lower"] | None = None
    late: bool = False
    axis: Literal["episode", "step"] | None = None
    smooth: int | None = Field(default=None, ge=1, le=10**15)
    labels: dict[str, str] = {}
    normalise: dict[str, tuple[float, float]] = {}
    style: str | Path | dict[str, Any] | None = None

    @field_validator("only", "exclude", mode="before")
    @classmethod
    def _wrap_single_pattern(cls, patterns: object) -> object:
        return (patterns,) if isinstance(patterns, str) else patterns

    @field_validator("normalise")
    @classmethod
    def _check_reference_scores(cls, scales: dict[str, tuple[float, float]]) -> object:
        for task, (zero, one) in scales.items():
            if not 0 < abs(one - zero) < math.inf:
                raise ValueError(
                    f"task {task} has the scores {zero:g} and {one:g}, "
                    "expected two different, finite scores"
                )
        return scales

    def get_label(self, name: str) -> str:
        """Return the user-specified label for `name`, or `name` if there is none."""
        return self.labels.get(name, name)


DEFAULT_OPTIONS = ReportOptions()
