"""Predictions for regression."""

import dataclasses
import zlib
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from uqflax.data.axes import aligned, column_labels, predictions
from uqflax.data.scaling import Scaler
from uqflax.errors import InputError
from uqflax.likelihoods import Support
from uqflax.likelihoods.gaussian import GivenNormals
from uqflax.likelihoods.likelihood import require_real_line
from uqflax.predictive.distribution import Outputs, Predictive
from uqflax.predictive.integrals import BLOCK, MAX_HALVINGS
from uqflax.predictive.joint import Joint, calibrated, is_curve, is_noiseless
from uqflax.predictive.part import Moments, Part
from uqflax.tables.containers import as_floats, as_pandas, column_names, require_same_rows
from uqflax.tables.memory import memory_limit

Seed = int | Sequence[int]


class Prediction(NamedTuple):
    """As the `RegressionPredictive`'s properties of the same names."""

    mean: jax.Array
    std: jax.Array
    epistemic_std: jax.Array | None  # None for a single member
    aleatoric_std: jax.Array
    covariance: jax.Array  # (..., targets, targets)


class CurvePrediction(NamedTuple):
    """A `Prediction` of many targets, whose covariance is built only on request."""

    mean: jax.Array
    std: jax.Array
    epistemic_std: jax.Array | None
    aleatoric_std: jax.Array
    joint: Joint

    @property
    def covariance(self) -> jax.Array:
        """(..., targets, targets)"""
        with jax.default_matmul_precision("highest"):
            return self.joint.covariance(self.std)

    def log_prob(self, y: Any, errors: Any = None) -> jax.Array:
        """(...) the normal log density of (..., targets), measured with any independent errors."""
        with jax.default_matmul_precision("highest"):
            added = None if errors is None else errors / self.std
            density = self.joint.log_density((y - self.mean) / self.std, added)
        return density - jax.numpy.log(self.std).sum(axis=-1)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class RegressionPredictive(Predictive):
    """A `Predictive` of numbers, in the target's units. Arrays are shaped as y is."""

    is_flat: bool  # y is (rows,)
    names: tuple[str, ...] | None = None  # of the targets, by which a frame's columns are matched
    cdf_map: np.ndarray | None = None  # the weights of `Mapped`; it follows the temperature
    joint: Joint | None = None  # in place of the draws' own ties between the targets
    noise_weight: np.ndarray | None = None  # (targets,) as in `Apportioned`

    @classmethod
    def from_normals(cls, means: ArrayLike, stds: ArrayLike) -> Self:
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
            parts=(Part(GivenNormals(), Outputs.held(outputs), Scaler.identity(targets)),),
            is_flat=means.ndim == 2,
            names=names and tuple(map(str, names)),
            index=axes[1],
        )

    @property
    def targets(self) -> int:
        """How many there are."""
        return len(self.parts[0].y_scaler.shift)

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
        """The error of the mean, which more data can lower. It is how far the draws' means
        disagree, unless repeated rows have measured it, or there is no noise."""
        if not self.has_epistemic:
            self.require_several_draws("Epistemic uncertainty")
        return self._moments.epistemic_std

    @property
    def aleatoric_std(self) -> np.ndarray:
        """The scatter that the draws have learned, apart from any known measurement errors."""
        return self._moments.aleatoric_std

    @property
    def measurement_std(self) -> np.ndarray:
        """The known measurement errors, or zeros."""
        return np.zeros_like(self.mean) if self.errors is None else self._from_matrix(self.errors)

    @cached_property
    def covariance(self) -> np.ndarray:
        """(rows, targets, targets) total covariance between the targets."""
        if (size := 8 * self._size * self.targets**2) > memory_limit() / 2:
            raise InputError(
                f"The covariance of {self.targets:,} targets in {self._size:,} rows would take "
                f"{size / 1e9:,.1f} GB. Predict fewer rows at a time, or use std_of_sum, "
                "joint_log_prob or sample."
            )
        return self.shaped(self.evaluate("covariance", cost=self.targets))

    @cached_property
    def draw_means(self) -> np.ndarray:
        """(draws, rows, ...) each draw's own mean, before any recalibration."""
        return self._from_matrix(self.uncalibrated().evaluate("draw_means").swapaxes(0, 1))

    def std_of_sum(self, weights: ArrayLike) -> np.ndarray:
        """(rows,) the sd of `y @ weights`, for (targets,) weights; or (rows, sums) for (targets,
        sums). The mean is `mean @ weights`."""
        weights = as_floats(weights, "weights")
        if weights.ndim not in (1, 2) or len(weights) != self.targets:
            raise InputError(
                f"Give a weight for each of {self.targets} targets, not {weights.shape}."
            )
        columns = weights.reshape(self.targets, -1)
        cost = self.targets if self.joint is None else columns.shape[1]
        stds = self.evaluate("std_of_sums", weights=columns, cost=cost)
        return self.shaped(stds if weights.ndim == 2 else stds[:, 0])

    def log_prob(self, y: ArrayLike) -> np.ndarray:
        """The log density, or mass, of each target on its own; see also `joint_log_prob`."""
        return self._at("log_prob", y)

    def cdf(self, y: ArrayLike) -> np.ndarray:
        """The probability of a value at or below `y`."""
        return self._at("cdf", y)

    def pit(self, y: ArrayLike, seed: Seed = 0) -> np.ndarray:
        """The probability integral transform of `y`, which is uniform if the prediction is right.

        It is the `cdf`. Where that has a step at `y`, as for counts, it is a random point of the
        step, which is the same for the same `y` and `seed`.
        """
        if not self.support.has_mass:
            return self.cdf(y)
        y = self.as_matrix(y)
        return self._from_matrix(self.evaluate("pit", y, _pit_noise(y, seed)))

    def crps(self, y: ArrayLike) -> np.ndarray:
        """The continuous ranked probability score; lower is better."""
        cost = BLOCK if np.any(self.support.discrete) else 1 + MAX_HALVINGS // self.draws
        return self._at("crps", y, cost=cost)

    @cached_property
    def median(self) -> np.ndarray:
        """The quantile at one half, which a long tail does not move as it does the mean."""
        return self.quantile(0.5)

    def quantile(self, q: Any) -> np.ndarray:
        """The mixture's own quantile. A list of levels adds a leading axis."""
        if np.ndim(q):
            return np.stack([self.quantile(level) for level in q])
        if not 0 < q < 1:
            raise InputError(f"A quantile's level must lie between 0 and 1, not {q}.")
        return self._from_matrix(self.evaluate("quantile", q=np.float64(q)))

    def mapped(self, weights: np.ndarray | None) -> Self:
        """This prediction with the CDF map from `calibration.fit_cdf_map`, or with none."""
        if weights is not None:
            check_cdf_map(self.support, self.errors is not None)
        weights = None if weights is None else as_floats(weights, "weights")
        if weights is not None and (
            weights.ndim != 2 or len(weights) != self.targets or np.isnan(weights).any()
        ):
            raise InputError(
                f"A CDF map needs a row of weights for each of {self.targets} targets."
            )
        return dataclasses.replace(self, cdf_map=weights)

    def uncalibrated(self) -> Self:
        return dataclasses.replace(
            super().uncalibrated(), cdf_map=None, joint=None, noise_weight=None
        )

    def with_errors(self, errors: ArrayLike) -> Self:
        """The prediction for measurements that have these known sds."""
        index = require_same_rows(predictions=self.index, errors=errors)
        errors = self.as_matrix(errors, "errors")
        if not (np.isfinite(errors) & (errors >= 0)).all():
            raise InputError("Measurement errors must be finite, and 0 or more.")
        self._require_plain_scale("Known errors")
        p = dataclasses.replace(self._with_parts(errors=errors), index=index)
        return p.mapped(self.cdf_map)

    def floored(self, sd: ArrayLike) -> Self:
        """This prediction with no draw's noise below one sd, or one for each target.

        On rounded targets, a floor of half their spacing stops narrow peaks from winning the NLL.
        """
        floor = self._by_target(sd, "sd")
        if (
            floor.shape not in ((), (self.targets,))
            or not (np.isfinite(floor) & (floor >= 0)).all()
        ):
            raise InputError(f"A floor is one sd of 0 or more, or one for each target, not {sd!s}.")
        self._require_plain_scale("Floors")
        return self._with_parts(floor=np.full(self.targets, floor))

    # The rest of the package calls these.

    @property
    def has_epistemic(self) -> bool:
        """A single draw has no epistemic sd, unless that is all there is."""
        return self.draws > 1 or is_noiseless(self.noise_weight)

    @property
    def errors(self) -> np.ndarray | None:
        """(rows, targets) known measurement sds."""
        return self.parts[0].errors

    @property
    def logged(self) -> np.ndarray | None:
        """(targets,) True where every part models the logarithm; None if that is so of none."""
        logged = np.all([part.is_logged for part in self.parts], axis=0)
        return logged if logged.any() else None

    @cached_property
    def centre_and_spread(self) -> tuple[np.ndarray, np.ndarray]:
        """(rows, targets) the mean and sd before any CDF map; of the logarithm where `logged`."""
        return self.mapped(None).evaluate("centre_and_spread")

    def draw_pit(self, y: ArrayLike, seed: Seed = 0) -> np.ndarray:
        """(draws, rows, targets) each draw's `pit`, with one random point for all draws."""
        y = self.as_matrix(y)
        return self.evaluate("draw_pits", y, _pit_noise(y, seed)).swapaxes(0, 1)

    def as_matrix(self, y: ArrayLike, what: str = "y") -> np.ndarray:
        """(rows, targets) float64 from one number, or from one value for each row and target."""
        require_same_rows(predictions=self.index, **{what: y})
        names, shape = self.names_among(column_names(y, what)), (self._size, self.targets)
        # A column of errors is seldom called as its target is.
        values = as_floats(y, what, names) if what == "y" else aligned(names, **{what: y})[0]
        if values.ndim == 0:
            return np.broadcast_to(values, shape)
        leading = len(self), *self.positions
        if values.shape == (*leading, self.targets) or (values.shape, self.targets) == (leading, 1):
            return values.reshape(shape)
        raise InputError(
            f"{what} has shape {values.shape}, but predictions have {self.mean.shape}."
        )

    def names_among(self, columns: Sequence[str]) -> tuple[str, ...] | None:
        """The names to pick the targets by. None if they are made up, and not among these."""
        are_made_up = self.names in (("y",), tuple(f"y{i}" for i in range(self.targets)))
        return None if are_made_up and set(columns).isdisjoint(self.names or ()) else self.names

    _mixture = staticmethod(calibrated)

    def _settings(self) -> tuple:
        return *super()._settings(), self.cdf_map, self.joint, self.noise_weight

    @cached_property
    def _moments(self) -> Moments:
        return Moments(*map(self._from_matrix, self.evaluate("moments")))

    def _at(self, method: str, y: ArrayLike, cost: int = 1) -> np.ndarray:
        return self._from_matrix(self.evaluate(method, self.as_matrix(y), cost=cost))

    def _from_matrix(self, values: np.ndarray) -> np.ndarray:
        values = self.shaped(values, values.ndim - 2)
        return values[..., 0] if self.is_flat else values

    def _by_target(self, values: ArrayLike, what: str) -> Any:
        named = as_pandas(values, what)
        row = named.to_frame().T if isinstance(named, pd.Series) else named
        if row is None or len(row) != 1:
            return super()._by_target(values, what)
        return as_floats(row, what, self.names_among(column_names(row, what)))[0]

    def _require_plain_scale(self, what: str) -> None:
        for part in self.parts:
            if part.y_scaler.logged is not None:
                raise InputError(
                    f"{what} do not apply to a log target. Take the logs yourself. For a curve, "
                    "as_function()(x).log_prob(y, errors) takes errors."
                )
            require_real_line(part.likelihood, what)

    def _shared_fields(self, predictions: Sequence[Self]) -> dict[str, Any]:
        named = {names for p in predictions if (names := p.names_among(()))}
        if len(named) > 1 or any(p.targets != self.targets for p in predictions):
            raise InputError("The predictions must all have the same targets, in the same order.")
        if not all(np.array_equal(p.errors, self.errors) for p in predictions):  # type: ignore[arg-type]
            raise InputError("The predictions differ in their known errors. Add them after mixing.")
        Support.union([p.support for p in predictions])
        shared = {"is_flat": self.is_flat, "names": named.pop() if named else self.names}
        # Models that were calibrated on like rows have found much the same.
        joint = next((p.joint for p in predictions if p.joint is not None), None)
        weights = [p.noise_weight for p in predictions if p.noise_weight is not None]
        return shared | {"joint": joint, "noise_weight": np.mean(weights, 0) if weights else None}

    def _calibrated_parts(self) -> list[Part]:
        if self.cdf_map is not None:
            raise InputError(
                "A prediction with a CDF map cannot be mixed. Mix p.mapped(None), and then fit a "
                "map to the mixture."
            )
        if self.joint is not None and is_curve(self.parts):
            raise InputError(
                "Calibrated predictions of many targets cannot be mixed. Fit them as the "
                "candidates of one Stack, or mix p.uncalibrated(), whose covariance is too small."
            )
        parts = super()._calibrated_parts()
        if len(parts) == 1 or np.all(self.temperature == 1):
            return parts
        offsets = self.evaluate("offsets")
        return [part._replace(offset=offset) for part, offset in zip(parts, offsets, strict=True)]


def check_cdf_map(support: Support, has_errors: bool) -> None:
    """Refuse a CDF map where it does not apply."""
    if has_errors:
        raise InputError("A CDF map would distort known errors. Use a temperature alone.")
    if support.has_mass:
        raise InputError(f"A CDF map needs a CDF with no steps, and that of {support} has them.")


def _pit_noise(y: np.ndarray, seed: Seed) -> np.ndarray:
    """Uniform values like `y`. Its checksum parts them from other folds' and from the user's own,
    which the same seed may well have made."""
    checksum = zlib.crc32(y.tobytes())
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[checksum])).random(y.shape)
