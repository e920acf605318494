"""The three regression scores, each as a band that a threshold widens."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from uqflax.data.arrays import column_names
from uqflax.data.axes import aligned
from uqflax.errors import InputError
from uqflax.predictive import RegressionPredictive

Bounds = tuple[np.ndarray, np.ndarray]

# What stands for a prediction, where it is no Predictive.
SCORES = {"scaled": "(means, sds)", "absolute": "means", "quantile": "(lower, upper) quantiles"}


class Band(NamedTuple):
    """Arrays are (rows, targets). A value's score is how many `unit`s it lies outside the band."""

    low: np.ndarray
    high: np.ndarray
    unit: Any
    is_flat: bool  # results are to be (rows,)
    logged: Any = None  # (targets,) True where the band is on a log scale

    @classmethod
    def of(
        cls, prediction: Any, score: str, coverage: float = 0.9, names: Sequence[str] = ()
    ) -> Self:
        """Only the quantile score depends on the coverage. `names` orders any named columns."""
        if score not in SCORES:
            raise InputError(f"score must be one of {', '.join(SCORES)}, not {score!r}.")
        if isinstance(prediction, RegressionPredictive):
            return cls._of_predictive(prediction, score, coverage)
        parts = (prediction,) if score == "absolute" else prediction
        if not (isinstance(parts, tuple) and (len(parts) == 2 or score == "absolute")):
            raise InputError(f"The {score} score takes a Predictive, or {SCORES[score]}.")
        arrays = [aligned(names, prediction=part)[0] for part in parts]
        if arrays[0].shape != arrays[-1].shape or arrays[0].ndim not in (1, 2):
            raise InputError(f"{SCORES[score]} must have one shape, (rows,) or (rows, targets).")
        if not all(np.isfinite(a).all() for a in arrays):
            raise InputError("A prediction is missing or infinite. Remove its row.")
        is_flat, arrays = arrays[0].ndim == 1, [as_matrix(array) for array in arrays]
        first, second = arrays[0], arrays[-1]
        if score != "scaled":
            return cls(first, second, 1.0, is_flat)
        if (second <= 0).any():
            raise InputError("Every sd must be above 0.")
        return cls(first, first, second, is_flat)

    @classmethod
    def _of_predictive(cls, p: RegressionPredictive, score: str, coverage: float) -> Self:
        if score == "scaled":
            centre, spread = p.centre_and_spread
            return cls(centre, centre, spread, p.is_flat, p.units.logged)
        tail = (1 - coverage) / 2
        low, high = (p.mean, p.mean) if score == "absolute" else p.quantile([tail, 1 - tail])
        return cls(as_matrix(low), as_matrix(high), 1.0, p.is_flat)

    def scores(self, y: Any) -> np.ndarray:
        y = as_matrix(np.asarray(y, float))
        if y.shape != self.low.shape or not np.isfinite(y).all():
            raise InputError(f"y must be finite, with one value for each of {self.low.shape}.")
        if self.logged is not None and (y[:, self.logged] <= 0).any():
            raise InputError("A log target must be above 0. Remove the rows where it is not.")
        y = self._where_logged(np.log, y)
        outside = y - self.high  # New arrays would cost more than the arithmetic.
        if self.low is self.high:
            np.abs(outside, out=outside)
        else:
            np.maximum(outside, self.low - y, out=outside)
        return np.divide(outside, self.unit, out=outside) if np.ndim(self.unit) else outside

    def at(self, rows: Any) -> Self:
        unit = self.unit[rows] if np.ndim(self.unit) else self.unit
        return self._replace(low=self.low[rows], high=self.high[rows], unit=unit)

    def widened(self, scores: Any) -> Bounds:
        """The bounds at these scores, which broadcast against (rows, targets)."""
        reach = scores * self.unit
        return self.in_units(self.low - reach, self.high + reach)

    def in_units(self, low: np.ndarray, high: np.ndarray) -> Bounds:
        """From the band's own scale to the target's."""
        return self._where_logged(np.exp, low), self._where_logged(np.exp, high)

    def _where_logged(self, function: np.ufunc, values: np.ndarray) -> np.ndarray:
        return values if self.logged is None else function(values, values.copy(), where=self.logged)


def target_names(predictions: Sequence[Any]) -> tuple[str, ...]:
    """The targets in the order of the results: a `Predictive`'s, or else the first table's."""
    own = {p.names_among(()) for p in predictions if isinstance(p, RegressionPredictive)}
    named = [names for names in own if names]
    if len(named) > 1 and len(named[0]) > 1:
        raise InputError("The predictions must all have the same targets, in the same order.")
    parts = [part for p in predictions for part in (p[:2] if isinstance(p, tuple) else [p])]
    tables = (column_names(part) for part in parts if not isinstance(part, RegressionPredictive))
    return next(filter(None, (*named, *tables)), ())


def as_matrix(values: np.ndarray) -> np.ndarray:
    return values[:, None] if values.ndim == 1 else values
