"""Merges what is observed of a configuration into its metadata, and detects changes."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rlwire.experiment.config.components import ROLES, Component
from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.records import ComponentMetadata, ConfigMetadata, TaskRecord
from rlwire.experiment.config.specs import BuiltinSpec
from rlwire.experiment.work_item import ConnectedEvent, PreflightEvent
from rlwire.glue.errors import OptionError
from rlwire.glue.loop.events import Opened
from rlwire.glue.options import OptionTexts, format_option, parse_options
from rlwire.glue.task import Task

_TASK_FIELDS = ("observations", "actions", "discount", "continuing")
_OPTIONS_WITHOUT_EFFECT = {"render_mode"}


class ComponentChangedError(OptionError):
    """A component differs from the one that earlier runs used.

    Attributes:
        label: The component's label, or the configuration's if the component is not known.
        difference: What differs, as a clause.
    """

    def __init__(self, label: str, difference: str) -> None:
        super().__init__(
            f"{label} has changed since this experiment began: {difference}. Undo the change, or "
            "resume with --rerun-changed to repeat the affected runs, or with --accept-changes to "
            "keep them and continue."
        )
        self.label = label
        self.difference = difference


def merge_descriptions(
    config: ConfigInput, metadata: ConfigMetadata, event: ConnectedEvent
) -> ConfigMetadata:
    """Return `metadata` with the link, names and versions in `event`.

    Raises:
        ComponentChangedError: If `metadata` has other names or versions.
    """
    updates: dict[str, Any] = {"link": event.link}
    for component in config.components:
        recorded = getattr(metadata, component.role)
        description = getattr(event, component.role)
        for field in ("name", "version"):
            if (recorded_value := getattr(recorded, field)) is not None:
                _require_equal(component, field, recorded_value, getattr(description, field))
        updates[component.role] = recorded.model_copy(
            update={
                "name": description.name,
                "version": description.version,
                "repeatable": recorded.repeatable and description.repeatable,
            }
        )
    return metadata.model_copy(update=updates)


def merge_session_details(
    config: ConfigInput, metadata: ConfigMetadata, event: Opened | PreflightEvent
) -> ConfigMetadata:
    """Return `metadata` with the effective options and the task in `event`.

    Raises:
        ComponentChangedError: If `metadata` has other options or another task.
    """
    updates: dict[str, Any] = {
        "agent": _merge_options(config.agent, metadata.agent, event.agent_options),
        "environment": _merge_options(
            config.environment, metadata.environment, event.environment_options
        ),
    }
    if event.task:
        updates["task"] = _merge_task(config.environment, metadata.task, event.task)
    return metadata.model_copy(update=updates)


def merge_preflight(
    config: ConfigInput, metadata: ConfigMetadata, event: PreflightEvent
) -> ConfigMetadata:
    """Apply both `merge_descriptions` and `merge_session_details`."""
    return merge_session_details(
        config, merge_descriptions(config, metadata, event.connected), event
    )


def clear_identity(metadata: ConfigMetadata) -> ConfigMetadata:
    """Return `metadata` without the fields that a change is detected by."""
    components: dict[str, Any] = {
        role: ComponentMetadata(repeatable=getattr(metadata, role).repeatable) for role in ROLES
    }
    return metadata.model_copy(update={**components, "task": None})


def mark_unrepeatable(config: ConfigInput, metadata: ConfigMetadata) -> ConfigMetadata:
    """Return `metadata` for a pair whose rows differed between two runs from the same seed."""
    suspects = [
        component.role
        for component in config.components
        if not isinstance(component.spec, BuiltinSpec)
    ]
    updates: dict[str, Any] = {
        role: getattr(metadata, role).model_copy(update={"repeatable": False})
        for role in suspects or ROLES
    }
    return metadata.model_copy(update=updates)


class FileDigests:
    """Fingerprints the files that components name, reading each file once."""

    def __init__(self) -> None:
        self._digests: dict[str, str | None] = {}

    def merge_digests(self, config: ConfigInput, metadata: ConfigMetadata) -> ConfigMetadata:
        """Return `metadata` with the digests of the files that `config` names.

        Raises:
            ComponentChangedError: If `metadata` has another digest for one of them.
        """
        updates: dict[str, Any] = {}
        for component in config.components:
            recorded = getattr(metadata, component.role)
            # A file that appears after the first run is an output, and is not fingerprinted.
            named_paths = (path for each in component.members for path in _list_named_paths(each))
            paths = recorded.files if recorded.name else named_paths
            digests = {path: digest for path in paths if (digest := self._compute_digest(path))}
            for path, digest in digests.items():
                if recorded.files.get(path, digest) != digest:
                    raise ComponentChangedError(component.label, f"the file {path} was edited")
            updates[component.role] = recorded.model_copy(
                update={"files": recorded.files | digests}
            )
        return metadata.model_copy(update=updates)

    def drop_modified_files(self, metadata: ConfigMetadata) -> ConfigMetadata:
        """Return `metadata` without the files that its runs wrote to, such as logs."""
        updates: dict[str, Any] = {}
        for role in ROLES:
            recorded = getattr(metadata, role)
            files = {
                path: digest
                for path, digest in recorded.files.items()
                if self._compute_digest(path) == digest
            }
            updates[role] = recorded.model_copy(update={"files": files})
        return metadata.model_copy(update=updates)

    def _compute_digest(self, path: str) -> str | None:
        if path not in self._digests:
            self._digests[path] = None
            with suppress(OSError, ValueError):
                if os.path.isfile(expanded_path := os.path.expanduser(path)):
                    with open(expanded_path, "rb") as file:
                        self._digests[path] = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        return self._digests[path]


def _list_named_paths(component: Component) -> list[str]:
    """Return the strings that may name files on this machine."""
    if component.spec.is_started_by_user:
        return []
    executable, *arguments = component.spec.command or [""]
    # An absolute executable is usually an interpreter, whose upgrade is not a change of the code.
    executables = [] if os.path.isabs(executable) else [executable]
    return [*executables, *arguments, *_iterate_strings(parse_options(component.user_options))]


def _iterate_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)


def _merge_options(
    component: Component, recorded: ComponentMetadata, texts: OptionTexts | None
) -> ComponentMetadata:
    if texts is None:
        return recorded
    options = parse_options(dict(sorted(texts.items())))
    if recorded.options is not None:
        names = set(recorded.options)
        if not isinstance(component.spec, BuiltinSpec):  # A built-in gains options in new releases.
            names |= options.keys()
        for name in sorted(names - _OPTIONS_WITHOUT_EFFECT):
            _require_equal(
                component, f"option {name}", recorded.options.get(name), options.get(name)
            )
    return recorded.model_copy(update={"options": options})


def _merge_task(environment: Component, recorded: TaskRecord | None, task: Task) -> TaskRecord:
    players = None
    if task.players is not None:
        recorded_players = (recorded and recorded.players) or {}
        if recorded:
            _require_equal(environment, "list of players", [*recorded_players], [*task.players])
        players = {
            player: _merge_task(environment, recorded_players.get(player), player_task)
            for player, player_task in task.players.items()
        }
    record = TaskRecord(
        players=players,
        observations=task.observations.signature(),
        actions=task.actions.signature(),
        discount=task.discount,
        continuing=task.continuing,
        observation_names=list(task.observation_names),
        action_names=list(task.action_names),
        notes=dict(task.notes),
        message=recorded.message if recorded else None,
    )
    if recorded:
        for field in _TASK_FIELDS:
            _require_equal(
                environment, f"task's {field}", getattr(recorded, field), getattr(record, field)
            )
    return record


def _require_equal(component: Component, field: str, recorded: object, actual: object) -> None:
    if recorded == actual:
        return
    recorded_text = format_option(recorded)
    actual_text = format_option(actual)
    if recorded_text != actual_text:  # As text, two NaNs are equal.
        difference = f"its {field} was {recorded_text:.200}, and is now {actual_text:.200}"
        raise ComponentChangedError(component.label, difference)
