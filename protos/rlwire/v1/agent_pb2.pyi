from rlwire.v1 import server_pb2 as _server_pb2
from rlwire.v1 import task_pb2 as _task_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class AgentServiceDescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AgentServiceDescribeResponse(_message.Message):
    __slots__ = ("description",)
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    description: _server_pb2.Description
    def __init__(self, description: _Optional[_Union[_server_pb2.Description, _Mapping]] = ...) -> None: ...

class AgentServiceSessionRequest(_message.Message):
    __slots__ = ("open", "step", "message", "prepare", "values", "set_learning", "get_state", "set_state", "snapshot", "restore", "take_metrics", "finish_runs", "learn_offline")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SET_LEARNING_FIELD_NUMBER: _ClassVar[int]
    GET_STATE_FIELD_NUMBER: _ClassVar[int]
    SET_STATE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    TAKE_METRICS_FIELD_NUMBER: _ClassVar[int]
    FINISH_RUNS_FIELD_NUMBER: _ClassVar[int]
    LEARN_OFFLINE_FIELD_NUMBER: _ClassVar[int]
    open: AgentOpenRequest
    step: AgentStepRequest
    message: _server_pb2.MessageRequest
    prepare: PrepareRequest
    values: ValuesRequest
    set_learning: SetLearningRequest
    get_state: GetStateRequest
    set_state: SetStateRequest
    snapshot: _server_pb2.SnapshotRequest
    restore: _server_pb2.RestoreRequest
    take_metrics: TakeMetricsRequest
    finish_runs: FinishRunsRequest
    learn_offline: LearnOfflineRequest
    def __init__(self, open: _Optional[_Union[AgentOpenRequest, _Mapping]] = ..., step: _Optional[_Union[AgentStepRequest, _Mapping]] = ..., message: _Optional[_Union[_server_pb2.MessageRequest, _Mapping]] = ..., prepare: _Optional[_Union[PrepareRequest, _Mapping]] = ..., values: _Optional[_Union[ValuesRequest, _Mapping]] = ..., set_learning: _Optional[_Union[SetLearningRequest, _Mapping]] = ..., get_state: _Optional[_Union[GetStateRequest, _Mapping]] = ..., set_state: _Optional[_Union[SetStateRequest, _Mapping]] = ..., snapshot: _Optional[_Union[_server_pb2.SnapshotRequest, _Mapping]] = ..., restore: _Optional[_Union[_server_pb2.RestoreRequest, _Mapping]] = ..., take_metrics: _Optional[_Union[TakeMetricsRequest, _Mapping]] = ..., finish_runs: _Optional[_Union[FinishRunsRequest, _Mapping]] = ..., learn_offline: _Optional[_Union[LearnOfflineRequest, _Mapping]] = ...) -> None: ...

class AgentServiceSessionResponse(_message.Message):
    __slots__ = ("open", "step", "message", "prepare", "values", "set_learning", "get_state", "set_state", "snapshot", "restore", "take_metrics", "finish_runs", "learn_offline")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    SET_LEARNING_FIELD_NUMBER: _ClassVar[int]
    GET_STATE_FIELD_NUMBER: _ClassVar[int]
    SET_STATE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    TAKE_METRICS_FIELD_NUMBER: _ClassVar[int]
    FINISH_RUNS_FIELD_NUMBER: _ClassVar[int]
    LEARN_OFFLINE_FIELD_NUMBER: _ClassVar[int]
    open: AgentOpenResponse
    step: AgentStepResponse
    message: _server_pb2.MessageResponse
    prepare: PrepareResponse
    values: ValuesResponse
    set_learning: SetLearningResponse
    get_state: GetStateResponse
    set_state: SetStateResponse
    snapshot: _server_pb2.SnapshotResponse
    restore: _server_pb2.RestoreResponse
    take_metrics: TakeMetricsResponse
    finish_runs: FinishRunsResponse
    learn_offline: LearnOfflineResponse
    def __init__(self, open: _Optional[_Union[AgentOpenResponse, _Mapping]] = ..., step: _Optional[_Union[AgentStepResponse, _Mapping]] = ..., message: _Optional[_Union[_server_pb2.MessageResponse, _Mapping]] = ..., prepare: _Optional[_Union[PrepareResponse, _Mapping]] = ..., values: _Optional[_Union[ValuesResponse, _Mapping]] = ..., set_learning: _Optional[_Union[SetLearningResponse, _Mapping]] = ..., get_state: _Optional[_Union[GetStateResponse, _Mapping]] = ..., set_state: _Optional[_Union[SetStateResponse, _Mapping]] = ..., snapshot: _Optional[_Union[_server_pb2.SnapshotResponse, _Mapping]] = ..., restore: _Optional[_Union[_server_pb2.RestoreResponse, _Mapping]] = ..., take_metrics: _Optional[_Union[TakeMetricsResponse, _Mapping]] = ..., finish_runs: _Optional[_Union[FinishRunsResponse, _Mapping]] = ..., learn_offline: _Optional[_Union[LearnOfflineResponse, _Mapping]] = ...) -> None: ...

