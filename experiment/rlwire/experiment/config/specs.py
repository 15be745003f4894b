"""Typed specs: what `--agent` and `--env` name, parsed once.

A spec knows how to connect to what it names, whether that runs user code, and what trust it
needs. Its methods import lazily, because most factories are slow to import.
"""

import json
import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, override

from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Role
from rlwire.glue.loop.games.entries import SELF_PLAY, SelfPlayFactory, select_options
from rlwire.glue.options import OptionTexts, parse_option, parse_options
from rlwire.glue.process.child import split_command
from rlwire.glue.transport.address import Address, ClientOptions, is_address_spec
from rlwire.glue.user_code.loading import is_code_spec
from rlwire.programs import spec as programs

if TYPE_CHECKING:
    from gymnasium.envs.registration import EnvSpec

# Registered by name, as the built-in components are: it belongs to the layer that reads results.
_SAVED_SPEC_CLASS = "rlwire.experiment.storage.saved_spec:SavedSpec"
_LINEUP_PREFIX = "players:"


@dataclass(frozen=True)
class FactoryOptions:
    """What a spec needs, besides its role, to create a factory.

    Attributes:
        client_options: The timeouts and credentials for other processes.
        component_options: The options of the agent or environment.
        is_served: Whether the factory takes requests from other processes.
        broker: The address at which another process holds the spec's programs, if one does.
    """

    client_options: ClientOptions = field(default_factory=ClientOptions)
    component_options: OptionTexts = field(default_factory=dict)
    is_served: bool = False
    broker: Any = None


@dataclass(frozen=True)
class Spec(ABC):
    """Where an agent or an environment comes from.

    Attributes:
        text: The spec as experiment.json stores it.
        is_python: Whether rlwire loads it as Python code. If not, it is a server or a program.
        is_server: Whether it speaks gRPC.
    """

    text: str
    is_python: ClassVar[bool] = False
    is_server: ClassVar[bool] = False

    @property
    def command(self) -> tuple[str, ...]:
        """The command that rlwire starts for it. Empty if there is none."""
        return ()

    @property
    def is_started_by_user(self) -> bool:
        """Whether it is a server or a program that rlwire does not start."""
        return not (self.is_python or self.command)

    @abstractmethod
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        """Return an agent factory or an environment factory, according to `role`."""

    def bind_options(
        self, role: Role, options: Mapping[str, Any], base_directory: Path
    ) -> tuple[Spec, Mapping[str, Any]]:
        """Return a spec that includes the `options` that define it, and the remaining options."""
        return self, options

    def assign_to_player(self, player: str) -> Spec:
        """Return the spec for the seat of `player`. It is called before `bind_options`."""
        return self

    def list_code_references(self) -> list[object]:
        """Return the specs, classes and functions that may name its user code."""
        return [self.text]

    def runs_user_code(self, options: OptionTexts) -> bool:
        """Return whether its factory runs Python code other than rlwire's and Gymnasium's."""
        return False

    def describe_risk(self, options: OptionTexts) -> str:
        """Return what connecting would do that needs trust, or "" if nothing does."""
        if self.is_started_by_user:
            return f"{'connect to' if self.is_server else 'listen on'} {self.text:.200}"
        return f"run code named by {self.text:.200}"


@dataclass(frozen=True)
class BuiltinSpec(Spec):
    """The name of a built-in agent or environment. Its options may name a user's basis."""

    is_python = True

    @override
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        if role == "agent":
            from rlwire.agents.builtin import BuiltinAgentFactory

            return BuiltinAgentFactory(self.text)
        from rlwire.envs.builtin import BuiltinEnvironmentFactory

        return BuiltinEnvironmentFactory(self.text)

    @override
    def runs_user_code(self, options: OptionTexts) -> bool:
        return any(map(is_code_spec, parse_options(options).values()))

    @override
    def describe_risk(self, options: OptionTexts) -> str:
        return _describe_options_risk(self, options)


@dataclass(frozen=True)
class CodeSpec(Spec):
    """`file.py:Name`, `module:Name` or `sb3:NAME`.

    Attributes:
        target: The class or function, if it was passed in Python and not by name.
    """

    target: Any = field(default=None, compare=False)
    is_python = True

    @override
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        if role == "agent":
            from rlwire.agents.user_code.factory import PythonAgentFactory

            return PythonAgentFactory(self.text, self.target, options.is_served)
        from rlwire.envs.gymnasium.factory import GymEnvironmentFactory

        return GymEnvironmentFactory(self.text, self.target, options.is_served)

    @override
    def list_code_references(self) -> list[object]:
        return [self.text if self.target is None else self.target]

    @override
    def runs_user_code(self, options: OptionTexts) -> bool:
        return True


@dataclass(frozen=True)
class GymSpec(Spec):
    """`gym:ID`, or `gym:module:ID`."""

    is_python = True

    @override
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        from rlwire.envs.gymnasium.factory import GymEnvironmentFactory

        return GymEnvironmentFactory(self.text, None, options.is_served)

    @override
    def runs_user_code(self, options: OptionTexts) -> bool:
        registration = self._find_registration()
        entry_point = str(registration.entry_point) if registration else ""
        return not entry_point.startswith(("gymnasium.", "rlwire."))

    @override
    def describe_risk(self, options: OptionTexts) -> str:
        if self.text.count(":") > 1:
            return super().describe_risk(options)
        return _describe_options_risk(self, options)

    def _find_registration(self) -> EnvSpec | None:
        import gymnasium

        return gymnasium.registry.get(self.text.removeprefix("gym:"))


