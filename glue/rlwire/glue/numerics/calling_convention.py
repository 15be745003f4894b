"""The native signature of step kernels, and the encoding of their bound arguments.

An entry point takes a pointer to the lanes, their count, and a pointer to 64-bit words. A scalar
is one word. An array is its address, its shape, and all its strides but the last.
"""

import functools
import struct
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types

from rlwire.glue.arrays import Array
from rlwire.glue.numerics.compilation import intrinsic

_LANES_POINTER = types.CPointer(types.int32)
_WORD = ir.IntType(64)
_MAX_EXTENT = 2**40  # An upper bound on shapes and strides, which lets LLVM omit overflow checks.
# For an array of rows, the numbers of rows and of entries in a row that are compiled as constants.
_CONSTANT_EXTENTS = (1,), (1, 16)
_MIN_ROW_ARRAY_DIMENSIONS = 3


def get_entry_signature(description: Any) -> tuple[Any, ...]:
    """Return the parameter types of an entry point, for a result of `describe_type`."""
    return _LANES_POINTER, types.intp, types.CPointer(_get_numba_type(description))


def encode_arguments(arguments: tuple[Any, ...]) -> Array:
    """Return the words from which `decode_arguments` builds `arguments`."""
    return np.array(list(_encode_value(arguments)), np.int64)


def format_constant_extents(value: Any) -> str:
    """Return the last two extents of each array of rows in `value`, with 0 for a variable one."""
    if isinstance(value, tuple):
        return "".join(map(format_constant_extents, value))
    if not isinstance(value, np.ndarray) or value.ndim < _MIN_ROW_ARRAY_DIMENSIONS:
        return ""
    pairs = zip(value.shape[-2:], _CONSTANT_EXTENTS, strict=True)
    return "".join(f"{extent if extent in constants else 0} " for extent, constants in pairs)


def describe_type(value: Any) -> Any:
    """Return a hashable description of the type of `value`. `numba.typeof` is far slower."""
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise ValueError(
                f"cannot bind an array with strides {value.strides}, expected C order."
            )
        return np.ndarray, value.dtype, value.ndim
    if isinstance(value, tuple):
        return tuple, *map(describe_type, value)
    return (type(value.item() if isinstance(value, np.generic) else value),)


@functools.cache
def _get_numba_type(description: Any) -> Any:
    python_type, *parameters = description
    if python_type is np.ndarray:
        dtype, dimension_count = parameters
        return types.Array(numba.from_dtype(dtype), dimension_count, "C")
    if python_type is tuple:
        return types.Tuple([_get_numba_type(member) for member in parameters])
    return numba.typeof(python_type())


def _encode_value(value: Any) -> Iterator[int]:
    """Yield the 64-bit words of `value`, in the order in which `_decode_value` reads them."""
    if isinstance(value, np.ndarray):
        yield value.ctypes.data
        yield from value.shape
        yield from value.strides[:-1]
    elif isinstance(value, tuple):
        for member in value:
            yield from _encode_value(member)
    elif isinstance(value, float | np.floating):
        yield from struct.unpack("q", struct.pack("d", value))
    elif value is not None:
        yield int(value)


def _create_array(
    context: Any, builder: Any, array_type: Any, data: Any, shape: list[Any], strides: list[Any]
) -> Any:
    """Emit the code that builds an array. `strides` omits the last axis, which is contiguous."""
    array = context.make_array(array_type)(context, builder)
    item_bytes = _WORD(context.get_abi_sizeof(context.get_data_type(array_type.dtype)))
    context.populate_array(
        array,
        data=data,
        shape=shape,
        strides=[*strides, item_bytes],
        itemsize=item_bytes,
        meminfo=None,
    )
    return array._getvalue()


