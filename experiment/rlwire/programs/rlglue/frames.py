"""RL-Glue's frames: a code, a length and a payload, all big-endian."""

import enum
import struct
from typing import Literal, NamedTuple

from rlwire.glue import limits

HEADER = struct.Struct(">ii")
COUNTS = struct.Struct(">iii")  # A value's ints, doubles and chars, which follow in that order.
FLAG_AND_REWARD = struct.Struct(">id")  # A step's terminal flag and reward.
INT = struct.Struct(">I")
DOUBLE = struct.Struct(">d")

MAX_COUNT = 1_000_000  # Of each type in a value. RL-Glue's C programs exit if there are more.
MAX_PAYLOAD_BYTES = 15 * limits.MIB  # Enough for the largest such value.
EMPTY_VALUE = COUNTS.pack(0, 0, 0)


class Code(enum.IntEnum):
    """A frame's type, named as in RL-Glue. A program sends one of the first three as its role."""

    experiment = 1
    agent = 2
    environment = 3
    agent_init = 4
    agent_start = 5
    agent_step = 6
    agent_end = 7
    agent_cleanup = 8
    agent_message = 10
    env_init = 11
    env_start = 12
    env_step = 13
    env_cleanup = 14
    env_message = 19
    RL_init = 20
    RL_start = 21
    RL_step = 22
    RL_cleanup = 23
    RL_return = 24
    RL_num_steps = 25
    RL_num_episodes = 26
    RL_episode = 27
    RL_agent_message = 33
    RL_env_message = 34
    terminate = 35
    RL_env_start = 36
    RL_env_step = 37
    RL_agent_start = 38
    RL_agent_step = 39
    RL_agent_end = 40


CLEANUP_CODES = {Code.agent: Code.agent_cleanup, Code.environment: Code.env_cleanup}


class _PayloadFormat(NamedTuple):
    """The payload of a frame from a program: a fixed-size prefix, and then an optional body."""

    prefix_bytes: int = 0
    body: Literal["value", "text"] | None = None


_EMPTY_FORMAT = _PayloadFormat()
_PAYLOAD_FORMATS = {
    Code.agent_start: _PayloadFormat(0, "value"),
    Code.agent_step: _PayloadFormat(0, "value"),
    Code.agent_message: _PayloadFormat(0, "text"),
    Code.env_init: _PayloadFormat(0, "text"),
    Code.env_start: _PayloadFormat(0, "value"),
    Code.env_step: _PayloadFormat(FLAG_AND_REWARD.size, "value"),
    Code.env_message: _PayloadFormat(0, "text"),
    Code.RL_episode: _PayloadFormat(INT.size),
    Code.RL_agent_message: _PayloadFormat(0, "text"),
    Code.RL_env_message: _PayloadFormat(0, "text"),
    Code.RL_env_step: _PayloadFormat(0, "value"),
    Code.RL_agent_start: _PayloadFormat(0, "value"),
    Code.RL_agent_step: _PayloadFormat(DOUBLE.size, "value"),
    Code.RL_agent_end: _PayloadFormat(DOUBLE.size),
}


def find_length_error(code: Code, length: int) -> str:
    """Return why a payload of `length` bytes is invalid for `code`, or "" if it may be valid."""
    prefix_bytes, body = _PAYLOAD_FORMATS.get(code, _EMPTY_FORMAT)
    if body is None:
        return "" if length == prefix_bytes else f"the payload must have {prefix_bytes} bytes"
    if not 0 <= length <= MAX_PAYLOAD_BYTES:
        return f"a payload must have from 0 to {limits.format_mib(MAX_PAYLOAD_BYTES)}"
    return ""


def find_payload_error(code: Code, payload: bytes) -> str:
    """Return why `payload` is invalid for `code`, or "" if it is valid."""
    prefix_bytes, body = _PAYLOAD_FORMATS.get(code, _EMPTY_FORMAT)
    if body == "value":
        return find_value_error(payload, prefix_bytes)
    # The Arcade Learning Environment sends an empty text without its length.
    if body == "text" and payload and payload != pack_text(unpack_text(payload)):
        return "its text's length does not match (Java miscounts text that is not ASCII)"
    return ""


def find_value_error(payload: bytes, offset: int = 0) -> str:
    """Return why the value at `offset` in `payload` is invalid, or "" if it is valid."""
    if len(payload) < offset + COUNTS.size:
        return f"the payload must have at least {offset + COUNTS.size} bytes"
    int_count, double_count, char_count = COUNTS.unpack_from(payload, offset)
    expected_size = offset + COUNTS.size + 4 * int_count + 8 * double_count + char_count
    if expected_size != len(payload) or (int_count | double_count | char_count) < 0:
        return f"it declares {format_counts(payload[offset:])}"
    return ""


def format_counts(value: bytes) -> str:
    """Describe the three counts at the start of `value`."""
    return "{:,} ints, {:,} doubles and {:,} chars".format(*COUNTS.unpack_from(value))


def pack_text(text: bytes) -> bytes:
    """Prefix `text` with its length."""
    return INT.pack(len(text)) + text


def unpack_text(payload: bytes) -> bytes:
    """Return the text that follows the length prefix."""
    return payload[INT.size :]
