"""Compares a task's spaces with those that a saved state was learned on."""

import base64
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from rlwire.glue.errors import OptionError, RlwireError
from rlwire.glue.space_comparison import describe_space_difference
from rlwire.glue.spaces import Layout, Leaf

_MAX_ENCODED_BYTES = 256 * 1024


def encode_saved_space(layout: Layout) -> str:
    """Return the space as base64 of `rlwire.v1.Space`, or "" if it is too large or unsupported."""
    from rlwire.glue.protocol.space_codec import encode_space  # Protobuf is slow to import.

    with suppress(OptionError):
        data = encode_space(layout.space).SerializeToString()
        if len(data) <= _MAX_ENCODED_BYTES:
            return base64.b64encode(data).decode()
    return ""


def check_saved_space(layout: Layout, label: str, signature: object, encoded: Any) -> None:
    """Raise `OptionError` unless `layout` is the saved space, in either floating-point precision.

    Args:
        layout: The task's space.
        label: "observation" or "action".
        signature: The saved space's signature.
        encoded: Its `encode_saved_space`. A state from version 0.2.0 or earlier has none.
    """
    if signature == layout.signature():
        return
    if encoded:
        difference = describe_space_difference(layout, _decode_saved_space(encoded, label), label)
        if difference:
            raise OptionError(f"this task does not fit the saved state: {difference}.")
    elif signature not in [_compute_signature(layout, dtype) for dtype in (np.float32, np.float64)]:
        raise OptionError(
            f"the state was saved with {label}s = {signature!s:.200}, but this task has "
            f"{layout.signature():.200}: {layout.space!s:.200}."
        )


def _decode_saved_space(encoded: Any, label: str) -> Layout:
    from rlwire.glue.protocol.services import parse
    from rlwire.glue.protocol.space_codec import decode_space
    from rlwire.v1 import task_pb2

    try:
        message = parse(task_pb2.Space, base64.b64decode(encoded), "it")
        return Layout(decode_space(message, label, "it"))
    except (RlwireError, ValueError, TypeError) as error:
        raise OptionError(f"the saved state is damaged: {error}") from None


def _compute_signature(layout: Layout, dtype: Any) -> str:
    """Return the signature that `layout` would have if its floating-point numbers had `dtype`."""
    return "; ".join(sorted(_convert_leaf(leaf, dtype).signature() for leaf in layout.leaves))


def _convert_leaf(leaf: Leaf, dtype: Any) -> Leaf:
    if not (isinstance(leaf.space, spaces.Box) and leaf.dtype.kind == "f"):
        return leaf
    with np.errstate(over="ignore"):  # Through decimal text, float32's -1.2 becomes float64's.
        low, high = (
            bound.astype(str).astype(float).astype(dtype)
            for bound in (leaf.space.low, leaf.space.high)
        )
    return replace(leaf, space=spaces.Box(low, high, leaf.shape, dtype), dtype=np.dtype(dtype))
