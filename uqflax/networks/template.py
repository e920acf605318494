"""An NNX module split into its structure and plain arrays by path, and how it is called.

Optimisers, priors, samplers and files see only real arrays of 32 bits or more, so that no small
update is rounded away. The module gets each array back in the dtype that it declared.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.nnx.pytreelib import DATA_REGISTRY
from jax.extend.core.primitives import convert_element_type_p
from jax.typing import DTypeLike

from uqflax.data.inputs import Inputs
from uqflax.errors import InputError

Arrays = dict[str, Any]  # by their path in the module, such as "hidden.0.kernel"
# "train" turns on dropout and updates batch statistics; "dropout" turns on dropout alone.
Mode = Literal["train", "predict", "dropout"]


class Collection(NamedTuple):
    """One kind of a module's variables, without their values."""

    structure: Any
    specs: dict[str, jax.ShapeDtypeStruct]

    def fill(self, arrays: Arrays) -> nnx.State:
        return jax.tree.unflatten(self.structure, [arrays[path] for path in self.specs])


class Template(NamedTuple):
    """All of a module but its values."""

    graph: nnx.GraphDef
    params: Collection
    rngs: Collection
    state: Collection

    @classmethod
    def trace(cls, build: Callable[[], nnx.Module]) -> Self:
        graph, *parts = jax.eval_shape(lambda: _split(build()))
        return cls(graph, *(Collection(jax.tree.structure(part), by_path(part)) for part in parts))

    @property
    def specs(self) -> dict[str, jax.ShapeDtypeStruct]:
        return self.params.specs | self.state.specs

    @property
    def variables(self) -> dict[str, Any]:
        """By path, the variables with their types and metadata. Their values are specs."""
        parts = self.params.fill(self.specs), self.state.fill(self.specs)
        return by_path(nnx.merge_state(*parts), is_leaf=lambda node: isinstance(node, nnx.Variable))

    def from_storage(self, arrays: Arrays, dtype: DTypeLike | None = None) -> Arrays:
        """Stored arrays in the dtypes that the module declared.

        A `dtype` of float32 widens the parameters that are narrower, and any other replaces the
        dtype of all real parameters.
        """
        cast = {
            path: jnp.promote_types(spec.dtype, dtype) if dtype == jnp.float32 else dtype
            for path, spec in self.params.specs.items()
            if dtype and jnp.issubdtype(spec.dtype, jnp.floating)
        }
        return {
            path: _from_storage(arrays[path], cast.get(path, spec.dtype), spec.weak_type)
            for path, spec in self.specs.items()
        }

    def module(self, arrays: Arrays, key: jax.Array) -> nnx.Module:
        """The module with arrays from `from_storage`. `key` seeds the random streams it keeps."""

        def fresh(number: int, spec: jax.ShapeDtypeStruct) -> jax.Array:
            if not is_key(spec.dtype):
                return jnp.zeros(spec.shape, spec.dtype)
            stream = jax.random.fold_in(key, number)
            return jax.random.split(stream, spec.shape) if spec.shape else stream  # stacked blocks

        rngs = {p: fresh(i, spec) for i, (p, spec) in enumerate(self.rngs.specs.items())}
        parts = self.params.fill(arrays), self.rngs.fill(rngs), self.state.fill(arrays)
        return nnx.merge(self.graph, *parts, copy=True)


def arrays_of(module: nnx.Module) -> Arrays:
    """All but the random streams."""
    _, params, _, state = _split(module)
    return by_path(params) | by_path(state)


