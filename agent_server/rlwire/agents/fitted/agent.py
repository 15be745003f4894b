"""The `fitted-q` agent: when it fits, and which policy it keeps."""

import math
from collections.abc import Mapping
from typing import Any, override

import numpy as np

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.bases.observed import Observed
from rlwire.agents.fitted import kernel
from rlwire.agents.fitted.exploration import fit_novelty_weights, has_no_incentive
from rlwire.agents.fitted.iteration import QIteration, update_gram_matrices
from rlwire.agents.fitted.memory import ReplayMemory, get_row_bytes
from rlwire.agents.fitted.options import FittedOptions
from rlwire.agents.fitted.table import TableModel
from rlwire.agents.fitted.targets import compute_state_values
from rlwire.agents.fitted.trials import update_best_policy
from rlwire.agents.linear import LinearAgent
from rlwire.agents.linear.offline import check_capacity, convert_to_timesteps, observe_dataset
from rlwire.agents.linear.td_errors import take_td_errors
from rlwire.glue.arrays import Array, Floats, Ints, select
from rlwire.glue.interfaces import SnapshotSupport, Timestep
from rlwire.glue.numerics.binding import BoundKernel
from rlwire.glue.numerics.blas import limit_blas_threads
from rlwire.glue.task import Transitions

# The interval between fits is this fraction of the steps so far, from `period` up to the maximum.
_PERIOD_FRACTION = 0.12
_MAX_PERIOD = 8_000
_MAX_RESCALING_STEP = 5_000  # Until then, an adaptive basis is rescaled whenever the steps double.
_MAX_NARROWING_STEP = 40_000  # Until then, `observed` is too, if its scale proves far too wide.
# With fewer rows than this, sweeps are cheap and values are far from convergence, so a fit does
# proportionally more sweeps, up to the maximum multiple.
_SMALL_MEMORY_ROWS = 20_000
_MAX_SWEEP_MULTIPLE = 3
_POLICY_AVERAGING_RATE = 0.08  # The weight of each sweep in the policy's moving average.
_DIRECTED_EPSILON_FRACTION = 0.2  # More random actions would rarely reach a distant state.
_OFFLINE_HORIZONS = 3  # A dataset gets this many sweeps for each step of the horizon 1 / (1 − γ).
_OFFLINE_SWEEP_RANGE = (100, 3_000)


