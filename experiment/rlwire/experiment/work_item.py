"""The one work item that goes to an executor, its operations, and the events that come back."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from rlwire.experiment.config.components import Component, list_members
from rlwire.experiment.config.records import LinkKind
from rlwire.experiment.config.specs import AddressSpec
from rlwire.experiment.connections.links import Connections, Link
from rlwire.glue.errors import OptionError, RlwireError, UserCodeError
from rlwire.glue.interfaces import Capability, Closeable, Description, Footprint, Role, RunInfo
from rlwire.glue.loop.copy_planning import check_copies, check_step_budget
from rlwire.glue.loop.events import Event, Opened
from rlwire.glue.loop.plan import Plan, load_saved_state
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import Task
from rlwire.glue.user_code.payload import CodePayload


@dataclass(frozen=True)
class ConnectedEvent:
    """Both components have responded. It comes first, and again if a description changes."""

    link: LinkKind
    agent: Description
    environment: Description


@dataclass(frozen=True)
class UnreachableEvent:
    """The error that follows is about this component, which could not be started or reached."""

    role: Role


@dataclass(frozen=True)
class PreflightEvent:
    """What opening one run showed. Without a `task`, no session was opened.

    Attributes:
        connected: The link and the descriptions.
        task: The environment's task.
        agent_options: The agent's effective options, unless they depend on a model or on walks.
        environment_options: The environment's effective options.
        footprints: The memory of one lane of the agent, and of the environment.
        transports: What carries the steps of each. Empty for a component in the same process.
        latencies: The round trip to each in seconds, if it is a distant server, and otherwise 0.
    """

    connected: ConnectedEvent
    task: Task | None = None
    agent_options: OptionTexts | None = None
    environment_options: OptionTexts | None = None
    footprints: tuple[Footprint, Footprint] = (Footprint(), Footprint())
    transports: tuple[str, str] = ("", "")
    latencies: tuple[float, ...] = (0.0, 0.0)


@dataclass(frozen=True)
class ResultEvent:
    """The value that an operation outside an experiment computes, such as a report's replay."""

    value: Any


WorkEvent = Event | ConnectedEvent | UnreachableEvent | PreflightEvent | ResultEvent

# The last argument is a buffer in which the loop keeps its counters for a crash report, or None.
Operation = Callable[[Connections, "WorkItem", Any], Iterator[WorkEvent]]


@dataclass(frozen=True)
class WorkItem:
    """Some runs of one configuration, which share one session of each component.

    Attributes:
        operation: What to do with the runs, such as `run_plan`.
        agents: The agent, with the spec of its chosen replica. In a game, it may be a lineup.
        environment: The environment, with the spec of its chosen replica.
        plan: The runs, their seeds and their budget.
        lease: Lets a server end the worker's stale sessions. See `LEASE_KEY`.
    """

    operation: Operation
    agents: tuple[Component, ...]
    environment: Component
    plan: Plan
    lease: str = ""

    @property
    def components(self) -> tuple[Component, ...]:
        """The agents, then the environment."""
        return *self.agents, self.environment

    def map_components(self, function: Callable[[Component], Component]) -> WorkItem:
        """Return a copy in which `function` has been applied to each component."""
        agents = tuple(map(function, self.agents))
        return replace(self, agents=agents, environment=function(self.environment))


def unpickle_item(data: bytes, payload: CodePayload) -> WorkItem:
    """Return the work item in `data`, with its environment registered in this process."""
    item: WorkItem = payload.unpickle_value(data)
    payload.register_environment(item.environment.spec.text)
    return item


def connect_components(
    connections: Connections, item: WorkItem
) -> Generator[ConnectedEvent | UnreachableEvent, None, Link]:
    """Start, load or connect to the item's components, and return their link."""
    members = list_members(item.components)
    # All servers are started before any is awaited.
    endpoints = [connections.get_endpoint(component) for component in members]
    for component, endpoint in zip(members, endpoints, strict=True):
        try:
            if component.replicas or isinstance(component.spec, AddressSpec):
                endpoint.connect()
        except RlwireError:
            yield UnreachableEvent(component.role)
            raise
    (agent,) = item.agents
    link = connections.connect_pair(agent, item.environment)
    for endpoint in endpoints:
        if endpoint.remote:
            endpoint.remote.connection.lease = item.lease
    yield ConnectedEvent(link.kind, *link.descriptions)
    return link


