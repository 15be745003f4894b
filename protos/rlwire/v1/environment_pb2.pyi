from rlwire.v1 import server_pb2 as _server_pb2
from rlwire.v1 import task_pb2 as _task_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GameCommand(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GAME_COMMAND_UNSPECIFIED: _ClassVar[GameCommand]
    GAME_COMMAND_RESET: _ClassVar[GameCommand]
    GAME_COMMAND_ACT: _ClassVar[GameCommand]
    GAME_COMMAND_TRUNCATE: _ClassVar[GameCommand]
GAME_COMMAND_UNSPECIFIED: GameCommand
GAME_COMMAND_RESET: GameCommand
GAME_COMMAND_ACT: GameCommand
GAME_COMMAND_TRUNCATE: GameCommand

class EnvironmentServiceDescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EnvironmentServiceDescribeResponse(_message.Message):
    __slots__ = ("description",)
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    description: _server_pb2.Description
    def __init__(self, description: _Optional[_Union[_server_pb2.Description, _Mapping]] = ...) -> None: ...

class EnvironmentServiceSessionRequest(_message.Message):
    __slots__ = ("open", "step", "message", "frame", "model", "snapshot", "restore", "set_reset_options", "reseed", "get_normalization", "set_normalization", "step_players")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    SET_RESET_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    RESEED_FIELD_NUMBER: _ClassVar[int]
    GET_NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    SET_NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    STEP_PLAYERS_FIELD_NUMBER: _ClassVar[int]
    open: EnvironmentOpenRequest
    step: EnvironmentStepRequest
    message: _server_pb2.MessageRequest
    frame: FrameRequest
    model: ModelRequest
    snapshot: _server_pb2.SnapshotRequest
    restore: _server_pb2.RestoreRequest
    set_reset_options: SetResetOptionsRequest
    reseed: ReseedRequest
    get_normalization: GetNormalizationRequest
    set_normalization: SetNormalizationRequest
    step_players: StepPlayersRequest
    def __init__(self, open: _Optional[_Union[EnvironmentOpenRequest, _Mapping]] = ..., step: _Optional[_Union[EnvironmentStepRequest, _Mapping]] = ..., message: _Optional[_Union[_server_pb2.MessageRequest, _Mapping]] = ..., frame: _Optional[_Union[FrameRequest, _Mapping]] = ..., model: _Optional[_Union[ModelRequest, _Mapping]] = ..., snapshot: _Optional[_Union[_server_pb2.SnapshotRequest, _Mapping]] = ..., restore: _Optional[_Union[_server_pb2.RestoreRequest, _Mapping]] = ..., set_reset_options: _Optional[_Union[SetResetOptionsRequest, _Mapping]] = ..., reseed: _Optional[_Union[ReseedRequest, _Mapping]] = ..., get_normalization: _Optional[_Union[GetNormalizationRequest, _Mapping]] = ..., set_normalization: _Optional[_Union[SetNormalizationRequest, _Mapping]] = ..., step_players: _Optional[_Union[StepPlayersRequest, _Mapping]] = ...) -> None: ...

class EnvironmentServiceSessionResponse(_message.Message):
    __slots__ = ("open", "step", "message", "frame", "model", "snapshot", "restore", "set_reset_options", "reseed", "get_normalization", "set_normalization", "step_players")
    OPEN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FRAME_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    RESTORE_FIELD_NUMBER: _ClassVar[int]
    SET_RESET_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    RESEED_FIELD_NUMBER: _ClassVar[int]
    GET_NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    SET_NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    STEP_PLAYERS_FIELD_NUMBER: _ClassVar[int]
    open: EnvironmentOpenResponse
    step: EnvironmentStepResponse
    message: _server_pb2.MessageResponse
    frame: FrameResponse
    model: _task_pb2.Model
    snapshot: _server_pb2.SnapshotResponse
    restore: _server_pb2.RestoreResponse
    set_reset_options: SetResetOptionsResponse
    reseed: ReseedResponse
    get_normalization: GetNormalizationResponse
    set_normalization: SetNormalizationResponse
    step_players: StepPlayersResponse
    def __init__(self, open: _Optional[_Union[EnvironmentOpenResponse, _Mapping]] = ..., step: _Optional[_Union[EnvironmentStepResponse, _Mapping]] = ..., message: _Optional[_Union[_server_pb2.MessageResponse, _Mapping]] = ..., frame: _Optional[_Union[FrameResponse, _Mapping]] = ..., model: _Optional[_Union[_task_pb2.Model, _Mapping]] = ..., snapshot: _Optional[_Union[_server_pb2.SnapshotResponse, _Mapping]] = ..., restore: _Optional[_Union[_server_pb2.RestoreResponse, _Mapping]] = ..., set_reset_options: _Optional[_Union[SetResetOptionsResponse, _Mapping]] = ..., reseed: _Optional[_Union[ReseedResponse, _Mapping]] = ..., get_normalization: _Optional[_Union[GetNormalizationResponse, _Mapping]] = ..., set_normalization: _Optional[_Union[SetNormalizationResponse, _Mapping]] = ..., step_players: _Optional[_Union[StepPlayersResponse, _Mapping]] = ...) -> None: ...

class EnvironmentOpenRequest(_message.Message):
    __slots__ = ("options", "seeds", "dynamics_seeds", "exploring_starts", "reads_info_data")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SEEDS_FIELD_NUMBER: _ClassVar[int]
    DYNAMICS_SEEDS_FIELD_NUMBER: _ClassVar[int]
    EXPLORING_STARTS_FIELD_NUMBER: _ClassVar[int]
    READS_INFO_DATA_FIELD_NUMBER: _ClassVar[int]
    options: _containers.ScalarMap[str, str]
    seeds: _containers.RepeatedScalarFieldContainer[int]
    dynamics_seeds: _containers.RepeatedScalarFieldContainer[int]
    exploring_starts: bool
    reads_info_data: bool
    def __init__(self, options: _Optional[_Mapping[str, str]] = ..., seeds: _Optional[_Iterable[int]] = ..., dynamics_seeds: _Optional[_Iterable[int]] = ..., exploring_starts: _Optional[bool] = ..., reads_info_data: _Optional[bool] = ...) -> None: ...

class EnvironmentOpenResponse(_message.Message):
    __slots__ = ("options", "task", "lane_bytes", "step_bytes", "snapshots", "no_info", "can_reseed", "has_normalization")
    class OptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    LANE_BYTES_FIELD_NUMBER: _ClassVar[int]
    STEP_BYTES_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    NO_INFO_FIELD_NUMBER: _ClassVar[int]
    CAN_RESEED_FIELD_NUMBER: _ClassVar[int]
    HAS_NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    options: _containers.ScalarMap[str, str]
    task: _task_pb2.Task
    lane_bytes: int
    step_bytes: int
    snapshots: _server_pb2.SnapshotSupport
    no_info: bool
    can_reseed: bool
    has_normalization: bool
    def __init__(self, options: _Optional[_Mapping[str, str]] = ..., task: _Optional[_Union[_task_pb2.Task, _Mapping]] = ..., lane_bytes: _Optional[int] = ..., step_bytes: _Optional[int] = ..., snapshots: _Optional[_Union[_server_pb2.SnapshotSupport, str]] = ..., no_info: _Optional[bool] = ..., can_reseed: _Optional[bool] = ..., has_normalization: _Optional[bool] = ...) -> None: ...

class EnvironmentStepRequest(_message.Message):
    __slots__ = ("lanes", "reset", "actions")
    LANES_FIELD_NUMBER: _ClassVar[int]
    RESET_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    lanes: bytes
    reset: bytes
    actions: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, lanes: _Optional[bytes] = ..., reset: _Optional[bytes] = ..., actions: _Optional[_Iterable[bytes]] = ...) -> None: ...

