"""The executor that uses other processes, in which a crash or a hang costs only one run."""

import os
import threading
from collections.abc import Generator, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, override

import numpy as np

from rlwire.experiment.config.components import Component, list_members
from rlwire.experiment.config.specs import AddressSpec, BuiltinSpec, CommandSpec
from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.connections.links import Connections
from rlwire.experiment.scheduling import WORKER_MODULE
from rlwire.experiment.scheduling.executors import Executor
from rlwire.experiment.work_item import UnreachableEvent, WorkEvent, WorkItem
from rlwire.glue.errors import PeerLostError, RlwireError, UserCodeError
from rlwire.glue.interfaces import Role
from rlwire.glue.loop.events import Progress
from rlwire.glue.options import parse_options
from rlwire.glue.process.child import SIGKILL_STATUS
from rlwire.glue.process.context import RemoteCall
from rlwire.glue.process.fork_safety import CAN_FORK
from rlwire.glue.process.python_process import ProcessExitedError, PythonProcess
from rlwire.glue.process.runner import Runner, Template
from rlwire.glue.user_code.loading import is_code_spec
from rlwire.glue.user_code.payload import CodePayload
from rlwire.glue.user_code.process_setup import get_search_path

_STARTUP_SECONDS = 30.0  # Added to the timeout while a process may be importing libraries.
_MAX_TEMPLATES = 3


class PickledItem(NamedTuple):
    """A work item in a form that can be forwarded without loading any user code.

    Attributes:
        data: The pickled work item.
        timeout: The limit in seconds for each step of user code, or 0 if the process runs none.
        template_key: Equal for items that load the same code. Empty for built-in work.
        pickled_components: The components that the template must load.
        basis_specs: The specs of the users' bases that the template must import.
        command_components: The `cmd:` servers that must outlive the process of one run.
        has_user_code: Whether executing or unpickling the item loads user code.
    """

    data: bytes
    timeout: float
    template_key: Hashable
    pickled_components: bytes
    basis_specs: list[str]
    command_components: list[Component]
    has_user_code: bool

    @classmethod
    def from_item(cls, item: WorkItem, launch: LaunchOptions) -> PickledItem:
        """Pickle `item` with the code payload of `launch`."""
        members = list_members(item.components)
        timeout = 0.0
        local_components = []
        command_components = []
        if any(map(launch.runs_user_code, item.components)):
            options = launch.client_options
            timeout = options.timeout
            for component in members:
                if component.spec.is_python:
                    local_components.append(component)
                elif isinstance(component.spec, CommandSpec):
                    command_components.append(component)
            if len(local_components) < len(members):
                timeout += options.timeout + options.wait  # The peer's limits must expire first.
        basis_specs = [
            value
            for component in local_components
            if isinstance(component.spec, BuiltinSpec)
            for value in parse_options(component.options).values()
            if is_code_spec(value)
        ]
        component_keys = [
            (component.spec.text, component.code and component.label)
            for component in local_components
        ]
        payload = launch.code or CodePayload()
        return cls(
            data=payload.pickle_value(item),
            timeout=timeout,
            template_key=(*component_keys, *basis_specs),
            pickled_components=payload.pickle_value(local_components),
            basis_specs=basis_specs,
            command_components=command_components,
            has_user_code=bool(timeout) or any(each.code is not None for each in members),
        )


class WorkerCrashedError(UserCodeError):
    """A user's code crashed or hung its process, in `episode` if that is known."""

    episode: int | None = None


@dataclass
class _TemplateEntry:
    template: Template
    idle_process: PythonProcess | None = None  # Kept only for built-in or shareable code.
    has_stepped: bool = False


