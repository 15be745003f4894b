"""The documented limits. Each is far above normal use, and is checked before allocation."""

from rlwire.glue.errors import LimitError

MIB = 2**20

MAX_MESSAGE_BYTES = 128 * MIB
MAX_VALUE_BYTES = 32 * MIB  # One lane's observation or action.
MAX_SESSION_BYTES = 1024 * MIB
MAX_LANES = 16_384
MAX_SESSIONS = 128
MAX_COPIES = 1_024  # Of the environment, in one run.
MAX_SPACE_DEPTH = 16
MAX_SPACE_LEAVES = 1_024
MAX_OPTION_CHARACTERS = 65_536
MAX_METRIC_NAMES = 256
MAX_METRIC_NAME_CHARACTERS = 64
MAX_PLAYERS = 1_024
MAX_PLAYER_NAME_CHARACTERS = 32
MAX_WALK_STEPS = 10_000_000
MAX_SECONDS = 1e7  # The upper bound of any timeout.
MAX_SEED = 2**53 - 1  # JavaScript's largest exact integer.


def format_mib(size: float) -> str:
    """Format `size`, in bytes, as a whole number of mebibytes."""
    return f"{size / MIB:,.0f} MiB" if size < 2**60 else "more than an exbibyte"


def check_memory(size: float, what: str, remedy: str = "") -> None:
    """Raise LimitError if `size` bytes exceed a session's memory limit.

    Args:
        size: The number of bytes to allocate.
        what: A noun phrase that names the allocation in the message.
        remedy: A sentence to append to the message.
    """
    if size > MAX_SESSION_BYTES:
        raise LimitError(
            f"{what} would take {format_mib(size)}, but a session may take "
            f"{format_mib(MAX_SESSION_BYTES)}. {remedy}".strip()
        )


def check_message(size: int, what: str) -> None:
    """Raise LimitError if `size` bytes exceed the message limit. `what` names the message."""
    if size > MAX_MESSAGE_BYTES:
        raise LimitError(
            f"{what} would take {format_mib(size)}, but a message may take "
            f"{format_mib(MAX_MESSAGE_BYTES)}. Use fewer lanes."
        )
