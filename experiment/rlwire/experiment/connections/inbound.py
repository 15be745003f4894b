"""Holds an experiment's programs and ports, so that they outlive the process of any one run."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import override

from rlwire.glue.interfaces import Closeable
from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.broker import Broker, BrokerAddress, can_share_program
from rlwire.programs.factories import create_pool
from rlwire.programs.pool import PortPool, ProgramPool
from rlwire.programs.spec import ProgramSpec


class InboundConnections(Closeable):
    """Owns a pool for each of `specs`, and leases its programs to any process on this machine.

    Attributes:
        address: The value for `LaunchOptions.broker`. None if there are no pools.
    """

    def __init__(self, specs: Iterable[ProgramSpec], client_options: ClientOptions) -> None:
        self.address: BrokerAddress | None = None
        self._pools: dict[ProgramSpec, ProgramPool] = {}
        with ExitStack() as stack:
            for spec in filter(can_share_program, dict.fromkeys(specs)):
                self._pools[spec] = stack.enter_context(create_pool(spec, client_options))
            if self._pools:
                self.address = stack.enter_context(Broker(self._pools)).address
            self._resources = stack.pop_all()

    def get_max_concurrency(self, spec: ProgramSpec) -> float:
        """Return how many work items can use `spec` at once. For `lines:`, it varies over time."""
        if spec.command:
            return float("inf")
        pool = self._pools.get(spec)
        if spec.kind == "lines" and isinstance(pool, PortPool):
            return max(pool.count_programs(), 1)
        return 1

    @override
    def close(self) -> None:
        self._resources.close()
