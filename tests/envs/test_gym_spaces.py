"""Values of every kind of space pass through real servers exactly, in both directions."""

import numpy as np
import pytest
from gymnasium.vector.utils import concatenate, create_empty_array, iterate
from hypothesis import example, given
from hypothesis import strategies as st

from rlwire.experiment import Stepper
from rlwire.glue.errors import LimitError
from rlwire.gym import RemoteEnv, RemoteVectorEnv
from support.space_values import (
    AnySpaceEnv,
    build_space,
    format_exact_value,
    get_component_spec,
    sample_value,
)

DTYPES = ["f8", "f4", "f2", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "?"]
ALL_BOX_DTYPES = ("tuple", [("box", dtype, shape) for dtype in DTYPES for shape in ([], [2, 3])])

shapes = st.lists(st.integers(1, 3), max_size=3)
starts = st.integers(-(2**40), 2**40)
leaf_specs = st.one_of(
    st.tuples(st.just("box"), st.sampled_from(DTYPES), shapes),
    st.tuples(st.just("discrete"), st.integers(1, 2**31 - 1), starts),
    st.tuples(st.just("multi_discrete"), st.sampled_from([[1], [3, 9], [[2, 3], [4, 5]]]), starts),
    st.tuples(st.just("multi_binary"), st.sampled_from([1, 5, [2, 3]])),
    st.tuples(st.just("text"), st.integers(1, 6)),
)


def build_composite_strategy(children):
    dictionaries = st.dictionaries(st.text("zaé ", max_size=2), children, min_size=1, max_size=3)
    return st.one_of(
        st.tuples(st.just("tuple"), st.lists(children, min_size=1, max_size=3)),
        st.tuples(st.just("dict"), dictionaries.map(lambda entries: list(entries.items()))),
    )


space_specs = st.recursive(leaf_specs, build_composite_strategy, max_leaves=6)


@pytest.fixture(scope="module")
def address(shared):
    return shared("env", get_component_spec("AnySpaceEnv"), "--allow=space_spec")


def assert_identical(actual, expected):
    assert format_exact_value(actual) == format_exact_value(expected)


@given(space_specs)
@example(ALL_BOX_DTYPES)
def test_values_are_exact_between_client_and_server(address, space_spec):
    local_env = AnySpaceEnv(space_spec)
    action = sample_value(local_env.action_space, np.random.default_rng(1))
    with RemoteEnv(address, space_spec=space_spec) as env:
        assert env.observation_space == env.action_space == local_env.action_space
        assert_identical(env.reset(seed=7), local_env.reset(seed=7))
        observation, *_ = env.step(action)
        expected_observation, *_ = local_env.step(action)
        assert_identical(observation, expected_observation)
        assert env.message("action") == format_exact_value(action)


@pytest.mark.slow
@given(space_specs)
@example(ALL_BOX_DTYPES)
def test_values_are_exact_between_two_servers(shared, address, space_spec):
    agent = shared("agent", get_component_spec("EchoAgent"))
    with Stepper(agent, address, env_options={"space_spec": space_spec}) as stepper:
        stepper.start()
        observation = stepper.env_message("observation")
        assert stepper.agent_message("") == observation
        stepper.step()
        assert stepper.env_message("action") == observation


@pytest.mark.slow
@given(space_specs)
@example(ALL_BOX_DTYPES)
def test_values_are_exact_in_vector_client(address, space_spec):
    space = build_space(space_spec)
    expected = [AnySpaceEnv(space_spec).reset(seed=7 + lane)[0] for lane in range(3)]
    with RemoteVectorEnv(address, 3, num_sessions=2, space_spec=space_spec) as envs:
        observations, _ = envs.reset(seed=7)
        assert_identical(observations, concatenate(space, expected, create_empty_array(space, 3)))
        assert len(list(iterate(envs.observation_space, observations))) == 3
        envs.step(observations)
        assert envs.message("action") == tuple(map(format_exact_value, expected))


def test_five_mebibyte_value_is_exact(address):
    space_spec = ("box", "u1", [1280, 1024, 4])
    expected, _ = AnySpaceEnv(space_spec).reset(seed=3)
    with RemoteEnv(address, space_spec=space_spec) as env:
        image, _ = env.reset(seed=3)
        assert image.nbytes == 5 * 2**20
        assert np.array_equal(image, expected)
        env.step(image)
        assert env.message("action") == format_exact_value(image)


def test_observation_over_size_limit_is_rejected(address):
    with pytest.raises(LimitError, match="the limit is 32 MiB"):
        RemoteEnv(address, space_spec=("box", "f8", [33, 2**17]))
