"""Partitions configurations into task groups, and gives agents and groups unambiguous names."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from rlwire.analysis.aggregation.results_aggregates import (
    ResultsAggregates,
    get_summary_aggregates,
)
from rlwire.analysis.formatting import format_list
from rlwire.analysis.options import DEFAULT_OPTIONS, ReportOptions
from rlwire.analysis.ranking.config_filter import is_selected
from rlwire.analysis.ranking.config_scores import Cohort
from rlwire.analysis.ranking.task_group import TaskGroup
from rlwire.experiment.config.budgets import get_effective_budget
from rlwire.experiment.config.records import Config
from rlwire.experiment.storage.results import Results
from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.options import format_option

_TASK_FIELDS = {"observations", "actions", "discount", "continuing"}
_MAX_QUALIFIER_OPTIONS = 3


def build_summary_groups(results: Results) -> list[TaskGroup]:
    """Return the groups of one results directory, with the default options."""
    return build_groups([get_summary_aggregates(results)])


def build_groups(
    all_aggregates: Sequence[ResultsAggregates], options: ReportOptions = DEFAULT_OPTIONS
) -> list[TaskGroup]:
    """Group the configurations of several results directories. Partial groups come last.

    A game has a group for each player and each set of opponents, the largest first.
    """
    has_games = any(aggregates.player_aggregates for aggregates in all_aggregates)
    all_aggregates = list_player_aggregates(all_aggregates, options.player)
    cohorts_by_task = defaultdict(list)
    for aggregates in all_aggregates:
        for run_indices in aggregates.index.split_by_cohort():
            cohort = Cohort(aggregates, run_indices, options)
            if is_selected(cohort.config, options):
                cohorts_by_task[_compute_task_key(cohort)].append(cohort)
    _assign_agent_labels(list(cohorts_by_task.values()), all_aggregates, options)
    groups = [TaskGroup(cohorts, options) for cohorts in cohorts_by_task.values()]
    groups.sort(key=lambda group: (group.is_partial, -len(group.cohorts) if has_games else 0))
    _assign_qualifiers(groups)
    _assign_unique_names(groups)
    return groups


def list_player_aggregates(
    all_aggregates: Sequence[ResultsAggregates], player: str | None = None
) -> list[ResultsAggregates]:
    """Replace each game's aggregates with those of its players, or with only those of `player`."""
    views = [view for each in all_aggregates for view in each.player_aggregates or [each]]
    if player is None:
        return views
    players = [view.results.player for view in views if view.results.player]
    if player not in players:
        raise OptionError(
            f"no game has a player {player!r:.80}. {format_suggestion(player, players)}"
        )
    return [view for view in views if view.results.player == player]


def _compute_task_key(cohort: Cohort) -> str:
    """Return a key that is equal for cohorts that can be ranked together, on any link."""
    config = cohort.config
    is_trained = not cohort.settings.evaluate_only
    key = {
        "name": config.environment.name,
        "version": config.environment.version,
        "address": _get_rlglue_address(config),
        "options": _get_environment_options(config),
        "task": config.task and config.task.model_dump(include=_TASK_FIELDS),
        "budget": get_effective_budget(config) if is_trained else None,
        "max_steps": config.budget.max_steps,
        # Training that starts from saved agents has an advantage, which depends on those agents.
        "load": cohort.settings.load if is_trained else None,
        "is_partial": cohort.is_partial,
    }
    return json.dumps(key, sort_keys=True)


def _get_rlglue_address(config: Config) -> str:
    """Return the spec of an RL-Glue environment, which has no name to identify it, or ""."""
    spec = config.environment.spec
    return spec if spec.startswith("rlglue:") else ""


def _get_environment_options(config: Config) -> dict[str, Any]:
    """Return the effective options if they were recorded, or else the user-specified ones."""
    environment = config.environment
    return dict(environment.given if environment.options is None else environment.options)


def _assign_agent_labels(
    cohorts_by_group: list[list[Cohort]],
    all_aggregates: Sequence[ResultsAggregates],
    options: ReportOptions,
) -> None:
    """Apply user-specified labels, with a directory prefix if two directories share a label.

    An agent has the same label in every group.
    """
    directory_names = {
        aggregates: aggregates.results.folder.absolute().name for aggregates in all_aggregates
    }
    if len(set(directory_names.values())) < len(directory_names):
        directory_names = {
            aggregates: str(aggregates.results.folder) for aggregates in all_aggregates
        }
    ambiguous_labels = set()
    for cohorts in cohorts_by_group:
        sources = {(cohort.agent_label, cohort.aggregates) for cohort in cohorts}
        directory_counts = Counter(label for label, _ in sources)
        ambiguous_labels |= {label for label, count in directory_counts.items() if count > 1}

    for cohorts in cohorts_by_group:
        original_by_label: dict[str, str] = {}
        for cohort in cohorts:
            prefix = ""
            if cohort.agent_label in ambiguous_labels:
                prefix = f"{directory_names[cohort.aggregates]}: "
            original = prefix + cohort.agent_label
            label = options.labels.get(original, prefix + options.get_label(cohort.agent_label))
            if original_by_label.setdefault(label, original) != original:
                raise OptionError(
                    f"labels: {original_by_label[label]} and {original} would both be labelled "
                    f"{label}, expected a different label for each agent."
                )
            cohort.agent_label = label


def _assign_qualifiers(groups: list[TaskGroup]) -> None:
    """Add what distinguishes the groups on one environment, until no two have the same title."""
    for namesakes in _find_duplicates(groups, lambda group: group.environment_name):
        if len({group.config.environment.version for group in namesakes}) > 1:
            for group in namesakes:
                qualifier = f"version {group.config.environment.version or 'unknown'}"
                group.qualifiers.append(qualifier)
                group.name += f", {qualifier}"
    for describe in (_describe_differing_options, _describe_starting_agents, _describe_ordinals):
        for namesakes in _find_duplicates(groups, lambda group: group.title):
            qualifiers = describe(namesakes)
            if len(set(qualifiers)) > 1:
                for group, qualifier in zip(namesakes, qualifiers, strict=True):
                    group.qualifiers.append(qualifier)


def _describe_differing_options(groups: list[TaskGroup]) -> list[str]:
    all_options = [
        {
            f"{name}={format_option(value)}"
            for name, value in _get_environment_options(group.config).items()
        }
        for group in groups
    ]
    common_options = set.intersection(*all_options)
    return [
        format_list(sorted(options - common_options), _MAX_QUALIFIER_OPTIONS) or "no other options"
        for options in all_options
    ]


def _describe_starting_agents(groups: list[TaskGroup]) -> list[str]:
    return [f"loaded from {group.settings.load}" if group.is_pretrained else "" for group in groups]


def _describe_ordinals(groups: list[TaskGroup]) -> list[str]:
    return [f"variant {number}" for number in range(1, len(groups) + 1)]


def _assign_unique_names(groups: list[TaskGroup]) -> None:
    """Replace each ambiguous short name with the group's title, which is unique."""
    for group in groups:
        if group.is_partial:
            group.name += ", partial"
    for namesakes in _find_duplicates(groups, lambda group: group.name):
        for group in namesakes:
            group.name = group.title


def _find_duplicates(
    groups: list[TaskGroup], get_key: Callable[[TaskGroup], Hashable]
) -> list[list[TaskGroup]]:
    """Return each list of two or more groups that have the same key."""
    groups_by_key = defaultdict(list)
    for group in groups:
        groups_by_key[get_key(group)].append(group)
    return [duplicates for duplicates in groups_by_key.values() if len(duplicates) > 1]
