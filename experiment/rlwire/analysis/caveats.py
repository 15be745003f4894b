"""Notes on what may bias or qualify the scores. The summary and the report both show them."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from rlwire.agents.registry import EXPLORING_AGENTS
from rlwire.analysis.aggregation.results_aggregates import ResultsAggregates
from rlwire.analysis.formatting import format_list, format_number, truncate_middle
from rlwire.analysis.inference.intervals import MIN_RELIABLE_RUNS
from rlwire.analysis.measure_names import EPISODE_MEASURES, STEP_WEIGHTED_COLUMNS, get_window_length
from rlwire.analysis.ranking.config_scores import Cohort
from rlwire.analysis.ranking.sweep_selection import describe_grid_edges
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.experiment.config.records import Config
from rlwire.experiment.config.sources import split_config_index
from rlwire.glue.arrays import Array
from rlwire.glue.errors import format_count
from rlwire.glue.loop.events import INCOMPLETE_SNAPSHOT_METRIC

_MAX_SIMILAR_NOTES = 10
_MAX_CAUSE_LENGTH = 300
# Up to this results format, the episodes after `--load` had the seeds of the agents' training.
_LAST_FORMAT_WITH_REUSED_SEEDS = 2


def list_group_caveats(group: TaskGroup) -> list[str]:
    """Return the notes on one group's scores."""
    if group.is_partial:
        return ["These runs are unfinished. Each is scored on its rows so far, and none is ranked."]
    notes = (
        _describe_imputed_runs(group) + _describe_loaded_agents(group) + _describe_datasets(group)
    )
    notes += _describe_exploring_agents(group)
    if group.unmeasured_cohorts:
        labels = format_list([cohort.label for cohort in group.unmeasured_cohorts])
        title = group.get_measure_title(group.measure)
        notes.append(f"Not ranked, because they recorded no {title}: {labels}.")
    notes += _limit_notes(_describe_unfinished_episodes(group), "with unfinished episodes")
    notes += _limit_notes(_describe_abandoned_episodes(group), "with abandoned episodes")
    sampling_notes = [
        f"{cohort.label}: {format_count(step_count, 'sampling step')} before learning, "
        "not counted in the budget."
        for cohort in group.cohorts
        if group.is_trained and (step_count := cohort.config.sampling_steps)
    ]
    return notes + _limit_notes(sampling_notes, "with sampling steps")


def _describe_exploring_agents(group: TaskGroup) -> list[str]:
    names = EXPLORING_AGENTS.intersection(cohort.config.agent.name for cohort in group.cohorts)
    if not names or all(cohort.has_measure("evaluation") for cohort in group.cohorts):
        return []
    if group.measure == "value_error":
        return []
    return [
        f"Half of the training of {format_list(sorted(names))} is exploration, so only an "
        "evaluation of every agent scores its policy. Add --evaluate 10."
    ]


def describe_step_weighting(groups: Iterable[TaskGroup]) -> list[str]:
    """Return a definition of step weighting, if any group is ranked by such a measure."""
    if not any(group.measure in STEP_WEIGHTED_COLUMNS for group in groups):
        return []
    return [
        "Return is the mean over episodes. A step-weighted mean counts an episode once per step."
    ]


def describe_few_runs(groups: Iterable[TaskGroup]) -> list[str]:
    """Return a warning if any configuration has too few runs for a reliable interval."""
    cohorts = [cohort for group in groups if not group.is_partial for cohort in group.cohorts]
    smallest = min(cohorts, key=lambda cohort: cohort.run_count, default=None)
    if smallest is None or smallest.run_count >= MIN_RELIABLE_RUNS:
        return []
    advice = "Use --runs 30."
    if smallest.load:  # Each run needs a saved agent of its own.
        advice = "Save and load agents with --runs 30."
    if smallest.run_count == 1:
        return [f"One run gives no interval. {advice}"]
    return [f"{smallest.run_count} runs are too few for reliable intervals. {advice}"]


def describe_grid_edge_selection(group: TaskGroup, selected: Cohort) -> list[str]:
    """Return a warning if the `selected` setting has an option at the edge of its sweep's grid."""
    if not (edges := describe_grid_edges(group, selected)):
        return []
    options = format_list(list(edges.values()))
    return [f"At the edge of the grid: {options}. A better value may lie outside it."]


