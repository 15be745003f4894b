from rlwire.v1 import task_pb2 as _task_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class RunRequest(_message.Message):
    __slots__ = ("peer_address", "peer_instance_id", "trusted_certificates", "timeout", "plan", "grpc_only", "hosted_agent", "wait", "players", "peer_is_owned")
    PEER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEER_INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    TRUSTED_CERTIFICATES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    GRPC_ONLY_FIELD_NUMBER: _ClassVar[int]
    HOSTED_AGENT_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    PLAYERS_FIELD_NUMBER: _ClassVar[int]
    PEER_IS_OWNED_FIELD_NUMBER: _ClassVar[int]
    peer_address: str
    peer_instance_id: str
    trusted_certificates: bytes
    timeout: float
    plan: Plan
    grpc_only: bool
    hosted_agent: str
    wait: float
    players: _containers.RepeatedCompositeFieldContainer[PlayerAgent]
    peer_is_owned: bool
    def __init__(self, peer_address: _Optional[str] = ..., peer_instance_id: _Optional[str] = ..., trusted_certificates: _Optional[bytes] = ..., timeout: _Optional[float] = ..., plan: _Optional[_Union[Plan, _Mapping]] = ..., grpc_only: _Optional[bool] = ..., hosted_agent: _Optional[str] = ..., wait: _Optional[float] = ..., players: _Optional[_Iterable[_Union[PlayerAgent, _Mapping]]] = ..., peer_is_owned: _Optional[bool] = ...) -> None: ...

