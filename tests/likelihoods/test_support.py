"""Likelihoods for counts, and for positive and bounded targets, against SciPy."""

import jax
import numpy as np
import pytest
import scoringrules
from scipy import integrate, special, stats

import uqflax as uq
from tests.likelihoods.outside import Beta, Gamma, Hurdle, Poisson, SoftPoisson
from tests.own import Logistic
from uqflax.data.scaling import Scaler
from uqflax.predictive import from_outputs, integrals

RATES = np.array([0.02, 0.7, 4.0, 60.0, 3000.0, 2e5]) * np.array([[0.99], [1.0], [1.02]])
COUNTS = np.array([0.0, 3, 4, 20, 3100, 200_100])
LEVELS = [1e-6, 0.05, 0.5, 0.9, 0.999]


def predictive(likelihood, *outputs, scale=1.0):
    scaler = Scaler(np.zeros(1), np.full(1, scale))
    return from_outputs(likelihood, np.dstack(outputs), scaler, is_flat=True)


def poisson(rates=RATES):
    return predictive(Poisson(), np.log(rates))


def prepared(likelihood, y, logged=None, **options):
    scaler = likelihood.target_scaler(y, logged, standardise=True)
    return likelihood.for_training(scaler.apply(y), scaler, **options), scaler


def summed_crps(y):
    k = np.arange(210_000)[:, None]
    cdf = stats.poisson.cdf(k[:, None], RATES).mean(axis=1)
    below = np.clip(y - k, 0, 1)
    return (below * cdf**2 + (1 - below) * (1 - cdf) ** 2).sum(axis=0) + np.maximum(-y, 0)


def test_counts_have_a_mass_on_whole_numbers_and_none_between():
    p = predictive(SoftPoisson(), RATES + np.log(-np.expm1(-RATES)))
    assert np.exp(p.log_prob(COUNTS)) == pytest.approx(stats.poisson.pmf(COUNTS, RATES).mean(0))
    assert p.cdf(COUNTS + 0.5) == pytest.approx(stats.poisson.cdf(COUNTS, RATES).mean(0))
    for y in (COUNTS + 0.5, -1, np.inf):
        assert np.isneginf([p.log_prob(y), p.joint_log_prob(y)]).all()
    assert (p.cdf(-0.5) == 0).all()
    assert (p.cdf(np.inf) == 1).all()
    assert np.isnan([p.log_prob(np.nan), p.cdf(np.nan)]).all()


def test_quantiles_of_counts_are_the_least_that_reach_the_level():
    for level, k in zip(LEVELS, poisson().quantile(LEVELS), strict=True):
        before, at = (stats.poisson.cdf(each, RATES).mean(axis=0) for each in (k - 1, k))
        assert ((k % 1 == 0) & (before < level) & (level <= at)).all()
    same = poisson(RATES[[1, 1, 1]])
    assert (same.quantile(LEVELS) == stats.poisson.ppf(np.c_[LEVELS], RATES[1])).all()


def test_crps_of_counts_is_exact():
    for y in (COUNTS, COUNTS - 2.25):
        assert poisson().crps(y) == pytest.approx(summed_crps(y), rel=1e-6)
    expected = scoringrules.crps_poisson(COUNTS[:4], RATES[1, :4])
    assert poisson(RATES[[1, 1, 1]]).crps(COUNTS)[:4] == pytest.approx(expected, rel=1e-7)


@pytest.mark.slow
def test_crps_of_counts_too_spread_to_sum():
    rates = np.array([[1e4], [1e4 + 2 * integrals.MAX_TERMS]])
    cdf = stats.poisson.cdf(k := np.arange(150_000), rates).mean(axis=0)
    assert poisson(rates).crps(10_050) == pytest.approx(((cdf - (k >= 10_050)) ** 2).sum(), 1e-4)


def test_the_pit_of_counts_is_uniform_reproducible_and_independent():
    x = np.random.default_rng(0).random((2000, 2))  # with the PIT's own default seed
    rates = np.exp(3 * x - 3)
    y, other = np.random.default_rng(1).poisson(rates, (2, *rates.shape))
    p = from_outputs(Poisson(), np.log(rates)[None], Scaler.identity(2))
    pit = p.pit(y)
    assert stats.kstest(pit.ravel(), "uniform").pvalue > 0.01
    assert ((stats.poisson.cdf(y - 1, rates) <= pit) & (pit <= stats.poisson.cdf(y, rates))).all()
    assert (pit == p.pit(y, seed=0)).all()
    columns = np.hstack([x, pit, np.roll(pit, 1, axis=0), p.pit(y, seed=(0, 1)), p.pit(other)])
    columns = columns[(y == 0).all(axis=1) & (other == 0).all(axis=1)]
    columns[:, 2:4] /= np.exp(-np.exp(3 * columns[:, :2] - 3))  # which leaves the noise alone
    assert np.abs(np.corrcoef(columns.T)[2:4] - np.eye(10)[2:4]).max() < 0.13


