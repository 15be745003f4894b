import itertools
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
from hypothesis import HealthCheck, settings

import rlwire.experiment
from rlwire.glue.process.warm_interpreter import close_idle_interpreter
from support import FAULTY_SERVER, RLWIRE, RunningServer
from support.warm_start import EXECUTE_CHILD, start_processes_warm

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=50,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")
# A shell makes its background jobs ignore Ctrl-C, and the tests' processes would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--cold-start", action="store_true", help="mark every test as cold_start")


def pytest_configure(config):
    config.addinivalue_line("markers", "cold_start: each process is a new interpreter, not a fork")


@pytest.fixture(autouse=True, scope="session")
def _start_processes_warm(request):
    if sys.platform != "linux" or request.config.getoption("--cold-start"):
        yield
        return
    with start_processes_warm():
        yield


@pytest.fixture(autouse=True)
def _honour_cold_start_marker(request, monkeypatch):
    if request.node.get_closest_marker("cold_start"):
        monkeypatch.setattr(subprocess.Popen, "_execute_child", EXECUTE_CHILD)


@pytest.fixture(autouse=True)
def _isolate_environment_variables():
    """Dask's clusters, and commands that run in this process, set variables and leave them."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True, scope="session")
def _isolate_signing_key(tmp_path_factory):
    """Keep the signing key in a temporary directory, not in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(autouse=True)
def _isolate_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RLWIRE_TOKEN", raising=False)


@pytest.fixture(autouse=True)
def _close_idle_interpreter():
    """Other tests count the children of this process."""
    yield
    close_idle_interpreter()


@pytest.fixture(autouse=True)
def _disable_gc_freeze(monkeypatch):
    """A command that runs in this process would hide objects from Hypothesis's reference checks."""
    monkeypatch.setattr("gc.freeze", lambda: None)


@pytest.fixture
def snapshot_every_step(monkeypatch):
    """With a tiny `snapshot_seconds`, the loop then takes one after each step."""
    monkeypatch.setattr("rlwire.glue.loop.snapshot_schedule._TIME_SHARE", float("inf"))
    monkeypatch.setattr("rlwire.glue.loop.execution.SECONDS_PER_REPORT", 0.0)


def _manage_servers(log_directory):
    started = []

    def start(*command, **settings):
        started.append(
            RunningServer(command, log_directory / f"server-{len(started)}.log", **settings)
        )
        return started[-1]

    yield start
    for server in started:
        server.stop()


@pytest.fixture
def start_program(tmp_path_factory):
    """Start any program that prints the "listening on" line, for this test."""
    yield from _manage_servers(tmp_path_factory.mktemp("logs"))


@pytest.fixture
def serve(start_program):
    """serve("env", "acrobot", ...) starts one of our servers, for this test."""
    return lambda *arguments, **settings: start_program(*RLWIRE, *arguments, **settings)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """shared("env", "acrobot") is the address of a server that all tests use. Do not stop it."""
    addresses = {}
    for start in _manage_servers(tmp_path_factory.mktemp("logs")):

        def get_address(*arguments, start=start):
            if arguments not in addresses:
                addresses[arguments] = start(*RLWIRE, *arguments).address
            return addresses[arguments]

        yield get_address


@pytest.fixture(scope="session")
def faulty_server(tmp_path_factory):
    """The address of `support/faulty_server.py`, which is both an agent and an environment."""
    for start in _manage_servers(tmp_path_factory.mktemp("logs")):
        yield start(sys.executable, FAULTY_SERVER).address


@pytest.fixture
def run(tmp_path):
    """`rlwire.experiment.run` into a new directory, with one worker and no plot."""
    directory_indices = itertools.count()

    def run_experiment(agent, env, **flags):
        output_directory = tmp_path / f"out-{next(directory_indices)}"
        defaults = {"out": output_directory, "workers": 1, "picture": False}
        return rlwire.experiment.run(agent, env, **defaults | flags)

    return run_experiment
