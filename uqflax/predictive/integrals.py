"""The continuous ranked probability score, and other integrals of a mixture's CDF over y."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erf

from uqflax.data.scaling import Array
from uqflax.likelihoods import Support
from uqflax.likelihoods.gaussian import Normals
from uqflax.predictive.latent import CensoredPart
from uqflax.predictive.part import Part

MAX_PAIRED = 32  # normal components; beyond this, a quadrature is cheaper than the sum over pairs
NODES_PER_PAIR = 8  # that cost as much as one term of that sum
NORMAL_REACH = 7.0  # in sds of each component

MAX_TERMS, TAIL = 1 << 16, 1e-7  # of a sum over whole numbers, and the probability beyond each end
BLOCK = 32  # terms of that sum in one step, which share the work that depends on the draw alone
WINDOW = 64  # terms of a censored likelihood's sum, beyond which it is an integral
NEGLIGIBLE = 1e-4  # of the target's size. A CRPS below this is found as closely as one at it.

MAX_HALVINGS, TOLERANCE = 64, 1e-4
# On (-1, 1): a node, its weight in Kronrod's rule of seven, and that in Gauss's rule of three.
_HALF_RULE = (
    (0.9604912687080203, 0.1046562260264673, 0.0),
    (0.7745966692414834, 0.2684880898683334, 5 / 9),
    (0.4342437493468026, 0.4013974147759622, 0.0),
)
KRONROD = np.vstack(
    [_HALF_RULE, (0, 0.4509165386584741, 8 / 9), np.multiply(_HALF_RULE, (-1, 1, 1))]
)
REACH = 5.0  # An integral covers its split point, and sinh(REACH) = 74 sds around each part's mean.
LARGEST = 1e300  # A log target's reach may overflow.

# Takes y, the CDF there, and the CDF's limit on that side: 0 below the split, 1 above it.
Integrand = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


class MixtureLike(Protocol):
    """What these functions read of a `Mixture`, which calls them."""

    @property
    def parts(self) -> Sequence[Part]: ...
    @property
    def weights(self) -> jax.Array: ...
    @property
    def support(self) -> Support: ...
    def average(self, by_part: Sequence[jax.Array]) -> jax.Array: ...
    def cdf(self, y: jax.Array) -> jax.Array: ...
    def centre_and_spread(self) -> tuple[jax.Array, jax.Array]: ...
    def draw_summaries(self) -> dict[str, jax.Array]: ...


def crps(mixture: MixtureLike, y: jax.Array) -> jax.Array:
    """(rows, targets) the integral of F² below y, and of (1 - F)² above it, in y's units."""
    if any(isinstance(part, CensoredPart) for part in mixture.parts):
        return _censored_crps(mixture, y)
    if mixture.support.discrete:
        return _discrete_crps(mixture, y)
    if all(isinstance(p.observed, Normals) and p.y_scaler.logged is None for p in mixture.parts):
        return _normal_crps(mixture, y)
    return integrate(mixture, _squared_gap, y)


def integrate(mixture: MixtureLike, integrand: Integrand, split: jax.Array) -> jax.Array:
    """(rows, targets) the integral of a function of one sign that vanishes in both tails.

    It may jump at y = `split`.
    """
    is_smooth = len(mixture.parts) == 1 and mixture.support.is_real_line
    grid = _sinh_grid(mixture, split) if is_smooth else _joined_grid(mixture, split)
    return _integrate_on(grid, integrand, 0.0)


