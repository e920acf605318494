"""Least sds, which keep a network from earning unbounded density on a value that repeats."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from uqflax.likelihoods.base import Likelihood, positive
from uqflax.options import traced

FEW_VALUES, LEAST_REPEATS = 12, 5  # as of a rating or a small count


class Floored(Likelihood):
    """A likelihood whose scales vary with the input."""

    floors: tuple[float, ...] = traced(default=(0.0,))  # each target's, from `adapted`

    def adapted(self, y: np.ndarray, scale: np.ndarray) -> Self:
        return self.replace(floors=tuple(self.floor_for(column) for column in y.T))

    def floor_for(self, values: np.ndarray) -> float:
        """Among many values, as on a fine grid, the noise may truly be below their spacing."""
        distinct = np.unique(values)
        is_coarse = len(distinct) <= min(FEW_VALUES, len(values) / LEAST_REPEATS)
        return half_spacing(distinct) if is_coarse else 0.0

    def scale_from(self, raw: jax.Array) -> jax.Array:
        """(..., targets)"""
        return positive(raw) + jnp.array(self.floors, raw.dtype)


def half_spacing(distinct: np.ndarray) -> float:
    """Of sorted values. At this sd, density × spacing stays below 1, as a probability must."""
    return float(np.median(np.diff(distinct))) / 2 if len(distinct) > 1 else 0.0
