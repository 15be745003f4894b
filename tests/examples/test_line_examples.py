"""The examples in R, Octave and Lua pass the conformance check, and can learn or be learned."""

import shlex
import subprocess

import pytest
from conformance.faulty import filter_by_status, run_check

from support import ROOT, assert_same_rows, find_free_port

pytestmark = pytest.mark.slow


@pytest.fixture
def get_pipe_spec(get_example_command):
    return lambda name: "pipe:" + shlex.join(get_example_command(name))


@pytest.mark.parametrize(
    ("role", "name", "expected_rules"),
    [
        ("environment", "r/corridor.R", {"rewards", "episodes"}),
        ("environment", "octave/tank.m", {"stationary"}),
        ("agent", "r/q_learning.R", {"values", "learning", "state", "metrics", "masks"}),
    ],
)
def test_example_passes_conformance_check(get_pipe_spec, role, name, expected_rules):
    outcomes = run_check(role, get_pipe_spec(name))
    assert not filter_by_status("FAIL", outcomes)
    assert filter_by_status("warn", outcomes).keys() <= {"latency"}
    assert filter_by_status("ok", outcomes).keys() >= {"seeds", "options", *expected_rules}


def test_r_environment_has_at_most_15_lines():
    assert len((ROOT / "examples/r/corridor.R").read_text().splitlines()) <= 15


def test_sarsa_learns_r_corridor_with_any_worker_count(run, get_pipe_spec):
    env = get_pipe_spec("r/corridor.R")
    serial = run("sarsa", env, runs=4, episodes=20, workers=1)
    assert_same_rows(serial, run("sarsa", env, runs=4, episodes=20, workers=2))
    steps = serial.episodes["steps"].reshape(4, -1)
    assert steps[:, -5:].mean() < 12 < 15 < steps[:, 0].mean()  # The optimal policy takes about 10.


def test_r_agent_learns_cliff_walking(run, get_pipe_spec):
    flags = {"runs": 1, "episodes": 80, "max_steps": 100, "evaluate": 1}
    results = run(get_pipe_spec("r/q_learning.R"), "gym:CliffWalking-v1", **flags)
    assert results.evaluation["return"].tolist() == [-13]
    assert "td_error" in results.metrics["name"]


def test_sarsa_learns_octave_tank(run, get_pipe_spec):
    env = get_pipe_spec("octave/tank.m")
    flags = {"runs": 2, "episodes": 40, "evaluate": 3, "env_options": {"leak": 0.15}}
    sarsa_return = run("sarsa", env, **flags).evaluation["return"].mean()
    random_return = run("random", env, **flags).evaluation["return"].mean()
    assert sarsa_return > 0.5 * random_return


def test_sarsa_learns_lua_game_over_inbound_connection(run, get_example_command):
    port = find_free_port()
    with subprocess.Popen([*get_example_command("lua/catch.lua"), str(port)]) as game:
        try:
            results = run("sarsa", f"lines:{port}", runs=2, episodes=400, evaluate=20)
            assert game.wait(60) == 0
        finally:
            game.kill()
    assert results.evaluation["return"].mean() > 0.8  # A random policy scores about -0.6.
