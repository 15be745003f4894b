"""Measures what a normalizing wrapper, and the wrappers around it, do to an observation."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np

from rlwire.glue.arrays import Array
from rlwire.glue.errors import format_error
from rlwire.glue.numerics.normalization import ObservationTransform

_DEFAULT_EPSILON = 1e-8
_EXTREME_DEVIATIONS = 1e4  # An output that stays far below this has been clipped.
_PROBE_DEVIATIONS = (0.1, 1.0, 3.0, 30.0)
_TOLERANCE = 1e-4


def measure_transform(layers: Sequence[Any], statistics: Any) -> ObservationTransform | str:
    """Return the map from raw observations to the agent's, or why it cannot be represented.

    The wrappers are called on chosen inputs, and the map is compared with their outputs.

    Args:
        layers: The wrappers, from the one that normalizes to the outermost.
        statistics: The frozen `mean` and `var` of the first.
    """
    normalizer = layers[0]
    if not isinstance(normalizer, gymnasium.ObservationWrapper):
        return f"{type(normalizer).__name__} is not a gymnasium.ObservationWrapper"
    wrappers = [layer for layer in layers if _may_change_observations(layer)]
    names = " and then ".join(type(wrapper).__name__ for wrapper in wrappers)
    try:
        transform = _fit_transform(wrappers, statistics)
        if _matches_wrappers(transform, wrappers):
            return transform
    except Exception as error:  # The wrappers are the user's, and the agent must still be saved.
        return f"{names} could not be applied to an observation ({format_error(error):.100})"
    return f"{names} does more than normalize and clip"


def _may_change_observations(layer: Any) -> bool:
    return (
        isinstance(layer, gymnasium.ObservationWrapper)
        or type(layer).__module__ == gymnasium.wrappers.stateful_observation.__name__
        or layer.observation_space != layer.env.observation_space
    )


def _apply_wrappers(wrappers: Sequence[Any], observation: Any) -> Array:
    for wrapper in wrappers:
        observation = wrapper.observation(observation)
    return np.asarray(observation)


def _fit_transform(wrappers: Sequence[Any], statistics: Any) -> ObservationTransform:
    raw_space = wrappers[0].env.observation_space
    input_dtype = np.result_type(raw_space.dtype, np.float32)
    epsilon = getattr(wrappers[0], "epsilon", _DEFAULT_EPSILON)
    dtype = np.result_type(input_dtype, statistics.mean)
    mean, scale = (
        np.broadcast_to(values, raw_space.shape).astype(dtype)
        for values in (statistics.mean, np.sqrt(statistics.var + epsilon))
    )
    bounds = []
    for sign in (-1, 1):
        extreme = _apply_wrappers(wrappers, mean + sign * _EXTREME_DEVIATIONS * scale)
        is_clipped = np.abs(extreme) < _EXTREME_DEVIATIONS / 2
        bounds.append(np.where(is_clipped, extreme, sign * np.inf).astype(dtype))
    return ObservationTransform(input_dtype, mean, scale, *bounds)


def _matches_wrappers(transform: ObservationTransform, wrappers: Sequence[Any]) -> bool:
    rng = np.random.default_rng(0)
    for deviations in _PROBE_DEVIATIONS:
        offsets = deviations * rng.standard_normal(transform.mean.shape) * transform.scale
        observation = (transform.mean + offsets).astype(transform.input_dtype)
        actual = _apply_wrappers(wrappers, observation.copy())
        (expected,) = transform.apply(observation[None])
        if actual.shape != expected.shape or not np.allclose(
            actual, expected, _TOLERANCE, _TOLERANCE
        ):
            return False
    return True
