"""Recalibration: a temperature (Guo et al. 2017), or a map of the CDF (Kuleshov et al. 2018).

Each is fitted on rows that no gradient has seen. `p` and `y` may be lists, with an item a fold.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from uqflax.errors import InputError, UqflaxWarning
from uqflax.predictive import ClassPredictive, Predictive, RegressionPredictive
from uqflax.predictive.classes import ClassMixture
from uqflax.predictive.mapped import bernstein

BOUND = 1000.0  # A temperature lies between its inverse and itself.
AT_BOUND = f"The temperature hit a bound (1/{BOUND:g} or {BOUND:g}), so do not rely on it."
GOLDEN, PRECISION, MAX_STEPS = (3 - 5**0.5) / 2, 1e-6, 60  # of the search for its logarithm
MAX_MAP_WEIGHTS = 30


def fit_temperature(
    p: Predictive | list, y: Any, cap: float = np.inf, prior_sd: float = np.inf
) -> np.ndarray:
    """(targets,) the temperatures that give `y` its highest likelihood, for `p.tempered`.

    A row costs at most `cap` nats more than the median row, so that one wild row cannot set them.
    `prior_sd` is that of a normal prior on their logarithms, which draws them towards 1.
    """
    parts = [
        (part, part.indices(truth)[:, None] if isinstance(part, ClassPredictive) else truth)
        for part, truth in by_fold(p, y)
    ]

    def log_probs(part: Predictive, truth: Any) -> np.ndarray:
        if isinstance(part, ClassPredictive):
            return part.evaluate(ClassMixture.joint_log_prob, truth)[:, None]
        return part.log_prob(truth).reshape(len(part), -1)

    def nll(log_temperature: Any) -> np.ndarray:
        temperature = np.exp(log_temperature)
        each = np.vstack([log_probs(part.tempered(temperature), y) for part, y in parts])
        penalty = (log_temperature / prior_sd) ** 2 / (2 * len(each))
        return penalty - np.maximum(each, np.median(each, axis=0) - cap).mean(axis=0)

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
    pit = np.vstack([part.as_matrix(part.mapped(None).cdf(truth)) for part, truth in by_fold(p, y)])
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
    return list(zip(p, y, strict=True)) if isinstance(p, list) else [(p, y)]


def _minimise(function: Callable[[Any], np.ndarray], at_zero: np.ndarray) -> np.ndarray:
    """Minimise each element of a function within ±log BOUND. The result is never worse than 0.

    A mixture's likelihood can have several peaks, so a grid comes first. Then parabolas refine its
    best point, as in Brent's method, with golden sections where they stray or are slow.
    """
    grid = np.log(BOUND) * np.arange(-7, 8) / 7
    values = np.array([function(point) if point else at_zero for point in grid])
    points, done = np.outer(grid, np.ones_like(at_zero)), np.zeros(len(at_zero), bool)
    for step in range(MAX_STEPS):
        best = np.take_along_axis(points, values.argmin(axis=0)[None], 0)[0]
        offsets = points - best
        below = offsets.max(axis=0, where=offsets < 0, initial=-np.inf)
        above = offsets.min(axis=0, where=offsets > 0, initial=np.inf)
        below, above = np.nan_to_num([below, above], neginf=0, posinf=0)  # at a bound
        move = _to_vertex(offsets, values)
        is_sound = (below < move) & (move < above) & (0 < step < 10 or step % 2 == 1)
        move = np.where(is_sound, move, GOLDEN * np.where(above > -below, above, below))
        if (done := done | (np.abs(move) < PRECISION)).all():
            break
        points, values = (
            np.vstack([points, best + move]),
            np.vstack([values, function(best + move)]),
        )
    return best


def _to_vertex(offsets: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The lowest point of the parabola through the best point and the two nearest to it, or NaN."""
    nearest = np.abs(offsets).argsort(axis=0)[:3]
    (_, a, b), (at_best, at_a, at_b) = (
        np.take_along_axis(v, nearest, 0) for v in (offsets, values)
    )
    with np.errstate(all="ignore"):
        slope_a, slope_b = (at_a - at_best) / a, (at_b - at_best) / b
        curvature = (slope_a - slope_b) / (a - b)
        return np.where(curvature > 0, (a - slope_a / curvature) / 2, np.nan)
