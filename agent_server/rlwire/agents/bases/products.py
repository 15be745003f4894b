"""Plans for computing features that are products of one factor from each axis.

A term is a row of degrees, one for each axis. Each term is an earlier term times one factor, so a
feature costs one multiplication, however many axes there are. A plan is a list of segments. Each
multiplies `LENGTH` consecutive terms, from index `SOURCE`, by the factor of one `AXIS` and
`DEGREE`, and writes the products from index `TARGET`.
"""

import math
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.limits import check_memory

AXIS, DEGREE, SOURCE, TARGET, LENGTH = range(5)  # The columns of a plan's segments.
MAX_COUNT = 1e18  # Term counts saturate at this.
MAX_GROUPS = 63  # Each group is one bit of a mask.
PLAN_BYTES_PER_TERM = 128  # An upper bound on the memory that planning takes.


@dataclass(frozen=True)
class TermSet:
    """The constant, the terms of each single axis up to its order, and the allowed interactions."""

    orders: tuple[int, ...]
    interaction_orders: tuple[int, ...]  # The maximum degrees in terms with several axes.
    max_axes: int  # The maximum number of axes in a term.
    groups: tuple[tuple[int, ...], ...] | None = None  # If set, a term's axes are all in one group.

    def count(self) -> float:
        """Return the number of terms. A term in several groups is counted once for each."""
        orders = np.array(self.interaction_orders, float)
        groups = [orders] if self.groups is None else [orders[list(axes)] for axes in self.groups]
        interactions = sum(_count_interactions(group[group > 0], self.max_axes) for group in groups)
        return min(1 + sum(self.orders) + interactions, MAX_COUNT)

    @property
    def is_full(self) -> bool:
        """Whether every combination of degrees is a term."""
        is_fully_coupled = self.max_axes >= sum(order > 0 for order in self.orders)
        return self.groups is None and is_fully_coupled and self.interaction_orders == self.orders


def _count_interactions(orders: Floats, max_axes: int) -> float:
    """Sum the elementary symmetric polynomials of `orders` of degree 2 to `max_axes`."""
    total = 0.0
    counts_by_last_axis = orders
    for _ in range(1, min(max_axes, len(orders))):
        orders = orders[1:]
        counts_by_last_axis = orders * np.cumsum(counts_by_last_axis)[:-1]
        total += float(counts_by_last_axis.sum())
        if total >= MAX_COUNT:
            break
    return total


class ProductPlan(NamedTuple):
    """The segments that compute every term from term 0, which is the constant."""

    segments: Ints  # Sorted by axis, then degree. Within an axis, the degrees are consecutive.
    squared_lengths: Floats  # Each term's sum of squared degrees.

    def compute_terms(self, axis_count: int) -> Ints:
        """Return each term's degrees, shaped (terms, axes)."""
        terms = np.zeros((len(self.squared_lengths), axis_count), np.int32)
        for axis, degree, source, target, length in self.segments.tolist():
            terms[target : target + length] = terms[source : source + length]
            terms[target : target + length, axis] = degree
        return terms

    def sum_over_factors(self, values: Floats) -> Floats:
        """Return, for each term, the sum of `values[degree]` over its factors."""
        sums = np.zeros(len(self.squared_lengths))
        for _, degree, source, target, length in self.segments.tolist():
            sums[target : target + length] = sums[source : source + length] + values[degree]
        return sums

    def compute_step_scales(self) -> Floats:
        """Return 1 / ‖c‖ for each term c, and 1 for the constant."""
        return 1 / np.maximum(np.sqrt(self.squared_lengths), 1)