def _integrate_on(grid: "_Grid", integrand: Integrand, beside: Array) -> jax.Array:
    """The tolerance is a share of the integral's size and `beside` together.

    A narrow mode is a step in the CDF, so each row halves its own worst segment until it settles.
    """

    def over(start: jax.Array, end: jax.Array) -> _Segments:
        half, limit = (end - start) / 2, (start >= grid.split).astype(start.dtype)

        def add(sums: jax.Array, rule: Any) -> tuple[jax.Array, None]:
            y, slope, cdf = grid.at(start + half * (1 + rule[0]))
            # Rounding leaves the CDF just off 1, and a log target's slope would magnify that.
            term = jnp.where(jnp.abs(cdf - limit) <= 1e-14, 0, integrand(y, cdf, limit) * slope)
            return sums + rule[1:, None, None] * term * half, None

        fine, coarse = jax.lax.scan(add, jnp.zeros((2, *start.shape), start.dtype), KRONROD)[0]
        return _Segments(start, end, fine, jnp.abs(fine - coarse))

    def over_each(edges: jax.Array) -> _Segments:
        return jax.lax.map(lambda ends: over(*ends), (edges[:-1], edges[1:]))

    def is_open(segments: _Segments) -> jax.Array:
        return segments.error.sum(axis=0) > TOLERANCE * (jnp.abs(segments.value.sum(0)) + beside)

    def halve(search: tuple[Any, _Segments]) -> tuple[Any, _Segments]:
        count, segments = search
        places, worst = jnp.arange(size)[:, None, None], segments.error.argmax(axis=0)[None]
        start, end = (jnp.take_along_axis(a, worst, axis=0)[0] for a in segments[:2])
        halves, is_split = over_each(jnp.stack([start, (start + end) / 2, end])), is_open(segments)

        def with_halves(old: jax.Array, new: jax.Array) -> jax.Array:
            old = jnp.where(is_split & (places == worst), new[0], old)
            return old.at[count].set(jnp.where(is_split, new[1], 0))

        return count + 1, jax.tree.map(with_halves, segments, halves)

    first, size = len(grid.edges) - 1, len(grid.edges) - 1 + MAX_HALVINGS
    spare = (0, MAX_HALVINGS), (0, 0), (0, 0)
    search = first, jax.tree.map(lambda a: jnp.pad(a, spare), over_each(grid.edges))
    _, segments = jax.lax.while_loop(lambda s: (s[0] < size) & is_open(s[1]).any(), halve, search)
    return segments.value.sum(axis=0)


class _Segments(NamedTuple):
    """(segments, rows, targets) each."""

    start: jax.Array
    end: jax.Array
    value: jax.Array
    error: jax.Array


class _Grid(NamedTuple):
    """Segments of a variable t, of which y is a rising function."""

    edges: jax.Array  # (segments + 1, rows, targets), among which is the split
    split: jax.Array
    at: Callable[[jax.Array], tuple]  # from t to y, dy/dt and the CDF


def _sinh_grid(mixture: MixtureLike, split: jax.Array) -> _Grid:
    """For one part on the real line, in t where z = sinh t."""
    (part,) = mixture.parts
    centre, spread = part.centre, part.spread
    split = jnp.arcsinh((part.to_own(split) - centre) / spread)

    def at(t: jax.Array) -> tuple:
        u = centre + spread * jnp.sinh(t)
        return part.from_own(u), part.slope(u) * spread * jnp.cosh(t), part.own_cdf(u)

    even = np.linspace(-REACH, REACH, 13)[:, None, None] + jnp.zeros_like(split)
    return _Grid(jnp.sort(jnp.concatenate([even, split[None]]), axis=0), split, at)


def _joined_grid(mixture: MixtureLike, split: jax.Array, *more: jax.Array) -> _Grid:
    """Edges in y from every part, so that each is resolved on its own scale, up to its bounds."""
    z = np.sinh(np.linspace(-REACH, REACH, 21 if len(mixture.parts) < 3 else 11))[:, None, None]
    edges = [jnp.stack([split, *more])]
    for part in mixture.parts:
        support, y = part.likelihood.support, part.landmarks(z).clip(-LARGEST, LARGEST)
        edges.append(y.clip(support.low, support.high))
    ordered = jnp.sort(jnp.concatenate(edges), axis=0)
    return _Grid(ordered, split, lambda y: (y, 1.0, mixture.cdf(y)))


def _squared_gap(y: jax.Array, cdf: jax.Array, limit: jax.Array) -> jax.Array:
    return (cdf - limit) ** 2


