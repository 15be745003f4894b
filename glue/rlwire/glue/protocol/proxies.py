"""Client proxies for remote sessions. They check array lengths, and `validation` checks values."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, override

import numpy as np

from rlwire.glue.arrays import Batch, Bytes, Floats, Ints
from rlwire.glue.errors import ProtocolError, RlwireError
from rlwire.glue.forwarding import ForwardingAgent, ForwardingEnvironment, ForwardingSession
from rlwire.glue.interfaces import Decision, Footprint, SnapshotSupport, Timestep
from rlwire.glue.protocol import codec, plain_data
from rlwire.glue.protocol.array_codec import (
    FLOAT64,
    UINT8,
    BatchCodec,
    decode_array,
    decode_unsized_array,
)
from rlwire.glue.protocol.dataset_chunks import encode_chunks
from rlwire.glue.protocol.services import AGENT_SERVICE, ENVIRONMENT_SERVICE, Service, parse
from rlwire.glue.protocol.step_codec import (
    Step,
    StepCodec,
    attach_extras,
    create_agent_codecs,
    create_environment_codecs,
    encode_extras,
)
from rlwire.glue.protocol.turn_codec import TurnCodec
from rlwire.glue.task import Model, Task, Transitions, Walks
from rlwire.glue.transport.channel import Channel, Received
from rlwire.glue.turns import Actions, GameCommand, Turn

# The response field that holds each method's result, where that needs no decoding.
_RESULT_FIELDS = {
    "message": "text",
    "snapshot": "snapshot",
    "get_normalization": "statistics",
    "get_state": "state",
}


class _Proxy(ForwardingSession):
    """The constructor sends `open_request` on `channel`. `name` names the server in errors."""

    _service: Service

    def __init__(self, channel: Channel, name: str, open_request: Any) -> None:
        self._channel = channel
        self._name = name
        try:
            response = self._send_request("open", open_request)
            self.options = dict(response.options)
            self.footprint = Footprint(response.lane_bytes, response.step_bytes)
            if response.snapshots in list(SnapshotSupport):  # Ignore a newer server's value.
                self.snapshots = SnapshotSupport(response.snapshots)
            for flag in self._service.session_flags:
                setattr(self, flag, getattr(response, flag))
            request_codec, self._response_codec = self._on_open(response)
            self.transport = channel.transport
            self._uses_packing = self.transport == "local" and request_codec.supports_packing
            self._encode_step = request_codec.pack if self._uses_packing else request_codec.encode
        except BaseException:
            with suppress(RlwireError):
                self.close()
            raise

    @override
    def close(self) -> None:
        self._channel.close()

    @abstractmethod
    def _on_open(self, response: Any) -> tuple[StepCodec, StepCodec]:
        """Read the role's fields of the open response. Return the request and response codecs."""

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        """Return the method's entry of `_RESULT_FIELDS`, or else the whole response."""
        response = self._send_request(method_name, arguments)
        result_field = _RESULT_FIELDS.get(method_name)
        return getattr(response, result_field) if result_field else response

    def _send_request(self, field: str, content: Any) -> Any:
        """Send a request with `field` set, and return the same field of its response."""
        self._channel.send((self._service.request(**{field: content}).SerializeToString(),))
        return self._parse_response(self._channel.receive(), field)

    def _receive_step(self, lane_count: int) -> Step:
        data = self._channel.receive()
        step = self._uses_packing and data and self._response_codec.unpack(data, lane_count)
        return step or self._response_codec.decode(self._parse_response(data, "step"), lane_count)

    def _parse_response(self, data: Received | None, field: str) -> Any:
        if data is None:
            raise ProtocolError(f"{self._name} closed the session without responding to {field}.")
        response = parse(self._service.response, data, self._name)
        if not response.HasField(field):
            actual_field = response.WhichOneof("response") or "an empty message"
            raise ProtocolError(
                f"{self._name} responded to {field} with {actual_field}. Each request gets one "
                "response, with the field of the same name set."
            )
        return getattr(response, field)


