"""Flags that several commands share."""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args, get_origin

import typer

from rlwire.experiment.config.settings import FIELDS, add_parameters, describe_setting
from rlwire.glue.errors import OptionError

if TYPE_CHECKING:
    from rlwire.glue.transport.address import ClientOptions


def flag(*names: str, help: str, metavar: str | None = None) -> Any:
    """Return a Typer option whose `help` states its own default, if it has one."""
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


SPEC_FORMS = (
    "a built-in name, file.py:Name, module:Name, an address, cmd:COMMAND, pipe:COMMAND, "
    "lines:PORT or rlglue:PORT"
)

AgentOptions = Annotated[
    list[str] | None, flag("-A", metavar="KEY=VALUE", help="Set an agent option. See rlwire list.")
]
EnvOptions = Annotated[
    list[str] | None, flag("-E", metavar="KEY=VALUE", help="Set an environment option.")
]


def with_flags[Function: Callable[..., Any]](*names: str) -> Callable[[Function], Function]:
    """Return a decorator that gives a command a flag for each of the settings `names`.

    The command's `**settings` receives None for any flag that the user omits.
    """
    parameters = []
    for name in names:
        setting = FIELDS[name]
        # The settings' models validate the choices, and suggest one for a misspelt value.
        members = setting.type, *get_args(setting.type)
        is_text = setting.type is Any or Literal in map(get_origin, members)
        value_type: Any = str if is_text else setting.type
        flag_name = name.replace("_", "-")
        # The negative form overrides a study or a stored experiment.
        declaration = f"--{flag_name}/--no-{flag_name}" if value_type is bool else f"--{flag_name}"
        option = flag(
            declaration, help=describe_setting(setting), metavar=setting.metadata["metavar"]
        )
        parameters.append((name, Annotated[value_type | None, option], None))
    return lambda command: add_parameters(command, parameters)


def read_client_options(command: str, settings: Mapping[str, Any]) -> ClientOptions:
    """Validate the connection flags in `settings`. `command` is for error messages."""
    from rlwire.experiment.config.validation import ExecutionOptions, merge_layers
    from rlwire.glue.options import validate

    return validate(ExecutionOptions, merge_layers({}, settings), command).read_client_options()


def parse_option_flags(assignments: list[str] | None) -> dict[str, Any]:
    """Parse the values of `-A` or `-E`. If a key occurs twice, the last value is used."""
    from rlwire.experiment.config.components import CommandLineOptions

    texts: dict[str, str] = {}
    for assignment in assignments or ():
        key, separator, text = map(str.strip, assignment.partition("="))
        if not (key and separator):
            raise OptionError(
                f"got the option {assignment!r:.80}, expected KEY=VALUE with no spaces."
            )
        if texts.get(key, text) != text:
            print(f"{key} is set twice, so {text} is used. A study can try both.", file=sys.stderr)
        texts[key] = text
    return CommandLineOptions(texts)
