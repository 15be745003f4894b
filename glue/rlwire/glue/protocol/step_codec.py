"""Encodes the four step messages. Each has per-lane columns, a batch and optional extra fields.

Over gRPC, a step is a protobuf message. Over the local channel it is packed: a header, the
concatenated arrays, and the extra fields as a protobuf message. The arrays are sorted by descending
item size, so that all are aligned and one copy decodes them.
"""

import functools
import struct
from collections.abc import Mapping
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from rlwire.glue.arrays import Batch
from rlwire.glue.errors import ProtocolError
from rlwire.glue.interfaces import Timestep
from rlwire.glue.protocol import plain_data
from rlwire.glue.protocol.array_codec import FLOAT64, INT32, UINT8, BatchCodec, decode_array
from rlwire.glue.protocol.services import parse
from rlwire.glue.task import Task
from rlwire.glue.transport.channel import Parts, Received
from rlwire.v1 import agent_pb2, environment_pb2

Extras = Mapping[str, Any]  # The remaining fields of a step message, by name.
# The columns, the batch and the extra fields: `Extras` to encode, or a decoded message or None.
Step = tuple[Batch, Batch, Any]

# A zero byte, which starts no protobuf message, the lane count, and the size of the extra fields.
_PACKED_HEADER = struct.Struct("<BII")
_STEP_FIELD_NUMBER = 2  # The same in all four session messages.
_get_nbytes = attrgetter("nbytes")
_COLUMN_DTYPES: dict[str, np.dtype[Any]] = {
    "lanes": INT32,
    "reset": UINT8,
    "kinds": UINT8,
    "rewards": FLOAT64,
}


class StepCodec:
    """Encodes and decodes a session's step requests, or its step responses.

    Decoding may overwrite the arrays that it returned for the previous step.

    Attributes:
        supports_packing: Whether the task's steps have a packed form.
    """

    def __init__(
        self, message_type: Any, column_names: list[str], label: str, task: Task, sender: str
    ) -> None:
        """Compute the layout of the messages.

        Args:
            message_type: The protobuf class of the step message.
            column_names: The fields that have one number for each lane.
            label: The batch's content: "action" or "observation".
            task: Provides the spaces.
            sender: Names the peer in a decoding error.
        """
        layout = task.actions if label == "action" else task.observations
        self._message_type = message_type
        self._column_names = column_names
        self._sender = sender
        self._batch_field = f"{label}s"
        self._batch_codec = BatchCodec(layout, label, sender)
        field_names = column_names + [self._batch_field] * len(layout.leaves)
        fields = message_type.DESCRIPTOR.fields_by_name
        self._field_numbers = tuple(fields[name].number for name in field_names)
        self._decoded_sizes: tuple[int, ...] = ()  # The lane count and field sizes last decoded.

        # Text has no fixed size and booleans must be normalized, so neither is packed. A response
        # has the same form as its request, so both spaces must qualify.
        leaves = *task.observations.leaves, *task.actions.leaves
        self.supports_packing = all(leaf.dtype.kind not in "Ob" for leaf in leaves)
        column_dtypes = [_COLUMN_DTYPES[name] for name in column_names]
        self._dtypes = column_dtypes + [leaf.dtype for leaf in layout.leaves]
        self._shapes = [() for _ in column_names] + [leaf.shape for leaf in layout.leaves]
        self._lane_bytes = layout.lane_bytes + sum(dtype.itemsize for dtype in column_dtypes)
        self._packed_order = sorted(
            range(len(self._dtypes)), key=lambda index: -self._dtypes[index].itemsize
        )
        self._reorder_parts = itemgetter(0, *(1 + index for index in self._packed_order))
        self._unpacked_lane_count = -1

    def encode(self, columns: Batch, batch: Batch, extras: Extras) -> Parts:
        """Return a protobuf session message. Protobuf's encoder would copy each array 4 times."""
        if not self.supports_packing:  # Convert text to bytes.
            batch = tuple(np.frombuffer(data, UINT8) for data in BatchCodec.encode(batch))
        arrays = *columns, *batch
        extras_data = self._message_type(**extras).SerializeToString() if extras else b""
        # A prefix and an array for each field, followed by the extra fields.
        parts: list[Any] = [extras_data] * (2 * len(arrays) + 1)
        parts[:-1:2] = _encode_field_prefixes(
            self._field_numbers, tuple(map(_get_nbytes, arrays)), len(extras_data)
        )
        parts[1::2] = arrays
        return parts

    def decode(self, message: Any, lane_count: int | None = None) -> Step:
        """Decode a protobuf step message. For a request, `lane_count` comes from its `lanes`."""
        if lane_count is None:
            lane_count = len(message.lanes) // INT32.itemsize
        fields = [getattr(message, name) for name in self._column_names]
        fields += getattr(message, self._batch_field)
        sizes = (lane_count, *map(len, fields))
        if sizes != self._decoded_sizes or not self.supports_packing:
            self._decode_into_new_arrays(fields, lane_count)
            self._decoded_sizes = sizes
        else:  # These sizes have been validated, so reuse the previous step's arrays.
            for view, field in zip(self._decoded_views, fields, strict=True):
                view[:] = field
        return self._decoded_columns, self._decoded_batch, message

    def pack(self, columns: Batch, batch: Batch, extras: Extras) -> Parts:
        """Return a packed message."""
        extras_data = self._message_type(**extras).SerializeToString() if extras else b""
        header = _PACKED_HEADER.pack(0, len(batch[0]), len(extras_data))
        parts: tuple[Any, ...] = self._reorder_parts((header, *columns, *batch))
        return (*parts, extras_data) if extras_data else parts

    def unpack(self, data: Received, expected_lane_count: int | None = None) -> Step | None:
        """Decode a packed message. Return None if `data` is not one."""
        if len(data) < _PACKED_HEADER.size:
            return None
        marker, lane_count, extras_bytes = _PACKED_HEADER.unpack_from(data)
        if marker or not self.supports_packing:
            return None
        end = _PACKED_HEADER.size + lane_count * self._lane_bytes
        if len(data) != end + extras_bytes or expected_lane_count not in (None, lane_count):
            lane_count = expected_lane_count or lane_count
            array_bytes = len(data) - extras_bytes - _PACKED_HEADER.size
            raise ProtocolError(
                f"{self._sender} sent {array_bytes:,} bytes of arrays, expected "
                f"{lane_count * self._lane_bytes:,} for a step of {lane_count:,} lanes."
            )
        if lane_count != self._unpacked_lane_count:
            self._allocate_unpacked_step(lane_count)
        self._unpacked_buffer[:] = data[_PACKED_HEADER.size : end]
        if extras_bytes:
            columns, batch, _ = self._unpacked_step
            return columns, batch, parse(self._message_type, data[end:], self._sender)
        return self._unpacked_step

    def _decode_into_new_arrays(self, fields: list[bytes], lane_count: int) -> None:
        columns = tuple(
            decode_array(field, _COLUMN_DTYPES[name], lane_count, name, self._sender)
            for name, field in zip(self._column_names, fields, strict=False)
        )
        batch = self._batch_codec.decode(fields[len(columns) :], lane_count)
        self._decoded_columns = columns
        self._decoded_batch = batch
        if self.supports_packing:
            self._decoded_views = [array.ravel().view(UINT8).data for array in (*columns, *batch)]

    def _allocate_unpacked_step(self, lane_count: int) -> None:
        buffer = np.empty(lane_count * self._lane_bytes, np.uint8)
        arrays: list[Any] = [None] * len(self._dtypes)
        offset = 0
        for index in self._packed_order:
            shape = (lane_count, *self._shapes[index])
            arrays[index] = np.ndarray(shape, self._dtypes[index], buffer, offset)
            offset += arrays[index].nbytes
        column_count = len(self._column_names)
        self._unpacked_lane_count = lane_count
        self._unpacked_buffer = buffer.data
        self._unpacked_step: Step = tuple(arrays[:column_count]), tuple(arrays[column_count:]), None


