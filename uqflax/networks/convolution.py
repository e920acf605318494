"""A convolution that is fast inside the engine's scan, on every platform."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx


class Convolution(nnx.Module):
    """`nnx.Conv` with "SAME" padding and no bias, initialised for ReLU (He et al. 2015)."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int, rngs: nnx.Rngs):
        initialise = nnx.initializers.he_uniform()
        self.kernel = nnx.Param(
            initialise(rngs.params(), (size, size, inputs, outputs), jnp.float32)
        )
        self.stride = stride

    def __call__(self, x: jax.Array) -> jax.Array:
        """(rows, height, width, inputs) -> (rows, ⌈height / stride⌉, ⌈width / stride⌉, outputs)."""
        # Inside a scan, XLA's own convolution trains ten times slower on a CPU than a product.
        return jax.lax.platform_dependent(
            x.astype(self.kernel[...].dtype),  # BatchNorm hands on float32 even among bfloat16.
            self.kernel[...],
            cpu=functools.partial(by_patches, stride=self.stride),
            default=functools.partial(by_primitive, stride=self.stride),
        )


def by_primitive(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, "SAME", dimension_numbers=layout)


def by_patches(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    """The same, as one matrix product with a row for each window."""
    size, _, inputs, outputs = kernel.shape
    padding = jax.lax.padtype_to_pads(x.shape[1:3], (size, size), (stride, stride), "SAME")
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    height, width = x.shape[1] - size + 1, x.shape[2] - size + 1
    shifted = [
        x[:, down : down + height : stride, right : right + width : stride]
        for down in range(size)
        for right in range(size)
    ]
    patches = jnp.concatenate(shifted, axis=-1)
    product = patches.reshape(-1, size * size * inputs) @ kernel.reshape(-1, outputs)
    return product.reshape(*patches.shape[:3], outputs)