def _censored_crps(mixture: MixtureLike, y: jax.Array) -> jax.Array:
    """For whole numbers, a sum over a window about the centre. A long tail would make that too
    slow, and there the steps are so small that the unrounded CDF has the same integral."""
    support, parts = mixture.support, mixture.parts
    first = last = y
    total = jnp.zeros_like(y)
    if np.any(support.discrete):
        centre = mixture.average([part.landmarks(0.0) for part in parts])
        first = jnp.minimum(jnp.floor(centre) - WINDOW // 2, support.high - WINDOW)
        first = jnp.maximum(first, support.low)
        last = first + WINDOW * support.discrete

        def add(i: jax.Array, total: jax.Array) -> jax.Array:
            return total + _over_step(first + i, mixture.cdf(first + i), y)

        total = jnp.where(support.discrete, jax.lax.fori_loop(0, WINDOW, add, total), 0)

    def at(t: jax.Array) -> tuple:
        cdf = mixture.average([part.unrounded_cdf(t) for part in parts])
        return t, (t < first) | (t >= last), cdf

    grid = _joined_grid(mixture, y, first, last)._replace(at=at)
    beside = total + NEGLIGIBLE * parts[0].y_scaler.scale
    return total + _integrate_on(grid, _squared_gap, beside)


def _over_step(k: jax.Array, cdf: jax.Array, y: jax.Array) -> jax.Array:
    """The CRPS's integral over [k, k + 1), where the CDF is flat."""
    below = jnp.clip(y - k, 0, 1)  # the share that lies below y
    return below * cdf**2 + (1 - below) * (1 - cdf) ** 2


def _discrete_crps(mixture: MixtureLike, y: jax.Array) -> jax.Array:
    """The CDF is flat between whole numbers, so the integral is a sum.

    It adds up masses, which cost far less than CDFs, from well below every draw until they reach
    1. Where that needs too many terms, the steps are so small that a quadrature does not see them.
    """
    draws = mixture.draw_summaries()
    lowest = (draws["mean"] - 6 * draws["sd"]).min(axis=1) - BLOCK
    first = jnp.maximum(jnp.floor(lowest), mixture.support.low)
    before = mixture.cdf(first - 1)
    is_hopeless = (before > TAIL) | ~(draws["mean"].max(axis=1) - first < MAX_TERMS)

    def add_block(state: tuple) -> tuple:
        terms, cdf, total = state
        k = first + terms + jnp.arange(BLOCK)[:, None, None]
        masses = jax.vmap(lambda k: mixture.average([part.mass(k) for part in mixture.parts]))(k)
        cdfs = cdf + masses.cumsum(axis=0)
        return terms + BLOCK, cdfs[-1], total + _over_step(k, cdfs, y).sum(axis=0)

    def is_open(state: tuple) -> jax.Array:
        terms, cdf, _ = state
        return (terms < MAX_TERMS) & ((cdf < 1 - TAIL) & ~is_hopeless).any()

    terms, cdf, total = jax.lax.while_loop(is_open, add_block, (0, before, jnp.zeros_like(y)))
    total += jnp.maximum(first - y, 0) + jnp.maximum(y - first - terms, 0)
    is_summed = (cdf >= 1 - TAIL) & ~is_hopeless
    return jax.lax.cond(
        is_summed.all(),
        lambda: total,
        lambda: jnp.where(is_summed, total, integrate(mixture, _squared_gap, y)),
    )


def _normal_crps(mixture: MixtureLike, y: jax.Array) -> jax.Array:
    """E|X - y| - E|X - X'| / 2"""
    centre, spread = mixture.centre_and_spread()
    by_part = []
    for k, part in enumerate(mixture.parts):
        p, gap = part.observed, (part.centre_and_spread()[0] - centre) / spread
        weight = mixture.weights[k] * part.draw_weights()[..., None] * jnp.exp(p.log_weight)
        unit = (part.unit / spread)[:, None]
        mean = gap[:, None] + unit * (p.mean - part.centre[:, None])
        # (draws, rows, components, targets) -> (components × draws, rows, targets)
        arrays = weight[..., None], mean, unit * p.scale
        by_part.append([jnp.concatenate(jnp.moveaxis(array, 2, 0)) for array in arrays])
    normals = _Components(*map(jnp.concatenate, zip(*by_part, strict=True)))
    within = normals.by_pairs() if len(normals.sd) <= MAX_PAIRED else normals.by_quadrature()
    return (normals.distance((y - centre) / spread, 0.0) - within / 2) * spread


class _Components(NamedTuple):
    """(components, rows, targets) normals, in sds of their mixture from its mean."""

    weight: jax.Array
    mean: jax.Array
    sd: jax.Array

    def distance(self, centre: jax.Array, centre_sd: jax.Array | float) -> jax.Array:
        """E|X - C| for a normal C (Grimit et al. 2006)."""
        gap, sd = self.mean - centre, jnp.sqrt(self.sd**2 + centre_sd**2)
        z = gap / sd
        distances = gap * erf(z / 2**0.5) + sd * (2 / jnp.pi) ** 0.5 * jnp.exp(-(z**2) / 2)
        return (self.weight * distances).sum(axis=0)

    def by_pairs(self) -> jax.Array:
        """E|X - X'|"""
        distances = jax.lax.map(lambda one: self.distance(*one), (self.mean, self.sd))
        return (self.weight * distances).sum(axis=0)

    def by_quadrature(self) -> jax.Array:
        """The same as the integral of 2 F (1 - F), by the trapezoid rule in t, where z = 2 sinh t.

        The integrand is smooth, so the error vanishes once the nodes resolve every component. Where
        one is so narrow that this would cost more, the pairs are summed after all.
        """
        first = jnp.arcsinh((self.mean - NORMAL_REACH * self.sd).min(axis=0) / 2)
        last = jnp.arcsinh((self.mean + NORMAL_REACH * self.sd).max(axis=0) / 2)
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