@functools.lru_cache(maxsize=1_024)
def _encode_field_prefixes(
    field_numbers: tuple[int, ...], sizes: tuple[int, ...], extras_bytes: int
) -> list[bytes]:
    """Return each array's prefix. The first also starts the session message's `step` field."""
    prefixes = list(map(_encode_field_prefix, field_numbers, sizes, strict=True))
    step_bytes = sum(map(len, prefixes)) + sum(sizes) + extras_bytes
    return [_encode_field_prefix(_STEP_FIELD_NUMBER, step_bytes) + prefixes[0], *prefixes[1:]]


def _encode_field_prefix(field_number: int, size: int) -> bytes:
    """Return the tag of a length-delimited field numbered below 16, and `size` as a varint."""
    groups = [size >> shift & 0x7F for shift in range(0, size.bit_length() or 1, 7)]
    return bytes([field_number << 3 | 2, *(group | 0x80 for group in groups[:-1]), groups[-1]])


def create_environment_codecs(task: Task, sender: str) -> tuple[StepCodec, StepCodec]:
    """Return the codecs of an environment's step requests and step responses."""
    request_type = environment_pb2.EnvironmentStepRequest
    response_type = environment_pb2.EnvironmentStepResponse
    return (
        StepCodec(request_type, ["lanes", "reset"], "action", task, sender),
        StepCodec(response_type, ["kinds", "rewards"], "observation", task, sender),
    )


def create_agent_codecs(task: Task, sender: str) -> tuple[StepCodec, StepCodec]:
    """Return the codecs of an agent's step requests and step responses."""
    request_type = agent_pb2.AgentStepRequest
    response_type = agent_pb2.AgentStepResponse
    return (
        StepCodec(request_type, ["lanes", "kinds", "rewards"], "observation", task, sender),
        StepCodec(response_type, [], "action", task, sender),
    )


def encode_extras(timestep: Timestep, with_info: bool) -> dict[str, Any]:
    """Return the message fields for the masks of `timestep` and, if `with_info`, its info."""
    extras = {}
    if with_info and any(timestep.info):
        extras["info_data"] = plain_data.encode_info(timestep.info)
    if timestep.masks is not None:
        extras["masks"] = timestep.masks.tobytes()
    return extras


def attach_extras(
    timestep: Timestep, message: Any, task: Task, sender: str, with_info: bool = True
) -> Timestep:
    """Return `timestep` with the masks of a step `message` and, if `with_info`, its info."""
    lane_count = len(timestep.step_types)
    if with_info and (data := message.info_data):
        timestep = timestep._replace(info=plain_data.decode_info(data, lane_count, sender))
    if data := message.masks:
        action_count = int(space.n) if isinstance(space := task.action_space, Discrete) else 0
        masks = decode_array(data, UINT8, lane_count * action_count, "action masks", sender)
        timestep = timestep._replace(masks=masks.reshape(lane_count, action_count))
    return timestep
