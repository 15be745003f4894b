"""More runs than cores are in flight while they wait, within memory and declared limits."""

from contextlib import closing

import pytest

from rlwire.experiment.scheduling import overlap
from rlwire.experiment.scheduling.overlap import Load, OverlapController, Usage
from rlwire.gym import RemoteEnv
from support import ROOT
from support.tcp_proxy import TcpProxy

COMPONENTS = f"{ROOT}/tests/support/outages.py"
AGENT = f"{COMPONENTS}:CountingAgent"
COUNTED = f"{COMPONENTS}:CountedCorridor"
GIB = 2**30


def simulate_stages(
    *,
    cores_per_batch=0.01,
    batch_bytes=GIB // 16,
    total_bytes=64 * GIB,
    server_rate=1e9,
    foreign_cores=0,
    is_distant=False,
    uses_device=False,
):
    """Return the distinct batch counts on two cores, where a batch takes 50 steps a second."""
    usage = Usage(0.0, 0.0, 0.0, 0, total_bytes)
    controller = OverlapController(lambda: usage)
    batch_counts = [2]
    step_count = 0
    for second in range(1, 100):
        batch_count = min(max(controller.limit, 2), 128)
        batch_counts.append(batch_count)
        used_cores = min(batch_count * cores_per_batch, 2)
        step_count += min(50 * batch_count, server_rate)
        usage = Usage(
            second,
            usage.cpu_seconds + used_cores,
            usage.idle_seconds + max(2 - used_cores - foreign_cores, 0),
            batch_count * batch_bytes,
            total_bytes - batch_count * batch_bytes,
            uses_device,
        )
        controller.update_limit(Load(batch_count, step_count, 2, is_distant), second)
    return list(dict.fromkeys(batch_counts))


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ({}, [2, 8, 32, 128]),
        ({"cores_per_batch": 1}, [2]),
        ({"cores_per_batch": 0.125}, [2, 8, 12]),  # 12 take 1.5 of the 1.6 cores allowed.
        ({"batch_bytes": GIB, "total_bytes": 16 * GIB}, [2, 8, 12]),  # Half of the 8 GiB left.
        ({"server_rate": 400}, [2, 8, 32]),
        ({"foreign_cores": 2}, [2]),
        ({"foreign_cores": 2, "is_distant": True}, [2, 8, 32, 128]),
        ({"uses_device": True}, [2]),
    ],
    ids=str,
)
def test_stages_stop_at_first_limit(conditions, expected):
    assert simulate_stages(**conditions) == expected


@pytest.fixture
def two_idle_cores(monkeypatch):
    """Hide the machine's size, and the load of other tests."""
    monkeypatch.setattr("rlwire.experiment.scheduling.pool.count_cores", lambda: 2)
    count_affordable_batches = overlap._count_affordable_batches
    monkeypatch.setattr(
        overlap,
        "_count_affordable_batches",
        lambda start, end, load: count_affordable_batches(
            start, end, load._replace(is_distant=True)
        ),
    )


@pytest.fixture
def instance_directory(tmp_path):
    (directory := tmp_path / "instances").mkdir()
    return directory


def count_peak_instances(results):
    metrics = results.metrics
    return metrics["value"][metrics["name"] == "instances"].max()


@pytest.mark.slow
@pytest.mark.usefixtures("two_idle_cores")
@pytest.mark.parametrize(("max_sessions", "run_count"), [(128, 12), (3, 4)])
def test_distant_runs_overlap_up_to_declared_limit(
    run, serve, instance_directory, max_sessions, run_count
):
    server = serve(
        "env", COUNTED, f"-Edirectory={instance_directory}", "--max-sessions", max_sessions
    )
    flags = {"runs": run_count, "steps": 250}
    with closing(TcpProxy(server.address, round_trip=0.02)) as proxy:
        results = run(AGENT, proxy.address, workers=None, transport="grpc", **flags)
    assert "the server is full" not in server.log.read_text()
    assert count_peak_instances(results) > min(run_count, max_sessions) * 2 / 3
    expected = run(AGENT, f"{COMPONENTS}:Corridor", in_process=True, **flags)
    assert results.episodes.tolist() == expected.episodes.tolist()


@pytest.mark.slow
@pytest.mark.usefixtures("two_idle_cores")
def test_sleeping_simulators_overlap_in_separate_processes(run, instance_directory):
    options = {"directory": str(instance_directory), "delay": 0.05}
    results = run("random", COUNTED, env_options=options, runs=8, steps=100, workers=None)
    assert count_peak_instances(results) > 4  # Instances are counted by process id.


@pytest.mark.slow
@pytest.mark.usefixtures("two_idle_cores")
def test_local_rig_does_not_overlap(run, instance_directory):
    options = {"directory": str(instance_directory), "delay": 0.05}
    rig = f"{COMPONENTS}:CountedRig"
    results = run("random", rig, env_options=options, runs=4, steps=80, workers=None)
    assert count_peak_instances(results) <= 2


@pytest.mark.slow
def test_refused_session_reduces_concurrency(run, serve, caplog):
    server = serve("env", f"{COMPONENTS}:Corridor", "-Edelay=0.01", "--max-sessions", 2)
    with RemoteEnv(server.address) as other_client:
        other_client.reset()
        results = run("random", server.address, runs=3, steps=200, workers=2)
    assert "Continuing with fewer runs at a time" in caplog.text
    assert results.runs["outcome"].tolist() == ["finished"] * 3
