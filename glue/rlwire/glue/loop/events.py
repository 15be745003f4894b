"""The events that the loop yields while it executes a plan. `run.proto` documents each field."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import numpy as np

from rlwire.glue.arrays import Array
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import Task, Transitions

OUTCOMES = ("terminated", "truncated", "budget", "diverged", "abandoned")
ENDED_TERMINATED, ENDED_TRUNCATED, ENDED_BUDGET, ENDED_DIVERGED, ENDED_ABANDONED = range(
    len(OUTCOMES)
)

# Logged with the value 1 for a run whose evaluation instance was restored incompletely.
INCOMPLETE_SNAPSHOT_METRIC = "evaluation/incomplete_snapshot"

EPISODE = np.dtype(
    [
        ("run", "<i8"),
        ("episode", "<i8"),
        ("steps", "<i8"),
        ("return", "<f8"),
        ("discounted_return", "<f8"),
        ("outcome", "<i8"),
    ]
)

# The environment instance that evaluation uses: a second one restored from a snapshot of the
# training instance, a new second one, or the training instance. "" means no evaluation.
EvaluationRule = Literal["", "snapshot", "fresh", "shared"]
EVALUATION_RULES: tuple[EvaluationRule, ...] = get_args(EvaluationRule)


@dataclass(frozen=True)
class Opened:
    """Both sessions are open, and every restored run has been verified."""

    agent_options: OptionTexts
    environment_options: OptionTexts
    task: Task
    sampling_steps: int = 0
    snapshots: bool = False  # Whether both the agent and the environment support snapshots.
    transport: str = ""  # "local", "grpc" or "grpc+local", if a session is in another process.
    evaluation: EvaluationRule = ""


class PlayerEpisode(NamedTuple):
    """One player's part in an episode of a game."""

    row_index: int  # Of the whole episode, in `Episodes.rows`.
    player: str
    steps: int
    total_reward: float
    outcome: int


@dataclass(frozen=True)
class Episodes:
    """Episodes that have ended, in training or in evaluation."""

    rows: Array  # Of dtype EPISODE.
    evaluation: bool = False
    trained_steps: Sequence[int] = ()  # For each evaluation row, the training steps before it.
    players: Sequence[PlayerEpisode] = ()


@dataclass(frozen=True)
class Metrics:
    """Values of one metric. `steps`, `runs` and `values` are parallel sequences."""

    name: str
    steps: Sequence[int]
    runs: Sequence[int]
    values: Sequence[float]


@dataclass(frozen=True)
class SavedState:
    """The agent's state and the environment's normalization statistics. A run's last is final."""

    run: int
    state: bytes
    normalization: bytes = b""


@dataclass(frozen=True)
class Progress:
    """The training steps taken since the last such event. With 0 steps, it is a heartbeat."""

    steps: int


@dataclass(frozen=True)
class RunsEnded:
    """The last event of each of `runs`."""

    runs: Sequence[int]
    diverged: Sequence[bool]


@dataclass(frozen=True)
class Snapshot:
    """A point from which `run` can resume.

    All of the run's events up to that point precede this event, and all later ones follow it.
    """

    run: int
    data: bytes


@dataclass(frozen=True)
class Notice:
    """A warning for the user."""

    text: str


Event = (
    Opened
    | Episodes
    | Metrics
    | SavedState
    | Transitions
    | Progress
    | RunsEnded
    | Snapshot
    | Notice
)
