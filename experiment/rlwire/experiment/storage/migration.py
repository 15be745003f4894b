"""Migrates the experiment.json of an older format, once, as it is read."""

import json
from typing import Any

from rlwire.agents.migration import get_superseded_defaults, migrate_agent_options
from rlwire.agents.registry import AGENTS
from rlwire.experiment.config.components import Component
from rlwire.experiment.config.inputs import ConfigInput
from rlwire.experiment.config.records import ConfigMetadata
from rlwire.experiment.config.specs import BuiltinSpec, CodeSpec, GymSpec, parse_spec
from rlwire.glue.interfaces import Description
from rlwire.glue.options import format_option, format_options, parse_options
from rlwire.glue.user_code.payload import read_code_payload
from rlwire.glue.user_code.sources import compute_digest

STEP_LIMIT_OPTION = "max_episode_steps"

# A signature of format 2 does not cover these keys, so they must not be taken from its files.
_FORMAT_3_KEYS = ("working_directory", "seed_generation", "pending")


def migrate_manifest(data: dict[str, Any]) -> None:
    """Bring the JSON `data` of format 1 or 2 to the current shape, in place.

    `format` keeps its value, because it also describes the directory's other files.
    """
    for key in _FORMAT_3_KEYS:
        data.pop(key, None)
    data["format_2_signed_text"] = _encode_signed_inputs(data)
    began_in_format_1 = 1 in (data["format"], data.get("migrated_from"))
    for config in data["configs"]:
        _migrate_builtin_agent(config)
        for role in ("agent", "environment"):
            max_steps = config["budget"].get("max_steps")
            config[role]["pinned"] = _pin_options(config[role], max_steps, began_in_format_1)
            if config[role]["spec"].startswith("rlglue:cmd:"):  # It had no version.
                config[role] |= {"name": None, "version": None}
        _pin_superseded_defaults(config["agent"])


def _encode_signed_inputs(data: dict[str, Any]) -> str:
    """Return the text that a signature of format 2 covers, before migration changes it."""
    records = [config[role] for config in data["configs"] for role in ("agent", "environment")]
    inputs = [(each["spec"], each.get("copies", []), each.get("given", {})) for each in records]
    return json.dumps([data["created"], data["settings"].get("load"), inputs], sort_keys=True)


def _migrate_builtin_agent(config: dict[str, Any]) -> None:
    """Rewrite the options of a built-in agent, served or not, whose meaning has changed."""
    agent = config["agent"]
    is_user_code = isinstance(parse_spec(agent["spec"]), CodeSpec)
    if is_user_code or agent.get("name") not in AGENTS or not agent.get("options"):
        return
    texts = agent.get("given", {})
    user_options = parse_options(texts)
    is_continuing = bool((config.get("task") or {}).get("continuing"))
    migrated = migrate_agent_options(user_options, agent["options"], is_continuing)
    agent["options"] = migrated.effective
    agent["given"] = {
        name: texts[name] if name in texts and user_options[name] == value else format_option(value)
        for name, value in migrated.specified.items()
    }


def _pin_superseded_defaults(agent: dict[str, Any]) -> None:
    """Make later runs of a built-in learner comparable with the stored ones."""
    if isinstance(parse_spec(agent["spec"]), BuiltinSpec) and agent.get("options"):
        options = get_superseded_defaults(agent["options"])
        agent["options"] = agent["options"] | options
        agent["pinned"] |= format_options(options)


def _pin_options(
    component: dict[str, Any], max_steps: int | None, began_in_format_1: bool
) -> dict[str, str]:
    """Return the options that older releases derived from the recorded ones for every run."""
    spec = parse_spec(component["spec"])
    recorded_options = component.get("options") or {}
    if isinstance(spec, BuiltinSpec) and began_in_format_1:  # The defaults have changed since.
        return format_options(
            {name: value for name, value in recorded_options.items() if value is not None}
        )
    if (
        isinstance(spec, GymSpec)
        and max_steps
        and recorded_options.get(STEP_LIMIT_OPTION) == max_steps
    ):
        return {STEP_LIMIT_OPTION: str(max_steps)}
    return {}


def migrate_versions(
    config: ConfigInput,
    metadata: ConfigMetadata,
    descriptions: tuple[Description, Description],
    first_format: int,
) -> ConfigMetadata:
    """Return `metadata` with today's versions for built-in components and for unchanged code.

    A built-in component repeats its stored rows, since `migrate_manifest` has pinned its options.
    This step reads the user's code, so unlike that function it waits until the code is trusted.
    """
    updates: dict[str, Any] = {}
    for component, description in zip(config.components, descriptions, strict=True):
        recorded = getattr(metadata, component.role)
        if recorded.version in (None, description.version):
            continue
        if isinstance(component.spec, BuiltinSpec) or (
            first_format == 1 and _is_same_code(component, recorded.version, description.version)
        ):
            updates[component.role] = recorded.model_copy(update={"version": description.version})
    return metadata.model_copy(update=updates)


def _is_same_code(component: Component, format_1_version: str, version: str) -> bool:
    """Format 1 hashed one file, whereas a version also covers the file's imports."""
    library_version, _, file_digest = format_1_version.rpartition("+")  # A `gym:` id has both.
    sources = read_code_payload([component.code or component.spec.text]).export_sources()
    digests = {compute_digest([text]) for text in sources.values()}
    return file_digest in digests and library_version == version.rpartition("+")[0]
