"""What all likelihoods made of normal distributions share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc, logsumexp
from jax.scipy.stats import norm

from uqflax.likelihoods.base import Likelihood, diagonal, outer


class Normals(NamedTuple):
    """A weighted mixture of normal distributions, often of just one."""

    log_weight: jax.Array  # (..., components)
    mean: jax.Array  # (..., components, targets)
    scale: jax.Array  # (..., components, targets) marginal sds
    factor: jax.Array | None = None  # (..., components, targets, targets) Cholesky, if correlated

    @classmethod
    def single(cls, mean: jax.Array, scale: jax.Array) -> "Normals":
        """From (..., targets) means and sds."""
        return cls(jnp.zeros_like(mean[..., :1]), mean[..., None, :], scale[..., None, :])

    @property
    def covariances(self) -> jax.Array:
        return diagonal(self.scale**2) if self.factor is None else self.factor @ self.factor.mT

    def widened(self, added: jax.Array) -> "Normals":
        """With independent noise of (..., components, targets) variances added."""
        scale, whole = jnp.sqrt(self.scale**2 + added), self.covariances + diagonal(added)
        factor = None if self.factor is None else jnp.linalg.cholesky(whole)
        return self._replace(scale=scale, factor=factor)

    def average(self, values: jax.Array) -> jax.Array:
        """The weighted mean over the components of (..., components, *more)."""
        axis = self.log_weight.ndim - 1
        weight = jnp.exp(jnp.expand_dims(self.log_weight, range(axis + 1, values.ndim)))
        return (weight * values).sum(axis)


class NormalFamily(Likelihood):
    """A likelihood whose `parameters` are `Normals`."""

    def log_prob(self, p: Normals, y: jax.Array) -> jax.Array:
        each = norm.logpdf(y[..., None, :], p.mean, p.scale)
        return _log_total(each + p.log_weight[..., None], axis=-2)

    def joint_log_prob(self, p: Normals, y: jax.Array) -> jax.Array:
        residual = y[..., None, :] - p.mean
        if p.factor is None:
            z, scale = residual / p.scale, p.scale
        else:
            z, scale = _solve_lower(p.factor, residual), jnp.diagonal(p.factor, 0, -2, -1)
        each = (norm.logpdf(z) - jnp.log(scale)).sum(axis=-1)
        return _log_total(each + p.log_weight, axis=-1)

    def cdf(self, p: Normals, y: jax.Array) -> jax.Array:
        # `ndtr` is five times as slow on a CPU.
        return p.average(erfc((p.mean - y[..., None, :]) / (p.scale * 2**0.5)) / 2)

    def mean(self, p: Normals) -> jax.Array:
        return p.average(p.mean)

    def variance(self, p: Normals) -> jax.Array:
        return p.average(p.scale**2 + (p.mean - self.mean(p)[..., None, :]) ** 2)

    def covariance(self, p: Normals) -> jax.Array:
        return _pooled(p, p.mean, p.covariances)[1]

    def sample(self, p: Normals, key: jax.Array) -> jax.Array:
        component_key, noise_key = jax.random.split(key)
        noise = jax.random.normal(noise_key, p.mean.shape, p.mean.dtype)
        draws = p.mean + (p.scale * noise if p.factor is None else jnp.matvec(p.factor, noise))
        component = jax.random.categorical(component_key, p.log_weight)
        return jnp.take_along_axis(draws, component[..., None, None], axis=-2)[..., 0, :]

    def with_errors(self, p: Normals, errors: jax.Array) -> Normals:
        return p.widened(errors[..., None, :] ** 2)

    def with_floor(self, p: Normals, least: jax.Array) -> Normals:
        return p.widened(jnp.maximum(least**2 - p.scale**2, 0))

    def exp_moments(self, p: Normals, rate: jax.Array) -> tuple[jax.Array, jax.Array]:
        logged = rate != 0
        means = jnp.where(logged, jnp.exp(rate * p.mean + (rate * p.scale) ** 2 / 2), p.mean)
        # Stein's lemma gives the covariance where at most one of a pair is exponentiated.
        linear = outer(jnp.where(logged, rate * means, 1)) * p.covariances
        log_normal = outer(means) * jnp.expm1(outer(rate) * p.covariances)
        return _pooled(p, means, jnp.where(outer(logged), log_normal, linear))


def _pooled(p: Normals, means: jax.Array, covariances: jax.Array) -> tuple[jax.Array, jax.Array]:
    mean = p.average(means)
    return mean, p.average(covariances + outer(means - mean[..., None, :]))


def _log_total(log_values: jax.Array, axis: int) -> jax.Array:
    is_single = log_values.shape[axis] == 1
    return log_values.squeeze(axis) if is_single else logsumexp(log_values, axis)


def _solve_lower(factor: jax.Array, vector: jax.Array) -> jax.Array:
    """Forward substitution. For a few targets it is far faster than one LAPACK call a row."""
    solution = jnp.zeros_like(vector)
    for i in range(vector.shape[-1]):
        known = (factor[..., i, :] * solution).sum(axis=-1)
        solution = solution.at[..., i].set((vector[..., i] - known) / factor[..., i, i])
    return solution
