"""`run`, the servers and `report` work without the modules and calls that Windows lacks."""

import errno
import os
import sys
from pathlib import Path

import pytest

from rlwire.experiment import load
from rlwire.experiment.storage.directories import lock_directory
from rlwire.glue.errors import OptionError
from rlwire.glue.process.child import count_cores
from support import assert_same_rows, get_case_spec, run_cli

# As `sitecustomize`, this also applies to workers and servers. Libraries that select their code by
# the platform's name are imported before the POSIX calls are removed.
WITHOUT_POSIX = """
import asyncio, os, pathlib, signal, socket, subprocess, sys
import psutil

for name in "fcntl grp pty pwd resource termios tty".split():
    sys.modules[name] = None
for module, names in (
    (os, "fork killpg setsid setpgid getpgid getpgrp mkfifo memfd_create eventfd pipe2 nice "
         "sched_getaffinity sched_setaffinity sched_setscheduler sched_yield getloadavg fchmod"),
    (signal, "SIGHUP SIGALRM SIGUSR1 SIGPIPE SIGCHLD alarm setitimer pthread_kill"),
    (socket, "AF_UNIX SO_PEERCRED send_fds recv_fds"),
):
    for name in names.split():
        if hasattr(module, name):
            delattr(module, name)
# A Windows pipe is not made from a Unix socket.
socket.socketpair = lambda *_, pair=socket.socketpair: pair(1)
"""


@pytest.fixture
def non_posix_environment(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(WITHOUT_POSIX)
    return {"PYTHONPATH": str(tmp_path / "site")}


@pytest.mark.slow
def test_commands_work_without_posix(non_posix_environment, run, serve, start_program):
    check = "import os; print('listening on', hasattr(os, 'fork'))"
    assert start_program(sys.executable, "-c", check, env=non_posix_environment).address == "False"

    expected = run("sarsa", get_case_spec("Walk"), runs=2, episodes=3, in_process=True)
    server = serve("env", get_case_spec("Walk"), env=non_posix_environment).address
    flags = "--agent", "sarsa", "--runs", 2, "--episodes", 3, "--no-picture"
    for command in (
        ("run", *flags, "--env", get_case_spec("Walk"), "--workers", 2, "--out", "workers"),
        ("run", *flags, "--env", server, "--spawn", "--out", "servers"),
        ("resume", "workers", "--no-picture"),
        ("report", "workers"),
    ):
        result = run_cli(*command, env=non_posix_environment)
        assert result.returncode == 0, result.stderr
    for directory in ("workers", "servers"):
        assert_same_rows(load(directory), expected)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_directory_lock_works_without_flock(monkeypatch):
    def raise_unsupported(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", raise_unsupported)
    with (
        lock_directory(Path()),
        pytest.raises(OptionError, match="another controller"),
        lock_directory(Path()),
    ):
        pass
    with lock_directory(Path()):
        pass


def test_container_quota_limits_core_count(monkeypatch):
    quota_path = "/sys/fs/cgroup/cpu.max"
    original_exists = os.path.exists
    original_open = open
    Path("cpu.max").write_text("100000 100000")
    with monkeypatch.context() as patch:
        patch.setattr("os.path.exists", lambda path: path == quota_path or original_exists(path))
        patch.setattr(
            "builtins.open",
            lambda path, *args, **kwargs: original_open(
                "cpu.max" if path == quota_path else path, *args, **kwargs
            ),
        )
        patch.setattr("os.cpu_count", lambda: 64)
        assert count_cores() == 1