@lru_cache(maxsize=4)
def plan_products(terms: TermSet) -> ProductPlan:
    """Return the plan of `terms`. The caller must first check that `terms.count()` fits in memory.

    For each axis in order, each degree extends the constant, and every earlier term with which the
    axis may interact.
    """
    capacity = int(terms.count())
    # For each term: its last factor, the term that it extends, and its number of axes.
    axes, degrees, sources, axis_counts = np.zeros((4, capacity), np.int32)
    squared_lengths = np.zeros(capacity)
    term_masks = np.full(capacity, -1)  # A bit for each group that contains the term.
    axis_masks = np.full(len(terms.orders), -1 if terms.groups is None else 0)
    for bit, group in enumerate(terms.groups or ()):
        axis_masks[list(group)] |= 1 << bit
    is_extendable = np.zeros(capacity, bool)  # Whether a later axis may extend the term.
    extendable = np.zeros(0, np.int64)
    term_count = 1
    for axis, order in enumerate(terms.orders):
        if not order:
            continue
        interaction_order = terms.interaction_orders[axis]
        parents = np.zeros(1, np.int64)
        if interaction_order and axis_masks[axis]:
            parents = np.append(0, extendable[term_masks[extendable] & axis_masks[axis] != 0])
        counts_by_degree = np.where(np.arange(order) < interaction_order, len(parents), 1)
        added = slice(term_count, term_count + int(counts_by_degree.sum()))
        constant_parents = np.zeros(order - interaction_order, np.int64)
        source = np.concatenate([np.tile(parents, interaction_order), constant_parents])
        axes[added] = axis
        sources[added] = source
        axis_counts[added] = axis_counts[source] + 1
        degrees[added] = degree = np.repeat(np.arange(1, order + 1), counts_by_degree)
        squared_lengths[added] = squared_lengths[source] + degree**2
        term_masks[added] = masks = term_masks[source] & axis_masks[axis]
        is_extendable[added] = (
            (degree <= interaction_order) & (axis_counts[added] < terms.max_axes) & (masks != 0)
        )
        if is_extendable[added].any():
            extendable = np.append(extendable, term_count + np.flatnonzero(is_extendable[added]))
        term_count = added.stop

    # Extendable terms are stored first, so that each axis reads contiguous sources.
    is_extendable[0] = True
    storage_order = np.arange(term_count)
    if not terms.is_full:
        storage_order = np.argsort(~is_extendable[:term_count], kind="stable")
    indices = np.argsort(storage_order).astype(np.int32)
    columns = [axes[:term_count], degrees[:term_count], indices[sources[:term_count]], indices]
    multiplications = np.stack(columns, axis=1)[1:]
    return ProductPlan(_merge_into_segments(multiplications), squared_lengths[storage_order])


def _merge_into_segments(multiplications: Ints) -> Ints:
    """Merge the rows that apply the same factor to consecutive terms, and append their lengths."""
    is_continuation = (np.diff(multiplications, axis=0) == (0, 0, 1, 1)).all(axis=1)
    return merge_rows(multiplications, is_continuation)


def merge_rows(rows: Ints, is_continuation: Array) -> Ints:
    """Return the first of each run of `rows`, with its length. Row 0 has no `is_continuation`."""
    starts = np.flatnonzero(np.concatenate([[True], ~is_continuation])[: len(rows)])
    merged = np.column_stack([rows[starts], np.diff([*starts, len(rows)])])
    return np.ascontiguousarray(merged, np.int32)


def plan_grid_segments(orders: tuple[int, ...]) -> Ints:
    """Return segments for all products of one factor of degree 1 to `order + 1` from each axis.

    No factor is the constant, so degree 1 is applied last, and overwrites its sources.
    """
    segments = [
        (axis, degree + 1, 0, degree * length, length)
        for axis, order in enumerate(orders)
        if order and (length := math.prod(earlier_order + 1 for earlier_order in orders[:axis]))
        for degree in range(order, -1, -1)
    ]
    return np.array(segments, np.int32).reshape(-1, 5)


def allocate_factors(orders: tuple[int, ...]) -> Floats:
    """Return a buffer for the `factors` of `multiply_factors`."""
    check_memory(8 * len(orders) * (max(orders) + 1), "the factors of this basis", "Lower order.")
    return np.zeros((len(orders), max(orders) + 1))
