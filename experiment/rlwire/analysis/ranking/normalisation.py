"""Maps each task's scores to a common scale, so that they can be aggregated across tasks."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rlwire.analysis.inference.hypothesis_tests import RELATIVE_TOLERANCE
from rlwire.analysis.ranking.config_scores import ConfigScore
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.glue.arrays import Floats
from rlwire.glue.errors import OptionError, format_suggestion

_MAX_NORMALISED_SCORE = 1e100


class ScoreScale(NamedTuple):
    """The two scores of a task that are normalised to 0 and to 1.

    Attributes:
        zero: The score that is normalised to 0.
        one: The score that is normalised to 1.
        is_user_specified: If false, they are the worst and the best run of any configuration.
    """

    zero: float
    one: float
    is_user_specified: bool

    @np.errstate(over="ignore", invalid="ignore")
    def normalize(self, score: ConfigScore) -> Floats:
        """Return each run's normalised score. An imputed score is at most 0."""
        is_degenerate = math.isclose(self.zero, self.one, rel_tol=RELATIVE_TOLERANCE)
        if is_degenerate and not self.is_user_specified:
            return np.where(score.is_imputed, 0.0, 1.0)
        values = (score.values - self.zero) / (self.one - self.zero)
        if self.is_user_specified:
            values = values.clip(-_MAX_NORMALISED_SCORE, _MAX_NORMALISED_SCORE)
        else:
            values = values.clip(0, 1)
        # Rounding error must not turn a tie between two runs into a win.
        return np.where(score.is_imputed, np.minimum(values, 0), values).round(11)


def resolve_user_scales(
    tasks: Sequence[TaskGroup], reference_scores: Mapping[str, tuple[float, float]]
) -> dict[TaskGroup, ScoreScale]:
    """Return the scale of each task that `reference_scores` names, or whose environment it names.

    Raises:
        OptionError: If a name matches no task, or the better score is first.
    """
    known_names = {name for task in tasks for name in (task.name, task.environment_name)}
    for name in reference_scores:
        if name not in known_names:
            raise OptionError(
                f"normalise: there is no task {name!r:.80}. {format_suggestion(name, known_names)}"
            )
    scales = {}
    for task in tasks:
        scores = reference_scores.get(task.name, reference_scores.get(task.environment_name))
        if scores is None:
            continue
        zero, one = scores
        if task.sign * (one - zero) < 0:
            raise OptionError(
                f"normalise: task {task.name} has the scores {zero:g},{one:g}, "
                "expected the worse score first."
            )
        scales[task] = ScoreScale(zero, one, is_user_specified=True)
    return scales


def compute_observed_scale(task: TaskGroup, selection_runs_only: bool = False) -> ScoreScale:
    """Return the scale from the worst run to the best run of any configuration on `task`."""
    values = []
    for score in task.ranking:
        run_mask = ~score.is_imputed
        if selection_runs_only:
            run_mask &= score.cohort.is_selection_run
        values += score.values[run_mask].tolist()
    lowest = min(values, default=0.0)
    highest = max(values, default=0.0)
    if task.sign > 0:
        return ScoreScale(lowest, highest, is_user_specified=False)
    return ScoreScale(highest, lowest, is_user_specified=False)
