"""Targets with a declared support: another likelihood's values, rounded and clipped into it.

A latent value beyond a bound is observed at the bound, which so has a mass (Tobin 1958). For whole
numbers it is rounded too (Kowal and Canale 2020). The latent value is either the scaled target `w`,
or the standardised logarithm of `w + offset`, where `w` starts from 0 at the lower bound.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import stats
from jax.scipy.special import erfc, logsumexp
from scipy.special import ndtri

from uqflax.data.scaling import Scaler
from uqflax.data.targets import observed
from uqflax.errors import InputError
from uqflax.likelihoods.gaussian import Gaussian, GaussianMixture, NormalFamily, Normals
from uqflax.likelihoods.likelihood import Likelihood, Parameters, check_shape, require_real_line
from uqflax.likelihoods.student_t import StudentParameters, StudentT
from uqflax.likelihoods.support import Support, Supports
from uqflax.options import traced

ROUNDING = 2.5e-7  # Training has targets in float32, so those this near a bound are on it.
LEAST_SD = 1e-6  # on the latent scale. A row that is all but sure to be at a bound keeps this.
MOST_LOG = 40.0  # float32 holds the square of its exponential.
WINDOW = 16  # Moments sum this many whole numbers each side of the median, and integrate the rest.
REACH, LEGENDRE = 8.0, np.polynomial.legendre.leggauss(32)  # of that integral, in sds
NORMALS = NormalFamily()


class Link(NamedTuple):
    """Between scaled targets and latent values. Each field has a number for each target."""

    low: Any  # the bounds, scaled, which may be infinite
    high: Any
    step: Any  # between whole numbers, scaled; 0 for a continuous target
    whole: Any  # a whole number near the data, scaled
    offset: Any  # added before any logarithm
    shift: Any  # and `scale` standardise the logarithm
    scale: Any


class Censored(Likelihood):
    """`base`, for the latent values. `Config.likelihood_for` makes one from `Scaling.support`."""

    base: Any = traced()
    supports: tuple[Support, ...]
    log_targets: tuple[bool, ...]
    is_clipped: bool = False  # whether it trains as `base` does, with no masses
    link: Link = traced()  # This and the next come from `for_training`.
    piled: float = 0.0  # 1 if any training target has a mass

    @classmethod
    def around(
        cls, base: Likelihood, supports: Sequence[Support], log_targets: Sequence[bool]
    ) -> Self:
        """A log target that has no lower bound is above 0."""
        if not isinstance(base, Gaussian | GaussianMixture | StudentT):
            raise InputError(
                f"{type(base).__name__} cannot take a support, which needs the probability beyond "
                "each bound for all targets together. Use gaussian, mixture or student_t."
            )
        base.check_options(len(supports), any(log_targets), has_errors=False)
        supports = [
            Support(float(s.discrete), s.high, s.discrete, s.atoms)
            if is_log and s.low == -np.inf
            else s
            for s, is_log in zip(supports, log_targets, strict=True)
        ]
        unscaled = ((s.low, s.high, float(s.discrete), 0.0, 1.0, 0.0, 1.0) for s in supports)
        link, logs = Link(*zip(*unscaled, strict=True)), tuple(map(bool, log_targets))
        return cls(base=base, supports=tuple(supports), log_targets=logs, link=link)

    @property
    def support(self) -> Any:  # type: ignore[override]
        return Supports.of(self.supports)

    @property
    def subject(self) -> str:
        return "the model"

    @property
    def logged(self) -> np.ndarray:
        """(targets,) Counts with no upper bound are skewed, so they have a log scale unasked."""
        are_counts = [s.discrete and s.bounds == (s.low,) for s in self.supports]
        return np.array(self.log_targets) | np.array(are_counts) & self._is_normal

    @property
    def has_plain_objective(self) -> bool:
        """Whether the base trains on a loss that knows no masses."""
        return getattr(self.base, "objective", "nll") not in ("nll", "beta_nll")

    def outputs(self, targets: int) -> int:
        return self.base.outputs(targets)

    def shared(self, targets: int) -> int:
        return self.base.shared(targets)

    def locations(self, targets: int) -> int:
        return self.base.locations(targets)

    def parameters(self, outputs: jax.Array, targets: int) -> Parameters:
        return self.base.parameters(outputs, targets)

    def log_prob(self, p: Parameters, y: jax.Array) -> jax.Array:
        latent = self._latent(p)
        return logsumexp(self._log_probs(latent, y) + latent.log_weight[..., None], axis=-2)

    def joint_log_prob(self, p: Parameters, y: jax.Array) -> jax.Array:
        latent = self._latent(p)
        return logsumexp(self._log_probs(latent, y).sum(axis=-1) + latent.log_weight, axis=-1)

    def cdf(self, p: Parameters, y: jax.Array) -> jax.Array:
        """For a discrete target, `y` is a whole number."""
        link = self.link_as(y.dtype)
        cdf = self.base.cdf(p, self.to_latent(y + link.step / 2))
        return jnp.where(self._ends(y)[1], 1, cdf)

    def mean(self, p: Parameters) -> jax.Array:
        return NORMALS.mean(self.matched(p))

    def variance(self, p: Parameters) -> jax.Array:
        return NORMALS.variance(self.matched(p))

    def covariance(self, p: Parameters) -> jax.Array:
        return NORMALS.covariance(self.matched(p))

    def summaries(self, p: Parameters) -> dict[str, jax.Array]:
        return NORMALS.summaries(self.matched(p))

    def sample(self, p: Parameters, key: jax.Array) -> jax.Array:
        return self._snapped(self.from_latent(self.base.sample(p, key)))

    def loss(self, p: Parameters, y: jax.Array) -> jax.Array:
        """The NLL replaces an objective that knows no masses, if any training row has one."""
        check_shape(self.base.mean(p), y)
        if self.is_clipped:
            return self.base.loss(p, self.to_latent(y))
        if getattr(self.base, "objective", None) == "beta_nll":
            weights = jax.lax.stop_gradient(p.scale[..., 0, :] ** (2 * self.base.beta))
            return -(self.log_prob(p, y) * weights).sum(axis=-1).mean()
        nll = -self.joint_log_prob(p, y).mean()
        if not self.has_plain_objective:
            return nll
        return jnp.where(self.piled > 0, nll, self.base.loss(p, self.to_latent(y)))

    def stopping_loss(self, p: Parameters, y: jax.Array) -> jax.Array | None:
        if (loss := self.base.stopping_loss(p, self.to_latent(y))) is None or self.is_clipped:
            return loss
        return jnp.where(self.piled > 0, -self.joint_log_prob(p, y), loss)

    def with_temperature(self, p: Parameters, temperature: jax.Array) -> Parameters:
        return self.stretched(p, temperature, self.base.mean(p))

    def stretched(self, p: Parameters, factor: jax.Array, centre: jax.Array) -> Parameters:
        """The latent values, stretched about a (..., targets) centre."""
        centre = centre[..., None, :] if self._is_normal else centre
        return p._replace(mean=centre + factor * (p.mean - centre), scale=factor * p.scale)

    def check_options(self, targets: int, is_logged: bool, has_errors: bool) -> None:
        if has_errors:
            require_real_line(self, "Known errors")

    def target_scaler(self, y: np.ndarray, logged: np.ndarray | None, standardise: bool) -> Scaler:
        """On a log scale, the distance from the lower bound keeps its small values in float32."""
        y, low = observed(y), np.where(self.logged, self.support.low, 0)
        plain = self.base.target_scaler(y, None, standardise)
        size = (y - low).mean(axis=0) if standardise else 1
        return Scaler(*np.where(self.logged, np.broadcast_arrays(low, size), plain[:2]))

    def for_training(
        self, y: np.ndarray, y_scaler: Scaler, standardise: bool = True, has_errors: bool = False
    ) -> Self:
        y, support, logged = observed(y), self.support, self.logged
        self.check_options(y.shape[1], False, has_errors)
        ends = support.low, support.high, np.rint(y_scaler.undo(y.mean(axis=0)))
        low, high, whole = (y_scaler.apply(np.full(y.shape[1], end, float)) for end in ends)
        step, has_mass = support.discrete / y_scaler.scale, (y <= low) | (y >= high)
        has_mass = (has_mass | support.discrete) & (not self.is_clipped)
        offset, latent = np.zeros(y.shape[1]), y.astype(float)
        for t in np.flatnonzero(logged):
            if self.supports[t].has_mass_at(np.array(self.supports[t].low)):
                offset[t] = _best_offset(y[:, t], step[t], high[t], self.log_targets[t])
            latent[:, t] = np.log(y[:, t] + offset[t])
        shift = np.where(logged & standardise, latent.mean(axis=0), 0)
        scale = np.where(logged & standardise, latent.std(axis=0), 1)
        latent = (latent - shift) / scale

        base = self.base.for_training(
            latent, Scaler(shift, np.where(logged, scale, y_scaler.scale))
        )
        if getattr(base, "noise_sd", None) is None:  # A mass is at most 1, and needs no floor.
            free = (column[~mask] for column, mask in zip(latent.T, has_mass.T, strict=True))
            base = base.replace(floors=tuple(map(base.floor_for, free)))
        link = Link(*(tuple(a.tolist()) for a in (low, high, step, whole, offset, shift, scale)))
        return self.replace(base=base, link=link, piled=float(has_mass.any()))

    def restored(self, leaves: Sequence[float], targets: int) -> Self | None:
        own = len(Link._fields) * targets + 1
        if len(leaves) <= own or (base := self.base.restored(leaves[:-own], targets)) is None:
            return None
        link = Link(*map(tuple, np.reshape(leaves[-own:-1], (-1, targets)).tolist()))
        return self.replace(base=base, link=link, piled=leaves[-1])

    # Between scaled targets and latent values.

    def link_as(self, dtype: Any) -> Link:
        """With (targets,) arrays."""
        return Link(*(jnp.array(values, dtype) for values in self.link))

    def to_latent(self, w: jax.Array) -> jax.Array:
        link = self.link_as(w.dtype)
        return (self._warped(w) - link.shift) / link.scale

    def from_latent(self, z: jax.Array) -> jax.Array:
        """Neither rounded nor clipped."""
        link = self.link_as(z.dtype)
        return self._unwarped(link.shift + link.scale * z)

    def _warped(self, w: jax.Array) -> jax.Array:
        if not self.logged.any():
            return w
        above = jnp.maximum(w + self.link_as(w.dtype).offset, jnp.finfo(w.dtype).tiny)
        return jnp.where(self.logged, jnp.log(jnp.where(self.logged, above, 1)), w)

    def _unwarped(self, v: jax.Array) -> jax.Array:
        if not self.logged.any():
            return v
        grown = jnp.exp(jnp.minimum(v, MOST_LOG))
        return jnp.where(self.logged, grown - self.link_as(v.dtype).offset, v)

    def _snapped(self, w: jax.Array) -> jax.Array:
        """The nearest possible value."""
        link, is_discrete = self.link_as(w.dtype), self.support.discrete
        steps = jnp.round((w - link.whole) / jnp.where(is_discrete, link.step, 1))
        return jnp.clip(jnp.where(is_discrete, link.whole + steps * link.step, w), *link[:2])

    def _ends(self, w: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Where `w` is at the lower bound, and at the upper."""
        link = self.link_as(w.dtype)
        low, high = inside(link, ROUNDING)
        return w <= low + link.step / 2, w >= high - link.step / 2

    # Component by component: arrays are (..., components, targets).

    @property
    def _is_normal(self) -> bool:
        return isinstance(self.base, NormalFamily)

    def _latent(self, p: Parameters) -> "_Latent":
        normals = p if self._is_normal else Normals.single(p.mean, p.scale)
        link, degrees = self.link_as(p.mean.dtype), getattr(p, "degrees", None)
        mean, scale = link.shift + link.scale * normals.mean, link.scale * normals.scale
        return _Latent(
            normals.log_weight, mean, scale, None if degrees is None else degrees[..., None, :]
        )

    def _log_probs(self, latent: "_Latent", w: jax.Array) -> jax.Array:
        w, link = w[..., None, :], self.link_as(w.dtype)
        at_low, at_high = self._ends(w)
        t = latent.standard(self._warped(w + link.step / 2))
        log_slope = jnp.log(latent.scale) + jnp.where(self.logged, self._warped(w), 0)
        density = latent.log_pdf(t) - log_slope
        if not np.any(self.support.discrete):
            return jnp.where(at_low | at_high, latent.log_cdf(jnp.where(at_low, t, -t)), density)

        # The cell that rounds to w, in sds. A difference of logs would lose a narrow one's width.
        is_curved = self.logged & self.support.discrete & ~at_low
        start = jnp.where(is_curved, w + link.offset - link.step / 2, 1)
        width = jnp.where(is_curved, jnp.log1p(link.step / start), link.step) / latent.scale
        is_upper = at_high | (~at_low & (t > width / 2))  # Only a lower tail keeps its digits.
        top = jnp.where(is_upper, width - t, t)
        below, within = latent.log_cdf(top - width), latent.log_cdf(top)
        cell = within + jnp.log(-jnp.expm1(jnp.minimum(below - within, -1e-15)))
        narrow = latent.log_pdf(top - width / 2) + jnp.log(jnp.maximum(width, 1e-30))
        cell = jnp.where(width < jnp.finfo(w.dtype).eps ** (1 / 3), narrow, cell)
        return jnp.where(at_low | at_high, within, jnp.where(self.support.discrete, cell, density))

    def matched(self, p: Parameters) -> Normals:
        """Normals with the mean and sd that each component has once it is observed."""
        latent = self._latent(p)
        link = self.link_as(latent.mean.dtype)
        median = self._snapped(self._unwarped(latent.mean))
        moments = self._clipped_moments(latent, median, link.low, link.high)
        if np.any(self.support.discrete):
            moments += jnp.where(self.support.discrete, self._of_rounding(latent, median), 0)
        least = LEAST_SD * jnp.where(self.logged, median + link.offset, 1)
        least = jnp.maximum(least**2, jnp.finfo(least.dtype).tiny)
        sd = jnp.sqrt(jnp.maximum(moments[1] - moments[0] ** 2, least))
        return Normals(latent.log_weight, median + moments[0], sd)

    def _clipped_moments(
        self, latent: "_Latent", pivot: jax.Array, low: jax.Array, high: jax.Array
    ) -> jax.Array:
        """(2, ...) the mean and the mean square of `clip(w, low, high) - pivot`."""
        has_low, has_high = jnp.isfinite(low), jnp.isfinite(high)
        low, high = jnp.where(has_low, low, pivot), jnp.where(has_high, high, pivot)
        a, b = (latent.standard(self._warped(end)) for end in (low, high))
        gap = latent.mean - self._warped(pivot)
        below, above = has_low * latent.cdf(a), has_high * latent.cdf(-b)

        share = jnp.where(has_low, latent.cdf(-a), 1) - above
        share = jnp.where(has_high & (b < 0), latent.cdf(b) - below, share)
        edges = has_low * latent.tail_mean(a), has_high * latent.tail_mean(b)
        first, second = edges[0] - edges[1], latent.square(share, a * edges[0] - b * edges[1])
        first, second = latent.scale * first, latent.scale**2 * second
        between = jnp.stack([gap * share + first, gap * (gap * share + 2 * first) + second])
        if self.logged.any():
            b = jnp.where(has_high, b, jnp.maximum(a, 2 * latent.scale) + REACH)
            size = jnp.where(self.logged, pivot + self.link_as(pivot.dtype).offset, 1)
            between = jnp.where(self.logged, _exp_moments(size, gap, latent.scale, a, b), between)
        return between + _powers(low - pivot) * below + _powers(high - pivot) * above

    def _of_rounding(self, latent: "_Latent", median: jax.Array) -> jax.Array:
        """(2, ...) what it adds to those moments: exactly within a window, and beyond as Sheppard
        has it."""
        link = self.link_as(median.dtype)

        def beyond(steps: Any, side: int) -> jax.Array:
            edge = median + side * steps * link.step
            is_inside = (edge > link.low) & (edge < link.high)
            return is_inside * latent.cdf(-side * latent.standard(self._warped(edge)))

        def add(total: jax.Array, steps: jax.Array) -> tuple[jax.Array, None]:
            up, down = beyond(steps, 1), beyond(steps, -1)
            return total + jnp.stack([up - down, 2 * steps * link.step * (up + down)]), None

        zeros, halves = jnp.zeros((2, *median.shape), median.dtype), np.arange(WINDOW) + 0.5
        rounded = link.step * jax.lax.scan(add, zeros, jnp.asarray(halves, median.dtype))[0]
        low, high = (jnp.clip(median + s * WINDOW * link.step, *link[:2]) for s in (-1, 1))
        outside = self._share(latent, link.low, low) + self._share(latent, high, link.high)
        rounded = rounded.at[1].add(link.step**2 / 12 * outside)
        return rounded - self._clipped_moments(latent, median, low, high)

    def _share(self, latent: "_Latent", low: jax.Array, high: jax.Array) -> jax.Array:
        """The probability that w lies between these, of which either may be infinite."""

        def cdf(w: jax.Array) -> jax.Array:
            t = latent.standard(self._warped(jnp.where(jnp.isinf(w), 0, w)))
            return jnp.where(jnp.isinf(w), w > 0, latent.cdf(t))

        return cdf(high) - cdf(low)


