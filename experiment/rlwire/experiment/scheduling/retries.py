"""Decides what follows a failed attempt, so that a failure costs only the runs that caused it."""

import enum
from dataclasses import dataclass

from rlwire.experiment.metadata import ComponentChangedError
from rlwire.experiment.storage.comparison import RowMismatchError
from rlwire.glue.errors import (
    LimitError,
    OptionError,
    PeerLostError,
    RepeatedLossError,
    RlwireError,
    UserCodeError,
)

# These count the losses in a row after which a run had come no further than before.
MAX_RECONNECTS = 3
MAX_EXTERNAL_RECONNECTS = 20  # A network or a program that the user starts may fail at any time.


class Retry(enum.Enum):
    """What to do with the unfinished runs of a failed attempt."""

    IGNORE = enum.auto()  # There are none: the error came as the sessions closed.
    USE_OTHER_REPLICA = enum.auto()
    RECONNECT = enum.auto()  # Continue from the snapshots.
    RESTART_FROM_SEED = enum.auto()  # The snapshots cannot be used.
    SPLIT = enum.auto()  # Try smaller batches, to find the run that fails.
    REOPEN = enum.auto()  # Try once more beside the other workers.
    REOPEN_EXCLUSIVELY = enum.auto()  # Try while no other instance is open.
    REDUCE_CONCURRENCY = enum.auto()  # Try again when fewer batches are in flight.
    POSTPONE_RUN = enum.auto()  # Leave it unfinished, and so unscored, for `resume`.
    FAIL_RUN = enum.auto()
    FAIL_CONFIG = enum.auto()


@dataclass
class Attempt:
    """The facts about one attempt at a batch that decide whether it is retried.

    Attributes:
        unfinished_count: The number of its runs that have not ended.
        is_unreachable: Whether a component could not be started or reached.
        has_other_replicas: Whether the unreachable component has other live replicas.
        is_connected: Whether both components responded.
        is_opened: Whether both sessions opened, and any snapshots were verified.
        has_snapshots: Whether some run started from a snapshot.
        is_exclusive: Whether no other batch ran at the same time.
        has_other_workers: Whether other workers may have had an instance open.
        has_other_batches: Whether other batches are in flight.
        is_overlapping: Whether more batches are in flight than there are cores for.
        has_external_peer: Whether a component is a server or a program that the user starts.
        reconnect_count: The most times that one of its runs has reconnected since it progressed.
        reopen_count: The times that its run has already failed to open.
        step_count: The mean of its runs' training steps, including those before their snapshots.
        snapshot_step_count: The mean of the steps before their snapshots.
        elapsed_seconds: Its duration.
    """

    unfinished_count: int = 1
    is_unreachable: bool = False
    has_other_replicas: bool = False
    is_connected: bool = False
    is_opened: bool = False
    has_snapshots: bool = False
    is_exclusive: bool = False
    has_other_workers: bool = False
    has_other_batches: bool = False
    is_overlapping: bool = False
    has_external_peer: bool = False
    reconnect_count: int = 0
    reopen_count: int = 0
    step_count: float = 0.0
    snapshot_step_count: float = 0.0
    elapsed_seconds: float = 0.0


def decide_retry(error: RlwireError, attempt: Attempt) -> Retry:
    """Return what should follow `error`. This function has no side effects."""
    if not attempt.unfinished_count:
        return Retry.IGNORE
    if attempt.is_unreachable and attempt.has_other_replicas:
        return Retry.USE_OTHER_REPLICA
    if attempt.is_unreachable:
        return Retry.FAIL_CONFIG
    if isinstance(error, PeerLostError) and not isinstance(error, RepeatedLossError):
        limit = MAX_EXTERNAL_RECONNECTS if attempt.has_external_peer else MAX_RECONNECTS
        if attempt.reconnect_count < limit:
            return Retry.RECONNECT
    if isinstance(error, ComponentChangedError | RowMismatchError) or not attempt.is_connected:
        return Retry.FAIL_CONFIG
    if isinstance(error, OptionError) and attempt.has_snapshots and not attempt.is_opened:
        return Retry.RESTART_FROM_SEED
    if _may_lack_capacity(error, attempt):
        return Retry.REDUCE_CONCURRENCY
    if attempt.unfinished_count > 1:
        return Retry.SPLIT
    # A server may be full because it still holds the session that was lost.
    is_refused = isinstance(error, LimitError) and attempt.reconnect_count and not attempt.is_opened
    if (isinstance(error, PeerLostError) or is_refused) and attempt.has_external_peer:
        return Retry.POSTPONE_RUN
    # A licence, a fixed port or a device may allow one instance on the whole machine. Unlike a
    # transient error, such a conflict repeats while the other workers run.
    may_be_conflict = isinstance(error, UserCodeError) and not attempt.is_opened
    if may_be_conflict and attempt.has_other_workers and not attempt.is_exclusive:
        return Retry.REOPEN_EXCLUSIVELY if attempt.reopen_count else Retry.REOPEN
    return Retry.FAIL_RUN


def _may_lack_capacity(error: RlwireError, attempt: Attempt) -> bool:
    """Return whether the other batches may have taken a server's slots, or a license's seats."""
    if isinstance(error, LimitError):
        return attempt.is_overlapping or (attempt.has_other_batches and not attempt.is_opened)
    return isinstance(error, UserCodeError) and attempt.is_overlapping and not attempt.is_opened
