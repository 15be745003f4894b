"""Random Fourier features (Rahimi and Recht, 2007), whose number need not grow with the axes."""

import math
from typing import NamedTuple, override

import numpy as np
from pydantic import Field

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.bases.inputs import Inputs, KernelBasis
from rlwire.agents.bases.scaling import MAX_MAGNITUDE
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.limits import check_memory
from rlwire.glue.numerics.arithmetic import compute_exp_i_pi, update_running_moments
from rlwire.glue.numerics.binding import BoundKernel, step_kernel, vector_step_kernel
from rlwire.glue.numerics.compilation import inline
from rlwire.glue.numerics.lane_arrays import allocate_aligned
from rlwire.glue.options import Options

# Saved agents do not store their frequencies, so these four constants must never change.
_MIN_BANDWIDTH = 0.9  # In radians per standard deviation.
_MAX_BANDWIDTH = 4.8
_REFERENCE_AXIS_COUNT = 6  # The bandwidths are higher for fewer axes than this, and lower for more.
_MEAN_COUPLED_AXES = 6  # The mean of the geometric number of axes that a frequency involves.

_MAX_OBSERVATIONS = 16_384  # The scale is then frozen, so that the weights keep their meaning.
_COUNT, _MEAN, _SQUARED_DEVIATIONS, _SCALE = range(4)  # A lane's statistics for each axis.


class RandomFourierOptions(Options):
    """The options of the `random-fourier` basis."""

    frequencies: int | None = Field(
        None,
        ge=2,
        le=2**20,
        description="The number of frequencies. Each gives a cosine and a sine. By default "
        f"{defaults.RANDOM_FOURIER_FREQUENCIES}, or fewer for fitted-q with more than 16 actions.",
    )
    draw: int = Field(0, ge=0, lt=2**32, description="The seed of the frequencies, in every run.")


class Standardization(NamedTuple):
    """For each axis, the parameters of z = (x − mean) × scale."""

    means: Floats
    scales: Floats


class RandomFourier(KernelBasis[RandomFourierOptions]):
    """cos(ω·z) and sin(ω·z) for random frequencies ω, over standardized observations z.

    The task's bounds are not used: z = (x − mean) / deviation, over the run's observations.
    `frequencies` is shaped (axes, frequencies). All the cosines precede the sines.
    """

    options_model = RandomFourierOptions
    adapts = True

    @override
    def set_up(self) -> None:
        self.inputs = Inputs(self.purpose.task.observations)
        axis_count = self.inputs.size
        count = self.settings.frequencies or defaults.RANDOM_FOURIER_FREQUENCIES
        self.set_defaults(frequencies=count)
        check_memory(32 * axis_count * count, f"{count:,} frequencies", "Use fewer frequencies.")
        self.frequencies = _sample_frequencies(axis_count, count, self.settings.draw)
        # As in the Fourier basis, a higher frequency has a smaller step size.
        scales = 1 / np.maximum(np.linalg.norm(self.frequencies, axis=0), 1)
        self.width = 2 * count
        self.step_scales = np.tile(scales, 2)
        self.squared_norm = float(scales.sum())
        self._moments = self.purpose.arrays.zeros((axis_count, 4))
        self._moments[:, :, _SCALE] = 1
        self._angles = allocate_aligned((count,), float)

    def get_standardization(self, lane: int) -> Standardization:
        """Return views of the current standardization of the observations in `lane`."""
        return Standardization(self._moments[lane, :, _MEAN], self._moments[lane, :, _SCALE])

    @override
    def bind_fill(self, rows: Floats, features: Features) -> list[BoundKernel]:
        arguments = rows, self._moments, self.frequencies, self._angles, features.values
        return [_fill_features.bind(*arguments)]

    @override
    def bind_observe(self, rows: Floats) -> list[BoundKernel]:
        return [_update_statistics.bind(rows, self._moments)]

    @override
    def learned(self, lane: int) -> dict[str, Array]:
        return {"input_moments": self._moments[lane]}

    @override
    def load_learned(self, lane: int, learned: dict[str, Floats]) -> None:
        self._moments[lane] = learned["input_moments"]


