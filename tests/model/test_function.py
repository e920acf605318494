import jax
import numpy as np
import pytest

import uqflax as uq
from tests import small

X = small.curve(20, seed=1)[0]


def test_it_equals_predict_under_jit_and_vmap(model):
    function, p = model.as_function(), model.predict(X)
    for result in (function(X), jax.jit(jax.vmap(function))(X)):
        for name, values in result._asdict().items():
            np.testing.assert_allclose(values, getattr(p, name), rtol=1e-3)
    with pytest.raises(uq.InputError, match=r"must end in \(2,\)"):
        function(X.T)


def test_its_gradient_is_the_slope_of_predict(model):
    function, steps = model.as_function(), 0.01 * np.eye(2)
    gradient = jax.jit(jax.grad(lambda x: function(x).mean + function(x).std))(X[0])
    after, before = (model.predict(X[0] + side * steps) for side in (1, -1))
    slope = (after.mean + after.std - before.mean - before.std) / 0.02
    np.testing.assert_allclose(gradient, slope, rtol=5e-3)


def test_julian_dates_need_float64():
    x, y = small.curve()
    model = small.fit(x + 2459000.12345, y)
    with pytest.raises(uq.InputError, match=r"float32 cannot resolve 'x0'.*jax_enable_x64"):
        model.as_function()
    with jax.enable_x64(True):
        mean = model.as_function()(X + 2459000.12345).mean
    np.testing.assert_allclose(mean, model.predict(X + 2459000.12345).mean, rtol=1e-6)


def test_a_log_target_beyond_float32_is_refused():
    x, y = small.curve()
    model = small.fit(x, 1e40 * y, scaling=uq.Scaling(log_targets="y"))
    with pytest.raises(uq.InputError, match="float32 cannot resolve 'y'"):
        model.as_function()


def test_classes_categories_and_gaps():
    frame = small.table().assign(alloy=["tin", "brass"] * 100)
    frame.loc[::7, "radius"] = np.nan
    model = small.fit(frame, small.labels(frame.pop("energy")))
    codes = np.column_stack([frame.mass, frame.radius, frame.alloy == "tin"])[:8]
    codes[6, 2], codes[7, 0] = 2, np.nan  # what `predict` refuses
    probs = np.asarray(model.as_function()(codes).probs)
    np.testing.assert_allclose(probs[:6], model.predict(frame[:6]).probs, atol=1e-5)
    assert np.isnan(probs[6:]).all()


def test_further_rows_compile_nothing(model, compilations):
    function = model.as_function()
    function(X[0])
    compilations.clear()
    assert len({float(function(row).mean) for row in X}) == len(X)
    assert not compilations
