"""A network's weights as one vector, in compiled code.

A `Vector` is one flat array, which is fastest. A model axis could not split that as it splits the
weights, so there it is the dict of the weights' own arrays. `jax.tree.map` serves both.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from uqflax.engine.partition import MODEL_AXIS
from uqflax.networks.architecture import Arrays

Vector: TypeAlias = Any


def as_vector(params: Arrays) -> tuple[Vector, Callable[[Vector], Arrays]]:
    """In float32, and the function that undoes this."""
    if MODEL_AXIS in jax.sharding.get_abstract_mesh().axis_names:
        return optax.tree.cast(params, jnp.float32), lambda vector: vector
    return ravel(params)


def ravel(params: Vector) -> tuple[jax.Array, Callable[[jax.Array], Vector]]:
    """(weights,) in float32 and in the order of their paths, and the function that undoes this."""
    return ravel_pytree(optax.tree.cast(params, jnp.float32))


def total(function: Callable, *vectors: Vector) -> jax.Array:
    """The sum over all weights of an elementwise function."""
    return optax.tree.sum(jax.tree.map(function, *vectors))


def normal_like(key: jax.Array, vector: Vector) -> Vector:
    """Standard normal values, which are the same in either form of the vector."""
    if not isinstance(vector, dict):
        return jax.random.normal(key, vector.shape, jnp.float32)
    noise, first = {}, 0
    for number, (path, array) in enumerate(sorted(vector.items())):
        if first + array.size <= 2**32:
            noise[path] = _normal_from(key, first, array.shape)
        else:  # No flat array is that long.
            noise[path] = jax.random.normal(jax.random.fold_in(key, number), array.shape)
        first += array.size
    return noise


def _normal_from(key: jax.Array, first: int, shape: tuple[int, ...]) -> jax.Array:
    """The values of `jax.random.normal` from this index on, without making those before it.

    JAX hashes the key with each index, as `fold_in` does, so a device computes only its own.
    """
    index = jnp.full(shape, np.uint32(first))
    for axis in range(len(shape)):
        stride = np.uint32(math.prod(shape[axis + 1 :]))
        index += stride * jax.lax.broadcasted_iota(np.uint32, shape, axis)
    words = jax.random.key_data(jnp.vectorize(jax.random.fold_in, excluded={0})(key, index))
    uniform = ((words[..., 0] ^ words[..., 1]) >> 9).astype(jnp.float32) * 2**-22 + (2**-24 - 1)
    return 2**0.5 * jax.lax.erf_inv(uniform)
