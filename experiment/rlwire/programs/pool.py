"""Pools of programs, each of which is leased to one session at a time."""

import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from time import monotonic
from typing import NamedTuple, override

from rlwire.glue.errors import OptionError, PeerLostError, PeerUnreachableError, UnsupportedError
from rlwire.glue.interfaces import Closeable
from rlwire.glue.transport.address import ClientOptions
from rlwire.glue.waiting import wait_until
from rlwire.programs.lease import ExchangeState, Lease, LocalLease, Phase, Program
from rlwire.programs.spec import ProgramIdentity, ProgramSpec
from rlwire.programs.stream import Stream

POLL_SECONDS = 0.02
NOTICE_SECONDS = 5.0


class PoolInfo(NamedTuple):
    """What a pool's users need to know about its programs."""

    name: str  # For messages, such as "the agent on port 5000".
    identity: ProgramIdentity
    port: int | None = None  # None if the pool starts its programs.


class ProgramSource(Closeable, ABC):
    """A pool, in this process or in another. Several threads may use it at once."""

    info: PoolInfo
    is_closed: bool

    @abstractmethod
    def acquire(self) -> Lease:
        """Lease an idle program, starting one or waiting for one if necessary."""

    @abstractmethod
    def notify_once(self, key: str, notice: str) -> None:
        """Show `notice`, unless any user of the pool has shown one with the same `key`."""

    def check_can_start_replica(self) -> None:
        """Raise UnsupportedError if a second session might wait for the first one to close."""
        if self.info.port is not None:
            raise UnsupportedError(f"rlwire cannot start a second instance of {self.info.name}.")


class ProgramPool(ProgramSource):
    """Owns programs. A subclass supplies them, and knows their protocol."""

    def __init__(self, info: PoolInfo, client_options: ClientOptions) -> None:
        self.info = info
        self._client_options = client_options
        self._changed = threading.Condition()
        self._idle: deque[Program] = deque()
        self._leases: dict[Program, LocalLease] = {}
        self._notice_keys: set[str] = set()
        self._last_failure = ""
        self.is_closed = False

    @override
    def acquire(
        self, state: ExchangeState | None = None, is_cancelled: Callable[[], bool] = bool
    ) -> LocalLease:
        """Lease an idle program, starting one or waiting for one if necessary.

        Args:
            state: Where the holder records its progress. By default, in private memory.
            is_cancelled: Polled during a wait. If it returns True, PeerLostError is raised.
        """

        def check_cancelled() -> None:
            if self.is_closed or is_cancelled():
                raise PeerLostError(f"the connection to {self.info.name} has been closed.")

        return self._acquire_lease(state or ExchangeState(), check_cancelled)

    @override
    def notify_once(self, key: str, notice: str) -> None:
        with self._changed:
            if key in self._notice_keys:
                return
            self._notice_keys.add(key)
        self._client_options.notify(notice)

    def _release_program(self, program: Program, failure: str) -> None:
        """Make a leased `program` idle, or end it if `failure` is not empty."""
        with self._changed:
            if self._leases.pop(program, None) is None:  # The pool has been closed.
                return
            self._changed.notify_all()
            if not failure:
                program.is_new = False
                self._idle.append(program)
                return
            self._last_failure = failure
        self._end_program(program, is_healthy=False)

    def reclaim_program(self, lease: LocalLease) -> None:
        """Release or end a program whose holder has exited without releasing it."""
        try:
            is_reusable = self._recover_stream(lease.stream, lease.state)
        except OSError, ValueError:
            is_reusable = False
        if is_reusable:
            lease.release()
            return
        failure = f"disconnected {self.info.name}: its run's process exited during a request."
        if self.info.port is not None and not self.is_closed:
            self._client_options.notify(failure)
        lease.release(failure)

    @override
    def close(self) -> None:
        with self._changed:
            self.is_closed = True
            health = dict.fromkeys(self._idle, True)
            for program, lease in self._leases.items():
                health[program] = lease.state.phase[0] < Phase.SENDING
            self._idle.clear()
            self._leases.clear()
        with ExitStack() as stack:
            for program, is_healthy in health.items():
                stack.callback(self._end_program, program, is_healthy)
                self._request_exit(program.stream)  # All of them then exit in parallel.

    @abstractmethod
    def _acquire_lease(
        self, state: ExchangeState, check_cancelled: Callable[[], None]
    ) -> LocalLease: ...

    @abstractmethod
    def _recover_stream(self, stream: Stream, state: ExchangeState) -> bool:
        """Complete what a killed holder left unfinished. Return whether `stream` is reusable."""

    def _request_exit(self, stream: Stream) -> None:
        """Tell a program to exit, without waiting. A second request has no effect."""
        stream.close_input()

    def _end_program(self, program: Program, is_healthy: bool) -> None:
        with program.stream:
            self._request_exit(program.stream)
            program.stream.shut_down()
            if program.child:
                with program.child:
                    if is_healthy:  # It may have files to write.
                        program.child.wait()
        if program.output:
            program.output.read_last_lines()

    def _create_lease(self, program: Program, state: ExchangeState) -> LocalLease:
        """The caller holds the lock."""
        lease = LocalLease(program, state, self._release_program)
        self._leases[program] = lease
        return lease


