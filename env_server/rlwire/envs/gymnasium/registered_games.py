"""Looks up `pettingzoo:NAME`."""

import importlib.util
import re
from typing import Any

from rlwire.envs.gymnasium.description import EnvConstructor
from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.user_code.loading import load_module, translate_user_errors
from rlwire.glue.user_code.resolution import UserCode, find_code

PREFIX = "pettingzoo:"
# An episode of these packages' games leaves no state but that of `np_random`.
_STATIONARY_PACKAGES = (
    "mpe2.",
    "pettingzoo.classic.chess.",
    "pettingzoo.classic.connect_four.",
    "pettingzoo.classic.go.",
    "pettingzoo.classic.rps.",
    "pettingzoo.classic.tictactoe.",
)


def find_registered_game(spec: str) -> tuple[UserCode, EnvConstructor]:
    """Resolve an id in PettingZoo's registry, or a module with `parallel_env` or `env`.

    A game that has both forms is parallel, so that its players can think at the same time.
    """
    if not importlib.util.find_spec("pettingzoo"):
        raise OptionError(f"{spec} needs PettingZoo. Install rlwire[pettingzoo].")
    import pettingzoo

    name = re.sub(r"^mpe\.", "mpe2.", spec.removeprefix(PREFIX))  # MPE has its own package.
    with translate_user_errors(f"loading {spec}"):
        creator, defaults, module_name = _find_in_registry(name) or _find_in_module(name)
    code = find_code(spec, creator)
    code = code._replace(name=spec, version=f"{pettingzoo.__version__}+{code.version}")
    constructor = EnvConstructor(creator, spec, defaults=defaults)
    constructor.summary = ""
    constructor.stationary = module_name.startswith(_STATIONARY_PACKAGES)
    return code, constructor


def _list_registrations() -> dict[str, Any]:
    """Return the registered games by names such as classic.tictactoe_v3."""
    import pettingzoo

    registrations = pettingzoo.aec_registry | pettingzoo.parallel_registry
    return {
        "_v".join(game_id.replace("/", ".").rsplit("-v", 1)): registration
        for game_id, registration in registrations.items()
    }


def _find_in_registry(name: str) -> tuple[Any, dict[str, Any], str] | None:
    registration = _list_registrations().get(name)
    if not (registration and isinstance(registration.entry_point, str)):
        return None
    module_name, _, attribute = registration.entry_point.partition(":")
    creator = getattr(importlib.import_module(module_name), attribute)
    return creator, dict(registration.kwargs), module_name


def _find_in_module(name: str) -> tuple[Any, dict[str, Any], str]:
    for module_name in (f"pettingzoo.{name}", name):
        try:
            module = load_module(module_name)
        except OptionError:
            continue
        if creator := getattr(module, "parallel_env", None) or getattr(module, "env", None):
            return creator, {}, module_name
    raise OptionError(
        f"PettingZoo has no game {name!r:.80}, and no module of that name has parallel_env or env. "
        f"{format_suggestion(name, _list_registrations())}"
    )
