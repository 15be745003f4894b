"""Server programs that rlwire starts, and whose address it reads from their output."""

import os
import pickle
import re
import subprocess
import tempfile
import threading
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

from rlwire.glue.errors import OptionError, PeerTimeoutError, RlwireError
from rlwire.glue.interfaces import Role
from rlwire.glue.process.child import Child, OutputForwarder, get_module_command
from rlwire.glue.transport.address import TOKEN_VARIABLE, Address, ClientOptions, is_address_spec
from rlwire.glue.user_code.payload import CodePayload, read_code_payload
from rlwire.glue.user_code.process_setup import get_search_path
from rlwire.glue.waiting import wait_until

_MIN_SPAWN_TIMEOUT_SECONDS = 60.0
_POLL_SECONDS = 0.05
_LISTENING_LINE = re.compile(r"listening on:? +(?:port |http://)?(\S*[^\s.,/])", re.IGNORECASE)
# A spawned server's line is longer, because a user's code may print the short one as it loads.
_SPAWNED_LISTENING_LINE = re.compile(r"listening on (\S+) for its owner")
_WILDCARD_HOST = re.compile(r"^(0\.0\.0\.0|\[::\]):")
_EXPECTED_OUTPUT = '"listening on ADDRESS"'


class ServerInput(NamedTuple):
    """What a spawned server unpickles from its standard input.

    Attributes:
        payload: The users' code.
        search_path: The owner's `sys.path`.
        pickled_target: The class or function to serve, or None if the spec names it, pickled by
            `payload`.
    """

    payload: CodePayload
    search_path: list[str]
    pickled_target: bytes


class ServerProcess(Child):
    """A program that prints "listening on ADDRESS". Its other output goes to standard error.

    Args:
        command: The program and its arguments.
        name: Its name in messages.
        token: The token that it should require of clients.
        input_file: A file with a `ServerInput`, for rlwire's own servers only.
    """

    def __init__(
        self,
        command: Sequence[str],
        name: str,
        token: str = "",
        input_file: IO[bytes] | None = None,
    ) -> None:
        super().__init__(
            command,
            stdin=input_file or subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", TOKEN_VARIABLE: token},
        )
        self._name = name
        self._is_spawned = input_file is not None
        self._address = ""
        self._error_message = ""
        self._is_listening = threading.Event()
        assert self.process.stdout is not None
        self._output = OutputForwarder(self.process.stdout, self._parse_line)

    def wait_for_address(self, client_options: ClientOptions) -> Address:
        """Wait until the server prints its address, and return it."""
        timeout = client_options.wait
        if self._is_spawned:  # It may be importing a user's libraries, which can take minutes.
            timeout = max(timeout, client_options.timeout, _MIN_SPAWN_TIMEOUT_SECONDS)
        notice = f"waiting for {self._name} to print {_EXPECTED_OUTPUT}, for up to {timeout:g} s"
        if not wait_until(
            lambda: self._is_listening.wait(_POLL_SECONDS) or self._output.has_ended(),
            timeout,
            interval=0,
            on_slow=lambda: client_options.notify(notice),
        ):
            raise PeerTimeoutError(
                f"{self._name} did not print {_EXPECTED_OUTPUT} within {timeout:g} s. It must "
                "flush its output after that line. If it is slow to start, --wait allows longer."
            )
        if self._address:
            return Address.parse(self._address)
        if self._error_message:
            raise OptionError(self._error_message)
        message = (
            f"{self._name} {self.describe_exit_status()} before it printed {_EXPECTED_OUTPUT}."
        )
        if self.process.returncode == 0:
            message += " A program that exchanges JSON lines takes pipe: in place of cmd:."
        raise RlwireError(message)

    def _parse_line(self, line: str) -> bool:
        """Record an address or an error in `line`, and return whether to show the line."""
        if self._address:
            return True
        match = (_SPAWNED_LISTENING_LINE if self._is_spawned else _LISTENING_LINE).search(line)
        if match and is_address_spec(match[1]):
            self._address = _WILDCARD_HOST.sub("localhost:", match[1])
            self._is_listening.set()
            return False
        if line.startswith("error: "):  # `address` raises it if the server then exits.
            self._error_message = line.removeprefix("error: ").strip()
            return not self._is_spawned
        return True


def spawn_server(
    role: Role,
    spec: str,
    arguments: Sequence[str],
    token: str,
    payload: CodePayload | None = None,
    target: Any = None,
) -> ServerProcess:
    """Start `rlwire agent` or `rlwire env` on a loopback port.

    Args:
        role: The role of the component.
        spec: The component to serve.
        arguments: Further command-line arguments.
        token: The token that the server requires of clients.
        payload: The users' code. The default is the code of `spec` or `target` as it is now.
        target: The class or function that was passed in Python, if any.
    """
    payload = payload or read_code_payload([target or spec])
    payload.require_picklable()
    command = [*get_module_command("rlwire.cli"), "agent" if role == "agent" else "env"]
    command += ["--quiet", "--owned", "--listen=127.0.0.1:0", *arguments, "--", spec]
    server_input = ServerInput(payload, get_search_path(), payload.pickle_value(target))
    with tempfile.TemporaryFile() as input_file:  # It has no name, so no kill leaves it behind.
        pickle.dump(server_input, input_file)
        input_file.seek(0)
        return ServerProcess(command, f"the {role} {spec}", token, input_file)
