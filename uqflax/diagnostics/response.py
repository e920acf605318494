"""How a prediction changes along one input, while the others stay as they are in some rows."""

from typing import NamedTuple

import numpy as np


class Response(NamedTuple):
    """One target along one input. For a class, the target is its probability."""

    target: str
    input: str
    values: np.ndarray  # (points,) numbers, or a category's labels
    means: np.ndarray  # (points, rows) the prediction for each row, with the input set so
    std: np.ndarray  # (points,) the rows' mean epistemic sd; 0 for a single member

    @property
    def mean(self) -> np.ndarray:
        """(points,) over the rows: the partial dependence."""
        return self.means.mean(axis=1)
