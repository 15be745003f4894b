"""The client of the direct link and of the hosted link, on which a server runs the loop."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Final, override

from rlwire.glue import __version__, limits
from rlwire.glue.errors import UnsupportedError
from rlwire.glue.interfaces import AgentFactory
from rlwire.glue.loop.events import Event
from rlwire.glue.loop.plan import Plan
from rlwire.glue.protocol import run_codec
from rlwire.glue.protocol.remote import RemoteFactory
from rlwire.glue.protocol.services import RUN_METHOD, parse
from rlwire.v1.run_pb2 import RunRequest, RunResponse

# The loop of an older host evaluates on the training instance, and has another snapshot format.
_SECOND_INSTANCE_REVISION = 2
_GAME_REVISION = 3
_PLAYER_AGENT_FIELDS: Final = ("peer_address", "peer_instance_id", "hosted_agent")


@dataclass(frozen=True)
class Route(ABC):
    """A way for the server `host` to run the loop."""

    host: RemoteFactory

    def execute_plan(self, plan: Plan) -> Generator[Event]:
        """Execute `plan` on the host, and yield its events.

        If the host cannot execute this plan, the loop runs in this process, with the same results.
        """
        host = self.host
        request = self._create_request()
        request.timeout = host.connection.options.timeout
        request.plan.CopyFrom(run_codec.encode_plan(plan))
        data = request.SerializeToString()
        if len(data) > limits.MAX_MESSAGE_BYTES or host.revision < _get_required_revision(plan):
            from rlwire.glue.loop.execution import execute  # It imports Numba.

            yield from execute(plan, *self._get_factories())
            return
        with closing(host.connection.stream(RUN_METHOD, data)) as messages:
            yield from run_codec.decode_events(_parse_responses(messages, host), plan, host.name)

    @abstractmethod
    def check_hosting(self) -> None:
        """Raise an error that explains why the host cannot run the loop, if it cannot."""

    @abstractmethod
    def _create_request(self) -> RunRequest:
        """Return a request with the fields that name the other component."""

    @abstractmethod
    def _get_factories(self) -> tuple[Any, Any]:
        """Return the agent's factory and the environment's."""


@dataclass(frozen=True)
class DirectRoute(Route):
    """The host connects to `peer`, which must report `peer_instance_id` to it."""

    peer: RemoteFactory
    peer_instance_id: str

    @override
    def check_hosting(self) -> None:
        host = self.host
        peer = self.peer
        if host.revision < peer.revision:  # Its loop would ignore the newer features of the peer.
            raise UnsupportedError(
                f"{host.name} is older than {peer.name}: it has protocol revision {host.revision}, "
                f"expected at least {peer.revision}."
            )
        try:
            list(self.execute_plan(Plan(runs=())))
        except UnsupportedError:
            raise UnsupportedError(f"{host.name} cannot run the loop.") from None

    @override
    def _create_request(self) -> RunRequest:
        connection = self.peer.connection
        return RunRequest(
            peer_address=str(connection.address),
            peer_instance_id=self.peer_instance_id,
            trusted_certificates=connection.options.trusted_certificates,
            grpc_only=self.host.connection.options.transport == "grpc",
            wait=connection.options.wait,
            peer_is_owned=self.peer.is_owned,
        )

    @override
    def _get_factories(self) -> tuple[Any, Any]:
        is_agent_host = isinstance(self.host, AgentFactory)
        return (self.host, self.peer) if is_agent_host else (self.peer, self.host)


@dataclass(frozen=True)
class HostedRoute(Route):
    """The host, an environment's server, runs its own copy of the built-in agent `agents`."""

    agents: AgentFactory

    @override
    def check_hosting(self) -> None:
        host = self.host
        if not host.hosting_version:
            raise UnsupportedError(
                f"{host.name} does not host agents. It must be served by rlwire env, version "
                f"{__version__}, without --no-hosting."
            )
        if host.hosting_version != __version__:
            raise UnsupportedError(
                f"{host.name} runs rlwire {host.hosting_version}, expected {__version__}."
            )

    @override
    def _create_request(self) -> RunRequest:
        return RunRequest(hosted_agent=self.agents.name)

    @override
    def _get_factories(self) -> tuple[Any, Any]:
        return self.agents, self.host


@dataclass(frozen=True)
class LineupRoute(Route):
    """The host, a game's server, reaches each player's agent by one of `routes`.

    Attributes:
        lineup: The players' agents.
        routes: The route to each of the lineup's agents, or None for a copy of another.
    """

    lineup: AgentFactory
    routes: Mapping[str, Route | None]

    @override
    def check_hosting(self) -> None:
        if self.host.revision < _GAME_REVISION:
            raise UnsupportedError(f"{self.host.name} cannot run the loop of a game.")
        for route in filter(None, self.routes.values()):
            route.check_hosting()

    @override
    def _create_request(self) -> RunRequest:
        request = RunRequest()
        for player, route in self.routes.items():
            part = route._create_request() if route else RunRequest()
            fields = {name: getattr(part, name) for name in _PLAYER_AGENT_FIELDS}
            request.MergeFrom(part)  # The connection settings are the same for every peer.
            request.players.add(player=player, **fields)
        for name in _PLAYER_AGENT_FIELDS:
            request.ClearField(name)
        return request

    @override
    def _get_factories(self) -> tuple[Any, Any]:
        return self.lineup, self.host


def _get_required_revision(plan: Plan) -> int:
    restores_state = any(run.snapshot is not None or run.normalization for run in plan.runs)
    has_newer_fields = plan.dataset or plan.log_steps or plan.log_episodes or plan.num_envs > 1
    needs_revision = plan.evaluation_episodes or restores_state or has_newer_fields
    return _SECOND_INSTANCE_REVISION if needs_revision else 0


def _parse_responses(messages: Iterable[bytes], host: RemoteFactory) -> Iterator[RunResponse]:
    for data in messages:
        response = parse(RunResponse, data, host.name)
        if response.notice:
            host.connection.options.notify(response.notice)
        yield response
