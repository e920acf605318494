"""An ONNX graph under construction."""

import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from uqflax.errors import InputError

OPSET, IR_VERSION = 18, 8  # old enough for the runtimes that people have
ROWS = "rows"


@dataclasses.dataclass(frozen=True)
class Value:
    """What depends on the inputs. Its tensor has an axis of rows before the `shape` JAX saw."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


Operand = Value | np.ndarray  # The second is a constant, and has no axis of rows.


class Graph:
    """Methods give the names of tensors. Equal nodes and equal constants are made once."""

    def __init__(self, inputs: list[Value]):
        self.inputs = inputs
        self.nodes: dict[tuple, onnx.NodeProto] = {}
        self.constants: dict[tuple, onnx.TensorProto] = {}

    def node(self, operator: str, *operands: Any, results: int = 1, **attributes: Any) -> str:
        """Its first result. An operand is a tensor's name, a `Value`, or a constant."""
        names = list(map(self.name_of, operands))
        key = operator, *names, repr(attributes)
        if key not in self.nodes:
            made = [f"{operator}_{len(self.nodes)}_{i}" for i in range(results)]
            self.nodes[key] = helper.make_node(operator, names, made, **attributes)
        return self.nodes[key].output[0]

    def name_of(self, operand: Any) -> str:
        if isinstance(operand, str | Value):
            return operand if isinstance(operand, str) else operand.name
        array = np.asarray(operand)
        key = array.shape, array.dtype, hashlib.sha256(array.tobytes()).digest()
        if key not in self.constants:
            self.constants[key] = numpy_helper.from_array(array, f"constant_{len(self.constants)}")
        return self.constants[key].name

    def reshape(self, operand: Any, shape: Iterable[int]) -> str:
        """To (rows, *shape)."""
        shape = tuple(shape)
        if isinstance(operand, Value) and operand.shape == shape:
            return operand.name
        return self.node("Reshape", operand, [-1, *shape])

    def transpose(self, operand: Any, order: Iterable[int]) -> str:
        if (order := list(map(int, order))) == sorted(order):
            return self.name_of(operand)
        return self.node("Transpose", operand, perm=order)

    def cast(self, operand: Any, dtype: Any) -> str:
        if isinstance(operand, Value) and operand.dtype == dtype:
            return operand.name
        return self.node("Cast", operand, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def with_rows(self, operand: Operand) -> str:
        """A constant is repeated for each row."""
        if isinstance(operand, Value):
            return operand.name
        rows = self.node("Shape", self.inputs[0], end=1)
        shape = self.node("Concat", rows, np.ones(operand.ndim, np.int64), axis=0)
        return self.node("Expand", operand[None], shape)

    def model(self, outputs: dict[str, Operand]) -> onnx.ModelProto:
        named = [helper.make_node("Identity", [self.with_rows(a)], [n]) for n, a in outputs.items()]
        nodes, constants = [*self.nodes.values(), *named], list(self.constants.values())
        if (size := sum(len(c.raw_data) for c in constants)) > 0.99 * onnx.checker.MAXIMUM_PROTOBUF:
            raise InputError(
                f"The weights take {size / 1e9:.1f} GB, and one ONNX file holds 2. "
                "Fit fewer members or draws."
            )
        inputs = [_declared(value.name, value) for value in self.inputs]
        results = [_declared(*item) for item in outputs.items()]
        graph = helper.make_graph(nodes, "uqflax", inputs, results, constants)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)


def untranslatable(primitive: str, case: str = "") -> InputError:
    return InputError(
        f"The model uses JAX's primitive {primitive!r}{case and ' '}{case}, which uqflax cannot "
        "translate to ONNX. Write the network without it, or call model.as_function() from JAX."
    )


def _declared(name: str, like: Operand) -> onnx.ValueInfoProto:
    dtype = helper.np_dtype_to_tensor_dtype(like.dtype)
    return helper.make_tensor_value_info(name, dtype, [ROWS, *like.shape])
