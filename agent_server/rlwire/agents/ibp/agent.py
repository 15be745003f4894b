"""The `ibp-v` agent, which delegates to its online or its batch implementation."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, override

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.ibp.online import OnlineIbp
from rlwire.agents.ibp.options import MAX_COLUMNS, IbpOptions
from rlwire.agents.linear import LinearAgent
from rlwire.agents.linear.offline import check_capacity, convert_to_timesteps, observe_dataset
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import SnapshotSupport, Timestep
from rlwire.glue.numerics.binding import BoundKernel
from rlwire.glue.task import Task, Transitions

if TYPE_CHECKING:
    from rlwire.agents.ibp.window import SampleWindow


class IbpV(LinearAgent[IbpOptions]):
    """Builds its own basis from the value function of its TD error, for prediction or control."""

    name = "ibp-v"
    options_model = IbpOptions
    trusted = True
    logs = True
    suspends = True
    snapshots = SnapshotSupport.ANY_STEP
    _learner: OnlineIbp | SampleWindow

    def __init__(self, options: Mapping[str, Any], seeds: Sequence[int], task: Task) -> None:
        self._seeds = seeds
        super().__init__(options, seeds, task)

    @override
    def select_default_basis(self) -> str:
        return defaults.select_td_basis(self.task)

    @override
    def get_basis_defaults(
        self, basis_name: str, specified: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        if self.actions.count == 1:
            return {}
        return defaults.get_control_basis_defaults(basis_name, specified, self.task)

    @override
    def copies(self) -> int:
        if self.settings.mode == "batch":
            return 2
        column_count = self.settings.columns or defaults.IBP_ONLINE_COLUMNS
        return (column_count + 3) * self.actions.count + 1

    @override
    def set_up(self) -> None:
        settings = self.settings
        is_control = self.actions.count > 1
        if (settings.subset or 0) > self.basis.size:
            raise OptionError(
                f"ibp-v cannot take subset={settings.subset}: the basis has {self.basis.size:,} "
                "features."
            )
        if not is_control and settings.gamma == "adaptive":
            raise OptionError(
                "ibp-v cannot take gamma=adaptive: it only predicts on a task with one action, so "
                "gamma must be a number."
            )
        if settings.mode == "batch":
            self._set_up_batch()
            return
        self.set_defaults(
            **defaults.get_online_ibp_defaults(dict(settings), self.task, self.basis, is_control)
        )
        self._learner = OnlineIbp(self.settings, self.basis, self.actions.count, self._seeds)

    @override
    def bind_step(self, timestep: Timestep, choices: Ints) -> list[BoundKernel]:
        if isinstance(self._learner, OnlineIbp):
            return super().bind_step(timestep, choices)
        if not self.learning:  # The only action has the index 0, which `choices` already holds.
            return []
        observation = self.basis.bind_step(timestep.observations, None, self.basis.adapts)
        return [*observation, *self._learner.bind_append(timestep)]

    @override
    def bind_learn(
        self, timestep: Timestep, features: Features, choices: Ints
    ) -> list[BoundKernel]:
        assert isinstance(self._learner, OnlineIbp)
        return self._learner.bind_learn(timestep, features, self.learning, self.rng_states, choices)

    @override
    def learn_offline(self, lane: int, dataset: Transitions) -> bool:
        assert not isinstance(self._learner, OnlineIbp)
        timesteps = convert_to_timesteps(dataset)
        if self.basis.adapts:
            observe_dataset(self.basis, lane, timesteps)
        self._learner.load_dataset(lane, timesteps)
        return False

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return self._learner.take_metrics(lanes) if isinstance(self._learner, OnlineIbp) else {}

    @override
    def weights(self, lane: int) -> Array:
        weights = self._learner.compute_weights(lane)
        return weights.reshape(self.basis.blocks, self.actions.count, -1)

    @override
    def learned(self, lane: int) -> dict[str, Array]:
        return self._learner.get_saved_arrays(lane)

    @override
    def load_learned(self, lane: int, learned: dict[str, Floats]) -> None:
        self._learner.load_saved_arrays(lane, learned)

    def _set_up_batch(self) -> None:
        from rlwire.agents.ibp.window import SampleWindow  # It imports SciPy, which is slow.

        if self.actions.count > 1:
            raise OptionError(
                f"ibp-v with mode=batch only predicts, but the task has {self.actions.count:,} "
                "actions, expected 1. Use mode=online for control."
            )
        size = defaults.select_batch_ibp_size(self.basis.size, self.settings.coverage)
        gamma = defaults.select_prediction_gamma(self.task)
        self.set_defaults(gamma=gamma, columns=min(size, MAX_COLUMNS), subset=size)
        required_samples = self.task.dataset_timesteps - 1
        if "samples" not in self.settings.model_fields_set:
            samples = max(self.settings.samples, required_samples)
            self.settings = self.settings.model_copy(update={"samples": samples})
        check_capacity(self.name, "samples", self.settings.samples, required_samples)
        self.learns_offline = True
        self._learner = SampleWindow(self.settings, self.basis, self._seeds)
        # Text observations have no fixed size, so the window cannot be included in a snapshot.
        if any(leaf.dtype.hasobject for leaf in self.task.observations.leaves):
            self.snapshots = SnapshotSupport.NONE
