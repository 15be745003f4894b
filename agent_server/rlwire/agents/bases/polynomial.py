"""The polynomial basis (Lagoudakis and Parr, 2003)."""

from typing import Literal, override

from pydantic import Field

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.bases.coupling import CoupledBasis, InteractionOptions
from rlwire.agents.bases.instructions import multiply_factors, plan_instructions
from rlwire.agents.bases.products import (
    TermSet,
    allocate_factors,
    plan_products,
)
from rlwire.agents.bases.scaling import scale_input
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.numerics.binding import BoundKernel, vector_step_kernel


class PolynomialOptions(InteractionOptions):
    """The options of the `polynomial` basis."""

    family: Literal["power", "chebyshev"] | None = Field(
        None,
        description="Powers of x, or Chebyshev polynomials of 2x − 1, which span the same "
        "functions and learn far faster. If order is set, the default is power.",
    )


class Polynomial(CoupledBasis[PolynomialOptions]):
    """Products of one polynomial of each input, over inputs scaled to [0, 1]."""

    options_model = PolynomialOptions
    size_budget = defaults.POLYNOMIAL_BUDGET

    @override
    def set_up(self) -> None:
        self.set_defaults(family=defaults.select_polynomial_family(self.settings.order is not None))
        super().set_up()

    @override
    def build_features(self, terms: TermSet) -> None:
        self._plan = plan_products(terms)
        self._factors = allocate_factors(terms.orders)
        self._instructions = plan_instructions(
            self._plan.segments, self.purpose.dtype, self._factors.shape[1]
        )
        self._is_chebyshev = self.settings.family == "chebyshev"
        self.squared_norm = self.width = len(self._plan.squared_lengths)
        if self._is_chebyshev:  # They are cosines of a warped input, so Fourier step scales apply.
            self.step_scales = self._plan.compute_step_scales()
            self.squared_norm = float(self.step_scales.sum())

    @property
    def terms(self) -> Ints:
        """Each feature's degree on each axis."""
        return self._plan.compute_terms(self.inputs.size)

    @override
    def bind_features(self, rows: Floats, features: Features) -> BoundKernel:
        return _fill_features.bind(
            rows,
            self.scaling,
            self._is_chebyshev,
            self._instructions,
            self._factors,
            self._factors.reshape(-1),
            features.values,
        )


@vector_step_kernel
def _fill_features(
    lanes: Ints,
    rows: Floats,
    scaling: Floats,
    is_chebyshev: bool,
    instructions: Array,
    factors: Floats,
    flat_factors: Floats,
    features: Array,
) -> None:
    for i in range(len(lanes)):
        for axis in range(len(factors)):
            x = scale_input(rows[i, axis], scaling, axis)
            # Both families satisfy p[n + 1] = slope × p[n] − weight × p[n − 1].
            value = 2 * x - 1 if is_chebyshev else x
            slope = 4 * x - 2 if is_chebyshev else x
            weight = 1.0 if is_chebyshev else 0.0
            previous_value = 1.0
            for degree in range(1, factors.shape[1]):
                factors[axis, degree] = value
                next_value = slope * value - weight * previous_value
                previous_value = value
                value = next_value
        features[i, 0, 0] = 1
        multiply_factors(instructions, flat_factors, features[i, 0])
