"""Standardisation of inputs and targets, in float64 and from training rows alone."""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np

CHUNK_VALUES = 1 << 20  # bounds the float64 temporaries
CACHED_VALUES = 1 << 16  # so few that those stay in a core's cache

Array = Any  # of NumPy or JAX. The diagnostics import this file, and must not import JAX.


class Scaler(NamedTuple):
    """Maps the last axis to `(values - shift) / scale`, after taking any logs.

    It is a pytree. `apply`, `undo` and `log_slope` use JAX if any array is JAX's, and else NumPy.
    """

    shift: Array  # (columns,)
    scale: Array  # (columns,); infinite for a column that is ignored
    limits: Array | None = None  # (2, columns) on the standard scale, to which outliers are clipped
    logged: Array | None = None  # (columns,) bool; None if no column is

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
    ) -> Self:
        """The mean and sd of each column of `values[rows]`, (rows, ..., columns), less NaNs.

        Values outside the (2, columns) bounds `within` do not count. Columns marked in `skip` are
        left as they are. A constant column is ignored: other values would reach untrained weights
        in their physical units, and wreck the error bars.
        """
        rows = np.sort(rows)  # A file is read fastest in order.
        parts = [rows[part] for part in row_chunks(len(rows), values[0].size)]

        def chunks() -> Iterator[np.ndarray]:
            for part in parts:
                yield nan_outside(values[part].reshape(-1, values.shape[-1]).astype(float), within)

        def total(function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
            # Sums of values mapped to [0, 1] cannot overflow, and a constant column stays exact.
            sums = []
            for chunk in chunks():
                terms = function(np.divide(np.subtract(chunk, low, out=chunk), span, out=chunk))
                sums.append((np.nan_to_num(terms) if has_gaps else terms).sum(axis=0))
            return np.add.reduce(sums)

        # Three passes, since the values may be on disk.
        low, high, count = np.full((3, values.shape[-1]), [[np.nan], [np.nan], [0]])
        for chunk in chunks():
            low, high = np.fmin(low, np.fmin.reduce(chunk)), np.fmax(high, np.fmax.reduce(chunk))
            count += len(chunk) - np.isnan(chunk).sum(axis=0)
        has_gaps = count.min() < len(rows) * values[0].size // values.shape[-1]
        low, high, count = np.nan_to_num(low), np.nan_to_num(high), np.maximum(count, 1)
        span = np.where(high > low, high - low, 1.0)
        mean = total(lambda unit: unit) / count
        squares = total(lambda unit: (unit - mean) ** 2)
        shift = low + span * mean
        scale = np.where(high > low, span * np.sqrt(squares / count), np.inf)
        if skip is None:
            return cls(shift, scale)
        return cls(np.where(skip, 0.0, shift), np.where(skip, 1.0, scale))

    def apply(self, values: Array) -> Array:
        """(..., columns) in their own units -> the standard scale."""
        if self.logged is not None:
            xp = self._namespace(values)
            positive = xp.where(self.logged, xp.maximum(values, 0), 1)
            values = xp.where(self.logged, xp.log(positive), values)
        standard = (values - self.shift) / self.scale
        return standard if self.limits is None else standard.clip(self.limits[0], self.limits[1])

    def undo(self, standard: Array) -> Array:
        """The inverse of `apply`. An ignored column gets its constant back."""
        xp = self._namespace(standard)
        values = standard * xp.where(xp.isinf(self.scale), 0.0, self.scale) + self.shift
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
        limits = np.where(np.isinf(self.scale), [[-np.inf], [np.inf]], bounds - self.shift) / scale
        return self._replace(limits=limits)

    def to_float32(self, values: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Standardise in float64, then cast, a chunk of rows at a time. NaN stays NaN."""
        out = np.empty(values.shape, np.float32) if out is None else out
        for part in row_chunks(len(values), values[0].size, CACHED_VALUES):
            # Far beyond any real input, and low enough that a network's sums stay finite.
            out[part] = np.clip(self.apply(values[part]), -1e15, 1e15)
        return out

    def for_distances(self, values: np.ndarray) -> np.ndarray:
        """As `to_float32` with no limits, but an ignored column is 1 where it has changed."""
        standard, ignored = self._replace(limits=None).to_float32(values), np.isinf(self.scale)
        usual = self.shift[ignored]
        rounding = np.finfo(np.float32).eps * np.abs(usual)
        standard[..., ignored] = np.abs(values[..., ignored] - usual) > rounding
        return standard

    def after(self, first: "Scaler") -> "Scaler":
        """The scaler that has this one's effect on values that `first` has already scaled."""
        scale = self.scale / np.where(np.isinf(self.scale), 1.0, first.scale)  # never inf / inf
        return Scaler(first.apply(self.shift), scale, self.limits)

    def _namespace(self, values: Array) -> ModuleType:
        parts: tuple[Array, ...] = values, *self
        found = (a.__array_namespace__() for a in parts if hasattr(a, "__array_namespace__"))
        return next((xp for xp in found if xp is not np), np)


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