def _decode_value(
    context: Any, builder: Any, value_type: Any, load_word: Any, constants: Iterator[int]
) -> Any:
    """Emit the code that builds a value of `value_type` from successive results of `load_word`."""
    if isinstance(value_type, types.Array):
        data = load_word(context.get_data_type(value_type.dtype).as_pointer())
        shape = [load_word(_WORD, _MAX_EXTENT) for _ in range(value_type.ndim)]
        strides = [load_word(_WORD, _MAX_EXTENT) for _ in range(value_type.ndim - 1)]
        if value_type.ndim >= _MIN_ROW_ARRAY_DIMENSIONS:
            for axis in (-2, -1):
                if extent := next(constants, 0):
                    shape[axis] = _WORD(extent)
        return _create_array(context, builder, value_type, data, shape, strides)
    if isinstance(value_type, types.BaseTuple):
        members = [
            _decode_value(context, builder, member, load_word, constants) for member in value_type
        ]
        return context.make_tuple(builder, value_type, members)
    if value_type == types.none:
        return context.get_dummy_value()
    if value_type == types.boolean:
        return builder.icmp_unsigned("!=", load_word(_WORD), _WORD(0))
    return load_word(context.get_value_type(value_type))


@intrinsic(python_function=None)
def decode_arguments(
    _: Any, lanes_type: Any, count_type: Any, words_type: Any, extents: Any
) -> Any:
    """Return the array of lanes, and the arguments in `words`, which points to their types.

    `extents` is a constant: the result of `format_constant_extents`, or empty.
    """
    result_type = types.Tuple([types.int32[::1], *words_type.dtype])

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        words = builder.bitcast(arguments[2], _WORD.as_pointer())
        word_count = 0
        constants = map(int, extents.literal_value.split())

        def load_word(word_type: Any, upper_bound: int = 0) -> Any:
            nonlocal word_count
            pointer = builder.gep(words, [_WORD(word_count)], inbounds=True)
            word_count += 1
            word = builder.load(builder.bitcast(pointer, word_type.as_pointer()))
            # LLVM may then move the load to the branch that needs it.
            word.set_metadata("invariant.load", builder.module.add_metadata([]))
            if upper_bound:
                bounds = builder.module.add_metadata([_WORD(0), _WORD(upper_bound)])
                word.set_metadata("range", bounds)
            return word

        lanes = _create_array(context, builder, result_type[0], arguments[0], [arguments[1]], [])
        values = [
            _decode_value(context, builder, member, load_word, constants)
            for member in words_type.dtype
        ]
        return context.make_tuple(builder, result_type, [lanes, *values])

    return result_type(lanes_type, count_type, words_type, extents), generate


@intrinsic(python_function=lambda table, index, lanes: not table[index] or table[index](lanes))
def call_kernel(_: Any, table_type: Any, index_type: Any, lanes_type: Any) -> Any:
    """Call the kernel of stage `index`, and return its result. Return True if there is none."""
    parameter_types = _LANES_POINTER, types.intp, types.voidptr

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        table = context.make_array(table_type)(context, builder, arguments[0])
        lanes = context.make_array(lanes_type)(context, builder, arguments[2])
        row = builder.gep(table.data, [builder.mul(arguments[1], _WORD(2))])
        address = builder.load(row)
        caller_block = builder.block
        with builder.if_then(builder.icmp_unsigned("!=", address, _WORD(0)), likely=True):
            function_type = context.call_conv.get_function_type(types.boolean, parameter_types)
            words = builder.load(builder.gep(row, [_WORD(1)]))
            status, result = context.call_conv.call_function(
                builder,
                builder.inttoptr(address, function_type.as_pointer()),
                types.boolean,
                parameter_types,
                [
                    lanes.data,
                    builder.extract_value(lanes.shape, 0),
                    builder.inttoptr(words, context.get_value_type(types.voidptr)),
                ],
            )
            with builder.if_then(status.is_error, likely=False):  # As with NUMBA_BOUNDSCHECK=1.
                context.call_conv.return_status_propagate(builder, status)
            callee_block = builder.block
        needs_handler = builder.phi(result.type)
        needs_handler.add_incoming(result.type(1), caller_block)
        needs_handler.add_incoming(result, callee_block)
        return needs_handler

    return types.boolean(table_type, types.intp, lanes_type), generate
