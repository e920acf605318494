import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special, stats

from uqflax.diagnostics import elpd, pareto_smooth
from uqflax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("k", [-0.3, 0.0, 0.5, 1.5])
def test_the_fit_recovers_a_known_shape_and_scale(k):
    excess = stats.genpareto.ppf((np.arange(5000) + 0.5) / 5000, k, scale=2)
    fit = elpd._fit_generalised_pareto(excess[None], np.array([5000]))
    assert_allclose(np.ravel(fit), [k, 2], atol=0.01)


@pytest.mark.parametrize(("draws", "threshold"), [(10, 0), (100, 0.5), (1000, 2 / 3), (4000, 0.7)])
def test_the_threshold_depends_on_the_number_of_draws(draws, threshold):
    assert pareto_smooth(np.zeros((draws, 1))).k_threshold == pytest.approx(threshold)


@pytest.mark.parametrize("seed", range(8))
def test_weights_are_normalised_ordered_and_independent_of_other_columns(seed):
    rng = np.random.default_rng(seed)
    ratios = rng.standard_t(4, size=(rng.integers(2, 600), 5))
    r_eff = np.exp(rng.uniform(-3, 6, size=5))
    smoothed = pareto_smooth(ratios, r_eff)
    assert_allclose(special.logsumexp(smoothed.log_weights, axis=0), 0, atol=1e-12)
    in_order = np.take_along_axis(smoothed.log_weights, ratios.argsort(axis=0), axis=0)
    assert (np.diff(in_order, axis=0) >= 0).all()
    for i in range(5):
        alone = pareto_smooth(ratios[:, [i]] + 1000, r_eff[i])
        assert_allclose(alone.log_weights[:, 0], smoothed.log_weights[:, i], atol=1e-8)
        assert_allclose(alone.pareto_k, smoothed.pareto_k[i], atol=1e-8)


def test_one_overwhelming_ratio_gives_infinite_k_and_no_nan():
    ratios = np.random.default_rng(0).normal(size=(1000, 1))
    ratios[3] = 5000
    smoothed = pareto_smooth(ratios)
    assert smoothed.pareto_k[0] == np.inf
    assert smoothed.log_weights[3, 0] == 0


def test_tied_ratios_enter_the_tail_in_stable_order():
    rows = np.random.default_rng(0).integers(0, 30, size=(20, 200)).astype(float)
    assert_array_equal(elpd._largest(rows, 41), rows.argsort(kind="stable")[:, -41:])


@pytest.mark.parametrize("r_eff", [0, -1, np.inf, [1, 1]])
def test_bad_r_eff_is_refused(r_eff):
    with pytest.raises(InputError, match="r_eff"):
        pareto_smooth(np.zeros((100, 3)), r_eff)
