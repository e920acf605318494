"""The base class of networks that have options, and the layers that the built-in ones share."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from uqflax.data.devices import materialised
from uqflax.errors import InputError
from uqflax.options import Options, option

# A column count, the shape of one row, or a dict of such shapes.
InputShape = int | tuple[int, ...] | dict[str, Any]


class Network(Options):
    """Options that build an NNX module, which maps a batch of inputs to (rows, outputs).

    A subclass declares its options with `option`, and overrides `build`.
    """

    dropout: float | None = option(
        None,
        "Dropout rate of the hidden layers. Default: none, unless the method needs it.",
        at_least=0,
        below=1,
    )

    def build(self, inputs: InputShape, outputs: int, rngs: nnx.Rngs) -> nnx.Module:
        """A module with fresh weights.

        `inputs` is the column count of a table, the shape of one row of any other array, such as
        (height, width, channels), or a dict of row shapes if the inputs are a dict.
        """
        raise NotImplementedError


def one_array(inputs: InputShape, network: str) -> int | tuple[int, ...]:
    """`inputs`, unless it describes a dict, which no built-in network can read."""
    if isinstance(inputs, dict):
        raise InputError(
            f"The {network} takes one array, not a dict of {', '.join(map(repr, inputs))}. "
            "Give a network of your own that reads the dict."
        )
    return inputs


def as_float(x: jax.Array) -> jax.Array:
    """Integers and booleans as float32."""
    return x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)


class TracedDropout(nnx.Dropout):
    """Dropout whose rate may be traced, so that replicas of one program can differ in it.

    Flax's own layer compares its rate with 0, which a tracer refuses. Here, None is off.
    """

    rate: Any

    def __init__(self, rate: float | None):
        super().__init__(rate or None)  # type: ignore[arg-type]

    def __call__(self, x: jax.Array, *, rngs: Any = None) -> jax.Array:  # type: ignore[override]
        if self.rate is None or self.deterministic:
            return x
        is_kept = jax.random.bernoulli(rngs.dropout(), 1 - self.rate, x.shape)
        return jnp.where(is_kept, x * jnp.asarray(1 / (1 - self.rate), x.dtype), 0)


def set_dropout_rate(module: nnx.Module, rate: float | jax.Array) -> None:
    for _, layer in nnx.iter_modules(module):
        if isinstance(layer, TracedDropout):
            layer.rate = nnx.data(rate) if isinstance(rate, jax.Array) else rate


class Dense(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        self.kernel = nnx.Param(_uniform(rngs, (inputs, outputs), std=inputs**-0.5))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return _matmul(x, self.kernel[...]) + self.bias[...]


class Head(nnx.Module):
    """A last layer. Its kernel is (outputs, inputs), since few outputs fill no vector register."""

    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        self.kernel = nnx.Param(_uniform(rngs, (outputs, inputs), std=inputs**-0.5))
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        by_output = self.kernel[...] @ x.T + self.bias[...][:, None]
        return materialised(by_output).T


def _uniform(rngs: nnx.Rngs, shape: tuple[int, int], std: float) -> jax.Array:
    return jax.random.uniform(rngs.params(), shape, jnp.float32, -1, 1) * std * 3**0.5


@jax.custom_jvp
def _matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """`x @ kernel`, whose gradient `x.T @ g` uses a real copy of `x.T`."""
    return x @ kernel


@_matmul.defjvp
def _matmul_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (x, kernel), (x_dot, kernel_dot) = primals, tangents
    return x @ kernel, x_dot @ kernel + jnp.einsum("io,ir->or", kernel_dot, materialised(x.T)).T
