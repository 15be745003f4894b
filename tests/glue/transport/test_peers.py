"""A slow, dead, disconnected or invalid peer causes an error, never a hang or a wrong result."""

import os
import signal
import sys
import threading
from contextlib import ExitStack, closing

import pytest

from rlwire.experiment import IncompleteError, load, resume
from rlwire.glue.errors import LimitError, PeerTimeoutError, ProtocolError
from rlwire.glue.options import format_options
from support import (
    FAULTY_SERVER,
    assert_same_rows,
    count_rows,
    find_free_port,
    start_cli,
    wait_for_exit,
    wait_until,
)
from support.grpc_servers import connect_environment, reset_first_lane
from support.processes import has_exited, list_descendant_pids
from support.storage import count_partial_episodes
from support.tcp_proxy import StepGate, TcpProxy

LINKS = ["in-process", "direct", pytest.param("relay", marks=pytest.mark.slow)]
# Each run has its own session, and is long enough for a fault to occur in mid-episode.
SEQUENTIAL_RUNS = {"runs": 4, "lanes": 1, "episodes": 3, "env_options": {"length": 100}}


@pytest.fixture(params=LINKS)
def run_with_env(request, run, shared):
    """Run the random agent on the environment at an address, over each link."""
    if request.param == "in-process":
        return lambda env, **flags: run("random", env, **flags)
    return lambda env, **flags: run(shared("agent", "random"), env, link=request.param, **flags)


@pytest.fixture(params=LINKS)
def run_with_agent(request, run, shared):
    """Run the agent at an address on acrobot, over each link."""
    if request.param == "in-process":
        return lambda agent, **flags: run(agent, "acrobot", **flags)
    return lambda agent, **flags: run(agent, shared("env", "acrobot"), link=request.param, **flags)


@pytest.fixture
def create_gate_options():
    """Return the options of `faulty_server.py` that block one step until a callback returns."""
    with ExitStack() as gates:
        yield lambda callback: {"gate": gates.enter_context(closing(StepGate(callback))).port}


@pytest.fixture
def create_fault_flags(create_gate_options, tmp_path):
    """Return the flags of an experiment that calls `inject_fault` during its second run."""

    def create_flags(inject_fault):
        def on_gated_step(arrival_number):
            if arrival_number == 2:
                wait_until(lambda: count_rows(tmp_path / "out/runs.csv"))
                inject_fault()

        env_options = {"length": 100, "at": 150} | create_gate_options(on_gated_step)
        return SEQUENTIAL_RUNS | {"out": "out", "env_options": env_options}

    return create_flags


@pytest.fixture
def start_restarting_server(start_program, create_fault_flags):
    """Return a server's address, and flags under which it restarts in mid-run as `version`."""

    def start_server(version):
        server = start_program(sys.executable, FAULTY_SERVER)

        def restart_server():
            server.stop()
            start_program(sys.executable, FAULTY_SERVER, server.address.rpartition(":")[2], version)

        return server.address, create_fault_flags(restart_server) | {"wait": 60}

    return start_server


@pytest.fixture
def proxy(faulty_server):
    with closing(TcpProxy(faulty_server)) as tcp_proxy:
        yield tcp_proxy


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("nan-reward", "gave the reward nan in lane 0"),
        ("nan-observation", r"gave observation\[0\] = nan in lane 0"),
        ("short", "sent 0 bytes of observation, but 1 float64 values take 8"),
        ("self-reset", "gave step kind 1 in lane 0"),
        ("bad-kind", "gave step kind 9 in lane 0"),
        ("wrong-response", "responded to step with message"),
        ("end-stream", "closed the session without responding"),
    ],
)
def test_invalid_response_error_names_environment(run_with_env, faulty_server, fault, cause):
    with pytest.raises(
        IncompleteError, match=f"^the environment at {faulty_server} {cause}"
    ) as failure:
        run_with_env(faulty_server, runs=1, env_options={"fault": fault})
    assert isinstance(failure.value.__cause__, ProtocolError)
    assert count_partial_episodes(failure.value.results.folder) == 0


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("big-action", "gave action = 3 in lane 0, but this task has choices 0 to 2"),
        ("negative-action", "gave action = -1 in lane 0"),
        ("short", "sent 0 bytes of action"),
        ("unknown-lane", r"flagged lanes \[99\]"),
    ],
)
def test_invalid_response_error_names_agent(run_with_agent, faulty_server, fault, cause):
    with pytest.raises(IncompleteError, match=f"^the agent at {faulty_server} {cause}"):
        run_with_agent(faulty_server, runs=1, agent_options={"fault": fault})


@pytest.mark.slow
def test_response_timeout_ends_session(run_with_env, faulty_server, create_gate_options):
    timed_out = threading.Event()
    options = {"length": 2} | create_gate_options(lambda _: timed_out.wait(60))
    with pytest.raises(
        IncompleteError, match=f"{faulty_server} did not respond within 2 s"
    ) as failure:
        run_with_env(faulty_server, runs=1, timeout=2, env_options=options)
    timed_out.set()
    assert count_partial_episodes(failure.value.results.folder) == 0


def test_late_response_is_not_used_for_next_request(faulty_server, create_gate_options):
    timed_out = threading.Event()
    options = format_options(create_gate_options(lambda _: timed_out.wait(60)))
    with connect_environment(faulty_server, timeout=1) as factory:
        environment = factory.open(options, [0], [0])
        reset_first_lane(environment)
        reset_first_lane(environment)
        for _ in range(3):
            with pytest.raises(PeerTimeoutError):
                reset_first_lane(environment)
            timed_out.set()


