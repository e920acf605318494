"""One part of a mixture: draws that share a likelihood and a scaling.

The arithmetic is pure JAX, and three scales appear in it. `y` is in the target's units. `w` is
scaled, after taking any logs. `u` is the likelihood's own: `w` before a temperature stretched it.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp, ndtri

from uqflax.data.scaling import Array, Scaler
from uqflax.likelihoods import Categorical, Support
from uqflax.likelihoods.gaussian import Expanded
from uqflax.likelihoods.likelihood import Parameters, diagonal, outer

MAX_STEPS, PRECISION = 200, 1e-12  # of the search for a quantile, in sds


class Moments(NamedTuple):
    """(rows, targets) each, in the target's units."""

    mean: Array
    std: Array
    epistemic_std: Array
    aleatoric_std: Array


class Part(NamedTuple):
    """Methods take and give (rows, targets) arrays, and `draw_` ones add a leading axis of draws.

    A `Predictive` holds parts for all its rows, and hands the methods a chunk of rows at a time.
    """

    likelihood: Any  # a `Likelihood`
    outputs: Any  # (draws, rows, width): `Outputs` in a `Predictive`, and an array in a chunk
    y_scaler: Scaler
    temperature: Array = 1.0  # one, or (targets,)
    offset: Array | None = None  # (rows, targets) of w, where a whole mixture was stretched
    included: Array | None = None  # (draws, rows) which draws count for which row; None is all
    errors: Array | None = None  # (rows, targets) known sds of y, which no temperature scales
    floor: Array | None = None  # (targets,) the least scale of any draw's noise, in y's units
    shares: Array | None = None  # (draws,) which add up to 1; None is equal ones

    @classmethod
    def from_logits(cls, logits: Any) -> Self:
        """For classification."""
        return cls(Categorical(), logits, Scaler.identity(1))

    def log_prob(self, y: jax.Array) -> jax.Array:
        return self._in_units(self._own_log_prob(self.to_own(y)), y)

    def mean_log_prob(self, y: jax.Array) -> jax.Array:
        """The average of the draws' own."""
        by_draw = self.likelihood.log_prob(self.observed, self._for_each_draw(self.to_own(y)))
        return self._in_units(self.average(by_draw), y)

    def mass(self, k: jax.Array) -> jax.Array:
        """The probability of whole numbers, under a discrete likelihood.

        Unlike `log_prob`, it finds what depends on `k` alone, such as a factorial, only once.
        """

        def one_draw(outputs: jax.Array) -> jax.Array:
            return self.likelihood.log_prob(self._replace(outputs=outputs).learned, k)

        masses = self.average(jnp.exp(jax.vmap(one_draw)(self.outputs)))
        return jnp.where(self.likelihood.support.contains(k), masses, 0)

    def draw_log_probs(self, y: jax.Array) -> jax.Array:
        """(draws, rows) that of all of a row's targets together."""
        joint = self.likelihood.joint_log_prob(self.observed, self._for_each_draw(self.to_own(y)))
        change = self._in_units(jnp.zeros_like(y), y).sum(axis=-1)
        return jnp.where(jnp.isneginf(change), -jnp.inf, joint + change)

    def cdf(self, y: jax.Array) -> jax.Array:
        return self.own_cdf(self.to_own(y))

    def unrounded_cdf(self, y: jax.Array) -> jax.Array:
        """A CDF that may be smoother, and has the value for a whole number k at k + ½."""
        return self.cdf(y)

    def draw_pits(self, y: jax.Array, uniform: jax.Array) -> jax.Array:
        """Each draw's CDF, less a `uniform` share of its step at y."""
        u, support = self.to_own(y), self.likelihood.support
        pits = self._draw_cdfs(u)
        if support.has_mass:
            masses = jnp.exp(self.likelihood.log_prob(self.observed, self._for_each_draw(u)))
            pits -= jnp.where(support.has_mass_at(y), uniform * masses, 0)
        return pits.clip(0, 1)

    def quantile(self, q: jax.Array) -> jax.Array:
        guess, support = first_guess(self.centre, self.spread, q), self.likelihood.support
        u = invert_cdf(self.own_cdf, self._own_log_prob, support, q, *guess, self.spread)
        return self.from_own(u)

    def sample(self, first_row: jax.Array, keys: jax.Array) -> jax.Array:
        """(samples, rows, targets), for one key a sample; `first_row` tells chunks apart."""

        def one(key: jax.Array) -> jax.Array:
            draw_key, noise_key = jax.random.split(key)
            drawn = self._replace(outputs=self.pick_draw(self.outputs, draw_key))
            return self.likelihood.sample(drawn.observed, jax.random.fold_in(noise_key, first_row))

        return self.from_own(jax.vmap(one)(keys).astype(self.outputs.dtype))

    def landmarks(self, sds: Array) -> jax.Array:
        """(..., rows, targets) the y at (..., 1, 1) sds from the mean, on the part's own scale."""
        return self.from_own(self.centre + self.spread * sds)

    def spread_at(self, y: jax.Array) -> jax.Array:
        """About how far y moves from here with one sd on the part's own scale."""
        return self.spread * self.slope(self.to_own(y))

    def moments(self) -> Moments:
        origin, factor, means, variances = self._draw_moments(full=False)
        mean = self.average(means)
        spread = self.average((means - mean) ** 2)
        # All draws may be sure of one bound, and the root has no slope at 0.
        epistemic = factor * jnp.sqrt(jnp.where(spread == 0, 1, spread)) * (spread != 0)
        aleatoric = factor * jnp.sqrt(self.average(variances))
        if self.y_scaler.logged is not None:  # Far from the data exp overflows; inf - inf is NaN.
            epistemic, aleatoric = (
                jnp.where(jnp.isinf(mean), jnp.inf, sd) for sd in (epistemic, aleatoric)
            )
        std = jnp.hypot(epistemic, aleatoric)
        std = std if self.errors is None else jnp.hypot(std, self.errors)
        return Moments(origin + factor * mean, std, epistemic, aleatoric)

    def covariance(self) -> jax.Array:
        """(rows, targets, targets)"""
        _, factor, means, covariances = self._draw_moments(full=True)
        learned = outer(factor) * self.average(covariances + outer(means - self.average(means)))
        return learned if self.errors is None else learned + diagonal(self.errors**2)

    def draw_means(self) -> jax.Array:
        origin, factor, means, _ = self._draw_moments(full=False)
        return origin + factor * means

    def draw_summaries(self) -> dict[str, jax.Array]:
        """Each draw's "mean" and "sd" of y, or of its logarithm for a log target."""
        summaries = self.likelihood.summaries(self.learned)
        return {"mean": self._unscaled(summaries["mean"]), "sd": self.unit * summaries["sd"]}

    def centre_and_spread(self) -> tuple[jax.Array, jax.Array]:
        """The mean and sd of y, or of its logarithm for a log target."""
        return self._unscaled(self.centre), self.unit * self.spread

    # The likelihood's own scale.

    @property
    def learned(self) -> Parameters:
        p = self.likelihood.distribution(self.outputs, len(self.y_scaler.shift))
        p = self.likelihood.with_temperature(p, self.temperature)
        return p if self.floor is None else self.likelihood.with_floor(p, self.floor / self.unit)

    @property
    def observed(self) -> Parameters:
        """The learned parameters, with the known errors added."""
        if self.errors is None:
            return self.learned
        return self.likelihood.with_errors(self.learned, self.errors / self.unit)

    @property
    def centre(self) -> jax.Array:
        """The mean of u."""
        if isinstance(self.likelihood, Expanded):  # It is linear, and coefficients are far fewer.
            return self.likelihood.mean(self._replace(outputs=self.average(self.outputs)).learned)
        return self.average(self.likelihood.mean(self.learned))

    @property
    def spread(self) -> jax.Array:
        """The sd of u."""
        p, likelihood = self.observed, self.likelihood
        return jnp.sqrt(
            self.average(likelihood.variance(p) + (likelihood.mean(p) - self.centre) ** 2)
        )

    @property
    def unit(self) -> jax.Array:
        """(targets,) the slope in u of y, or of its logarithm for a log target."""
        return self.y_scaler.scale * (self.temperature if self.likelihood.is_stretched else 1)

    @property
    def is_logged(self) -> Array:
        """(targets,)"""
        shift, logged = self.y_scaler.shift, self.y_scaler.logged
        return np.zeros(len(shift), bool) if logged is None else logged

    def own_cdf(self, u: jax.Array) -> jax.Array:
        return self.average(self._draw_cdfs(u))

    def to_own(self, y: jax.Array) -> jax.Array:
        w = self.y_scaler.apply(y)
        if not self.likelihood.is_stretched:
            return w
        return self.centre + (w - self._stretched_centre) / self.temperature

    def from_own(self, u: jax.Array) -> jax.Array:
        return self.y_scaler.undo(self._stretch(u))

    def slope(self, u: jax.Array) -> jax.Array:
        """dy/du"""
        return self.unit * jnp.where(self.is_logged, self.from_own(u), 1)

    # Averages over the draws, of which some may not count for some rows.

    def average(self, values: jax.Array) -> jax.Array:
        """(draws, rows, ...) -> (rows, ...)"""
        if self.shares is None:
            return values.mean(axis=0, where=self._counts(values))
        return (self._weights_for(values) * values).sum(axis=0, where=self._counts(values))

    def log_average(self, log_values: jax.Array) -> jax.Array:
        """The log of the `average` of values that are given as logs."""
        where = self._counts(log_values)
        if self.shares is not None:
            return logsumexp(log_values + jnp.log(self._weights_for(log_values)), 0, where=where)
        count = len(log_values) if where is None else where.sum(axis=0)
        return logsumexp(log_values, axis=0, where=where) - jnp.log(count)

    def draw_weights(self) -> jax.Array:
        """(draws, rows), which add up to 1 in each row."""
        counted = jnp.ones(self.outputs.shape[:2]) if self.included is None else self.included
        counted = counted if self.shares is None else counted * self.shares[:, None]
        return counted / counted.sum(axis=0, dtype=self.outputs.dtype)

    def pick_draw(self, values: jax.Array, key: jax.Array) -> jax.Array:
        """(draws, rows, width) -> (rows, width) of a random draw, for all rows where it can be."""
        if self.included is None and self.shares is None:
            return values[jax.random.randint(key, (), 0, len(values))]
        priority = jnp.log(self.draw_weights()) + jax.random.gumbel(key, (len(values), 1))
        return jnp.take_along_axis(values, priority.argmax(axis=0)[None, :, None], axis=0)[0]

    def _weights_for(self, values: jax.Array) -> jax.Array:
        assert self.shares is not None
        weights = self.shares if self.included is None else self.draw_weights()
        return jnp.expand_dims(weights, range(weights.ndim, values.ndim))

    def _counts(self, values: jax.Array) -> jax.Array | None:
        included = self.included
        return None if included is None else jnp.expand_dims(included, range(2, values.ndim))

    def _for_each_draw(self, values: jax.Array) -> jax.Array:
        return jnp.broadcast_to(values, (len(self.outputs), *values.shape))

    @property
    def _stretched_centre(self) -> jax.Array:
        """The mean of w."""
        return self.centre if self.offset is None else self.centre + self.offset

    def _stretch(self, u: jax.Array) -> jax.Array:
        """From u to w."""
        if not self.likelihood.is_stretched:
            return u
        return self._stretched_centre + self.temperature * (u - self.centre)

    def _unscaled(self, u: jax.Array) -> jax.Array:
        """From u to y, or to its logarithm for a log target."""
        return self.y_scaler.shift + self.y_scaler.scale * self._stretch(u)

    def _own_log_prob(self, u: jax.Array) -> jax.Array:
        return self.log_average(self.likelihood.log_prob(self.observed, self._for_each_draw(u)))

    def _draw_cdfs(self, u: jax.Array) -> jax.Array:
        """The likelihood's own `cdf` need only be right within its support."""
        support = self.likelihood.support
        if support.is_real_line:
            return self.likelihood.cdf(self.observed, self._for_each_draw(u))
        within = jnp.clip(jnp.floor(u) if support.discrete else u, support.low, support.high)
        cdfs = self.likelihood.cdf(self.observed, self._for_each_draw(within))
        return jnp.where(u < support.low, 0, jnp.where(u >= support.high, 1, cdfs))

    def _in_units(self, own_log_prob: jax.Array, y: jax.Array) -> jax.Array:
        """A density of u as one of y. A mass has no units."""
        support, log_slope = (
            self.likelihood.support,
            self.y_scaler.log_slope(self.y_scaler.apply(y)),
        )
        if self.likelihood.is_stretched:
            log_slope = log_slope + jnp.log(self.temperature)
        is_impossible = jnp.isneginf(log_slope)  # as for a log target at or below 0
        if not support.is_real_line:
            is_impossible = ~(support.contains(y) | jnp.isnan(y))
            log_slope = jnp.where(support.has_mass_at(y), 0, log_slope)
        return jnp.where(is_impossible, -jnp.inf, own_log_prob - log_slope)

    def _draw_moments(self, full: bool) -> tuple[jax.Array, ...]:
        """`origin`, `factor`, and each draw's mean and (co)variance of `(y - origin) / factor`."""
        p, likelihood, logged = self.learned, self.likelihood, self.y_scaler.logged
        origin = self._unscaled(jnp.zeros_like(self.centre))
        if logged is None:
            second = likelihood.covariance(p) if full else likelihood.variance(p)
            return origin, self.unit, likelihood.mean(p), second
        moments = likelihood.exp_moments if full else likelihood.exp_variances
        means, second = moments(p, jnp.where(logged, self.unit, 0))
        factor = jnp.where(logged, jnp.exp(jnp.where(logged, origin, 0)), self.unit)
        return jnp.where(logged, 0, origin), factor, means, second


