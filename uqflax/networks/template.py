"""A module taken apart into its structure and plain arrays by path, and put together again.

Optimisers, priors, samplers and files see only real arrays of 32 bits or more, so that no small
update is rounded away. The module gets each array back in the dtype that it declared.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.pytreelib import DATA_REGISTRY
from jax.extend.core.primitives import convert_element_type_p

from uqflax.errors import InputError

Arrays = dict[str, Any]


class Part(NamedTuple):
    structure: Any
    likes: Arrays  # the shape and dtype at each path

    def filled(self, arrays: Arrays) -> Any:
        return jax.tree.unflatten(self.structure, [arrays[path] for path in self.likes])


class Template(NamedTuple):
    """All of a module but its values."""

    graph: Any
    params: Part
    streams: Part
    state: Part

    @classmethod
    def of(cls, build: Callable[[], nnx.Module]) -> Self:
        graph, *parts = jax.eval_shape(lambda: _split(build()))
        return cls(graph, *(Part(jax.tree.structure(part), by_path(part)) for part in parts))

    @property
    def likes(self) -> Arrays:
        return self.params.likes | self.state.likes

    def declared(self, arrays: Arrays, dtype: Any = None) -> Arrays:
        """Held arrays as the module takes them. A `dtype` of float32 widens the parameters that
        are narrower, and any other replaces that of all real ones."""
        cast = {
            path: jnp.promote_types(like.dtype, dtype) if dtype == jnp.float32 else dtype
            for path, like in self.params.likes.items()
            if dtype and jnp.issubdtype(like.dtype, jnp.floating)
        }
        return {
            path: _declared(arrays[path], cast.get(path, like.dtype), like.weak_type)
            for path, like in self.likes.items()
        }

    def module(self, arrays: Arrays, key: jax.Array) -> nnx.Module:
        """The module with these declared arrays. `key` seeds the random streams that it stores."""

        def fresh(number: int, like: Any) -> jax.Array:
            if not _is_key(like.dtype):
                return jnp.zeros(like.shape, like.dtype)
            own = jax.random.fold_in(key, number)
            return jax.random.split(own, like.shape) if like.shape else own  # stacked blocks

        streams = {p: fresh(i, like) for i, (p, like) in enumerate(self.streams.likes.items())}
        parts = self.params.filled(arrays), self.streams.filled(streams), self.state.filled(arrays)
        return nnx.merge(self.graph, *parts, copy=True)


def arrays_of(module: nnx.Module) -> Arrays:
    """All but the random streams."""
    _, params, _, state = _split(module)
    return by_path(params) | by_path(state)


def held(array: Any, like: Any) -> jax.Array:
    """A key as its bits, a complex array as (..., 2) real ones, and a narrow float as float32."""
    if _is_key(like.dtype):
        return jax.random.key_data(array)
    dtype = jax.dtypes.canonicalize_dtype(like.dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        array = jnp.asarray(array, dtype)
        return jnp.stack([array.real, array.imag], axis=-1)
    return jnp.asarray(array, jnp.float32 if is_narrow(dtype) else dtype)


def is_narrow(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def by_path(tree: Any) -> Arrays:
    def name(path: tuple) -> str:
        text = jax.tree_util.keystr(path, simple=True, separator=".")
        return text.removesuffix(".value").replace("/", ".")  # Files nest their arrays by "/".

    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


@contextlib.contextmanager
def tracers_as_arrays() -> Iterator[None]:
    """Flax takes an array attribute as data, but the tracer that stands for it as structure.

    `nnx.register_data_type` cannot be undone, and would change the user's own Flax code.
    """
    added = set(jax.core.Tracer.__subclasses__()) - DATA_REGISTRY
    DATA_REGISTRY.update(added)
    try:
        yield
    finally:
        DATA_REGISTRY.difference_update(added)


def _declared(array: Any, dtype: Any, is_weak: bool) -> Any:
    """The inverse of `held`."""
    if is_weak:  # As `jnp.full(3, 0.5)` is, which leaves bfloat16 activations in bfloat16.
        array = _declared(array, dtype, is_weak=False)
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return convert_element_type_p.bind(array, new_dtype=dtype, weak_type=True, sharding=None)
    if array.dtype == dtype:
        return array
    if _is_key(dtype):
        return jax.random.wrap_key_data(array, dtype=dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating) and not jnp.iscomplexobj(array):
        array = jax.lax.complex(array[..., 0], array[..., 1])
    return jnp.asarray(array, jax.dtypes.canonicalize_dtype(dtype))


def _split(module: nnx.Module) -> tuple:
    if not isinstance(module, nnx.Module):
        raise InputError(f"A network must be a flax.nnx.Module, not {type(module).__name__}.")
    return nnx.split(module, nnx.Param, nnx.RngState, ...)


def _is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)
