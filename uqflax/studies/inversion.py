"""The posterior of a model's inputs for each of some observations, as arrays."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

from uqflax.diagnostics.chains import ess_bulk, rhat
from uqflax.errors import InputError
from uqflax.model.misfit import Misfit, Observed, Weights
from uqflax.predictive import padded
from uqflax.studies import sampler

CHAINS, STARTS, POOL = 8, 8, 2048  # The starts are the points of the pool that fit best.
TRIES, WARM_UP, DESCENT = 8, 25, 20
THINNING = 1, 4, 16  # An observation whose chains have not converged goes on to the next.
MOST_RHAT, LEAST_ESS = 1.05, 100
MOST_AT_ONCE, MOST_VALUES = 64, 1 << 16  # observations, and those times chains times targets


class Box(NamedTuple):
    """From the unit cube to each observation's codes."""

    free: np.ndarray  # (dimensions,) the features that vary
    low: np.ndarray  # (dimensions,)
    span: np.ndarray  # (dimensions,), 0 for a category
    labels: dict[int, np.ndarray]  # by dimension, the codes that a category can take
    fixed: np.ndarray  # (observations, features) the other features' codes

    def codes(self, u: np.ndarray) -> np.ndarray:
        """(observations, points, dimensions) -> (observations, points, features)"""
        values = self.low + self.span * u
        for i, codes in self.labels.items():
            values[..., i] = codes[(u[..., i] * len(codes)).astype(int).clip(max=len(codes) - 1)]
        x = np.repeat(self.fixed[:, None], u.shape[1], axis=1)
        x[..., self.free] = values
        return x

    def within(self, chi2: np.ndarray, gradient: np.ndarray, matrix: np.ndarray) -> tuple:
        """The result of `Misfit.slopes`, along the sides of the cube."""
        gradient = gradient[..., self.free] * self.span
        matrix = matrix[..., self.free[:, None], self.free] * np.outer(self.span, self.span)
        return np.nan_to_num(chi2, nan=np.inf), np.nan_to_num(gradient), np.nan_to_num(matrix)


class Inverted(NamedTuple):
    """Each has a leading axis of observations."""

    codes: np.ndarray  # (observations, chains, length, features)
    chi2: np.ndarray  # of the best fit
    rhat: np.ndarray  # the greatest of the inputs'
    ess: np.ndarray  # the least

    @property
    def has_converged(self) -> np.ndarray:
        return (self.rhat <= MOST_RHAT) & (self.ess >= LEAST_ESS)


