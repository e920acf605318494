import functools

import jax
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests import own
from tests.tasks import architecture

X = np.random.default_rng(0).normal(3, 1, (6, 2)).astype(np.float32)


@pytest.mark.parametrize("network", [own.Normalised, own.Flagged])
def test_modes_switch_dropout_and_batch_statistics_apart(network):
    net = architecture(network)
    weights = jax.jit(net.init)(jax.random.key(0))
    compiled = jax.jit(net.apply, static_argnames="mode")

    def apply(mode, seed=0, x=X):
        return jax.device_get(compiled(weights, x, jax.random.key(seed), mode))

    shifted = np.vstack([X[:1], X[1:] + 5])
    for mode, is_random, uses_batch in [("train", 1, 1), ("dropout", 1, 0), ("predict", 0, 0)]:
        outputs, state = apply(mode)
        assert (outputs == apply(mode)[0]).all()
        assert (outputs != apply(mode, seed=1)[0]).any() == is_random
        assert (outputs[0] != apply(mode, x=shifted)[0][0]).any() == uses_batch
        assert state["norm.mean"].any() == uses_batch


def test_the_mlps_own_gradient_rule_gives_the_plain_gradient():
    net, key = architecture(uq.MLP(width=5, depth=2, activation="tanh")), jax.random.key(0)
    weights = jax.jit(net.init)(key)

    def plain(p, x):
        for layer in ("hidden.0", "hidden.1"):
            x = nnx.tanh(x @ p[f"{layer}.kernel"] + p[f"{layer}.bias"])
        return x @ p["head.kernel"].T + p["head.bias"]

    def ours(p, x):
        return net.apply(weights._replace(params=p), x, key, "predict")[0]

    found, expected = (jax.jit(jax.jacrev(f, (0, 1)))(weights.params, X) for f in (ours, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


def test_other_weights_are_refused_by_name():
    two, three = (architecture(uq.MLP(depth=depth)) for depth in (2, 3))
    with pytest.raises(uq.InputError, match=r"hidden\.2\.bias is absent in the file, but \[64\]"):
        three.check_shapes(two.shapes, "the file")


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (lambda inputs, outputs: None, r"must take \(inputs, outputs, rngs\)"),
        (lambda rngs: "net", "must be a flax.nnx.Module"),
        (lambda rngs: nnx.Linear(2, 1, rngs=rngs), r"must return shape \(rows, 2\)"),
        (nnx.Linear(2, 2, rngs=nnx.Rngs(0)), "start="),
    ],
)
def test_networks_that_cannot_serve_are_refused(network, message):
    with pytest.raises(uq.InputError, match=message):
        _ = architecture(network).profile
