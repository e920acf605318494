"""Bends make skewed inputs normal, and whitening makes collinear ones independent."""

import numpy as np
import pytest
from scipy import stats

import uqflax as uq
from tests import small
from uqflax.data.reshaping import are_collinear, find_bends, find_whitening
from uqflax.data.scaling import Scaler

ROWS = np.arange(2000)


def columns(seed):
    rng = np.random.default_rng(seed)
    normal = rng.normal(size=len(ROWS))
    straight = [normal, rng.uniform(size=len(ROWS)), normal > 2]
    skewed = [1e20 * np.exp(3 * normal), -np.exp(normal), rng.standard_cauchy(len(ROWS))]
    return np.column_stack(straight + skewed)


def spectra(rows, seed=0):
    """A strong baseline, and a faint line whose depth is the second result."""
    rng, at = np.random.default_rng(seed), np.linspace(-1, 1, 30)
    level, slope, depth = rng.normal(size=(3, rows, 1))
    return level + slope * at + 0.1 * depth * np.exp(-20 * at**2), depth[:, 0]


@pytest.mark.parametrize("seed", range(3))
def test_only_skewed_columns_are_bent_and_they_end_near_normal(seed):
    x = columns(seed)
    bends = find_bends(x, np.zeros(6, bool))
    assert np.isfinite(bends[1]).tolist() == [False] * 3 + [True] * 3
    scaler = Scaler.fit(x, ROWS, bends=bends)
    standard = scaler.apply(x)
    assert max(stats.kstest(column, "norm").statistic for column in standard.T[3:]) < 0.07
    np.testing.assert_allclose(scaler.undo(standard), x, rtol=1e-6, atol=1e-9)
    assert np.isfinite(scaler.apply(-1e3 * x)).all()  # A logarithm would refuse these.
    assert find_bends(x, np.arange(6) >= 3) is None


def test_whitening_lifts_a_faint_component_and_leaves_marked_columns():
    x, _ = spectra(len(ROWS))
    assert are_collinear(x) and not are_collinear(np.random.default_rng(0).normal(size=x.shape))
    standard = Scaler.fit(x, ROWS).apply(x)
    white = standard @ find_whitening(standard, np.arange(30) == 29)
    np.testing.assert_allclose(np.cov(white[:, :3].T), np.eye(3), atol=0.05)
    assert white[:, 3:29].std() < 1e-6
    np.testing.assert_array_equal(white[:, 29], standard[:, 29])


@pytest.mark.slow
@pytest.mark.parametrize("option", ["unskew", "whiten"])
def test_a_fit_gains_and_its_function_and_saved_run_agree(option, tmp_path):
    x, y = spectra(400)
    if option == "unskew":
        x = np.exp(3 * np.column_stack([y, x[:, 0]]))
    scalings = uq.Scaling(), uq.Scaling(**{option: True})
    plain, reshaped = (small.fit(x, y, scaling=scaling) for scaling in scalings)
    assert reshaped.metrics["crps"] < plain.metrics["crps"] / 2
    reshaped.save(tmp_path)
    mean = reshaped.predict(x).mean
    np.testing.assert_array_equal(uq.load(tmp_path).predict(x).mean, mean)
    np.testing.assert_allclose(reshaped.as_function()(x).mean, mean, atol=1e-3)
