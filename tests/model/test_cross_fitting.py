import json

import numpy as np
import pytest

import uqflax as uq
from tests import small

CROSSED = uq.Splits(folds=5)


@pytest.fixture(scope="module")
def crossed():
    return small.fit(*small.curve(110), splits=CROSSED)


@pytest.mark.parametrize(("folds", "tables"), [(0, 36), (5, 12)])
def test_the_whole_pipeline_covers_fresh_rows(folds, tables):
    data, (x, y) = small.dataset(*small.curve(99 * tables)), small.curve(500, seed=1)
    splits = CROSSED if folds else uq.Splits(folds=0, test_fraction=0, calibration_fraction=0.2)
    # The temperature cannot matter here, as the next test shows.
    config = small.config().replace(splits=splits, recalibration="none")
    each = np.split(data.usable, tables)
    fits = [(config, splits.divide(rows, 0).replace(stream=k)) for k, rows in enumerate(each)]
    bounds = np.array([model.interval(x) for model in small.fit_each(data, fits)])
    covered = np.mean((bounds[:, 0] <= y) & (y <= bounds[:, 1]))
    assert 0.875 < covered < (0.97 if folds else 0.935)


def test_no_recalibration_moves_an_interval(crossed):
    x = small.curve(20, seed=1)[0]
    plain = small.fit(*small.curve(110), splits=CROSSED, recalibration="none")
    assert plain.temperature == 1 != crossed.temperature
    np.testing.assert_array_equal(plain.interval(x), crossed.interval(x))


def test_small_tables_are_cross_fitted_by_default():
    assert [uq.Splits().resolve(rows).folds for rows in (499, 500)] == [5, 0]
    assert uq.Splits(test_fraction=0.2).resolve(100).folds == 0


def test_every_row_trains_calibrates_and_is_scored(crossed):
    assert len(crossed.rows.train) == crossed.calibration_rows == crossed.verdict.rows == 110
    np.testing.assert_array_equal(crossed.evidence.y[:, 0], small.curve(110)[1])


def test_a_level_that_only_the_folds_cannot_score_is_not_called_infinite(crossed):
    assert "The model can give 99%" in crossed.metrics["targets"]["y"]["levels"]["0.99"]["note"]
    assert np.isfinite(crossed.interval(small.curve(5)[0], 0.99)).all()


def test_a_row_has_no_say_in_its_own_prediction(crossed):
    (x, y), row = small.curve(110), crossed.rows.train[0]
    y[row] += 30
    changed = small.fit(x, y, splits=CROSSED)
    before, after = (m.calibration.folds[0].predictor.predict(x[[row]]) for m in (crossed, changed))
    assert (before.mean, before.std) == (after.mean, after.std)
    assert changed.evidence.mean[row] == pytest.approx(before.mean)
    # Nor does its score set the temperature or the interval that it is judged by.
    others = changed.calibration.folds[1:]
    held_out = [fold.predictor.predict(fold.x) for fold in others]
    temperature = uq.calibration.fit_temperature(held_out, [fold.y for fold in others])
    threshold = uq.conformal.threshold(np.vstack([fold.summary for fold in others]))
    assert changed.evidence.std[row] == pytest.approx(temperature * before.std)
    assert changed.evidence.upper[0.9][row] == pytest.approx(before.mean + threshold * before.std)


def test_intervals_are_cv_plus_over_the_folds(crossed):
    x = small.curve(20, seed=1)[0]
    parts = [
        (f.predictor.predict(x), f.predictor.predict(f.x), f.y) for f in crossed.calibration.folds
    ]
    expected = uq.conformal.cv_plus(*zip(*parts, strict=True), 0.8, score="quantile")
    np.testing.assert_allclose(crossed.interval(x, 0.8, score="quantile"), expected)
    with pytest.raises(uq.InputError, match="folds=0"):
        crossed.interval(x, weights=lambda frame: np.ones(len(frame)))


def test_saving_keeps_the_folds_and_the_verdict(crossed, tmp_path):
    crossed.save(tmp_path / "run")
    loaded, x = uq.load(tmp_path / "run"), small.curve(20, seed=1)[0]
    for score in "scaled", "absolute":
        found, expected = (model.interval(x, score=score) for model in (loaded, crossed))
        np.testing.assert_array_equal(found, expected)
    saved = json.loads((tmp_path / "run/metrics.json").read_text())
    assert saved["verdict"]["status"] == loaded.verdict.status == crossed.verdict.status


def test_cross_fitted_classes_get_sets_that_cover():
    x, y = small.curve(2110)
    y = small.labels(y)
    model = small.fit(x[:110], y[:110], splits=CROSSED)
    truth = model.predict(x[110:]).indices(y[110:])
    for options in {}, {"score": "aps", "seed": 0}, {"per_class": True}:
        sets = model.prediction_set(x[110:], **options)
        assert sets[np.arange(2000), truth].mean() == pytest.approx(0.9, abs=0.07)
