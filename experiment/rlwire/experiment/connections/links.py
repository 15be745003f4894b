"""Connects an agent to an environment by the best link: in-process, hosted, direct or relay."""

import threading
from collections.abc import Callable, Generator, Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, override

from rlwire.experiment.config.components import Component
from rlwire.experiment.config.records import LinkKind
from rlwire.experiment.config.specs import BuiltinSpec, CommandSpec, LineupSpec, SelfPlaySpec
from rlwire.experiment.connections.endpoints import Endpoint, LaunchOptions
from rlwire.experiment.connections.lineups import LineupEndpoint
from rlwire.glue.errors import OptionError, RlwireError
from rlwire.glue.interfaces import Closeable, Description
from rlwire.glue.loop.events import Event
from rlwire.glue.loop.plan import Plan

if TYPE_CHECKING:
    from rlwire.glue.protocol.direct import Route
    from rlwire.glue.protocol.remote import RemoteFactory


@dataclass
class Link:
    """An agent and an environment that are ready to execute plans together."""

    kind: LinkKind
    agent: Endpoint
    environment: Endpoint
    descriptions: tuple[Description, Description]  # The agent's, then the environment's.
    route: Route | None = None  # Set if a server runs the loop.
    remotes: tuple[RemoteFactory | None, ...] = field(init=False)  # As they were when it was made.

    def __post_init__(self) -> None:
        self.remotes = self.agent.remote, self.environment.remote

    def execute_plan(self, plan: Plan, status_buffer: Any = None) -> Generator[Event]:
        """Yield the events of `plan`. A route ignores `status_buffer`: see `execute`."""
        # A controller imports the loop's kernels only if its link needs them.
        if self.route:
            return self.route.execute_plan(plan)
        from rlwire.glue.loop.execution import execute

        return execute(plan, self.agent.factory, self.environment.factory, status_buffer)

    def measure_latencies(self) -> tuple[float, ...]:
        """Return `RemoteFactory.latency_seconds` of each component, or 0 if it is no server."""
        return tuple(remote.latency_seconds if remote else 0.0 for remote in self.remotes)

    def is_current(self, descriptions: tuple[Description, Description]) -> bool:
        """Return whether neither server has changed or restarted since the link was made."""
        remotes = self.agent.remote, self.environment.remote
        return descriptions == self.descriptions and remotes == self.remotes


