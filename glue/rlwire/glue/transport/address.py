"""Server addresses, and the connection options of clients and servers."""

import ipaddress
import logging
import os
import re
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal
from urllib.parse import quote

from rlwire.glue import limits
from rlwire.glue.errors import OptionError

TOKEN_VARIABLE = "RLWIRE_TOKEN"
DEFAULT_TIMEOUT = 600.0
DEFAULT_WAIT = 20.0

_MAX_SOCKET_PATH_BYTES = 107 if sys.platform == "linux" else 103
_MAX_PORT = 65_535
_MAX_TOKEN_LENGTH = 1_024
_TCP_ADDRESS_PATTERN = re.compile(
    r"(?P<tls>tls:)?(?:(?P<host>[\w.-]*|\[[\da-fA-F:.]+\]):)?(?P<port>[0-9]{1,9})"
)


@dataclass(frozen=True)
class Address:
    """A TCP address, or the `path` of a Unix socket."""

    host: str = ""
    port: int = 0
    tls: bool = False
    path: str = ""

    @classmethod
    def parse(cls, text: str) -> Address:
        """Parse `host:port`, `tls:host:port` or `unix:PATH`. The default host is 127.0.0.1."""
        if text.startswith("unix:") and (path := text.removeprefix("unix:")):
            path = os.path.abspath(os.path.expanduser(path.removeprefix("//")))
            path_bytes = len(os.fsencode(path))
            if path_bytes > _MAX_SOCKET_PATH_BYTES:
                raise OptionError(
                    f"the Unix socket path {path:.300} has {path_bytes} bytes, expected at most "
                    f"{_MAX_SOCKET_PATH_BYTES}. Use a shorter path, or a TCP port."
                )
            return cls(path=path)
        match = _TCP_ADDRESS_PATTERN.fullmatch(text)
        if not match or int(match["port"]) > _MAX_PORT:
            raise OptionError(
                f"{text!r:.80} is not an address, expected host:port, tls:host:port or unix:PATH, "
                f"with a port up to {_MAX_PORT}."
            )
        return cls(match["host"] or "127.0.0.1", int(match["port"]), bool(match["tls"]))

    @property
    def local(self) -> bool:
        """Whether this is a loopback address or a Unix socket."""
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return self.host in ("", "localhost")

    @property
    def target(self) -> str:
        """The address without its `tls:` prefix."""
        return f"unix:{self.path}" if self.path else f"{self.host}:{self.port}"

    @property
    def grpc_target(self) -> str:
        """`target` with its path percent-encoded, because gRPC parses a target as a URI."""
        return f"unix:{quote(self.path)}" if self.path else self.target

    def __str__(self) -> str:
        return f"tls:{self.target}" if self.tls else self.target


def is_address_spec(text: str) -> bool:
    """Return whether the component spec `text` has the syntax of an address."""
    return text.startswith(("unix:", "tls:")) or _TCP_ADDRESS_PATTERN.fullmatch(text) is not None


def _log_notice(notice: str) -> None:
    logging.getLogger("rlwire").warning(notice)


@dataclass(frozen=True)
class ClientOptions:
    """A client's timeouts and credentials.

    Attributes:
        timeout: The timeout for each response, in seconds.
        wait: The timeout for a server to start or restart, in seconds.
        token: The bearer token, or "" for none.
        trusted_certificates: The PEM root certificates, or b"" for the system's.
        insecure: Whether the token may be sent to another machine without TLS.
        notify: Called with each notice for the user.
        transport: "grpc" disables the local channel.
    """

    timeout: float = DEFAULT_TIMEOUT
    wait: float = DEFAULT_WAIT
    token: str = field(default="", repr=False)
    trusted_certificates: bytes = field(default=b"", repr=False)
    insecure: bool = False
    notify: Callable[[str], None] = _log_notice
    transport: Literal["auto", "grpc"] = "auto"


@dataclass(frozen=True)
class ServerOptions:
    """The flags of `rlwire agent` and `rlwire env`."""

    address: Address
    allowed: Collection[str] = ()  # The names of the user code's options that a session may set.
    max_sessions: int = limits.MAX_SESSIONS
    client_timeout: float = DEFAULT_TIMEOUT
    token: str = field(default="", repr=False)
    certificate: bytes = field(default=b"", repr=False)
    private_key: bytes = field(default=b"", repr=False)
    insecure: bool = False
    allow_dial: bool = False
    owned: bool = False  # The client spawned this server, so it may choose output directories.
    max_memory: int = 0  # In bytes. 0 means most of the machine's memory.


def read_file(file: str | Path, label: str) -> bytes:
    """Return the contents of `file`. `label`, such as "certificate", names it in an error."""
    try:
        return Path(file).expanduser().read_bytes()
    except OSError as error:
        raise OptionError(f"cannot read the {label} {file}: {error.strerror}.") from None


def read_token(file: str | Path | None = None) -> str:
    """Return the token in `file`, or if that is None, in the environment. "" means no token."""
    if file is None:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
    elif not (token := read_file(file, "token file").decode("utf-8-sig", "replace").strip()):
        raise OptionError(f"the token file {file} is empty.")
    if not (token.isascii() and token.isprintable() and len(token) <= _MAX_TOKEN_LENGTH):
        raise OptionError(
            f"the token in {file or TOKEN_VARIABLE} is invalid, expected one line of at most "
            f"{_MAX_TOKEN_LENGTH:,} ASCII characters."
        )
    return token
