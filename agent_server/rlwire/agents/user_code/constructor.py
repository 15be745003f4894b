"""Inspects a user's agent: its capabilities, and the arguments that its methods request."""

from typing import Any, NamedTuple, override

from rlwire.glue.errors import OptionError
from rlwire.glue.interfaces import Capability
from rlwire.glue.user_code.constructor import UserConstructor, get_parameters

# The `supply` and `offer` arguments of `UserConstructor`, for agents.
SUPPLIED = ("task", "observation_space", "action_space", "rng", "seed")
OFFERED = ("log", "run", "folder", "total_steps")
_CAPABILITY_METHODS = {
    Capability.MESSAGE: ("message",),
    Capability.VALUES: ("values",),
    Capability.LEARNING: ("set_learning",),
    Capability.STATE: ("get_state", "set_state"),
}
_REQUIRED_SIGNATURES = {
    "start": "start(observation)",
    "step": "step(reward, observation)",
    "end": "end(reward)",
}
_STEP_KEYWORDS = ("info", "action_mask")
_END_KEYWORDS = ("observation", "terminated", "truncated", *_STEP_KEYWORDS)


class AgentConstructor(UserConstructor):
    """Wraps a class with the methods of an agent, or a function that returns an instance of one."""

    def __init__(self, target: Any, name: str) -> None:
        super().__init__(target, name, SUPPLIED, offer=OFFERED)

    @override
    def get_capabilities(self) -> frozenset[Capability]:
        if isinstance(self.unwrapped, type):
            return detect_capabilities(self.unwrapped, self.name)
        return frozenset(_CAPABILITY_METHODS)  # The type that a function returns is unknown.


class MethodKeywords(NamedTuple):
    """For each method, maps the name of each keyword parameter to the value that it requests."""

    start: dict[str, str]
    step: dict[str, str]
    end: dict[str, str]


def detect_capabilities(agent: object, name: str) -> frozenset[Capability]:
    """Return the capabilities of an agent's class or instance.

    Raises:
        OptionError: If `agent` lacks a required method. `name` identifies it in the message.
    """
    for method, signature in _REQUIRED_SIGNATURES.items():
        if not has_method(agent, method):
            raise OptionError(
                f"{name} has no method {signature}. An agent needs "
                f"{', '.join(_REQUIRED_SIGNATURES.values())}. "
                "A training script is a function that takes env."
            )
    return frozenset(
        capability
        for capability, methods in _CAPABILITY_METHODS.items()
        if all(has_method(agent, method) for method in methods)
    )


def has_method(agent: object, method: str) -> bool:
    """Return whether `agent` has a callable attribute named `method`."""
    return callable(getattr(agent, method, None))


def inspect_method_keywords(agent: Any, name: str) -> MethodKeywords:
    """Return the keyword arguments that `agent`'s methods request. `name` is for error messages."""
    return MethodKeywords(
        _find_requested_keywords(agent, name, "start", 1, _STEP_KEYWORDS),
        _find_requested_keywords(agent, name, "step", 2, _STEP_KEYWORDS),
        _find_requested_keywords(agent, name, "end", 1, _END_KEYWORDS),
    )


def _find_requested_keywords(
    agent: Any, name: str, method: str, positional_count: int, available: tuple[str, ...]
) -> dict[str, str]:
    requested: dict[str, str] = {}
    parameters = get_parameters(getattr(agent, method))[positional_count:]
    for index, parameter in enumerate(parameters):
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.name in available:
            requested[parameter.name] = parameter.name
        elif is_variadic or parameter.default is not parameter.empty:
            continue
        elif method == "end" and index == 0 and _is_observation_name(parameter.name):
            requested[parameter.name] = "observation"
        else:
            raise OptionError(
                f"{name}.{method} cannot be given {parameter.name}. It may also take "
                f"{', '.join(available[:-1])} and {available[-1]}."
            )
    return requested


def _is_observation_name(parameter_name: str) -> bool:
    return parameter_name.removeprefix("next_").startswith(("obs", "state"))