class Connections(Closeable):
    """One executor's endpoints. Each is created once, and serves every configuration."""

    def __init__(self, launch: LaunchOptions) -> None:
        self._launch = launch
        self._endpoints: dict[Hashable, Endpoint] = {}
        self._links: dict[tuple[Endpoint, Endpoint, bool], Link] = {}
        self._lock = threading.Lock()  # Another thread may close an executor that is starting.
        self._is_closed = False

    def get_endpoint(self, component: Component) -> Endpoint:
        """Return the endpoint of `component`, and start its server if it is new."""
        if isinstance(component.spec, LineupSpec):
            members = {member.player: self.get_endpoint(member) for member in component.members}
            return self._get_or_create(
                tuple(members.items()), lambda: LineupEndpoint(component, members)
            )
        # Functions passed in Python may share a spec, such as __main__:make, but not a label.
        label = component.label if component.code is not None else ""
        if component.player and (component.code or isinstance(component.spec, CommandSpec)):
            # Each player gets its own server, which may have one session.
            label += component.player
        key = component.role, component.spec, label, self._launch.get_server_arguments(component)
        return self._get_or_create(key, lambda: Endpoint(component, self._launch))

    def connect_pair(self, agent: Component, environment: Component) -> Link:
        """Return a link, after waiting for both servers and restarting any of ours that exited."""
        self._check_requested_link(agent, environment)
        endpoints = self.get_endpoint(agent), self.get_endpoint(environment)
        descriptions = endpoints[0].connect(), endpoints[1].connect()
        # Configurations share an agent's endpoint, though only some may name a user's basis.
        key = *endpoints, _is_builtin(agent)
        link = self._links.get(key)
        if not (link and link.is_current(descriptions)):
            link = self._links[key] = self._make_link(*key, descriptions)
        return link

    def stop(self) -> None:
        """Ask the servers that were started to exit, without waiting."""
        with self._lock:
            self._is_closed = True
        for endpoint in self._endpoints.values():
            endpoint.stop()

    @override
    def close(self) -> None:
        with ExitStack() as stack:  # It closes the others too, if one fails or is interrupted.
            self.stop()
            for endpoint in reversed(self._endpoints.values()):
                stack.push(endpoint)

    def _get_or_create(self, key: Hashable, create_endpoint: Callable[[], Endpoint]) -> Endpoint:
        with self._lock:
            if self._is_closed:
                raise RlwireError("the experiment has ended.")
            if key not in self._endpoints:
                self._endpoints[key] = create_endpoint()
        return self._endpoints[key]

    def _make_link(
        self,
        agent: Endpoint,
        environment: Endpoint,
        is_builtin_agent: bool,
        descriptions: tuple[Description, Description],
    ) -> Link:
        requested_kind = self._launch.link
        kind: LinkKind
        default_kind: LinkKind
        if agent.remote and environment.remote:
            kind = "direct"
            default_kind = "relay"
            routes = _list_direct_routes(agent, environment, descriptions, requested_kind)
        else:
            kind = "hosted"
            default_kind = "in-process"
            routes = (
                _list_hosted_routes(agent, environment, requested_kind) if is_builtin_agent else []
            )
        reasons = []
        for route in routes:
            try:
                route.check_hosting()
            except RlwireError as error:
                reasons.append(str(error))
            else:
                return Link(kind, agent, environment, descriptions, route)
        if requested_kind == kind:
            raise OptionError(f"no {kind} link can be made: {' Also, '.join(reasons)}")
        return Link(default_kind, agent, environment, descriptions)

    def _check_requested_link(self, agent: Component, environment: Component) -> None:
        kind = self._launch.link
        is_agent_remote = self._launch.is_remote(agent)
        is_environment_remote = self._launch.is_remote(environment)
        are_servers = is_agent_remote and is_environment_remote
        if kind in ("direct", "relay") and not are_servers:
            raise OptionError(f"the {kind} link connects two servers. Give addresses or --spawn.")
        if kind == "in-process" and are_servers:
            raise OptionError("the in-process link needs a component that is not a server.")
        if kind == "hosted" and (
            is_agent_remote or not (is_environment_remote and _is_builtin(agent))
        ):
            raise OptionError(
                "the hosted link needs a built-in agent with no code in its options, and the "
                f"address of an environment, but got {agent.spec.text} and "
                f"{environment.spec.text}{' with --spawn' if self._launch.spawn else ''}."
            )


def _is_builtin(component: Component) -> bool:
    return all(
        isinstance(member.spec, BuiltinSpec | SelfPlaySpec)
        and not member.spec.runs_user_code(member.options)
        for member in component.members
    )


def _list_hosted_routes(agent: Endpoint, environment: Endpoint, requested_kind: str) -> list[Route]:
    host = environment.remote
    if not host:
        return []
    from rlwire.glue.protocol.direct import HostedRoute

    is_faster = requested_kind == "auto" and host.hosting_version and host.latency_seconds
    if not (is_faster or requested_kind == "hosted"):
        return []
    if isinstance(agent, LineupEndpoint):
        return [agent.create_route(host, lambda member: HostedRoute(host, member.factory))]
    return [HostedRoute(host, agent.factory)]


def _list_direct_routes(
    agent: Endpoint,
    environment: Endpoint,
    descriptions: tuple[Description, Description],
    requested_kind: str,
) -> list[Route]:
    """Return the routes to try, the best first."""
    from rlwire.glue.protocol.direct import DirectRoute

    assert agent.remote
    assert environment.remote
    if isinstance(agent, LineupEndpoint):
        return agent.list_direct_routes(environment.remote, requested_kind)
    agent_description, environment_description = descriptions
    routes = [
        DirectRoute(agent.remote, environment.remote, environment_description.instance_id),
        DirectRoute(environment.remote, agent.remote, agent_description.instance_id),
    ]
    if _rank_host(environment, environment_description) < _rank_host(agent, agent_description):
        routes.reverse()
    prefers_direct = requested_kind == "auto" and all(
        route.host.connection.address.local for route in routes
    )
    return [
        route
        for route in routes
        if requested_kind == "direct" or (prefers_direct and route.peer_instance_id)
    ]


def _rank_host(endpoint: Endpoint, description: Description) -> tuple[bool, bool]:
    """Lower is better: the loop is safest in a process that holds no user code."""
    return description.isolated, not isinstance(endpoint.component.spec, BuiltinSpec)
