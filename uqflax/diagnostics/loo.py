"""Leave-one-out cross-validation from the draws of a single fit.

Vehtari, Gelman & Gabry (2017), "Practical Bayesian model evaluation using leave-one-out
cross-validation and WAIC". The draws must come from the posterior, or from an approximation whose
density is known: ensemble members and dropout passes need K-fold instead.
"""

import dataclasses
import math
import warnings

import numpy as np
from numpy.typing import ArrayLike

from uqflax.data.arrays import as_array, as_floats, require_same_rows
from uqflax.data.axes import CHAINS, DRAWS, Labelled, labelled
from uqflax.diagnostics import psis
from uqflax.diagnostics.chains import relative_efficiency
from uqflax.diagnostics.columns import map_columns
from uqflax.diagnostics.elpd import Elpd
from uqflax.errors import InputError, UqflaxWarning

MAX_WAIC_PENALTY = 0.4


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

    def with_exact(self, indices: ArrayLike, values: ArrayLike) -> "Loo":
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
    posterior_weights = psis.pareto_smooth(correction[:, None]).log_weights.T

    def estimate(chunk: np.ndarray, efficiency: np.ndarray) -> tuple[np.ndarray, ...]:
        rows = chunk.reshape(len(chunk), -1)
        log_weights, pareto_k = psis.smooth_rows(correction - rows, efficiency)
        held_out = psis.log_sum_exp(rows + log_weights)
        return held_out, psis.log_sum_exp(rows + posterior_weights), pareto_k

    pointwise, in_sample, pareto_k = map_columns(estimate, given.values, _efficiency(given, r_eff))
    threshold = psis.pareto_k_threshold(len(correction))
    _warn_of_high_k(pareto_k, threshold)
    refitted = np.zeros(len(pointwise), bool)
    return Loo(pointwise, in_sample, pareto_k, threshold, refitted, index=given.axes[-1])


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
        log_weights, pareto_k = psis.smooth_rows(log_ratios, r_eff)
        return np.vecdot(np.exp(log_weights), cdf.reshape(log_weights.shape)), pareto_k

    pit, pareto_k = map_columns(average, array, probabilities, _efficiency(given, r_eff))
    _warn_of_high_k(pareto_k, psis.pareto_k_threshold(len(correction)))
    return np.minimum(pit, 1)  # The weights sum to 1 only up to rounding.


def waic(log_lik: ArrayLike) -> Waic:
    """Watanabe's (2010) criterion from (draws, points) or (chains, draws, points). Prefer `loo`."""

    def estimate(chunk: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        rows = chunk.reshape(len(chunk), -1)
        penalty = rows.var(axis=1, ddof=1)
        return psis.log_sum_exp(rows) - math.log(rows.shape[1]) - penalty, penalty

    given = _as_log_lik(log_lik)
    result = Waic(*map_columns(estimate, given.values), index=given.axes[-1])
    if result.influential.size:
        message = f"WAIC is unreliable at {result.influential.size} points; use loo or K-fold."
        warnings.warn(message, UqflaxWarning, stacklevel=2)
    return result


def _as_log_lik(log_lik: ArrayLike) -> Labelled:
    given = labelled(log_lik, "log_lik", CHAINS, DRAWS)
    array = given.values
    if array.ndim not in (2, 3) or array.size == 0 or array[..., 0].size < 2:
        raise InputError(
            "log_lik must be (draws, points) or (chains, draws, points), with at least 2 draws; "
            f"got shape {array.shape}."
        )
    psis.require_finite("log_lik", array)
    return given


def _efficiency(log_lik: Labelled, r_eff: ArrayLike | None) -> np.ndarray:
    if r_eff is None:
        r_eff = relative_efficiency(log_lik.values) if log_lik.values.ndim == 3 else 1.0
    return psis.as_r_eff(r_eff, log_lik)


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
