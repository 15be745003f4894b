"""The rules for the session lifecycle of agents and environments. Each docstring is user-facing."""

import textwrap
import time
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
from gymnasium import spaces

from rlwire.analysis.formatting import format_list
from rlwire.conformance.agent_rules import request_values
from rlwire.conformance.context import (
    REJECTION_ERRORS,
    CheckContext,
    CheckWarning,
    SkipRule,
)
from rlwire.conformance.noise_tasks import select_task
from rlwire.conformance.rollouts import Rollout, RolloutStatistics
from rlwire.glue.arrays import Batch, Ints
from rlwire.glue.errors import (
    LimitError,
    OptionError,
    PeerTimeoutError,
    ProtocolError,
    RlwireError,
    UnsupportedError,
    format_count,
    format_error,
)
from rlwire.glue.interfaces import Capability, Role, Timestep
from rlwire.glue.limits import MIB
from rlwire.glue.loop.episodes import NEVER
from rlwire.glue.protocol.remote import RemoteFactory
from rlwire.glue.spaces import Layout
from rlwire.glue.transport.grpc.client import GrpcChannel
from rlwire.glue.waiting import wait_until

_STEPPED_LANE_COUNT = 4
_MAX_CAPACITY_LANES = 64
_MAX_CAPACITY_BYTES = 3 * MIB
_SLOW_STEP_SECONDS = 0.02
_SESSION_RELEASE_TIMEOUT = 3.0

# The capabilities of each role, each with a request that needs it. The request is None if older
# servers cannot parse it, and so cannot reject it with the right status.
_CAPABILITY_REQUESTS: dict[Role, dict[Capability, Callable[[Rollout], object] | None]] = {
    "agent": {
        Capability.MESSAGE: lambda rollout: rollout.agent.message(0, "hello"),
        Capability.VALUES: request_values,
        Capability.LEARNING: lambda rollout: rollout.agent.set_learning(False),
        Capability.STATE: lambda rollout: rollout.agent.get_state(0),
        Capability.VECTOR: None,
    },
    "environment": {
        Capability.MESSAGE: lambda rollout: rollout.environment.message(0, "hello"),
        Capability.FRAME: lambda rollout: rollout.environment.frame(0),
        Capability.RESET_OPTIONS: None,
    },
}


def check_open(context: CheckContext) -> str:
    """A session opens, with a valid task."""
    if context.selects_task:
        context.setup = select_task(context.setup, context.step_count)
    with context.open_rollout() as rollout:
        task = rollout.task
    context.task = task
    if task.players is not None:
        if context.setup.role == "agent":
            raise OptionError("--env is a game, but an agent is checked on a single-agent task.")
        return f"players {format_list([*task.players])}" if task.players else "generated players"
    return (
        f"observations {_format_layout(task.observations)}, actions {_format_layout(task.actions)}"
    )


def check_description(context: CheckContext) -> str:
    """The claimed capabilities belong to the role, and the instance id is constant."""
    description = context.describe_component()
    valid_capabilities = _CAPABILITY_REQUESTS[context.setup.role]
    if invalid_capabilities := description.capabilities.difference(valid_capabilities):
        raise ProtocolError(
            f"{context.name} claims FEATURE_{min(invalid_capabilities).name}, which an "
            f"{context.setup.role} cannot have. It may claim "
            f"{_format_capabilities(valid_capabilities)}."
        )
    if description.instance_id != context.describe_component().instance_id:
        raise ProtocolError(
            f"{context.name} returned another instance id from a second Describe call. "
            "Generate the id once, at startup."
        )
    sessions = format_count(description.max_sessions, "session")
    facts = [
        f"{sessions} of {format_count(description.max_lanes, 'lane')}",
        "repeatable" if description.repeatable else "not repeatable",
    ]
    if isinstance(context.setup.tested.factory, RemoteFactory) and not description.instance_id:
        facts.append("no instance id (so --link auto relays)")
    return ", ".join(facts)


