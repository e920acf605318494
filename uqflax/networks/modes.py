"""How a module is called in training, in prediction and for MC dropout."""

import functools
import inspect
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx

from uqflax.errors import InputError
from uqflax.networks.template import is_narrow

# "train" turns on dropout and updates batch statistics; "dropout" turns on dropout alone.
Mode = Literal["train", "predict", "dropout"]


def call(module: nnx.Module, x: jax.Array, key: jax.Array, mode: Mode) -> Any:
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
    return module(x, **given)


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
        for _, layer in nnx.iter_modules(module):
            if isinstance(layer, nnx.BatchNorm):
                layer.__class__ = _with_stored_statistics(type(layer))


def layers_with(module: nnx.Module, flag: str) -> list[nnx.Module]:
    return [layer for _, layer in nnx.iter_modules(module) if getattr(layer, flag, None) is True]


def widen(module: nnx.Module) -> None:
    """Have the layers that were built to compute in fewer bits compute in float32."""
    for _, layer in nnx.iter_modules(module):
        for name in ("dtype", "param_dtype"):
            dtype = vars(layer).get(name)
            if isinstance(dtype, type | jnp.dtype) and is_narrow(dtype):
                setattr(layer, name, jnp.float32)


@functools.cache
def _with_stored_statistics(kind: Any) -> type[nnx.BatchNorm]:
    """A BatchNorm that ignores its caller, whose one `train` flag may also switch dropout."""

    class Stored(kind):
        def __call__(self, x: jax.Array, use_running_average: Any = None, **rest: Any) -> jax.Array:
            return super().__call__(x, use_running_average=True, **rest)

    return Stored
