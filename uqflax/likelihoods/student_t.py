"""Heavy-tailed noise, for targets with outliers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy import special, stats

from uqflax.likelihoods.base import Likelihood, positive

MIN_DEGREES = 2.1  # The variance exists only above 2.
MAX_DEGREES = 100.0  # as good as Gaussian, and float32 still resolves the density


class Parameters(NamedTuple):
    mean: jax.Array
    scale: jax.Array
    degrees: jax.Array


class StudentT(Likelihood):
    """A mean and a scale for each row and target, and one learned ν for each target."""

    def outputs(self, targets: int) -> int:
        return 2 * targets

    def shared(self, targets: int) -> int:
        return targets

    def parameters(self, outputs: jax.Array, targets: int) -> Parameters:
        mean, scale, degrees = jnp.split(outputs, 3, axis=-1)
        share = jax.nn.sigmoid(3 * degrees - 3)  # ν starts near 7
        return Parameters(mean, positive(scale), MIN_DEGREES + (MAX_DEGREES - MIN_DEGREES) * share)

    def log_prob(self, p: Parameters, y: jax.Array) -> jax.Array:
        return stats.t.logpdf(y, p.degrees, p.mean, p.scale)

    def cdf(self, p: Parameters, y: jax.Array) -> jax.Array:
        z = (y - p.mean) / p.scale
        tail = special.betainc(p.degrees / 2, 0.5, p.degrees / (p.degrees + z**2)) / 2
        return jnp.where(z < 0, tail, 1 - tail)

    def mean(self, p: Parameters) -> jax.Array:
        return p.mean

    def variance(self, p: Parameters) -> jax.Array:
        return p.scale**2 * p.degrees / (p.degrees - 2)

    def sample(self, p: Parameters, key: jax.Array) -> jax.Array:
        return p.mean + p.scale * jax.random.t(key, p.degrees, p.mean.shape, p.mean.dtype)

    def with_floor(self, p: Parameters, least: jax.Array) -> Parameters:
        return p._replace(scale=jnp.maximum(p.scale, least))
