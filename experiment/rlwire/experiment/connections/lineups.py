"""The endpoint of a game's players, whose agents each have an endpoint of their own."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, override

from rlwire.experiment.config.components import Component
from rlwire.experiment.config.specs import SelfPlaySpec
from rlwire.experiment.connections.endpoints import Endpoint
from rlwire.glue.interfaces import Description

if TYPE_CHECKING:
    from rlwire.glue.protocol.direct import Route
    from rlwire.glue.protocol.remote import RemoteFactory


class LineupEndpoint(Endpoint):
    """Presents `members`, which it does not own, as the endpoint of one agent.

    Attributes:
        members: The endpoint of each of the lineup's agents.
        agents: Those of `members` that are not copies of another.
        remote: The first agent's, if all of them are servers.
    """

    def __init__(self, component: Component, members: Mapping[str, Endpoint]) -> None:
        self.component = component
        self.members = members
        self.agents = {
            key: member
            for key, member in members.items()
            if not isinstance(member.component.spec, SelfPlaySpec)
        }
        self.factory = None
        self.remote = None

    @override
    def connect(self) -> Description:
        from rlwire.glue.loop.games.lineup import Lineup  # Imported late, because it loads Numba.

        for member in self.members.values():
            member.connect()
        remotes = [member.remote for member in self.agents.values()]
        self.remote = remotes[0] if remotes and all(remotes) else None
        self.factory = lineup = Lineup({key: each.factory for key, each in self.members.items()})
        return lineup.describe()

    def create_route(self, host: RemoteFactory, get_route: Callable[[Endpoint], Route]) -> Route:
        """Return the route on which `host` reaches each agent as `get_route` says."""
        from rlwire.glue.protocol.direct import LineupRoute

        routes = {key: get_route(member) for key, member in self.agents.items()}
        return LineupRoute(host, self.factory, dict.fromkeys(self.members) | routes)

    def list_direct_routes(self, host: RemoteFactory, requested_kind: str) -> list[Route]:
        """Return the route on which `host`, the game's, runs the loop, if it is to be tried."""
        from rlwire.glue.protocol.direct import DirectRoute

        ids = {member: member.factory.describe().instance_id for member in self.agents.values()}
        remotes = host, *(member.factory for member in ids)
        is_local = all(remote.connection.address.local for remote in remotes)
        prefers_direct = requested_kind == "auto" and is_local and all(ids.values())
        if not (prefers_direct or requested_kind == "direct"):
            return []
        return [self.create_route(host, lambda each: DirectRoute(host, each.factory, ids[each]))]

    @override
    def stop(self) -> None:
        pass

    @override
    def close(self) -> None:
        pass
