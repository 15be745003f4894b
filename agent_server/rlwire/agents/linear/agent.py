"""The base class of learners whose values are linear in the features of a basis."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, cast, override

import numpy as np
from pydantic import Field

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Basis, Features, OptionDefaultsMixin, Purpose, apply_defaults
from rlwire.agents.builtin import BuiltinAgent
from rlwire.agents.linear.actions import MAX_ACTIONS, ActionSet
from rlwire.agents.linear.buffered_step import BufferedStep
from rlwire.agents.linear.saved_state import pack_state, unpack_state
from rlwire.agents.registry import BASES
from rlwire.glue import limits
from rlwire.glue.arrays import Array, Batch, Bytes, Floats, Ints, select
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Capability, Decision, Footprint, SnapshotSupport, Timestep
from rlwire.glue.loop.compiled import CompilableAgent
from rlwire.glue.numerics.binding import BoundKernel, create_python_stage
from rlwire.glue.numerics.rng import create_rng_states
from rlwire.glue.options import Options, format_options, get_option_names, validate
from rlwire.glue.task import Model, Task, Transitions
from rlwire.glue.user_code.loading import is_code_spec

_CHUNK_BYTES = 768 * 1024  # Features are computed in chunks of this size, which fit in the cache.
_TRACED_STEPS = 16  # Approximately how many past steps have a nonzero trace.


class LinearOptions(Options):
    """The options of every linear learner."""

    basis: str | None = Field(
        None,
        description=f"{', '.join(BASES)} or file.py:Name. Set its options alongside the learner's.",
    )
    action_bins: int | None = Field(
        None,
        ge=2,
        le=MAX_ACTIONS,
        description="The number of grid points on each continuous action axis, including both "
        "bounds. By default 5 on a single axis, and 3 on each of several.",
    )
    precision: Literal["single", "double"] = Field(
        "single", description="The floating-point precision of features and weights."
    )


class LinearAgent[Settings: LinearOptions](
    BuiltinAgent, CompilableAgent, OptionDefaultsMixin[Settings]
):
    """Divides the options between a learner and its basis, and passes the features to `learn`.

    A subclass implements `learn`, or else `bind_learn` in order to run in the compiled loop.
    One that keeps all of a lane's state in `arrays` may set `snapshots` to `ANY_STEP`.
    During `learn`, `masks` holds the action masks of its `lanes`, or None.
    """

    capabilities = frozenset({Capability.VALUES, Capability.LEARNING, Capability.STATE})
    observes_each_step = True  # False if the learner itself calls `basis.observe`.

    def __init__(self, options: Mapping[str, Any], seeds: Sequence[int], task: Task) -> None:
        settings, basis_options = self._split_options(options)
        self.settings = cast(Settings, settings)
        self.task = task
        self.lane_count = len(seeds)
        self.actions = ActionSet(task.actions, settings.action_bins, self.name)
        self.dtype: np.dtype[Any] = np.dtype(settings.precision)
        basis_name = settings.basis or self.select_default_basis()
        self.set_defaults(basis=basis_name, action_bins=self.actions.bins)
        self.basis = self._create_basis(basis_name, basis_options)
        self.wants_model = self.basis.wants_model
        self.wants_walks = self.basis.wants_walks
        self.arrays = self.basis.purpose.arrays
        self.arrays.description += f" of {self.name} with {self.basis.size:,} features"
        if task.dataset_timesteps:
            self.arrays.description += f" and a dataset of {task.dataset_timesteps:,} timesteps"
        self.masks: Bytes | None = None
        self.learning = True
        # Evaluation has a separate random stream, so that it does not affect training.
        self._evaluation_rng_states = self.arrays.register(create_rng_states(seeds, purpose=1))
        self._training_rng_states = self.arrays.register(create_rng_states(seeds))
        self.rng_states = self._training_rng_states
        self.max_batch_size = min(max(_CHUNK_BYTES // self.basis.observation_bytes, 1), len(seeds))
        self._features = self.basis.new_features(self.max_batch_size)
        self._buffered_step: BufferedStep | None = None
        self.set_up()
        if self.basis.version and self.basis.adapts:  # A user's basis may have undeclared state.
            self.snapshots = SnapshotSupport.NONE
        # A step accesses the active blocks, and those that still have a trace.
        accessed_fraction = min(_TRACED_STEPS * self.basis.active / self.basis.blocks, 1)
        lane_bytes = self.arrays.lane_bytes
        self.footprint = Footprint(lane_bytes, math.ceil(accessed_fraction * lane_bytes))
        effective_options = self.settings.format_values() | self.basis.settings.format_values()
        if self.basis.version:  # This lets `resume` detect that a user's basis was edited.
            effective_options |= format_options({"basis_version": self.basis.version})
        self.options = effective_options

    @classmethod
    @override
    def check_options(cls, options: Mapping[str, Any]) -> None:
        settings, basis_options = cls._split_options(options)
        if settings.basis:
            cls._parse_basis_options(settings.basis, basis_options)
        elif basis_options:  # The basis depends on the task, so accept the options of any basis.
            models = [BASES.load(name).options_model for name in BASES]
            known_names = {name for model in models for name in get_option_names(model)}
            unknown = {
                name: basis_options[name] for name in basis_options if name not in known_names
            }
            suggestions = [*get_option_names(cls.options_model), *known_names]
            validate(Options, unknown, cls.name, suggestions)

    def select_default_basis(self) -> str:
        """Return the name of the basis to use if the option `basis` is unset."""
        return defaults.select_basis(self.task)

    def get_basis_defaults(
        self, basis_name: str, specified: Mapping[str, Any]
    ) -> Mapping[str, Any]:
        """Return this learner's values for the basis options that are None in `specified`."""
        return {}

    @abstractmethod
    def copies(self) -> int:
        """Return about how many numbers a lane stores for each feature, to estimate memory."""

    @abstractmethod
    def set_up(self) -> None:
        """Set the defaults of unset `settings`, and allocate the lanes' state from `arrays`."""

    def learn(
        self, lanes: Ints, step_types: Bytes, rewards: Floats, features: Features, choices: Ints
    ) -> Sequence[int]:
        """Learn from one timestep if `learning` is true, and select the next actions.

        Args:
            lanes: The lanes to step. The other arguments have an entry for each, in this order.
            step_types: FIRST, MID, TERMINATED or TRUNCATED.
            rewards: The reward of the previous action.
            features: The features of the new observation.
            choices: The output: the index of the next action in `actions`.

        Returns:
            The lanes that diverged.
        """
        raise NotImplementedError(f"{type(self).__name__} must implement learn or bind_learn.")

    def bind_learn(
        self, timestep: Timestep, features: Features, choices: Ints
    ) -> list[BoundKernel]:
        """Return the stages that do the work of `learn` on these buffers.

        They may depend on `learning` and `rng_states`. Their handlers return diverged lanes.
        """

        def call_learn(lanes: Ints) -> Sequence[int]:
            batch = slice(len(lanes))
            self.masks = None if timestep.masks is None else timestep.masks[batch]
            step_types = timestep.step_types[batch]
            return self.learn(lanes, step_types, timestep.rewards[batch], features, choices[batch])

        return [create_python_stage(call_learn)]

    @abstractmethod
    def weights(self, lane: int) -> Array:
        """Return the weights, shaped (blocks, values per state, width), without side effects."""

    @abstractmethod
    def learned(self, lane: int) -> dict[str, Array]:
        """Return the arrays of a saved state. Their shapes must depend only on the options."""

    @abstractmethod
    def load_learned(self, lane: int, learned: dict[str, Floats]) -> None:
        """Restore the arrays that the method `learned` returned."""

    def claim(self, lane_bytes: int) -> None:
        """Count `lane_bytes` that each lane holds outside `arrays` towards the memory limit."""
        self.arrays.reserve(lane_bytes)

    def get_value_offset(self, lane: int) -> float:
        """Return the constant that is added to every value of `lane`."""
        return 0.0

    @override
    def prepare(self, lanes: Ints, model: Model | None, walks: Transitions | None) -> None:
        self.basis.prepare(lanes, model, walks)
        self._buffered_step = None

    @override
    def bind_step(self, timestep: Timestep, choices: Ints) -> list[BoundKernel]:
        observes = self.basis.adapts and self.learning and self.observes_each_step
        return [
            *self.basis.bind_step(timestep.observations, self._features, observes),
            *self.bind_learn(timestep, self._features, choices),
        ]

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        buffered_step = self._buffered_step
        variant = timestep[4] is not None, self.basis.adapts
        if buffered_step is None or variant != self._bound_variant:
            buffered_step = self._buffered_step = BufferedStep(self, self.task, variant[0])
            self._bound_variant: tuple[bool, bool] = variant
        decision = buffered_step.run(lanes, timestep)
        if self.actions.is_discrete:
            return decision
        return Decision(self.actions.to_batch(decision.actions[0]), decision.diverged)

    @override
    def values(self, lane: int, observations: Batch) -> Floats:
        weights = self.weights(lane).astype(float)
        block_count, value_count, _ = weights.shape
        observation_count = len(observations[0])
        limits.check_message(8 * observation_count * value_count, "these values")
        values = np.zeros((observation_count, value_count))
        row_bytes = self.basis.observation_bytes * (value_count if block_count > 1 else 1)
        chunk_size = max(_CHUNK_BYTES // row_bytes, 1)
        for start in range(0, observation_count, chunk_size):
            chunk = slice(start, start + chunk_size)
            blocks, features = self.basis.features(select(observations, chunk), lane)
            features = features[:, :, : self.basis.width]
            if block_count == 1:
                values[chunk] = np.einsum("aw,nw->na", weights[0], features[:, 0])
            else:
                values[chunk] = np.einsum("nkaw,nkw->na", weights[blocks], features)
        return values + self.get_value_offset(lane)

    @override
    def set_learning(self, learning: bool) -> None:
        self.learning = learning
        self.rng_states = self._training_rng_states if learning else self._evaluation_rng_states
        self._buffered_step = None

    @override
    def snapshot(self, lane: int) -> bytes:
        return self.arrays.snapshot(lane)

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        self.arrays.restore(lane, snapshot)
        self.basis.refresh()

    @override
    def get_state(self, lane: int) -> bytes:
        learned = self.learned(lane) | self.basis.learned(lane)
        prepared = self.basis.get_prepared_arrays(lane)
        return pack_state(self.task, self._get_identity(), learned, prepared)

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        templates = self.learned(lane) | self.basis.learned(lane)
        learned, prepared = unpack_state(state, self.task, self._get_identity(), templates)
        if prepared:
            self.basis.load_prepared_arrays(lane, prepared)
            self._buffered_step = None
        self.load_learned(lane, learned)
        self.basis.load_learned(lane, learned)

    @override
    def close(self) -> None:
        self.basis.close()
        self._buffered_step = None  # Its handlers refer to this agent, which forms a cycle.

    def _get_identity(self) -> dict[str, str]:
        """Return the options that determine the meaning of the weights, and so must match."""
        return {
            "agent": self.name,
            "basis": self.options["basis"].rpartition("/")[2],  # A user's file may be moved.
            "action_bins": self.options["action_bins"],
            **self.basis.settings.format_values(),
        }

    def _create_basis(self, basis_name: str, options: Mapping[str, Any]) -> Basis[Any]:
        settings = self._parse_basis_options(basis_name, options)
        settings = apply_defaults(settings, self.get_basis_defaults(basis_name, dict(settings)))
        purpose = Purpose(self.task, self.lane_count, self.dtype, self.copies())
        if is_code_spec(basis_name):  # Safe to load: servers reject code specs from clients.
            from rlwire.agents.bases.user import create_user_basis

            return create_user_basis(basis_name, settings, purpose)
        basis: Basis[Any] = BASES.load(basis_name)(settings, purpose)
        return basis

    @classmethod
    def _split_options(cls, options: Mapping[str, Any]) -> tuple[LinearOptions, dict[str, Any]]:
        """Return the learner's validated settings, and the remaining options for the basis."""
        names = get_option_names(cls.options_model)
        learner_options = {name: options[name] for name in names if name in options}
        basis_options = {name: value for name, value in options.items() if name not in names}
        settings = validate(cls.options_model, learner_options, cls.name)
        return cast(LinearOptions, settings), basis_options

    @classmethod
    def _parse_basis_options(cls, basis_name: str, options: Mapping[str, Any]) -> Options:
        learner_names = get_option_names(cls.options_model)
        settings: Options
        if is_code_spec(basis_name):
            from rlwire.agents.bases.user import parse_user_basis_options

            settings = parse_user_basis_options(basis_name, format_options(options))
        elif basis_name.endswith(".py"):
            raise OptionError(
                f"basis={basis_name:.200} names only a file, expected basis={basis_name:.200}:Name."
            )
        else:
            model = BASES.load(basis_name).options_model
            owner = f"{cls.name} with the {basis_name} basis"
            settings = validate(model, options, owner, learner_names)
        if shared_names := [name for name in settings.format_values() if name in learner_names]:
            raise OptionError(
                f"{cls.name} and the basis {basis_name:.200} both have an option named "
                f"{shared_names[0]}, expected distinct names. Rename it in your code."
            )
        return settings
