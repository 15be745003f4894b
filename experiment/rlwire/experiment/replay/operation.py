"""The operation behind a replay: it opens both components, and retrains the agent if needed."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from time import monotonic
from typing import TYPE_CHECKING

from rlwire.analysis.plots.surfaces import compute_value_surface, is_two_dimensional
from rlwire.analysis.report.replays import SAVE_AGENTS_HINT, Replay
from rlwire.experiment.connections.links import Connections
from rlwire.experiment.metadata import ComponentChangedError, merge_descriptions
from rlwire.experiment.replay.video import record_video
from rlwire.experiment.work_item import (
    ConnectedEvent,
    ResultEvent,
    WorkEvent,
    WorkItem,
    connect_components,
)
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Capability
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.pairing import Pair, open_pair

if TYPE_CHECKING:
    from rlwire.experiment.config.records import Config

# Limits on repeating a run whose agent was not saved.
_MAX_RETRAINING_STEPS = 300_000
_MAX_RETRAINING_SECONDS = 10.0


def replay_run(
    config: Config, steps: int, total_reward: float, connections: Connections, item: WorkItem
) -> Iterator[WorkEvent]:
    """Yield a `ResultEvent` with the `Replay` of the item's one run.

    Args:
        config: The run's stored configuration.
        steps: The training steps to repeat, or 0 if the agent was saved.
        total_reward: The reward that those steps must sum to.
        connections: The executor's connections.
        item: The run and its components.
    """
    link = yield from connect_components(connections, item)
    try:
        connected = ConnectedEvent(link.kind, *link.descriptions)
        merge_descriptions(config.to_input(), config.to_metadata(), connected)
    except ComponentChangedError as error:
        raise OptionError(f"{error.label} has changed since these runs.") from None
    with ExitStack() as sessions:
        pair = open_pair(item.plan, link.agent.factory, link.environment.factory, sessions)
        can_render = Capability.FRAME in link.environment.factory.describe().capabilities
        has_values = Capability.VALUES in link.agent.factory.describe().capabilities
        if not (can_render or (has_values and is_two_dimensional(pair.task))):
            yield ResultEvent(Replay())
            return
        if steps:
            if not config.to_metadata().is_repeatable:
                raise OptionError(f"its runs cannot be repeated. {SAVE_AGENTS_HINT}")
            _retrain_agent(pair, steps, total_reward)
        pair.environment.close()  # A simulator may hold only one session.
        environment = pair.open_environment(for_evaluation=True)
        surface = compute_value_surface(pair.agent, environment.task)
        max_steps = item.plan.budget.max_steps
        video = record_video(pair.agent, environment, max_steps) if can_render else None
        yield ResultEvent(Replay(surface, video))


def _retrain_agent(pair: Pair, expected_steps: int, expected_reward: float) -> None:
    if expected_steps > _MAX_RETRAINING_STEPS:
        raise OptionError(f"its runs are too long to repeat for a figure. {SAVE_AGENTS_HINT}")
    loop = EpisodeLoop(pair.agent, pair.environment, [pair.plan.runs[0].index], pair.budget)
    loop.advance(0)  # The first step may compile kernels.
    deadline = monotonic() + _MAX_RETRAINING_SECONDS
    while len(loop.lanes):
        if monotonic() > deadline:
            raise OptionError(f"its runs are too slow to repeat for a figure. {SAVE_AGENTS_HINT}")
        loop.take_rows()
        loop.advance(0.1)
    steps, total_reward = loop.lane_state[0][["steps", "total_reward"]].item()
    if steps != expected_steps or not math.isclose(total_reward, expected_reward, abs_tol=1e-6):
        raise OptionError(f"its run gave other results on this machine. {SAVE_AGENTS_HINT}")
