"""A server runs each session of a user's code in a new process."""

import os
import re
import signal

import numpy as np
import psutil
import pytest

from rlwire.glue.errors import LimitError, PeerLostError, PeerTimeoutError, UserCodeError
from rlwire.glue.interfaces import RunInfo, Timestep
from rlwire.glue.process.child import count_cores
from rlwire.glue.transport.address import ClientOptions
from rlwire.gym import RemoteEnv
from support import RLWIRE, RunningServer, wait_until
from support.grpc_servers import connect_agent, connect_environment
from support.processes import has_exited, list_descendant_pids

SIMULATOR = """
import ctypes, os, pathlib, signal, threading, time
import gymnasium
from gymnasium import spaces

REVISION = 1

class Simulator(gymnasium.Env):
    observation_space = spaces.Discrete(1)
    action_space = spaces.Discrete(6)
    fails_to_close = slow_to_close = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        is_main_thread = threading.current_thread() is threading.main_thread()
        info = {"pid": os.getpid(), "is_main_thread": is_main_thread}
        return 0, info | {"revision": REVISION, "hash": hash(b"state")}

    def step(self, action):
        if action == 1:
            raise RuntimeError("the solver diverged")
        if action == 2:
            ctypes.string_at(0)
        if action == 3:
            time.sleep(600)
        self.fails_to_close = action == 4
        self.slow_to_close = action == 5
        return 0, 1.0, False, False, {}

    def message(self, text):
        return text

    def close(self):
        if self.fails_to_close:
            raise OSError("the device is disconnected")
        if self.slow_to_close:
            os.kill(os.getpid(), signal.SIGTERM)  # As if the server had just sent it.
            time.sleep(0.01)
            pathlib.Path("closed").touch()

class Shared(Simulator):
    shareable = True

def make_simulator():
    return Simulator()

class Learner:
    def __init__(self, folder=None):
        self.folder = folder
    def start(self, observation): return 0
    def step(self, reward, observation): return 0
    def end(self, reward): pass
    def message(self, text): return str(self.folder)
"""
TRANSPORTS = pytest.mark.parametrize("transport", ["auto", "grpc"])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    directory = tmp_path_factory.mktemp("simulator")
    (directory / "simulator.py").write_text(SIMULATOR)
    # As on macOS and from Python 3.14, passing a descriptor over a connection takes a reply.
    (site := directory / "site").mkdir()
    (site / "sitecustomize.py").write_text(
        "from multiprocessing import reduction\nreduction.ACKNOWLEDGE = True"
    )
    command = [*RLWIRE, "env", "simulator.py:make_simulator"]
    running_server = RunningServer(command, directory / "log", {"PYTHONPATH": str(site)}, directory)
    (directory / "simulator.py").write_text(SIMULATOR.replace("REVISION = 1", "REVISION = 2"))
    yield running_server
    running_server.stop()


@pytest.fixture
def simulator_file(tmp_path):
    (tmp_path / "simulator.py").write_text(SIMULATOR)


def collect_reset_infos(server, transport):
    """Return the infos of two concurrent sessions, followed by those of two later ones."""
    infos = []
    for _ in range(2):
        with (
            RemoteEnv(server.address, transport=transport) as first,
            RemoteEnv(server.address, transport=transport) as second,
        ):
            infos += [env.reset()[1] for env in (first, second)]
    return infos


@TRANSPORTS
def test_each_session_runs_on_main_thread_of_new_process(server, transport):
    infos = collect_reset_infos(server, transport)
    assert all(info["is_main_thread"] for info in infos)
    assert len({info["pid"] for info in infos} - {server.process.pid}) == 4


def test_sessions_run_original_source_with_equal_hashes(server):
    infos = collect_reset_infos(server, "auto")
    assert [info["revision"] for info in infos] == [1] * 4
    assert len({info["hash"] for info in infos}) == 1


@TRANSPORTS
def test_capability_of_factory_function_result_is_served(server, transport):
    with RemoteEnv(server.address, transport=transport) as env:
        assert env.message("hello") == "hello"  # Only an instance shows that it has this method.


@TRANSPORTS
@pytest.mark.parametrize(("action", "message"), [(1, "the solver diverged"), (2, "signal 11")])
def test_failure_ends_only_its_session_and_has_traceback(server, transport, action, message):
    with RemoteEnv(server.address, transport=transport) as env, RemoteEnv(server.address) as other:
        other.reset()
        env.reset()
        with pytest.raises(UserCodeError, match=message) as failure:
            env.step(action)
        assert "simulator.py" in failure.value.traceback and "in step" in failure.value.traceback
        assert other.step(0)[1] == 1


@pytest.mark.parametrize(
    ("transport", "signal_number"), [("auto", signal.SIGKILL), ("grpc", signal.SIGTERM)]
)
def test_killed_child_raises_peer_lost_error(server, transport, signal_number):
    with RemoteEnv(server.address, transport=transport) as env:
        os.kill(pid := env.reset()[1]["pid"], signal_number)
        wait_until(lambda: has_exited(pid))
        with pytest.raises(PeerLostError, match="the process of"):
            env.step(0)