class FittedQ(LinearAgent[FittedOptions]):
    """Fitted Q iteration by least squares, over any basis. It reuses its experience."""

    name = "fitted-q"
    options_model = FittedOptions
    trusted = True
    suspends = True
    logs = True
    learns_offline = True
    snapshots = SnapshotSupport.ANY_STEP
    observes_each_step = False  # The cached features must stay valid between fits.

    @override
    def select_default_basis(self) -> str:
        return defaults.select_fitted_q_basis(self.task)

    @override
    def get_basis_defaults(
        self, basis_name: str, specified: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        return defaults.get_fitted_q_basis_defaults(basis_name, self.actions.count)

    @override
    def copies(self) -> int:
        return 4 * self.actions.count

    @override
    def set_up(self) -> None:
        basis = self.basis
        arrays = self.arrays
        action_count = self.actions.count
        row_bytes = get_row_bytes(basis, action_count)
        values = dict(defaults.get_fitted_q_defaults(self.task, basis, row_bytes))
        values["memory"] += self.task.dataset_timesteps
        self.set_defaults(**values)
        assert self.settings.memory and self.settings.period
        check_capacity(self.name, "memory", self.settings.memory, self.task.dataset_timesteps + 2)
        self._min_period = self.settings.period
        shape = (basis.blocks, action_count, basis.padded_width)
        self._gram_matrices = arrays.zeros((*shape, basis.padded_width))
        self._memory = ReplayMemory(basis, action_count, self.settings.memory)
        self._value_weights = arrays.zeros((basis.blocks, 1, basis.padded_width), self.dtype)
        self._advantage_weights = arrays.zeros(shape, self.dtype)
        self._policy_weights = arrays.zeros(shape, self.dtype)  # Used in training.
        self._best_weights = arrays.zeros(shape, self.dtype)  # Evaluated and saved.
        self._novelty_weights = arrays.zeros(shape, self.dtype)  # Used in directed periods.
        self._prior_scales = np.ones(basis.padded_width)
        self._prior_scales[: basis.width] = basis.step_scales
        self._records = arrays.create_records(
            kernel.RECORD_DTYPE,
            {"gamma": self.settings.gamma},
            within={
                "action": (0, action_count - 1),
                "gram_row_count": (0, self.settings.memory - 1),
            },
        )
        self._records["epsilon"] = self.settings.epsilon
        self._records["best_score"] = -math.inf
        self._records["period_end_step"] = 2 * self._min_period
        self._records["next_rescaling_step"] = 2 * self._min_period
        self._is_basis_adaptive = basis.adapts  # Read once, since later it depends on other lanes.

    @override
    def bind_step(self, timestep: Timestep, choices: Ints) -> list[BoundKernel]:
        stages = super().bind_step(timestep, choices)
        if not self.learning:
            return stages
        rows = self._memory.all_rows
        row_indices = np.zeros(len(choices), np.int64)
        record = kernel.record_timestep.bind(
            timestep.step_types,
            timestep.rewards,
            timestep.masks,
            self._records,
            self._memory.row_counts,
            (rows.actions, rows.rewards, rows.terminal, rows.masks),
            row_indices,
        )
        stores = self._memory.bind_observation_stores(timestep.observations, row_indices)
        check = kernel.has_any_period_ended.bind(self._records)
        return [record, *stores, check.with_handler(self._end_periods), *stages]

    @override
    def bind_learn(
        self, timestep: Timestep, features: Features, choices: Ints
    ) -> list[BoundKernel]:
        selection = kernel.select_actions.bind(
            timestep.step_types,
            timestep.rewards,
            timestep.masks,
            features.blocks,
            features.values,
            self._policy_weights if self.learning else self._best_weights,
            self._novelty_weights,
            self._records,
            self.learning,
            self.rng_states,
            np.zeros(self.actions.count),
            np.zeros(self.actions.count),
            choices,
        )
        return [selection]

    @override
    def learn_offline(self, lane: int, dataset: Transitions) -> bool:
        timesteps = convert_to_timesteps(dataset)
        state = self._records[lane]
        if self._is_basis_adaptive and state.next_rescaling_step <= _MAX_RESCALING_STEP:
            observe_dataset(self.basis, lane, timesteps)
        state.next_rescaling_step = 2 * _MAX_NARROWING_STEP
        self._memory.load_dataset(lane, timesteps, self.actions.find_indices(dataset.actions))
        self._clear_gram_matrices(lane)
        self._start_period(lane, is_trial=self.settings.keep == "best")
        sweep_count = np.clip(_OFFLINE_HORIZONS / (1 - state.gamma), *_OFFLINE_SWEEP_RANGE)
        with limit_blas_threads(), np.errstate(all="ignore"):
            return not self._fit_weights(lane, min_sweep_count=round(sweep_count))

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return take_td_errors(self._records, lanes)

    @override
    def weights(self, lane: int) -> Array:
        return self._best_weights[lane, :, :, : self.basis.width]

    @override
    def learned(self, lane: int) -> dict[str, Array]:
        return {"weights": self.weights(lane)}

    @override
    def load_learned(self, lane: int, learned: dict[str, Floats]) -> None:
        policy_weights = self._policy_weights[lane]
        policy_weights[:, :, : self.basis.width] = learned["weights"]
        self._best_weights[lane] = policy_weights
        self._value_weights[lane] = policy_weights.mean(axis=1, keepdims=True)
        self._advantage_weights[lane] = policy_weights - self._value_weights[lane]
        # The first trial scores the loaded policy, and the basis keeps its loaded scale.
        state = self._records[lane]
        state.next_rescaling_step = 2 * _MAX_NARROWING_STEP
        state.best_score = -math.inf
        self._start_period(lane, is_trial=self.settings.keep == "best")
        self._memory.row_counts[lane] = 0
        self._clear_gram_matrices(lane)

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        super().restore(lane, snapshot)
        self._memory.compute_features(lane)

    def _end_periods(self, lanes: Ints) -> list[int]:
        """Fit those of `lanes` whose period has ended, and return any that diverge."""
        row_counts = self._memory.row_counts
        diverged = []
        with limit_blas_threads(), np.errstate(all="ignore"):
            for lane in lanes[self._records["has_period_ended"][lanes] != 0].tolist():
                state = self._records[lane]
                if state.is_trial:
                    update_best_policy(state, self._policy_weights[lane], self._best_weights[lane])
                # Exploration usually follows a trial without a fit. But a policy that completed no
                # episode may have stalled, so it is refitted first.
                is_full = row_counts[lane] >= self.settings.memory
                needs_fit = is_full or not (state.is_trial and state.episode_count)
                if needs_fit and not self._fit_weights(lane):
                    diverged.append(lane)
                may_direct = self.settings.exploration == "directed" and not state.is_directed
                has_trials = self.settings.keep == "best" and not self._has_growing_table(lane)
                self._start_period(lane, is_trial=has_trials and not state.is_trial)
                if may_direct and not state.is_trial and lane not in diverged:
                    self._direct_exploration(lane)
        return diverged

    def _direct_exploration(self, lane: int) -> None:
        """Seek novelty in this period, if the basis is a table or the rewards give no incentive."""
        weights = self._novelty_weights[lane]
        if self.basis.table_flags[lane]:
            self._update_gram_matrices(lane)
            self._create_table_model(lane).fit_novelty(weights)
        elif has_no_incentive(self._memory.get_rows(lane)):
            self._update_gram_matrices(lane)
            rows = self._memory.get_rows(lane)
            gram_matrices = self._gram_matrices[lane]
            fit_novelty_weights(rows, gram_matrices, self._prior_scales, self.settings, weights)
        else:
            return
        state = self._records[lane]
        state.is_directed = True
        state.epsilon *= _DIRECTED_EPSILON_FRACTION

    def _has_growing_table(self, lane: int) -> bool:
        """Return whether the basis is a table inside one dense block, as `observed` is at first."""
        return self.basis.width > 1 and bool(self.basis.table_flags[lane])

    def _grow_table(self, lane: int) -> None:
        """Show the basis the new rows. If it stops being a table, all weights restart."""
        state = self._records[lane]
        new_rows = slice(state.gram_row_count, None)
        observations = select(self._memory.get_observations(lane), new_rows)
        self.basis.observe(np.full(len(observations[0]), lane, np.int32), observations)
        if not self.basis.table_flags[lane]:
            self._value_weights[lane] = 0
            self._advantage_weights[lane] = 0
            self._policy_weights[lane] = 0
            state.best_score = -math.inf
            self._clear_gram_matrices(lane)

    def _create_table_model(self, lane: int) -> TableModel:
        rows = self._memory.get_rows(lane)
        states = self._memory.get_states(lane)
        return TableModel(self.basis, rows, states, self._records[lane].gamma)

    def _fit_weights(self, lane: int, min_sweep_count: int = 0) -> bool:
        """Run fitted Q iteration on the memory, and return whether the weights are still finite."""
        state = self._records[lane]
        policy_weights = self._policy_weights[lane]
        if self._has_growing_table(lane):
            self._grow_table(lane)
        self._update_gram_matrices(lane)
        if self._has_growing_table(lane):
            self._create_table_model(lane).fit_values(policy_weights)
            self._best_weights[lane] = policy_weights
            return bool(np.isfinite(policy_weights).all())
        previous_values = self._rescale_basis(lane)
        rows = self._memory.get_rows(lane)
        try:
            iteration = QIteration(
                rows,
                self._gram_matrices[lane],
                self._prior_scales,
                self.settings,
                self._value_weights[lane],
                self._advantage_weights[lane],
            )
        except np.linalg.LinAlgError:  # The features have overflowed.
            return False
        multiple = np.clip(_SMALL_MEMORY_ROWS / len(rows.actions), 1, _MAX_SWEEP_MULTIPLE)
        sweep_count = max(int(self.settings.sweeps * multiple), min_sweep_count)
        if previous_values is not None:  # The advantages restart from zero, and need extra sweeps.
            iteration.reset_weights(previous_values)
            for _ in range(sweep_count):
                policy_weights[:] = iteration.run_sweep()
        for _ in range(sweep_count):
            policy_weights += _POLICY_AVERAGING_RATE * (iteration.run_sweep() - policy_weights)
        if state.best_score == -math.inf:
            self._best_weights[lane] = policy_weights
        return bool(np.isfinite(policy_weights).all())

    def _start_period(self, lane: int, is_trial: bool) -> None:
        """Start a greedy trial or exploration. With keep=best, each fit has one of each."""
        state = self._records[lane]
        state.is_trial = is_trial
        state.is_directed = False
        state.epsilon = 0.0 if is_trial else self.settings.epsilon
        state.return_sum = 0
        state.squared_return_sum = 0
        state.episode_count = 0
        length = max(self._min_period, min(int(_PERIOD_FRACTION * state.step_count), _MAX_PERIOD))
        if self.settings.keep == "best":
            length //= 2
        state.period_end_step = state.step_count + length

    def _rescale_basis(self, lane: int) -> Floats | None:
        """Adapt the basis if that is due. Return each row's value before a change, or None."""
        state = self._records[lane]
        due_step = int(state.next_rescaling_step)
        if not self._is_basis_adaptive or due_step > min(state.step_count, _MAX_NARROWING_STEP):
            return None
        state.next_rescaling_step *= 2
        row_count = self._memory.row_counts[lane]
        # The steps have doubled since the last rescaling, so the second half of the rows is new.
        observations = select(self._memory.get_observations(lane), slice(row_count // 2, row_count))
        if due_step <= _MAX_RESCALING_STEP:
            self.basis.observe(np.full(len(observations[0]), lane, np.int32), observations)
        elif not (isinstance(self.basis, Observed) and self.basis.narrow_scale(lane, observations)):
            return None
        values = np.zeros(row_count)  # The cached features are still those of the old scale.
        compute_state_values(self._memory.get_rows(lane), self._value_weights[lane], values)
        state.best_score = -math.inf
        self._clear_gram_matrices(lane)
        self._update_gram_matrices(lane)
        return values

    def _clear_gram_matrices(self, lane: int) -> None:
        self._gram_matrices[lane] = 0
        self._records[lane].gram_row_count = 0

    def _update_gram_matrices(self, lane: int) -> None:
        """Add the new rows to the Gram matrices, and evict some rows if the memory is full."""
        state = self._records[lane]
        memory = self._memory
        gram_matrices = self._gram_matrices[lane]
        memory.compute_features(lane, state.gram_row_count)
        rows = memory.get_rows(lane)
        new_rows = np.arange(state.gram_row_count, len(rows.actions))
        needs_gram_matrices = not self._has_growing_table(lane)
        if needs_gram_matrices:
            update_gram_matrices(gram_matrices, rows, new_rows)
        if len(rows.actions) == self.settings.memory:
            evicted_rows = memory.select_rows_to_evict(lane, self.settings.eviction == "newer")
            if needs_gram_matrices:
                update_gram_matrices(gram_matrices, rows, evicted_rows, sign=-1)
            memory.evict_rows(lane, evicted_rows)
        state.gram_row_count = memory.row_counts[lane] - 1  # The last row has no action yet.
