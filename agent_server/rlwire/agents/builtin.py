"""The base class and the factory of the built-in agents, and the `random` agent."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, override

from rlwire.agents.registry import AGENTS
from rlwire.glue.builtin import BuiltinFactory
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Agent, AgentFactory, Capability, RunInfo
from rlwire.glue.loop.random_policy import RandomPolicy
from rlwire.glue.options import Options, OptionTexts, parse_options, validate
from rlwire.glue.task import Task

_RANDOM_AGENT_STATE = b"random"


class BuiltinAgent(Agent):
    """An agent whose options are validated by `options_model`."""

    name: ClassVar[str]
    options_model: ClassVar[type[Options]] = Options
    capabilities: ClassVar[frozenset[Capability]] = frozenset()

    @abstractmethod
    def __init__(self, options: Mapping[str, Any], seeds: Sequence[int], task: Task) -> None: ...

    @classmethod
    def check_options(cls, options: Mapping[str, Any]) -> None:
        """Raise `OptionError` if `options` are invalid for every task."""
        validate(cls.options_model, options, cls.name)


class RandomAgent(RandomPolicy, BuiltinAgent):
    """Uniformly random actions, in any space."""

    name = "random"
    capabilities = frozenset({Capability.LEARNING, Capability.STATE})

    def __init__(self, options: Mapping[str, Any], seeds: Sequence[int], task: Task) -> None:
        self.check_options(options)
        super().__init__(seeds, task)

    @override
    def get_state(self, lane: int) -> bytes:
        # It learns nothing, but must be usable as a baseline in a study that saves its agents.
        return _RANDOM_AGENT_STATE

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        if state != _RANDOM_AGENT_STATE:
            raise OptionError(f"the state was saved by another agent, expected {self.name}.")


class BuiltinAgentFactory(BuiltinFactory, AgentFactory):
    """Opens sessions of the agent that `AGENTS` has under a name."""

    registry = AGENTS

    @override
    def check_options(self, options: OptionTexts) -> None:
        self.session_class.check_options(parse_options(options))

    @override
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> Agent:
        agent: Agent = self.session_class(parse_options(options), seeds, task)
        return agent
