"""Each Bayesian method against linear models whose posteriors are known."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import uqflax as uq
from tests.tasks import architecture
from uqflax.data.scaling import Scaler
from uqflax.methods import Recipe, Task, fit_tasks

NOISE_SD = 0.5
EXACT = {"validation_fraction": 0, "clip_norm": None, "check_every": 500}
# Weak data, with correlated columns, so that both the prior and the correlations matter.
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(24, 2)) @ np.array([[1.0, 0.9], [0.0, 0.4]]) + 0.5
Y = X @ np.array([1.0, -0.5]) + 0.3 + NOISE_SD * RANDOM.normal(size=24)
DESIGN = np.column_stack([np.ones(len(X)), X])


def task_for(method, x, y, rows, noise_sd, network=None, steps=10_000, batch_size=12):
    training = uq.Training(steps=steps, batch_size=batch_size, learning_rate=0.1, **EXACT)
    recipe = Recipe(
        architecture=architecture(network or uq.MLP(depth=0), x.shape[1:], 1),
        targets=1,
        likelihood=uq.Gaussian(noise_sd=noise_sd).adapted(y, np.ones(1)),
        training=method.training_for(training.resolve(len(x))),
        method=method,
    )
    return Task(recipe, rows, Scaler.identity(x.shape[1]), y[rows, None])


def outputs_of(task, draws, x):
    """(draws, rows)"""
    recipe, x = task.recipe, np.asarray(x, np.float32)
    return np.asarray(recipe.method.outputs(recipe, draws.arrays, x, jax.random.key(0)))[..., 0]


def weights_of(task, draws):
    """(draws, 3) the bias and the slopes, read from the predictions."""
    at_zero, *at_units = outputs_of(task, draws, np.eye(3)[:, 1:]).T
    return np.column_stack([at_zero, *(at_units - at_zero)])


def exact(task):
    design = DESIGN[task.rows]
    precision = design.T @ design / NOISE_SD**2 + np.eye(3) / task.recipe.method.prior_scale**2
    return np.linalg.solve(precision, design.T @ Y[task.rows] / NOISE_SD**2), precision


def full(precision):
    return np.linalg.inv(precision)


def mean_field(precision):
    return np.diag(1 / np.diag(precision))


# Each method, and the covariance that it should reach. SWAG's is set by its learning rate.
CASES = {
    "mclmc": (uq.MCMC(draws=800, chains=3), full),
    "nuts": (uq.MCMC(draws=400, chains=3, thin=3, sampler="nuts"), full),
    "last layer": (uq.Laplace(draws=8000), full),
    "diagonal": (uq.Laplace(draws=8000, curvature="diagonal"), mean_field),
    "variational": (uq.Variational(draws=4000), mean_field),
    "swag": (uq.SWAG(draws=4000, snapshots=100, snapshot_rate=0.02), None),
}


@pytest.fixture(scope="module", params=CASES)
def batch(request):
    """Two tasks with different rows, row counts and priors, fitted together."""
    method, covariance = CASES[request.param]
    tasks = [
        task_for(method.replace(prior_scale=scale), X, Y, rows, NOISE_SD)
        for scale, rows in ((1.0, np.arange(24)), (0.2, np.arange(11, 24)))
    ]
    return list(zip(tasks, fit_tasks(X, tasks), strict=True)), covariance


def test_draws_have_the_known_mean_and_covariance(batch):
    fitted, covariance = batch
    for task, draws in fitted:
        assert draws.failure is None
        weights, (mean, precision) = weights_of(task, draws), exact(task)
        distance = np.linalg.cholesky(precision).T @ (weights.mean(axis=0) - mean)
        np.testing.assert_allclose(distance, 0, atol=0.2)
        if covariance:
            whitened = weights @ np.linalg.cholesky(np.linalg.inv(covariance(precision)))
            np.testing.assert_allclose(np.cov(whitened.T), np.eye(3), atol=0.2)


def test_densities_are_those_of_the_draws(batch):
    for task, draws in batch[0]:
        method, weights = task.recipe.method, weights_of(task, draws)
        log_prior = stats.norm.logpdf(weights, 0, method.prior_scale).sum(axis=1)
        if method.kind == "chains":
            fitted = weights @ DESIGN[task.rows].T
            joint = log_prior + stats.norm.logpdf(Y[task.rows], fitted, NOISE_SD).sum(axis=1)
            expected = joint.reshape(method.chains, method.draws)
            np.testing.assert_allclose(draws.arrays["log_density"], expected, atol=1e-3)
        else:
            np.testing.assert_allclose(draws.arrays["log_prior"], log_prior, atol=1e-3)
            log_q = stats.multivariate_normal.logpdf(weights, weights.mean(0), np.cov(weights.T))
            assert np.abs(draws.arrays["log_q"] - log_q).mean() < 0.1


@pytest.mark.parametrize("kind", [uq.MCMC, uq.Laplace, uq.Variational, uq.SWAG])
def test_prior_draws_have_the_stated_scale(kind):
    method = kind(prior_scale=0.3)
    recipe = task_for(method, X, Y, np.arange(24), NOISE_SD, uq.MLP(width=40, depth=2)).recipe
    weights = method.draw_prior(recipe, jax.random.key(0))
    assert weights.shapes == recipe.architecture.shapes
    values = np.concatenate([np.ravel(array) for array in weights.params.values()])
    assert stats.kstest(values, stats.norm(0, 0.3).cdf).pvalue > 0.01


def slope(inputs, outputs, rngs):
    return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)


def fit_three_rows(method):
    """f = wx on x = y = 1, 2, 3 with noise sd 2. The precision is 4.5: a sum, and not a mean."""
    y = np.array([1.0, 2.0, 3.0])
    task = task_for(method, y[:, None], y, np.arange(3), 2.0, slope, steps=1000)
    (draws,) = fit_tasks(y[:, None], [task])
    return outputs_of(task, draws, [[2.0]])[:, 0], draws.report


def test_laplace_is_exact_on_three_rows():
    at_two, report = fit_three_rows(uq.Laplace(prior_scale=1.0, draws=50_000))
    assert at_two.mean() / 2 == pytest.approx(0.7778, abs=1e-4)
    assert at_two.var() == pytest.approx(0.8889, rel=0.03)
    assert report["log_evidence"] == pytest.approx(-5.9772, abs=1e-4)


@pytest.mark.slow
def test_mcmc_agrees_on_three_rows():
    at_two, _ = fit_three_rows(uq.MCMC(sampler="nuts", chains=3, draws=600, thin=4))
    assert at_two.mean() / 2 == pytest.approx(0.7778, abs=0.04)
    assert at_two.var() == pytest.approx(0.8889, rel=0.1)


def test_mclmc_refuses_a_single_weight():
    with pytest.raises(uq.InputError, match="Set sampler to nuts"):
        fit_three_rows(uq.MCMC())


@pytest.mark.parametrize("y", [Y, Y[:, None]], ids=["flat", "column"])
def test_fit_gives_the_known_predictive_and_evidence(y):
    model = uq.fit(
        X,
        y,
        method=uq.Laplace(prior_scale=1.0, draws=20_000),
        network=uq.MLP(depth=0),
        likelihood=uq.Gaussian(noise_sd=NOISE_SD),
        training=uq.Training(steps=2000, learning_rate=0.1, **EXACT),
        scaling=uq.Scaling(standardise=False),
        splits=uq.Splits(test_fraction=0, calibration_fraction=0),
    )
    covariance = np.linalg.inv(DESIGN.T @ DESIGN / NOISE_SD**2 + np.eye(3))
    latent = np.diag(DESIGN @ covariance @ DESIGN.T)
    p = model.predict(X)
    mean = DESIGN @ covariance @ DESIGN.T @ Y / NOISE_SD**2
    np.testing.assert_allclose(p.mean.ravel(), mean, atol=1e-3)
    np.testing.assert_allclose(p.epistemic_std.ravel() ** 2, latent, rtol=0.05)
    np.testing.assert_allclose(p.std.ravel() ** 2, latent + NOISE_SD**2, rtol=0.02)
    marginal = stats.multivariate_normal(cov=DESIGN @ DESIGN.T + NOISE_SD**2 * np.eye(len(X)))
    assert model.report["log_evidence"] == pytest.approx(marginal.logpdf(Y), abs=1e-3)


@pytest.mark.parametrize("case", ["mclmc", "last layer", "variational"])
@pytest.mark.slow
def test_known_errors_add_to_the_noise(case):
    """Errors of 0.4 and noise of 0.3 make the same posterior as noise of 0.5."""
    method, covariance = CASES[case]
    task = task_for(method.replace(prior_scale=1.0), X, Y, np.arange(24), noise_sd=0.3)
    task = dataclasses.replace(task, errors=np.full((24, 1), 0.4))
    (draws,) = fit_tasks(X, [task])
    expected = np.diag(covariance(exact(task)[1])) ** 0.5
    np.testing.assert_allclose(weights_of(task, draws).std(axis=0), expected, rtol=0.1)
