"""Recalibration: a temperature (Guo et al. 2017), or a map of the CDF (Kuleshov et al. 2018).

Each is fitted on rows that no gradient has seen. `p` and `y` may be lists, with an item a fold.
"""

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from uqflax.errors import InputError, UqflaxWarning
from uqflax.likelihoods import Likelihood
from uqflax.predictive import ClassPredictive, Predictive, RegressionPredictive
from uqflax.predictive.joint import Joint
from uqflax.predictive.mixture import bernstein
from uqflax.predictive.regression import check_cdf_map

BOUND = 1000.0  # A temperature lies between its inverse and itself.
AT_BOUND = f"The temperature hit a bound (1/{BOUND:g} or {BOUND:g}), so do not rely on it."
NO_TEMPERATURE = "No temperature was fitted"
PRECISION = 1e-6  # of its logarithm
MAX_MAP_WEIGHTS = 30

# With fewer than these, a fitted temperature is more noise than signal.
MIN_ROWS, MIN_MISTAKES = 20, 5
# Mistakes are what bounds a temperature from below, and a few mild ones let it fall to nothing. So
# the prior sd of its logarithm is this times the root of their number.
PRIOR_SD_A_MISTAKE = 0.12
# The most nats that one row may cost: a probability of one in a million, or an error of 10 sds.
CLASSIFICATION_CAP, REGRESSION_CAP = 14.0, 50.0

P = TypeVar("P", bound=Predictive)


class Recalibration(NamedTuple):
    """A temperature, any CDF map, and how errors go together and divide. By default, none."""

    temperature: np.ndarray | float = 1.0  # (targets,)
    cdf_map: np.ndarray | None = None
    note: str | None = None  # why none was fitted, or why not to rely on it
    joint: Joint | None = None
    noise_weight: np.ndarray | None = None  # (targets,)
    noise_basis: str | None = None  # how the noise was told from the error of the mean, if it was

    def apply(self, p: P) -> P:
        tempered: Any = p.tempered(self.temperature)
        mapped = tempered if self.cdf_map is None else tempered.mapped(self.cdf_map)
        if self.joint is None and self.noise_weight is None:
            return mapped
        return dataclasses.replace(mapped, joint=self.joint, noise_weight=self.noise_weight)


def fit_recalibration(kind: str, p: Sequence[Predictive], y: Sequence[Any]) -> Recalibration:
    """A recalibration of this kind, "temperature", "cdf" or "none", if the folds allow one."""
    p, y = list(p), list(y)
    if kind == "none" or not p or (kind == "temperature" and not p[0].has_temperature):
        return Recalibration()
    if sum(map(len, p)) < MIN_ROWS:
        return Recalibration(note=f"{NO_TEMPERATURE}: that takes {MIN_ROWS} rows.")
    if (mistakes := _mistakes(p, y)) is not None and mistakes < MIN_MISTAKES:
        why = f"that takes {MIN_MISTAKES} misclassified rows, and there are {mistakes}"
        return Recalibration(note=f"{NO_TEMPERATURE}: {why}.")
    temperature = robust_temperature(p, y)
    cdf_map = fit_cdf_map([fold.tempered(temperature) for fold in p], y) if kind == "cdf" else None
    return Recalibration(temperature, cdf_map, AT_BOUND if is_at_bound(temperature) else None)


def check_recalibration(kind: str, likelihood: Likelihood, has_errors: bool) -> None:
    """Refuse before training a kind of recalibration that could not follow it."""
    if kind == "cdf":
        if likelihood.is_classification or has_errors:
            raise InputError("A CDF map suits neither classes nor known errors. Use temperature.")
        check_cdf_map(likelihood.support, has_errors)


def robust_temperature(p: Predictive | list, y: Any) -> np.ndarray:
    """`fit_temperature`, such that neither one outlier nor a few mistakes can set it."""
    if (mistakes := _mistakes(p, y)) is None:
        return fit_temperature(p, y, REGRESSION_CAP)
    return fit_temperature(p, y, CLASSIFICATION_CAP, PRIOR_SD_A_MISTAKE * max(mistakes, 1) ** 0.5)


