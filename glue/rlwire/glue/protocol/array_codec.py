"""Encodes arrays and batches as little-endian bytes. Decoding checks each length, and copies."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlwire.glue.arrays import Array, Batch
from rlwire.glue.errors import ProtocolError
from rlwire.glue.spaces import Layout

UINT8 = np.dtype("u1")
INT32 = np.dtype("<i4")
FLOAT64 = np.dtype("<f8")

_LENGTH_PREFIX_BYTES = 4


def decode_array(data: bytes, dtype: np.dtype[Any], count: int, label: str, sender: str) -> Array:
    """Decode `data` as a flat array.

    Args:
        data: The array's bytes.
        dtype: The element type.
        count: The expected number of elements.
        label: Names the array in an error, such as "rewards".
        sender: Names the peer in an error.
    """
    if len(data) != count * dtype.itemsize:
        raise ProtocolError(
            f"{sender} sent {len(data):,} bytes of {label}, but {count:,} {dtype.name} "
            f"values take {count * dtype.itemsize:,}."
        )
    # Numba would compile each kernel a second time for a read-only array.
    return np.frombuffer(bytearray(data), dtype)


def decode_unsized_array(data: bytes, dtype: np.dtype[Any], label: str, sender: str) -> Array:
    """Like `decode_array`, for an array whose length the sender chooses."""
    return decode_array(data, dtype, len(data) // dtype.itemsize, label, sender)


class BatchCodec:
    """Encodes and decodes batches of one space.

    In an error, `label` is "observation" or "action", and `sender` names the peer.
    """

    def __init__(self, layout: Layout, label: str, sender: str) -> None:
        self._label = label
        self._sender = sender
        self._leaves = [
            (leaf, leaf.dtype.kind, leaf.size, leaf.label(label)) for leaf in layout.leaves
        ]

    @staticmethod
    def encode(batch: Batch) -> list[bytes]:
        """Return the bytes of each array in `batch`."""
        return [
            _encode_texts(array) if array.dtype.hasobject else array.tobytes() for array in batch
        ]

    def decode(self, buffers: Sequence[bytes], row_count: int) -> Batch:
        """Decode one buffer for each leaf into a batch of `row_count` rows."""
        sender = self._sender
        if len(buffers) != len(self._leaves):
            raise ProtocolError(
                f"{sender} sent {len(buffers)} {self._label} arrays, expected "
                f"{len(self._leaves)}: one for each leaf of the space, with a row for each lane."
            )
        batch = []
        for index, (leaf, dtype_kind, size, label) in enumerate(self._leaves):
            if dtype_kind == "O":
                array = _decode_texts(buffers[index], row_count, label, sender)
            elif dtype_kind == "b":
                array = decode_array(buffers[index], UINT8, row_count * size, label, sender) != 0
            else:
                array = decode_array(buffers[index], leaf.dtype, row_count * size, label, sender)
            batch.append(array.reshape(row_count, *leaf.shape) if leaf.shape else array)
        return tuple(batch)


def _encode_texts(texts: Array) -> bytes:
    return b"".join(
        len(data).to_bytes(_LENGTH_PREFIX_BYTES, "little") + data for data in map(str.encode, texts)
    )


def _decode_texts(data: bytes, count: int, label: str, sender: str) -> Array:
    texts: list[str] = []
    end = 0
    try:
        while len(texts) < count and end < len(data):
            start = end + _LENGTH_PREFIX_BYTES
            end = start + int.from_bytes(data[end:start], "little")
            texts.append(data[start:end].decode())
    except UnicodeDecodeError:
        end = -1
    if len(texts) != count or end != len(data):
        raise ProtocolError(
            f"{sender} sent an invalid {label} of {len(data):,} bytes, expected {count} strings, "
            "each a uint32 byte count followed by that many bytes of UTF-8."
        )
    return np.array(texts, object)
