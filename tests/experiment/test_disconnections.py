"""What survives a lost connection: the agent, the retries, and the server's slot."""

import re
import signal
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from rlwire.analysis.summary import format_summary
from rlwire.experiment import IncompleteError, load, resume
from rlwire.glue.errors import LimitError
from support import ROOT, assert_same_rows, count_rows, start_cli, wait_for_exit, wait_until
from support.tcp_proxy import TcpProxy

COMPONENTS = f"{ROOT}/tests/support/outages.py"
GAME = f"pipe:{sys.executable} -S {ROOT}/tests/support/game_program.py"
AGENTS = [f"{COMPONENTS}:CountingAgent", f"{COMPONENTS}:UnpicklableCountingAgent"]
# Steps then pass through the proxy.
GRPC = {"transport": "grpc", "runs": 1}


@pytest.fixture
def play_game(run, tmp_path):
    """Run `agent` on a game whose processes exit at each of `exit_steps` in turn."""

    def run_game(agent, exit_steps, **flags):
        (path := tmp_path / "exits").write_text(" ".join(map(str, exit_steps)))
        options = {"exits": str(path)}
        return run(agent, GAME, env_options=options, runs=1, in_process=True, **flags)

    return run_game


@pytest.fixture
def open_proxy(shared):
    """Return a proxy to a shared server of a class in `outages.py`."""
    proxies = []

    def create_proxy(name, *flags):
        address = shared("env", f"{COMPONENTS}:{name}", "-E", "delay=0.002", *flags)
        proxies.append(TcpProxy(address))
        return proxies[-1]

    yield create_proxy
    for proxy in proxies:
        proxy.close()


@contextmanager
def inject_faults(proxy, inject_fault, fault_count=1, request_count=60):
    """In a thread, call `inject_fault` each time that `request_count` more requests have passed.

    Counting starts when the manifest exists. Before that, a lost connection fails the preflight.
    """
    is_done = threading.Event()

    def inject_all():
        wait_until(lambda: any(Path().glob("*/experiment.json")) or is_done.is_set())
        for _ in range(fault_count):
            target = proxy.request_count + request_count
            wait_until(lambda target=target: proxy.request_count >= target or is_done.is_set())
            if not is_done.is_set():
                inject_fault()

    thread = threading.Thread(target=inject_all)
    thread.start()
    try:
        yield
    finally:
        is_done.set()
        thread.join()


def assert_agent_saw_every_step(results):
    assert int(results.state(0)) == results.episodes["steps"].sum()


@pytest.mark.parametrize("agent", AGENTS, ids=["picklable", "unpicklable"])
def test_agent_continues_after_game_reloads(play_game, agent):
    results = play_game(agent, [8, 4], episodes=5, save_agents=True)
    assert results.episodes[["episode", "steps", "outcome"]].tolist() == [
        (0, 5, "terminated"),
        (1, 2, "abandoned"),
        (2, 3, "abandoned"),
        (3, 5, "terminated"),
        (4, 5, "terminated"),
    ]
    assert results.state(0) == b"20"


def test_abandoned_episode_is_reported_but_not_scored(play_game):
    summary = format_summary(play_game("random", [7], episodes=4))
    assert set(re.findall(r"return .* (-[\d.]+)\n", summary)) == {"-5.000"}
    assert "1 episode abandoned" in summary


def test_abandoned_steps_count_toward_step_budget(play_game):
    rows = play_game("random", [3], steps=10).episodes[["steps", "outcome"]].tolist()
    assert rows == [(2, "abandoned"), (5, "terminated"), (3, "budget")]


def test_run_never_ends_with_abandoned_episode(play_game):
    outcomes = play_game("random", [3], episodes=1).episodes["outcome"].tolist()
    assert outcomes == ["abandoned", "terminated"]


def test_disconnected_evaluation_episode_is_repeated(play_game):
    results = play_game("random", [8], episodes=1, evaluate=3)
    assert Path("exits").read_text().split() == ["0"]
    assert results.evaluation["return"].tolist() == [-5, -5, -5]


def test_program_that_never_completes_an_episode_fails(play_game, monkeypatch):
    monkeypatch.setattr("rlwire.glue.loop.reconnection.MAX_LOSSES", 2)
    with pytest.raises(IncompleteError, match=r"status 3 .* 3 times with no complete episode"):
        play_game("random", [2] * 10, episodes=5)
    assert Path("exits").read_text().split().count("2") == 7


@pytest.mark.slow
def test_rig_survives_twenty_short_outages(run, open_proxy):
    proxy = open_proxy("Rig")
    with inject_faults(proxy, proxy.drop_connections, fault_count=20, request_count=15):
        results = run(
            AGENTS[1], proxy.address, steps=500, save_agents=True, in_process=True, **GRPC
        )
    assert proxy.connections >= 21
    assert results.state(0) == b"500"
    assert_agent_saw_every_step(results)


@pytest.mark.slow
def test_rig_survives_outage_shorter_than_wait(run, open_proxy, caplog):
    proxy = open_proxy("Rig")

    def cause_outage():
        proxy.is_refusing = True
        proxy.drop_connections()
        wait_until(lambda: "waiting for the environment" in caplog.text)
        proxy.is_refusing = False

    with inject_faults(proxy, cause_outage):
        results = run(
            AGENTS[1], proxy.address, steps=200, save_agents=True, in_process=True, **GRPC
        )
    assert "The agent is kept" in caplog.text
    assert results.state(0) == b"200"


