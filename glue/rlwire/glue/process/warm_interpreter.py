"""An interpreter that stays ready between the experiments of one program.

A runner's root takes over a second to import its libraries, which a loop of short experiments
would pay each time. So each root is a fork of an interpreter that has imported only those
libraries. It never loads anything else, so no experiment can affect a later one through it.
"""

import atexit
import os
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rlwire.glue.process.fork_safety import CAN_FORK
from rlwire.glue.process.runner import Runner, Template, create_interpreter_template

IDLE_SECONDS = 30.0

_INHERITED_STATUS_FIELDS = ("Umask", "Uid", "Gid", "Groups", "Cpus_allowed")

# At most one idle interpreter, by the id of the process that owns it. A fork inherits no ownership.
_idle_interpreters: dict[int, _IdleInterpreter] = {}


class _IdleInterpreter:
    """Holds `template` until it is taken, or has been idle for `IDLE_SECONDS`."""

    def __init__(self, template: Template, key: Hashable) -> None:
        self.template = template
        self.key = key
        self.timer = threading.Timer(IDLE_SECONDS, close_idle_interpreter)
        self.timer.daemon = True

    def close(self) -> None:
        self.timer.cancel()
        self.template.close()


@contextmanager
def open_warm_runner(module: str) -> Iterator[Runner]:
    """Yield a runner for `module` in the working directory, and keep its interpreter afterwards."""
    directory = os.getcwd()
    if not CAN_FORK:
        with Runner(module, directory) as runner:
            yield runner
        return
    key = module, directory, _describe_inherited_state()
    template = _take_idle_template(key) or create_interpreter_template(module, directory)
    try:
        with Runner(module, directory, template) as runner:
            yield runner
    finally:
        _keep_template(template, key)


@atexit.register
def close_idle_interpreter() -> None:
    """End this process's idle interpreter, if it has one."""
    if idle := _idle_interpreters.pop(os.getpid(), None):
        idle.close()


def _take_idle_template(key: Hashable) -> Template | None:
    if not (idle := _idle_interpreters.pop(os.getpid(), None)):
        return None
    if idle.key != key:
        idle.close()
        return None
    idle.timer.cancel()
    return idle.template


def _keep_template(template: Template, key: Hashable) -> None:
    """Make `template` the idle one, unless it has not loaded or another thread has kept one."""
    idle = _IdleInterpreter(template, key)
    if template.can_fork() and _idle_interpreters.setdefault(os.getpid(), idle) is idle:
        idle.timer.start()
    else:
        idle.close()


def _describe_inherited_state() -> Hashable:
    """Return what a new child would inherit. An interpreter is reused only while it is equal."""
    status_lines = Path("/proc/self/status").read_text(errors="replace").splitlines()
    return (
        frozenset(os.environ.items()),
        (_identify_file("."), _identify_file(1), _identify_file(2)),
        tuple(line for line in status_lines if line.startswith(_INHERITED_STATUS_FIELDS)),
        Path("/proc/self/limits").read_text(),
        os.getpriority(os.PRIO_PROCESS, 0),
    )


def _identify_file(path_or_descriptor: str | int) -> tuple[int, int] | None:
    try:
        status = os.stat(path_or_descriptor)
    except OSError:  # A daemon may have closed its standard streams.
        return None
    return status.st_dev, status.st_ino
