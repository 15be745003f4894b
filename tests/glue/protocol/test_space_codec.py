"""A space is unchanged by encoding, and an invalid encoding is rejected."""

import string
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rlwire.glue.errors import LimitError, OptionError, ProtocolError
from rlwire.glue.protocol.space_codec import decode_space, encode_space
from rlwire.v1 import task_pb2
from support import assert_same_rows

SHAPES = st.lists(st.integers(1, 3), max_size=3).map(tuple)
SIGNED_DTYPES = ["i1", "i2", "i4", "i8"]
INTEGER_DTYPES = st.sampled_from([*SIGNED_DTYPES, "u1", "u2", "u4", "u8"])


@st.composite
def generate_box(draw):
    dtype = np.dtype(draw(INTEGER_DTYPES | st.sampled_from(["f2", "f4", "f8", "?"])))
    shape = draw(SHAPES)
    lows = [0]
    highs = [1]
    if dtype.kind in "if":
        lows += [-100, -np.inf]
        highs += [100, np.inf]
    if dtype.kind == "i":
        lows.append(np.iinfo(dtype).min + 1)
        highs.append(np.iinfo(dtype).max - 1)
    low = draw(st.sampled_from(lows))
    high = draw(st.sampled_from(highs))
    if draw(st.booleans()):  # Give the first element its own bound.
        low = np.full(shape, low, dtype if np.isfinite(low) or dtype.kind == "f" else float)
        low.flat[0] = 1
    return spaces.Box(low, high, shape, dtype)


@st.composite
def generate_multi_discrete(draw):
    shape = draw(SHAPES.filter(bool))
    counts = np.arange(1, np.prod(shape) + 1).reshape(shape)
    return spaces.MultiDiscrete(
        counts, draw(INTEGER_DTYPES), start=counts * draw(st.integers(0, 1))
    )


LEAF_SPACES = st.one_of(
    generate_box(),
    generate_multi_discrete(),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(0, 9), dtype=INTEGER_DTYPES),
    st.builds(spaces.Discrete, st.integers(1, 9), start=st.integers(-9, 0)),
    st.builds(spaces.MultiBinary, st.integers(1, 3) | SHAPES.filter(bool)),
    st.builds(
        spaces.Text,
        st.integers(2, 9),
        min_length=st.integers(0, 2),
        charset=st.text(string.ascii_letters + "λé", min_size=1),
    ),
)
SPACES = st.recursive(
    LEAF_SPACES,
    lambda subspaces: (
        st.lists(subspaces, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.text(max_size=2), subspaces, min_size=1, max_size=3).map(
            lambda items: spaces.Dict(list(items.items()))
        )
        | st.dictionaries(st.integers(-3, 3), subspaces, min_size=1, max_size=3).map(spaces.Dict)
    ),
    max_leaves=4,
)

SAMPLING_COMPONENTS = """
import gymnasium
import numpy as np
from gymnasium import spaces


def create_space():
    unbounded = spaces.Box(-np.inf, np.inf, (2,), np.int64)
    return spaces.Tuple([spaces.Text(5, charset="zyxa"), unbounded, spaces.MultiBinary((3,))])


class Agent:
    shareable = True

    def __init__(self, action_space):
        assert action_space == create_space()
        self.space = action_space
        self.space.seed(0)

    def start(self, observation):
        return self.space.sample()

    def step(self, reward, observation):
        return self.space.sample()

    def end(self, reward):
        pass


class Env(gymnasium.Env):
    shareable = True
    observation_space = spaces.Discrete(1)
    action_space = create_space()

    def reset(self, seed=None, options=None):
        return 0, {}

    def step(self, action):
        text, numbers, flags = action
        return 0, float(sum(map(ord, text)) + (numbers % 1000).sum() + flags.sum()), True, False, {}
"""


@settings(max_examples=150)
@given(SPACES)
@example(spaces.Text(5, charset="zyxa"))
@example(spaces.Box(-np.inf, np.inf, (2,), np.int64))
@example(spaces.MultiBinary((3,)))
def test_decoded_space_is_equal_and_samples_equally(space):
    message = task_pb2.Space.FromString(encode_space(space).SerializeToString())
    decoded = decode_space(message, "observation", "it")
    assert decoded == space
    decoded.seed(1)
    space.seed(1)
    with np.errstate(invalid="ignore"):
        for _ in range(3):
            assert repr(decoded.sample()) == repr(space.sample())


@pytest.mark.slow
def test_sampled_actions_are_equal_on_every_link(run, serve):
    path = Path("sampling.py").absolute()
    path.write_text(SAMPLING_COMPONENTS)
    budget = {"runs": 1, "episodes": 5}
    expected = run(f"{path}:Agent", f"{path}:Env", **budget)
    servers = serve("agent", f"{path}:Agent").address, serve("env", f"{path}:Env").address
    for link in "direct", "relay":
        for transport in "auto", "grpc":
            assert_same_rows(run(*servers, link=link, transport=transport, **budget), expected)


def test_unsupported_dtype_is_rejected():
    with pytest.raises(OptionError, match="has the dtype >f4, expected one of float64"):
        encode_space(spaces.Box(0, 1, (1,), np.dtype(">f4")))


def test_deeply_nested_space_is_rejected():
    space = spaces.Discrete(2)
    for _ in range(17):
        space = spaces.Tuple([space])
    with pytest.raises(LimitError):
        decode_space(encode_space(space), "observation", "it")


@pytest.mark.parametrize(
    "fields",
    [
        {"box": {"shape": [2**31] * 3, "low": [0], "high": [1]}},
        {"multi_binary": {"shape": [2**31, 2**31]}},
        {"tuple": {"parts": [{"discrete": {"count": 2}}] * 1_025}},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_oversized_space_is_rejected_before_allocation(fields):
    with pytest.raises(LimitError):
        decode_space(task_pb2.Space(**fields), "observation", "it")


def test_size_error_reports_total_of_all_leaves():
    leaf = {"box": {"shape": [2**26], "low": [0], "high": [1]}}  # 512 MiB.
    with pytest.raises(LimitError, match=r"76,800 MiB|75(\.0)? GiB"):
        decode_space(task_pb2.Space(tuple={"parts": [leaf] * 150}), "observation", "it")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"discrete": {}},
        {"discrete": {"count": 300, "data_type": "DATA_TYPE_INT8"}},
        {"discrete": {"count": 2, "data_type": "DATA_TYPE_FLOAT32"}},
        {"multi_discrete": {"counts": [300], "data_type": "DATA_TYPE_UINT8"}},
        {"box": {"shape": [3], "low": [0, 0], "high": [1]}},
        {"box": {"low": [2], "high": [1]}},
        {"dict": {"parts": [{"discrete": {"count": 2}}] * 2}},
    ],
    ids=str,
)
def test_invalid_space_is_rejected(fields):
    with pytest.raises(ProtocolError, match="it sent an invalid observation space"):
        decode_space(task_pb2.Space(**fields), "observation", "it")
