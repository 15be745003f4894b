from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ("role", "name", "max_sessions", "uptime_seconds", "draining", "memory_bytes", "closed_sessions", "sessions")
    ROLE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    MAX_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    CLOSED_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    SESSIONS_FIELD_NUMBER: _ClassVar[int]
    role: str
    name: str
    max_sessions: int
    uptime_seconds: float
    draining: bool
    memory_bytes: int
    closed_sessions: int
    sessions: _containers.RepeatedCompositeFieldContainer[SessionStatus]
    def __init__(self, role: _Optional[str] = ..., name: _Optional[str] = ..., max_sessions: _Optional[int] = ..., uptime_seconds: _Optional[float] = ..., draining: _Optional[bool] = ..., memory_bytes: _Optional[int] = ..., closed_sessions: _Optional[int] = ..., sessions: _Optional[_Iterable[_Union[SessionStatus, _Mapping]]] = ...) -> None: ...

class SessionStatus(_message.Message):
    __slots__ = ("id", "runs_loop", "client", "open_seconds", "lanes", "steps", "process_id", "memory_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    RUNS_LOOP_FIELD_NUMBER: _ClassVar[int]
    CLIENT_FIELD_NUMBER: _ClassVar[int]
    OPEN_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LANES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    PROCESS_ID_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    runs_loop: bool
    client: str
    open_seconds: float
    lanes: int
    steps: int
    process_id: int
    memory_bytes: int
    def __init__(self, id: _Optional[int] = ..., runs_loop: _Optional[bool] = ..., client: _Optional[str] = ..., open_seconds: _Optional[float] = ..., lanes: _Optional[int] = ..., steps: _Optional[int] = ..., process_id: _Optional[int] = ..., memory_bytes: _Optional[int] = ...) -> None: ...
