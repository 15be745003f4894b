from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DATA_TYPE_UNSPECIFIED: _ClassVar[DataType]
    DATA_TYPE_FLOAT64: _ClassVar[DataType]
    DATA_TYPE_FLOAT32: _ClassVar[DataType]
    DATA_TYPE_FLOAT16: _ClassVar[DataType]
    DATA_TYPE_INT8: _ClassVar[DataType]
    DATA_TYPE_INT16: _ClassVar[DataType]
    DATA_TYPE_INT32: _ClassVar[DataType]
    DATA_TYPE_INT64: _ClassVar[DataType]
    DATA_TYPE_UINT8: _ClassVar[DataType]
    DATA_TYPE_UINT16: _ClassVar[DataType]
    DATA_TYPE_UINT32: _ClassVar[DataType]
    DATA_TYPE_UINT64: _ClassVar[DataType]
    DATA_TYPE_BOOL: _ClassVar[DataType]

class StepKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STEP_KIND_UNSPECIFIED: _ClassVar[StepKind]
    STEP_KIND_FIRST: _ClassVar[StepKind]
    STEP_KIND_MID: _ClassVar[StepKind]
    STEP_KIND_TERMINATED: _ClassVar[StepKind]
    STEP_KIND_TRUNCATED: _ClassVar[StepKind]
DATA_TYPE_UNSPECIFIED: DataType
DATA_TYPE_FLOAT64: DataType
DATA_TYPE_FLOAT32: DataType
DATA_TYPE_FLOAT16: DataType
DATA_TYPE_INT8: DataType
DATA_TYPE_INT16: DataType
DATA_TYPE_INT32: DataType
DATA_TYPE_INT64: DataType
DATA_TYPE_UINT8: DataType
DATA_TYPE_UINT16: DataType
DATA_TYPE_UINT32: DataType
DATA_TYPE_UINT64: DataType
DATA_TYPE_BOOL: DataType
STEP_KIND_UNSPECIFIED: StepKind
STEP_KIND_FIRST: StepKind
STEP_KIND_MID: StepKind
STEP_KIND_TERMINATED: StepKind
STEP_KIND_TRUNCATED: StepKind

class Space(_message.Message):
    __slots__ = ("name", "box", "discrete", "multi_discrete", "multi_binary", "text", "tuple", "dict", "numbered")
    NAME_FIELD_NUMBER: _ClassVar[int]
    BOX_FIELD_NUMBER: _ClassVar[int]
    DISCRETE_FIELD_NUMBER: _ClassVar[int]
    MULTI_DISCRETE_FIELD_NUMBER: _ClassVar[int]
    MULTI_BINARY_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TUPLE_FIELD_NUMBER: _ClassVar[int]
    DICT_FIELD_NUMBER: _ClassVar[int]
    NUMBERED_FIELD_NUMBER: _ClassVar[int]
    name: str
    box: Box
    discrete: Discrete
    multi_discrete: MultiDiscrete
    multi_binary: MultiBinary
    text: Text
    tuple: Composite
    dict: Composite
    numbered: bool
    def __init__(self, name: _Optional[str] = ..., box: _Optional[_Union[Box, _Mapping]] = ..., discrete: _Optional[_Union[Discrete, _Mapping]] = ..., multi_discrete: _Optional[_Union[MultiDiscrete, _Mapping]] = ..., multi_binary: _Optional[_Union[MultiBinary, _Mapping]] = ..., text: _Optional[_Union[Text, _Mapping]] = ..., tuple: _Optional[_Union[Composite, _Mapping]] = ..., dict: _Optional[_Union[Composite, _Mapping]] = ..., numbered: _Optional[bool] = ...) -> None: ...

class Box(_message.Message):
    __slots__ = ("data_type", "shape", "low", "high", "exact_bounds")
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    EXACT_BOUNDS_FIELD_NUMBER: _ClassVar[int]
    data_type: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    low: _containers.RepeatedScalarFieldContainer[float]
    high: _containers.RepeatedScalarFieldContainer[float]
    exact_bounds: bytes
    def __init__(self, data_type: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., low: _Optional[_Iterable[float]] = ..., high: _Optional[_Iterable[float]] = ..., exact_bounds: _Optional[bytes] = ...) -> None: ...

class Discrete(_message.Message):
    __slots__ = ("count", "start", "data_type")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    count: int
    start: int
    data_type: DataType
    def __init__(self, count: _Optional[int] = ..., start: _Optional[int] = ..., data_type: _Optional[_Union[DataType, str]] = ...) -> None: ...

class MultiDiscrete(_message.Message):
    __slots__ = ("counts", "starts", "shape", "data_type")
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    data_type: DataType
    def __init__(self, counts: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ..., data_type: _Optional[_Union[DataType, str]] = ...) -> None: ...

