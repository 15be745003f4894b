"""Starts or connects to the component that `rlwire check` tests, and to its partner."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING

from rlwire.experiment.config.components import Component
from rlwire.experiment.config.specs import ProgramSpec
from rlwire.experiment.connections.endpoints import Endpoint, LaunchOptions
from rlwire.experiment.storage.saved_spec import SavedSpec
from rlwire.glue.transport.address import ClientOptions

if TYPE_CHECKING:
    from rlwire.conformance.suite import RuleResult


def check_server(
    component: Component,
    client_options: ClientOptions,
    step_count: int,
    environment: Component | None = None,
) -> Iterator[RuleResult]:
    """Run each rule on a component, and yield its result.

    Args:
        component: The agent or environment to test. A Python one is spawned as a server.
        client_options: The timeouts and credentials.
        step_count: The number of steps in the longest rollout.
        environment: The environment on which to test an agent, instead of the noise tasks.
    """
    with ExitStack() as stack:
        launch_options = LaunchOptions(client_options, spawn=True)
        endpoints = [stack.enter_context(Endpoint(component, launch_options))]
        if environment:
            partner = Endpoint(environment, LaunchOptions(client_options))
            endpoints.append(stack.enter_context(partner))
        # These modules import Numba, which loads while the servers start.
        from rlwire.conformance.noise_tasks import NoiseTaskFactory
        from rlwire.conformance.rollouts import Participant
        from rlwire.conformance.suite import run_rules

        participants = []
        for endpoint in endpoints:
            endpoint.connect()
            spec = endpoint.component.spec
            is_inbound = isinstance(spec, ProgramSpec) and spec.program.kind == "lines"
            participants.append(
                Participant(endpoint.factory, endpoint.component.options, is_inbound)
            )
        if isinstance(component.spec, SavedSpec) and not environment:  # It takes only one task.
            task = component.spec.saved_agent.read_task()
            factory = NoiseTaskFactory(
                "the saved spaces", task.observation_space, task.action_space
            )
            participants.append(Participant(factory, {}))
        yield from run_rules(component.role, step_count, *participants)
