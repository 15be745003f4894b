"""Task specs, values and frames."""

import math
import re
import socket
import tracemalloc

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given, settings
from hypothesis import strategies as st
from programs.rlglue.fake_programs import (
    SPEC_PREFIX,
    pack_frame,
    pack_text,
    pack_value,
    unpack_value,
)

from rlwire.glue.errors import LimitError, PeerLostError, ProtocolError
from rlwire.glue.spaces import Layout
from rlwire.glue.task import Task
from rlwire.programs.rlglue.frame_socket import FrameSocket
from rlwire.programs.rlglue.frames import Code
from rlwire.programs.rlglue.task_spec_parser import TaskSpecError, parse_task_spec
from rlwire.programs.rlglue.task_spec_writer import check_no_code, format_task_spec
from rlwire.programs.rlglue.values import ValueCodec

INF = math.inf
CODES = {int(code): code for code in Code}


def create_double_box(*ranges):
    return Box(*np.array(ranges, float).T, dtype=np.float64)


def create_char_box(count):
    return Box(0, 255, (count,), np.uint8)


SPECS = {
    f"{SPEC_PREFIX} .9 OBSERVATIONS  INTS (1 -2 4) ACTIONS INTS ( 0  3 )  "
    "REWARDS (-10. 1.0E-4)  EXTRA ": (Task(Discrete(7, start=-2), Discrete(4), 0.9, -10, 1e-4)),
    f"{SPEC_PREFIX} 0 OBSERVATIONS INTS (2 0 1)(0 7 8)(5 5) DOUBLES (-.25 POSINF)( 2 UNSPEC 3) "
    "CHARCOUNT 6 ACTIONS DOUBLES (NEGINF 2) CHARCOUNT 0 REWARDS (UNSPEC 2) "
    "EXTRAS ACTIONS (are) INTS": Task(
        Dict(
            ints=MultiDiscrete([2, 2, 1], start=[0, 0, 5]),
            doubles=create_double_box((-0.25, INF), (-INF, 3), (-INF, 3)),
            chars=create_char_box(6),
        ),
        create_double_box((-INF, 2)),
        0,
        max_reward=2,
    ),
    "VERSION RL-Glue-3.0 PROBLEMTYPE non-episodic DISCOUNTFACTOR 1 OBSERVATIONS INTS (0 UNSPEC) "
    "ACTIONS INTS (100800 0 1) REWARDS (5 -5)": Task(
        Box(0, 2**63 - 1, (1,), np.int64), MultiDiscrete([2] * 100_800), continuing=True
    ),
    "2:c:3_[f,i,f]_[,inf]_[1,4]_[-inf,.5]:1_[i]_[0,1]:[-3,]:any: text": Task(
        Dict(ints=Discrete(4, start=1), doubles=create_double_box((-INF, INF), (-INF, 0.5))),
        Discrete(2),
        min_reward=-3,
        continuing=True,
    ),
    "2.0:e:1_[f]_[]:1_[f]_[-2,2]": Task(create_double_box((-INF, INF)), create_double_box((-2, 2))),
}


@pytest.mark.parametrize("spec", SPECS)
def test_task_spec_is_parsed(spec):
    assert parse_task_spec(spec) == SPECS[spec]
    check_no_code(spec.encode())


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (" ", "it is empty"),
        ("a maze, of sorts", "is free text"),
        ("VERSION Maze-v2 ACTIONS INTS (0 3)", "'Maze-v2', is private"),
        (f"{SPEC_PREFIX} 1 ACTIONS INTS (0 3)", "describes no observations"),
        (f"{SPEC_PREFIX} 1.5 OBSERVATIONS INTS (0 1) ACTIONS INTS (0 3)", "discount, 1.5"),
        (f"{SPEC_PREFIX} 1 OBSERVATIONS DOUBLES (2 1) ACTIONS INTS (0 3)", "empty range 2 to 1"),
        (f"{SPEC_PREFIX} 1 OBSERVATIONS INTS (.2 .8) ACTIONS INTS (0 3)", "no int in it"),
        (f"{SPEC_PREFIX} 1 OBSERVATIONS INTS (0 2**3) ACTIONS INTS (0 3)", "not a number"),
        (f"{SPEC_PREFIX} 1 OBSERVATIONS DOUBLES (0 nan) ACTIONS INTS (0 3)", "not a number"),
        (f"{SPEC_PREFIX} 1 OBSERVATIONS INTS (0 exit()) ACTIONS INTS (0 3)", "with their ranges"),
        (
            f"{SPEC_PREFIX} 1 OBSERVATIONS INTS (99999999999 0 1) ACTIONS INTS (0 3)",
            "up to 1,000,000",
        ),
        (f"{SPEC_PREFIX} 1 OBSERVATIONS INTS {'(999999 0 1)' * 999}", "more than 1,000,000"),
        ("2:e:2_[f]_[0,1]:1_[i]_[0,1]", "one range each"),
    ],
    ids=lambda text: text[-30:],
)
def test_task_spec_error_gives_reason(spec, reason):
    with pytest.raises(TaskSpecError, match=reason):
        parse_task_spec(spec)


