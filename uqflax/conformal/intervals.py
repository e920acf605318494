"""Conformal intervals: split, CV+ and jackknife+ after bootstrap."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from uqflax.conformal.bands import Band, Bounds, target_names
from uqflax.conformal.thresholds import (
    by_group,
    check_folds,
    each_target,
    paired,
    pool,
    rank,
    weighted_threshold,
)
from uqflax.data.arrays import column_names, require_same_rows
from uqflax.data.axes import DRAWS, aligned, column_labels, labelled, predictions
from uqflax.data.scaling import row_chunks
from uqflax.errors import InputError, UqflaxWarning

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

    An interval that is empty has NaN for both bounds, and a warning says so.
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
    names = target_names([*new, *held_out]) or column_names(y[0], "y")
    truths = [
        p.as_matrix(truth) if hasattr(p, "as_matrix") else aligned(names, y=truth)[0]
        for p, truth in zip(held_out, y, strict=True)
    ]
    if joint:
        coverage = each_target(coverage, math.prod(truths[0].shape[1:]))
    scores = [
        Band.of(p, score, coverage, names).scores(truth)
        for p, truth in zip(held_out, truths, strict=True)
    ]
    bands = [Band.of(p, score, coverage, names) for p in new]
    return widen(bands, scores, coverage, groups, weights)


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
    own = Band.of(np.einsum("mr,mrt->rt", shares, training), "absolute")
    residuals, shares = own.scores(y)[counted].T, shares[:, counted]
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
        own, new = paired(weights, "weight", len(pooled), len(bands[0].low))
        bounds = bands[0].widened(weighted_threshold(pooled, own, new, coverage))
        return _finished(*bounds, bands[0].is_flat)
    if groups is None:
        bounds = _of_group(bands, pooled, fold_of, rank(len(pooled), coverage))
        return _finished(*bounds, bands[0].is_flat)
    lower, upper = np.empty((2, *bands[0].low.shape))
    for words, own, new in by_group(groups, len(pooled), len(lower)):
        k, of_new = rank(len(pooled[own]), coverage, words), [band.at(new) for band in bands]
        lower[new], upper[new] = _of_group(of_new, pooled[own], fold_of[own], k)
    return _finished(lower, upper, bands[0].is_flat)


def _of_group(bands: Sequence[Band], scores: np.ndarray, fold_of: np.ndarray, k: int) -> Bounds:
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


def _finished(lower: np.ndarray, upper: np.ndarray, is_flat: bool) -> Bounds:
    if (is_empty := lower > upper).any():
        message = f"{is_empty.sum():,} interval(s) are empty, and have NaN for their bounds."
        warnings.warn(message, UqflaxWarning, stacklevel=4)
        lower[is_empty] = upper[is_empty] = np.nan
    return (lower[:, 0], upper[:, 0]) if is_flat else (lower, upper)
