"""Assembles a controller for a new or a resumed experiment, and runs it."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rlwire.analysis.plots.curves import draw_learning_curve
from rlwire.analysis.plots.renderer import preload_matplotlib
from rlwire.experiment import resumption
from rlwire.experiment.config.inputs import Experiment
from rlwire.experiment.config.specs import AddressSpec
from rlwire.experiment.config.validation import ExecutionOptions
from rlwire.experiment.controller import Controller
from rlwire.experiment.incomplete import IncompleteError
from rlwire.experiment.manifest_builder import ManifestBuilder, create_manifest
from rlwire.experiment.pretraining import Pretraining
from rlwire.experiment.reconciliation import ChangePolicy, Reconciler
from rlwire.experiment.storage import directories
from rlwire.experiment.storage.manifest import Manifest, SeedHistory
from rlwire.experiment.storage.results import Results
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.experiment.trust import TrustPolicy, admit_snapshots
from rlwire.glue.errors import OptionError, RlwireError, UserCodeError, format_sentence
from rlwire.glue.task import Task


def start_experiment(
    experiment: Experiment, execution: ExecutionOptions, out: str | os.PathLike[str] | None
) -> Results:
    """Run `experiment` in the new results directory `out`, or in a default one if it is None."""
    execution = resolve_execution(execution)
    settings = experiment.settings
    if execution.debug:
        experiment = replace(experiment, settings=settings.model_copy(update={"runs": 1}))
        logging.getLogger("rlwire").warning("--debug executes only run 0, in this process.")
    path = None if out is None else Path(out).expanduser()
    if path:
        directories.require_unused_directory(path)
    pretraining = Pretraining(experiment.settings, execution.trust)
    if "runs" not in experiment.settings.model_fields_set and (
        saved_run_count := pretraining.count_saved_runs(experiment.configs)
    ):
        settings = settings.model_copy(update={"runs": saved_run_count})
        experiment = replace(experiment, settings=settings)
    seed_history = pretraining.compute_seed_history(experiment.configs)
    builder = ManifestBuilder(experiment, create_manifest(experiment, seed_history))
    builder.set_fields(spawn=execution.spawn)
    runs = range(experiment.settings.runs)
    candidates = {config.index: runs for config in experiment.configs}
    with (
        _raising_user_errors(execution),
        _open_controller(builder, execution, candidates, pretraining, TrustPolicy()) as controller,
    ):
        controller.check_configs()
        if not experiment.study_path:
            _label_servers_by_name(builder)
        path = _create_directory(path, builder)
        with directories.lock_directory(path) as directory:
            directories.require_unused_directory(path)
            with ResultsWriter(directory, builder.build_manifest("running")) as writer:
                return _run_and_plot(controller, writer, path, execution, experiment.study_text)


def probe_experiment(experiment: Experiment, execution: ExecutionOptions) -> list[Task | None]:
    """Open one run of each configuration, and write nothing.

    Returns:
        Each configuration's task, if it could be opened and `experiment` saves its agents.
    """
    execution = resolve_execution(execution)
    builder = ManifestBuilder(experiment, create_manifest(experiment, SeedHistory()))
    candidates = {config.index: range(experiment.settings.runs) for config in experiment.configs}
    pretraining = Pretraining(experiment.settings, execution.trust)
    with (
        _raising_user_errors(execution),
        _open_controller(builder, execution, candidates, pretraining, TrustPolicy()) as controller,
    ):
        controller.check_configs()
    return [metadata.task.decode() if metadata.task else None for metadata in builder.metadata]


def resume_experiment(
    experiment: Experiment,
    execution: ExecutionOptions,
    writer: ResultsWriter,
    path: Path,
    trust: TrustPolicy,
    policy: ChangePolicy,
    inspected: set[int],
) -> Results:
    """Run what the stored results lack of `experiment`.

    Args:
        experiment: The stored inputs, with the caller's changes applied.
        execution: The result of `resolve_execution`.
        writer: The writer of the locked results directory.
        path: That directory's path.
        trust: What the stored components may do.
        policy: How to treat a configuration whose code or data has changed.
        inspected: The indices of configurations to check for changes even if they have finished.
    """
    manifest = writer.manifest
    components = [component for config in experiment.configs for component in config.components]
    # The new manifest will be signed, so configurations that have no pending run count too.
    stored_configs = [config.to_input() for config in manifest.configs]
    trust.check_components(each for config in stored_configs for each in config.components)
    trust.check_components(components)
    trust.check_components(environment.component for environment in experiment.held_out)
    admit_snapshots(writer.snapshots, components, execution.trust)

    extended = resumption.find_extended_configs(experiment, manifest)
    builder = ManifestBuilder(experiment, manifest)
    if not execution.debug:
        builder.set_fields(spawn=execution.spawn)
    if policy is ChangePolicy.REFUSE:  # A finished configuration's server may be down for good.
        inspected = {
            index
            for index in inspected
            if not any(each.spec.is_started_by_user for each in builder.configs[index].components)
        }
    reconciler = Reconciler(builder, writer, policy, extended, inspected)
    pretraining = Pretraining(experiment.settings, execution.trust)
    candidates = reconciler.list_candidate_runs()
    with (
        _raising_user_errors(execution),
        _open_controller(builder, execution, candidates, pretraining, trust) as controller,
    ):
        with _naming_working_directory(manifest):
            controller.check_configs(reconciler)
        return _run_and_plot(controller, writer, path, execution, experiment.study_text)


@contextmanager
def _open_controller(
    builder: ManifestBuilder,
    execution: ExecutionOptions,
    candidates: Mapping[int, Sequence[int]],
    pretraining: Pretraining,
    trust: TrustPolicy,
) -> Iterator[Controller]:
    pretraining.record_sources(builder, candidates)
    with Controller(builder, execution, candidates, pretraining, trust) as controller:
        if controller.start_processes() and execution.picture:
            preload_matplotlib()  # This is free while other processes start.
        yield controller


def resolve_execution(execution: ExecutionOptions) -> ExecutionOptions:
    """Apply `debug` to the other options, and reject those that conflict with `in_process`."""
    if execution.debug:  # It is usually added to a command that has just failed.
        return execution.model_copy(update={"spawn": False, "dask": None, "link": "auto"})
    if execution.in_process and (execution.spawn or execution.dask or (execution.workers or 1) > 1):
        raise OptionError("in_process cannot be combined with spawn, dask or several workers.")
    return execution


@contextmanager
def _raising_user_errors(execution: ExecutionOptions) -> Iterator[None]:
    """Under --debug, raise a user's exception unwrapped, so that debuggers can inspect it."""
    try:
        yield
    except (IncompleteError, UserCodeError) as error:
        cause: BaseException | None = error
        while isinstance(cause, IncompleteError | UserCodeError):
            cause = cause.__cause__
        if not (execution.debug and cause):
            raise
    else:
        return
    raise cause


