"""SNGP against Gaussian processes in NumPy, and on networks of users."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

import uqflax as uq
from tests import small
from tests.methods.test_known_posterior import outputs_of, task_for
from tests.networks import test_raw_inputs as raw
from tests.tasks import make_task
from uqflax.methods import Runtime, Weights, fit_tasks, sngp, with_features

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
TINY = uq.SNGP(draws=30, random_features=64)
RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-2, 2, (50, 1))
Y = np.sin(2 * X[:, 0]) + 0.2 * RANDOM.normal(size=len(X))
GRID = np.linspace(-5, 5, 21)[:, None]


def first_member(draws):
    return jax.tree.map(lambda array: np.asarray(array[0]), draws.weights)


def random_features(draws, x, scale):
    """Those of a network with no hidden layer, at a length scale of 1."""
    state = jax.tree.map(np.float64, first_member(draws).state)
    angles = x / state[sngp.SPREAD] @ state[sngp.FREQUENCIES] + state[sngp.PHASES]
    return scale * np.sqrt(2 / angles.shape[1]) * np.cos(angles)


@pytest.mark.slow
def test_with_no_hidden_layer_it_is_the_exact_gaussian_process():
    task = task_for(uq.SNGP(draws=4000, length_scale=0.5), X, Y, np.arange(50), 0.2, steps=3000)
    training = task.recipe.training.replace(learning_rate=0.01, weight_decay=0.0)
    task = dataclasses.replace(task, recipe=task.recipe.replace(training=training))
    (draws,) = fit_tasks(X, [task])
    length = 0.5 * first_member(draws).state[sngp.SPREAD]

    def kernel(a, b):
        return np.exp(-((a - b.T) ** 2) / (2 * length**2))

    gain = np.linalg.solve(kernel(X, X) + 0.2**2 * np.eye(len(X)), kernel(X, GRID))
    outputs = outputs_of(task, draws, GRID)
    sd = np.sqrt(1 - (gain * kernel(X, GRID)).sum(axis=0))
    # 1,024 features give the kernel to about 0.03.
    assert (abs(outputs.mean(axis=0) - Y @ gain) < 0.03 + sd / 4).all()
    np.testing.assert_allclose(outputs.std(axis=0), sd, rtol=0.1)


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_the_covariance_counts_each_row_once_even_with_little_noise(stream):
    """No batch divides these rows, and the precision spans more than float32 resolves."""
    method = TINY.replace(draws=20_000)
    tasks = [task_for(method, X, Y, np.arange(rows), 3e-4, steps=20) for rows in (50, 17)]
    fitted = fit_tasks(X, tasks, Runtime(uq.Hardware(stream=stream)))
    for task, draws in zip(tasks, fitted, strict=True):
        seen, new = (random_features(draws, x, 1) for x in (X[task.rows], GRID))
        covariance = np.linalg.inv(np.eye(64) + seen.T @ seen / 3e-4**2)
        sd = np.diag(new @ covariance @ new.T) ** 0.5
        found = outputs_of(task, draws, GRID).std(axis=0, dtype=float)
        np.testing.assert_allclose(found, sd, rtol=0.03)


@pytest.mark.slow
def test_logits_share_the_covariance_of_their_largest_information():
    labels, method = np.digitize(Y, [-0.5, 0.5]), TINY.replace(draws=20_000)
    task = make_task(X, labels, range(50), method, uq.MLP(depth=0))
    (draws,) = fit_tasks(X, [task])
    seen, new = (random_features(draws, task.x_scaler.apply(x), 2) for x in (X, GRID))
    p = softmax(seen @ first_member(draws).params[sngp.COEFFICIENTS], axis=1)
    covariance = np.linalg.inv(np.eye(64) + seen.T * (p * (1 - p)).max(axis=1) @ seen)
    grid = np.float32(task.x_scaler.apply(GRID))
    logits = method.outputs(task.recipe, draws.arrays, grid, jax.random.key(0))
    sd = np.diag(new @ covariance @ new.T) ** 0.5
    np.testing.assert_allclose(np.std(logits, axis=0), np.tile(sd, (3, 1)).T, rtol=0.04)


@pytest.mark.slow
def test_kernels_keep_their_bound_and_the_spread_grows_away_from_the_data():
    x, y = small.curve()
    method = uq.SNGP(spectral_bound=0.9, random_features=256)
    model = uq.fit(x, y, method=method, training=uq.Training(steps=500))
    assert model.rows.folds  # It is cross-fitted.
    used = method.bounded(first_member(model.predictor.draws)).params
    norms = [np.linalg.norm(used[f"hidden.{layer}.kernel"], 2) for layer in range(3)]
    np.testing.assert_allclose(norms, 0.9, rtol=0.05)
    ring = np.array([[np.cos(angle), np.sin(angle)] for angle in range(6)])
    near, out, far = (model.predict(r * ring).epistemic_std.mean() for r in (0.5, 3, 30))
    assert 3 * near < out < far < 1.5 * y.std()


def test_a_given_network_is_not_scaled_down():
    recipe = make_task(X, Y, range(50), TINY).recipe
    drawn = recipe.architecture.init(jax.random.key(0))
    start = Weights({"hidden.0.kernel": 100 * drawn.params["hidden.0.kernel"]}, {})
    weights = jax.jit(TINY.init)(recipe, jax.random.key(0), start)
    used = TINY.bounded(weights).params["hidden.0.kernel"]
    np.testing.assert_allclose(used, start.params["hidden.0.kernel"], rtol=1e-4)


def test_attention_is_bounded_over_all_its_heads():
    path, kernel = "attention.query.kernel", RANDOM.normal(size=(8, 4, 2)).astype(np.float32)
    top = np.linalg.svd(kernel.reshape(8, 8))[2][0]
    weights = Weights({path: kernel}, {sngp.DIRECTION + path: top, sngp.LEAST_BOUND + path: 0})
    used = TINY.bounded(weights).params[path]
    assert np.linalg.norm(used.reshape(8, 8), 2) == pytest.approx(TINY.spectral_bound, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("trainable", [(), ("head.*",)])
def test_a_network_of_dict_inputs_learns_also_when_frozen(trainable, tmp_path):
    training = small.SETTINGS["training"].replace(trainable=trainable)
    given = {"network": raw.Reader, "method": uq.SNGP(members=2, draws=30, random_features=256)}
    model = small.fit(raw.X, raw.Y, training=training, **given)
    model.save(tmp_path)
    p = uq.load(tmp_path, network=raw.Reader).predict(raw.X)
    assert p.draws == 60 and np.array_equal(p.std, model.predict(raw.X).std)
    assert np.std(p.mean - raw.Y) < 0.5 * raw.Y.std()


LAYERS = [nnx.Linear(3, 3, rngs=nnx.Rngs(seed)) for seed in range(3)]
FIRST, SECOND, THIRD = LAYERS
ROWS = RANDOM.normal(size=(4, 3)).astype(np.float32)


@pytest.mark.parametrize(
    "head",
    [
        SECOND,
        lambda h: jax.numpy.concatenate([SECOND(h), THIRD(h) / 2], axis=-1),
        lambda h: jax.numpy.einsum("oi,ir->or", SECOND.kernel[...], h.T).T,
    ],
)
def test_the_features_are_what_the_last_layer_reads(head):
    features, outputs, state = with_features(lambda x: (head(nnx.relu(FIRST(x))), {"a": x}), ROWS)
    np.testing.assert_array_equal(features, nnx.relu(FIRST(ROWS)))
    np.testing.assert_allclose(outputs, head(features), rtol=1e-6)
    np.testing.assert_array_equal(state["a"], ROWS)


@pytest.mark.parametrize(
    ("network", "cause"),
    [
        (lambda x: nnx.tanh(FIRST(x)), "come from tanh"),
        (lambda x: x + FIRST(x), "come from its inputs"),
        (lambda x: SECOND(FIRST(x)) + THIRD(x), "2 layers with different inputs"),
        (lambda x: jax.jit(SECOND.__call__)(FIRST(x)), "outside any jit"),
        (lambda x: FIRST(x[:, None]).reshape(4, 3), "before that layer"),
    ],
)
def test_a_network_with_no_last_dense_layer_is_refused(network, cause):
    with pytest.raises(uq.InputError, match=cause):
        with_features(lambda x: (network(x), {}), ROWS)