def test_intervals_of_counts_are_whole_and_cover():
    rates = np.geomspace(0.01, 1000, 6) * np.ones((3, 1))
    p, rng = poisson(rates), np.random.default_rng(0)
    for score in ("scaled", "absolute", "quantile"):
        covered = []
        for y, new in rng.poisson(rates[0], (100, 2, 6)):
            lower, upper = uq.conformal.interval(p, p, y, 0.8, score=score)
            assert ((lower >= 0) & (lower <= upper) & (lower % 1 == 0) & (upper % 1 == 0)).all()
            covered.append((lower <= new) & (new <= upper))
        assert np.mean(covered) > 0.8


def test_tightening_keeps_every_possible_value():
    lower, upper = np.array(
        [[-3.0, 0.3, 2 + 4e-16, -9, -np.inf], [2.9, 0.8, 3 - 4e-16, -4, np.inf]]
    )
    found = Poisson.support.tighten(lower, upper)
    assert np.array(found).tolist() == [[0, 1, 2, 0, 0], [2, 1, 3, 0, np.inf]]


def test_counts_have_no_temperature_and_refuse_what_does_not_apply():
    p, y = poisson(), COUNTS[:, None]
    assert uq.calibration.fit_temperature(p, COUNTS).tolist() == [1]
    assert (
        uq.calibration.fit_recalibration("temperature", [p], [COUNTS])
        == uq.calibration.Recalibration()
    )
    for refused, message in [
        (lambda: p.tempered(2), "Poisson has no temperature"),
        (lambda: p.mapped(np.ones((1, 2)) / 2), "CDF map needs a CDF with no steps"),
        (lambda: uq.calibration.fit_cdf_map(p, COUNTS), "CDF map needs"),
        (lambda: p.with_errors(1), "Known errors would take Poisson outside"),
        (lambda: p.floored(1), "Floors would take Poisson outside"),
        (lambda: prepared(Poisson(), y, has_errors=True), "Known errors"),
        (lambda: prepared(Poisson(), y, np.array([True])), "Drop log_targets"),
    ]:
        with pytest.raises(uq.InputError, match=message):
            refused()


@pytest.mark.parametrize(
    "likelihood",
    [
        Poisson,
        pytest.param(SoftPoisson, marks=pytest.mark.slow),
        pytest.param(Gamma, marks=pytest.mark.slow),
    ],
)
def test_a_forgotten_support_is_caught(likelihood):
    undeclared = type("Undeclared", (likelihood,), {"support": uq.Support()})()
    for standardise in (True,) if likelihood is Gamma else (True, False):
        scaler = undeclared.target_scaler(y := COUNTS[:, None], None, standardise)
        with pytest.raises(uq.InputError, match=r"Declare its support .* discrete=True"):
            undeclared.for_training(scaler.apply(y), scaler, standardise)


@pytest.mark.slow
def test_a_cdf_that_is_off_by_one_is_caught():
    class Strict(Poisson):
        def cdf(self, p, y):
            return super().cdf(p, y - 1)

    with pytest.raises(uq.InputError, match="probability of k or less"):
        prepared(Strict(), COUNTS[:, None])


@pytest.mark.parametrize(
    "likelihood",
    [
        Poisson(),
        *(
            pytest.param(each, marks=pytest.mark.slow)
            for each in (SoftPoisson(), Gamma(), Beta(), Hurdle())
        ),
    ],
    ids=str,
)
def test_outputs_of_zero_start_at_the_data_and_are_restored(likelihood):
    y = np.random.default_rng(0).poisson([0.2, 5000], (100, 2)) + 1.0
    y = y / 6000 if isinstance(likelihood, Beta) else y
    fitted, scaler = prepared(likelihood, y)
    assert not likelihood.outside_support(scaler.apply(y)).any()
    outputs = np.zeros((2, likelihood.outputs(2)), np.float32)
    outputs[1, :2] = 1
    means = scaler.undo(np.asarray(fitted.mean(fitted.distribution(outputs, 2))))
    assert means == pytest.approx(np.array([y.mean(0), y.mean(0) + y.std(0)]), rel=1e-5)
    assert likelihood.restored(jax.tree.leaves(fitted), 2) == fitted
    assert likelihood.restored([1.0], 2) is None


