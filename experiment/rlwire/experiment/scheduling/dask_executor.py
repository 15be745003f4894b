"""The executor for a Dask cluster, whose workers need rlwire but not the controller's disk.

Events return while an item runs, through one bounded queue on the Dask scheduler. A worker
therefore holds only a few megabytes of them, and its loss costs only the steps since a snapshot.
"""

import pickle
import queue
import threading
import time
import uuid
from collections.abc import Generator
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any, override

from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.scheduling.dask_task import DaskTask, close_idle_executors
from rlwire.experiment.scheduling.executors import Executor
from rlwire.experiment.scheduling.process_executor import PickledItem
from rlwire.experiment.work_item import WorkEvent, WorkItem
from rlwire.glue.errors import (
    OptionError,
    PeerLostError,
    RlwireError,
    format_error,
    format_sentence,
)
from rlwire.glue.interfaces import Closeable
from rlwire.glue.waiting import wait_until

_POLL_SECONDS = 1.0
_CLOSE_SECONDS = 10.0
_MAX_QUEUED_MESSAGES = 8

_Inbox = queue.Queue[tuple[str, bytes]]  # The id of a task's attempt, and some pickled events.


class DaskCluster(Closeable):
    """The connection to a Dask scheduler, which all of an experiment's executors share.

    Args:
        target: A scheduler's address, a cluster or a `Client`. The last two are left open.
        launch: How the workers start or connect to components.
    """

    def __init__(self, target: Any, launch: LaunchOptions) -> None:
        try:
            import distributed
        except ImportError:
            raise OptionError("--dask needs Dask. Install rlwire with its dask extra.") from None
        client_options = launch.client_options
        # Dask's traffic is seldom encrypted, so each worker reads its own token.
        self.launch = replace(
            launch, client_options=replace(client_options, token=""), private_token=""
        )
        self._resources = ExitStack()
        self.client = target
        if not isinstance(target, distributed.Client):
            try:
                timeout = max(client_options.wait, 1)
                self.client = distributed.Client(target, timeout=timeout, set_as_default=False)
            except (OSError, ValueError, TypeError, RuntimeError) as error:
                raise OptionError(
                    f"no Dask scheduler responds at {target!s:.200}: {format_sentence(error)} "
                    "From Python, dask= also takes a cluster or a Client."
                ) from None
            self._resources.callback(self.client.close)
        self.queue_name = f"rlwire-{uuid.uuid4().hex}"
        self.inboxes: dict[str, _Inbox] = {}  # By task name.
        self._queue = distributed.Queue(self.queue_name, self.client, _MAX_QUEUED_MESSAGES)
        self._thread_count = 0
        self._last_count_time = 0.0
        self.reader = threading.Thread(target=self._route_messages, daemon=True)
        self.reader.start()

    def count_threads(self) -> int:
        """Return the number of worker threads, as of at most a second ago."""
        if time.monotonic() > self._last_count_time + _POLL_SECONDS:
            try:
                self._thread_count = int(sum(self.client.nthreads().values()))
            except Exception as error:
                raise RlwireError(f"lost the Dask scheduler: {format_error(error)}") from None
            self._last_count_time = time.monotonic()
        return self._thread_count

    def wait_for_threads(self) -> int:
        """Return the number of worker threads, after waiting up to the timeout for the first."""
        options = self.launch.client_options
        notice = f"waiting for a Dask worker, for up to {options.timeout:g} s"
        thread_count = wait_until(
            self.count_threads, options.timeout, on_slow=lambda: options.notify(notice)
        )
        if not thread_count:
            raise RlwireError(f"the Dask cluster has had no workers for {options.timeout:g} s.")
        return thread_count

    def cancel_task(self, name: str) -> None:
        """Tell the task `name`, if it is still running, that its events are not needed."""
        from distributed import Event

        if self.inboxes.pop(name, None):
            with suppress(Exception):
                Event(name, self.client).clear()

    @override
    def close(self) -> None:
        with self._resources, suppress(Exception):  # The cluster may have shut down already.
            if self.reader.is_alive():
                for name in list(self.inboxes):
                    self.cancel_task(name)
                self._queue.put(None)
                self.reader.join(_CLOSE_SECONDS)
                self._queue.close()
                self.client.run(close_idle_executors, self.queue_name, on_error="ignore")

    def _route_messages(self) -> None:
        with suppress(Exception):  # The executors detect that this thread has ended.
            while message := self._queue.get():
                name, attempt_id, pickled_events = message
                while inbox := self.inboxes.get(name):
                    with suppress(queue.Full):
                        inbox.put((attempt_id, pickled_events), timeout=_POLL_SECONDS)
                        break


class DaskExecutor(Executor):
    """Executes each work item on whichever of the cluster's threads Dask chooses."""

    def __init__(self, cluster: DaskCluster) -> None:
        self._cluster = cluster

    @override
    def execute_item(self, item: WorkItem) -> Generator[WorkEvent]:
        from distributed import Event

        cluster = self._cluster
        name = f"rlwire-{uuid.uuid4().hex}"
        pickled_item = PickledItem.from_item(item, cluster.launch)
        task = DaskTask(pickled_item, cluster.launch, cluster.queue_name, name)
        inbox = cluster.inboxes[name] = queue.Queue(1)
        try:
            try:
                Event(name, cluster.client).set()
                future = cluster.client.submit(task, key=name)
            except Exception as error:
                raise PeerLostError(
                    f"the Dask cluster refused a task: {format_error(error)}"
                ) from None
            yield from self._receive_events(future, inbox)
        finally:
            cluster.cancel_task(name)

    def _receive_events(self, future: Any, inbox: _Inbox) -> Generator[WorkEvent]:
        first_attempt_id = ""
        while True:
            try:
                attempt_id, pickled_events = inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                self._require_running(future)
                continue
            first_attempt_id = first_attempt_id or attempt_id
            if attempt_id != first_attempt_id:  # Dask restarted it, which would repeat its rows.
                raise PeerLostError("a Dask worker was lost.")
            for event in pickle.loads(pickled_events):
                if event is None:
                    return
                if isinstance(event, RlwireError):
                    raise event
                yield event

    def _require_running(self, future: Any) -> None:
        if future.status == "error":
            cause = format_error(future.exception())
            raise PeerLostError(f"the Dask cluster lost a task: {cause}") from None
        if future.status == "cancelled" or not self._cluster.reader.is_alive():
            raise PeerLostError("the Dask cluster lost a task.") from None