def to_storage(array: Any, spec: jax.ShapeDtypeStruct) -> jax.Array:
    """A key as its bits, a complex array as (..., 2) real ones, and a narrow float as float32."""
    if is_key(spec.dtype):
        return jax.random.key_data(array)
    dtype = jax.dtypes.canonicalize_dtype(spec.dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        array = jnp.asarray(array, dtype)
        return jnp.stack([array.real, array.imag], axis=-1)
    return jnp.asarray(array, jnp.float32 if _is_narrow(dtype) else dtype)


def to_host(array: Any, spec: jax.ShapeDtypeStruct) -> np.ndarray:
    """`to_storage` for a frozen array, which stays narrow since nothing is added to it."""
    if jnp.issubdtype(spec.dtype, jnp.floating):
        # JAX's arrays never change, so only the user's NumPy arrays need a copy.
        return np.array(array, spec.dtype, copy=isinstance(array, np.ndarray) or None)
    return np.asarray(to_storage(array, spec))


def stored_shape(spec: jax.ShapeDtypeStruct) -> list[int]:
    is_real = jnp.issubdtype(spec.dtype, jnp.floating)
    return list(spec.shape if is_real else jax.eval_shape(to_storage, spec, spec).shape)


def _is_narrow(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jnp.dtype(dtype).itemsize < 4


def by_path(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Arrays:
    def name(path: tuple) -> str:
        text = jax.tree_util.keystr(path, simple=True, separator=".")
        return text.removesuffix(".value").replace("/", ".")  # Files nest their arrays by "/".

    return {name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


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


def call_module(module: nnx.Module, x: Inputs, key: jax.Array, mode: Mode) -> Any:
    """Call the module with those of the usual arguments that it takes."""
    offered: dict[str, Any] = dict.fromkeys(("train", "training", "is_training"), mode != "predict")
    offered |= {"deterministic": mode == "predict", "use_running_average": mode != "train"}
    offered["rngs"] = nnx.Rngs(key)
    signature = inspect.signature(module)
    given = {name: value for name, value in offered.items() if name in signature.parameters}
    try:
        signature.bind(x, **given)
    except TypeError as error:
        raise InputError(
            f"The network cannot be called on a batch of inputs: {error}. Besides those, it can "
            f"be given only {', '.join(offered)}."
        ) from None
    # A module may change the dict that it is given, and the same inputs may be used again.
    return module(jax.tree.map(lambda array: array, x), **given)


def set_mode(module: nnx.Module, mode: Mode, all_dropout: bool = False) -> None:
    """Layers that were built with their dropout off, or their statistics fixed, stay so."""
    kind = type(module)  # An attribute may hide its `train`.
    if mode == "predict":
        kind.eval(module)
        return
    flags = ["use_running_average"] + ([] if all_dropout else ["deterministic"])
    kept = [(layer, flag) for flag in flags for layer in layers_with(module, flag)]
    kind.train(module)
    for layer, flag in kept:
        setattr(layer, flag, True)
    if mode == "dropout":
        module.set_attributes(use_running_average=True, raise_if_not_found=False)
        use_stored_statistics(layer for _, layer in nnx.iter_modules(module))


def use_stored_statistics(layers: Iterable[nnx.Module]) -> None:
    for layer in layers:
        if isinstance(layer, nnx.BatchNorm):
            layer.__class__ = _with_stored_statistics(type(layer))


def layers_with(module: nnx.Module, flag: str) -> list[nnx.Module]:
    return [layer for _, layer in nnx.iter_modules(module) if getattr(layer, flag, None) is True]


def compute_in_float32(module: nnx.Module) -> None:
    """Have the layers that were built to compute in fewer bits compute in float32."""
    for _, layer in nnx.iter_modules(module):
        for name in ("dtype", "param_dtype"):
            dtype = vars(layer).get(name)
            if isinstance(dtype, type | jnp.dtype) and _is_narrow(dtype):
                setattr(layer, name, jnp.float32)


@functools.cache
def _with_stored_statistics(kind: Any) -> type[nnx.BatchNorm]:
    """A BatchNorm that ignores its caller, whose one `train` flag may also switch dropout."""

    class Stored(kind):
        def __call__(self, x: jax.Array, use_running_average: Any = None, **rest: Any) -> jax.Array:
            return super().__call__(x, use_running_average=True, **rest)

    return Stored


def _from_storage(array: jax.Array, dtype: Any, is_weak: bool) -> jax.Array:
    """The inverse of `to_storage`."""
    if is_weak:  # As `jnp.full(3, 0.5)` is, which leaves bfloat16 activations in bfloat16.
        array = _from_storage(array, dtype, is_weak=False)
        dtype = jax.dtypes.canonicalize_dtype(dtype)
        return convert_element_type_p.bind(array, new_dtype=dtype, weak_type=True, sharding=None)
    if array.dtype == dtype:
        return array
    if is_key(dtype):
        return jax.random.wrap_key_data(array, dtype=dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating) and not jnp.iscomplexobj(array):
        array = jax.lax.complex(array[..., 0], array[..., 1])
    return jnp.asarray(array, jax.dtypes.canonicalize_dtype(dtype))


def _split(module: nnx.Module) -> tuple:
    if not isinstance(module, nnx.Module):
        raise InputError(f"A network must be a flax.nnx.Module, not {type(module).__name__}.")
    return nnx.split(module, nnx.Param, nnx.RngState, ...)


def is_key(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jax.dtypes.prng_key)