def list_results_caveats(aggregates: ResultsAggregates) -> list[str]:
    """Return the notes on a whole results directory."""
    results = aggregates.results
    expected_count = results.manifest.settings.runs
    ended_configs = results.runs["config"][~aggregates.index.is_partial]
    ended_counts = np.bincount(ended_configs, minlength=len(results.configs)).tolist()
    notes = []
    for config, ended_count in zip(results.configs, ended_counts, strict=True):
        if ended_count < expected_count:
            note = f"{config.label}: {ended_count:,} of {format_count(expected_count, 'run')} done."
            notes.append(f"{note} It failed: {config.error}" if config.error else note)
    notes = _limit_notes(notes, "with unfinished runs")
    if any(0 < ended_count < expected_count for ended_count in ended_counts):
        notes.append(
            "Short runs end first, so an unfinished configuration's mean is biased, and none of "
            "its comparisons is significant."
        )
    return notes + _describe_execution(aggregates, results.configs)


def describe_cohort_execution(cohorts: Iterable[Cohort]) -> list[str]:
    """Return the notes on how `cohorts` were run, which may come from several directories."""
    configs_by_aggregates: dict[ResultsAggregates, dict[int, Config]] = defaultdict(dict)
    for cohort in cohorts:
        configs_by_aggregates[cohort.aggregates][cohort.config.config] = cohort.config
    notes = []
    for aggregates, configs in configs_by_aggregates.items():
        notes += _describe_execution(aggregates, list(configs.values()))
    return list(dict.fromkeys(notes))


def _describe_execution(aggregates: ResultsAggregates, configs: Sequence[Config]) -> list[str]:
    """Return the notes on how `configs`, which belong to `aggregates`, were run."""
    manifest = aggregates.results.manifest
    notes = []
    unrepeatable = [
        component.label
        for config in configs
        for component in (config.agent, config.environment)
        if not component.repeatable
    ]
    if unrepeatable:
        labels = format_list(list(dict.fromkeys(unrepeatable)))
        notes.append(f"Not repeatable: {labels}. The same seed may give different rows.")

    shared = [config.environment.label for config in configs if config.evaluation == "shared"]
    if shared and not manifest.settings.evaluate_only:
        labels = format_list(list(dict.fromkeys(shared)))
        notes.append(
            f"Evaluation shared the training environment: {labels}. Evaluation and training "
            "episodes may have affected each other."
        )
    notes += _describe_incomplete_snapshots(aggregates, configs)
    if unisolated := [config.label for config in configs if not config.isolated]:
        notes.append(
            f"Runs were not isolated: {format_list(unisolated)}. They shared one process, so "
            "state may have leaked from one run into another."
        )
    changes = dict.fromkeys(change for config in configs for change in config.accepted_changes)
    if changes:
        labels = format_list([config.label for config in configs if config.accepted_changes])
        notes.append(
            f"Changed code was accepted on resume: {labels}. Rows from before and after the "
            "change are mixed."
        )
        notes += [f"Accepted change: {change}" for change in list(changes)[:_MAX_SIMILAR_NOTES]]
        if (omitted_count := len(changes) - _MAX_SIMILAR_NOTES) > 0:
            notes.append(f"And {format_count(omitted_count, 'more change')}, in experiment.json.")

    if manifest.settings.load and manifest.first_format <= _LAST_FORMAT_WITH_REUSED_SEEDS:
        release = manifest.versions.get("rlwire")
        notes.append(
            f"rlwire {release} reused the training seeds after --load, so these scores may be too "
            "high. Run the experiment again."
        )
    return notes


def _describe_incomplete_snapshots(
    aggregates: ResultsAggregates, configs: Sequence[Config]
) -> list[str]:
    accumulator = aggregates.accumulators.get(INCOMPLETE_SNAPSHOT_METRIC)
    run_configs = aggregates.results.runs["config"]
    labels = [
        config.label
        for config in configs
        if accumulator and accumulator.has_values(np.flatnonzero(run_configs == config.config))
    ]
    if not labels:
        return []
    return [
        f"Evaluation used an incomplete copy of the training environment: {format_list(labels)}. "
        "Implement get_snapshot and set_snapshot to copy all of its state."
    ]


def _describe_loaded_agents(group: TaskGroup) -> list[str]:
    if group.is_pretrained:
        return [
            f"Training continued from the agents in {group.settings.load}, so these are ranked "
            "separately."
        ]
    if group.is_trained:
        return _describe_sources(
            {cohort.agent_label: cohort.load for cohort in group.cohorts},
            "{} started from the agents in {}, whose training is not counted in the budget.",
        )
    notes = []
    sources = [
        split_config_index(cohort.load)[0]
        for cohort in group.cohorts
        if cohort.load and not cohort.dataset
    ]
    if sources := list(dict.fromkeys(sources)):
        notes.append(f"Evaluated with no further training: the agents in {format_list(sources)}.")
    if len(sources) > 1:
        notes.append("Their training budgets and environments may differ.")
    if untrained := [each.label for each in group.cohorts if not (each.load or each.dataset)]:
        notes.append(f"Evaluated with no training and no --load: {format_list(untrained)}.")
    return notes


