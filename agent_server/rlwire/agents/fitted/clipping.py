"""Decides when error_clip=adaptive clips.

Clipping keeps the misfit around a discontinuity from spoiling the fit elsewhere. But it moves a fit
from the mean towards the median, which discounts a rare reward. So it needs evidence that the
rewards are not noise.
"""

import numpy as np

from rlwire.agents.fitted.memory import NO_ACTION, ReplayRows
from rlwire.glue.arrays import Array, Floats

# The rewards of neighbouring steps must have this correlation, and this many standard errors of it.
_MIN_CORRELATION = 0.05
_MIN_STANDARD_ERRORS = 3.0
_MIN_TERMINAL_ROWS = 20
_MAX_TERMINAL_ROWS = 500  # Only the newest are compared with each other.


def has_predictable_rewards(rows: ReplayRows) -> bool:
    """Return whether the rewards are constant, or else similar in neighbouring steps.

    Terminal rewards are judged apart from the others. A terminal step's neighbour is the terminal
    step with the nearest features, and any other step's is the next step.
    """
    target_rows = np.flatnonzero(rows.actions != NO_ACTION) + 1
    is_terminal = rows.terminal[target_rows] != 0
    terminal_rows = target_rows[is_terminal]
    step_rows = target_rows[~is_terminal]
    if _is_constant(rows.rewards[step_rows]):
        return _is_constant(rows.rewards[terminal_rows])
    earlier_rows = step_rows[:-1][np.diff(step_rows) == 1]
    if not _are_correlated(rows.rewards[earlier_rows], rows.rewards[earlier_rows + 1]):
        return False
    if len(terminal_rows) < _MIN_TERMINAL_ROWS:
        return not len(terminal_rows)
    terminal_rows = terminal_rows[-_MAX_TERMINAL_ROWS:]
    rewards = rows.rewards[terminal_rows]
    return _is_constant(rewards) or _are_correlated(
        rewards, rewards[_find_nearest_rows(rows, terminal_rows)]
    )


def _is_constant(rewards: Floats) -> bool:
    return bool(np.all(rewards == rewards[:1]))


def _are_correlated(first: Floats, second: Floats) -> bool:
    if _is_constant(first) or _is_constant(second):
        return False
    threshold = max(_MIN_CORRELATION, _MIN_STANDARD_ERRORS / len(first) ** 0.5)
    return bool(np.corrcoef(first, second)[0, 1] >= threshold)


def _find_nearest_rows(rows: ReplayRows, row_indices: Array) -> Array:
    """Return for each of `row_indices` the position of the other with the most similar features."""
    similarities = np.zeros((len(row_indices), len(row_indices)))
    for k in range(rows.blocks.shape[1]):
        blocks = rows.blocks[row_indices, k]
        features = rows.features[row_indices, k]
        similarities += (blocks[:, None] == blocks) * (features @ features.T)
    np.fill_diagonal(similarities, -np.inf)
    nearest: Array = similarities.argmax(axis=1)
    return nearest