@pytest.mark.slow
def test_hung_child_is_terminated_before_its_slot_is_reused(serve, simulator_file):
    server = serve("env", "simulator.py:Simulator", "--max-sessions=1")
    pids = []
    for transport in "auto", "grpc":
        with RemoteEnv(server.address, transport=transport) as env:
            assert all(map(has_exited, pids))
            pids.append(env.reset()[1]["pid"])
            env._environment.session._inner._channel.timer.timeout = 0.5
            with pytest.raises(PeerTimeoutError):
                env.step(3)
    wait_until(lambda: server.log.read_text().count("so it was stopped") == 2)
    assert len(re.findall(r'simulator.py", line \d+ in step', server.log.read_text())) == 2
    assert all(map(has_exited, pids))


@pytest.mark.slow
def test_step_timeout_excludes_start_of_child(serve, tmp_path):
    (tmp_path / "simulator.py").write_text(SIMULATOR + "time.sleep(1)")
    with connect_environment(serve("env", "simulator.py:Simulator").address, wait=60) as factory:
        factory.describe()
        factory.connection.options = ClientOptions(timeout=0.05)
        with factory.open({}, [0], [0]) as session:
            assert session.task.action_space.n == 6


@TRANSPORTS
def test_close_error_reaches_client(server, transport):
    env = RemoteEnv(server.address, transport=transport)
    env.reset()
    env.step(4)
    with pytest.raises(UserCodeError, match="the device is disconnected"):
        env.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "transport", "signal_number"),
    [
        ("Simulator", "grpc", signal.SIGKILL),
        ("Simulator", "grpc", signal.SIGTERM),
        ("Shared", "auto", signal.SIGTERM),
    ],
)
def test_sessions_close_and_children_exit_with_server(
    serve, simulator_file, tmp_path, name, transport, signal_number
):
    server = serve("env", f"simulator.py:{name}", "--drain-seconds=0")
    with RemoteEnv(server.address, transport=transport) as env:
        pids = [env.reset()[1]["pid"], server.process.pid]
        pids += list_descendant_pids(server.process.pid)
        env.step(5)
        server.process.send_signal(signal_number)
        with pytest.raises(PeerLostError):
            while name == "Shared":  # A client that keeps its session busy must not keep it open.
                env.step(5)
            wait_until(lambda: all(map(has_exited, pids)))
            env.step(5)
        wait_until(lambda: all(map(has_exited, pids)))
    assert "Traceback" not in server.log.read_text() and (tmp_path / "closed").exists()


@pytest.mark.skipif(count_cores() < 2, reason="needs two cores")
@pytest.mark.slow
@pytest.mark.cold_start
def test_second_client_of_builtin_component_gets_child_process(serve):
    server = serve("env", "acrobot")
    process = psutil.Process(server.process.pid)
    with (
        connect_environment(server.address) as first_client,
        connect_environment(server.address) as second_client,
    ):
        sessions = [first_client.open({}, [5], [0]), first_client.open({}, [5], [0])]
        assert not process.children()
        sessions.append(second_client.open({}, [5], [0]))
        assert any("child_main" in " ".join(child.cmdline()) for child in process.children())
        request = np.zeros(1, np.int32), np.ones(1, np.uint8), (np.zeros(1, np.int32),)
        np.testing.assert_equal(*(session.step(*request).observations for session in sessions[1:]))
        for session in sessions:
            session.close()


@pytest.mark.slow
def test_server_limits_and_releases_memory(serve):
    server = serve("agent", "sarsa", "--max-memory", 400)

    def get_resident_mib():
        return psutil.Process(server.process.pid).memory_info().rss / 2**20

    with RemoteEnv("acrobot") as env, connect_agent(server.address) as agents:

        def open_stepped_agent(lane_count):
            agent = agents.open({"order": "7"}, range(lane_count), env.task)
            rewards_and_observations = (
                np.full(lane_count, -1.0),
                env.task.observations.zeros(lane_count),
            )
            for step_type in (1, 2, 2):  # Learning touches the memory.
                step_types = np.full(lane_count, step_type, np.uint8)
                agent.step(
                    np.arange(lane_count, dtype=np.int32),
                    Timestep(step_types, *rewards_and_observations),
                )
            return agent

        with open_stepped_agent(1) as single_lane_agent:  # It loads the kernels too.
            lane_count = 250 * 2**20 // single_lane_agent.footprint.lane_bytes
        initial_mib = get_resident_mib()
        with open_stepped_agent(lane_count):
            with pytest.raises(LimitError, match="may use 400 MiB"):
                open_stepped_agent(lane_count)
            assert get_resident_mib() > initial_mib + 60
        wait_until(lambda: get_resident_mib() < initial_mib + 20)
        open_stepped_agent(lane_count).close()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--owned",)])
def test_only_owner_can_set_agent_directory(serve, simulator_file, tmp_path, flags):
    server = serve("agent", "simulator.py:Learner", *flags)
    directory = str(tmp_path / "files")
    with (
        RemoteEnv("mountain-car") as env,
        connect_agent(server.address) as agents,
        agents.open({}, [0], env.task, [RunInfo(0, directory)]) as agent,
    ):
        assert (agent.message(0, "") == directory) == bool(flags)
