"""Applies the arguments of `resume` to a stored experiment, giving the new inputs."""

import logging
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rlwire.experiment.config.budgets import get_effective_budget
from rlwire.experiment.config.components import Component, make_component
from rlwire.experiment.config.inputs import ConfigInput, Experiment
from rlwire.experiment.config.lineups import move_members
from rlwire.experiment.config.matching import match_study_configs
from rlwire.experiment.config.settings import BUDGET
from rlwire.experiment.config.study_file import Study
from rlwire.experiment.config.validation import (
    BUDGET_UNITS,
    BudgetSettings,
    Settings,
    merge_layers,
    validate_settings,
)
from rlwire.experiment.storage.manifest import STUDY_COPY, Manifest
from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Role
from rlwire.glue.loop.games.entries import OTHER_PLAYERS
from rlwire.glue.options import format_option, validate


def read_inputs(manifest: Manifest) -> Experiment:
    """Return the inputs that were last requested, including any incomplete extension or rerun."""
    configs = list(manifest.configs)
    settings = manifest.settings
    if manifest.pending:
        settings = manifest.pending.settings
        for config in manifest.pending.configs:
            configs[config.config] = config
    return Experiment(
        settings,
        tuple(config.to_input() for config in configs),
        manifest.study,
        held_out=tuple(record.to_input() for record in manifest.held_out),
        parent_digest=manifest.parent_digest,
    )


def set_run_count(experiment: Experiment, run_count: int) -> Experiment:
    """Return `experiment` with `run_count` runs, which must not be fewer than it has."""
    settings = validate(Settings, experiment.settings.model_dump() | {"runs": run_count}, "resume")
    if settings.runs < experiment.settings.runs:
        raise OptionError(
            f"the experiment has {experiment.settings.runs} runs, and cannot shrink to {run_count}."
        )
    return replace(experiment, settings=settings)


def set_budget(experiment: Experiment, episodes: int | None, steps: int | None) -> Experiment:
    """Return `experiment` with this budget for every run. `find_extended_configs` checks it."""
    budget = validate(BudgetSettings, {"episodes": episodes, "steps": steps}, "resume")
    if experiment.settings.evaluate_only:
        raise OptionError("this experiment only evaluates, so it has no training to extend.")
    values = {unit: getattr(budget, unit) for unit in BUDGET_UNITS}
    configs = (
        replace(config, budget=config.budget.get_budget(values)) for config in experiment.configs
    )
    settings = experiment.settings.model_copy(update=values)
    return replace(experiment, settings=settings, configs=tuple(configs))


def move_component(experiment: Experiment, role: Role, source: object) -> Experiment:
    """Return `experiment` with `source` as the spec of its agent, or of its environment."""
    components: list[Component] = [getattr(config, role) for config in experiment.configs]
    if any(component.member_labels for component in components):
        return move_players(experiment, {OTHER_PLAYERS: source})
    if len({component.spec.text for component in components}) > 1:
        raise OptionError(
            f"this study has several {role}s. Edit their specs in experiment.json, and add --trust."
        )
    moved = make_component(role, source, {}, Path.cwd())
    configs = (
        config.replace_component(replace(component, spec=moved.spec, replicas=moved.replicas))
        for config, component in zip(experiment.configs, components, strict=True)
    )
    return replace(experiment, configs=tuple(configs))


def move_players(experiment: Experiment, sources: Mapping[str, object]) -> Experiment:
    """Return `experiment` with `sources` as the specs of those players' agents."""
    members = [member for config in experiment.configs for member in config.agent.members]
    for player in sources:
        if len({member.spec.text for member in members if member.player == player}) > 1:
            raise OptionError(
                f"this study has several agents for {player}. Edit their specs in "
                "experiment.json, and add --trust."
            )
    configs = (
        config.replace_component(move_members(config.agent, sources))
        for config in experiment.configs
    )
    return replace(experiment, configs=tuple(configs))


