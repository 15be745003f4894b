"""The object that `Results.load_agent` returns."""

import functools
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, override

import numpy as np
from gymnasium import spaces

from rlwire.agents.frozen.session import FrozenSession
from rlwire.agents.linear import LinearAgent
from rlwire.agents.user_code.session import PythonAgent
from rlwire.glue.arrays import Batch, Bytes, Floats, Ints, concatenate, select
from rlwire.glue.errors import OptionError, ProtocolError, UnsupportedError
from rlwire.glue.interfaces import Capability, Closeable, Description, Timestep
from rlwire.glue.options import parse_options
from rlwire.glue.task import FIRST
from rlwire.glue.user_code.global_rngs import borrow_generators
from rlwire.glue.validation.checks import ValueCheck
from rlwire.glue.validation.masks import attach_masks

if TYPE_CHECKING:
    from rlwire.agents.bases.standalone import StandaloneBasis

_CALLER = "the caller"


@dataclass(frozen=True)
class AgentOrigin:
    """The run that saved an agent.

    Attributes:
        label: The label of its configuration.
        config: The index of that configuration.
        run: The index of the run.
        selection: How that run was chosen, with its score. Empty if the user named it.
    """

    label: str
    config: int
    run: int
    selection: str = ""

    def __str__(self) -> str:
        return ", ".join(filter(None, [f"run {self.run} of {self.label}", self.selection]))


class MissingAttributeError(UnsupportedError, AttributeError):
    """The agent is of a kind that lacks an attribute, so `hasattr` is false for it."""


