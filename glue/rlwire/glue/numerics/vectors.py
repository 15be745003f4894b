"""Explicit SIMD vectors, for the loops over features that dominate a step.

For each loop that LLVM vectorizes by itself, it adds overlap checks, remainder loops and their
set-up. With few features, that code takes longer than the arithmetic, and compiles slowly. Explicit
vectors need none of it, and also fix the order of each sum.

A vector's size is a constant number of bytes, and holds at least one element. If JIT is disabled,
a vector is a NumPy array.
"""

import functools
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils, imputils

from rlwire.glue.arrays import Array
from rlwire.glue.numerics.compilation import inline, intrinsic

SCALAR_BYTES = 1
HALF_REGISTER_BYTES = 16
REGISTER_BYTES = 32
LINE_BYTES = 64  # A cache line. Rows of features are padded to a multiple of it.

_INDEX = ir.IntType(64)
_ELEMENT_INDEX = ir.IntType(32)
_FLAGS = ("nsz",)  # Numba would allow the reordering of an operation that has no flags.


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, dtype: Any, byte_count: int) -> None:
        self.dtype = dtype
        self.length = max(8 * byte_count // dtype.bitwidth, 1)
        super().__init__(f"Vector({dtype} x {self.length})")


@extending.register_model(_VectorType)
class _VectorModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: _VectorType) -> None:
        element = manager.lookup(vector_type.dtype).get_value_type()
        super().__init__(manager, vector_type, ir.VectorType(element, vector_type.length))


class _PlainRangeType(types.SimpleIteratorType):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("PlainRange", types.intp)


@extending.register_model(_PlainRangeType)
class _PlainRangeModel(extending.models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, range_type: _PlainRangeType) -> None:
        members = [
            ("counter", types.EphemeralPointer(types.intp)),
            ("stop", types.intp),
            ("step", types.intp),
        ]
        super().__init__(manager, range_type, members)


@intrinsic(python_function=range)
def plain_range(_: Any, start: Any, stop: Any, step: Any) -> Any:
    """Return a `range` that LLVM unrolls only if `stop` is constant. No argument is negative."""
    _register_range_iteration()

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        iterator = context.make_helper(builder, signature.return_type)
        before_start = builder.sub(arguments[0], arguments[2])
        iterator.counter = cgutils.alloca_once_value(builder, before_start)
        iterator.stop = arguments[1]
        iterator.step = arguments[2]
        return iterator._getvalue()

    return _PlainRangeType()(types.intp, types.intp, types.intp), generate


@functools.cache
def _register_range_iteration() -> None:
    """`plain_range` calls this, so that the kernel cache's key includes `_advance_range`."""
    implementation = imputils.iternext_impl(imputils.RefType.UNTRACKED)(_advance_range)
    extending.lower_builtin("iternext", _PlainRangeType)(implementation)


def _advance_range(context: Any, builder: Any, signature: Any, arguments: Any, result: Any) -> None:
    iterator = context.make_helper(builder, signature.args[0], arguments[0])
    next_index = builder.add(builder.load(iterator.counter), iterator.step, flags=["nsw"])
    predicate_type = ir.FunctionType(ir.IntType(1), [_INDEX])
    predicate = cgutils.get_or_insert_function(
        builder.module, predicate_type, "llvm.is.constant.i64"
    )
    is_constant = builder.call(predicate, [iterator.stop])
    index = builder.select(is_constant, next_index, _hide_value(builder, next_index))
    builder.store(index, iterator.counter)
    result.set_valid(builder.icmp_signed("<", index, iterator.stop))
    result.yield_(index)


def _hide_value(builder: Any, index: Any) -> Any:
    """Pass `index` through empty assembly, so that LLVM knows only that it is not negative."""
    hidden = builder.asm(ir.FunctionType(_INDEX, [_INDEX]), "", "=r,0", [index], False)
    hidden.attributes.add("nounwind")
    hidden.attributes.add("readnone")
    hidden.set_metadata("range", builder.module.add_metadata([_INDEX(0), _INDEX(2**62)]))
    return hidden