class AgentOpenRequest(_message.Message):
    __slots__ = ("options", "seeds", "task", "runs")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    options: _containers.ScalarMap[str, str]
    seeds: _containers.RepeatedScalarFieldContainer[int]
    task: _task_pb2.Task
    runs: _containers.RepeatedCompositeFieldContainer[RunInfo]
    def __init__(self, options: _Optional[_Mapping[str, str]] = ..., seeds: _Optional[_Iterable[int]] = ..., task: _Optional[_Union[_task_pb2.Task, _Mapping]] = ..., runs: _Optional[_Iterable[_Union[RunInfo, _Mapping]]] = ...) -> None: ...

class RunInfo(_message.Message):
    __slots__ = ("number", "folder", "steps", "num_envs")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    NUM_ENVS_FIELD_NUMBER: _ClassVar[int]
    number: int
    folder: str
    steps: int
    num_envs: int
    def __init__(self, number: _Optional[int] = ..., folder: _Optional[str] = ..., steps: _Optional[int] = ..., num_envs: _Optional[int] = ...) -> None: ...

class AgentOpenResponse(_message.Message):
    __slots__ = ("options", "lane_bytes", "step_bytes", "wants_model", "wants_walks", "snapshots", "wants_info", "logs", "suspends", "ignores_step_budget", "logs_on_finish", "learns_offline", "normalization")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    LANE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STEP_BYTES_FIELD_NUMBER: _ClassVar[int]
    WANTS_MODEL_FIELD_NUMBER: _ClassVar[int]
    WANTS_WALKS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    WANTS_INFO_FIELD_NUMBER: _ClassVar[int]
    LOGS_FIELD_NUMBER: _ClassVar[int]
    SUSPENDS_FIELD_NUMBER: _ClassVar[int]
    IGNORES_STEP_BUDGET_FIELD_NUMBER: _ClassVar[int]
    LOGS_ON_FINISH_FIELD_NUMBER: _ClassVar[int]
    LEARNS_OFFLINE_FIELD_NUMBER: _ClassVar[int]
    NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    options: _containers.ScalarMap[str, str]
    lane_bytes: int
    step_bytes: int
    wants_model: bool
    wants_walks: Walks
    snapshots: _server_pb2.SnapshotSupport
    wants_info: bool
    logs: bool
    suspends: bool
    ignores_step_budget: bool
    logs_on_finish: bool
    learns_offline: bool
    normalization: bytes
    def __init__(self, options: _Optional[_Mapping[str, str]] = ..., lane_bytes: _Optional[int] = ..., step_bytes: _Optional[int] = ..., wants_model: _Optional[bool] = ..., wants_walks: _Optional[_Union[Walks, _Mapping]] = ..., snapshots: _Optional[_Union[_server_pb2.SnapshotSupport, str]] = ..., wants_info: _Optional[bool] = ..., logs: _Optional[bool] = ..., suspends: _Optional[bool] = ..., ignores_step_budget: _Optional[bool] = ..., logs_on_finish: _Optional[bool] = ..., learns_offline: _Optional[bool] = ..., normalization: _Optional[bytes] = ...) -> None: ...

class Walks(_message.Message):
    __slots__ = ("count", "steps", "exploring_starts", "hold")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    EXPLORING_STARTS_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    count: int
    steps: int
    exploring_starts: bool
    hold: float
    def __init__(self, count: _Optional[int] = ..., steps: _Optional[int] = ..., exploring_starts: _Optional[bool] = ..., hold: _Optional[float] = ...) -> None: ...

class PrepareRequest(_message.Message):
    __slots__ = ("lanes", "model", "walks")
    LANES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WALKS_FIELD_NUMBER: _ClassVar[int]
    lanes: bytes
    model: _task_pb2.Model
    walks: _task_pb2.Transitions
    def __init__(self, lanes: _Optional[bytes] = ..., model: _Optional[_Union[_task_pb2.Model, _Mapping]] = ..., walks: _Optional[_Union[_task_pb2.Transitions, _Mapping]] = ...) -> None: ...

