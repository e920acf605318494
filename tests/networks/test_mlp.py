import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from scipy import stats

import uqflax as uq
from tests import small
from uqflax.networks.mlp import Piecewise, silu


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.float32, 2e-5), (jnp.bfloat16, 2e-2)])
def test_silu_and_its_derivatives_are_those_of_jax(dtype, tolerance):
    x = jnp.linspace(-30, 30, 241)
    ours, theirs = silu, jax.nn.silu
    for _ in range(3):
        found = jax.vmap(ours)(x.astype(dtype)).astype(jnp.float32)
        np.testing.assert_allclose(found, jax.vmap(theirs)(x), rtol=tolerance, atol=tolerance)
        ours, theirs = jax.grad(ours), jax.grad(theirs)


def test_frequencies_fit_ripples_that_the_plain_network_misses(tmp_path):
    x, new = small.curve()[0], small.curve(seed=1)[0]
    y = np.sin(15 * x[:, 0]) + np.random.default_rng(1).normal(0, 0.1, len(x))
    periodic = uq.MLP(width=16, depth=1, frequencies=8, frequency_scale=8.0)
    small.fit(x, y, network=periodic).save(tmp_path / "run")

    def error(model):
        return np.sqrt(np.mean((model.predict(new).mean - np.sin(15 * new[:, 0])) ** 2))

    assert error(uq.load(tmp_path / "run")) < 0.3 < 0.6 < error(small.fit(x, y))


def test_a_piecewise_code_interpolates_between_normal_quantiles():
    code, x = Piecewise(2, 4, nnx.Rngs(0)), np.linspace(-3, 3, 50, dtype=np.float32)
    knots, rises = stats.norm.ppf([0.1, 0.3, 0.5, 0.7, 0.9]), np.asarray(code.rises[...])
    heights = np.concatenate([0 * rises[:1], rises.cumsum(axis=0)]) - rises.sum(axis=0) / 2
    expected = [np.interp(x, knots, curve) for curve in heights.reshape(5, -1).T]
    np.testing.assert_allclose(code(np.column_stack([x, x])).T, expected, atol=1e-6)


@pytest.mark.slow
def test_gates_mute_irrelevant_inputs():
    x = np.random.default_rng(0).normal(size=(600, 30))
    training = uq.Training(steps=1500, learning_rate=0.007)
    plain, gated = (
        small.fit(x, x[:, 0] * np.sin(2 * x[:, 1]), network=uq.MLP(gates=g), training=training)
        for g in (False, True)
    )
    assert gated.metrics["rmse"] < plain.metrics["rmse"] / 2
