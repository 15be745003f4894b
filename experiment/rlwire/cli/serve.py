"""`rlwire agent`, `rlwire env` and `rlwire serve`."""

import logging
import os
import pickle
import signal
import sys
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rlwire.cli import flags, saved_agents
from rlwire.cli.flags import flag, parse_option_flags
from rlwire.glue.waiting import wait_until

if TYPE_CHECKING:
    from rlwire.agents.frozen.server import PolicyServer
    from rlwire.glue.interfaces import Role
    from rlwire.glue.server.server import Server
    from rlwire.glue.transport.address import ClientOptions, ServerOptions

_SPEC_FORMS = "file.py:Name, module:Name, cmd:COMMAND, pipe:COMMAND, lines:PORT or rlglue:PORT"
_SIGNAL_POLL_SECONDS = 0.25
_DEFAULT_ADDRESS = "127.0.0.1:0"
_POLICY_DRAIN_SECONDS = 25

_Listen = Annotated[
    str, typer.Option(metavar="ADDRESS", help="host:port or unix:PATH. Port 0 is any.")
]
_TlsCertificate = Annotated[Path | None, flag(metavar="FILE", help="PEM certificate chain.")]
_TlsKey = Annotated[Path | None, flag(metavar="FILE", help="PEM private key.")]


def _create_serve_command(role: Role, options_flag: Any, summary: str) -> Any:
    @flags.with_flags("wait", "token_file", "insecure")
    def serve_component(
        name: Annotated[str, typer.Argument(metavar="NAME", show_default=False)],
        options: options_flag = None,
        listen: _Listen = _DEFAULT_ADDRESS,
        allow: Annotated[
            list[str] | None,
            flag(metavar="KEY", help="An option of your code that sessions may set."),
        ] = None,
        max_sessions: Annotated[
            int, typer.Option(metavar="N", min=1, max=4096, help="Maximum concurrent sessions.")
        ] = 128,
        max_memory: Annotated[
            int | None,
            typer.Option(
                metavar="MIB", min=1, help="Limit for all sessions. [default: 80% of memory]"
            ),
        ] = None,
        client_timeout: Annotated[
            float,
            typer.Option(
                metavar="SECONDS",
                min=1,
                max=1e6,
                help="Close the sessions of a client that is silent for this long.",
            ),
        ] = 600,
        drain_seconds: Annotated[
            float,
            typer.Option(
                metavar="SECONDS",
                min=0,
                max=1e6,
                help="After SIGTERM, wait this long for the open sessions to close.",
            ),
        ] = 25,
        tls_cert: _TlsCertificate = None,
        tls_key: _TlsKey = None,
        allow_dial: Annotated[
            bool, flag("--allow-dial", help="For the direct link, connect to other machines too.")
        ] = False,
        no_hosting: Annotated[
            bool,
            typer.Option(
                "--no-hosting",
                hidden=role == "agent",
                help="Do not run clients' built-in agents in this server.",
            ),
        ] = False,
        quiet: Annotated[bool, flag("--quiet", help="Do not log sessions.")] = False,
        owned: Annotated[bool, typer.Option("--owned", hidden=True)] = False,
        **settings: Any,
    ) -> None:
        from rlwire.agents.serve import create_builtin_policy
        from rlwire.experiment.config.components import make_component
        from rlwire.experiment.config.specs import CodeSpec, CommandSpec, FactoryOptions
        from rlwire.glue.server.dispatch import ServerSpec
        from rlwire.glue.server.server import Server
        from rlwire.glue.user_code.payload import read_code_payload

        target = _receive_owner_code(name) if owned else None
        component = make_component(role, name, parse_option_flags(options), Path.cwd())
        if target is not None:
            component = replace(component, spec=CodeSpec(component.spec.text, target))
        client_options = flags.read_client_options(role, settings)
        server_options = _read_server_options(
            listen,
            client_options,
            tls_cert,
            tls_key,
            allowed=allow or (),
            max_sessions=max_sessions,
            client_timeout=client_timeout,
            allow_dial=allow_dial,
            owned=owned,
            max_memory=(max_memory or 0) * 2**20,
        )
        _configure_logging(quiet)
        factory_options = FactoryOptions(client_options, component.options, is_served=True)
        create_factory = partial(component.spec.create_factory, role, factory_options)
        if isinstance(component.spec, CommandSpec):
            from rlwire.experiment.connections.served_command import ServedCommandFactory

            create_factory = partial(ServedCommandFactory, component.spec, role, client_options)
        payload = None
        if component.spec.is_python:  # Others hold ports or programs.
            payload = read_code_payload(component.list_code_references())
            payload.install()
        server_spec = ServerSpec(
            _get_policy_type(role),
            create_factory,
            component.options,
            server_options,
            None if no_hosting or role == "agent" else create_builtin_policy,
        )
        with suppress(KeyboardInterrupt), Server(server_spec, payload) as server:
            _serve_until_signal(server, drain_seconds, owned)
        sys.stdout.flush()
        os._exit(0)  # Python would wait for a session that hangs in a user's code.

    serve_component.__doc__ = summary
    return serve_component


