"""Many rows are evaluated in chunks of a few fixed sizes, so that little is ever compiled."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from uqflax.errors import FitError

HELD_VALUES = 1 << 26  # Larger outputs are computed again for each use.
MAX_PADDED = 2048


class Outputs(NamedTuple):
    """A (draws, rows, width) array that is read a slice of rows at a time."""

    shape: tuple[int, int, int]
    read: Callable[[slice], np.ndarray]

    def __reduce__(self) -> tuple:
        """A pickle holds the values, since the function that computes them may not pickle."""
        return Outputs.of, (self.read(slice(0, None)),)

    @classmethod
    def of(cls, array: np.ndarray) -> Self:
        check_finite(array)
        return cls(array.shape, lambda rows: array[:, rows])

    @classmethod
    def computed(cls, shape: tuple[int, int, int], read: Callable[[slice], np.ndarray]) -> Self:
        if np.prod(shape) <= HELD_VALUES:
            return cls.of(read(slice(None)))
        return cls(shape, lambda rows: check_finite(read(rows), rows.start))


def check_finite(outputs: np.ndarray, first_row: int = 0) -> np.ndarray:
    if not (is_finite := np.isfinite(outputs)).all():
        draw, row, _ = np.unravel_index(is_finite.argmin(), outputs.shape)
        raise FitError(f"The prediction of member {draw} for row {first_row + row} is not finite.")
    return outputs


def in_chunks(function: Callable[[slice, int], Any], rows: int, most: int, axis: int = 0) -> Any:
    """Join the pytrees that `function(slice of rows, padded size)` gives along their row axis.

    Sizes are 8, 32, 128, ..., and none is above `most` unless that is below 8. A size above
    `MAX_PADDED` is used only where the rows fill it four times, since padding costs as rows do.
    """
    size = 8
    while size < rows and 4 * size <= min(most, max(MAX_PADDED, rows // 4)):
        size *= 4
    joined: list[np.ndarray] = []
    for start in range(0, rows, size):
        part = slice(start, min(start + size, rows))
        leaves, structure = jax.tree.flatten(function(part, size))
        if not joined:
            joined = [
                np.empty((*a.shape[:axis], rows, *a.shape[axis + 1 :]), a.dtype) for a in leaves
            ]
        for whole, leaf in zip(joined, leaves, strict=True):
            whole.swapaxes(0, axis)[part] = np.asarray(leaf).swapaxes(0, axis)[: part.stop - start]
    return jax.tree.unflatten(structure, joined)


def padded(array: np.ndarray, size: int, axis: int = 0) -> np.ndarray:
    """Repeat the last row up to `size` rows."""
    return array if array.shape[axis] == size else array.take(np.arange(size), axis, mode="clip")
