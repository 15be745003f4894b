"""`rlwire glue`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer

from rlwire.cli import flags
from rlwire.cli.flags import flag, parse_option_flags
from rlwire.experiment.config.settings import CONNECTION
from rlwire.glue.limits import MAX_SEED


@flags.with_flags(*CONNECTION)
def glue(
    agent: Annotated[
        str | None, flag(metavar="SPEC", help=f"Instead of an agent program: {flags.SPEC_FORMS}.")
    ] = None,
    env: Annotated[
        str | None,
        flag(metavar="SPEC", help="Instead of an environment program: the same, or gym:ID."),
    ] = None,
    agent_options: flags.AgentOptions = None,
    env_options: flags.EnvOptions = None,
    port: Annotated[
        int,
        typer.Option(
            "--port",
            metavar="PORT",
            min=0,
            max=65_535,
            envvar="RLGLUE_PORT",
            help="0 selects a free port.",
        ),
    ] = 4096,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, max=MAX_SEED, help="The seed for --agent and --env.")
    ] = 0,
    **settings: Any,
) -> None:
    """Replace RL-Glue's rl_glue program."""
    from rlwire.experiment.config.components import make_component
    from rlwire.experiment.connections.endpoints import LaunchOptions
    from rlwire.experiment.connections.links import Connections
    from rlwire.programs.rlglue.experiment_server import serve_experiment
    from rlwire.programs.rlglue.frames import Code
    from rlwire.programs.rlglue.pair import RlGluePair
    from rlwire.programs.rlglue.ports import claim_port

    client_options = flags.read_client_options("glue", settings)
    program_spec = f"rlglue:{port}"
    agent_component = make_component(
        "agent", agent or program_spec, parse_option_flags(agent_options), Path.cwd()
    )
    environment_component = make_component(
        "environment", env or program_spec, parse_option_flags(env_options), Path.cwd()
    )

    with ExitStack() as stack:
        role_port = claim_port(port, Code.experiment, client_options)
        stack.callback(role_port.release_role, Code.experiment)
        connections = stack.enter_context(Connections(LaunchOptions(client_options)))
        agent_endpoint = connections.get_endpoint(agent_component)
        environment_endpoint = connections.get_endpoint(environment_component)
        agent_endpoint.connect()
        environment_endpoint.connect()
        pair = RlGluePair(
            agent_endpoint.factory,
            environment_endpoint.factory,
            agent_options=agent_component.options,
            environment_options=environment_component.options,
            seed=seed,
            notify=client_options.notify,
        )
        stack.enter_context(pair)
        client_options.notify(f"waiting for an RL-Glue experiment on {role_port.address}.")
        print(f"listening on {role_port.address}", flush=True)
        serve_experiment(role_port, pair, client_options)
