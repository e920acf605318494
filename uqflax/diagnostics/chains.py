"""Have Markov chains converged, and how many independent draws are they worth?

Vehtari, Gelman, Simpson, Carpenter & Bürkner (2021), "Rank-normalization, folding, and
localization: an improved R-hat". The numbers agree with R's `posterior` package.

Each statistic takes (chains, draws, ...) and returns (...). NaN means not assessable: the draws are
too few, all equal or not all finite. Private ones take chunks of (columns, chains, draws).
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike
from scipy import special

from uqflax.data.axes import CHAINS, labelled
from uqflax.errors import InputError, UqflaxWarning
from uqflax.tables.memory import available_cores

Status = Literal["pass", "fail", "not assessable"]

MIN_RHAT_DRAWS = 4  # Each half of a chain needs a variance.
MIN_ESS_DRAWS = 12  # With fewer, Geyer's sum has no terms and ignores the autocorrelation.
DIRECT_LAGS = (16, 64)  # Well-mixed chains need few lags, and those cost less than an FFT.

FALSE_ALARMS = 0.01  # of R-hat, over all quantities together
# The usual aim is 400, but the least of many noisy estimates falls far short of their true value.
MIN_ESS = 100
AMPLE_DRAWS = 800  # With fewer, even independent draws can seem to fall short of that.
MIN_CHAIN_LENGTH = 20
MAX_DIVERGENCES = 0.01  # for each step

CHUNK_VALUES = 2**17
MAX_THREADS = 8  # Bounds memory; NumPy's short calls contend for the interpreter lock anyway.


@dataclasses.dataclass(frozen=True, eq=False)
class Convergence:
    """Whether draws can be believed. Arrays are (quantities,), or None if not assessed."""

    status: Status
    summary: str
    rhat: np.ndarray | None = None
    ess_bulk: np.ndarray | None = None
    ess_tail: np.ndarray | None = None
    rhat_limit: float | None = None
    stuck: np.ndarray | None = None  # (chains,) bool

    def __str__(self) -> str:
        return f"{self.status}: {self.summary}"


def check_chains(draws: ArrayLike, divergences: int = 0, steps: int | None = None) -> Convergence:
    """The status of (chains, draws, ...). A quantity that is one constant throughout is ignored.

    The limits allow for the number of quantities. `divergences` are those of all chains, in `steps`
    each; by default a step is a draw.
    """
    draws = labelled(draws, "draws", CHAINS).values
    is_still = stuck_chains(draws)
    chains, length = np.shape(draws)[:2]
    x, is_still = np.reshape(draws, (chains, length, -1)), is_still.reshape(chains, -1)
    if not np.isfinite(x).all():
        return Convergence("fail", "Some draws are not finite: do not use the draws.")
    if why := too_short(chains, length):
        return Convergence("not assessable", why)
    # A rare indicator can rest in a healthy chain; a quantity that moves freely elsewhere cannot.
    moves_freely = (x[:, 1:] != x[:, :-1]).mean(axis=1).max(axis=0) > 0.1
    stuck = np.logical_or(is_still.all(axis=1), is_still[:, moves_freely].any(axis=1))
    varies = x.min(axis=(0, 1)) < x.max(axis=(0, 1))
    rhats, bulk, tail = rhat(x), ess_bulk(x), ess_tail(x)
    limit = rhat_limit(chains, length, max(varies.sum(), 1))

    def status() -> tuple[Status, str]:
        if stuck.any():
            return "fail", f"{stuck.sum()} of {chains} chains never moved: do not use the draws."
        if divergences > MAX_DIVERGENCES * chains * (steps or length):
            return "fail", f"{divergences:,} steps diverged, so the draws may be biased."
        if (rhats > limit).any():
            return "fail", (
                f"The chains disagree on {(rhats > limit).sum():,} of {varies.sum():,} quantities "
                f"(R-hat up to {np.nanmax(rhats):.3f}, limit {limit:.3f}), "
                "so they are not yet the posterior."
            )
        if np.isnan(rhats[varies]).any():
            return "not assessable", "A quantity takes too few different values for R-hat."
        if (least := np.nanmin([bulk, tail])) < MIN_ESS:
            short: Status = "fail" if chains * length >= AMPLE_DRAWS else "not assessable"
            return short, f"The draws are worth only {least:.0f} independent ones: draw more."
        if chains < 2:
            return "not assessable", "One chain cannot show what it has missed: run several."
        return "pass", (
            f"{chains} chains of {length:,} draws agree (R-hat up to {np.nanmax(rhats):.3f}), "
            f"and are worth {least:,.0f} independent draws or more."
        )

    return Convergence(*status(), rhats, bulk, tail, limit, stuck)


def too_short(chains: int, length: int) -> str | None:
    """Why chains of this length cannot be assessed, if that is so."""
    needed = max(MIN_CHAIN_LENGTH, chains)
    return f"Each chain has {length} draws, and needs {needed}." if length < needed else None


def rhat_limit(chains: int, length: int, quantities: int) -> float:
    """What the largest of these R-hats seldom exceeds in converged chains; at least 1.01.

    Split R-hat is a function of the F statistic between half chains. A chain counts as 100
    independent draws if it has so many, or as a quarter of its length if that is more.
    """
    half, halves = max(min(length, 100), length / 4) / 2, 2 * chains
    share = FALSE_ALARMS / (2 * quantities)  # Each has a bulk and a folded R-hat.
    f = special.fdtri(halves - 1, halves * (half - 1), 1 - share)
    return max(1.01, math.sqrt(1 + (f - 1) / half))


def rhat(draws: ArrayLike) -> np.ndarray:
    """Rank-normalised split R-hat, the larger of bulk and folded. Converged is below 1.01."""

    def statistic(x: np.ndarray) -> np.ndarray:
        bulk = _rhat(_normal_scores(_split(x)))
        folded = _rhat(_normal_scores(_split(np.abs(x - _median(x)))))
        return np.maximum(bulk, folded)

    return _assess(statistic, draws, MIN_RHAT_DRAWS)


def rhat_classic(draws: ArrayLike) -> np.ndarray:
    """Split R-hat of the raw values, for comparison: blind to unequal scales and heavy tails."""
    return _assess(lambda x: _rhat(_split(x)), draws, MIN_RHAT_DRAWS)


def ess_bulk(draws: ArrayLike) -> np.ndarray:
    """Effective sample size of the rank-normalised draws. Aim for 100 a chain."""
    return _assess(lambda x: _ess(_normal_scores(_split(x))), draws)


def ess_tail(draws: ArrayLike) -> np.ndarray:
    """The smaller of the effective sample sizes of the 5% and 95% quantiles."""
    return _assess(lambda x: np.minimum(_ess_quantile(x, 0.05), _ess_quantile(x, 0.95)), draws)


def ess_mean(draws: ArrayLike) -> np.ndarray:
    """Effective sample size of the mean."""
    return _assess(lambda x: _ess(_split(x)), draws)


def mcse_mean(draws: ArrayLike) -> np.ndarray:
    """Monte Carlo standard error of the mean."""
    return _assess(lambda x: x.std(axis=(1, 2), ddof=1) / np.sqrt(_ess(_split(x))), draws)


def mcse_sd(draws: ArrayLike) -> np.ndarray:
    """Monte Carlo standard error of the standard deviation, by the delta method."""

    def statistic(x: np.ndarray) -> np.ndarray:
        squares = (x - x.mean(axis=(1, 2), keepdims=True)) ** 2
        error_of_variance = np.sqrt(squares.var(axis=(1, 2)) / _ess(_split(squares)))
        return error_of_variance / (2 * np.sqrt(squares.mean(axis=(1, 2))))

    return _assess(statistic, draws)


def mcse_median(draws: ArrayLike) -> np.ndarray:
    """Monte Carlo standard error of the median: half the width of its 68% interval."""

    def statistic(x: np.ndarray) -> np.ndarray:
        ordered = np.sort(x.reshape(len(x), -1))
        columns, count = np.arange(len(x)), ordered.shape[1]
        ess = _ess_quantile(x, 0.5)
        beta_shape = np.nan_to_num(ess) / 2 + 1
        below = count * special.betaincinv(beta_shape, beta_shape, 0.1586553)
        lower = ordered[columns, np.maximum(np.floor(below), 1).astype(int) - 1]
        upper = ordered[columns, np.ceil(count - below).astype(int) - 1]
        return np.where(np.isnan(ess), np.nan, (upper - lower) / 2)

    return _assess(statistic, draws)


def relative_efficiency(log_lik: ArrayLike) -> np.ndarray:
    """ESS per draw of each point's likelihood, PSIS's `r_eff`, from (chains, draws, points)."""

    def statistic(x: np.ndarray) -> np.ndarray:
        likelihood = np.exp(x - x.max(axis=(1, 2), keepdims=True))
        return _ess(_split(likelihood)) / x[0].size

    return _assess(statistic, log_lik)


def stuck_chains(draws: ArrayLike) -> np.ndarray:
    """Where a chain never moves or is not finite: (chains, draws, ...) -> bool (chains, ...).

    R-hat and ESS can both look healthy when one chain of several is frozen near the centre.
    """
    chains = _as_chains(draws)
    return ~_varies(chains.min(axis=1), chains.max(axis=1))


def _as_chains(draws: ArrayLike) -> np.ndarray:
    """Check that an array is (chains, draws, ...) and not the transpose that a scan yields."""
    array = labelled(draws, "draws", CHAINS).values
    if array.ndim < 2 or 0 in array.shape[:2]:
        raise InputError(
            f"Expected (chains, draws, ...), got shape {array.shape}; pass one chain as x[None]."
        )
    chains, length = array.shape[:2]
    advice = (
        f"Shape {array.shape} means {chains} chains of {length} draws, which looks transposed; "
        f"for {length} chains of {chains} draws, pass np.swapaxes(x, 0, 1)."
    )
    if chains > 10 * length:
        raise InputError(advice)
    if chains > length:
        warnings.warn(advice, UqflaxWarning, stacklevel=4)
    return array


def _assess(
    statistic: Callable[[np.ndarray], np.ndarray], draws: ArrayLike, min_draws: int = MIN_ESS_DRAWS
) -> np.ndarray:
    """A statistic of every column that can be assessed, and NaN for the others."""
    array = _as_chains(draws)
    chains, length, *shape = array.shape
    if length < min_draws or array.size == 0:
        return np.full(shape, np.nan)[()]

    def on_chunk(x: np.ndarray) -> tuple[np.ndarray]:
        assessable = _varies(x.min(axis=(1, 2)), x.max(axis=(1, 2)))
        x[~assessable] = 0
        return (np.where(assessable, statistic(x), np.nan),)

    (values,) = map_columns(on_chunk, array.reshape(chains, length, -1))
    return values.reshape(shape)[()]


def _varies(lowest: np.ndarray, highest: np.ndarray) -> np.ndarray:
    return np.isfinite(lowest) & np.isfinite(highest) & (lowest < highest)


def _split(x: np.ndarray) -> np.ndarray:
    """Make each half of a chain a chain of its own, so that a trend shows as disagreement."""
    columns, chains, length = x.shape
    if length % 2:
        x = np.delete(x, length // 2, axis=2)
    return x.reshape(columns, 2 * chains, length // 2)


def _median(x: np.ndarray) -> np.ndarray:
    count = x[0].size
    # One pivot takes NumPy's vectorised path; np.median uses several, and is much slower.
    halves = np.partition(x.reshape(len(x), count), count // 2)
    lower, upper = halves[:, : (count + 1) // 2].max(axis=1), halves[:, count // 2]
    return ((lower + upper) / 2)[:, None, None]


def _rhat(x: np.ndarray) -> np.ndarray:
    length = x.shape[2]
    between = x.mean(axis=2).var(axis=1, ddof=1)
    within = x.var(axis=2, ddof=1).mean(axis=1)
    return np.where(_is_constant(x), np.nan, np.sqrt(between / within + (length - 1) / length))


def _is_constant(x: np.ndarray) -> np.ndarray:
    # A variance would not do: rounding in the mean can leave it above zero.
    return np.ptp(x, axis=(1, 2)) == 0


def _ess_quantile(x: np.ndarray, probability: float) -> np.ndarray:
    position = math.floor(1 + (x[0].size - 1) * probability) - 1
    quantile = np.partition(x.reshape(len(x), -1), position)[:, position, None, None]
    return _ess(_split(x <= quantile).astype(np.float64))


def _ess(x: np.ndarray) -> np.ndarray:
    _, chains, length = x.shape
    means = x.mean(axis=2)
    centred, between = x - means[..., None], means.var(axis=1, ddof=1)
    correlation_time = np.full(len(x), np.nan)
    pending = np.flatnonzero(~_is_constant(x))
    for lags in (*DIRECT_LAGS, length):
        if pending.size == 0:
            break
        covariance = _autocovariance(centred[pending], lags)
        within = covariance[:, :1] * length / (length - 1)
        correlation = 1 - (within - covariance) / (covariance[:, :1] + between[pending, None])
        correlation[:, 0] = 1
        correlation_time[pending], ended = _geyer_sum(correlation, length)
        pending = pending[~ended]
    count = chains * length
    # The cap keeps the estimate for antithetic chains stable.
    return count / np.maximum(correlation_time, 1 / math.log10(count))


def _autocovariance(centred: np.ndarray, lags: int) -> np.ndarray:
    """The mean over chains of the biased autocovariance: (columns, lags)."""
    columns, chains, length = centred.shape
    if lags <= max(DIRECT_LAGS):
        padded = np.concatenate([centred, np.zeros((columns, chains, lags - 1))], axis=2)
        shifted = sliding_window_view(padded, length, axis=2)
        return np.vecdot(shifted, centred[:, :, None]).mean(axis=1) / length
    size = 1 << (2 * length - 1).bit_length()
    spectrum = np.fft.rfft(centred, size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(axis=1)
    return np.fft.irfft(power, size)[:, :lags] / length


def _geyer_sum(correlation: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Autocorrelation time by Geyer's (1992) initial monotone sequence.

    Also returns whether each column's sequence ended within the lags given.
    """
    columns, lags = correlation.shape
    even = correlation[:, : lags - 1 : 2]
    pairs = even + correlation[:, 1::2]
    index = np.arange(pairs.shape[1])
    ends = (pairs <= 0) | (2 * index >= length - 5)
    end = ends.argmax(axis=1)
    total = np.minimum.accumulate(pairs, axis=1).sum(axis=1, where=index < end[:, None])
    last_even, last_pair = even[np.arange(columns), end], pairs[np.arange(columns), end]
    remainder = np.where(last_pair >= 0, last_even, np.maximum(last_even, 0))
    # As in R, a sequence that ends at once still counts lag 0.
    return 2 * np.where(end == 0, 1, total) - 1 + remainder, ends.any(axis=1)


