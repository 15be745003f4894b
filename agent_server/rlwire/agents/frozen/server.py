"""The server of `rlwire serve`, which implements PolicyService."""

import math
import threading
from typing import Any, override

import numpy as np
from google.protobuf import struct_pb2
from gymnasium import spaces

from rlwire.agents.frozen.agent import FrozenAgent
from rlwire.glue.errors import LimitError, ProtocolError
from rlwire.glue.interfaces import Closeable
from rlwire.glue.limits import MIB
from rlwire.glue.protocol.codec import encode_task
from rlwire.glue.protocol.services import parse
from rlwire.glue.spaces import Space
from rlwire.glue.transport.address import ServerOptions
from rlwire.glue.transport.grpc.server import GrpcServer
from rlwire.v1 import policy_pb2

MAX_BATCH_SIZE = 16_384
MAX_REQUEST_BYTES = 8 * MIB  # A parsed `Value` takes many times its encoded size.
MAX_RESPONSE_VALUES = 1_000_000

_SERVICE_PATH = "/rlwire.v1.PolicyService"


class PolicyServer(Closeable):
    """Serves `agent` from its construction until it is closed.

    Args:
        agent: The policy.
        options: The address and the credentials. `max_sessions` limits the concurrent requests.

    Attributes:
        address: The address that it listens on, with the actual port.
    """

    def __init__(self, agent: FrozenAgent, options: ServerOptions) -> None:
        self._agent = agent
        self._max_requests = options.max_sessions
        self._request_slots = threading.Semaphore(self._max_requests)
        self._transport = GrpcServer(
            {f"{_SERVICE_PATH}/Describe": self._encode_description},
            {},
            options,
            request_handlers={f"{_SERVICE_PATH}/Act": self._serve_act},
            max_request_bytes=MAX_REQUEST_BYTES,
        )
        self.address = self._transport.address

    def drain(self, timeout: float) -> None:
        """Refuse new requests, and wait up to `timeout` seconds for those in progress."""
        self._transport.report_not_serving()
        self._transport.finish_calls(timeout)

    @override
    def close(self) -> None:
        self._transport.close()

    def _encode_description(self) -> bytes:
        agent = self._agent
        return policy_pb2.PolicyServiceDescribeResponse(
            label=agent.origin.label,
            config=agent.config,
            run=agent.run,
            task=encode_task(agent.session.task),
            max_batch_size=MAX_BATCH_SIZE,
        ).SerializeToString()

    def _serve_act(self, data: bytes) -> bytes:
        if not self._request_slots.acquire(blocking=False):
            raise LimitError(
                f"the server is at its limit of --max-requests {self._max_requests}. Retry later."
            )
        try:
            request = parse(policy_pb2.PolicyServiceActRequest, data, "the client")
            return self._compute_response(request).SerializeToString()
        finally:
            self._request_slots.release()

    def _compute_response(self, request: Any) -> policy_pb2.PolicyServiceActResponse:
        agent = self._agent
        if not (input_name := request.WhichOneof("input")):
            raise ProtocolError("the request sets neither observation nor observations.")
        is_batch = input_name == "observations"
        messages = request.observations.values if is_batch else [request.observation]
        if len(messages) > MAX_BATCH_SIZE:
            raise LimitError(
                f"the request has {len(messages):,} observations, but the limit is "
                f"{MAX_BATCH_SIZE:,}."
            )
        observations = [
            _restore_dict_keys(agent.observation_space, _decode_value(message))
            for message in messages
        ]
        masks = None
        if request.HasField("action_mask"):
            mask = list(map(_decode_value, request.action_mask.values))
            masks = mask if is_batch else [mask]
        response = policy_pb2.PolicyServiceActResponse()
        actions = struct_pb2.ListValue()
        actions.extend(_to_plain_value(agent.act_on_batch(observations, masks)))
        if is_batch:
            response.actions.CopyFrom(actions)
        else:
            response.action.CopyFrom(actions.values[0])
        if request.include_values and observations:
            values = agent.get_batch_values(observations)
            if values.size > MAX_RESPONSE_VALUES:
                raise LimitError(
                    f"the response would have {values.size:,} values, but the limit is "
                    f"{MAX_RESPONSE_VALUES:,}. Send fewer observations."
                )
            response.values.extend(_to_plain_value(values if is_batch else values[0]))
        return response


def _decode_value(message: struct_pb2.Value) -> Any:
    match kind := message.WhichOneof("kind"):
        case "list_value":
            return [_decode_value(item) for item in message.list_value.values]
        case "struct_value":
            return {key: _decode_value(item) for key, item in message.struct_value.fields.items()}
        case None | "null_value":
            return None
    return getattr(message, kind)


def _restore_dict_keys(space: Space, value: Any) -> Any:
    """Convert the keys of JSON objects, which are strings, to those of the Dict spaces."""
    if isinstance(space, spaces.Dict) and isinstance(value, dict):
        return {
            key: _restore_dict_keys(subspace, value[str(key)])
            for key, subspace in space.items()
            if str(key) in value
        }
    if isinstance(space, spaces.Tuple) and isinstance(value, list) and len(value) == len(space):
        return list(map(_restore_dict_keys, space, value, strict=True))
    return value


def _to_plain_value(value: Any) -> Any:
    """Return `value` in JSON's types, which have no infinity and no NaN."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _to_plain_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain_value(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
