"""The functions that a `ProcessExecutor` calls in its processes."""

import faulthandler
import io
import os
import pickle
import select
import time
from contextlib import closing
from typing import Any, override

import numpy.ma  # noqa: F401  Numba imports it in each process that passes an array to a kernel.
from gymnasium import Space
from numba.core import event as numba_events

import rlwire.glue.loop.execution  # noqa: F401  Every fork needs it, and links import it lazily.
from rlwire.experiment.config.specs import AddressSpec
from rlwire.experiment.connections.endpoints import LaunchOptions
from rlwire.experiment.connections.links import Connections
from rlwire.experiment.terminal import outlive_terminal
from rlwire.experiment.work_item import unpickle_item
from rlwire.glue.interfaces import Role
from rlwire.glue.loop.counters import LANE_STATE
from rlwire.glue.loop.events import Progress
from rlwire.glue.process.context import ProcessContext, make_portable_error
from rlwire.glue.process.fork_safety import CAN_FORK, flush_standard_streams
from rlwire.glue.user_code.global_rngs import randomize_generators
from rlwire.glue.user_code.loading import load_object
from rlwire.glue.user_code.process_setup import prepare_process

# Restarting the timer starts a thread, so that is done at most once in this time.
_TIMER_RESOLUTION_SECONDS = 0.05
_MAX_NONBLOCKING_BYTES = 16_384  # A Linux socket that polls as writable accepts this much.


class _Deadline(numba_events.Listener):  # type: ignore[misc]
    """On expiry, dumps the stack and exits the process, even if C code holds the GIL.

    The time that Numba spends compiling does not count.
    """

    def __init__(self) -> None:
        self._seconds = 0.0
        self._timer_seconds = 0.0
        self._timer_start_time = 0.0
        self._compilation_depth = 0
        self._pid = 0
        self._dump_descriptor = 0
        numba_events.register("numba:compiler_lock", self)

    def attach(self, context: ProcessContext) -> None:
        """Apply the deadline to this process, and to none of its forks."""
        self._pid = os.getpid()
        self._dump_descriptor = context.shared_file.descriptor

    def restart(self, seconds: float) -> None:
        """Expire `seconds` from now, or never if `seconds` is 0."""
        if os.getpid() != self._pid:  # A fork would wait forever for the timer's thread.
            return
        self._seconds = seconds
        timer_seconds = 0.0 if self._compilation_depth else seconds
        is_recent = time.monotonic() < self._timer_start_time + _TIMER_RESOLUTION_SECONDS
        if is_recent and timer_seconds == self._timer_seconds:
            return
        self._timer_seconds = timer_seconds
        self._timer_start_time = time.monotonic()
        if timer_seconds:
            faulthandler.dump_traceback_later(
                timer_seconds + _TIMER_RESOLUTION_SECONDS, file=self._dump_descriptor, exit=True
            )
        else:
            faulthandler.cancel_dump_traceback_later()

    @override
    def on_start(self, event: Any) -> None:
        self._compilation_depth += 1
        self.restart(self._seconds)

    @override
    def on_end(self, event: Any) -> None:
        self._compilation_depth -= 1
        self.restart(self._seconds)


class _EventPickler(pickle.Pickler):
    """Pickles a user's space as its Gymnasium base class, which the controller can load."""

    @override
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Space):
            base = next(
                cls for cls in type(value).__mro__ if cls.__module__.startswith("gymnasium.")
            )
            if base is not type(value):
                return object.__new__, (base,), vars(value)
        return NotImplemented


class _WorkerState:
    """What `load_components` prepares, and every fork inherits."""

    def __init__(self, launch: LaunchOptions) -> None:
        assert launch.code is not None
        self.code = launch.code
        self.connections = Connections(launch)
        self.directory = os.getcwd()
        self.has_run = False


_deadline = _Deadline()
_state: _WorkerState


def load_components(
    context: ProcessContext,
    launch: LaunchOptions,
    search_path: list[str],
    pickled_components: bytes,
    basis_specs: list[str],
    timeout: float,
) -> bool:
    """Load a `PickledItem` within `timeout` seconds, and return whether it is isolated."""
    global _state
    outlive_terminal()
    _state = _WorkerState(launch)
    prepare_process(_state.code, search_path)
    is_isolated = bool(basis_specs)
    _deadline.attach(context)
    _deadline.restart(timeout)
    try:
        for component in _state.code.unpickle_value(pickled_components):
            _state.code.register_environment(component.spec.text)
            is_isolated |= _state.connections.get_endpoint(component).connect().isolated
        for spec in basis_specs:
            load_object(spec)
    finally:
        _deadline.restart(0)
    _state.directory = os.getcwd()  # An import may have changed it.
    return is_isolated


def execute_item(
    context: ProcessContext,
    pickled_item: bytes,
    server_specs: dict[tuple[Role, str], AddressSpec],
    timeout: float,
    startup_seconds: float,
) -> None:
    """Execute a work item, and send its events, followed by its error or None.

    Args:
        context: The context of this process.
        pickled_item: The work item.
        server_specs: The address of each `cmd:` server that was started for it, by role and player.
        timeout: The limit in seconds between two events, or 0 for none.
        startup_seconds: Added to `timeout` until the first step.
    """
    if not _state.has_run:
        _state.has_run = True
        context.exit_stack.push(_state.connections)
        randomize_generators()
    _deadline.attach(context)
    _deadline.restart(timeout and timeout + startup_seconds)
    failure = None
    has_stepped = False
    try:
        with closing(_start_operation(context, pickled_item, server_specs)) as events:
            for event in events:
                if isinstance(event, Progress) and event.steps and not has_stepped:
                    has_stepped = True
                    startup_seconds = 0.0
                    context.report_loads()  # Runs that overlap with this one then start quickly.
                message = io.BytesIO()
                _EventPickler(message, pickle.HIGHEST_PROTOCOL).dump(event)
                if _may_block(context, message.tell()):
                    _deadline.restart(0)  # A controller that is slow to read is not a hang.
                context.connection.send_bytes(message.getvalue())
                _deadline.restart(timeout and timeout + startup_seconds)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # A Rust library's panic is not an Exception.
        failure = make_portable_error(error)
    finally:
        _deadline.restart(0)
    flush_standard_streams()
    context.connection.send(failure)


def _may_block(context: ProcessContext, message_bytes: int) -> bool:
    if not CAN_FORK or message_bytes > _MAX_NONBLOCKING_BYTES:
        return True
    poller = select.poll()
    poller.register(context.connection, select.POLLOUT)
    return not poller.poll(0)


def _start_operation(
    context: ProcessContext, pickled_item: bytes, server_specs: dict[tuple[Role, str], AddressSpec]
) -> Any:
    os.chdir(_state.directory)
    lane_state = context.shared_file.map_memory(LANE_STATE.itemsize)
    lane_state[:] = bytes(LANE_STATE.itemsize)
    item = unpickle_item(pickled_item, _state.code).map_components(
        lambda component: component.replace_specs(
            lambda member: server_specs.get((member.role, member.player), member.spec)
        )
    )
    return item.operation(
        _state.connections, item, lane_state if len(item.plan.runs) == 1 else None
    )
