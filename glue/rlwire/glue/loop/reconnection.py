"""Lets a run continue on a new session of an environment that is not repeatable.

Such a run cannot be repeated from its seed, so its agent is kept, and only an episode is lost.
"""

import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, override

from rlwire.glue import limits
from rlwire.glue.arrays import Batch, Bytes, Ints
from rlwire.glue.errors import (
    LimitError,
    OptionError,
    PeerLostError,
    PeerUnreachableError,
    RepeatedLossError,
    RlwireError,
    format_sentence,
)
from rlwire.glue.forwarding import ForwardingEnvironment
from rlwire.glue.interfaces import Environment, EnvironmentFactory, Timestep
from rlwire.glue.task import MID, TERMINATED

MAX_LOSSES = 20  # In a row, with no complete episode between them.


class EpisodesLostError(PeerLostError):
    """The episodes in progress cannot continue. The next step must reset every lane.

    Attributes:
        is_disconnection: False if the run has merely been resumed in mid-episode.
    """

    is_disconnection = False


class ReconnectingEnvironment(ForwardingEnvironment):
    """Replaces `session` after it has disconnected, with the latest state that was read from it.

    Only `step` reports a disconnection, once. The step after that opens the new session.

    Args:
        session: A validated session.
        factory: Its factory.
        open_session: Opens another validated session with the given seeds.
        lane_count: The number of lanes.

    Attributes:
        loss_count: The disconnections since an episode was last completed.
        counts_steps_as_progress: Set it if episodes never end.
    """

    trusted = True

    def __init__(
        self,
        session: Environment,
        factory: EnvironmentFactory,
        open_session: Callable[[Sequence[int]], Environment],
        lane_count: int,
    ) -> None:
        self._copy_attributes(session)
        self._session: Environment | None = session
        self._factory = factory
        self._open_session = open_session
        self._lane_count = lane_count
        self._version = factory.get_known_description().version
        self._unreported_loss: RlwireError | None = None
        self._snapshots: dict[int, bytes] = {}
        self._statistics: dict[int, bytes] = {}
        self._frozen_lanes: dict[int, bool] = {}
        self.loss_count = 0
        self.counts_steps_as_progress = False

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        if not self._unreported_loss and (session := self._session or self._reconnect()):
            try:
                timestep = session.step(lanes, reset, actions)
            except PeerLostError as error:
                self._record_loss(error)
            else:
                if self.loss_count:
                    progress_type = MID if self.counts_steps_as_progress else TERMINATED
                    if timestep.step_types.max() >= progress_type:
                        self.loss_count = 0
                return timestep
        loss = self._unreported_loss
        assert loss is not None
        self._unreported_loss = None
        raise loss

    @override
    def snapshot(self, lane: int) -> bytes:
        """Return the lane's state, or the latest one that was read if it is disconnected."""
        snapshot = self._forward("snapshot", lane=lane)
        if snapshot:
            self._snapshots[lane] = snapshot
        return self.get_latest_snapshot(lane) if snapshot is None else snapshot

    def get_latest_snapshot(self, lane: int) -> bytes:
        """Return the latest state of `lane` that was read or restored, which may be empty."""
        return self._snapshots.get(lane, b"")

    @property
    def is_connected(self) -> bool:
        """Whether the session in which the current episodes began is still open."""
        return self._session is not None

    @override
    def restore(self, lane: int, snapshot: bytes) -> None:
        super().restore(lane, snapshot)
        self._snapshots[lane] = snapshot

    @override
    def get_normalization(self, lane: int) -> bytes:
        if statistics := self._forward("get_normalization", lane=lane):
            self._statistics[lane] = statistics
        return self._statistics.get(lane, b"")

    @override
    def set_normalization(self, lane: int, statistics: bytes, frozen: bool) -> None:
        if statistics:
            super().set_normalization(lane, statistics, frozen)
            self._statistics[lane] = statistics
        self._frozen_lanes[lane] = frozen

    def replace_session(self, statistics_by_lane: dict[int, bytes]) -> None:
        """Continue on a session with new seeds and these statistics, as after a disconnection."""
        self._statistics |= statistics_by_lane
        self._unreported_loss = EpisodesLostError("the run was resumed in mid-episode.")
        self.close()

    @override
    def close(self) -> None:
        session = self._session
        self._session = None
        if session:
            session.close()

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        """Return None while there is no session."""
        try:
            if self._session:
                return getattr(self._session, method_name)(*arguments.values())
        except PeerLostError as error:
            if method_name == "model":  # Its caller cannot do without a result.
                raise
            self._record_loss(error)
        return None

    def _record_loss(self, error: RlwireError) -> None:
        with suppress(RlwireError):
            self.close()
        self.loss_count += 1
        loss: RlwireError
        if self.loss_count > MAX_LOSSES:
            loss = RepeatedLossError(
                f"{format_sentence(error)} That has happened {self.loss_count} times with no "
                "complete episode in between."
            )
        else:
            loss = EpisodesLostError(str(error))
            loss.is_disconnection = True
        loss.traceback = error.traceback
        self._unreported_loss = loss

    def _reconnect(self) -> Environment | None:
        """Return the new session, or None if it has disconnected already."""
        self._factory.wait_for_restart()
        # The original seeds would repeat the episodes that the agent has trained on.
        seeds = [secrets.randbelow(limits.MAX_SEED) for _ in range(self._lane_count)]
        try:
            self._session = self._open_session(seeds)
            self._check_unchanged(self._session)
            self._load_latest_state(self._session, seeds)
        except PeerUnreachableError:
            raise
        except (PeerLostError, LimitError) as error:  # The lost session may still hold its slot.
            self._record_loss(error)
        except OptionError as error:
            if not self._snapshots:
                raise
            self._snapshots.clear()  # A server on another machine refuses them.
            self._record_loss(error)
        return self._session

    def _check_unchanged(self, session: Environment) -> None:
        def describe_identity(version: str, environment: Environment) -> str:
            task = environment.task
            options = dict(sorted(environment.options.items()))
            return (
                f"version {version!r}, observations {task.observations.signature()}, actions "
                f"{task.actions.signature()} and options {options}"
            )

        expected = describe_identity(self._version, self)
        actual = describe_identity(self._factory.get_known_description().version, session)
        if actual != expected:
            raise PeerUnreachableError(
                f"{self._factory.name} has reconnected with {actual:.400}, "
                f"expected {expected:.400}."
            )

    def _load_latest_state(self, session: Environment, seeds: Sequence[int]) -> None:
        for lane, snapshot in self._snapshots.items():
            session.restore(lane, snapshot)
            if session.can_reseed:
                session.reseed(lane, seeds[lane])
        for lane, statistics in self._statistics.items():
            session.set_normalization(lane, statistics, self._frozen_lanes.get(lane, False))
