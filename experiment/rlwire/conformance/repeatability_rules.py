"""The rules that a run depends only on its seeds. Each docstring is user-facing."""

import copy
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from rlwire.conformance.context import (
    REJECTION_ERRORS,
    CheckContext,
    CheckWarning,
    SkipRule,
)
from rlwire.conformance.rollouts import Rollout, ValueDigest, plan_run
from rlwire.glue.arrays import Batch, Ints
from rlwire.glue.errors import ProtocolError, RlwireError, format_count, format_error
from rlwire.glue.interfaces import SnapshotSupport, Timestep
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.task import FIRST

_LANE_STEP_PROBABILITY = 0.8
_REPLAYED_STEP_COUNT = 30
_FIRST_LANE = np.zeros(1, np.int32)


class _RecordedStep(NamedTuple):
    actions: Batch
    timestep: Timestep  # The result of `actions`.


class _Comparison(NamedTuple):
    name: str
    actual: object
    expected: object


def check_seeds(context: CheckContext) -> str:
    """Seeds 0 and 2^53 − 1 each repeat their run. Warns if the seed has no effect."""
    _require_repeatable(context)
    for run in plan_run(0), plan_run(1):
        if difference := context.compare_with_reference(run, context.record_trajectory(run)):
            _require_repeatable(context)  # The component may have withdrawn its claim meanwhile.
            raise ProtocolError(
                f"{context.name} claims to be repeatable, but in a second run with the seed "
                f"{run.agent_seed}, {difference}. "
                "Derive every random number from the lane's seed, whatever its value."
            )
    for seed in 1, 2, 3:
        changes: dict[str, Any] = {f"{context.setup.role}_seed": seed}
        trajectory = context.record_trajectory(replace(plan_run(0), **changes))
        if context.compare_with_reference(plan_run(0), trajectory):
            return "equal seeds give equal runs, and different seeds give different runs"
    raise CheckWarning(
        "seeds 0 to 3 gave the same run, which is correct only if it is deterministic."
    )


def check_lanes(context: CheckContext) -> str:
    """A run does not depend on the other lanes, or on which lanes each step names."""
    pair = context.setup.describe_pair()
    if pair.max_lanes == 1:
        raise SkipRule("each session has one lane")
    runs = [plan_run(index) for index in (2, 0, 1)][: pair.max_lanes]
    rng = np.random.default_rng(0)
    with context.open_rollout(runs) as rollout:
        for _ in range(context.compared_step_count):
            rollout.select_lanes(np.flatnonzero(rng.random(len(runs)) < _LANE_STEP_PROBABILITY))
            rollout.step()
    if not pair.repeatable:
        return "it steps any subset of lanes; only repeatable runs can reveal shared state"
    for lane, run in enumerate(runs):
        if difference := context.compare_with_reference(run, rollout.trajectories[lane]):
            raise ProtocolError(
                f"in lane {lane} of {len(runs)}, {difference}, which the same seed gave in a "
                "single lane. Give each lane its own state and random number generator, look it "
                "up by its number in `lanes`, and use lane-major arrays."
            )
    return "a run does not depend on the other lanes, or on which lanes each step names"


def check_sessions(context: CheckContext) -> str:
    """Two concurrent sessions do not affect each other."""
    pair = context.setup.describe_pair()
    if pair.max_sessions == 1:
        raise SkipRule("it has one session at a time")
    first_run = plan_run(0)
    second_run = plan_run(1)
    with (
        context.open_rollout([first_run]) as first,
        _open_second_rollout(context, second_run) as second,
    ):
        for _ in range(context.compared_step_count):
            first.step()
            second.step()
    if not pair.repeatable:
        return "it steps two concurrent sessions; only repeatable runs can reveal shared state"
    for run, rollout in (first_run, first), (second_run, second):
        if difference := context.compare_with_reference(run, rollout.trajectories[0]):
            raise ProtocolError(
                f"while a second session was open, {difference}, which the same seed gave in a "
                "single session. Keep all state in the session, or set max_sessions to 1."
            )
    return "two concurrent sessions do not affect each other"


