"""Opens sessions on RL-Glue programs. Each has one lane, and its own init and cleanup."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import ClassVar, override

from rlwire.glue import limits
from rlwire.glue.errors import LimitError, OptionError
from rlwire.glue.interfaces import (
    Agent,
    AgentFactory,
    Capability,
    Description,
    Environment,
    EnvironmentFactory,
    Role,
    RunInfo,
    SessionFactory,
)
from rlwire.glue.options import OptionTexts, describe_options, parse_options, validate
from rlwire.glue.task import Task
from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.pool import ProgramSource
from rlwire.programs.rlglue.client import RlGlueClient
from rlwire.programs.rlglue.sessions import (
    AgentOptions,
    EnvironmentOptions,
    ProgramAgent,
    ProgramEnvironment,
    ProgramOptions,
)
from rlwire.programs.rlglue.task_spec_parser import TaskSpecError, parse_task_spec


class RlGlueFactory(SessionFactory):
    """Owns `pool`.

    Attributes:
        client: Every session uses it if it is pinned, or if the pool is a port's single program.
    """

    role: ClassVar[Role]
    options_model: ClassVar[type[ProgramOptions]]

    def __init__(self, pool: ProgramSource, client_options: ClientOptions) -> None:
        self.name = pool.info.name
        self.pool = pool
        self.client = RlGlueClient(pool, client_options)
        self._client_options = client_options
        self._starts_replicas = pool.info.port is None

    @override
    def describe(self) -> Description:
        return Description(
            f"rlglue-{self.role}",
            self.pool.info.identity.version,
            summary=f"An RL-Glue {self.role} program.",
            options=describe_options(self.options_model),
            capabilities=frozenset({Capability.MESSAGE}),
            repeatable=False,  # RL-Glue has no seeds.
            max_lanes=1,
            max_sessions=limits.MAX_SESSIONS if self._starts_replicas else 1,
        )

    @override
    def check_options(self, options: OptionTexts) -> None:
        self._validate_options(options)

    @override
    def close(self) -> None:
        self.pool.close()

    def _validate_options(self, options: OptionTexts) -> ProgramOptions:
        return validate(self.options_model, parse_options(options), self.name)

    def _select_client(self, lane_count: int) -> RlGlueClient:
        if lane_count != 1:
            raise LimitError(f"{self.name} supports 1 lane in a session, not {lane_count}.")
        if self._starts_replicas and not self.client.is_pinned:
            return RlGlueClient(self.pool, self._client_options)
        if self.client.session is not None:
            raise LimitError(f"{self.name} supports one session at a time.")
        return self.client


class RlGlueAgentFactory(RlGlueFactory, AgentFactory):
    """RL-Glue agents, which can switch learning off only if `options` has `freeze`."""

    role = "agent"
    options_model = AgentOptions

    def __init__(
        self, pool: ProgramSource, client_options: ClientOptions, options: OptionTexts
    ) -> None:
        super().__init__(pool, client_options)
        self._can_freeze = bool(validate(AgentOptions, parse_options(options), self.name).freeze)

    @override
    def describe(self) -> Description:
        description = super().describe()
        if not self._can_freeze:
            return description
        return replace(description, capabilities=description.capabilities | {Capability.LEARNING})

    @override
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> Agent:
        agent = ProgramAgent(self._select_client(len(seeds)), self._validate_options(options))
        with ExitStack() as on_failure:
            on_failure.enter_context(agent).initialize(task)
            on_failure.pop_all()
        return agent


class RlGlueEnvironmentFactory(RlGlueFactory, EnvironmentFactory):
    """RL-Glue environments."""

    role = "environment"
    options_model = EnvironmentOptions

    @override
    def open(
        self,
        options: OptionTexts,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int],
        exploring_starts: bool = False,
    ) -> Environment:
        settings = self._validate_options(options)
        environment = ProgramEnvironment(self._select_client(len(seeds)), settings)
        with ExitStack() as on_failure:
            on_failure.enter_context(environment).initialize()
            on_failure.pop_all()
        return environment

    @override
    def open_separate(
        self, options: OptionTexts, seeds: Sequence[int], dynamics_seeds: Sequence[int]
    ) -> Environment:
        self.pool.check_can_start_replica()
        return self.open(options, seeds, dynamics_seeds)

    @override
    def _validate_options(self, options: OptionTexts) -> EnvironmentOptions:
        settings = validate(EnvironmentOptions, parse_options(options), self.name)
        if settings.task_spec:
            try:
                parse_task_spec(settings.task_spec)
            except TaskSpecError as reason:
                raise OptionError(f"cannot parse the option task_spec, because {reason}.") from None
        return settings
