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


def assert_moments_agree(result, p):
    for name in "mean", "std", "epistemic_std", "aleatoric_std":
        np.testing.assert_allclose((getattr(result, name) - getattr(p, name)) / p.std, 0, atol=1e-3)


@pytest.mark.parametrize("size", [1e34, 1e-30])
def test_sizes_whose_squares_float32_lacks(size):
    x, y = small.curve()
    model = small.fit(size * x, size * y)
    result = model.as_function()(size * X)
    assert result.mean.dtype == np.float32 and np.isnan(result.covariance).all()
    assert_moments_agree(result, model.predict(size * X))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
@pytest.mark.parametrize("other", [{"log_targets": "y0"}, {"support": "y0=1e34:9e35"}])
def test_a_stack_of_huge_targets_beside_plain_ones(other, monkeypatch):
    monkeypatch.setattr("uqflax.model.stacking.LEAST_WEIGHT", 0)
    x, y = small.curve()
    first = {"members": 3} | (other if "support" in other else {})
    stack = uq.Stack(candidates={"first": first, "second": first | other | {"weight_decay": 0.1}})
    model = small.fit(x, np.column_stack([1e34 * y, y[::-1]]), method=stack)
    function, p = model.as_function(), model.predict(X)
    assert_moments_agree(result := function(X), p)
    assert np.isnan(result.covariance[:, 0, 0]).all()
    scale = p.std[:, 1:] * p.std
    np.testing.assert_allclose(result.covariance[:, 1] / scale, p.covariance[:, 1] / scale, 0, 1e-3)

    def slopes():
        return np.array(jax.jacrev(lambda x: [a[0] for a in function(x)[:2]])(X[0]))

    narrow = slopes()
    with jax.enable_x64(True):
        np.testing.assert_allclose(narrow, slopes(), rtol=1e-2)
        np.testing.assert_allclose(function(X).covariance[:, 0, 0], p.std[:, 0] ** 2, rtol=1e-3)


@pytest.mark.slow
def test_dropout_keeps_its_masks_in_float64():
    model = small.fit(*small.curve(), method="dropout(passes=5)")
    with jax.enable_x64(True):
        function = model.as_function()
        result, slope = (
            jax.tree.map(np.array, function(X)),
            jax.grad(lambda x: function(x).std)(X[0]),
        )
    assert_moments_agree(result, model.predict(X))
    assert np.isfinite(slope).all()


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
