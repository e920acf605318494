import jax
import numpy as np
import pytest
from scipy import integrate, stats

import uqflax as uq
from tests.predictive.scaled import scaled

WEIGHTS = np.array([0.05, 0.45, 0.2, 0.05, 0.25])
MEANS, STDS, TEMPERATURE = np.array([-0.5, 0.5]), np.array([0.2, 0.4]), 1.3


def mapped(rows, logged):
    means, stds = (values[:, None].repeat(rows, 1) for values in (MEANS, STDS))
    p = scaled(uq.RegressionPredictive.from_normals(means, stds), logged=logged)
    return p.tempered(TEMPERATURE).mapped(WEIGHTS[None])


def true_cdf(y, logged):
    w = (np.log(y) if logged else y) / TEMPERATURE
    u, j = stats.norm.cdf(w[:, None], MEANS, STDS).mean(axis=1), np.arange(5)
    return stats.beta.cdf(u[:, None], j + 1, 5 - j) @ WEIGHTS


@pytest.mark.parametrize("logged", [False, True])
def test_every_number_agrees_with_brute_force(logged):
    y = np.linspace(-6, 6, 8000)
    y = np.exp(y) if logged else y
    everywhere, p, cdf = mapped(8000, logged), mapped(1, logged), true_cdf(y, logged)
    density = np.exp(everywhere.log_prob(y))
    assert everywhere.cdf(y) == pytest.approx(cdf, abs=1e-12)
    assert integrate.cumulative_simpson(density, x=y, initial=0) == pytest.approx(cdf, abs=1e-6)
    assert integrate.simpson(density, y) == pytest.approx(1)

    mean = integrate.simpson(y * density, y)
    assert p.mean == pytest.approx(mean, rel=1e-4)
    assert p.std**2 == pytest.approx(integrate.simpson((y - mean) ** 2 * density, y), rel=1e-4)
    assert np.hypot(p.epistemic_std, p.aleatoric_std) == pytest.approx(p.std)
    below, above = slice(4501), slice(4500, None)
    crps = np.trapezoid(cdf[below] ** 2, y[below]) + np.trapezoid((1 - cdf[above]) ** 2, y[above])
    assert p.crps(y[4500]) == pytest.approx(crps, rel=1e-4)

    levels = [1e-6, 0.05, 0.5, 0.999]
    assert true_cdf(p.quantile(levels)[:, 0], logged) == pytest.approx(levels, rel=1e-6)
    samples = p.sample(jax.random.key(0), 2000)[:, 0]
    assert stats.kstest(true_cdf(samples, logged), "uniform").pvalue > 0.01


def test_the_joint_density_has_the_new_margins_and_is_that_of_the_samples():
    def two_targets(rows):
        means, stds = (np.tile(values[:, None, None], (1, rows, 2)) for values in (MEANS, STDS))
        p = uq.RegressionPredictive.from_normals(means, stds)
        return p.mapped(np.array([WEIGHTS, WEIGHTS[::-1]]))

    axis = np.linspace(-2, 3, 90)
    y, step = np.dstack(np.meshgrid(axis, axis, indexing="ij")).reshape(-1, 2), axis[1] - axis[0]
    p = two_targets(len(y))
    mass = np.exp(p.joint_log_prob(y)) * step**2
    margin = np.exp(p.log_prob(y))[::90, 0] * step
    assert mass.reshape(90, 90).sum(axis=1) == pytest.approx(margin, abs=1e-4)
    products = two_targets(1).sample(jax.random.key(0), 2000)[:, 0].prod(axis=1)
    assert products.mean() == pytest.approx(mass @ y.prod(axis=1), abs=3 * stats.sem(products))
    with pytest.raises(uq.NotAssessableError, match="sample"):
        _ = p.covariance


def test_a_map_does_not_mix_with_known_errors():
    with pytest.raises(uq.InputError, match="known errors"):
        uq.RegressionPredictive.from_normals([[0]], [[1]]).mapped(WEIGHTS[None]).with_errors(1)
