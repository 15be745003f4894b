"""The options and the arrays of a TD learner. `td` has one in each lane, and `ibp-v` has two."""

import math

import numpy as np
from pydantic import Field

from rlwire.agents.linear import LinearOptions
from rlwire.agents.linear.weights import LaneWeights, WeightLayout
from rlwire.agents.td import rules
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.numerics.lane_arrays import LaneArrays


class RuleOptions(LinearOptions):
    """The options of the learning rules that `td` and `ibp-v` share."""

    alpha: float | None = Field(None, gt=0, description="The step size.")
    trace_decay: float | None = Field(
        None, ge=0, le=1, alias="lambda", description="The trace decay."
    )
    helper_ratio: float = Field(
        0.1,
        ge=0,
        description="TDC: the step size of its auxiliary weights, as a multiple of alpha.",
    )
    descents: int = Field(
        1, ge=1, le=1_000, description="iLSTD: the number of weights updated in each step."
    )


class TdLearners(LaneWeights):
    """Weights and traces, with TDC's auxiliary weights or the sums of a least-squares rule.

    Args:
        arrays: The allocator.
        layout: The shape of the weights.
        options: The rule's options, with their defaults applied.
        rule: One of `RULE_NAMES`.
        supports_subsets: Whether `select_subset` will be called.
    """

    def __init__(
        self,
        arrays: LaneArrays,
        layout: WeightLayout,
        options: RuleOptions,
        rule: str,
        supports_subsets: bool = False,
    ) -> None:
        constants = {
            "rule": rules.RULE_NAMES.index(rule),
            "alpha": options.alpha,
            "trace_decay": options.trace_decay,
            "helper_ratio": options.helper_ratio,
            "descents": options.descents if rule == "ilstd" else 0,
        }
        system_size = 0
        if rule.endswith("lstd"):
            layout = layout._replace(step_scales=1.0)
            system_size = layout.block_count * layout.slot_count * layout.padded_width
        super().__init__(
            arrays,
            layout,
            rules.RECORD_DTYPE,
            constants,
            vector_count=3 if rule == "tdc" else 2,
            per_row_step_scales=supports_subsets,
        )
        self._layout = layout
        self._helper_weights = self.vectors[:, :, rules.HELPER :]
        self.systems = arrays.zeros((system_size + 3, system_size))
        # Saved-agent format 1 holds A, μ and G with each row of features padded to a multiple of 8.
        saved_width = 8 * math.ceil(layout.width / 8)
        saved_columns = np.flatnonzero(np.arange(system_size) % layout.padded_width < saved_width)
        saved_rows = np.append(saved_columns, [rules.RESIDUAL, rules.SCALE])
        self._saved_indices = np.ix_(saved_rows, saved_columns)

    def select_subset(self, lane: int, is_selected: Array) -> None:
        """Clear the trace, and update only the weights where `is_selected` is true from now on."""
        self.reset_weights(lane, self.compute_weights(lane))
        self.step_scales[lane] = is_selected * self._layout.step_scales

    def clear_statistics(self, lane: int) -> None:
        """Clear the least-squares sums and the auxiliary weights, but keep the weights."""
        self.systems[lane] = 0
        self._helper_weights[lane] = 0

    def solve_lstd(self, lane: int, ridge: float) -> Floats:
        """Return the LSTD solution, regularized towards the current weights by `ridge`."""
        # SciPy is slow to import.
        from rlwire.glue.exact import solve_least_squares
        from rlwire.glue.numerics.blas import limit_blas_threads

        system = self.systems[lane]
        visited = np.flatnonzero(system[rules.SCALE])  # The other weights would not change.
        matrix = system[np.ix_(visited, visited)].T
        matrix[np.diag_indices(len(visited))] += ridge
        residual = system[rules.RESIDUAL, visited]
        with limit_blas_threads():
            try:
                change = np.linalg.solve(matrix, residual)
            except np.linalg.LinAlgError:  # With very large sums, rounding absorbs `ridge`.
                change = solve_least_squares(matrix, residual)
        weights = self.compute_weights(lane)
        weights[np.divmod(visited, self._layout.padded_width)] += change
        return weights

    def get_saved_arrays(self, lane: int, prefix: str = "") -> dict[str, Array]:
        """Return the arrays of a saved state, with `prefix` before each name."""
        return {
            f"{prefix}weights": self.compute_weights(lane),
            f"{prefix}helper": self._helper_weights[lane],
            f"{prefix}system": self.systems[lane][self._saved_indices],
        }

    def load_saved_arrays(self, lane: int, arrays: dict[str, Floats], prefix: str = "") -> None:
        """Restore the result of `get_saved_arrays`."""
        self.reset_weights(lane, arrays[f"{prefix}weights"])
        self._helper_weights[lane] = arrays[f"{prefix}helper"]
        self.systems[lane][self._saved_indices] = arrays[f"{prefix}system"]
