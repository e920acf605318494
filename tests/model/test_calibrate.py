import dataclasses

import numpy as np
import pytest

import uqflax as uq
from tests import small
from uqflax.model.evaluate import check_new_rows

X, Y = small.curve(2000, seed=1)
SECOND = small.curve(2000, seed=2)


def covered(bounds, y):
    return (bounds[0] <= y) & (y <= bounds[1])


def noisier(x, y, sd):
    return x, y + np.random.default_rng(len(y)).normal(0, sd, len(y))


@pytest.mark.parametrize("score", ["scaled", "absolute", "quantile"])
def test_intervals_come_from_the_calibration_rows_before_any_temperature(model, score):
    x, y = (a[model.rows.calibration] for a in small.curve())
    new, held_out = (model.predict(rows).uncalibrated() for rows in (X[:20], x))
    expected = uq.conformal.interval(new, held_out, y, 0.8, score=score)
    np.testing.assert_allclose(model.interval(X[:20], 0.8, score=score), expected)


def test_a_function_sees_old_and_new_rows_alike(model):
    def raw(frame):
        return np.exp(frame.iloc[:, 0])

    x = X[X[:, 0] > 0.5][:20]
    normalised = model.interval(x, 0.8, weights=lambda frame: raw(frame) / raw(frame).sum())
    np.testing.assert_allclose(normalised, model.interval(x, 0.8, weights=raw))
    with pytest.raises(uq.InputError, match="one value for each row"):
        model.interval(x, groups=lambda _: [0] * 20)
    with pytest.raises(uq.InputError, match="different pandas indexes"):
        model.interval(x, weights=lambda frame: raw(frame).sort_values())
    with pytest.raises(uq.InputError, match="eight"):
        model.interval(x, weights=lambda frame: np.ma.masked_less(raw(frame).to_numpy(), 1))


def test_groups_are_each_covered(model):
    (x, y), (new, truth) = (noisier(x, y, 8 * (x[:, 0] > 0)) for x, y in (SECOND, (X, Y)))
    bounds = model.recalibrate(x[:1999], y[:1999]).interval(new, groups=lambda f: f.iloc[:, 0] > 0)
    for group in new[:, 0] > 0, new[:, 0] <= 0:
        assert covered(bounds, truth)[group].mean() == pytest.approx(0.9, abs=0.04)


def test_recalibration_follows_new_noise(model):
    (x, y), (new, truth) = noisier(*(a[:500] for a in SECOND), 3), noisier(X, Y, 3)
    assert model.tested(new, truth).verdict.status == "fail"
    notes = ("Scaling merges many values of 'temperature'.", "No temperature was fitted: why.")
    noted = dataclasses.replace(model, predictor=model.predictor.replace(notes=notes[:1]))
    again = small.with_recalibration(noted, note=notes[1]).recalibrate(x, y)
    assert (again.verdict.status, again.notes) == ("too little data", notes[:1])
    metrics = again.evaluate(new, truth)
    assert metrics["z_std"] == pytest.approx(1, abs=0.08)
    assert metrics["coverage"] == pytest.approx(0.9, abs=0.035)
    assert again.predict(new).mean == pytest.approx(model.predict(new).mean)


def test_training_rows_cannot_recalibrate(model):
    with pytest.warns(uq.UqflaxWarning), pytest.raises(uq.InputError, match="new rows"):
        model.recalibrate(*small.curve())


def test_a_few_rows_fit_no_temperature_and_rule_nothing_out(model):
    again = model.recalibrate(X[:8], Y[:8])
    assert again.temperature == 1
    assert "takes 20 rows" in again.notes[-1]
    with pytest.warns(uq.UqflaxWarning, match="needs 9 calibration rows and there are 8"):
        assert np.isinf(again.interval(X[:3])).all()


def test_a_cdf_map_survives_saving(model, tmp_path):
    skew = np.random.default_rng(0).exponential(3, 500)
    mapped = model.recalibrate(X[:500], Y[:500] + skew, recalibration="cdf")
    mapped.save(tmp_path / "run")
    loaded, x = uq.load(tmp_path / "run"), SECOND[0][:20]
    np.testing.assert_array_equal(loaded.interval(x), mapped.interval(x))
    np.testing.assert_array_equal(loaded.predict(x).mean, mapped.predict(x).mean)
    assert np.mean(loaded.predict(x).mean - model.predict(x).mean) == pytest.approx(3, abs=0.6)


def test_a_log_target_is_covered_by_positive_bounds():
    x, y = small.curve()
    model = small.fit(x, np.exp(y / 3), scaling=uq.Scaling(log_targets=("y",)))
    bounds = model.recalibrate(SECOND[0], np.exp(SECOND[1] / 3)).interval(X)
    assert bounds[0].min() > 0
    assert covered(bounds, np.exp(Y / 3)).mean() == pytest.approx(0.9, abs=0.025)


def test_known_errors_widen_their_own_rows():
    errors = np.tile([0.1, 5], 1000)
    model = small.fit(*noisier(*small.curve(), errors[:200]), errors=errors[:200])
    (x, y), truth = noisier(*SECOND, errors), Y + np.random.default_rng(0).normal(0, errors)
    bounds = model.recalibrate(x, y, errors=errors).interval(X, errors=errors)
    assert covered(bounds, truth).reshape(-1, 2).mean(axis=0) == pytest.approx(0.9, abs=0.04)


def test_a_feature_that_is_constant_in_a_fold_wrecks_nothing(tmp_path):
    x, y = small.curve(40)
    x = np.column_stack([x, np.where(np.arange(40) == 0, 9e4, 5e4)])
    small.fit(x, y, splits=uq.Splits()).save(tmp_path / "run")
    model = uq.load(tmp_path / "run")
    lower, upper = model.interval(x)
    assert model.metrics["rmse"] < 3
    assert (upper - lower).max() < 100


@pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
def test_rows_that_repeat_by_chance_are_still_new(model):
    def is_mostly_seen(x, y):
        data = small.dataset(x, y)
        return check_new_rows(model.predictor.replace(row_hashes=data.row_hashes), data).is_most

    assert is_mostly_seen(*small.curve())
    assert not is_mostly_seen(np.arange(400).reshape(200, 2) % 4, np.arange(200) % 4.0)


def test_a_temperature_at_its_bound_stays_in_the_notes(model):
    with pytest.warns(uq.UqflaxWarning, match="hit a bound"):
        again = model.recalibrate(X[:100], Y[:100] + 1e6)
    assert "hit a bound" in again.notes[-1]
    assert again.recalibrate(X[:100], Y[:100]).notes == model.notes
