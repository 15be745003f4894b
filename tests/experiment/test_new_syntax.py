"""Users' code that relies on deferred annotations or lazy imports is isolated like any other."""

import subprocess
import sys
from pathlib import Path

import pytest

from rlwire.experiment import load
from support import run_cli

COUNTER = """
calls = []

def count_calls():
    calls.append(1)
    return len(calls)
"""
ANNOTATED = """
from dataclasses import dataclass
from typing import TYPE_CHECKING
import counter
import gymnasium as gym

if TYPE_CHECKING:
    from torch import Tensor

@dataclass
class Config:
    weights: Tensor | None = None

class Base(gym.Env):
    last: Tensor

    def __init__(self, weights: Tensor | None = None):
        self.config = Config(weights)
"""
LAZY = """
lazy import counter
lazy import not_installed
import gymnasium as gym

Base = gym.Env
"""
TASK = """
class Task(Base):
    observation_space = action_space = gym.spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, counter.count_calls(), True, False, {}

if __name__ == "__main__":
    from rlwire.experiment import run

    run("random", Task, runs=3, episodes=2, workers=1, picture=False, out="out")
"""
needs_lazy = pytest.mark.skipif(sys.version_info < (3, 15), reason="needs Python 3.15")


@pytest.mark.slow
@pytest.mark.parametrize("as_script", [False, True])
@pytest.mark.parametrize(
    "header",
    [pytest.param(ANNOTATED, id="annotated"), pytest.param(LAZY, id="lazy", marks=needs_lazy)],
)
def test_each_run_starts_from_fresh_modules(header, as_script):
    Path("counter.py").write_text(COUNTER)
    Path("task.py").write_text(header + TASK)
    if as_script:
        result = subprocess.run([sys.executable, "task.py"], capture_output=True, text=True)
    else:
        flags = ["--runs", 3, "--episodes", 2, "--workers", 1, "--no-picture"]
        result = run_cli(
            "run", "--agent", "random", "--env", "task.py:Task", *flags, "--out", "out"
        )
    assert result.returncode == 0, result.stderr
    assert "cannot" not in result.stderr  # It can be pickled, and take snapshots.
    assert load("out").episodes["return"].tolist() == [1, 2] * 3
