import numpy as np
import pytest

from uqflax.data import preprocessing
from uqflax.data.dataset import Dataset
from uqflax.data.scaling import Scaler


def with_outliers(shape):
    rng = np.random.default_rng(0)
    x, y = rng.uniform(size=(200, *shape)), rng.uniform(1, 2, 200)
    x[4, ..., 1], y[9] = -9999, 1e6
    return Dataset.read(x, y)


@pytest.mark.parametrize(("shape", "name"), [((2,), "'x1'"), ((3, 2), "channel 1")])
def test_a_stray_input_sets_no_scale_and_is_named(shape, name):
    data = with_outliers(shape)
    assert preprocessing.outlier_rows(data).tolist() == [4]
    (note,) = preprocessing.input_outlier_notes(data)
    assert f"{name} is -9999 in row 5. Left out 1 row(s)" in note
    robust, plain = (preprocessing.fit_x_scaler(data, data.usable, robust=r) for r in (True, False))
    assert robust.scale[1] == pytest.approx(np.delete(data.x[..., 1], 4, axis=0).std())
    assert plain.scale[1] == pytest.approx(data.x[..., 1].std())
    assert "is clipped" in preprocessing.new_outlier_notes(data, robust)[0]
    assert "used as it is" in preprocessing.new_outlier_notes(data, plain)[0]


@pytest.mark.parametrize("logged", [None, np.array([True])])
def test_a_target_outlier_is_named_in_its_own_units(logged):
    (note,) = preprocessing.target_outlier_notes(with_outliers((2,)), logged)
    assert "'y' is 1000000 in row 10" in note


def test_values_that_scaling_merges_are_named():
    data = Dataset.read({"wide": [0, 1, 2, 1e12], "narrow": [0, 1, 2, 5]}, [1, 2, 3, 4])
    x_scaler = preprocessing.fit_x_scaler(data, data.usable)
    (note,) = preprocessing.merged_value_notes(data, data.usable, x_scaler, Scaler.identity(1))
    assert "'wide'" in note
