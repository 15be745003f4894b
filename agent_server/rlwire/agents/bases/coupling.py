"""A basis's order on each axis, and its coupling: which axes may interact in one feature."""

import functools
from abc import abstractmethod
from typing import Annotated, Literal, override

from pydantic import Field, StrictInt

from rlwire.agents import defaults
from rlwire.agents.bases.products import MAX_COUNT, MAX_GROUPS, PLAN_BYTES_PER_TERM, TermSet
from rlwire.agents.bases.scaling import ScaledBasis, ScaledOptions
from rlwire.agents.defaults import AxisValues, SizeBudget
from rlwire.glue import limits
from rlwire.glue.errors import LimitError

MAX_ORDER = 10_000

Order = Annotated[StrictInt, Field(ge=0, le=MAX_ORDER)]
Groups = Annotated[tuple[tuple[StrictInt | str, ...], ...], Field(max_length=MAX_GROUPS)]
Coupling = Annotated[StrictInt, Field(ge=1)] | Literal["full", "none"] | Groups


class CoupledOptions(ScaledOptions):
    """The options of every basis that has an order and a coupling."""

    order: Order | tuple[Order, ...] | None = Field(
        None, description="The resolution of the basis: one order, or one for each axis."
    )
    coupling: Coupling | None = Field(
        None,
        description="Which axes may interact in a feature: full, none, a maximum number, or groups "
        "of axes or Dict keys, as in [[0,1],[2,3]]. If order is set, the default is full.",
    )


class InteractionOptions(CoupledOptions):
    """The options of a basis whose interaction terms can have a lower order."""

    interaction_order: Order | None = Field(
        None, description="A lower order for the features in which several axes interact."
    )


class CoupledBasis[Settings: CoupledOptions](ScaledBasis[Settings]):
    """Resolves `order` and `coupling` to a `TermSet`, which must fit in the memory limit."""

    size_budget: SizeBudget

    @override
    def set_up(self) -> None:
        order = self.settings.order
        coupling = self.settings.coupling
        if order is None:
            order = defaults.select_order(
                self.inputs.value_counts, self.inputs.is_discrete, self.size_budget, self._count_for
            )
            if coupling is None:
                count_features = functools.partial(self._count_for, order)
                coupling = defaults.select_coupling(self.size_budget, count_features)
        elif coupling is None:
            coupling = "full"
        terms = self._create_terms(order, coupling)
        self._check_size(order, self.count_features(terms))
        self.set_defaults(order=order, coupling=coupling)
        self.build_features(terms)

    @abstractmethod
    def build_features(self, terms: TermSet) -> None:
        """Set the basis's shape from `terms`, which are known to fit in memory."""

    def count_features(self, terms: TermSet) -> float:
        """Return the number of features for `terms`, without building them."""
        return terms.count()

    def _count_for(self, order: AxisValues, coupling: Coupling = "full") -> float:
        return self.count_features(self._create_terms(order, coupling))

    def _create_terms(self, order: AxisValues, coupling: Coupling) -> TermSet:
        orders = tuple(self.inputs.broadcast_option("order", order))
        interaction_orders = orders
        if (max_order := getattr(self.settings, "interaction_order", None)) is not None:
            interaction_orders = tuple(min(axis_order, max_order) for axis_order in orders)
        if isinstance(coupling, tuple):
            groups = tuple(
                tuple(sorted({axis for key in set(group) for axis in self.inputs.find_axes(key)}))
                for group in coupling
            )
            return TermSet(orders, interaction_orders, len(orders), groups)
        max_axes = len(orders) if coupling == "full" else 1 if coupling == "none" else coupling
        return TermSet(orders, interaction_orders, min(max_axes, len(orders)))

    def _check_size(self, order: AxisValues, feature_count: float) -> None:
        feature_bytes = self.purpose.estimate_lane_bytes(1) + PLAN_BYTES_PER_TERM
        max_features = limits.MAX_SESSION_BYTES // feature_bytes
        if feature_count <= max_features:
            return
        remedy = "Lower order."
        count_features = functools.partial(self._count_for, order)
        # Suggest a coupling that is also fast, or else any that fits.
        for max_size in (max_features // 100, max_features):
            coupling = defaults.find_max_coupling(max_size, count_features)
            if (reduced_count := count_features(coupling)) <= max_size:
                remedy = f"With coupling={coupling} it has {reduced_count:,.0f}, which would fit."
                break
        count_text = f"{feature_count:,.0f}" if feature_count < MAX_COUNT else "more than 10^18"
        raise LimitError(
            f"this basis has {count_text} features, but at most {max_features:,.0f} fit in a "
            f"session's limit of {limits.format_mib(limits.MAX_SESSION_BYTES)}. {remedy}"
        )
