"""The rules for agents. Each docstring is user-facing."""

import copy
import math
from dataclasses import replace

import numpy as np
from gymnasium import spaces

from rlwire.conformance import noise_tasks
from rlwire.conformance.context import (
    REJECTION_ERRORS,
    CheckContext,
    CheckWarning,
    SkipRule,
)
from rlwire.conformance.rollouts import SHORT_EPISODE_STEPS, Rollout, plan_run
from rlwire.glue.arrays import Floats
from rlwire.glue.errors import ProtocolError, RlwireError, format_count, format_error
from rlwire.glue.interfaces import Capability, Timestep
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.plan import Budget
from rlwire.glue.loop.random_policy import RandomPolicy
from rlwire.glue.task import FIRST, TERMINATED, Task
from rlwire.glue.validation.sessions import open_environment

_VALUE_OBSERVATION_COUNT = 5
_STATE_RELATIVE_TOLERANCE = 1e-4  # A state may be stored in single precision.
_EVALUATION_SEED = 7


def check_tasks(context: CheckContext) -> str:
    """The agent rejects each task that it does not support."""
    if not context.selects_task:
        raise SkipRule("--env specifies the only task")
    factories = noise_tasks.create_noise_tasks()
    accepted_names = []
    for factory in factories:
        setup = noise_tasks.replace_task(context.setup, factory)
        try:
            if not noise_tasks.find_rejection_reason(setup):
                noise_tasks.run_smoke_test(setup, context.step_count)
                accepted_names.append(factory.name)
        except RlwireError as error:
            raise ProtocolError(
                f"it accepted a task with {factory.name}, but then failed: {format_error(error)} "
                "Reject such a task in open, or pass a supported one as --env."
            ) from None
    rejected_count = len(factories) - len(accepted_names)
    return f"it accepts {', '.join(accepted_names) or 'none'}, and rejects {rejected_count}"


