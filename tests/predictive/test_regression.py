import dataclasses

import jax
import numpy as np
import pandas as pd
import pytest
import scoringrules
from scipy import stats

import uqflax as uq
from tests.predictive.scaled import scaled
from uqflax.data.scaling import Scaler
from uqflax.predictive import distribution, from_outputs, integrals


def near(value):
    return pytest.approx(value, abs=5e-5)


def members(means, stds, rows=1):
    """Members that predict the same for every row."""
    means, stds = (np.array(values)[:, None].repeat(rows, 1) for values in (means, stds))
    return uq.RegressionPredictive.from_normals(means, stds)


def random(draws, *shape):
    rng = np.random.default_rng(0)
    means, stds = rng.normal(size=(draws, *shape)), rng.uniform(0.3, 2, (draws, *shape))
    return uq.RegressionPredictive.from_normals(means, stds), means, stds, rng.normal(size=shape)


def test_variances_are_averaged_with_no_correction():
    p = members([0, 2], [1, 3])
    assert np.ravel([p.epistemic_std, p.aleatoric_std, p.std]) ** 2 == near([1, 5, 6])
    assert members(np.float32([10000, 10001, 10002]), [1] * 3).epistemic_std ** 2 == near(2 / 3)


def test_one_member_has_an_sd_but_no_disagreement():
    p = members([0], [3])
    assert p.std == near(3)
    with pytest.raises(uq.NotAssessableError, match="not assessable from one member"):
        _ = p.epistemic_std


def test_the_spread_of_five_members_is_no_95_percent_interval():
    means = np.random.default_rng(0).normal(size=(6, 2, 20_000))
    (p, y), (new, truth) = (
        (uq.RegressionPredictive.from_normals(m[:5], np.full((5, 20_000), 1e-3)), m[5])
        for m in means.swapaxes(0, 1)
    )
    assert np.mean(np.abs(truth - new.mean) < 1.96 * new.std) == pytest.approx(0.815, abs=0.01)
    lower, upper = uq.conformal.interval(new, p, y, coverage=0.95)
    assert np.mean((lower < truth) & (truth < upper)) == pytest.approx(0.95, abs=0.01)


def test_scores_and_quantiles_are_the_mixtures_own():
    p = members([-3, 3], [1, 1], rows=3)
    assert -p.log_prob([0, 3, 50]) == near([5.4189, 1.6121, 1106.1121])
    assert p.crps(0) == near(1.2187)
    assert p.quantile(0.975) == near(4.6449)


def test_results_are_in_the_targets_units():
    p = scaled(members([0], [1]), scale=10.0)
    assert p.std**2 == near(100)
    assert -p.log_prob(0) == near(3.2215)


def test_a_log_target_is_reported_in_its_own_units():
    p = scaled(members([0], [1]), logged=True)
    assert p.mean == near(1.6487)
    assert p.quantile([0.025, 0.5, 0.975]).ravel() == near([0.1409, 1, 7.0991])
    assert (p.log_prob(-1), p.cdf(-1)) == (-np.inf, 0)
    for y in (1e-3, 1, 500):
        assert p.crps(y) == pytest.approx(scoringrules.crps_lognormal(y, 0, 1), rel=1e-5)
    with pytest.raises(uq.InputError, match="log target"):
        p.with_errors(1.0)


def test_a_temperature_replaces_the_last_and_reaches_every_result():
    p = members([0], [2]).tempered(7).tempered(0.5)
    assert p.std == near(1)
    assert p.log_prob(1) == near(stats.norm.logpdf(1))
    assert p.quantile(0.975) == near(1.96)
    assert p.crps(1) == near(scoringrules.crps_normal(1, 0, 1))
    for bad in (0, -1, np.inf, np.nan):
        with pytest.raises(uq.InputError, match="positive and finite"):
            p.tempered(bad)


@pytest.mark.parametrize("draws", [4, integrals.MAX_PAIRED + 1])
def test_crps_matches_scoringrules(draws):
    p, means, stds, y = random(draws, 6)
    y[0] = 500
    assert p.crps(y) == pytest.approx(scoringrules.crps_mixnorm(y, means.T, stds.T), rel=1e-5)


@pytest.mark.parametrize(("mean", "std"), [(100, 1), (0, 100), (1000, 1000), (0.5, 1e-6)])
def test_crps_of_many_draws_allows_for_a_wild_one(mean, std):
    _, means, stds, y = random(300, 6)
    means[0], stds[0] = mean, std
    expected = scoringrules.crps_mixnorm(y, means.T, stds.T)
    p = uq.RegressionPredictive.from_normals(means, stds)
    assert p.crps(y) == pytest.approx(expected, rel=1e-5)


def test_crps_of_many_draws_resolves_narrow_modes():
    means = np.resize([-3.0, 0.2, 3.0], (300, 1)).repeat(6, 1)
    stds, y = np.full_like(means, 0.02), np.array([-3, -1, 0.2, 1, 3, 9])
    expected = scoringrules.crps_mixnorm(y, means.T, stds.T)
    assert uq.RegressionPredictive.from_normals(means, stds).crps(y) == pytest.approx(
        expected, 1e-5
    )


def test_crps_of_negative_values():
    assert members([-3, -1], [1e-9, 1e-9]).crps(-2) == near(0.5)


