"""Builds the shell command that reproduces the rows of a results directory."""

import shlex
import tomllib
from pathlib import Path
from typing import Any

from rlwire.experiment.config.records import ComponentRecord, Config
from rlwire.experiment.config.validation import Settings
from rlwire.experiment.storage.manifest import STUDY_COPY
from rlwire.experiment.storage.results import Results
from rlwire.glue.loop.games.entries import OTHER_PLAYERS
from rlwire.glue.user_code.loading import get_spec_file


def format_reproduction_command(results: Results) -> str:
    """Return a POSIX command. It omits the link, lanes and workers, which do not affect rows."""
    manifest = results.manifest
    if manifest.parent_digest:  # It is the evaluation of its parent on held-out environments.
        return shlex.join(["rlwire", "resume", str(results.folder.resolve().parent)])
    arguments = ["rlwire", "run"]
    settings = manifest.settings.model_dump()
    if manifest.study:
        arguments.append(_get_study_path(results))
        settings |= _get_common_budget(results)
    else:
        arguments += _format_component_flags(manifest.configs[0])

    # `runs` and `seed` are always written, even if they have their default values.
    defaults = Settings.model_validate({}).model_dump() | {"runs": None, "seed": None}
    study_keys = _read_study_keys(results)  # A flag may have reset one of these to its default.
    for name, value in settings.items():
        if value is None or (value == defaults[name] and name not in study_keys):
            continue
        flag_name = name.replace("_", "-")
        if isinstance(value, bool):
            arguments.append(f"--{flag_name}" if value else f"--no-{flag_name}")
        else:
            arguments += [f"--{flag_name}", str(value)]
    if manifest.spawn:
        arguments.append("--spawn")
    return shlex.join(arguments)


def _format_component_flags(config: Config) -> list[str]:
    arguments = []
    for flag, component in (("--agent", config.agent), ("--env", config.environment)):
        if component.players:
            arguments += _format_player_flags(component)
            continue
        for spec in (component.spec, *component.copies):
            arguments += [flag, spec]
    for flag, component in (("-A", config.agent), ("-E", config.environment)):
        for name, text in component.given.items():
            is_player_option = "." in name and name.partition(".")[0] in component.players
            arguments += ["-P" if is_player_option else flag, f"{name}={text}"]
    return arguments


def _format_player_flags(lineup: ComponentRecord) -> list[str]:
    arguments = []
    for member in lineup.to_component("agent").members:
        if member.player == OTHER_PLAYERS:
            arguments += ["--agent", member.spec.text]
        else:
            arguments += ["--player", f"{member.player}={member.spec.text}"]
    return arguments


def _get_common_budget(results: Results) -> dict[str, Any]:
    """Return the budget settings, with None for any that differs between configurations.

    A budget flag overrides every environment's own budget, so it must apply to all of them.
    """
    budget: dict[str, Any] = {}
    for names in (("episodes", "steps"), ("max_steps",)):
        values = {
            tuple(getattr(config.budget, name) for name in names) for config in results.configs
        }
        if len(values) == 1:
            budget.update(zip(names, values.pop(), strict=True))
        else:
            budget.update(dict.fromkeys(names))
    return budget


def _read_study_keys(results: Results) -> set[str]:
    try:
        return set(tomllib.loads((results.folder / STUDY_COPY).read_text("utf-8-sig")))
    except OSError, ValueError, RecursionError:
        return set()


def _get_study_path(results: Results) -> str:
    """Return the saved copy of the study, or the original if it has paths relative to itself."""
    references_files = any(
        get_spec_file(text)
        for config in results.configs
        for component in config.to_input().components
        for member in component.members
        for text in (member.spec.text, *member.user_options.values())
    )
    references_files |= any(config.load or config.dataset for config in results.configs)
    original_path = Path(results.manifest.study or "")  # It is relative if the study was a dict.
    if references_files and original_path.is_absolute():
        return str(original_path)
    return str((results.folder / STUDY_COPY).absolute())
