"""Replicas of one server share the runs, and the loss of one loses no run."""

import re
import sys
import threading
from pathlib import Path

import pytest

from rlwire.experiment.scheduling.scheduler import Scheduler
from rlwire.experiment.scheduling.sizing import ThroughputMeter
from rlwire.glue.errors import OptionError
from rlwire.glue.process.child import count_cores
from support import FAULTY_SERVER, USER_COMPONENTS, assert_same_rows, wait_until
from support.processes import has_exited, list_descendant_pids


@pytest.mark.slow
def test_replicas_run_concurrently_and_replace_killed_one(run, serve, tmp_path, caplog):
    """Each replica blocks on its own gate file, so all three must have a run at the same time."""
    directories = [tmp_path / name for name in "abc"]
    for directory in directories:
        directory.mkdir()
        (directory / "gate").touch()
    options = "-Efile=trace", "-Egate=gate", "-Eat=1"
    servers = [
        serve("env", f"{USER_COMPONENTS}:EpisodeLoggingEnv", *options, cwd=directory)
        for directory in directories
    ]

    def kill_replica():
        try:
            wait_until(lambda: all((directory / "trace").exists() for directory in directories))
            child_pids = list_descendant_pids(servers[1].process.pid)
            servers[1].stop()
            wait_until(lambda: all(map(has_exited, child_pids)))  # One could still finish its run.
        finally:
            for directory in directories:
                (directory / "gate").unlink()

    killer = threading.Thread(target=kill_replica)
    killer.start()
    addresses = [server.address for server in servers]
    results = run("sarsa", addresses, runs=7, episodes=3, workers=None, wait=3)
    killer.join()
    assert servers[1].process.returncode is not None
    assert "again" in caplog.text
    assert_same_rows(results, run("sarsa", servers[0].address, runs=7, episodes=3))


def test_differing_replicas_are_refused(run, faulty_server, start_program):
    other = start_program(sys.executable, FAULTY_SERVER, 0, 2).address
    with pytest.raises(OptionError, match=f"replicas must be identical.*{other}.*version"):
        run("random", [faulty_server, other], out="out")
    assert not Path("out").exists()


@pytest.mark.skipif(count_cores() < 2, reason="it needs two cores")
@pytest.mark.slow
def test_single_session_command_starts_once_with_hint(run, monkeypatch, caplog):
    source = re.sub(r'("max_(lanes|sessions)": )\d+', r"\g<1>1", FAULTY_SERVER.read_text())
    Path("rig.py").write_text(source.replace("server.start()", "server.start(); open('up', 'x')"))
    for name in ("_SUGGESTION_SECONDS", "_LONG_EXPERIMENT_SECONDS"):
        monkeypatch.setattr(f"rlwire.experiment.scheduling.pool.{name}", 0)
    assert len(run("random", f"cmd:{sys.executable} rig.py", runs=20, workers=None).runs) == 20
    assert "--workers N" in caplog.text
    assert "fewer" not in caplog.text


@pytest.mark.parametrize(
    ("get_exchange_seconds", "expected_batches"),
    [
        (lambda meter: meter.lane_count, [[0, 1, 2], [3, 4, 5]]),
        (lambda meter: 6, [[0, 1, 2, 3, 4, 5]]),
    ],
    ids=["each lane is slow", "each exchange is slow"],
)
def test_slow_server_gets_more_sessions_only_if_lanes_are_slow(
    run, faulty_server, monkeypatch, get_exchange_seconds, expected_batches
):
    """The timings are faked, so that the machine's load has no effect."""
    settings = {"runs": 6, "steps": 300}
    expected = run("random", faulty_server, **settings)
    batches = []

    def split_batch(*arguments, split_batch=Scheduler._split_batch):
        batches.extend(split_batch(*arguments))
        return batches

    monkeypatch.setattr(Scheduler, "_split_batch", split_batch)
    monkeypatch.setattr(ThroughputMeter, "exchange_seconds", property(get_exchange_seconds))
    for name, value in {
        "experiment.scheduling.pool.count_cores": lambda: 2,
        "experiment.scheduling.sizing._TRIAL_SECONDS": 0,
        "experiment.scheduling.scheduler._PROBE_SECONDS": 0,
        "glue.loop.execution.SECONDS_PER_REPORT": 0,
    }.items():
        monkeypatch.setattr(f"rlwire.{name}", value)
    assert_same_rows(run("random", faulty_server, workers=None, **settings), expected)
    assert batches == expected_batches