MIXED_SPACE = Tuple(
    [
        Box(np.float32([-0.5, -3e38]), np.float32([2, INF])),
        Discrete(3, start=-1),
        Text(3, charset="aé"),
        MultiBinary([2, 2]),
    ]
)


def test_task_spec_is_written_for_mixed_space():
    task = Task(MIXED_SPACE, create_double_box((0, 1e-5)), 0.25, max_reward=1, continuing=True)
    assert format_task_spec(task) == (
        b"VERSION RL-Glue-3.0 PROBLEMTYPE continuing DISCOUNTFACTOR 0.25 OBSERVATIONS INTS (-1 1) "
        b"(4 0 1) DOUBLES (-0.5 2.0) (NEGINF POSINF) CHARCOUNT 6 ACTIONS DOUBLES (0.0 1e-05) "
        b"REWARDS (UNSPEC 1.0) EXTRA written by rlwire"
    )


def test_value_of_mixed_space_round_trips():
    layout = Layout(MIXED_SPACE)
    codec = ValueCodec(layout, "action", "the agent")
    batch = layout.stack([([0.25, -8], -1, "éa", [[0, 1], [1, 0]])], "the action")
    expected_value = pack_value([-1, 0, 1, 1, 0], [0.25, -8], "éa\0\0\0".encode())
    assert codec.encode(batch) == expected_value
    np.testing.assert_equal(codec.decode(expected_value), batch)


@pytest.mark.parametrize("ints", [[2, 0, 0, 0, 0], [0, 256, 0, 0, 0]])
def test_int_outside_space_is_refused(ints):
    codec = ValueCodec(Layout(MIXED_SPACE), "action", "the agent")
    with pytest.raises(ProtocolError, match=f"the agent sent {max(ints)} in action"):
        codec.decode(pack_value(ints, [0, 0], b"a" * 6))


def test_int_over_32_bits_is_refused():
    codec = ValueCodec(Layout(Box(0, 2**40, (1,), np.int64)), "observation", "the environment")
    with pytest.raises(LimitError, match="32 bits"):
        codec.encode((np.array([[2**31]]),))


def test_space_over_max_count_is_refused():
    with pytest.raises(LimitError, match="at most 1,000,000"):
        format_task_spec(Task(create_char_box(1_000_001), Discrete(2)))


def generate_ranges(numbers):
    return st.lists(st.tuples(numbers, numbers).map(sorted), max_size=4)


@given(
    generate_ranges(st.integers(-(10**9), 10**9)),
    generate_ranges(st.floats(-1e14, 1e14)),
    st.integers(1, 5),
)
def test_written_task_spec_is_strict_and_round_trips(int_ranges, double_ranges, char_count):
    sections = [
        f"{keyword} {''.join(f'( {low!r} {high!r})' for low, high in bounds)}"
        for keyword, bounds in (("INTS", int_ranges), ("DOUBLES", double_ranges))
    ]
    space = f"{' '.join(sections)} CHARCOUNT {char_count}"
    task = parse_task_spec(f"{SPEC_PREFIX} 1 OBSERVATIONS {space} ACTIONS {space}")
    written = format_task_spec(task).decode()
    strict = r"(INTS( \((\d+ )?-?\d+ -?\d+\))+ )?(DOUBLES( \((\d+ )?\S+ \S+\))+ )?CHARCOUNT \d"
    assert re.fullmatch(
        rf"{SPEC_PREFIX} 1.0 OBSERVATIONS {strict} ACTIONS {strict} REWARDS \(\w+ \w+\) EXTRA .*",
        written,
    )
    assert parse_task_spec(written) == task
    arrays = (
        [high for _, high in int_ranges],
        [low for low, _ in double_ranges],
        b"\xff" * char_count,
    )
    codec = ValueCodec(task.actions, "action", "it")
    assert unpack_value(codec.encode(codec.decode_checked(pack_value(*arrays)))) == arrays


