import jax
import jax.numpy as jnp
import numpy as np
import pytest

import uqflax as uq
from tests import small
from uqflax.networks.mlp import silu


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
