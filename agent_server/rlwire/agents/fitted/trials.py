"""Chooses the policy that is evaluated and saved, from the returns of greedy trials."""

import math
from typing import Any

from rlwire.glue.arrays import Array

_TRIAL_AVERAGING_RATE = 0.25  # The minimum weight of the newest trial in a moving average.
_BEST_SCORE_DECAY = 0.05  # How far the best score moves towards each lower score.


def update_best_policy(state: Any, policy_weights: Array, best_weights: Array) -> None:
    """Update `best_weights` in place after a greedy trial of `policy_weights`.

    A policy that scores over one standard error above the best score replaces the best policy.
    One that scores within one standard error is averaged into it.

    Args:
        state: The lane's record, which holds the trial's returns.
        policy_weights: The policy that the trial followed.
        best_weights: The policy that is evaluated and saved.
    """
    episode_count = state.episode_count
    if not episode_count:
        return
    score = state.return_sum / episode_count
    if episode_count > 1:
        squared_deviations = max(state.squared_return_sum - episode_count * score * score, 0)
        deviation = math.sqrt(squared_deviations / (episode_count - 1))
        rate = _TRIAL_AVERAGING_RATE if state.return_deviation else 1
        state.return_deviation += rate * (deviation - state.return_deviation)

    variance_factor = 1 / episode_count + 1 / max(state.best_episode_count, 1)
    standard_error = state.return_deviation * math.sqrt(variance_factor)
    if score > state.best_score + standard_error:
        best_weights[:] = policy_weights
        state.averaged_policy_count = 1
    elif score >= state.best_score - standard_error:
        state.averaged_policy_count += 1
        rate = max(1 / int(state.averaged_policy_count), _TRIAL_AVERAGING_RATE)
        best_weights += rate * (policy_weights - best_weights)

    if score >= state.best_score:
        state.best_score = score
        state.best_episode_count = episode_count
    else:  # An outlier or a stale best score must not block every later policy.
        state.best_score += _BEST_SCORE_DECAY * (score - state.best_score)