def _describe_datasets(group: TaskGroup) -> list[str]:
    suffix = ", which is not counted in the budget." if group.is_trained else "."
    return _describe_sources(
        {cohort.agent_label: cohort.dataset for cohort in group.cohorts},
        "{} learned from the dataset {}" + suffix,
    )


def _describe_sources(source_by_agent: dict[str, str | None], template: str) -> list[str]:
    """Return a note for each source. `template` takes the agents' labels, and the source."""
    agents_by_source = defaultdict(list)
    for agent, source in source_by_agent.items():
        if source:
            agents_by_source[source].append(agent)
    return [
        template.format(format_list(agents), source) for source, agents in agents_by_source.items()
    ]


def _describe_imputed_runs(group: TaskGroup) -> list[str]:
    diverged_notes = []
    failed_notes: list[str] = []
    unscored_notes = []
    for score in group.ranking:
        cohort = score.cohort
        if cohort.is_diverged.any():
            diverged_notes.append(_describe_runs(cohort, cohort.is_diverged, "diverged"))
        if cohort.is_failed.any():
            note = _describe_runs(cohort, cohort.is_failed, "failed")
            if len(failed_notes) < _MAX_SIMILAR_NOTES:  # Finding a cause reads files.
                note += f" {_describe_first_failure(cohort)}"
            failed_notes.append(note)
        if (is_unscored := score.is_imputed & ~cohort.is_aborted).any():
            unscored_notes.append(_describe_runs(cohort, is_unscored, "had no finite score"))
    notes = [
        *_limit_notes(diverged_notes, "with diverged runs"),
        *_limit_notes(failed_notes, "with failed runs"),
        *_limit_notes(unscored_notes, "with unscored runs"),
    ]
    if notes and not math.isnan(worst_value := group.find_worst_value(group.measure)):
        title = group.get_measure_title(STEP_WEIGHTED_COLUMNS.get(group.measure, group.measure))
        notes.append(
            f"Each such run is scored with the worst {title} observed on this task, "
            f"{format_number(worst_value)}."
        )
    return notes


def _describe_runs(cohort: Cohort, run_mask: Array, predicate: str) -> str:
    """Return text such as "sarsa: 2 of 30 runs diverged: runs 4, 7."."""
    run_numbers = cohort.run_numbers[run_mask].tolist()
    fraction = f"{len(run_numbers):,} of {format_count(cohort.run_count, 'run')}"
    noun = "run" if len(run_numbers) == 1 else "runs"
    return f"{cohort.label}: {fraction} {predicate}: {noun} {format_list(run_numbers)}."


def _describe_first_failure(cohort: Cohort) -> str:
    failures = cohort.results.failures
    failure = next(failure for failure in failures if failure.config == cohort.config.config)
    location = f"Run {failure.run}"
    if failure.episode is not None:
        location += f", in episode {failure.episode:,}"
    return f"{location}: {truncate_middle(failure.cause, _MAX_CAUSE_LENGTH)}"


def _describe_unfinished_episodes(group: TaskGroup) -> list[str]:
    """Return a note for each cohort that has partial returns in over a fifth of its steps."""
    if group.budget.unit != "step" or group.measure not in EPISODE_MEASURES:
        return []
    notes = []
    for cohort in group.cohorts:
        step_count = cohort.aggregates.totals["unfinished_steps"][cohort.run_indices].mean()
        if step_count > get_window_length(group.budget.size):
            notes.append(
                f"{cohort.label}: {step_count / group.budget.size:.0%} of the steps are in "
                "unfinished episodes, which are scored with their return at the end of the budget."
            )
    return notes


def _describe_abandoned_episodes(group: TaskGroup) -> list[str]:
    notes = []
    for cohort in group.cohorts:
        if count := int(cohort.aggregates.totals["abandoned_episodes"][cohort.run_indices].sum()):
            notes.append(
                f"{cohort.label}: {format_count(count, 'episode')} abandoned after a disconnection "
                "or an interruption. The agent was kept, and no such return is scored."
            )
    return notes


def _limit_notes(notes: list[str], description: str) -> list[str]:
    """Keep the first few notes, and count the rest as configurations with `description`."""
    omitted_count = len(notes) - _MAX_SIMILAR_NOTES
    if omitted_count <= 0:
        return notes
    remainder = f"And {format_count(omitted_count, 'more configuration')} {description}."
    return [*notes[:_MAX_SIMILAR_NOTES], remainder]
