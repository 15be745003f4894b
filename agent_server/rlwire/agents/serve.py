"""The session policy of `rlwire agent`."""

from collections.abc import Sequence
from typing import override

from rlwire.glue.errors import ProtocolError
from rlwire.glue.interfaces import Agent, AgentFactory, RunInfo
from rlwire.glue.options import OptionTexts
from rlwire.glue.protocol.handlers import AgentHandler
from rlwire.glue.server.policy import ServerPolicy
from rlwire.glue.task import Task
from rlwire.glue.transport.address import ServerOptions


class AgentServerPolicy(ServerPolicy[AgentFactory], AgentFactory):
    """Opens the sessions of a served agent."""

    handler_type = AgentHandler

    @override
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> Agent:
        options = self.resolve_options(options, seeds)
        if len(runs) not in (0, len(seeds)):
            raise ProtocolError(f"{len(seeds)} lanes need as many runs, not {len(runs)}.")
        if not self.options.owned:  # No other client may choose where the agent writes.
            runs = [run._replace(folder="") for run in runs]
        session = self.factory.open(options, seeds, task, runs)
        return self.register_session(session, len(seeds))


def create_builtin_policy(name: str, options: ServerOptions) -> AgentServerPolicy:
    """Return the policy with which an environment's server hosts the built-in agent `name`."""
    from rlwire.agents.builtin import BuiltinAgentFactory  # Most servers never need it.

    return AgentServerPolicy(BuiltinAgentFactory(name), {}, options)
