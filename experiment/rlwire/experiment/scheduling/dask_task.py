"""What runs on a Dask worker: one work item, whose events go to the controller in messages."""

import pickle
import secrets
import threading
import time
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.scheduling.executors import Executor, InlineExecutor
from rlwire.experiment.scheduling.process_executor import PickledItem, ProcessExecutor
from rlwire.experiment.work_item import WorkEvent, unpickle_item
from rlwire.glue import __version__
from rlwire.glue.errors import OptionError, RlwireError
from rlwire.glue.loop.events import SavedState, Snapshot
from rlwire.glue.process.context import make_portable_error
from rlwire.glue.task import Transitions
from rlwire.glue.transport.address import read_token

_SEND_INTERVAL_SECONDS = 1.0
_CONTROLLER_TIMEOUT_SECONDS = 300  # A controller that reads nothing for this long has exited.
_IDLE_TIMEOUT_SECONDS = 60.0
_URGENT_EVENT_TYPES = Transitions | Snapshot | SavedState | RlwireError | None


class _IdleEntry(NamedTuple):
    queue_name: str  # Identifies the experiment.
    close_timer: threading.Timer


# Executors between work items, so that an experiment starts each process once.
_idle_executors: dict[Executor, _IdleEntry] = {}
_lock = threading.Lock()


class DaskTask:
    """A callable for Dask. It is one opaque object, so that Dask does not search it for keys.

    Args:
        item: The work item.
        launch: How to start or connect to its components.
        queue_name: The Dask queue that receives its events.
        name: The task's name, and that of a Dask event which is set until it is cancelled.
    """

    def __init__(
        self, item: PickledItem, launch: LaunchOptions, queue_name: str, name: str
    ) -> None:
        self._item = item
        self._launch = launch
        self._queue_name = queue_name
        self._name = name
        self._controller_version = __version__

    def __call__(self) -> None:
        """Execute the work item, and send its events."""
        from distributed import Event, Queue, get_client

        client = get_client()
        attempt_id = secrets.token_hex(8)
        is_active = Event(self._name, client)
        if not is_active.is_set():
            return
        unsent_events = []
        last_send_time = time.monotonic()
        with (
            closing(Queue(self._queue_name, client)) as outbox,
            closing(self._execute_item()) as events,
        ):
            for event in events:
                unsent_events.append(event)
                is_due = time.monotonic() > last_send_time + _SEND_INTERVAL_SECONDS
                if is_due or isinstance(event, _URGENT_EVENT_TYPES):
                    if not is_active.is_set():
                        return
                    message = self._name, attempt_id, pickle.dumps(unsent_events)
                    outbox.put(message, _CONTROLLER_TIMEOUT_SECONDS)
                    unsent_events = []
                    last_send_time = time.monotonic()

    def _execute_item(self) -> Generator[WorkEvent | RlwireError | None]:
        """Yield the item's events, and then its error or None."""
        failure = None
        executor = None
        try:
            if self._controller_version != __version__:
                raise OptionError(
                    f"a Dask worker has rlwire {__version__}, expected {self._controller_version}."
                )
            executor = self._acquire_executor()
            if isinstance(executor, ProcessExecutor):
                yield from executor.execute_pickled_item(self._item)
            else:
                assert self._launch.code is not None
                yield from executor.execute_item(unpickle_item(self._item.data, self._launch.code))
        except Exception as error:
            failure = make_portable_error(error)
        finally:
            if executor:
                self._release_executor(executor)
        yield failure

    def _acquire_executor(self) -> Executor:
        """User code gets a process, since a Dask worker's threads share theirs."""
        executor_type = ProcessExecutor if self._item.has_user_code else InlineExecutor
        with _lock:
            for executor, entry in _idle_executors.items():
                if entry.queue_name == self._queue_name and isinstance(executor, executor_type):
                    entry.close_timer.cancel()
                    del _idle_executors[executor]
                    return executor
        client_options = replace(self._launch.client_options, token=read_token())
        return executor_type(
            replace(self._launch, client_options=client_options, private_token=secrets.token_hex())
        )

    def _release_executor(self, executor: Executor) -> None:
        timer = threading.Timer(_IDLE_TIMEOUT_SECONDS, _close_if_idle, [executor])
        timer.daemon = True
        with _lock:
            _idle_executors[executor] = _IdleEntry(self._queue_name, timer)
        timer.start()


def close_idle_executors(queue_name: str) -> None:
    """Close this Dask worker's idle executors of the experiment that uses `queue_name`."""
    with _lock:
        for executor, entry in _idle_executors.items():
            if entry.queue_name == queue_name:
                entry.close_timer.cancel()
                # Dask calls this on its event loop, which must not block.
                threading.Thread(target=_close_if_idle, args=[executor]).start()


def _close_if_idle(executor: Executor) -> None:
    with _lock:
        entry = _idle_executors.pop(executor, None)
    if entry:
        executor.close()
