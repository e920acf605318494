"""First-order and total Sobol indices of a function that is known only through weighted draws.

The estimators are those of Saltelli et al. (2010) and Jansen (1999), on scrambled Sobol points.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from uqflax.data.scaling import row_chunks

BATCHES = 16  # independent designs, whose scatter gives the error
LEAST_SHARE = 8  # of a sample's values in a batch. Fewer would hide interactions.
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
        """Each batch gets its own share of a sample, so their scatter includes its error."""
        if not self.is_sample:
            return [self] * BATCHES
        values = np.tile(self.values, math.ceil(BATCHES * LEAST_SHARE / len(self.values)))
        return list(map(Marginal, np.array_split(rng.permutation(values), BATCHES)))


class Indices(NamedTuple):
    """(targets, inputs) each. They are NaN for a target that is constant, or not finite."""

    first: np.ndarray
    first_se: np.ndarray
    total: np.ndarray
    total_se: np.ndarray


def points(marginals: Sequence[Marginal], count: int, rng: np.random.Generator) -> np.ndarray:
    """(count, inputs) independent inputs that fill their space evenly. `count` is a power of 2."""
    u = qmc.Sobol(len(marginals), seed=rng).random(count)
    return np.column_stack([each.at(levels) for each, levels in zip(marginals, u.T, strict=True)])


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def sobol_indices(
    draws: Draws, weights: np.ndarray, marginals: Sequence[Marginal], samples: int, seed: int = 0
) -> Indices:
    """Those of the draws' mean, under (draws,) `weights`, from `samples` × (inputs + 2) rows.

    An error joins the scatter of the batches with that of the draws' own indices about the mean's.
    `samples` is rounded up to a power of 2.
    """
    rng, size = np.random.default_rng(seed), 2 ** math.ceil(math.log2(samples / BATCHES))
    some = draws(points(marginals, 8, rng))
    centre = np.median(weights @ some, axis=0)  # Sums of squares would lose a small variance.

    def centred(x: np.ndarray) -> np.ndarray:
        """(rows, 1 + draws, targets), with the mean first."""
        values = draws(x) - centre
        return np.concatenate([(weights @ values)[:, None], values], axis=1)

    parts = np.zeros((2, len(marginals), 1 + len(weights), len(centre)))  # first-order, and total
    moments, running = np.zeros((2, *parts.shape[2:])), []
    for shares in zip(*(marginal.by_batch(rng) for marginal in marginals), strict=True):
        design = points(shares * 2, size, rng)
        for rows in row_chunks(size, some[0].size, CALL_VALUES):
            _add_terms(centred, *np.hsplit(design[rows], 2), parts, moments)
        running.append((parts[:, :, 0].copy(), moments[:, 0].copy()))

    mean, square = moments / (BATCHES * size)
    parts /= BATCHES * size * (square - mean**2)
    indices = parts[:, :, 0].copy()
    parts -= indices[:, :, None]
    of_draws = weights @ np.nan_to_num(parts[:, :, 1:] ** 2)  # A draw may be constant.

    # An index is a ratio of sums, so its error is that of its linear terms.
    each, own = (np.diff(sums, axis=0, prepend=0) / size for sums in zip(*running, strict=True))
    variances = own[:, 1] - 2 * mean[0] * own[:, 0] + mean[0] ** 2
    terms = (each - indices * variances[:, None, None]) / variances.mean(axis=0)
    errors = np.sqrt(terms.var(axis=0, ddof=1) / BATCHES + of_draws)
    first, total = indices.clip(0, 1)
    return Indices(first.T, errors[0].T, total.T, errors[1].T)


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
