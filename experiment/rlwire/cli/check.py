"""`rlwire check` and `rlwire protos`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlwire.cli import flags
from rlwire.cli.flags import flag, parse_option_flags
from rlwire.glue.errors import OptionError, ProtocolError

if TYPE_CHECKING:
    from rlwire.glue.interfaces import Role

_ROLES: dict[str, Role] = {"agent": "agent", "env": "environment"}


@flags.with_flags("wait", "token_file", "tls_ca", "insecure")
def check_component(
    kind: Annotated[str, typer.Argument(metavar="agent|env", show_default=False)],
    address: Annotated[
        str,
        typer.Argument(
            metavar="ADDRESS", help=f"Or any of: {flags.SPEC_FORMS}.", show_default=False
        ),
    ],
    agent_options: flags.AgentOptions = None,
    env_options: flags.EnvOptions = None,
    env: Annotated[
        str | None, flag(metavar="Y", help="Test the agent on this environment only.")
    ] = None,
    steps: Annotated[
        int,
        typer.Option(
            metavar="N", min=10, max=1_000_000, help="The number of steps in the longest rollout."
        ),
    ] = 500,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="The timeout for each response.")
    ] = 60,
    **settings: Any,
) -> None:
    """Test that a server conforms to the protocol. An environment gets random actions."""
    if not (role := _ROLES.get(kind)):
        raise OptionError(f"the first argument of check is {kind!r:.80}, expected agent or env.")
    if role == "environment" and (env or agent_options):
        raise OptionError("--env and -A apply only to `check agent`. Set the options with -E.")
    if role == "agent" and env_options and not env:
        raise OptionError("-E needs --env. Set the agent's options with -A.")
    from rlwire.conformance.endpoints import check_server
    from rlwire.experiment.config.components import make_component

    client_options = flags.read_client_options("check", settings | {"timeout": timeout})
    options = parse_option_flags(agent_options if role == "agent" else env_options)
    component = make_component(role, address, options, Path.cwd())
    environment = None
    if env:
        environment_options = parse_option_flags(env_options)
        environment = make_component("environment", env, environment_options, Path.cwd())
    failed_rules = []
    for status, rule, detail in check_server(component, client_options, steps, environment):
        print(f"{status:<5} {rule:<12} {detail}", flush=True)
        if status == "FAIL":
            failed_rules.append(rule)
    if failed_rules:
        raise ProtocolError(f"the {role} {component.label} failed: {', '.join(failed_rules)}.")
    print(f"The {role} {component.label} conforms to the protocol.")


def write_protos(
    directory: Annotated[Path, typer.Argument(metavar="DIR", show_default=False)],
) -> None:
    """Write the .proto files under DIR/rlwire/v1, so that DIR is their import path."""
    from importlib.resources import files

    package_directory = directory / "rlwire" / "v1"
    package_directory.mkdir(parents=True, exist_ok=True)
    for source in sorted(files("rlwire.v1").iterdir(), key=lambda entry: entry.name):
        if source.name.endswith(".proto"):
            (package_directory / source.name).write_bytes(source.read_bytes())
            print(package_directory / source.name)
