"""Logged values: their reduction, their names, and their rows in metrics.csv."""

import math

import gymnasium
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rlwire.experiment
from rlwire.glue.errors import LimitError, ProtocolError
from rlwire.glue.metrics import MetricLog, sanitize_metric_name
from support import get_fault_case_spec

REFERENCE_REDUCERS = {"mean": np.mean, "last": lambda values: values[-1], "min": min, "max": max}
LONG_RUN_STEPS = 30_005
SCHEDULED_STEPS = [
    *range(250, 12_500, 250),
    *range(12_500, 25_000, 500),
    *range(25_000, 30_001, 1_000),
]


@given(
    batches=st.lists(st.lists(st.floats(-1e6, 1e6), max_size=6), max_size=4),
    reducer=st.sampled_from([*REFERENCE_REDUCERS]),
)
def test_take_reduces_values_since_previous_take(batches, reducer):
    log = MetricLog()
    for values in batches:
        for value in [*values, math.nan]:
            log("x", value, reducer)
        expected = {"x": REFERENCE_REDUCERS[reducer](values)} if values else {}
        assert log.take() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("loss", [1, None]), "'loss' must be a number or an array"),
        (("loss", 1, "means"), "Did you mean mean"),
    ],
)
def test_invalid_argument_is_rejected(arguments, message):
    with pytest.raises(ProtocolError, match=message):
        MetricLog()(*arguments)


def test_name_count_is_limited():
    log = MetricLog()
    with pytest.raises(LimitError, match="Keep step and episode numbers out"):
        for step in range(300):
            log(f"loss {step}", 1)


@given(st.text() | st.text(min_size=60))
def test_sanitized_name_is_one_safe_csv_cell(text):
    name = sanitize_metric_name(text)
    assert 0 < len(name) <= 64
    assert name[0] not in "=+-@ "
    assert not set(name) & set(',"\r\n;')
    assert sanitize_metric_name(name) == name


def test_names_that_differ_only_in_unsafe_characters_stay_distinct():
    log = MetricLog()
    for value, name in enumerate(["q+", "q*", "q%", "q_"]):
        log(name, value)
    sanitized = {sanitize_metric_name(name): value for name, value in log.take().items()}
    assert sorted(sanitized.values()) == [0, 1, 2, 3]
    assert sanitized["q_"] == 3


def test_long_names_stay_distinct(run):
    agent = get_fault_case_spec("LongMetricNamesAgent")
    env = get_fault_case_spec("OneStepEnv")
    metrics = run(agent, env, runs=1, episodes=2, in_process=True).metrics
    series = {
        name[-len("layers.0.weight") :]: value
        for name, value in metrics[["name", "value"]].tolist()
        if name.startswith("grad_norm/")
    }
    assert series == {f"layers.{index}.weight": index for index in range(4)}


class StepCountingAgent:
    def __init__(self, log):
        self.log = log
        self.step_count = 0

    def start(self, observation):
        return 0

    def step(self, reward, observation):
        self.step_count += 1
        self.log("step", self.step_count)
        self.log("return", 1, "sum")
        return 0

    def end(self, reward):
        self.step(reward, None)

    def set_learning(self, learning):
        pass


class PeriodicSuccessEnv(gymnasium.Env):
    """Episodes have ten steps, and every third one is a success."""

    observation_space = action_space = gymnasium.spaces.Discrete(1)
    step_count = 0

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        self.step_count += 1
        is_success = self.step_count % 30 == 0
        info = {"is_success": is_success, "episode": {"r": np.array([2.5])}, "text": "x"}
        return 0, 0.0, self.step_count % 10 == 0, False, info


@pytest.fixture(scope="module")
def rows_by_name(tmp_path_factory):
    metrics = rlwire.experiment.run(
        f"{__file__}:StepCountingAgent",
        f"{__file__}:PeriodicSuccessEnv",
        runs=1,
        steps=LONG_RUN_STEPS,
        evaluate=3,
        workers=1,
        picture=False,
        out=tmp_path_factory.mktemp("metrics") / "out",
    ).metrics
    return {name: metrics[metrics["name"] == name] for name in set(metrics["name"])}


def test_rows_become_sparser_as_run_grows(rows_by_name):
    assert rows_by_name["step"]["step"].tolist() == [*SCHEDULED_STEPS, LONG_RUN_STEPS]


def test_row_holds_mean_of_its_interval(rows_by_name):
    edges = np.array([0, *SCHEDULED_STEPS, LONG_RUN_STEPS])
    assert rows_by_name["step"]["value"].tolist() == ((edges[:-1] + 1 + edges[1:]) / 2).tolist()


def test_sum_under_reserved_name_is_prefixed_running_total(rows_by_name):
    assert rows_by_name["agent/return"]["value"].tolist() == [*SCHEDULED_STEPS, LONG_RUN_STEPS]


def test_numbers_in_final_info_are_logged(rows_by_name):
    # The budget truncates the last episode, so that one has no final info.
    assert rows_by_name["is_success"]["step"].tolist() == SCHEDULED_STEPS
    assert rows_by_name["is_success"]["value"][:3].tolist() == [8 / 25, 8 / 25, 9 / 25]
    assert set(rows_by_name["episode/r"]["value"]) == {2.5}
    assert "text" not in rows_by_name


def test_evaluation_info_is_logged_with_prefix(rows_by_name):
    rows = rows_by_name["evaluation/is_success"]
    assert rows[["step", "value"]].tolist() == [(LONG_RUN_STEPS, 1 / 3)]
