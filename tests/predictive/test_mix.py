"""Mixtures of unlike predictions, against SciPy's distributions and quadrature."""

import pickle

import jax
import numpy as np
import pandas as pd
import pytest
import scoringrules
from scipy import integrate, special, stats

import uqflax as uq
from tests.likelihoods.outside import Poisson
from tests.predictive.scaled import scaled
from uqflax.data.scaling import Scaler
from uqflax.predictive import from_outputs

mix, from_normals = uq.Predictive.mix, uq.RegressionPredictive.from_normals
RNG = np.random.default_rng(0)
MEANS, STDS = RNG.normal(size=(5, 4, 2)), RNG.uniform(0.3, 1, (5, 4, 2))
Y = np.array([0.3, 2.0, 6.0, 40.0])


def unlike(temperature=1.0):
    """Two normals on log y at temperature 1.2, with three Student ts on y; and SciPy's draws."""
    logged = scaled(from_normals(MEANS[:2, :, 0], STDS[:2, :, 0]), 1.0, 0.7, True).tempered(1.2)
    raw = np.dstack([MEANS[2:], np.full((3, 4), -0.3)])
    heavy = from_outputs(uq.StudentT(), raw, Scaler(np.full(1, 3.0), np.full(1, 2.0)), is_flat=True)

    def stretched(means, by):
        return means.mean(axis=0) + by * (means - means.mean(axis=0))

    by = 1.2 * temperature
    first = stats.lognorm(
        0.7 * by * STDS[:2, :, 0], 0, np.exp(1 + 0.7 * stretched(MEANS[:2, :, 0], by))
    )
    scale = 2 * temperature * (np.logaddexp(0, raw[..., 1]) + 1e-4)
    second = stats.t(
        2.1 + 97.9 * special.expit(-3.9), 3 + 2 * stretched(raw[..., 0], temperature), scale
    )

    def draws(name, *y):
        return np.concatenate([getattr(part, name)(*y) for part in (first, second)], axis=-2)

    weights = np.repeat([0.25 / 2, 0.75 / 3], [2, 3])
    return mix([logged, heavy], [1, 3]).tempered(temperature), weights, draws


@pytest.mark.parametrize("temperature", [pytest.param(1.0, marks=pytest.mark.slow), 1.4])
@pytest.mark.slow
def test_a_log_normal_with_a_student_t(temperature):
    p, weights, draws = unlike(temperature)
    mean = weights @ draws("mean")
    assert p.mean == pytest.approx(mean)
    assert p.epistemic_std**2 == pytest.approx(weights @ (draws("mean") - mean) ** 2)
    assert p.aleatoric_std**2 == pytest.approx(weights @ draws("var"))
    assert p.std**2 == pytest.approx(p.epistemic_std**2 + p.aleatoric_std**2)
    assert p.draw_weights == pytest.approx(np.tile(weights[:, None], 4))
    for y in (Y, -Y):
        assert np.exp(p.log_prob(y)) == pytest.approx(weights @ draws("pdf", y))
        assert p.pit(y) == pytest.approx(weights @ draws("cdf", y))
    for level in (1e-5, 0.1, 0.5, 0.999):
        assert weights @ draws("cdf", p.quantile(level)) == pytest.approx(level, rel=1e-7)
    steps = np.geomspace(1e-6, 1e5, 4001)
    for y in (Y, -Y):
        below, above = (weights @ draws("cdf", y + s * steps[:, None, None]) for s in (-1, 1))
        heights = (below**2 + (1 - above) ** 2) * steps[:, None]
        assert p.crps(y) == pytest.approx(integrate.simpson(heights, np.log(steps), axis=0), 1e-4)


@pytest.mark.slow
def test_samples_and_a_cdf_map_of_unlike_parts():
    p, weights, draws = unlike()
    pit = weights @ draws("cdf", p.sample(jax.random.key(0), 2000)[:, None])
    assert stats.kstest(pit, "uniform").pvalue.min() > 1e-3

    mapped = p.mapped(np.array([[0.2, 0.8]]))  # G(u) = 0.4 u + 0.6 u²
    u = weights @ draws("cdf", Y)
    assert mapped.cdf(Y) == pytest.approx(0.4 * u + 0.6 * u**2)
    assert mapped.cdf(mapped.quantile(0.3)) == pytest.approx(0.3)
    y = np.sinh(np.linspace(-10, 10, 40_001))[:, None, None]
    density = (weights @ draws("pdf", y)) * (0.4 + 1.2 * weights @ draws("cdf", y))
    mean, square = (integrate.simpson(y[:, 0] ** n * density, y[:, 0, 0], axis=0) for n in (1, 2))
    assert mapped.mean == pytest.approx(mean, rel=1e-4)
    assert mapped.std == pytest.approx(np.sqrt(square - mean**2), rel=1e-3)


def halves():
    """An ensemble, and the mixture of two unequal parts of it, of which one is scaled."""
    second = scaled(from_normals((MEANS[2:] - 5) / 4, STDS[2:] / 4), 5.0, 4.0)
    return from_normals(MEANS, STDS), mix([from_normals(MEANS[:2], STDS[:2]), second], [2, 3])


