import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests.tasks import architecture
from uqflax.networks import split_dropout_rate
from uqflax.networks.network import TracedDropout


def test_the_layer_is_flaxs_own():
    x = jnp.arange(1.0, 41.0)
    ours, theirs = (kind(0.3)(x, rngs=nnx.Rngs(0)) for kind in (TracedDropout, nnx.Dropout))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6)


@pytest.mark.parametrize("kind", [uq.MLP, uq.CNN, uq.ResNet])
def test_a_traced_rate_reaches_the_network_and_no_rate_costs_nothing(kind):
    def with_rate(rate):
        return architecture(split_dropout_rate(kind(dropout=rate))[0], (8, 8, 1), 2)

    net, key = with_rate(0.1), jax.random.key(0)
    assert net == with_rate(0.2) and not with_rate(0.0).profile.is_random
    x, weights = np.ones((2, 8, 8, 1), np.float32), jax.eval_shape(net.init, key)
    program = jax.make_jaxpr(lambda w, p: net.apply(w, x, key, "train", None, p))(
        weights, 0.1
    ).jaxpr
    assert any(var is program.invars[-1] for step in program.eqns for var in step.invars)
