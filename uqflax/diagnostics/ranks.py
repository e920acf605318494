"""The array half of simulation-based calibration (SBC): thin, rank, and judge the ranks.

If each truth comes from the prior and its fit is right, its rank among independent posterior draws
is uniform. Talts, Betancourt, Simpson, Vehtari & Gelman (2018), "Validating Bayesian inference
algorithms with simulation-based calibration".
"""

import bisect
import dataclasses
from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import special

from uqflax.data.axes import CHAINS, DRAWS, aligned, labelled
from uqflax.diagnostics.chains import ess_bulk, ess_tail
from uqflax.errors import InputError
from uqflax.tables.containers import column_names

REPLICATES = ("replicate",)
MIN_REPLICATES = 50  # Fewer can show that a fit is wrong, but would pass many wrong ones.
MAX_CUTS = 100  # More would cost time and add almost no power.


@dataclasses.dataclass(frozen=True, eq=False)
class RankCheck:
    """Whether ranks are uniform. Uniform ones fail with probability at most `alpha` in all."""

    ranks: np.ndarray  # (replicates, quantities), without the failed fits
    draws: int
    failed_fits: int
    alpha: float
    shapes: dict[str, str]  # for each quantity, "uniform" or what is wrong with its draws
    p_values: dict[str, float]  # a quantity fails at alpha / quantities or below
    positions: np.ndarray  # (cuts,); the ECDF that uniform ranks have on average
    ecdf_difference: np.ndarray  # (cuts, quantities); the ECDF minus `positions`
    lower: np.ndarray  # (cuts,); the simultaneous band for `ecdf_difference`, ends included
    upper: np.ndarray

    @property
    def status(self) -> Literal["pass", "fail", "too little data"]:
        if any(shape != "uniform" for shape in self.shapes.values()):
            return "fail"
        return "pass" if len(self.ranks) >= MIN_REPLICATES else "too little data"

    def __str__(self) -> str:
        counts = f"{len(self.ranks)} replicates of {self.draws} draws, {self.failed_fits} failed"
        lines = (
            f"  {name}: {self.shapes[name]} (p = {p:.2g})" for name, p in self.p_values.items()
        )
        return "\n".join([f"{self.status}: {counts}", *lines])


def thin_to_ess(draws: ArrayLike) -> np.ndarray:
    """Keep nearly independent draws: (replicates, chains, draws, ...) -> (replicates, kept, ...).

    Ranks need one count for all replicates. It is the bulk or tail ESS that nine in ten replicates
    reach in the slowest quantity, and at least one draw a chain. Failed fits stay NaN.
    """
    array = labelled(draws, "draws", REPLICATES + CHAINS).values
    if array.ndim < 3 or array.size == 0:
        raise InputError(f"Expected (replicates, chains, draws, ...), got shape {array.shape}.")
    replicates, chains, length, *shape = array.shape
    finite = np.isfinite(array).reshape(replicates, -1).all(axis=1)
    per_chain = 1
    if finite.any():
        by_chain = np.moveaxis(array[finite], 0, 2)
        ess = np.nan_to_num(np.fmin(ess_bulk(by_chain), ess_tail(by_chain)))
        per_chain = int(np.clip(np.quantile(ess, 0.1, axis=0).min() / chains, 1, length))
    positions = np.arange(1, per_chain + 1) * length // per_chain - 1
    kept = array[:, :, positions].reshape(replicates, -1, *shape).astype(np.float64)
    kept[~finite] = np.nan
    return kept


def rank_truths(truths: ArrayLike, draws: ArrayLike, seed: int = 0) -> np.ndarray:
    """Count the draws below each truth, breaking ties at random.

    `truths` is (replicates, ...) and `draws` is (replicates, draws, ...). The ranks are floats
    shaped like `truths`, NaN where a truth or a draw is not finite.
    """
    given = labelled(truths, "truths", REPLICATES)
    _, sample, axes = labelled(draws, "draws", REPLICATES + DRAWS)
    given.require_axes("draws", axes[:1] + axes[2:])
    truth = given.values
    if sample.ndim < 2 or sample.shape[:1] + sample.shape[2:] != truth.shape:
        raise InputError(
            "Expected truths (replicates, ...) and draws (replicates, draws, ...), "
            f"got {truth.shape} and {sample.shape}."
        )
    below, tied = (sample < truth[:, None]).sum(axis=1), (sample == truth[:, None]).sum(axis=1)
    ranks = below + np.random.default_rng(seed).integers(tied + 1)
    return np.where(np.isfinite(truth) & np.isfinite(sample).all(axis=1), ranks, np.nan)


