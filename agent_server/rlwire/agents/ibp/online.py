"""Online IBP-V (Algorithm 2): the lanes' arrays, and the addition of refined features."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from rlwire.agents.bases.basis import Basis, Features
from rlwire.agents.defaults import IBP_ADAPTIVE_EPSILON
from rlwire.agents.ibp.kernel import RECORD_DTYPE, is_column_due, step_lanes
from rlwire.agents.ibp.options import IbpOptions
from rlwire.agents.linear.policies import get_policy_constants
from rlwire.agents.linear.td_errors import find_diverged_lanes, take_td_errors
from rlwire.agents.linear.traces import TRACE
from rlwire.agents.linear.weights import WeightLayout
from rlwire.agents.td.learners import TdLearners
from rlwire.glue.arrays import Array, Floats, Ints, RngStates
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Timestep
from rlwire.glue.numerics.binding import BoundKernel
from rlwire.glue.numerics.lane_arrays import allocate_aligned
from rlwire.glue.numerics.rng import LaneGenerators

# The record's fields in the saved array "progress".
_PROGRESS_FIELDS = (
    "column_count",
    "steps_until_column",
    "peak_squared_norm",
    "mean_squared_correction",
)


class OnlineIbp:
    """W is `projections`, θ is the primary learner's weights, and w is the secondary's.

    Args:
        settings: The options, with their defaults applied.
        basis: The basis of the raw features ψ.
        action_count: The number of actions, each of which has its own rows of W and w.
        seeds: Each lane's seed, for subsets and random projections.
    """

    def __init__(
        self, settings: IbpOptions, basis: Basis[Any], action_count: int, seeds: Sequence[int]
    ) -> None:
        assert settings.columns and settings.subset and settings.period and settings.primary_learner
        self._settings = settings
        self._basis = basis
        self._action_count = action_count
        self._uses_subsets = settings.subset < basis.size
        arrays = basis.purpose.arrays
        dtype = basis.purpose.dtype
        max_columns = settings.columns
        has_secondary = settings.method != "random"
        constants = {
            **get_policy_constants(settings.gamma, settings.epsilon, IBP_ADAPTIVE_EPSILON),
            "is_stable": settings.variant == "stable",
            "is_corrected": settings.corrected,
            "secondary_bootstraps": settings.method == "v-bebf",
            "has_secondary": has_secondary,
            "averaging_rate": min(10 / settings.period, 1),
        }
        value_ranges = {"column_count": (0, max_columns), "action": (0, action_count - 1)}
        self._records = arrays.create_records(RECORD_DTYPE, constants, value_ranges)
        self._records["steps_until_column"] = settings.period

        row_count = basis.blocks * action_count
        padded_projections = arrays.zeros((row_count, max_columns, basis.padded_width), dtype)
        self.projections = padded_projections[..., : basis.width]
        self._primary = TdLearners(
            arrays,
            WeightLayout(1, 1, max_columns, max_columns, dtype),
            settings.model_copy(update={"alpha": settings.primary_alpha}),
            settings.primary_learner,
        )
        self._secondary = TdLearners(
            arrays,
            WeightLayout.from_basis(basis, action_count),
            settings,
            settings.learner if has_secondary else "td",
            self._uses_subsets,
        )
        previous_psi = basis.lane_features()
        previous_phi = arrays.zeros((1, max_columns), dtype)
        phi_blocks = np.zeros(1, np.int32)
        phi_by_action = allocate_aligned((action_count, 1, max_columns), dtype)
        self._kernel_arguments: tuple[Any, Any, Any, Any, Any, Any, Any] = (
            self._records,
            padded_projections,
            self._primary.packed,
            self._secondary.packed,
            (self._primary.systems, self._secondary.systems),
            (previous_psi.blocks, previous_psi.values, previous_phi),
            (phi_blocks, phi_by_action, np.zeros((3, action_count))),
        )

        self._generators = LaneGenerators(arrays, seeds)
        for lane in range(len(seeds)):
            self._sample_subset(lane)
            if not has_secondary:
                self._sample_random_projection(lane, max_columns)

    def bind_learn(
        self,
        timestep: Timestep,
        features: Features,
        learning: bool,
        rng_states: RngStates,
        choices: Ints,
    ) -> list[BoundKernel]:
        """Implement `LinearAgent.bind_learn`, given the agent's `learning` and `rng_states`."""
        kernel = step_lanes.bind(
            timestep.step_types,
            timestep.rewards,
            timestep.masks,
            features.blocks,
            features.values,
            learning,
            rng_states,
            *self._kernel_arguments,
            choices,
        )
        update = kernel.with_handler(partial(find_diverged_lanes, self._secondary.records))
        if not learning:
            return [update]
        # A column is added before the next update. Until then the corrected value has it.
        return [is_column_due.bind(self._records).with_handler(self._add_due_columns), update]

    def take_metrics(self, lanes: Ints) -> dict[str, Floats]:
        """Return the number of columns, and the TD error of the value that selects actions."""
        learner = self._secondary if self._settings.corrected else self._primary
        column_counts = self._records["column_count"][lanes].astype(float)
        return take_td_errors(learner.records, lanes) | {"refined_features": column_counts}

    def compute_weights(self, lane: int) -> Array:
        """Return Wθ, plus w if the option `corrected` is true."""
        (theta,) = self._primary.compute_weights(lane)
        weights: Array = np.einsum("rnw,n->rw", self.projections[lane], theta)
        if self._settings.corrected:
            return weights + self._secondary.compute_weights(lane)
        return weights

    def get_saved_arrays(self, lane: int) -> dict[str, Array]:
        """Return the arrays of a saved state, under the names of saved-agent format 1."""
        return {
            "mixing": self.projections[lane],
            **self._primary.get_saved_arrays(lane, "primary_"),
            **self._secondary.get_saved_arrays(lane, "secondary_"),
            "in_use": self._secondary.step_scales[lane] != 0 if self._uses_subsets else np.zeros(0),
            "progress": np.array([self._records[name][lane] for name in _PROGRESS_FIELDS], float),
        }

    def load_saved_arrays(self, lane: int, arrays: dict[str, Floats]) -> None:
        """Restore the result of `get_saved_arrays`."""
        progress = dict(zip(_PROGRESS_FIELDS, arrays["progress"].tolist(), strict=True))
        max_columns = self.projections.shape[2]
        if progress["column_count"] not in range(max_columns + 1) or min(progress.values()) < 0:
            raise OptionError(
                f"array progress is {progress}, expected non-negative values and an integer "
                f"column_count of at most {max_columns}."
            )
        period = self._settings.period or 1
        progress["steps_until_column"] = min(progress["steps_until_column"], period)
        for name, value in progress.items():
            self._records[name][lane] = value
        self.projections[lane] = arrays["mixing"]
        self._primary.load_saved_arrays(lane, arrays, "primary_")
        self._secondary.load_saved_arrays(lane, arrays, "secondary_")
        if self._uses_subsets:
            self._secondary.select_subset(lane, arrays["in_use"] != 0)

    def _add_due_columns(self, lanes: Ints) -> None:
        with np.errstate(all="ignore"):  # The kernel reports an overflow here as divergence.
            for lane in lanes[self._records["steps_until_column"][lanes] <= 0].tolist():
                self._add_column(lane)

    def _add_column(self, lane: int) -> None:
        """Add w to W (line 12). If W is full, w absorbs and replaces the column of least |θ|."""
        state = self._records[lane]
        projection = self.projections[lane]
        (theta,) = self._primary.flush_weights(lane)
        new_column = self._secondary.flush_weights(lane)
        state.steps_until_column = self._settings.period
        index = state.column_count
        squared_norm = state.mean_squared_correction
        if state.is_stable and not squared_norm > 1e-30:
            return
        if index == len(theta):
            index = np.abs(theta).argmin()
            new_column += theta[index] * projection[:, index]
            squared_norm += float(theta[index]) ** 2
        # The stable variant scales the column to unit RMS, and sets θ so that Q is unchanged.
        norm = math.sqrt(squared_norm) if state.is_stable else 1.0
        projection[:, index] = new_column / norm
        theta[index] = norm if state.is_stable else 0
        self._primary.vectors[lane, 0, TRACE, index] = 0
        new_column[...] = 0
        state.mean_squared_correction = 0
        state.column_count = max(state.column_count, index + 1)
        state.is_phi_stale = True
        self._primary.clear_statistics(lane)
        if self._uses_subsets or not state.is_stable:  # Otherwise its TD errors are unchanged.
            self._secondary.clear_statistics(lane)
        self._sample_subset(lane)

    def _sample_subset(self, lane: int) -> None:
        if not self._uses_subsets:
            return
        basis = self._basis
        is_selected = np.zeros(basis.size, bool)
        with self._generators.open_generator(lane) as rng:
            is_selected[rng.choice(basis.size, self._settings.subset, replace=False)] = True
        by_block = is_selected.reshape(basis.blocks, basis.width)
        self._secondary.select_subset(lane, by_block.repeat(self._action_count, axis=0))

    def _sample_random_projection(self, lane: int, column_count: int) -> None:
        with self._generators.open_generator(lane) as rng:
            samples = rng.standard_normal(self.projections.shape[1:])
        norm = math.sqrt(column_count * self._basis.squared_norm)
        self.projections[lane] = samples * np.sqrt(self._basis.step_scales) / norm
        self._records["column_count"][lane] = column_count
