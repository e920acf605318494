"""A multilayer perceptron."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from scipy.special import ndtri

from uqflax.networks.network import (
    Dense,
    Head,
    InputShape,
    Network,
    TracedDropout,
    as_float,
    one_array,
)
from uqflax.options import option

GATE_GAIN = 6.0  # Gates must move faster than other weights, to close before noise is learned.
CURVES = 3  # that a piecewise-linear code learns for each input


@jax.custom_jvp
def silu(x: jax.Array) -> jax.Array:
    """`jax.nn.silu` by way of tanh, which makes a training step on a CPU a tenth faster."""
    return x * _sigmoid(x)


@silu.defjvp
def _silu_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    (x,), (x_dot,) = primals, tangents
    gate = _sigmoid(x)
    return x * gate, x_dot * (gate + x * gate * (1 - gate))


def _sigmoid(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.promote_types(x.dtype, jnp.float32))  # In bfloat16 the sum would cancel.
    return (0.5 + 0.5 * jnp.tanh(0.5 * wide)).astype(x.dtype)


ACTIVATIONS: dict[str, Callable] = {
    "silu": silu,
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "tanh": jnp.tanh,
}


class MLP(Network):
    """Dense layers of one width. Images are flattened."""

    width: int = option(64, "Units in each hidden layer.", at_least=1, at_most=65_536)
    depth: int = option(3, "Hidden layers; 0 makes a linear model.", at_least=0, at_most=100)
    activation: str = option("silu", "The hidden layers' nonlinearity.", choices=ACTIVATIONS)
    frequencies: int = option(
        0,
        "Give the network a sine and a cosine of each input at this many learned frequencies, "
        "such as 8, for targets that change sharply with one input.",
        at_least=0,
        at_most=1024,
    )
    frequency_scale: float = option(
        1.0, "The sd of the first frequencies, in radians per sd of the input.", above=0
    )
    gates: bool = option(
        False, "Learn a scale for each input, which mutes the irrelevant ones.", omit_default=True
    )
    pieces: int = option(
        0,
        "Give the network learned functions of each input with this many linear pieces, "
        "such as 16, for targets with steps and thresholds.",
        at_least=0,
        at_most=1024,
        omit_default=True,
    )

    def build(self, inputs: InputShape, outputs: int, rngs: nnx.Rngs) -> nnx.Module:
        return Perceptron(self, int(np.prod(one_array(inputs, "mlp"))), outputs, rngs)


class Perceptron(nnx.Module):
    def __init__(self, options: MLP, inputs: int, outputs: int, rngs: nnx.Rngs):
        self.embedding = Periodic(inputs, options, rngs) if options.frequencies else None
        self.code = Piecewise(inputs, options.pieces, rngs) if options.pieces else None
        self.gates = nnx.Param(jnp.zeros(inputs, jnp.float32)) if options.gates else None
        embedded = inputs * (1 + 2 * options.frequencies + CURVES * bool(options.pieces))
        *fan_ins, last = [embedded] + [options.width] * options.depth
        self.hidden = nnx.List([Dense(size, options.width, rngs) for size in fan_ins])
        self.activation = options.activation
        self.dropout = TracedDropout(options.dropout)
        self.head = Head(last, outputs, rngs)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = as_float(x).reshape(len(x), -1)
        codes = [] if self.code is None else [self.code(x)]
        x = jnp.hstack([x if self.embedding is None else self.embedding(x), *codes])
        if self.gates is not None:
            scales = 1 + GATE_GAIN * self.gates[...]
            x *= jnp.tile(scales, x.shape[1] // len(scales))
        for layer in self.hidden:
            x = self.dropout(ACTIVATIONS[self.activation](layer(x)), rngs=rngs)
        return self.head(x)


class Periodic(nnx.Module):
    """(rows, inputs) -> the inputs, their sines and their cosines (Gorishniy et al. 2022)."""

    def __init__(self, inputs: int, options: MLP, rngs: nnx.Rngs):
        shape = options.frequencies, inputs
        # In units of the scale, so that they suit a prior with an sd of 1.
        self.frequencies = nnx.Param(jax.random.normal(rngs.params(), shape, jnp.float32))
        self.scale = options.frequency_scale

    def __call__(self, x: jax.Array) -> jax.Array:
        frequencies = self.scale * self.frequencies[...]
        phase = jnp.tile(x, len(frequencies)) * frequencies.ravel()
        return jnp.concatenate([x, jnp.sin(phase), jnp.cos(phase)], axis=-1)


class Piecewise(nnx.Module):
    """(rows, inputs) -> (rows, CURVES × inputs) learned functions of each (Gorishniy et al. 2022).

    Each piece would hold equally many standard normal values. Beyond them all a curve is flat.
    """

    def __init__(self, inputs: int, pieces: int, rngs: nnx.Rngs):
        shape = pieces, CURVES, inputs
        self.rises = nnx.Param(0.05 * jax.random.normal(rngs.params(), shape, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        rises = self.rises[...]
        knots = ndtri((np.arange(len(rises) + 1) + 0.5) / (len(rises) + 1))[:, None, None]
        starts, slopes = (a.astype(x.dtype) for a in (knots[:-1], 1 / np.diff(knots, axis=0)))
        ramps = jnp.clip((x.T - starts) * slopes, 0, 1) - 0.5  # (pieces, inputs, rows)
        return jnp.einsum("pci,pir->rci", rises, ramps).reshape(len(x), -1)
