"""The primitives that ONNX has operators for.

A rule takes the graph, the shape and dtype of the result, and the primitive's operands and
parameters, and gives the name of a tensor. The axis of rows comes first, so JAX's axis i is i + 1.
"""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from uqflax.to_onnx.graph import Graph, Operand, Value, untranslatable

ELEMENTWISE = {
    name.lower(): name
    for name in "Abs Add Ceil Cos Div Exp Floor Log Max Min Mul Neg Sign Sin Sqrt Sub Tanh".split()  # noqa: SIM905
} | {
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "lt": "Less",
    "pow": "Pow",
}
REDUCTIONS = {f"reduce_{name.lower()}": f"Reduce{name}" for name in ("Max", "Min", "Prod", "Sum")}


def _axes(axes: Iterable[int]) -> list[int]:
    return [int(axis) + 1 for axis in axes]


def _aligned(graph: Graph, out: Any, operands: Iterable[Operand]) -> list:
    """JAX lets a scalar meet an array, and ONNX would then match its rows with the last axis."""
    ones = (1,) * out.ndim
    return [graph.reshape(a, a.shape or ones) if isinstance(a, Value) else a for a in operands]


def _elementwise(operator: str, graph: Graph, out: Any, *operands: Operand, **_: Any) -> str:
    return graph.node(operator, *_aligned(graph, out, operands))


def _logical(operator: str, graph: Graph, out: Any, *operands: Operand) -> str:
    return _elementwise(
        operator if out.dtype == bool else f"Bitwise{operator}", graph, out, *operands
    )


def _reduce(operator: str, graph: Graph, out: Any, x: Value, *, axes: tuple, **_: Any) -> str:
    return graph.node(operator, x, _axes(axes), keepdims=0) if axes else x.name


def _place_of(operator: str, graph: Graph, out: Any, x: Value, *, axes: tuple, **_: Any) -> str:
    return graph.cast(graph.node(operator, x, axis=_axes(axes)[0], keepdims=0), out.dtype)


def reshape(graph: Graph, out: Any, x: Value, *, dimensions: tuple | None, **_: Any) -> str:
    return graph.reshape(
        graph.transpose(x, [0, *_axes(dimensions)]) if dimensions else x, out.shape
    )


def transpose(graph: Graph, out: Any, x: Value, *, permutation: tuple) -> str:
    return graph.transpose(x, [0, *_axes(permutation)])


def broadcast(graph: Graph, out: Any, x: Value, *, broadcast_dimensions: tuple, **_: Any) -> str:
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    shape = tuple(sizes.get(axis, 1) for axis in range(out.ndim))
    shaped = graph.reshape(x, shape)
    return shaped if shape == out.shape else graph.node("Expand", shaped, [1, *out.shape])


def concatenate(graph: Graph, out: Any, *parts: Operand, dimension: int) -> str:
    filled = (graph.with_rows(part) for part in parts if part.shape[dimension])
    return graph.node("Concat", *filled, axis=dimension + 1)


def sliced(
    graph: Graph, out: Any, x: Value, *, start_indices: tuple, limit_indices: tuple, strides: Any
) -> str:
    if x.shape == out.shape:
        return x.name
    axes, strides = _axes(range(out.ndim)), strides or [1] * out.ndim
    return graph.node(
        "Slice", x, *np.array([start_indices, limit_indices, axes, strides], np.int64)
    )


def take(graph: Graph, out: Any, x: Operand, places: Operand) -> str:
    if isinstance(x, Value) and isinstance(places, Value):
        flat = graph.reshape(places, [out.size])
        return graph.reshape(graph.node("GatherElements", x, flat, axis=1), out.shape)
    return graph.node("Gather", x, places, axis=int(isinstance(x, Value)))


def select(graph: Graph, out: Any, which: Operand, *cases: Operand) -> str:
    # onnxruntime selects no booleans.
    dtype = out.dtype if out.dtype.itemsize >= 4 else np.dtype(np.int32)
    which, *aligned = _aligned(graph, out, [which, *cases])
    chosen, *others = aligned if dtype == out.dtype else (graph.cast(a, dtype) for a in aligned)
    for number, case in enumerate(others, start=1):
        is_case = graph.cast(which, bool)
        if len(cases) > 2:
            is_case = graph.node("Equal", graph.cast(which, np.int64), number)
        chosen = graph.node("Where", is_case, case, chosen)
    return graph.cast(Value(graph.name_of(chosen), out.shape, dtype), out.dtype)


def rounded(graph: Graph, out: Any, x: Value, *, rounding_method: Any) -> str:
    if rounding_method.name != "TO_NEAREST_EVEN":
        raise untranslatable("round", "with halves away from zero")
    return graph.node("Round", x)