def merge_study(
    experiment: Experiment, directory: Path, study: Study, flags: Mapping[str, Any]
) -> tuple[Experiment, set[int]]:
    """Add the new configurations of an edited study.

    Settings that were passed as flags still apply, unless the study has changed its own value.
    A stored configuration keeps its index, and takes its label and its budget from the study.

    Args:
        experiment: The stored inputs.
        directory: The results directory, which holds the study as it was last run.
        study: The edited study.
        flags: The budget flags of `resume`, which override the study.

    Returns:
        The merged inputs, and the indices of the stored configurations that the study still has.
    """
    overrides = merge_layers(_infer_flags(experiment.settings, directory, study), flags)
    settings, _ = validate_settings(study.settings, overrides)
    edited = study.make_experiment(settings, overrides)
    ignored_names = {"runs", *BUDGET}
    for name, stored_value in experiment.settings.model_dump(exclude=ignored_names).items():
        _require_same_setting(name, stored_value, getattr(settings, name))

    matches = match_study_configs(experiment.configs, edited.configs)
    matched_indices = {match.index for match in matches.values()}
    reserved_labels = {
        config.label for config in experiment.configs if config.index not in matched_indices
    }
    configs = list(experiment.configs)
    for config in edited.configs:
        if config.label in reserved_labels:
            raise OptionError(
                f"the results already hold {config.label}, with other options, or another `use`, "
                "`load` or `dataset`. Give the changed table a new name, so that the two can be "
                "distinguished."
            )
        if match := matches.get(config.index):
            configs[match.index] = _continue_config(match, config)
        else:
            configs.append(replace(config, index=len(configs)))
    updates = {unit: getattr(settings, unit) for unit in BUDGET_UNITS}
    updates["runs"] = max(experiment.settings.runs, settings.runs)
    merged_settings = experiment.settings.model_copy(update=updates)
    return replace(edited, settings=merged_settings, configs=tuple(configs)), matched_indices


def find_extended_configs(experiment: Experiment, manifest: Manifest) -> set[int]:
    """Return the indices of the stored configurations whose budget has grown.

    Raises:
        OptionError: If a budget has shrunk, or has changed its unit.
    """
    extended_indices = set()
    for stored, config in zip(manifest.configs, experiment.configs, strict=False):
        stored_budget = get_effective_budget(stored)
        budget = get_effective_budget(stored, config.budget)
        if budget.unit != stored_budget.unit or budget.size < stored_budget.size:
            raise OptionError(
                f"the runs of {stored.label} have {stored_budget}, and can only get more "
                f"{stored_budget.unit}s, not {budget}."
            )
        if budget != stored_budget:
            extended_indices.add(stored.config)
    return extended_indices


def warn_of_edited_study(manifest: Manifest, directory: Path) -> None:
    """Tell the user if the study's file differs from the copy in `directory`."""
    study_path = Path(manifest.study or "")
    with suppress(OSError, UnicodeError):
        stored_text = (directory / STUDY_COPY).read_text("utf-8")
        if study_path.is_file() and study_path.read_text("utf-8-sig") != stored_text:
            logging.getLogger("rlwire").warning(
                "%s has been edited. To apply the changes, add --study %s",
                study_path.name,
                study_path,
            )


def _infer_flags(stored: Settings, directory: Path, study: Study) -> dict[str, Any]:
    """Return the stored settings that differ from values which the study has not edited."""
    previous_values: dict[str, Any] = {}
    with suppress(OSError, ValueError):
        previous_values = tomllib.loads((directory / STUDY_COPY).read_text("utf-8-sig"))
    edited_names = {
        name
        for name in Settings.model_fields
        if previous_values.get(name) != study.settings.get(name)
    }
    if edited_names & BUDGET_UNITS:
        edited_names |= BUDGET_UNITS
    study_settings, _ = validate_settings(study.settings)
    return {
        name: value
        for name, value in stored
        if name not in edited_names and value != getattr(study_settings, name)
    }


def _continue_config(stored: ConfigInput, edited: ConfigInput) -> ConfigInput:
    setting_name = f"max_steps for {edited.label}"
    _require_same_setting(setting_name, stored.budget.max_steps, edited.budget.max_steps)
    config = replace(edited, index=stored.index)
    for component, stored_component in zip(edited.components, stored.components, strict=True):
        continued_component = replace(
            component,
            user_options=stored_component.user_options,
            pinned_options=stored_component.pinned_options,
        )
        config = config.replace_component(continued_component)
    return config


def _require_same_setting(name: str, stored_value: object, study_value: object) -> None:
    if stored_value != study_value:
        stored_text, study_text = (
            "not set" if value is None else format_option(value)
            for value in (stored_value, study_value)
        )
        raise OptionError(
            f"{name} is {stored_text} in the results, but {study_text} in the study. Use the same "
            "value in the study, or run it with a new --out."
        )