def test_slow_peer_is_named_in_notice(run, faulty_server, create_gate_options, caplog, monkeypatch):
    monkeypatch.setattr("rlwire.glue.transport.grpc.client.NOTICE_SECONDS", 0.2)
    notice = f"waiting for the environment at {faulty_server}"
    options = create_gate_options(lambda _: wait_until(lambda: notice in caplog.text))
    results = run("random", faulty_server, runs=1, episodes=1, env_options=options)
    assert results.episodes["return"].tolist() == [3]
    assert notice in caplog.text


@pytest.mark.slow
def test_dropped_connection_loses_no_rows(
    run_with_env, run, faulty_server, proxy, create_fault_flags, caplog
):
    results = run_with_env(proxy.address, **create_fault_flags(proxy.drop_connections))
    assert f"lost the connection to the environment at {proxy.address}" in caplog.text
    assert_same_rows(results, run("random", faulty_server, **SEQUENTIAL_RUNS))
    assert count_rows(results.folder / "episodes.csv") == 12


@pytest.mark.slow
def test_dead_peer_error_keeps_finished_runs(
    run_with_env, faulty_server, start_program, create_fault_flags
):
    server = start_program(sys.executable, FAULTY_SERVER)
    with pytest.raises(IncompleteError, match=f"{server.address} does not .* rlwire resume .*out"):
        run_with_env(server.address, wait=0, **create_fault_flags(server.stop))
    partial_results = load("out")
    assert len(partial_results.runs) == 1
    assert (partial_results.episodes["return"] == 100).all()
    assert len(resume("out", env=faulty_server, picture=False).episodes) == 12


@pytest.mark.slow
def test_timeout_error_names_suspended_peer(run_with_env, start_program, create_fault_flags):
    server = start_program(sys.executable, FAULTY_SERVER)
    flags = create_fault_flags(lambda: server.process.send_signal(signal.SIGSTOP))
    with pytest.raises(IncompleteError, match=f"environment at {server.address} did not respond"):
        run_with_env(server.address, timeout=2, wait=0, **flags)


@pytest.mark.slow
def test_timeout_error_names_suspended_host(run, serve, faulty_server, create_fault_flags):
    host = serve("agent", "random")
    run(host.address, faulty_server, runs=1, steps=1)  # Compile the host's kernels first.
    flags = create_fault_flags(lambda: host.process.send_signal(signal.SIGSTOP))
    with pytest.raises(IncompleteError, match=f"the agent at {host.address} did not respond"):
        run(host.address, faulty_server, timeout=2, wait=0, **flags)


@pytest.mark.slow
def test_experiment_survives_server_restart(run_with_env, start_restarting_server):
    address, flags = start_restarting_server("1")
    assert run_with_env(address, **flags).episodes["steps"].tolist() == [100] * 12


@pytest.mark.slow
def test_server_restart_with_other_version_is_rejected(run, shared, start_restarting_server):
    address, flags = start_restarting_server("2")
    with pytest.raises(IncompleteError, match="its version was"):
        run(shared("agent", "random"), address, link="direct", **flags)


def test_retries_after_lost_connection_are_bounded(run, proxy, create_gate_options, caplog):
    options = create_gate_options(lambda _: proxy.drop_connections())
    with pytest.raises(IncompleteError, match="lost the connection") as failure:
        run("random", proxy.address, runs=1, env_options=options)
    assert caplog.text.count("Starting run 0 again") == 20
    assert not len(load(failure.value.results.folder).runs)


def test_controller_waits_for_server_to_start(run, start_program, caplog):
    port = find_free_port()

    def start_server_after_notice():
        wait_until(lambda: f"waiting for the environment at 127.0.0.1:{port}" in caplog.text)
        start_program(sys.executable, FAULTY_SERVER, port)

    thread = threading.Thread(target=start_server_after_notice)
    thread.start()
    assert len(run("random", f"127.0.0.1:{port}", runs=1, episodes=1).episodes) == 1
    thread.join()


@pytest.mark.slow
@pytest.mark.parametrize("link_flags", [[], ["--link", "relay"]], ids=["auto", "relay"])
def test_no_process_outlives_killed_controller(tmp_path, link_flags):
    flags = "--agent", "random", "--env", "acrobot", "--max-steps", 10, "--steps", 10**9
    flags += "--workers", 2, "--out", "out", "--spawn", "--no-picture"
    controller = start_cli("run", *flags, *link_flags)
    wait_until(lambda: count_partial_episodes(tmp_path / "out"))
    pids = list_descendant_pids(controller.pid)
    assert sum(os.getpgid(pid) == pid for pid in pids) >= 4  # rlwire's children lead their groups.
    controller.kill()
    wait_for_exit(controller)
    wait_until(lambda: all(map(has_exited, pids)), 15)


@pytest.mark.slow
def test_observation_above_default_grpc_limit_is_received(run_with_env, faulty_server):
    width = 5 * 2**20 // 8
    results = run_with_env(
        faulty_server, runs=1, steps=2, record=True, env_options={"width": width}
    )
    observations = results.transitions(0)["next_observation"]
    assert observations.shape == (2, width)
    assert (observations.T == [1, 2]).all()


def test_oversized_observation_is_rejected(run_with_env, faulty_server):
    with pytest.raises(LimitError, match="the limit is 32 MiB"):
        run_with_env(faulty_server, env_options={"width": 5 * 2**20})