def fit_temperature(
    p: Predictive | list, y: Any, cap: float = np.inf, prior_sd: float = np.inf
) -> np.ndarray:
    """(targets,) the temperatures that give `y` its highest likelihood, for `p.tempered`.

    A row costs at most `cap` nats more than the median row, so that one outlier cannot set them.
    `prior_sd` is that of a normal prior on their logarithms, which draws them towards 1. They are
    1 for a prediction that has no temperature.
    """
    folds = [(fold, fold.as_matrix(truth)) for fold, truth in by_fold(p, y)]
    if not all(fold.has_temperature for fold, _ in folds):
        return np.ones(folds[0][1].shape[1])

    def nll(log_temperature: np.ndarray | float) -> np.ndarray:
        tempered = [(fold.tempered(np.exp(log_temperature)), truth) for fold, truth in folds]
        log_probs = np.vstack([fold.evaluate("log_prob", truth) for fold, truth in tempered])
        penalty = (log_temperature / prior_sd) ** 2 / (2 * len(log_probs))
        return penalty - np.maximum(log_probs, np.median(log_probs, axis=0) - cap).mean(axis=0)

    if not np.isfinite(at_one := nll(0.0)).all():
        raise InputError("A value of y is missing or has probability 0, so no temperature fits.")
    temperature = np.exp(_minimise(nll, at_one))
    if is_at_bound(temperature):
        warnings.warn(AT_BOUND, UqflaxWarning, stacklevel=2)
    return temperature


def is_at_bound(temperature: np.ndarray) -> bool:
    """Whether any of these temperatures is at the end of the range searched."""
    return bool((np.abs(np.log(temperature)) > 0.999 * np.log(BOUND)).any())


def fit_cdf_map(p: RegressionPredictive | list, y: Any) -> np.ndarray:
    """(targets, K) the weights of the map that best makes the PIT of `y` uniform, for `p.mapped`.

    A map corrects the shape. Its slope is bounded, so fit a temperature first to set the scale.
    """
    folds = by_fold(p, y)
    for fold, _ in folds:
        check_cdf_map(fold.support, has_errors=False)
    pit = np.vstack([fold.as_matrix(fold.mapped(None).cdf(truth)) for fold, truth in folds])
    if np.isnan(pit).any():
        raise InputError("A value of y is missing. Leave its row out.")
    size = int(np.clip(len(pit) ** 0.5, 2, MAX_MAP_WEIGHTS))

    def weights_for(column: np.ndarray) -> np.ndarray:
        """By EM. One prior count for each weight keeps it positive, and leans to no change."""
        values, counts = np.unique(column.round(4), return_counts=True)  # which bounds the work
        basis, weights = bernstein(values, size - 1), np.full(size, 1 / size)
        for _ in range(300):
            weights = (weights * ((counts / (basis @ weights)) @ basis) + 1) / (len(column) + size)
        return weights

    return np.array([weights_for(column) for column in pit.clip(0, 1).T])


def by_fold(p: Any, y: Any) -> list[tuple[Any, Any]]:
    """Each prediction with its truth, from one pair or from lists with an item a fold."""
    folds = list(zip(p, y, strict=True)) if isinstance(p, list) else [(p, y)]
    for fold, _ in folds:
        fold.require_flat()
    return folds


def _mistakes(p: Predictive | list, y: Any) -> int | None:
    """How many rows are misclassified; None for regression."""
    folds = by_fold(p, y)
    if not isinstance(folds[0][0], ClassPredictive):
        return None
    return sum((fold.probs.argmax(axis=1) != fold.indices(truth)).sum() for fold, truth in folds)


def _minimise(function: Callable[[Any], np.ndarray], at_zero: np.ndarray) -> np.ndarray:
    """Minimise each element of a function within ±log BOUND. The result is never worse than 0.

    A mixture's likelihood can have several peaks, so a grid comes first, and SciPy refines its
    best point.
    """
    from scipy.optimize import elementwise  # slow to import

    grid, columns = np.log(BOUND) * np.arange(-7, 8) / 7, np.arange(len(at_zero))
    values = np.array([function(point) if point else at_zero for point in grid])
    values[np.isnan(values)] = np.inf
    best = values.argmin(axis=0)

    def at(points: np.ndarray, unsettled: np.ndarray) -> np.ndarray:
        if np.isin(points, grid).all():  # the bracket, which is known
            return values[grid.searchsorted(points), unsettled]
        everywhere = np.zeros(len(at_zero))
        everywhere[unsettled] = points
        return function(everywhere)[unsettled]

    # At a bound, a point just inside it tells whether the minimum lies further in.
    below, above = grid[np.maximum(best - 1, 0)], grid[np.minimum(best + 1, len(grid) - 1)]
    bracket = below, grid[best].clip(grid[0] + 1e-4, grid[-1] - 1e-4), above
    tolerances = {"xatol": PRECISION, "xrtol": 0}
    with np.errstate(invalid="ignore"):  # An end of the bracket may be infinite.
        found = elementwise.find_minimum(at, bracket, args=(columns,), tolerances=tolerances)
    return np.where(found.f_x < values[best, columns], found.x, grid[best])
