"""`rlwire list`."""

import inspect
import textwrap
from typing import Annotated, Any

import typer

from rlwire.glue.errors import OptionError, format_suggestion

_LINE_WIDTH = 96
_INDENT = " " * 6


def list_builtins(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", show_default=False)] = None,
) -> None:
    """List the built-in agents, bases and environments, or the options of one."""
    from rlwire.agents.registry import AGENTS, BASES
    from rlwire.envs.registry import ENVIRONMENTS
    from rlwire.glue.registry import get_summary_line

    registries = {"Agents": AGENTS, "Bases": BASES, "Environments": ENVIRONMENTS}
    registry_by_name = {entry: registry for registry in registries.values() for entry in registry}
    if name is None:
        name_width = max(map(len, registry_by_name))
        for title, registry in registries.items():
            print(f"{title}:")
            for entry in registry:
                print(f"  {entry:{name_width}}  {get_summary_line(registry.load(entry))}")
        print("\nFor the options of one: rlwire list NAME")
    elif name in registry_by_name:
        registry = registry_by_name[name]
        _print_options(name, registry.load(name), "-E" if registry is ENVIRONMENTS else "-A")
    else:
        suggestion = format_suggestion(name, registry_by_name)
        raise OptionError(f"no built-in is named {name!r:.80}. {suggestion}")


def _print_options(name: str, builtin_class: Any, flag_name: str) -> None:
    from rlwire.glue.options import describe_options

    options = describe_options(builtin_class.options_model)
    print(f"{name}: {inspect.getdoc(builtin_class)}\n")
    print(f"Options, as {flag_name} KEY=VALUE:" if options else "It has no options.")
    for option in options:
        print(f"  {option.name} ({option.type}; default {option.default})")
        print(textwrap.indent(textwrap.fill(option.meaning, _LINE_WIDTH - len(_INDENT)), _INDENT))
    if any(option.default == "auto" for option in options):
        print("\nAn auto option is chosen from the task, and recorded in experiment.json.")
