"""`fit` as scikit-learn estimators. Importing this module needs scikit-learn."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from uqflax.calibration import MIN_ROWS
from uqflax.data.splits import MIN_TRAINING_ROWS, Splits
from uqflax.engine.training import Training
from uqflax.errors import InputError, UqflaxWarning
from uqflax.model.config import Config, Scaling
from uqflax.model.fit import fit
from uqflax.tables.containers import (
    as_array,
    as_pandas,
    column_names,
    require_same_rows,
    row_labels,
)
from uqflax.tables.names import listing

CHECKS = {"dtype": float, "ensure_min_samples": MIN_TRAINING_ROWS}


def _with_names(values: Any, name: str) -> Any:
    """scikit-learn would drop a mask, and the names of most containers but a data frame."""
    if (named := as_pandas(values, name)) is not None:
        return named
    return as_array(values, name) if np.ma.isMaskedArray(values) else values


def _numeric_labels(X: Any) -> list[Any]:
    is_numbered = isinstance(X, pd.DataFrame) and X.columns.inferred_type != "string"
    return X.columns.tolist() if is_numbered else []


class _Estimator(BaseEstimator):
    _labels: Sequence[Any] = ()  # of the fit's columns, where they are not text
    _targets: Sequence[Any] = ()

    def __init__(
        self,
        method: Any = Config.method,
        *,
        network: Any = None,
        likelihood: Any = None,
        training: Training | None = None,
        splits: Splits | None = None,
        scaling: Scaling | None = None,
        recalibration: str = Config.recalibration,
        random_state: Any = Config.seed,
    ):
        self.method = method
        self.network = network
        self.likelihood = likelihood
        self.training = training
        self.splits = splits
        self.scaling = scaling
        self.recalibration = recalibration
        self.random_state = random_state

    def predictive(self, X: Any) -> Any:
        """The calibrated `Predictive`, with its quantiles and the parts of its uncertainty."""
        check_is_fitted(self)
        X = _with_names(X, "X")
        # scikit-learn compares names only where they are text.
        given, fitted = _numeric_labels(X), self._labels
        if given and fitted and given != fitted:
            raise InputError(f"X must have the columns {listing(fitted)}, in that order.")
        return self.model_.predict(validate_data(self, X, reset=False, dtype=float))

    def _validated(self, X: Any, y: Any, **checks: Any) -> tuple[np.ndarray, np.ndarray]:
        groups = getattr(self.splits, "groups", None)
        if isinstance(groups, str):
            raise InputError("Every column of X is an input here. Give the groups' values instead.")
        require_same_rows(X=X, y=row_labels(y), groups=row_labels(groups))
        X, y = _with_names(X, "X"), _with_names(y, "y")
        names = column_names(y, "y")
        self._labels, self._targets = _numeric_labels(X), names and (_numeric_labels(y) or names)
        return validate_data(self, X, y, **checks, **CHECKS)

    def _paired(self, X: Any, y: Any, sample_weight: Any) -> tuple[Any, Any, Any]:
        """The arguments of `score`, with the targets in the order of the fit."""
        check_is_fitted(self)
        require_same_rows(X=X, y=row_labels(y), sample_weight=sample_weight)
        targets = self._targets if len(self._targets) > 1 else None
        return X, as_array(y, "y", targets), _with_names(sample_weight, "sample_weight")

    def _fit(self, X: np.ndarray, y: np.ndarray, task: str) -> Self:
        options = self.get_params(deep=False)
        seed = options.pop("random_state")
        if not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31)
        if self.splits is None and len(X) < MIN_ROWS:  # too few to hold any out
            options["splits"] = Splits(test_fraction=0.0, calibration_fraction=0.0)
            options["recalibration"] = "none"
            warnings.warn(
                f"{len(X)} rows are too few to calibrate on.", UqflaxWarning, stacklevel=3
            )
        self.model_ = fit(X, y, task=task, seed=seed, progress=False, **options)
        return self


class Regressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """The parameters are those of `fit`; `random_state` is its seed, and `model_` its result."""

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._validated(X, y, multi_output=True, y_numeric=True)
        return self._fit(X, y, "regression")

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean; with `return_std` also the total sd, which includes the noise."""
        p = self.predictive(X)
        return (p.mean, p.std) if return_std else p.mean

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² of the mean."""
        return super().score(*self._paired(X, y, sample_weight))


class Classifier(ClassifierMixin, _Estimator):
    """As `Regressor`. `model_` knows each class by its place in `classes_`."""

    def fit(self, X: Any, y: Any) -> Self:
        X, y = self._validated(X, y)
        check_classification_targets(y)
        self.classes_, indices = np.unique(y, return_inverse=True)
        return self._fit(X, indices, "classification")

    def predict_proba(self, X: Any) -> np.ndarray:
        return self.predictive(X).probs

    def predict(self, X: Any) -> np.ndarray:
        best = self.predict_proba(X).argmax(axis=1)
        return self.classes_[best]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        return super().score(*self._paired(X, y, sample_weight))
