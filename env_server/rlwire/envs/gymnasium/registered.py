"""Looks up a registered Gymnasium id, and constructs its environments."""

import importlib.metadata
import importlib.util
from dataclasses import replace
from typing import Any, override

import gymnasium
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.envs.toy_text import frozen_lake

from rlwire.envs.gymnasium.description import (
    OWN_DYNAMICS_KEY,
    EnvConstructor,
    is_bundled_with_gymnasium,
)
from rlwire.glue.errors import OptionError
from rlwire.glue.options import OptionTexts, parse_python_option
from rlwire.glue.user_code.constructor import Supplies
from rlwire.glue.user_code.loading import load_module, translate_user_errors
from rlwire.glue.user_code.resolution import UserCode, find_code

# The module that registers the ids with each prefix when it is imported.
_MODULES_BY_ID_PREFIX = {"MiniGrid-": "minigrid", "BabyAI-": "minigrid", "ALE/": "ale_py"}


class _RegisteredConstructor(EnvConstructor):
    """Calls `gymnasium.make`, whose arguments are the options."""

    def __init__(self, creator: Any, name: str, spec: EnvSpec) -> None:
        defaults = {**spec.kwargs, "max_episode_steps": spec.max_episode_steps}
        super().__init__(creator, name, defaults=defaults, offer=("seed",))
        self.summary = ""
        self.repeatable = not spec.nondeterministic
        if is_bundled_with_gymnasium(creator) and not spec.additional_wrappers:
            self.stationary = True
            self.isolated = False
        # The session's checks cover those of these two wrappers, for all lanes at once.
        self._unchecked_spec = replace(spec, order_enforce=False, disable_env_checker=True)

    @override
    def make(self, options: OptionTexts, supplies: Supplies) -> Any:
        arguments = self.build_arguments(options, supplies)
        has_random_map = self._has_random_map(arguments)
        if has_random_map:  # FrozenLake's constructor would draw it with no seed.
            seed = supplies["dynamics_seed"]()
            arguments["desc"] = frozen_lake.generate_random_map(seed=seed)
        env = gymnasium.make(self._unchecked_spec, **arguments)
        if has_random_map:
            env.unwrapped.metadata = env.unwrapped.metadata | {OWN_DYNAMICS_KEY: True}
        return env

    def _has_random_map(self, arguments: dict[str, Any]) -> bool:
        return self.target is frozen_lake.FrozenLakeEnv and all(
            arguments.get(name, self.parameters[name].default) is None
            for name in ("desc", "map_name")
        )

    @override
    def _convert_text(self, option: str, text: str) -> Any:
        """Pass None, and containers that do not match, unchanged: libraries annotate loosely."""
        try:
            return super()._convert_text(option, text)
        except OptionError:
            value = parse_python_option(text)
            if value is not None and self._get_type(option).is_scalar:
                raise
            return value


def find_registered(spec: str) -> tuple[UserCode, EnvConstructor]:
    """Resolve `gym:ID`, or `gym:module:ID`, which first imports the module that registers it."""
    module, _, env_id = spec.removeprefix("gym:").rpartition(":")
    if module:
        load_module(module)
    env_spec = _get_env_spec(env_id)
    name = f"gym:{env_spec.id}"
    entry_point = env_spec.entry_point
    with translate_user_errors(f"loading {env_spec.id}"):
        creator = load_env_creator(entry_point) if isinstance(entry_point, str) else entry_point
    code = find_code(name, creator)
    code = code._replace(name=name, version=f"{gymnasium.__version__}+{code.version}")
    return code, _RegisteredConstructor(creator, name, env_spec)


def _get_env_spec(env_id: str) -> EnvSpec:
    if env_id not in gymnasium.registry:
        _import_registering_library(env_id)
    try:
        return gymnasium.spec(env_id)
    except gymnasium.error.Error as error:
        versioned_ids = [key for key in gymnasium.registry if key.rpartition("-v")[0] == env_id]
        suggestion = f"Did you mean gym:{versioned_ids[-1]}?" if versioned_ids else str(error)
        raise OptionError(f"Gymnasium has no environment {env_id!r:.80}. {suggestion}") from None


def _import_registering_library(env_id: str) -> None:
    for prefix, module in _MODULES_BY_ID_PREFIX.items():
        if env_id.startswith(prefix):
            if not importlib.util.find_spec(module):
                raise OptionError(f"gym:{env_id} needs the package {module}. Install it.")
            load_module(module)
    # Gymnasium does not load the entry points through which MinAtar and others register.
    namespace = env_id.partition("/")[0]
    for entry_point in importlib.metadata.entry_points(group="gymnasium.envs", name=namespace):
        with translate_user_errors(f"loading {entry_point.module}"):
            entry_point.load()()
