"""Trains each run's agent on the plan's dataset, before its first step."""

from collections.abc import Iterator

import numpy as np

from rlwire.glue.interfaces import Description
from rlwire.glue.loop.checkpoints import CheckpointHook
from rlwire.glue.loop.episodes import EpisodeLoop
from rlwire.glue.loop.events import Event, Progress
from rlwire.glue.loop.hooks import get_lanes
from rlwire.glue.loop.logs import create_metric_events, merge_columns
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.validation.checks import check_transitions


def train_offline(pair: Pair, loop: EpisodeLoop, agent_description: Description) -> Iterator[Event]:
    """Call `learn_offline` for each lane, and yield heartbeats and the metrics of step 0.

    A lane that diverges is finished. One that was restored from a snapshot has already learned.
    """
    plan = pair.plan
    if plan.dataset is None:
        return
    dataset = plan.dataset
    check_transitions(dataset.transitions, dataset.task, "the dataset", "transitions")
    transitions = dataset.convert_transitions(pair.task)
    if pair.environment.has_normalization:
        pair.add_notice(
            "the environment normalizes by running statistics, which a dataset does not hold, so "
            "its values may have another scale. Record and learn without that wrapper."
        )
    lane_state = loop.lane_state
    trained_mask = np.array([not run.snapshot for run in plan.runs])
    lanes = get_lanes(trained_mask)
    for lane in lanes.tolist():
        if pair.agent.learn_offline(lane, transitions):
            lane_state["finished"][lane] = True
            lane_state["diverged"][lane] = True
        yield Progress(0)
    loop.update_active_lanes()
    if pair.agent.logs and len(lanes):
        columns = merge_columns(agent=pair.agent.take_metrics(lanes))
        yield from create_metric_events(
            columns, lane_state["run"][lanes], lane_state["steps"][lanes]
        )
    # With no online steps, the value errors of a prediction task are measured only here.
    if plan.evaluate_only and (checkpoints := CheckpointHook.create(pair, loop, agent_description)):
        due_mask = checkpoints.get_due_mask()
        if due_mask.any():
            yield from checkpoints.on_pause(due_mask)
