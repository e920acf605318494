"""Conformal intervals: split, CV+ and jackknife+ after bootstrap."""

import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from uqflax.conformal.thresholds import (
    by_group,
    check_folds,
    each_target,
    paired,
    pool,
    rank,
    weighted_threshold,
)
from uqflax.data.axes import DRAWS, aligned, column_labels, labelled, predictions
from uqflax.data.reduction import MANY_TARGETS
from uqflax.data.scaling import row_chunks
from uqflax.errors import InputError, UqflaxWarning
from uqflax.likelihoods import Support
from uqflax.predictive import RegressionPredictive
from uqflax.tables.containers import column_names, require_same_rows

Bounds = tuple[np.ndarray, np.ndarray]

# What stands for a prediction, where it is no Predictive.
SCORES = {"scaled": "(means, sds)", "absolute": "means", "quantile": "(lower, upper) quantiles"}
REAL_LINE = Support()
CACHED = 64  # CV+ passes over a chunk many times, so its chunks are this much smaller.


def interval(
    new: Any,
    calibration: Any,
    y: Any,
    coverage: float = 0.9,
    *,
    score: str = "scaled",
    joint: bool = False,
    groups: tuple[Any, Any] | None = None,
    weights: tuple[Any, Any] | None = None,
) -> Bounds:
    """Split-conformal lower and upper bounds for new rows, shaped like their y.

    Args:
        new, calibration: Each a `Predictive`, or the arrays that the score takes.
        y: The true values of the calibration rows, on which the model was not trained.
        score: "scaled" takes `(means, sds)`, "absolute" takes means, and "quantile" takes
            `(lower, upper)` quantiles (CQR; Romano, Patterson and Candès 2019).
        joint: Cover all targets at once, and not each on its own.
        groups: Labels of the calibration rows and of the new rows; each group is then covered.
        weights: For covariate shift, as in `weighted_threshold`; in the same order as `groups`.

    An interval that is empty has NaN for both bounds, and a warning says so. Those of a
    `Predictive` lie within its support, and are whole numbers for counts.
    """
    options: dict[str, Any] = {"joint": joint, "groups": groups, "weights": weights}
    return cv_plus([new], [calibration], [y], coverage, score=score, **options)


def cv_plus(
    new: Sequence[Any],
    held_out: Sequence[Any],
    y: Sequence[Any],
    coverage: float = 0.9,
    *,
    score: str = "scaled",
    joint: bool = False,
    groups: tuple[Any, Any] | None = None,
    weights: tuple[Any, Any] | None = None,
) -> Bounds:
    """CV+ (Barber et al. 2021). Each list has an item for each fold: the predictions of the model
    fitted without that fold for the new rows and for the fold's own, and the fold's true values.

    The other arguments are those of `interval`, with the folds' rows one after another.
    """
    check_folds(new, held_out, y, groups=groups, weights=weights)
    names = _target_names([*new, *held_out]) or column_names(y[0], "y")
    truths = [
        p.as_matrix(truth) if isinstance(p, RegressionPredictive) else aligned(names, y=truth)[0]
        for p, truth in zip(held_out, y, strict=True)
    ]
    coverage, pooled = for_targets(coverage, math.prod(truths[0].shape[1:]), score, joint)
    scores = [
        pooled(Band.from_prediction(p, score, coverage, names).scores(truth))
        for p, truth in zip(held_out, truths, strict=True)
    ]
    bands = [Band.from_prediction(p, score, coverage, names) for p in new]
    return widen(bands, scores, coverage, groups, weights)


def for_targets(coverage: float, targets: int, score: str, joint: bool) -> tuple[float, Callable]:
    """The level for each target, and what to make of (rows, targets) scores.

    A few targets divide the misses among them. Many would need far more rows for that, and err
    together, so a row's score is its greatest.
    """
    if joint and score == "scaled" and targets >= MANY_TARGETS:
        return coverage, lambda scores: scores.max(axis=1, keepdims=True).repeat(targets, axis=1)
    return each_target(coverage, targets) if joint else coverage, lambda scores: scores


def jackknife_plus_after_bootstrap(
    new: Any, training: Any, y: Any, out_of_bag: Any, coverage: float = 0.9
) -> Bounds:
    """Jackknife+ after bootstrap (Kim, Xu and Barber 2020), with absolute residuals.

    `new` and `training` are each member's means, (members, rows) or (members, rows, targets).
    `out_of_bag` is (members, training rows); a row that every member saw has no residual.
    """
    new, training, y, unseen = _by_member(new, training, y, out_of_bag)
    is_flat = new.ndim == 2
    new, training = (np.atleast_3d(np.asarray(means, float)) for means in (new, training))
    if unseen.shape != training.shape[:2] or new.shape[::2] != training.shape[::2]:
        raise InputError("The means and out_of_bag must have the same members and training rows.")
    if not np.isfinite(new).all():
        raise InputError("A prediction is missing or infinite. Remove its row.")
    shares, counted = unseen / np.maximum(unseen.sum(axis=0), 1), unseen.any(axis=0)
    band = Band.from_prediction(np.einsum("mr,mrt->rt", shares, training), "absolute")
    residuals, shares = band.scores(y)[counted].T, shares[:, counted]
    count = shares.shape[1]
    k = rank(count, coverage)
    lower, upper = np.full(new.shape[1:], -np.inf), np.full(new.shape[1:], np.inf)
    for part in row_chunks(len(lower), residuals.size) if k <= count else ():
        means = np.tensordot(new[:, part], shares, axes=(0, 0))  # (rows, targets, count)
        lower[part] = np.partition(means - residuals, count - k)[..., count - k]
        upper[part] = np.partition(means + residuals, k - 1)[..., k - 1]
    return _finished(lower, upper, is_flat)