def rank_histogram(ranks: ArrayLike, draws: int, bins: int) -> tuple[np.ndarray, np.ndarray]:
    """The observed and expected share in each bin, for one quantity's (replicates,) ranks.

    There are `draws + 1` possible ranks, so expected shares differ unless `bins` divides that.
    """
    complete, *_ = _complete_ranks(ranks, draws)
    if complete.shape[1] != 1 or not 1 <= bins <= draws + 1:
        raise InputError(f"Give the ranks of one quantity, and from 1 to {draws + 1} bins.")
    bin_of_rank = np.arange(draws + 1) * bins // (draws + 1)
    observed = np.bincount(bin_of_rank[complete[:, 0]], minlength=bins)
    return observed / len(complete), np.bincount(bin_of_rank) / (draws + 1)


def check_ranks(
    ranks: ArrayLike, draws: int, names: Sequence[str] | None = None, alpha: float = 0.05
) -> RankCheck:
    """Test that ranks are uniform on 0..draws, and say what is wrong where they are not.

    Args:
        ranks: (replicates, quantities), or (replicates,). A row with a NaN is a failed fit.
        draws: How many draws each truth was ranked among.
        names: One for each quantity.
        alpha: The false-alarm rate of the whole check. Quantities share it equally, which holds
            however they depend on each other.
    """
    complete, failed_fits, columns = _complete_ranks(ranks, draws, names)
    names = columns if names is None else names
    replicates, quantities = complete.shape
    names = [f"quantity {i}" for i in range(quantities)] if names is None else names
    if not len(names) == len(set(names)) == quantities:
        raise InputError(f"Give {quantities} distinct names, one a quantity; got {list(names)}.")
    if not 0 < alpha < 1:
        raise InputError(f"alpha must lie between 0 and 1, got {alpha}.")

    uniform = UniformEcdf(replicates, draws)
    counts = np.array([uniform.count_below(column) for column in complete.T])
    p_values = dict(zip(names, map(uniform.p_value, counts), strict=True))
    shapes = {
        name: "uniform" if p_values[name] > alpha / quantities else _fault(column, draws)
        for name, column in zip(names, complete.T, strict=True)
    }
    lower, upper = uniform.band(alpha / quantities)
    return RankCheck(
        ranks=complete,
        draws=draws,
        failed_fits=failed_fits,
        alpha=alpha,
        shapes=shapes,
        p_values=p_values,
        positions=uniform.expected,
        ecdf_difference=(counts / replicates - uniform.expected).T,
        lower=lower / replicates - uniform.expected,
        upper=upper / replicates - uniform.expected,
    )