def inside(link: Link, margin: float) -> tuple[jax.Array, jax.Array]:
    """The bounds, each moved in by this share of its size."""
    low, high = link[:2]
    return low * (1 + margin * jnp.sign(low)), high * (1 - margin * jnp.sign(high))


class _Latent(NamedTuple):
    """Components of w, or of log(w + offset). Methods take t, in scales from a component's mean."""

    log_weight: jax.Array
    mean: jax.Array
    scale: jax.Array
    degrees: jax.Array | None  # of Student's t; None for normals

    def standard(self, values: jax.Array) -> jax.Array:
        return (values - self.mean) / self.scale

    def log_pdf(self, t: jax.Array) -> jax.Array:
        return stats.norm.logpdf(t) if self.degrees is None else stats.t.logpdf(t, self.degrees)

    def cdf(self, t: jax.Array) -> jax.Array:
        if self.degrees is None:
            return erfc(-t / 2**0.5) / 2
        return StudentT().cdf(StudentParameters(0 * self.mean, 1 + 0 * self.mean, self.degrees), t)

    def log_cdf(self, t: jax.Array) -> jax.Array:
        """Far out, the gradient of `log_ndtr` overflows in float32, and that of the series not."""
        if self.degrees is not None:
            return jnp.log(jnp.maximum(self.cdf(t), jnp.finfo(t.dtype).tiny ** 0.5))
        far = jnp.minimum(t, -REACH)
        series = jnp.polyval(jnp.array([-945, 105, -15, 3, -1, 1], t.dtype), far**-2)
        tail = self.log_pdf(far) + jnp.log(series / -far)
        return jnp.where(t < -REACH, tail, jnp.log(self.cdf(jnp.maximum(t, -REACH))))

    def tail_mean(self, t: jax.Array) -> jax.Array:
        """The integral of T × its density, above t."""
        factor = 1 if self.degrees is None else (self.degrees + t**2) / (self.degrees - 1)
        return factor * jnp.exp(self.log_pdf(t))

    def square(self, share: jax.Array, ends: jax.Array) -> jax.Array:
        """That of T² over a range, from its probability and the fall of t × `tail_mean` over it."""
        if self.degrees is None:
            return share + ends
        return (self.degrees * share + (self.degrees - 1) * ends) / (self.degrees - 2)


