"""Converts spaces and their values to and from JSON.

Each `read_` function raises ValueError with a clause to follow "but" in an error message.
"""

import math
import string
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Array, Batch
from rlwire.glue.errors import ProtocolError, format_suggestion
from rlwire.glue.spaces import Layout, Space, check_space_size

_DTYPES = ("float64", "float32", "int64", "int32", "int16", "int8", "uint16", "uint8")
_SPACE_HINT = 'a space is a count of choices, such as 3, or bounds, such as {"low": 0, "high": 1}'
_INFINITIES = {"Inf": math.inf, "-Inf": -math.inf}  # As R writes them.
_INT32_LIMIT = 2**31
_MAX_INTEGER_BOUND = 2**62  # It is exact as a float, and a range of twice this fits 64 bits.


def unwrap_singleton(value: Any) -> Any:
    """Return the item of a list of one item, which R does not distinguish from a scalar."""
    return value[0] if type(value) is list and len(value) == 1 else value


def wrap_in_list(value: Any) -> list[Any]:
    """Return `value` if it is a list, and otherwise a list that holds it."""
    return value if type(value) is list else [value]


def read_number(value: Any, key: str) -> float:
    """Return `value`, which a response has under `key`, as a float."""
    if type(value := unwrap_singleton(value)) not in (float, int):
        raise ValueError(f'"{key}" must be a number')
    return float(value)


def read_flag(value: Any, key: str) -> bool:
    """Return `value`, which a response has under `key`, as a bool. 0 and 1 are accepted."""
    if (value := unwrap_singleton(value)) not in (False, True):
        raise ValueError(f'"{key}" must be true or false')
    return bool(value)


def read_object(value: Any, key: str) -> dict[str, Any]:
    """Return `value`, which a response has under `key`, as a dict with singletons unwrapped."""
    if type(value) is not dict and value not in ([], None):
        raise ValueError(f'"{key}" must be an object')
    return {name: unwrap_singleton(item) for name, item in (value or {}).items()}


def check_keys(
    mapping: Mapping[str, Any], allowed_keys: Collection[str], required_key: str = ""
) -> None:
    """Refuse unknown keys, so that a misspelling such as "terminal" is not read as an omission."""
    for key in mapping:
        if key not in allowed_keys:
            hint = format_suggestion(key, allowed_keys) if allowed_keys else "Expected {}."
            raise ValueError(f'the key "{key:.80}" is unknown there. {hint}')
    if required_key and required_key not in mapping:
        raise ValueError(f'it needs the key "{required_key}"')


def read_space(definition: Any, depth: int = 0) -> Space:
    """Return the space of a JSON `definition`, which is nested in `depth` others."""
    check_space_size(0, 0, depth)
    if type(definition) is not dict:
        return _read_discrete_space({"count": definition})
    if "count" in definition:
        return _read_discrete_space(definition)
    if "dict" in definition:
        check_keys(definition, ["dict"])
        # Sorted, since a Lua table has no order.
        items = sorted(read_object(definition["dict"], "dict").items())
        return spaces.Dict([(key, read_space(item, depth + 1)) for key, item in items])
    if "tuple" in definition:
        check_keys(definition, ["tuple"])
        return spaces.Tuple(
            read_space(item, depth + 1) for item in wrap_in_list(definition["tuple"])
        )
    if "text" in definition:
        check_keys(definition, ["text", "characters"])
        characters = str(unwrap_singleton(definition.get("characters", string.printable)))
        max_length = _read_integers(definition["text"], "text", 1)[0]
        return spaces.Text(int(max_length), min_length=0, charset=characters)
    return _read_box_space(definition)


def write_space(space: Space) -> Any:
    """Return the definition of `space` for an agent, whose discrete values start at 0."""
    match space:
        case spaces.Discrete():
            return int(space.n)
        case spaces.MultiDiscrete():
            return space.nvec
        case spaces.MultiBinary():
            return np.full(space.shape, 2)
        case spaces.Box():
            dtype = np.dtype(space.dtype).name
            return {"low": space.low, "high": space.high, "shape": space.shape, "dtype": dtype}
        case spaces.Text():
            return {"text": space.max_length, "characters": "".join(space.character_list)}
        case spaces.Dict():
            return {"dict": {str(key): write_space(subspace) for key, subspace in space.items()}}
    assert isinstance(space, spaces.Tuple)
    return {"tuple": list(map(write_space, space))}


