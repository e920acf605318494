"""Many small posteriors on the unit cube, sampled side by side.

An emulator's posterior may be thousands of times narrower than its prior, so the chains begin from
modes that Levenberg-Marquardt finds. Each step is then a Metropolis jump to one of those modes, or
a move along the difference of two earlier draws (ter Braak and Vrugt 2008).
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.special import gammaln, logsumexp

UNIFORM = 12.0  # the precision of a uniform variable, which stands for the walls
DEGREES = 8.0  # of freedom, of the jumps
FROM_PRIOR = 0.05  # the share of the jumps that may land anywhere
SETTLED = 0.01  # of χ²

# Both take (problems, points, dimensions).
LogDensity = Callable[[np.ndarray], np.ndarray]
Slopes = Callable[[np.ndarray], tuple]  # χ², half its gradient, and its Gauss-Newton matrix


def descend(slopes: Slopes, u: np.ndarray, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """From (problems, starts, dimensions): the points reached, their χ² and their precisions."""
    now, eye = slopes(u), np.eye(u.shape[-1])
    damping = np.full(u.shape[:2], 1e-3)
    for _ in range(steps):
        chi2, gradient, matrix = now
        is_free = ~((u <= 0) & (gradient > 0) | (u >= 1) & (gradient < 0))
        matrix = matrix * is_free[..., None] * is_free[..., None, :]
        matrix = matrix + eye * (UNIFORM + damping[..., None, None] * matrix)
        step = -np.linalg.solve(matrix, (gradient * is_free)[..., None])[..., 0]
        if (-np.vecdot(step, gradient) < SETTLED).all():
            break
        then = slopes(moved := (u + step).clip(0, 1))
        is_better = then[0] < chi2
        u = _where(is_better, moved, u)
        now = tuple(_where(is_better, *pair) for pair in zip(then, now, strict=True))
        damping = np.where(is_better, damping / 10, np.maximum(10 * damping, 1e-6))
    return u, now[0], now[2] + UNIFORM * eye


class Jumps(NamedTuple):
    """For each problem, a mixture of Student's t distributions and the uniform one."""

    centres: np.ndarray  # (problems, components, dimensions)
    roots: np.ndarray  # (problems, components, dimensions, dimensions) of their covariances
    whitening: np.ndarray  # the inverses of those
    log_weights: np.ndarray  # (problems, components)

    @classmethod
    def around(cls, centres: np.ndarray, covariances: np.ndarray, log_weights: np.ndarray) -> Self:
        values, vectors = np.linalg.eigh(covariances)
        sds = np.sqrt(np.maximum(values, 1e-14 * values[..., -1:] + 1e-30))[..., None, :]
        log_weights = log_weights - logsumexp(log_weights, axis=1, keepdims=True)
        return cls(centres, vectors * sds, (vectors / sds).mT, log_weights)

    @classmethod
    def at_modes(cls, u: np.ndarray, precisions: np.ndarray, log_density: np.ndarray) -> Self:
        """By the root of each one's mass, so that a doubtful mode is still tried."""
        log_mass = np.maximum(log_density, -1e300) - np.linalg.slogdet(precisions)[1] / 2
        return cls.around(u, np.linalg.inv(precisions), (log_mass.T - log_mass.max(axis=1)).T / 2)

    def with_draws(self, draws: np.ndarray) -> Self:
        """With half the weight on the moments of (problems, draws, dimensions)."""
        centred = draws - (mean := draws.mean(axis=1, keepdims=True))
        covariance = (centred.mT @ centred / draws.shape[1])[:, None]
        return self.around(
            np.hstack([self.centres, mean]),
            np.hstack([self.roots @ self.roots.mT, covariance]),
            np.hstack([self.log_weights, np.zeros((len(draws), 1))]),
        )

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        problems, _, dimensions = self.centres.shape
        chosen = np.arange(problems)[:, None], _choose(self.log_weights, count, rng)
        noise = rng.standard_normal((problems, count, dimensions))
        noise /= np.sqrt(rng.chisquare(DEGREES, (problems, count, 1)) / DEGREES)
        near = self.centres[chosen] + np.matvec(self.roots[chosen], noise)
        return _where(rng.random((problems, count)) < FROM_PRIOR, rng.random(near.shape), near)

    def log_density(self, u: np.ndarray) -> np.ndarray:
        """(problems, points, dimensions) within the cube -> (problems, points)"""
        power = (DEGREES + (dimensions := u.shape[-1])) / 2
        z = (u[:, None] - self.centres[:, :, None]) @ self.whitening.mT
        peaks = self.log_weights + np.log(np.vecdot(self.whitening, self.whitening)).sum(-1) / 2
        peaks += gammaln(power) - gammaln(DEGREES / 2) - dimensions / 2 * np.log(DEGREES * np.pi)
        terms = peaks[..., None] - power * np.log1p(np.vecdot(z, z) / DEGREES)
        near = np.logaddexp.reduce(terms, axis=1)
        return np.logaddexp(near + np.log1p(-FROM_PRIOR), np.log(FROM_PRIOR))


def resample(
    log_density: LogDensity, jumps: Jumps, chains: int, tries: int, rng: np.random.Generator
) -> np.ndarray:
    """(problems, chains, dimensions) each chain's first point, by importance among its tries."""
    u = np.stack([jumps.sample(chains, rng) for _ in range(tries)])
    weights = np.array([log_density(each) - jumps.log_density(each) for each in u])
    chosen = (weights + rng.gumbel(size=weights.shape)).argmax(axis=0)
    best = jumps.centres[np.arange(len(chosen)), jumps.log_weights.argmax(axis=1), None]
    found = np.take_along_axis(u, chosen[None, ..., None], axis=0)[0]
    return _where(np.isfinite(weights.max(axis=0)), found, best)


def walk(
    log_density: LogDensity,
    u: np.ndarray,
    jumps: Jumps,
    archive: np.ndarray,
    length: int,
    thin: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """(problems, chains, length, dimensions) draws, of which each follows `thin` of both moves.

    The (problems, any, dimensions) `archive` and the jumps stay fixed, so chains are independent.
    """
    problems, chains, dimensions = u.shape
    density, draws, own = log_density(u), [], np.arange(problems)[:, None]

    def accept(proposed: np.ndarray, correction: np.ndarray | float) -> tuple:
        then = log_density(proposed)
        with np.errstate(invalid="ignore"):  # Both densities may be 0.
            is_taken = then - density + correction > -rng.exponential(size=density.shape)
        return _where(is_taken, proposed, u), np.where(is_taken, then, density)

    for _ in range(length):
        for _ in range(thin):
            proposed = jumps.sample(chains, rng)
            u, density = accept(proposed, jumps.log_density(u) - jumps.log_density(proposed))
            first, second = archive[own, rng.integers(archive.shape[1], size=(2, problems, chains))]
            # Short steps follow a thin and curved ridge.
            size = 2.38 / (2 * dimensions) ** 0.5 * 20 ** -(rng.random((problems, chains, 1)) ** 3)
            u, density = accept(u + size * (first - second), 0.0)
        draws.append(u)
    return np.stack(draws, axis=2)


def _choose(log_weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    limits = np.exp(log_weights).cumsum(axis=1)[:, None, :-1]
    return (rng.random((len(log_weights), count, 1)) > limits).sum(axis=-1)


def _where(condition: np.ndarray, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where(
        np.expand_dims(condition, tuple(range(condition.ndim, first.ndim))), first, second
    )
