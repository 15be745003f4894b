"""Stable-Baselines3's algorithms as agents, with specs such as `sb3:PPO`."""

import importlib.util

from rlwire.glue.errors import OptionError, format_suggestion
from rlwire.glue.user_code.constructor import UserConstructor
from rlwire.glue.user_code.loading import load_module
from rlwire.glue.user_code.resolution import UserCode

_ALGORITHM_NAMES = ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3")


def find_algorithm(spec: str) -> tuple[UserCode, UserConstructor]:
    """Import the algorithm that `spec` names, and return it with the constructor of its agents."""
    name = spec.removeprefix("sb3:")
    if name not in _ALGORITHM_NAMES:
        suggestion = format_suggestion(name, (f"sb3:{known}" for known in _ALGORITHM_NAMES))
        if name.upper() in _ALGORITHM_NAMES:
            suggestion = f"Did you mean sb3:{name.upper()}?"
        raise OptionError(f"Stable-Baselines3 has no algorithm {name!r:.80}. {suggestion}")
    if not importlib.util.find_spec("stable_baselines3"):
        raise OptionError(f"{spec} needs Stable-Baselines3. Install rlwire with its sb3 extra.")
    library = load_module("stable_baselines3")
    from rlwire.agents.user_code.sb3.agent import Sb3Constructor

    algorithm = getattr(library, name)
    return UserCode(algorithm, spec, library.__version__), Sb3Constructor(algorithm, spec)