def check_connection(
    connections: Connections, item: WorkItem, status_buffer: Any
) -> Iterator[WorkEvent]:
    """The operation that connects to the components, and opens no session."""
    yield from connect_components(connections, item)


def run_plan(connections: Connections, item: WorkItem, status_buffer: Any) -> Iterator[WorkEvent]:
    """The operation that executes the item's runs."""
    link = yield from connect_components(connections, item)
    with closing(link.execute_plan(item.plan, status_buffer)) as events:
        for event in events:
            if isinstance(event, Opened):
                yield _describe_open_link(link)
            yield event
    with suppress(RlwireError):  # A server may learn only from a run that it is not repeatable.
        connected = _describe_link(link)
        if (connected.agent, connected.environment) != link.descriptions:
            yield connected


def run_preflight(
    connections: Connections, item: WorkItem, status_buffer: Any
) -> Iterator[WorkEvent]:
    """The operation that opens the item's one run, and ends with a `PreflightEvent`."""
    link = yield from connect_components(connections, item)
    connected = ConnectedEvent(link.kind, *link.descriptions)
    _check_capabilities(connected.agent, item)
    check_copies(item.plan, *link.descriptions)
    latencies = link.measure_latencies()
    if any(each.max_lanes == each.max_sessions == 1 for each in link.descriptions):
        yield PreflightEvent(connected)  # It may be hardware, which only real runs may open.
        return
    with ExitStack() as sessions:
        event = replace(_open_sessions(link, item.plan, sessions), latencies=latencies)
        yield event  # Closing may crash this process, which would cost no run.
    connected = _describe_link(link)
    _check_capabilities(connected.agent, item)  # A factory function's are known only once it ran.
    yield replace(event, connected=connected)


def _open_sessions(link: Link, plan: Plan, sessions: ExitStack) -> PreflightEvent:
    (run,) = plan.runs
    environment = link.environment.factory.open(
        plan.environment_options, [run.environment_seed], [run.dynamics_seed]
    )
    sessions.callback(_close_ignoring_user_errors, environment)
    task = environment.task
    steps = plan.budget.resolve_defaults(task).steps
    check_step_budget(steps, plan.num_envs)
    seeds = [run.agent_seed] * plan.num_envs
    run_infos = [RunInfo(run.index, "", steps, plan.num_envs)] * plan.num_envs
    agent_task = plan.create_agent_task(task)
    agents = link.agent.factory
    if task.is_game:  # Imported late, because they load Numba.
        from rlwire.glue.loop.games.lineup import select_agent_factory
        from rlwire.glue.loop.games.plans import check_game_plan

        check_game_plan(plan, task)
        agents = select_agent_factory(agents, task)
    agent = agents.open(plan.agent_options, seeds, agent_task, run_infos)
    sessions.callback(_close_ignoring_user_errors, agent)
    plan.check_offline_support(agent, link.agent.factory.name)
    is_prepared = not (agent.wants_model or agent.wants_walks)
    if is_prepared:
        load_saved_state(agent, 0, run)
    return PreflightEvent(
        _describe_open_link(link),
        task,
        agent_options=dict(agent.options) if is_prepared else None,
        environment_options=dict(environment.options),
        footprints=(agent.footprint, environment.footprint),
        transports=(agent.transport, environment.transport),
    )


def _describe_link(link: Link) -> ConnectedEvent:
    return ConnectedEvent(
        link.kind, link.agent.factory.describe(), link.environment.factory.describe()
    )


def _describe_open_link(link: Link) -> ConnectedEvent:
    """What a factory function makes is known only once it is open. A busy server is not asked."""
    endpoints = link.agent, link.environment
    agent, environment = (
        description if endpoint.remote else endpoint.factory.describe()
        for endpoint, description in zip(endpoints, link.descriptions, strict=True)
    )
    return ConnectedEvent(link.kind, agent, environment)


def _close_ignoring_user_errors(session: Closeable) -> None:
    """A failure to close costs no run, and the real runs report it."""
    with suppress(UserCodeError):
        session.close()


def _check_capabilities(description: Description, item: WorkItem) -> None:
    plan = item.plan
    (agent,) = item.agents
    if plan.evaluation_episodes and Capability.LEARNING not in description.capabilities:
        raise OptionError(
            f"the agent {agent.label} cannot switch learning off, so it cannot be evaluated."
        )
    uses_states = plan.save_agents or plan.runs[0].state is not None
    if uses_states and Capability.STATE not in description.capabilities:
        raise OptionError(f"the agent {agent.label} cannot save or load its state.")
