"""Session factories for agents and environments in a gRPC server."""

import secrets
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import override

from rlwire.glue.errors import OptionError, UnsupportedError
from rlwire.glue.interfaces import (
    AgentFactory,
    Description,
    EnvironmentFactory,
    RunInfo,
    SessionFactory,
)
from rlwire.glue.options import OptionTexts
from rlwire.glue.protocol import codec
from rlwire.glue.protocol.proxies import AgentProxy, EnvironmentProxy
from rlwire.glue.protocol.services import AGENT_SERVICE, ENVIRONMENT_SERVICE, Service, parse
from rlwire.glue.task import Task
from rlwire.glue.transport.address import Address, ClientOptions
from rlwire.glue.transport.channel import CLIENT_KEY, USER_CLOSE_TIMEOUT, Channel
from rlwire.glue.transport.grpc.client import GrpcChannel, GrpcClient
from rlwire.glue.transport.latency import DISTANT_SECONDS, measure_round_trip
from rlwire.glue.transport.local.session import LocalChannel
from rlwire.v1 import agent_pb2, environment_pb2, server_pb2


class RemoteFactory(SessionFactory):
    """A client of one server.

    A server may handle one call at a time, so `Describe` precedes the first session and is not
    called while a session is open. The exception is an rlwire server, which is concurrent, and
    which may discover its capabilities only as a session opens.

    Attributes:
        revision: From the latest description. See `server.proto`.
        parallel_sessions: From the latest description. See `server.proto`.
        hosting_version: From the latest description. See `server.proto`.
        is_owned: Whether rlwire started the server, and restarts it between attempts.
    """

    service: Service
    revision = 0
    parallel_sessions = 1
    hosting_version = ""
    is_remote = True

    def __init__(self, address: Address, client_options: ClientOptions, name: str = "") -> None:
        self.name = name or f"the {self.service.role} at {address}"
        self.connection = GrpcClient(address, client_options, self.name)
        self.is_owned = bool(name)  # Only a server that rlwire started has a name.
        self._description: Description | None = None
        self._call_lock = threading.Lock()  # No session starts while `Describe` is in flight.

    @override
    def describe(self) -> Description:
        with self._call_lock:
            if self._description is None or self.revision or not self.connection.calls:
                self._description = self._fetch_description()
            return self._description

    @override
    def get_known_description(self) -> Description:
        return self._description or self.describe()

    @cached_property
    def latency_seconds(self) -> float:
        """The round trip of a distant server, or 0 for a near one."""
        seconds = 0.0 if self.is_owned else measure_round_trip(self.connection.address)
        return seconds if seconds > DISTANT_SECONDS else 0.0

    def wait_for_server(self) -> Description:
        """Wait until the server is reachable, and return its description."""
        command = f"rlwire {self.service.command} NAME --listen {self.connection.address.target}"
        return self.connection.call_with_retry(self.describe, f"Start it with: {command}")

    @override
    def wait_for_restart(self) -> None:
        if self.is_owned:
            self.describe()
        else:
            self.wait_for_server()

    @override
    def close(self) -> None:
        self.connection.close()

    def _open_channel(self) -> Channel:
        channel_type = LocalChannel if self.connection.options.transport == "auto" else GrpcChannel
        # A server may run all of a client's sessions in one process, so each needs its own id.
        headers = {CLIENT_KEY: secrets.token_hex(8)} if self.sessions_overlap else {}
        with self._call_lock:
            self._description = self._description or self._fetch_description()
            return channel_type(self.connection, self.service.session_method, headers)

    def _fetch_description(self) -> Description:
        if description := self._call_describe(self.service):
            return description
        other_service = ENVIRONMENT_SERVICE if self.service is AGENT_SERVICE else AGENT_SERVICE
        if description := self._call_describe(other_service):
            raise OptionError(
                f"the server at {self.connection.address} is the {other_service.role} "
                f"{description.name}, not an {self.service.role}. Are --agent and --env swapped?"
            )
        return codec.decode_description(server_pb2.Description())

    def _call_describe(self, service: Service) -> Description | None:
        """Return None if the server does not implement `Describe` for `service`."""
        try:
            data = self.connection.call_unary(service.describe_method, b"")
        except UnsupportedError:
            return None
        message = parse(service.describe_response, data, self.name).description
        self.revision = message.revision
        self.parallel_sessions = message.parallel_sessions or 1
        self.hosting_version = message.hosting_version
        if message.isolated:
            # A session may need a new process, and must end before the next session starts.
            self.connection.open_timeout = self.connection.options.wait
            self.connection.close_timeout = USER_CLOSE_TIMEOUT
        return codec.decode_description(message)


class RemoteEnvironmentFactory(RemoteFactory, EnvironmentFactory):
    """A client of an EnvironmentService."""

    service = ENVIRONMENT_SERVICE

    @override
    def open(
        self,
        options: OptionTexts,
        seeds: Sequence[int],
        dynamics_seeds: Sequence[int],
        exploring_starts: bool = False,
    ) -> EnvironmentProxy:
        request = environment_pb2.EnvironmentOpenRequest(
            options=options,
            seeds=seeds,
            dynamics_seeds=dynamics_seeds,
            exploring_starts=exploring_starts,
            reads_info_data=True,
        )
        return EnvironmentProxy(self._open_channel(), self.name, request)


class RemoteAgentFactory(RemoteFactory, AgentFactory):
    """A client of an AgentService."""

    service = AGENT_SERVICE

    @override
    def open(
        self, options: OptionTexts, seeds: Sequence[int], task: Task, runs: Sequence[RunInfo] = ()
    ) -> AgentProxy:
        request = agent_pb2.AgentOpenRequest(
            options=options,
            seeds=seeds,
            task=codec.encode_task(task),
            runs=[run._asdict() for run in runs],
        )
        return AgentProxy(self._open_channel(), self.name, request, task)
