"""Serves one streaming call, in the server's own process or in one of its children."""

from collections import Counter
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import Any

from rlwire.glue.errors import UnsupportedError
from rlwire.glue.interfaces import Description
from rlwire.glue.options import OptionTexts
from rlwire.glue.server.policy import OpenListener, ServerPolicy
from rlwire.glue.server.run_service import DirectRun, select_run_agents, serve_hosted_run
from rlwire.glue.transport.address import ServerOptions
from rlwire.glue.transport.channel import ServerStream
from rlwire.glue.transport.local.session import serve_requests
from rlwire.v1.run_pb2 import RunRequest


@dataclass(frozen=True)
class ServerSpec:
    """What a server serves. It is picklable, so that a child can build the same policy.

    Attributes:
        policy_type: The policy class of the component's role.
        create_factory: Creates the component's session factory.
        defaults: The options that sessions get unless they override them.
        options: The server's own settings.
        create_agent_policy: For the hosted link, returns the policy of a built-in agent by name.
    """

    policy_type: type[ServerPolicy[Any]]
    create_factory: Callable[[], Any]
    defaults: OptionTexts
    options: ServerOptions
    create_agent_policy: Callable[[str, ServerOptions], ServerPolicy[Any]] | None = None

    def build_policy(self) -> ServerPolicy[Any]:
        """Create the factory, and return the policy that wraps it."""
        factory = self.create_factory()
        try:
            policy = self.policy_type(factory, self.defaults, self.options)
        except BaseException:
            factory.close()
            raise
        policy.create_agent_policy = self.create_agent_policy
        return policy


def serve_call(
    policy: ServerPolicy[Any],
    stream: ServerStream,
    run_request: RunRequest | None,
    on_open: OpenListener,
) -> None:
    """Serve a call until it ends.

    Args:
        policy: Opens the call's sessions.
        stream: The call's stream.
        run_request: The request of a run, or None for a session.
        on_open: Called for each session that is opened.
    """
    if run_request is not None and _is_hosted(run_request):
        agents, environments = _create_hosted_pair(policy, run_request, on_open)
        serve_hosted_run(agents, environments, stream, run_request)
        return
    policy = policy.copy_with_listener(on_open)
    if run_request is not None:
        DirectRun(policy, policy.options, run_request).serve(stream)
        return
    with closing(policy.handler_type(policy, stream.counters)) as handler:
        serve_requests(stream, handler.handle_request)


def _is_hosted(request: RunRequest) -> bool:
    return bool(request.hosted_agent) or any(player.hosted_agent for player in request.players)


def _create_hosted_pair(
    environments: ServerPolicy[Any], request: RunRequest, on_open: OpenListener
) -> tuple[Any, Any]:
    """Return the policies of the agent and the environment, whose memory is reported as one sum."""
    if not (create_policy := environments.create_agent_policy):
        raise UnsupportedError(f"the server of {environments.name} does not host agents.")
    byte_counts: Counter[str] = Counter()

    def record_open(role: str, byte_count: int, _: Description) -> None:
        earlier_count = byte_counts[role] if role == "agent" else 0  # A game opens several.
        byte_counts[role] = earlier_count + byte_count
        on_open(sum(byte_counts.values()), environments.factory.describe())

    def create_agents(name: str) -> Any:
        agents = create_policy(name, environments.options)
        return agents.copy_with_listener(partial(record_open, "agent"))

    return (
        select_run_agents(request, "hosted_agent", create_agents),
        environments.copy_with_listener(partial(record_open, "environment")),
    )
