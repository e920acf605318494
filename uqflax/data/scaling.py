"""Standardisation of inputs and targets, in float64 and from training rows alone."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np

from uqflax.tables.shares import over_shares

CHUNK_VALUES = 1 << 20  # bounds the float64 temporaries
CACHED_VALUES = 1 << 16  # so few that those stay in a core's cache
MOST_BENT = 80.0  # float32 holds its sinh.

Array = Any  # of NumPy or JAX. The diagnostics import this file, and must not import JAX.
T = TypeVar("T")


class Scaler(NamedTuple):
    """Maps the last axis to `(values - shift) / scale`, after any logs or bends.

    It is a pytree. `apply`, `undo` and `log_slope` use JAX if any array is JAX's, and else NumPy.
    """

    shift: Array  # (columns,)
    scale: Array  # (columns,); infinite for a column that is ignored
    limits: Array | None = None  # (2, columns) on the standard scale, to which outliers are clipped
    logged: Array | None = None  # (columns,) bool; None if no column is
    # (2, columns) a centre and a width. A column becomes asinh((values - centre) / width), which is
    # a logarithm far from the centre and a line near it, unless its width is infinite.
    bends: Array | None = None
    whitening: Array | None = None  # (columns, columns) multiplies the result. `undo` ignores it.

    @classmethod
    def identity(cls, columns: int) -> Self:
        return cls(np.zeros(columns), np.ones(columns))

    @classmethod
    def fit(
        cls,
        values: np.ndarray,
        rows: np.ndarray,
        skip: np.ndarray | None = None,
        within: np.ndarray | None = None,
        bends: np.ndarray | None = None,
    ) -> Self:
        """The mean and sd of each column of `values[rows]`, (rows, ..., columns), less NaNs.

        Values outside the (2, columns) bounds `within` do not count. Columns marked in `skip` are
        left as they are. A constant column is ignored: other values would reach untrained weights
        in their physical units, and wreck the error bars.
        """

        def moments(share: np.ndarray, chosen: np.ndarray) -> _Moments:
            chunk = share[chosen].reshape(-1, share.shape[-1]).astype(float, copy=False)
            return _Moments.of(cls(0, 1, bends=bends).bent(nan_outside(chunk, within)))

        found = reduce_rows(values, rows, values.size // len(values), moments, _Moments.merged)
        shift = np.nan_to_num(found.low) + found.span * found.mean
        sd = found.span * np.sqrt(found.squares / np.maximum(found.counts, 1))
        scale = np.where(found.high > found.low, sd, np.inf)
        if skip is None:
            return cls(shift, scale, bends=bends)
        return cls(np.where(skip, 0.0, shift), np.where(skip, 1.0, scale), bends=bends)

    def bent(self, values: Array) -> Array:
        if self.bends is None:
            return values
        xp, (centre, width) = self._namespace(values), self.bends
        return xp.where(xp.isinf(width), values, xp.asinh((values - centre) / width))

    def apply(self, values: Array) -> Array:
        """(..., columns) in their own units -> the standard scale."""
        if self.logged is not None:
            xp = self._namespace(values)
            positive = xp.where(self.logged, xp.maximum(values, 0), 1)
            values = xp.where(self.logged, xp.log(positive), values)
        standard = self.bent(values) - self.shift
        standard /= self.scale  # A second temporary would take longer than the division.
        if self.limits is not None:
            standard = standard.clip(self.limits[0], self.limits[1])
        if self.whitening is None:
            return standard
        xp = self._namespace(values)
        # Faint components are differences of near numbers, which an accelerator would round away.
        exactly = {} if xp is np else {"precision": "highest"}
        return xp.matmul(xp.where(xp.isnan(standard), 0, standard), self.whitening, **exactly)

    def undo(self, standard: Array) -> Array:
        """The inverse of `apply`. An ignored column gets its constant back."""
        xp = self._namespace(standard)
        values = standard * xp.where(xp.isinf(self.scale), 0.0, self.scale) + self.shift
        if self.bends is not None:
            centre, width = self.bends
            is_bent = xp.isfinite(width)
            grown = xp.sinh(xp.where(is_bent, values, 0).clip(-MOST_BENT, MOST_BENT))
            values = xp.where(is_bent, centre + xp.where(is_bent, width, 0) * grown, values)
        if self.logged is None:
            return values
        return xp.where(self.logged, xp.exp(xp.where(self.logged, values, 0)), values)

    def log_slope(self, standard: Array) -> Array:
        """The log of the derivative of `undo`: (columns,), or (..., columns) with logs."""
        xp = self._namespace(standard)
        if self.logged is None:
            return xp.log(self.scale)
        return xp.log(self.scale) + xp.where(self.logged, standard * self.scale + self.shift, 0)

    def clipping(self, bounds: np.ndarray) -> Self:
        """This scaler, with values clipped to (2, columns) bounds in their own units."""
        scale = np.where(np.isinf(self.scale), 1.0, self.scale)
        with np.errstate(invalid="ignore"):  # An infinite bound may meet an infinite width.
            bounds = self.bent(bounds) - self.shift
        limits = np.where(np.isinf(self.scale), [[-np.inf], [np.inf]], bounds) / scale
        return self._replace(limits=limits)

    def to_float32(self, values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Standardise in float64, then cast, a chunk of rows at a time. NaN stays NaN."""
        out = np.empty(values.shape, np.float32) if out is None else out
        for part in row_chunks(len(values), values[0].size, CACHED_VALUES):
            standard = self.apply(values[part])
            # Far beyond any real input, and low enough that a network's sums stay finite.
            out[part] = np.clip(standard, -1e15, 1e15, out=standard)
        return out

    def for_distances(self, values: np.ndarray) -> np.ndarray:
        """As `to_float32` column by column with no limits, but an ignored one is 1 if changed."""
        standard = self._replace(limits=None, whitening=None).to_float32(values)
        ignored = np.isinf(self.scale)
        usual = self.undo(np.zeros_like(self.scale))[ignored]
        rounding = np.finfo(np.float32).eps * np.abs(usual)
        standard[..., ignored] = np.abs(values[..., ignored] - usual) > rounding
        return standard

    def after(self, first: "Scaler") -> "Scaler":
        """The scaler that has this one's effect on values that `first` has already scaled.

        Both have the same bends.
        """
        scale = self.scale / np.where(np.isinf(self.scale), 1.0, first.scale)  # never inf / inf
        shift = (self.shift - first.shift) / first.scale
        return Scaler(shift, scale, self.limits, whitening=self.whitening)

    def _namespace(self, values: Array) -> ModuleType:
        parts: tuple[Array, ...] = values, *self
        found = (a.__array_namespace__() for a in parts if hasattr(a, "__array_namespace__"))
        return next((xp for xp in found if xp is not np), np)