class EnvironmentProxy(_Proxy, ForwardingEnvironment):
    """A session of an EnvironmentService."""

    _service = ENVIRONMENT_SERVICE

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        self._channel.send(self._encode_step((lanes, reset), actions, {}))
        return self.finish_step(len(lanes))

    def start_step(self, lanes: Ints, reset: Bytes, actions: Batch) -> None:
        """Send a step request without waiting. Call `finish_step` for its result."""
        self._channel.send(self._encode_step((lanes, reset), actions, {}))

    def finish_step(self, lane_count: int) -> Timestep:
        """Wait for the result of a `start_step` of `lane_count` lanes."""
        (step_types, rewards), observations, extras = self._receive_step(lane_count)
        timestep = Timestep(step_types, rewards, observations)
        if extras is None:
            return timestep
        if extras.info:
            info = plain_data.decode_info_columns(extras.info, lane_count, self._name)
            timestep = timestep._replace(info=info)
        return attach_extras(timestep, extras, self.task, self._name)

    @override
    def step_players(self, command: GameCommand, actions: Actions) -> Sequence[Turn]:
        request = TurnCodec.encode_request(command, actions)
        return self._turn_codec.decode_turns(self._send_request("step_players", request))

    @override
    def set_reset_options(self, lane: int, options: Mapping[str, Any]) -> None:
        self._forward("set_reset_options", lane=lane, options=plain_data.encode_options(options))

    @override
    def frame(self, lane: int) -> Bytes:
        response = self._forward("frame", lane=lane)
        size = response.height * response.width * 3
        pixels = decode_array(response.pixels, UINT8, size, "pixels", self._name)
        return pixels.reshape(response.height, response.width, 3)

    @override
    def model(self, lane: int) -> Model:
        return codec.decode_model(self._forward("model", lane=lane), self.task, self._name)

    @override
    def _on_open(self, response: Any) -> tuple[StepCodec, StepCodec]:
        self.task = codec.decode_task(response.task, self._name)
        self.has_info = not response.no_info
        self._turn_codec = TurnCodec(self.task, self._name)
        return create_environment_codecs(self.task, self._name)


class AgentProxy(_Proxy, ForwardingAgent):
    """A session of an AgentService."""

    _service = AGENT_SERVICE

    def __init__(self, channel: Channel, name: str, open_request: Any, task: Task) -> None:
        self._task = task
        self._has_sent_dataset = False
        super().__init__(channel, name, open_request)

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        columns = lanes, timestep.step_types, timestep.rewards
        extras = encode_extras(timestep, self.wants_info)
        self._channel.send(self._encode_step(columns, timestep.observations, extras))
        _, actions, response = self._receive_step(len(lanes))
        return Decision(actions, () if response is None else response.diverged_lanes[:])

    @override
    def prepare(self, lanes: Ints, model: Model | None, walks: Transitions | None) -> None:
        response = self._forward(
            "prepare",
            lanes=lanes.tobytes(),
            model=codec.encode_model(model) if model else None,
            walks=codec.encode_transitions(walks) if walks else None,
        )
        self.options = dict(response.options) or self.options

    @override
    def learn_offline(self, lane: int, dataset: Transitions) -> bool:
        if not self._has_sent_dataset:
            self._has_sent_dataset = True
            for chunk in encode_chunks(dataset, self._task):
                self._forward("learn_offline", transitions=chunk)
        return bool(self._forward("learn_offline", lane=lane).diverged)

    @override
    def take_metrics(self, lanes: Ints) -> Mapping[str, Floats]:
        return self._request_metrics("take_metrics", lanes)

    @override
    def finish_runs(self, lanes: Ints) -> Mapping[str, Floats]:
        return self._request_metrics("finish_runs", lanes)

    @override
    def values(self, lane: int, observations: Batch) -> Floats:
        count = len(observations[0])
        response = self._forward(
            "values", lane=lane, count=count, observations=BatchCodec.encode(observations)
        )
        values = decode_unsized_array(response.values, FLOAT64, "values", self._name)
        if not len(values) or len(values) % count:
            raise ProtocolError(
                f"{self._name} gave {len(values)} values for {count} observations, expected one "
                "for each observation, or one for each observation and action."
            )
        return np.reshape(values, (count, -1))

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        response = self._forward("set_state", lane=lane, state=state)
        self.options = dict(response.options) or self.options

    @override
    def _on_open(self, response: Any) -> tuple[StepCodec, StepCodec]:
        self.normalization = response.normalization
        if response.HasField("wants_walks"):
            walks = response.wants_walks
            hold = walks.hold if walks.hold > 1 else 1.0
            self.wants_walks = Walks(walks.count, walks.steps, walks.exploring_starts, hold)
        return create_agent_codecs(self._task, self._name)

    def _request_metrics(self, method_name: str, lanes: Ints) -> Mapping[str, Floats]:
        metrics = self._forward(method_name, lanes=lanes.tobytes()).metrics
        return {
            name: decode_array(metrics[name], FLOAT64, len(lanes), f"{name:.80}", self._name)
            for name in sorted(metrics)
        }
