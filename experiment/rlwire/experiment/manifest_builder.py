"""Joins an experiment's immutable inputs with its observed metadata, to make its manifest."""

import logging
import os
import platform
from collections.abc import Collection, Mapping
from datetime import UTC, datetime
from importlib.metadata import version as get_library_version
from typing import Any

from rlwire.experiment.config.inputs import ConfigInput, Experiment
from rlwire.experiment.config.records import Config, ConfigMetadata, HeldOutRecord
from rlwire.experiment.config.validation import BUDGET_UNITS
from rlwire.experiment.storage.manifest import FORMAT, Manifest, PendingChanges, SeedHistory, Status
from rlwire.experiment.trust import sign_manifest
from rlwire.glue import __version__
from rlwire.glue.task import Task

_LIBRARIES = ("numpy", "scipy", "numba", "gymnasium", "grpcio")

_log = logging.getLogger("rlwire")


def create_manifest(experiment: Experiment, seed_history: SeedHistory) -> Manifest:
    """Return the manifest of a new experiment, before anything is known of its configurations."""
    return Manifest(
        created=datetime.now(UTC).isoformat(timespec="microseconds"),
        versions={},
        working_directory=os.getcwd(),
        settings=experiment.settings,
        study=experiment.study_path,
        configs=[],
        parent_digest=experiment.parent_digest,
        seed_generation=seed_history.generation,
        evaluation_key=seed_history.evaluation_key,
    )


class ManifestBuilder:
    """The only mutable record of an experiment. Each of its entries is itself immutable.

    Args:
        experiment: The inputs.
        stored: The manifest as it was read, or the result of `create_manifest`.

    Attributes:
        settings: The experiment's settings.
        seeds: The seeds of all its runs.
        configs: Each configuration's inputs. The preflight may pin options in them.
        metadata: What has been observed of each configuration.
        predecessors: The stored record of each configuration whose results are being replaced.
        reruns: The indices in `predecessors` whose code has changed.
        sampled_runs: For each configuration, the runs whose random walks have been counted.
    """

    def __init__(self, experiment: Experiment, stored: Manifest) -> None:
        self.stored = stored
        self.settings = experiment.settings
        self.seeds = stored.seeds.extend_to(experiment.settings, stored.seed_history)
        self.configs: list[ConfigInput] = list(experiment.configs)
        self.metadata = [config.to_metadata() for config in stored.configs]
        self.metadata += [ConfigMetadata()] * (len(self.configs) - len(self.metadata))
        self.predecessors: dict[int, Config] = {}
        self.reruns: set[int] = set()
        self.sampled_runs = {index: set(runs) for index, runs in stored.sampled_runs.items()}
        self._fields: dict[str, Any] = {"format": FORMAT, "study": experiment.study_path}
        self._fields["held_out"] = list(map(HeldOutRecord.from_input, experiment.held_out))
        if stored.format < FORMAT:
            self._fields["migrated_from"] = stored.first_format

    def set_fields(self, **fields: Any) -> None:
        """Set top-level fields of the manifest, such as `spawn`."""
        self._fields |= fields

    def update_metadata(self, index: int, **fields: Any) -> None:
        """Set fields in the metadata of the configuration `index`."""
        self.metadata[index] = self.metadata[index].model_copy(update=fields)

    def store_task(self, index: int, task: Task | None) -> None:
        """Record the whole of `task`, if saved agents or transitions will need its spaces."""
        record = self.metadata[index].task
        is_needed = self.settings.save_agents or self.settings.record
        if is_needed and task and record and record.message is None:
            self.update_metadata(index, task=record.attach_task(task))

    def record_versions(self, user_libraries: Mapping[str, str]) -> None:
        """Record the libraries' versions, beside any others that earlier runs used."""
        current_versions = {"rlwire": __version__, "python": platform.python_version()}
        current_versions |= {name: get_library_version(name) for name in _LIBRARIES}
        versions = dict(self.stored.versions)
        for name, version in (current_versions | dict(user_libraries)).items():
            first_version = versions.setdefault(name, version)
            key = f"{name} (resumed)"
            later_versions = versions[key].split(", ") if key in versions else []
            if version not in (first_version, *later_versions):
                versions[key] = ", ".join([*later_versions, version])
                _log.warning(
                    "%s was %s when this experiment began, and is now %s. Both are recorded.",
                    name,
                    first_version,
                    version,
                )
        self.set_fields(versions=versions)

    def build_manifest(self, status: Status, promoted: Collection[int] = ()) -> Manifest:
        """Return the signed manifest.

        Args:
            status: The experiment's status.
            promoted: Configurations in `predecessors` that are to show their new records.
        """
        records = list(map(Config.from_input, self.configs, self.metadata, strict=True))
        pending_indices = sorted(self.predecessors.keys() - promoted)
        settings = self.settings
        pending = None
        if pending_indices:
            pending = PendingChanges(
                settings=settings,
                configs=[records[index] for index in pending_indices],
                reruns=sorted(self.reruns.intersection(pending_indices)),
            )
            stored_budget = {unit: getattr(self.stored.settings, unit) for unit in BUDGET_UNITS}
            settings = settings.model_copy(update=stored_budget)
            for index in pending_indices:
                records[index] = self.predecessors[index]
        fields = {
            **self._fields,
            "status": status,
            "settings": settings,
            "configs": records,
            "pending": pending,
            "seeds": self.seeds,
            "sampled_runs": {index: sorted(runs) for index, runs in self.sampled_runs.items()},
        }
        return sign_manifest(self.stored.model_copy(update=fields))
