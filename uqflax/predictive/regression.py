"""Predictions of numbers."""

import dataclasses
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any, Self

import jax
import numpy as np
import pandas as pd

from uqflax.data.arrays import as_floats, as_pandas, column_names, require_same_rows
from uqflax.data.axes import aligned, column_labels, predictions
from uqflax.errors import InputError
from uqflax.likelihoods import Likelihood
from uqflax.likelihoods.normal import NormalFamily, Normals
from uqflax.predictive.base import Predictive
from uqflax.predictive.chunks import Outputs
from uqflax.predictive.crps import crps
from uqflax.predictive.mapped import Mapped
from uqflax.predictive.mixture import Mixture, Moments, Units


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RegressionPredictive(Predictive):
    """A `Predictive` of numbers, in the target's units. Arrays are (rows,) or (rows, targets)."""

    likelihood: Likelihood
    units: Units
    is_flat: bool  # y is (rows,)
    names: tuple[str, ...] | None = None  # of the targets, by which a frame's columns are matched
    errors: np.ndarray | None = None  # (rows, targets) known measurement sds
    cdf_map: np.ndarray | None = None  # the weights of `Mapped`; it follows the temperature
    floor: np.ndarray | None = None  # (targets,) see `floored`

    @classmethod
    def from_normals(cls, means: Any, stds: Any) -> Self:
        """Anyone's predictions: (draws, rows) or (draws, rows, targets) means and sds."""
        (_, means, axes), given = predictions(means, "means"), predictions(stds, "stds")
        given.require_axes("means", axes)
        means, stds = means.astype(float), given.values.astype(float)
        if means.shape != stds.shape or means.ndim not in (2, 3) or means.size == 0:
            raise InputError(
                "Means and sds must both be (draws, rows) or (draws, rows, targets), "
                f"not {means.shape} and {stds.shape}."
            )
        if (stds <= 0).any():
            raise InputError("Every sd must be above 0.")
        outputs = np.dstack([means, stds])
        targets, names = outputs.shape[-1] // 2, column_labels((*axes, None)[2])
        return cls(
            outputs=Outputs.of(outputs),
            likelihood=_GivenNormals(),
            units=Units(np.zeros(targets), np.ones(targets)),
            is_flat=means.ndim == 2,
            names=names and tuple(map(str, names)),
            index=axes[1],
        )

    @property
    def targets(self) -> int:
        """How many there are."""
        return len(self.units.shift)

    @property
    def mean(self) -> np.ndarray:
        """The mean of the draws' means."""
        return self._moments.mean

    @property
    def std(self) -> np.ndarray:
        """The total: its square is the sum of the squares of the three parts below."""
        return self._moments.std

    @property
    def epistemic_std(self) -> np.ndarray:
        """How far the draws' means disagree. More data can lower it."""
        self.require_several_draws("Epistemic uncertainty")
        return self._moments.epistemic_std

    @property
    def aleatoric_std(self) -> np.ndarray:
        """The scatter that the draws have learned, apart from any known measurement errors."""
        return self._moments.aleatoric_std

    @property
    def measurement_std(self) -> np.ndarray:
        """The known measurement errors, or zeros."""
        return np.zeros_like(self.mean) if self.errors is None else self._shaped(self.errors)

    @cached_property
    def covariance(self) -> np.ndarray:
        """(rows, targets, targets) total covariance between the targets."""
        return self.evaluate(_method("covariance"), cost=self.targets)

    @cached_property
    def draw_means(self) -> np.ndarray:
        """(draws, rows, ...) each draw's own mean, before any recalibration."""
        return self._shaped(self.uncalibrated().evaluate(Mixture.draw_means).swapaxes(0, 1))

    @cached_property
    def centre_and_spread(self) -> tuple[np.ndarray, np.ndarray]:
        """(rows, targets) the mean and sd before any CDF map; of the logarithm for a log target."""
        return self.mapped(None).evaluate(Mixture.centre_and_spread)

    def log_prob(self, y: Any) -> np.ndarray:
        """The log density of each target on its own; `joint_log_prob` takes them together."""
        return self._at(_method("log_prob"), y)

    def joint_log_prob(self, y: Any) -> np.ndarray:
        return self.evaluate(_method("joint_log_prob"), self.as_matrix(y))

    def cdf(self, y: Any) -> np.ndarray:
        """The probability of a value at or below `y`: its PIT."""
        return self._at(_method("cdf"), y)

    def crps(self, y: Any) -> np.ndarray:
        """The continuous ranked probability score; lower is better."""
        return self._at(crps, y)

    def quantile(self, q: Any) -> np.ndarray:
        """The mixture's own quantile. A list of levels adds a leading axis."""
        if np.ndim(q):
            return np.stack([self.quantile(level) for level in q])
        if not 0 < q < 1:
            raise InputError(f"A quantile's level must lie between 0 and 1, not {q}.")
        return self._shaped(self.evaluate(_method("quantile"), q=np.float64(q)))

    def sample(self, key: jax.Array, count: int) -> np.ndarray:
        keys, cost = jax.random.split(key, count), 1 + count // self.draws
        samples = self.evaluate(_method("sample"), np.arange(len(self)), keys=keys, cost=cost)
        return self._shaped(samples.swapaxes(0, 1))

    def mapped(self, weights: np.ndarray | None) -> Self:
        """This prediction with the CDF map from `calibration.fit_cdf_map`, or with none."""
        if weights is not None and self.errors is not None:
            raise InputError("A CDF map would distort known errors. Use a temperature alone.")
        weights = None if weights is None else as_floats(weights, "weights")
        if weights is not None and (
            weights.ndim != 2 or len(weights) != self.targets or np.isnan(weights).any()
        ):
            raise InputError(
                f"A CDF map needs a row of weights for each of {self.targets} targets."
            )
        return dataclasses.replace(self, cdf_map=weights)

    def uncalibrated(self) -> Self:
        return self.tempered(1.0).mapped(None)

    def with_errors(self, errors: Any) -> Self:
        """The prediction for measurements that have these known sds."""
        index = require_same_rows(predictions=self.index, errors=errors)
        errors = self.as_matrix(errors, "errors")
        if not (np.isfinite(errors) & (errors >= 0)).all():
            raise InputError("Measurement errors must be finite, and 0 or more.")
        if self.units.logged is not None:
            raise InputError(
                "Known errors cannot be added to a log target. Take the logs yourself."
            )
        return dataclasses.replace(self, errors=errors, index=index).mapped(self.cdf_map)

    def floored(self, sd: Any) -> Self:
        """This prediction with no draw's noise below one sd, or one for each target.

        On rounded targets, a floor of half their spacing stops narrow peaks from winning the NLL.
        """
        floor = self.by_target(sd, "sd")
        if (
            floor.shape not in ((), (self.targets,))
            or not (np.isfinite(floor) & (floor >= 0)).all()
        ):
            raise InputError(f"A floor is one sd of 0 or more, or one for each target, not {sd}.")
        if self.units.logged is not None:
            raise InputError("A log target's sd can have no floor. Take the logs yourself.")
        return dataclasses.replace(self, floor=np.full(self.targets, floor))

    def as_matrix(self, y: Any, what: str = "y") -> np.ndarray:
        """(rows, targets) float64 from one number, or from one value for each row and target."""
        require_same_rows(predictions=self.index, **{what: y})
        names, shape = self.names_among(column_names(y, what)), (len(self), self.targets)
        # A column of errors is seldom called as its target is.
        values = as_floats(y, what, names) if what == "y" else aligned(names, **{what: y})[0]
        if values.ndim == 0 or values.shape == shape:
            return np.broadcast_to(values, shape)
        if self.targets == 1 and values.shape == shape[:1]:
            return values[:, None]
        raise InputError(
            f"{what} has shape {values.shape}, but predictions have {self.mean.shape}."
        )

    def by_target(self, values: Any, what: str) -> Any:
        named = as_pandas(values, what)
        row = named.to_frame().T if isinstance(named, pd.Series) else named
        if row is None or len(row) != 1:
            return super().by_target(values, what)
        return as_floats(row, what, self.names_among(column_names(row, what)))[0]

    def names_among(self, columns: Sequence[str]) -> tuple[str, ...] | None:
        """The names to pick the targets by. None if they are made up, and not among these."""
        are_made_up = self.names in (("y",), tuple(f"y{i}" for i in range(self.targets)))
        return None if are_made_up and set(columns).isdisjoint(self.names or ()) else self.names

    def mixture(self, outputs: Any, included: Any, chunk: Callable) -> Mixture | Mapped:
        temperature = np.full(self.targets, self.temperature, float)
        rest = chunk(self.errors), included, self.floor
        base = Mixture(self.likelihood, outputs, self.units, temperature, *rest)
        return base if self.cdf_map is None else Mapped(base, self.cdf_map)

    @cached_property
    def _moments(self) -> Any:
        return Moments(*map(self._shaped, self.evaluate(_method("moments"))))

    def _at(self, function: Callable, y: Any) -> np.ndarray:
        return self._shaped(self.evaluate(function, self.as_matrix(y)))

    def _shaped(self, values: np.ndarray) -> Any:
        return values[..., 0] if self.is_flat else values


@cache
def _method(name: str) -> Callable:
    """A method of either `Mixture` or `Mapped`; one object for each name, so it compiles once."""
    return lambda mixture, *by_row, **shared: getattr(mixture, name)(*by_row, **shared)


class _GivenNormals(NormalFamily):
    """The outputs are the means and sds themselves."""

    def parameters(self, outputs: jax.Array, targets: int) -> Normals:
        return Normals.single(outputs[..., :targets], outputs[..., targets:])
