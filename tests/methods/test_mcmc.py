import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import uqflax as uq
from tests import small
from tests.tasks import make_task
from uqflax.engine.task import replicate
from uqflax.methods import DeviceData, Runtime, fit_tasks, mcmc, prior
from uqflax.methods.mcmc import Record

METHOD = uq.MCMC(chains=3, draws=20, thin=10, warmup=400)
X, Y = small.curve()


def task_for(method=METHOD, rows=60, stream=0):
    return make_task(X, Y, range(rows), method, stream=stream)


def fit(*tasks):
    return fit_tasks(X, tasks)


def test_chains_fit_a_curve_and_report_on_themselves():
    reports = []
    task = task_for()
    (draws,) = METHOD.fit(
        DeviceData.from_tasks(X, [task]),
        [task],
        Runtime(report_progress=lambda *news: reports.append(news)),
    )
    x = task.x_scaler.to_float32(X[task.rows])
    outputs = METHOD.outputs(task.recipe, draws.arrays, x, jax.random.key(0))
    assert outputs.shape == (60, 60, 2)
    assert np.std(outputs[..., 0].mean(axis=0) - task.y[:, 0]) * Y.std() < 1.5
    assert draws.arrays["log_density"].shape == (3, 20)
    assert len(draws.report["divergences"]) == len(set(draws.report["step_size"])) == 3
    assert len({done for activity, done, _ in reports if activity == "Sampling"}) > 20


@pytest.mark.slow
def test_step_sizes_that_are_absurd_fail_their_own_task_alone():
    sizes = 100.0, 1e-6, 0.003
    huge, tiny, sound = fit(*(task_for(METHOD.replace(step_size=size)) for size in sizes))
    assert "chain 0 is stuck" in huge.failure and "step size 1e+02" in huge.failure
    assert "chain 2 is frozen at step size 1e-06" in tiny.failure
    assert sound.failure is None
    assert sound.report["step_size"] == pytest.approx([0.003] * 3)


def test_nuts_fails_at_step_size_100():
    method = uq.MCMC(sampler="nuts", chains=3, draws=10, warmup=20, step_size=100.0)
    with pytest.raises(uq.FitError, match="chain 0 is stuck in 100% of its steps"):
        small.fit(X, Y, method=method)


def records(**changes):
    ones = np.ones((2, 5))
    return Record(ones[..., None], ones, ones, 0 * ones.astype(int), ones)._replace(**changes)


def test_a_chain_that_is_nan_is_named():
    assert mcmc._failure(records(), steps=50) is None
    broken = records(log_density=np.array([[0.0] * 5, [np.nan] * 5]))
    assert "failed: chain 1 has no finite log density." in mcmc._failure(broken, steps=50)


@pytest.mark.parametrize(
    ("folds", "message"), [(0, r"^400,080 draws.*13\.8 GB"), (5, r"^2,400,480 draws.*83\.0 GB")]
)
def test_draws_that_cannot_be_held_are_refused_with_their_size(folds, message):
    method, splits = uq.MCMC(draws=100_000), uq.Splits(folds=folds)
    with pytest.raises(uq.InputError, match=f"{message}.*Lower draws"):
        uq.fit(X, Y, method=method, network=uq.MLP(width=64, depth=3), splits=splits)


def test_hours_of_work_are_refused_unless_thin_is_given(monkeypatch):
    monkeypatch.setattr(mcmc, "CPU_WORK", 1e5)
    monkeypatch.setattr(mcmc, "ACCELERATOR_WORK", 1e5)
    with pytest.raises(uq.InputError, match=r"over 60 rows.*set thin=8"):
        fit(task_for(uq.MCMC()))
    assert fit(task_for())[0].failure is None


def test_chunks_count_each_row_once_and_no_padding(monkeypatch):
    tasks = [task_for(rows=60), task_for(rows=43)]
    recipe, data = tasks[1].recipe, jax.device_put(DeviceData.from_tasks(X, tasks))
    monkeypatch.setattr(prior, "CHUNK_VALUES", 7 * recipe.architecture.profile.activations)
    weights = recipe.architecture.init(jax.random.key(0))
    replica = jax.tree.map(lambda array: array[1], replicate(tasks, 1))
    outputs = prior.predict(recipe, weights, tasks[1].x_scaler.to_float32(X[:43]))
    p = recipe.distribution(outputs)
    expected = stats.norm.logpdf(tasks[1].y, p.mean[:, 0], p.scale[:, 0]).sum()
    total = jax.jit(prior.log_likelihood)(data, replica, weights)
    assert total == pytest.approx(expected, rel=1e-5)


def normalised(inputs, outputs, rngs):
    layers = nnx.Linear(inputs, 4, rngs=rngs), nnx.BatchNorm(4, momentum=0.5, rngs=rngs)
    return nnx.Sequential(*layers, nnx.tanh, nnx.Linear(4, outputs, rngs=rngs))


@pytest.mark.slow
def test_chains_share_batch_statistics_which_have_no_prior():
    task = make_task(X, Y, range(60), METHOD, normalised)
    (draws,) = fit(task)
    assert len(draws.arrays["state"]) == 2
    for statistic in draws.arrays["state"].values():
        assert len(statistic) == 60 and not np.ptp(statistic, axis=0).any()
    with pytest.raises(uq.NotAssessableError, match="without BatchNorm"):
        METHOD.draw_prior(task.recipe, jax.random.key(0))


def test_streams_give_other_draws_and_a_rerun_the_same():
    task = task_for()
    first, again, other = (fit(t)[0] for t in (task, task, dataclasses.replace(task, stream=1)))
    np.testing.assert_array_equal(first.arrays["log_density"], again.arrays["log_density"])
    assert not np.allclose(first.arrays["log_density"], other.arrays["log_density"])