class EnvironmentStepResponse(_message.Message):
    __slots__ = ("kinds", "rewards", "observations", "info", "info_data", "masks")
    class InfoEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    KINDS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    INFO_FIELD_NUMBER: _ClassVar[int]
    INFO_DATA_FIELD_NUMBER: _ClassVar[int]
    MASKS_FIELD_NUMBER: _ClassVar[int]
    kinds: bytes
    rewards: bytes
    observations: _containers.RepeatedScalarFieldContainer[bytes]
    info: _containers.ScalarMap[str, bytes]
    info_data: bytes
    masks: bytes
    def __init__(self, kinds: _Optional[bytes] = ..., rewards: _Optional[bytes] = ..., observations: _Optional[_Iterable[bytes]] = ..., info: _Optional[_Mapping[str, bytes]] = ..., info_data: _Optional[bytes] = ..., masks: _Optional[bytes] = ...) -> None: ...

class StepPlayersRequest(_message.Message):
    __slots__ = ("command", "actions")
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    command: GameCommand
    actions: _containers.RepeatedCompositeFieldContainer[PlayerAction]
    def __init__(self, command: _Optional[_Union[GameCommand, str]] = ..., actions: _Optional[_Iterable[_Union[PlayerAction, _Mapping]]] = ...) -> None: ...

