"""Encodes Gymnasium spaces as messages. A decoded space equals the original, and samples equally.

Decoding checks the size limits before it allocates anything.
"""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Array
from rlwire.glue.errors import OptionError, ProtocolError, RlwireError
from rlwire.glue.spaces import Space, check_space_size
from rlwire.v1 import task_pb2

_DTYPES: dict[int, np.dtype[Any]] = {
    number: np.dtype(name.removeprefix("DATA_TYPE_").lower())
    for name, number in task_pb2.DataType.items()
    if number != task_pb2.DATA_TYPE_UNSPECIFIED
}
_DATA_TYPES: dict[np.dtype[Any], Any] = {dtype: number for number, dtype in _DTYPES.items()}
_MAX_AXIS_COUNT = 31
_MAX_EXACT_DOUBLE = 2**53


def encode_space(space: Space) -> task_pb2.Space:
    """Encode a space of a type that `Layout` accepts."""
    match space:
        case spaces.Box():
            return task_pb2.Space(box=_encode_box(space))
        case spaces.Discrete():
            discrete = task_pb2.Discrete(
                count=int(space.n), start=int(space.start), data_type=_encode_discrete_dtype(space)
            )
            return task_pb2.Space(discrete=discrete)
        case spaces.MultiDiscrete():
            multi_discrete = task_pb2.MultiDiscrete(
                counts=space.nvec.ravel().tolist(),
                starts=space.start.ravel().tolist(),
                shape=space.shape,
                data_type=_encode_discrete_dtype(space),
            )
            return task_pb2.Space(multi_discrete=multi_discrete)
        case spaces.MultiBinary():
            is_one_tuple = isinstance(space.n, tuple) and len(space.n) == 1
            multi_binary = task_pb2.MultiBinary(shape=space.shape, shape_is_tuple=is_one_tuple)
            return task_pb2.Space(multi_binary=multi_binary)
        case spaces.Text():
            text = task_pb2.Text(
                min_length=space.min_length,
                max_length=space.max_length,
                characters="".join(space.character_list),  # `space.characters` is sorted.
            )
            return task_pb2.Space(text=text)
        case spaces.Tuple():
            return task_pb2.Space(tuple=task_pb2.Composite(parts=map(encode_space, space.spaces)))
    assert isinstance(space, spaces.Dict)
    parts = [_encode_dict_item(key, subspace) for key, subspace in space.spaces.items()]
    return task_pb2.Space(dict=task_pb2.Composite(parts=parts))


def _encode_dict_item(key: object, space: Space) -> task_pb2.Space:
    message = encode_space(space)
    if isinstance(key, str):
        message.name = key
    elif isinstance(key, int | np.integer):
        message.name = str(int(key))
        message.numbered = True
    else:
        raise OptionError(f"a Dict space has the key {key!r:.80}, expected a string or an integer.")
    return message


def _encode_dtype(space: Space) -> Any:
    if (dtype := np.dtype(space.dtype)) not in _DATA_TYPES:
        raise OptionError(
            f"a {type(space).__name__} space has the dtype {dtype}, expected one of "
            f"{', '.join(map(str, _DATA_TYPES))}."
        )
    return _DATA_TYPES[dtype]


def _encode_discrete_dtype(space: Space) -> Any:
    return task_pb2.DATA_TYPE_UNSPECIFIED if space.dtype == np.int64 else _encode_dtype(space)


def _encode_box(space: spaces.Box) -> task_pb2.Box:
    box = task_pb2.Box(data_type=_encode_dtype(space), shape=space.shape)
    low = space.low.astype(float).ravel()
    high = space.high.astype(float).ravel()
    if space.low.dtype.kind in "iu" and np.abs([low, high]).max(initial=0) >= _MAX_EXACT_DOUBLE:
        box.exact_bounds = space.low.tobytes() + space.high.tobytes()
    if space.low.dtype.kind == "i":
        # Gymnasium stores an infinite integer bound as the dtype's extreme value and a flag.
        dtype_range = np.iinfo(space.low.dtype.name)
        low[np.ravel(~space.bounded_below & (space.low == dtype_range.min))] = -np.inf
        high[np.ravel(~space.bounded_above & (space.high == dtype_range.max))] = np.inf
    for field, bound in ((box.low, low), (box.high, high)):
        is_uniform = (bound == bound[:1]).all()
        field.extend((bound[:1] if is_uniform else bound).tolist())
    return box


def decode_space(message: task_pb2.Space, label: str, sender: str) -> Space:
    """Decode and validate a space.

    Args:
        message: The encoded space.
        label: "observation" or "action", for an error message.
        sender: Names the peer in an error message.

    Raises:
        LimitError: The space exceeds a size limit.
        ProtocolError: The message is not a valid space.
    """
    try:
        leaves = list(_iter_leaves(message, 0))
        check_space_size(len(leaves), sum(map(_compute_lane_bytes, leaves)))
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            return _build_space(message)
    except RlwireError:
        raise
    except (ValueError, TypeError, LookupError, OverflowError, AssertionError) as error:
        raise ProtocolError(f"{sender} sent an invalid {label} space: {error!s:.200}.") from None