class PlayerAgent(_message.Message):
    __slots__ = ("player", "peer_address", "peer_instance_id", "hosted_agent")
    PLAYER_FIELD_NUMBER: _ClassVar[int]
    PEER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEER_INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    HOSTED_AGENT_FIELD_NUMBER: _ClassVar[int]
    player: str
    peer_address: str
    peer_instance_id: str
    hosted_agent: str
    def __init__(self, player: _Optional[str] = ..., peer_address: _Optional[str] = ..., peer_instance_id: _Optional[str] = ..., hosted_agent: _Optional[str] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("runs", "agent_options", "environment_options", "episodes", "steps", "max_steps", "checkpoints", "evaluation_episodes", "evaluate_every", "evaluate_only", "save_agents", "record", "evaluate_steps", "snapshot_seconds", "dataset", "log_steps", "log_episodes", "num_envs")
    class AgentOptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class EnvironmentOptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    RUNS_FIELD_NUMBER: _ClassVar[int]
    AGENT_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINTS_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_EPISODES_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_EVERY_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_ONLY_FIELD_NUMBER: _ClassVar[int]
    SAVE_AGENTS_FIELD_NUMBER: _ClassVar[int]
    RECORD_FIELD_NUMBER: _ClassVar[int]
    EVALUATE_STEPS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DATASET_FIELD_NUMBER: _ClassVar[int]
    LOG_STEPS_FIELD_NUMBER: _ClassVar[int]
    LOG_EPISODES_FIELD_NUMBER: _ClassVar[int]
    NUM_ENVS_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedCompositeFieldContainer[PlannedRun]
    agent_options: _containers.ScalarMap[str, str]
    environment_options: _containers.ScalarMap[str, str]
    episodes: int
    steps: int
    max_steps: int
    checkpoints: int
    evaluation_episodes: int
    evaluate_every: int
    evaluate_only: bool
    save_agents: bool
    record: bool
    evaluate_steps: int
    snapshot_seconds: float
    dataset: Dataset
    log_steps: int
    log_episodes: bool
    num_envs: int
    def __init__(self, runs: _Optional[_Iterable[_Union[PlannedRun, _Mapping]]] = ..., agent_options: _Optional[_Mapping[str, str]] = ..., environment_options: _Optional[_Mapping[str, str]] = ..., episodes: _Optional[int] = ..., steps: _Optional[int] = ..., max_steps: _Optional[int] = ..., checkpoints: _Optional[int] = ..., evaluation_episodes: _Optional[int] = ..., evaluate_every: _Optional[int] = ..., evaluate_only: _Optional[bool] = ..., save_agents: _Optional[bool] = ..., record: _Optional[bool] = ..., evaluate_steps: _Optional[int] = ..., snapshot_seconds: _Optional[float] = ..., dataset: _Optional[_Union[Dataset, _Mapping]] = ..., log_steps: _Optional[int] = ..., log_episodes: _Optional[bool] = ..., num_envs: _Optional[int] = ...) -> None: ...

class Dataset(_message.Message):
    __slots__ = ("name", "task", "transitions")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    TRANSITIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    task: _task_pb2.Task
    transitions: _task_pb2.Transitions
    def __init__(self, name: _Optional[str] = ..., task: _Optional[_Union[_task_pb2.Task, _Mapping]] = ..., transitions: _Optional[_Union[_task_pb2.Transitions, _Mapping]] = ...) -> None: ...

class PlannedRun(_message.Message):
    __slots__ = ("index", "agent_seed", "environment_seed", "dynamics_seed", "evaluation_seed", "state", "snapshot", "folder", "normalization")
    INDEX_FIELD_NUMBER: _ClassVar[int]
    AGENT_SEED_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_SEED_FIELD_NUMBER: _ClassVar[int]
    DYNAMICS_SEED_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_SEED_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    index: int
    agent_seed: int
    environment_seed: int
    dynamics_seed: int
    evaluation_seed: int
    state: bytes
    snapshot: bytes
    folder: str
    normalization: bytes
    def __init__(self, index: _Optional[int] = ..., agent_seed: _Optional[int] = ..., environment_seed: _Optional[int] = ..., dynamics_seed: _Optional[int] = ..., evaluation_seed: _Optional[int] = ..., state: _Optional[bytes] = ..., snapshot: _Optional[bytes] = ..., folder: _Optional[str] = ..., normalization: _Optional[bytes] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("opened", "episodes", "metrics", "saved_state", "transitions", "progress", "runs_ended", "notice", "snapshot", "warning")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    EPISODES_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    SAVED_STATE_FIELD_NUMBER: _ClassVar[int]
    TRANSITIONS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    RUNS_ENDED_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    opened: Opened
    episodes: Episodes
    metrics: Metrics
    saved_state: SavedState
    transitions: _task_pb2.Transitions
    progress: Progress
    runs_ended: RunsEnded
    notice: str
    snapshot: RunSnapshot
    warning: str
    def __init__(self, opened: _Optional[_Union[Opened, _Mapping]] = ..., episodes: _Optional[_Union[Episodes, _Mapping]] = ..., metrics: _Optional[_Union[Metrics, _Mapping]] = ..., saved_state: _Optional[_Union[SavedState, _Mapping]] = ..., transitions: _Optional[_Union[_task_pb2.Transitions, _Mapping]] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., runs_ended: _Optional[_Union[RunsEnded, _Mapping]] = ..., notice: _Optional[str] = ..., snapshot: _Optional[_Union[RunSnapshot, _Mapping]] = ..., warning: _Optional[str] = ...) -> None: ...

class Opened(_message.Message):
    __slots__ = ("agent_options", "environment_options", "task", "sampling_steps", "snapshots", "transport", "evaluation")
    class AgentOptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class EnvironmentOptionsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    AGENT_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    ENVIRONMENT_OPTIONS_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_STEPS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    agent_options: _containers.ScalarMap[str, str]
    environment_options: _containers.ScalarMap[str, str]
    task: _task_pb2.Task
    sampling_steps: int
    snapshots: bool
    transport: str
    evaluation: str
    def __init__(self, agent_options: _Optional[_Mapping[str, str]] = ..., environment_options: _Optional[_Mapping[str, str]] = ..., task: _Optional[_Union[_task_pb2.Task, _Mapping]] = ..., sampling_steps: _Optional[int] = ..., snapshots: _Optional[bool] = ..., transport: _Optional[str] = ..., evaluation: _Optional[str] = ...) -> None: ...

class Episodes(_message.Message):
    __slots__ = ("rows", "evaluation", "trained_steps", "players")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    TRAINED_STEPS_FIELD_NUMBER: _ClassVar[int]
    PLAYERS_FIELD_NUMBER: _ClassVar[int]
    rows: bytes
    evaluation: bool
    trained_steps: _containers.RepeatedScalarFieldContainer[int]
    players: _containers.RepeatedCompositeFieldContainer[PlayerEpisode]
    def __init__(self, rows: _Optional[bytes] = ..., evaluation: _Optional[bool] = ..., trained_steps: _Optional[_Iterable[int]] = ..., players: _Optional[_Iterable[_Union[PlayerEpisode, _Mapping]]] = ...) -> None: ...

class PlayerEpisode(_message.Message):
    __slots__ = ("row_index", "player", "steps", "total_reward", "outcome")
    ROW_INDEX_FIELD_NUMBER: _ClassVar[int]
    PLAYER_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_REWARD_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    row_index: int
    player: str
    steps: int
    total_reward: float
    outcome: int
    def __init__(self, row_index: _Optional[int] = ..., player: _Optional[str] = ..., steps: _Optional[int] = ..., total_reward: _Optional[float] = ..., outcome: _Optional[int] = ...) -> None: ...

class Metrics(_message.Message):
    __slots__ = ("name", "step", "runs", "values", "steps")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    name: str
    step: int
    runs: _containers.RepeatedScalarFieldContainer[int]
    values: _containers.RepeatedScalarFieldContainer[float]
    steps: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., step: _Optional[int] = ..., runs: _Optional[_Iterable[int]] = ..., values: _Optional[_Iterable[float]] = ..., steps: _Optional[_Iterable[int]] = ...) -> None: ...

class RunSnapshot(_message.Message):
    __slots__ = ("run", "data")
    RUN_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    run: int
    data: bytes
    def __init__(self, run: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class SavedState(_message.Message):
    __slots__ = ("run", "state", "normalization")
    RUN_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    NORMALIZATION_FIELD_NUMBER: _ClassVar[int]
    run: int
    state: bytes
    normalization: bytes
    def __init__(self, run: _Optional[int] = ..., state: _Optional[bytes] = ..., normalization: _Optional[bytes] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("steps",)
    STEPS_FIELD_NUMBER: _ClassVar[int]
    steps: int
    def __init__(self, steps: _Optional[int] = ...) -> None: ...

class RunsEnded(_message.Message):
    __slots__ = ("runs", "diverged")
    RUNS_FIELD_NUMBER: _ClassVar[int]
    DIVERGED_FIELD_NUMBER: _ClassVar[int]
    runs: _containers.RepeatedScalarFieldContainer[int]
    diverged: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, runs: _Optional[_Iterable[int]] = ..., diverged: _Optional[_Iterable[bool]] = ...) -> None: ...