def test_quantiles_invert_the_cdf_across_gaps_and_spikes():
    rng = np.random.default_rng(1)
    means, stds = rng.normal(0, 30, (4, 100)), 10 ** rng.uniform(-3, 1, (4, 100))
    p = uq.RegressionPredictive.from_normals(means, stds)
    for level in (1e-4, 0.25, 0.4, 0.9):
        assert stats.norm.cdf(p.quantile(level), means, stds).mean(0) == pytest.approx(level, 1e-5)
    with pytest.raises(uq.InputError, match="between 0 and 1"):
        p.quantile(95)


def test_chunks_change_no_result_and_repeat_no_noise(monkeypatch):
    p, means, stds, y = random(4, 21)
    monkeypatch.setattr(distribution, "CHUNK_VALUES", 1)
    assert np.exp(p.log_prob(y)) == pytest.approx(stats.norm.pdf(y, means, stds).mean(axis=0))
    samples = members([-100, 100], [1, 1], rows=21).sample(jax.random.key(0), 30)
    assert len(np.unique(samples)) == samples.size == 30 * 21
    assert set(np.sign(samples).mean(axis=1)) == {-1, 1}  # A sample's rows share one member.


def test_draws_that_are_not_included_count_for_nothing():
    p, means, stds, y = random(4, 2)
    included = np.array([[1, 1, 0, 0], [0, 1, 1, 1]], bool).T
    p = p.including(included)
    for row, mask in enumerate(included.T):
        mean, std = means[mask, row], stds[mask, row]
        assert p.epistemic_std[row] == near(mean.std())
        assert np.exp(p.log_prob(y)[row]) == near(stats.norm.pdf(y[row], mean, std).mean())
        assert p.crps(y)[row] == near(scoringrules.crps_mixnorm(y[row], mean, std))


@pytest.mark.parametrize(("rows", "size"), [(9, 32), (2049, 2048), (10_000, 2048), (40_000, 8192)])
def test_many_rows_get_little_padding(rows, size):
    assert set(distribution.in_chunks(lambda _, size: np.full(size, size), rows, most=10**6)) == {
        size
    }


def test_a_member_that_is_not_finite_is_named(monkeypatch):
    with pytest.raises(uq.FitError, match="member 1 for row 0"):
        members([1, np.nan, 3], [1, 1, 1])
    monkeypatch.setattr(distribution, "HELD_VALUES", 0)
    lazy = distribution.Outputs.computed((1, 9, 2), lambda _: np.array([[[0, 1], [np.inf, 1]]]))
    with pytest.raises(uq.FitError, match="member 0 for row 8"):
        lazy.read(slice(7, 9))


def test_y_never_broadcasts():
    p, *_ = random(4, 3)
    assert p.cdf(p.mean[:, None]) == near(p.cdf(p.mean))
    for shape in ((1, 3), (2,), (3, 2)):
        with pytest.raises(uq.InputError, match="y has shape"):
            p.log_prob(np.zeros(shape))


@pytest.mark.parametrize("names", [("a", "b"), ("y", "z"), ("y0", "y1")])
def test_a_frames_columns_are_matched_by_name(names):
    p, *_, y = random(4, 3, 2)
    frame = pd.DataFrame(y, columns=names).iloc[:, ::-1]
    assert (dataclasses.replace(p, names=names).as_matrix(frame) == y).all()
    assert (dataclasses.replace(p, names=("y0", "y1")).as_matrix(pd.DataFrame(y)) == y).all()


def test_bad_sds_are_refused():
    with pytest.raises(uq.InputError, match="above 0"):
        members([0], [0])
    with pytest.raises(uq.InputError, match=r"must both be \(draws, rows\)"):
        uq.RegressionPredictive.from_normals([0, 1], [1, 1])
    with pytest.raises(uq.InputError, match="0 or more"):
        members([0], [1]).with_errors([-1])


def test_a_log_target_that_overflows_has_infinite_sds():
    p = scaled(members([0, 0], [1, 100]), logged=True)
    assert np.isposinf([p.mean, p.std, p.epistemic_std, p.aleatoric_std]).all()


def test_a_floor_widens_only_the_draws_below_it_after_the_temperature():
    p = members([-1, 1], [0.01, 1]).tempered(2.0).floored(0.5)
    density = (stats.norm.pdf(-2, -2, 0.5) + stats.norm.pdf(-2, 2, 2)) / 2
    assert p.log_prob(-2) == near(np.log(density))
    assert p.aleatoric_std**2 == near((0.25 + 4) / 2)
    for bad in (-1, np.nan, [1, 1]):
        with pytest.raises(uq.InputError, match="A floor is one sd"):
            p.floored(bad)


def test_a_floor_keeps_the_covariance_between_targets_and_the_tails_of_student_t():
    outputs = np.array([[[0, 0, -5, 1, 0.7, 0]]])
    heavy = from_outputs(uq.StudentT(), outputs, Scaler.identity(2)).floored(0.5)
    nu = 2.1 + 97.9 / (1 + np.exp(3 - 3 * 0.7))
    assert heavy.log_prob(1.0)[0, 0] == near(stats.t.logpdf(1, nu, 0, 0.5))
    joint = from_outputs(uq.FullCovariance(), outputs[..., :5], Scaler.identity(2))
    wanted = joint.covariance.copy()
    wanted[0, 0, 0] = 0.25
    assert joint.floored(0.5).covariance == near(wanted)
