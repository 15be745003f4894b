"""The factory behind `rlwire agent cmd:COMMAND` and `rlwire env cmd:COMMAND`."""

import logging
import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, override

from rlwire.experiment.config.specs import AddressSpec, FactoryOptions, Spec
from rlwire.experiment.connections.processes import ServerProcess
from rlwire.glue.errors import OptionError, PeerLostError
from rlwire.glue.interfaces import Description, Role, Session, SessionFactory
from rlwire.glue.options import OptionTexts
from rlwire.glue.protocol.remote import RemoteFactory
from rlwire.glue.transport.address import ClientOptions


class ServedCommandFactory(SessionFactory):
    """Starts a gRPC server's command, and opens sessions in it. It restarts one that has exited.

    The program gets a random token of its own, so that other local users cannot bypass this
    server's token, and the program never learns it.

    Args:
        spec: The `cmd:` spec.
        role: The role of the program.
        client_options: The timeouts for the program.
    """

    def __init__(self, spec: Spec, role: Role, client_options: ClientOptions) -> None:
        # Clients read this name in errors, so it omits the command's arguments.
        self.name = f"the {role}'s program"
        self._command = spec.command
        self._role = role
        self._client_options = replace(client_options, token=secrets.token_hex())
        self._lock = threading.Lock()
        self._is_closed = False
        self._start_program()

    @override
    def describe(self) -> Description:
        return self._get_remote().describe()

    def open(self, options: OptionTexts, seeds: Sequence[int], *arguments: Any) -> Session:
        """Open a session, as `AgentFactory.open` or `EnvironmentFactory.open` does."""
        remote: Any = self._get_remote()
        session: Session = remote.open(options, seeds, *arguments)
        return session

    open_separate = open

    @override
    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            self._stop_program()

    def _get_remote(self) -> RemoteFactory:
        with self._lock:
            if self._is_closed:
                raise PeerLostError(f"{self.name} has been stopped.")
            if self._process.wait(0) is not None:
                exit_status = self._process.describe_exit_status()
                logging.getLogger("rlwire").warning("%s %s; restarting it", self.name, exit_status)
                self._stop_program()
                self._start_program()
            return self._remote

    def _start_program(self) -> None:
        options = self._client_options
        self._process = ServerProcess(self._command, self.name, options.token)
        try:
            address = self._process.wait_for_address(options)
            if not address.local:
                raise OptionError(
                    f"{self.name} listens on {address}, expected a loopback address or a Unix "
                    "socket, which other machines cannot reach."
                )
            spec = AddressSpec(str(address), address, self.name)
            self._remote: RemoteFactory = spec.create_factory(self._role, FactoryOptions(options))
            self._remote.wait_for_server()
        except BaseException:
            self._process.close()
            raise

    def _stop_program(self) -> None:
        self._remote.close()
        self._process.close()
