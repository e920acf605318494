"""What a network's last dense layer reads, found by following its computation."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Jaxpr, Var

from uqflax.data.inputs import Inputs
from uqflax.errors import InputError
from uqflax.networks.analysis import REARRANGEMENTS

# What may follow the product: a bias, a scale, and moves that change no value.
AFTER_PRODUCT = {"add", "sub", "mul", "div", "convert_element_type", "copy", *REARRANGEMENTS}
AFTER_PRODUCT |= {"optimization_barrier", "sharding_constraint"}


def with_features(
    apply: Callable[[Inputs], tuple[jax.Array, Any]], x: Inputs
) -> tuple[jax.Array, jax.Array, Any]:
    """The (rows, features) float32 input of the last dense layer, then the two results of `apply`.

    `apply(x)` gives (rows, width) outputs and a state, as `Method.apply` does, and runs only once.
    Outputs for each position have features for each. A network that ends otherwise is refused.
    """
    traced, shapes = jax.make_jaxpr(apply, return_shape=True)(x)
    jaxpr = traced.jaxpr
    found, axis = _last_product(jaxpr)
    extended = jaxpr.replace(outvars=[found, *jaxpr.outvars])
    features, *results = jax.core.eval_jaxpr(extended, traced.consts, *jax.tree.leaves(x))
    outputs, state = jax.tree.unflatten(jax.tree.structure(shapes), results)
    features = jnp.moveaxis(features, axis, -1).astype(jnp.float32)
    if features.shape[:-1] != outputs.shape[:-1]:
        raise InputError(
            f"The network's last dense layer reads an array of shape {features.shape} for outputs "
            f"of shape {outputs.shape}. Pool or reshape before that layer, and not after it."
        )
    return features, outputs, state


def _last_product(jaxpr: Jaxpr) -> tuple[Var, int]:
    """The value that is multiplied by weights to give the first result, and its summed axis."""
    # For each value that depends on the inputs: the products, or else the operations, behind it.
    sources: dict[Any, set] = {var: {"its inputs"} for var in jaxpr.invars}
    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, equation.invars
        varying = [i for i, var in enumerate(operands) if isinstance(var, Var) and var in sources]
        if not varying:
            continue
        latest: set = {equation.params.get("name", name)}
        if name in AFTER_PRODUCT:
            latest = set().union(*(sources[operands[i]] for i in varying))
        elif name == "dot_general" and len(varying) == 1:
            summed, batched = (axes[varying[0]] for axes in equation.params["dimension_numbers"])
            if len(summed) == 1 and not batched:
                latest = {(operands[varying[0]], summed[0])}
        sources.update(dict.fromkeys(equation.outvars, latest))
    last = sources.get(jaxpr.outvars[0], {"no input"})
    others = sorted(source for source in last if isinstance(source, str))
    if others or len(last) > 1:
        raise InputError(
            "This method needs the network's last dense layer, but the outputs come from "
            f"{' and '.join(others) or f'{len(last)} layers with different inputs'}. End the "
            "network with one nnx.Linear, outside any jit, scan or remat, with no activation."
        )
    return last.pop()
