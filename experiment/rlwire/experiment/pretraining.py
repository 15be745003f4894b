"""What the runs of each configuration start from: saved agents, a dataset, or both."""

import logging
from collections.abc import Iterable
from typing import NamedTuple

from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.sources import MINARI_PREFIX, split_config_index
from rlwire.experiment.config.validation import Settings
from rlwire.experiment.manifest_builder import ManifestBuilder
from rlwire.experiment.storage.manifest import SeedHistory
from rlwire.experiment.storage.results import load
from rlwire.experiment.storage.starting_states import StartingStates
from rlwire.glue.datasets import Dataset
from rlwire.glue.errors import OptionError

_log = logging.getLogger("rlwire")


class _DatasetEntry(NamedTuple):
    dataset: Dataset
    digest: str
    dynamics_seeds: set[int]  # Empty if all runs of its task have the same dynamics.


class Pretraining:
    """Reads each source of `load` and `dataset` once, when a configuration first needs it.

    Args:
        settings: The experiment's settings. An agent's table in a study may override the sources.
        trust: The value of `--trust`.
    """

    def __init__(self, settings: Settings, trust: bool) -> None:
        self._settings = settings
        self._trust = trust
        self._states: dict[str, StartingStates] = {}
        self._datasets: dict[str, _DatasetEntry] = {}

    def get_states(self, config: ConfigInput) -> StartingStates | None:
        """Return the saved agents that `config` starts from, if it has any."""
        if not (source := config.load or self._settings.load):
            return None
        if source not in self._states:
            self._states[source] = StartingStates(source)
        return self._states[source]

    def get_dataset(self, config: ConfigInput) -> Dataset | None:
        """Return the dataset that `config` learns from, if it has one."""
        entry = self._get_dataset_entry(config)
        return entry.dataset if entry else None

    def count_saved_runs(self, configs: Iterable[ConfigInput]) -> int | None:
        """Return the number of runs that every source of `load` has, or None if there is none."""
        sources = filter(None, map(self.get_states, configs))
        return min((states.manifest.settings.runs for states in sources), default=None)

    def compute_seed_history(self, configs: Iterable[ConfigInput]) -> SeedHistory:
        """Return what keeps the seeds of a new experiment apart from those of its sources."""
        generation = 0
        evaluation_keys = set()
        for config in configs:
            if states := self.get_states(config):
                # Further training must not replay the seeds that the saved agents trained on.
                increment = 0 if self._settings.evaluate_only else 1
                generation = max(generation, states.manifest.seed_generation + increment)
                evaluation_keys.add(states.manifest.evaluation_key)
            if entry := self._get_dataset_entry(config):
                # The dataset may be a recorded evaluation, whose episodes must not recur in ours.
                evaluation_keys.add(int(entry.digest[:8], 16))
        return SeedHistory(generation, sum(evaluation_keys) % 2**32)

    def record_sources(self, builder: ManifestBuilder, candidates: Iterable[int]) -> None:
        """Match and fingerprint the sources, and store that in the metadata of `builder`.

        Args:
            builder: The experiment's inputs and metadata.
            candidates: The configurations that may run. Only their datasets are read.

        Raises:
            OptionError: If a source is not the one with which earlier runs began.
        """
        for config, metadata in zip(list(builder.configs), list(builder.metadata), strict=True):
            if states := self.get_states(config):
                loaded = states.match_config(
                    config, metadata, builder.stored, builder.settings.runs
                )
                builder.update_metadata(config.index, loaded=loaded)
                if not metadata.link:  # It has never been opened.
                    builder.configs[config.index] = states.pin_saved_options(config, loaded.config)
        mismatched_names = set()
        dynamics_seeds = set(builder.seeds.dynamics)
        for index in candidates:
            if not (entry := self._get_dataset_entry(builder.configs[index])):
                continue
            if builder.metadata[index].dataset_digest not in (None, entry.digest):
                raise OptionError(
                    f"the dataset {entry.dataset.name} is not the one that this experiment began "
                    "with, so its runs cannot be mixed with new ones. Use a new --out."
                )
            builder.update_metadata(index, dataset_digest=entry.digest)
            if entry.dynamics_seeds and len(entry.dynamics_seeds | dynamics_seeds) > 1:
                mismatched_names.add(entry.dataset.name)
        for name in sorted(mismatched_names):
            _log.warning(
                "Each run of the task in %s has its own dynamics, so runs learn from transitions "
                "of other dynamics. To avoid that, fix them with an option such as chain_seed.",
                name,
            )

    def _get_dataset_entry(self, config: ConfigInput) -> _DatasetEntry | None:
        if not (source := config.dataset or self._settings.dataset):
            return None
        if source not in self._datasets:
            self._datasets[source] = _read_dataset(source, self._trust)
        return self._datasets[source]


def _read_dataset(source: str, trust: bool) -> _DatasetEntry:
    from rlwire.experiment.datasets.episodes import assemble_dataset, compute_digest
    from rlwire.experiment.datasets.minari_format import read_minari_dataset
    from rlwire.experiment.datasets.recorded import Recording

    if source.startswith(MINARI_PREFIX):
        dataset = read_minari_dataset(source.removeprefix(MINARI_PREFIX))
        return _DatasetEntry(dataset, compute_digest(dataset), set())
    directory, config_index = split_config_index(source)
    recording = Recording(load(directory), config_index, trust, "--dataset DIR#N")
    dataset = assemble_dataset(source, recording.task, recording.read_runs())
    return _DatasetEntry(dataset, compute_digest(dataset), recording.list_dynamics_seeds())