def check_values(context: CheckContext) -> str:
    """Values are finite, with one for each state or action. The request has no side effects."""
    context.require_capability(Capability.VALUES)
    with context.open_rollout() as rollout:
        rollout.step(context.compared_step_count // 2)
        _skip_if_diverged(rollout)
        values = request_values(rollout)
        _, column_count = values.shape
        leaves = rollout.task.actions.leaves
        choice_counts = [leaf.counts for leaf in leaves if leaf.counts is not None]
        # With continuous actions, the agent chooses its own discretization.
        if len(choice_counts) == len(leaves):
            action_count = math.prod(np.concatenate(choice_counts).tolist())
            if column_count not in (1, action_count):
                raise ProtocolError(
                    f"{context.name} gave {column_count} values for each observation, expected "
                    f"one for each of the {action_count} actions, or one state value."
                )
        if not np.isfinite(values).all():
            raise ProtocolError(
                f"{context.name} gave the value {values[~np.isfinite(values)][0]}. Values must be "
                "finite, unless the lane was flagged as diverged."
            )
        context.verify_no_side_effects(rollout, "a request for values")
    return f"{column_count} for each observation, with no side effects"


def check_learning(context: CheckContext) -> str:
    """Episodes with learning disabled do not affect later training."""
    context.require_capability(Capability.LEARNING)
    factory, options, is_inbound = context.setup.environment
    description = factory.describe()
    if description.max_sessions == 1 or description.isolated or is_inbound:
        raise SkipRule("it needs a second session of the environment")
    with context.open_rollout() as rollout:
        rollout.step(context.compared_step_count // 3)
        rollout.finish_episode()
        _skip_if_diverged(rollout)
        rollout.agent.set_learning(False)
        seeds = [_EVALUATION_SEED]
        with open_environment(factory, options, seeds, seeds) as environment:
            budget = Budget(episodes=2, max_steps=SHORT_EPISODE_STEPS)
            loop = EpisodeLoop(rollout.agent, environment, [0], budget)
            while len(loop.lanes):
                loop.step()
        rollout.agent.set_learning(True)
        context.verify_no_side_effects(rollout, "two episodes with learning disabled")
    return "episodes with learning disabled do not affect later training"


def check_state(context: CheckContext) -> str:
    """Loading a saved state restores what was learned, and invalid bytes are rejected."""
    context.require_capability(Capability.STATE)
    with context.open_rollout() as rollout:
        initial_state = rollout.agent.get_state(0)
        rollout.step(context.compared_step_count // 2)
        _skip_if_diverged(rollout)
        trained_state = rollout.agent.get_state(0)
        expected_values = _request_values_if_supported(context, rollout)
        context.verify_no_side_effects(rollout, "a get_state request")
    with context.open_rollout([replace(plan_run(0), state=trained_state)]) as rollout:
        tolerance = _STATE_RELATIVE_TOLERANCE * abs(expected_values).max(initial=0)
        actual_values = _request_values_if_supported(context, rollout)
        has_equal_values = np.allclose(actual_values, expected_values, rtol=0, atol=tolerance)
        if not has_equal_values or rollout.agent.get_state(0) == initial_state != trained_state:
            raise ProtocolError(
                f"{context.name} loaded a saved state, but its values or state differ from the "
                "saved ones. get_state must return all that the lane has learned, and set_state "
                "must restore it."
            )
    try:
        context.open_rollout([replace(plan_run(0), state=b"not a state")]).close()
    except REJECTION_ERRORS:
        size = format_count(len(trained_state), "byte")
        return f"it saves and loads {size}, and rejects invalid bytes"
    raise ProtocolError(
        f"{context.name} accepted b'not a state' as a state. Reject an invalid state with "
        "INVALID_ARGUMENT."
    )


def check_metrics(context: CheckContext) -> str:
    """Each logged value is returned once. The request does not affect training."""
    with context.open_rollout() as rollout:
        if not rollout.agent.logs:
            raise SkipRule("it does not log metrics")
        rollout.step(context.compared_step_count // 2)
        _skip_if_diverged(rollout)
        metric_names = _take_metric_names(rollout)
        if repeated_names := _take_metric_names(rollout):
            raise ProtocolError(
                f"{context.name} gave {repeated_names[0]!r:.80} again, with no step in between. "
                "Return what was logged since the last request, or NaN if nothing was."
            )
        context.verify_no_side_effects(rollout, "a take_metrics request")
    if not metric_names:
        raise SkipRule("it logged no metrics")
    return f"it logs {', '.join(metric_names):.200}"


def check_masks(context: CheckContext) -> str:
    """Warns if the agent chooses a masked action."""
    setup = context.setup
    if isinstance(setup.environment.factory, noise_tasks.NoiseTaskFactory):
        factory = copy.copy(setup.environment.factory)
        factory.has_masks = isinstance(factory.task.action_space, spaces.Discrete)
        setup = noise_tasks.replace_task(setup, factory)
    mask_count = 0
    with Rollout(setup) as rollout:
        for _ in range(context.compared_step_count):
            timestep = rollout.loop.step()
            _skip_if_diverged(rollout)
            if timestep.masks is None or timestep.step_types[0] >= TERMINATED:
                continue
            mask_count += 1
            (mask,) = timestep.masks
            ((action,),) = rollout.loop.actions
            if not mask[action]:
                raise CheckWarning(
                    f"it chose action {action} under the mask {mask.tolist()!s:.80}. On a task "
                    "with masks, choose an action whose entry is 1."
                )
    if not mask_count:
        raise SkipRule("the task has no masks")
    return f"it chose an allowed action under {format_count(mask_count, 'mask')}"


def request_values(rollout: Rollout) -> Floats:
    """Return the values of lane 0 at a fixed set of random observations."""
    count = _VALUE_OBSERVATION_COUNT
    space = rollout.task.observation_space
    sampler = RandomPolicy(range(count), Task(space, space))
    timestep = Timestep(np.full(count, FIRST, np.uint8), np.zeros(count), ())
    observations = sampler.step(np.arange(count, dtype=np.int32), timestep).actions
    return rollout.agent.values(0, observations)


def _request_values_if_supported(context: CheckContext, rollout: Rollout) -> Floats:
    if Capability.VALUES in context.describe_component().capabilities:
        return request_values(rollout)
    return np.empty(0)


def _take_metric_names(rollout: Rollout) -> list[str]:
    """Return the names of the metrics that lane 0 has logged since the last request."""
    metrics = rollout.agent.take_metrics(np.zeros(1, np.int32))
    return [name for name, (value,) in metrics.items() if not np.isnan(value)]


def _skip_if_diverged(rollout: Rollout) -> None:
    if rollout.count_diverged_lanes():
        raise SkipRule("it diverged")