@pytest.mark.parametrize("agent", AGENTS, ids=["picklable", "unpicklable"])
def test_resume_continues_agent_after_outage_longer_than_wait(run, open_proxy, agent):
    proxy = open_proxy("Rig")

    def cause_outage():
        proxy.is_refusing = True
        proxy.drop_connections()

    flags = {"steps": 200, "save_agents": True, "wait": 0, "in_process": True, "out": "out"}
    with inject_faults(proxy, cause_outage), pytest.raises(IncompleteError, match="not respond"):
        run(agent, proxy.address, **flags, **GRPC)
    assert not len(load("out").runs)  # It is unfinished, not failed.
    stored_rows = load("out", partial=True).episodes
    assert len(stored_rows)
    proxy.is_refusing = False
    results = resume("out", in_process=True, transport="grpc", picture=False)
    assert results.episodes[: len(stored_rows)].tolist() == stored_rows.tolist()
    assert results.state(0) == b"200"


@pytest.mark.slow
def test_ctrl_c_keeps_agent_of_rig():
    flags = "--agent", AGENTS[1], "--env", f"{COMPONENTS}:Rig", "-Edelay=0.005", "--runs", 1
    process = start_cli(
        "run", *flags, "--steps", 500, "--save-agents", "--no-picture", "--out", "out"
    )
    wait_until(lambda: count_rows(Path("out/episodes.csv")))
    process.send_signal(signal.SIGINT)
    assert "saved the agents of unfinished runs" in wait_for_exit(process).stderr
    assert 0 < int(load("out").state(0)) < 500
    stored_text = Path("out/episodes.csv").read_text()
    inode = Path("out/episodes.csv").stat().st_ino
    results = resume("out", picture=False)
    assert Path("out/episodes.csv").stat().st_ino == inode  # A restart would rewrite it.
    assert Path("out/episodes.csv").read_text().startswith(stored_text)
    assert results.state(0) == b"500"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Corridor", "Rig"])
def test_hosted_run_resumes_after_repeated_resets(run, open_proxy, caplog, name):
    proxy = open_proxy(name)

    def reset_connections():
        for count in range(5):
            wait_until(lambda count=count: caplog.text.count("lost the connection") == count)
            path = Path("out/snapshots/config-0/run-0.snapshot")
            previous = path.read_bytes() if path.exists() else b""
            wait_until(lambda: path.exists() and path.read_bytes() != previous)  # noqa: B023
            proxy.drop_connections()

    flags = {"runs": 1, "steps": 1_500, "save_agents": True}
    with inject_faults(proxy, reset_connections, request_count=1):
        results = run(
            "sarsa", proxy.address, link="hosted", snapshot_seconds=0.05, out="out", **flags
        )
    steps = [
        int(text.replace(",", "")) for text in re.findall(r"run 0 at step ([\d,]+)", caplog.text)
    ]
    assert len(steps) == 5
    assert steps == sorted(steps)
    assert 0 < steps[0] < steps[-1]
    if name == "Corridor":
        expected = run("sarsa", f"{COMPONENTS}:Corridor", in_process=True, **flags)
        assert_same_rows(results, expected)
        assert results.state(0) == expected.state(0)
    assert results.episodes["steps"].sum() == 1_500


@pytest.mark.slow
def test_frequent_resets_shorten_snapshot_interval(run, open_proxy):
    """Each connection lasts for under a third of the run, and far less than --snapshot-seconds."""
    proxy = open_proxy("Corridor")
    flags = {"steps": 1_000, "in_process": True} | GRPC
    with inject_faults(proxy, proxy.drop_connections, fault_count=100, request_count=350):
        results = run("sarsa", proxy.address, link="in-process", **flags)
    assert proxy.connections >= 4
    assert_same_rows(results, run("sarsa", f"{COMPONENTS}:Corridor", **flags))


@pytest.mark.parametrize("notifies_client", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_retry_replaces_half_open_session(run, open_proxy, caplog, notifies_client):
    proxy = open_proxy("Corridor", "--max-sessions", 1)
    flags = {"timeout": 600 if notifies_client else 1.5, "link": "in-process"}
    with inject_faults(proxy, lambda: proxy.half_open_connections(notifies_client)):
        results = run("random", proxy.address, steps=200, **flags, **GRPC)
    assert "Starting run 0 again" in caplog.text
    assert results.runs["outcome"].tolist() == ["finished"]


def test_rig_replaces_half_open_session_in_mid_run(run, open_proxy, caplog):
    proxy = open_proxy("Rig", "--max-sessions", 1)
    with inject_faults(proxy, proxy.half_open_connections):
        results = run("random", proxy.address, steps=200, link="in-process", **GRPC)
    assert "The agent is kept" in caplog.text
    assert results.runs["outcome"].tolist() == ["finished"]


def test_resume_replaces_half_open_session_but_another_experiment_does_not(run, open_proxy):
    proxy = open_proxy("Corridor", "--max-sessions", 1)

    def cause_outage():
        proxy.is_refusing = True
        proxy.half_open_connections()

    flags = {"steps": 200, "link": "in-process"} | GRPC
    with inject_faults(proxy, cause_outage), pytest.raises(IncompleteError):
        run("random", proxy.address, wait=0, out="out", **flags)
    proxy.is_refusing = False
    with pytest.raises(LimitError, match="the server is full"):
        run("random", proxy.address, **flags)
    assert resume("out", picture=False).runs["outcome"].tolist() == ["finished"]
