"""Tell far values that mean something, as those of a rare class or regime do, from mistakes."""

import numpy as np
import pandas as pd
from scipy import special

from uqflax.data.scaling import nan_outside
from uqflax.data.wild import SAMPLE_ROWS, Wild

LEAST_ROWS = 3
CHANCE = 1e-3  # that ordinary targets seem to stand apart
MILD = 5  # A network copes with a column whose sd the far values multiply by up to this.


def with_regimes(wild: Wild, x: np.ndarray, y: np.ndarray, has_classes: bool) -> Wild | None:
    """Mark the ends of columns whose far values are real, and drop those that need no clipping.

    `y` is (rows, targets) or (rows, 1) class indices, with NaN where it is missing.
    """
    has_target, ends = ~np.isnan(y).any(axis=1), wild.ends
    is_real, has_wild = wild.is_real.copy(), wild.has_wild.copy()
    ordered = np.sort(y[has_target], axis=0)
    for end, column in np.argwhere(wild.has_wild):
        cells = (ends == end) & (wild.columns == column)
        rows, values = wild.rows[cells], wild.values[cells]
        # A code for a missing value may fill the target too.
        known = has_target[rows] & (y[rows] != values[:, None]).all(axis=1)
        own = y[rows[known]]
        if len(own) < LEAST_ROWS:
            continue
        chance = (_chance_of_classes if has_classes else _chance_of_numbers)(own, ordered)
        if chance < CHANCE or not values.any():  # Zeros often stand beside large measurements.
            is_real[end, column] = True
            is_mild = _is_mild(values, x[..., column], wild.ordinary[:, column])
            is_trend = _is_trend(values[known], own, np.delete(y, rows, axis=0))
            has_wild[end, column] = not (is_mild or is_trend)
    stays = has_wild[ends, wild.columns]
    judged = wild._replace(has_wild=has_wild, is_real=is_real & has_wild)
    return judged.only(stays) if stays.any() else None


def _chance_of_classes(own: np.ndarray, every: np.ndarray) -> float:
    """That as many rows, drawn at random, would hold so many of one class."""
    totals = np.bincount(every[:, 0].astype(int))
    counts = np.bincount(own[:, 0].astype(int), minlength=len(totals))
    return len(totals) * special.bdtrc(counts - 1, len(own), totals / len(every)).min()


def _chance_of_numbers(own: np.ndarray, ordered: np.ndarray) -> float:
    """That as many rows, drawn at random, would rank so high or low, or spread so far or little."""
    rng, rows, tails = np.random.default_rng(0), len(own), []
    for values, every in zip(own.T, ordered.T, strict=True):
        # Ties are broken at random, so the scores of ordinary rows are standard normal.
        ranks = rng.uniform(every.searchsorted(values), every.searchsorted(values, "right"))
        scores = special.ndtri(ranks / len(every))
        spread = special.chdtr(rows - 1, rows * scores.var())
        tails += [2 * special.ndtr(-abs(scores.mean()) * rows**0.5), 2 * min(spread, 1 - spread)]
    return len(tails) * min(tails)


def _is_mild(values: np.ndarray, column: np.ndarray, ordinary: np.ndarray) -> bool:
    others = nan_outside(column[:: 1 + len(column) // SAMPLE_ROWS].astype(float), ordinary)
    reach = np.hypot.reduce(values - np.nanmean(others))  # whose squares cannot overflow
    return bool(reach < MILD * np.nanstd(others) * len(column) ** 0.5)


def _is_trend(values: np.ndarray, own: np.ndarray, others: np.ndarray) -> bool:
    """Whether a target follows the far values out of its own range, which clipping would hide."""
    middle = np.median(own, axis=0)
    is_beyond = (middle < np.fmin.reduce(others)) | (middle > np.fmax.reduce(others))
    pairs = pd.DataFrame(np.column_stack([values, own[:, is_beyond]]))
    return bool((pairs.corr("spearman").iloc[0, 1:].abs() > 0.5).any())