class PlayerAction(_message.Message):
    __slots__ = ("player", "action")
    PLAYER_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    player: str
    action: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, player: _Optional[str] = ..., action: _Optional[_Iterable[bytes]] = ...) -> None: ...

class StepPlayersResponse(_message.Message):
    __slots__ = ("turns",)
    TURNS_FIELD_NUMBER: _ClassVar[int]
    turns: _containers.RepeatedCompositeFieldContainer[Turn]
    def __init__(self, turns: _Optional[_Iterable[_Union[Turn, _Mapping]]] = ...) -> None: ...

class Turn(_message.Message):
    __slots__ = ("player", "kind", "reward", "observation", "mask", "info_data", "task")
    PLAYER_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    REWARD_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    INFO_DATA_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    player: str
    kind: _task_pb2.StepKind
    reward: float
    observation: _containers.RepeatedScalarFieldContainer[bytes]
    mask: bytes
    info_data: bytes
    task: _task_pb2.Task
    def __init__(self, player: _Optional[str] = ..., kind: _Optional[_Union[_task_pb2.StepKind, str]] = ..., reward: _Optional[float] = ..., observation: _Optional[_Iterable[bytes]] = ..., mask: _Optional[bytes] = ..., info_data: _Optional[bytes] = ..., task: _Optional[_Union[_task_pb2.Task, _Mapping]] = ...) -> None: ...

class SetResetOptionsRequest(_message.Message):
    __slots__ = ("lane", "options")
    LANE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    lane: int
    options: bytes
    def __init__(self, lane: _Optional[int] = ..., options: _Optional[bytes] = ...) -> None: ...

class SetResetOptionsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReseedRequest(_message.Message):
    __slots__ = ("lane", "seed")
    LANE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    lane: int
    seed: int
    def __init__(self, lane: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class ReseedResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetNormalizationRequest(_message.Message):
    __slots__ = ("lane",)
    LANE_FIELD_NUMBER: _ClassVar[int]
    lane: int
    def __init__(self, lane: _Optional[int] = ...) -> None: ...

class GetNormalizationResponse(_message.Message):
    __slots__ = ("statistics",)
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    statistics: bytes
    def __init__(self, statistics: _Optional[bytes] = ...) -> None: ...

class SetNormalizationRequest(_message.Message):
    __slots__ = ("lane", "statistics", "frozen")
    LANE_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_FIELD_NUMBER: _ClassVar[int]
    lane: int
    statistics: bytes
    frozen: bool
    def __init__(self, lane: _Optional[int] = ..., statistics: _Optional[bytes] = ..., frozen: _Optional[bool] = ...) -> None: ...

class SetNormalizationResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class FrameRequest(_message.Message):
    __slots__ = ("lane",)
    LANE_FIELD_NUMBER: _ClassVar[int]
    lane: int
    def __init__(self, lane: _Optional[int] = ...) -> None: ...

class FrameResponse(_message.Message):
    __slots__ = ("height", "width", "pixels")
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    PIXELS_FIELD_NUMBER: _ClassVar[int]
    height: int
    width: int
    pixels: bytes
    def __init__(self, height: _Optional[int] = ..., width: _Optional[int] = ..., pixels: _Optional[bytes] = ...) -> None: ...

class ModelRequest(_message.Message):
    __slots__ = ("lane",)
    LANE_FIELD_NUMBER: _ClassVar[int]
    lane: int
    def __init__(self, lane: _Optional[int] = ...) -> None: ...
