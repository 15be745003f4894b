"""External programs exit with their parent, with and without process groups."""

import subprocess
import sys
from pathlib import Path

import pytest

from rlwire.experiment.connections.processes import ServerProcess, spawn_server
from rlwire.glue.errors import OptionError, PeerTimeoutError
from rlwire.glue.process.child import Child, split_command
from rlwire.glue.protocol.remote import RemoteEnvironmentFactory
from rlwire.glue.transport.address import ClientOptions
from support import find_free_port, wait_until
from support.processes import has_exited, list_descendant_pids

# It ignores SIGTERM, and so does the child that it starts in a new session.
IGNORES_SIGTERM = """
import os, signal, subprocess, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
print(os.getpid(), child.pid, flush=True)
time.sleep(600)
"""
PARENT = f"""
import sys
from rlwire.glue.process.child import Child
with Child([sys.executable, "-IS", "-c", {IGNORES_SIGTERM!r}]):
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    "has_groups", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["groups", "no-groups"]
)
@pytest.mark.parametrize("is_killed", [True, False], ids=["killed", "closed"])
def test_descendants_exit_with_parent(has_groups, is_killed, monkeypatch, tmp_path):
    if not has_groups:
        Path("sitecustomize.py").write_text("import os\ndel os.killpg")
        monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PARENT], **pipes) as parent:
        started_pids = set(map(int, parent.stdout.readline().split()))
        descendant_pids = list_descendant_pids(parent.pid)
        assert len(started_pids) == 2
        assert started_pids < set(descendant_pids)
        if is_killed:
            parent.kill()
    wait_until(lambda: all(map(has_exited, descendant_pids)))


@pytest.mark.parametrize(("status", "is_kill"), [(3, False), (15, True), (143, True)])
def test_exit_status_of_sigterm_counts_as_kill(status, is_kill):
    with Child([sys.executable, "-IS", "-c", f"raise SystemExit({status})"]) as child:
        child.wait(60)
        assert child.describe_exit_status() == f"exited with status {status}"
        assert child.was_killed() == is_kill


def test_command_is_split_without_shell_expansion():
    assert split_command("cmd:a 'b c' $HOME #d;e", "cmd:") == ["a", "b c", "$HOME", "#d;e"]


def test_missing_program_raises_option_error():
    with pytest.raises(OptionError, match="cannot start no-such-program: No such file"):
        Child(["no-such-program"])


def start_printing_server(text):
    code = f"import time; print({text!r}); time.sleep(600)"
    return ServerProcess([sys.executable, "-S", "-c", code], "it")


@pytest.mark.parametrize(
    "text",
    [
        "Listening on 127.0.0.1:5001",
        "INFO: Server started, LISTENING ON port 5001.",
        "listening on all cylinders\nNow listening on: http://127.0.0.1:5001/",
    ],
)
def test_address_is_parsed_from_listening_line(text):
    with start_printing_server(text) as server:
        assert str(server.wait_for_address(ClientOptions(wait=60))) == "127.0.0.1:5001"


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]"])
def test_wildcard_host_is_replaced_by_localhost(host):
    with start_printing_server(f"Listening on {host}:5001") as server:
        assert str(server.wait_for_address(ClientOptions(wait=60))) == "localhost:5001"


@pytest.mark.slow
def test_spawned_server_ignores_listening_line_of_user_code(tmp_path, monkeypatch):
    """The simulator prints another port as it loads. Its code must also leave no temporary file."""
    Path("simulator.py").write_text(
        f"print('Simulator listening on port {find_free_port()}')\n"
        "from gymnasium.envs.toy_text import CliffWalkingEnv\n"
        "class Cliff(CliffWalkingEnv): pass"
    )
    (temporary_directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary_directory))
    options = ClientOptions(wait=0, token="secret")
    with (
        spawn_server("environment", "simulator.py:Cliff", [], options.token) as server,
        RemoteEnvironmentFactory(server.wait_for_address(options), options) as factory,
    ):
        assert "Cliff" in factory.describe().name
        assert not list(temporary_directory.iterdir())


def test_silent_server_times_out_after_its_output_is_shown(capsys):
    with start_printing_server("compiling") as server:
        wait_until(lambda: "compiling" in capsys.readouterr().err)
        with pytest.raises(PeerTimeoutError, match=r"within 0\.1 s.*--wait allows longer"):
            server.wait_for_address(ClientOptions(wait=0.1))
