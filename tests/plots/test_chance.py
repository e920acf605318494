import numpy as np
import pytest
from scipy import stats

from uqflax.plots import chance
from uqflax.plots.chance import Bins, sample


@pytest.mark.parametrize("rows", [20, 200, 1001, 1_000_000])
@pytest.mark.slow
def test_uniform_values_leave_the_ecdf_band_one_time_in_twenty(rows):
    counts = np.random.default_rng(0).multinomial(rows, np.full(100, 0.01), 20_000)
    ecdf = counts.cumsum(axis=1)[:, :-1] / rows
    low, high = chance.ecdf_band(rows)
    assert 0.04 < ((ecdf < low) | (ecdf > high)).any(axis=1).mean() < 0.055


def test_share_band_holds_the_binomial_quantiles():
    rows, p = np.array([[1], [7], [300], [10**6]]), np.array([1e-12, 0.003, 0.5, 0.97, 1])
    expected = np.array(stats.binom.interval(0.99, rows, p)) / rows
    np.testing.assert_array_equal(chance.share_band(rows, p, among=5), expected)


def test_normal_values_leave_the_other_bands_at_the_stated_rates():
    z = np.random.default_rng(0).normal(size=(20_000, 5, 30))
    rows, ranks = np.full(5, 30), np.array([1, 10, 30])

    def outside(values, band):
        return (values < band[0]) | (values > band[1])

    rates = [
        outside(z.mean(axis=2), chance.mean_band(rows, 5)).any(axis=1).mean(),
        outside(np.sqrt((z**2).mean(axis=2)), chance.rms_band(rows, 5)).any(axis=1).mean(),
        *outside(np.sort(z[:, 0])[:, ranks - 1], chance.order_band(ranks, 30)).mean(axis=0),
    ]
    np.testing.assert_allclose(rates, 0.05, atol=0.006)


@pytest.mark.parametrize(
    ("x", "rows", "centres"),
    [
        (np.arange(90.0), [30, 30, 30], [14.5, 44.5, 74.5]),
        (np.repeat([0.0, 1], [85, 5]), [85, 5], [0, 1]),
        (np.repeat([0.0, 1], [5, 85]), [5, 85], [0, 1]),
        (np.full(50, 3.0), [50], [3]),
    ],
)
def test_bins_are_even_and_keep_ties_together(x, rows, centres):
    bins = Bins(x)
    assert (bins.rows.tolist(), bins.centres.tolist()) == (rows, centres)


def test_the_sample_is_fixed_and_spans_the_rows():
    rows = sample(10**6)
    np.testing.assert_array_equal(rows, sample(10**6))
    assert len(set(rows)) == 1500
    assert stats.kstest(rows / 10**6, "uniform").pvalue > 0.01
