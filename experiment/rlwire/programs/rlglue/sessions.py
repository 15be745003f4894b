"""An RL-Glue program's run, from its init to its cleanup, as an `Agent` or an `Environment`."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Annotated, Any, ClassVar, override

import numpy as np
from pydantic import BeforeValidator, Field

from rlwire.glue.arrays import Batch, Bytes, Ints
from rlwire.glue.errors import RlwireError, UnsupportedError
from rlwire.glue.interfaces import Agent, Decision, Environment, Session, Timestep
from rlwire.glue.options import Options, format_option, format_options
from rlwire.glue.task import FIRST, MID, TERMINATED, TRUNCATED, Task
from rlwire.programs.rlglue.client import RlGlueClient
from rlwire.programs.rlglue.frames import DOUBLE, FLAG_AND_REWARD, Code, pack_text, unpack_text
from rlwire.programs.rlglue.task_spec_parser import TaskSpecError, parse_task_spec
from rlwire.programs.rlglue.task_spec_writer import (
    TASK_SPEC_NOTE,
    check_no_code,
    format_task_spec,
)
from rlwire.programs.rlglue.values import OPAQUE_SPACE, ValueCodec

_STEP_TYPES = {0: MID, 1: TERMINATED}  # Any other terminal flag ends an episode without agent_end.


def _convert_to_texts(value: Any) -> list[str]:
    items = value if isinstance(value, list | tuple) else [value]
    return [item if isinstance(item, str) else format_option(item) for item in items]


_Texts = Annotated[tuple[str, ...], BeforeValidator(_convert_to_texts)]


class ProgramOptions(Options):
    """The options of any RL-Glue program."""

    messages: _Texts = Field((), description="Messages to send after each init.")
    messages_before_init: _Texts = Field((), description="Messages to send before each init.")


class AgentOptions(ProgramOptions):
    """The options of an RL-Glue agent."""

    freeze: _Texts = Field(
        (), description='Set to "learning" to evaluate with the message "freeze learning".'
    )


class EnvironmentOptions(ProgramOptions):
    """The options of an RL-Glue environment."""

    task_spec: str | None = Field(
        None, description="A task spec to use instead of the program's own."
    )


@dataclass(frozen=True, kw_only=True)
class _ProgramTask(Task):
    """The task of an RL-Glue environment. An RL-Glue agent in this process shares its codecs."""

    observation_codec: ValueCodec
    action_codec: ValueCodec


class ProgramSession(Session):
    """A run on `client`'s program. It must be closed even if `initialize` fails."""

    message_code: ClassVar[Code]
    cleanup_code: ClassVar[Code]

    def __init__(self, client: RlGlueClient, settings: ProgramOptions) -> None:
        self._client = client
        self._call = client.call
        self._settings = settings
        self._is_closed = False
        # Defaults are omitted, so that results stored before an option existed still match.
        self.options = format_options(settings.model_dump(mode="json", exclude_defaults=True))

    @override
    def message(self, lane: int, text: str) -> str:
        response = self._call(self.message_code, pack_text(text.encode()))
        return unpack_text(response).decode(errors="replace")

    @override
    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        client = self._client
        if client.session is self and not client.pool.is_closed:
            client.session = None
            try:
                client.call(self.cleanup_code)
            except RlwireError as error:  # The run is complete, so this must not fail it.
                client.notify(str(error))
        if not client.is_pinned:
            client.disconnect()

    def _call_init(self, code: Code, payload: bytes = b"") -> bytes:
        """Connect, and send the init between the configured messages. Return its response."""
        self._client.connect()
        self._send_messages(self._settings.messages_before_init)
        self._client.session = self
        response = self._call(code, payload)
        self._send_messages(self._settings.messages)
        return response

    def _send_messages(self, texts: Iterable[str]) -> None:
        """Show the first response to each text, the only sign of whether it was understood."""
        client = self._client
        for text in texts:
            response = self.message(0, text)
            notice = f"{client.name} responded to {text!r:.80} with {response!r:.200}."
            client.pool.notify_once(f"message {text}", notice)


