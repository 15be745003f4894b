import contextlib
import os
import threading
from pathlib import Path
from unittest import mock

import psutil
import pytest
from distributed import Client, LocalCluster

from rlwire.experiment import IncompleteError, load
from rlwire.experiment.controller import Controller
from rlwire.experiment.scheduling import dask_task
from rlwire.glue.errors import OptionError
from rlwire.glue.limits import MAX_SESSIONS
from support import USER_COMPONENTS, assert_same_rows, get_case_spec, wait_until


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """One process with two threads, whose working directory holds none of the user's files."""
    with (
        mock.patch.dict(os.environ),  # A cluster sets thread counts in this process too.
        contextlib.chdir(tmp_path_factory.mktemp("elsewhere")),
        LocalCluster(
            host="127.0.0.1", n_workers=1, threads_per_worker=2, dashboard_address="127.0.0.1:0"
        ) as local_cluster,
    ):
        yield local_cluster


@pytest.mark.slow
def test_dask_threads_do_not_share_simulator(run, cluster):
    flags = {"runs": 6, "episodes": 20}
    on_dask = run("sarsa", get_case_spec("GlobalStateWalk"), dask=cluster, workers=None, **flags)
    assert_same_rows(on_dask, run("sarsa", get_case_spec("Walk"), in_process=True, **flags))
    assert on_dask.configs[0].environment.repeatable


@pytest.mark.slow
def test_crash_costs_one_run_and_no_dask_worker(run, cluster):
    with Client(cluster, set_as_default=False) as client:
        worker_pids = client.run(os.getpid)
        options = {"failure": "crash"}
        with pytest.raises(IncompleteError, match="crashed") as failure:
            run(
                "sarsa",
                get_case_spec("RandomFailureWalk"),
                env_options=options,
                runs=12,
                episodes=50,
                dask=client,
            )
        assert {record.episode for record in failure.value.results.failures} == {49}
        assert client.run(os.getpid) == worker_pids
        (worker,) = worker_pids.values()
    wait_until(lambda: not psutil.Process(worker).children())


@pytest.mark.slow
def test_events_arrive_before_run_ends(run, cluster, tmp_path):
    (gate := tmp_path / "gate").touch()
    options = {"file": str(tmp_path / "trace"), "gate": str(gate), "at": 30}
    partial_row_counts = []

    def count_partial_rows():
        return Path("out/experiment.json").exists() and len(load("out", partial=True).episodes)

    def open_gate():
        try:
            partial_row_counts.append(wait_until(count_partial_rows))
        finally:
            gate.unlink()

    opener = threading.Thread(target=open_gate)
    opener.start()
    flags = {"runs": 1, "episodes": 31, "record": True, "dask": cluster.scheduler_address}
    results = run(
        "random", f"{USER_COMPONENTS}:EpisodeLoggingEnv", env_options=options, out="out", **flags
    )
    opener.join()
    assert partial_row_counts
    assert len(results.transitions(0)) == 31 * 5


@pytest.mark.slow
def test_large_cluster_is_not_limited_to_one_servers_sessions(run):
    run_count = MAX_SESSIONS + 1
    settings = {"n_workers": 1, "threads_per_worker": run_count, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", protocol="tcp", processes=False, **settings) as large:
        barrier = threading.Barrier(run_count, timeout=100)
        call = dask_task.DaskTask.__call__
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dask_task.DaskTask, "__call__", lambda t: (barrier.wait(), call(t))[1])
            results = run("random", "acrobot", runs=run_count, steps=2, dask=large, workers=None)
    assert len(results.runs) == run_count


def test_invalid_cluster_is_refused(run):
    with pytest.raises(OptionError, match="a cluster or a Client"):
        run("random", "acrobot", dask=3)


def test_workers_get_local_imports_without_shared_disk(run, cluster, monkeypatch):
    Path("rewards.py").write_text("REWARD = 7.0")
    Path("task.py").write_text(
        "import gymnasium, rewards\n"
        "def make():\n"
        "    cart = gymnasium.make('CartPole-v1')\n"
        "    return gymnasium.wrappers.TransformReward(cart, lambda _: rewards.REWARD)\n"
    )

    def delete_and_check(*arguments, check=Controller.check_configs):
        for file in ("rewards.py", "task.py"):
            Path(file).unlink()
        check(*arguments)

    monkeypatch.setattr(Controller, "check_configs", delete_and_check)
    assert run("random", "task.py:make", runs=1, steps=2, dask=cluster).episodes["return"] == 14
