"""Expected log predictive density (elpd): by leave-one-out from one fit's draws, and compared.

Vehtari, Gelman & Gabry (2017), "Practical Bayesian model evaluation using leave-one-out
cross-validation and WAIC", and Vehtari, Simpson, Gelman, Yao & Gabry (2024), "Pareto smoothed
importance sampling". The numbers agree with R's `loo` package.

The draws must come from the posterior, or from an approximation whose density is known: ensemble
members and dropout passes need K-fold instead.
"""

import dataclasses
import math
import warnings
from collections.abc import Mapping
from typing import Self, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from uqflax.data.axes import CHAINS, DRAWS, Labelled, labelled
from uqflax.diagnostics.chains import Convergence, map_columns, relative_efficiency
from uqflax.errors import InputError, UqflaxWarning
from uqflax.tables.containers import as_array, as_floats, require_same_rows, row_labels

MAX_WAIC_PENALTY = 0.4
MAX_HIGH_K = 0.01  # k-hat is noisy, so this share of points may lie from its threshold to 1
MIN_TAIL = 5  # draws, to fit a Pareto tail to


@dataclasses.dataclass(frozen=True, eq=False)
class Elpd:
    """An estimate from each point's held-out log predictive density. Higher is better."""

    pointwise: np.ndarray  # (points,)
    # What was scored, where that is known. Results that differ in it cannot be compared.
    points: np.ndarray | None = dataclasses.field(default=None, kw_only=True, repr=False)
    index: pd.Index | None = dataclasses.field(default=None, kw_only=True, repr=False)  # likewise

    def __post_init__(self) -> None:
        if self.index is None:
            object.__setattr__(self, "index", row_labels(self.pointwise))
        values = as_floats(self.pointwise, "Pointwise elpd").copy()
        if values.ndim != 1 or values.size == 0:
            raise InputError(f"Pointwise elpd must have shape (points,), got {values.shape}.")
        if not np.isfinite(values).all():
            point = np.isfinite(values).argmin()
            raise InputError(f"The elpd of point {point} is {values[point]}; check its prediction.")
        object.__setattr__(self, "pointwise", values)

    @property
    def elpd(self) -> float:
        """The sum over points."""
        return float(self.pointwise.sum())

    @property
    def se(self) -> float:
        """The standard error of that sum; NaN for a single point."""
        points = len(self.pointwise)
        return math.sqrt(points * self.pointwise.var(ddof=1)) if points > 1 else math.nan

    @property
    def influential(self) -> np.ndarray:
        """Indices of the points whose estimate is unreliable: none, when they come from refits."""
        return np.empty(0, int)

    def __str__(self) -> str:
        doubt = f", unreliable at {self.influential.size}" if self.influential.size else ""
        return f"elpd {self.elpd:.2f} ± {self.se:.2f} over {len(self.pointwise)} points{doubt}"


@dataclasses.dataclass(frozen=True, eq=False)
class Loo(Elpd):
    """PSIS-LOO's estimate of elpd. Every array is (points,)."""

    in_sample: np.ndarray  # log predictive density when the point is not left out
    pareto_k: np.ndarray
    k_threshold: float
    refitted: np.ndarray  # True where `pointwise` comes from an exact refit

    @property
    def p_loo(self) -> float:
        """The effective number of parameters."""
        return float((self.in_sample - self.pointwise).sum())

    @property
    def influential(self) -> np.ndarray:
        """Indices of the points with k-hat above the threshold that have not been refitted."""
        return np.flatnonzero((self.pareto_k > self.k_threshold) & ~self.refitted)

    def with_exact(self, indices: ArrayLike, values: ArrayLike) -> Self:
        """Replace some points' estimates by their log predictive density under exact refits."""
        require_same_rows(indices=indices, values=values)
        where, exact = as_array(indices, "indices"), as_floats(values, "values")
        points = len(self.pointwise)
        if where.shape != exact.shape:
            raise InputError(f"Give one value an index; got {exact.shape} for {where.shape}.")
        if where.dtype == bool or not np.isin(where, np.arange(points)).all():
            raise InputError(f"Indices must be whole numbers from 0 to {points - 1}.")
        pointwise, refitted = self.pointwise.copy(), self.refitted.copy()
        pointwise[where.astype(int)], refitted[where.astype(int)] = exact, True
        return dataclasses.replace(self, pointwise=pointwise, refitted=refitted)