def _normal_scores(values: np.ndarray) -> np.ndarray:
    """Normal scores within each `values[i]`, of the same shape. Ties share their average rank."""
    rows = values.reshape(len(values), -1)
    order, ordered = _sort_rows(rows)
    by_half_rank = _scores_by_half_rank(rows.shape[1])
    scores = np.empty(rows.size)
    scores[order] = by_half_rank[::2]

    equals_next = np.zeros(rows.shape, bool)
    equals_next[:, :-1] = ordered[:, :-1] == ordered[:, 1:]
    first, last = np.flatnonzero(np.diff(equals_next.ravel(), prepend=False)).reshape(-1, 2).T
    tied = equals_next | np.roll(equals_next, 1)
    shared = by_half_rank[first % rows.shape[1] + last % rows.shape[1]]
    scores[order[tied]] = np.repeat(shared, last - first + 1)
    return scores.reshape(values.shape)


@functools.lru_cache(maxsize=4)
def _scores_by_half_rank(count: int) -> np.ndarray:
    """Blom's scores for the ranks 1, 1.5, 2, ..., count."""
    ranks = np.arange(2, 2 * count + 1) / 2
    return special.ndtri((ranks - 3 / 8) / (count + 1 / 4))


def _sort_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The flat indices that sort each row of a float64 matrix, and the sorted rows.

    `sort` is several times faster than `argsort`, so each value carries its index in its lowest
    bits. That can swap values which differ in those bits alone, and such rows are sorted again.
    """
    length = rows.shape[1]
    index_bits = (1 << length.bit_length()) - 1
    bits = rows.view(np.int64)
    order = bits >> 63 & np.iinfo(np.int64).max
    order ^= bits  # With the negative ones reversed, floats are in the order of their bits.
    order &= ~index_bits
    order |= np.arange(length)
    order.sort()
    order &= index_bits
    order += length * np.arange(len(rows))[:, None]
    ordered = rows.take(order)
    for row in np.flatnonzero((ordered[:, 1:] < ordered[:, :-1]).any(axis=1)):
        repair = np.argsort(ordered[row], kind="stable")  # Linear time when nearly sorted.
        order[row], ordered[row] = order[row, repair], ordered[row, repair]
    return order, ordered


def map_columns(
    statistics: Callable[..., tuple[np.ndarray, ...]], *arrays: np.ndarray
) -> list[np.ndarray]:
    """Apply `statistics` to matching chunks of the arrays' last axis, and join its results.

    Each chunk arrives as a float64 copy with that axis first, so that a column's draws are
    contiguous. Results have that axis first too. Floating-point warnings are off inside:
    degenerate columns are computed along with the others, and marked afterwards.
    """
    columns = arrays[0].shape[-1]
    width = max(1, CHUNK_VALUES * columns // max(1, arrays[0].size))
    starts = range(0, max(1, columns), width)

    def run_chunk(start: int) -> tuple[np.ndarray, ...]:
        chunks = (np.moveaxis(array[..., start : start + width], -1, 0) for array in arrays)
        with np.errstate(all="ignore"):
            return statistics(*(chunk.astype(np.float64, order="C") for chunk in chunks))

    # Once glibc has freed a block this large, it keeps the chunks' temporaries for reuse. Until
    # then it returns them to the system, and page faults take longer than the statistics.
    np.empty(16 * CHUNK_VALUES)

    threads = min(len(starts), available_cores(), MAX_THREADS)
    if threads == 1:
        results = list(map(run_chunk, starts))
    else:
        with ThreadPoolExecutor(threads) as pool:
            results = list(pool.map(run_chunk, starts))
    return [np.concatenate(parts) for parts in zip(*results, strict=True)]
