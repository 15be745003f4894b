"""How many batches each replica of an agent or an environment can take at once."""

import math
from collections.abc import Sequence

from rlwire.experiment.config.components import ROLES
from rlwire.experiment.config.specs import (
    AddressSpec,
    CommandSpec,
    LineupSpec,
    ProgramSpec,
    SelfPlaySpec,
    Spec,
)
from rlwire.experiment.config.validation import Settings
from rlwire.experiment.connections.inbound import InboundConnections
from rlwire.experiment.scheduling.queue import Replica
from rlwire.experiment.work_item import PreflightEvent
from rlwire.glue.loop.copy_planning import count_copy_sessions
from rlwire.glue.loop.games.entries import OTHER_PLAYERS
from rlwire.glue.task import Task


class Capacities:
    """Only a replica that all workers share has a limit.

    Args:
        inbound: Knows how many programs have connected to each port.
        settings: Determine how many sessions one batch needs.
        may_duplicate_servers: Whether to start a `cmd:` server that holds one session for each
            worker. Such a server may drive hardware, so by default it is started only once.

    Attributes:
        single_servers: The `cmd:` servers that are started only once.
    """

    def __init__(
        self, inbound: InboundConnections, settings: Settings, may_duplicate_servers: bool
    ) -> None:
        self._inbound = inbound
        self._settings = settings
        self._may_duplicate_servers = may_duplicate_servers
        self._limits: dict[Replica, float] = {}
        self._seat_counts: dict[Replica, int] = {}
        self.single_servers: set[Replica] = set()

    def get_capacity(self, replica: Replica) -> float:
        """Return the number of batches that `replica` can take now."""
        spec = replica.spec
        capacity = self._limits.get(replica, math.inf)
        # A batch needs a program for each copy of its environment, and for each player.
        programs_per_batch = self._seat_counts.get(replica, 1)
        if replica.role == "environment":
            programs_per_batch = self._settings.training_copy_count
        for member in spec.members.values() if isinstance(spec, LineupSpec) else (spec,):
            if isinstance(member, ProgramSpec):
                limit = self._inbound.get_max_concurrency(member.to_program(replica.role))
                if 0 < limit < math.inf:
                    limit = max(limit // programs_per_batch, 1)
                capacity = min(capacity, limit)
        return capacity

    def record_preflight(self, specs: Sequence[Spec], event: PreflightEvent) -> None:
        """Record the session limits of `specs`: an agent's, and then an environment's."""
        descriptions = event.connected.agent, event.connected.environment
        seat_count = _count_agent_sessions(specs[0], event.task)
        self._seat_counts[Replica("agent", specs[0])] = seat_count
        session_counts = seat_count, self._count_environment_sessions(event)
        for role, spec, description, session_count in zip(
            ROLES, specs, descriptions, session_counts, strict=True
        ):
            replica = Replica(role, spec)
            is_single = isinstance(spec, CommandSpec) and description.max_sessions == 1
            if is_single and not self._may_duplicate_servers:
                self.single_servers.add(replica)
            is_shared_lineup = isinstance(spec, LineupSpec) and (
                spec.is_started_by_user or not self._may_duplicate_servers
            )
            if isinstance(spec, AddressSpec) or is_shared_lineup or replica in self.single_servers:
                limit = max(description.max_sessions // session_count, 1)
                self._limits[replica] = min(limit, self._limits.get(replica, math.inf))

    def _count_environment_sessions(self, event: PreflightEvent) -> int:
        settings = self._settings
        if settings.evaluate_only:
            return 1
        training_count = count_copy_sessions(
            settings.training_copy_count, event.connected.environment
        )
        if not settings.evaluate:
            return training_count
        # Such a task's training session closes before the final evaluation opens its own.
        is_stationary = event.task and event.task.stationary
        is_sequential = is_stationary and not event.connected.environment.isolated
        return training_count + (not is_sequential or settings.evaluates_during_training)


def _count_agent_sessions(spec: Spec, task: Task | None) -> int:
    """Return the most sessions that one batch opens of any one agent in `spec`."""
    members = spec.members if isinstance(spec, LineupSpec) else {OTHER_PLAYERS: spec}
    players = (task and task.players) or {}
    copy_count = sum(isinstance(member, SelfPlaySpec) for member in members.values())
    # A copy has a second session during an evaluation.
    return max(len(players.keys() - members.keys()), 1) + 2 * copy_count
