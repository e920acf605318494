"""The fourth step of a fit: a temperature and conformal scores, from held-out rows."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqflax.calibration import MIN_ROWS, Recalibration, fit_recalibration
from uqflax.conformal.intervals import Band, Bounds, for_targets, widen
from uqflax.conformal.sets import SetRule
from uqflax.conformal.thresholds import one_for_each_unit
from uqflax.data.dataset import Dataset
from uqflax.data.inputs import Inputs, num_rows, take_rows
from uqflax.data.rare_classes import thin_note
from uqflax.data.reduction import MANY_TARGETS
from uqflax.data.schema import Schema
from uqflax.data.splits import Split
from uqflax.errors import InputError, warn
from uqflax.likelihoods import FullCovariance
from uqflax.model.config import Config
from uqflax.model.correlation import fit_copula, fit_curve
from uqflax.model.noise import LEAST_SETTINGS, measure_noise, repeats_among
from uqflax.model.predictor import Predictor
from uqflax.predictive import Predictive
from uqflax.predictive.joint import is_curve
from uqflax.tables.containers import as_array, require_same_rows
from uqflax.tables.names import find_columns

MOST_POSITIONS = 100_000  # that calibrate. Of more, a random sample does.
MOST_PROBABILITIES = 1 << 25  # of positions × classes, that are held at once
MOST_GAIN = 1.5  # the factor by which sds may be smaller for the rows of one more fold
COMPARED_ROWS = 128

# A feature's name, or a function from a data frame of the features to a value for each row.
ByRow = str | Callable[[pd.DataFrame], Any]


class Fold(NamedTuple):
    """Calibration rows, with a predictor that never saw them.

    A calibration split is one fold, whose predictor is the model's; cross-fitting has several.
    Conformal scores use the uncalibrated prediction, so the same rows can also fit a temperature
    at no cost to the guarantee.
    """

    predictor: Predictor
    x: Inputs  # as in `Dataset`, and so are the next three
    y: np.ndarray
    errors: np.ndarray | None
    hashes: np.ndarray
    summary: np.ndarray  # scaled scores, or probabilities: all that the default request needs
    is_extra: np.ndarray | None = None  # (rows,) chosen for being of a rare class, not at random
    # From `Dataset.sample_positions`. `y` and `summary` then have a row for each.
    places: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.y) if self.places is None else len(pd.unique(self.units))

    @property
    def units(self) -> np.ndarray:
        """(places,) the row that each belongs to."""
        assert self.places is not None
        return self.places // math.prod(self.predictor.schema.positions)

    @property
    def labels(self) -> np.ndarray:
        """(rows,) class indices."""
        return self.y[:, 0].astype(int)

    @property
    def is_random(self) -> np.ndarray:
        """(rows,) True for those that are a sample of the data, with its mix of classes."""
        return np.ones(len(self.y), bool) if self.is_extra is None else ~self.is_extra

    def predict(self) -> Predictive:
        return self.predictor.predict(self.x, self.errors).take(self.places).kept()

    def scores(self, score: str, coverage: float) -> np.ndarray:
        """(rows, targets) conformal scores."""
        scores = self.summary
        if score != "scaled" and len(self.y):
            scores = Band.from_prediction(self.predict(), score, coverage).scores(self.y)
        return scores if self.places is None else one_for_each_unit(scores, self.units)


class Calibration(NamedTuple):
    """What turns a predictor's `Predictive` into error bars that can be believed."""

    recalibration: Recalibration
    folds: tuple[Fold, ...]

    @property
    def rows(self) -> int:
        return sum(fold.rows for fold in self.folds)

    def apply(self, p: Predictive) -> Any:
        return self.recalibration.apply(p)

    def conformal(
        self,
        x: Inputs,
        errors: np.ndarray | None = None,
        p: Predictive | None = None,
        places: np.ndarray | None = None,
    ) -> "Conformal":
        """For `x`, or for some `places` among its positions.

        `p` may give the model's own prediction for those, which one fold then need not repeat.
        """
        if p is not None and len(self.folds) == 1:
            return Conformal(self.folds, x, [p.uncalibrated()])
        predictions = (fold.predictor.predict(x, errors).take(places) for fold in self.folds)
        return Conformal(
            self.folds, x, [each if p is None else each.kept() for each in predictions]
        )