class ProcessExecutor(Executor):
    """Runs each item of isolated code in a new process, and reuses a process for other items.

    Args:
        launch: How the components are started or connected to.
        runner: A runner that several executors share. By default the executor has its own.
        directory: The working directory of its own runner. The default is the current one.
        lender: An executor of the same runner, whose templates this one forks where it can.
    """

    def __init__(
        self,
        launch: LaunchOptions,
        runner: Runner | None = None,
        directory: str | None = None,
        lender: ProcessExecutor | None = None,
    ) -> None:
        self._launch = replace(launch, code=launch.code or CodePayload())
        self._runner = runner or Runner(WORKER_MODULE, directory or os.getcwd())
        self._owns_runner = runner is None
        self._lender = lender
        self._servers = Connections(launch)
        self._entries: dict[Hashable, _TemplateEntry] = {}  # The most recently used is last.
        self._busy_process: PythonProcess | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    @override
    def execute_item(self, item: WorkItem) -> Generator[WorkEvent]:
        return self.execute_pickled_item(PickledItem.from_item(item, self._launch))

    def execute_pickled_item(self, item: PickledItem) -> Generator[WorkEvent]:
        """Yield the events of `item`. A single-use process has exited when they end."""
        server_specs = yield from self._start_servers(item)
        try:
            entry = self._get_entry(item)
            process = self._acquire_process(entry)
            is_idle = False
            try:
                failure = yield from self._relay_events(item, server_specs, entry, process)
                is_idle = True
            finally:
                self._release_process(entry, process, is_idle)
        except ProcessExitedError as error:
            raise _explain_exit(error.process, item.timeout) from None
        if failure:
            raise failure

    @override
    def stop(self) -> None:
        self._servers.stop()
        with self._lock:
            self._is_closed = True
            if self._busy_process:
                self._busy_process.stop()
            for entry in self._entries.values():
                if entry.idle_process:
                    entry.idle_process.request_exit()

    @override
    def close(self) -> None:
        with ExitStack() as stack:
            stack.push(self._servers)
            if self._owns_runner:
                stack.push(self._runner)
            self.stop()
            with self._lock:
                for entry in self._entries.values():
                    stack.callback(self._runner.close_template, entry.template)
                if self._busy_process:
                    stack.push(self._busy_process)
                for entry in self._entries.values():
                    if entry.idle_process:
                        stack.callback(entry.idle_process.shut_down)

    def _start_servers(
        self, item: PickledItem
    ) -> Generator[UnreachableEvent, None, dict[tuple[Role, str], AddressSpec]]:
        server_specs = {}
        for component in item.command_components:
            endpoint = self._servers.get_endpoint(component)
            try:
                endpoint.connect()
            except RlwireError:
                yield UnreachableEvent(component.role)
                raise
            server_specs[component.role, component.player] = endpoint.get_server_spec()
        return server_specs

    def _get_entry(self, item: PickledItem) -> _TemplateEntry:
        evicted = None
        with self._lock:
            self._require_open()
            entry = self._entries.pop(item.template_key, None) or self._create_entry(item)
            self._entries[item.template_key] = entry
            keys = [key for key in self._entries if key]  # Built-in work may hold servers open.
            if len(keys) > _MAX_TEMPLATES:
                evicted = self._entries.pop(keys[0])
        if evicted:
            if evicted.idle_process:
                evicted.idle_process.shut_down()
            self._runner.close_template(evicted.template)
        return entry

    def lend_template(self, template_key: Hashable) -> Template | None:
        """Return the template for `template_key` if it can fork. The caller must close it."""
        with self._lock:
            entry = self._entries.get(template_key)
            if self._is_closed or not (entry and entry.template.can_fork()):
                return None
            self._runner.retain_template(entry.template)
            return entry.template

    def _create_entry(self, item: PickledItem) -> _TemplateEntry:
        if self._lender and (template := self._lender.lend_template(item.template_key)):
            return _TemplateEntry(template)
        loader = RemoteCall(
            f"{WORKER_MODULE}:load_components",
            launch=self._launch,
            search_path=get_search_path(),
            pickled_components=item.pickled_components,
            basis_specs=item.basis_specs,
            timeout=item.timeout and item.timeout + _STARTUP_SECONDS,
        )
        return _TemplateEntry(self._runner.create_template(loader))

    def _acquire_process(self, entry: _TemplateEntry) -> PythonProcess:
        with self._lock:
            self._require_open()
            process = entry.idle_process
            entry.idle_process = None
        if process and not process.is_alive():
            process.close()
            process = None
        process = process or entry.template.start_process()
        with self._lock:
            self._busy_process = process
            if self._is_closed:
                process.stop()
        return process

    def _relay_events(
        self,
        item: PickledItem,
        server_specs: dict[tuple[Role, str], AddressSpec],
        entry: _TemplateEntry,
        process: PythonProcess,
    ) -> Generator[Any, None, RlwireError | None]:
        """Yield the events that `process` sends, and return the error that ends them, if any."""
        is_warm = entry.has_stepped and (CAN_FORK or not process.is_single_use)
        process.call_function(
            RemoteCall(
                f"{WORKER_MODULE}:execute_item",
                pickled_item=item.data,
                server_specs=server_specs,
                timeout=item.timeout,
                startup_seconds=0.0 if is_warm else _STARTUP_SECONDS,
            )
        )
        while not isinstance(event := process.receive(), RlwireError | None):
            if isinstance(event, Progress) and event.steps:
                entry.has_stepped = True
            yield event
        return event

    def _release_process(
        self, entry: _TemplateEntry, process: PythonProcess, is_idle: bool
    ) -> None:
        with self._lock:
            if is_idle:
                self._busy_process = None
                if not (process.is_single_use or self._is_closed):
                    entry.idle_process = process
                    return
        if is_idle:
            process.shut_down()
        else:  # It has exited, or the caller has stopped reading its events.
            process.close()

    def _require_open(self) -> None:
        if self._is_closed:
            raise RlwireError("cannot run more work: the executor is closed.")


def _explain_exit(process: PythonProcess, timeout: float) -> RlwireError:
    """Return the error for a process that exited: a crash of a user's code, or a lost worker."""
    from rlwire.glue.loop.counters import LANE_STATE  # Imported late, because it loads Numba.

    exit_description = process.describe_exit_status()
    if not timeout or process.was_killed():
        if process.wait(0) == SIGKILL_STATUS:
            exit_description += ", perhaps for lack of memory"
        return PeerLostError(f"a worker process died: it {exit_description}.")
    stacks = process.shared_file.read_stacks()
    if stacks.startswith("Timeout"):
        error = WorkerCrashedError(f"a step took longer than --timeout, which is {timeout:g} s")
    else:
        error = WorkerCrashedError(f"the run crashed its process, which {exit_description}")
    error.traceback = stacks
    with process.shared_file.map_memory(LANE_STATE.itemsize) as memory:
        (lane_state,) = np.frombuffer(memory[:], LANE_STATE)
    error.episode = int(lane_state["episodes"]) if lane_state["episode_budget"] else None
    return error
