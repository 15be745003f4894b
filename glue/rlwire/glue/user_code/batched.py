"""Runs a user's subclass of `Agent` or `Environment`, which steps all of its lanes in one call."""

from collections.abc import Collection, Mapping
from typing import Any, override

import numpy as np

from rlwire.glue.arrays import Array, Batch, Bytes, Ints
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.forwarding import ForwardingAgent, ForwardingEnvironment, ForwardingSession
from rlwire.glue.interfaces import Agent, Capability, Decision, Environment, Session, Timestep
from rlwire.glue.options import OptionInfo, OptionTexts, describe_options, parse_options, validate
from rlwire.glue.spaces import Layout
from rlwire.glue.task import Model, Task, Transitions
from rlwire.glue.user_code.constructor import UserConstructor
from rlwire.glue.user_code.loading import translate_user_errors, wrap_user_error
from rlwire.glue.user_code.resolution import UserCode

_CAPABILITY_METHODS = {
    Capability.MESSAGE: "message",
    Capability.VALUES: "values",
    Capability.LEARNING: "set_learning",
    Capability.STATE: "get_state",
    Capability.FRAME: "frame",
    Capability.RESET_OPTIONS: "set_reset_options",
}


class BatchedConstructor(UserConstructor):
    """Instantiates a batched class whose options are its constructor's parameters."""

    @override
    def get_capabilities(self) -> frozenset[Capability]:
        """Return the capabilities whose methods the class overrides."""
        interface = Agent if issubclass(self.unwrapped, Agent) else Environment
        return frozenset(
            capability
            for capability, name in _CAPABILITY_METHODS.items()
            if getattr(self.unwrapped, name, None) is not getattr(interface, name, None)
        )

    def create_session(self, options: OptionTexts, arguments: Mapping[str, Any]) -> Any:
        """Instantiate the class with `options`, and with those `arguments` that it declares."""
        self.check_required_options(options)
        supplied_arguments = {name: arguments[name] for name in self.supplied}
        session = self.target(**self.convert_options(options), **supplied_arguments)
        session.options = self.get_effective_options(options)
        return session


class _OptionsModelConstructor(BatchedConstructor):
    """Instantiates a batched class that declares an `options_model`, as the built-in ones do."""

    @override
    def describe_options(self) -> tuple[OptionInfo, ...]:
        return describe_options(self.unwrapped.options_model)

    @override
    def convert_options(self, options: OptionTexts) -> dict[str, Any]:
        values = parse_options(options)
        if check_options := getattr(self.unwrapped, "check_options", None):
            check_options(values)
        else:
            validate(self.unwrapped.options_model, values, self.name)
        return values

    @override
    def create_session(self, options: OptionTexts, arguments: Mapping[str, Any]) -> Any:
        settings: Any = self.convert_options(options)
        # An agent receives a dict, because some of its options belong to its basis.
        if not issubclass(self.unwrapped, Agent):
            settings = validate(self.unwrapped.options_model, settings, self.name)
        return self.target(settings, *arguments.values())


def make_batched_constructor(
    code: UserCode, interface: type, supplied_names: Collection[str]
) -> BatchedConstructor | None:
    """Return a constructor for `code`, or None if it is not a subclass of `interface`.

    `supplied_names` are the constructor parameters that rlwire supplies.
    """
    target = getattr(code.target, "func", code.target)
    if not (isinstance(target, type) and issubclass(target, interface)):
        return None
    has_options_model = hasattr(target, "options_model")
    constructor_type = _OptionsModelConstructor if has_options_model else BatchedConstructor
    constructor = constructor_type(code.target, code.name, supplied_names)
    constructor.isolated = False
    return constructor