def _iter_leaves(message: task_pb2.Space, depth: int) -> Iterator[task_pb2.Space]:
    check_space_size(0, 0, depth)
    kind = message.WhichOneof("kind")
    if kind not in ("tuple", "dict"):
        yield message
        return
    parts = getattr(message, kind).parts
    if not parts:
        raise ValueError(f"{kind}.parts is empty")
    check_space_size(len(parts), 0)
    for part in parts:
        yield from _iter_leaves(part, depth + 1)


def _compute_lane_bytes(leaf: task_pb2.Space) -> int:
    match leaf.WhichOneof("kind"):
        case "box":
            dtype = _decode_dtype(leaf.box.data_type, np.float64)
            return _count_elements(leaf.box.shape) * dtype.itemsize
        case "discrete":
            return 4
        case "multi_discrete":
            return 4 * len(leaf.multi_discrete.counts)
        case "multi_binary":
            return _count_elements(leaf.multi_binary.shape)
    return leaf.text.max_length


def _count_elements(shape: Sequence[int]) -> int:
    if len(shape) > _MAX_AXIS_COUNT:
        raise ValueError(f"shape has {len(shape)} axes, expected at most {_MAX_AXIS_COUNT}")
    if 0 in shape:
        raise ValueError(f"shape is {list(shape)}, expected no axis of length 0")
    return math.prod(shape)


def _decode_dtype(data_type: int, default: type) -> np.dtype[Any]:
    if data_type == task_pb2.DATA_TYPE_UNSPECIFIED:
        return np.dtype(default)
    if data_type not in _DTYPES:
        raise ValueError(f"data_type is {data_type}, expected 0 to {max(_DTYPES)}")
    return _DTYPES[data_type]


def _build_space(message: task_pb2.Space) -> Space:
    match message.WhichOneof("kind"):
        case "box":
            return _build_box(message.box)
        case "discrete":
            return _build_discrete(message.discrete)
        case "multi_discrete":
            return _build_multi_discrete(message.multi_discrete)
        case "multi_binary":
            shape = list(message.multi_binary.shape)
            is_integer = len(shape) == 1 and not message.multi_binary.shape_is_tuple
            return spaces.MultiBinary(shape[0] if is_integer else shape)
        case "text":
            text = message.text
            if not text.characters:
                raise ValueError("text.characters is empty")
            return spaces.Text(text.max_length, min_length=text.min_length, charset=text.characters)
        case "tuple":
            return spaces.Tuple([_build_space(part) for part in message.tuple.parts])
        case "dict":
            items = [(_decode_key(part), _build_space(part)) for part in message.dict.parts]
            if len(dict(items)) < len(items):
                raise ValueError("dict.parts has duplicate names")
            return spaces.Dict(items)
    raise ValueError("kind is not set, expected one such as box or discrete")


def _decode_key(message: task_pb2.Space) -> Any:
    return int(message.name) if message.numbered else message.name


def _build_discrete(message: task_pb2.Discrete) -> Space:
    if not message.count:
        raise ValueError("discrete.count is 0, expected at least 1")
    dtype: Any = _decode_dtype(message.data_type, np.int64)
    return spaces.Discrete(message.count, start=message.start, dtype=dtype)


def _build_multi_discrete(message: task_pb2.MultiDiscrete) -> Space:
    dtype: Any = _decode_dtype(message.data_type, np.int64)
    counts = np.array(list(message.counts), dtype).reshape(tuple(message.shape) or -1)
    if not (counts.size and counts.all()):
        raise ValueError("multi_discrete.counts is empty or contains 0, expected positive counts")
    starts = np.array(list(message.starts), dtype).reshape(counts.shape) if message.starts else None
    return spaces.MultiDiscrete(counts, dtype, start=starts)


def _build_box(box: task_pb2.Box) -> spaces.Box:
    dtype: Any = _decode_dtype(box.data_type, np.float64)
    shape = tuple(box.shape)
    if box.exact_bounds:
        low, high = np.frombuffer(box.exact_bounds, dtype).reshape(2, *shape)
    else:
        low = _decode_bound(box.low, dtype, shape)
        high = _decode_bound(box.high, dtype, shape)
    if not np.all(low <= high):
        raise ValueError("box.low is NaN or exceeds box.high")
    space = spaces.Box(np.array(low), np.array(high), shape, dtype)
    if dtype.kind == "i" and box.low and box.high:
        space.bounded_below = _decode_bound(box.low, np.dtype(float), shape) > -np.inf
        space.bounded_above = _decode_bound(box.high, np.dtype(float), shape) < np.inf
    return space


def _decode_bound(values: Sequence[float], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    if len(values) not in (1, math.prod(shape)):
        raise ValueError(
            f"a bound has {len(values)} values, expected 1 or {math.prod(shape)} for the shape "
            f"{list(shape)}"
        )
    if dtype.kind in "iu":
        dtype_range = np.iinfo(dtype)
        clipped = [int(min(max(value, dtype_range.min), dtype_range.max)) for value in values]
        bound = np.array(clipped, dtype)
    else:
        bound = np.array(values).astype(dtype)
    return bound.reshape(shape) if len(bound) > 1 else np.broadcast_to(bound[0], shape)
