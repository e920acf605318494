import numpy as np
import pytest
from scipy import stats

import uqflax as uq
from tests import small
from tests.methods.test_mcmc import normalised
from uqflax.methods import Placement
from uqflax.methods.swag import sample

X, Y = small.curve()


@pytest.mark.parametrize("memory_gb", [None, 1e-3])  # in one chunk, and in several
def test_draws_have_half_the_covariance_and_half_its_diagonal(memory_gb):
    random = np.random.default_rng(0)
    snapshots = random.normal(size=(4, 6)) * np.arange(1, 7) + 10
    covariance = np.cov(snapshots.T)
    covariance = (covariance + np.diag(np.diag(covariance))) / 2
    placement = Placement(None, uq.Hardware(memory_gb=memory_gb), 20_000, {"weights": (6,)})
    chunks = list(sample(snapshots, 20_000, random, placement))
    assert (len(chunks) > 1) == bool(memory_gb)
    values, log_q = map(np.concatenate, zip(*chunks, strict=True))
    expected = stats.multivariate_normal(snapshots.mean(axis=0), covariance)
    np.testing.assert_allclose(log_q, expected.logpdf(values))
    whitened = np.linalg.solve(np.linalg.cholesky(covariance), (values - expected.mean).T)
    np.testing.assert_allclose(whitened @ whitened.T / len(values), np.eye(6), atol=0.04)


@pytest.mark.slow
def test_the_snapshot_rate_sets_the_spread():
    slow, fast = (small.fit(X, Y, method=uq.SWAG(snapshot_rate=rate)) for rate in (1e-4, 1e-2))
    assert fast.predict(X).epistemic_std.mean() > 3 * slow.predict(X).epistemic_std.mean()
    assert fast.metrics["rmse"] < 2


def test_divergence_between_snapshots_fails():
    with pytest.raises(uq.FitError, match="lower snapshot_rate"):
        small.fit(X, Y, method=uq.SWAG(snapshot_rate=1e20))


def test_batches_with_no_noise_are_noted():
    training = small.SETTINGS["training"].replace(batch_size=200)
    with pytest.warns(uq.UqflaxWarning, match="Lower batch_size"):
        small.fit(X, Y, method="swag", training=training)


@pytest.mark.slow
def test_draws_keep_the_trained_batch_statistics():
    model = small.fit(X, Y, method=uq.SWAG(draws=20), network=normalised)
    assert (model.predictor.draws.arrays["state"]["layers.1.var"] != 1).all()
    assert model.metrics["rmse"] < 0.5 * Y.std()
