"""Keeps an experiment running after its terminal, or the reader of its output, has closed."""

import errno
import io
import os
import signal
import sys
from typing import Any, override

_DISCONNECT_ERRNOS = (errno.EIO, errno.EPIPE, errno.EBADF, errno.ENXIO, errno.EINVAL)
_OUTPUT_DESCRIPTORS = {"stdout": 1, "stderr": 2}


class _DiscardingOutput(io.FileIO):
    """A stream that discards its data once the reader has disconnected."""

    @override
    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            if error.errno not in _DISCONNECT_ERRNOS:
                raise
            return len(data)


def outlive_terminal() -> None:
    """Ignore SIGHUP, and discard output that cannot be delivered."""
    # A file that is opened later must not get the descriptor of a closed standard stream.
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= _OUTPUT_DESCRIPTORS["stderr"]:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    if hasattr(signal, "SIGHUP"):
        signal.signal(signal.SIGHUP, lambda *_: None)
    for name, descriptor in _OUTPUT_DESCRIPTORS.items():
        stream = getattr(sys, name)
        # A Windows console needs Python's own stream, and closing it ends the process anyway.
        if stream is None or (stream is getattr(sys, f"__{name}__") and os.name != "nt"):
            replacement = io.TextIOWrapper(
                io.BufferedWriter(_DiscardingOutput(descriptor, "w", closefd=False)),
                encoding=stream.encoding if stream else "utf-8",
                errors="backslashreplace",
                line_buffering=True,
            )
            setattr(sys, name, replacement)
