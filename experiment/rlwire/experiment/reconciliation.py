"""Decides, for each configuration of a resumed experiment, which stored runs can be kept."""

import enum
import hashlib
import logging
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy as np

from rlwire.experiment.config.budgets import get_effective_budget
from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.records import Config, ConfigMetadata
from rlwire.experiment.config.specs import BuiltinSpec
from rlwire.experiment.manifest_builder import ManifestBuilder
from rlwire.experiment.metadata import ComponentChangedError, clear_identity, mark_unrepeatable
from rlwire.experiment.preflight import EpisodeSummary, Preflight
from rlwire.experiment.storage.manifest import FORMAT
from rlwire.experiment.storage.migration import migrate_versions
from rlwire.experiment.storage.results import Results
from rlwire.experiment.storage.successors import Successor
from rlwire.experiment.storage.tables import EPISODES
from rlwire.experiment.storage.writer import ResultsWriter
from rlwire.experiment.work_item import PreflightEvent
from rlwire.glue.errors import OptionError, UserCodeError, format_error
from rlwire.glue.loop import snapshots
from rlwire.glue.loop.plan import Budget
from rlwire.glue.task import Task

# A replay covers about this much of a finished run. It has at least one episode, unless that
# would exceed the maximum.
_REPLAY_STEPS = 2_000
_REPLAY_SECONDS = 2.0
_MAX_REPLAY_SECONDS = 60.0
_MAX_REPLAY_EPISODES = 20

_log = logging.getLogger("rlwire")


class ChangePolicy(enum.Enum):
    """What to do with a configuration whose agent or environment has changed."""

    REFUSE = enum.auto()
    RERUN = enum.auto()
    ACCEPT = enum.auto()


