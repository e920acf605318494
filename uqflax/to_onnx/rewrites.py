"""Primitives in terms of simpler ones, in JAX. A rule takes a primitive's operands and parameters.

Operands that depend on the inputs come as tracers, and the others as NumPy arrays.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from uqflax.to_onnx import special
from uqflax.to_onnx.graph import untranslatable

take_p = Primitive("take")  # x[places], for a vector x
take_p.def_abstract_eval(lambda x, places: places.update(dtype=x.dtype))


def gather(
    x: Any, starts: Any, *, dimension_numbers: Any, slice_sizes: tuple, **params: Any
) -> Any:
    """Each value's place in `x` is its slice's start, and then its place within the slice."""
    axes, within_slices = list(dimension_numbers.start_index_map), dimension_numbers.offset_dims
    places, origins = np.arange(x.size).reshape(x.shape), np.zeros(starts.shape, int)
    offsets = lax.gather(places, origins, dimension_numbers, slice_sizes, mode="clip")
    clipped = jnp.clip(starts.astype(int), 0, np.subtract(x.shape, slice_sizes)[axes])
    strides = np.array([math.prod(x.shape[axis + 1 :]) for axis in axes], int)
    first = jnp.expand_dims((clipped * strides).sum(axis=-1), within_slices)
    taken = take_p.bind(x.ravel(), first + offsets)
    if params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return taken
    is_inside = jnp.expand_dims((clipped == starts).all(axis=-1), within_slices)
    return jnp.where(is_inside, taken, np.array(params["fill_value"], x.dtype))


def moved(primitive: Primitive, data: tuple[int, ...], *operands: Any, **params: Any) -> jax.Array:
    """For a primitive that only moves the values of the operands numbered in `data`.

    Run on the places of those values, it tells where each result comes from.
    """
    if any(isinstance(a, jax.core.Tracer) for i, a in enumerate(operands) if i not in data):
        raise untranslatable(primitive.name, "at places that depend on the inputs")
    places, first = list(operands), 0
    for i in data:
        places[i] = first + np.arange(operands[i].size).reshape(operands[i].shape)
        first += operands[i].size
    values = jnp.concatenate([operands[i].ravel() for i in data])
    return take_p.bind(values, primitive.bind(*places, **params))


def scatter_add(x: Any, starts: Any, updates: Any, *, dimension_numbers: Any, **params: Any) -> Any:
    if not params["unique_indices"]:
        raise untranslatable("scatter-add", "at places that may repeat")
    zeros = np.zeros(x.shape, x.dtype)
    return x + lax.scatter(zeros, starts, updates, dimension_numbers, mode=params["mode"])


def pooled(combine: Callable, padded_with: float, x: jax.Array, **params: Any) -> jax.Array:
    """A reduction over windows, as one slice for each place within a window."""
    ends = zip(params["padding"], params["base_dilation"], strict=True)
    x = lax.pad(
        x, np.array(padded_with).astype(x.dtype), [(*pair, step - 1) for pair, step in ends]
    )
    steps = zip(params["window_dimensions"], params["window_dilation"], strict=True)
    corners = list(itertools.product(*(range(0, size * step, step) for size, step in steps)))
    extent, strides = np.subtract(x.shape, corners[-1]), params["window_strides"]
    return functools.reduce(combine, (lax.slice(x, c, list(extent + c), strides) for c in corners))


def split(x: jax.Array, *, sizes: tuple, axis: int) -> list[jax.Array]:
    ends = itertools.pairwise([0, *itertools.accumulate(map(int, sizes))])
    return [lax.slice_in_dim(x, start, stop, axis=axis) for start, stop in ends]


def stack(*arrays: Any, axis: int) -> jax.Array:
    return lax.concatenate([jnp.expand_dims(a, axis) for a in arrays], axis)


def unstack(x: jax.Array, *, axis: int) -> list[jax.Array]:
    return [lax.index_in_dim(x, i, axis, keepdims=False) for i in range(x.shape[axis])]


def integer_pow(x: jax.Array, *, y: int) -> jax.Array:
    power = functools.reduce(lax.mul, [x] * abs(y)) if y else jnp.ones_like(x)
    return 1 / power if y < 0 else power


REWRITES: dict[str, Callable] = {
    **special.FUNCTIONS,
    **{
        primitive.name: functools.partial(moved, primitive, data)
        for primitive, data in [
            (lax.dynamic_slice_p, (0,)),
            (lax.dynamic_update_slice_p, (0, 1)),
            (lax.pad_p, (0, 1)),
            (lax.rev_p, (0,)),
            (lax.scatter_p, (0, 2)),
            (lax.tile_p, (0,)),
        ]
    },
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "gather": gather,
    "integer_pow": integer_pow,
    "is_finite": lambda x: jnp.abs(x) < np.inf,
    "logistic": lambda x, **_: 1 / (1 + jnp.exp(-x)),  # onnxruntime's own is 0 in the tail.
    "ne": lambda a, b: ~lax.eq(a, b),
    "reduce_and": lambda x, axes, **_: x.astype(np.int32).min(axes).astype(bool),
    "reduce_or": lambda x, axes, **_: x.astype(np.int32).max(axes).astype(bool),
    "reduce_window_max": functools.partial(pooled, lax.max, -np.inf),
    "reduce_window_sum": functools.partial(pooled, lax.add, 0),
    "rsqrt": lambda x, **_: 1 / jnp.sqrt(x),
    "scatter-add": scatter_add,
    "split": split,
    "square": lambda x: x * x,
    "stack": stack,
    "unstack": unstack,
}
