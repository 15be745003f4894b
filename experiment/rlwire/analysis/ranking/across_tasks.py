"""Ranks the agents that ran on several tasks by their normalised scores."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from rlwire.analysis.formatting import format_list
from rlwire.analysis.inference.intervals import Estimate
from rlwire.analysis.inference.stratified_bootstrap import (
    AggregateScores,
    aggregate_scores,
    estimate_improvement_probability,
)
from rlwire.analysis.ranking.comparisons import MAX_PAIRWISE_AGENTS
from rlwire.analysis.ranking.config_scores import WORST_RANK_KEY, ConfigScore, RankKey
from rlwire.analysis.ranking.normalisation import compute_observed_scale, resolve_user_scales
from rlwire.analysis.ranking.sweep_selection import (
    Candidate,
    describe_grid_edges,
    select_candidates,
)
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.glue.arrays import Floats

_MAX_AGENTS = 20
_THRESHOLD_COUNT = 201


class _AgentSelection(NamedTuple):
    label: str
    is_single_setting: bool
    candidates: list[Candidate]


class AgentAcrossTasks(NamedTuple):
    """One row of the ranking across tasks.

    Attributes:
        label: The row's label.
        is_single_setting: Whether this is a swept agent's one best setting for all tasks.
        candidates: The configuration that represents the agent on each task.
        normalised_scores: The normalised score of each run, for each task.
        aggregate: The statistics of those scores.
    """

    label: str
    is_single_setting: bool
    candidates: list[Candidate]
    normalised_scores: list[Floats]
    aggregate: AggregateScores

    @property
    def agent_label(self) -> str:
        """The agent's label, without swept options."""
        return self.candidates[0].cohort.agent_label

    @property
    def is_swept(self) -> bool:
        """Whether its setting was selected from a sweep on any task."""
        return any(candidate.is_swept for candidate in self.candidates)

    @property
    def aborted_run_count(self) -> int:
        """The number of its runs that diverged or failed."""
        return sum(int(candidate.cohort.is_aborted.sum()) for candidate in self.candidates)


class Improvement(NamedTuple):
    """The probability that a run of `first` beats a run of `second` on a random task."""

    first: AgentAcrossTasks
    second: AgentAcrossTasks
    probability: Estimate


