"""Lets any agent or environment handle the calls that an RL-Glue program would receive."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, override

import numpy as np

from rlwire.glue.arrays import Batch
from rlwire.glue.errors import ProtocolError, RlwireError, UnsupportedError
from rlwire.glue.interfaces import Agent, Capability, Environment, Session, SessionFactory, Timestep
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED, Task
from rlwire.programs.rlglue.frames import DOUBLE, FLAG_AND_REWARD, Code, pack_text, unpack_text
from rlwire.programs.rlglue.values import ValueCodec

_LANES = np.zeros(1, np.int32)
_SENDER = "an RL-Glue program"
_MAX_QUEUED_MESSAGES = 1_000
_NO_STEP = 0
# In RL-Glue, a flag of 2 stops RL_episode but is not terminal, which suits a time limit.
_TERMINAL_FLAGS = {MID: 0, TERMINATED: 1, TRUNCATED: 2}
# The messages with which RL-Glue's sample experiments request an evaluation.
_LEARNING_MESSAGES = {"freeze learning": False, "unfreeze learning": True}


class Adapter(ABC):
    """Forwards calls to the attached session. Messages are queued until one is attached."""

    message_code: ClassVar[Code]

    def __init__(self, factory: SessionFactory, notify: Callable[[str], None]) -> None:
        self._name = factory.name
        self._notify = notify
        self._capabilities = factory.describe().capabilities
        self._session: Session | None = None
        self._queued_messages: list[str] = []
        self._has_reported_ignored_message = False
        self._last_step_type = _NO_STEP

    def attach_session(self, session: Session, task: Task) -> None:
        """Start to forward calls to `session`, beginning with the queued messages."""
        self._session = session
        self._last_step_type = _NO_STEP
        self._observation_codec = ValueCodec(task.observations, "observation", _SENDER)
        self._action_codec = ValueCodec(task.actions, "action", _SENDER)
        self._placeholder_action = task.actions.zeros(1)
        while self._queued_messages:
            self._handle_message(session, self._queued_messages.pop(0))

    def close_session(self) -> None:
        """Close and detach the session, if there is one."""
        if session := self._session:
            self._session = None
            session.close()

    def call(self, code: Code, payload: bytes = b"") -> bytes:
        """Handle a frame, and return the payload of the response."""
        if code == self.message_code:
            text = unpack_text(payload).decode(errors="replace")
            if self._session:
                return pack_text(self._handle_message(self._session, text).encode())
            if len(self._queued_messages) >= _MAX_QUEUED_MESSAGES:
                raise ProtocolError(
                    f"{self._name} can queue at most {_MAX_QUEUED_MESSAGES:,} messages "
                    "before RL_init."
                )
            self._queued_messages.append(text)
            return pack_text(b"")
        if self._session is None:
            raise ProtocolError(f"the experiment must call RL_init before {self._name} can step.")
        return self._handle_step(code, payload)

    @abstractmethod
    def _handle_step(self, code: Code, payload: bytes) -> bytes: ...

    def _handle_message(self, session: Session, text: str) -> str:
        try:
            if Capability.MESSAGE in self._capabilities:
                return session.message(0, text)
        except UnsupportedError:
            pass
        if not self._has_reported_ignored_message:
            self._has_reported_ignored_message = True
            self._notify(f"{self._name} does not support messages, so {text!r:.80} is ignored.")
        return ""

    def _create_order_error(self, code: Code) -> ProtocolError:
        if self._last_step_type == TRUNCATED:
            context = "after its time limit (flag 2)"
        else:
            context = "outside an episode"
        return ProtocolError(
            f"the experiment caused {code.name} on {self._name} {context}. Call RL_start first."
        )


class AgentAdapter(Adapter):
    """Handles agent_start, agent_step, agent_end and agent_message."""

    message_code = Code.agent_message
    _session: Agent | None
    _last_observation: Batch

    @override
    def _handle_step(self, code: Code, payload: bytes) -> bytes:
        assert self._session is not None
        if code == Code.agent_start:
            step_type = FIRST
            reward = 0.0
            observation = payload
        else:
            step_type = MID if code == Code.agent_step else TERMINATED
            (reward,) = DOUBLE.unpack_from(payload)
            observation = payload[DOUBLE.size :]
            if step_type == self._last_step_type == TERMINATED:  # Experiments step past the end.
                return b""
            if self._last_step_type not in (FIRST, MID):
                raise self._create_order_error(code)
            if not math.isfinite(reward):
                raise ProtocolError(f"{_SENDER} sent the reward {reward}, which is not finite.")
        if observation:  # agent_end has none, so the previous one is reused.
            self._last_observation = self._observation_codec.decode_checked(observation)
        self._last_step_type = step_type
        timestep = Timestep(
            np.array([step_type], np.uint8), np.array([reward]), self._last_observation
        )
        decision = self._session.step(_LANES, timestep)
        if decision.diverged:
            raise RlwireError(f"{self._name} diverged, which RL-Glue cannot report.")
        return b"" if step_type == TERMINATED else self._action_codec.encode(decision.actions)

    @override
    def _handle_message(self, session: Session, text: str) -> str:
        if text in _LEARNING_MESSAGES and Capability.LEARNING in self._capabilities:
            assert self._session is not None
            is_learning = _LEARNING_MESSAGES[text]
            self._session.set_learning(is_learning)
            self._last_step_type = _NO_STEP
            return "learning is on" if is_learning else "learning is off"
        return super()._handle_message(session, text)


class EnvironmentAdapter(Adapter):
    """Handles env_start, env_step and env_message."""

    message_code = Code.env_message
    _session: Environment | None
    _last_observation: bytes

    @override
    def _handle_step(self, code: Code, payload: bytes) -> bytes:
        if code == Code.env_start:
            self._step_session(self._placeholder_action, reset=True)
            return self._last_observation
        if self._last_step_type == TERMINATED:  # Experiments step past the end.
            return FLAG_AND_REWARD.pack(_TERMINAL_FLAGS[TERMINATED], 0.0) + self._last_observation
        if self._last_step_type not in (FIRST, MID):
            raise self._create_order_error(code)
        reward = self._step_session(self._action_codec.decode_checked(payload), reset=False)
        terminal_flag = _TERMINAL_FLAGS[self._last_step_type]
        return FLAG_AND_REWARD.pack(terminal_flag, reward) + self._last_observation

    def _step_session(self, actions: Batch, reset: bool) -> float:
        """Store the step's type and observation, and return its reward."""
        assert self._session is not None
        timestep = self._session.step(_LANES, np.array([reset], np.uint8), actions)
        self._last_step_type = timestep.step_types.item()
        self._last_observation = self._observation_codec.encode(timestep.observations)
        return timestep.rewards.item()
