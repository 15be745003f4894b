"""Encodes info dicts and reset options as MessagePack, never as pickles. See `server.proto`."""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from rlwire.glue import limits
from rlwire.glue.errors import LimitError, OptionError, ProtocolError
from rlwire.glue.protocol.array_codec import FLOAT64, decode_array

Infos = Sequence[Mapping[str, Any]]  # One for each lane.

_ARRAY_EXTENSION = 1
_SCALAR_EXTENSION = 2
_TUPLE_EXTENSION = 3
_TUPLE_MARKER = msgpack.ExtType(_TUPLE_EXTENSION, b"")
_TYPE_CODE_PATTERN = re.compile(r"[<>|][biufcSU][0-9]{1,9}")
_MAX_HEADER_BYTES = 1_000
_SERIALIZATION_ERRORS = (TypeError, ValueError, OverflowError)
_NUMBER_TYPES = (int, float, np.integer, np.floating, np.bool_)


def encode_info(infos: Infos) -> bytes:
    """Encode each lane's info, omitting any entry that is not serializable."""
    try:
        return _pack_value(list(infos))
    except _SERIALIZATION_ERRORS:
        return _pack_value([_filter_serializable(info) for info in infos])


def decode_info(data: bytes, lane_count: int, sender: str) -> Infos:
    """Decode the infos of `lane_count` lanes. `sender` names the peer in an error."""
    infos = _unpack_value(data, "info", sender)
    if not (
        isinstance(infos, list) and len(infos) == lane_count and set(map(type, infos)) == {dict}
    ):
        raise ProtocolError(
            f"{sender} sent info that is not a list of {lane_count} maps, one for each lane."
        )
    return infos


def encode_options(options: Mapping[str, Any]) -> bytes:
    """Encode the `options` of a reset, or raise OptionError if one is not serializable."""
    try:
        return _pack_value(options)
    except _SERIALIZATION_ERRORS as error:
        raise OptionError(
            f"the options of a reset must be numbers, text, arrays, lists and dicts: {error}."
        ) from None


def decode_options(data: bytes, sender: str) -> Mapping[str, Any]:
    """Decode the options of a reset. `sender` names the peer in an error."""
    if len(data) > limits.MAX_VALUE_BYTES:
        raise LimitError(
            f"the reset options have {len(data):,} bytes, but the limit is "
            f"{limits.format_mib(limits.MAX_VALUE_BYTES)}."
        )
    if not isinstance(options := _unpack_value(data, "reset options", sender), dict):
        raise ProtocolError(
            f"{sender} sent reset options of type {type(options).__name__}, expected a map."
        )
    return options


def encode_info_columns(infos: Infos) -> dict[str, bytes]:
    """Encode the numeric entries as float64 columns, for a client without `reads_info_data`."""
    columns: dict[str, Any] = {}
    for index, info in enumerate(infos):
        for key, value in info.items():
            if isinstance(key, str) and isinstance(value, _NUMBER_TYPES):
                if key not in columns:
                    columns[key] = np.full(len(infos), np.nan)
                columns[key][index] = value
    return {key: column.tobytes() for key, column in columns.items()}


def decode_info_columns(columns: Mapping[str, bytes], lane_count: int, sender: str) -> Infos:
    """Decode float64 columns into an info for each lane. NaN marks a missing entry."""
    infos: list[dict[str, Any]] = [{} for _ in range(lane_count)]
    for key in sorted(columns):
        values = decode_array(columns[key], FLOAT64, lane_count, f"{key:.80}", sender).tolist()
        for info, value in zip(infos, values, strict=True):
            if not math.isnan(value):
                info[key] = value
    return infos


def _pack_value(value: Any) -> bytes:
    data: bytes = msgpack.packb(value, default=_to_msgpack_type, strict_types=True)
    return data


def _to_msgpack_type(value: Any) -> Any:
    """Convert a value whose exact type MessagePack does not support."""
    if isinstance(value, np.ndarray | np.number | np.bool_):
        if not _TYPE_CODE_PATTERN.fullmatch(value.dtype.str) or hasattr(value, "mask"):
            raise TypeError(f"a {type(value).__name__} of {value.dtype} cannot be sent")
        header = " ".join([value.dtype.str, *map(str, value.shape)])
        code = _ARRAY_EXTENSION if isinstance(value, np.ndarray) else _SCALAR_EXTENSION
        return msgpack.ExtType(code, f"{header}\n".encode() + value.tobytes())
    if isinstance(value, tuple):
        return [_TUPLE_MARKER, *value]
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str):
        return str.__str__(value)
    base_type: Any
    for base_type in (int, float, bytes, list):
        if isinstance(value, base_type):
            return base_type(value)
    raise TypeError(f"a {type(value).__name__} cannot be sent")


def _filter_serializable(mapping: Mapping[Any, Any], depth: int = 0) -> dict[Any, Any]:
    serializable = {}
    for key, value in mapping.items():
        if isinstance(value, Mapping) and depth < limits.MAX_SPACE_DEPTH:
            value = _filter_serializable(value, depth + 1)
        try:
            _pack_value({key: value})
        except _SERIALIZATION_ERRORS:
            continue
        serializable[key] = value
    return serializable


def _unpack_value(data: bytes, label: str, sender: str) -> Any:
    try:
        return msgpack.unpackb(
            data, ext_hook=_decode_extension, list_hook=_decode_sequence, strict_map_key=False
        )
    except (*_SERIALIZATION_ERRORS, msgpack.UnpackException) as error:
        raise ProtocolError(
            f"{sender} sent {label} that cannot be decoded: {error!s:.200}."
        ) from None


def _decode_extension(code: int, data: bytes) -> Any:
    if code == _TUPLE_EXTENSION:
        return _TUPLE_MARKER
    if code not in (_ARRAY_EXTENSION, _SCALAR_EXTENSION):
        raise ValueError(f"the extension type is {code}, expected 1, 2 or 3")
    header, _, payload = data.partition(b"\n")
    type_code, *shape = header[:_MAX_HEADER_BYTES].decode().split()
    if not _TYPE_CODE_PATTERN.fullmatch(type_code):
        raise ValueError(f"the type code is {type_code!r:.20}, expected one such as '<f4'")
    if type_code[1] == "U":  # NumPy accepts an invalid code point, and fails when it is read.
        payload.decode("utf-32-be" if type_code[0] == ">" else "utf-32-le", "surrogatepass")
    array = np.frombuffer(bytearray(payload), type_code).reshape(tuple(map(int, shape)))
    return array if code == _ARRAY_EXTENSION else array[()]


def _decode_sequence(items: list[Any]) -> Any:
    return tuple(items[1:]) if items and items[0] is _TUPLE_MARKER else items
