"""A part whose likelihood is `Censored`: an ordinary part of latent values, rounded and clipped."""

import jax
import jax.numpy as jnp

from uqflax.data.scaling import Scaler
from uqflax.likelihoods.censored import NORMALS, ROUNDING, inside
from uqflax.likelihoods.likelihood import Parameters
from uqflax.predictive.part import Part


class CensoredPart(Part):
    """A temperature stretches the latent values. Bounds and whole numbers are told in y's units,
    where they are exact."""

    @property
    def latent(self) -> Part:
        identity = Scaler.identity(len(self.y_scaler.shift))
        return Part(*self._replace(likelihood=self.likelihood.base, y_scaler=identity))

    @property
    def learned(self) -> Parameters:
        latent = self.latent
        return self.likelihood.stretched(latent.learned, self.temperature, latent.centre)

    def unrounded_cdf(self, y: jax.Array) -> jax.Array:
        support = self.likelihood.support
        cdf = self.latent.cdf(self.likelihood.to_latent(self.y_scaler.apply(y)))
        return jnp.where(y < support.low, 0, jnp.where(y >= support.high, 1, cdf))

    def quantile(self, q: jax.Array) -> jax.Array:
        return self._from_latent(self.latent.quantile(q))

    def sample(self, first_row: jax.Array, keys: jax.Array) -> jax.Array:
        return self._from_latent(self.latent.sample(first_row, keys))

    def landmarks(self, sds: jax.Array) -> jax.Array:
        return self._from_latent(self.latent.landmarks(sds))

    def spread_at(self, y: jax.Array) -> jax.Array:
        return self.unit * self.latent.spread

    def centre_and_spread(self) -> tuple[jax.Array, jax.Array]:
        return self.moments()[:2]

    def to_own(self, y: jax.Array) -> jax.Array:
        """That of the greatest possible value up to y; minus infinity if there is none."""
        support, link = self.likelihood.support, self.likelihood.link_as(y.dtype)
        y = jnp.where(support.discrete, jnp.floor(y), y)
        w = self.y_scaler.apply(y)
        w = jnp.where(support.discrete, w, jnp.clip(w, *inside(link, 2 * ROUNDING)))
        w = jnp.where(y == support.low, link.low, jnp.where(y >= support.high, link.high, w))
        return jnp.where(y < support.low, -jnp.inf, w)

    def _from_latent(self, z: jax.Array) -> jax.Array:
        support, y = self.likelihood.support, self.y_scaler.undo(self.likelihood.from_latent(z))
        y = jnp.where(support.discrete, jnp.ceil(y - 0.5), y)
        return jnp.clip(jnp.where(y == 0, 0, y), support.low, support.high)  # and not -0

    def _draw_cdfs(self, u: jax.Array) -> jax.Array:
        cdfs = self.likelihood.cdf(self.learned, self._for_each_draw(u))
        return jnp.where(jnp.isneginf(u), 0, cdfs)

    def _draw_moments(self, full: bool) -> tuple[jax.Array, ...]:
        matched = self.likelihood.matched(self.learned)
        second = NORMALS.covariance(matched) if full else NORMALS.variance(matched)
        return self.y_scaler.shift, self.unit, NORMALS.mean(matched), second
