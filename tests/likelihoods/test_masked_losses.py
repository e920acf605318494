import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import uqflax as uq
from uqflax.errors import InputError

RNG = np.random.default_rng(0)
MASK = RNG.random((4, 3, 2)) < 0.6


@pytest.mark.parametrize(
    ("likelihood", "targets", "y"),
    [
        (uq.Gaussian(), 2, RNG.normal(size=(4, 3, 2, 2))),
        (uq.Categorical(), 4, RNG.integers(4, size=(4, 3, 2, 1))),
        (uq.Categorical(), 4, RNG.dirichlet(np.ones(4), size=(4, 3, 2))),
    ],
)
def test_masked_positions_add_nothing_to_the_loss_or_its_gradient(likelihood, targets, y):
    outputs = np.where(MASK[..., None], RNG.normal(size=(4, 3, 2, 4)), np.inf).astype(np.float32)
    y = np.where(MASK[..., None], y, np.nan).astype(np.float32)
    loss = jax.jit(jax.value_and_grad(lambda o, y: likelihood.mean_loss(o, targets, y)))
    (ours, gradient), (plain, of_plain) = loss(outputs, y), loss(outputs[MASK], y[MASK])
    np.testing.assert_allclose(ours, plain, rtol=1e-5)
    np.testing.assert_allclose(gradient[MASK], of_plain, atol=1e-6)
    assert not np.asarray(gradient)[~MASK].any()

    log_likelihood = jax.jit(lambda o, y: likelihood.log_likelihood(o, targets, y))
    by_row = np.bincount(np.nonzero(MASK)[0], log_likelihood(outputs[MASK], y[MASK]))
    np.testing.assert_allclose(log_likelihood(outputs, y), by_row, rtol=1e-5)


def test_the_loss_of_soft_labels_is_the_cross_entropy():
    logits, probs = jnp.array(RNG.normal(size=(5, 3))), jnp.array(RNG.dirichlet([1, 1, 1], 5))
    expected = optax.softmax_cross_entropy(logits, probs).mean()
    np.testing.assert_allclose(uq.Categorical().mean_loss(logits, 3, probs), expected, rtol=1e-5)


def test_a_loss_that_takes_indices_refuses_soft_labels():
    class Focal(uq.Categorical):
        def loss(self, p, y):
            return -(self.log_prob(p, y) ** 3).mean()

    with pytest.raises(InputError, match="Focal has its own loss"):
        Focal().soft_labels(jnp.zeros((2, 1)), 3)
