"""Converts one lane's observation or action to and from RL-Glue's ints, doubles and chars."""

from collections.abc import Callable, Iterator

import numpy as np
from gymnasium import spaces

from rlwire.glue.arrays import Array, Batch
from rlwire.glue.errors import LimitError, ProtocolError
from rlwire.glue.spaces import Layout, Leaf
from rlwire.glue.validation.checks import ValueCheck
from rlwire.programs.rlglue import frames
from rlwire.programs.rlglue.task_spec_parser import CHARS_KEY, MAX_INT

# If a task spec cannot be parsed, a value is its RL-Glue encoding, in hexadecimal.
OPAQUE_SPACE = spaces.Dict(
    {"unread RL-Glue value": spaces.Text(2 * frames.MAX_PAYLOAD_BYTES, charset="0123456789abcdef")}
)
_LANES = np.zeros(1, np.int32)
_SKIP_NO_LANES = np.zeros(1, np.uint8)


class ArrayLayout:
    """Assigns each leaf of `layout` to one of the three arrays, in order.

    `label` is "observation" or "action".
    """

    def __init__(self, layout: Layout, label: str) -> None:
        self.int_leaves: list[Leaf] = []
        self.double_leaves: list[Leaf] = []
        self.char_leaves: list[Leaf] = []
        for leaf in layout.leaves:
            if leaf.dtype == object or (leaf.path == (CHARS_KEY,) and leaf.dtype == np.uint8):
                self.char_leaves.append(leaf)
            elif leaf.dtype.kind == "f":
                self.double_leaves.append(leaf)
            else:
                self.int_leaves.append(leaf)
        self.int_count = sum(map(_count_elements, self.int_leaves))
        self.double_count = sum(map(_count_elements, self.double_leaves))
        self.char_count = sum(map(_count_elements, self.char_leaves))
        max_count = max(self.int_count, self.double_count, self.char_count)
        if max_count > frames.MAX_COUNT:
            raise LimitError(
                f"an {label} of this task has {max_count:,} numbers of one type, but "
                f"RL-Glue programs accept at most {frames.MAX_COUNT:,}."
            )


def iterate_bounds(leaves: list[Leaf]) -> Iterator[tuple[float, float]]:
    """Yield the lower and the upper bound of each element of `leaves`."""
    for leaf in leaves:
        low, high = (bound + _get_start_values(leaf) for bound in leaf.bounds())
        yield from zip(low.tolist(), high.tolist(), strict=True)


def _count_elements(leaf: Leaf) -> int:
    if isinstance(space := leaf.space, spaces.Text):
        return space.max_length * max(len(char.encode()) for char in space.character_set)
    return leaf.size


def _get_start_values(leaf: Leaf) -> Array:
    """Return the value that index 0 represents in each element."""
    return np.ravel(getattr(leaf.space, "start", 0)).astype(np.int64)


class _LeafCodec:
    """Copies one leaf to and from `view`, which is its part of an encoded value."""

    def __init__(self, leaf: Leaf, view: Array, label: str) -> None:
        self._leaf = leaf
        self._label = leaf.label(label)
        self._shape = (1, *leaf.shape)
        self._is_text = leaf.dtype == object
        self._view = view if self._is_text else view.reshape(self._shape)
        start_values = _get_start_values(leaf)
        self._start_values = start_values.reshape(self._shape) if start_values.any() else None
        is_unshifted = self._start_values is None and not self._is_text
        self._can_write_directly = is_unshifted and np.can_cast(leaf.dtype, view.dtype)
        self._can_read_directly = is_unshifted and np.can_cast(view.dtype, leaf.dtype)

    def write_array(self, array: Array) -> None:
        view = self._view
        if self._can_write_directly:
            view[...] = array
        elif self._is_text:
            if len(text := array[0].encode()) > len(view):
                raise ProtocolError(f"{self._label} is longer than {self._leaf.space} allows.")
            view[:] = np.frombuffer(text.ljust(len(view), b"\0"), np.uint8)
        else:
            numbers = array if self._start_values is None else array + self._start_values
            if not -MAX_INT - 1 <= int(numbers.min()) <= int(numbers.max()) <= MAX_INT:
                raise LimitError(f"{self._label} does not fit RL-Glue's ints of 32 bits.")
            view[...] = numbers

    def read_array(self, sender: str) -> Array:
        leaf = self._leaf
        view = self._view
        if self._can_read_directly:
            return view.astype(leaf.dtype)
        if self._is_text:
            return np.array([view.tobytes().rstrip(b"\0").decode(errors="replace")], object)
        if leaf.dtype.kind == "f":
            with np.errstate(over="ignore"):  # Validation refuses infinity later.
                return view.astype(leaf.dtype)
        numbers = view if self._start_values is None else view - self._start_values
        array = numbers.astype(leaf.dtype)
        is_invalid = array != numbers
        if (counts := leaf.counts) is not None:
            is_invalid |= (numbers < 0) | (numbers >= counts.reshape(self._shape))
        if is_invalid.any():
            raise ProtocolError(
                f"{sender} sent {view[is_invalid][0]} in {self._label}, "
                f"outside {leaf.space!s:.200}."
            )
        return array


