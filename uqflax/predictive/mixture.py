"""The arithmetic of a regression mixture, in pure JAX.

Three scales appear. `y` is in the target's units. `w` is standardised, after taking any logs.
`u` is the likelihood's own: `w` before the temperature stretched it about the mixture's mean.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import ndtri

from uqflax.likelihoods.base import Likelihood, diagonal, outer
from uqflax.predictive.pooling import average, log_average, pick_draw


class Units(NamedTuple):
    """From y to w. Each array is (targets,)."""

    shift: Any
    scale: Any
    logged: Any = None  # None if no target is

    def to_standard(self, y: Any, xp: Any = jnp) -> Any:
        if self.logged is not None:
            y = xp.where(self.logged, xp.log(xp.where(self.logged, xp.maximum(y, 0), 1)), y)
        return (y - self.shift) / self.scale

    def from_standard(self, w: jax.Array) -> jax.Array:
        y = w * self.scale + self.shift
        return y if self.logged is None else jnp.where(self.logged, jnp.exp(y), y)

    def log_slope(self, w: jax.Array) -> jax.Array:
        """log dy/dw"""
        bend = 0 if self.logged is None else jnp.where(self.logged, w * self.scale + self.shift, 0)
        return jnp.log(self.scale) + bend


class Moments(NamedTuple):
    """(rows, targets) each, in the target's units."""

    mean: jax.Array
    std: jax.Array
    epistemic_std: Any
    aleatoric_std: jax.Array


