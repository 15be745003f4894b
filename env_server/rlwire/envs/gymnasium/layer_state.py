"""Reads and restores the state of a Gymnasium environment's wrappers and of its simulator."""

import numbers
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium.utils import EzPickle

from rlwire.envs.gymnasium.description import is_bundled_with_gymnasium
from rlwire.glue.user_code import pickling


def get_layer_state(layer: Any) -> Any:
    """Return the picklable state of one wrapper or base environment, between episodes."""
    if not _is_simulator(layer):
        return pickling.get_object_state(layer)
    return [_get_parameters(holder) for holder in _find_parameter_holders(layer)]


def set_layer_state(layer: Any, state: Any) -> None:
    """Load a result of `get_layer_state` into `layer`, in place."""
    if not _is_simulator(layer):
        return pickling.set_object_state(layer, state)
    for holder, parameters in zip(_find_parameter_holders(layer), state, strict=True):
        for name, value in parameters.items():
            if holder is layer or not np.array_equal(getattr(holder, name), value):
                with suppress(AttributeError):  # The sizes of a model are read-only.
                    setattr(holder, name, value)


def _is_simulator(layer: object) -> bool:
    """Return whether `layer` is one of Gymnasium's Box2D or MuJoCo environments."""
    return isinstance(layer, EzPickle) and is_bundled_with_gymnasium(type(layer))


def _find_parameter_holders(simulator: Any) -> list[Any]:
    """Return the objects whose numbers survive a reset, which rebuilds all other state."""
    model = getattr(simulator, "model", None)
    return [simulator] if model is None else [simulator, model, model.opt]


def _get_parameters(holder: Any) -> dict[str, Any]:
    names = vars(holder) if isinstance(holder, EzPickle) else dir(holder)
    values = {name: getattr(holder, name) for name in names}
    return {
        name: value.copy() if isinstance(value, np.ndarray) else value
        for name, value in values.items()
        if isinstance(value, numbers.Real | np.ndarray)
    }
