"""Converts SIGTERM into KeyboardInterrupt, without interrupting a cleanup.

The signal often arrives twice: from a parent and from its watchdog, or sent to a process and to
its group.
"""

import signal
import sys
from time import monotonic

TERMINATED_STATUS = 128 + signal.SIGTERM  # The exit status that a shell reports for SIGTERM.

# Repeated signals are ignored for this long. A bare `except` may have swallowed the first one.
_CLEANUP_SECONDS = 10.0

_ignored_until = 0.0
_is_deferring = False
_is_pending = False


def unwind_on_terminate() -> None:
    """Make SIGTERM raise KeyboardInterrupt, unless it has just done so."""
    signal.signal(signal.SIGTERM, _handle_termination)


def defer_termination() -> None:
    """Defer SIGTERM until `allow_termination` is called, so that a cleanup can finish."""
    global _is_deferring
    _is_deferring = True


def allow_termination() -> None:
    """Stop deferring SIGTERM, and raise KeyboardInterrupt if one is pending."""
    global _is_deferring, _is_pending
    _is_deferring = False
    if _is_pending:
        _is_pending = False
        _handle_termination()


def report_unraisable(unraisable: sys.UnraisableHookArgs) -> None:
    """Report an unraisable exception, unless SIGTERM caused it. For `sys.unraisablehook`.

    The signal may arrive during a callback from C, for example while a kernel loads, where its
    exception is discarded. The parent or its watchdog then kills this process.
    """
    if not isinstance(unraisable.exc_value, KeyboardInterrupt):
        sys.__unraisablehook__(unraisable)


def _handle_termination(*_: object) -> None:
    global _ignored_until, _is_pending
    if _is_deferring:
        _is_pending = True
    elif monotonic() >= _ignored_until:
        _ignored_until = monotonic() + _CLEANUP_SECONDS
        raise KeyboardInterrupt
