"""Successive experiments fork one interpreter, which carries nothing from one to the next."""

import json
import os
import sys
from pathlib import Path

import psutil
import pytest

from rlwire.glue.process import warm_interpreter
from support import wait_until
from support.processes import has_exited

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks")

AGENT = """
import json, os, sys, psutil

had_library = "library" in sys.modules
import library

class Agent:
    def start(self, observation):
        ancestors = psutil.Process().parents()
        interpreter = [each for each in ancestors if each.ppid() == TEST_PID][0]
        with open("observed.json", "w") as file:
            json.dump([interpreter.pid, had_library, os.environ.get("MODE")], file)
        return 0

    def step(self, reward, observation):
        return 0

    def end(self, reward):
        pass
"""


@pytest.fixture
def observe_run(run, tmp_path, monkeypatch):
    """Return a function that runs an experiment, and returns what its agent observed."""
    Path("agent.py").write_text(f"TEST_PID = {os.getpid()}\n{AGENT}")
    (libraries := tmp_path / "site-packages").mkdir()
    (libraries / "library.py").touch()
    monkeypatch.syspath_prepend(libraries)
    monkeypatch.setenv("PYTHONPATH", str(libraries))

    def run_agent():
        run("agent.py:Agent", "room", runs=1, steps=1)
        return json.loads(Path("observed.json").read_text())

    return run_agent


def test_next_experiment_reuses_interpreter_but_not_libraries(observe_run):
    interpreter_pid, *_ = observe_run()
    assert observe_run() == [interpreter_pid, False, None]


def test_changed_environment_variable_replaces_interpreter(observe_run, monkeypatch):
    first_pid, *_ = observe_run()
    monkeypatch.setenv("MODE", "headless")
    assert observe_run()[2] == "headless"
    assert has_exited(first_pid)


def test_killed_interpreter_is_replaced(observe_run):
    first_pid, *_ = observe_run()
    psutil.Process(first_pid).kill()
    assert observe_run()[0] != first_pid


def test_idle_interpreter_exits(observe_run, monkeypatch):
    monkeypatch.setattr(warm_interpreter, "IDLE_SECONDS", 0.1)
    interpreter_pid, *_ = observe_run()
    wait_until(lambda: has_exited(interpreter_pid))


def test_forks_inherit_step_kernels_and_option_schemas(run):
    Path("env.py").write_text(
        "import gymnasium\n"
        "from rlwire.agents.sarsa import agent, update\n"
        "def make():\n"
        "    is_built = agent.Sarsa.options_model.__pydantic_complete__\n"
        "    with open('log', 'a') as file:\n"
        "        print(len(update.step_lanes.signatures), is_built, file=file)\n"
        "    return gymnasium.make('CartPole-v1')\n"
    )
    run("sarsa", "env.py:make", runs=4, steps=1)
    lines = Path("log").read_text().splitlines()
    assert (lines[0], lines[-1]) == ("0 False", "1 True")
