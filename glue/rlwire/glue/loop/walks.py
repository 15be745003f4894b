"""The random walks that an agent requests before its first step."""

import weakref
from collections.abc import Generator, Hashable
from typing import NamedTuple

from rlwire.glue import limits
from rlwire.glue.errors import LimitError, ProtocolError
from rlwire.glue.interfaces import EnvironmentFactory
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.events import Progress
from rlwire.glue.loop.plan import Budget, PlannedRun
from rlwire.glue.loop.random_policy import RandomPolicy
from rlwire.glue.loop.recording import RecordingHook, merge_transitions
from rlwire.glue.options import OptionTexts
from rlwire.glue.task import Task, Transitions, Walks
from rlwire.glue.validation.sessions import open_environment

# Walks do not depend on the experiment's seed. A basis is therefore a function of the task alone,
# and a saved agent gets the same basis in any later experiment.
_WALK_SEED = 2**60
_MAX_LANES_PER_SESSION = 1_024
_SECONDS_PER_HEARTBEAT = 0.2
_MESSAGE_OVERHEAD_BYTES = 1_024


class _CacheEntry(NamedTuple):
    key: Hashable
    transitions: Transitions


# The latest walks of each factory, because all sessions of a configuration request the same ones.
_cache: weakref.WeakKeyDictionary[EnvironmentFactory, _CacheEntry] = weakref.WeakKeyDictionary()


def take_walks(
    factory: EnvironmentFactory, options: OptionTexts, task: Task, walks: Walks, dynamics_seed: int
) -> Generator[Progress, None, Transitions]:
    """Sample `walks`, yield heartbeats meanwhile, and return the transitions as read-only arrays.

    The result does not depend on the number of lanes per session.
    """
    _check_request(task, walks)
    description = factory.describe()
    dynamics_seed = dynamics_seed if task.own_dynamics else 0
    key = (description.instance_id, frozenset(options.items()), walks, dynamics_seed)
    if (cached := _cache.get(factory)) and cached.key == key:
        return cached.transitions

    budget = Budget(episodes=1, max_steps=walks.steps)
    lane_count = min(description.max_lanes, _MAX_LANES_PER_SESSION)
    chunks = []
    for start in range(0, walks.count, lane_count):
        indices = range(start, min(start + lane_count, walks.count))
        runs = [PlannedRun.from_seed(_WALK_SEED, index) for index in indices]
        seeds = [run.environment_seed for run in runs]
        with open_environment(
            factory, options, seeds, [dynamics_seed] * len(runs), walks.exploring_starts
        ) as environment:
            policy = RandomPolicy([run.agent_seed for run in runs], task, walks.hold)
            loop = EpisodeLoop(policy, environment, indices, budget)
            recording = RecordingHook(task, loop)
            while len(loop.lanes):
                loop.advance(_SECONDS_PER_HEARTBEAT)
                chunks += recording.take_events()
                yield Progress(0)
    transitions = merge_transitions(chunks)
    transitions.set_read_only()
    _cache[factory] = _CacheEntry(key, transitions)
    return transitions


def _check_request(task: Task, walks: Walks) -> None:
    step_count = walks.count * walks.steps
    if step_count < 1:
        raise ProtocolError(
            f"the agent asked for {walks.count} walks of {walks.steps} steps, "
            "expected at least 1 walk of at least 1 step."
        )
    if walks.exploring_starts and not task.exploring_starts:
        raise ProtocolError("the agent asked for exploring starts, which this task does not offer.")
    max_bytes = limits.MAX_MESSAGE_BYTES - _MESSAGE_OVERHEAD_BYTES
    max_step_count = min(limits.MAX_WALK_STEPS, max_bytes // task.transition_bytes)
    if step_count > max_step_count:
        raise LimitError(
            f"the agent asked for {step_count:,} steps of walks, but on this task the limit is "
            f"{max_step_count:,}."
        )
