"""The services of rlwire.v1: their method paths and message types."""

from typing import Any

from google.protobuf.message import DecodeError

from rlwire.glue.errors import ProtocolError
from rlwire.glue.interfaces import Role
from rlwire.v1 import agent_pb2, environment_pb2

RUN_METHOD = "/rlwire.v1.RunService/Run"
STATUS_METHOD = "/rlwire.v1.StatusService/GetStatus"


class Service:
    """AgentService or EnvironmentService.

    Attributes:
        command: The rlwire subcommand that serves it.
        session_flags: The boolean attributes of a session that are fields of its open response.
    """

    def __init__(
        self, role: Role, command: str, message_module: Any, session_flags: tuple[str, ...]
    ) -> None:
        name = f"{role.title()}Service"
        self.role = role
        self.command = command
        self.session_flags = session_flags
        self.describe_method = f"/rlwire.v1.{name}/Describe"
        self.session_method = f"/rlwire.v1.{name}/Session"
        self.describe_response = getattr(message_module, f"{name}DescribeResponse")
        self.request = getattr(message_module, f"{name}SessionRequest")
        self.response = getattr(message_module, f"{name}SessionResponse")


AGENT_SERVICE = Service(
    "agent",
    "agent",
    agent_pb2,
    (
        "wants_model",
        "wants_info",
        "logs",
        "logs_on_finish",
        "suspends",
        "ignores_step_budget",
        "learns_offline",
    ),
)
ENVIRONMENT_SERVICE = Service(
    "environment", "env", environment_pb2, ("can_reseed", "has_normalization")
)


def parse(message_type: Any, data: bytes | memoryview, sender: str) -> Any:
    """Parse `data` as a protobuf `message_type`. `sender` names the peer in a ProtocolError."""
    try:
        return message_type.FromString(bytes(data))
    except DecodeError:
        raise ProtocolError(
            f"{sender} sent {len(data):,} bytes that are not a valid "
            f"{message_type.DESCRIPTOR.full_name}."
        ) from None
