import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from tests.tasks import architecture, make_task
from uqflax.methods import Batch, DeviceData, Recipe, curvature, laplace, prior
from uqflax.methods.laplace import Curvature
from uqflax.methods.vector import ravel


class Own(nnx.Module):
    """Its last layer is neither defined last nor last by name."""

    def __init__(self, inputs, outputs, rngs):
        self.a_out = nnx.Linear(6, outputs, rngs=rngs)
        self.norm = nnx.BatchNorm(6, rngs=rngs)
        self.z_in = nnx.Linear(inputs, 6, rngs=rngs)

    @nnx.jit
    def __call__(self, x):
        return self.a_out(jnp.tanh(self.norm(self.z_in(x))))


class TwoHeads(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.trunk = nnx.Param(jnp.ones((inputs, 4)))
        self.mean = nnx.Param(jnp.ones(4))
        self.offset = nnx.Param(jnp.ones((1, 1)))
        self.sd = nnx.Linear(4, 1, rngs=rngs)
        self.unused = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, x):
        hidden = jnp.tanh(x @ self.trunk[...])
        return jnp.hstack([(hidden @ self.mean[...])[:, None] + self.offset[...], self.sd(hidden)])


def recipe_for(network, likelihood, targets=1):
    sizes = likelihood.outputs(targets), likelihood.shared(targets)
    return Recipe(
        architecture=architecture(network, (2,), *sizes),
        targets=targets,
        likelihood=likelihood,
        training=uq.Training(),
        method=uq.Laplace(),
    )


@pytest.mark.parametrize(
    ("network", "paths"),
    [
        (uq.MLP(), ("head.bias", "head.kernel")),
        (Own, ("a_out.bias", "a_out.kernel")),
        (TwoHeads, ("mean", "offset", "sd.bias", "sd.kernel")),
    ],
)
def test_the_last_layer_is_found_by_what_it_does(network, paths):
    assert curvature.last_layer(recipe_for(network, uq.StudentT())) == paths


MODULE = Own(2, 1, nnx.Rngs(0))
MODULE.eval()
X = small.curve()[0]
TRUTH = np.asarray(MODULE(X))[:, 0]
Y = TRUTH + 0.3 * np.random.default_rng(1).normal(size=len(X))


def post_hoc(likelihood, **changes):
    settings = {"method": "laplace", "start": MODULE, "scaling": uq.Scaling(standardise=False)}
    settings["splits"] = uq.Splits(folds=0)
    return uq.fit(X, Y, network=Own, likelihood=likelihood, **settings | changes)


@pytest.mark.parametrize(
    "kind", ["last_layer", pytest.param("last_layer_diagonal", marks=pytest.mark.slow), "diagonal"]
)
def test_a_given_network_keeps_its_mean_and_gets_a_noise_level(kind, tmp_path):
    model = post_hoc(uq.Gaussian(noise="constant"), method=uq.Laplace(curvature=kind, draws=50))
    model.save(tmp_path / "run")
    p = uq.load(tmp_path / "run", network=Own).predict(X)
    np.testing.assert_allclose(p.mean, TRUTH, atol=1e-5)
    assert (p.epistemic_std > 0.01).all()
    rms = np.sqrt(np.mean((Y - TRUTH)[model.rows.train] ** 2))
    assert model.report["residual_rms"] == pytest.approx([rms], rel=1e-4)
    assert model.report["noise_sd"] == pytest.approx([rms], rel=1e-4)
    assert model.history.empty and not model.notes


@pytest.mark.slow
def test_a_temperature_scales_the_variance():
    full, cold = (
        post_hoc(uq.Gaussian(noise="constant"), method=method, recalibration="none").predict(X)
        for method in (uq.Laplace(draws=50), uq.Laplace(draws=50, temperature=0.04))
    )
    np.testing.assert_allclose(cold.epistemic_std, 0.2 * full.epistemic_std, rtol=1e-3)


