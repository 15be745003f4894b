"""The names of the measures that can score a run, and the windows over which they are averaged."""

from enum import IntEnum
from typing import Literal

import numpy as np

from rlwire.glue.arrays import Array

type Axis = Literal["episode", "step"]

# Columns of episodes.csv. The measure of the same name is the column's mean over episodes.
EPISODE_COLUMNS = ("return", "discounted_return", "steps")
# Maps each step-weighted measure to its column. These exist only under a step budget.
STEP_WEIGHTED_COLUMNS = {f"step_weighted_{column}": column for column in EPISODE_COLUMNS}
STEP_WEIGHTED_RETURN = "step_weighted_return"
EPISODE_MEASURES = (*EPISODE_COLUMNS, *STEP_WEIGHTED_COLUMNS)

ERROR_METRICS = ("value_error", "eta")
LOOP_METRICS = (*ERROR_METRICS, "reward")  # Logged by the loop, not by a component.
LOWER_IS_BETTER = ("steps", "step_weighted_steps", *ERROR_METRICS)

_TITLES = {
    "discounted_return": "discounted return",
    "steps": "steps per episode",
    "step_weighted_return": "step-weighted return",
    "step_weighted_discounted_return": "step-weighted discounted return",
    "step_weighted_steps": "step-weighted episode length",
    "evaluation": "evaluation return",
    "total_reward": "total reward",
    "reward": "reward per step",
    "value_error": "value error",
    "eta": "η",
}


class Window(IntEnum):
    """A whole run, its first fifth or its last fifth.

    For an evaluation measure, EARLY and LATE are the first and the last evaluation.
    """

    WHOLE = 0
    EARLY = 1
    LATE = 2


def get_window_length(run_length: Array | int) -> Array:
    """Return a fifth of `run_length`, rounded up."""
    return np.asarray(-(-run_length // 5))


def get_default_title(measure: str) -> str:
    """Return the title of `measure` in tables and on axes."""
    return _TITLES.get(measure, measure)


def is_metric(measure: str) -> bool:
    """Return whether `measure` is read from metrics.csv."""
    return measure not in (*EPISODE_MEASURES, "evaluation", "total_reward")


def is_evaluation(measure: str) -> bool:
    """Return whether `measure` is the evaluation return or an `evaluation/NAME` metric."""
    return measure.partition("/")[0] == "evaluation"
