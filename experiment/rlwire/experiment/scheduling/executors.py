"""The interface of executors, and the executor that needs no other process."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import override

from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.connections.links import Connections
from rlwire.experiment.work_item import WorkEvent, WorkItem
from rlwire.glue.interfaces import Closeable


class Executor(Closeable, ABC):
    """Executes one work item at a time. Another thread may close it meanwhile."""

    @abstractmethod
    def execute_item(self, item: WorkItem) -> Generator[WorkEvent]:
        """Yield the events of the item's operation. Closing the generator cancels it."""

    def stop(self) -> None:
        """Begin to close without waiting, so that many executors can close at once."""


class InlineExecutor(Executor):
    """Executes work items in the thread that reads their events."""

    def __init__(self, launch: LaunchOptions) -> None:
        self.connections = Connections(launch)

    @override
    def execute_item(self, item: WorkItem) -> Generator[WorkEvent]:
        yield from item.operation(self.connections, item, None)

    @override
    def stop(self) -> None:
        self.connections.stop()

    @override
    def close(self) -> None:
        self.connections.close()
