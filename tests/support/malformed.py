"""Generates malformed sessions, by corrupting one request of a valid session."""

import math
import random
import struct
from collections import Counter
from contextlib import closing

import grpc
import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from gymnasium import spaces

from rlwire.glue.errors import (
    OptionError,
    PeerLostError,
    PeerTimeoutError,
    ProtocolError,
    RlwireError,
)
from rlwire.glue.protocol.codec import encode_task
from rlwire.glue.task import Task
from rlwire.glue.transport.address import Address, ClientOptions
from rlwire.glue.transport.grpc.client import GrpcClient
from rlwire.glue.transport.local.session import LocalChannel
from rlwire.v1.agent_pb2 import AgentServiceSessionRequest as AgentRequest
from rlwire.v1.agent_pb2 import AgentServiceSessionResponse as AgentResponse
from rlwire.v1.environment_pb2 import EnvironmentServiceSessionRequest as EnvironmentRequest
from rlwire.v1.environment_pb2 import EnvironmentServiceSessionResponse as EnvironmentResponse

LANES = np.arange(2, dtype=np.int32).tobytes()
SPACES = [
    spaces.Box(-1, 1, (2,), np.float64),
    spaces.Discrete(5),
    spaces.Dict(a=spaces.MultiBinary(2), b=spaces.Box(0, 9, (1,), np.uint8)),
    spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-np.inf, np.inf, (), np.float32)]),
]
OPTIONAL_ENVIRONMENT_REQUESTS = [
    "frame",
    "model",
    "message",
    "snapshot",
    "restore",
    "set_reset_options",
]
INTEGERS = [0, 1, 2, 3, 7, 255, 2**16, 2**31 - 1, 2**32 - 1, 2**53, 2**63 - 1, 2**64 - 1, -1]
FLOATS = [0, -1, 1e-320, 1e308, -1e308, math.inf, -math.inf, math.nan]
TEXTS = ["", "0", "-1", "1", "7", "1e999", "1e300", "NaN", "[]", "[0]", "[[0, 9]]", "null", "true"]
TEXTS += ["{}", "9" * 30, "[" * 999, "os:system", "\0", "λ", "tabular", "rbf", "tiles", "identity"]


def build_valid_session(role, rng):
    if role == "env":
        steps = [
            {"lanes": LANES, "reset": reset, "actions": [bytes(8)]} for reset in (b"\1\1", b"\0\0")
        ]
        return [
            EnvironmentRequest(open={"seeds": [1, 2], "dynamics_seeds": [3, 4]}),
            *(EnvironmentRequest(step=step) for step in steps),
            EnvironmentRequest(**{rng.choice(OPTIONAL_ENVIRONMENT_REQUESTS): {"lane": 1}}),
        ]
    task = Task(rng.choice(SPACES), rng.choice(SPACES[:2]))
    observations = [part.tobytes() for part in task.observations.zeros(2)]
    step = {"lanes": LANES, "rewards": bytes(16), "observations": observations}
    optional_requests = {
        "values": {"lane": 1, "count": 2, "observations": observations},
        "get_state": {"lane": 1},
        "set_state": {"lane": 1, "state": b'{"format": 1, "identity": {}, "arrays": {}}\n'},
        "set_learning": {},
        "prepare": {"lanes": LANES},
        "take_metrics": {"lanes": LANES},
        "snapshot": {"lane": 1},
        "restore": {"lane": 1, "snapshot": b"{}\n"},
    }
    optional_field = rng.choice(list(optional_requests))
    return [
        AgentRequest(open={"seeds": [1, 2], "task": encode_task(task)}),
        *(AgentRequest(step=step | {"kinds": kinds}) for kinds in (b"\1\1", b"\2\2")),
        AgentRequest(**{optional_field: optional_requests[optional_field]}),
    ]