def _count_elements(array: Any, byte_count: int) -> int:
    return int(max(byte_count // array.itemsize, 1))


@intrinsic(python_function=_count_elements)
def get_vector_length(_: Any, array: Any, byte_count: Any) -> Any:
    """Return the number of elements of `array` in a vector of `byte_count` bytes."""
    length = _VectorType(array.dtype, byte_count.literal_value).length
    return types.intp(array, byte_count), lambda *_: _INDEX(length)


@intrinsic(lambda first, size: np.pad([first], (0, _count_elements(first, size) - 1)))
def create_vector(_: Any, first: Any, byte_count: Any) -> Any:
    """Return a vector whose first element is the float `first`, and whose others are zero."""
    vector_type = _VectorType(first, byte_count.literal_value)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        zeros = context.get_value_type(vector_type)(None)
        return builder.insert_element(zeros, arguments[0], _ELEMENT_INDEX(0))

    return vector_type(first, byte_count), generate


@intrinsic(lambda array, index, size: array[index : index + _count_elements(array, size)].copy())
def load_vector(_: Any, array: Any, index: Any, byte_count: Any) -> Any:
    """Return the elements from `index` on, of a contiguous one-dimensional `array`."""
    vector_type = _VectorType(array.dtype, byte_count.literal_value)

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        pointer = _get_pointer(context, builder, array, vector_type, arguments)
        return builder.load(pointer, align=array.dtype.bitwidth // 8)

    return vector_type(array, types.intp, byte_count), generate


@intrinsic(lambda array, index, vector: np.copyto(array[index : index + len(vector)], vector))
def store_vector(_: Any, array: Any, index: Any, vector: Any) -> Any:
    """Overwrite the elements from `index` on, of a contiguous one-dimensional `array`."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        pointer = _get_pointer(context, builder, array, vector, arguments)
        builder.store(arguments[2], pointer, align=array.dtype.bitwidth // 8)

    return types.none(array, types.intp, vector), generate


@intrinsic(python_function=operator.mul)
def multiply(_: Any, vector: Any, factor: Any) -> Any:
    """Return `vector` × `factor`, which is a vector or a scalar."""

    def emit(builder: Any, *operands: Any) -> Any:
        return builder.fmul(*operands, flags=_FLAGS)

    return _define_elementwise(emit, vector, factor)


@intrinsic(lambda vector, factor, addend: vector * factor + addend)
def multiply_add(_: Any, vector: Any, factor: Any, addend: Any) -> Any:
    """Return `vector` × `factor` + `addend`, with one rounding if the CPU can fuse them."""

    def emit(builder: Any, *operands: Any) -> Any:
        return _call_llvm_function(builder, "fmuladd", *operands)

    return _define_elementwise(emit, vector, factor, addend)


@intrinsic(
    lambda values, larger, smaller, other: np.where(abs(larger) > abs(smaller), values, other)
)
def select_by_magnitude(_: Any, values: Any, larger: Any, smaller: Any, other: Any) -> Any:
    """Return `values` where |`larger`| > |`smaller`|, and `other` elsewhere."""

    def emit(builder: Any, values: Any, larger: Any, smaller: Any, other: Any) -> Any:
        magnitudes = [_call_llvm_function(builder, "fabs", value) for value in (larger, smaller)]
        return builder.select(builder.fcmp_ordered(">", *magnitudes), values, other)

    return _define_elementwise(emit, values, larger, smaller, other)


@intrinsic(python_function=np.sum)
def sum_vector(_: Any, vector: Any) -> Any:
    """Return the sum of the elements: first of adjacent registers, and then of halves."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        def take(value: Any, start: int, length: int) -> Any:
            indices = ir.VectorType(_ELEMENT_INDEX, length)(list(range(start, start + length)))
            return builder.shuffle_vector(value, value, indices)

        length = min(_VectorType(vector.dtype, REGISTER_BYTES).length, vector.length)
        parts = [take(arguments[0], start, length) for start in range(0, vector.length, length)]
        while len(parts) > 1:
            parts = [
                builder.fadd(*pair, flags=_FLAGS)
                for pair in zip(parts[::2], parts[1::2], strict=True)
            ]
        (total,) = parts
        while length := length // 2:
            total = builder.fadd(take(total, 0, length), take(total, length, length), flags=_FLAGS)
        return builder.extract_element(total, _ELEMENT_INDEX(0))

    return vector.dtype(vector), generate


@inline
def copy_entries(source: Array, target: Array) -> None:
    """Copy the one-dimensional `source` to the start of `target`, which must not overlap it."""
    length = get_vector_length(source, LINE_BYTES)
    stop = len(source) & -length
    for j in plain_range(0, stop, length):
        store_vector(target, j, load_vector(source, j, LINE_BYTES))
    for j in plain_range(stop, len(source), 1):
        target[j] = source[j]


@intrinsic(python_function=lambda array: array.fill(0))
def clear_entries(_: Any, array: Any) -> Any:
    """Set a contiguous `array` to zero with one call, where a slice assignment expands to loops."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        fields = context.make_array(array)(context, builder, arguments[0])
        cgutils.memset(builder, fields.data, builder.mul(fields.nitems, fields.itemsize), 0)

    return types.none(array), generate


def _get_pointer(context: Any, builder: Any, array_type: Any, vector_type: Any, values: Any) -> Any:
    """Emit the address of the vector at the index `values[1]` of the array `values[0]`."""
    data = context.make_array(array_type)(context, builder, values[0]).data
    pointer_type = context.get_value_type(vector_type).as_pointer()
    return builder.bitcast(builder.gep(data, [values[1]], inbounds=True), pointer_type)


def _define_elementwise(emit: Any, vector: Any, *operands: Any) -> Any:
    """Return the signature and the generator of an operation whose scalars are broadcast."""
    operand_types = [vector if operand == vector else vector.dtype for operand in operands]

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        zeros = ir.VectorType(_ELEMENT_INDEX, vector.length)(None)
        values = []
        for argument in arguments:
            if argument.type == arguments[0].type:
                values.append(argument)
            else:
                first = builder.insert_element(arguments[0].type(None), argument, _ELEMENT_INDEX(0))
                values.append(builder.shuffle_vector(first, first, zeros))
        return emit(builder, *values)

    return vector(vector, *operand_types), generate


def _call_llvm_function(builder: Any, name: str, *operands: Any) -> Any:
    vector_type = operands[0].type
    full_name = f"llvm.{name}.v{vector_type.count}{vector_type.element.intrinsic_name}"
    function_type = ir.FunctionType(vector_type, [vector_type] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, function_type, full_name)
    return builder.call(function, operands)
