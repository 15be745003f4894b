"""Creates the pool and the session factory for a program. Each protocol is imported on demand."""

from rlwire.glue.interfaces import SessionFactory
from rlwire.glue.options import OptionTexts
from rlwire.glue.transport.address import ClientOptions
from rlwire.programs.broker import BrokerAddress, RemotePool
from rlwire.programs.pool import ProgramPool, ProgramSource
from rlwire.programs.spec import ProgramSpec


def create_pool(spec: ProgramSpec, client_options: ClientOptions) -> ProgramPool:
    """Return a new pool for `spec`. A port is opened at once, and a command is started on use."""
    if spec.kind in ("pipe", "lines"):
        from rlwire.programs.lines.pools import LinePortPool, PipePool

        return (PipePool if spec.command else LinePortPool)(spec, client_options)
    from rlwire.programs.rlglue.pools import RlGlueCommandPool, RlGluePortPool

    return (RlGlueCommandPool if spec.command else RlGluePortPool)(spec, client_options)


def create_program_factory(
    spec: ProgramSpec,
    client_options: ClientOptions,
    options: OptionTexts | None = None,
    *,
    served: bool = False,
    broker: BrokerAddress | None = None,
) -> SessionFactory:
    """Return an `AgentFactory` or an `EnvironmentFactory`, according to `spec.role`.

    Args:
        spec: The program.
        client_options: The timeouts, the credentials and the callback for notices.
        options: The user-specified options, which decide an RL-Glue agent's capabilities.
        served: Whether the factory opens sessions for a server's clients.
        broker: A broker to lease from. If it has no pool for `spec`, the factory owns a new one.
    """
    pool: ProgramSource
    if broker and spec in broker.pools:
        pool = RemotePool(broker, spec)
    else:
        pool = create_pool(spec, client_options)
    try:
        if spec.kind in ("pipe", "lines"):
            from rlwire.programs.lines.factories import LineAgentFactory, LineEnvironmentFactory

            factory_type = LineAgentFactory if spec.role == "agent" else LineEnvironmentFactory
            return factory_type(pool, client_options, served)
        from rlwire.programs.rlglue.factories import RlGlueAgentFactory, RlGlueEnvironmentFactory

        if spec.role == "agent":
            return RlGlueAgentFactory(pool, client_options, options or {})
        return RlGlueEnvironmentFactory(pool, client_options)
    except BaseException:
        pool.close()
        raise
