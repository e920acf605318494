"""A network's inputs: one array, or nested dicts of arrays, with a leading axis of rows."""

from typing import Any

import jax
import numpy as np

Inputs = Any


def num_rows(x: Inputs) -> int:
    return len(jax.tree.leaves(x)[0])


def take_rows(x: Inputs, rows: Any) -> Inputs:
    """`array[rows]` of each array."""
    return jax.tree.map(lambda array: array[rows], x)


def as_matrix(x: Inputs) -> np.ndarray:
    """(rows, values) all of each row's values side by side. One array is not copied."""
    flat = [array.reshape(len(array), -1) for array in jax.tree.leaves(x)]
    return flat[0] if len(flat) == 1 else np.hstack(flat)