def _by_member(new: Any, training: Any, y: Any, out_of_bag: Any) -> tuple[np.ndarray, ...]:
    """The arguments of the jackknife as plain arrays, if their labels agree."""
    new, (_, means, axes) = predictions(new, "new"), predictions(training, "training")
    unseen = labelled(out_of_bag, "out_of_bag", DRAWS)
    members, rows, targets = (*axes, None, None, None)[:3]
    new.require_axes("training", (members, None, targets))
    unseen.require_axes("training", axes)
    require_same_rows(training=rows, y=y)
    if np.isnan(unseen.values).any():
        raise InputError("A value of out_of_bag is missing. Make each True or False.")
    return new.values, means, aligned(column_labels(targets), y=y)[0], unseen.values.astype(bool)


class Band(NamedTuple):
    """Arrays are (rows, targets). A value's score is how many `unit`s it lies outside the band."""

    low: np.ndarray
    high: np.ndarray
    unit: np.ndarray | float
    is_flat: bool  # results are to be (rows,)
    logged: np.ndarray | None = None  # (targets,) True where the band is on a log scale
    support: Support = REAL_LINE

    @classmethod
    def from_prediction(
        cls, prediction: Any, score: str, coverage: float = 0.9, names: Sequence[str] = ()
    ) -> Self:
        """Only the quantile score depends on the coverage. `names` orders any named columns."""
        if score not in SCORES:
            raise InputError(f"score must be one of {', '.join(SCORES)}, not {score!r}.")
        if isinstance(prediction, RegressionPredictive):
            return cls._from_predictive(prediction, score, coverage)
        parts = (prediction,) if score == "absolute" else prediction
        if not (isinstance(parts, tuple) and (len(parts) == 2 or score == "absolute")):
            raise InputError(f"The {score} score takes a Predictive, or {SCORES[score]}.")
        arrays = [aligned(names, prediction=part)[0] for part in parts]
        if arrays[0].shape != arrays[-1].shape or arrays[0].ndim not in (1, 2):
            raise InputError(f"{SCORES[score]} must have one shape, (rows,) or (rows, targets).")
        if not all(np.isfinite(a).all() for a in arrays):
            raise InputError("A prediction is missing or infinite. Remove its row.")
        is_flat, arrays = arrays[0].ndim == 1, [_as_matrix(array) for array in arrays]
        first, second = arrays[0], arrays[-1]
        if score != "scaled":
            return cls(first, second, 1.0, is_flat)
        if (second <= 0).any():
            raise InputError("Every sd must be above 0.")
        return cls(first, first, second, is_flat)

    @classmethod
    def _from_predictive(cls, p: RegressionPredictive, score: str, coverage: float) -> Self:
        if score == "scaled":
            centre, spread = p.centre_and_spread
            return cls(centre, centre, spread, p.is_flat, p.logged, p.support)
        tail = (1 - coverage) / 2
        low, high = (p.mean, p.mean) if score == "absolute" else p.quantile([tail, 1 - tail])
        return cls(_as_matrix(low), _as_matrix(high), 1.0, p.is_flat, None, p.support)

    def scores(self, y: Any) -> np.ndarray:
        y = _as_matrix(np.asarray(y, float))
        if y.shape != self.low.shape or not np.isfinite(y).all():
            raise InputError(f"y must be finite, with one value for each of {self.low.shape}.")
        if self.logged is not None and (y[:, self.logged] <= 0).any():
            raise InputError("A log target must be above 0. Remove the rows where it is not.")
        y = self._where_logged(np.log, y)
        outside = y - self.high  # New arrays would cost more than the arithmetic.
        if self.low is self.high:
            np.abs(outside, out=outside)
        else:
            np.maximum(outside, self.low - y, out=outside)
        return np.divide(outside, self.unit, out=outside) if np.ndim(self.unit) else outside

    def at(self, rows: Any) -> Self:
        unit = self.unit[rows] if isinstance(self.unit, np.ndarray) else self.unit
        return self._replace(low=self.low[rows], high=self.high[rows], unit=unit)

    def widened(self, scores: Any) -> Bounds:
        """The bounds at these scores, which broadcast against (rows, targets)."""
        reach = scores * self.unit
        return self.in_units(self.low - reach, self.high + reach)

    def in_units(self, low: np.ndarray, high: np.ndarray) -> Bounds:
        """From the band's own scale to the target's."""
        return self._where_logged(np.exp, low), self._where_logged(np.exp, high)

    def _where_logged(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        return values if self.logged is None else function(values, values.copy(), where=self.logged)


def widen(
    bands: Sequence[Band],
    scores: Sequence[np.ndarray],
    coverage: float,
    groups: Any = None,
    weights: Any = None,
) -> Bounds:
    """Bounds from each fold's band for the new rows and its (rows, targets) scores."""
    pooled, fold_of = pool(scores)
    if any(band.low.shape != (len(bands[0].low), pooled.shape[1]) for band in bands):
        raise InputError("The predictions must all have the same targets and the same new rows.")
    if weights is not None and (len(bands) > 1 or groups is not None):
        raise InputError("Weights need one calibration split: fit with folds=0, and no groups.")
    if weights is not None:
        calibration, new = paired(weights, "weight", len(pooled), len(bands[0].low))
        bounds = bands[0].widened(weighted_threshold(pooled, calibration, new, coverage))
        return _finished(*bounds, bands[0].is_flat, bands[0].support)
    if groups is None:
        bounds = _group_bounds(bands, pooled, fold_of, rank(len(pooled), coverage))
        return _finished(*bounds, bands[0].is_flat, bands[0].support)
    lower, upper = np.empty((2, *bands[0].low.shape))
    for words, peers, new in by_group(groups, len(pooled), len(lower)):
        k, new_bands = rank(len(pooled[peers]), coverage, words), [band.at(new) for band in bands]
        lower[new], upper[new] = _group_bounds(new_bands, pooled[peers], fold_of[peers], k)
    return _finished(lower, upper, bands[0].is_flat, bands[0].support)


def _group_bounds(bands: Sequence[Band], scores: np.ndarray, fold_of: np.ndarray, k: int) -> Bounds:
    """Each score widens its fold's band. Of those bounds, the k-th from the inside on each side."""
    if k > len(scores):
        return bands[0].widened(np.inf)
    if len(bands) == 1:
        return bands[0].widened(np.partition(scores, k - 1, axis=0)[k - 1])
    place = len(scores) - k + 1  # from the outside
    descending = np.full((len(bands), place, scores.shape[1]), -np.inf)
    for fold, row in enumerate(descending):
        largest = np.sort(scores[fold_of == fold], axis=0)[::-1][:place]
        row[: len(largest)] = largest
    lower, upper = np.empty((2, *bands[0].low.shape))
    for part in row_chunks(len(lower), CACHED * len(bands) * scores.shape[1]):
        low, high, unit = np.stack([np.broadcast_arrays(*b.at(part)[:3]) for b in bands], axis=1)
        lower[part] = -_largest(-low, unit, descending, place)
        upper[part] = _largest(high, unit, descending, place)
    return bands[0].in_units(lower, upper)


def _largest(edge: np.ndarray, unit: np.ndarray, descending: np.ndarray, place: int) -> np.ndarray:
    """The `place`-th largest of `edge + unit × score`, over all folds and their scores.

    `edge` and `unit` are (folds, rows, targets), and the scores (folds, place, targets). Each
    fold's values are in order, so the fold that leads some steps ahead can drop those steps, and
    the work grows only with the logarithm of the number of scores.
    """
    folds, _, targets = descending.shape
    fold, dropped = np.arange(folds)[:, None, None], np.zeros(edge.shape, int)
    first = fold * descending[0].size + np.arange(targets)

    def ahead(steps: int) -> np.ndarray:
        return edge + unit * descending.take(first + (dropped + steps) * targets)

    while place > 1:
        steps = (place - 2) // folds + 1
        dropped += steps * (ahead(steps - 1).argmax(axis=0) == fold)
        place -= steps
    return ahead(0).max(axis=0)


def _finished(
    lower: np.ndarray, upper: np.ndarray, is_flat: bool, support: Support = REAL_LINE
) -> Bounds:
    if (is_empty := lower > upper).any():
        message = f"{is_empty.sum():,} interval(s) are empty, and have NaN for their bounds."
        warnings.warn(message, UqflaxWarning, stacklevel=4)
        lower[is_empty] = upper[is_empty] = np.nan
    lower, upper = support.tighten(lower, upper)
    return (lower[:, 0], upper[:, 0]) if is_flat else (lower, upper)


def _target_names(predictions: Sequence[Any]) -> tuple[str, ...]:
    """The targets in the order of the results: a `Predictive`'s, or else the first table's."""
    known = {p.names_among(()) for p in predictions if isinstance(p, RegressionPredictive)}
    named = [names for names in known if names]
    if len(named) > 1 and len(named[0]) > 1:
        raise InputError("The predictions must all have the same targets, in the same order.")
    parts = [part for p in predictions for part in (p[:2] if isinstance(p, tuple) else [p])]
    tables = (column_names(part) for part in parts if not isinstance(part, RegressionPredictive))
    return next(filter(None, (*named, *tables)), ())


def _as_matrix(values: np.ndarray) -> np.ndarray:
    return values[:, None] if values.ndim == 1 else values
