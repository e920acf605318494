"""Expected log predictive density (elpd), however it was estimated, and paired comparisons."""

import dataclasses
import math
from collections.abc import Mapping
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from uqflax.data.arrays import as_floats, require_same_rows, row_labels
from uqflax.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False)
class Elpd:
    """An estimate from each point's held-out log predictive density. Higher is better."""

    pointwise: np.ndarray  # (points,)
    # What was scored, where that is known. Results that differ in it cannot be compared.
    points: np.ndarray | None = dataclasses.field(default=None, kw_only=True, repr=False)
    index: pd.Index | None = dataclasses.field(default=None, kw_only=True, repr=False)  # likewise

    def __post_init__(self) -> None:
        if self.index is None:
            object.__setattr__(self, "index", row_labels(self.pointwise))
        values = as_floats(self.pointwise, "Pointwise elpd").copy()
        if values.ndim != 1 or values.size == 0:
            raise InputError(f"Pointwise elpd must have shape (points,), got {values.shape}.")
        if not np.isfinite(values).all():
            point = np.isfinite(values).argmin()
            raise InputError(f"The elpd of point {point} is {values[point]}; check its prediction.")
        object.__setattr__(self, "pointwise", values)

    @property
    def elpd(self) -> float:
        """The sum over points."""
        return float(self.pointwise.sum())

    @property
    def se(self) -> float:
        """The standard error of that sum; NaN for a single point."""
        points = len(self.pointwise)
        return math.sqrt(points * self.pointwise.var(ddof=1)) if points > 1 else math.nan

    @property
    def influential(self) -> np.ndarray:
        """Indices of the points whose estimate is unreliable: none, when they come from refits."""
        return np.empty(0, int)

    def __str__(self) -> str:
        doubt = f", unreliable at {self.influential.size}" if self.influential.size else ""
        return f"elpd {self.elpd:.2f} ± {self.se:.2f} over {len(self.pointwise)} points{doubt}"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One model against the best of those compared."""

    elpd: float
    se: float
    difference: float  # this model's elpd minus the best one's
    difference_se: float
    unreliable_points: int


def compare(models: Mapping[str, Elpd | ArrayLike]) -> dict[str, Comparison]:
    """Rank models, best first, from results or (points,) arrays for the same points in order.

    Differences are paired, so what makes a point hard for every model cancels from their SE.
    """
    results = {
        name: model if isinstance(model, Elpd) else Elpd(cast(np.ndarray, model))
        for name, model in models.items()
    }
    require_same_points(results)
    ranked = sorted(results.items(), key=lambda item: -item[1].elpd)
    best = ranked[0][1]

    def against_best(result: Elpd) -> Comparison:
        gap = Elpd(result.pointwise - best.pointwise)
        return Comparison(result.elpd, result.se, gap.elpd, gap.se, result.influential.size)

    return {name: against_best(result) for name, result in ranked}


def require_same_points(results: Mapping[str, Elpd]) -> None:
    """Refuse results that cannot be paired point by point."""
    sizes = {name: len(result.pointwise) for name, result in results.items()}
    if len(set(sizes.values())) != 1:
        raise InputError(f"Compare models on the same points; their point counts are {sizes}.")
    require_same_rows(**{str(name): result.index for name, result in results.items()})
    known = [result.points for result in results.values() if result.points is not None]
    if not all(np.array_equal(points, known[0]) for points in known):
        raise InputError("These models scored different rows, targets or groups. Score them alike.")
