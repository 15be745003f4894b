"""Stops a forked process from using the gRPC state that it inherited, which is not fork-safe."""

import os
import weakref
from typing import Any

from rlwire.glue.errors import OptionError

_owner_pid: int | None = None  # The process that first used gRPC.
_channels: weakref.WeakSet[Any] = weakref.WeakSet()


def is_grpc_inherited() -> bool:
    """Return whether this process was forked from one that had used gRPC."""
    return _owner_pid not in (None, os.getpid())


def acquire_grpc() -> None:
    """Record that this process uses gRPC, or raise OptionError if its gRPC state is inherited."""
    global _owner_pid
    if is_grpc_inherited():
        raise OptionError(
            "this process was forked from one that had used gRPC, which is not fork-safe. "
            'Pass context="spawn" to AsyncVectorEnv, or use the "spawn" start method of '
            "multiprocessing. RemoteVectorEnv needs no additional processes."
        )
    _owner_pid = os.getpid()


def cancel_after_fork(channel: Any) -> None:
    """Call `channel.cancel` in each forked child.

    Otherwise the child's requests would interleave with the parent's, and its inherited pipes
    would keep a local link open.
    """
    _channels.add(channel)


def _cancel_inherited_channels() -> None:
    for channel in list(_channels):
        channel.cancel()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_cancel_inherited_channels)