class MultiBinary(_message.Message):
    __slots__ = ("shape", "shape_is_tuple")
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_IS_TUPLE_FIELD_NUMBER: _ClassVar[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    shape_is_tuple: bool
    def __init__(self, shape: _Optional[_Iterable[int]] = ..., shape_is_tuple: _Optional[bool] = ...) -> None: ...

class Text(_message.Message):
    __slots__ = ("min_length", "max_length", "characters")
    MIN_LENGTH_FIELD_NUMBER: _ClassVar[int]
    MAX_LENGTH_FIELD_NUMBER: _ClassVar[int]
    CHARACTERS_FIELD_NUMBER: _ClassVar[int]
    min_length: int
    max_length: int
    characters: str
    def __init__(self, min_length: _Optional[int] = ..., max_length: _Optional[int] = ..., characters: _Optional[str] = ...) -> None: ...

class Composite(_message.Message):
    __slots__ = ("parts",)
    PARTS_FIELD_NUMBER: _ClassVar[int]
    parts: _containers.RepeatedCompositeFieldContainer[Space]
    def __init__(self, parts: _Optional[_Iterable[_Union[Space, _Mapping]]] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("observations", "actions", "discount", "min_reward", "max_reward", "step_limit", "continuing", "own_dynamics", "exploring_starts", "has_model", "notes", "stationary", "observation_names", "action_names", "own_step_limit", "dataset_timesteps", "normalizes_observations", "game")
    class NotesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    DISCOUNT_FIELD_NUMBER: _ClassVar[int]
    MIN_REWARD_FIELD_NUMBER: _ClassVar[int]
    MAX_REWARD_FIELD_NUMBER: _ClassVar[int]
    STEP_LIMIT_FIELD_NUMBER: _ClassVar[int]
    CONTINUING_FIELD_NUMBER: _ClassVar[int]
    OWN_DYNAMICS_FIELD_NUMBER: _ClassVar[int]
    EXPLORING_STARTS_FIELD_NUMBER: _ClassVar[int]
    HAS_MODEL_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    STATIONARY_FIELD_NUMBER: _ClassVar[int]
    OBSERVATION_NAMES_FIELD_NUMBER: _ClassVar[int]
    ACTION_NAMES_FIELD_NUMBER: _ClassVar[int]
    OWN_STEP_LIMIT_FIELD_NUMBER: _ClassVar[int]
    DATASET_TIMESTEPS_FIELD_NUMBER: _ClassVar[int]
    NORMALIZES_OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    GAME_FIELD_NUMBER: _ClassVar[int]
    observations: Space
    actions: Space
    discount: float
    min_reward: float
    max_reward: float
    step_limit: int
    continuing: bool
    own_dynamics: bool
    exploring_starts: bool
    has_model: bool
    notes: _containers.ScalarMap[str, str]
    stationary: bool
    observation_names: _containers.RepeatedScalarFieldContainer[str]
    action_names: _containers.RepeatedScalarFieldContainer[str]
    own_step_limit: int
    dataset_timesteps: int
    normalizes_observations: bool
    game: Game
    def __init__(self, observations: _Optional[_Union[Space, _Mapping]] = ..., actions: _Optional[_Union[Space, _Mapping]] = ..., discount: _Optional[float] = ..., min_reward: _Optional[float] = ..., max_reward: _Optional[float] = ..., step_limit: _Optional[int] = ..., continuing: _Optional[bool] = ..., own_dynamics: _Optional[bool] = ..., exploring_starts: _Optional[bool] = ..., has_model: _Optional[bool] = ..., notes: _Optional[_Mapping[str, str]] = ..., stationary: _Optional[bool] = ..., observation_names: _Optional[_Iterable[str]] = ..., action_names: _Optional[_Iterable[str]] = ..., own_step_limit: _Optional[int] = ..., dataset_timesteps: _Optional[int] = ..., normalizes_observations: _Optional[bool] = ..., game: _Optional[_Union[Game, _Mapping]] = ...) -> None: ...

class Game(_message.Message):
    __slots__ = ("players",)
    PLAYERS_FIELD_NUMBER: _ClassVar[int]
    players: _containers.RepeatedCompositeFieldContainer[Player]
    def __init__(self, players: _Optional[_Iterable[_Union[Player, _Mapping]]] = ...) -> None: ...

class Player(_message.Message):
    __slots__ = ("name", "task")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    name: str
    task: Task
    def __init__(self, name: _Optional[str] = ..., task: _Optional[_Union[Task, _Mapping]] = ...) -> None: ...

class Model(_message.Message):
    __slots__ = ("states", "actions", "observations", "offsets", "successors", "probabilities", "rewards", "terminal", "start")
    STATES_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    SUCCESSORS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    TERMINAL_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    states: int
    actions: int
    observations: _containers.RepeatedScalarFieldContainer[bytes]
    offsets: bytes
    successors: bytes
    probabilities: bytes
    rewards: bytes
    terminal: bytes
    start: bytes
    def __init__(self, states: _Optional[int] = ..., actions: _Optional[int] = ..., observations: _Optional[_Iterable[bytes]] = ..., offsets: _Optional[bytes] = ..., successors: _Optional[bytes] = ..., probabilities: _Optional[bytes] = ..., rewards: _Optional[bytes] = ..., terminal: _Optional[bytes] = ..., start: _Optional[bytes] = ...) -> None: ...

class Transitions(_message.Message):
    __slots__ = ("lanes", "observations", "actions", "rewards", "next_observations", "kinds")
    LANES_FIELD_NUMBER: _ClassVar[int]
    OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    ACTIONS_FIELD_NUMBER: _ClassVar[int]
    REWARDS_FIELD_NUMBER: _ClassVar[int]
    NEXT_OBSERVATIONS_FIELD_NUMBER: _ClassVar[int]
    KINDS_FIELD_NUMBER: _ClassVar[int]
    lanes: bytes
    observations: _containers.RepeatedScalarFieldContainer[bytes]
    actions: _containers.RepeatedScalarFieldContainer[bytes]
    rewards: bytes
    next_observations: _containers.RepeatedScalarFieldContainer[bytes]
    kinds: bytes
    def __init__(self, lanes: _Optional[bytes] = ..., observations: _Optional[_Iterable[bytes]] = ..., actions: _Optional[_Iterable[bytes]] = ..., rewards: _Optional[bytes] = ..., next_observations: _Optional[_Iterable[bytes]] = ..., kinds: _Optional[bytes] = ...) -> None: ...