class AcrossTasks:
    """The results of the agents that ran on every task.

    Attributes:
        tasks: The groups that are aggregated.
        scales: The normalisation of each task.
        agents: The ranking, best first. It is empty unless it has two rows and two tasks.
        improvements: The probability of improvement for each pair of leading agents.
        thresholds: The normalised scores at which the performance profiles are evaluated.
        notes: Caveats about these results.
    """

    def __init__(self, groups: Sequence[TaskGroup]) -> None:
        self.notes: list[str] = []
        self.tasks = self._drop_other_versions(self._select_comparable_tasks(groups))
        user_scales = resolve_user_scales(self.tasks, groups[0].options.normalise)
        self.scales = [user_scales.get(task) or compute_observed_scale(task) for task in self.tasks]
        # A scale sets its task's weight, so selection needs scales that ignore the held-out runs.
        self._selection_scales = [
            user_scales.get(task) or compute_observed_scale(task, selection_runs_only=True)
            for task in self.tasks
        ]
        self.agents: list[AgentAcrossTasks] = []
        self.improvements: list[Improvement] = []
        self.thresholds = np.empty(0)
        selections = self._select_agents() if len(self.tasks) > 1 else []
        if len(selections) > 1:
            self._rank_agents(selections)
            self._estimate_improvements()
            self._add_agent_notes()

    def _select_comparable_tasks(self, groups: Sequence[TaskGroup]) -> list[TaskGroup]:
        """Return the groups that have scores and the same kind of training as the first one."""
        ended = [group for group in groups if not group.is_partial]
        scored = [group for group in ended if any(score.has_scores for score in group.ranking)]
        tasks = [
            group
            for group in scored
            if group.is_trained == scored[0].is_trained
            and group.is_pretrained == scored[0].is_pretrained
        ]
        if excluded := [group.name for group in ended if group not in tasks]:
            self.notes.append(
                "Excluded, because they have no scores or differ in --load or --evaluate-only: "
                f"{format_list(excluded)}."
            )
        return tasks

    def _drop_other_versions(self, tasks: list[TaskGroup]) -> list[TaskGroup]:
        """Keep one version of each task, the one with the most agents, so that it counts once."""
        versions_by_task = defaultdict(list)
        for task in tasks:
            environment = task.config.environment
            given_options = tuple(sorted(environment.given.items()))
            key = (task.environment_name, given_options, task.budget, task.config.budget.max_steps)
            versions_by_task[key].append(task)
        excluded = []
        for versions in versions_by_task.values():
            preferred = max(versions, key=lambda task: len(task.scores_by_agent))
            version = preferred.config.environment.version
            excluded += [task for task in versions if task.config.environment.version != version]
        if excluded:
            names = format_list([task.name for task in excluded])
            self.notes.append(f"Excluded, because another version of the task is used: {names}.")
        return [task for task in tasks if task not in excluded]

    def _select_agents(self) -> list[_AgentSelection]:
        """Return each agent's best setting for each task, and a swept agent's best for all."""
        candidates_by_agent: dict[str, list[Candidate]] = {
            label: [] for task in self.tasks for label in task.scores_by_agent
        }
        for task in self.tasks:
            for candidate in select_candidates(task):
                candidates_by_agent[candidate.cohort.agent_label].append(candidate)
        labels = []
        excluded = []
        for label, candidates in candidates_by_agent.items():
            if len(candidates) == len(self.tasks):
                labels.append(label)
            else:
                excluded.append(label)
        if excluded:
            self.notes.append(
                f"Excluded, because they did not run on every task: {format_list(excluded)}."
            )
        if len(labels) > _MAX_AGENTS:
            self.notes.append(f"These are the best {_MAX_AGENTS} of {len(labels):,} agents.")
            labels.sort(
                key=lambda label: self._compute_selection_key(
                    [candidate.score for candidate in candidates_by_agent[label]]
                )
            )

        selections = []
        for label in labels[:_MAX_AGENTS]:
            candidates = candidates_by_agent[label]
            if not any(candidate.is_swept for candidate in candidates):
                selections.append(_AgentSelection(label, False, candidates))
                continue
            selections.append(_AgentSelection(f"{label}, best per task", False, candidates))
            if setting := self._select_single_setting(label):
                selections.append(_AgentSelection(setting[0].cohort.label, True, setting))
        return selections

    def _select_single_setting(self, agent_label: str) -> list[Candidate]:
        """Return, for each task, the agent's one setting that is best over all tasks."""
        sweeps = [
            {score.cohort.label: score for score in task.scores_by_agent[agent_label]}
            for task in self.tasks
        ]
        settings = [
            [sweep[label] for sweep in sweeps]
            for label in sweeps[0]
            if all(label in sweep for sweep in sweeps)
        ]
        best_setting = min(settings, key=self._compute_selection_key, default=[])
        return [Candidate(score, is_swept=True) for score in best_setting]

    def _compute_selection_key(self, scores: list[ConfigScore]) -> RankKey:
        """Order a setting by its mean normalised score on the even runs of every task."""
        total_score = 0.0
        aborted_fraction = 0.0
        for scale, score in zip(self._selection_scales, scores, strict=True):
            run_mask = score.cohort.is_selection_run
            if not run_mask.any():
                return WORST_RANK_KEY
            total_score += scale.normalize(score)[run_mask].mean()
            aborted_fraction += score.cohort.is_aborted[run_mask].mean() / len(scores)
        return RankKey(-total_score, aborted_fraction)

    def _rank_agents(self, selections: list[_AgentSelection]) -> None:
        all_scores = [
            [
                scale.normalize(candidate.score)[candidate.run_mask]
                for scale, candidate in zip(self.scales, selection.candidates, strict=True)
            ]
            for selection in selections
        ]
        pooled = np.concatenate([np.concatenate(scores) for scores in all_scores])
        self.thresholds = np.linspace(min(pooled.min(), 0), max(pooled.max(), 1), _THRESHOLD_COUNT)
        for selection, scores in zip(selections, all_scores, strict=True):
            cluster_keys = _get_cluster_keys(selection.candidates)
            aggregate = aggregate_scores(scores, self.thresholds, cluster_keys)
            self.agents.append(AgentAcrossTasks(*selection, scores, aggregate))
        self.agents.sort(
            key=lambda agent: (-round(agent.aggregate.iqm.mean, 11), agent.aborted_run_count)
        )

    def _estimate_improvements(self) -> None:
        agents = [agent for agent in self.agents if not agent.is_single_setting]
        for first, second in itertools.combinations(agents[:MAX_PAIRWISE_AGENTS], 2):
            probability = estimate_improvement_probability(
                first.normalised_scores,
                second.normalised_scores,
                _get_cluster_keys(first.candidates),
                _get_cluster_keys(second.candidates),
            )
            self.improvements.append(Improvement(first, second, probability))

    def _add_agent_notes(self) -> None:
        unfinished = []
        at_grid_edge = []
        for agent in self.agents:
            cohorts = [candidate.cohort for candidate in agent.candidates]
            if any(cohort.has_missing_runs for cohort in cohorts):
                unfinished.append(agent.label)
            if any(map(describe_grid_edges, self.tasks, cohorts, strict=True)):
                at_grid_edge.append(f'"{agent.label}"')
        if unfinished:
            self.notes.append(f"Runs are missing, which may bias these: {format_list(unfinished)}.")
        if at_grid_edge:
            self.notes.append(
                "A selected value is at the edge of the grid, so a wider grid may improve these: "
                f"{format_list(at_grid_edge)}."
            )
        if any(agent.aborted_run_count for agent in self.agents):
            self.notes.append(
                "A run that diverged or failed takes the worst value on its task, normalised to at "
                "most 0. The IQM discards the worst quarter of the runs, so also compare the means."
            )


def _get_cluster_keys(candidates: list[Candidate]) -> list[Hashable]:
    """Return keys that are equal for one environment with the same seeds, whatever its options."""
    keys: list[Hashable] = []
    for candidate in candidates:
        environment = candidate.cohort.config.environment
        seeds = candidate.cohort.seeds[candidate.run_mask]
        keys.append((environment.name or environment.spec, seeds.tobytes()))
    return keys
