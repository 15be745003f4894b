"""Builds an ONNX graph from nested calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from rlwire.glue import __version__

Tensor = str  # A tensor's name in the graph.

OPSET_VERSION = 18
_OPSET = helper.make_opsetid("", OPSET_VERSION)


class Graph:
    """An ONNX graph under construction.

    Example:
        `graph("Add", graph("Mul", x, 2.0), offsets)`, where `offsets` is a NumPy array.
    """

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._inputs: list[onnx.ValueInfoProto] = []
        self._outputs: list[onnx.ValueInfoProto] = []

    def __call__(self, operator: str, *operands: Any, **attributes: Any) -> Tensor:
        """Add a node, and return its first output. A non-`Tensor` operand is a constant."""
        name = f"_{operator}{len(self._nodes)}"
        outputs = [name, f"{name}_indices"] if operator == "TopK" else [name]
        inputs = [
            operand if isinstance(operand, Tensor) else self._add_constant(operand)
            for operand in operands
        ]
        self._nodes.append(helper.make_node(operator, inputs, outputs, **attributes))
        return name

    def cast(self, tensor: Tensor, dtype: DTypeLike) -> Tensor:
        """Convert `tensor` to `dtype`. A conversion to integers rounds towards zero."""
        return self("Cast", tensor, to=_to_element_type(dtype))

    def sum(self, tensor: Tensor, axis: int, keepdims: bool = False) -> Tensor:
        """Sum `tensor` along `axis`."""
        return self("ReduceSum", tensor, [axis], keepdims=int(keepdims))

    def add_input(self, name: str, dtype: DTypeLike, shape: Sequence[int]) -> Tensor:
        """Declare an input, which has a batch axis before `shape`."""
        self._inputs.append(_create_value_info(name, dtype, shape))
        return name

    def add_output(self, name: str, tensor: Tensor, dtype: DTypeLike, shape: Sequence[int]) -> None:
        """Declare `tensor` as an output, which has a batch axis before `shape`."""
        self._nodes.append(helper.make_node("Identity", [tensor], [name]))
        self._outputs.append(_create_value_info(name, dtype, shape))

    def to_bytes(self, graph_name: str) -> bytes:
        """Return the contents of an ONNX file."""
        graph = helper.make_graph(
            self._nodes, graph_name, self._inputs, self._outputs, self._constants
        )
        model = helper.make_model(
            graph,
            opset_imports=[_OPSET],
            ir_version=helper.find_min_ir_version_for([_OPSET]),
            producer_name="rlwire",
            producer_version=__version__,
        )
        return bytes(model.SerializeToString())

    def _add_constant(self, value: Any) -> Tensor:
        name = f"_constant{len(self._constants)}"
        self._constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name


def _to_element_type(dtype: DTypeLike) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def _create_value_info(name: str, dtype: DTypeLike, shape: Sequence[int]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _to_element_type(dtype), ["batch", *map(int, shape)])