class Mixture(NamedTuple):
    """Methods take and give (rows, targets) arrays unless they say otherwise."""

    likelihood: Likelihood
    outputs: jax.Array  # (draws, rows, width)
    units: Units
    temperature: Any  # (targets,)
    errors: Any = None  # (rows, targets) known sds of y, which no temperature scales
    included: Any = None  # (draws, rows)
    floor: Any = None  # (targets,) the least scale of any draw's noise, in the target's units

    def moments(self) -> Moments:
        offset, factor, means, covariances = self._draw_moments(full=False)
        mean = self.average(means)
        epistemic = factor * jnp.sqrt(self.average((means - mean) ** 2))
        aleatoric = factor * jnp.sqrt(self.average(covariances))
        if self.units.logged is not None:  # Far from the data exp overflows, and inf - inf is NaN.
            epistemic, aleatoric = (
                jnp.where(jnp.isinf(mean), jnp.inf, sd) for sd in (epistemic, aleatoric)
            )
        std = jnp.hypot(epistemic, aleatoric)
        std = std if self.errors is None else jnp.hypot(std, self.errors)
        return Moments(offset + factor * mean, std, epistemic, aleatoric)

    def covariance(self) -> jax.Array:
        """(rows, targets, targets)"""
        _, factor, means, covariances = self._draw_moments(full=True)
        learned = outer(factor) * self.average(covariances + outer(means - self.average(means)))
        return learned if self.errors is None else learned + diagonal(self.errors**2)

    def draw_log_probs(self, y: jax.Array) -> jax.Array:
        """(draws, rows) joint log density under each draw."""
        u, log_slope = self._to_own(y)
        each = self.likelihood.joint_log_prob(self.observed, self.for_each_draw(u))
        return _minus_slope(each, log_slope.sum(axis=-1))

    def joint_log_prob(self, y: jax.Array) -> jax.Array:
        """(rows,)"""
        return log_average(self.draw_log_probs(y), self.included)

    def log_prob(self, y: jax.Array) -> jax.Array:
        u, log_slope = self._to_own(y)
        return _minus_slope(self._own_log_prob(u), log_slope)

    def cdf(self, y: jax.Array) -> jax.Array:
        return self.own_cdf(self._to_own(y)[0])

    def quantile(self, q: jax.Array) -> jax.Array:
        """Newton's method within a bracket, which bisection shrinks where Newton's is slow."""
        centre, spread = self.centre, self.spread

        def refine(search: tuple) -> tuple:
            count, low, high, u, done = search
            excess = self.own_cdf(u) - q
            low, high = jnp.where(excess < 0, u, low), jnp.where(excess < 0, high, u)
            newton = u - excess * jnp.exp(-self._own_log_prob(u))
            is_good = (low <= newton) & (newton <= high) & ((count < 12) | (count % 2 == 0))
            moved = jnp.where(done | (excess == 0), u, jnp.where(is_good, newton, (low + high) / 2))
            return count + 1, low, high, moved, jnp.abs(moved - u) <= 1e-12 * spread

        # Cantelli's inequality brackets the quantile of any distribution that has a variance.
        low, high = centre - spread * jnp.sqrt((1 - q) / q), centre + spread * jnp.sqrt(q / (1 - q))
        first = 0, low, high, centre + spread * ndtri(q), jnp.zeros(centre.shape, bool)
        u = jax.lax.while_loop(lambda s: (s[0] < 200) & ~s[4].all(), refine, first)[3]
        return self.from_own(u)

    def sample(self, first_row: jax.Array, keys: jax.Array) -> jax.Array:
        """(rows, samples, targets), for one key a sample; `first_row` tells chunks apart."""

        def one(key: jax.Array) -> jax.Array:
            draw_key, noise_key = jax.random.split(key)
            drawn = self._replace(outputs=pick_draw(self.outputs, self.included, draw_key))
            return self.likelihood.sample(
                drawn.observed, jax.random.fold_in(noise_key, first_row[0])
            )

        return self.from_own(jax.vmap(one)(keys)).swapaxes(0, 1)

    def z(self, y: jax.Array) -> jax.Array:
        """Residuals in sds; for a log target, on the log scale."""
        return (self._to_own(y)[0] - self.centre) / self.spread

    def centre_and_spread(self) -> tuple[jax.Array, jax.Array]:
        """The mean and sd of y, or of its logarithm for a log target."""
        shift, scale, _ = self.units
        return shift + scale * self.centre, scale * self.temperature * self.spread

    def draw_means(self) -> jax.Array:
        """(rows, draws, targets)"""
        offset, factor, means, _ = self._draw_moments(full=False)
        return (offset + factor * means).swapaxes(0, 1)

    @property
    def learned(self) -> Any:
        """The likelihood's parameters."""
        p = self.likelihood.parameters(self.outputs, len(self.units.shift))
        if self.floor is None:
            return p
        return self.likelihood.with_floor(p, self.floor / (self.units.scale * self.temperature))

    @property
    def observed(self) -> Any:
        """The likelihood's parameters, with the known errors added."""
        if self.errors is None:
            return self.learned
        errors = self.errors / (self.units.scale * self.temperature)
        return self.likelihood.with_errors(self.learned, errors)

    @property
    def centre(self) -> jax.Array:
        """The mean of u, and of w."""
        return self.average(self.likelihood.mean(self.learned))

    @property
    def spread(self) -> jax.Array:
        """The sd of u."""
        p, likelihood = self.observed, self.likelihood
        return jnp.sqrt(
            self.average(likelihood.variance(p) + (likelihood.mean(p) - self.centre) ** 2)
        )

    def average(self, values: jax.Array) -> jax.Array:
        return average(values, self.included)

    def for_each_draw(self, values: jax.Array) -> jax.Array:
        return jnp.broadcast_to(values, (len(self.outputs), *values.shape))

    def own_cdf(self, u: jax.Array) -> jax.Array:
        return self.average(self.likelihood.cdf(self.observed, self.for_each_draw(u)))

    def stretch(self, u: jax.Array) -> jax.Array:
        """From u to w."""
        return self.centre + self.temperature * (u - self.centre)

    def from_own(self, u: jax.Array) -> jax.Array:
        return self.units.from_standard(self.stretch(u))

    def _to_own(self, y: jax.Array) -> tuple[jax.Array, jax.Array]:
        """u, and log dy/du."""
        w = self.units.to_standard(y)
        u = self.centre + (w - self.centre) / self.temperature
        return u, self.units.log_slope(w) + jnp.log(self.temperature)

    def _own_log_prob(self, u: jax.Array) -> jax.Array:
        each = self.likelihood.log_prob(self.observed, self.for_each_draw(u))
        return log_average(each, self.included)

    def _draw_moments(self, full: bool) -> tuple[jax.Array, ...]:
        """`offset`, `factor`, and each draw's mean and (co)variance of `(y - offset) / factor`."""
        shift, scale, logged = self.units
        p, likelihood = self.learned, self.likelihood
        offset, rate = (
            shift + scale * self.centre * (1 - self.temperature),
            scale * self.temperature,
        )
        if logged is None:
            second = likelihood.covariance(p) if full else likelihood.variance(p)
            return offset, rate, likelihood.mean(p), second
        means, second = likelihood.exp_moments(p, jnp.where(logged, rate, 0))
        second = second if full else jnp.diagonal(second, 0, -2, -1)
        factor = jnp.where(logged, jnp.exp(jnp.where(logged, offset, 0)), rate)
        return jnp.where(logged, 0, offset), factor, means, second


def _minus_slope(log_density: jax.Array, log_slope: jax.Array) -> jax.Array:
    """A log target has no density at or below 0, where the slope is -inf."""
    return jnp.where(jnp.isneginf(log_slope), -jnp.inf, log_density - log_slope)
