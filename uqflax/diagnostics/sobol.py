"""First-order and total Sobol indices of a function that is known only through weighted draws.

The estimators are those of Saltelli et al. (2010) and Jansen (1999), on scrambled Sobol points.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from uqflax.data.scaling import row_chunks

BATCHES = 16  # independent designs, whose scatter gives the error
LEAST_SHARE = 4  # of a sample's values, in a batch
# The CDF of a uniform sample departs by less than the first over the root of its size, but for a
# chance of 1%. A small sample of any shape would pass that, hence the second.
KOLMOGOROV, MOST_DEPARTURE = 1.63, 0.06
CALL_VALUES = 1 << 22  # that the function gives at once

Draws = Callable[[np.ndarray], np.ndarray]  # (rows, inputs) -> (rows, draws, targets)


class Marginal(NamedTuple):
    """The distribution of one input."""

    values: np.ndarray  # equally likely; NaN is missing
    is_sample: bool = False  # whether they only estimate it

    def at(self, u: np.ndarray) -> np.ndarray:
        """The quantiles at levels in [0, 1). Missing values come last."""
        return np.sort(self.values)[(u * len(self.values)).astype(int)]

    def by_batch(self, rng: np.random.Generator) -> list["Marginal"]:
        """Each batch's own share of a sample, so that their scatter includes its error."""
        if not self.is_sample:
            return [self] * BATCHES
        values = np.tile(self.values, math.ceil(BATCHES * LEAST_SHARE / len(self.values)))
        return list(map(Marginal, np.array_split(rng.permutation(values), BATCHES)))


def evened_if_uniform(values: np.ndarray) -> np.ndarray:
    """(rows,) evenly spaced ones in place of a sample that seems uniform, as a design's inputs are.

    Its chance clumps would otherwise move the indices by more than a good emulator's errors do.
    """
    even = np.linspace(values.min(), values.max(), len(values))
    most = min(KOLMOGOROV / len(values) ** 0.5, MOST_DEPARTURE) * np.ptp(values)
    is_uniform = (values % 1).any() and np.abs(np.sort(values) - even).max() < most
    return even if is_uniform else values


class Indices(NamedTuple):
    """(targets, inputs) each. They are NaN for a target that is constant, or not finite."""

    first: np.ndarray
    first_se: np.ndarray
    total: np.ndarray
    total_se: np.ndarray


def points(marginals: Sequence[Marginal], count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, inputs) independent inputs that fill their space evenly. `count` is a power of 2."""
    from scipy.stats import qmc  # It is slow to import, and a fit has no use for it.

    u = qmc.Sobol(len(marginals), seed=rng).random(count)
    return np.column_stack([each.at(levels) for each, levels in zip(marginals, u.T, strict=True)])


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def sobol_indices(
    draws: Draws,
    weights: np.ndarray,
    marginals: Sequence[Marginal],
    samples: int,
    shared: np.ndarray | float = 0.0,
    seed: int = 0,
) -> Indices:
    """Those of the draws' mean under (draws,) `weights`, from at least `samples` pairs of points.

    An error joins the scatter of the batches with that of the draws' own indices about the mean's.
    That misses an error which all draws have, so their part is at least the effect of `shared`:
    (targets,) the variance of such an error along any one standardised effect.
    """
    rng, size = np.random.default_rng(seed), 2 ** math.ceil(math.log2(samples / BATCHES))
    some = draws(points(marginals, 8, rng))
    centre = np.median(weights @ some, axis=0)  # Sums of squares would lose a small variance.

    def centred(x: np.ndarray) -> np.ndarray:
        """(rows, 1 + draws, targets), with the mean first."""
        values = draws(x) - centre
        return np.concatenate([(weights @ values)[:, None], values], axis=1)

    def estimate(batches: Iterable[Sequence[Marginal]]) -> tuple[np.ndarray, ...]:
        """(2, inputs, 1 + draws, targets) indices; the mean's variance, and its squared errors."""
        parts = np.zeros((2, len(marginals), 1 + len(weights), len(centre)))
        moments, running = np.zeros((2, *parts.shape[2:])), []
        for own in batches:
            design = points([*own, *own], size, rng)
            for rows in row_chunks(size, some[0].size, CALL_VALUES):
                a, b = np.hsplit(design[rows], 2)
                _add_terms(centred, a, b, parts, moments)
            running.append((parts[:, :, 0].copy(), moments[:, 0].copy()))
        mean, square = moments / (BATCHES * size)
        parts /= BATCHES * size * (variance := square - mean**2)
        by_batch = (np.diff(sums, axis=0, prepend=0) / size for sums in zip(*running, strict=True))
        return parts, variance[0], _squared_errors(*by_batch)

    found, variance, of_points = estimate([marginals] * BATCHES)
    if any(
        each.is_sample for each in marginals
    ):  # Shares are too small for the indices themselves.
        *_, of_shares = estimate(zip(*(each.by_batch(rng) for each in marginals), strict=True))
        of_points = np.fmax(of_points, of_shares)
    # A draw may be constant, and have no indices.
    of_draws = weights @ np.nan_to_num((found[:, :, 1:] - found[:, :, :1]) ** 2)
    indices = found[:, :, 0].clip(0, 1)
    of_shared = 4 * indices * (1 - indices) * shared / variance
    errors = np.sqrt(of_points + np.maximum(of_draws, of_shared)).clip(max=1)
    return Indices(indices[0].T, errors[0].T, indices[1].T, errors[1].T)


def _squared_errors(parts: np.ndarray, moments: np.ndarray) -> np.ndarray:
    """Of a ratio of means, from (batches, 2, inputs, targets) partial variances and
    (batches, 2, targets) first and second moments."""
    variances = (moments[:, 1] - moments[:, 0] ** 2)[:, None, None]
    terms = parts - variances * parts.sum(axis=0) / variances.sum(axis=0)
    return terms.var(axis=0, ddof=1) / BATCHES / variances.mean(axis=0) ** 2


def _add_terms(
    function: Draws, a: np.ndarray, b: np.ndarray, parts: np.ndarray, moments: np.ndarray
) -> None:
    """Add the terms of these pairs of rows to the sums of partial variances, and of moments."""
    at_a, at_b = function(a), function(b)
    for values in at_a, at_b:
        moments += np.array([values.sum(axis=0), _dot(values, values)]) / 2
    for i in range(a.shape[1]):
        change = function(np.where(np.arange(a.shape[1]) == i, b, a)) - at_a
        parts[0, i] += _dot(at_b, change)
        parts[1, i] += _dot(change, change) / 2


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("r...,r...->...", a, b)
