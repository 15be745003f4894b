"""Measures the error of an agent's value estimates, using only the protocol's requests."""

import math
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from rlwire.glue import limits
from rlwire.glue.arrays import Array, Batch, Floats, Ints, select
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.exact import Chain, compute_mean_square, eta
from rlwire.glue.interfaces import Agent, Environment
from rlwire.glue.numerics.blas import limit_blas_threads
from rlwire.glue.task import Model, Task

_MAX_REQUEST_BYTES = 3 * limits.MIB  # gRPC's default message limit is 4 MiB.
_MAX_CACHE_BYTES = 64 * limits.MIB
# The fixed point for a feature matrix Ψ with more elements would cost more than the runs.
_MAX_FEATURE_MATRIX_SIZE = 2**25


class _ExactSolution(NamedTuple):
    distribution: Floats
    values: Floats
    fixed_point_values: Floats | None  # Ψθ at the TD fixed point, with observations as features.


class ValueErrors:
    """Computes `value_error` and `eta`, for a task with one action and a model."""

    def __init__(self, agent: Agent, environment: Environment) -> None:
        self._agent = agent
        self._environment = environment
        self._task = environment.task
        self._solutions: dict[int, _ExactSolution | None] = {}
        self._observation_cache: dict[int, Batch] = {}

    def __call__(self, lanes: Ints) -> dict[str, Floats]:
        """Return both metrics for each of `lanes`, with NaN where one is undefined."""
        errors = np.full(len(lanes), np.nan)
        etas = np.full(len(lanes), np.nan)
        for index, lane in enumerate(lanes.tolist()):
            exact, observations = self._load_solution(lane if self._task.own_dynamics else 0)
            if exact is None:
                continue
            values = self._request_values(lane, observations)
            with np.errstate(over="ignore", invalid="ignore"):
                errors[index] = math.sqrt(
                    compute_mean_square(values - exact.values, exact.distribution)
                )
                if exact.fixed_point_values is not None:
                    etas[index] = eta(values, exact.fixed_point_values, exact.distribution)
        return {"value_error": errors, "eta": etas}

    def _load_solution(self, lane: int) -> tuple[_ExactSolution | None, Batch]:
        """Return the solution of `lane`, and the observations, which are cached up to a limit."""
        if lane in self._observation_cache:
            return self._solutions[lane], self._observation_cache[lane]
        model = self._environment.model(lane)
        if lane not in self._solutions:
            self._solutions[lane] = _solve_model(model, self._task)
        entry_bytes = model.states * self._task.observations.lane_bytes
        if entry_bytes * len(self._observation_cache) < _MAX_CACHE_BYTES:
            self._observation_cache[lane] = model.observations
        return self._solutions[lane], model.observations

    def _request_values(self, lane: int, observations: Batch) -> Floats:
        chunk_size = max(_MAX_REQUEST_BYTES // max(self._task.observations.lane_bytes, 8), 1)
        chunks = [
            self._agent.values(lane, select(observations, slice(start, start + chunk_size)))
            for start in range(0, len(observations[0]), chunk_size)
        ]
        for chunk in chunks:
            if chunk.shape[1] != 1:
                raise ProtocolError(
                    f"the agent returned {chunk.shape[1]} values per state, expected 1, "
                    "because the task has one action."
                )
        return np.concatenate(chunks)[:, 0]


def _solve_model(model: Model, task: Task) -> _ExactSolution | None:
    with limit_blas_threads():
        try:
            chain = Chain.from_model(model, task.discount)
        except OptionError as error:
            raise ProtocolError(f"the environment's model is not a Markov chain: {error}") from None
        try:
            values = chain.value()
        except OptionError:  # A continuing task without discounting has undefined values.
            return None
        fixed_point_values = _compute_fixed_point_values(chain, values, model, task)
        return _ExactSolution(chain.distribution, values, fixed_point_values)


def _compute_fixed_point_values(
    chain: Chain, values: Floats, model: Model, task: Task
) -> Floats | None:
    """Return Ψθ, where Ψ has the observations, with discrete ones in one-hot encoding."""
    feature_blocks: list[Array] = []
    remaining_columns = _MAX_FEATURE_MATRIX_SIZE // model.states
    for leaf, observations in zip(task.observations.leaves, model.observations, strict=True):
        rows = observations.reshape(model.states, -1)
        if isinstance(leaf.space, spaces.Box | spaces.MultiBinary):
            feature_blocks.append(rows)
            remaining_columns -= leaf.size
            continue
        for column in rows.T:
            categories, category_indices = np.unique(column, return_inverse=True)
            if len(categories) == model.states:  # Tabular features represent any values exactly.
                return values
            remaining_columns -= len(categories)
            if remaining_columns >= 0:
                feature_blocks.append(category_indices[:, None] == np.arange(len(categories)))
    if remaining_columns < 0:
        return None
    return chain.fixed_point_values(np.hstack(feature_blocks, dtype=float))
