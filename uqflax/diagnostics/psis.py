"""Pareto-smoothed importance sampling: stabler weights, and k-hat to say when they fail.

Vehtari, Simpson, Gelman, Yao & Gabry (2024), "Pareto smoothed importance sampling". The numbers
agree with R's `loo` package.
"""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from uqflax.data.axes import DRAWS, Labelled, labelled
from uqflax.diagnostics.columns import map_columns
from uqflax.errors import InputError

MIN_TAIL = 5


@dataclasses.dataclass(frozen=True, eq=False)
class SmoothedWeights:
    """Importance weights, which can be trusted where `pareto_k` is at most `k_threshold`."""

    log_weights: np.ndarray  # (draws, points); each column's weights sum to 1
    pareto_k: np.ndarray  # (points,); inf where no tail could be fitted, and none was smoothed
    k_threshold: float


def pareto_smooth(log_ratios: ArrayLike, r_eff: ArrayLike = 1.0) -> SmoothedWeights:
    """Smooth and normalise log importance ratios of shape (draws, points)."""
    given = labelled(log_ratios, "log_ratios", DRAWS)
    ratios = given.values
    if ratios.ndim != 2 or len(ratios) < 2:
        raise InputError(f"log_ratios must be (draws, points), with 2+ draws; got {ratios.shape}.")
    require_finite("log_ratios", ratios)
    log_weights, pareto_k = map_columns(smooth_rows, ratios, as_r_eff(r_eff, given))
    return SmoothedWeights(log_weights.T, pareto_k, pareto_k_threshold(len(ratios)))


def pareto_k_threshold(draws: int) -> float:
    """The largest k-hat at which this many draws give a reliable estimate."""
    return min(1 - 1 / math.log10(draws), 0.7)


def smooth_rows(log_ratios: np.ndarray, r_eff: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalised log weights and k-hat for one chunk of (points, draws)."""
    points, draws = log_ratios.shape
    log_weights = log_ratios - log_ratios.max(axis=1, keepdims=True)
    tail_length = np.ceil(np.minimum(0.2 * draws, 3 * np.sqrt(draws / r_eff))).astype(int)
    longest = tail_length.max(initial=1)

    # Tails differ in length with r_eff, so shorter ones are padded on the left.
    order = _largest(log_weights, longest + 1)
    top = np.take_along_axis(log_weights, order, axis=1)
    cutoff = np.exp(top[np.arange(points), longest - tail_length, None])
    k, sigma = fit_generalised_pareto(np.maximum(np.exp(top) - cutoff, 0), tail_length)
    tail_varies = top[np.arange(points), -tail_length] < 0
    fitted = (tail_length >= MIN_TAIL) & tail_varies & np.isfinite(k)

    survival = (np.arange(longest, -1, -1) + 0.5) / tail_length[:, None]
    log_survival = np.log(survival)
    quantiles = -sigma[:, None] * log_survival * special.exprel(-k[:, None] * log_survival)
    smoothed = np.minimum(np.log(cutoff + quantiles), 0)  # Never above the largest raw ratio.
    in_tail = fitted[:, None] & (survival < 1)
    np.put_along_axis(log_weights, order, np.where(in_tail, smoothed, top), axis=1)
    log_weights -= log_sum_exp(log_weights)[:, None]
    return log_weights, np.where(fitted, k, np.inf)


def fit_generalised_pareto(excess: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Shape k and scale sigma for each sorted row, by Zhang & Stephens (2009).

    Row i of `excess` holds `count[i]` exceedances, after any padding of zeros. A prior worth
    ten observations pulls k towards 0.5.
    """
    count = count[:, None]
    quartile = np.take_along_axis(excess, np.maximum((count + 2) // 4, 1) - count - 1, axis=1)
    grid_size = 30 + np.floor(np.sqrt(count))
    grid = np.arange(grid_size.max(initial=1))
    theta = 1 / excess[:, -1:] + (1 - np.sqrt(grid_size / (grid + 0.5))) / (3 * quartile)

    terms = -theta[:, :, None] * excess[:, None, :]
    k_given_theta = np.log1p(terms, out=terms).sum(axis=2) / count
    profile = count * (np.log(-theta / k_given_theta) - k_given_theta - 1)
    profile[grid >= grid_size] = -np.inf
    posterior = np.exp(profile - log_sum_exp(profile)[:, None])
    mean_theta = (posterior * theta).sum(axis=1, keepdims=True)

    k = np.log1p(-mean_theta * excess).sum(axis=1, keepdims=True) / count
    return ((count * k + 10 * 0.5) / (count + 10))[:, 0], (-k / mean_theta)[:, 0]


def log_sum_exp(rows: np.ndarray) -> np.ndarray:
    """Like SciPy's `logsumexp` along axis 1, without the generality that makes it slow."""
    largest = rows.max(axis=1)
    return largest + np.log(np.exp(rows - largest[:, None]).sum(axis=1))


def require_finite(name: str, values: np.ndarray) -> None:
    """Name the first point, along the last axis, that has a NaN or infinite draw."""
    totals = values.sum(axis=tuple(range(values.ndim - 1)), dtype=np.float64)  # Copies nothing.
    points = np.flatnonzero(~np.isfinite(totals))
    if points.size:
        raise InputError(
            f"{name} is {totals[points[0]]} at point {points[0]} ({points.size} of {totals.size} "
            "points are not finite); check that observation, and look for diverged draws."
        )


def as_r_eff(r_eff: ArrayLike, draws: Labelled) -> np.ndarray:
    """One relative efficiency a point. As in R, one that was not assessable counts as 1."""
    given, points = labelled(r_eff, "r_eff", ()), draws.values.shape[-1]
    given.require_axes(draws.name, draws.axes[-1:])
    values = given.values.astype(np.float64)
    if values.shape not in ((), (points,)) or (values <= 0).any() or np.isinf(values).any():
        raise InputError(f"r_eff must be one positive number, or one for each of {points} points.")
    return np.broadcast_to(np.nan_to_num(values, nan=1), points)


def _largest(rows: np.ndarray, count: int) -> np.ndarray:
    """The last `count` columns of a stable argsort, without sorting the rest."""
    boundary = np.partition(rows, -count)[:, -count, None]
    chosen = rows >= boundary
    surplus = np.count_nonzero(chosen, axis=1) - count
    for row in np.flatnonzero(surplus):
        chosen[row, np.flatnonzero(rows[row] == boundary[row])[: surplus[row]]] = False
    flat = np.flatnonzero(chosen).reshape(-1, count)
    order = np.argsort(rows.take(flat), kind="stable")
    return np.take_along_axis(flat, order, axis=1) % rows.shape[1]