class CommandPool(ProgramPool):
    """Starts a replica of the spec's command whenever none is idle."""

    def __init__(self, spec: ProgramSpec, client_options: ClientOptions) -> None:
        info = PoolInfo(f"the {spec.role} {spec.text}", spec.compute_identity())
        super().__init__(info, client_options)
        self._spec = spec

    @abstractmethod
    def _start_program(self, check_cancelled: Callable[[], None]) -> Program: ...

    @override
    def _acquire_lease(
        self, state: ExchangeState, check_cancelled: Callable[[], None]
    ) -> LocalLease:
        with self._changed:
            check_cancelled()
            if self._idle:
                return self._create_lease(self._idle.pop(), state)
        if self._spec.compute_identity() != self.info.identity:
            raise OptionError(
                f"{self.info.name} has been edited since it was first started, "
                "and runs of different versions cannot be combined."
            )
        program = self._start_program(check_cancelled)
        program.is_new = True
        try:
            with self._changed:
                check_cancelled()
                return self._create_lease(program, state)
        except PeerLostError:
            self._end_program(program, is_healthy=False)
            raise


class PortPool(ProgramPool):
    """Waits for programs to connect to a port."""

    def count_programs(self) -> int:
        """Return how many programs are connected, whether idle or leased."""
        with self._changed:
            if not self.is_closed:
                self._update_idle_programs()
            return len(self._idle) + len(self._leases)

    @abstractmethod
    def _update_idle_programs(self) -> None:
        """Add new connections to `_idle`, without blocking. The caller holds the lock."""

    @abstractmethod
    def _begin_wait(self) -> tuple[float, str]:
        """Return the timeout for a program to connect, and the error message if none does."""

    @override
    def _acquire_lease(
        self, state: ExchangeState, check_cancelled: Callable[[], None]
    ) -> LocalLease:
        """Wait without a limit while some program is leased, since it will be released."""
        deadline: float | None = None
        timeout_message = ""

        def try_acquire() -> LocalLease | None:
            nonlocal deadline, timeout_message
            with self._changed:
                check_cancelled()
                self._update_idle_programs()
                if self._idle:
                    return self._create_lease(self._idle.popleft(), state)
                if self._leases:
                    deadline = None
                elif deadline is None:
                    timeout, timeout_message = self._begin_wait()
                    deadline = monotonic() + timeout
                elif monotonic() > deadline:
                    raise PeerUnreachableError(timeout_message)
                self._changed.wait(POLL_SECONDS)
                return None

        lease = wait_until(
            try_acquire, interval=0, on_slow=self._report_slow_wait, slow_seconds=NOTICE_SECONDS
        )
        assert lease is not None
        return lease

    def _report_slow_wait(self) -> None:
        """Called once in a wait that has lasted `NOTICE_SECONDS`."""
