"""The options and the state of `sarsa`, `expected-sarsa` and `q-learning`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar, Literal, Self, override

import numpy as np
from pydantic import Field, model_validator

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.linear import LinearAgent, LinearOptions
from rlwire.agents.linear.policies import AdaptiveProbability, get_policy_constants
from rlwire.agents.linear.td_errors import find_diverged_lanes, take_td_errors
from rlwire.agents.linear.weights import LaneWeights, WeightLayout
from rlwire.agents.sarsa import update
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import SnapshotSupport, Timestep
from rlwire.glue.numerics.binding import BoundKernel
from rlwire.glue.task import Task


class SarsaOptions(LinearOptions):
    """The options of `sarsa`, `expected-sarsa` and `q-learning`."""

    alpha: float | None = Field(None, gt=0, description="The step size.")
    trace_decay: AdaptiveProbability | None = Field(
        None,
        alias="lambda",
        description="The trace decay. By default 0.5 for a table, or a task whose default basis is "
        "one; else 0.9 for tiles or if alpha is set; else 0.7 for the complete Fourier series; "
        "else 0.8. For the observed basis it is adaptive: 0.5 in a table, and then 0.95.",
    )
    gamma: AdaptiveProbability | None = Field(
        None,
        description="The discount. By default the task's if that is below 1; else 0.99 if the "
        "task is continuing; else adaptive, which is 1 while all steps have similar negative "
        "rewards, and else 0.99.",
    )
    epsilon: AdaptiveProbability | None = Field(
        None,
        description="The probability of a random action. The default, adaptive, is 0 until a "
        "reward is positive, and then 0.05, or 0.01 for a table or a task whose default basis is "
        "one.",
    )
    optimism: float | None = Field(
        None,
        ge=0,
        le=1e6,
        description="Every value is raised by this multiple of the largest positive reward so far, "
        "which encourages untried actions. In a table with visit_counts, only those are raised, by "
        "this multiple of an upper estimate of the return. By default 1, or 0 if epsilon is a "
        "number.",
    )
    visit_counts: bool | None = Field(
        None,
        description="Whether counts of visits direct the exploration and decrease the step size, "
        "in a table or once the rewards vary. By default true, unless alpha is set or epsilon is a "
        "number.",
    )
    traces: Literal["accumulating", "replacing", "true-online"] = Field(
        "true-online",
        description="The type of eligibility trace. A replacing trace keeps whichever of γλz and "
        "x is larger in magnitude.",
    )
    sharing: float | None = Field(
        None,
        ge=0,
        le=1e3,
        description="The step size of weights that all actions share, as a multiple of alpha. By "
        "default 1 for the complete Fourier series unless alpha is set, and else 0.",
    )
    alpha_steps: int | None = Field(
        None,
        ge=1,
        le=2**53,
        description="The length of alpha's schedule, in steps. By default 5000 for a dense basis "
        "with a harmonic schedule, unless alpha or epsilon_steps is set. Otherwise alpha is "
        "constant.",
    )
    alpha_end: float | None = Field(
        None,
        ge=0,
        description="The final value of alpha. By default an eighth of alpha wherever alpha_steps "
        "defaults to 5000, and else 0.",
    )
    epsilon_steps: int | None = Field(
        None, ge=1, le=2**53, description="The length of epsilon's schedule, in steps."
    )
    epsilon_end: float = Field(0.0, ge=0, le=1, description="The final value of epsilon.")
    schedule: Literal["linear", "harmonic"] | None = Field(
        None,
        description="A linear schedule reaches its final value after its steps. A harmonic one is "
        "then halfway, and converges as 1/t. By default harmonic for a dense basis, unless alpha "
        "or epsilon_steps is set, and else linear.",
    )

    @model_validator(mode="after")
    def _check_epsilon_schedule(self) -> Self:
        if self.epsilon_end and not self.epsilon_steps:
            raise ValueError(
                f"epsilon_end={self.epsilon_end} needs epsilon_steps, the length of its schedule"
            )
        if self.epsilon_steps and not isinstance(self.epsilon, float):
            raise ValueError(
                f"epsilon_steps={self.epsilon_steps} needs a number for epsilon, the initial value"
            )
        return self


class Sarsa(LinearAgent[SarsaOptions]):
    """Sarsa(λ) with linear values, over any basis."""

    name = "sarsa"
    options_model = SarsaOptions
    algorithm: ClassVar[int] = update.SARSA
    trusted = True
    logs = True
    suspends = True
    snapshots = SnapshotSupport.ANY_STEP

    def __init__(self, options: Mapping[str, Any], seeds: Sequence[int], task: Task) -> None:
        self._specified = self._split_options(options)
        super().__init__(options, seeds, task)

    @override
    def select_default_basis(self) -> str:
        settings, basis_options = self._specified
        return defaults.select_sarsa_basis(self.task, dict(settings), basis_options)

    @override
    def get_basis_defaults(
        self, basis_name: str, specified: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        return defaults.get_control_basis_defaults(
            basis_name, specified, self.task, allow_complete_series=True
        )

    @override
    def copies(self) -> int:
        return 3 * self.actions.count + 4

    @override
    def set_up(self) -> None:
        self.set_defaults(**defaults.get_sarsa_defaults(dict(self.settings), self.task, self.basis))
        settings = self.settings
        if settings.alpha_end and not settings.alpha_steps:
            raise OptionError(
                f"{self.name}: alpha_end={settings.alpha_end} needs alpha_steps, the length of its "
                "schedule."
            )
        adaptive_epsilon = defaults.select_sarsa_adaptive_epsilon(self.task, self.basis)
        constants = {
            **get_policy_constants(settings.gamma, settings.epsilon, adaptive_epsilon),
            **{name: getattr(settings, name) or 0 for name in update.NUMERIC_OPTIONS},
            **defaults.resolve_trace_decays(settings.trace_decay),
            "visit_counts": settings.visit_counts,
            "algorithm": self.algorithm,
            "trace_type": update.TRACE_TYPES.index(settings.traces),
            "is_harmonic": settings.schedule == "harmonic",
        }
        is_table = bool(self.basis.table_flags.any())
        state_count = self.basis.size if is_table and settings.visit_counts else 1
        self._counts = self.arrays.zeros((state_count, self.actions.count + 1), np.float32)
        self._shared_slot_count = 1 if settings.sharing else 0
        self._weights = LaneWeights(
            self.arrays,
            WeightLayout.from_basis(self.basis, self.actions.count + self._shared_slot_count),
            update.RECORD_DTYPE,
            constants,
            within={"action": (0, self.actions.count - 1), "state_index": (0, state_count - 1)},
        )
        self._records = self._weights.records
        self._records["is_table"] = is_table
        self._records["step_reward"] = self._records["terminal_reward"] = np.nan
        self._previous_features: Any = tuple(self.basis.lane_features())
        self._q_next = np.zeros(self.actions.count)

    @override
    def bind_learn(
        self, timestep: Timestep, features: Features, choices: Ints
    ) -> list[BoundKernel]:
        kernel = update.step_lanes.bind(
            timestep.step_types,
            timestep.rewards,
            timestep.masks,
            features.blocks,
            features.values,
            self.learning,
            self.rng_states,
            self._weights.packed,
            self._previous_features,
            self.basis.table_flags,
            self._counts,
            self._q_next,
            choices,
        )
        return [kernel.with_handler(partial(find_diverged_lanes, self._records))]

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return take_td_errors(self._records, lanes)

    @override
    def get_value_offset(self, lane: int) -> float:
        return float(self._records["value_offset"][lane])

    @override
    def weights(self, lane: int) -> Array:
        slots = self._weights.compute_weights(lane).reshape(self.basis.blocks, -1, self.basis.width)
        return slots[:, :-1] + slots[:, -1:] if self._shared_slot_count else slots

    @override
    def learned(self, lane: int) -> dict[str, Array]:
        # Saved-agent format 1 stores the value offset as "lift".
        value_offset = self._records["value_offset"][lane : lane + 1]
        return {"weights": self.weights(lane), "lift": value_offset}

    @override
    def load_learned(self, lane: int, learned: dict[str, Floats]) -> None:
        # The saved weights of each action already include the shared ones, which restart at zero.
        slots = np.pad(learned["weights"], [(0, 0), (0, self._shared_slot_count), (0, 0)])
        self._weights.reset_weights(lane, slots.reshape(-1, self.basis.width))
        self._records["value_offset"][lane] = learned["lift"][0]

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        super().set_state(lane, state)
        record = self._records[lane]
        record.is_loaded = True
        record.is_table = self.basis.table_flags[lane]
        record.state_index = 0
        if record.is_table and self.settings.visit_counts:  # An untried action's weight is 0.
            weights = self.weights(lane).swapaxes(1, 2).reshape(self.basis.size, -1)
            self._counts[lane, :, :-1] = weights != 0


class ExpectedSarsa(Sarsa):
    """Expected Sarsa(λ), which bootstraps from the ε-greedy policy's mean value."""

    name = "expected-sarsa"
    algorithm = update.EXPECTED_SARSA


class QLearning(Sarsa):
    """Watkins's Q(λ), which bootstraps from the best action and cuts traces when it explores."""

    name = "q-learning"
    algorithm = update.Q_LEARNING