class FrozenAgent(Closeable):
    """A saved agent that acts greedily and never learns. Several threads may share it.

    Observations and actions are Gymnasium's values. If the agent was trained on normalized
    observations, it takes raw ones and applies the saved statistics.

    Attributes:
        config: The index of the configuration that saved it.
        run: The index of the run that saved it.
        observation_space: The space of the observations that it takes.
        action_space: The space of the actions that it returns.
        options: The agent's effective options.

    Examples:
        >>> agent = load("trained").load_agent()  # doctest: +SKIP
        >>> agent.act([-0.5, 0.01])  # doctest: +SKIP
        2
    """

    def __init__(
        self, session: FrozenSession, description: Description, origin: AgentOrigin
    ) -> None:
        self.session = session
        self.description = description
        self.origin = origin
        self.config = origin.config
        self.run = origin.run
        self._task = session.task
        self.observation_space = self._task.observation_space
        self.action_space = self._task.action_space
        self.options = parse_options(session.learner.options)
        self._check_observations = ValueCheck(self._task.observations, "observation", _CALLER)
        self._check_actions = ValueCheck(self._task.actions, "action", description.name)
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return f"<FrozenAgent: {self.origin}>"

    def act(self, observation: Any, action_mask: Any = None) -> Any:
        """Return the greedy action for `observation`.

        Each call is like the first step of an episode, so the agent remembers no earlier one.

        Args:
            observation: A value of `observation_space`.
            action_mask: 1 for each allowed action of a Discrete space, and 0 for the others.
        """
        return self.act_on_batch([observation], None if action_mask is None else [action_mask])[0]

    def act_on_batch(self, observations: Sequence[Any], action_masks: Any = None) -> list[Any]:
        """Return the greedy action for each of `observations`, under each of `action_masks`."""
        if not (count := len(observations)):
            return []
        if action_masks is not None and not isinstance(self.action_space, spaces.Discrete):
            raise OptionError(
                f"an action mask needs a Discrete action space, not {self.action_space!s:.200}."
            )
        rows, step_types, rewards = _get_first_step_arrays(count)
        batch = self._stack_observations(observations)
        timestep = Timestep(step_types, rewards, batch, (), action_masks)
        try:
            timestep = attach_masks(self._task, rows, timestep, _CALLER)
        except ProtocolError as error:
            raise OptionError(str(error)) from None
        with self._guard_session():
            if self.session.is_stateless:
                actions = self.session.step(rows, timestep).actions
            else:
                actions = concatenate([self._step_one_row(timestep, row) for row in range(count)])
        is_checked = action_masks is not None and not self.session.is_stateless
        if is_checked and not np.asarray(action_masks)[rows, actions[0]].all():
            raise UnsupportedError(
                f"{self.description.name} chose an action that the mask excludes. A Python agent "
                "receives the mask in the parameter action_mask of start."
            )
        return self._task.actions.unstack(actions)

    def get_values(self, observation: Any) -> Floats:
        """Return the value of each action at `observation`, or else the one value of the state."""
        values: Floats = self.get_batch_values([observation])[0]
        return values

    def get_batch_values(self, observations: Sequence[Any]) -> Floats:
        """Return a row of `get_values` for each of `observations`."""
        if Capability.VALUES not in self.description.capabilities:
            raise UnsupportedError(f"{self.description.name} has no method values(observation).")
        if not len(observations):
            raise OptionError("observations is empty, expected at least one observation.")
        batch = self._stack_observations(observations)
        with self._guard_session():
            return self.session.values(0, batch)

    @property
    def weights(self) -> Floats:
        """A built-in learner's weights, with a row for each value and a column for each feature.

        `weights @ basis(observation) + value_offset` equals `get_values(observation)`.
        """
        by_block = self._get_linear_learner("weights").weights(0).astype(float)
        return by_block.transpose(1, 0, 2).reshape(by_block.shape[1], -1)

    @property
    def value_offset(self) -> float:
        """The constant that a built-in learner adds to every value."""
        return self._get_linear_learner("value_offset").get_value_offset(0)

    @property
    def basis(self) -> StandaloneBasis:
        """A built-in learner's basis, in the form that `make_basis` returns."""
        from rlwire.agents.bases.standalone import StandaloneBasis

        return StandaloneBasis(self._get_linear_learner("basis").basis)

    @property
    def refined_features(self) -> Floats:
        """Online IBP-V's matrix W, with shape (refined features, actions, features of `basis`)."""
        learned = self._get_ibp_arrays("refined_features")
        basis = self._get_linear_learner("refined_features").basis
        column_count = int(learned["progress"][0])
        columns = learned["mixing"][:, :column_count].astype(float)
        action_count = len(columns) // basis.blocks
        by_block = columns.reshape(basis.blocks, action_count, column_count, basis.width)
        features: Floats = by_block.transpose(2, 1, 0, 3)
        return features.reshape(column_count, action_count, basis.size)

    @property
    def refined_weights(self) -> Floats:
        """Online IBP-V's vector θ, with the weight of each of `refined_features`."""
        learned = self._get_ibp_arrays("refined_weights")
        weights: Floats = learned["primary_weights"].ravel()[: int(learned["progress"][0])]
        return weights.astype(float)

    @property
    def instance(self) -> Any:
        """The instance of a Python agent's class."""
        learner = self.session.learner
        if not isinstance(learner, PythonAgent):
            raise self._create_attribute_error("instance", "a Python agent")
        return learner.get_instance(0)

    @property
    def model(self) -> Any:
        """The Stable-Baselines3 model of an `sb3:` agent. It takes normalized observations."""
        if not self.description.name.startswith("sb3:"):
            raise self._create_attribute_error("model", "an sb3: agent")
        return self.instance.model

    @override
    def close(self) -> None:
        """Call the agent's `cleanup`, and release its resources."""
        with self._guard_session():
            self.session.close()

    def _guard_session(self) -> AbstractContextManager[Any]:
        """Exclude other threads, and keep a user's code off the caller's random generators."""
        return borrow_generators() if self.description.isolated else self._lock

    def _stack_observations(self, observations: Sequence[Any]) -> Batch:
        try:
            batch = self._task.observations.stack(observations, "the observation")
            rows, step_types, _ = _get_first_step_arrays(len(observations))
            self._check_observations(rows, batch, step_types)
        except ProtocolError as error:
            raise OptionError(str(error)) from None
        return batch

    def _step_one_row(self, timestep: Timestep, row: int) -> Batch:
        rows = slice(row, row + 1)
        step_types, rewards, observations, _, masks = timestep
        decision = self.session.step(
            np.zeros(1, np.int32),
            Timestep(
                step_types[rows],
                rewards[rows],
                select(observations, rows),
                masks=None if masks is None else masks[rows],
            ),
        )
        if decision.diverged:
            raise ProtocolError(f"{self.description.name} diverged on observation {row}.")
        self._check_actions.check_all(decision.actions)
        return concatenate([decision.actions])  # The agent's next step overwrites its own arrays.

    def _get_linear_learner(self, attribute: str) -> LinearAgent[Any]:
        learner = self.session.learner
        if not isinstance(learner, LinearAgent):
            raise self._create_attribute_error(attribute, "a built-in learner")
        return learner

    def _get_ibp_arrays(self, attribute: str) -> Mapping[str, Any]:
        if self.description.name != "ibp-v" or self.options["mode"] != "online":
            raise self._create_attribute_error(attribute, "ibp-v with mode=online")
        return self._get_linear_learner(attribute).learned(0)

    def _create_attribute_error(self, attribute: str, owner: str) -> MissingAttributeError:
        return MissingAttributeError(
            f"this {self.description.name} agent has no {attribute}: only {owner} has."
        )


@functools.lru_cache(maxsize=2)  # Allocating them would be a large share of one `act`.
def _get_first_step_arrays(count: int) -> tuple[Ints, Bytes, Floats]:
    """Return the row indices, step types and rewards of `count` first steps. Do not modify them."""
    return np.arange(count, dtype=np.int32), np.full(count, FIRST, np.uint8), np.zeros(count)