def calibrate(predictor: Predictor, data: Dataset, split: Split) -> Calibration:
    """On `split.calibration`, or on each of `split.folds` with the predictor that lacks it."""
    held_out = [(predictor, split.calibration)]
    if split.folds:
        held_out = list(zip(predictor.cross_fitted, split.folds, strict=True))
    folds, predictions = [], []
    most = most_positions(data.schema, MOST_POSITIONS) // len(held_out)
    for without_rows, rows in held_out:
        places, y = data.sample_positions(rows, most)
        p = without_rows.predict_rows(data, rows).take(places).kept() if len(rows) else None
        is_extra = np.isin(rows, split.oversampled) if len(split.oversampled) else None
        examples = data.inputs_of(rows), y, data.errors_of(rows), data.row_hashes[rows]
        folds.append(Fold(without_rows, *examples, _summary(data.schema, p, y), is_extra, places))
        predictions.append(p)
    recalibration = recalibrate_on(folds, predictions, predictor.config)
    if (factor := _widening(predictor, folds)) > 1:
        recalibration = recalibration._replace(temperature=recalibration.temperature * factor)
    return Calibration(recalibration, tuple(folds))


def recalibration_of_folds(predictor: Predictor, calibration: Calibration) -> Recalibration:
    """That which suits the folds' own predictors."""
    found = calibration.recalibration
    return found._replace(temperature=found.temperature / _widening(predictor, calibration.folds))


def _widening(predictor: Predictor, folds: Sequence[Fold]) -> float:
    """The factor that keeps a curve's sds from falling far below those that the folds have tested.

    Without noise a network's sds fall as long as it trains, and faster than its errors do. So
    they depend on where it stopped, which a few rows can change.
    """
    config, has_many = predictor.config, len(predictor.schema.targets) >= MANY_TARGETS
    if len(folds) < 2 or not (has_many and config.is_stack) or config.recalibration == "none":
        return 1.0
    x = take_rows(folds[0].x, slice(COMPARED_ROWS))  # All but the first fold trained on these.
    predictions: list[Any] = [predictor.predict(x), *(f.predictor.predict(x) for f in folds[1:])]
    own, *others = (p.std for p in predictions)
    with np.errstate(invalid="ignore", divide="ignore"):  # A constant target may have no sd.
        return max(1.0, float(np.nanmedian(np.array(others) / own)) / MOST_GAIN)


