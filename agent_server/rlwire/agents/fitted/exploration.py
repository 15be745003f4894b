"""Directed exploration over features that are not a table: a policy that seeks unvisited states."""

import numpy as np

from rlwire.agents.fitted.iteration import QIteration
from rlwire.agents.fitted.memory import NO_ACTION, ReplayRows
from rlwire.agents.fitted.options import FittedOptions
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.numerics.lane_arrays import allocate_aligned

_SWEEP_COUNT = 20


def has_no_incentive(rows: ReplayRows) -> bool:
    """Return whether no reward has been positive, and some step before the last has been free.

    A greedy policy then has no reason to leave the states that it knows. If every step has a cost,
    it has one: the regression shrinks the values of unvisited states to 0, which is optimistic.
    """
    targets = np.flatnonzero(rows.actions != NO_ACTION) + 1
    rewards = rows.rewards[targets]
    return bool(np.all(rewards <= 0) and np.any(rewards[rows.terminal[targets] == 0] == 0))


def fit_novelty_weights(
    rows: ReplayRows,
    gram_matrices: Floats,
    prior_scales: Floats,
    settings: FittedOptions,
    weights: Array,
) -> None:
    """Set `weights` to the action values of a task whose goal is any unvisited state.

    Each stored step costs 1, and a terminal state costs as much as never arriving. The other
    arguments are those of `QIteration`.
    """
    assert settings.gamma is not None
    rewards = np.where(rows.terminal, -1 / (1 - settings.gamma), -1.0)
    iteration = QIteration(
        rows._replace(rewards=rewards),
        gram_matrices,
        prior_scales,
        settings,
        allocate_aligned((len(weights), 1, weights.shape[2]), weights.dtype),
        allocate_aligned(weights.shape, weights.dtype),
    )
    for _ in range(_SWEEP_COUNT):
        weights[:] = iteration.run_sweep()
