import numpy as np
import pytest

import uqflax as uq
from tests import small
from tests.methods.test_mcmc import normalised

X, Y = small.curve()


@pytest.mark.slow
def test_a_weight_that_the_data_never_touch_returns_to_its_prior():
    training = uq.Training(steps=3000, check_every=500, learning_rate=0.03)
    model = small.fit(
        np.column_stack([X[:, 0], 1e-6 * X[:, 1]]),
        Y - 50,
        method=uq.Variational(prior_scale=4.0, draws=2000),
        network=uq.MLP(depth=0),
        likelihood=uq.Gaussian(noise_sd=3.0),
        scaling=uq.Scaling(standardise=False),
        training=training,
    )
    seen, unseen = model.predictor.draws.arrays["params"]["head.kernel"][:, 0].T
    assert unseen.std() == pytest.approx(4.0, rel=0.06)
    slope, _ = np.polyfit(X[model.rows.train, 0], Y[model.rows.train], deg=1)
    assert seen.std() < 1 and seen.mean() == pytest.approx(slope, rel=0.05)
    assert "validation_nll" not in model.history


def test_too_many_draws_are_refused():
    with pytest.raises(uq.InputError, match=r"GB.*Lower draws"):
        uq.fit(X, Y, method=uq.Variational(draws=100_000), network=uq.MLP(width=256))


def test_draws_keep_the_trained_batch_statistics():
    model = small.fit(X, Y, method=uq.Variational(draws=20), network=normalised)
    assert (model.predictor.draws.arrays["state"]["layers.1.var"] != 1).all()
    assert model.metrics["rmse"] < 0.5 * Y.std()