def check_snapshots(context: CheckContext) -> str:
    """A lane restored in a new session continues identically, and invalid bytes are rejected."""
    snapshot, recorded_steps = _record_after_snapshot(context)
    with context.open_rollout() as rollout:
        rollout.session.restore(0, snapshot)
        replay_steps = _replay_agent if context.setup.role == "agent" else _replay_environment
        for index, (name, actual, expected) in enumerate(replay_steps(rollout, recorded_steps)):
            if actual != expected and context.is_repeatable():
                raise ProtocolError(
                    f"after a snapshot was restored in a new session, the {name} at step {index} "
                    f"was {actual} instead of {expected}. A snapshot must contain the lane's "
                    "complete state, including its random number generators."
                )
    return verify_invalid_snapshot_is_rejected(context, snapshot)


def verify_invalid_snapshot_is_rejected(context: CheckContext, snapshot: bytes) -> str:
    """Return the summary of a snapshot rule that has restored `snapshot`."""
    try:
        with context.open_rollout() as rollout:
            rollout.session.restore(0, b"not a snapshot")
    except REJECTION_ERRORS:
        return f"it resumes from {format_count(len(snapshot), 'byte')}, and rejects invalid bytes"
    raise ProtocolError(
        f"{context.name} accepted b'not a snapshot' as a snapshot. Reject an invalid snapshot "
        "with INVALID_ARGUMENT."
    )


def _require_repeatable(context: CheckContext) -> None:
    if not context.is_repeatable():
        raise SkipRule("its runs are not claimed to be repeatable")


def _open_second_rollout(context: CheckContext, run: PlannedRun) -> Rollout:
    try:
        return context.open_rollout([run])
    except RlwireError as error:
        raise ProtocolError(
            f"{context.name} claims {context.describe_component().max_sessions:,} sessions, but a "
            "second one did not open. Set max_sessions to the number that it supports. "
            f"({format_error(error)})"
        ) from None


def _record_after_snapshot(context: CheckContext) -> tuple[bytes, list[_RecordedStep]]:
    """Return a snapshot from the middle of a run, and the steps that followed it."""
    recorded_steps: list[_RecordedStep] = []

    def record_step(lanes: Ints, actions: Batch, timestep: Timestep) -> bool:
        if len(recorded_steps) < _REPLAYED_STEP_COUNT:
            recorded_steps.append(copy.deepcopy(_RecordedStep(actions, timestep)))
        return False

    with context.open_rollout() as rollout:
        if not rollout.session.snapshots:
            raise SkipRule("it does not support snapshots")
        rollout.step(context.compared_step_count // 3)
        if rollout.session.snapshots == SnapshotSupport.BETWEEN_EPISODES:
            rollout.finish_episode()
        if not (snapshot := rollout.session.snapshot(0)):
            raise SkipRule("it returned an empty snapshot")
        rollout.loop.observers.append(record_step)
        rollout.step(_REPLAYED_STEP_COUNT)
        context.verify_no_side_effects(rollout, "taking a snapshot")
    return snapshot, recorded_steps


def _replay_agent(rollout: Rollout, steps: list[_RecordedStep]) -> Iterator[_Comparison]:
    for step, next_step in itertools.pairwise(steps):
        actions = rollout.agent.step(_FIRST_LANE, step.timestep).actions
        if next_step.timestep.step_types[0] != FIRST:  # A reset ignores its action.
            yield _compare_batches("action", actions, next_step.actions)


def _replay_environment(rollout: Rollout, steps: list[_RecordedStep]) -> Iterator[_Comparison]:
    for actions, expected in steps:
        reset = (expected.step_types == FIRST).astype(np.uint8)
        actual = rollout.environment.step(_FIRST_LANE, reset, actions)
        if actual.rewards[0] != expected.rewards[0]:
            yield _Comparison("reward", actual.rewards[0], expected.rewards[0])
        else:
            yield _compare_batches("observation", actual.observations, expected.observations)


def _compare_batches(name: str, actual: Batch, expected: Batch) -> _Comparison:
    return _Comparison(name, ValueDigest.from_batch(actual, 0), ValueDigest.from_batch(expected, 0))