def test_a_likelihood_on_the_real_line_is_standardised_and_left_alone():
    fitted, scaler = prepared(Logistic(), COUNTS[:, None])
    assert fitted == Logistic()
    assert np.ravel(scaler[:2]) == pytest.approx([COUNTS.mean(), COUNTS.std()])


@pytest.mark.parametrize(
    ("support", "words", "outside"),
    [
        (Poisson.support, "whole numbers of 0 or more", [-1, 0.5]),
        (Gamma.support, "numbers above 0", [-1, 0]),
        (Hurdle.support, "numbers of 0 or more", [-1]),
        (Beta.support, "numbers above 0 and below 1", [-1, 0, 1, 2]),
        (uq.Support(0, 1, atoms=(1,)), "numbers above 0 and up to 1", [-1, 0, 2]),
        (uq.Support(), "numbers", []),
    ],
)
def test_supports_in_words_and_values(support, words, outside):
    y = np.array([-1, 0, 0.5, 1, 2, np.nan])
    likelihood = type("Declared", (uq.Likelihood,), {"support": support})()
    assert (str(support), y[likelihood.outside_support(y)].tolist()) == (words, outside)


@pytest.mark.parametrize("bad", [(1, 1), (0.5, 3, True), (0, 1, False, (0.5,))])
def test_bad_supports_are_refused(bad):
    with pytest.raises(uq.InputError, match="support"):
        uq.Support(*bad)


FIRST, SECOND = np.log([[[0.5, 2, 30], [1, 2, 40]], [[0.3, 1.5, 9], [0.8, 3, 20]]])
SHAPES = np.exp(SECOND) / 1.5**2
CONTINUOUS = {
    "gamma": (
        lambda: predictive(Gamma(), FIRST, SECOND, scale=0.1).tempered(1.5),
        stats.gamma(SHAPES, scale=0.1 * np.exp(FIRST) / SHAPES),
    ),
    "beta": (lambda: predictive(Beta(), FIRST, SECOND), stats.beta(np.exp(FIRST), np.exp(SECOND))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CONTINUOUS)
def test_positive_and_bounded_targets(name):
    p, draws = CONTINUOUS[name][0](), CONTINUOUS[name][1]
    y = np.array([0.01, 0.4, 0.7])
    assert np.exp(p.log_prob(y)) == pytest.approx(draws.pdf(y).mean(axis=0))
    assert p.pit(y) == pytest.approx(draws.cdf(y).mean(axis=0))
    assert p.std**2 == pytest.approx(draws.var().mean(axis=0) + draws.mean().var(axis=0))
    assert np.isneginf(p.log_prob(-1)).all()
    for level in LEVELS[1:4]:
        assert draws.cdf(p.quantile(level)).mean(axis=0) == pytest.approx(level, rel=1e-8)
    for at in (y, y - 1):
        gap = lambda t, at=at: (draws.cdf(t).mean(axis=0) - (t >= at)) ** 2  # noqa: E731
        expected = integrate.quad_vec(gap, -1, 30, epsrel=1e-6, points=[0, 1, *at])[0]
        assert p.crps(at) == pytest.approx(expected, rel=1e-4)
    lower, upper = uq.conformal.interval(p, p, y, 0.7)
    assert ((lower >= 0) & (upper <= p.support.high)).all()


@pytest.mark.slow
def test_an_atom_has_a_mass_with_no_units():
    p = predictive(Hurdle(), FIRST[:1], SECOND[:1], scale=10.0)
    mean, share = 10 * np.exp(FIRST[0]), special.expit(SECOND[0])
    assert np.exp(p.log_prob(0)) == pytest.approx(1 - share)
    assert np.exp(p.log_prob(2)) == pytest.approx(share * stats.expon.pdf(2, scale=mean))
    assert p.quantile(0.5) == pytest.approx(
        np.maximum(mean * np.log(2 * share), 0), abs=0, rel=1e-9
    )
    assert p.crps(0) == pytest.approx(share**2 * mean / 2, rel=1e-5)
    assert ((p.pit(0) > 0) & (p.pit(0) < 1 - share)).all()
    assert p.pit(2) == pytest.approx(p.cdf(2))
