import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats

from uqflax.diagnostics import check_ranks, rank_histogram, rank_truths, thin_to_ess
from uqflax.diagnostics.ranks import UniformEcdf
from uqflax.errors import InputError

pytestmark = pytest.mark.filterwarnings("error")


def simulate(seed, replicates=500, draws=99, scale=1.0, shift=0.0, returns_prior=False):
    """Ranks of θ and of the log-likelihood, for θ ~ N(0, 1) and y ~ N(θ, 1)."""
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=(replicates, 1))
    y = rng.normal(truth)
    noise = rng.normal(size=(replicates, draws))
    sample = noise if returns_prior else y / 2 + np.sqrt(0.5) * (shift + scale * noise)
    truths, samples = (np.stack([theta, -((y - theta) ** 2)], axis=-1) for theta in (truth, sample))
    return rank_truths(truths[:, 0], samples, seed)


def test_an_exact_posterior_fails_at_the_stated_rate_over_all_quantities():
    checks = [check_ranks(simulate(seed, 100, 9), draws=9, alpha=0.1) for seed in range(1000)]
    assert np.mean([check.status == "fail" for check in checks]) == pytest.approx(0.1, abs=0.025)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("draws", [9, 199])
@pytest.mark.parametrize(
    ("error", "shape"),
    [
        ({"scale": 0.7}, "too narrow"),
        ({"scale": 0.01}, "too narrow"),
        ({"scale": 1.5}, "too wide"),
        ({"scale": 100}, "too wide"),
        ({"shift": 0.3}, "biased high"),
        ({"shift": 10}, "biased high"),
        ({"shift": -0.3}, "biased low"),
        ({"shift": -2}, "biased low"),
    ],
)
def test_a_wrong_posterior_is_caught_and_named(error, shape, draws, seed):
    check = check_ranks(simulate(seed, draws=draws, **error), draws, names=["θ", "log-likelihood"])
    assert (check.status, check.shapes["θ"]) == ("fail", shape)


def test_only_the_log_likelihood_catches_a_fit_that_returns_the_prior():
    check = check_ranks(simulate(0, 1000, 9, returns_prior=True), 9, ["θ", "log-likelihood"])
    assert check.shapes == {"θ": "uniform", "log-likelihood": "biased low"}
    assert check.p_values["log-likelihood"] < 1e-10


def test_a_fault_in_neither_location_nor_spread_is_irregular():
    ranks = np.repeat(np.arange(5), [200, 350, 0, 350, 200])
    assert check_ranks(ranks, 4, ["x"]).shapes == {"x": "irregular"}


@pytest.mark.parametrize("seed", range(10))
def test_a_quantity_fails_exactly_when_its_ecdf_leaves_the_band(seed):
    check = check_ranks(simulate(seed, 200, 19, shift=0.15), 19)
    curves = check.ecdf_difference.T
    inside = ((check.lower <= curves) & (curves <= check.upper)).all(axis=1)
    assert inside.tolist() == [shape == "uniform" for shape in check.shapes.values()]


def test_few_replicates_can_fail_but_cannot_pass():
    assert check_ranks(np.arange(10), 9).status == "too little data"
    assert check_ranks(np.zeros(10), 9).status == "fail"


def test_ties_are_broken_at_random_and_reproducibly():
    ranks = rank_truths(np.zeros(4000), np.zeros((4000, 3)))
    assert_allclose(np.bincount(ranks.astype(int)) / 4000, [0.25] * 4, atol=0.03)
    assert_array_equal(ranks, rank_truths(np.zeros(4000), np.zeros((4000, 3))))


def test_ten_ranks_do_not_fill_four_bins_equally():
    observed, expected = rank_histogram([0, 2, 3, 9], draws=9, bins=4)
    assert_allclose(expected, [0.3, 0.2, 0.3, 0.2])
    assert_allclose(observed, [0.5, 0.25, 0, 0.25])


def test_failed_fits_are_counted_and_left_out():
    rng = np.random.default_rng(0)
    draws = rng.normal(size=(100, 2, 50, 2))
    draws[3, 0, 0, 1], draws[8] = np.inf, np.nan
    kept = thin_to_ess(draws)
    check = check_ranks(rank_truths(rng.normal(size=(100, 2)), kept), kept.shape[1])
    assert kept.shape[1] > 50
    assert str(check).startswith(f"pass: 98 replicates of {kept.shape[1]} draws, 2 failed")


def test_thinning_removes_the_false_u_shape_of_a_repeated_draw():
    truths, draw = np.random.default_rng(0).normal(size=(2, 500))
    repeated = np.repeat(draw[:, None], 9, axis=1)
    assert check_ranks(rank_truths(truths, repeated), 9, ["x"]).shapes["x"] == "too narrow"
    kept = thin_to_ess(repeated[:, None])
    assert kept.shape == (500, 1)
    assert check_ranks(rank_truths(truths, kept), 1).status == "pass"


def test_thinning_removes_the_false_u_shape_of_slow_chains():
    rng = np.random.default_rng(0)
    chains = signal.lfilter([np.sqrt(1 - 0.95**2)], [1, -0.95], rng.normal(size=(2000, 2, 400)))
    chains, truths = chains[..., 200:], rng.normal(size=2000)
    assert check_ranks(rank_truths(truths, chains.reshape(2000, -1)), 400).status == "fail"
    kept = thin_to_ess(chains)
    assert 4 <= kept.shape[1] <= 400 * 0.05 / 1.95
    assert check_ranks(rank_truths(truths, kept), kept.shape[1]).status == "pass"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: check_ranks([0, 10], 9), "whole numbers"),
        (lambda: check_ranks([0.5], 9), "whole numbers"),
        (lambda: check_ranks([np.nan, np.nan], 9), "All 2 fits failed"),
        (lambda: check_ranks([[0, 1]], 9, names=["a", "a"]), "distinct names"),
        (lambda: check_ranks([0], 9, alpha=5), "alpha"),
        (lambda: rank_truths(np.zeros((5, 1)), np.zeros((5, 9))), "Expected truths"),
        (lambda: rank_histogram([0], 3, bins=5), "from 1 to 4 bins"),
        (lambda: thin_to_ess(np.zeros((5, 9))), "replicates, chains, draws"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()


@pytest.mark.parametrize(("replicates", "draws"), [(1, 5), (5, 3), (9, 1), (6, 2)])
def test_p_values_and_band_are_exact_over_every_possible_outcome(replicates, draws):
    uniform = UniformEcdf(replicates, draws)
    outcomes = itertools.product(range(draws + 1), repeat=replicates)
    counts = np.array([uniform.count_below(np.array(ranks)) for ranks in outcomes])
    p_values = np.array([uniform.p_value(row) for row in counts])
    for p in np.unique(p_values):
        assert np.mean(p_values <= p) == pytest.approx(p)
    lower, upper = uniform.band(0.1)
    assert (((lower <= counts) & (counts <= upper)).all(axis=1) == (p_values > 0.1)).all()


@pytest.mark.parametrize(("replicates", "draws"), [(500, 9), (500, 149), (5000, 999)])
def test_the_band_holds_its_stated_share_of_uniform_ecdfs(replicates, draws):
    uniform = UniformEcdf(replicates, draws)
    shares = np.diff(uniform.expected, prepend=0, append=1)
    counts = stats.multinomial.rvs(replicates, shares, 20_000, random_state=0).cumsum(axis=1)[
        :, :-1
    ]
    lower, upper = uniform.band(0.05)
    outside = ((counts < lower) | (counts > upper)).any(axis=1)
    assert outside.mean() == pytest.approx(0.05, abs=0.005)