@dataclass(frozen=True)
class AddressSpec(Spec):
    """The address of a running server.

    Attributes:
        address: The parsed address.
        name: How messages refer to the server, if not by its address.
    """

    address: Address
    name: str = ""
    is_server = True

    @override
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        from rlwire.glue.protocol.remote import RemoteAgentFactory, RemoteEnvironmentFactory

        if options.is_served:
            raise OptionError(f"{self.text} is a server already. Pass it to rlwire run.")
        factory_type = RemoteAgentFactory if role == "agent" else RemoteEnvironmentFactory
        return factory_type(self.address, options.client_options, self.name)


@dataclass(frozen=True)
class CommandSpec(Spec):
    """`cmd:COMMAND`: a gRPC server that rlwire starts, and that then has an `AddressSpec`."""

    arguments: tuple[str, ...]
    is_server = True

    @property
    @override
    def command(self) -> tuple[str, ...]:
        return self.arguments

    @override
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        raise OptionError(f"{self.text} is a server already. Pass it to rlwire run.")


@dataclass(frozen=True)
class ProgramSpec(Spec):
    """An external program that speaks the line protocol or RL-Glue.

    Attributes:
        program: Its kind, and its command or port. `to_program` sets its role.
    """

    program: programs.ProgramSpec

    @property
    @override
    def command(self) -> tuple[str, ...]:
        return self.program.command

    def to_program(self, role: Role) -> programs.ProgramSpec:
        """Return the program, acting in `role`."""
        return replace(self.program, role=role)

    @override
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        from rlwire.programs.factories import create_program_factory

        return create_program_factory(
            self.to_program(role),
            options.client_options,
            options.component_options,
            served=options.is_served,
            broker=options.broker,
        )


@dataclass(frozen=True)
class SelfPlaySpec(Spec):
    """`self`: a frozen copy of another player's agent."""

    @property
    @override
    def is_started_by_user(self) -> bool:
        return False

    @override
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        return SelfPlayFactory()

    @override
    def describe_risk(self, options: OptionTexts) -> str:
        return ""


@dataclass(frozen=True)
class LineupSpec(Spec):
    """The agents of a game's players, as in `players:{"*": "sarsa", "player_2": "random"}`.

    Attributes:
        members: The spec of each named player's agent, and that of `OTHER_PLAYERS` if it has one.
    """

    members: Mapping[str, Spec] = field(compare=False)

    @classmethod
    def from_specs(cls, members: Mapping[str, Spec]) -> LineupSpec:
        """Return the spec of `members`. Its text does not depend on their order."""
        texts = {key: spec.text for key, spec in members.items()}
        return cls(_LINEUP_PREFIX + json.dumps(texts, sort_keys=True), members)

    @classmethod
    def parse(cls, text: str) -> LineupSpec:
        """Return the spec that has `text`."""
        texts = parse_option(text.removeprefix(_LINEUP_PREFIX))
        if not (isinstance(texts, dict) and texts) or any(
            not isinstance(member, str) or member.startswith(_LINEUP_PREFIX)
            for member in texts.values()
        ):
            raise OptionError(f"{text:.200} is damaged, expected a spec for each player.")
        return cls(text, {key: parse_spec(member) for key, member in texts.items()})

    @property
    @override
    def is_started_by_user(self) -> bool:
        return any(spec.is_started_by_user for spec in self.members.values())

    @override
    def create_factory(self, role: Role, options: FactoryOptions) -> Any:
        raise OptionError("the agents of several players need rlwire run. Serve each separately.")

    @override
    def list_code_references(self) -> list[object]:
        return [each for spec in self.members.values() for each in spec.list_code_references()]

    @override
    def runs_user_code(self, options: OptionTexts) -> bool:
        return any(
            spec.runs_user_code(select_options(options, key, self.members))
            for key, spec in self.members.items()
        )

    @override
    def describe_risk(self, options: OptionTexts) -> str:
        risks = (
            spec.describe_risk(select_options(options, key, self.members))
            for key, spec in self.members.items()
        )
        return next(filter(None, risks), "")


def parse_spec(text: str) -> Spec:
    """Return the typed spec for `text`. It imports, starts and connects to nothing.

    Raises:
        OptionError: If an address, a port or a command in `text` is malformed.
    """
    if text.startswith("gym:"):
        return GymSpec(text)
    if text.startswith("saved:"):
        saved_spec: Spec = pkgutil.resolve_name(_SAVED_SPEC_CLASS)(text)
        return saved_spec
    if text.startswith(_LINEUP_PREFIX + "{"):
        return LineupSpec.parse(text)
    if text == SELF_PLAY:
        return SelfPlaySpec(text)
    if text.startswith("cmd:"):
        return CommandSpec(text, tuple(split_command(text, "cmd:")))
    if program := programs.ProgramSpec.parse("environment", text):
        return ProgramSpec(text, program)
    if text.startswith("unix:") or (is_address_spec(text) and not is_code_spec(text)):
        address = Address.parse(text)
        return AddressSpec(str(address), address)
    return CodeSpec(text) if is_code_spec(text) else BuiltinSpec(text)


def may_name_code(value: Any) -> bool:
    """Return whether any text in an option's value looks like `file.py:Name` or `module:ID`."""
    if isinstance(value, dict):
        return any(map(may_name_code, value.values()))
    if isinstance(value, list | tuple):
        return any(map(may_name_code, value))
    return isinstance(value, str) and ":" in value


def _describe_options_risk(spec: Spec, options: OptionTexts) -> str:
    if may_name_code(parse_options(options)):
        return f"run code named in the options of {spec.text:.200}"
    return ""
