"""Executes a plan and yields its events, in a worker or in a server."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import Any

import numpy as np

from rlwire.glue.arrays import Array
from rlwire.glue.errors import format_sentence
from rlwire.glue.interfaces import AgentFactory, Description, EnvironmentFactory
from rlwire.glue.loop.checkpoints import CheckpointHook
from rlwire.glue.loop.continuation import abandon_episodes
from rlwire.glue.loop.copy_planning import check_copies
from rlwire.glue.loop.episodes import NEVER, SECONDS_PER_REPORT, EpisodeLoop
from rlwire.glue.loop.evaluation import EvaluationHook
from rlwire.glue.loop.evaluation_environments import create_evaluation_environment
from rlwire.glue.loop.events import Episodes, EvaluationRule, Event, Opened, Progress, RunsEnded
from rlwire.glue.loop.hooks import Hook
from rlwire.glue.loop.logs import CleanupMetricsHook, LongEpisodeHook, MetricsHook
from rlwire.glue.loop.offline import train_offline
from rlwire.glue.loop.pairing import Pair
from rlwire.glue.loop.plan import Plan
from rlwire.glue.loop.reconnection import EpisodesLostError
from rlwire.glue.loop.recording import RecordingHook, check_recordable
from rlwire.glue.loop.saved_states import SavedStateHook
from rlwire.glue.loop.snapshot_schedule import SnapshotHook
from rlwire.glue.loop.vector import VectorLoop


def execute(
    plan: Plan, agents: AgentFactory, environments: EnvironmentFactory, memory: Any = None
) -> Generator[Event]:
    """Execute the runs of `plan`, and yield their events.

    Args:
        plan: The runs, with their budget and options.
        agents: The factory of the agent session.
        environments: The factory of the environment sessions.
        memory: A buffer in which to store `EpisodeLoop.lane_state`, for other processes to read.

    Raises:
        OptionError: Before `Opened`, if a run cannot resume exactly from its snapshot.
    """
    # A server that handles one call at a time cannot describe itself during a session.
    agent_description = agents.describe()
    environment_description = environments.describe()
    check_copies(plan, agent_description, environment_description)
    with ExitStack() as sessions:
        pair = Pair(plan, agents, environments, sessions, may_reconnect=True)
        yield from pair.prepare()
        if not pair.agent.transport:  # A factory function's capabilities are known after `open`.
            agent_description = agents.describe()
        execution = _Execution(pair, agent_description, environment_description, memory)
        yield from pair.complete_events(execution.run())
        pair.close_with_notice(sessions.close)
        yield from pair.take_notices()


class _Execution:
    """Advances the loop until every lane is paused, calls the hooks that are due, and repeats."""

    def __init__(
        self,
        pair: Pair,
        agent_description: Description,
        environment_description: Description,
        memory: Any,
    ) -> None:
        plan = pair.plan
        if plan.record:
            check_recordable(pair.task)
        self._pair = pair
        self._agent_description = agent_description
        self._loop = loop = _create_loop(pair, memory)
        self._evaluation_rule: EvaluationRule = ""
        training_hooks = _create_training_hooks(pair, loop, agent_description)
        # The agent is saved before its final evaluation, and cleaned up after it.
        final_hooks: list[Hook] = []
        if plan.save_agents:
            final_hooks.append(SavedStateHook(pair, loop))
        if plan.evaluation_episodes:
            source = create_evaluation_environment(pair, loop, environment_description)
            self._evaluation_rule = source.rule
            final_hooks += [source, EvaluationHook(pair, loop, source, agent_description)]
        if pair.agent.logs_on_finish:
            final_hooks.append(CleanupMetricsHook(pair, loop))
        self._snapshots = SnapshotHook(pair, loop, [*training_hooks, *final_hooks])
        self._hooks: Sequence[Hook] = [*training_hooks, self._snapshots, *final_hooks]
        self._ended_mask = np.zeros(len(plan.runs), bool)
        self._reported_step_count = self._count_steps()

    def run(self) -> Iterator[Event]:
        """Yield the events of all runs, beginning with `Opened`."""
        return self._snapshots.order_events(self._generate_events())

    def _generate_events(self) -> Iterator[Event]:
        pair = self._pair
        transports = {pair.agent.transport, pair.environment.transport} - {""}
        yield Opened(
            dict(pair.agent.options),  # Plain dicts, so that the event can be pickled.
            dict(pair.environment.options),
            pair.task,
            pair.sampling_steps,
            bool(self._snapshots.support),
            "+".join(sorted(transports)),
            self._evaluation_rule,
        )
        yield from train_offline(pair, self._loop, self._agent_description)
        if not pair.plan.evaluate_only:
            yield from self._train()
        yield from self._end_runs(~self._ended_mask)

    def _train(self) -> Iterator[Event]:
        finished_mask = self._loop.lane_state["finished"]
        initial_step_count = self._reported_step_count
        ends_runs_early = not any(hook.defers_run_end for hook in self._hooks)
        while True:
            yield from self._pair.take_notices()
            self._set_pauses()
            if len(self._loop.lanes):
                # The first step is reported immediately, to show that training has started.
                has_stepped = self._reported_step_count > initial_step_count
                yield from self._advance(SECONDS_PER_REPORT if has_stepped else 0.0)
                if ends_runs_early and finished_mask.any():
                    ending_mask = finished_mask & ~self._ended_mask
                    for _, due_mask in self._find_due_hooks():
                        ending_mask &= ~due_mask
                    yield from self._end_runs(ending_mask)
            elif due := next(self._find_due_hooks(), None):
                hook, due_mask = due
                yield from hook.on_pause(due_mask)
            elif finished_mask.all():
                return

    def _set_pauses(self) -> None:
        pauses = [pause for hook in self._hooks if (pause := hook.get_pause())]
        self._loop.pause_at(
            step=reduce(np.minimum, [pause.step for pause in pauses] or [NEVER]),
            episode=reduce(np.minimum, [pause.episode for pause in pauses] or [NEVER]),
        )

    def _find_due_hooks(self) -> Iterator[tuple[Hook, Array]]:
        for hook in self._hooks:
            if (due_mask := hook.get_due_mask()) is not None:
                due_mask = due_mask & ~self._ended_mask
                if due_mask.any():
                    yield hook, due_mask

    def _advance(self, seconds: float) -> Iterator[Event]:
        try:
            self._loop.advance(seconds)
        except EpisodesLostError as error:
            yield from self._take_buffered_events()
            yield from abandon_episodes(self._loop)
            if error.is_disconnection:
                yield from self._snapshots.take_snapshots_now()
                self._pair.add_notice(
                    f"{format_sentence(error)} The agent is kept, and continues with a new "
                    "episode once the environment has reconnected."
                )
        except Exception:  # The rows so far show in which episode the run failed.
            yield from self._take_buffered_events()
            raise
        yield from self._take_buffered_events()
        for hook in self._hooks:
            yield from hook.on_advance()

    def _take_buffered_events(self) -> Iterator[Event]:
        if len(rows := self._loop.take_rows()):
            yield Episodes(rows)
        for hook in self._hooks:
            yield from hook.take_events()
        new_step_count = self._count_steps() - self._reported_step_count
        self._reported_step_count += new_step_count
        yield Progress(new_step_count)

    def _count_steps(self) -> int:
        return int(self._loop.lane_state["steps"].sum())

    def _end_runs(self, ending_mask: Array) -> Iterator[Event]:
        if not ending_mask.any():
            return
        self._ended_mask |= ending_mask
        for hook in self._hooks:
            yield from hook.on_run_end(ending_mask)
        yield from self._pair.take_notices()
        ending = self._loop.lane_state[ending_mask]
        yield RunsEnded(ending["run"].tolist(), ending["diverged"].tolist())


def _create_loop(pair: Pair, memory: Any) -> EpisodeLoop:
    if pair.plan.num_envs > 1:
        return VectorLoop(pair, memory)
    return EpisodeLoop(pair.agent, pair.environment, pair.run_indices, pair.budget, memory=memory)


def _create_training_hooks(
    pair: Pair, loop: EpisodeLoop, agent_description: Description
) -> list[Hook]:
    if pair.plan.evaluate_only:
        return []
    hooks: list[Hook] = []
    if pair.plan.record:
        hooks.append(RecordingHook(pair.task, loop))
    if checkpoints := CheckpointHook.create(pair, loop, agent_description):
        hooks.append(checkpoints)
    if pair.agent.logs or pair.environment.has_info:
        hooks.append(MetricsHook(pair, loop))
    if not (pair.budget.max_steps or pair.budget.steps):
        hooks.append(LongEpisodeHook(pair, loop))
    return hooks
