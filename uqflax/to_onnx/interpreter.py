"""Walks a jaxpr: computes what does not depend on the inputs, and translates the rest."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx
from jax.extend.core import JaxprEqn, Var
from jax.interpreters.partial_eval import dce_jaxpr

from uqflax.data.devices import float64_on_cpu
from uqflax.to_onnx.graph import Graph, Value, untranslatable
from uqflax.to_onnx.operators import OPERATORS
from uqflax.to_onnx.rewrites import REWRITES

# For each primitive that only calls a jaxpr, the parameter that holds it.
CALLS = dict.fromkeys(["jit", "remat2"], "jaxpr") | dict.fromkeys(
    ["closed_call", "custom_jvp_call", "custom_vjp_call"], "call_jaxpr"
)
IDENTITIES = {"copy", "name", "optimization_barrier", "sharding_constraint", "stop_gradient"}
DTYPES = {"bool", "int8", "int16", "int32", "int64", "uint8", "uint32", "float32", "float64"}


def translate(
    function: Callable[..., dict[str, jax.Array]], row: dict[str, jax.ShapeDtypeStruct]
) -> onnx.ModelProto:
    """`jax.vmap(function)` in ONNX, traced in 64-bit mode.

    `row` has the name, shape and dtype of each argument. The result's keys name the outputs.
    """
    graph = Graph([Value(name, spec.shape, spec.dtype) for name, spec in row.items()])
    with float64_on_cpu():
        return graph.model(_call(graph, function, *graph.inputs))


def _call(graph: Graph, function: Callable, *operands: Any, **params: Any) -> Any:
    """Translate a JAX function. It gets a tracer for each `Value`, and constants as they are."""

    def of_values(traced: list) -> Any:
        remaining = iter(traced)
        given = (next(remaining) if isinstance(a, Value) else a for a in operands)
        return function(*given, **params)

    values = [a for a in operands if isinstance(a, Value)]
    specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in values]
    program, results = jax.make_jaxpr(of_values, return_shape=True)(specs)
    live, _ = dce_jaxpr(program.jaxpr, True, instantiate=True)
    structure = jax.tree.structure(results)
    return jax.tree.unflatten(structure, _run(graph, program.replace(jaxpr=live), values))


def _run(graph: Graph, program: Any, operands: Sequence) -> list:
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    given = zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True)
    known = {var: _typed(value, var.aval) for var, value in given}

    def read(atoms: Sequence) -> list:
        return [known[a] if isinstance(a, Var) else _typed(a.val, a.aval) for a in atoms]

    for equation in jaxpr.eqns:
        results = _step(graph, equation, read(equation.invars))
        for var, result in zip(equation.outvars, results, strict=True):
            known[var] = _typed(result, var.aval)
    return read(jaxpr.outvars)


def _typed(value: Any, aval: Any) -> Any:
    """A constant as a NumPy array, unless it is a random key."""
    is_kept = isinstance(value, Value) or jnp.issubdtype(aval.dtype, jax.dtypes.prng_key)
    return value if is_kept else np.asarray(value, aval.dtype)


def _step(graph: Graph, equation: JaxprEqn, operands: list) -> list:
    name, params = equation.primitive.name, equation.params
    results: list = [var.aval for var in equation.outvars]
    if name in IDENTITIES:
        return operands
    if name in CALLS:
        return _run(graph, params[CALLS[name]], operands)
    if name == "cond":
        return _branch(graph, operands, **params)
    if not any(isinstance(a, Value) for a in operands):  # weights, scalers and dropout masks
        return jax.tree.leaves(equation.primitive.bind(*operands, **params))
    if name == "scan":
        return _unrolled(graph, operands, results, **params)
    if results and not any(result.size for result in results):
        return [np.zeros(result.shape, result.dtype) for result in results]
    if name not in REWRITES and name not in OPERATORS:
        raise untranslatable(name)
    if unknown := {str(a.dtype) for a in [*operands, *results]} - DTYPES:
        raise untranslatable(name, f"in {min(unknown)}")
    if name in REWRITES:
        return jax.tree.leaves(_call(graph, REWRITES[name], *operands, **params))
    if len(results) > 1:
        raise untranslatable(name, "on several arrays at once")
    (result,) = results
    return [Value(OPERATORS[name](graph, result, *operands, **params), result.shape, result.dtype)]


def _branch(graph: Graph, operands: list, branches: Sequence, **params: Any) -> list:
    """Rows may differ in their branch, so all are computed, as under `vmap`."""
    index, *operands = operands
    if platforms := params.get("branches_platforms"):  # The default has the plainest operations.
        index = platforms.index(None) if None in platforms else index
    if not isinstance(index, Value):
        return _run(graph, branches[int(index)], operands)
    by_branch = [_run(graph, branch, operands) for branch in branches]
    return [_call(graph, jax.lax.select_n, index, *each) for each in zip(*by_branch, strict=True)]


def _unrolled(
    graph: Graph, operands: list, results: list, jaxpr: Any, length: int, reverse: bool, **_: Any
) -> list:
    """A scan, step by step, so that each step's constants are computed now."""
    # What is scanned over, or stacked, has one more axis outside the body than within.
    whole = sum(len(a.shape) == b.ndim for a, b in zip(operands, jaxpr.in_avals, strict=True))
    carried = sum(a.ndim == b.ndim for a, b in zip(results, jaxpr.out_avals, strict=True))
    shared, carry = operands[: whole - carried], operands[whole - carried : whole]
    scanned = [_call(graph, list, a) if isinstance(a, Value) else a for a in operands[whole:]]
    steps = {}
    for i in reversed(range(length)) if reverse else range(length):
        made = _run(graph, jaxpr, [*shared, *carry, *(a[i] for a in scanned)])
        carry, steps[i] = made[:carried], made[carried:]
    by_result = zip(*map(steps.get, range(length)), strict=True)
    return [*carry, *(_call(graph, lambda *each: jnp.stack(each), *each) for each in by_result)]
