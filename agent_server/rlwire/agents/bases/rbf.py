"""Gaussian radial basis functions on a grid."""

import math
from typing import Annotated, Literal, override

import numpy as np
from pydantic import Field

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.bases.coupling import CoupledBasis, CoupledOptions
from rlwire.agents.bases.instructions import multiply_factors, plan_instructions
from rlwire.agents.bases.products import (
    MAX_COUNT,
    ProductPlan,
    TermSet,
    allocate_factors,
    plan_grid_segments,
    plan_products,
)
from rlwire.agents.bases.scaling import create_scaling_table, scale_input
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.numerics.binding import (
    BoundKernel,
    KernelSequence,
    vector_step_kernel,
)

# The columns of `Rbf.axis_parameters`. At a distance of d grid spacings from its center, a Gaussian
# has the value exp(−sharpness × d²).
_ORDER, _SHARPNESS, _RATIO_DECAY = range(3)


class RbfOptions(CoupledOptions):
    """The options of the `rbf` basis."""

    width: Annotated[float, Field(ge=0.05, le=1e3)] | Literal["paper"] | None = Field(
        None,
        description="σ as a multiple of the centers' spacing; or paper, for σ² = 2 / order "
        "and the factor 1 / √(2πσ²). The default is 1 if order is set, and else 0.75.",
    )


class Rbf(CoupledBasis[RbfOptions]):
    """Gaussians on a grid of order + 1 centers per axis, over inputs scaled to [0, 1].

    With less than full coupling, there is a grid for each set of axes that may interact.
    """

    options_model = RbfOptions
    size_budget = defaults.RBF_BUDGET

    @override
    def set_up(self) -> None:
        self.set_defaults(width=defaults.select_rbf_width(self.settings.order is not None))
        super().set_up()

    @override
    def count_features(self, terms: TermSet) -> float:
        if terms.is_full:
            return round(math.exp(min(np.log1p(terms.orders).sum(), math.log(2 * MAX_COUNT))))
        return _to_center_terms(terms).count()

    @override
    def build_features(self, terms: TermSet) -> None:
        center_terms = _to_center_terms(terms)
        if terms.is_full:
            self._segments = plan_grid_segments(terms.orders)
            self.width = int(self.count_features(terms))
        else:
            plan = plan_products(center_terms)
            self._segments = plan.segments
            self.width = len(plan.squared_lengths)
        self._factors = allocate_factors(center_terms.orders)
        self._instructions = plan_instructions(
            self._segments, self.purpose.dtype, self._factors.shape[1]
        )

        orders = np.array(terms.orders, float)
        axis_count = len(orders)
        self.amplitude = 1.0
        if self.settings.width == "paper":
            sharpness = 1 / (4 * np.maximum(orders, 1))
            self.amplitude = math.sqrt(max(orders.max(), 1) / (4 * math.pi))
        else:
            sharpness = np.full(axis_count, 0.5 / (self.settings.width or 1.0) ** 2)
        self.axis_parameters = np.stack([orders, sharpness, np.exp(-2 * sharpness)], axis=1)

        # The norm peaks at the middle center or, for wide Gaussians, at the midpoint of the space.
        candidates = np.stack([orders // 2 / np.maximum(orders, 1), np.full(axis_count, 0.5)])
        values = np.zeros((2, 1, self.width), self.purpose.dtype)
        unit_scaling = create_scaling_table(np.zeros(axis_count), np.ones(axis_count))
        stages = KernelSequence([self._bind_kernel(candidates, unit_scaling, values)])
        stages.run(np.zeros(len(candidates), np.int32))
        self.squared_norm = float(np.square(values, dtype=float).sum(axis=2).max())

    @property
    def terms(self) -> Ints:
        """Each feature's center on each axis, numbered from 1, or 0 for an axis that it ignores."""
        return ProductPlan(self._segments, np.zeros(self.width)).compute_terms(self.inputs.size)

    @override
    def bind_features(self, rows: Floats, features: Features) -> BoundKernel:
        return self._bind_kernel(rows, self.scaling, features.values)

    def _bind_kernel(self, rows: Floats, scaling: Floats, values: Array) -> BoundKernel:
        return _fill_features.bind(
            rows,
            scaling,
            self.axis_parameters,
            self.amplitude,
            self._instructions,
            self._factors,
            self._factors.reshape(-1),
            values,
        )


def _to_center_terms(terms: TermSet) -> TermSet:
    """Return terms in which degree n is the nth center, and degree 0 ignores the axis."""
    center_counts = tuple(order + 1 if order else 0 for order in terms.orders)
    return TermSet(center_counts, center_counts, terms.max_axes, terms.groups)


@vector_step_kernel
def _fill_features(
    lanes: Ints,
    rows: Floats,
    scaling: Floats,
    axis_parameters: Floats,
    amplitude: float,
    instructions: Array,
    factors: Floats,
    flat_factors: Floats,
    features: Array,
) -> None:
    """Use two exponentials per axis: the ratios of adjacent Gaussians form a geometric sequence."""
    for i in range(len(lanes)):
        for axis in range(len(axis_parameters)):
            order = int(axis_parameters[axis, _ORDER])
            sharpness = axis_parameters[axis, _SHARPNESS]
            if not order:
                continue
            position = order * scale_input(rows[i, axis], scaling, axis)
            nearest_center = int(position + 0.5)
            offset = position - nearest_center
            ratio_decay = axis_parameters[axis, _RATIO_DECAY]
            nearest_value = math.exp(-sharpness * offset**2)
            upward_ratio = math.exp(sharpness * (2 * offset - 1))
            value = nearest_value
            ratio = upward_ratio
            for center in range(nearest_center, order + 1):
                factors[axis, np.uint32(center + 1)] = value
                value *= ratio
                ratio *= ratio_decay
            value = nearest_value
            ratio = ratio_decay / upward_ratio
            for center in range(nearest_center, 0, -1):
                value *= ratio
                ratio *= ratio_decay
                factors[axis, np.uint32(center)] = value
        features[i, 0, 0] = amplitude
        multiply_factors(instructions, flat_factors, features[i, 0])
