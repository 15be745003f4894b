"""Saved agents that runs start from: run i takes run i's, from the matching configuration."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.matching import SavedConfigIndex, list_differences
from rlwire.experiment.config.records import ConfigMetadata, LoadedAgents, TaskRecord
from rlwire.experiment.config.sources import split_config_index
from rlwire.experiment.config.specs import may_name_code
from rlwire.experiment.storage import tables
from rlwire.experiment.storage.manifest import Manifest
from rlwire.experiment.storage.results import load
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.plan import PlannedRun
from rlwire.glue.options import parse_options

_MAX_LABELS_SHOWN = 8


class StartingStates:
    """The saved agents in the results directory that the setting `load` names.

    Attributes:
        manifest: That directory's manifest.
    """

    def __init__(self, source: str) -> None:
        directory, self._selected_index = split_config_index(source)
        self._directory = directory
        self._results = load(directory)
        self.manifest = self._results.manifest
        self._outcomes = {
            (config, run): outcome
            for config, run, outcome in self._results.runs[["config", "run", "outcome"]].tolist()
        }
        self._index = SavedConfigIndex([config.to_input() for config in self.manifest.configs])
        self._digests: dict[tuple[int, int], str] = {}

    def match_config(
        self, config: ConfigInput, metadata: ConfigMetadata, manifest: Manifest, run_count: int
    ) -> LoadedAgents:
        """Return the record of the saved agents from which `config` starts.

        Args:
            config: The configuration that loads them.
            metadata: What earlier runs of `config` recorded.
            manifest: The manifest of the experiment that `config` belongs to.
            run_count: The number of runs that need a saved agent.

        Raises:
            OptionError: If there is no single match, or if earlier runs loaded other agents.
        """
        saved_settings = self.manifest.settings
        if saved_settings.save_agents and run_count > saved_settings.runs:
            raise OptionError(
                f"{self._directory} has saved agents for {saved_settings.runs:,} runs, but this "
                f"experiment has {run_count:,}. Run i starts from the agent of run i, so set "
                f"--runs to at most {saved_settings.runs}."
            )
        if recorded := metadata.loaded:
            source = recorded.config
            self._require_unchanged(self._compute_digest(source, recorded.runs) == recorded.digest)
        else:
            source = self._find_source(config, use_labels=bool(manifest.study))
            if metadata.link:  # It began in format 1, which matched by position, with no digest.
                position = config.index if len(self.manifest.configs) > 1 else 0
                is_older = self.manifest.created <= manifest.created
                self._require_unchanged(is_older and source == position)
        digest = self._compute_digest(source, run_count)
        return LoadedAgents(config=source, runs=run_count, digest=digest)

    def pin_saved_options(self, config: ConfigInput, source: int) -> ConfigInput:
        """Return `config` with the options that the agents saved in `source` depend on."""
        agent = config.agent
        saved_agent = self.manifest.configs[source].agent
        options: dict[str, str] = {}
        if _is_sb3(config) and agent.spec.text == saved_agent.spec:
            options = saved_agent.pinned | saved_agent.given  # The weights omit the activations.
        elif self.manifest.format == 1:  # The default basis has changed since.
            options = self._read_basis_options(source)
            if agent.options.get("basis", options.get("basis")) != options.get("basis"):
                options = {}
        # The saved directory may be anyone's, so it must not choose code to run.
        options = {k: v for k, v in options.items() if not may_name_code(parse_options({k: v}))}
        return config.replace_component(agent.pin_options(options))

    def check_actions(self, config: ConfigInput, source: int, task: TaskRecord | None) -> None:
        """Refuse other action bounds for an `sb3:` agent, whose older states do not record them."""
        saved_task = self.manifest.configs[source].task
        if _is_sb3(config) and task and saved_task and task.actions != saved_task.actions:
            raise OptionError(
                f"{config.agent.label} was saved with the actions {saved_task.actions}, but this "
                f"task has {task.actions}."
            )

    def has_diverged(self, source: int, run: int) -> bool:
        """Return whether the run diverged in training, and so has no saved agent."""
        return self._outcomes.get((source, run)) == "diverged"

    def add_state(self, planned_run: PlannedRun, source: int) -> PlannedRun:
        """Return `planned_run` with the agent that its run saved in the configuration `source`."""
        return replace(
            planned_run,
            state=self._results.state(planned_run.index, source),
            normalization=self._results.read_normalization(planned_run.index, source),
        )

    def get_max_state_bytes(self, source: int, runs: Sequence[int]) -> int:
        """Return the size of the largest saved agent of `runs`."""
        paths = (
            tables.get_state_path(self._results.folder, source, run)
            for run in runs
            if not self.has_diverged(source, run)
        )
        return max((path.stat().st_size for path in paths), default=0)

    def _find_source(self, config: ConfigInput, use_labels: bool) -> int:
        if (index := self._selected_index) is not None:
            if index >= len(self.manifest.configs):
                raise OptionError(
                    f"{self._directory} has no configuration {index}, expected 0 to "
                    f"{len(self.manifest.configs) - 1}."
                )
            return index
        matches = self._index.find_matches(config, use_labels)
        if len({match.label for match in matches}) == 1:  # A repeated grid value makes equal ones.
            return matches[0].index
        candidates = matches or self._index.find_completions(config)
        problem = f"no saved agents that match {config.label}"
        if len(candidates) > 1:
            differences = ", ".join(list_differences(candidates)) or "their labels"
            problem = (
                f"{len(candidates):,} saved agents that could match {config.label}, and that "
                f"differ in {differences}"
            )
        labels = [candidate.label for candidate in candidates or self.manifest.configs]
        if len(labels) > _MAX_LABELS_SHOWN:
            labels[_MAX_LABELS_SHOWN:] = ["..."]
        raise OptionError(
            f"{self._directory} has {problem}. It holds: {'; '.join(labels)}. "
            "Use the name and the swept values of one, or all of its options."
        )

    def _read_basis_options(self, source: int) -> dict[str, str]:
        from rlwire.agents.linear.saved_state import read_basis_options

        for (config, run), outcome in self._outcomes.items():
            if config == source and outcome == "finished":
                return dict(read_basis_options(self._results.state(run, source)))
        return {}

    def _compute_digest(self, source: int, run_count: int) -> str:
        if (source, run_count) not in self._digests:
            digest = hashlib.sha256()
            for run in range(run_count):
                state = b"" if self.has_diverged(source, run) else self._results.state(run, source)
                digest.update(hashlib.sha256(state).digest())
            self._digests[source, run_count] = digest.hexdigest()
        return self._digests[source, run_count]

    def _require_unchanged(self, is_unchanged: bool) -> None:
        if not is_unchanged:
            raise OptionError(
                f"the saved agents in {self._directory} are not those that this experiment began "
                "with, so its runs cannot be mixed with new ones. Run it again with a new --out."
            )


def _is_sb3(config: ConfigInput) -> bool:
    return config.agent.spec.text.startswith("sb3:")
