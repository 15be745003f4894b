"""Converts the agent options that rlwire 0.2.0 and earlier stored to their current meaning.

This module imports no numerical code, so that loading results stays fast.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

_RENAMED_PVF_OPTIONS = {"keep": "walk_filter"}


class AgentOptions(NamedTuple):
    """An agent's user-specified options, and the effective ones that its runs recorded."""

    specified: dict[str, Any]
    effective: dict[str, Any]


def rename_basis_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return a basis's stored `options`, which include `basis`, under their current names."""
    renames = _RENAMED_PVF_OPTIONS if options.get("basis") == "pvf" else {}
    return {renames.get(name, name): value for name, value in options.items()}


def migrate_agent_options(
    specified: Mapping[str, Any], effective: Mapping[str, Any], is_continuing: bool
) -> AgentOptions:
    """Return options with which a configuration stored by 0.2.0 or earlier repeats its rows.

    The learner is identified by its effective options, since its spec may be a server's address.

    Args:
        specified: The stored user-specified options.
        effective: The stored effective options, or an empty mapping if no run has started.
        is_continuing: Whether the task is continuing, which decides the default of `keep`.
    """
    migrated = AgentOptions(dict(specified), dict(effective))
    if effective.get("basis") == "pvf" and "walk_filter" not in effective:
        migrated = AgentOptions(dict(specified), rename_basis_options(effective))
        if "sweeps" in effective:  # In fitted-q, the basis's `keep` overwrote the learner's.
            default = "latest" if is_continuing or effective["features"] == 1 else "best"
            migrated.effective["keep"] = specified.get("keep") or default
        elif "keep" in specified:
            migrated.specified["walk_filter"] = migrated.specified.pop("keep")
    if "alpha_steps" in effective and "traces" in effective and specified.get("alpha") is None:
        _pin_alpha_schedule(migrated)
    return migrated


def get_superseded_defaults(effective: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that keep the defaults of 0.2.0, given a learner's `effective` ones."""
    if "alpha_steps" in effective and "traces" in effective:
        return {"visit_counts": False}
    if "sweeps" in effective:
        changed_names = "basis", "gamma", "error_clip"
        pinned = {name: effective[name] for name in changed_names}
        return {"exploration": "random", "eviction": "newer", **pinned}
    return {}


def _pin_alpha_schedule(options: AgentOptions) -> None:
    """Specify the Sarsa schedule that 0.2.0 chose when `schedule` or `alpha_steps` was set."""
    specified, effective = options
    if effective["epsilon_steps"]:
        return
    if effective["alpha_steps"] is None and effective["schedule"] == "harmonic":
        specified["schedule"] = effective["schedule"] = "linear"  # The step size was constant.
    elif specified.get("alpha_steps"):
        specified["schedule"] = effective["schedule"]
        specified["alpha_end"] = effective["alpha_end"]
