"""The protocol by which evaluation, metrics, recording and snapshots take part in a run."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rlwire.glue.arrays import Array, Ints
from rlwire.glue.loop.episodes import NEVER
from rlwire.glue.loop.events import Event


class Pause(NamedTuple):
    """The step count and the episode count at which lanes pause: a scalar, or one per lane."""

    step: ArrayLike = NEVER
    episode: ArrayLike = NEVER


class Hook:
    """A task that runs between calls to `EpisodeLoop.advance`. Every method is optional.

    Hooks are called in list order. A hook that must see every step also appends an observer to
    the loop. A mask is a boolean array with one entry per lane.
    """

    defers_run_end = False  # Whether runs must all end together, after the last one has trained.
    depends_on_budget = False  # Whether its state is invalid under another budget.

    def get_pause(self) -> Pause | None:
        """Return where the lanes must pause next."""
        return None

    def take_events(self) -> Iterable[Event]:
        """Return the events buffered during an advance, even one that raised an exception."""
        return ()

    def on_advance(self) -> Iterable[Event]:
        """Handle a completed advance, after the buffered events of all hooks were taken."""
        return ()

    def get_due_mask(self) -> Array | None:
        """Return the mask of the lanes that are waiting for `on_pause`."""
        return None

    def on_pause(self, due_mask: Array) -> Iterable[Event]:
        """Handle the lanes in `due_mask`. No lane is active, and no earlier hook is due."""
        return ()

    def on_run_end(self, ended_mask: Array) -> Iterable[Event]:
        """Handle the lanes in `ended_mask`, whose training is over. It is called once per lane."""
        return ()

    def snapshot(self, lane: int) -> bytes | None:
        """Return the hook's state for `lane`, or None if it cannot be serialized at this step."""
        return b""

    def restore(self, lane: int, snapshot: bytes) -> None:
        """Set the hook's state for `lane` from a non-empty result of `snapshot`."""


def get_lanes(mask: Array) -> Ints:
    """Return the lanes for which `mask` is true, in the dtype that sessions expect."""
    return np.flatnonzero(mask).astype(np.int32)
