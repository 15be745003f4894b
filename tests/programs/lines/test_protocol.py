"""The requests and responses of the line protocol, and the errors for invalid responses."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from programs.commands import get_pipe_spec, open_factory, open_pool

from rlwire.glue.errors import LimitError, OptionError, PeerTimeoutError, RlwireError
from rlwire.glue.interfaces import ALSO_TRUNCATED, Timestep
from rlwire.glue.options import parse_options
from rlwire.glue.spaces import Layout
from rlwire.glue.task import FIRST, TERMINATED, TRUNCATED, Task
from rlwire.glue.transport.address import ClientOptions
from rlwire.glue.validation.sessions import open_agent, open_environment
from rlwire.programs.lines.client import LineClient, encode_json
from rlwire.programs.lines.values import read_space, read_value, write_space, write_value

LANES = np.zeros(1, np.int32)
OPEN_RESPONSE = '{"observations": {"low": [0, 0], "high": [1, 1]}, "actions": 2}\n'
RESET_RESPONSE = '{"observation": [0, 0]}\n'
DISCRETE_TASK = Task(spaces.Discrete(2), spaces.Discrete(2))


@pytest.fixture
def create_scripted_factory(resources):
    """create_scripted_factory(role, text, ...) is a factory whose program writes these texts."""

    def create_factory(role, *responses, timeout=60):
        Path("script.json").write_text(json.dumps(responses))
        factory = open_factory(role, get_pipe_spec("script"), timeout=timeout, wait=60)
        return resources.enter_context(factory)

    return create_factory


@pytest.fixture
def open_scripted_environment(create_scripted_factory, resources):
    def open_session(*responses, options=None, seed=0, timeout=60):
        factory = create_scripted_factory("environment", *responses, timeout=timeout)
        return resources.enter_context(open_environment(factory, options or {}, [seed], [5]))

    return open_session


@pytest.fixture
def open_scripted_agent(create_scripted_factory, resources):
    def open_session(*responses, task=DISCRETE_TASK, options=None, seed=0):
        factory = create_scripted_factory("agent", *responses)
        return resources.enter_context(open_agent(factory, options or {}, [seed], task))

    return open_session


def read_logged_requests():
    return list(map(json.loads, Path("requests.log").read_text().splitlines()))


def step_environment(environment, action=None):
    """Reset if `action` is None."""
    reset = np.array([action is None], np.uint8)
    return environment.step(LANES, reset, (np.array([action or 0], np.int32),))


def create_timestep(step_type, reward, *leaves):
    return Timestep(np.array([step_type], np.uint8), np.array([reward], float), leaves)


def test_environment_accepts_boxed_values_as_r_writes_them(open_scripted_environment):
    environment = open_scripted_environment(
        '\ufeff\r\n{"observations":{"low":["-Inf"],"high":[1]},"actions":{"count":[2],"start":[1]},'
        '"options":{"g":[9.8]},"discount":[0.5],"capabilities":"message"}\r\n',
        '{"observation":0.5,"info":[]}\n',
        '{"observation":[0.25],"reward":[-1],"terminated":[false],"truncated":1}\n',
        '{"observation":0.5}\n',
        '{"observation":1,"reward":2,"terminated":1,"truncated":true,"info":{"x":[3]}}\n',
        options={"g": "9.8"},
        seed=2**31 + 7,
    )
    assert environment.task == Task(
        spaces.Box(-np.inf, 1, (1,), np.float64), spaces.Discrete(2, start=1), 0.5
    )
    assert environment.options == {"g": "9.8"}
    steps = []
    for action in None, 1, None, 0:
        timestep = step_environment(environment, action)
        (observation,) = timestep.observations
        steps.append((timestep.step_types.item(), timestep.rewards.item(), observation.item()))
    assert steps == [(FIRST, 0, 0.5), (TRUNCATED, -1, 0.25), (FIRST, 0, 0.5), (TERMINATED, 2, 1)]
    assert list(timestep.info) == [{"x": 3, ALSO_TRUNCATED: True}]
    assert read_logged_requests() == [
        {"open": {"seed": 7, "options": {"g": 9.8}, "dynamics_seed": 5}},
        {"reset": True},
        {"action": 2},
        {"reset": True},
        {"action": 1},
    ]


def test_agent_requests_use_zero_based_spaces(open_scripted_agent):
    subspaces = {"mode": spaces.Discrete(2, start=5), "position": spaces.Box(0, np.inf, (1,))}
    task = Task(spaces.Dict(subspaces), spaces.Discrete(3, start=-1), 0.9)
    responses = "[]\n", '{"action":2,"log":{"a":1}}\n', '{"log":{"a":2}}\n'
    agent = open_scripted_agent(*responses, task=task, seed=3)
    leaves = np.array([1], np.int32), np.array([[0.5]], np.float32)
    first = create_timestep(FIRST, 0, *leaves)._replace(masks=np.array([[0, 1, 1]], np.uint8))
    assert agent.step(LANES, first).actions[0].tolist() == [2]
    agent.step(LANES, create_timestep(TERMINATED, -1, *leaves))
    assert agent.take_metrics(LANES)["a"].tolist() == [1.5]
    box = {"low": [0], "high": [None], "shape": [1], "dtype": "float32"}
    space = {"dict": {"mode": 2, "position": box}}
    observation = {"mode": 1, "position": [0.5]}
    assert read_logged_requests() == [
        {"open": {"seed": 3, "options": {}, "observations": space, "actions": 3, "discount": 0.9}},
        {"first": True, "observation": observation, "action_mask": [0, 1, 1]},
        {"observation": observation, "reward": -1, "terminated": True, "truncated": False},
    ]


@pytest.mark.parametrize(
    "response",
    ['{"diverged":true}', '{"action":[0,null]}', '{"action":["NaN",0]}', '{"action":[NaN,0]}'],
)
def test_agent_reports_divergence(open_scripted_agent, response):
    task = Task(spaces.Discrete(2), spaces.Box(-1, 1, (2,)))
    agent = open_scripted_agent("{}\n", response + "\n", task=task)
    assert list(agent.step(LANES, create_timestep(FIRST, 0, LANES)).diverged) == [0]


def test_misspelled_key_is_not_read_as_divergence(open_scripted_agent):
    agent = open_scripted_agent("{}\n", '{"action":null,"acton":1}\n')
    with pytest.raises(RlwireError, match="Did you mean action"):
        agent.step(LANES, create_timestep(FIRST, 0, LANES))


@pytest.mark.parametrize(
    ("response", "expected"), [("{}\n", False), ('{"ignores_step_budget": true}\n', True)]
)
def test_agent_depends_on_step_budget_by_default(open_scripted_agent, response, expected):
    assert open_scripted_agent(response).ignores_step_budget == expected


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        ("loading\x1b...\n", r"`loading\x1b...`, but that is not JSON"),
        ("[1] 0.5\n{}\n", "the rest to standard error"),
        ("0.5\n", "a response must be a JSON object"),
        ('{"observation": [0, 0], "reward": 1}\ndone\n', "each request gets one line"),
        ("[" * 10_000 + "\n", "is not JSON"),
        ('{"observation": [0, 0, 0], "reward": 1}\n', "its shape is (3,), not (2,)"),
        ('{"observation": [0, null], "reward": 1}\n', "not made of numbers"),
        ('{"observation": [0, NaN], "reward": 1}\n', "must be a finite number"),
        ('{"observation": [0, 0]}\n', '"reward" must be a number'),
        ('{"observation": [0, 0], "reward": 1' + "0" * 400 + "}\n", "too large"),
        ('{"reward": 1}\n', 'it needs the key "observation"'),
        ('{"observation": [0, 0], "reward": 1, "terminal": true}\n', "Did you mean terminated?"),
        ('{"observation": [0, 0], "reward": 1, "terminated": "no"}\n', "must be true or false"),
        ('{"observation": [0, 0], "reward": 1, "info": 3}\n', '"info" must be an object'),
        ('{"error": "the arm is stuck"}\n', "reported an error: the arm is stuck"),
        (3, '3 before it responded to `{"action":1}`. Its standard error ends: scripted failure'),
        (0, "It must respond to every line until its input ends"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_step_response_is_explained(open_scripted_environment, response, expected_message):
    environment = open_scripted_environment(OPEN_RESPONSE, RESET_RESPONSE, response)
    step_environment(environment)
    with pytest.raises(RlwireError, match="the environment pipe:") as caught:
        step_environment(environment, 1)
    assert expected_message in str(caught.value)


@pytest.mark.parametrize(
    ("overrides", "expected_message"),
    [
        ({"actions": None}, 'it needs the key "actions"'),
        ({"actions": 0}, '"count" must be an integer from 1'),
        ({"actions": ["left", "right"]}, "a space is a count of choices"),
        ({"actions": {"low": [0, 0], "high": [1, 1, 1]}}, "one number, or the shape [3]"),
        ({"actions": {"low": 2, "high": 1}}, 'at most its "high"'),
        ({"actions": {"min": 0}}, 'the key "min" is unknown'),
        ({"actions": {"low": 0, "shape": [10**9] * 3}}, "the limit is 32 MiB"),
        ({"observations": {"low": 0, "shape": [100_000] * 2}}, "76,294 MiB"),
        ({"actions": {"tuple": []}}, "is empty"),
        ({"discount": 99}, 'in "discount", input should be less than or equal to 1'),
        ({"capabilities": ["learning"]}, "'frame' or 'reset_options'"),
        ({"action_names": ["left"]}, '"action_names" needs 2 names, not 1'),
        ({"observation": 2}, "Did you mean observations?"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_task_is_explained(open_scripted_environment, overrides, expected_message):
    response = json.dumps({"observations": 3, "actions": 2} | overrides) + "\n"
    with pytest.raises(RlwireError) as caught:
        open_scripted_environment(response)
    assert expected_message in str(caught.value)


@pytest.mark.parametrize(
    ("response", "hint"),
    [("{}\n", 'lists none under "options"'), ('{"options": {"alpha": 1}}\n', "Did you mean alpha")],
)
def test_unreported_option_is_refused(open_scripted_agent, response, hint):
    with pytest.raises(OptionError, match=f"no option 'alpah'.*{hint}"):
        open_scripted_agent(response, options={"alpah": "1"})


def test_singleton_list_option_keeps_type(open_scripted_agent):
    agent = open_scripted_agent('{"options": {"layers": [64]}}\n', options={"layers": "[64]"})
    assert parse_options(agent.options) == {"layers": [64]}


@pytest.mark.parametrize("text", ["Infinity", "[1, NaN]"])
def test_non_finite_option_is_refused(open_scripted_agent, text):
    with pytest.raises(OptionError, match=r"cannot take limit=.*JSON has no infinity or NaN"):
        open_scripted_agent('{"options": {"limit": null}}\n', options={"limit": text})


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (RESET_RESPONSE + "unflushed", "arrived only after its input was closed"),
        (RESET_RESPONSE.strip(), "with no newline"),
        ("", "increase --timeout"),
    ],
)
def test_timeout_error_names_cause(open_scripted_environment, response, cause):
    environment = open_scripted_environment(OPEN_RESPONSE, response, timeout=0.5)
    with pytest.raises(PeerTimeoutError, match=rf"within 0\.5 s.*{cause}") as caught:
        step_environment(environment)
    assert "flush the output" in str(caught.value)


def test_timeout_excludes_program_startup():
    spec = "pipe:sh -c 'read line; sleep 0.3; echo {}; cat'"
    options = ClientOptions(timeout=0.05, wait=60)
    with open_pool("agent", spec) as pool, LineClient(pool, options) as client:
        assert client.send_request({"open": {}}) == {}


@pytest.mark.slow
def test_timeout_excludes_time_while_rlwire_is_suspended():
    """As after Ctrl-Z. The program responds only after the timer has had time to wake."""
    commands = "read line; kill -STOP $PPID; sleep 3; kill -CONT $PPID; sleep 0.1; echo {}; cat"
    script = f"""if True:
        from rlwire.programs.factories import ClientOptions, ProgramSpec, create_pool
        from rlwire.programs.lines.client import LineClient

        options = ClientOptions(2.9, wait=0)
        with create_pool(ProgramSpec.parse("agent", "pipe:sh -c '{commands}'"), options) as pool:
            print(LineClient(pool, options).send_request({{}}))
    """
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "{}\n", result.stderr


def test_line_over_limit_is_refused(open_scripted_environment, monkeypatch):
    monkeypatch.setattr("rlwire.programs.lines.client.MAX_LINE_BYTES", 2**20)
    with pytest.raises(LimitError, match="longer than the limit of 1 MiB"):
        open_scripted_environment("x" * 2**21)


def test_program_that_exits_between_runs_is_replaced(create_scripted_factory):
    factory = create_scripted_factory("environment", OPEN_RESPONSE, RESET_RESPONSE, 0)
    for _ in range(2):
        with factory.open({}, [0], [0]) as environment:
            assert step_environment(environment).step_types.item() == FIRST


def test_text_space_keeps_character_order():
    space = spaces.Text(3, min_length=0, charset="zyxa")
    received_space = read_space(json.loads(encode_json(write_space(space))))
    assert received_space.character_list == space.character_list


_SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple)
_DTYPES = st.sampled_from(["float32", "float64", "uint8"])
_SPACES = st.recursive(
    st.integers(1, 9).map(spaces.Discrete)
    | st.lists(st.integers(1, 9), min_size=2, max_size=3).map(spaces.MultiDiscrete)
    | st.builds(spaces.Box, st.just(0), st.just(9), _SHAPES, _DTYPES)
    | _SHAPES.map(lambda shape: spaces.Box(-np.inf, np.inf, shape))
    | st.just(spaces.Text(5, min_length=0, charset='a"\né')),
    lambda subspaces: (
        st.lists(subspaces, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), subspaces, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)


@given(_SPACES)
def test_space_round_trips_through_json(space):
    assert read_space(json.loads(encode_json(write_space(space)))) == space


@given(_SPACES, st.integers(0, 99))
def test_value_round_trips_through_one_line(space, seed):
    space.seed(seed)
    layout = Layout(space)
    batch = layout.stack([space.sample()], "the value")
    line = encode_json(write_value(layout, batch))
    assert b"\n" not in line
    np.testing.assert_equal(read_value(layout, json.loads(line), "the value"), batch)
