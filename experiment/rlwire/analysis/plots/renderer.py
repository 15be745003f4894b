"""A second process that draws figures for the command line.

Importing Matplotlib takes longer than a short experiment does. A command therefore forks as it
starts, and the fork imports Matplotlib on another core. It then draws the figures that it is sent.
This module imports no large library, so that the fork precedes their threads.
"""

import gc
import importlib
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

from rlwire.glue.process.fork_safety import CAN_FORK, fork_process

# One job is being drawn and one is waiting, so that the process is never idle.
_MAX_PENDING_JOBS = 2


class _Renderer:
    """The parent's end of the fork."""

    def __init__(self) -> None:
        self._connection, child_connection = Pipe()
        self._pid = fork_process()
        if not self._pid:
            self._connection.close()
            _serve_jobs(child_connection)
        child_connection.close()
        self._thread = ThreadPoolExecutor(1)
        self._futures: list[Future[Any]] = []

    def is_busy(self) -> bool:
        self._futures = [future for future in self._futures if not future.done()]
        return len(self._futures) >= _MAX_PENDING_JOBS

    def submit_job[Result](self, job: Callable[[], Result]) -> Future[Result | None]:
        """Return the future result of `job`, which is None if the job or the process fails."""
        future = self._thread.submit(self._exchange_job, bytes(ForkingPickler.dumps(job)))
        self._futures.append(future)
        return future

    def close(self) -> None:
        os.kill(self._pid, signal.SIGKILL)
        self._thread.shutdown(cancel_futures=True)
        self._connection.close()
        os.waitpid(self._pid, 0)

    def _exchange_job(self, pickled_job: bytes) -> Any:
        with suppress(EOFError, OSError):
            self._connection.send_bytes(pickled_job)
            return self._connection.recv()
        return None


_renderer: _Renderer | None = None


@contextmanager
def fork_renderer() -> Iterator[None]:
    """Give `start_drawing` a second process, if there is a core for it. Enter before any thread."""
    global _renderer
    if not CAN_FORK or os.process_cpu_count() == 1:
        yield
        return
    _renderer = _Renderer()
    try:
        yield
    finally:
        _renderer.close()
        _renderer = None


def preload_matplotlib() -> None:
    """Import Matplotlib now, unless another process will draw."""
    if not _renderer:
        for module in ("figure", "style", "backends.backend_agg"):
            importlib.import_module(f"matplotlib.{module}")


def start_drawing[Result](job: Callable[[], Result]) -> Callable[[], Result]:
    """Start the picklable `job`, and return the function that waits for its result.

    The job runs in this process, at once, if the renderer is absent or busy. It also runs here if
    it fails there, so that its error is raised in the usual way.
    """
    if not _renderer or _renderer.is_busy():
        result = job()
        return lambda: result
    future = _renderer.submit_job(job)
    return lambda: future.result() or job()


def _serve_jobs(connection: Connection[Any, Any]) -> NoReturn:
    """Run jobs until the parent exits. After any error, the parent draws the figures itself."""
    try:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_DFL)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Its idle threads would spin for a while.
        gc.disable()  # Imports create many objects and no garbage.
        from rlwire.analysis.plots.curve_drawing import warm_up_matplotlib

        warm_up_matplotlib()
        gc.freeze()
        gc.enable()
        while True:
            connection.send(connection.recv()())
    finally:
        os._exit(0)
