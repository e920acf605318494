"""The built-in networks for images: a small CNN and a wide residual network."""

import itertools
import math

import jax
import jax.numpy as jnp
from flax import nnx

from uqflax.errors import InputError
from uqflax.networks.convolution import Convolution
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

KERNEL_SIZE = 4  # of the CNN; a multiple of the stride, so every pixel is in equally many windows
CHANNELS = (16, 32, 64)  # of the ResNet's three stages, before widening
MOMENTUM = 0.9  # Flax's 0.99 leaves the stored statistics hundreds of steps behind the weights.


class CNN(Network):
    """Convolutions of stride 2, then one dense layer. Pooling takes five times as long on a CPU."""

    stages: int = option(
        2, "Convolutions; each halves the sides and doubles the channels.", at_least=1, at_most=10
    )
    channels: int = option(16, "Channels of the first convolution.", at_least=1, at_most=4096)
    dense_units: int = option(128, "Units after the convolutions.", at_least=1, at_most=65_536)

    def build(self, inputs: InputShape, outputs: int, rngs: nnx.Rngs) -> nnx.Module:
        return ConvNet(self, _image_shape(inputs, "cnn", self.stages), outputs, rngs)


class ConvNet(nnx.Module):
    def __init__(self, options: CNN, shape: tuple[int, int, int], outputs: int, rngs: nnx.Rngs):
        *sides, colours = shape
        channels = [colours] + [options.channels * 2**i for i in range(options.stages)]
        self.stages = nnx.List([Stage(a, b, rngs) for a, b in itertools.pairwise(channels)])
        pixels = math.prod(math.ceil(side / 2**options.stages) for side in sides)
        self.dense = Dense(pixels * channels[-1], options.dense_units, rngs)
        self.dropout = TracedDropout(options.dropout)
        self.head = Head(options.dense_units, outputs, rngs)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = as_float(x)
        for stage in self.stages:
            x = stage(x)
        x = jax.nn.relu(self.dense(x.reshape(len(x), -1)))
        return self.head(self.dropout(x, rngs=rngs))


class Stage(nnx.Module):
    def __init__(self, inputs: int, outputs: int, rngs: nnx.Rngs):
        self.convolution = Convolution(inputs, outputs, KERNEL_SIZE, 2, rngs)
        self.bias = nnx.Param(jnp.zeros(outputs, jnp.float32))

    def __call__(self, x: jax.Array) -> jax.Array:
        return jax.nn.relu(self.convolution(x) + self.bias[...])


class ResNet(Network):
    """WRN-`layers`-`widen`, so `ResNet(layers=28, widen=10)` is WRN-28-10.

    It is the pre-activation network of Zagoruyko and Komodakis (2016).
    """

    layers: int = option(10, "Layers of the resnet: 10, 16, 22, 28, ...", at_least=10, at_most=1000)
    widen: int = option(1, "Multiplies the resnet's channels.", at_least=1, at_most=64)
    blocks: str = option(
        "original",
        "baselines has those of Uncertainty Baselines, which project the shortcut before the first "
        "BatchNorm, and drop out before the second.",
        choices=("original", "baselines"),
        omit_default=True,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers % 6 != 4:
            raise InputError(f"layers must be 6n + 4, such as 10, 16 or 28, not {self.layers}.")

    def build(self, inputs: InputShape, outputs: int, rngs: nnx.Rngs) -> nnx.Module:
        *_, colours = _image_shape(inputs, "resnet", halvings=len(CHANNELS) - 1)
        return WideResNet(self, colours, outputs, rngs)


class WideResNet(nnx.Module):
    def __init__(self, options: ResNet, colours: int, outputs: int, rngs: nnx.Rngs):
        inputs = CHANNELS[0]
        self.stem = Convolution(colours, inputs, 3, 1, rngs)
        self.blocks: nnx.List = nnx.List()
        for stage, narrow in enumerate(CHANNELS):
            channels = narrow * options.widen
            for block in range((options.layers - 4) // 6):
                stride = 2 if stage > 0 and block == 0 else 1
                self.blocks.append(ResidualBlock(options, inputs, channels, stride, rngs))
                inputs = channels
        self.norm = nnx.BatchNorm(inputs, momentum=MOMENTUM, rngs=rngs)
        self.head = Head(inputs, outputs, rngs)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None = None) -> jax.Array:
        x = self.stem(as_float(x))
        for block in self.blocks:
            x = block(x, rngs)
        return self.head(jax.nn.relu(self.norm(x)).mean(axis=(1, 2)))


class ResidualBlock(nnx.Module):
    def __init__(self, options: ResNet, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs):
        self.is_original = options.blocks == "original"
        self.first_norm = nnx.BatchNorm(inputs, momentum=MOMENTUM, rngs=rngs)
        self.first = Convolution(inputs, outputs, 3, stride, rngs)
        self.second_norm = nnx.BatchNorm(outputs, momentum=MOMENTUM, rngs=rngs)
        self.dropout = TracedDropout(options.dropout)
        self.second = Convolution(outputs, outputs, 3, 1, rngs)
        keeps_shape = inputs == outputs and stride == 1
        self.projection = None if keeps_shape else Convolution(inputs, outputs, 1, stride, rngs)

    def __call__(self, x: jax.Array, rngs: nnx.Rngs | None) -> jax.Array:
        active = jax.nn.relu(self.first_norm(x))
        hidden = self.first(active)
        if self.is_original:
            hidden = self.dropout(jax.nn.relu(self.second_norm(hidden)), rngs=rngs)
        else:
            hidden = jax.nn.relu(self.second_norm(self.dropout(hidden, rngs=rngs)))
        if self.projection is not None:
            x = self.projection(active if self.is_original else x)
        return x + self.second(hidden)


def _image_shape(inputs: InputShape, network: str, halvings: int) -> tuple[int, int, int]:
    """`inputs` as (height, width, channels), for a network that halves the sides this often."""
    inputs = one_array(inputs, network)
    if not isinstance(inputs, tuple):
        raise InputError(f"The {network} needs images, but the data is a table. Use the mlp.")
    if len(inputs) != 3:
        raise InputError(
            f"The {network} needs images of shape (height, width, channels), not {inputs}. "
            "For grey images, add a last axis of length 1."
        )
    height, width, channels = inputs
    if min(height, width) < (least := 2**halvings):
        raise InputError(
            f"This {network} needs images of {least} × {least} pixels or more, not {height} × "
            f"{width}. Check that the channels are the last axis, or use a shallower network."
        )
    return height, width, channels
