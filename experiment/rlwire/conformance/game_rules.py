"""The rules for games, whose players get random actions. Each docstring is user-facing."""

from collections import Counter

from rlwire.analysis.formatting import format_list
from rlwire.conformance.context import CheckContext, CheckWarning, SkipRule
from rlwire.conformance.repeatability_rules import verify_invalid_snapshot_is_rejected
from rlwire.conformance.rollouts import Rollout, describe_difference
from rlwire.glue.arrays import Batch, Ints
from rlwire.glue.errors import ProtocolError, format_count
from rlwire.glue.interfaces import Timestep
from rlwire.glue.loop.episodes import NEVER
from rlwire.glue.loop.games.match import MATCH_KEY
from rlwire.glue.task import MID
from rlwire.glue.turns import Turn

_REWARD_RELATIVE_TOLERANCE = 1e-6  # Allows for rounding to float32.
_TRUNCATED_LENGTHS = (1, 2, 3)


def check_turns(context: CheckContext) -> str:
    """Each turn is valid for its player, and each player that has acted gets a final turn."""
    turns = _record_turns(context)
    player_count = len({turn.player for turn in turns})
    return f"{format_count(len(turns), 'turn')} of {format_count(player_count, 'player')} are valid"


def check_players(context: CheckContext) -> str:
    """Rewards are within each player's range. Warns if a declared player never acts."""
    turns = _record_turns(context)
    for turn in turns:
        task = turn.task
        tolerance = _REWARD_RELATIVE_TOLERANCE * abs(turn.reward)
        if turn.reward and not (
            task.min_reward - tolerance <= turn.reward <= task.max_reward + tolerance
        ):
            raise ProtocolError(
                f"{context.name} gave {turn.player} the reward {turn.reward:g}, but that player's "
                f"task declares {task.min_reward:g} to {task.max_reward:g}. The range must hold "
                "the sum of the rewards between two of its turns."
            )
    action_counts = Counter(turn.player for turn in turns if turn.step_type == MID)
    if idle_players := [each for each in context.task.players or () if not action_counts[each]]:
        raise CheckWarning(f"{format_list(idle_players)} never had to act.")
    return format_list(
        [f"{player} acted {count:,} times" for player, count in action_counts.items()]
    )


def check_truncation(context: CheckContext) -> str:
    """If the client truncates an episode, each live player gets a final turn, and a reset works."""
    for length in _TRUNCATED_LENGTHS:
        with Rollout(context.setup, max_steps=length) as rollout:
            rollout.step(3 * (length + 1))
    return f"episodes can be truncated after {format_list(_TRUNCATED_LENGTHS)} steps"


def check_snapshots(context: CheckContext) -> str:
    """A game restored between episodes continues identically, and invalid bytes are rejected."""
    with context.open_rollout() as rollout:
        if not rollout.session.snapshots:
            raise SkipRule("it does not support snapshots")
        if not rollout.agent.snapshots:
            raise SkipRule("runs of a game that generates its players take no snapshots")
        rollout.step()
        rollout.finish_episode()
        if not (snapshot := rollout.session.snapshot(0)):
            raise SkipRule("it returned an empty snapshot")
        agent_snapshot = rollout.agent.snapshot(0)
        start = len(rollout.trajectories[0])
        rollout.step(context.compared_step_count)
        expected = rollout.trajectories[0][start:]
        context.verify_no_side_effects(rollout, "taking a snapshot")
    with context.open_rollout() as rollout:
        rollout.session.restore(0, snapshot)
        rollout.agent.restore(0, agent_snapshot)
        rollout.step(context.compared_step_count)
    if context.is_repeatable() and describe_difference(expected, rollout.trajectories[0]):
        raise ProtocolError(
            "after a snapshot was restored in a new session, the same actions gave other turns. A "
            "snapshot must contain the complete state, including the random number generators."
        )
    return verify_invalid_snapshot_is_rejected(context, snapshot)


def _record_turns(context: CheckContext) -> list[Turn]:
    """Play `context.step_count` steps, and return the turns without their observations."""
    turns: list[Turn] = []

    def record_step(lanes: Ints, actions: Batch, timestep: Timestep) -> bool:
        steps = timestep.info[0][MATCH_KEY].steps
        turns.extend(step.turn._replace(observation=(), info={}) for step in steps)
        return False

    with Rollout(context.setup, observer=record_step, max_steps=NEVER) as rollout:
        rollout.step(context.step_count)
    return turns
