"""RunService: the server runs the loop on its own component, and a peer or a built-in agent."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from rlwire.glue import limits
from rlwire.glue.errors import LimitError, OptionError, PeerLostError, ProtocolError
from rlwire.glue.interfaces import AgentFactory, Description, EnvironmentFactory
from rlwire.glue.loop.copy_planning import count_copy_sessions
from rlwire.glue.loop.events import Event, Notice, Progress, Snapshot
from rlwire.glue.loop.execution import execute
from rlwire.glue.loop.games.entries import SelfPlayFactory
from rlwire.glue.loop.games.lineup import Lineup
from rlwire.glue.protocol import run_codec
from rlwire.glue.protocol.handlers import MAX_SNAPSHOT_BYTES
from rlwire.glue.protocol.remote import RemoteAgentFactory, RemoteEnvironmentFactory, RemoteFactory
from rlwire.glue.transport.address import (
    DEFAULT_TIMEOUT,
    DEFAULT_WAIT,
    Address,
    ClientOptions,
    ServerOptions,
)
from rlwire.glue.transport.channel import LANE_COUNTER, LEASE_KEY, STEP_COUNTER, ServerStream
from rlwire.glue.turns import check_player_count
from rlwire.v1.run_pb2 import RunRequest, RunResponse

_HEARTBEAT_SECONDS = 1.0


def serve_hosted_run(
    agents: AgentFactory,
    environments: EnvironmentFactory,
    stream: ServerStream,
    request: RunRequest,
) -> None:
    """Run the plan of `request` on two factories of this process."""
    _check_runs(request)
    if request.plan.runs:
        _send_events(request, (agents, environments), stream, partial(_send_response, stream))


class DirectRun:
    """A run between the server's own component and a peer. The constructor validates `request`.

    Args:
        factory: The server's own agent or environment factory.
        options: The server's settings.
        request: The plan, and the address of the peer.
    """

    def __init__(self, factory: Any, options: ServerOptions, request: RunRequest) -> None:
        _check_runs(request)
        self._factory = factory
        self._request = request
        entries: list[Any] = [each for each in request.players if each.peer_address] or [request]
        self._instance_ids = {entry.peer_address: entry.peer_instance_id for entry in entries}
        for address in map(Address.parse, self._instance_ids):
            if not (address.local or options.allow_dial):
                raise OptionError(
                    f"the server of {factory.name} may not connect to {address}, which is on "
                    "another machine. Start it with --allow-dial, or use --link relay."
                )
        self._notices: deque[str] = deque()
        timeout = request.timeout if request.timeout > 0 else DEFAULT_TIMEOUT
        self._client_options = ClientOptions(
            timeout=min(timeout, limits.MAX_SECONDS),
            wait=min(request.wait if request.wait > 0 else DEFAULT_WAIT, limits.MAX_SECONDS),
            token=options.token,
            trusted_certificates=request.trusted_certificates,
            insecure=options.insecure,
            notify=self._notices.append,
            transport="grpc" if request.grpc_only else "auto",
        )

    def serve(self, stream: ServerStream) -> None:
        """Connect to the peer, run the plan, and send its events on `stream`."""
        request = self._request
        is_agent = isinstance(self._factory, AgentFactory)
        peer_type = RemoteEnvironmentFactory if is_agent else RemoteAgentFactory
        with ExitStack() as stack:
            peers: dict[str, Any] = {}
            for address, instance_id in self._instance_ids.items():
                peer = stack.enter_context(peer_type(Address.parse(address), self._client_options))
                peer.is_owned = request.peer_is_owned
                peer.connection.lease = stream.headers.get(LEASE_KEY, "")
                if peer.describe().instance_id != instance_id:
                    raise PeerLostError(f"{peer.name} is not the server that the controller saw.")
                peers[address] = peer
            other = select_run_agents(request, "peer_address", peers.__getitem__)
            factories = (self._factory, other) if is_agent else (other, self._factory)
            if request.plan.runs:
                with self._send_heartbeats(stream, [*peers.values()]) as send_response:
                    _send_events(request, factories, stream, send_response)

    @contextmanager
    def _send_heartbeats(
        self, stream: ServerStream, peers: Sequence[RemoteFactory]
    ) -> Iterator[Callable[[RunResponse], bool]]:
        """Show the controller that this host is alive while the loop waits for the peer.

        If the host's own component hangs, nothing is sent, and the controller times out.

        Yields:
            The function that sends the loop's events between the heartbeats.
        """
        send_lock = threading.Lock()
        is_done = threading.Event()
        period = max(min(_HEARTBEAT_SECONDS, self._client_options.timeout / 4), 0.01)

        def send_response(response: RunResponse) -> bool:
            with send_lock:
                return _send_response(stream, response)

        def send_periodically() -> None:
            wait_counters: list[int] = []
            while not is_done.wait(period):
                previous_counters = wait_counters
                calls = [call for peer in peers for call in peer.connection.calls.copy()]
                wait_counters = [call.timer.wait_counter for call in calls]
                if self._notices:
                    send_response(RunResponse(notice=self._notices.popleft()))
                elif wait_counters != previous_counters or any(turn % 2 for turn in wait_counters):
                    send_response(RunResponse())

        thread = threading.Thread(target=send_periodically, name="rlwire-heartbeat", daemon=True)
        thread.start()
        try:
            yield send_response
        finally:
            is_done.set()
            thread.join()


def select_run_agents(request: RunRequest, field: str, get_factory: Callable[[str], Any]) -> Any:
    """Return the factory that `field` of `request` names, or the lineup of its `players`."""
    if not request.players:
        return get_factory(getattr(request, field))
    factories = {}
    for player in request.players:
        name = getattr(player, field)
        factories[player.player] = get_factory(name) if name else SelfPlayFactory()
    return Lineup(factories)


def count_run_sessions(request: RunRequest, description: Description) -> int:
    """Return how many sessions of the environment with `description` a run has open at once."""
    plan = request.plan
    is_periodic = plan.evaluate_every or plan.evaluate_steps
    evaluates_separately = bool(
        plan.evaluation_episodes
        and not plan.evaluate_only
        and (is_periodic or description.isolated)
    )
    session_count = count_copy_sessions(max(plan.num_envs, 1), description) + evaluates_separately
    return min(session_count, description.max_sessions)


def _check_runs(request: RunRequest) -> None:
    check_player_count(len(request.players), "the request")
    runs = request.plan.runs
    if len(runs) > limits.MAX_LANES:
        raise LimitError(f"a plan holds {limits.MAX_LANES:,} runs, not {len(runs):,}.")
    if (index_count := len({run.index for run in runs})) < len(runs):
        raise ProtocolError(
            f"each run of a plan needs an index of its own, but its {len(runs)} runs have "
            f"{index_count} distinct indices."
        )


def _send_events(
    request: RunRequest,
    factories: tuple[AgentFactory, EnvironmentFactory],
    stream: ServerStream,
    send_response: Callable[[RunResponse], bool],
) -> None:
    plan = run_codec.decode_plan(request.plan)
    stream.counters[LANE_COUNTER] = len(plan.runs)
    with closing(execute(plan, *factories)) as events:
        for event in _drop_oversized_snapshots(events):
            if isinstance(event, Progress):
                stream.counters[STEP_COUNTER] += event.steps
            if not send_response(run_codec.encode_event(event)):
                break


def _send_response(stream: ServerStream, response: RunResponse) -> bool:
    return stream.send([response.SerializeToString()])


def _drop_oversized_snapshots(events: Iterable[Event]) -> Iterator[Event]:
    """Yield `events`, with one notice in place of the snapshots that no message can hold."""
    has_notified = False
    for event in events:
        if not (isinstance(event, Snapshot) and len(event.data) > MAX_SNAPSHOT_BYTES):
            yield event
        elif not has_notified:
            has_notified = True
            yield Notice(
                f"a snapshot has {len(event.data):,} bytes, but a message can have "
                f"{MAX_SNAPSHOT_BYTES:,}, so an interrupted run restarts from its seed."
            )
