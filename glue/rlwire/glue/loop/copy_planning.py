"""What `Plan.num_envs` requires, and the lanes and sessions that a run's copies take.

Each copy is a lane of both sessions. Lane 0 also stands for the run, so hooks name only that lane.
"""

from collections.abc import Sequence
from dataclasses import replace

from rlwire.glue import limits
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Capability, Description
from rlwire.glue.loop.plan import Plan, PlannedRun


def list_lane_runs(plan: Plan) -> Sequence[PlannedRun]:
    """Return the run of each lane. As in Gymnasium, copy i adds i to the environment seed."""
    if plan.num_envs == 1:
        return plan.runs
    return [
        replace(run, environment_seed=(run.environment_seed + index) % (limits.MAX_SEED + 1))
        for run in plan.runs
        for index in range(plan.num_envs)
    ]


def count_copy_sessions(copy_count: int, environment: Description) -> int:
    """Return the number of sessions for one run. Slow copies each get one, and step in parallel."""
    is_batched = not environment.isolated and copy_count <= environment.max_lanes
    return 1 if is_batched else copy_count


def check_copies(plan: Plan, agent: Description, environment: Description) -> None:
    """Raise `OptionError` unless `plan` and both components allow `plan.num_envs` copies."""
    if plan.num_envs == 1:
        return
    flag = f"--num-envs {plan.num_envs}"
    if Capability.VECTOR not in agent.capabilities:
        raise OptionError(
            f"{flag} needs an sb3: agent, or a training script that takes envs, but the agent is "
            f"{agent.name or 'another kind'}. For independent runs in parallel, use --runs."
        )
    if plan.num_envs > limits.MAX_COPIES:
        raise OptionError(f"{flag} is above the limit of {limits.MAX_COPIES:,}.")
    if len(plan.runs) > 1:
        raise OptionError(f"{flag} needs one run in a session, not {len(plan.runs)}. Omit --lanes.")
    if plan.record:
        raise OptionError(f"--record stores one episode at a time, so it cannot take {flag}.")
    check_step_budget(plan.budget.steps, plan.num_envs)
    session_count = count_copy_sessions(plan.num_envs, environment) + bool(plan.evaluation_episodes)
    if session_count > environment.max_sessions:
        purpose = ", including one for evaluation" if plan.evaluation_episodes else ""
        raise OptionError(
            f"{flag} needs {session_count} sessions of the environment{purpose}, but it allows "
            f"{environment.max_sessions}."
        )


def check_step_budget(steps: int, copy_count: int) -> None:
    """Raise `OptionError` unless all `copy_count` copies can take an equal share of `steps`."""
    if remainder := steps % copy_count:
        raise OptionError(
            f"the budget of {steps:,} steps is not a multiple of --num-envs {copy_count}. "
            f"Pass --steps {steps - remainder + copy_count}."
        )
