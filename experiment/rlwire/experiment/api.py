"""The Python calls behind `rlwire run` and `rlwire resume`."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from rlwire.experiment import resumption
from rlwire.experiment.config.components import make_component
from rlwire.experiment.config.inputs import ConfigInput, Experiment
from rlwire.experiment.config.lineups import make_agent
from rlwire.experiment.config.settings import EXECUTION, EXPERIMENT, with_keywords
from rlwire.experiment.config.study_file import read_study
from rlwire.experiment.config.validation import ExecutionOptions, merge_layers, validate_settings
from rlwire.experiment.held_out import check_held_out_environments, evaluate_held_out_environments
from rlwire.experiment.launch import resolve_execution, resume_experiment, start_experiment
from rlwire.experiment.reconciliation import ChangePolicy
from rlwire.experiment.storage import directories
from rlwire.experiment.storage.manifest import read_manifest
from rlwire.experiment.storage.results import Results
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.experiment.trust import TrustPolicy
from rlwire.glue.errors import OptionError
from rlwire.glue.options import validate

PathLike = str | os.PathLike[str]
ComponentSource = str | Callable[..., Any] | Sequence[str]


@with_keywords(*EXPERIMENT, *EXECUTION)
def run(
    agent: ComponentSource | None = None,
    env: ComponentSource | None = None,
    *,
    players: Mapping[str, ComponentSource] | None = None,
    player_options: Mapping[str, Mapping[str, Any]] | None = None,
    agent_options: Mapping[str, Any] | None = None,
    env_options: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    **keywords: Any,
) -> Results:
    """Run one agent on one environment. Further keywords are the flags of `rlwire run`.

    Args:
        agent: What `--agent` takes, a class or a function, or a list of replicas of one server.
        env: The same, for the environment.
        players: In a game, the agents of named players. `agent` fills the other players.
        player_options: The options of each of `players`, as `-P` sets them.
        agent_options: The agent's options, as `-A` sets them.
        env_options: The environment's options, as `-E` sets them.
        out: A new or empty results directory. The default is a new one under `results/`.
        **keywords: The settings listed below.

    Returns:
        The results, which are read from that directory.

    Raises:
        IncompleteError: If some run does not finish. Its `results` has those that did.

    Examples:
        >>> run("sarsa", "acrobot", runs=30, max_steps=500).episodes["return"]  # doctest: +SKIP
    """
    settings, execution = validate_settings(keywords)
    agent_component = make_agent(agent, agent_options, players, player_options)
    environment = make_component("environment", env, env_options, Path.cwd())
    label = f"{agent_component.label} on {environment.label}"
    config = ConfigInput(0, label, agent_component, environment, settings.get_budget())
    return start_experiment(Experiment(settings, (config,)), execution, out)


@with_keywords(*EXPERIMENT, *EXECUTION)
def run_study(
    study: PathLike | Mapping[str, Any], *, out: PathLike | None = None, **keywords: Any
) -> Results:
    """Run a study. Further keywords are as for `run`, and override the study's own settings.

    Args:
        study: A TOML file, or a dict of the same shape. In a dict, `use` may be a class, values
            may be NumPy arrays, and paths are relative to the working directory.
        out: A new or empty results directory. The default is a new one under `results/`.
        **keywords: The settings listed below.

    Returns:
        The results of every configuration.

    Raises:
        IncompleteError: If some run does not finish. Its `results` has those that did.

    Examples:
        >>> run_study("sweep.toml", out="sweep", runs=30)  # doctest: +SKIP
    """
    parsed_study = read_study(study)
    defaults = parsed_study.get_default_settings()
    settings, execution = validate_settings(defaults, parsed_study.settings, keywords)
    experiment = parsed_study.make_experiment(settings, keywords)
    check_held_out_environments(experiment, execution)
    results = start_experiment(experiment, execution, out)
    evaluate_held_out_environments(experiment, results, execution)
    return results


@with_keywords(*EXECUTION)
def resume(
    folder: PathLike,
    *,
    runs: int | None = None,
    episodes: int | None = None,
    steps: int | None = None,
    study: PathLike | Mapping[str, Any] | None = None,
    agent: ComponentSource | None = None,
    env: ComponentSource | None = None,
    players: Mapping[str, ComponentSource] | None = None,
    rerun_changed: bool = False,
    accept_changes: bool = False,
    **keywords: Any,
) -> Results:
    """Finish or extend an experiment, and retry its failed runs.

    Further keywords are the flags of `rlwire resume`.

    Args:
        folder: The experiment's results directory.
        runs: The new number of runs.
        episodes: The new number of episodes in each run.
        steps: The new number of steps in each run, for a step budget.
        study: An edited study, whose new configurations are added.
        agent: The agent's new address, or its class.
        env: The environment's new address, or its class.
        players: The new address, or the class, of each named player that has moved.
        rerun_changed: Repeat all runs of each configuration whose code or data has changed.
        accept_changes: Keep the runs of such a configuration, continue, and record the change.
        **keywords: The settings listed below.

    Returns:
        The results of the whole experiment.

    Raises:
        IncompleteError: If some run does not finish. Its `results` has those that did.

    Examples:
        >>> resume("sweep", episodes=500)  # doctest: +SKIP
    """
    policy = _choose_change_policy(rerun_changed, accept_changes)
    path = Path(folder).expanduser()
    read_manifest(path)  # A lock file must not be left in a directory that holds no results.
    with directories.lock_directory(path) as directory:
        manifest = read_manifest(path)
        is_inline = keywords.get("debug") or keywords.get("in_process")
        settings = merge_layers({"spawn": manifest.spawn and not is_inline}, keywords)
        execution = resolve_execution(validate(ExecutionOptions, settings, "resume"))
        trust = TrustPolicy.for_directory(path, manifest, execution.trust)

        experiment = resumption.read_inputs(manifest)
        inspected: set[int] = set()
        if study is not None:
            flags = {"episodes": episodes, "steps": steps}
            experiment, inspected = resumption.merge_study(
                experiment, path, read_study(study), flags
            )
        elif not trust.untrusted_directory:
            resumption.warn_of_edited_study(manifest, path)
        if runs is not None:
            experiment = resumption.set_run_count(experiment, runs)
        if episodes is not None or steps is not None:
            experiment = resumption.set_budget(experiment, episodes, steps)
        if agent is not None:
            experiment = resumption.move_component(experiment, "agent", agent)
        if env is not None:
            experiment = resumption.move_component(experiment, "environment", env)
        if players:
            experiment = resumption.move_players(experiment, players)
        if policy is not ChangePolicy.REFUSE:
            inspected = set(range(len(manifest.configs)))
        with ResultsWriter(directory, manifest) as writer:
            results = resume_experiment(
                experiment, execution, writer, path, trust, policy, inspected
            )
        evaluate_held_out_environments(experiment, results, execution)
    return results


def _choose_change_policy(rerun_changed: bool, accept_changes: bool) -> ChangePolicy:
    if rerun_changed and accept_changes:
        raise OptionError("set rerun_changed or accept_changes, not both.")
    if rerun_changed:
        return ChangePolicy.RERUN
    return ChangePolicy.ACCEPT if accept_changes else ChangePolicy.REFUSE
