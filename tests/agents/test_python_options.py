"""Conversion of option texts to the types that a user's parameters declare."""

import dataclasses
import enum
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import numpy as np
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlwire.experiment
from rlwire.glue.errors import OptionError
from rlwire.glue.options import format_python_option, parse_options, parse_python_option
from rlwire.glue.user_code.constructor import UserConstructor
from support import get_fault_case_spec, run_cli
from support.fault_cases.components import OneStepEnv

TYPED_ENV = get_fault_case_spec("TypedOptionsEnv")
TYPED_OPTIONS = {"bonuses": {1: 5.0}, "traps": [(0, 2)]}


class Color(enum.Enum):
    RED = "red"


@dataclasses.dataclass(frozen=True)
class NetworkConfig:
    sizes: tuple[int, ...] = (64,)
    activation: str = "tanh"


@dataclasses.dataclass(frozen=True)
class LearnerConfig:
    alpha: float = 0.5
    lambda_: float = 0.9
    network: NetworkConfig = NetworkConfig(activation="relu")


class ModelConfig(pydantic.BaseModel):
    alpha: float = 0.5
    sizes: tuple[int, ...] = ()


def convert_option(annotation, text):
    def construct(value):
        return value

    if annotation is not None:
        construct.__annotations__ = {"value": annotation}
    return UserConstructor(construct, "construct").make({"value": text}, {})


@pytest.mark.parametrize(
    ("annotation", "text", "expected"),
    [
        (dict[int, float], "{1: 5.0}", {1: 5.0}),
        (dict[int, float], '{"1": 5}', {1: 5.0}),
        ("list[tuple[int, int]]", "[[0, 2]]", [(0, 2)]),
        ("Optional[set[int]]", "[1, 1]", {1}),
        (dict[tuple[int, int], str], "{(0, 1): 'wall'}", {(0, 1): "wall"}),
        (list[NetworkConfig], '[{"sizes": [2]}]', [NetworkConfig((2,))]),
        (Iterable[int], "[1, 2]", [1, 2]),
        (np.ndarray, "[1, 2]", np.array([1, 2])),
        (Path, "2027", Path("2027")),
        (Color, "red", Color.RED),
        (Literal["1", "2"], "1", "1"),
        (str, "null", None),
        (str, '"null"', "null"),
        (None, "{1: (2, 3)}", {1: (2, 3)}),
        (None, "3,5", [3, 5]),
        ("list[Undefined]", "[(1,)]", [(1,)]),
    ],
)
def test_option_is_converted_to_annotated_type(annotation, text, expected):
    assert repr(convert_option(annotation, text)) == repr(expected)


@pytest.mark.parametrize(
    ("annotation", "text", "message"),
    [
        (dict[int, float], "{1: 'a'}", r"expected dict\[int, float\], so the value\[1\] should be"),
        (Literal["a", "b"], "c", "cannot take value=c: .* should be 'a' or 'b'"),
        (int, "null", "it takes integer values"),
        (LearnerConfig, "3", "expected a dict of the fields of LearnerConfig"),
    ],
)
def test_option_of_wrong_type_is_rejected(annotation, text, message):
    with pytest.raises(OptionError, match=message):
        convert_option(annotation, text)


hashable_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda children: st.tuples(children) | st.tuples(children, children),
    max_leaves=3,
)
python_values = st.recursive(
    hashable_values | st.sets(hashable_values, max_size=2) | st.sampled_from(["{1}", math.inf]),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(hashable_values, children, max_size=2)
    ),
    max_leaves=4,
)


@given(python_values)
def test_python_option_round_trips_through_text(value):
    assert parse_python_option(format_python_option(value)) == value


def construct_with_configs(
    config: LearnerConfig, model: ModelConfig | None = None, extra=None, rate: float = 1.0
):
    return {"config": config, "model": model, "extra": extra}


CONFIG_CONSTRUCTOR = UserConstructor(construct_with_configs, "Agent")