def check_steps(context: CheckContext) -> str:
    """Arrays have the right lengths and valid, finite values, and step types are in order."""
    runs = context.setup.plan_runs(_STEPPED_LANE_COUNT)
    step_count = context.step_count
    summary = f"{format_count(step_count, 'step')} in {format_count(len(runs), 'lane')} are valid"
    if context.setup.role == "environment":
        context.statistics = RolloutStatistics(context.task, len(runs))
        with Rollout(context.setup, runs, context.statistics, NEVER) as rollout:
            rollout.step(step_count)
        return summary
    with context.open_rollout(runs) as rollout:
        rollout.step(step_count // 2)
        rollout.loop.abandon_episodes()  # An agent must accept FIRST in mid-episode.
        rollout.step(step_count - step_count // 2)
    diverged_count = rollout.count_diverged_lanes()
    return f"{summary}; {diverged_count} diverged" if diverged_count else summary


def check_options(context: CheckContext) -> str:
    """The effective options include those specified, and an unknown option is rejected."""
    with context.open_rollout() as rollout:
        effective_options = dict(rollout.session.options)
    if missing_names := sorted(context.setup.tested.options.keys() - effective_options.keys()):
        raise ProtocolError(
            f"{context.name} received the option {missing_names[0]}, but its effective options "
            f"are {effective_options!s:.200}. Report every option, so that the results record it."
        )
    try:
        Rollout(context.setup.replace_options({"no_such_option": "1"})).close()
    except REJECTION_ERRORS:
        return "it rejects an unknown option"
    raise ProtocolError(
        f"{context.name} accepted no_such_option=1, so a misspelled option would be ignored. "
        'Reject an unknown name with INVALID_ARGUMENT, or on lines, omit it from "options".'
    )


def check_capacity(context: CheckContext) -> str:
    """A session supports the claimed number of lanes, tested up to 64."""
    with context.open_rollout() as rollout:
        lane_bytes = max(
            rollout.session.footprint.lane_bytes // 8,
            rollout.task.observations.lane_bytes,
            rollout.task.actions.lane_bytes,
            1,
        )
        expected_options = dict(rollout.session.options)
    runs = context.setup.plan_runs(min(_MAX_CAPACITY_LANES, _MAX_CAPACITY_BYTES // lane_bytes))
    if len(runs) <= 1:
        raise SkipRule("each session has one lane")
    try:
        with context.open_rollout(runs) as rollout:
            rollout.step(3)
    except (LimitError, OptionError) as error:
        raise ProtocolError(
            f"{context.name} claims {context.describe_component().max_lanes:,} lanes, but rejected "
            f"{len(runs)}. Set max_lanes to the number that it supports. ({format_error(error)})"
        ) from None
    if (actual_options := dict(rollout.session.options)) != expected_options:
        raise ProtocolError(
            f"{context.name} has the effective options {actual_options!s:.200}, but had "
            f"{expected_options!s:.200} in another session. They must not depend on the seeds."
        )
    return f"{len(runs)} lanes in one session"


def check_message(context: CheckContext) -> str:
    """A message gets a response, or is rejected with INVALID_ARGUMENT."""
    context.require_capability(Capability.MESSAGE)
    with context.open_rollout() as rollout:
        rollout.step()
        with suppress(*REJECTION_ERRORS):
            return f"it responded {rollout.session.message(0, 'hello')!r:.60}"
    return "it rejected the text 'hello'"


def check_unclaimed_capabilities(context: CheckContext) -> str:
    """A request for an unclaimed capability gets UNIMPLEMENTED. Warns if it succeeds."""
    claimed_capabilities = context.describe_component().capabilities
    requests = {
        capability: send_request
        for capability, send_request in _CAPABILITY_REQUESTS[context.setup.role].items()
        if send_request and capability not in claimed_capabilities
    }
    if not requests:
        raise SkipRule("it claims every capability")
    for capability, send_request in requests.items():
        with context.open_rollout() as rollout:
            try:
                send_request(rollout)
            except UnsupportedError:
                continue
            except RlwireError as error:
                raise ProtocolError(
                    f"a request for FEATURE_{capability.name}, which it does not claim, must "
                    f"end the stream with UNIMPLEMENTED. Instead: {format_error(error)}"
                ) from None
        raise CheckWarning(
            f"it implements FEATURE_{capability.name}, which is not used unless it is claimed."
        )
    return f"UNIMPLEMENTED for {_format_capabilities(requests)}"


def check_latency(context: CheckContext) -> str:
    """Warns if the median step takes over 20 ms."""
    # Three for each step: before it, between the environment and the agent, and after it.
    timestamps = []

    def record_timestamp(lanes: Ints, actions: Batch, timestep: Timestep) -> bool:
        timestamps.append(time.perf_counter())
        return False

    with Rollout(context.setup, observer=record_timestamp) as rollout:
        while len(timestamps) < 3 * context.compared_step_count and len(rollout.loop.lanes):
            timestamps.append(time.perf_counter())
            rollout.step()
            timestamps.append(time.perf_counter())
    environment_seconds, agent_seconds = np.diff(np.reshape(timestamps, (-1, 3))).T
    seconds = agent_seconds if context.setup.role == "agent" else environment_seconds
    median = float(np.median(seconds))
    summary = f"a step takes {1e3 * median:.2f} ms (median), {1e3 * seconds.max():.2f} ms at most"
    if median > _SLOW_STEP_SECONDS:
        raise CheckWarning(
            f"{summary}. If its computation is faster, check for buffering, and set TCP_NODELAY."
        )
    return summary


def check_closing(context: CheckContext) -> str:
    """A closed stream ends with no extra response, and a disconnect frees the session."""
    with context.open_rollout() as rollout:
        rollout.step(2)
        try:
            extra_response = _get_open_channel(context).finish()  # `close` would discard it.
        except PeerTimeoutError:
            raise ProtocolError(
                f"{context.name} kept its stream open after the client had closed its end. "
                "When the requests end, free the session and end the stream."
            ) from None
    if extra_response is not None:
        raise ProtocolError(
            f"{context.name} sent a response without a request, so its responses are stale. "
            "Send exactly one for each request."
        )
    with context.open_rollout() as rollout:
        rollout.step()
        _get_open_channel(context).cancel()
    open_errors: list[RlwireError] = []

    def try_open_session() -> bool:
        try:
            context.open_rollout().close()
        except RlwireError as error:
            open_errors.append(error)
            return False
        return True

    if not wait_until(try_open_session, _SESSION_RELEASE_TIMEOUT, interval=0.1):
        raise ProtocolError(
            "after a client disconnected, no new session could open. Free a session however its "
            f"stream ends. ({format_error(open_errors[-1])})"
        )
    return "it ends a closed session, and frees the session of a disconnected client"


def _get_open_channel(context: CheckContext) -> GrpcChannel:
    """Return the channel of the only open session."""
    factory = context.setup.tested.factory
    if not isinstance(factory, RemoteFactory):
        raise SkipRule("it does not use gRPC")
    (channel,) = factory.connection.calls
    return channel


def _format_capabilities(capabilities: Iterable[Capability]) -> str:
    return ", ".join(capability.name for capability in capabilities)


def _format_layout(layout: Layout) -> str:
    leaf_texts = [
        f"{leaf.dtype}{list(leaf.shape)}" if isinstance(leaf.space, spaces.Box) else str(leaf.space)
        for leaf in layout.leaves
    ]
    return textwrap.shorten(" + ".join(leaf_texts), 80, placeholder=" ...")
