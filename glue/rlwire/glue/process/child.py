"""Child processes that exit with their parent, even if it is killed, on any operating system."""

import os
import shlex
import signal
import subprocess
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any, Self, override

from rlwire.glue.errors import OptionError
from rlwire.glue.process import watchdog
from rlwire.glue.process.signals import TERMINATED_STATUS

SIGKILL_STATUS = -9

_MAX_TAIL_LINES = 50
_MAX_LINE_LENGTH = 10_000
_KILLED_STATUSES = (
    SIGKILL_STATUS,
    -signal.SIGTERM,
    -signal.SIGINT,
    TERMINATED_STATUS,
    signal.SIGTERM,  # On Windows, a killed process has the signal's number as its exit status.
)


def get_module_command(module: str) -> list[str]:
    """Return the command that runs an rlwire module, which a user's files cannot shadow."""
    return [sys.executable, "-P", "-m", module]


def count_cores() -> int:
    """Count the cores that this process's affinity and its container's quota allow."""
    from loky import cpu_count

    return int(cpu_count())


def split_command(spec: str, prefix: str) -> list[str]:
    """Split a spec such as `cmd:node agent.js`, without its `prefix`, as a shell would."""
    lexer = shlex.shlex(spec.removeprefix(prefix), posix=True)
    lexer.whitespace_split = True
    lexer.commenters = ""
    if os.name == "nt":  # A backslash is a path separator there.
        lexer.escape = ""
    try:
        arguments = list(lexer)
    except ValueError as error:
        raise OptionError(f"cannot read the command in {spec}: {error}.") from None
    if not arguments:
        raise OptionError(f"{prefix} needs a command, such as '{prefix}./my_program'.")
    return arguments


class SupervisedProcess(ABC):
    """A process that is terminated together with its descendants. Its methods are thread-safe."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._tree = watchdog.ProcessTree(pid)
        self._close_lock = threading.Lock()
        self._is_stopping = False
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @abstractmethod
    def wait(self, seconds: float = watchdog.SECONDS_TO_EXIT) -> int | None:
        """Return the exit status, or None if the process is still running after `seconds`."""

    @abstractmethod
    def _release(self) -> None:
        """Kill whatever remains of the process tree, and free this object's resources."""

    def stop(self) -> None:
        """Send SIGTERM without waiting. It is sent once: many programs abort on a second one."""
        if not self._is_stopping:
            self._is_stopping = True
            self._tree.terminate()

    def kill(self) -> None:
        """Kill the process tree without waiting. `close` must still be called."""
        if not self._is_closed:
            self._tree.kill()

    def describe_exit_status(self) -> str:
        """Wait briefly for the exit, and describe it, as in "exited with status 1"."""
        if (status := self.wait()) is None:
            return "stopped answering"
        if status >= 0:
            return f"exited with status {status}"
        return f"was ended by signal {-status} ({signal.strsignal(-status)})"

    def was_killed(self) -> bool:
        """Return whether another process ended this one, as opposed to a crash in its code."""
        return self.wait() in _KILLED_STATUSES

    def close(self) -> None:
        """Terminate the process tree, and kill it if it outlasts the grace period."""
        with self._close_lock:
            if self._is_closed:
                return
            try:
                self.stop()
                self.wait()
            finally:  # A second Ctrl-C skips only the wait.
                self._release()
                self._is_closed = True


class Child(SupervisedProcess):
    """An external program, whose process tree exits on `close` or when this process exits.

    Ctrl-C at the terminal does not reach it.

    Args:
        command: The program and its arguments.
        **popen_options: Passed to `subprocess.Popen`. `stdin` is empty by default.

    Attributes:
        process: The `subprocess.Popen` object.
    """

    def __init__(self, command: Sequence[str], **popen_options: Any) -> None:
        popen_options.setdefault("stdin", subprocess.DEVNULL)
        self._watchdog = _Watchdog.acquire()
        try:
            self.process = _start_process_group(command, **popen_options)
        except BaseException as error:
            self._watchdog.release()
            if isinstance(error, OSError):
                raise OptionError(f"cannot start {command[0]}: {error.strerror}.") from None
            raise
        self._watchdog.send_pid(self.process.pid)
        super().__init__(self.process.pid)

    @override
    def wait(self, seconds: float = watchdog.SECONDS_TO_EXIT) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(seconds)
        return self.process.returncode

    @override
    def _release(self) -> None:
        self.kill()
        self.process.wait()
        self._watchdog.send_pid(-self.pid)
        self._watchdog.release()


def _start_process_group(command: Sequence[str], **popen_options: Any) -> subprocess.Popen[Any]:
    if hasattr(os, "killpg"):
        return subprocess.Popen(command, process_group=0, **popen_options)
    flags = getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0)
    return subprocess.Popen(command, creationflags=flags, **popen_options)


class _Watchdog:
    """The `watchdog` process, which all children share. It runs only while there is a child."""

    _lock = threading.Lock()
    _by_parent_pid: dict[int, _Watchdog] = {}  # A fork of this process needs its own.

    def __init__(self) -> None:
        self._child_count = 0
        self._process = _start_process_group(
            [sys.executable, "-P", watchdog.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
        )

    @classmethod
    def acquire(cls) -> _Watchdog:
        with cls._lock:
            if os.getpid() not in cls._by_parent_pid:
                cls._by_parent_pid[os.getpid()] = cls()
            instance = cls._by_parent_pid[os.getpid()]
            instance._child_count += 1
        return instance

    def send_pid(self, pid: int) -> None:
        """Register the child `pid`, or unregister the child `-pid`."""
        assert self._process.stdin is not None
        with suppress(OSError):  # The watchdog was killed. `Child.close` works without it.
            self._process.stdin.write(b"%+d\n" % pid)

    def release(self) -> None:
        with self._lock:
            self._child_count -= 1
            if not self._child_count:
                self._by_parent_pid.pop(os.getpid(), None)
                self._process.kill()
                self._process.communicate()


class OutputForwarder:
    """Copies a child's output to standard error, and keeps its last lines for error messages.

    Args:
        stream: The pipe that the child writes to.
        on_line: Called with each line. The line is copied only if it returns True.
    """

    def __init__(self, stream: IO[bytes], on_line: Callable[[str], bool] = bool) -> None:
        self._last_lines: deque[str] = deque(maxlen=_MAX_TAIL_LINES)
        self._thread = threading.Thread(
            target=self._copy_lines, args=(stream, on_line), daemon=True
        )
        self._thread.start()

    def has_ended(self) -> bool:
        """Return whether the stream has reached its end."""
        return not self._thread.is_alive()

    def read_last_lines(self) -> str:
        """Return the last lines of the output. Call this after the child has exited."""
        self._thread.join(watchdog.SECONDS_TO_EXIT)
        return "".join(self._last_lines.copy())

    def _copy_lines(self, stream: IO[bytes], on_line: Callable[[str], bool]) -> None:
        with stream, open(stream.fileno(), errors="replace", closefd=False) as text:
            while line := text.readline(_MAX_LINE_LENGTH):
                self._last_lines.append(line)
                if on_line(line):
                    with suppress(OSError, ValueError, AttributeError):  # The terminal is closed.
                        sys.stderr.write(line)
