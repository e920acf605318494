import jax
import numpy as np
import pytest
from scipy import stats

import uqflax as uq
from tests import own, small
from uqflax.data.splits import Split
from uqflax.model.calibrate import calibrate

NEW_X, NEW_Y = small.curve(2000, seed=1)


def test_the_fit_comes_near_the_truth(model):
    metrics = model.evaluate(NEW_X, NEW_Y)
    assert metrics["nll"] == pytest.approx(stats.norm.entropy(), abs=0.15)
    assert metrics["sigma_mean"] == pytest.approx(1, abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize(("method", "folds"), [(None, 4), ("ensemble", 5)])
def test_sixty_rows_work_untuned(method, folds):
    model = uq.fit(*small.curve(60), method=method)
    assert (len(model.calibration.folds), model.metrics["rows"]) == (folds, 60)
    metrics = model.evaluate(NEW_X, NEW_Y)
    assert metrics["rmse"] < 2
    assert metrics["nll"] < 2.3
    assert metrics["coverage"] > 0.75
    assert metrics["levels"]["0.99"]["coverage"] is None
    assert "needs 99 calibration rows" in metrics["levels"]["0.99"]["note"]


def test_the_seed_repeats_the_fit_and_test_rows_touch_nothing(model):
    x, y = small.curve()
    x[model.rows.test] *= 3
    y[model.rows.test] += 100
    again = small.fit(x, y)
    assert np.array_equal(again.interval(NEW_X[:20]), model.interval(NEW_X[:20]))
    assert again.metrics["rmse"] > 50


def test_calibration_rows_set_the_temperature_and_no_weight(model):
    x, y = small.curve()
    y[model.rows.calibration] += 5
    again = small.fit(x, y)
    assert again.history.equals(model.history)
    assert again.temperature > 3 * model.temperature


def test_units_change_nothing_but_units(model):
    x, y = small.curve()
    scale, shift = np.array([1e40, 1e-2]), np.array([0, 2459000.12345])
    p = small.fit(x * scale + shift, y * 1e-30).predict(NEW_X[:20] * scale + shift)
    expected = model.predict(NEW_X[:20])
    assert p.mean * 1e30 == pytest.approx(expected.mean, rel=1e-4)
    assert p.std * 1e30 == pytest.approx(expected.std, rel=1e-3)


def test_an_input_that_never_varied_in_training_is_ignored_and_flagged(model):
    x, y = small.curve()
    x[:, 1] = 300
    x[[model.rows.calibration[0], model.rows.test[0]], 1] = 9000
    fitted, new = small.fit(x, y), [[0.5, 300], [0.5, 301], [0.5, 9000]]
    assert fitted.metrics["rmse"] < 3 and fitted.temperature < 2
    assert np.ptp(fitted.predict(new).mean) < 1e-4
    assert fitted.extrapolating(new).tolist() == [False, True, True]


def test_float64_mode_gives_the_same_fit(model):
    with jax.enable_x64(True):
        mean = small.fit(*small.curve()).predict(NEW_X[:20]).mean
    assert mean == pytest.approx(model.predict(NEW_X[:20]).mean, rel=1e-4)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_conformal_coverage_over_many_splits(task):
    x, y = small.curve(5000)
    y = small.labels(y) if task == "classification" else y + stats.t(2).rvs(5000, random_state=0)
    data, fits = small.dataset(x, y), []
    for seed in range(60):
        rows = np.random.default_rng(seed).permutation(5000)
        config = small.config(seed, uq.Ensemble(members=1))
        fits.append((config, Split(*np.split(rows[:300], [140, 172]))))
    coverages = [
        model.metrics["levels"]["0.68"]["coverage"] for model in small.fit_each(data, fits)
    ]
    expected = np.ceil(0.68 * (32 + 1)) / (32 + 1)  # All 32 calibration rows give a score.
    assert np.mean(coverages) == pytest.approx(expected, abs=3 * stats.sem(coverages))


def test_a_failed_fit_stops_no_other(model, monkeypatch):
    def fail_at_seed_one(predictor, *rest):
        if predictor.config.seed == 1:
            raise uq.FitError("A prediction is not finite.")
        return calibrate(predictor, *rest)

    monkeypatch.setattr("uqflax.model.fit.calibrate", fail_at_seed_one)
    data = small.dataset(*small.curve())
    configs = small.config(learning_rate=1e20), small.config(seed=1), small.config()
    diverged, failed, good = small.fit_each(data, [(config, model.rows) for config in configs])
    assert isinstance(failed, uq.FitError)
    assert "member 0" in str(diverged)
    assert good.metrics["nll"] == pytest.approx(model.metrics["nll"], rel=1e-3)


def test_known_errors_are_kept_apart_from_the_learned_scatter():
    x, y = small.curve(600)
    rng = np.random.default_rng(2)
    errors = rng.choice([0.0, 5.0], 600)
    model = small.fit(x, y + errors * rng.normal(size=600), errors=errors)
    p = model.predict(NEW_X[:100], errors=errors[:100])
    assert p.tempered(1).aleatoric_std.mean() == pytest.approx(1, abs=0.4)
    assert (p.measurement_std == errors[:100]).all()
    lower, upper = model.interval(NEW_X[:100], errors=errors[:100])
    in_sds = (upper - lower) / p.tempered(1).std
    assert in_sds == pytest.approx(in_sds[0])


def test_a_log_target_is_the_fit_of_its_logs(model):
    x, y = small.curve()
    logged = small.fit(x, np.exp(y / 10), scaling=uq.Scaling(log_targets="y"))
    bounds = 10 * np.log(logged.interval(NEW_X[:20]))
    np.testing.assert_allclose(bounds, model.interval(NEW_X[:20]), rtol=1e-4)
    with pytest.raises(uq.InputError, match="is -1 in row 1"):
        logged.evaluate(x[:1], [-1.0])


def test_one_learned_noise_level():
    p = small.fit(*small.curve(), likelihood=uq.Gaussian(noise="constant")).predict(NEW_X[:20])
    assert np.ptp(p.aleatoric_std) < 1e-9
    assert p.tempered(1).aleatoric_std[0] == pytest.approx(1, abs=0.3)


@pytest.mark.slow
def test_an_own_network_with_attention_and_an_own_likelihood(tmp_path):
    x = np.random.default_rng(0).normal(size=(small.ROWS, 4, 2))
    y = x[..., 0].sum(axis=1) + np.random.default_rng(1).logistic(0, 0.1, small.ROWS)
    model = small.fit(x, y, network=own.Attentive, likelihood=own.Logistic())
    assert model.metrics["r2"] > 0.9
    model.save(tmp_path)
    p = uq.load(tmp_path, trust_code=True).predict(x[:20])
    assert (p.std == model.predict(x[:20]).std).all()
    assert p.cdf(p.quantile(0.9)) == pytest.approx(0.9)


def test_a_test_set_replaces_the_test_split_and_seen_rows_are_counted():
    x, y = small.curve(175)
    with pytest.warns(uq.UqflaxWarning, match="5 of the 25 rows also trained"):
        model = small.fit(x, y, test=(np.vstack([x[:5], NEW_X[:20]]), [*y[:5], *NEW_Y[:20]]))
    assert (len(model.rows.test), model.metrics["rows"]) == (0, 25)


def test_what_a_fit_settles_for_is_said():
    x, y = small.curve()
    x[:5, 0] = 1e12
    with pytest.warns(uq.UqflaxWarning) as warned:
        splits = uq.Splits(test_fraction=0.275, calibration_fraction=0.025)
        model = small.fit(x, y, splits=splits, scaling=uq.Scaling(robust=False))
    assert [str(warning.message) for warning in warned] == list(model.notes)
    assert "Scaling merges many values of 'x0'" in model.notes[0]
    assert "No temperature was fitted" in model.notes[1]
    assert model.temperature == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": np.ones(small.ROWS)}, "same in every training row"),
        ({"likelihood": "categorical"}, "holds numbers"),
        ({"training": {"steps": 5}}, r"training must be uqflax\.Training"),
        ({"training": uq.Training(flip=True)}, "need images"),
        ({"likelihood": "student_t", "errors": np.ones(small.ROWS)}, "cannot add known"),
        ({"likelihood": "student_t", "scaling": uq.Scaling(log_targets="y")}, "no known finite"),
        ({"seed": -1}, "seed must be at least 0"),
    ],
)
def test_choices_that_cannot_work_are_refused(changes, message):
    x, y = small.curve()
    with pytest.raises(uq.InputError, match=message):
        small.fit(**{"x": x, "y": y} | changes)


def test_a_bad_target_in_the_test_set_is_refused_before_training(monkeypatch):
    monkeypatch.setattr("uqflax.model.fit.train", lambda *_: pytest.fail("It trained."))
    scaling = uq.Scaling(log_targets="y")
    with pytest.raises(uq.InputError, match="In the test set: The log target 'y' is -"):
        small.fit(*small.curve(), test=(NEW_X, -NEW_Y), scaling=scaling)
