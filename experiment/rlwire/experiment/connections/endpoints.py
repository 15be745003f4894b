"""An agent or an environment as an executor holds it: loaded, started or connected to."""

import secrets
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, override

from rlwire.experiment.config.components import Component
from rlwire.experiment.config.specs import (
    AddressSpec,
    BuiltinSpec,
    CommandSpec,
    FactoryOptions,
    LineupSpec,
    SelfPlaySpec,
)
from rlwire.experiment.connections.processes import ServerProcess, spawn_server
from rlwire.glue.errors import PeerLostError, PeerTimeoutError
from rlwire.glue.interfaces import Closeable, Description
from rlwire.glue.options import parse_option
from rlwire.glue.transport.address import ClientOptions
from rlwire.glue.user_code.loading import is_code_spec
from rlwire.glue.user_code.payload import CodePayload

if TYPE_CHECKING:
    from rlwire.glue.protocol.remote import RemoteFactory
    from rlwire.programs.broker import BrokerAddress


@dataclass(frozen=True)
class LaunchOptions:
    """How agents and environments are started or connected to.

    Attributes:
        client_options: The timeouts and credentials.
        spawn: Whether each Python component gets its own server.
        link: The value of `--link`.
        private_token: Guards spawned servers from the machine's other users.
        broker: The address at which the controller leases its external programs.
        code: The user code, as it was when the experiment started.
    """

    client_options: ClientOptions = field(default_factory=ClientOptions)
    spawn: bool = False
    link: str = "auto"
    private_token: str = field(default_factory=secrets.token_hex, repr=False)
    broker: BrokerAddress | None = field(default=None, repr=False)
    code: CodePayload | None = field(default=None, repr=False)

    def is_spawned(self, component: Component) -> bool:
        """Return whether rlwire starts one of its own servers for `component`."""
        return self.spawn and component.spec.is_python

    def is_remote(self, component: Component) -> bool:
        """Return whether `component`, or every agent of a lineup, is reached through gRPC."""
        if isinstance(component.spec, LineupSpec):
            return all(
                isinstance(member.spec, SelfPlaySpec) or self.is_remote(member)
                for member in component.members
            )
        return component.spec.is_server or self.is_spawned(component)

    def runs_user_code(self, component: Component) -> bool:
        """Return whether opening `component` runs user code in the executor's process."""
        return any(
            not self.is_remote(member) and member.spec.runs_user_code(member.options)
            for member in component.members
        )

    def get_server_arguments(self, component: Component) -> tuple[str, ...]:
        """Return the flags that a spawned server needs, since no session may name code."""
        if not self.is_spawned(component):
            return ()
        flag = "-A" if component.role == "agent" else "-E"
        code_flags = [
            f"{flag}{key}={text}"
            for key, text in component.options.items()
            if is_code_spec(parse_option(text))
        ]
        if isinstance(component.spec, BuiltinSpec) and not code_flags:
            return ()
        return *code_flags, *(f"--allow={key}" for key in component.options)


class Endpoint(Closeable):
    """Starts the component's server at once, if it has one. `connect` makes `factory` usable.

    Attributes:
        component: The agent or the environment.
        factory: Opens its sessions.
        remote: The same object, if the component is a server.
    """

    def __init__(self, component: Component, launch: LaunchOptions) -> None:
        self.component = component
        self.factory: Any = None
        self.remote: RemoteFactory | None = None
        self._launch = launch
        self._client_options = launch.client_options
        self._process: ServerProcess | None = None
        self._connect_error: Exception | None = None
        self._name = f"the {component.role} {component.spec.text}"
        self._start_server()

    def connect(self) -> Description:
        """Load or connect to the component, and describe it. A server of ours is restarted."""
        if not self._launch.is_remote(self.component):
            self.factory = self.factory or self._create_factory()
            description: Description = self.factory.describe()
            return description
        if self._connect_error:  # Further configurations fail at once, without waiting.
            raise self._connect_error
        if self._process and self.remote and not _is_responding(self.remote):
            self.close()
            self._start_server()
        try:
            self.factory = self.remote = self.remote or self._create_factory()
            return self.remote.wait_for_server()
        except (PeerLostError, PeerTimeoutError) as error:
            self._connect_error = error
            raise

    def get_server_spec(self) -> AddressSpec:
        """Return a spec with which any process can reach the server that this endpoint started."""
        assert self._process is not None
        address = self._process.wait_for_address(self._client_options)
        return AddressSpec(self.component.spec.text, address, self._name)

    def stop(self) -> None:
        """Ask the server that was started to exit, without waiting."""
        if self._process:
            self._process.stop()

    @override
    def close(self) -> None:
        if self.factory:
            self.factory.close()
        if self._process:
            self._process.close()
        self.factory = self.remote = self._process = None

    def _start_server(self) -> None:
        component = self.component
        if isinstance(component.spec, CommandSpec):
            token = self._client_options.token
            self._process = ServerProcess(component.spec.command, self._name, token)
        elif self._launch.is_spawned(component):
            token = self._client_options.token or self._launch.private_token
            self._client_options = replace(self._client_options, token=token)
            self._process = spawn_server(
                component.role,
                component.spec.text,
                self._launch.get_server_arguments(component),
                token,
                self._launch.code,
                component.code,
            )

    def _create_factory(self) -> Any:
        spec = self.get_server_spec() if self._process else self.component.spec
        options = FactoryOptions(
            self._client_options, self.component.options, broker=self._launch.broker
        )
        return spec.create_factory(self.component.role, options)


def _is_responding(remote: RemoteFactory) -> bool:
    try:
        remote.describe()
    except PeerLostError:
        return False
    return True
