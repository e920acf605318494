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
    is_log: bool = False  # `std` is then a share of the prediction, and `mean` is geometric.

    @property
    def mean(self) -> np.ndarray:
        """(points,) over the rows: the partial dependence."""
        return np.exp(np.log(self.means).mean(axis=1)) if self.is_log else self.means.mean(axis=1)

    @property
    def band(self) -> np.ndarray:
        """(2, points) two sds below the `mean`, and two above."""
        reach = np.outer([-2, 2], self.std)
        return self.mean * np.exp(reach) if self.is_log else self.mean + reach