def corrupt_message(message, rng, option_names):
    """Modify one random field of `message`, at any depth."""
    set_fields = [field for field, _ in message.ListFields()]
    fields = set_fields if set_fields and rng.random() < 0.8 else message.DESCRIPTOR.fields
    if not fields:
        return
    field = rng.choice(fields)
    value = getattr(message, field.name)
    is_map = field.name in ("options", "notes") and field.message_type
    if is_map or (field.name == "seeds" and rng.random() < 0.5):
        for _ in range(rng.randint(1, 2)):
            target = message.options if field.name == "seeds" else value
            target[rng.choice(option_names)] = rng.choice(TEXTS)
    elif hasattr(value, "add"):
        corrupt_message(rng.choice([*value, None]) or value.add(), rng, option_names)
    elif field.message_type:
        value.SetInParent()
        corrupt_message(value, rng, option_names)
    elif hasattr(value, "append"):
        prefix = [*value][: rng.randint(0, len(value))]
        value[:] = [
            *prefix,
            *[sample_invalid_value(field, value[-1] if value else b"", rng)] * rng.randint(0, 2),
        ]
    else:
        setattr(message, field.name, sample_invalid_value(field, value, rng))


def sample_invalid_value(field, original, rng):
    match field.type:
        case FieldDescriptor.TYPE_BYTES:
            same_size = [
                rng.randbytes(len(original)),
                b"\xff" * len(original),
                b"\x7f" * len(original),
            ]
            return rng.choice([b"", original[:-1], original * 2, *same_size])
        case FieldDescriptor.TYPE_STRING:
            return rng.choice(TEXTS)
        case FieldDescriptor.TYPE_DOUBLE:
            return rng.choice(FLOATS)
        case FieldDescriptor.TYPE_BOOL:
            return not original
    return rng.choice(INTEGERS)


def build_malformed_session(role, rng, option_names):
    while True:
        requests = build_valid_session(role, rng)
        target_index = rng.randrange(len(requests))
        mutation_draw = rng.random()
        try:
            if mutation_draw > 0.2:
                corrupt_message(requests[target_index], rng, option_names)
        except ValueError:  # The number does not fit the field.
            continue
        encoded = [request.SerializeToString() for request in requests]
        if mutation_draw < 0.1:
            rng.shuffle(encoded)
        elif mutation_draw <= 0.2:
            data = bytearray(encoded[target_index])
            data[rng.randrange(len(data))] = rng.randrange(256)
            encoded[target_index] = bytes(data)
        return encoded


def send_over_local_channel(client, method, requests, rng):
    """Send `requests`, replacing some with packed two-lane steps of nearly valid size."""
    with LocalChannel(client, method, {}) as channel:
        for index, request in enumerate(requests):
            if index and rng.random() < 0.3:
                size = 2 * rng.choice([9, 17, 22, 29, rng.randrange(40)])
                extras_data = rng.choice([b"", b"", request[2:]])
                arrays = bytes(rng.choice([0, 0, 0, 1, 255]) for _ in range(size))
                count = rng.choice([2, 2, 2, 0, 2**32 - 1])
                request = struct.pack("<BII", 0, count, len(extras_data)) + arrays + extras_data
            channel.send([request])
            channel.receive()


def send_malformed_sessions(role, address, count, seed, local=False):
    """Send `count` malformed sessions, and count their final statuses.

    Raises AssertionError if the server exits or hangs.
    """
    service = "/rlwire.v1." + ("AgentService" if role == "agent" else "EnvironmentService")
    rng = random.Random(seed)
    status_counts = Counter()
    options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
    client = GrpcClient(Address.parse(address), ClientOptions(timeout=120), "the server")
    with grpc.insecure_channel(address, options) as channel, closing(client):
        session = channel.stream_stream(f"{service}/Session")
        response_type = AgentResponse if role == "agent" else EnvironmentResponse
        valid_requests = iter([build_valid_session(role, random.Random(1))[0].SerializeToString()])
        opened = response_type.FromString(list(session(valid_requests))[0]).open  # noqa: RUF015
        option_names = [*sorted(opened.options), "unknown"]
        for _ in range(count):
            requests = build_malformed_session(role, rng, option_names)
            try:
                if local:
                    send_over_local_channel(client, f"{service}/Session", requests, rng)
                else:
                    list(session(iter(requests), timeout=120))
                status_counts["OK"] += 1
            except grpc.RpcError as failure:
                assert failure.code().name not in ("UNAVAILABLE", "DEADLINE_EXCEEDED"), requests
                status_counts[failure.code().name] += 1
            except RlwireError as error:
                assert not isinstance(error, PeerLostError | PeerTimeoutError), requests
                is_invalid_argument = isinstance(error, OptionError | ProtocolError)
                status_counts[
                    "INVALID_ARGUMENT" if is_invalid_argument else type(error).__name__
                ] += 1
    return status_counts
