"""Opens sessions of a user's agent: a class, a function, a training script or a batched class."""

from collections.abc import Sequence
from typing import Any, override

from rlwire.agents.user_code.constructor import AgentConstructor
from rlwire.agents.user_code.sb3 import find_algorithm
from rlwire.agents.user_code.script import SCRIPT_PARAMETERS, ScriptConstructor
from rlwire.agents.user_code.session import PythonAgent
from rlwire.agents.user_code.vector_script import VectorScriptConstructor
from rlwire.agents.user_code.vector_session import VectorAgent, VectorScriptSession
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Agent, AgentFactory, Capability, RunInfo
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import Task
from rlwire.glue.user_code.base import UserFactory
from rlwire.glue.user_code.batched import BatchedAgent, BatchedConstructor, make_batched_constructor
from rlwire.glue.user_code.constructor import UserConstructor
from rlwire.glue.user_code.resolution import UserCode, find_code


class PythonAgentFactory(UserFactory, AgentFactory):
    """Opens sessions of an agent written in Python.

    Args:
        spec: `file.py:Name`, `module:Name` or `sb3:ALGORITHM`.
        code: The class or function itself. If it is given, `spec` only names it.
        served: Whether the sessions' requests come from a client of a server.
    """

    def __init__(self, spec: str, code: Any = None, served: bool = False) -> None:
        if code is None and spec.startswith("sb3:"):
            super().__init__(*find_algorithm(spec), served)
        else:
            user_code = find_code(spec, code)
            super().__init__(user_code, _create_constructor(user_code), served)

    @override
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> Agent:
        if isinstance(self.constructor, BatchedConstructor):
            return BatchedAgent(self.constructor, options, seeds=seeds, task=task)
        agent = self._get_session_type(runs)(self, options, seeds, task, runs)
        self._capabilities = agent.capabilities | (self._capabilities & {Capability.VECTOR})
        return agent

    def _get_session_type(self, runs: Sequence[RunInfo]) -> type[PythonAgent]:
        if isinstance(self.constructor, VectorScriptConstructor):
            return VectorScriptSession
        if all(run.num_envs == 1 for run in runs):
            return PythonAgent
        if Capability.VECTOR not in self._capabilities:
            raise OptionError(f"{self.name} learns from one environment, so num_envs must be 1.")
        return VectorAgent


def _create_constructor(code: UserCode) -> UserConstructor:
    if batched := make_batched_constructor(code, Agent, ("seeds", "task")):
        return batched
    constructor = AgentConstructor(code.target, code.name)
    if isinstance(constructor.unwrapped, type):
        return constructor
    required_names = {
        name
        for name, parameter in constructor.parameters.items()
        if parameter.default is parameter.empty
    }
    if "envs" in required_names and "env" not in required_names:
        return VectorScriptConstructor(code.target, code.name)
    if required_names.intersection(SCRIPT_PARAMETERS):
        return ScriptConstructor(code.target, code.name)
    return constructor
