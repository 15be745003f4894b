"""Reads the transitions that `--record` stored in a results directory."""

from collections.abc import Iterator

from rlwire.experiment.config.records import Config
from rlwire.experiment.connections.endpoints import Endpoint, LaunchOptions
from rlwire.experiment.datasets.episodes import create_transitions, stack_leaf
from rlwire.experiment.storage.results import Results
from rlwire.experiment.storage.tables import get_transitions_path
from rlwire.experiment.trust import TrustPolicy
from rlwire.glue.arrays import Array, Batch
from rlwire.glue.datasets import format_column_name
from rlwire.glue.errors import OptionError
from rlwire.glue.spaces import Layout
from rlwire.glue.task import Task, Transitions

_MAX_CHOICES_LENGTH = 400


class Recording:
    """The transitions of all runs that have ended, on one environment.

    Args:
        results: The results directory.
        config: The index or the label of the configuration to read. With None, all are pooled.
        trust: Whether the environment that another user's directory names may be opened.
        selection_hint: How to choose one configuration, for the error message.

    Attributes:
        configs: The configurations that are read.
        task: Their task.
    """

    def __init__(
        self, results: Results, config: int | str | None, trust: bool, selection_hint: str
    ) -> None:
        if not results.manifest.settings.record:
            raise OptionError(f"{results.folder} has no transitions. Run it with --record.")
        self.results = results
        self.configs = _select_configs(results, config, selection_hint)
        indices = {each.config for each in self.configs}
        self._runs = [
            (index, run)
            for index, run, outcome in results.runs[["config", "run", "outcome"]].tolist()
            if index in indices and _has_transitions(results, index, run, outcome)
        ]
        if not self._runs:
            raise OptionError(f"{results.folder} has no finished run, expected at least 1.")
        self.task = _read_task(results, results.configs[self._runs[0][0]], trust)

    def list_dynamics_seeds(self) -> set[int]:
        """Return the seeds of the runs' dynamics, or none if all runs of the task have the same."""
        seeds = self.results.manifest.seeds.dynamics
        return {seeds[run] for _, run in self._runs} if self.task.own_dynamics else set()

    def read_runs(self) -> Iterator[Transitions]:
        """Yield each run's episodes, in the order of the configurations and then of the runs."""
        task = self.task
        for config, run in self._runs:
            records = self.results.transitions(run, config)
            try:
                transitions = create_transitions(
                    _read_batch(records, task.observations, "observation"),
                    _read_batch(records, task.actions, "action"),
                    records["reward"],
                    _read_batch(records, task.observations, "next_observation"),
                    records["terminated"],
                    records["truncated"],
                )
            except (ValueError, TypeError, LookupError) as error:
                path = get_transitions_path(self.results.folder, config, run)
                raise OptionError(f"{path} does not fit its task: {error}.") from None
            yield transitions


def _select_configs(
    results: Results, selector: int | str | None, selection_hint: str
) -> list[Config]:
    configs = results.configs
    for config in configs:
        if selector in (config.config, config.label):
            return [config]
    environments = [(config.environment.spec, config.environment.given) for config in configs]
    if selector is None and environments.count(environments[0]) == len(configs):
        return configs
    cause = "several environments" if selector is None else f"no configuration {selector!r:.80}"
    choices = ", ".join(f"{config.config} ({config.label})" for config in configs)
    raise OptionError(
        f"{results.folder} has {cause}. Choose a configuration with {selection_hint}: "
        f"{choices:.{_MAX_CHOICES_LENGTH}}."
    )


def _has_transitions(results: Results, config: int, run: int, outcome: str) -> bool:
    if outcome == "diverged":  # It may have diverged before its first step.
        return get_transitions_path(results.folder, config, run).is_file()
    return outcome == "finished"


def _read_batch(records: Array, layout: Layout, prefix: str) -> Batch:
    return tuple(
        stack_leaf(leaf, records[format_column_name(prefix, leaf)]) for leaf in layout.leaves
    )


def _read_task(results: Results, config: Config, trust: bool) -> Task:
    """Results from before 0.3.0 do not store their spaces, so the environment is opened."""
    if config.task and (task := config.task.decode()):
        return task
    component = config.environment.to_local_component("environment")
    TrustPolicy.for_directory(results.folder, results.manifest, trust).check_components([component])
    if component.spec.is_started_by_user and not component.spec.is_server:  # It would block.
        raise OptionError(
            f"{results.folder} does not store the spaces of {component.label}. Record it again."
        )
    with Endpoint(component, LaunchOptions()) as endpoint:
        endpoint.connect()
        with endpoint.factory.open(component.options, [0], [0]) as environment:
            environment_task: Task = environment.task
            return environment_task
