"""Inputs of any width as a few columns on one scale, in which distances stay about the same."""

from typing import NamedTuple, Self

import numpy as np

from uqflax.data.scaling import row_chunks

SAMPLE_ROWS = 512
LIMIT = 1e6  # in sds. Rows that are further out are no nearer to anything.


class Sketch(NamedTuple):
    """Standardises, and then projects at random (Johnson and Lindenstrauss 1984)."""

    centre: np.ndarray  # (values,) which also stands for a missing one
    matrix: np.ndarray  # (values, columns)

    @classmethod
    def of(cls, x: np.ndarray, columns: int = 12) -> Self:
        """From (rows, ...). Quantiles set the scale of a table's columns, so no wild value does."""
        rng = np.random.default_rng(0)
        rows = np.sort(rng.choice(len(x), min(len(x), SAMPLE_ROWS), replace=False))
        sample = np.sort(x[rows].reshape(len(rows), -1).astype(float), axis=0)  # NaN goes last.
        last = np.maximum(np.sum(~np.isnan(sample), axis=0) - 1, 0)
        least, low, centre, high, most = np.nan_to_num(
            np.take_along_axis(sample, np.outer([0, 0.05, 0.5, 0.95, 1], last).astype(int), 0)
        )
        scale = np.where(high > low, high - low, most - least) / 3
        scale = scale if x.ndim == 2 else np.full_like(scale, scale.max())
        inverse = 1 / np.where(scale > 0, scale, np.inf)
        if len(inverse) <= columns:
            return cls(centre, np.diag(inverse))
        return cls(
            centre, inverse[:, None] * rng.normal(size=(len(inverse), columns)) / columns**0.5
        )

    def apply(self, x: np.ndarray) -> np.ndarray:
        """(rows, ...) -> (rows, columns) float32."""
        out = np.empty((len(x), self.matrix.shape[1]), np.float32)
        for part in row_chunks(len(x), 8 * len(self.centre)):  # small enough to stay in cache
            centred = x[part].reshape(-1, len(self.centre)) - self.centre
            centred[np.isnan(centred)] = 0
            np.clip(centred @ self.matrix, -LIMIT, LIMIT, out=out[part])
        return out