def merged(
    parts: Sequence[Part], weights: Sequence[float], join: Callable[[list], Any]
) -> tuple[tuple[Part, ...], tuple[float, ...]]:
    """The same mixture, with neighbours that differ only in their draws as one part.

    Each part adds to the time that a program takes to compile. `join` concatenates outputs.
    """

    def are_alike(*pair: Part) -> bool:
        (ours, first), (theirs, second) = (
            jax.tree.flatten(part._replace(outputs=None, shares=None)) for part in pair
        )
        is_same = operator.eq(first, second) and all(map(np.array_equal, ours, theirs))
        return is_same and pair[0].included is None

    def shares_of(part: Part) -> np.ndarray:
        draws = part.outputs.shape[0]
        return np.full(draws, 1 / draws) if part.shares is None else part.shares

    def as_one(run: list[int]) -> Part:
        if len(run) == 1:
            return parts[run[0]]
        shares = np.concatenate([weights[k] * shares_of(parts[k]) for k in run])
        outputs = join([parts[k].outputs for k in run])
        return parts[run[0]]._replace(outputs=outputs, shares=shares / shares.sum())

    runs = [[0]]
    for k in range(1, len(parts)):
        if not are_alike(parts[k - 1], parts[k]):
            runs.append([])
        runs[-1].append(k)
    return tuple(map(as_one, runs)), tuple(float(sum(weights[k] for k in run)) for run in runs)