class Reconciler:
    """Compares each configuration with its stored runs, and lists the runs that remain.

    Args:
        builder: Holds the stored manifest and the new inputs, and receives the new metadata.
        writer: The stored runs, before `begin` is called.
        policy: What to do about a change.
        extended: The configurations whose budget has grown.
        inspected: Configurations to compare even if all their runs have finished.

    Attributes:
        successors: How to replace the results of each configuration that is extended or rerun.
    """

    def __init__(
        self,
        builder: ManifestBuilder,
        writer: ResultsWriter,
        policy: ChangePolicy,
        extended: Collection[int],
        inspected: Collection[int],
    ) -> None:
        self._builder = builder
        self._writer = writer
        self._policy = policy
        self._extended = extended
        self._inspected = inspected
        pending = builder.stored.pending
        self._incomplete_reruns = set(pending.reruns if pending else ())
        self._last_finished_runs = dict(sorted(writer.finished))
        snapshot_configs = {config for config, _ in writer.snapshots.list_runs()}
        failed_configs = {config for config, _ in writer.failed}
        # Code may be fixed after a failure, as long as that discards no successful work.
        self._configs_with_work = self._last_finished_runs.keys() | (
            snapshot_configs - failed_configs
        )
        self.successors: dict[int, Successor] = {}

    def is_required(self, index: int) -> bool:
        """Return whether `resume` must stop if this configuration cannot be opened."""
        return (
            index in self._extended or index in self._incomplete_reruns or index in self._inspected
        )

    def list_candidate_runs(self) -> dict[int, list[int]]:
        """Return the configurations to reconcile, each with the runs that it may need."""
        candidates = {}
        for index in range(len(self._builder.configs)):
            if self.is_required(index):
                candidates[index] = list(range(self._builder.settings.runs))
            elif runs := self._list_pending_runs(index):
                candidates[index] = runs
        return candidates

    def warn_of_damaged_runs(self) -> None:
        """Tell the user about finished runs that lack data, and that cannot be repaired."""
        for index in sorted(
            {config for config, _ in self._writer.damaged} - self.successors.keys()
        ):
            if not self._builder.metadata[index].is_repeatable:
                _log.warning(
                    "some finished runs of %s lack rows or saved agents. They are not repeatable, "
                    "so they are kept as they are.",
                    self._builder.configs[index].label,
                )

    def reconcile_config(
        self, index: int, event: PreflightEvent, preflight: Preflight
    ) -> list[int]:
        """Record what `event` shows of a configuration, and return its pending runs.

        Raises:
            ComponentChangedError: If a component has changed, and the policy refuses that.
        """
        builder = self._builder
        config = builder.configs[index]
        metadata = builder.metadata[index]
        if (first_format := builder.stored.first_format) < FORMAT:
            descriptions = event.connected.agent, event.connected.environment
            metadata = migrate_versions(config, metadata, descriptions, first_format)
        replayed_episodes: list[EpisodeSummary] = []
        is_rerun = False
        try:
            config, metadata = preflight.merge_observations(config, metadata, event)
            if event.task and self._should_replay(config, metadata):
                metadata = self._replay_finished_run(
                    config, metadata, event.task, preflight, replayed_episodes
                )
        except ComponentChangedError as change:
            is_rerun = self._should_rerun(config, change)
            if is_rerun:
                metadata = ConfigMetadata(
                    loaded=metadata.loaded, dataset_digest=metadata.dataset_digest
                )
            else:
                changes = [*metadata.accepted_changes, f"{change.label}: {change.difference}."]
                metadata = clear_identity(metadata).model_copy(update={"accepted_changes": changes})
            config, metadata = preflight.merge_observations(config, metadata, event)
        builder.configs[index] = config
        builder.metadata[index] = metadata
        if not (is_rerun or index in self._extended):
            return self._list_pending_runs(index)
        token = _compute_token(config, metadata, event, replayed_episodes)
        self._add_successor(config, metadata, token, is_rerun)
        finished_runs = self._writer.get_successor_finished(index, token)
        return [run for run in range(builder.settings.runs) if run not in finished_runs]

    def _list_pending_runs(self, index: int) -> list[int]:
        """Failed runs come last, so that they cannot stop the untried ones early again."""
        writer = self._writer
        can_repair = self._builder.metadata[index].is_repeatable
        keys = [
            key
            for run in range(self._builder.settings.runs)
            if (key := (index, run)) not in writer.finished
            or (can_repair and key in writer.damaged)
        ]
        return [run for _, run in sorted(keys, key=writer.failed.__contains__)]

    def _should_rerun(self, config: ConfigInput, change: ComponentChangedError) -> bool:
        """Return True to repeat all runs and False to accept `change`, or else raise it."""
        if config.index not in self._configs_with_work:
            _log.warning("%s has changed. It has no finished run, so it restarts.", config.label)
            return True
        if self._policy is ChangePolicy.ACCEPT:
            _log.warning("%s has changed: %s. Its runs are kept.", config.label, change.difference)
            return False
        if self._policy is ChangePolicy.RERUN or config.index in self._incomplete_reruns:
            _log.warning(
                "%s has changed: %s. Its results are replaced once all runs have been repeated.",
                config.label,
                change.difference,
            )
            return True
        raise change

    def _add_successor(
        self, config: ConfigInput, metadata: ConfigMetadata, token: str, is_rerun: bool
    ) -> None:
        builder = self._builder
        stored = builder.stored.configs[config.index]
        if is_rerun:
            builder.predecessors[config.index] = stored
            builder.reruns.add(config.index)
            builder.sampled_runs.pop(config.index, None)
            self.successors[config.index] = Successor(token, resumes=False, verifies=False)
            return
        may_differ = self._policy is ChangePolicy.RERUN
        if metadata.is_repeatable:
            # An agent that is told a step budget may act differently under a larger one.
            has_step_budget = get_effective_budget(stored, config.budget).unit == "step"
            may_differ |= has_step_budget and not isinstance(config.agent.spec, BuiltinSpec)
            may_differ |= bool(metadata.accepted_changes) or builder.stored.first_format == 1
        elif not may_differ:
            self._require_snapshots(config)
        predecessor = Config.from_input(replace(config, budget=stored.budget), metadata)
        builder.predecessors[config.index] = predecessor
        self.successors[config.index] = Successor(token, resumes=True, verifies=not may_differ)

    def _require_snapshots(self, config: ConfigInput) -> None:
        for run in range(self._builder.settings.runs):
            if (config.index, run) not in self._writer.finished:
                continue
            snapshot = self._writer.snapshots.read((config.index, run))
            if not (
                snapshot and snapshots.is_compatible(snapshot.data, config.budget.to_loop_budget())
            ):
                raise OptionError(
                    f"run {run} of {config.label} is not repeatable and has no snapshot, so "
                    "extending it would discard its rows. Start a new experiment, or add "
                    "--rerun-changed to replace them."
                )

    def _should_replay(self, config: ConfigInput, metadata: ConfigMetadata) -> bool:
        """A version covers all of a built-in component, but only part of any other."""
        is_builtin = all(
            isinstance(component.spec, BuiltinSpec)
            and not component.spec.runs_user_code(component.options)
            for component in config.components
        )
        return (
            config.index in self._last_finished_runs
            and metadata.is_repeatable
            and not is_builtin
            and self._builder.stored.first_format > 1  # Later releases round differently.
        )

    def _replay_finished_run(
        self,
        config: ConfigInput,
        metadata: ConfigMetadata,
        task: Task,
        preflight: Preflight,
        replayed_episodes: list[EpisodeSummary],
    ) -> ConfigMetadata:
        """Compare the start of a finished run with a replay, which goes in `replayed_episodes`."""
        run = self._last_finished_runs[config.index]
        stored_episodes = self._select_episodes(self._first_episodes.get(config.index, []))
        if not stored_episodes:
            return metadata
        stored = self._builder.stored.configs[config.index]
        budget = _limit_episodes(stored.budget.to_loop_budget(), task, len(stored_episodes))
        try:
            replayed_episodes += preflight.replay_episodes(config, run, budget)
            if replayed_episodes == stored_episodes:
                return metadata
            second_replay = preflight.replay_episodes(config, run, budget)
        except UserCodeError as error:
            difference = f"run {run} finished before, but fails now: {format_error(error)}"
            raise ComponentChangedError(config.label, difference) from error
        if second_replay == replayed_episodes:
            difference = f"a replay of run {run} gave other episodes than the stored ones"
            raise ComponentChangedError(config.label, difference)
        replayed_episodes.clear()
        _log.warning("%s is not repeatable: two replays of run %d differ.", config.label, run)
        return mark_unrepeatable(config, metadata)

    def _select_episodes(self, episodes: list[EpisodeSummary]) -> list[EpisodeSummary]:
        """Return as many of the first `episodes` as can be replayed quickly."""
        steps_per_second = self._builder.stored.steps_per_second or _REPLAY_STEPS
        if not episodes or episodes[0][0] > _MAX_REPLAY_SECONDS * steps_per_second:
            return []
        step_limit = min(_REPLAY_STEPS, _REPLAY_SECONDS * steps_per_second)
        total_steps = np.cumsum([steps for steps, _ in episodes])
        return episodes[: max(int(np.sum(total_steps <= step_limit)), 1)]

    @cached_property
    def _first_episodes(self) -> dict[int, list[EpisodeSummary]]:
        """For each configuration, the first stored episodes of its last finished run."""
        target_runs = np.full(len(self._builder.configs), -1)
        target_runs[list(self._last_finished_runs)] = list(self._last_finished_runs.values())
        episodes: dict[int, list[EpisodeSummary]] = {}
        with suppress(OptionError):  # The rows before any damage are still valid.
            for chunk in Results(self._writer.directory.path, self._builder.stored).read_chunks(
                EPISODES
            ):
                is_selected = chunk["run"] == target_runs[chunk["config"]]
                is_selected &= chunk["episode"] < _MAX_REPLAY_EPISODES
                for index, *summary in chunk[is_selected][["config", "steps", "return"]].tolist():
                    episodes.setdefault(index, []).append((summary[0], summary[1]))
        return episodes


def _limit_episodes(budget: Budget, task: Task, episode_count: int) -> Budget:
    """Return `budget`, ending after `episode_count` episodes but otherwise with the same effect."""
    budget = budget.resolve_defaults(task)
    if task.continuing and not budget.max_steps:  # An episode budget would imply a step limit.
        budget = replace(budget, max_steps=budget.steps)
    return replace(budget, episodes=episode_count)


def _compute_token(
    config: ConfigInput,
    metadata: ConfigMetadata,
    event: PreflightEvent,
    replayed_episodes: list[EpisodeSummary],
) -> str:
    """Return a digest that is equal for two successors only if their runs may be pooled."""
    identity = [
        config.budget.model_dump(),
        [(each.name, each.version, each.files) for each in (metadata.agent, metadata.environment)],
        [sorted((each or {}).items()) for each in (event.agent_options, event.environment_options)],
        replayed_episodes,
    ]
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
