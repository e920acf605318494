"""SGHMC against linear models whose posteriors are known."""

import dataclasses

import numpy as np
import pytest

import uqflax as uq
from tests import small
from tests.methods.test_known_posterior import NOISE_SD, X, Y, exact, task_for, weights_of
from tests.model.test_resume import assert_same, stop
from uqflax.methods import Runtime, fit_tasks

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
TINY = uq.SGHMC(chains=3, draws=10, thin=50)


def whitened(task, draws, mean, precision):
    return (weights_of(task, draws) - mean) @ np.linalg.cholesky(precision)


@pytest.mark.parametrize("temperature", [None, pytest.param(0.25, marks=pytest.mark.slow)])
def test_draws_have_the_known_mean_and_covariance(temperature):
    """Two tasks with different rows, row counts and priors, fitted together."""
    method = uq.SGHMC(chains=3, draws=400, thin=250, step_size=0.05, temperature=temperature)
    tasks = [
        task_for(method.replace(prior_scale=scale), X, Y, rows, NOISE_SD, steps=500)
        for scale, rows in ((1.0, np.arange(24)), (0.2, np.arange(11, 24)))
    ]
    for task, draws in zip(tasks, fit_tasks(X, tasks), strict=True):
        z = whitened(task, draws, *exact(task)) / (temperature or 1) ** 0.5
        np.testing.assert_allclose(z.mean(axis=0), 0, atol=0.15)
        np.testing.assert_allclose(np.cov(z.T), np.eye(3), atol=0.2)


@pytest.mark.slow
@pytest.mark.parametrize(("thin", "error"), [(None, 0.3), (1250, 0.12)])
def test_20_000_streamed_rows_are_sampled_in_small_batches(thin, error):
    random = np.random.default_rng(0)
    x = random.normal(size=(20_000, 2))
    y = x @ [1.0, -0.5] + NOISE_SD * random.normal(size=len(x))
    method = uq.SGHMC(chains=3, draws=100, thin=thin)
    task = task_for(method, x, y, np.arange(len(x)), NOISE_SD, steps=500, batch_size=128)
    (draws,) = fit_tasks(x, [task], Runtime(uq.Hardware(stream=True)))
    design = np.column_stack([np.ones(len(x)), x])
    precision = design.T @ design / NOISE_SD**2 + np.eye(3)
    z = whitened(task, draws, np.linalg.solve(precision, design.T @ y / NOISE_SD**2), precision)
    np.testing.assert_allclose(z.mean(axis=0), 0, atol=0.3)
    np.testing.assert_allclose(z.std(axis=0), 1, atol=error)


@pytest.mark.slow
def test_it_resumes_within_a_cycle(tmp_path):
    method = TINY.replace(draws=2, warmup_cycles=1, thin=300)
    stop(tmp_path, stage=1, step=300, method=method)
    resumed = small.fit(*small.curve(), method=method, workdir=tmp_path)
    assert_same(resumed, small.fit(*small.curve(), method=method))


@pytest.mark.slow
def test_accumulating_gradients_gives_the_same_draws():
    method = TINY.replace(draws=2, warmup_cycles=0, thin=10)
    task = task_for(method, X, Y, np.arange(24), NOISE_SD, steps=10)
    recipe = task.recipe.replace(training=task.recipe.training.replace(accumulate=3))
    whole, parts = fit_tasks(X, [task, dataclasses.replace(task, recipe=recipe)])
    np.testing.assert_allclose(weights_of(task, parts), weights_of(task, whole), atol=1e-4)


@pytest.mark.slow
def test_a_chain_that_diverges_is_an_error():
    with pytest.raises(uq.FitError, match=r"SGHMC diverged .* lower step_size"):
        small.fit(*small.curve(), method=TINY.replace(step_size=1e30))


@pytest.mark.parametrize(
    "changes", [{"method": uq.SGHMC(temperature=0.1)}, {"network": uq.MLP(dropout=0.1)}]
)
def test_sbc_refuses_chains_that_sample_no_posterior(changes):
    with pytest.raises(uq.NotAssessableError, match="temperature or dropout"):
        uq.studies.sbc(**{"method": "sghmc"} | changes, progress=False)
