"""A component: an agent or an environment, with its spec and its options."""

import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rlwire.agents.registry import AGENTS
from rlwire.envs.registry import ENVIRONMENTS
from rlwire.experiment.config.specs import (
    BuiltinSpec,
    CodeSpec,
    GymSpec,
    LineupSpec,
    SelfPlaySpec,
    Spec,
    parse_spec,
)
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Role
from rlwire.glue.loop.games.entries import select_options
from rlwire.glue.options import OptionTexts, format_options, format_python_options, parse_options
from rlwire.glue.transport.address import Address
from rlwire.glue.user_code.loading import resolve_spec_path

ROLES: tuple[Role, Role] = ("agent", "environment")
REGISTRIES = {"agent": AGENTS, "environment": ENVIRONMENTS}


@dataclass(frozen=True)
class Component:
    """An agent or an environment as the user specified it.

    Attributes:
        role: Whether it is the agent or the environment.
        spec: Where it comes from.
        label: Its name in summaries and reports.
        user_options: The options that the user specified.
        replicas: Further instances of the same server or program, which share the runs.
        pinned_options: Options that rlwire sets, so that all runs are comparable.
        member_labels: If it is a lineup, the label of each of its agents, by player.
        player: If it is one of a lineup's `members`, its key there.
    """

    role: Role
    spec: Spec
    label: str
    user_options: OptionTexts = field(default_factory=dict)
    replicas: tuple[Spec, ...] = ()
    pinned_options: OptionTexts = field(default_factory=dict)
    member_labels: Mapping[str, str] = field(default_factory=dict)
    player: str = ""

    @property
    def members(self) -> tuple[Component, ...]:
        """What is started or connected to: each agent of a lineup, or else the component itself."""
        if not isinstance(self.spec, LineupSpec):
            return (self,)
        specs = self.spec.members
        return tuple(
            Component(
                self.role,
                spec,
                self.member_labels.get(key, spec.text),
                select_options(self.user_options, key, specs),
                pinned_options=select_options(self.pinned_options, key, specs),
                player=key,
            )
            for key, spec in specs.items()
        )

    @property
    def specs(self) -> tuple[Spec, ...]:
        """The specs of all its replicas, starting with `spec`."""
        return self.spec, *self.replicas

    @property
    def options(self) -> dict[str, str]:
        """The options with which its sessions are opened."""
        return {**self.pinned_options, **self.user_options}

    @property
    def code(self) -> Any:
        """Its class or function, if that was passed in Python and not by name."""
        return self.spec.target if isinstance(self.spec, CodeSpec) else None

    def replace_specs(self, get_spec: Callable[[Component], Spec]) -> Component:
        """Return a copy in which each of `members` has the spec that `get_spec` returns for it."""
        if not isinstance(self.spec, LineupSpec):
            return replace(self, spec=get_spec(self))
        specs = {member.player: get_spec(member) for member in self.members}
        return replace(self, spec=LineupSpec.from_specs(specs))

    def pin_options(self, options: OptionTexts) -> Component:
        """Return a copy in which `options` are pinned too."""
        return replace(self, pinned_options={**self.pinned_options, **options})

    def list_code_references(self) -> list[object]:
        """Return its class or spec, and its option values: all that may name user code."""
        return [*self.spec.list_code_references(), *parse_options(self.options).values()]


def list_members(components: Iterable[Component]) -> list[Component]:
    """Return `components`, with the agents of each lineup in its place."""
    return [member for component in components for member in component.members]


