"""Converts plans and events to and from the messages of RunService."""

from collections.abc import Iterable, Iterator, Sized
from dataclasses import asdict
from typing import Any

import numpy as np

from rlwire.glue.datasets import Dataset
from rlwire.glue.errors import ProtocolError
from rlwire.glue.loop.events import (
    EPISODE,
    EVALUATION_RULES,
    OUTCOMES,
    Episodes,
    Event,
    Metrics,
    Notice,
    Opened,
    PlayerEpisode,
    Progress,
    RunsEnded,
    SavedState,
    Snapshot,
)
from rlwire.glue.loop.plan import Budget, Plan, PlannedRun
from rlwire.glue.metrics import sanitize_metric_name
from rlwire.glue.protocol import codec
from rlwire.glue.protocol.array_codec import decode_unsized_array
from rlwire.glue.task import Task, Transitions
from rlwire.glue.turns import is_player_name
from rlwire.v1 import run_pb2 as pb

_PLAN_FIELDS = (
    "checkpoints",
    "evaluation_episodes",
    "evaluate_every",
    "evaluate_only",
    "save_agents",
    "record",
    "evaluate_steps",
    "snapshot_seconds",
    "log_steps",
    "log_episodes",
)


def encode_plan(plan: Plan) -> pb.Plan:
    """Convert `plan` to its message."""
    return pb.Plan(
        runs=[pb.PlannedRun(**vars(run)) for run in plan.runs],
        agent_options=plan.agent_options,
        environment_options=plan.environment_options,
        num_envs=plan.num_envs,
        dataset=_encode_dataset(plan.dataset) if plan.dataset else None,
        **asdict(plan.budget),
        **{name: getattr(plan, name) for name in _PLAN_FIELDS},
    )


def decode_plan(message: pb.Plan) -> Plan:
    """Convert `message` to a plan."""
    runs = [
        PlannedRun(
            run.index,
            run.agent_seed,
            run.environment_seed,
            run.dynamics_seed,
            run.evaluation_seed,
            run.state if run.HasField("state") else None,
            run.snapshot if run.HasField("snapshot") else None,
            run.folder,
            run.normalization,
        )
        for run in message.runs
    ]
    return Plan(
        runs,
        dict(message.agent_options),
        dict(message.environment_options),
        Budget(message.episodes, message.steps, message.max_steps),
        num_envs=message.num_envs or 1,
        dataset=_decode_dataset(message.dataset) if message.HasField("dataset") else None,
        **{name: getattr(message, name) for name in _PLAN_FIELDS},
    )


def _encode_dataset(dataset: Dataset) -> pb.Dataset:
    return pb.Dataset(
        name=dataset.name,
        task=codec.encode_task(dataset.task),
        transitions=codec.encode_transitions(dataset.transitions),
    )


def _decode_dataset(message: pb.Dataset) -> Dataset:
    task = codec.decode_task(message.task, "the client")
    transitions = codec.decode_transitions(message.transitions, task, "the client")
    return Dataset(message.name, task, transitions)


def encode_event(event: Event) -> pb.RunResponse:
    """Convert `event` to its message."""
    match event:
        case Opened():
            fields: dict[str, Any] = vars(event) | {"task": codec.encode_task(event.task)}
            return pb.RunResponse(opened=pb.Opened(**fields))
        case Episodes():
            players = [row._asdict() for row in event.players]
            fields = vars(event) | {"rows": event.rows.tobytes(), "players": players}
            return pb.RunResponse(episodes=pb.Episodes(**fields))
        case Snapshot():
            return pb.RunResponse(snapshot=pb.RunSnapshot(**vars(event)))
        case Notice(text):
            return pb.RunResponse(warning=text)
        case Metrics():
            return pb.RunResponse(metrics=pb.Metrics(**vars(event)))
        case SavedState():
            return pb.RunResponse(saved_state=pb.SavedState(**vars(event)))
        case Transitions():
            return pb.RunResponse(transitions=codec.encode_transitions(event))
        case Progress(steps):
            return pb.RunResponse(progress=pb.Progress(steps=steps))
        case RunsEnded():
            return pb.RunResponse(runs_ended=pb.RunsEnded(**vars(event)))


def decode_events(responses: Iterable[pb.RunResponse], plan: Plan, sender: str) -> Iterator[Event]:
    """Decode and validate the events of `plan`.

    Args:
        responses: The stream of a Run call.
        plan: The plan that the call executes.
        sender: The name of the server, for error messages.

    Raises:
        ProtocolError: If an event is malformed or names a run that is not in progress, or if the
            stream ends before all runs have.
    """
    decoder = _EventDecoder(plan, sender)
    for response in responses:
        if event := decoder.decode_response(response):
            yield event
    if unfinished_count := len(decoder.unfinished_runs):
        raise ProtocolError(f"{sender} ended the plan with {unfinished_count} runs unfinished.")