class _Moments(NamedTuple):
    """(columns,) each. On a range of 0 to 1 no sum overflows, and a constant column stays exact."""

    low: np.ndarray  # NaN for a column with no values
    high: np.ndarray
    counts: np.ndarray
    mean: np.ndarray  # on that range, as is the next
    squares: np.ndarray  # of the deviations from the mean, summed

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """From (rows, columns) float64 values, which it overwrites. NaN does not count."""
        low, high, is_gap = np.fmin.reduce(values), np.fmax.reduce(values), np.isnan(values)
        has_gaps = is_gap.any()
        count = len(values) - (is_gap.sum(axis=0) if has_gaps else np.zeros(len(low), int))

        def total(terms: np.ndarray) -> np.ndarray:
            return (np.nan_to_num(terms) if has_gaps else terms).sum(axis=0)

        values -= low
        values /= np.where(high > low, high - low, 1.0)
        values -= (mean := total(values) / np.maximum(count, 1))
        return cls(low, high, count, mean, total(np.square(values, out=values)))

    @property
    def span(self) -> np.ndarray:
        return np.where(self.high > self.low, self.high - self.low, 1.0)

    def merged(self, other: "_Moments") -> "_Moments":
        """Those of the values of both (Chan, Golub and LeVeque 1979)."""
        lows, highs, counts, means, squares = np.array([self, other]).swapaxes(0, 1)
        both = self._replace(low=np.fmin(*lows), high=np.fmax(*highs), counts=counts.sum(axis=0))
        starts, widths = np.nan_to_num([lows - both.low, highs - lows]) / both.span
        means = starts + widths * means
        mean = (counts * means).sum(axis=0) / np.maximum(both.counts, 1)
        squares = widths**2 * squares + counts * (means - mean) ** 2
        return both._replace(mean=mean, squares=squares.sum(axis=0))


def reduce_rows(
    x: Any,
    rows: np.ndarray,
    values_per_row: int,
    summarise: Callable[[Any, np.ndarray], T],
    merge: Callable[[T, T], T],
) -> T:
    """Summarise these rows of an array or of dicts of arrays, in one pass that hosts divide.

    `summarise` gets a share of `x`, and the indices of a chunk of the rows within that share.
    """
    rows = np.sort(rows)  # A file is read fastest in order.

    def of_share(share: Any, span: slice) -> list[T]:
        own = rows[slice(*rows.searchsorted([span.start, span.stop]))]
        chunks = row_chunks(len(own), values_per_row)
        found = (summarise(share, own[part] - span.start) for part in chunks)
        return [functools.reduce(merge, found)] if chunks else []

    return functools.reduce(merge, (one for found in over_shares(of_share, x) for one in found))


def extremes(values: np.ndarray, ufuncs: tuple = (np.fmin, np.fmax), axis: Any = 0) -> np.ndarray:
    """(2, ...) the least and the greatest along the rows, or along all axes, in one pass."""

    def of_share(share: np.ndarray, _: slice) -> list:
        parts = row_chunks(len(share), share[0].size)
        found = ([ufunc.reduce(share[part], axis) for ufunc in ufuncs] for part in parts)
        return functools.reduce(merge, found)

    def merge(first: list, second: list) -> list:
        return [ufunc(a, b) for ufunc, a, b in zip(ufuncs, first, second, strict=True)]

    return np.array(functools.reduce(merge, over_shares(of_share, values)))


def nan_outside(values: np.ndarray, bounds: np.ndarray | None) -> np.ndarray:
    """(..., columns) values, with NaN for those outside any (2, columns) bounds."""
    if bounds is None:
        return values
    return np.where((values < bounds[0]) | (values > bounds[1]), np.nan, values)


def row_chunks(rows: int, values_per_row: int, most: int | None = None) -> list[slice]:
    size = max(1, (most or CHUNK_VALUES) // values_per_row)
    return [slice(start, start + size) for start in range(0, rows, size)]


def merged_columns(values: np.ndarray, scaler: Scaler) -> np.ndarray:
    """(columns,) True where scaling and casting merge a quarter of the distinct values or more."""

    def distinct(array: np.ndarray) -> np.ndarray:
        return 1 + (np.diff(np.sort(array, axis=0), axis=0) > 0).sum(axis=0)

    return distinct(scaler.to_float32(values)) <= 0.75 * distinct(values)
