import numpy as np
import pytest

import uqflax as uq
from uqflax.calibration import Recalibration
from uqflax.model.noise import measure_noise, repeats_among, z_of_parts
from uqflax.predictive import RegressionPredictive


def repeated(error, noise, settings=400, repeats=3):
    """Inputs, targets, and a prediction whose total is right, but calls 4% of it epistemic."""
    rng, total = np.random.default_rng(0), np.hypot(error, noise)
    x = np.arange(settings * repeats)[:, None] // repeats
    y = rng.normal(0, error, settings)[x] + rng.normal(0, noise, x.shape)
    means = 0.2 * total * np.array([-1, 1])[:, None] + np.zeros(len(x))
    return x, y, RegressionPredictive.from_normals(means, np.full_like(means, 0.96**0.5 * total))


@pytest.mark.parametrize(("error", "noise"), [(1, 1), (1, 0.1), (0.5, 1)])
def test_repeats_tell_the_noise_from_the_error_of_the_mean(error, noise):
    x, y, p = repeated(error, noise)
    repeats = repeats_among(x, y)
    weight, words = measure_noise([p], [y], [repeats])
    divided = Recalibration(noise_weight=weight).apply(p)
    np.testing.assert_allclose(divided.epistemic_std, error, rtol=0.15)
    np.testing.assert_allclose(divided.aleatoric_std, noise, rtol=0.1)
    np.testing.assert_allclose(np.hypot(divided.epistemic_std, divided.aleatoric_std), p.std)
    np.testing.assert_allclose(np.std(z_of_parts(divided, y, repeats), axis=1), 1, rtol=0.1)
    assert words.startswith("measured at 400 repeated inputs: it is")


def test_it_says_when_the_repeats_are_too_few():
    x, y, p = repeated(0.1, 1, settings=20)
    assert "too few" in measure_noise([p], [y], [repeats_among(x, y)])[1]


@pytest.mark.parametrize("decimals", [0, 8])
def test_copies_of_a_row_are_no_sign_that_there_is_no_noise(decimals):
    x, y, _ = repeated(1, 0)
    assert not len(repeats_among(x, y.round(decimals)).rows)


def test_a_fit_divides_its_error_as_the_repeats_show():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (200, 2)).repeat(3, axis=0)
    new, options = rng.uniform(-1, 1, (1000, 2)), {"training": uq.Training(steps=100)}

    def exact(x):
        return x[:, 0] + 0.3 * np.sin(25 * x[:, 1])  # The ripples are never learned.

    y = rng.normal(exact(x), 0.1)
    model = uq.fit(x, y, progress=False, **options)
    for p in model.predict(new), model.as_function()(new):
        assert 0.8 < np.linalg.norm(p.mean - exact(new)) / np.linalg.norm(p.epistemic_std) < 1.25
        assert 0.08 < np.mean(p.aleatoric_std) < 0.125
    parts = [check for check in model.verdict.checks if check.name in ("noise", "epistemic")]
    assert [check.failed for check in parts] == [False, False]

    wrong = uq.fit(x, y, noiseless=True, progress=False, **options)
    assert "noise" in [check.name for check in wrong.verdict.checks if check.failed]


def test_classes_cannot_be_noiseless():
    with pytest.raises(uq.InputError, match="noiseless is for numbers"):
        uq.fit(np.random.default_rng(0).random((60, 2)), ["a", "b"] * 30, noiseless=True)
