"""The `td` agent, which has the prediction baselines TD(λ), TDC, LSTD and iLSTD."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal, override

import numpy as np
from pydantic import Field

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.linear import LinearAgent
from rlwire.agents.linear.td_errors import find_diverged_lanes, take_td_errors
from rlwire.agents.linear.weights import WeightLayout
from rlwire.agents.td.learners import RuleOptions, TdLearners
from rlwire.agents.td.rules import step_lanes
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.interfaces import SnapshotSupport, Timestep
from rlwire.glue.numerics.binding import BoundKernel


class TdOptions(RuleOptions):
    """The options of `td`."""

    gamma: float | None = Field(None, ge=0, le=1, description="The discount.")
    learner: Literal["td", "tdc", "lstd", "ilstd"] = Field("td", description="The learning rule.")
    ridge: float = Field(1e-6, gt=0, description="LSTD: added to the diagonal of its matrix.")


class Td(LinearAgent[TdOptions]):
    """The state values of the uniform random policy, by TD(λ), TDC, LSTD or iLSTD.

    With M features, a step costs O(M) for td and tdc, and less if the features are sparse. The
    least-squares rules keep an M × M matrix for each run. LSTD solves it when values are requested,
    and logs no `td_error`. iLSTD divides each weight's step by that feature's sum of squares so
    far, so it needs no schedule.

    By default `alpha` is 0.05 divided by the basis's bound on its squared norm, or 0.5 for iLSTD,
    and `lambda` is 0.8 for td and 0 for the others.
    """

    name = "td"
    options_model = TdOptions
    trusted = True
    suspends = True
    snapshots = SnapshotSupport.ANY_STEP

    @override
    def select_default_basis(self) -> str:
        return defaults.select_td_basis(self.task)

    @override
    def copies(self) -> int:
        return 5

    @override
    def set_up(self) -> None:
        self.set_defaults(**defaults.get_td_defaults(dict(self.settings), self.task, self.basis))
        rule = self.settings.learner
        self.logs = rule != "lstd"  # LSTD's stored weights do not change, so its δ is meaningless.
        layout = WeightLayout.from_basis(self.basis, slot_count=1)
        self._learners = TdLearners(self.arrays, layout, self.settings, rule)
        self._gamma = float(self.settings.gamma or 0)
        self._previous_features: Any = tuple(self.basis.lane_features())
        self._action_values = np.zeros(self.actions.count)

    @override
    def bind_learn(
        self, timestep: Timestep, features: Features, choices: Ints
    ) -> list[BoundKernel]:
        kernel = step_lanes.bind(
            timestep.step_types,
            timestep.rewards,
            timestep.masks,
            features.blocks,
            features.values,
            self.learning,
            self.rng_states,
            self._learners.packed,
            self._learners.systems,
            self._gamma,
            self._previous_features,
            self._action_values,
            choices,
        )
        return [kernel.with_handler(partial(find_diverged_lanes, self._learners.records))]

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return take_td_errors(self._learners.records, lanes)

    @override
    def weights(self, lane: int) -> Array:
        if self.settings.learner == "lstd":
            return self._learners.solve_lstd(lane, self.settings.ridge)[:, None]
        return self._learners.compute_weights(lane)[:, None]

    @override
    def learned(self, lane: int) -> dict[str, Array]:
        return self._learners.get_saved_arrays(lane)

    @override
    def load_learned(self, lane: int, learned: dict[str, Floats]) -> None:
        self._learners.load_saved_arrays(lane, learned)
