"""The finite-sample quantile at the heart of conformal prediction."""

import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from uqflax.errors import InputError, UqflaxWarning
from uqflax.predictive import Predictive
from uqflax.tables.containers import as_array, as_floats, require_same_rows, row_labels

ROUNDING = 1e-7  # A coverage may be off by this much, as 1 - 0.1 or a float32 is.


def threshold(scores: Any, coverage: float = 0.9) -> Any:
    """The k-th smallest of n scores, where k = ceil((n + 1) × coverage); (n, ...) -> (...).

    A new, exchangeable score is at most this with probability `coverage` or more. With too few
    scores it is infinite, with a warning.
    """
    scores = _checked(scores)
    k = rank(len(scores), coverage)
    if k > len(scores):
        return np.full(scores.shape[1:], np.inf)[()]
    return np.partition(scores, k - 1, axis=0)[k - 1]


def weighted_threshold(scores: Any, weights: Any, new_weights: Any, coverage: float = 0.9) -> Any:
    """(n, ...) scores -> (new rows, ...) thresholds under covariate shift (Tibshirani et al. 2019).

    A weight is the density of the new inputs over that of the calibration inputs, up to a factor.
    """
    require_same_rows(scores=scores, weights=weights)
    scores = _checked(scores)
    weights, new_weights = as_floats(weights, "weights"), as_floats(new_weights, "new_weights")
    if weights.shape != scores.shape[:1] or new_weights.ndim != 1:
        raise InputError("Give one weight for each calibration row, and one for each new row.")
    both = np.concatenate([weights, new_weights])
    if not (np.isfinite(both).all() and (both >= 0).all() and weights.any()):
        raise InputError("Weights must be finite and 0 or more, and not all 0.")
    needed = _level(coverage) * (weights.sum() + new_weights)
    if unbounded := (needed > weights.sum()).sum():
        _warn(f"{unbounded:,} new row(s) outweigh the calibration rows, so nothing is ruled out.")

    def of_column(column: np.ndarray) -> np.ndarray:
        order = np.argsort(column)
        return np.append(column[order], np.inf)[np.cumsum(weights[order]).searchsorted(needed)]

    return np.apply_along_axis(of_column, 0, scores)


def rank(rows: int, coverage: float, of: str = "") -> int:
    """k for this many scores. It warns if there are too few, and names whose they are."""
    k = int(needed_rank(rows, coverage))
    if k > rows:
        _warn(shortfall(rows, coverage, of))
    return k


def needed_rank(rows: Any, coverage: float) -> Any:
    """k for each number of scores, even where it exceeds that number."""
    return np.maximum(np.ceil((rows + 1) * _level(coverage)), 1).astype(int)


def one_for_each_unit(scores: np.ndarray, units: np.ndarray) -> np.ndarray:
    """The quantiles at 1/n, 2/n, ..., 1 of the scores of the positions of n examples.

    Taken as n scores, they give the thresholds of conformal risk control, which cover the share
    asked for of a new example's positions, however those depend on each other.
    """
    count = len(pd.unique(units))
    return np.sort(scores, axis=0)[among_positions(np.arange(1, count + 1), count, len(units)) - 1]


def among_positions(k: Any, units: int, positions: int) -> Any:
    """The rank among some examples' positions that stands for rank k among the examples."""
    return -(-k * positions // units) if units else k


def each_target(coverage: float, targets: int) -> float:
    """The coverage of each that covers all at once, however they depend on each other."""
    _level(coverage)
    return 1 - (1 - coverage) / targets


def rows_needed(coverage: float) -> int:
    """The fewest calibration rows that give a finite threshold."""
    level = _level(coverage)
    return max(math.ceil(level / (1 - level)), 1)


def shortfall(rows: int, coverage: float, of: str = "") -> str:
    return (
        f"{100 * coverage:g}% coverage needs {rows_needed(coverage)} calibration rows{of} and "
        f"there are {rows}, so nothing can be ruled out at that level."
    )


def by_group(groups: Any, rows: int, new_rows: int) -> Iterator[tuple[str, Any, Any]]:
    """For each group among the new rows: words for it, and its calibration rows and new rows.

    `groups` is `(labels of the calibration rows, labels of the new rows)`, or None for one group.
    """
    if groups is None:
        yield "", slice(None), slice(None)
        return
    parts = paired(groups, "group", rows, new_rows)
    # Joined as they are, numbers and text would all become text.
    labels = np.concatenate(parts, dtype=None if parts[0].dtype == parts[1].dtype else object)
    codes, names = pd.factorize(labels, use_na_sentinel=False)
    members = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    for name, indices in zip(names.tolist(), members, strict=False):
        own, new = np.split(indices, [indices.searchsorted(rows)])
        if len(new):
            yield f" in the group {name!r}", own, new - rows


def pool(folds: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The rows of all folds, and the fold of each. A single fold is not copied."""
    if len(folds) == 1:
        return folds[0], np.broadcast_to(0, len(folds[0]))
    return np.concatenate(folds), np.repeat(np.arange(len(folds)), [len(fold) for fold in folds])


def paired(values: Any, noun: str, rows: int, new_rows: int) -> list[np.ndarray]:
    """`(values of the calibration rows, values of the new rows)`, checked."""
    parts = [as_array(v, f"{noun}s") for v in values] if isinstance(values, tuple | list) else []
    if [part.shape for part in parts] != [(rows,), (new_rows,)]:
        raise InputError(
            f"Give {noun}s as a pair: one {noun} for each of {rows:,} calibration rows, "
            f"and one for each of {new_rows:,} new rows."
        )
    return parts


def check_folds(new: Sequence, held_out: Sequence, y: Sequence, **pairs: Any) -> None:
    """Each has an item for each fold, and whatever stands for the same rows has the same index.

    `pairs` are as in `paired`, or None.
    """
    if not len(new) == len(held_out) == len(y) > 0:
        raise InputError("Give new, held_out and y as lists with one item for each fold.")
    of_new = require_same_rows(**{f"new[{k}]": _index_of(p) for k, p in enumerate(new)})
    each = [
        require_same_rows(predictions=_index_of(p), y=truth)
        for p, truth in zip(held_out, y, strict=True)
    ]
    known = [index for index in each if index is not None]
    of_own = known[0].append(known[1:]) if len(known) == len(each) else None
    for name, pair in pairs.items():
        if isinstance(pair, tuple | list) and len(pair) == 2:
            require_same_rows(y=of_own, **{f"{name}[0]": row_labels(pair[0])})
            require_same_rows(new=of_new, **{f"{name}[1]": row_labels(pair[1])})


def _index_of(prediction: Any) -> pd.Index | None:
    if isinstance(prediction, Predictive):
        prediction.require_flat()
        return prediction.index
    parts = prediction[:2] if isinstance(prediction, tuple) else [prediction]
    return require_same_rows(**dict(zip(("first", "second"), parts, strict=False)))


def _checked(scores: Any) -> np.ndarray:
    scores = as_floats(scores, "scores")
    if scores.ndim == 0 or np.isnan(scores).any():
        raise InputError("Conformal scores must be an array with no NaN in it.")
    return scores


def _level(coverage: float) -> float:
    if not 0 < coverage < 1:
        raise InputError(f"coverage must lie between 0 and 1, such as 0.9, not {coverage}.")
    return float(coverage) - ROUNDING


def _warn(message: str) -> None:
    warnings.warn(message, UqflaxWarning, stacklevel=4)