@dataclasses.dataclass(frozen=True, eq=False)
class Waic(Elpd):
    """WAIC's estimate of elpd, on the log scale and not the deviance scale."""

    penalty: np.ndarray  # (points,); the variance of each point's log-likelihood

    @property
    def p_waic(self) -> float:
        """The effective number of parameters."""
        return float(self.penalty.sum())

    @property
    def influential(self) -> np.ndarray:
        """Indices of the points whose penalty is too large for WAIC to be trusted."""
        return np.flatnonzero(self.penalty > MAX_WAIC_PENALTY)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One model against the best of those compared."""

    elpd: float
    se: float
    difference: float  # this model's elpd minus the best one's
    difference_se: float
    unreliable_points: int


@dataclasses.dataclass(frozen=True, eq=False)
class SmoothedWeights:
    """Importance weights, which can be trusted where `pareto_k` is at most `k_threshold`."""

    log_weights: np.ndarray  # (draws, points); each column's weights sum to 1
    pareto_k: np.ndarray  # (points,); inf where no tail could be fitted, and none was smoothed
    k_threshold: float


def loo(
    log_lik: ArrayLike,
    r_eff: ArrayLike | None = None,
    *,
    log_p: ArrayLike | None = None,
    log_q: ArrayLike | None = None,
) -> Loo:
    """Estimate elpd by Pareto-smoothed importance sampling. Warns if any k-hat is too high.

    Args:
        log_lik: (draws, points), or (chains, draws, points).
        r_eff: ESS per draw, a number or (points,). By default estimated from chains, else 1.
        log_p: For draws from an approximation, the log posterior density of each, up to a
            constant (Magnusson, Andersen, Jonasson & Vehtari 2019). Shaped like `log_lik[..., 0]`.
        log_q: The approximation's log density at the same draws.
    """
    given = _as_log_lik(log_lik)
    correction = _log_correction(given, log_p, log_q)
    posterior_weights = pareto_smooth(correction[:, None]).log_weights.T

    def estimate(chunk: np.ndarray, efficiency: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = chunk.reshape(len(chunk), -1)
        log_weights, pareto_k = _smooth_rows(correction - rows, efficiency)
        held_out = _log_sum_exp(rows + log_weights)
        return held_out, _log_sum_exp(rows + posterior_weights), pareto_k

    pointwise, in_sample, pareto_k = map_columns(estimate, given.values, _efficiency(given, r_eff))
    threshold = _pareto_k_threshold(len(correction))
    _warn_of_high_k(pareto_k, threshold)
    refitted = np.zeros(len(pointwise), bool)
    return Loo(pointwise, in_sample, pareto_k, threshold, refitted, index=given.axes[-1])


def check_loo(result: Loo) -> Convergence:
    """Whether a PSIS-LOO estimate can be believed."""
    high, points = result.pareto_k[result.influential], len(result.pareto_k)
    found = f"k-hat is above {result.k_threshold:.2f} at {high.size:,} of {points:,} points"
    if high.size > MAX_HIGH_K * points or (high > 1).any():
        return Convergence("fail", f"Pareto {found}: refit without each of them, or use K-fold.")
    return Convergence("pass", f"Pareto {found}.")


def loo_pit(
    log_lik: ArrayLike,
    cdf: ArrayLike,
    r_eff: ArrayLike | None = None,
    *,
    log_p: ArrayLike | None = None,
    log_q: ArrayLike | None = None,
) -> np.ndarray:
    """Each point's leave-one-out predictive CDF at its target: uniform if calibrated.

    `cdf`, shaped like `log_lik`, is each draw's CDF at each target. The other arguments and the
    warning are those of `loo`. Returns (points,).
    """
    given, cdfs = _as_log_lik(log_lik), labelled(cdf, "cdf", CHAINS, DRAWS)
    cdfs.require_axes("log_lik", given.axes)
    array, probabilities = given.values, cdfs.values
    if probabilities.shape != array.shape:
        raise InputError(f"cdf must have log_lik's shape {array.shape}, not {probabilities.shape}.")
    if not 0 <= probabilities.min() <= probabilities.max() <= 1:
        raise InputError("cdf must hold probabilities from 0 to 1, with no NaN.")
    correction = _log_correction(given, log_p, log_q)

    def average(chunk: np.ndarray, cdf: np.ndarray, r_eff: np.ndarray) -> tuple[np.ndarray, ...]:
        log_ratios = correction - chunk.reshape(len(chunk), -1)
        log_weights, pareto_k = _smooth_rows(log_ratios, r_eff)
        return np.vecdot(np.exp(log_weights), cdf.reshape(log_weights.shape)), pareto_k

    pit, pareto_k = map_columns(average, array, probabilities, _efficiency(given, r_eff))
    _warn_of_high_k(pareto_k, _pareto_k_threshold(len(correction)))
    return np.minimum(pit, 1)  # The weights sum to 1 only up to rounding.


def waic(log_lik: ArrayLike) -> Waic:
    """Watanabe's (2010) criterion from (draws, points) or (chains, draws, points). Prefer `loo`."""

    def estimate(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = chunk.reshape(len(chunk), -1)
        penalty = rows.var(axis=1, ddof=1)
        return _log_sum_exp(rows) - math.log(rows.shape[1]) - penalty, penalty

    given = _as_log_lik(log_lik)
    result = Waic(*map_columns(estimate, given.values), index=given.axes[-1])
    if result.influential.size:
        message = f"WAIC is unreliable at {result.influential.size} points; use loo or K-fold."
        warnings.warn(message, UqflaxWarning, stacklevel=2)
    return result


def compare(models: Mapping[str, Elpd | ArrayLike]) -> dict[str, Comparison]:
    """Rank models, best first, from results or (points,) arrays for the same points in order.

    Differences are paired, so what makes a point hard for every model cancels from their SE.
    """
    results = {
        name: model if isinstance(model, Elpd) else Elpd(cast(np.ndarray, model))
        for name, model in models.items()
    }
    require_same_points(results)
    ranked = sorted(results.items(), key=lambda item: -item[1].elpd)
    best = ranked[0][1]

    def against_best(result: Elpd) -> Comparison:
        gap = Elpd(result.pointwise - best.pointwise)
        return Comparison(result.elpd, result.se, gap.elpd, gap.se, result.influential.size)

    return {name: against_best(result) for name, result in ranked}


def require_same_points(results: Mapping[str, Elpd]) -> None:
    """Refuse results that cannot be paired point by point."""
    sizes = {name: len(result.pointwise) for name, result in results.items()}
    if len(set(sizes.values())) != 1:
        raise InputError(f"Compare models on the same points; their point counts are {sizes}.")
    require_same_rows(**{str(name): result.index for name, result in results.items()})
    known = [result.points for result in results.values() if result.points is not None]
    if not all(np.array_equal(points, known[0]) for points in known):
        raise InputError("These models scored different rows, targets or groups. Score them alike.")


def pareto_smooth(log_ratios: ArrayLike, r_eff: ArrayLike = 1.0) -> SmoothedWeights:
    """Smooth and normalise log importance ratios of shape (draws, points)."""
    given = labelled(log_ratios, "log_ratios", DRAWS)
    ratios = given.values
    if ratios.ndim != 2 or len(ratios) < 2:
        raise InputError(f"log_ratios must be (draws, points), with 2+ draws; got {ratios.shape}.")
    _require_finite("log_ratios", ratios)
    log_weights, pareto_k = map_columns(_smooth_rows, ratios, _as_r_eff(r_eff, given))
    return SmoothedWeights(log_weights.T, pareto_k, _pareto_k_threshold(len(ratios)))


def _pareto_k_threshold(draws: int) -> float:
    """The largest k-hat at which this many draws give a reliable estimate."""
    return min(1 - 1 / math.log10(draws), 0.7)


def _smooth_rows(log_ratios: np.ndarray, r_eff: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normalised log weights and k-hat for one chunk of (points, draws)."""
    points, draws = log_ratios.shape
    log_weights = log_ratios - log_ratios.max(axis=1, keepdims=True)
    tail_length = np.ceil(np.minimum(0.2 * draws, 3 * np.sqrt(draws / r_eff))).astype(int)
    longest = tail_length.max(initial=1)

    # Tails differ in length with r_eff, so shorter ones are padded on the left.
    order = _largest(log_weights, longest + 1)
    top = np.take_along_axis(log_weights, order, axis=1)
    cutoff = np.exp(top[np.arange(points), longest - tail_length, None])
    k, sigma = _fit_generalised_pareto(np.maximum(np.exp(top) - cutoff, 0), tail_length)
    tail_varies = top[np.arange(points), -tail_length] < 0
    fitted = (tail_length >= MIN_TAIL) & tail_varies & np.isfinite(k)

    survival = (np.arange(longest, -1, -1) + 0.5) / tail_length[:, None]
    log_survival = np.log(survival)
    quantiles = -sigma[:, None] * log_survival * special.exprel(-k[:, None] * log_survival)
    smoothed = np.minimum(np.log(cutoff + quantiles), 0)  # Never above the largest raw ratio.
    in_tail = fitted[:, None] & (survival < 1)
    np.put_along_axis(log_weights, order, np.where(in_tail, smoothed, top), axis=1)
    log_weights -= _log_sum_exp(log_weights)[:, None]
    return log_weights, np.where(fitted, k, np.inf)


def _fit_generalised_pareto(excess: np.ndarray, count: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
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
    posterior = np.exp(profile - _log_sum_exp(profile)[:, None])
    mean_theta = (posterior * theta).sum(axis=1, keepdims=True)

    k = np.log1p(-mean_theta * excess).sum(axis=1, keepdims=True) / count
    return ((count * k + 10 * 0.5) / (count + 10))[:, 0], (-k / mean_theta)[:, 0]


def _log_sum_exp(rows: np.ndarray) -> np.ndarray:
    """Like SciPy's `logsumexp` along axis 1, without the generality that makes it slow."""
    largest = rows.max(axis=1)
    return largest + np.log(np.exp(rows - largest[:, None]).sum(axis=1))


def _as_log_lik(log_lik: ArrayLike) -> Labelled:
    given = labelled(log_lik, "log_lik", CHAINS, DRAWS)
    array = given.values
    if array.ndim not in (2, 3) or array.size == 0 or array[..., 0].size < 2:
        raise InputError(
            "log_lik must be (draws, points) or (chains, draws, points), with at least 2 draws; "
            f"got shape {array.shape}."
        )
    _require_finite("log_lik", array)
    return given


def _efficiency(log_lik: Labelled, r_eff: ArrayLike | None) -> np.ndarray:
    if r_eff is None:
        r_eff = relative_efficiency(log_lik.values) if log_lik.values.ndim == 3 else 1.0
    return _as_r_eff(r_eff, log_lik)


def _log_correction(
    log_lik: Labelled, log_p: ArrayLike | None, log_q: ArrayLike | None
) -> np.ndarray:
    """The log ratio of the posterior's density to the density that was drawn from: (draws,)."""
    shape = log_lik.values.shape[:-1]
    if log_p is None and log_q is None:
        return np.zeros(math.prod(shape))
    of_p, of_q = labelled(log_p, "log_p", CHAINS, DRAWS), labelled(log_q, "log_q", CHAINS, DRAWS)
    for one, other in (of_p, log_lik), (of_q, log_lik), (of_q, of_p):
        one.require_axes(other.name, other.axes)
    p, q = of_p.values.astype(np.float64), of_q.values.astype(np.float64)
    if p.shape != shape or q.shape != shape or not np.isfinite([p, q]).all():
        raise InputError(f"Give both log_p and log_q, finite and of shape {shape}, or neither.")
    return (p - q).ravel()


def _warn_of_high_k(pareto_k: np.ndarray, threshold: float) -> None:
    if count := np.count_nonzero(pareto_k > threshold):
        warnings.warn(
            f"Pareto k is above {threshold:.2f} at {count} of {pareto_k.size} points, so their "
            "leave-one-out estimates are unreliable; refit without each of them, or use K-fold.",
            UqflaxWarning,
            stacklevel=3,
        )


def _require_finite(name: str, values: np.ndarray) -> None:
    """Name the first point, along the last axis, that has a NaN or infinite draw."""
    totals = values.sum(axis=tuple(range(values.ndim - 1)), dtype=np.float64)  # Copies nothing.
    points = np.flatnonzero(~np.isfinite(totals))
    if points.size:
        raise InputError(
            f"{name} is {totals[points[0]]} at point {points[0]} ({points.size} of {totals.size} "
            "points are not finite); check that observation, and look for diverged draws."
        )


def _as_r_eff(r_eff: ArrayLike, draws: Labelled) -> np.ndarray:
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
