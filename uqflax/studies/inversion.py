"""The posterior of a model's inputs for each of some observations, as arrays."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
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
MOST_AT_ONCE, MOST_VALUES = 64, 1 << 17  # observations, and those times chains times targets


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

    def run(self, box: Box, observed: Observed, thinning: tuple = THINNING) -> Inverted:
        """Of those that are still unconverged at the end, the last draws are kept."""
        count, targets = observed.y.shape
        most = int(np.clip(MOST_VALUES // (CHAINS * targets), 1, MOST_AT_ONCE))
        pending, found = np.arange(count), None
        for thin in thinning:
            # Two sizes, so that few programs are compiled.
            size = most if 4 * len(pending) > most else min(most, 2)
            parts = []
            for rows in np.split(pending, np.arange(size, len(pending), size)):
                own = padded(rows, size)
                batch = box._replace(fixed=box.fixed[own]), Observed(*(a[own] for a in observed))
                parts.append([a[: len(rows)] for a in self._sample(*batch, thin)])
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
        u, own, spans = self._starts(box, observed), np.arange(len(box.fixed)), box.span

        def slopes(u: np.ndarray) -> tuple:
            chi2, gradient, matrix = self.misfit.slopes(box.codes(u), observed, weights)
            matrix = matrix[..., box.free[:, None], box.free] * np.outer(spans, spans)
            by_cube = gradient[..., box.free] * spans, matrix
            return np.nan_to_num(chi2, nan=np.inf), *jax.tree.map(np.nan_to_num, by_cube)

        best = np.zeros(len(own), int)
        for together, steps in (False, DESCENT), (True, DESCENT), (True, 2):
            weights = self.misfit.weights(box.codes(u)[own, best], observed, together)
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
            residuals, errors = self.misfit.on_scale(Observed(*given), centre, some)
            z = residuals / np.hypot(errors, np.median(spread[:64, some], axis=0))
            if not np.isfinite(log_prior).any():
                raise InputError("The prior is 0 nearly everywhere. Give bounds that it fills.")
            starts.append(pool[np.argsort(np.vecdot(z, z) / 2 - log_prior)[:STARTS]])
        return np.array(starts)

    def _prior(self, x: np.ndarray) -> np.ndarray:
        if self.log_prior is None:
            return np.zeros(x.shape[:-1])
        return self.log_prior(x.reshape(-1, x.shape[-1])).reshape(x.shape[:-1])
