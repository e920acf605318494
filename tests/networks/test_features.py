import jax
import jax.numpy as jnp
import numpy as np
import pytest

from uqflax.networks.features import MOST_FEATURES, features_of

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 4, 4)).astype(np.float32)  # Rows, steps and channels have one size.
A, B = RNG.normal(size=(2, 4, 4)).astype(np.float32)
HIDDEN = np.tanh(X @ A)


def hidden(x):
    return jnp.tanh(x @ A)


def recurrent(x):
    step = lambda h, row: (hidden(row) + h, None)  # noqa: E731
    return jax.lax.scan(step, jnp.zeros_like(x[:, 0]), x.swapaxes(0, 1))[0]


def convolved(x):
    return jax.lax.conv(hidden(x).swapaxes(1, 2), B[..., None], (1,), "SAME").swapaxes(1, 2)


NETWORKS = {
    "pooled": (lambda x: hidden(x).mean(1) @ B, HIDDEN.mean(1)),
    "activation": (lambda x: jax.nn.softplus(hidden(x)[:, 0] @ B + 1), HIDDEN[:, 0]),
    "transposed": (lambda x: (B @ hidden(x)[:, 0].T).T, HIDDEN[:, 0]),
    "jit and remat": (jax.jit(jax.checkpoint(lambda x: hidden(x)[:, 1] @ B)), HIDDEN[:, 1]),
    "tokens": (lambda x: hidden(x) @ B, HIDDEN.mean(1)),
    "steps first": (lambda x: (hidden(x.swapaxes(0, 1)) @ B).swapaxes(0, 1), HIDDEN.mean(1)),
    "convolution": (convolved, HIDDEN.mean(1)),
    "two heads": (lambda x: hidden(x)[:, 0] @ B + x[:, 1] @ A, np.hstack([HIDDEN[:, 0], X[:, 1]])),
    "loop": (lambda x: 2 * recurrent(x), HIDDEN.sum(1)),
    "rows merged": (lambda x: (x.reshape(-1, 4) @ A).reshape(x.shape), (X @ A).mean(1)),
    "no product": (lambda x: 2 * x[:, 0], 2 * X[:, 0]),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_features_are_what_the_last_layers_read(name):
    network, expected = NETWORKS[name]
    found = jax.jit(lambda x: features_of(network, x))(X)
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("rows", [2, 8, 9])
def test_a_network_that_takes_its_batch_in_parts_has_its_outputs_whatever_the_batch(rows):
    def network(x):
        return jax.lax.map(lambda row: hidden(row) @ B[:, :2], x, batch_size=4)

    x = RNG.normal(size=(rows, 4)).astype(np.float32)
    found = jax.jit(lambda x: features_of(network, x))(x)
    np.testing.assert_allclose(found, np.tanh(x @ A) @ B[:, :2], atol=1e-5)


def test_a_wide_layer_gives_a_bounded_sample():
    x = np.arange(2 * 5000, dtype=np.float32).reshape(2, -1)
    found = jax.jit(lambda x: features_of(lambda x: x @ np.ones((5000, 1), np.float32), x))(x)
    assert found.shape == (2, MOST_FEATURES) and found[0, [0, -1]].tolist() == [0, 4999]
