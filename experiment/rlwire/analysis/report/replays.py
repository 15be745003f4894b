"""Figures of trained agents: the value surface, the policy and a video of one episode.

A replay opens an agent and an environment, which this package never does itself. The caller of a
report supplies a `StartReplay` function for that.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from rlwire.analysis.formatting import format_number
from rlwire.analysis.plots.surfaces import ValueSurface, plot_value_surface
from rlwire.analysis.ranking.config_scores import Cohort, ConfigScore
from rlwire.analysis.ranking.sweep_selection import select_candidates
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.analysis.report.directory import ReportDirectory, SavedFigure
from rlwire.experiment.config.records import Config
from rlwire.experiment.storage.results import Results
from rlwire.glue.errors import OptionError, RlwireError, format_count, format_error

SAVE_AGENTS_HINT = "Save agents with --save-agents."
_MAX_AGENTS = 3


class RecordedRun(NamedTuple):
    """A finished run. A replay that retrains it must reproduce `steps` and `total_reward`."""

    results: Results
    config: Config
    run: int
    steps: int
    total_reward: float


class EpisodeVideo(NamedTuple):
    """One rendered episode. `is_greedy` is false if the agent could not be frozen."""

    gif: bytes
    steps: int
    total_reward: float
    outcome: str
    is_greedy: bool


class Replay(NamedTuple):
    """The output of a replay. A field is None if the agent or the task does not support it."""

    surface: ValueSurface | None = None
    video: EpisodeVideo | None = None


# Starts a replay, and returns a function that waits for it. Either call may raise RlwireError.
type StartReplay = Callable[[RecordedRun], Callable[[], Replay]]


class _PendingReplay(NamedTuple):
    cohort: Cohort
    run: int
    wait: Callable[[], Replay]


class GroupReplays:
    """Replays of a group's leading agents at their selected settings. The constructor starts them.

    Attributes:
        figures: The figures that `save_figures` has saved.
        errors: A message for each replay that failed.
    """

    def __init__(self, group: TaskGroup, start_replay: StartReplay) -> None:
        self.figures: list[SavedFigure] = []
        self.errors: list[str] = []
        self._is_trained = group.is_trained
        self._pending: list[_PendingReplay] = []
        for candidate in select_candidates(group)[:_MAX_AGENTS]:
            try:
                recorded = _select_median_run(candidate.score)
                wait = start_replay(recorded)
            except RlwireError as error:
                self._record_error(candidate.cohort, error)
            else:
                self._pending.append(_PendingReplay(candidate.cohort, recorded.run, wait))

    def save_figures(self, directory: ReportDirectory, prefix: str) -> None:
        """Wait for each replay, and save its figures under file names that start with `prefix`."""
        for cohort, run, wait in self._pending:
            try:
                surface, video = wait()
            except RlwireError as error:
                self._record_error(cohort, error)
                continue
            moment = "at the end of" if self._is_trained else "as evaluated in"
            subject = f"{cohort.label}, {moment} its median run, number {run}"
            if surface:
                grid = plot_value_surface(surface, cohort.label)
                name = f"values {cohort.agent_label}"
                caption = f"Values and policy of {subject}."
                self.figures.append(directory.save_figure(prefix, name, grid, caption))
            if video:
                name = f"episode {cohort.agent_label}"
                caption = (
                    f"{'A greedy' if video.is_greedy else 'An'} episode of {subject}: "
                    f"{format_count(video.steps, 'step')}, "
                    f"return {format_number(video.total_reward)}, {video.outcome}."
                )
                self.figures.append(directory.save_animation(prefix, name, video.gif, caption))

    def _record_error(self, cohort: Cohort, error: RlwireError) -> None:
        self.errors.append(f"No replay of {cohort.label}: {format_error(error)}")


def _select_median_run(score: ConfigScore) -> RecordedRun:
    cohort = score.cohort
    finished_indices = np.flatnonzero(~cohort.is_aborted)
    if not len(finished_indices):
        raise OptionError("every run diverged or failed.")
    order = np.argsort(score.values[finished_indices], kind="stable")
    median_index = finished_indices[order[len(order) // 2]]
    totals = cohort.aggregates.totals[cohort.run_indices[median_index]]
    return RecordedRun(
        results=cohort.results,
        config=cohort.config,
        run=int(cohort.run_numbers[median_index]),
        steps=int(totals["steps"]),
        total_reward=float(totals["reward"]),
    )
