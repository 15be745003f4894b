"""The Fourier basis (Konidaris, Osentoski and Thomas, 2011).

The cosine and full series have cos(π c·x), and sin(π c·x), for frequencies c ≥ 0. An update then
generalizes along one diagonal of the state space far more than along the other.

The complete series has every product of one sine or cosine from each axis, which spans the
frequencies of either sign. In its plan, degree 2c − 1 is cos(πcx), and degree 2c is sin(πcx).
"""

from dataclasses import replace
from typing import Literal, override

import numpy as np
from pydantic import Field, StrictInt

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.bases.coupling import CoupledBasis, InteractionOptions
from rlwire.agents.bases.fourier_kernels import (
    allocate_phasor_factors,
    fill_complete_series,
    fill_cosine_series,
)
from rlwire.agents.bases.fourier_subset import fill_subset, find_feature_indices
from rlwire.agents.bases.instructions import plan_instructions
from rlwire.agents.bases.products import (
    TermSet,
    plan_products,
)
from rlwire.glue.arrays import Floats, Ints
from rlwire.glue.numerics.binding import BoundKernel
from rlwire.glue.numerics.lane_arrays import allocate_aligned

# In the complete series, step sizes decrease as this power of the frequency. The constant has a
# small one, so that states far from those visited keep their optimistic values.
_STEP_SCALE_EXPONENT = 1.25
_CONSTANT_STEP_SCALE = 0.1


class FourierOptions(InteractionOptions):
    """The options of the `fourier` basis."""

    series: Literal["cosine", "full", "complete"] | None = Field(
        None,
        description="Only cosines; full, with their sines too; or complete, with frequencies of "
        "either sign. If order is set, the default is cosine.",
    )
    step_sizes: Literal["scaled", "unscaled"] = Field(
        "scaled", description="Whether a feature's step size is divided by its frequency ‖c‖."
    )
    coefficients: tuple[tuple[StrictInt, ...], ...] | None = Field(
        None,
        min_length=1,
        description="The vectors c of the features to keep, as in [[0,0],[1,0],[2,1]], from the "
        "basis that the other options define. A sine's is negative. By default all are kept.",
    )


class Fourier(CoupledBasis[FourierOptions]):
    """cos(π c·x) for integer frequencies c, over inputs x scaled to [0, 1]."""

    options_model = FourierOptions
    size_budget = defaults.FOURIER_BUDGET

    @override
    def set_up(self) -> None:
        has_order = self.settings.order is not None
        self.set_defaults(
            series=defaults.select_fourier_series(has_order, self.inputs.value_counts)
        )
        self._is_complete = self.settings.series == "complete"
        self._includes_sines = self.settings.series == "full"
        if self._is_complete:
            self.size_budget = defaults.COMPLETE_FOURIER_BUDGET
        super().set_up()

    @override
    def count_features(self, terms: TermSet) -> float:
        if self._is_complete:
            return _double_orders(terms).count()
        return 2 * terms.count() - 1 if self._includes_sines else terms.count()

    @override
    def build_features(self, terms: TermSet) -> None:
        if self._is_complete:
            factor_terms = _double_orders(terms)
            self._plan = plan_products(factor_terms)
            self._set_complete_step_scales(max(factor_terms.orders))
        else:
            self._plan = plan_products(terms)
            self._sines = allocate_aligned(self._plan.squared_lengths.shape, self.purpose.dtype)
            self._set_cosine_step_scales()
        self._orders = np.array(terms.orders, np.int32)
        self._factors = allocate_phasor_factors(terms.orders, self.purpose.dtype)
        self._table_width = self._factors.shape[1] // len(terms.orders)
        self._instructions = plan_instructions(
            self._plan.segments,
            self.purpose.dtype,
            self._table_width,
            columns_per_degree=1 if self._is_complete else 2,
        )
        self._subset: Ints | None = None
        if self.settings.coefficients:
            self._select_features(self.settings.coefficients)
        self.width = np.size(self.step_scales)

    @property
    def coefficients(self) -> Ints:
        """A row c for each feature.

        In the cosine and full series, c ≥ 0 is cos(π c·x), and −c is sin(π c·x). In the complete
        series, each entry is one factor: k ≥ 0 is cos(πkx), and −k is sin(πkx).
        """
        if self._subset is not None:
            return self._subset.copy()
        terms = self.terms
        if self._is_complete:
            return np.where(terms % 2, (terms + 1) // 2, -terms // 2)
        return np.concatenate([terms, -terms[1:]]) if self._includes_sines else terms

    @property
    def terms(self) -> Ints:
        """The frequencies c of the cosines, or the degrees of the complete series.

        In the full series, the sines follow the cosines in the same order, without c = 0.
        """
        return self._plan.compute_terms(self.inputs.size)

    @override
    def bind_features(self, rows: Floats, features: Features) -> BoundKernel:
        if self._subset is not None:
            powers = np.zeros((self.inputs.size, np.abs(self._subset).max() + 1), complex)
            return fill_subset.bind(
                rows, self.scaling, self._subset, self._is_complete, powers, features.values
            )
        arguments = (
            rows,
            self.scaling,
            self._orders,
            self._table_width,
            self._factors,
            self._instructions,
        )
        if self._is_complete:
            return fill_complete_series.bind(*arguments, features.values)
        return fill_cosine_series.bind(
            *arguments, self._includes_sines, self._sines, features.values
        )

    def _select_features(self, requested: tuple[tuple[int, ...], ...]) -> None:
        texts = self.settings.format_values()
        description = ", ".join(f"{name}={texts[name]}" for name in ("series", "order", "coupling"))
        available = self.coefficients
        indices = find_feature_indices(requested, available, description)
        self._subset = available[indices]
        self.step_scales = np.asarray(self.step_scales)[indices]
        # Both are bounds, since no feature exceeds 1. The whole basis's is tighter if many remain.
        self.squared_norm = min(self.squared_norm, float(self.step_scales.sum()))

    def _set_cosine_step_scales(self) -> None:
        scales = self._plan.compute_step_scales()
        if self.settings.step_sizes == "unscaled":
            scales = np.ones_like(scales)
        self.squared_norm = float(scales.sum())  # With sines too, since cos² + sin² = 1.
        self.step_scales = np.concatenate([scales, scales[1:]]) if self._includes_sines else scales

    def _set_complete_step_scales(self, max_degree: int) -> None:
        frequencies = np.ceil(np.arange(max_degree + 1) / 2)
        # The squares of the 2^m products of one frequency on m axes sum to 1. They represent
        # 2^(m − 1) frequencies that differ in their signs.
        product_counts = 2 ** self._plan.sum_over_factors(np.sign(frequencies))
        scales = np.maximum(product_counts / 2, 1)
        if self.settings.step_sizes == "scaled":
            squared_frequencies = self._plan.sum_over_factors(frequencies**2)
            scales /= np.maximum(squared_frequencies, 1) ** (_STEP_SCALE_EXPONENT / 2)
            scales[0] = _CONSTANT_STEP_SCALE
        self.step_scales = scales
        self.squared_norm = float((scales / product_counts).sum())


def _double_orders(terms: TermSet) -> TermSet:
    """Return the terms with a cosine factor and a sine factor for each frequency."""
    return replace(
        terms,
        orders=tuple(2 * order for order in terms.orders),
        interaction_orders=tuple(2 * order for order in terms.interaction_orders),
    )