@contextmanager
def _naming_working_directory(manifest: Manifest) -> Iterator[None]:
    """Modules, commands and relative paths may be found only from the original directory."""
    try:
        yield
    except RlwireError as error:
        if manifest.working_directory not in (None, os.getcwd()):
            hint = f"The experiment was started from the directory {manifest.working_directory}."
            error.args = (f"{format_sentence(error)} {hint}",)
        raise


def _label_servers_by_name(builder: ManifestBuilder) -> None:
    (config,) = builder.configs
    for component in config.components:
        name = getattr(builder.metadata[0], component.role).name
        if isinstance(component.spec, AddressSpec) and name:
            config = config.replace_component(replace(component, label=name))
    builder.configs[0] = replace(
        config, label=f"{config.agent.label} on {config.environment.label}"
    )


def _create_directory(path: Path | None, builder: ManifestBuilder) -> Path:
    names = (
        getattr(builder.metadata[0], component.role).name or component.label
        for component in builder.configs[0].components
    )
    title = Path(builder.stored.study or "").stem or "_".join(names)
    try:
        path = path or directories.create_default_directory(title)
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise OptionError(
            f"cannot create the directory {error.filename}: {error.strerror}."
        ) from None
    return path


def _run_and_plot(
    controller: Controller,
    writer: ResultsWriter,
    path: Path,
    execution: ExecutionOptions,
    study_text: str,
) -> Results:
    try:
        results = controller.run_experiment(writer, path, study_text)
    except IncompleteError as error:
        if execution.picture and writer.finished:
            with suppress(OSError):  # The error may be about a full disk.
                draw_learning_curve(error.results)
        raise
    if execution.picture and writer.finished:
        draw_learning_curve(results)
    return results