def product(graph: Graph, out: Any, a: Any, b: Any, *, dimension_numbers: tuple, **_: Any) -> str:
    """One MatMul. Against weights, the rows join the rows of the matrix, and not its batch."""
    (a_summed, b_summed), (a_batch, b_batch) = dimension_numbers
    if is_swapped := not isinstance(a, Value):
        a, a_summed, a_batch, b, b_summed, b_batch = b, b_summed, b_batch, a, a_summed, a_batch
    a_free = [i for i in range(len(a.shape)) if i not in (*a_summed, *a_batch)]
    b_free = [i for i in range(len(b.shape)) if i not in (*b_summed, *b_batch)]
    batch, summed, left = ([a.shape[i] for i in axes] for axes in (a_batch, a_summed, a_free))
    right = [b.shape[i] for i in b_free]
    inner, columns = math.prod(summed), math.prod(right)
    if isinstance(b, Value):
        b = graph.transpose(graph.cast(b, out.dtype), [0, *_axes([*b_batch, *b_summed, *b_free])])
        b = graph.reshape(b, [*batch, inner, columns])
        place, matrices = 0, [-1, *batch, math.prod(left), inner]
    else:
        b = b.astype(out.dtype).transpose([*b_batch, *b_summed, *b_free])
        b = b.reshape(*batch, inner, columns)
        place, matrices = len(batch), [*batch, -1, inner]
    order = np.insert(_axes([*a_batch, *a_free, *a_summed]), place, 0)
    a = graph.node("Reshape", graph.transpose(graph.cast(a, out.dtype), order), matrices)
    shape = np.insert(np.array([*batch, *left, *right], np.int64), place, -1)
    result = graph.node("Reshape", graph.node("MatMul", a, b), shape)
    axes = np.delete(np.arange(len(shape)), place)
    of_batch, of_a, of_b = np.split(axes, np.cumsum([len(batch), len(left)]))
    free = [*of_b, *of_a] if is_swapped else [*of_a, *of_b]
    return graph.transpose(result, [place, *of_batch, *free])


def convolution(graph: Graph, out: Any, x: Operand, kernel: Operand, **params: Any) -> str:
    is_plain = params["batch_group_count"] == 1 and set(params["lhs_dilation"]) == {1}
    if isinstance(kernel, Value) or not is_plain or out.dtype != np.float32:
        case = "as other than a plain float32 convolution of inputs with weights"
        raise untranslatable("conv_general_dilated", case)
    x_order, kernel_order, out_order = params["dimension_numbers"]
    images = graph.transpose(x, [0, *_axes(x_order)])
    result = graph.node(
        "Conv",
        graph.reshape(images, [x.shape[axis] for axis in x_order[1:]]),
        kernel.transpose(kernel_order),
        strides=params["window_strides"],
        pads=np.transpose(params["padding"]).ravel().tolist(),
        dilations=params["rhs_dilation"],
        group=params["feature_group_count"],
    )
    result = graph.reshape(result, [out.shape[axis] for axis in out_order])
    return graph.transpose(result, [0, *_axes(np.argsort(out_order))])


def sort(graph: Graph, out: Any, x: Value, *, dimension: int, **_: Any) -> str:
    return graph.node("TopK", x, [x.shape[dimension]], axis=dimension + 1, largest=0, results=2)


def cumsum(graph: Graph, out: Any, x: Value, *, axis: int, reverse: bool) -> str:
    return graph.node("CumSum", x, axis + 1, reverse=int(reverse))


OPERATORS: dict[str, Callable[..., str]] = {
    **{name: functools.partial(_elementwise, operator) for name, operator in ELEMENTWISE.items()},
    **{name: functools.partial(_reduce, operator) for name, operator in REDUCTIONS.items()},
    **{name.lower(): functools.partial(_logical, name) for name in ("And", "Not", "Or", "Xor")},
    **{name.lower(): functools.partial(_place_of, name) for name in ("ArgMax", "ArgMin")},
    "broadcast_in_dim": broadcast,
    "concatenate": concatenate,
    "conv_general_dilated": convolution,
    "convert_element_type": lambda graph, out, x, **_: graph.cast(x, out.dtype),
    "cumsum": cumsum,
    "dot_general": product,
    "reshape": reshape,
    "round": rounded,
    "select_n": select,
    "slice": sliced,
    "sort": sort,
    "squeeze": lambda graph, out, x, **_: graph.reshape(x, out.shape),
    "take": take,
    "transpose": transpose,
}
