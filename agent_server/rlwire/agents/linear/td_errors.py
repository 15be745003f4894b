"""The `td_error` metric, and the detection of divergence from the size of TD errors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.numerics.compilation import inline

# The fields that this module uses in a lane's record.
TD_ERROR_FIELDS = {"td_error_sum": "f8", "td_error_count": "i8"}
DIVERGENCE_FIELDS = {"max_abs_reward": "f8", "diverged": "?"}

_DIVERGENCE_THRESHOLD = 1e9  # As a multiple of `max_abs_reward`.


@inline
def log_td_error(state: Any, delta: float) -> None:
    """Add |`delta`| to the running mean in the lane's record `state`."""
    state.td_error_sum += abs(delta)
    state.td_error_count += 1


@inline
def check_td_error(state: Any, delta: float, reward: float) -> None:
    """Log `delta`, or set `state.diverged` if it is NaN or far larger than any reward so far."""
    state.max_abs_reward = max(state.max_abs_reward, abs(reward), 1.0)
    if abs(delta) < _DIVERGENCE_THRESHOLD * state.max_abs_reward:
        log_td_error(state, delta)
    else:
        state.diverged = True


def take_td_errors(records: Array, lanes: Ints) -> dict[str, Floats]:
    """Return and reset the mean |δ| of each of `lanes`. It is NaN if there was no update."""
    with np.errstate(invalid="ignore"):
        means = records["td_error_sum"][lanes] / records["td_error_count"][lanes]
    records["td_error_sum"][lanes] = 0
    records["td_error_count"][lanes] = 0
    return {"td_error": means}


def find_diverged_lanes(records: Array, lanes: Ints) -> Sequence[int]:
    """Return those of `lanes` whose record has `diverged` set."""
    return list(lanes[records["diverged"][lanes]].tolist())
