"""The fixed map from raw to normalized observations, as it is stored with a saved agent."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np

from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError

# The entry of an environment's statistics that holds the map, or the reason why there is none.
TRANSFORM_KEY = "observation transform"


@dataclass(frozen=True)
class ObservationTransform:
    """Computes `clip((observation - mean) / scale, low, high)`.

    Attributes:
        input_dtype: The floating-point type in which raw observations are read.
        mean: The running mean. It has the shape of an observation, as the other arrays do.
        scale: The square root of the running variance plus epsilon.
        low: The lower bound of the result, which is -inf if that is not clipped.
        high: The upper bound of the result.
    """

    input_dtype: np.dtype[Any]
    mean: Array
    scale: Array
    low: Array
    high: Array

    def apply(self, observations: Array) -> Array:
        """Return a batch of raw `observations`, normalized."""
        normalized: Array = (observations - self.mean) / self.scale
        return np.clip(normalized, self.low, self.high, out=normalized)

    def encode(self) -> dict[str, Any]:
        """Return the value to store under `TRANSFORM_KEY`."""
        arrays = np.array([self.mean, self.scale, self.low, self.high])
        return {
            "input_dtype": self.input_dtype.name,
            "dtype": self.mean.dtype.name,
            "arrays": arrays.tolist(),
        }


def has_observation_statistics(statistics: bytes) -> bool:
    """Return whether the environment that saved `statistics` normalized its observations."""
    return _read_entry(statistics) is not None


def read_transform(statistics: bytes, shape: tuple[int, ...] | None) -> ObservationTransform | None:
    """Return the transform in saved `statistics`, or None if observations were not normalized.

    Args:
        statistics: The statistics that were saved with an agent.
        shape: The shape of that agent's observation space.

    Raises:
        OptionError: If the transform could not be recorded, or is malformed.
    """
    if (entry := _read_entry(statistics)) is None:
        return None
    if isinstance(entry, str):
        raise OptionError(
            "the agent was trained on normalized observations, which cannot be computed without "
            f"its environment: {entry:.200}. Set normalize to false, and pass observations that "
            "the same wrappers have processed."
        )
    try:
        input_dtype, dtype = np.dtype(entry["input_dtype"]), np.dtype(entry["dtype"])
        if (input_dtype.kind, dtype.kind) != ("f", "f"):
            raise TypeError(f"its types are {input_dtype} and {dtype}, expected floats")
        transform = ObservationTransform(input_dtype, *np.array(entry["arrays"], dtype))
        if transform.mean.shape != shape:
            raise ValueError(f"its shape is {transform.mean.shape}, expected {shape}")
    except (ValueError, TypeError, LookupError) as error:
        raise OptionError(f"the normalization statistics are malformed: {error}.") from None
    return transform


def _read_entry(statistics: bytes) -> Any:
    try:
        return dict(json.loads(statistics or b"{}")).get(TRANSFORM_KEY)
    except (ValueError, TypeError, RecursionError) as error:
        raise OptionError(f"the normalization statistics are malformed: {error}.") from None