class CommandLineOptions(dict[str, Any]):
    """Parsed options that keep, in `texts`, the text in which each was typed."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        super().__init__(parse_options(texts))
        self.texts = texts


def make_component(
    role: Role,
    source: object,
    options: Mapping[str, Any] | None,
    base_directory: Path,
    label: str = "",
    player: str = "",
) -> Component:
    """Validate what a user specified for an agent or an environment.

    Args:
        role: Whether it is the agent or the environment.
        source: A spec's text, a class, a function, or a list of replicas of one server.
        options: The user-specified options.
        base_directory: The directory from which relative paths of code are resolved.
        label: The component's label. The default is its name as specified.
        player: The player whose agent it is, if it has only one.
    """
    sources = list(source) if isinstance(source, list | tuple) else [source]
    if not sources:
        raise OptionError(f"the {role} is an empty list, expected at least one replica.")
    specs = [_make_spec(role, replica, base_directory) for replica in sources]
    if len(specs) > 1 and any(spec.is_python for spec in specs):
        raise OptionError(
            f"the {role} is specified {len(specs)} times "
            f"({', '.join(spec.text for spec in specs)}), which is only for replicas of one server "
            f"or program. To compare several {role}s, give each its own table in a study."
        )
    first_source = sources[0]
    if isinstance(first_source, str):
        default_label = first_source.strip()
    else:
        default_label = getattr(first_source, "__name__", role)
    spec = specs[0].assign_to_player(player)
    spec, session_options = spec.bind_options(role, options or {}, base_directory)
    option_texts = _format_user_options(spec, session_options, base_directory)
    return Component(role, spec, label or default_label, option_texts, tuple(specs[1:]))


def _make_spec(role: Role, source: object, base_directory: Path) -> Spec:
    if not isinstance(source, str):
        return _make_code_spec(role, source)
    spec = parse_spec(source.strip())
    if isinstance(spec, BuiltinSpec):
        _require_builtin_name(role, spec.text)
    if isinstance(spec, LineupSpec) or (isinstance(spec, SelfPlaySpec) and role != "agent"):
        raise OptionError(f"{spec.text:.200} is not an {role}. Name each player with --player.")
    if isinstance(spec, GymSpec) and role == "agent":
        raise OptionError(f"{spec.text} is an environment, not an agent.")
    if isinstance(spec, CodeSpec):
        return CodeSpec(resolve_spec_path(spec.text, base_directory))
    return spec


def _make_code_spec(role: Role, target: object) -> CodeSpec:
    if not callable(target):
        raise OptionError(
            f"the {role} is an instance of {type(target).__name__}, expected a name, an address, "
            "a class or a function: each run needs a new instance."
        )
    name = getattr(target, "__name__", role)
    module_name = getattr(target, "__module__", None) or "__main__"
    return CodeSpec(f"{module_name}:{name if name.isidentifier() else role}", target)


def _require_builtin_name(role: Role, name: str) -> None:
    other_role = "environment" if role == "agent" else "agent"
    if name in REGISTRIES[other_role]:
        raise OptionError(f"{name} is an {other_role}, not an {role}.")
    if name.endswith(".py"):
        raise OptionError(f"{name} needs the name of a class or a function, as in {name}:Name.")
    if "://" in name:
        Address.parse(name)  # Raises the error for a malformed address.
    if role == "environment" and name.rpartition("-v")[2].isdigit():
        raise OptionError(f"there is no environment named {name!r}. Did you mean gym:{name}?")
    REGISTRIES[role].require(name)


def _format_user_options(
    spec: Spec, options: Mapping[str, Any], base_directory: Path
) -> dict[str, str]:
    resolved_options = {
        name: resolve_spec_path(value, base_directory) if isinstance(value, str) else value
        for name, value in options.items()
    }
    takes_python_values = isinstance(spec, CodeSpec | GymSpec)
    texts = (format_python_options if takes_python_values else format_options)(resolved_options)
    if isinstance(options, CommandLineOptions):
        # Only the receiver knows whether 1.10 is a number or a name, so it gets the typed text.
        # Programs in other languages are promised JSON, and not Python's `.5` or `False`.
        for name, text in options.texts.items():
            if not isinstance(options[name], str) and (takes_python_values or _is_json(text)):
                texts[name] = text
    return texts


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True
