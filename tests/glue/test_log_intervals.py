"""`--log-every`, and arrays as logged values."""

import numpy as np
import pytest

from rlwire.glue.errors import LimitError, OptionError
from rlwire.glue.metrics import MetricLog
from support import run_cli
from support.plans import execute_run, get_metric


class StepCounter:
    def __init__(self, log):
        self.log = log
        self.step_count = 0

    def start(self, observation):
        return 0

    def step(self, reward, observation):
        self.step_count += 1
        self.log("count", self.step_count)
        return 0

    def end(self, reward):
        pass


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ({"log_steps": 4}, [(4, 2.5), (8, 6.5), (10, 9.5)]),
        ({"log_episodes": True}, [(3, 2), (6, 5), (9, 8), (10, 10)]),
    ],
)
def test_each_row_is_the_mean_over_its_interval(interval, expected):
    events = execute_run(StepCounter, "mountain-car", steps=10, max_steps=3, **interval)
    assert get_metric(events, "count") == expected


@pytest.mark.parametrize(("value", "expected_steps"), [("episode", {5, 10}), (4, {4, 8, 10})])
def test_flag_sets_the_steps_of_the_rows(value, expected_steps):
    command = "run --agent sarsa --env mountain-car --runs 2 --episodes 2 --max-steps 5 --out out"
    run_cli(*command.split(), "--no-picture", "--log-every", value)
    steps = np.loadtxt("out/metrics.csv", int, delimiter=",", skiprows=1, usecols=2)
    assert set(steps.tolist()) == expected_steps


@pytest.mark.parametrize("value", [0, "episodes", True])
def test_invalid_interval_is_refused(run, value):
    with pytest.raises(OptionError, match="log_every"):
        run("sarsa", "mountain-car", log_every=value)


def test_each_element_of_an_array_is_reduced_separately():
    log = MetricLog()
    log("q", np.array([[1.0, 2], [3, np.nan]]))
    log("q", [[3, 2], [0, 8]])
    log("loss", np.array([5.0]))
    assert log.take() == {"q/0/0": 2, "q/0/1": 2, "q/1/0": 1.5, "q/1/1": 8, "loss": 5}


def test_large_array_is_refused():
    with pytest.raises(LimitError, match="'weights' has 300 elements"):
        MetricLog()("weights", np.zeros(300))
