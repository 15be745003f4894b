from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Feature(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FEATURE_UNSPECIFIED: _ClassVar[Feature]
    FEATURE_MESSAGE: _ClassVar[Feature]
    FEATURE_VALUES: _ClassVar[Feature]
    FEATURE_LEARNING: _ClassVar[Feature]
    FEATURE_STATE: _ClassVar[Feature]
    FEATURE_FRAME: _ClassVar[Feature]
    FEATURE_RESET_OPTIONS: _ClassVar[Feature]
    FEATURE_VECTOR: _ClassVar[Feature]

class SnapshotSupport(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SNAPSHOT_SUPPORT_UNSPECIFIED: _ClassVar[SnapshotSupport]
    SNAPSHOT_SUPPORT_BETWEEN_EPISODES: _ClassVar[SnapshotSupport]
    SNAPSHOT_SUPPORT_ANY_STEP: _ClassVar[SnapshotSupport]
FEATURE_UNSPECIFIED: Feature
FEATURE_MESSAGE: Feature
FEATURE_VALUES: Feature
FEATURE_LEARNING: Feature
FEATURE_STATE: Feature
FEATURE_FRAME: Feature
FEATURE_RESET_OPTIONS: Feature
FEATURE_VECTOR: Feature
SNAPSHOT_SUPPORT_UNSPECIFIED: SnapshotSupport
SNAPSHOT_SUPPORT_BETWEEN_EPISODES: SnapshotSupport
SNAPSHOT_SUPPORT_ANY_STEP: SnapshotSupport

class Description(_message.Message):
    __slots__ = ("name", "version", "instance_id", "options", "max_lanes", "max_sessions", "repeatable", "features", "summary", "isolated", "parallel_sessions", "revision", "hosting_version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_LANES_FIELD_NUMBER: _ClassVar[int]
    MAX_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    REPEATABLE_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    ISOLATED_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_SESSIONS_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    HOSTING_VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: str
    instance_id: str
    options: _containers.RepeatedCompositeFieldContainer[Option]
    max_lanes: int
    max_sessions: int
    repeatable: bool
    features: _containers.RepeatedScalarFieldContainer[Feature]
    summary: str
    isolated: bool
    parallel_sessions: int
    revision: int
    hosting_version: str
    def __init__(self, name: _Optional[str] = ..., version: _Optional[str] = ..., instance_id: _Optional[str] = ..., options: _Optional[_Iterable[_Union[Option, _Mapping]]] = ..., max_lanes: _Optional[int] = ..., max_sessions: _Optional[int] = ..., repeatable: _Optional[bool] = ..., features: _Optional[_Iterable[_Union[Feature, str]]] = ..., summary: _Optional[str] = ..., isolated: _Optional[bool] = ..., parallel_sessions: _Optional[int] = ..., revision: _Optional[int] = ..., hosting_version: _Optional[str] = ...) -> None: ...

class Option(_message.Message):
    __slots__ = ("name", "type", "default_value", "meaning")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TYPE_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_VALUE_FIELD_NUMBER: _ClassVar[int]
    MEANING_FIELD_NUMBER: _ClassVar[int]
    name: str
    type: str
    default_value: str
    meaning: str
    def __init__(self, name: _Optional[str] = ..., type: _Optional[str] = ..., default_value: _Optional[str] = ..., meaning: _Optional[str] = ...) -> None: ...

class MessageRequest(_message.Message):
    __slots__ = ("lane", "text")
    LANE_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    lane: int
    text: str
    def __init__(self, lane: _Optional[int] = ..., text: _Optional[str] = ...) -> None: ...

class MessageResponse(_message.Message):
    __slots__ = ("text",)
    TEXT_FIELD_NUMBER: _ClassVar[int]
    text: str
    def __init__(self, text: _Optional[str] = ...) -> None: ...

class SnapshotRequest(_message.Message):
    __slots__ = ("lane",)
    LANE_FIELD_NUMBER: _ClassVar[int]
    lane: int
    def __init__(self, lane: _Optional[int] = ...) -> None: ...

class SnapshotResponse(_message.Message):
    __slots__ = ("snapshot",)
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    snapshot: bytes
    def __init__(self, snapshot: _Optional[bytes] = ...) -> None: ...

class RestoreRequest(_message.Message):
    __slots__ = ("lane", "snapshot")
    LANE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    lane: int
    snapshot: bytes
    def __init__(self, lane: _Optional[int] = ..., snapshot: _Optional[bytes] = ...) -> None: ...

class RestoreResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