class _BatchedSession(ForwardingSession):
    """Wraps the user's exceptions, and checks the dtypes and shapes of the returned arrays.

    The session is never `trusted`, so the validation layer checks the arrays' values.
    """

    def __init__(
        self, constructor: BatchedConstructor, options: OptionTexts, **arguments: Any
    ) -> None:
        self._name = constructor.name
        self._arguments = arguments
        with translate_user_errors(self._name):
            self._inner = constructor.create_session(options, arguments)
        self._copy_attributes(self._inner)

    @override
    def _forward(self, method_name: str, **arguments: Any) -> Any:
        with translate_user_errors(self._name):
            return getattr(self._inner, method_name)(*arguments.values())

    def _call_step(self, result_type: type, *arguments: Any) -> Any:
        try:  # `translate_user_errors` would add a context manager's cost to each step.
            result = self._inner.step(*arguments)
        except (Exception, SystemExit) as error:
            raise wrap_user_error(error, self._name)  # noqa: B904
        if not isinstance(result, result_type):
            raise ProtocolError(
                f"{self._name}.step must return a {result_type.__name__}, not {result!r:.80}."
            )
        return result

    def _convert_array(self, value: Any, dtype: Any, shape: tuple[int, ...], label: str) -> Array:
        array = np.asarray(value)
        if array.shape == shape:
            if array.dtype == dtype:
                return np.require(array, requirements=["C", "W"])
            if array.dtype.kind in "biufU":
                with np.errstate(invalid="ignore", over="ignore"):
                    converted = array.astype(dtype, order="C")
                if converted.dtype.kind == "f" or (converted == array).all():
                    return converted
        raise ProtocolError(
            f"{self._name}.step gave {label} as {array.dtype} of shape {array.shape}, but they "
            f"must fit {np.dtype(dtype)} of shape {shape}, with a row for each of `lanes`."
        )

    def _convert_batch(self, value: Any, layout: Layout, lane_count: int, label: str) -> Batch:
        arrays = value if isinstance(value, tuple) else (value,)
        if len(arrays) != len(layout.leaves):
            raise ProtocolError(
                f"{self._name}.step gave {len(arrays)} arrays of {label}, expected "
                f"{len(layout.leaves)}: one for each leaf of the space."
            )
        return tuple(
            self._convert_array(array, leaf.dtype, (lane_count, *leaf.shape), label)
            for leaf, array in zip(layout.leaves, arrays, strict=True)
        )


class BatchedAgent(_BatchedSession, ForwardingAgent):
    """A session of a user's subclass of `Agent`."""

    @override
    def step(self, lanes: Ints, timestep: Timestep) -> Decision:
        # The loop's kernels use `lanes` as unchecked indices, so user code gets a copy.
        actions, diverged = self._call_step(Decision, lanes.copy(), timestep)
        batch = self._convert_batch(actions, self._arguments["task"].actions, len(lanes), "actions")
        return Decision(batch, [int(lane) for lane in diverged])

    @override
    def prepare(self, lanes: Ints, model: Model | None, walks: Transitions | None) -> None:
        super().prepare(lanes, model, walks)
        self._copy_attributes(self._inner)

    @override
    def set_state(self, lane: int, state: bytes) -> None:
        super().set_state(lane, state)
        self.options = self._inner.options

    @override
    def _copy_attributes(self, target: Session) -> None:
        super()._copy_attributes(target)
        self.ignores_step_budget = True  # The constructor does not receive the budget.


class BatchedEnvironment(_BatchedSession, ForwardingEnvironment):
    """A session of a user's subclass of `Environment`."""

    @override
    def step(self, lanes: Ints, reset: Bytes, actions: Batch) -> Timestep:
        timestep = self._call_step(Timestep, lanes.copy(), reset.copy(), actions)
        lane_count = len(lanes)
        info = timestep.info
        if len(info) not in (0, lane_count) or (isinstance(info, Mapping) and info):
            raise ProtocolError(
                f"{self._name}.step must give one info dict for each lane, or none, "
                f"but gave {info!r:.80} for {lane_count} lanes."
            )
        return Timestep(
            self._convert_array(timestep.step_types, np.uint8, (lane_count,), "step types"),
            self._convert_array(timestep.rewards, np.float64, (lane_count,), "rewards"),
            self._convert_batch(
                timestep.observations, self.task.observations, lane_count, "observations"
            ),
            info,
            timestep.masks,
        )

    @override
    def _copy_attributes(self, target: Session) -> None:
        super()._copy_attributes(target)
        if not isinstance(self.task, Task):
            raise OptionError(
                f"{self._name} must set self.task to an rlwire.glue.task.Task, "
                f"not {self.task!r:.80}."
            )
