import numpy as np
import pytest

import uqflax as uq
from tests import small
from uqflax.model import predictor
from uqflax.predictive import distribution

X, Y = small.curve(100, seed=1)


def test_predictions_match_each_member_alone(model):
    x, y = (values[model.rows.train] for values in small.curve())
    standard = np.float32((X - x.mean(axis=0)) / x.std(axis=0))
    means, raw = np.transpose([member(standard) for member in model.networks()], (2, 0, 1))
    p, factor = model.predict(X), y.std() * model.temperature
    assert p.mean == pytest.approx(y.mean() + y.std() * means.mean(axis=0))
    assert p.epistemic_std == pytest.approx(factor * means.std(axis=0), abs=1e-4)
    variances = (np.logaddexp(0, raw) + 1e-4) ** 2
    assert p.aleatoric_std == pytest.approx(factor * np.sqrt(variances.mean(axis=0)), rel=1e-4)


def test_lazy_chunks_equal_held_outputs(model, monkeypatch):
    held = model.predict(X)
    expected = held.mean, held.std, held.log_prob(Y)
    monkeypatch.setattr(distribution, "HELD_VALUES", 0)
    monkeypatch.setattr(distribution, "CHUNK_VALUES", 32 * 6)
    monkeypatch.setattr(predictor, "CPU_VALUES", 1)
    lazy = model.predict(X)
    np.testing.assert_allclose((lazy.mean, lazy.std, lazy.log_prob(Y)), expected, rtol=1e-4)


def test_far_rows_are_flagged_and_stay_finite(model):
    far = [[0, 0], [5, 0], [0, -1e30]]
    assert model.extrapolating(far).tolist() == [False, True, True]
    assert np.isfinite(model.interval(far)).all()
    assert model.extrapolating(small.curve(2000, seed=1)[0]).mean() < 0.04


def test_the_wrong_question_is_refused(model):
    with pytest.raises(uq.InputError, match="Use interval"):
        model.prediction_set(X)
    with pytest.raises(uq.InputError, match=r"Pass shape \(rows, 2\)"):
        model.predict([0.1, 0.2])
    with pytest.raises(uq.InputError, match="saw no missing value"):
        model.predict([[0.1, np.nan]])


def test_fifty_row_counts_compile_a_handful_of_times(model, compilations):
    x = small.curve(500)[0]
    for rows in range(10, 501, 10):
        assert model.predict(x[:rows]).std.shape == (rows,)
    assert len(compilations) <= 6  # the network and the moments, for 32, 128 and 512 rows


def test_recalibrating_warns_if_it_fits_no_temperature(model):
    with pytest.warns(uq.UqflaxWarning, match="No temperature was fitted"):
        assert model.recalibrate(X[:2], Y[:2]).temperature == 1
