import dataclasses
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from arviz_stats.base import array_stats
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal, stats

from uqflax import diagnostics
from uqflax.diagnostics import (
    check_chains,
    check_loo,
    ess_bulk,
    ess_mean,
    ess_tail,
    loo,
    rhat,
    rhat_classic,
    stuck_chains,
)
from uqflax.diagnostics.chains import _normal_scores, rhat_limit
from uqflax.errors import InputError, UqflaxWarning

pytestmark = pytest.mark.filterwarnings("error")

REFERENCE = Path(__file__).parent / "reference"
CASES = [
    "antithetic",
    "autocorrelated",
    "cauchy_shifted",
    "constant",
    "few_draws",
    "iid",
    "odd_draws",
    "single_chain",
    "ties",
    "trend",
    "unequal_variance",
]
STATISTICS = [
    "rhat",
    "rhat_classic",
    "ess_bulk",
    "ess_tail",
    "ess_mean",
    "mcse_mean",
    "mcse_sd",
    "mcse_median",
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize("case", CASES)
def test_agrees_with_r(case, name):
    r = dict(np.load(REFERENCE / f"chains_{case}.npz"))
    expected = r[name.replace("classic", "split")]
    assert_allclose(getattr(diagnostics, name)(r["draws"]), expected, rtol=1e-9)


@pytest.mark.parametrize("seed", range(10))
def test_agrees_with_arviz_on_random_shapes_and_autocorrelations(seed):
    rng = np.random.default_rng(seed)
    # When half a chain has odd length, arviz-stats may sum two more lags than R.
    chains, length = rng.integers(2, 6), 4 * rng.integers(3, 150)
    x = np.stack(
        [
            signal.lfilter([1], [1, -rho], rng.normal(size=(chains, length)))
            for rho in (0, 0.8, 0.99)
        ],
        axis=-1,
    )
    assert_allclose(rhat(x), array_stats.rhat(x, 0, 1))
    assert_allclose(ess_bulk(x), array_stats.ess(x, 0, 1, method="bulk"))
    assert_allclose(ess_mean(x), array_stats.ess(x, 0, 1, method="mean"))


@pytest.mark.parametrize("seed", range(3))
def test_rank_based_ess_ignores_monotone_maps_and_the_order_of_chains(seed):
    x = normal(4, 151, 3, seed=seed).cumsum(axis=1)
    assert_allclose(ess_bulk(np.exp(x[::-1])), ess_bulk(x))
    assert_allclose(ess_tail(np.exp(x[::-1])), ess_tail(x))


def test_folding_sees_unequal_scales():
    chain = np.array([-1, 1, -2, 2] * 24)
    assert rhat([chain, 10 * chain]) == pytest.approx(2.2484, abs=1e-4)
    assert rhat_classic([chain, 10 * chain]) == pytest.approx(0.9895, abs=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_fires_where_classic_rhat_is_blind(seed):
    unequal = normal(4, 1000, seed=seed) * [[1], [1], [1], [1 / 3]]
    shifted = np.random.default_rng(seed).standard_cauchy((4, 1000)) + np.array(
        [[0], [0], [0], [2]]
    )
    for x in (unequal, shifted):
        assert rhat_classic(x) < 1.01 < rhat(x)


def test_stays_quiet_on_converged_chains():
    assert rhat(normal(4, 1000, 100)).max() < 1.01


def test_tied_ranks_are_averaged():
    assert rhat([[0, 0, 1, 2] * 24] * 4) == pytest.approx(0.9895, abs=1e-4)


def test_splitting_sees_a_trend_in_one_chain():
    assert rhat(np.arange(1, 101)[None]) == pytest.approx(2.1313, abs=1e-4)


def test_symmetric_modes_disagree_on_weights_but_not_on_predictions():
    a, b = (1 + 0.1 * normal(2, 2, 1000)) * [[1], [-1]]
    assert rhat(a) > 1.5
    assert rhat(a * np.tanh(b * 0.7)) < 1.01


@pytest.mark.parametrize("name", [*STATISTICS, "relative_efficiency"])
def test_only_degenerate_columns_are_not_assessable(name):
    statistic, x = getattr(diagnostics, name), normal(4, 100, 6)
    x[..., 0], x[..., 1], x[1, 5, 2], x[2, 7, 3], x[0, 0, 4] = 0, 0.1, np.nan, np.inf, -np.inf
    original = x.copy()
    assert_allclose(statistic(x), [np.nan] * 5 + [statistic(x[..., 5])])
    assert np.isfinite(statistic(x[..., 5]))
    assert_array_equal(x, original)


def test_too_few_draws_are_not_assessable():
    assert np.isnan(rhat(normal(2, 3)))
    assert np.isnan(ess_bulk(normal(4, 11)))
    with pytest.warns(UqflaxWarning):
        assert np.isnan(rhat(normal(5, 1)))  # Five ensemble members.


def test_a_variance_that_underflows_is_not_assessable():
    assert np.isnan(ess_mean(1e-200 * normal(4, 100)))


def test_chains_frozen_at_different_values_never_pass():
    x = np.arange(4)[:, None] * np.ones(100)
    assert rhat(x) > 100
    assert ess_bulk(x) < 10


def test_one_stuck_chain_among_four_is_flagged():
    x = normal(4, 100, 2)
    x[2, :, 0], x[1, 50, 1] = 0.1, np.nan
    assert np.argwhere(stuck_chains(x)).tolist() == [[1, 1], [2, 0]]


def test_transposed_draws_are_refused_or_questioned():
    with pytest.raises(InputError, match="for 4 chains of 1000 draws"):
        rhat(normal(1000, 4, 3))
    with pytest.warns(UqflaxWarning, match="transposed"):
        ess_bulk(normal(200, 64))
    with pytest.raises(InputError, match="one chain"):
        rhat(normal(1000))


def test_trailing_axes_are_kept():
    x = normal(4, 50, 2, 3)
    assert rhat(x).shape == (2, 3)
    assert isinstance(rhat(x[..., 1, 2]), float)
    assert rhat(x)[1, 2] == pytest.approx(rhat(x[..., 1, 2]))
    assert rhat(x[:, :, :0]).shape == (0, 3)


def test_import_leaves_out_slow_libraries():
    code = "import sys, uqflax.diagnostics; print('scipy.stats' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def draws(*shape):
    return np.random.default_rng(0).normal(size=shape)


def test_many_converged_quantities_pass_though_some_rhat_is_above_1_01():
    result = check_chains(draws(4, 200, 500))
    assert result.rhat.max() > 1.01
    assert result.status == "pass"


def test_one_shifted_or_frozen_quantity_fails():
    x = draws(4, 500, 20)
    x[0, :, 3] += 1
    assert "disagree on 1 of 20" in check_chains(x).summary
    x[2, :, 5] = 0
    assert check_chains(x).stuck.tolist() == [False, False, True, False]


def test_a_constant_among_moving_quantities_is_ignored():
    assert check_chains(draws(4, 500, 2) * [1, 0]).status == "pass"


@pytest.mark.parametrize(
    ("x", "divergences", "status"),
    [
        (np.zeros((4, 100)), 0, "fail"),
        (np.full((4, 100), np.nan), 0, "fail"),
        (draws(4, 500), 100, "fail"),
        (draws(4, 500).cumsum(axis=1), 0, "fail"),
        (draws(1, 1000), 0, "not assessable"),
        (draws(4, 10), 0, "not assessable"),
    ],
)
def test_doubtful_chains_never_pass(x, divergences, status):
    assert check_chains(x, divergences).status == status


def test_k_hat_allows_for_the_number_of_points():
    result = loo(0.1 * draws(400, 200))

    def status(*high):
        k = np.concatenate([high, np.zeros(200 - len(high))])
        return check_loo(dataclasses.replace(result, pareto_k=k)).status

    assert [status(), status(0.8), status(0.8, 0.8, 0.8), status(1.1)] == 2 * ["pass"] + 2 * [
        "fail"
    ]


def test_independent_draws_exceed_the_rhat_limit_once_in_a_hundred():
    rhats = rhat(np.random.default_rng(0).normal(size=(4, 100, 10_000)))
    assert np.mean(rhats > rhat_limit(4, 100, quantities=1)) == pytest.approx(0.01, abs=0.003)
    assert rhat_limit(4, 250, quantities=200) == pytest.approx(1.038, abs=5e-4)  # as in the docs


@pytest.mark.parametrize("length", [1, 2, 7, 255, 256, 257, 1000])
def test_matches_scipy_through_ties_near_ties_and_extremes(length):
    rng = np.random.default_rng(length)
    last_bits = rng.integers(0, 50, length) * np.finfo(float).eps
    rows = np.array(
        [
            rng.normal(size=length),
            rng.integers(-2, 3, length),
            np.full(length, 2.0),
            1 + last_bits,
            -1 - last_bits,
            rng.choice([0.0, -0.0, 5e-324, -5e-324, 1e308, -1e308], length),
        ]
    )
    expected = stats.norm.ppf((stats.rankdata(rows, axis=1) - 3 / 8) / (length + 1 / 4))
    assert_allclose(_normal_scores(rows), expected)


@pytest.mark.parametrize("cores", [1, 3])
def test_results_do_not_depend_on_chunks_or_threads(monkeypatch, cores):
    x = 0.2 * np.random.default_rng(0).normal(size=(4, 200, 11))
    whole = rhat(x), ess_tail(x), loo(x).pointwise
    monkeypatch.setattr("uqflax.diagnostics.chains.CHUNK_VALUES", 3 * 800)
    monkeypatch.setattr("uqflax.diagnostics.chains.available_cores", lambda: cores)
    assert_allclose((rhat(x), ess_tail(x), loo(x).pointwise), whole, rtol=1e-12)


@pytest.mark.parametrize("statistic", [rhat, loo])
def test_a_large_strided_float32_input_is_never_copied_whole(monkeypatch, statistic):
    monkeypatch.setattr("uqflax.diagnostics.chains.CHUNK_VALUES", 2**14)
    monkeypatch.setattr("uqflax.diagnostics.chains.available_cores", lambda: 1)
    x = np.random.default_rng(0).random((1000, 4, 500), np.float32).swapaxes(0, 1)
    tracemalloc.start()
    statistic(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 2