@flags.with_flags("token_file", "insecure")
def serve_policy(
    directory: saved_agents.Directory,
    run: saved_agents.Run = "best",
    config: saved_agents.Config = None,
    player: saved_agents.Player = None,
    agent: Annotated[
        str | None, flag(metavar="file.py:Name", help="A Python agent's code, if it has moved.")
    ] = None,
    normalize: saved_agents.Normalize = True,
    trust: saved_agents.Trust = False,
    listen: _Listen = _DEFAULT_ADDRESS,
    max_requests: Annotated[
        int, typer.Option(metavar="N", min=1, max=4096, help="Maximum concurrent requests.")
    ] = 32,
    tls_cert: _TlsCertificate = None,
    tls_key: _TlsKey = None,
    **settings: Any,
) -> None:
    """Serve a saved agent's greedy policy, with one call that takes observations as JSON."""
    from rlwire.agents.frozen.server import PolicyServer

    client_options = flags.read_client_options("serve", settings)
    options = _read_server_options(
        listen, client_options, tls_cert, tls_key, max_sessions=max_requests
    )
    _configure_logging(quiet=False)
    frozen_agent = saved_agents.load_frozen_agent(
        directory, config, run, normalize, trust, agent, player
    )
    with suppress(KeyboardInterrupt), PolicyServer(frozen_agent, options) as server:
        logging.getLogger("rlwire").info("serving %s", frozen_agent.origin)
        _serve_until_signal(server, _POLICY_DRAIN_SECONDS, is_owned=False)
    sys.stdout.flush()
    os._exit(0)  # Python would wait for a request that hangs in a user's code.


def _read_server_options(
    listen: str,
    client_options: ClientOptions,
    tls_cert: Path | None,
    tls_key: Path | None,
    **other_fields: Any,
) -> ServerOptions:
    from rlwire.glue.transport import address

    return address.ServerOptions(
        address.Address.parse(listen),
        token=client_options.token,
        certificate=address.read_file(tls_cert, "certificate") if tls_cert else b"",
        private_key=address.read_file(tls_key, "private key") if tls_key else b"",
        insecure=client_options.insecure,
        **other_fields,
    )


def _serve_until_signal(
    server: Server | PolicyServer, drain_seconds: float, is_owned: bool
) -> None:
    """Print the address, and drain after SIGTERM. Ctrl-C raises KeyboardInterrupt at any time."""
    received_signals: list[int] = []
    if not is_owned:  # Its only client has sent the signal, so there is nothing to wait for.
        signal.signal(signal.SIGTERM, lambda number, _: received_signals.append(number))
    suffix = " for its owner" if is_owned else ""
    print(f"listening on {server.address}{suffix}", flush=True)
    # Python runs a signal's handler only when this thread wakes.
    wait_until(lambda: received_signals, interval=_SIGNAL_POLL_SECONDS)
    logging.getLogger("rlwire").info("received SIGTERM")
    server.drain(drain_seconds)


def _receive_owner_code(spec: str) -> Any:
    """Install the `ServerInput` on standard input, and return its class or function, if any."""
    from rlwire.glue.user_code.process_setup import prepare_process

    if not (data := sys.stdin.buffer.read()):
        return None
    payload, search_path, pickled_target = pickle.loads(data)
    prepare_process(payload, search_path)
    payload.register_environment(spec)
    return payload.unpickle_value(pickled_target)


def _get_policy_type(role: Role) -> Any:
    from rlwire.agents.serve import AgentServerPolicy
    from rlwire.envs.serve import EnvironmentServerPolicy

    return AgentServerPolicy if role == "agent" else EnvironmentServerPolicy


def _configure_logging(quiet: bool) -> None:
    handler = logging.StreamHandler()
    if quiet:  # The controller that started this server reports its errors.
        handler.addFilter(lambda record: record.levelno == logging.WARNING)
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("rlwire")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


agent = _create_serve_command(
    "agent", flags.AgentOptions, f"Serve an agent. NAME is built in, saved:DIR, {_SPEC_FORMS}."
)
env = _create_serve_command(
    "environment",
    flags.EnvOptions,
    f"Serve an environment. NAME is built in, gym:ID, pettingzoo:NAME, {_SPEC_FORMS}.",
)
