"""A `lines:` program is released at once, at whichever line its run's process is killed."""

import itertools
import socket
import sys
import time

import pytest

from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.lines.client import LineClient
from rlwire.programs.lines.pools import LinePortPool
from rlwire.programs.spec import ProgramSpec

TIMEOUT = 20


class Killed(BaseException):
    """Leaves the exchange as a kill would, since no handler in it changes the shared state."""


def kill_at_line(line_number, function):
    """Call `function`, and raise `Killed` before that many lines of `_exchange_line` have run."""
    numbers = itertools.count()

    def trace_lines(frame, event, argument):
        if frame.f_code.co_name != "_exchange_line":
            return None
        if event == "line" and next(numbers) == line_number:
            raise Killed
        return trace_lines

    previous_trace = sys.gettrace()
    sys.settrace(trace_lines)
    try:
        function()
    finally:
        sys.settrace(previous_trace)


def exchange_with_kill(chunks, line_number):
    """Return the next holder's response, "disconnected", or None if no kill occurred."""
    options = ClientOptions(timeout=TIMEOUT, notify=lambda _: None)
    with (
        LinePortPool(ProgramSpec.parse("environment", "lines:0"), options) as pool,
        socket.create_connection(("127.0.0.1", pool.info.port)) as program,
        LineClient(pool, options) as client,
    ):
        program.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        unsent_chunks = []
        write = client._write

        def write_request(request):
            unsent_chunks.extend(chunks)
            return write(request)

        client._write = write_request
        client._busy_wait = lambda: program.sendall(unsent_chunks.pop(0))
        try:
            kill_at_line(line_number, lambda: client.send_request({}))
            return None
        except Killed:
            program.sendall(b"".join(unsent_chunks))
        start_time = time.monotonic()
        pool.reclaim_program(client._lease)
        assert time.monotonic() - start_time < TIMEOUT / 2, line_number
        if not pool.count_programs():
            return "disconnected"
        with LineClient(pool, options) as next_client:
            program.sendall(b'{"fresh": 1}\n')
            return next_client.send_request({})


@pytest.mark.parametrize(
    "chunks",
    [
        [b'{"stale": 1}\n'],
        [b'{"stale": ', b"1}\r\n"],
        [b'{"stale": 1}', b"\n"],
        [b"\n", b' {"stale":', b" ", b"1} ", b" \n\n"],
    ],
    ids=["whole", "split", "newline", "blanks"],
)
def test_program_is_released_after_kill_at_any_line(chunks, monkeypatch):
    monkeypatch.setattr("rlwire.programs.lines.pools._UNCERTAIN_RESPONSE_TIMEOUT", 0.05)
    all_results = (exchange_with_kill(chunks, number) for number in itertools.count())
    results = list(itertools.takewhile(bool, all_results))
    assert results.count({"fresh": 1}) >= 15
    # Only in the two lines before its write can the pool not tell whether a request was sent.
    assert [result for result in results if result != {"fresh": 1}] == ["disconnected"] * 2
