"""The exclusive use of one program by one session, and that session's progress."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Buffer, Callable
from dataclasses import dataclass
from typing import NamedTuple, override

from rlwire.glue.process.child import Child, OutputForwarder
from rlwire.programs.stream import CHUNK_BYTES, Stream


class Phase(enum.IntEnum):
    """How far a lease's holder is in its exchange with the program."""

    IDLE = 0
    NEEDS_CLEANUP = 1  # No request is outstanding, but the protocol's session is still open.
    SENDING = 2  # Any part of a request may have been sent.
    AWAITING = 3  # The request has been sent. Any part of the response is in the read buffer.
    RECEIVING = 4  # The start of the response has been consumed.


class ExchangeState:
    """A holder's progress, from which a pool recovers a program whose holder was killed.

    In shared memory it outlives the holder, and adds no system call to a step.

    Attributes:
        phase: One byte, which holds a `Phase`.
        read_buffer: The bytes that were read last, until they are consumed, and then zeros.
    """

    SIZE = 1 + CHUNK_BYTES

    def __init__(self, memory: Buffer | None = None) -> None:
        self._view = memoryview(bytearray(self.SIZE) if memory is None else memory)
        self.phase = self._view[:1]
        self.read_buffer = self._view[1:]

    def reset(self) -> None:
        """Return to `Phase.IDLE`, with an empty read buffer."""
        self._view[:] = bytes(self.SIZE)


class ExitReport(NamedTuple):
    """How a program that rlwire started has ended."""

    description: str  # Such as "exited with status 1".
    status: int
    stderr: str


@dataclass(eq=False)
class Program:
    """A program's stream and, if rlwire started it, its process and captured output."""

    stream: Stream
    child: Child | None = None
    output: OutputForwarder | None = None
    is_new: bool = False  # It was started for the current lease.


class Lease(ABC):
    """The exclusive use of one program, until `release`. Any thread may call its methods.

    Attributes:
        stream: Leads directly to the program, in whichever process holds the lease.
        state: The holder must keep it up to date.
        is_new: Whether the program was started for this lease.
    """

    stream: Stream
    state: ExchangeState
    is_new: bool

    @abstractmethod
    def release(self, failure: str = "") -> None:
        """Return the program to its pool, or end it if `failure` says why it is unusable."""

    @abstractmethod
    def close_input(self) -> None:
        """Signal the end of the program's input."""

    @abstractmethod
    def interrupt(self) -> None:
        """Kill or disconnect the program, so that a blocked read or write returns."""

    @abstractmethod
    def has_exited(self) -> bool:
        """Return whether rlwire started the program and it has exited."""

    @abstractmethod
    def collect_exit_report(self) -> ExitReport | None:
        """End a program that has closed its output. Return None if rlwire did not start it."""


class LocalLease(Lease):
    """A lease in the process that owns the pool. `release` calls `on_release` with its failure."""

    def __init__(
        self, program: Program, state: ExchangeState, on_release: Callable[[Program, str], None]
    ) -> None:
        self._on_release = on_release
        self._program = program
        self._is_released = False
        self.stream = program.stream
        self.state = state
        self.is_new = program.is_new

    @override
    def release(self, failure: str = "") -> None:
        if not self._is_released:
            self._is_released = True
            self._on_release(self._program, failure)

    @override
    def close_input(self) -> None:
        if not self._is_released:
            self.stream.close_input()

    @override
    def interrupt(self) -> None:
        if self._is_released:
            return
        self.stream.shut_down()
        if self._program.child:
            self._program.child.kill()

    @override
    def has_exited(self) -> bool:
        child = self._program.child
        return child is not None and child.process.poll() is not None

    @override
    def collect_exit_report(self) -> ExitReport | None:
        child = self._program.child
        output = self._program.output
        if child is None or output is None:
            return None
        with child:
            description = child.describe_exit_status()
            status = child.process.returncode or 0
        return ExitReport(description, status, output.read_last_lines())
