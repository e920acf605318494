"""Samples and bins of rows, so that a picture reads at any size, and what chance would give there.

A band holds 95% of the time. It is pointwise, or simultaneous over `among` values by Bonferroni's
inequality.
"""

import bisect
import functools

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from uqflax.diagnostics.ranks import UniformEcdf

Band = tuple[np.ndarray, np.ndarray]

ALPHA = 0.05
CUTS = np.arange(1, 100) / 100
EXACT_ROWS = 1000
# A standardised Brownian bridge stays within ±3.063 at all the cuts 95% of the time, as would this
# many independent values.
EFFECTIVE_CUTS = 22.8

MAX_DOTS = 1500
ROWS_PER_BIN = 30
MAX_BINS = 12


def sample(rows: int, limit: int = MAX_DOTS) -> np.ndarray:
    """The indices of at most `limit` rows, in order. They are the same on every call."""
    if rows <= limit:
        return np.arange(rows)
    return np.sort(np.random.default_rng(0).choice(rows, limit, replace=False))


def sample_note(rows: int) -> str:
    note = f" The dots are a fixed random sample of {MAX_DOTS:,} rows; lines use every row."
    return note if rows > MAX_DOTS else ""


class Bins:
    """Rows in bins of about equal count along `x`. Equal values share a bin."""

    def __init__(self, x: np.ndarray) -> None:
        count = np.clip(len(x) // ROWS_PER_BIN, 2, MAX_BINS)
        some = np.sort(x[sample(len(x), 10_000)])
        edges = np.unique(some[np.arange(1, count) * len(some) // count])
        # A value that fills the first bin by itself, such as a common zero, keeps it to itself.
        edges = np.unique(np.where(edges == some[0], np.nextafter(edges, np.inf), edges))
        self._bin = np.searchsorted(edges, x, side="right")
        counts = np.bincount(self._bin)
        self._is_used = counts > 0
        self.rows = counts[self._is_used]
        self.centres = self.mean(x)

    def __len__(self) -> int:
        return len(self.rows)

    def mean(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self._bin, values)[self._is_used] / self.rows

    def rms(self, values: np.ndarray) -> np.ndarray:
        return np.sqrt(self.mean(np.square(values, dtype=float)))


def z_limit(among: float = 1) -> float:
    """For the size of a standard normal value."""
    return float(-special.ndtri(ALPHA / 2 / among))


def mean_band(rows: np.ndarray, among: float) -> Band:
    """For the mean of standard normal values."""
    limit = z_limit(among) / np.sqrt(rows)
    return -limit, limit


def rms_band(rows: np.ndarray, among: float) -> Band:
    """For the root mean square of standard normal values."""
    low, high = (np.sqrt(special.chdtri(rows, 1 - q) / rows) for q in _tails(among))
    return low, high


def share_band(rows: ArrayLike, probability: ArrayLike, among: float) -> Band:
    """For the share of rows in which an event happens, both ends included."""

    @np.vectorize
    def quantile(q: float, n: int, p: float) -> float:
        # `binom.ppf` would do, but importing scipy.stats takes longer than drawing ten pictures.
        return bisect.bisect_left(range(n), q, key=lambda count: special.bdtr(count, n, p)) / n

    low, high = (quantile(q, rows, probability) for q in _tails(among))
    return low, high


def order_band(ranks: np.ndarray, rows: int) -> Band:
    """Pointwise, for the standard normal values of these ranks, counted from 1."""
    low, high = (special.ndtri(special.betaincinv(ranks, rows + 1 - ranks, q)) for q in _tails(1))
    return low, high


@functools.lru_cache(maxsize=4)
def ecdf_band(rows: int) -> Band:
    """Simultaneous, for the share of uniform values below each of `CUTS`."""
    if rows > EXACT_ROWS:
        return share_band(rows, CUTS, EFFECTIVE_CUTS)
    low, high = UniformEcdf(rows, len(CUTS)).band(ALPHA)
    return low / rows, high / rows


def _tails(among: float) -> tuple[float, float]:
    return ALPHA / 2 / among, 1 - ALPHA / 2 / among
