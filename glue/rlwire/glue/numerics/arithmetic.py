"""Arithmetic that several kernels share."""

import math

import numpy as np

from rlwire.glue.arrays import Floats
from rlwire.glue.numerics.compilation import inline, macro, strict_inline

# Taylor coefficients, highest degree first.
_SINE_COEFFICIENTS = np.array([(-1) ** n / math.factorial(2 * n + 1) for n in range(10, -1, -1)])
_COSINE_COEFFICIENTS = np.array([(-1) ** n / math.factorial(2 * n) for n in range(10, -1, -1)])


@inline
def compute_exp_i_pi(x: float) -> complex:
    """Return exp(iπx), accurate to 1e-14 for x in [−0.15, 1.15].

    It takes a third of the time of the C library's sine and cosine.
    """
    angle = math.pi * (0.5 - x)
    square = angle * angle
    sine = cosine = 0.0
    for term in range(len(_SINE_COEFFICIENTS)):
        sine = sine * square + _SINE_COEFFICIENTS[term]
        cosine = cosine * square + _COSINE_COEFFICIENTS[term]
    return complex(sine * angle, cosine)


@strict_inline
def multiply_complex(first: complex, second: complex) -> complex:
    """Return the product of finite numbers. Numba's operator is a call that checks for NaN."""
    real = first.real * second.real - first.imag * second.imag
    return complex(real, first.real * second.imag + first.imag * second.real)


@macro
def update_running_moments(moments: Floats, offset: int, value: float, weight: float) -> None:
    """Add a sample to a weighted running mean and variance (West, 1979).

    With unit weights, this is Welford's (1962) algorithm.

    Args:
        moments: Holds the total weight, the mean and the weighted sum of squared deviations, in
            three consecutive entries. They are updated in place.
        offset: The index of the total weight in `moments`.
        value: The sample.
        weight: The sample's weight.
    """
    deviation = value - moments[offset + 1]
    moments[offset] += weight
    moments[offset + 1] += deviation * weight / moments[offset]
    moments[offset + 2] += weight * deviation * (value - moments[offset + 1])
