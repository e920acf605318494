import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

import uqflax as uq
from tests import small
from uqflax.sklearn import Classifier, Regressor

# Each new shape compiles for seconds, so by default only the checks that train nothing are run.
CHEAP = ("cloneable", "repr", "tags", "no_attributes", "default_constructible", "_params", "unfit")
CHEAP += ("mixin_order", "empty_data", "complex_data", "fit1d", "1sample", "y_no_nan", "y_none")
# Holding no rows out spares the compilations of calibrating and judging.
SETTINGS = small.SETTINGS | {"splits": uq.Splits(test_fraction=0.0, calibration_fraction=0.0)}


@parametrize_with_checks([Regressor(**SETTINGS), Classifier(**SETTINGS)])
def test_estimator_checks(estimator, check):
    if not (os.environ.get("UQFLAX_TEST_ALL") or any(s in check.func.__name__ for s in CHEAP)):
        pytest.skip("Set UQFLAX_TEST_ALL=1.")
    check(estimator)


def test_a_pipeline_gives_the_numbers_of_fit(model):
    (x, y), (new, _) = small.curve(), small.curve(20, seed=1)
    pipeline = make_pipeline(FunctionTransformer(np.negative), Regressor(**small.SETTINGS))
    mean, std = pipeline.fit(-x, y).predict(-new, return_std=True)
    np.testing.assert_array_equal(mean, model.predict(new).mean)
    np.testing.assert_array_equal(std, model.predict(new).std)


def test_probabilities_follow_the_order_of_the_classes():
    x, y = small.curve()
    labels = np.where(y > 54, "NA", np.where(y > 46, "10", "9"))  # A table would misread these.
    classifier = Classifier(**small.SETTINGS, recalibration="none").fit(x, labels)
    assert list(classifier.classes_) == ["10", "9", "NA"]
    assert list(classifier.predict_proba([[0, 0], [-1, -1], [1, 1]]).argmax(axis=1)) == [0, 1, 2]
    assert classifier.score(x, labels) > 0.85


def test_a_few_rows_are_fitted_with_a_warning():
    regressor = Regressor(**small.SETTINGS | {"splits": None}, random_state=None)
    with pytest.warns(uq.UqflaxWarning, match="12 rows are too few to calibrate"):
        regressor.fit(*small.curve(12))
    assert len(regressor.model_.rows.train) == 12


def test_names_masks_and_indexes_are_heeded():
    x, y = small.table()[["mass", "radius"]], small.table().energy
    regressor = Regressor(**small.SETTINGS).fit(x.to_records(index=False), y)
    np.testing.assert_array_equal(regressor.predict(x.to_dict("records")), regressor.predict(x))
    swapped = x[["radius", "mass"]]
    for given in (pa.table(swapped), list(swapped.itertuples(index=False))):
        with pytest.raises(ValueError, match="same order"):
            regressor.predict(given)
    for method in (regressor.score, regressor.fit):
        with pytest.raises(ValueError, match="indexes"):
            method(x, y[::-1])
        with pytest.raises(ValueError, match="NaN"):
            method(x, np.ma.masked_greater(y, 55))
    numbered = pd.DataFrame(x.to_numpy())
    with pytest.raises(ValueError, match="in that order"):
        regressor.fit(numbered, y).predict(numbered[[1, 0]])