@dataclasses.dataclass(frozen=True, eq=False)
class Inversion:
    """One model's, under one prior."""

    misfit: Misfit
    log_prior: Callable[[np.ndarray], np.ndarray] | None  # of (points, features) codes
    length: int  # of a chain
    rng: np.random.Generator
    slip: np.ndarray | None = None  # from `measure_slip`

    def run(self, box: Box, observed: Observed, thinning: tuple = THINNING) -> Inverted:
        """Of those that are still unconverged at the end, the last draws are kept."""
        pending, found = np.arange(len(observed.y)), None
        most = _at_once(observed)
        for thin in thinning:
            # Two sizes, so that few programs are compiled.
            size = most if 4 * len(pending) > most else min(most, 2)
            parts = []
            for count, own, batch in _batches(box, observed, pending, size):
                parts.append([a[:count] for a in self._sample(own, batch, thin)])
            latest = Inverted(*map(np.concatenate, zip(*parts, strict=True)))
            found = found or latest
            for old, new in zip(found, latest, strict=True):
                old[pending] = new
            if not len(pending := pending[~latest.has_converged]):
                break
        assert found
        return found

    def _sample(self, box: Box, observed: Observed, thin: int) -> Inverted:
        modes, precisions, weights = self._modes(box, observed)
        least = np.full(len(modes), np.inf)

        def log_density(u: np.ndarray) -> np.ndarray:
            x = box.codes(u.clip(0, 1))
            log_likelihood, chi2 = self.misfit.log_likelihood(x, observed, weights)
            np.fmin(least, np.fmin.reduce(chi2, axis=1), out=least)
            is_inside = ((u >= 0) & (u <= 1)).all(axis=-1) & ~np.isnan(log_likelihood)
            return np.where(is_inside, log_likelihood + self._prior(x), -np.inf)

        at_modes = jumps = sampler.Jumps.at_modes(modes, precisions, log_density(modes))
        u = sampler.resample(log_density, jumps, CHAINS, TRIES, self.rng)
        archive = jumps.sample(CHAINS * WARM_UP, self.rng).clip(0, 1)
        for _ in range(1 + (thin > 1)):
            draws = sampler.walk(log_density, u, jumps, archive, WARM_UP, thin, self.rng)
            u, archive = (
                draws[:, :, -1],
                draws[:, :, WARM_UP // 5 :].reshape(len(u), -1, u.shape[-1]),
            )
            jumps = at_modes.with_draws(archive)
        draws = sampler.walk(log_density, u, jumps, archive, self.length, thin, self.rng)
        by_chain = np.moveaxis(draws, 0, 2)
        codes = box.codes(draws.reshape(len(u), -1, u.shape[-1])).reshape(*draws.shape[:3], -1)
        return Inverted(codes, least, rhat(by_chain).max(axis=1), ess_bulk(by_chain).min(axis=1))

    def _modes(self, box: Box, observed: Observed) -> tuple[np.ndarray, np.ndarray, Weights]:
        """(observations, starts, ...) points and precisions, and the weights at the best.

        The targets first count as independent, since the full covariance makes a narrow valley.
        """
        u, own = self._starts(box, observed), np.arange(len(box.fixed))

        def slopes(u: np.ndarray) -> tuple:
            return box.within(*self.misfit.slopes(box.codes(u), observed, weights))

        best = np.zeros(len(own), int)
        for together, steps in (False, DESCENT), (True, DESCENT), (True, 2):
            weights = self.misfit.weights(box.codes(u)[own, best], observed, together, self.slip)
            u, chi2, precisions = sampler.descend(slopes, u, steps)
            best = (chi2 / 2 - self._prior(box.codes(u))).argmin(axis=1)
        return u, precisions, weights

    def _starts(self, box: Box, observed: Observed) -> np.ndarray:
        pool = qmc.Sobol(len(box.free), seed=0).random(POOL)
        starts, known = [], {}
        for row, (fixed, *given) in enumerate(zip(box.fixed, *observed, strict=True)):
            if fixed.tobytes() not in known:
                x = box._replace(fixed=box.fixed[row, None]).codes(pool[None])[0]
                known = {fixed.tobytes(): (*self.misfit.normals(x), self._prior(x))}
            centre, spread, log_prior = known[fixed.tobytes()]
            some = slice(None, None, 1 + centre.shape[1] // 64)  # of many targets
            residuals, errors, unit = self.misfit.on_scale(Observed(*given), centre, some)
            z = residuals / np.median(np.hypot(errors, unit * spread[:, some])[:64], axis=0)
            if not np.isfinite(log_prior).any():
                raise InputError("The prior is 0 nearly everywhere. Give bounds that it fills.")
            starts.append(pool[np.argsort(np.vecdot(z, z) / 2 - log_prior)[:STARTS]])
        return np.array(starts)

    def _prior(self, x: np.ndarray) -> np.ndarray:
        if self.log_prior is None:
            return np.zeros(x.shape[:-1])
        return self.log_prior(x.reshape(-1, x.shape[-1])).reshape(x.shape[:-1])


class HeldOut(NamedTuple):
    """Rows that a model never saw, as if they had been observed. The box's codes are the truth."""

    misfit: Misfit
    box: Box
    observed: Observed

    def take(self, rows: slice) -> "HeldOut":
        box = self.box._replace(fixed=self.box.fixed[rows])
        return HeldOut(self.misfit, box, Observed(*(a[rows] for a in self.observed)))


def measure_slip(held_out: Sequence[HeldOut]) -> np.ndarray:
    """(features, features) the root of a further covariance of the inputs, which gives these rows'
    best fits 90% coverage.

    A curve's error often looks like the effect of other inputs: a line that is a little too deep,
    wherever it lies. A covariance that is shared by all rows cannot know this.
    """
    found = []
    for misfit, box, observed in held_out:
        every = np.arange(len(box.fixed))
        for count, own, batch in _batches(box, observed, every, _at_once(observed)):
            x, weights = own.fixed, misfit.weights(own.fixed, batch)
            slopes = misfit.slopes(x[:, None].repeat(STARTS, axis=1), batch, weights)
            _, gradient, matrix = (a[:count, 0] for a in box.within(*slopes))
            covariance = np.linalg.inv(matrix + sampler.UNIFORM * np.eye(len(box.free)))
            sizes = misfit.sizes(misfit.normals(x)[1])[:count, None]
            sds = np.sqrt(np.diagonal(covariance, 0, 1, 2))
            found.append(np.array([np.matvec(covariance, gradient), sds]) / sizes)
    shifts, sds = np.concatenate(found, axis=1)
    lacking = np.quantile(np.square(shifts / ndtri(0.95)) - sds**2, 0.9, axis=0).clip(0)
    root = np.linalg.qr(shifts / (np.linalg.norm(shifts, axis=0) + 1e-300), mode="reduced").R.T
    slip = np.zeros((box.fixed.shape[1],) * 2)
    slip[box.free, : root.shape[1]] = (box.span * np.sqrt(lacking))[:, None] * root
    return slip


def _at_once(observed: Observed) -> int:
    return int(np.clip(MOST_VALUES // (CHAINS * observed.y.shape[1]), 1, MOST_AT_ONCE))


def _batches(
    box: Box, observed: Observed, rows: np.ndarray, size: int
) -> Iterator[tuple[int, Box, Observed]]:
    """Those of these rows, padded to `size`, after the count of the real ones."""
    for some in np.split(rows, np.arange(size, len(rows), size)):
        own = padded(some, size)
        yield len(some), box._replace(fixed=box.fixed[own]), Observed(*(a[own] for a in observed))
