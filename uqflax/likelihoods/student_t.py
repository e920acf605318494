"""Heavy-tailed noise, for targets with outliers."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats

from uqflax.likelihoods.likelihood import Floored

MIN_DEGREES = 2.1  # The variance exists only above 2.
MAX_DEGREES = 100.0  # as good as Gaussian, and float32 still resolves the density

TAIL_START = 3.0
LEGENDRE, LAGUERRE = np.polynomial.legendre.leggauss(18), np.polynomial.laguerre.laggauss(24)


class StudentParameters(NamedTuple):
    mean: jax.Array
    scale: jax.Array
    degrees: jax.Array


class StudentT(Floored):
    """A mean and a scale for each row and target, and one learned ν for each target."""

    def outputs(self, targets: int) -> int:
        return 2 * targets

    def shared(self, targets: int) -> int:
        return targets

    def parameters(self, outputs: jax.Array, targets: int) -> StudentParameters:
        mean, scale, degrees = jnp.split(outputs, 3, axis=-1)
        share = jax.nn.sigmoid(3 * degrees - 3)  # ν starts near 7
        degrees = MIN_DEGREES + (MAX_DEGREES - MIN_DEGREES) * share
        return StudentParameters(mean, self.scale_from(scale), degrees)

    def log_prob(self, p: StudentParameters, y: jax.Array) -> jax.Array:
        return stats.t.logpdf(y, p.degrees, p.mean, p.scale)

    def cdf(self, p: StudentParameters, y: jax.Array) -> jax.Array:
        z = (y - p.mean) / p.scale
        tail = _beyond(jnp.abs(z), p.degrees)
        return jnp.where(z < 0, tail, 1 - tail)

    def mean(self, p: StudentParameters) -> jax.Array:
        return p.mean

    def variance(self, p: StudentParameters) -> jax.Array:
        return p.scale**2 * p.degrees / (p.degrees - 2)

    def sample(self, p: StudentParameters, key: jax.Array) -> jax.Array:
        return p.mean + p.scale * jax.random.t(key, p.degrees, p.mean.shape, p.mean.dtype)

    def with_floor(self, p: StudentParameters, least: jax.Array) -> StudentParameters:
        return p._replace(scale=jnp.maximum(p.scale, least))


def _beyond(z: jax.Array, degrees: jax.Array) -> jax.Array:
    """P(T > z) for z ≥ 0, by Gauss's quadrature. JAX's incomplete beta function is far slower."""
    peak = stats.t.pdf(0, degrees)
    near, far = jnp.minimum(z, TAIL_START), jnp.maximum(z, TAIL_START)
    # From 0 to z, the density itself is smooth.
    middle = sum(
        float(weight) * (1 + (near * float(1 + node) / 2) ** 2 / degrees) ** (-(degrees + 1) / 2)
        for node, weight in zip(*LEGENDRE, strict=True)
    )
    # In the tail, the variable is ν/2 times the rise of log(1 + t²/ν).
    x = degrees / (degrees + far**2)
    tail = sum(
        float(weight) * jax.lax.rsqrt(1 - x * jnp.exp(-2 * float(node) / degrees))
        for node, weight in zip(*LAGUERRE, strict=True)
    )
    tail *= x ** (degrees / 2) / jnp.sqrt(degrees)
    return jnp.where(z < TAIL_START, 0.5 - peak * middle * near / 2, peak * tail)