def convert_to_zero_based(space: Space) -> Space:
    """Return `space` as an agent program sees it: with `start` at 0, and with string keys."""
    match space:
        case spaces.Discrete():
            return spaces.Discrete(space.n)
        case spaces.MultiDiscrete():
            return spaces.MultiDiscrete(space.nvec)
        case spaces.Dict():
            return spaces.Dict(
                [(str(key), convert_to_zero_based(subspace)) for key, subspace in space.items()]
            )
        case spaces.Tuple():
            return spaces.Tuple(map(convert_to_zero_based, space))
    return space


def write_seed(seed: int) -> int:
    """Reduce `seed` to a signed 32-bit integer, which is all that R and many libraries accept."""
    return seed % _INT32_LIMIT


def write_value(layout: Layout, batch: Batch) -> Any:
    """Return the value in `batch`, which has one lane."""
    value = layout.unstack(batch)[0]
    return value.tolist() if type(value) is np.ndarray else value


def read_value(layout: Layout, value: Any, label: str) -> Batch:
    """Return `value` as a batch of one lane. `label` names it in errors."""
    try:
        return layout.stack([value], label)
    except ProtocolError as error:
        raise ValueError(str(error)) from None


def _read_integers(value: Any, key: str, minimum: int) -> Array:
    numbers = np.atleast_1d(value)
    if not (
        numbers.size
        and numbers.dtype.kind in "iuf"
        and ((numbers >= minimum) & (numbers < _INT32_LIMIT)).all()
        and (numbers % 1 == 0).all()
    ):
        message = f'"{key}" must be an integer from {minimum:,} to {_INT32_LIMIT - 1:,}'
        if key == "count":
            message += f", and {_SPACE_HINT}"
        raise ValueError(message)
    return np.asarray(numbers, np.int64)


def _read_discrete_space(definition: dict[str, Any]) -> Space:
    check_keys(definition, ["count", "start"])
    counts = _read_integers(definition["count"], "count", 1)
    starts = _read_integers(definition.get("start", 0), "start", -_INT32_LIMIT)
    starts = np.broadcast_to(starts, counts.shape)
    if counts.size == 1:
        return spaces.Discrete(counts.item(), start=starts.item())
    return spaces.MultiDiscrete(counts, start=starts)


def _read_box_space(definition: dict[str, Any]) -> Space:
    check_keys(definition, ["low", "high", "shape", "dtype"])
    if not definition:
        raise ValueError(_SPACE_HINT)
    if (dtype := unwrap_singleton(definition.get("dtype", "float64"))) not in _DTYPES:
        hint = format_suggestion(str(dtype), _DTYPES)
        raise ValueError(f"the dtype {dtype!r:.40} is not supported. {hint}")
    low = _read_bounds(definition.get("low"), "low", -math.inf)
    high = _read_bounds(definition.get("high"), "high", math.inf)
    shape = max(low.shape, high.shape, key=math.prod)
    if "shape" in definition:
        shape = tuple(_read_integers(definition["shape"], "shape", 1).tolist())
    check_space_size(1, math.prod(shape) * np.dtype(dtype).itemsize)
    if not {low.shape, high.shape} <= {(1,), shape}:
        raise ValueError(f'"low" and "high" each need one number, or the shape {list(shape)}')
    if not (low <= high).all():
        raise ValueError('each "low" must be at most its "high"')
    if np.dtype(dtype).kind != "f":
        dtype_range = np.iinfo(dtype)
        minimum = max(dtype_range.min, -_MAX_INTEGER_BOUND)
        maximum = min(dtype_range.max, _MAX_INTEGER_BOUND)
        low = low.clip(minimum, maximum)
        high = high.clip(minimum, maximum)
    return spaces.Box(
        np.broadcast_to(low, shape).astype(dtype),
        np.broadcast_to(high, shape).astype(dtype),
        dtype=dtype,
    )


def _read_bounds(value: Any, key: str, infinity: float) -> Array:
    """JSON has no infinity, so null stands for `infinity`."""

    def convert_item(item: Any) -> Any:
        if type(item) is list:
            return list(map(convert_item, item))
        if item is None:
            return infinity
        return _INFINITIES.get(str(item)) or read_number(item, key)

    return np.array(convert_item(wrap_in_list(value)), float)