TOKENS = ["", "(", ")", " ", "-", "1e999", "2147483648", "0", ".5", "UNSPEC", "POSINF", "NEGINF"]
TOKENS += ["INTS", "ACTIONS", "EXTRA", ":", "_", ",", "[", "]", "\0", "²", "-1e300", "1e300"]


@settings(max_examples=300)
@given(st.sampled_from([spec.replace("100800", "3") for spec in SPECS]), st.data())
@pytest.mark.filterwarnings("error")
def test_corrupted_task_spec_is_parsed_or_refused(spec, data):
    tokens = re.split(r"([\s()\[\],:_])", spec)
    for _ in range(data.draw(st.integers(1, 3))):
        tokens[data.draw(st.integers(0, len(tokens) - 1))] = data.draw(st.sampled_from(TOKENS))
    try:
        task = parse_task_spec("".join(tokens))
    except TaskSpecError as reason:
        assert str(reason).startswith(("it", "a ", "'", "version"))
    else:
        assert 0 <= task.discount <= 1 and task.min_reward <= task.max_reward
        assert (
            parse_task_spec(format_task_spec(task).decode()).actions.lane_bytes
            == task.actions.lane_bytes
        )


def receive_until_error(data):
    """Return the frames in `data`, and the error that follows them."""
    receiver, sender = socket.socketpair()
    frames = []
    with receiver, sender:
        sender.sendall(data)
        sender.shutdown(socket.SHUT_WR)
        frame_socket = FrameSocket(receiver, "the program", 5, print)
        with pytest.raises((ProtocolError, PeerLostError)) as caught:
            while True:
                frames.append(pack_frame(*frame_socket.receive_frame(CODES, "a frame", 5)))
    return frames, caught.value


VALUE_CODES = [
    Code.agent_start,
    Code.agent_step,
    Code.env_start,
    Code.RL_env_step,
    Code.RL_agent_start,
]
TEXT_CODES = [Code.agent_message, Code.env_init, Code.env_message, Code.RL_agent_message]
EMPTY_CODES = [Code.agent_init, Code.agent_end, Code.RL_init, Code.terminate]
VALUES = st.builds(
    pack_value, st.lists(st.integers(-(2**31), 2**31 - 1)), st.lists(st.floats()), st.binary()
)
FRAMES = st.one_of(
    st.builds(pack_frame, st.sampled_from(VALUE_CODES), VALUES),
    st.builds(pack_frame, st.sampled_from(TEXT_CODES), st.binary().map(pack_text)),
    st.builds(pack_frame, st.sampled_from(EMPTY_CODES)),
)


@given(st.lists(FRAMES, max_size=4), FRAMES, st.data())
def test_truncated_frame_is_refused_after_complete_frames(complete_frames, last_frame, data):
    length = data.draw(st.integers(1, len(last_frame) - 1))
    frames, error = receive_until_error(b"".join(complete_frames) + last_frame[:length])
    assert frames == complete_frames
    assert f"disconnected {length} bytes into" in str(error)


@settings(max_examples=200)
@given(FRAMES, st.integers(0, 20), st.binary(min_size=1, max_size=4))
def test_corrupted_frame_is_valid_or_refused_in_bounded_memory(original, offset, corruption):
    data = original[:offset] + corruption + original[offset + len(corruption) :]
    tracemalloc.start()
    frames, _ = receive_until_error(data)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 2**20
    assert data.startswith(b"".join(frames))
    for frame in frames:
        if int.from_bytes(frame[:4]) in VALUE_CODES:
            assert len(pack_value(*unpack_value(frame[8:]))) == len(frame) - 8