class ValueCodec:
    """Converts a batch of one lane to and from an RL-Glue value.

    Args:
        layout: The layout of the value's space.
        label: "observation" or "action".
        sender: The name, in errors, of the source of the values that are decoded.
    """

    def __init__(self, layout: Layout, label: str, sender: str) -> None:
        self._layout = layout
        self._label = label
        self._sender = sender
        self._is_opaque = layout.space == OPAQUE_SPACE
        self._check_value = ValueCheck(layout, label, sender)
        self._notify: Callable[[str], None] | None = None
        self._out_of_spec_value: bytes | None = None
        self._has_reported_out_of_spec = False
        if not self._is_opaque:
            self._allocate_buffer(ArrayLayout(layout, label))

    def allow_out_of_spec(self, notify: Callable[[str], None]) -> None:
        """Let values that violate the task spec pass between two programs that share this codec."""
        self._notify = notify

    def encode(self, batch: Batch) -> bytes:
        """Return the RL-Glue value for `batch`."""
        if self._is_opaque:
            (texts,) = batch
            return self._encode_opaque(texts[0])
        if self._out_of_spec_value and all(
            map(np.array_equal, batch, self._create_placeholder(), strict=True)
        ):
            return self._out_of_spec_value
        for codec, array in zip(self._leaf_codecs, batch, strict=True):
            codec.write_array(array)
        return bytes(self._buffer)

    def decode(self, value: bytes) -> Batch:
        """Return the batch for a well-formed `value`. The caller checks its numbers' ranges."""
        if self._notify is None:
            return self._decode_leaves(value)
        try:
            self._out_of_spec_value = None
            return self.decode_checked(value)
        except ProtocolError as error:
            if not self._has_reported_out_of_spec:
                self._has_reported_out_of_spec = True
                self._notify(f"{error} It is forwarded unchanged, but --record cannot store it.")
            self._out_of_spec_value = value
            return self._create_placeholder()

    def decode_checked(self, value: bytes) -> Batch:
        """Return the batch for a well-formed `value`, after checking its numbers' ranges."""
        batch = self._decode_leaves(value)
        self._check_value(_LANES, batch, _SKIP_NO_LANES)
        return batch

    def _allocate_buffer(self, arrays: ArrayLayout) -> None:
        self._counts = frames.COUNTS.pack(arrays.int_count, arrays.double_count, arrays.char_count)
        data_size = 4 * arrays.int_count + 8 * arrays.double_count + arrays.char_count
        self._buffer = bytearray(self._counts) + bytes(data_size)
        leaves_by_dtype = {
            ">i4": arrays.int_leaves,
            ">f8": arrays.double_leaves,
            "u1": arrays.char_leaves,
        }
        codecs_by_path = {}
        offset = len(self._counts)
        for dtype, leaves in leaves_by_dtype.items():
            for leaf in leaves:
                view = np.frombuffer(self._buffer, dtype, _count_elements(leaf), offset)
                codecs_by_path[leaf.path] = _LeafCodec(leaf, view, self._label)
                offset += view.nbytes
        self._leaf_codecs = [codecs_by_path[leaf.path] for leaf in self._layout.leaves]

    def _decode_leaves(self, value: bytes) -> Batch:
        if self._is_opaque:
            return (np.array([value.hex()], object),)
        if not value.startswith(self._counts):
            raise ProtocolError(
                f"{self._sender} sent an {self._label} of {frames.format_counts(value)}, "
                f"but the task spec says {frames.format_counts(self._counts)}."
            )
        self._buffer[:] = value
        return tuple([codec.read_array(self._sender) for codec in self._leaf_codecs])

    def _encode_opaque(self, hex_digits: str) -> bytes:
        try:
            if not frames.find_value_error(value := bytes.fromhex(hex_digits)):
                return value
        except ValueError:
            pass
        raise ProtocolError(
            f"the {self._label} {hex_digits!r:.40} is not an RL-Glue value. The environment's task "
            "spec could not be parsed, so only an RL-Glue agent can use it."
        )

    def _create_placeholder(self) -> Batch:
        """Return what the episode loop carries instead of a value that violates the task spec."""
        return tuple(
            np.clip(0, *leaf.bounds()).astype(leaf.dtype).reshape(1, *leaf.shape)
            for leaf in self._layout.leaves
        )
