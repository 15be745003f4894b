"""Random number generators whose states are arrays, with an entry for each lane."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from rlwire.glue.arrays import RngStates
from rlwire.glue.numerics.compilation import inline
from rlwire.glue.numerics.lane_arrays import LaneArrays

SPLITMIX_INCREMENT = np.uint64(0x9E3779B97F4A7C15)


def create_rng_states(seeds: Sequence[int], purpose: int = 0) -> RngStates:
    """Return a state for each seed. Each `purpose` selects a different stream for that seed."""
    return np.array(seeds, np.uint64) ^ np.uint64(purpose << 56)


@inline
def uniform(rng_states: RngStates, lane: int) -> float:
    """Return the lane's next number in [0, 1), by SplitMix64 (Steele, Lea and Flood, 2014)."""
    rng_states[lane] += SPLITMIX_INCREMENT
    return float(hash_uint64(rng_states[lane]) >> np.uint64(11)) * 2.0**-53


@inline
def hash_uint64(bits: np.uint64) -> np.uint64:
    """Apply SplitMix64's finalizer, in which each output bit depends on every input bit."""
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))


class LaneGenerators:
    """NumPy's `default_rng(seed)` for each lane, with states that are included in snapshots."""

    def __init__(self, arrays: LaneArrays, seeds: Sequence[int]) -> None:
        self._seeds = seeds
        self._serialized_states = arrays.zeros((), "S192")

    @contextmanager
    def open_generator(self, lane: int) -> Iterator[np.random.Generator]:
        """Yield the generator of `lane`, and store its state on exit."""
        generator = np.random.default_rng(self._seeds[lane])
        if self._serialized_states[lane]:
            generator.bit_generator.state = json.loads(self._serialized_states[lane])
        yield generator
        self._serialized_states[lane] = json.dumps(generator.bit_generator.state)
