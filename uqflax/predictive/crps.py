"""The continuous ranked probability score of a mixture, in the target's units."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erf

from uqflax.likelihoods.normal import Normals
from uqflax.predictive.integral import integrate
from uqflax.predictive.mapped import Mapped
from uqflax.predictive.mixture import Mixture

MAX_PAIRED = 32  # components; beyond this, a quadrature is cheaper than the sum over pairs
NODES_PER_PAIR = 8  # that cost as much as one term of that sum
REACH = 7.0  # in sds of each component


def crps(mixture: Mixture | Mapped, y: jax.Array) -> jax.Array:
    """(rows, targets) the integral of F² below y, and of (1 - F)² above it."""
    if isinstance(mixture, Mapped):
        return mixture.crps(y)
    if isinstance(p := mixture.observed, Normals) and mixture.units.logged is None:
        return _of_normals(mixture, p, y)
    return integrate(mixture, lambda _, cdf, limit: (cdf - limit) ** 2, mixture.z(y))


class _Components(NamedTuple):
    """(components, rows, targets) normals, in sds of their mixture from its mean."""

    weight: jax.Array
    mean: jax.Array
    sd: jax.Array

    def distance(self, centre: jax.Array, centre_sd: jax.Array | float) -> jax.Array:
        """E|X - C| for a normal C (Grimit et al. 2006)."""
        gap, sd = self.mean - centre, jnp.sqrt(self.sd**2 + centre_sd**2)
        each = gap * erf(gap / sd / 2**0.5) + sd * (2 / jnp.pi) ** 0.5 * jnp.exp(
            -((gap / sd) ** 2) / 2
        )
        return (self.weight * each).sum(axis=0)

    def by_pairs(self) -> jax.Array:
        """E|X - X'|"""
        each = jax.lax.map(lambda one: self.distance(*one), (self.mean, self.sd))
        return (self.weight * each).sum(axis=0)

    def by_quadrature(self) -> jax.Array:
        """The same as the integral of 2 F (1 - F), by the trapezoid rule in t, where z = 2 sinh t.

        The integrand is smooth, so the error vanishes once the nodes resolve every component. Where
        one is so narrow that this would cost more, the pairs are summed after all.
        """
        first = jnp.arcsinh((self.mean - REACH * self.sd).min(axis=0) / 2)
        last = jnp.arcsinh((self.mean + REACH * self.sd).max(axis=0) / 2)
        step = (self.sd / (2 + jnp.abs(self.mean) + 3 * self.sd)).min(axis=0)
        nodes, rate = ((last - first) / step).max(), 1 / (self.sd * 2**0.5)

        def add(node: jax.Array, total: jax.Array) -> jax.Array:
            t = first + step * node
            # Only `erf` is in float32, where it is far faster, and exactly ±1 in the tails.
            signs = erf(((2 * jnp.sinh(t) - self.mean) * rate).astype(jnp.float32))
            height = 1 - (self.weight * signs).sum(axis=0) ** 2
            return total + jnp.where(t < last, height * jnp.cosh(t), 0)

        def integral() -> jax.Array:
            return step * jax.lax.fori_loop(0, nodes.astype(int) + 1, add, jnp.zeros_like(step))

        return jax.lax.cond(nodes < NODES_PER_PAIR * len(self.sd), integral, self.by_pairs)


def _of_normals(mixture: Mixture, p: Normals, y: jax.Array) -> jax.Array:
    """E|X - y| - E|X - X'| / 2"""
    counted = jnp.ones((len(p.mean), 1)) if mixture.included is None else mixture.included
    weight = jnp.exp(p.log_weight) * (counted / counted.sum(axis=0))[..., None]
    centre, spread = mixture.centre[:, None], mixture.spread[:, None]
    arrays = weight[..., None], (p.mean - centre) / spread, p.scale / spread
    # (draws, rows, components, targets) -> (draws × components, rows, targets)
    parts = _Components(*(jnp.concatenate(jnp.moveaxis(a, 2, 0)) for a in arrays))
    within = parts.by_pairs() if len(parts.sd) <= MAX_PAIRED else parts.by_quadrature()
    unit = mixture.spread * mixture.units.scale * mixture.temperature
    return (parts.distance(mixture.z(y), 0.0) - within / 2) * unit
