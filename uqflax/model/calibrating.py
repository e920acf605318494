"""What held-out rows give a model: its recalibration, and its conformal intervals or sets."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from uqflax.calibration import AT_BOUND, by_fold, fit_cdf_map, fit_temperature, is_at_bound
from uqflax.conformal.bands import Band, Bounds
from uqflax.conformal.intervals import widen
from uqflax.conformal.sets import SetRule
from uqflax.conformal.thresholds import each_target
from uqflax.data.arrays import as_array, require_same_rows
from uqflax.data.dataset import Dataset
from uqflax.data.names import find_columns
from uqflax.data.rare_classes import thin_note
from uqflax.data.schema import Schema
from uqflax.errors import InputError, warn
from uqflax.model.predictor import Predictor
from uqflax.predictive import Predictive

# With fewer than these, a fitted temperature is more noise than signal.
MIN_TEMPERATURE_ROWS = 20
MIN_MISTAKES = 5
# Mistakes are what bounds a temperature from below, and a few mild ones let it fall to nothing. So
# the prior sd of its logarithm is this times the root of their number.
PRIOR_SD_A_MISTAKE = 0.12
# The most nats that one row may cost: a probability of one in a million, or an error of 10 sds.
CLASS_CAP, NUMBER_CAP = 14.0, 50.0
NO_TEMPERATURE = "No temperature was fitted"

# A feature's name, or a function from a data frame of the features to a value for each row.
ByRow = str | Callable[[pd.DataFrame], Any]


class Fold(NamedTuple):
    """Calibration rows, with a predictor that never saw them and has no recalibration.

    Conformal scores use it as it is, so the same rows can fit a temperature at no cost to the
    guarantee. A split has one fold, whose predictor is the model's; cross-fitting has several.
    """

    predictor: Predictor
    x: np.ndarray  # as in `Dataset`
    y: np.ndarray
    errors: np.ndarray | None
    hashes: np.ndarray
    summary: np.ndarray  # scaled scores, or probabilities: all that the usual request needs
    is_extra: np.ndarray | None = None  # (rows,) chosen for being of a rare class, not at random

    @classmethod
    def of(
        cls, predictor: Predictor, data: Dataset, rows: np.ndarray, extra: Any = ()
    ) -> tuple[Self, Any]:
        """The fold, and its prediction for its own rows. `extra` are some of those rows."""
        x, y, errors = data.x[rows], data.y[rows], data.errors_of(rows)
        p, classes = predictor.predict(x, errors) if len(rows) else None, data.schema.classes
        if p is None:
            summary = np.empty((0, len(classes or data.schema.targets)))
        else:
            summary = p.probs if classes else Band.of(p, "scaled").scores(y)
        is_extra = np.isin(rows, extra) if len(extra) else None
        return cls(predictor, x, y, errors, data.row_hashes[rows], summary, is_extra), p

    @property
    def labels(self) -> np.ndarray:
        """(rows,) class indices."""
        return self.y[:, 0].astype(int)

    @property
    def is_random(self) -> np.ndarray:
        """(rows,) True for those that are a sample of the data, with its mix of classes."""
        return np.ones(len(self.x), bool) if self.is_extra is None else ~self.is_extra

    def scores(self, score: str, coverage: float) -> np.ndarray:
        if score == "scaled" or not len(self.x):
            return self.summary
        return Band.of(self.predictor.predict(self.x, self.errors), score, coverage).scores(self.y)


def recalibrated(
    predictor: Predictor, kind: str, held_out: Sequence[tuple[Fold, Any]]
) -> tuple[Predictor, str | None]:
    """The predictor with a recalibration fitted on these folds if they allow one, and a note."""
    schema, rows = predictor.schema, sum(fold.is_random.sum() for fold, _ in held_out)
    if kind == "none" or not rows:
        return predictor, None
    if rows < MIN_TEMPERATURE_ROWS:
        return predictor, f"{NO_TEMPERATURE}: that takes {MIN_TEMPERATURE_ROWS} rows."
    predictions = [
        p if fold.is_extra is None else fold.predictor.predict(fold.x[fold.is_random])
        for fold, p in held_out
    ]
    truths = [schema.truth(fold.y[fold.is_random]) for fold, _ in held_out]
    if schema.classes and (mistakes := _mistakes(predictions, truths)) < MIN_MISTAKES:
        why = f"that takes {MIN_MISTAKES} misclassified rows, and there are {mistakes}"
        return predictor, f"{NO_TEMPERATURE}: {why}."
    temperature = temperature_for(schema, predictions, truths)
    tempered = [p.tempered(temperature) for p in predictions]
    cdf_map = fit_cdf_map(tempered, truths) if kind == "cdf" else None
    note = AT_BOUND if is_at_bound(temperature) else None
    return dataclasses.replace(predictor, temperature=temperature, cdf_map=cdf_map), note


def temperature_for(schema: Schema, p: Any, y: Any) -> np.ndarray:
    """`fit_temperature`, such that neither one wild row nor a few mistakes can set it."""
    if not schema.classes:
        return fit_temperature(p, y, NUMBER_CAP)
    return fit_temperature(p, y, CLASS_CAP, PRIOR_SD_A_MISTAKE * max(_mistakes(p, y), 1) ** 0.5)


def _mistakes(p: Any, y: Any) -> int:
    return sum(
        (part.probs.argmax(axis=1) != part.indices(truth)).sum() for part, truth in by_fold(p, y)
    )


@dataclasses.dataclass(frozen=True, eq=False)
class Conformal:
    """Intervals or sets for some new rows, at any coverage."""

    folds: Sequence[Fold]
    x: np.ndarray  # the new rows, as in `Dataset`
    predictions: Sequence[Any]  # for them, from each fold's predictor
    kind: str = "marginal"  # of the default sets, as `Config.sets`

    @classmethod
    def of(
        cls,
        folds: Sequence[Fold],
        x: np.ndarray,
        errors: Any = None,
        p: Predictive | None = None,
        kind: str = "marginal",
    ) -> Self:
        """`p` may give the model's own prediction for `x`, which a split then need not repeat."""
        if p is not None and len(folds) == 1:
            return cls(folds, x, [p.uncalibrated()], kind)
        return cls(folds, x, [fold.predictor.predict(x, errors) for fold in folds], kind)

    @classmethod
    def within_fold(cls, own: Fold, p: Predictive, others: Sequence[Fold], kind: str) -> Self:
        """Sets for a fold's own rows, which only its own predictor may judge.

        Folds can differ vastly in confidence, so the overall threshold is this fold's alone. A
        class's own threshold takes its rows from all folds, as the model's sets do.
        """
        lent = [fold._replace(is_extra=np.ones(len(fold.x), bool)) for fold in others]
        return cls([own, *lent], own.x, [p] * (1 + len(lent)), kind)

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
        level = each_target(coverage, len(self.schema.targets)) if joint else coverage
        bands = [Band.of(p, score, level) for p in self.predictions]
        scores = [fold.scores(score, level) for fold in self.folds]
        return widen(bands, scores, level, self._by_row(groups), self._by_row(weights))

    def sets(self, coverage: float, **options: Any) -> np.ndarray:
        if not self.schema.classes:
            raise InputError("Numbers have no prediction sets. Use interval.")
        rule = self._rule(**options)
        own, labels = [f.summary for f in self.folds], [f.labels for f in self.folds]
        is_extra = ~np.concatenate([fold.is_random for fold in self.folds])
        return rule.sets([p.probs for p in self.predictions], own, labels, coverage, is_extra)

    def thin_classes(self, coverage: float, **options: Any) -> tuple:
        """The classes with too few rows for those sets to cover each on its own."""
        labels, classes = [fold.labels for fold in self.folds], self.schema.classes or ()
        return self._rule(**options).thin_classes(labels, classes, coverage)

    def sets_with_warning(self, coverage: float, **options: Any) -> np.ndarray:
        sets = self.sets(coverage, **options)
        warn(thin_note(self.thin_classes(coverage, **options), coverage), stacklevel=3)
        return sets

    def _rule(self, groups: ByRow | None = None, **options: Any) -> SetRule:
        options.setdefault("per_class", "auto" if self.kind == "per_class" else False)
        return SetRule(groups=self._by_row(groups), **options)

    def _by_row(self, given: ByRow | None) -> tuple[Any, Any] | None:
        """Its values for the calibration rows, and for the new rows."""
        if given is None:
            return None
        if self.schema.shape or not (isinstance(given, str) or callable(given)):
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
        own, new = np.split(values, [len(frame) - len(self.x)])
        return own, new
