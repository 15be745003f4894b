"""The settings of a plan that a game does not support."""

from rlwire.glue.errors import OptionError
from rlwire.glue.loop.plan import Plan
from rlwire.glue.task import Task


def check_game_plan(plan: Plan, task: Task) -> None:
    """Raise `OptionError` if `task` is a game, and `plan` has a setting that needs one agent."""
    if not task.is_game:
        return
    for flag, is_set in (
        ("--record", plan.record),
        ("--dataset", plan.dataset),
        ("--num-envs", plan.num_envs > 1),
    ):
        if is_set:
            raise OptionError(f"{flag} needs an environment with one agent, but this is a game.")
    if not task.players and (plan.save_agents or any(run.state for run in plan.runs)):
        raise OptionError(
            "--save-agents and --load need a game that declares its players, as in PettingZoo's "
            "possible_agents, but this one generates them as it runs."
        )