def first_guess(mean: jax.Array, sd: jax.Array, q: jax.Array) -> tuple[tuple, jax.Array]:
    """Cantelli's bracket, which holds the quantile of any distribution, and a normal's quantile."""
    bracket = mean - sd * jnp.sqrt((1 - q) / q), mean + sd * jnp.sqrt(q / (1 - q))
    return bracket, mean + sd * ndtri(q)


def invert_cdf(
    cdf: Callable[[jax.Array], jax.Array],
    log_prob: Callable[[jax.Array], jax.Array],
    support: Support,
    q: jax.Array,
    bracket: tuple[jax.Array, jax.Array],
    start: jax.Array,
    spread: jax.Array,
) -> jax.Array:
    """The least values at which the CDF reaches `q`, which must lie within the bracket.

    This is Newton's method, with bisection where that strays or is slow. SciPy's root finders
    would call back from the host at every step, and take no derivative.
    """
    low, high = (jnp.clip(end, support.low, support.high) for end in bracket)
    is_known = jnp.broadcast_to(support.discrete, start.shape)
    if support.bounds:
        start = jnp.where((low < start) & (start < high), start, (low + high) / 2)
    if np.any(support.discrete):
        ends = (jnp.where(is_known, end, 0) for end in (jnp.floor(low) - 1, jnp.ceil(high)))
        start = jnp.where(is_known, _bisect_whole_numbers(cdf, q, *ends), start)
        if np.all(support.discrete):
            return start

    def refine(search: tuple) -> tuple:
        count, low, high, x, done = search
        excess = cdf(x) - q
        low, high = jnp.where(excess < 0, x, low), jnp.where(excess < 0, high, x)
        newton = x - excess * jnp.exp(-log_prob(x))
        is_good = (low <= newton) & (newton <= high) & ((count < 12) | (count % 2 == 0))
        size = spread
        for bound in support.bounds:  # A density may be infinite there, or a mass.
            is_good &= (x != bound) & (newton != bound)
            size = jnp.minimum(size, jnp.abs(x - bound))
        moved = jnp.where(done | (excess == 0), x, jnp.where(is_good, newton, (low + high) / 2))
        return count + 1, low, high, moved, jnp.abs(moved - x) <= PRECISION * size

    for atom in support.atoms:
        at = jnp.full_like(start, atom)
        is_here = (cdf(at) - jnp.exp(log_prob(at)) < q) & (q <= cdf(at))
        start, is_known = jnp.where(is_here, at, start), is_known | is_here
    first = 0, low, high, start, is_known
    return jax.lax.while_loop(lambda s: (s[0] < MAX_STEPS) & ~s[4].all(), refine, first)[3]


def _bisect_whole_numbers(
    cdf: Callable[[jax.Array], jax.Array], q: jax.Array, low: jax.Array, high: jax.Array
) -> jax.Array:
    """The CDF is below `q` at `low`, and has reached it at `high`."""

    def halve(search: tuple) -> tuple:
        count, low, high = search
        middle = jnp.floor((low + high) / 2)
        is_reached = (cdf(middle) >= q) & (middle > low)
        return count + 1, jnp.where(is_reached, low, middle), jnp.where(is_reached, middle, high)

    def is_open(search: tuple) -> jax.Array:
        count, low, high = search
        return (count < MAX_STEPS) & (high - low > 1).any()

    return jax.lax.while_loop(is_open, halve, (0, low, high))[2]
