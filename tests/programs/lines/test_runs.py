"""`pipe:` and `lines:` programs in experiments, servers and Gymnasium clients."""

import json
import re
import socket
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from conformance.faulty import filter_by_status, run_check
from programs.commands import LINE_PROGRAMS, get_pipe_spec, list_replica_pids

from rlwire.experiment import load, resume
from rlwire.gym import RemoteEnv, RemoteVectorEnv
from support import assert_same_rows, run_cli, start_cli, wait_for_exit, wait_until

WALK = get_pipe_spec("walk")
LEARNER = get_pipe_spec("learner")
PORT_NOTICE = re.compile(r"to connect to 127.0.0.1:(\d+)")
EVALUATED_RUNS = {"runs": 3, "episodes": 4, "evaluate": 1, "evaluate_every": 2, "max_steps": 30}


def read_announced_port(process):
    for line in process.stderr:
        if match := PORT_NOTICE.search(line):
            return int(match[1])
    raise AssertionError("the process exited without announcing a port")


@pytest.mark.parametrize(
    ("role", "spec", "expected_rules"),
    [
        ("environment", WALK, {"frame", "message", "masks", "snapshots"}),
        ("agent", LEARNER, {"values", "learning", "state", "metrics", "masks", "snapshots"}),
    ],
    ids=["walk", "learner"],
)
def test_optional_requests_pass_conformance_check(role, spec, expected_rules):
    outcomes = run_check(role, spec)
    assert not filter_by_status("FAIL", outcomes)
    assert filter_by_status("ok", outcomes).keys() >= {
        "seeds",
        "options",
        "sessions",
        *expected_rules,
    }


def test_results_record_options_and_metrics_of_programs(run):
    results = run(LEARNER, WALK, env_options={"cost": 2}, **EVALUATED_RUNS)
    assert (results.episodes["return"] == -2 * results.episodes["steps"]).all()
    assert {"observed_cell", "cell"} <= set(results.metrics["name"])
    assert results.configs[0].environment.options["cost"] == 2
    assert results.configs[0].environment.repeatable


@pytest.mark.slow
def test_served_programs_give_same_rows_as_pipes(run, serve):
    expected = run(LEARNER, WALK, env_options={"cost": 2}, **EVALUATED_RUNS)
    agent = serve("agent", LEARNER).address
    environment = serve("env", WALK, "-Ecost=2").address
    assert_same_rows(expected, run(agent, environment, **EVALUATED_RUNS))


def test_saved_agent_program_can_be_loaded(run):
    trained = run(LEARNER, WALK, save_agents=True, **EVALUATED_RUNS)
    flags = {"runs": 3, "max_steps": 30, "evaluate_only": True, "save_agents": True}
    loaded = run(LEARNER, WALK, load=trained.folder, **flags)
    assert loaded.state(2) == trained.state(2)
    assert any(json.loads(loaded.state(2)))


def test_remote_env_steps_pipe_program():
    with RemoteEnv(WALK, render_mode="rgb_array") as env:
        assert env.reset(seed=0, options={"cell": 4}) == (4, {"cell": 4, "action_mask": [1, 1, 1]})
        assert env.render().tolist() == [[[4, 0, 255]] * 3] * 2
        assert env.step(0)[:4] == (4, -1, False, False)


def test_remote_vector_env_steps_pipe_replicas():
    envs = RemoteVectorEnv(WALK, num_envs=3)
    observations, _ = envs.reset(seed=0)
    _, rewards, *_ = envs.step(np.array([0, 0, 0]))
    envs.close()
    assert observations.tolist() == [1, 1, 1]
    assert rewards.tolist() == [-1, -1, -1]


@pytest.mark.slow
def test_killed_replica_loses_no_run(run):
    flags = {"runs": 8, "episodes": 3}
    options = {"replicas": 3, "kill_marker": "killed"}
    results = run("random", WALK, env_options=options, workers=3, **flags)
    assert Path("killed").exists()
    assert len(list_replica_pids()) >= 3
    assert_same_rows(results, run("random", WALK, **flags))
    wait_until(lambda: not any(map(psutil.pid_exists, list_replica_pids())))


@pytest.mark.slow
def test_programs_connect_and_disconnect_during_experiment(run, start_line_program):
    flags = ["--runs=8", "--episodes=3", "-Ereplicas=3", "-Ekill_marker=killed", "--out=out"]
    controller = start_cli("run", "--agent=random", "--env=lines:0", "--no-picture", *flags)
    try:
        port = read_announced_port(controller)
        socket.create_connection(("127.0.0.1", port)).close()
        programs = [start_line_program("walk", port)]
        wait_until(list_replica_pids)  # Its run cannot end until two more programs have runs.
        programs += [start_line_program("walk", port) for _ in range(2)]
    finally:
        result = wait_for_exit(controller)
    assert result.returncode == 0, result.stderr
    assert sorted(program.wait(60) for program in programs) == [-9, 0, 0]
    assert_same_rows(load("out"), run("random", WALK, runs=8, episodes=3))


@pytest.mark.slow
def test_inbound_program_passes_conformance_check(start_line_program):
    checker = start_cli("check", "env", "lines:0", "--steps=20")
    start_line_program("walk", read_announced_port(checker))
    assert "conforms to the protocol" in wait_for_exit(checker).stdout


def test_inbound_program_can_be_served(run, serve, start_line_program, tmp_path):
    temporary_directory = tmp_path / "temporary"
    temporary_directory.mkdir()
    server = serve("env", "lines:0", env={"TMPDIR": str(temporary_directory)})
    start_line_program("walk", PORT_NOTICE.search(server.log.read_text())[1])
    flags = {"runs": 3, "episodes": 2}
    served = run("random", server.address, workers=2, **flags)
    assert_same_rows(served, run("random", WALK, **flags))
    server.stop()
    assert sys.platform != "linux" or not list(temporary_directory.iterdir())


@pytest.mark.slow
def test_resume_refuses_edited_program(run):
    source = LINE_PROGRAMS.read_text()
    Path("walk.py").write_text(source)
    run("random", f"pipe:{sys.executable} walk.py walk", runs=1, episodes=1, out="out")
    Path("walk.py").write_text(source.replace("0.75", "0.5"))
    result = run_cli("resume", "out", "--runs=2")
    assert result.returncode == 1
    assert "the file walk.py was edited" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("is_served", [False, True], ids=["pipe", "grpc"])
def test_extended_step_budget_gives_rows_of_unbroken_run(run, serve, is_served):
    agent = get_pipe_spec("scheduled")
    if is_served:
        agent = serve("agent", agent).address
    flags = {"runs": 1, "max_steps": 10, "snapshot_seconds": 0.001}
    run(agent, WALK, steps=400, out="out", **flags)
    assert_same_rows(resume("out", steps=800, picture=False), run(agent, WALK, steps=800, **flags))