class _EventDecoder:
    """Tracks the task and the unfinished runs, against which each event is validated."""

    def __init__(self, plan: Plan, sender: str) -> None:
        self.unfinished_runs = {run.index for run in plan.runs}
        self._sender = sender
        self._task: Task | None = None

    def decode_response(self, response: pb.RunResponse) -> Event | None:
        """Return the event in `response`, or None if it has none."""
        match response.WhichOneof("event"):
            case "opened":
                return self._decode_opened(response.opened)
            case "episodes":
                return self._decode_episodes(response.episodes)
            case "metrics":
                return self._decode_metrics(response.metrics)
            case "snapshot":
                self._check_runs([response.snapshot.run])
                return Snapshot(response.snapshot.run, response.snapshot.data)
            case "warning":
                return Notice(response.warning)
            case "saved_state":
                saved = response.saved_state
                self._check_runs([saved.run])
                return SavedState(saved.run, saved.state, saved.normalization)
            case "transitions":
                task = self._get_task()
                transitions = codec.decode_transitions(response.transitions, task, self._sender)
                self._check_runs(np.unique(transitions.lanes).tolist())
                return transitions
            case "progress":
                return Progress(response.progress.steps)
            case "runs_ended":
                return self._decode_runs_ended(response.runs_ended)
        return None

    def _decode_opened(self, message: pb.Opened) -> Opened:
        if message.evaluation not in EVALUATION_RULES:
            raise self._create_error(
                f"evaluation is {message.evaluation!r:.80}, expected one of {EVALUATION_RULES}"
            )
        self._task = codec.decode_task(message.task, self._sender)
        return Opened(
            dict(message.agent_options),
            dict(message.environment_options),
            self._task,
            message.sampling_steps,
            message.snapshots,
            message.transport if message.transport in ("local", "grpc") else "",
            message.evaluation,
        )

    def _decode_episodes(self, message: pb.Episodes) -> Episodes:
        rows = decode_unsized_array(message.rows, EPISODE, "episodes", self._sender)
        self._check_runs(rows["run"].tolist())
        if not np.isin(rows["outcome"], range(len(OUTCOMES))).all():
            raise self._create_error(f"an outcome is not in the range 0 to {len(OUTCOMES) - 1}")
        trained_steps = message.trained_steps[:]
        self._check_length("trained_steps", trained_steps, len(rows) if message.evaluation else 0)
        players = [self._decode_player_episode(row, len(rows)) for row in message.players]
        return Episodes(rows, message.evaluation, trained_steps, players)

    def _decode_player_episode(self, message: pb.PlayerEpisode, row_count: int) -> PlayerEpisode:
        row = PlayerEpisode(*(getattr(message, name) for name in PlayerEpisode._fields))
        is_in_range = row.row_index < row_count and row.outcome < len(OUTCOMES)
        if not (is_in_range and is_player_name(row.player) and not np.isnan(row.total_reward)):
            raise self._create_error(f"{row!r:.200} is invalid")
        return row

    def _decode_metrics(self, message: pb.Metrics) -> Metrics:
        runs = message.runs[:]
        steps = message.steps[:] or [message.step] * len(runs)
        self._check_runs(runs)
        self._check_length("values", message.values, len(runs))
        self._check_length("steps", steps, len(runs))
        return Metrics(sanitize_metric_name(message.name), steps, runs, message.values[:])

    def _decode_runs_ended(self, message: pb.RunsEnded) -> RunsEnded:
        runs = list(message.runs)
        self._check_runs(runs)
        if len(set(runs)) != len(runs):
            raise self._create_error("runs has a duplicate")
        self._check_length("diverged", message.diverged, len(runs))
        self.unfinished_runs.difference_update(runs)
        return RunsEnded(runs, list(message.diverged))

    def _get_task(self) -> Task:
        if self._task is None:
            raise self._create_error("the first event is not `opened`")
        return self._task

    def _check_runs(self, runs: Iterable[int]) -> None:
        self._get_task()
        if unexpected_runs := set(runs) - self.unfinished_runs:
            raise self._create_error(f"run {min(unexpected_runs)} is not in progress")

    def _check_length(self, name: str, values: Sized, expected: int) -> None:
        if len(values) != expected:
            raise self._create_error(f"{name} has length {len(values)}, expected {expected}")

    def _create_error(self, reason: str) -> ProtocolError:
        return ProtocolError(
            f"{self._sender} reported an event that does not fit the plan: {reason}."
        )