@pytest.mark.parametrize("log_sd", [-9.0, 0.5])
def test_a_shared_value_is_found_whatever_its_link(log_sd):
    class LogScale(uq.Gaussian):
        def log_likelihood(self, outputs, targets, y, errors=None):
            return jax.scipy.stats.norm.logpdf(y[:, 0], outputs[:, 0], jnp.exp(outputs[:, 1]))

    y, recipe = (
        np.exp(log_sd) * jnp.array([[1.0], [-1]]),
        recipe_for(Own, LogScale(noise="constant")),
    )
    found = laplace._best_shared(recipe, jnp.zeros((2, 2)), Batch(None, y, None), np.ones(2, bool))
    assert found == pytest.approx(log_sd, abs=1e-3)


def test_noise_far_above_the_residuals_is_noted():
    with pytest.warns(uq.UqflaxWarning, match=r"noise sd is 3 .* RMS of 0\.[23].*hides"):
        post_hoc(uq.Gaussian(noise_sd=3.0))


def test_standardising_for_a_given_network_is_noted():
    with pytest.warns(uq.UqflaxWarning, match=r"standardise=False"):
        post_hoc(uq.Gaussian(noise="constant"), scaling=uq.Scaling())


def test_several_given_networks_are_refused():
    with pytest.raises(uq.InputError, match="one network"):
        post_hoc(uq.Gaussian(noise="constant"), start=[MODULE, MODULE])


def test_a_given_network_that_is_nan_fails():
    broken = nnx.clone(MODULE)
    broken.a_out.bias[...] = jnp.full(1, jnp.nan)
    with pytest.raises(uq.FitError, match="not finite"):
        post_hoc(uq.Gaussian(noise="constant"), start=broken)


def test_a_full_curvature_of_100_000_weights_is_refused():
    with pytest.raises(uq.InputError, match=r"100,000 weights would take 80\.0 GB.*diagonal"):
        uq.fit(X, Y, method="laplace", network=uq.MLP(width=49_999, depth=1))


def test_the_curvature_is_factorised_in_float64():
    sds = Curvature.from_matrix(np.full((2, 2), 1e8)).sds(prior_scale=1.0)
    assert -2 * np.log(sds).sum() == pytest.approx(19.1138, abs=1e-4)


def test_the_fitted_prior_has_the_most_evidence():
    spectrum, centre = Curvature.from_matrix(np.array([0.0, 3.0, 50.0])), np.array([0.1, -2.0, 0.7])
    scales = np.geomspace(0.01, 100, 4001)
    best = scales[np.argmax([spectrum.log_occam_factor(centre, scale) for scale in scales])]
    assert spectrum.best_prior_scale(centre) == pytest.approx(best, rel=2e-3)


@pytest.mark.parametrize("diagonal", [False, True])
def test_chunks_add_up_to_the_gauss_newton_matrix_of_a_classifier(diagonal, monkeypatch):
    _, labels = np.unique(small.labels(small.curve()[1]), return_inverse=True)
    tasks = [make_task(X, labels, range(rows)) for rows in (50, 31)]
    recipe, x = tasks[1].recipe, tasks[1].x_scaler.to_float32(X[:31])
    weights, paths = recipe.architecture.init(jax.random.key(0)), curvature.all_layers(recipe)

    flat, unravel = ravel(weights.params)

    def logits(flat):
        return prior.predict(recipe, weights._replace(params=unravel(flat)), x)

    jacobian, p = jax.jit(jax.jacobian(logits))(flat), np.asarray(jax.nn.softmax(logits(flat)))
    information = p[:, :, None] * (np.eye(3) - p[:, None, :])
    expected = np.einsum("rai,rab,rbj->ij", jacobian, information, jacobian)
    monkeypatch.setattr(prior, "CHUNK_VALUES", 5000)
    on_device = DeviceData.from_tasks(X, tasks)
    found = curvature.gauss_newton(
        curvature.FittedNetwork(recipe, weights, on_device, 1, 31), paths, diagonal
    )
    np.testing.assert_allclose(found, np.diag(expected) if diagonal else expected, atol=1e-4)


class Mixed(Own):
    def __call__(self, x):
        return super().__call__(x).cumsum(axis=1)