def _sample_frequencies(axis_count: int, count: int, seed: int) -> Floats:
    """Return Gaussian frequencies at many bandwidths, each on a few axes. The first is zero.

    Value functions are often close to a sum of functions of a few axes, which such features learn
    from fewer samples.
    """
    rng = np.random.RandomState(seed)  # Its stream is frozen across NumPy versions.
    mean_coupled = max(_MEAN_COUPLED_AXES, axis_count / 8)  # So that many axes are all covered.
    coupled_counts = np.minimum(rng.geometric(1 / mean_coupled, count), axis_count)
    is_involved = rng.random_sample((axis_count, count)).argsort(axis=0) < coupled_counts
    directions = rng.standard_normal((axis_count, count)) * is_involved / np.sqrt(coupled_counts)
    # Single-axis frequencies are assigned round-robin, so that every axis has high ones.
    single_axis = np.flatnonzero(coupled_counts == 1)
    assigned_axes = np.arange(len(single_axis)) % axis_count
    directions[:, single_axis] = np.arange(axis_count)[:, None] == assigned_axes
    bandwidth_factor = min(max(_REFERENCE_AXIS_COUNT / axis_count, 0.7), 2)
    bandwidths = np.geomspace(_MIN_BANDWIDTH, _MAX_BANDWIDTH, count)
    frequencies: Floats = directions * bandwidth_factor * bandwidths
    frequencies[:, 0] = 0
    return frequencies


@step_kernel
def _update_statistics(lanes: Ints, rows: Floats, moments: Floats) -> None:
    for i, lane in enumerate(lanes):
        for axis in range(rows.shape[1]):
            value = rows[i, axis]
            statistics = moments[lane, axis]
            if statistics[_COUNT] < _MAX_OBSERVATIONS and abs(value) < MAX_MAGNITUDE:
                update_running_moments(statistics, _COUNT, value, 1.0)
                squared_deviations = statistics[_SQUARED_DEVIATIONS]
                if squared_deviations > 1 / MAX_MAGNITUDE:  # A constant axis keeps a scale of 1.
                    statistics[_SCALE] = math.sqrt(statistics[_COUNT] / squared_deviations)


@vector_step_kernel
def _fill_features(
    lanes: Ints, rows: Floats, moments: Floats, frequencies: Floats, angles: Floats, features: Array
) -> None:
    for i, lane in enumerate(lanes):
        compute_random_features(rows[i], moments[lane], frequencies, angles, features[i, 0])


@inline
def standardize(value: float, statistics: Floats) -> float:
    """Return z for one axis, given a lane's `statistics` of that axis."""
    clipped_value = min(max(value, -MAX_MAGNITUDE), MAX_MAGNITUDE)
    return float((clipped_value - statistics[_MEAN]) * statistics[_SCALE])


@inline
def compute_random_features(
    row: Floats, moments: Floats, frequencies: Floats, angles: Floats, values: Array
) -> None:
    """Write the features of one observation to `values`. `angles` is a buffer."""
    count = len(angles)
    angles[:] = 0  # In units of π radians.
    for axis in range(len(row)):
        standardized = standardize(row[axis], moments[axis]) / math.pi
        for j in range(count):
            angles[j] += standardized * frequencies[axis, j]
    cosines = values[:count]
    sines = values[count:]
    for j in range(count):
        integer_part = np.floor(angles[j])
        sign = 1 - 2 * (integer_part - 2 * np.floor(integer_part / 2))  # (−1)^integer_part
        phasor = compute_exp_i_pi(angles[j] - integer_part)
        cosines[j] = sign * phasor.real
        sines[j] = sign * phasor.imag