def most_positions(schema: Schema, limit: int) -> int:
    """`limit`, or fewer if there are so many classes that their probabilities would fill memory."""
    return min(limit, MOST_PROBABILITIES // len(schema.classes or schema.targets))


def recalibrate_on(
    folds: Sequence[Fold], predictions: Sequence[Any], config: Config
) -> Recalibration:
    """Fit a recalibration to the folds' random rows, given predictions for all their rows."""
    sampled, truths, schema = [], [], folds[0].predictor.schema
    for fold, p in zip(folds, predictions, strict=True):
        if fold.is_random.any():
            sampled.append(p if fold.is_extra is None else p.take(np.flatnonzero(fold.is_random)))
            truths.append(schema.truth(fold.y[fold.is_random]))
    kind = config.recalibration
    is_plain = schema.classes or schema.positions or kind == "none"
    if is_plain or sum(map(len, sampled)) < MIN_ROWS:
        found = fit_recalibration(kind, sampled, truths)
    else:
        found = _with_noise(_for_numbers(config, sampled, truths), folds, sampled)
    if not config.noiseless:
        return found
    basis = "none, as declared, so all the error is epistemic"
    return found._replace(noise_weight=np.zeros(len(schema.targets)), noise_basis=basis)


def _for_numbers(config: Config, p: list[Any], y: list[np.ndarray]) -> Recalibration:
    """With a correlation, unless the user has chosen a likelihood for few targets, or one that
    learns it."""
    first, kind = p[0], config.recalibration
    if is_curve(first.parts) and kind == "temperature" and first.errors is None:
        return fit_curve(p, y)
    found = fit_recalibration(kind, p, y)
    is_open = config.is_stack and config.likelihood is None
    is_learned = any(isinstance(part.likelihood, FullCovariance) for part in first.parts)
    if is_learned or first.targets < (2 if is_open else MANY_TARGETS):
        return found
    return found._replace(joint=fit_copula(list(map(found.apply, p)), y))


def _with_noise(found: Recalibration, folds: Sequence[Fold], p: list[Any]) -> Recalibration:
    repeats = [repeats_among(fold.x, fold.y) for fold in folds]
    if p[0].draws < 2 or sum(len(each.counts) for each in repeats) < LEAST_SETTINGS:
        return found
    weight, basis = measure_noise(list(map(found.apply, p)), [fold.y for fold in folds], repeats)
    return found._replace(noise_weight=weight, noise_basis=basis)


def _summary(schema: Schema, p: Any, y: np.ndarray) -> np.ndarray:
    if p is None:
        return np.empty((0, len(schema.classes or schema.targets)))
    return p.probs if schema.classes else Band.from_prediction(p, "scaled").scores(y)


@dataclasses.dataclass(frozen=True, eq=False)
class Conformal:
    """Intervals or sets for some new rows, at any coverage."""

    folds: Sequence[Fold]
    x: Inputs  # the new rows
    predictions: Sequence[Any]  # for them, from each fold's predictor

    @property
    def schema(self) -> Schema:
        return self.folds[0].predictor.schema

    def interval(
        self,
        coverage: float,
        score: str = "scaled",
        joint: bool = False,
        groups: ByRow | None = None,
        weights: ByRow | None = None,
    ) -> Bounds:
        if self.schema.classes:
            raise InputError("Classes have no intervals. Use prediction_set.")
        level, pooled = for_targets(coverage, len(self.schema.targets), score, joint)
        bands = [Band.from_prediction(p.flat, score, level) for p in self.predictions]
        scores = [pooled(fold.scores(score, level)) for fold in self.folds]
        lower, upper = widen(bands, scores, level, self._by_row(groups), self._by_row(weights))
        return self.predictions[0].shaped(lower), self.predictions[0].shaped(upper)

    def sets(self, coverage: float, **options: Any) -> np.ndarray:
        if not self.schema.classes:
            raise InputError("Numbers have no prediction sets. Use interval.")
        sets = self._rule(**options).sets(
            [p.probs.reshape(-1, len(p.classes)) for p in self.predictions],
            [fold.summary for fold in self.folds],
            [fold.labels for fold in self.folds],
            coverage,
            ~np.concatenate([fold.is_random for fold in self.folds]),
            self._units,
        )
        return self.predictions[0].shaped(sets)

    def thin_classes(self, coverage: float, **options: Any) -> tuple:
        """The classes with too few rows for those sets to cover each on its own."""
        labels, classes = [fold.labels for fold in self.folds], self.schema.classes or ()
        return self._rule(**options).thin_classes(labels, classes, coverage, self._units)

    def sets_with_warning(self, coverage: float, **options: Any) -> np.ndarray:
        sets = self.sets(coverage, **options)
        warn(thin_note(self.thin_classes(coverage, **options), coverage), stacklevel=3)
        return sets

    @property
    def _units(self) -> np.ndarray | None:
        """For the calibration positions of all folds, numbers that are equal within a row."""
        if not self.schema.positions:
            return None
        folds = self.folds
        return np.concatenate([fold.units * len(folds) + k for k, fold in enumerate(folds)])

    def _rule(self, groups: ByRow | None = None, **options: Any) -> SetRule:
        is_per_class = self.folds[0].predictor.config.sets == "per_class"
        options.setdefault("per_class", "auto" if is_per_class else False)
        return SetRule(groups=self._by_row(groups), **options)

    def _by_row(self, given: ByRow | None) -> tuple[np.ndarray, np.ndarray] | None:
        """Its values for the calibration rows, and for the new rows."""
        if given is None:
            return None
        if not self.schema.is_table or not (isinstance(given, str) or callable(given)):
            raise InputError(
                "groups and weights take a feature's name, or a function of a frame of the "
                "features. For arrays of them, use uqflax.conformal."
            )
        # In one frame, so that a function which bins or normalises treats all rows alike.
        frame = self.schema.frame(np.concatenate([*(fold.x for fold in self.folds), self.x]))
        values = given(frame) if callable(given) else frame[find_columns([given], frame.columns)[0]]
        require_same_rows(frame=frame, result=values)
        values = as_array(values, "result")
        if values.shape != (len(frame),):
            raise InputError("A function for groups or weights must give one value for each row.")
        of_folds, of_new = np.split(values, [len(frame) - num_rows(self.x)])
        return of_folds, of_new