class ProgramAgent(ProgramSession, Agent):
    """An RL-Glue agent's run."""

    message_code = Code.agent_message
    cleanup_code = Code.agent_cleanup
    _settings: AgentOptions

    def initialize(self, task: Task) -> None:
        """Send agent_init with the task spec of `task`."""
        client = self._client
        task_spec = format_task_spec(task)
        if isinstance(task, _ProgramTask):
            self._observation_codec = task.observation_codec
            self._action_codec = task.action_codec
            self._observation_codec.allow_out_of_spec(client.notify)
            self._action_codec.allow_out_of_spec(client.notify)
        else:
            check_no_code(task_spec)
            self._observation_codec = ValueCodec(
                task.observations, "observation", "the environment"
            )
            self._action_codec = ValueCodec(task.actions, "action", client.name)
        self._placeholder_decision = Decision(task.actions.zeros(1))
        self._call_init(Code.agent_init, pack_text(task_spec))

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        step_type = timestep.step_types.item()
        reward = DOUBLE.pack(timestep.rewards.item())
        if step_type == TERMINATED:
            self._call(Code.agent_end, reward)
            return self._placeholder_decision
        observation = self._observation_codec.encode(timestep.observations)
        if step_type == FIRST:
            action = self._call(Code.agent_start, observation)
        else:  # Also at a time limit, as in RL_episode: the agent bootstraps.
            action = self._call(Code.agent_step, reward + observation)
        return Decision(self._action_codec.decode(action))

    @override
    def set_learning(self, learning: bool) -> None:
        if not self._settings.freeze:
            raise UnsupportedError("it cannot switch learning off without -A freeze=learning.")
        verb = "unfreeze" if learning else "freeze"
        self._send_messages(f"{verb} {target}" for target in self._settings.freeze)


class ProgramEnvironment(ProgramSession, Environment):
    """An RL-Glue environment's run."""

    message_code = Code.env_message
    cleanup_code = Code.env_cleanup
    _settings: EnvironmentOptions

    def initialize(self) -> None:
        """Send env_init, and set `task` from its response or from the option `task_spec`."""
        response = self._call_init(Code.env_init)
        override_spec = self._settings.task_spec
        spec_bytes = override_spec.encode() if override_spec else unpack_text(response)
        task_spec = spec_bytes.decode("latin-1")
        task = self._parse_task_spec(task_spec)
        self._observation_codec = ValueCodec(task.observations, "observation", self._client.name)
        self._action_codec = ValueCodec(task.actions, "action", "the agent")
        task_fields = {field.name: getattr(task, field.name) for field in fields(task)}
        task_fields["notes"] = {TASK_SPEC_NOTE: task_spec}
        self.task = _ProgramTask(
            **task_fields,
            observation_codec=self._observation_codec,
            action_codec=self._action_codec,
        )
        self._step_types = np.zeros(1, np.uint8)
        self._rewards = np.zeros(1)

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        if reset[0]:
            self._step_types[0] = FIRST
            self._rewards[0] = 0.0
            observation = self._call(Code.env_start)
        else:
            response = self._call(Code.env_step, self._action_codec.encode(actions))
            terminal_flag, self._rewards[0] = FLAG_AND_REWARD.unpack_from(response)
            self._step_types[0] = _STEP_TYPES.get(terminal_flag, TRUNCATED)
            observation = response[FLAG_AND_REWARD.size :]
        observations = self._observation_codec.decode(observation)
        return Timestep(self._step_types, self._rewards, observations)

    def _parse_task_spec(self, task_spec: str) -> Task:
        try:
            return parse_task_spec(task_spec)
        except TaskSpecError as reason:
            notice = (
                f"cannot parse the task spec of {self._client.name}, because {reason}. An RL-Glue "
                "agent receives it unchanged. For any other agent, pass -E task_spec=TEXT."
            )
            self._client.pool.notify_once(notice, notice)
            return Task(OPAQUE_SPACE, OPAQUE_SPACE)
