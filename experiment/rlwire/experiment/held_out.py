"""Evaluates a study's trained agents on its held-out environments.

That is a separate, evaluation-only experiment in a subdirectory of the results. It has only the
setting of each agent that was best in training, so no choice can depend on its scores.
"""

import hashlib
import itertools
from collections.abc import Iterable
from dataclasses import replace

from rlwire.analysis.ranking.grouping import build_summary_groups
from rlwire.analysis.ranking.sweep_selection import select_candidates
from rlwire.experiment.config.inputs import ConfigInput, Experiment, HeldOutEnvironment
from rlwire.experiment.config.records import HeldOutRecord
from rlwire.experiment.config.specs import BuiltinSpec
from rlwire.experiment.config.validation import ExecutionOptions, Settings
from rlwire.experiment.launch import probe_experiment, start_experiment
from rlwire.experiment.storage.held_out_directories import choose_new_directory
from rlwire.experiment.storage.results import Results
from rlwire.glue.errors import OptionError
from rlwire.glue.options import format_option
from rlwire.glue.space_comparison import describe_task_difference
from rlwire.glue.task import Task
from rlwire.glue.user_code.payload import read_code_payload


def check_held_out_environments(experiment: Experiment, execution: ExecutionOptions) -> None:
    """Open each agent on each held-out environment, so that a mistake does not cost a training.

    Raises:
        OptionError: If a trained agent could not be evaluated there.
    """
    if not experiment.held_out:
        return
    by_agent = {config.agent.label: config for config in experiment.configs}
    by_environment = {
        (config.environment.label, *config.environment.options.items()): config
        for config in experiment.configs
    }
    training_configs = [replace(each, load=None, dataset=None) for each in by_environment.values()]
    held_out_configs = [
        _move_config(config, environment, None)
        for config in by_agent.values()
        for environment in experiment.held_out
    ]
    configs = _number_configs([*training_configs, *held_out_configs])
    settings = _create_settings(experiment.settings).model_copy(update={"save_agents": True})
    tasks = probe_experiment(Experiment(settings, configs), execution)
    if any(task and task.is_game for task in tasks):
        raise OptionError(
            "held_out needs environments with one agent, but this study has a game. Evaluate its "
            "players as saved:DIR in another study."
        )
    named_tasks = list(zip(configs, tasks, strict=True))
    split_index = len(training_configs)
    for training, held_out in itertools.product(
        named_tasks[:split_index], named_tasks[split_index:]
    ):
        _check_spaces(*training, *held_out)


def evaluate_held_out_environments(
    experiment: Experiment, results: Results, execution: ExecutionOptions
) -> None:
    """Evaluate the finished `results` of `experiment`, unless their agents already have been."""
    if not experiment.held_out or results.manifest.status != "finished":
        return
    directory = results.folder.resolve()
    groups = build_summary_groups(results)
    sources = []
    for group in groups:
        suffix = f" from {group.name}" if len(groups) > 1 else ""
        for index in sorted(each.cohort.config.config for each in select_candidates(group)):
            config = experiment.configs[index]
            agent = replace(config.agent, label=config.agent.label + suffix)
            sources.append(config.replace_component(agent))
    configs = _number_configs(
        _move_config(source, environment, f"{directory}#{source.index}")
        for environment in experiment.held_out
        for source in sources
    )
    digest = _compute_digest(experiment, results, sources)
    latest = results.held_out
    if latest and (latest.manifest.status, latest.manifest.parent_digest) == ("finished", digest):
        return
    settings = _create_settings(results.manifest.settings)
    evaluation = Experiment(settings, configs, experiment.study_path, parent_digest=digest)
    start_experiment(evaluation, execution, choose_new_directory(results.folder))


def _create_settings(training: Settings) -> Settings:
    return Settings(
        runs=training.runs, seed=training.seed, evaluate=training.evaluate, evaluate_only=True
    )


def _move_config(
    source: ConfigInput, environment: HeldOutEnvironment, load: str | None
) -> ConfigInput:
    """Return the agent of `source` on `environment`, starting from the agents in `load`."""
    swept = {key: value for key, value in source.swept.items() if key.startswith("agent.")}
    assignments = (f"{key.partition('.')[2]}={format_option(swept[key])}" for key in swept)
    return ConfigInput(
        index=source.index,
        label=" ".join([source.agent.label, *assignments, "on", environment.label]),
        agent=source.agent,
        environment=environment.component,
        budget=environment.budget,
        swept=swept | dict(environment.swept),
        load=load,
    )


def _number_configs(configs: Iterable[ConfigInput]) -> tuple[ConfigInput, ...]:
    return tuple(replace(config, index=index) for index, config in enumerate(configs))


def _check_spaces(
    training: ConfigInput, training_task: Task | None, held_out: ConfigInput, task: Task | None
) -> None:
    # A user's agent decides for itself which saved states it accepts.
    if not (training_task and task and isinstance(held_out.agent.spec, BuiltinSpec)):
        return
    if difference := describe_task_difference(task, training_task):
        raise OptionError(
            f"the held-out environment {held_out.environment.label} does not fit agents that are "
            f"trained on {training.environment.label}: {difference}."
        )


def _compute_digest(experiment: Experiment, results: Results, sources: list[ConfigInput]) -> str:
    digest = hashlib.sha256()
    for environment in experiment.held_out:
        digest.update(HeldOutRecord.from_input(environment).model_dump_json().encode())
        code = read_code_payload(environment.component.list_code_references())
        digest.update(repr(code.export_sources()).encode())
    labels = {source.index: source.agent.label for source in sources}
    for config, run, outcome in results.runs[["config", "run", "outcome"]].tolist():
        if config in labels:
            digest.update(ascii((config, labels[config], run, outcome)).encode())
            digest.update(results.state(run, config) if outcome == "finished" else b"")
    return digest.hexdigest()[:16]