class PrepareResponse(_message.Message):
    __slots__ = ("options",)
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    options: _containers.ScalarMap[str, str]
    def __init__(self, options: _Optional[_Mapping[str, str]] = ...) -> None: ...

class LearnOfflineRequest(_message.Message):
    __slots__ = ("transitions", "lane")
    TRANSITIONS_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    transitions: _task_pb2.Transitions
    lane: int
    def __init__(self, transitions: _Optional[_Union[_task_pb2.Transitions, _Mapping]] = ..., lane: _Optional[int] = ...) -> None: ...

class LearnOfflineResponse(_message.Message):
    __slots__ = ("diverged",)
    DIVERGED_FIELD_NUMBER: _ClassVar[int]
    diverged: bool
    def __init__(self, diverged: _Optional[bool] = ...) -> None: ...

class AgentStepRequest(_message.Message):
    __slots__ = ("lanes", "kinds", "rewards", "observations", "info_data", "masks")
    LANES_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    INFO_DATA_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    lanes: bytes
    kinds: bytes
    rewards: bytes
    observations: _containers.RepeatedScalarFieldContainer[bytes]
    info_data: bytes
    masks: bytes
    def __init__(self, lanes: _Optional[bytes] = ..., kinds: _Optional[bytes] = ..., rewards: _Optional[bytes] = ..., observations: _Optional[_Iterable[bytes]] = ..., info_data: _Optional[bytes] = ..., masks: _Optional[bytes] = ...) -> None: ...

class AgentStepResponse(_message.Message):
    __slots__ = ("actions", "diverged_lanes")
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    DIVERGED_LANES_FIELD_NUMBER: _ClassVar[int]
    actions: _containers.RepeatedScalarFieldContainer[bytes]
    diverged_lanes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, actions: _Optional[_Iterable[bytes]] = ..., diverged_lanes: _Optional[_Iterable[int]] = ...) -> None: ...

class ValuesRequest(_message.Message):
    __slots__ = ("lane", "count", "observations")
    LANE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    lane: int
    count: int
    observations: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, lane: _Optional[int] = ..., count: _Optional[int] = ..., observations: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ValuesResponse(_message.Message):
    __slots__ = ("values",)
    VALUES_FIELD_NUMBER: _ClassVar[int]
    values: bytes
    def __init__(self, values: _Optional[bytes] = ...) -> None: ...

class SetLearningRequest(_message.Message):
    __slots__ = ("learning",)
    LEARNING_FIELD_NUMBER: _ClassVar[int]
    learning: bool
    def __init__(self, learning: _Optional[bool] = ...) -> None: ...

class SetLearningResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStateRequest(_message.Message):
    __slots__ = ("lane",)
    LANE_FIELD_NUMBER: _ClassVar[int]
    lane: int
    def __init__(self, lane: _Optional[int] = ...) -> None: ...

class GetStateResponse(_message.Message):
    __slots__ = ("state",)
    STATE_FIELD_NUMBER: _ClassVar[int]
    state: bytes
    def __init__(self, state: _Optional[bytes] = ...) -> None: ...

class SetStateRequest(_message.Message):
    __slots__ = ("lane", "state")
    LANE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    lane: int
    state: bytes
    def __init__(self, lane: _Optional[int] = ..., state: _Optional[bytes] = ...) -> None: ...

class SetStateResponse(_message.Message):
    __slots__ = ("options",)
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    options: _containers.ScalarMap[str, str]
    def __init__(self, options: _Optional[_Mapping[str, str]] = ...) -> None: ...

class TakeMetricsRequest(_message.Message):
    __slots__ = ("lanes",)
    LANES_FIELD_NUMBER: _ClassVar[int]
    lanes: bytes
    def __init__(self, lanes: _Optional[bytes] = ...) -> None: ...

class TakeMetricsResponse(_message.Message):
    __slots__ = ("metrics",)
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    METRICS_FIELD_NUMBER: _ClassVar[int]
    metrics: _containers.ScalarMap[str, bytes]
    def __init__(self, metrics: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class FinishRunsRequest(_message.Message):
    __slots__ = ("lanes",)
    LANES_FIELD_NUMBER: _ClassVar[int]
    lanes: bytes
    def __init__(self, lanes: _Optional[bytes] = ...) -> None: ...

class FinishRunsResponse(_message.Message):
    __slots__ = ("metrics",)
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    METRICS_FIELD_NUMBER: _ClassVar[int]
    metrics: _containers.ScalarMap[str, bytes]
    def __init__(self, metrics: _Optional[_Mapping[str, bytes]] = ...) -> None: ...
