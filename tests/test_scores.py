import numpy as np
import pandas as pd
import pytest
import scoringrules
from scipy import stats
from sklearn import metrics

import uqflax as uq
from uqflax import scores


def test_regression_scores_match_other_libraries():
    rng = np.random.default_rng(0)
    mean, y = rng.normal(size=(2, 30, 2))
    std = rng.uniform(0.5, 2, (30, 2))
    p = uq.RegressionPredictive.from_normals([mean], [std])
    for found, m, s, t in zip(scores.regression_scores(p, y), mean.T, std.T, y.T, strict=True):
        levels = np.arange(1, 100) / 100
        covered = [np.mean(np.abs(t - m) <= s * stats.norm.ppf(0.5 + c / 2)) for c in levels]
        values = {name: value for name, value in found.items() if not name.endswith("_se")}
        assert values == pytest.approx(
            {
                "rmse": metrics.root_mean_squared_error(t, m),
                "mae": metrics.mean_absolute_error(t, m),
                "r2": metrics.r2_score(t, m),
                "nll": -stats.norm.logpdf(t, m, s).mean(),
                "crps": scoringrules.crps_normal(t, m, s).mean(),
                "calibration_error": np.abs(covered - levels).mean(),
                "z_mean": np.mean((t - m) / s),
                "z_std": stats.tstd((t - m) / s),
                "sigma_mean": s.mean(),
                "sigma_min": s.min(),
                "sigma_max": s.max(),
            }
        )


def test_a_column_of_predictions_against_flat_targets():
    p = uq.RegressionPredictive.from_normals([[[1], [2], [3]]], np.ones((1, 3, 1)))
    assert scores.regression_scores(p, [1, 2, 3])[0]["rmse"] == 0
    assert np.isnan(scores.regression_scores(p, [2, 2, 2])[0]["r2"])
    with pytest.raises(uq.InputError, match="missing"):
        scores.regression_scores(p, [1, np.nan, 3])
    with pytest.raises(uq.InputError, match="shape"):
        scores.interval_scores(p.mean, p.mean, np.array([1, 2, 3]))


def test_class_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    probs, y = rng.dirichlet([1, 1, 1], 30), rng.integers(3, size=30)
    found = scores.class_scores(uq.ClassPredictive.from_probs([probs]), y)
    assert found["accuracy"] == metrics.accuracy_score(y, probs.argmax(axis=1))
    assert found["nll"] == pytest.approx(metrics.log_loss(y, probs))
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(y, probs))


def test_the_reported_ece_is_top_label():
    probs, y = [0.25, 0.25, 0.75, 0.75], [0, 0, 1, 0]
    assert scores.class_scores(uq.ClassPredictive.from_probs([probs]), y)["ece"] == pytest.approx(0)
    assert scores.expected_calibration_error(probs, y, bins=2) == 0.25
    assert scores.expected_calibration_error([0, 0, 0.75, 0.75], y, bins=2) == 0.125
    assert scores.expected_calibration_error([1, 1], [1, 0]) == 0.5


def test_crossed_bounds_are_an_empty_interval():
    found = scores.interval_scores(np.array([5.0]), np.array([4.0]), np.array([4.5]))
    assert (found["coverage"], found["width"]) == (0, 0)


def test_a_share_of_none_or_all_is_not_certain():
    for y in np.zeros(19), np.full(19, 2.0):
        assert scores.interval_scores(-np.ones(19), np.ones(19), y)["coverage_se"] == 0.05


def test_a_standard_error_uses_the_sample_sd():
    found = scores.interval_scores(np.zeros(3), np.array([1.0, 2.0, 3.0]), np.zeros(3))
    assert found["width_se"] == pytest.approx(stats.sem([1, 2, 3]))


def assert_errors_match_a_bootstrap(score, *columns):
    rng, rows = np.random.default_rng(0), len(columns[0])
    resampled = [score(*(c[i] for c in columns)) for i in rng.integers(rows, size=(400, rows))]
    found = {name[:-3]: se for name, se in score(*columns).items() if name.endswith("_se")}
    expected = {name: np.std([each[name] for each in resampled]) for name in found}
    assert found
    assert found == pytest.approx(expected, rel=0.15)


def test_standard_errors_for_numbers():
    rng = np.random.default_rng(0)
    mean, std = rng.normal(0, 3, 1000), rng.uniform(0.5, 2, 1000)
    y, given = mean + 0.3 + 1.3 * std * rng.standard_t(10, 1000), stats.norm(mean, std)
    crps = scoringrules.crps_normal(y, mean, std)
    columns = y, mean, std, given.logpdf(y), crps, given.cdf(y)
    assert_errors_match_a_bootstrap(scores.of_numbers, *columns)
    assert_errors_match_a_bootstrap(scores.interval_scores, *given.interval(0.9), y)


def test_standard_errors_for_classes():
    rng = np.random.default_rng(0)
    probs = rng.dirichlet([0.5] * 3, 1000)
    y = np.argmax(np.log(probs) / 3 + rng.gumbel(size=probs.shape), axis=1)
    assert_errors_match_a_bootstrap(scores.of_classes, y, probs, np.log(probs[np.arange(1000), y]))
    assert_errors_match_a_bootstrap(scores.set_scores, probs > 0.2, y)


def test_repeats_of_a_row_do_not_shrink_its_standard_errors():
    rng = np.random.default_rng(0)
    mean, y = rng.normal(size=(2, 40))

    def scored(times, units=None):
        p = uq.RegressionPredictive.from_normals([mean.repeat(times)], np.ones((1, 40 * times)))
        return scores.regression_scores(p, y.repeat(times), units)[0]

    once, clustered = scored(1), scored(5, pd.Index(range(100, 140)).astype(str).repeat(5))
    for key in "rmse_se", "nll_se", "crps_se", "calibration_error_se":
        assert clustered[key] == pytest.approx(once[key])
    assert scored(5)["nll_se"] < once["nll_se"] / 2


def test_the_worst_class_is_the_least_covered_of_those_with_rows():
    sets = np.array([[1, 0, 0], [1, 0, 0], [1, 0, 1], [1, 0, 0], [1, 0, 0], [1, 0, 0]], bool)
    found = scores.worst_class(sets, np.array([0, 0, 2, 2, 2, 2]), ["a", "b", "c"])
    assert [found[f"worst_class{key}"] for key in ("", "_coverage", "_rows")] == ["c", 0.25, 4]