@pytest.mark.slow
def test_the_parts_of_an_ensemble_mix_to_that_ensemble():
    y = MEANS[0] + 0.7
    one, two = (p.tempered([1.7, 0.6]).with_errors(0.3) for p in halves())
    for name in ("mean", "std", "epistemic_std", "aleatoric_std", "covariance", "draw_means"):
        assert getattr(two, name) == pytest.approx(getattr(one, name)), name
    for name in ("log_prob", "joint_log_prob", "crps"):
        assert getattr(two, name)(y) == pytest.approx(getattr(one, name)(y)), name
    for results in (
        uq.calibration.fit_temperature,
        lambda p, y: uq.conformal.interval(p, p, y, 0.6),
    ):
        np.testing.assert_allclose(results(two, y), results(one, y), rtol=1e-5)
    assert pickle.loads(pickle.dumps(two)).mean == pytest.approx(one.mean)


def test_a_tempered_mixture_can_be_mixed_again():
    y, (one, two) = MEANS[0], halves()
    again = mix([two.tempered(2), one], [0.3, 0.7])
    expected = 0.3 * one.tempered(2).cdf(y) + 0.7 * one.cdf(y)
    assert again.cdf(y) == pytest.approx(expected)
    assert again.uncalibrated().cdf(y) == pytest.approx(one.cdf(y))
    assert mix([one, two], [1, 0]).draws == 5


@pytest.mark.slow
def test_crps_resolves_a_narrow_part_beside_a_wide_one():
    narrow = scaled(from_normals([[0.0] * 4], [[1e-3] * 4]), logged=True)  # nearly N(1, 0.001)
    p = mix([narrow, from_normals([[100.0] * 4], [[30.0] * 4])], [0.9, 0.1])
    y = np.array([1.0, 1.002, -50, 1e4])
    parts = (np.tile(pair, (4, 1)) for pair in ([1, 100], [1e-3, 30], [0.9, 0.1]))
    assert p.crps(y) == pytest.approx(scoringrules.crps_mixnorm(y, *parts), rel=1e-5)


def test_classes_mix_their_probabilities():
    logits, y = 2 * MEANS, [0, 1, 1, 0]
    parts = [uq.ClassPredictive.from_logits(part) for part in (logits[:2], logits[2:])]
    p = mix([parts[0].tempered(2), parts[1]], [0.8, 0.2]).tempered(1.5)
    draws = special.softmax(logits / np.repeat([3, 1.5], [2, 3])[:, None, None], axis=-1)
    weights = np.repeat([0.8 / 2, 0.2 / 3], [2, 3])
    probs = np.tensordot(weights, draws, 1)
    assert p.probs == pytest.approx(probs)
    assert p.mutual_information == pytest.approx(weights @ stats.entropy(draws, probs, axis=-1))
    assert np.exp(p.log_prob(y)) == pytest.approx(probs[range(4), y])
    assert p.sample(jax.random.key(0), 4000).mean(axis=0) == pytest.approx(probs[:, 1], abs=0.03)


def counts(rates):
    return from_outputs(Poisson(), np.log(rates)[..., None], Scaler.identity(1), is_flat=True)


@pytest.mark.slow
def test_counts_mix_with_counts():
    p, k = mix([counts(Y[None]), counts(np.full((2, 4), 9))], [0.3, 0.7]), np.arange(200)[:, None]
    cdf = 0.3 * stats.poisson.cdf(k, Y) + 0.7 * stats.poisson.cdf(k, 9)
    assert (p.quantile(0.25) == (cdf < 0.25).sum(axis=0)).all()
    assert p.crps(5) == pytest.approx(((cdf - (k >= 5)) ** 2).sum(axis=0))
    assert ((cdf[4] <= p.pit(5)) & (p.pit(5) <= cdf[5])).all()


def test_what_cannot_be_mixed_is_refused():
    p, classes = from_normals([Y], [Y]), uq.ClassPredictive.from_logits
    labelled = [from_normals([pd.Series(Y, list(c))], [Y]) for c in ("abcd", "dcba")]
    for parts, weights, message in [
        ([p, counts(Y[None])], None, "A mass and a density"),
        ([p, classes([Y])], None, "of one kind"),
        ([p, from_normals([[0]], [[1]])], None, "same rows"),
        (labelled, None, "parts"),
        ([p, from_normals(MEANS, STDS)], None, "same targets"),
        ([classes([Y], "ab"), classes([Y], "ba")], None, "same classes"),
        ([p, p.with_errors(1)], None, "known errors"),
        ([p, p.mapped(np.ones((1, 2)) / 2)], None, "CDF map"),
        ([], None, "list of predictions"),
        *(([p, p], bad, "2 finite weights") for bad in ([1], [0, 0], [2, -1], [1, np.nan])),
    ]:
        with pytest.raises(uq.InputError, match=message):
            mix(parts, weights)
