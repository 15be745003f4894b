from google.protobuf import struct_pb2 as _struct_pb2
from rlwire.v1 import task_pb2 as _task_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PolicyServiceDescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class PolicyServiceDescribeResponse(_message.Message):
    __slots__ = ("label", "config", "run", "task", "max_batch_size")
    LABEL_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    label: str
    config: int
    run: int
    task: _task_pb2.Task
    max_batch_size: int
    def __init__(self, label: _Optional[str] = ..., config: _Optional[int] = ..., run: _Optional[int] = ..., task: _Optional[_Union[_task_pb2.Task, _Mapping]] = ..., max_batch_size: _Optional[int] = ...) -> None: ...

class PolicyServiceActRequest(_message.Message):
    __slots__ = ("observation", "observations", "action_mask", "include_values")
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTION_MASK_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_VALUES_FIELD_NUMBER: _ClassVar[int]
    observation: _struct_pb2.Value
    observations: _struct_pb2.ListValue
    action_mask: _struct_pb2.ListValue
    include_values: bool
    def __init__(self, observation: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ..., observations: _Optional[_Union[_struct_pb2.ListValue, _Mapping]] = ..., action_mask: _Optional[_Union[_struct_pb2.ListValue, _Mapping]] = ..., include_values: _Optional[bool] = ...) -> None: ...

class PolicyServiceActResponse(_message.Message):
    __slots__ = ("action", "actions", "values")
    ACTION_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    action: _struct_pb2.Value
    actions: _struct_pb2.ListValue
    values: _struct_pb2.ListValue
    def __init__(self, action: _Optional[_Union[_struct_pb2.Value, _Mapping]] = ..., actions: _Optional[_Union[_struct_pb2.ListValue, _Mapping]] = ..., values: _Optional[_Union[_struct_pb2.ListValue, _Mapping]] = ...) -> None: ...
