import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import uqflax as uq
from tests import small

X = small.curve(20, seed=1)[0]


@pytest.fixture(scope="module")
def dropout():
    return small.fit(*small.curve(), method=uq.Dropout(members=3, passes=3))


def outputs(model, x=X, **options):
    return model.predict(x, **options).outputs.read(slice(None))


def test_a_key_repeats_the_passes(dropout):
    assert (outputs(dropout) == outputs(dropout)).all()
    first, again, other = (outputs(dropout, key=jax.random.key(seed)) for seed in (1, 1, 2))
    assert (first == again).all()
    assert (first != other).any()


def test_more_passes_add_to_the_first_ones(dropout, model):
    more = outputs(dropout, passes=20).reshape(3, 20, len(X), 2)
    np.testing.assert_allclose(more[:, :3].reshape(9, len(X), 2), outputs(dropout), atol=1e-5)
    with pytest.raises(uq.InputError, match="no passes"):
        model.predict(X, passes=20)


def test_a_thousand_passes_are_no_posterior(dropout):
    many = dataclasses.replace(dropout, predictor=dropout.predictor.with_passes(1000))
    result = uq.studies.convergence(many, *small.curve())
    assert (result.status, result.rhat) == ("not assessable", None)
    with pytest.raises(uq.NotAssessableError, match="no posterior draws"):
        uq.studies.loo(many, *small.curve())


def test_a_row_does_not_depend_on_the_rows_beside_it(dropout):
    np.testing.assert_allclose(outputs(dropout, X[::-1])[:, ::-1], outputs(dropout), atol=1e-5)


@pytest.mark.parametrize("network", [uq.MLP(dropout=0), nnx.Linear])
def test_a_network_with_no_dropout_is_refused(network):
    with pytest.raises(uq.InputError, match="needs a network with a dropout layer"):
        small.fit(*small.curve(), method="dropout", network=network)


def test_each_member_and_step_trains_with_its_own_mask():
    masks = []

    class Spy(nnx.Module):
        def __init__(self, rngs):
            self.linear, self.dropout = nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

        def __call__(self, x, train):
            if train:
                jax.debug.callback(masks.append, self.dropout(jax.numpy.ones(100)))
            return self.linear(x)

    small.fit(
        *small.curve(),
        network=Spy,
        start=Spy(nnx.Rngs(0)),
        training=uq.Training(steps=4, check_every=2),
        splits=uq.Splits(test_fraction=0, calibration_fraction=0),
    )
    jax.effects_barrier()
    assert np.unique(masks).tolist() == [0, 2]
    assert len(np.unique(masks, axis=0)) == 3 * 4
