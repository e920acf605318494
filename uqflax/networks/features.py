"""A network's features: what its last layers read, found by following its computation."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, Var

from uqflax.data.inputs import Inputs, num_rows
from uqflax.networks.analysis import PRODUCTS, primitives

MOST_FEATURES = 1024  # Of more, evenly spaced ones are kept.
MORE_ROWS = 1031  # so many that a network which takes its batch in parts has more parts
CALLS = "jit", "remat2"

Found = tuple[Any, tuple[int, ...] | None]  # a value, and its axes of features; None is the last


def features_of(network: Callable[[Inputs], jax.Array], x: Inputs) -> jax.Array:
    """(rows, features) in float32, averaged over any tokens or pixels.

    The last layers are the products with weights that no other follows. Where one lies within a
    loop or a branch, the result of that stands in for what it reads, and failing all, the outputs.
    """
    rows = num_rows(x)
    found = _last_inputs(network, x)
    many = rows + MORE_ROWS
    more = jax.tree.map(lambda a: jax.ShapeDtypeStruct((many, *a.shape[1:]), a.dtype), x)
    wider = jax.eval_shape(lambda x: [value for value, _ in _last_inputs(network, x)], more)
    pooled = []
    for (value, axes), other in zip(found, wider, strict=True) if len(found) == len(wider) else ():
        # Sizes cannot tell rows from tokens, but only the axis of rows grows with the batch.
        sizes = list(zip(value.shape, other.shape, strict=False))
        if [(a, b) for a, b in sizes if a != b] == [(rows, many)]:
            pooled.append(_pooled(value, sizes.index((rows, many)), axes))
    features = jnp.concatenate(pooled[:-1] or [_pooled(found[-1][0], 0, None)], axis=1)
    width = features.shape[1]
    return features[:, np.linspace(0, width - 1, min(width, MOST_FEATURES)).round().astype(int)]


def _pooled(value: jax.Array, row_axis: int, axes: tuple[int, ...] | None) -> jax.Array:
    others = [axis for axis in range(value.ndim) if axis != row_axis]
    kept = others[-1:] if axes is None else axes
    averaged = [axis for axis in others if axis not in kept]
    value = jnp.real(value).astype(jnp.float32).mean(averaged, keepdims=True)
    return jnp.moveaxis(value, row_axis, 0).reshape(value.shape[row_axis], -1)


def _last_inputs(network: Callable[[Inputs], jax.Array], x: Inputs) -> list[Found]:
    """What the last layers read, and then the outputs."""
    traced = jax.make_jaxpr(lambda x: _inlined(jax.make_jaxpr(network)(x), jax.tree.leaves(x)))(x)
    jaxpr = traced.jaxpr
    behind: dict[Var, dict] = {var: {} for var in jaxpr.invars}  # for all that depends on x
    for equation in jaxpr.eqns:
        operands, name, params = equation.invars, equation.primitive.name, equation.params
        varying = [i for i, var in enumerate(operands) if isinstance(var, Var) and var in behind]
        if not varying:
            continue
        last = {var: axes for i in varying for var, axes in behind[operands[i]].items()}
        if name == "dot_general" and len(varying) == 1:
            last = {operands[varying[0]]: params["dimension_numbers"][0][varying[0]]}
        elif name == "conv_general_dilated" and varying == [0]:
            last = {operands[0]: params["dimension_numbers"].lhs_spec[1:2]}
        hides_layers = name not in PRODUCTS and primitives(_only(jaxpr, equation)) & {*PRODUCTS}
        behind |= {var: {var: None} if hides_layers else last for var in equation.outvars}
    (outputs,) = jaxpr.outvars
    wanted = [*behind.get(outputs, {}).items(), (outputs, None)]
    reading = jaxpr.replace(outvars=[var for var, _ in wanted])
    values = jax.core.eval_jaxpr(reading, traced.consts, *jax.tree.leaves(x))
    return [(value, axes) for value, (_, axes) in zip(values, wanted, strict=True)]


def _inlined(program: Any, arguments: Sequence[Any]) -> list:
    """Evaluate a jaxpr, with the steps of each `jit` and `remat` in place of the call."""
    jaxpr, constants = getattr(program, "jaxpr", program), getattr(program, "consts", ())
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))

    def read(atoms: Sequence[Any]) -> list:
        return [known[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

    for equation in jaxpr.eqns:
        if equation.primitive.name in CALLS:
            results = _inlined(equation.params["jaxpr"], read(equation.invars))
        else:
            step = _only(jaxpr, equation)
            results = jax.core.eval_jaxpr(step, [], *read(step.invars))
        known.update(zip(equation.outvars, results, strict=True))
    return read(jaxpr.outvars)


def _only(jaxpr: Jaxpr, equation: Any) -> Jaxpr:
    """The program of one of its steps."""
    inputs = [var for var in equation.invars if isinstance(var, Var)]
    return jaxpr.replace(constvars=[], invars=inputs, outvars=equation.outvars, eqns=[equation])
