"""The arithmetic of a weighted mixture of parts, in pure JAX, for one chunk of rows."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import comb

from uqflax.data.scaling import Array
from uqflax.errors import NotAssessableError
from uqflax.likelihoods import Support
from uqflax.likelihoods.censored import Censored
from uqflax.likelihoods.likelihood import outer
from uqflax.predictive import integrals
from uqflax.predictive.latent import CensoredPart
from uqflax.predictive.part import Moments, Part, first_guess, invert_cdf

EDGE = 1e-14  # float64 resolves a CDF no closer to 1
MOST_DEVIATING = 1024  # Of more targets, evenly spaced ones stand for all.


@dataclasses.dataclass(frozen=True)
class WeightedParts:
    """What regression and classification share. Every result has a leading axis of rows."""

    parts: Sequence[Part]
    weights: Array  # (parts,), which add up to 1

    @classmethod
    def tempered(cls, parts: Sequence[Part], weights: Array, temperature: Array) -> Self:
        """The mixture at a temperature, which multiplies those that the parts already have."""
        return cls([p._replace(temperature=p.temperature * temperature) for p in parts], weights)

    def average(self, by_part: Sequence[jax.Array]) -> jax.Array:
        if len(self.parts) == 1:
            return by_part[0]
        return jnp.tensordot(self.weights, jnp.stack(by_part), 1)

    def log_average(self, by_part: Sequence[jax.Array]) -> jax.Array:
        """The log of the `average` of values that are given as logs."""
        if len(self.parts) == 1:
            return by_part[0]
        terms = [jnp.log(self.weights[k]) + values for k, values in enumerate(by_part)]
        return functools.reduce(jnp.logaddexp, terms)

    def by_draw(self, function: Callable[[Part], Array]) -> Array:
        """(rows, draws, ...) from a function that gives each part's (draws, rows, ...)."""
        by_part = map(function, self.parts)
        return jax.tree.map(lambda *arrays: jnp.concatenate(arrays).swapaxes(0, 1), *by_part)

    def draw_weights(self) -> jax.Array:
        """(rows, draws)"""
        by_part = [self.weights[k] * part.draw_weights() for k, part in enumerate(self.parts)]
        return jnp.concatenate(by_part).T

    def draw_log_probs(self, y: jax.Array) -> jax.Array:
        """(rows, draws) that of all of a row's targets together."""
        return self.by_draw(lambda part: self._draw_log_probs(part, y))

    def joint_log_prob(self, y: jax.Array) -> jax.Array:
        return self.log_average([p.log_average(self._draw_log_probs(p, y)) for p in self.parts])

    def sample(self, rows: jax.Array, keys: jax.Array) -> jax.Array:
        """(rows, samples, targets), for one key a sample. The rows' numbers tell chunks apart."""
        by_part = jnp.stack([self._sample(part, rows[0], keys) for part in self.parts])

        def pick_part(key: jax.Array) -> jax.Array:  # The parts use the key's first two children.
            return jax.random.categorical(jax.random.split(key, 3)[2], jnp.log(self.weights))

        picked = jax.vmap(pick_part)(keys) if len(self.parts) > 1 else 0
        return by_part[picked, jnp.arange(len(keys))].swapaxes(0, 1)

    def deviations(self) -> jax.Array:
        """(rows, draws × targets), whose products are epistemic covariances between rows."""
        values, weights = self._draw_locations(), self.draw_weights()[..., None]
        values = values[..., :: 1 + values.shape[-1] // MOST_DEVIATING]
        centred = values - (weights * values).sum(axis=1, keepdims=True)
        return (jnp.sqrt(weights) * centred).reshape(len(values), -1)

    def epistemic_variance(self) -> jax.Array:
        return jnp.square(self.deviations()).sum(axis=1)

    def _draw_log_probs(self, part: Part, y: jax.Array) -> jax.Array:
        return part.draw_log_probs(y)

    def _sample(self, part: Part, first_row: jax.Array, keys: jax.Array) -> jax.Array:
        return part.sample(first_row, keys)

    def _draw_locations(self) -> jax.Array:
        """(rows, draws, targets) what each draw predicts, on a scale that all targets share."""
        raise NotImplementedError


class Mixture(WeightedParts):
    """For regression. Methods take and give (rows, targets) arrays unless they say otherwise."""

    @classmethod
    def tempered(cls, parts: Sequence[Part], weights: Array, temperature: Array) -> Self:
        """Parts that share a scale, linear or log, are stretched together about their mean."""
        stretched = [k for k, part in enumerate(parts) if part.likelihood.is_stretched]
        parts = [CensoredPart(*p) if isinstance(p.likelihood, Censored) else p for p in parts]
        if len(stretched) > 1:
            centres = jnp.stack([parts[k].centre_and_spread()[0] for k in stretched])
            is_logged = jnp.stack([parts[k].is_logged for k in stretched])
            for k, centre in zip(stretched, centres, strict=True):
                shares = weights[np.array(stretched), None] * (is_logged == parts[k].is_logged)
                gap = (shares[:, None] * (centre - centres)).sum(axis=0) / shares.sum(axis=0)
                offset = (temperature - 1) * gap / parts[k].y_scaler.scale
                before = 0 if parts[k].offset is None else parts[k].offset
                parts[k] = parts[k]._replace(offset=before + offset)
        return super().tempered(parts, weights, temperature)

    @property
    def support(self) -> Support:
        return Support.union([part.likelihood.support for part in self.parts])

    def log_prob(self, y: jax.Array) -> jax.Array:
        return self.log_average([part.log_prob(y) for part in self.parts])

    def cdf(self, y: jax.Array) -> jax.Array:
        cdf = self.average([part.cdf(y) for part in self.parts])
        return cdf if len(self.parts) == 1 else jnp.minimum(cdf, 1)

    def pit(self, y: jax.Array, uniform: jax.Array) -> jax.Array:
        return self.average([part.average(part.draw_pits(y, uniform)) for part in self.parts])

    def quantile(self, q: jax.Array) -> jax.Array:
        if len(self.parts) == 1:
            return self.parts[0].quantile(q)
        if all(p.likelihood.support.is_real_line and p.y_scaler.logged is None for p in self.parts):
            centre, spread = self.centre_and_spread()
            guess = first_guess(centre, spread, q)
            return invert_cdf(self.cdf, self.log_prob, self.support, q, *guess, spread)
        by_part = jnp.stack([part.quantile(q) for part in self.parts])  # It lies between these.
        pairs = zip(self.parts, by_part, strict=True)
        spreads = jnp.stack([part.spread_at(y) for part, y in pairs])
        bracket, start = (by_part.min(axis=0), by_part.max(axis=0)), jnp.median(by_part, axis=0)
        return invert_cdf(self.cdf, self.log_prob, self.support, q, bracket, start, spreads.min(0))

    def crps(self, y: jax.Array) -> jax.Array:
        return integrals.crps(self, y)

    def moments(self) -> Moments:
        """The parts' disagreement is epistemic, as that of the draws within one part is."""
        by_part = [part.moments() for part in self.parts]
        mean = self._within(self.average([m.mean for m in by_part]))
        if len(by_part) == 1:
            return by_part[0]._replace(mean=mean)
        between = self.average([(m.mean - mean) ** 2 for m in by_part])
        between = jnp.where(jnp.isinf(mean), jnp.inf, between)
        return Moments(
            mean,
            jnp.sqrt(self.average([m.std**2 for m in by_part]) + between),
            jnp.sqrt(self.average([m.epistemic_std**2 for m in by_part]) + between),
            jnp.sqrt(self.average([m.aleatoric_std**2 for m in by_part])),
        )

    def covariance(self) -> jax.Array:
        """(rows, targets, targets)"""
        within = self.average([part.covariance() for part in self.parts])
        if len(self.parts) == 1:
            return within
        means = [part.moments().mean for part in self.parts]
        return within + self.average([outer(mean - self.average(means)) for mean in means])

    def std_of_sums(self, weights: jax.Array) -> jax.Array:
        """(targets, sums) -> (rows, sums)"""
        return jnp.sqrt((self.covariance() @ weights * weights).sum(axis=1))

    def centre_and_spread(self) -> tuple[jax.Array, jax.Array]:
        """The mean and sd of y, or of its logarithm where every part takes that."""
        by_part = [part.centre_and_spread() for part in self.parts]
        if len(by_part) == 1:
            return by_part[0]
        centre = self.average([mean for mean, _ in by_part])
        spread = jnp.sqrt(self.average([sd**2 + (mean - centre) ** 2 for mean, sd in by_part]))
        mean, std, *_ = self.moments()
        return jnp.where(self._is_logged, centre, mean), jnp.where(self._is_logged, spread, std)

    def member_scores(self, y: jax.Array) -> dict[str, jax.Array]:
        """The means over the draws of their own scores."""
        mean, _, epistemic, _ = self.moments()
        nll = -self.average([part.mean_log_prob(y) for part in self.parts])
        return {"nll": nll, "mse": (y - mean) ** 2 + epistemic**2}

    def diversity(self) -> jax.Array:
        return self.moments().epistemic_std

    def offsets(self) -> list[Array | None]:
        return [part.offset for part in self.parts]

    def draw_means(self) -> jax.Array:
        return self._within(self.by_draw(Part.draw_means))

    def draw_pits(self, y: jax.Array, uniform: jax.Array) -> jax.Array:
        return self.by_draw(lambda part: part.draw_pits(y, uniform))

    def draw_summaries(self) -> dict[str, jax.Array]:
        return self.by_draw(Part.draw_summaries)

    def _within(self, means: jax.Array) -> jax.Array:
        """Rounding may have put a mean just past a bound."""
        support = self.support
        return jnp.clip(means, support.low, support.high) if support.bounds else means

    @property
    def _is_logged(self) -> jax.Array:
        return jnp.stack([part.is_logged for part in self.parts]).all(axis=0)

    def _draw_locations(self) -> jax.Array:
        def undo_log(part: Part, values: jax.Array) -> jax.Array:
            return jnp.where(part.is_logged & ~self._is_logged, jnp.exp(values), values)

        ends = [(p, p.y_scaler.shift, p.y_scaler.scale) for p in self.parts]
        unit = self.average([undo_log(p, at + sd) - undo_log(p, at) for p, at, sd in ends])
        return self.by_draw(lambda part: undo_log(part, part.draw_summaries()["mean"])) / unit


class Mapped(NamedTuple):
    """A continuous `Mixture` whose CDF F has been recalibrated to G(F), for each target on its own.

    G is a Bernstein polynomial: the CDF of a mixture of Beta(j + 1, K - j) densities. With positive
    weights it is smooth and strictly increasing, and its slope is bounded in the tails.
    """

    base: Mixture
    weights: Array  # (targets, K), positive, and adding up to 1

    def map(self, u: jax.Array) -> jax.Array:
        """G"""
        basis = bernstein(jnp.clip(u, 0, 1), self.weights.shape[-1])
        return (basis[..., 1:] * self.weights.cumsum(axis=-1)).sum(axis=-1)

    def slope(self, u: jax.Array) -> jax.Array:
        size = self.weights.shape[-1]
        return size * (bernstein(jnp.clip(u, 0, 1), size - 1) * self.weights).sum(axis=-1)

    def unmap(self, q: jax.Array) -> jax.Array:
        """The inverse of G, by bisection."""

        def halve(i: jax.Array, u: jax.Array) -> jax.Array:
            return u + jnp.where(self.map(u) < q, 0.25, -0.25) * 0.5**i

        return jnp.clip(jax.lax.fori_loop(0, 52, halve, jnp.full_like(q, 0.5)), EDGE, 1 - EDGE)

    def cdf(self, y: jax.Array) -> jax.Array:
        return jnp.minimum(self.map(self.base.cdf(y)), 1)

    def log_prob(self, y: jax.Array) -> jax.Array:
        return self.base.log_prob(y) + jnp.log(self.slope(self.base.cdf(y)))

    def joint_log_prob(self, y: jax.Array) -> jax.Array:
        """The map changes the margins, and keeps the copula that joins them."""
        margins = self.log_prob(y).sum(axis=-1)
        if y.shape[-1] == 1:
            return margins
        before = self.base.quantile(jnp.clip(self.cdf(y), EDGE, 1 - EDGE))
        return margins + self.base.joint_log_prob(before) - self.base.log_prob(before).sum(axis=-1)

    def quantile(self, q: jax.Array) -> jax.Array:
        return self.base.quantile(self.unmap(q + jnp.zeros(len(self.weights))))

    def sample(self, rows: jax.Array, keys: jax.Array) -> jax.Array:
        def move(y: jax.Array) -> jax.Array:
            return self.base.quantile(self.unmap(self.base.cdf(y)))

        return jax.lax.map(move, self.base.sample(rows, keys).swapaxes(0, 1)).swapaxes(0, 1)

    def crps(self, y: jax.Array) -> jax.Array:
        return integrals.integrate(self.base, lambda _, u, end: (self.map(u) - end) ** 2, y)

    def moments(self) -> Moments:
        """The map stretches the epistemic and the aleatoric part alike."""
        old, integrate = self.base.moments(), functools.partial(integrals.integrate, self.base)
        pivot = self.base.average([part.from_own(part.centre) for part in self.base.parts])
        # Far out, the new tails are these multiples of the old. Integrating only the difference
        # leaves nothing beyond the integral's reach, however heavy they are.
        ratio = (self.slope(jnp.zeros_like(pivot)) + self.slope(jnp.ones_like(pivot))) / 2

        def second(y: jax.Array, u: jax.Array, end: jax.Array) -> jax.Array:
            return 2 * jnp.abs(y - pivot) * (jnp.abs(self.map(u) - end) - ratio * jnp.abs(u - end))

        mean = old.mean + integrate(lambda _, u, __: u - self.map(u), pivot)
        about_pivot = ratio * (old.std**2 + (old.mean - pivot) ** 2)
        std = jnp.sqrt(about_pivot + integrate(second, pivot) - (mean - pivot) ** 2)
        return Moments(mean, std, *(part * std / old.std for part in old[2:]))

    def covariance(self) -> jax.Array:
        if len(self.weights) > 1:
            raise NotAssessableError("After a CDF map, take the covariance from `sample`.")
        return self.moments().std[..., None] ** 2

    def std_of_sums(self, weights: jax.Array) -> jax.Array:
        return jnp.sqrt(self.covariance()[:, 0]) * jnp.abs(weights[0])

    def __getattr__(self, name: str) -> Callable:
        """What concerns single draws, and the centre and spread, is as it was before the map."""
        return getattr(self.base, name)


def bernstein(u: Array, degree: int) -> Array:
    """(...) -> (..., degree + 1) the basis polynomials, which add up to 1."""
    j = np.arange(degree + 1)
    return comb(degree, j) * u[..., None] ** j * (1 - u[..., None]) ** (degree - j)
