"""A built-in agent's saved state: one line of JSON, then little-endian float64 arrays.

The arrays that the basis built in `prepare`, if any, precede the learned ones.
"""

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from rlwire.agents.linear.saved_spaces import check_saved_space, encode_saved_space
from rlwire.agents.migration import rename_basis_options
from rlwire.agents.registry import BASES
from rlwire.glue.arrays import Array, Floats
from rlwire.glue.errors import OptionError
from rlwire.glue.spaces import Layout
from rlwire.glue.task import Task

FORMAT_VERSION = 1
_MAX_HEADER_BYTES = 2**20
_DERIVED_OPTIONS = ("bounds",)  # Their defaults depend on other options, so they are named last.


class _Header(NamedTuple):
    byte_count: int  # Including the newline.
    format_version: object
    identity: dict[str, Any]
    shapes: dict[str, Any]
    prepared_shapes: dict[str, tuple[int, ...]]
    spaces: dict[str, Any]


def pack_state(
    task: Task,
    identity: Mapping[str, str],
    learned: Mapping[str, Array],
    prepared: Mapping[str, Array],
) -> bytes:
    """Serialize the arrays, with the spaces and the `identity` that define their meaning."""
    layouts = _get_layouts(task)
    header = {
        "format": FORMAT_VERSION,
        "identity": {**identity, **{key: layout.signature() for key, layout in layouts.items()}},
        "arrays": {name: array.shape for name, array in learned.items()},
        "prepared": {name: array.shape for name, array in prepared.items()},
        "spaces": {key: encode_saved_space(layout) for key, layout in layouts.items()},
    }
    contents = [array.astype("<f8").tobytes() for array in (*prepared.values(), *learned.values())]
    return b"".join([json.dumps(header).encode(), b"\n", *contents])


def unpack_state(
    state: bytes, task: Task, identity: Mapping[str, str], templates: Mapping[str, Array]
) -> tuple[dict[str, Floats], dict[str, Floats]]:
    """Return the learned and the prepared arrays, or raise `OptionError` if they do not fit.

    Args:
        state: The result of `pack_state`.
        task: The loading agent's task.
        identity: Its identity, which must agree with the saved one.
        templates: Arrays with the expected names and shapes of the learned ones.
    """
    header = _read_header(state)
    if header.format_version != FORMAT_VERSION:
        raise OptionError(
            f"saved state has format {header.format_version!s:.20}, expected {FORMAT_VERSION}. "
            "It needs a newer rlwire."
        )
    for key, layout in _get_layouts(task).items():
        signature = header.identity.pop(key, None)
        check_saved_space(layout, key.removesuffix("s"), signature, header.spaces.get(key))
    _check_identity(header.identity, identity)
    if header.shapes.keys() != templates.keys():
        raise OptionError(
            f"saved state has the arrays {list(header.shapes)!s:.200}, expected {list(templates)}."
        )
    for name, template in templates.items():
        if header.shapes[name] != list(template.shape):
            raise OptionError(
                f"array {name} has shape {header.shapes[name]!s:.80}, "
                f"expected {list(template.shape)}."
            )
    shapes = {name: template.shape for name, template in templates.items()}
    learned_offset = header.byte_count + _count_bytes(header.prepared_shapes)
    expected_bytes = learned_offset + _count_bytes(shapes)
    if len(state) != expected_bytes:
        raise OptionError(f"saved state has {len(state):,} bytes, expected {expected_bytes:,}.")
    prepared = _read_arrays(state, header.byte_count, header.prepared_shapes)
    return _read_arrays(state, learned_offset, shapes), prepared


def has_prepared_arrays(state: bytes) -> bool:
    """Return whether `state`, a built-in agent's, makes a call to `prepare` unnecessary."""
    return bool(_read_header(state).prepared_shapes)


def read_basis_options(state: bytes) -> dict[str, str]:
    """Return the options that rebuild the basis of `state`, independently of current defaults.

    The result is empty unless `state` is that of a built-in agent with a built-in basis.
    """
    try:
        identity = _read_header(state).identity
    except OptionError:
        return {}
    if identity.get("basis") not in list(BASES):
        return {}
    excluded_keys = ("agent", "observations", "actions")
    return {name: str(text) for name, text in identity.items() if name not in excluded_keys}


def _get_layouts(task: Task) -> dict[str, Layout]:
    return {"observations": task.observations, "actions": task.actions}


def _count_bytes(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return 8 * sum(map(math.prod, shapes.values()))


def _read_arrays(
    state: bytes, offset: int, shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Floats]:
    arrays = {}
    for name, shape in shapes.items():
        array = np.frombuffer(state, "<f8", math.prod(shape), offset)
        if not np.isfinite(array).all():
            raise OptionError(f"array {name} contains NaN or infinity, expected finite numbers.")
        arrays[name] = array.reshape(shape)
        offset += array.nbytes
    return arrays


def _parse_shape(lengths: Any) -> tuple[int, ...]:
    if len(lengths) > 2 or not all(type(length) is int and length > 0 for length in lengths):
        raise ValueError(lengths)
    return tuple(lengths)


def _read_header(state: bytes) -> _Header:
    line, _, _ = state[:_MAX_HEADER_BYTES].partition(b"\n")
    try:
        fields = json.loads(line)
        identity = rename_basis_options(dict(fields["identity"]))
        prepared = dict(fields.get("prepared", {}))
        return _Header(
            len(line) + 1,
            fields["format"],
            identity,
            dict(fields["arrays"]),
            {name: _parse_shape(shape) for name, shape in prepared.items()},
            dict(fields.get("spaces", {})),
        )
    except ValueError, TypeError, LookupError, RecursionError:
        raise OptionError(
            f"the data is not the saved state of a built-in agent: it starts with {line[:20]!r}, "
            "expected a JSON header."
        ) from None


def _check_identity(saved: Mapping[str, Any], expected: Mapping[str, str]) -> None:
    """Report the first few differences, since one option can change the defaults of others."""
    differences = [
        f"{key!s:.40} = {value!s:.200}, but this agent has {expected.get(key, 'none'):.200}"
        for key, value in sorted(saved.items(), key=lambda item: item[0] in _DERIVED_OPTIONS)
        if expected.get(key) != value
    ]
    if differences:
        raise OptionError(f"the state was saved with {'; '.join(differences[:4])}.")
