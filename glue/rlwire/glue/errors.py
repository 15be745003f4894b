"""Errors whose message is all that a user needs, and that are shown without a traceback."""

import difflib
from collections.abc import Iterable


class RlwireError(Exception):
    """The base class of every error that rlwire reports to users."""

    traceback: str = ""  # Of the user code that caused it, as text so that it can be pickled.


class OptionError(RlwireError, ValueError):
    """A name, an option or a pairing that cannot work."""


class ProtocolError(RlwireError):
    """A component violated the contract between agents and environments."""


class LimitError(RlwireError):
    """A request that exceeds one of the stated limits."""


class UnsupportedError(RlwireError):
    """An optional request that this component does not support."""


class UserCodeError(RlwireError):
    """An exception in a user's own agent, basis or environment."""


class PeerLostError(RlwireError):
    """The other process exited, or the connection to it closed. Its runs may be retried."""


class PeerTimeoutError(RlwireError):
    """The other process is connected, but did not respond before the timeout."""


class PeerSilentError(PeerLostError, PeerTimeoutError):
    """A response timed out, and so did a check of the connection, as in a network outage."""


class PeerUnreachableError(PeerLostError, PeerTimeoutError):
    """No connection could be made before the timeout, so a further wait is pointless."""


class RepeatedLossError(PeerLostError):
    """The loop has reconnected to its environment too often without progress."""


class Diverged(Exception):
    """A Python agent raises this when its learning has diverged. Only its run ends."""


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or else lists them all."""
    valid_names = sorted(set(choices))
    if matches := difflib.get_close_matches(name.lower(), valid_names, n=1):
        return f"Did you mean {matches[0]}?"
    return f"Choose from {', '.join(valid_names)}." if valid_names else "There are none."


def format_count(count: int, noun: str) -> str:
    """Return text such as "1 run" or "1,000 runs"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_error(error: BaseException) -> str:
    """Return `error` as one line, with its type unless it is an `RlwireError`."""
    text = str(error) if isinstance(error, RlwireError) else f"{type(error).__name__}: {error}"
    return " ".join(text.split())


def format_sentence(error: BaseException) -> str:
    """Return `format_error(error)`, ending with exactly one period."""
    return format_error(error).rstrip(".") + "."
