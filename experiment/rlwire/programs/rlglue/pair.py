"""The agent and the environment of `rlwire glue`, each an RL-Glue program or an adapter."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import override

from rlwire.glue.interfaces import AgentFactory, Closeable, EnvironmentFactory, SessionFactory
from rlwire.glue.loop.pairing import open_pair
from rlwire.glue.loop.plan import Plan, PlannedRun
from rlwire.glue.options import OptionTexts
from rlwire.programs.rlglue.adapters import Adapter, AgentAdapter, EnvironmentAdapter
from rlwire.programs.rlglue.client import RlGlueClient
from rlwire.programs.rlglue.factories import RlGlueFactory
from rlwire.programs.rlglue.frames import Code, pack_text, unpack_text
from rlwire.programs.rlglue.task_spec_writer import format_task_spec


class RlGluePair(Closeable):
    """`agent` and `environment` both have `call`. A program's frames pass through unchanged.

    Attributes:
        clients: Those of the two that are RL-Glue programs.
    """

    def __init__(
        self,
        agent_factory: AgentFactory,
        environment_factory: EnvironmentFactory,
        *,
        agent_options: OptionTexts,
        environment_options: OptionTexts,
        seed: int,
        notify: Callable[[str], None],
    ) -> None:
        agent_factory.check_options(agent_options)
        environment_factory.check_options(environment_options)
        self._agent_factory = agent_factory
        self._environment_factory = environment_factory
        self._agent_options = agent_options
        self._environment_options = environment_options
        self._seed = seed
        self._sessions = ExitStack()
        self._run_count = 0
        self.agent = _create_component(agent_factory, AgentAdapter, notify)
        self.environment = _create_component(environment_factory, EnvironmentAdapter, notify)
        self.clients = [
            component
            for component in (self.environment, self.agent)
            if isinstance(component, RlGlueClient)
        ]

    def start_run(self) -> bytes:
        """Handle RL_init, and return the task spec. Run n has the seeds of `rlwire run`'s run n."""
        if len(self.clients) == 2 and not (self._agent_options or self._environment_options):
            task_spec = unpack_text(self.environment.call(Code.env_init))
            self.agent.call(Code.agent_init, pack_text(task_spec))
            return task_spec
        self._sessions.close()
        run = PlannedRun.from_seed(self._seed, self._run_count)
        self._run_count += 1
        plan = Plan([run], self._agent_options, self._environment_options)
        pair = open_pair(plan, self._agent_factory, self._environment_factory, self._sessions)
        for component, session in ((self.environment, pair.environment), (self.agent, pair.agent)):
            if isinstance(component, RlGlueClient):
                component.session = None  # Only the experiment decides when a program cleans up.
            else:
                component.attach_session(session, pair.task)
        return format_task_spec(pair.task)

    def end_run(self) -> None:
        """Handle RL_cleanup."""
        cleanups = ((self.environment, Code.env_cleanup), (self.agent, Code.agent_cleanup))
        for component, code in cleanups:
            if isinstance(component, RlGlueClient):
                component.call(code)
            else:
                component.close_session()

    @override
    def close(self) -> None:
        for client in self.clients:
            client.send_terminate()
        for client in self.clients:
            client.disconnect()
            client.pool.close()
        self._sessions.close()


def _create_component(
    factory: SessionFactory, adapter_type: type[Adapter], notify: Callable[[str], None]
) -> RlGlueClient | Adapter:
    if isinstance(factory, RlGlueFactory):
        factory.client.is_pinned = True
        return factory.client
    return adapter_type(factory, notify)
