"""Images that are rotated, noisy or blurred, each at five severities."""

import dataclasses
import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.ndimage import map_coordinates

from uqflax.data.dataset import Dataset
from uqflax.data.scaling import row_chunks
from uqflax.predictive import in_chunks, padded
from uqflax.tables.memory import concatenate

SHIFTS = {
    "rotate": (5, 10, 15, 30, 60),  # degrees anticlockwise
    "noise": (0.05, 0.1, 0.2, 0.3, 0.5),  # each value's sd, as a share of its channel's range
    "blur": (1 / 64, 2 / 64, 3 / 64, 4 / 64, 6 / 64),  # the sd, as a share of the shorter side
}
VALUES_AT_ONCE = 1 << 22
RANGE_ROWS = 2048  # The range of values is that of so many, evenly spaced.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Shifted(Dataset):
    """Images whose `inputs_of` are shifted. A row's noise depends on its index alone."""

    shift: str
    amount: float
    limits: np.ndarray  # (2, channels) the least and the greatest value: black and white

    @classmethod
    def of(cls, data: Dataset, shift: str, severity: int) -> Self:
        sample = data.x[:: -(-len(data) // RANGE_ROWS)]
        limits = [sample.min(axis=0).min(axis=(0, 1)), sample.max(axis=0).max(axis=(0, 1))]
        fields = {field.name: getattr(data, field.name) for field in dataclasses.fields(Dataset)}
        amount = SHIFTS[shift][severity - 1]
        return cls(**fields, shift=shift, amount=amount, limits=np.array(limits, np.float32))

    def inputs_of(self, rows: np.ndarray) -> np.ndarray:
        values, dtype = math.prod(self.schema.shape), self.x.dtype

        def shifted(chosen: np.ndarray) -> np.ndarray:
            def of_chunk(part: slice, size: int) -> jax.Array:
                indices = padded(chosen[part], size)
                images = self.x[indices].astype(np.float32)
                return _shifted(self.shift, images, indices, float(self.amount), self.limits)

            images = in_chunks(of_chunk, len(chosen), VALUES_AT_ONCE // values)
            return (images.round() if dtype.kind in "biu" else images).astype(dtype)

        parts = (shifted(rows[part]) for part in row_chunks(len(rows), values))
        return concatenate(parts, len(rows) * values * dtype.itemsize)


@functools.partial(jax.jit, static_argnames="shift")
def _shifted(
    shift: str, images: jax.Array, rows: jax.Array, amount: jax.Array, limits: jax.Array
) -> jax.Array:
    black, white = limits
    bounds = jnp.minimum(black, images), jnp.maximum(white, images)
    if shift == "rotate":
        images = black + _rotated(images - black, jnp.radians(amount))
    elif shift == "blur":
        images = _blurred(images, amount * min(images.shape[1:3]))
    else:
        keys = jax.vmap(functools.partial(jax.random.fold_in, jax.random.key(0)))(rows)
        noise = jax.vmap(lambda key: jax.random.normal(key, images.shape[1:], jnp.float32))(keys)
        images += amount * (white - black) * noise
    return images.clip(*bounds)


def _rotated(images: jax.Array, angle: jax.Array) -> jax.Array:
    """Bilinear, about the centre, with 0 beyond the edges."""
    centre = (np.array(images.shape[1:3]) - 1) / 2
    down, right = np.indices(images.shape[1:3]) - centre[:, None, None]
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    sources = centre[0] + cos * down + sin * right, centre[1] - sin * down + cos * right
    of_plane = functools.partial(map_coordinates, coordinates=sources, order=1)
    return jax.vmap(jax.vmap(of_plane, -1, -1))(images)


def _blurred(images: jax.Array, sd: jax.Array) -> jax.Array:
    """A Gaussian average of the pixels that lie within the image."""

    def weights(size: int) -> jax.Array:
        return jax.nn.softmax(-((np.arange(size)[:, None] - np.arange(size)) ** 2) / (2 * sd**2))

    down, across = map(weights, images.shape[1:3])
    return jnp.einsum("ih,nhwc,jw->nijc", down, images, across, precision="highest")
