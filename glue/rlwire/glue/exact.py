"""Exact solutions for a finite Markov chain: values, Bellman errors and the best linear fits.

The notation is that of Sun, Gomez, Ring and Schmidhuber (2011): L = I − γP, the diagonal
matrix D weights the states, and the columns of Φ are basis functions.
"""

import math
from functools import cached_property
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, sparse
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import bicgstab, spsolve

from rlwire.glue.arrays import Array, Floats
from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.task import Model

Objective = Literal["value", "residual-gradient", "gtd", "lstd"]

_SINGULAR_VALUE_CUTOFF = 1e-13  # Relative to the largest singular value.
_ROW_SUM_TOLERANCE = 1e-5  # How far a row of probabilities may sum from 1.


class Chain:
    """A Markov chain with rewards. Below, L = I − γP, and Φ (`features`) has a row for each state.

    A `metric` K is a matrix or a name: "value" (D), "residual-gradient" (LᵀDL), "gtd" (LᵀDΦΦᵀDL)
    or "lstd" (LᵀΠᵀDΠL, which is also TDC's, and is the default).

    Args:
        transitions: P, dense or sparse. 1 minus a row's sum is its termination probability.
        rewards: The expected reward on leaving each state.
        discount: γ.
        distribution: D's diagonal. The default is the long-run fraction of time in each state.
        start: The probability that an episode starts in each state.

    Examples:
        >>> Chain([[0, 1, 0], [0, 0, 1], [1, 0, 0]], rewards=[21, 0, 0], discount=0.5).value()
        array([24.,  6., 12.])
    """

    def __init__(
        self,
        transitions: Any,
        rewards: ArrayLike,
        discount: float,
        distribution: ArrayLike | None = None,
        start: ArrayLike | None = None,
    ) -> None:
        self.transitions: csr_array = csr_array(transitions, dtype=float, copy=True)
        self.transitions.eliminate_zeros()
        self.states = self.transitions.shape[0]
        self.discount = discount
        if self.transitions.shape != (self.states, self.states):
            raise OptionError(
                f"transitions has shape {self.transitions.shape}, expected a square matrix."
            )
        row_sums = self.transitions.sum(axis=1)
        self._termination = 1 - row_sums
        is_nonnegative = (self.transitions.data > 0).all()
        if not (is_nonnegative and (self._termination > -_ROW_SUM_TOLERANCE).all()):
            raise OptionError(
                f"transitions has a minimum of {self.transitions.min():g} and a largest row sum of "
                f"{row_sums.max():g}, expected rows of probabilities that sum to at most 1."
            )
        if not 0 <= discount <= 1:
            raise OptionError(f"discount is {discount}, expected a number from 0 to 1.")
        self._termination[self._termination < _ROW_SUM_TOLERANCE] = 0
        self.rewards = self._to_state_vector(rewards, "rewards")
        self.start = self._normalize(np.ones(self.states) if start is None else start, "start")
        if distribution is not None:
            self.distribution = self._normalize(distribution, "distribution")

    @classmethod
    def from_model(cls, model: Model, discount: float, policy: ArrayLike | None = None) -> Self:
        """Return the chain that a policy induces in an environment's model.

        Args:
            model: The environment's model.
            discount: γ.
            policy: Action probabilities, shaped (states, actions). The default is uniform.
        """
        row_count = model.states * model.actions
        is_nonterminal = model.terminal == 0
        probabilities = model.probabilities * is_nonterminal[model.successors]
        action_transitions = csr_array(
            (probabilities, model.successors, model.offsets), shape=(row_count, model.states)
        )
        action_probabilities = is_nonterminal[:, None] * np.broadcast_to(
            1 / model.actions if policy is None else np.asarray(policy, float),
            (model.states, model.actions),
        )
        rows = np.arange(row_count)
        policy_matrix = csr_array(
            (action_probabilities.ravel(), (rows // model.actions, rows)), (model.states, row_count)
        )
        return cls(
            policy_matrix @ action_transitions,
            policy_matrix @ model.rewards,
            discount,
            start=model.start * is_nonterminal,
        )

    @classmethod
    def from_samples(
        cls, states: Array, rewards: Floats, next_states: Array, discount: float, count: int
    ) -> Self:
        """Return the empirical chain of sampled transitions. Its `fixed_point` is their LSTD fit.

        Args:
            states: The state index at the start of each transition. D is their distribution.
            rewards: The reward of each transition.
            next_states: The state index after each transition, or −1 if the episode terminated.
            discount: γ.
            count: The number of states.
        """
        visit_counts = np.bincount(states, minlength=count)
        sample_weights = 1 / visit_counts[states]
        continues = next_states >= 0
        transitions = csr_array(
            (sample_weights[continues], (states[continues], next_states[continues])), (count, count)
        )
        mean_rewards = np.bincount(states, sample_weights * rewards, count)
        return cls(transitions, mean_rewards, discount, visit_counts)

    @cached_property
    def distribution(self) -> Floats:
        """D's diagonal. An episode that terminates is followed by another from `start`."""
        if not self._termination.any():
            return _compute_limiting_distribution(self.transitions, self.start)
        # An auxiliary state connects the end of each episode to the start of the next.
        blocks: Any = [
            [self.transitions, csr_array(self._termination[:, None])],
            [csr_array(self.start[None]), None],
        ]
        augmented = csr_array(sparse.block_array(blocks))
        distribution = _compute_limiting_distribution(augmented, np.append(self.start, 0))
        return self._normalize(distribution[:-1], "distribution")

    @cached_property
    def operator(self) -> csr_array:
        """L = I − γP."""
        return csr_array(sparse.eye_array(self.states) - self.discount * self.transitions)

    def value(self, rewards: ArrayLike | None = None) -> Floats:
        """Return v = L⁻¹r, where r is `rewards`, or by default the chain's rewards."""
        if self.discount == 1:
            labels, is_closed = _find_communicating_classes(self.transitions)
            if (is_closed & (np.bincount(labels, self._termination) == 0)).any():
                raise OptionError(
                    "a chain with states that never terminate has no value at discount=1; "
                    "expected a discount below 1."
                )
        if rewards is None:
            return _solve_sparse(self.operator, self.rewards)
        return _solve_sparse(self.operator, self._to_state_vector(rewards, "rewards"))

    def bellman_error(self, values: ArrayLike) -> Floats:
        """Return ε = r + γP·values − values, which is each state's expected TD error."""
        error: Floats = self.rewards - self.operator @ self._to_state_vector(values, "values")
        return error

    def fixed_point(self, features: ArrayLike) -> Floats:
        """Return the TD fixed point θ = (ΦᵀDLΦ)⁻ΦᵀDr, with minimum norm if there are several."""
        basis = self._to_feature_matrix(features)
        visited_rows = basis[self.distribution > 0]
        if basis.shape[1] > len(visited_rows):  # Solve in the smaller span of the visited rows.
            span = linalg.qr(visited_rows.T, mode="economic")[0]
            return np.asarray(span @ self.fixed_point(basis @ span))
        weighted = basis.T * self.distribution
        return solve_least_squares(weighted @ (self.operator @ basis), weighted @ self.rewards)

    def fixed_point_values(self, features: ArrayLike) -> Floats:
        """Return Φθ at the TD fixed point in the states with nonzero weight in D, and else 0."""
        basis = self._to_feature_matrix(features)
        is_visited = self.distribution > 0
        leaves_visited_states = (is_visited @ self.transitions)[~is_visited].any()
        if basis.shape[1] >= is_visited.sum() and not leaves_visited_states:
            visited_rows = basis[is_visited]
            _, _, rank, _ = linalg.lapack.dpstrf(visited_rows @ visited_rows.T)
            if rank == len(visited_rows):
                return self.value() * is_visited
        return np.asarray(basis @ self.fixed_point(basis) * is_visited)

    def best_weights(self, features: ArrayLike, metric: Objective | Array = "lstd") -> Floats:
        """Return the θ that minimizes `objective`. `metric` is K, or its name."""
        basis = self._to_feature_matrix(features)
        if isinstance(metric, str) and metric in ("gtd", "lstd"):
            return self.fixed_point(basis)
        system = self._apply_metric_root(np.column_stack([basis, self.value()]), basis, metric)
        return solve_least_squares(system[:, :-1], system[:, -1])

    def objective(
        self, features: ArrayLike, metric: Objective | Array, weights: ArrayLike | None = None
    ) -> float:
        """Return J = (v − Φθ)ᵀK(v − Φθ), where θ is `weights`, or by default `best_weights`."""
        basis = self._to_feature_matrix(features)
        theta = self.best_weights(basis, metric) if weights is None else np.asarray(weights, float)
        errors = self.value() - basis @ theta
        return float(np.sum(self._apply_metric_root(errors[:, None], basis, metric) ** 2))

    def bebf(self, features: ArrayLike, metric: Objective | Array = "lstd") -> Floats:
        """Return the Bellman-error basis function: ε at the best weights."""
        basis = self._to_feature_matrix(features)
        return self.bellman_error(basis @ self.best_weights(basis, metric))

    def v_bebf(self, features: ArrayLike, metric: Objective | Array = "lstd") -> Floats:
        """Return the value function of the Bellman error, L⁻¹ε. With it, Φ represents v exactly."""
        return self.value(self.bebf(features, metric))

    def _apply_metric_root(
        self, columns: Floats, basis: Floats, metric: Objective | Array
    ) -> Array:
        """Return A·columns, where K = AᵀA, without forming a named K."""
        if not isinstance(metric, str):
            eigenvalues, eigenvectors = linalg.eigh(np.asarray(metric, float))
            return np.asarray((eigenvectors * np.sqrt(eigenvalues.clip(0))).T @ columns)
        root = np.sqrt(self.distribution)[:, None]
        errors: Array = root * (self.operator @ columns)
        match metric:
            case "value":
                return root * columns
            case "residual-gradient":
                return errors
            case "gtd":
                return np.asarray((root * basis).T @ errors)
            case "lstd":
                return np.asarray(root * basis @ solve_least_squares(root * basis, errors))
        suggestion = format_suggestion(metric, get_args(Objective))
        raise OptionError(f"unknown metric {metric!r}. {suggestion}")

    def _to_feature_matrix(self, features: ArrayLike) -> Floats:
        basis = np.asarray(features, float)
        if basis.ndim not in (1, 2) or len(basis) != self.states:
            raise OptionError(
                f"features has shape {basis.shape}, expected a row for each of the "
                f"{self.states:,} states."
            )
        return basis[:, None] if basis.ndim == 1 else basis

    def _to_state_vector(self, values: ArrayLike, name: str) -> Floats:
        vector = np.asarray(values, float)
        if vector.shape != (self.states,):
            raise OptionError(
                f"{name} has shape {vector.shape}, expected one number for each of the "
                f"{self.states:,} states."
            )
        return vector

    def _normalize(self, weights: ArrayLike, name: str) -> Floats:
        vector = self._to_state_vector(weights, name)
        if not (vector.min() >= 0 and vector.sum() > 0):
            raise OptionError(
                f"{name} has a minimum of {vector.min():g} and a sum of {vector.sum():g}, "
                "expected non-negative weights with a positive sum."
            )
        return np.asarray(vector / vector.sum())


def compute_mean_square(values: Floats, distribution: Floats) -> float:
    """Return the mean of `values` squared, weighted by `distribution`."""
    return float(np.sum(distribution * values**2))


def eta(values: Floats, best: Floats, distribution: Floats) -> float:
    """Return η (Eq. 8): the mean square of `values − best`, divided by that of `best`.

    Args:
        values: The estimated value of each state.
        best: The reference values, such as those of the TD fixed point.
        distribution: The weight of each state in both means.
    """
    baseline = compute_mean_square(best, distribution)
    return compute_mean_square(values - best, distribution) / baseline if baseline else math.nan


def solve_least_squares(matrix: Array, right_hand_side: Array) -> Floats:
    """Return the minimum-norm least-squares solution x of `matrix @ x = right_hand_side`."""
    if not matrix.size:
        return np.zeros((matrix.shape[1], *right_hand_side.shape[1:]))
    if not (np.isfinite(matrix).all() and np.isfinite(right_hand_side).all()):
        raise OptionError(
            "the least-squares system contains NaN or infinity; expected features and rewards "
            "whose products are finite."
        )
    solution, *_ = linalg.lstsq(
        matrix, right_hand_side, _SINGULAR_VALUE_CUTOFF, check_finite=False, lapack_driver="gelsy"
    )
    return np.asarray(solution)


def _solve_sparse(matrix: Any, right_hand_side: Floats) -> Floats:
    """Solve iteratively, and fall back to sparse factorization.

    Iteration converges quickly on a rapidly mixing chain, whose factors would be dense. On a slowly
    mixing one, such as a ring or a grid, it converges slowly, but the factors are sparse.
    """
    # From a zero initial guess, BiCGSTAB breaks down if `right_hand_side` is mostly zeros.
    noise = np.random.default_rng(0).random(len(right_hand_side))
    initial_guess = np.abs(right_hand_side).mean() * noise
    with np.errstate(all="ignore"):
        solution, _ = bicgstab(matrix, right_hand_side, initial_guess, rtol=1e-14, maxiter=500)
        if np.abs(matrix @ solution - right_hand_side).max() <= 1e-13 * np.abs(solution).max():
            return np.asarray(solution)
    return np.asarray(spsolve(sparse.csc_array(matrix), right_hand_side))


def _find_communicating_classes(transitions: csr_array) -> tuple[Array, Array]:
    """Return each state's class label, and for each class whether no transition leaves it."""
    class_count, labels = connected_components(transitions, connection="strong")
    sources, targets = (labels[states] for states in transitions.nonzero())
    return labels, np.bincount(sources[sources != targets], minlength=class_count) == 0


def _compute_limiting_distribution(transitions: csr_array, start: Floats) -> Floats:
    """Return each closed class's stationary distribution, times its absorption probability."""
    labels, is_closed = _find_communicating_classes(transitions)
    # Each closed class has one reference state. The chain that stops at reference states gives both
    # the expected visits to each state between two returns, and the class that absorbs it.
    order = np.lexsort((-transitions.sum(axis=0), labels))
    is_reference = np.zeros(len(start))
    is_reference[order[np.searchsorted(labels[order], np.flatnonzero(is_closed))]] = 1
    stopped_transitions = transitions * (1 - is_reference)[:, None]
    system = csr_array(sparse.eye_array(len(start)) - stopped_transitions.T)
    visits = _solve_sparse(system, is_reference @ transitions).clip(0) * is_closed[labels]
    absorption = is_closed.astype(float)
    if is_closed.sum() > 1:
        absorption = np.bincount(labels, _solve_sparse(system, start).clip(0) * is_reference)
    weights = visits * (absorption / np.bincount(labels, visits).clip(1))[labels]
    return np.asarray(weights / weights.sum())