# Six outputs make each kernel square, so its shape does not tell which axis they are on.
@pytest.mark.parametrize(("network", "axis"), [(uq.MLP(width=6), 0), (Own, -1), (Mixed, None)])
def test_a_dense_last_layer_takes_a_short_cut_to_the_same_matrix(network, axis, monkeypatch):
    task = make_task(X, np.column_stack([Y, X[:, 0] * Y, X[:, 1] + Y]), range(31), network=network)
    weights, paths = (
        task.recipe.architecture.init(jax.random.key(0)),
        curvature.last_layer(task.recipe),
    )
    fitted = curvature.FittedNetwork(task.recipe, weights, DeviceData.from_tasks(X, [task]), 0, 31)
    found = {each: curvature._by_output(fitted, paths, each) for each in (0, -1)}
    assert [each for each in found if found[each] is not None] == [axis] * (axis is not None)
    if axis is not None:
        monkeypatch.setattr(curvature, "_by_output", lambda *_: None)
        expected = curvature.gauss_newton(fitted, paths, False)
        np.testing.assert_allclose(found[axis], expected, atol=1e-6 * expected.max())


@pytest.mark.parametrize(("network", "form"), [(Own, "dense diagonal"), (Mixed, "diagonal")])
def test_so_does_its_diagonal(network, form):
    _, labels = np.unique(small.labels(small.curve()[1]), return_inverse=True)
    task = make_task(X, labels, range(31), network=network)
    weights = task.recipe.architecture.init(jax.random.key(0))
    paths = curvature.last_layer(task.recipe)
    fitted = curvature.FittedNetwork(task.recipe, weights, DeviceData.from_tasks(X, [task]), 0, 31)
    assert curvature._diagonal_form(fitted, paths, np.arange(31)) == form
    found, full = (curvature.gauss_newton(fitted, paths, diagonal) for diagonal in (True, False))
    np.testing.assert_allclose(found, np.diag(full), atol=1e-5 * full.max())


def test_the_diagonal_never_holds_the_whole_jacobian(monkeypatch):
    x, y = small.curve(2000)
    task = make_task(x, y, range(2000), network=uq.MLP())
    weights, held = task.recipe.architecture.init(jax.random.key(0)), []

    def measured(*arguments):
        memory = of_chunk.lower(*arguments).compile().memory_analysis()
        held.append(memory.temp_size_in_bytes + memory.output_size_in_bytes)
        return np.zeros(prior.count(weights.params))

    of_chunk = curvature._chunk_factors
    monkeypatch.setattr(curvature, "_chunk_factors", measured)
    paths = curvature.all_layers(task.recipe)
    fitted = curvature.FittedNetwork(
        task.recipe, weights, DeviceData.from_tasks(x, [task]), 0, 2000
    )
    curvature.gauss_newton(fitted, paths, True)
    assert max(held) < 4 * 2000 * 2 * prior.count(weights.params) / 4


@pytest.mark.parametrize("likelihood", [uq.Gaussian(), uq.FullCovariance(), uq.StudentT()])
def test_fisher_information_is_the_variance_of_the_score(likelihood, monkeypatch):
    monkeypatch.setattr("uqflax.likelihoods.likelihood.FISHER_SAMPLES", 20_000)
    recipe = recipe_for(uq.MLP(), likelihood, targets=2)
    outputs = jnp.linspace(-0.5, 0.8, recipe.architecture.width)
    errors = None if isinstance(likelihood, uq.StudentT) else jnp.array([0.3, 0.6])

    @jax.jit
    def both(key):
        p = recipe.distribution(jnp.tile(outputs, (20_000, 1)), errors)
        score = jax.grad(lambda o, y: likelihood.joint_log_prob(recipe.distribution(o, errors), y))
        scores = jax.vmap(score, (None, 0))(outputs, likelihood.sample(p, key))
        return likelihood.fisher(outputs, 2, errors, key), jnp.cov(scores.T)

    np.testing.assert_allclose(*both(jax.random.key(0)), rtol=0.07, atol=0.05)