class UniformEcdf:
    """How many of `replicates` independent ranks, uniform on 0..draws, lie below each cut.

    The statistic is the smallest binomial tail probability that the counts reach at any cut. That
    gives an exact test of uniformity, and a simultaneous band around the ECDF: Säilynoja, Bürkner &
    Vehtari (2022), "Graphical test for discrete uniformity and its applications in goodness-of-fit
    evaluation and multiple sample comparison".
    """

    def __init__(self, replicates: int, draws: int) -> None:
        intervals = min(draws + 1, MAX_CUTS)
        self.cuts = np.arange(1, intervals) * (draws + 1) // intervals
        self.expected = self.cuts / (draws + 1)
        self._replicates = replicates

        # Multinomial counts are independent Poisson counts, given their total.
        counts = np.arange(replicates + 1)
        shares = np.diff(self.expected, prepend=0, append=1)[:, None]
        self._increments = _poisson(counts, replicates * shares)
        self._total = _poisson(counts[-1:], np.array(replicates))[0]
        below = replicates * self.expected[:, None]
        binomial = _poisson(counts, below) * _poisson(counts[::-1], replicates - below)
        at_most, at_least = binomial.cumsum(axis=1), binomial[:, ::-1].cumsum(axis=1)[:, ::-1]
        self._tails = np.minimum(at_most, at_least) / self._total

    def count_below(self, ranks: np.ndarray) -> np.ndarray:
        """(replicates,) ranks -> (cuts,) counts."""
        return np.searchsorted(np.sort(ranks), self.cuts)

    def p_value(self, counts: np.ndarray) -> float:
        """The probability that uniform ranks stray as far as these (cuts,) counts, at any cut."""
        return self._chance_of_reaching(self._tails[np.arange(len(counts)), counts].min())

    def band(self, alpha: float) -> tuple[np.ndarray, np.ndarray]:
        """The lowest and highest count at each cut for which the p-value is above `alpha`."""
        tails = np.unique(np.append(self._tails, 0))
        first_allowed = bisect.bisect_right(tails, alpha, key=self._chance_of_reaching)
        return self._counts_within(tails[first_allowed - 1])

    def _counts_within(self, tail: float) -> tuple[np.ndarray, np.ndarray]:
        inside = self._tails > tail
        return inside.argmax(axis=1), self._replicates - inside[:, ::-1].argmax(axis=1)

    def _chance_of_reaching(self, tail: float) -> float:
        union_bound = 2 * len(self.cuts) * tail
        if union_bound < 1e-9:  # The exact answer would be lost in rounding.
            return float(union_bound)
        if tail >= self._tails.max(axis=1).min():
            return 1.0
        # The probability of each count from `start` up, on the paths that have stayed inside.
        paths, start = np.ones(1), 0
        for increment, low, high in zip(self._increments, *self._counts_within(tail), strict=False):
            paths = np.convolve(paths, increment[: high - start + 1])
            paths, start = paths[low - start : high - start + 1], low
        remaining = self._replicates - start - np.arange(len(paths))
        return float(np.clip(1 - paths @ self._increments[-1, remaining] / self._total, tail, 1))


def _complete_ranks(
    ranks: ArrayLike, draws: int, names: Sequence[str] | None = None
) -> tuple[np.ndarray, int, tuple[str, ...] | None]:
    """The integer (replicates, quantities) ranks of the fits that worked, how many failed, and the
    quantities' own names. `names` picks among those."""
    _, values, axes = labelled(ranks, "ranks", REPLICATES)
    given = pd.DataFrame(values, columns=axes[1]) if values.ndim == 2 else values
    (array,) = aligned(None if names is None else list(names), ranks=given)
    if array.ndim not in (1, 2) or array.size == 0:
        raise InputError(f"ranks must be (replicates, quantities), got shape {array.shape}.")
    table = array.reshape(len(array), -1)
    complete = table[~np.isnan(table).any(axis=1)]
    if len(complete) == 0:
        raise InputError(f"All {len(table)} fits failed, so there are no ranks; fix the fit first.")
    if draws < 1 or not np.isin(complete, np.arange(draws + 1)).all():
        raise InputError(f"Ranks must be whole numbers from 0 to draws, 1 or more; draws={draws}.")
    return complete.astype(int), len(table) - len(complete), column_names(given, "ranks") or None


def _fault(ranks: np.ndarray, draws: int) -> str:
    """Name the larger of the draws' errors in location and in spread, in standard errors."""
    uniform = special.ndtri((np.arange(draws + 1) + 0.5) / (draws + 1))
    scores, root_n = uniform[ranks], np.sqrt(len(ranks))
    shift = root_n * scores.mean() / uniform.std()
    spread = root_n * (scores.var() - uniform.var()) / (uniform**2).std() if draws > 1 else 0.0
    if max(abs(shift), abs(spread)) < 2:
        return "irregular"
    if abs(shift) >= abs(spread):
        return "biased low" if shift > 0 else "biased high"  # High ranks: truths above the draws.
    return "too narrow" if spread > 0 else "too wide"


def _poisson(counts: np.ndarray, rate: np.ndarray) -> np.ndarray:
    return np.exp(counts * np.log(rate) - rate - special.gammaln(counts + 1))
