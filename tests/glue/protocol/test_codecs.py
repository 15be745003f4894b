"""The encodings of options, info dicts and steps."""

import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from rlwire.glue.errors import ProtocolError
from rlwire.glue.options import format_option, parse_option
from rlwire.glue.protocol import plain_data
from rlwire.glue.protocol.step_codec import create_environment_codecs
from rlwire.glue.task import Task
from rlwire.glue.transport.channel import join
from rlwire.v1 import environment_pb2

JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda items: st.lists(items, max_size=3) | st.dictionaries(st.text(), items, max_size=3),
    max_leaves=6,
)
NUMPY_VALUES = [np.float32(0.5), np.float64(2), np.True_, np.eye(2, dtype=">i2"), np.ones(0)]
PLAIN_VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(2**63), 2**63)
    | st.floats()
    | st.text()
    | st.binary()
    | st.sampled_from(NUMPY_VALUES),
    lambda items: (
        st.lists(items)
        | st.tuples(items, items)
        | st.dictionaries(st.text() | st.integers(0, 9), items)
    ),
    max_leaves=8,
)


def copy_through_codec(*infos):
    return plain_data.decode_info(plain_data.encode_info(infos), len(infos), "it")


@given(JSON_VALUES)
def test_option_round_trips_as_text(value):
    assert json.dumps(parse_option(format_option(value))) == json.dumps(value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1e-3", 0.001), (".5", 0.5), ("False", False), ("3,5", [3, 5]), ("rest", "rest")],
)
def test_parse_option_accepts_informal_syntax(text, expected):
    assert parse_option(text) == expected


@given(PLAIN_VALUES)
def test_info_keeps_values_and_types(value):
    infos = [{"value": value}, {}]
    assert repr(copy_through_codec(*infos)) == repr(infos)


def test_info_omits_unserializable_entries():
    cycle = []
    cycle.append(cycle)
    info = {"a": 1, "b": print, "c": {"d": np.array([print]), "e": 2}, "f": cycle, "g": 2**70}
    assert copy_through_codec(info) == [{"a": 1, "c": {"e": 2}}]


def test_info_omits_masked_arrays():
    assert copy_through_codec({"a": np.ma.array([1, 2], mask=[0, 1])}) == [{}]


def test_info_converts_numpy_strings():
    assert copy_through_codec({"a": np.str_(""), "b": np.bytes_(b"")}) == [{"a": "", "b": b""}]


@given(st.integers(0, 40), st.integers(0, 255))
def test_corrupted_info_is_decoded_or_rejected(index, byte):
    data = bytearray(plain_data.encode_info([{"a": np.eye(2, dtype="f4"), "b": (1, "x")}]))
    data[index % len(data)] = byte
    try:
        assert len(plain_data.decode_info(bytes(data), 1, "it")) == 1
    except ProtocolError as error:
        assert str(error).startswith("it sent info")


def test_string_array_with_invalid_code_point_is_rejected():
    data = plain_data.encode_info([{"a": np.array(["x"], "<U1")}])
    assert plain_data.decode_info(data, 1, "it")[0]["a"].tolist() == ["x"]
    with pytest.raises(ProtocolError, match="it sent info that cannot be decoded"):
        plain_data.decode_info(data.replace(b"x\0\0\0", b"\xff" * 4), 1, "it")


def test_info_columns_mark_missing_entries_with_nan():
    columns = {"cost": np.array([np.nan, 2.0]).tobytes()}
    assert plain_data.decode_info_columns(columns, 2, "it") == [{}, {"cost": 2.0}]
    assert plain_data.encode_info_columns([{"name": "x"}, {"cost": 2}]) == columns


def test_packed_request_is_ignored_if_observations_are_text():
    """The packed response would contain the addresses of Python objects."""
    discrete = spaces.Discrete(2)
    numeric_codec, _ = create_environment_codecs(Task(discrete, discrete), "it")
    text_codec, _ = create_environment_codecs(Task(spaces.Text(3), discrete), "it")
    zeros = np.zeros(1, np.int32)
    request = join(numeric_codec.pack((zeros, np.ones(1, np.uint8)), (zeros,), {}))
    assert numeric_codec.unpack(request)
    assert text_codec.unpack(request) is None


@given(
    st.lists(st.sampled_from([1, 2, 16, 127, 128, 3_000]), min_size=1, max_size=4), st.booleans()
)
def test_step_encoding_matches_protobuf_and_round_trips(lane_counts, with_info):
    space = spaces.Tuple([spaces.Box(0, 1, (2, 3), np.float16), spaces.Discrete(9)])
    _, codec = create_environment_codecs(Task(space, spaces.Discrete(2)), "it")
    extras = {"info_data": b"x" * 200} if with_info else {}
    for step_index, count in enumerate(2 * sorted(lane_counts)):
        rng = np.random.default_rng(step_index)
        columns = np.full(count, step_index, np.uint8), rng.random(2 * count)[::2]
        batch = rng.random((count, 2, 3)).astype("f2"), rng.integers(9, size=count, dtype="i4")
        kinds, rewards, *observations = (array.tobytes() for array in (*columns, *batch))
        step = {"kinds": kinds, "rewards": rewards, "observations": observations, **extras}
        expected = environment_pb2.EnvironmentServiceSessionResponse(step=step)
        assert join(codec.encode(columns, batch, extras)) == expected.SerializeToString()
        decoded_columns, decoded_batch, _ = codec.decode(expected.step, count)
        np.testing.assert_equal((decoded_columns, decoded_batch), (columns, batch))
    with pytest.raises(ProtocolError, match="bytes of kinds"):
        codec.decode(expected.step, count + 1)