def _exp_moments(
    size: jax.Array, gap: jax.Array, scale: jax.Array, a: jax.Array, b: jax.Array
) -> jax.Array:
    """(2, ...) the integrals of d and d² × the normal density, from t = a to b, where d is
    `size × (exp(gap + scale × t) - 1)`. Their closed forms cancel in float32."""
    start = jnp.maximum(a, jnp.minimum(b, 0) - REACH)
    half = (jnp.minimum(b, jnp.maximum(a, 2 * scale) + REACH) - start) / 2
    most = MOST_LOG - jnp.log(jnp.maximum(size, np.exp(-MOST_LOG)))

    def add(total: jax.Array, rule: jax.Array) -> tuple[jax.Array, None]:
        t = start + half * (1 + rule[0])
        d = size * jnp.expm1(jnp.minimum(gap + scale * t, most))
        return total + half * rule[1] * stats.norm.pdf(t) * _powers(d), None

    rules = jnp.asarray(np.transpose(LEGENDRE), gap.dtype)
    return jax.lax.scan(add, jnp.zeros((2, *gap.shape), gap.dtype), rules)[0]


def _powers(values: jax.Array) -> jax.Array:
    return jnp.stack([values, values**2])


def _best_offset(w: np.ndarray, step: float, high: float, is_asked: bool) -> float:
    """The c for which log(w + c) has the straightest normal quantile plot, for (rows,) w ≥ 0.

    A large c is no logarithm at all, so where one is asked for, c is at most the median.
    """
    levels = (np.arange(200) + 0.5) / 200
    positive = w[w > 0]
    # Quantiles of the rows off the bound, however few those are, at their levels among all rows.
    values = np.quantile(positive, levels, method="inverted_cdf")
    scores = ndtri(1 - (1 - levels) * len(positive) / len(w))
    most = np.median(positive) if is_asked else 100 * positive.max()
    offsets = np.geomspace(step / 2 or positive.min() / 100, most, 50)
    if len(np.unique(values[is_free := values < high])) < 3:
        return float(np.median(positive))
    logs = np.log(values[is_free] + offsets[:, None])
    return float(offsets[np.corrcoef(scores[is_free], logs)[0, 1:].argmax()])
