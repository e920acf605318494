"""Targets that are more than a table's columns: one for each token or pixel, and soft labels."""

from collections.abc import Callable
from typing import Any

import numpy as np

# From the `Schema.input_spec` and a count of targets, the shape of a network's outputs for one row.
OutputShape = Callable[[Any, int], tuple[int, ...]]


def observed(y: np.ndarray) -> np.ndarray:
    """(rows, *positions, targets) -> a row for each position that is not masked."""
    return y if y.ndim == 2 else y[~np.isnan(y[..., 0])]


def at_one_position(y: np.ndarray) -> np.ndarray:
    """(rows, targets) at the middle one of each row's unmasked positions; NaN if it has none."""
    y = y.reshape(len(y), -1, y.shape[-1])
    seen = (~np.isnan(y[..., 0])).cumsum(axis=1, dtype=np.int32)
    return y[np.arange(len(y)), (seen > seen[:, -1:] // 2).argmax(axis=1)]