@pytest.mark.parametrize(
    ("options", "parameter", "expected"),
    [
        ({}, "config", LearnerConfig()),
        ({"config.alpha": "0.1", "config.lambda": "0"}, "config", LearnerConfig(0.1, 0)),
        (
            {"config": '{"alpha": 1, "lambda": 1}', "config.alpha": "2"},
            "config",
            LearnerConfig(2, 1),
        ),
        (
            {"config.network.sizes": "8,8"},
            "config",
            LearnerConfig(network=NetworkConfig((8, 8), "relu")),
        ),
        ({"config": format_python_option(LearnerConfig(0.2))}, "config", LearnerConfig(0.2)),
        ({"model.sizes": "[3]"}, "model", ModelConfig(sizes=(3,))),
        ({"extra": '{"a": 1}', "extra.b.c": "2"}, "extra", {"a": 1, "b": {"c": 2}}),
    ],
)
def test_dotted_option_sets_field(options, parameter, expected):
    CONFIG_CONSTRUCTOR.check_required_options(options)
    assert CONFIG_CONSTRUCTOR.make(options, {})[parameter] == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"config.alpa": "1"}, r"Agent's config has no option 'alpa'. Did you mean alpha\?"),
        ({"config.alpha": "high"}, "Agent's config cannot take alpha=high: it takes number"),
        ({"rate.start": "1"}, "rate is not a dataclass or a dict"),
    ],
)
def test_invalid_dotted_option_is_rejected(options, message):
    with pytest.raises(OptionError, match=message):
        CONFIG_CONSTRUCTOR.convert_options(options)


def test_missing_required_field_is_named():
    @dataclasses.dataclass
    class RequiredConfig:
        alpha: float

    def construct(config: RequiredConfig):
        pass

    with pytest.raises(OptionError, match="Agent's config needs the option alpha"):
        UserConstructor(construct, "Agent").check_required_options({})


def test_description_lists_dataclass_fields():
    defaults = {option.name: option.default for option in CONFIG_CONSTRUCTOR.describe_options()}
    assert defaults["config.alpha"] == "0.5"
    assert defaults["config.network.activation"] == "relu"


def test_effective_options_include_dotted_options():
    effective = parse_options(CONFIG_CONSTRUCTOR.get_effective_options({"config.alpha": ".1"}))
    assert effective == {"config.alpha": 0.1, "model": None, "extra": None, "rate": 1.0}


def test_typed_options_pass_through_env_options(run):
    results = run("random", TYPED_ENV, env_options=TYPED_OPTIONS, runs=1, episodes=1)
    assert results.episodes["return"].tolist() == [-95]


def test_unannotated_options_keep_python_types_through_env_options(run):
    class UnannotatedEnv(OneStepEnv):
        def __init__(self, rewards):
            self.reward = rewards[0, 2]

        def compute_reward(self, action):
            return self.reward

    options = {"rewards": {(0, 2): 7}}
    results = run(
        "random", UnannotatedEnv, env_options=options, runs=1, episodes=1, in_process=True
    )
    assert results.episodes["return"].tolist() == [7]


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--spawn"]], ids=["worker", "server"])
def test_typed_options_pass_through_command_line(flags):
    result = run_cli(
        *["run", "--agent=random", f"--env={TYPED_ENV}", "--runs=1", "--episodes=1", "--out=out"],
        *["-E", "bonuses={1: 5.0}", "-E", "traps=[(0, 2)]", "--no-picture", *flags],
    )
    assert result.returncode == 0, result.stderr
    assert rlwire.experiment.load("out").episodes["return"].tolist() == [-95]


@pytest.mark.slow
def test_typed_and_dotted_options_pass_through_study():
    Path("agent.py").write_text(
        "import dataclasses\n"
        "@dataclasses.dataclass\n"
        "class Config:\n"
        "    alpha: float = 0.5\n"
        "class Agent:\n"
        "    def __init__(self, log, config: Config):\n"
        "        log('alpha', config.alpha)\n"
        "    start = step = end = lambda *arguments: 0\n"
    )
    Path("study.toml").write_text(
        "runs = 1\n"
        "episodes = 1\n"
        "[agents.learner]\n"
        "use = 'agent.py:Agent'\n"
        "grid = { 'config.alpha' = [0.1, 0.2] }\n"
        "[environments.typed]\n"
        f"use = '{TYPED_ENV}'\n"
        "options = { bonuses = { 1 = 5.0 }, traps = [[0, 2]] }\n"
    )
    results = rlwire.experiment.run_study("study.toml", picture=False)
    assert results.episodes["return"].tolist() == [-95, -95]
    assert results.metrics["value"][results.metrics["name"] == "alpha"].tolist() == [0.1, 0.2]
