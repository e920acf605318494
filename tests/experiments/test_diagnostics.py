"""The study of the diagnostics, in quick mode."""

import numpy as np
import pytest

from experiments.diagnostics import (
    chain_rates,
    k_hat_rates,
    outlier,
    rank_rates,
    sbc,
    trials,
    verdict_rates,
)
from experiments.study import Study


@pytest.fixture
def study(tmp_path):
    return Study(tmp_path, is_quick=True)


def figures(part, study):
    """The numbers in each case's cell."""
    rows = [row for table in part.tables(study).values() for row in table.to_numpy()]
    return {case: [float(number) for number in cell.split(" / ")] for case, cell in rows}


def test_correlated_normals_are_standard_from_the_first_draw():
    values = trials.correlated_normals(np.random.default_rng(0), (20_000, 3), 0.7)
    expected = 0.7 ** np.abs(np.subtract.outer(range(3), range(3)))
    np.testing.assert_allclose(np.cov(values.T), expected, atol=0.03)


@pytest.mark.slow
def test_the_verdict_passes_sound_predictions_and_fails_flawed_ones(study):
    rates = figures(verdict_rates, study)
    assert rates["Calibrated"] == rates["10 classes, calibrated"] == [0, 100]
    assert rates["One of 20 targets 1.5× too wide"] == rates["Two peaks"] == [100, 0]


def test_only_the_classic_rhat_misses_unequal_variances_and_heavy_tails(study):
    rates = figures(chain_rates, study)
    assert rates["Converged"] == rates["Converged, Cauchy"] == [0, 0, 0]
    assert rates["One chain shifted by 0.5 sd"] == rates["All chains drift by 1 sd"] == [100] * 3
    assert rates["One chain with a third of the variance"] == [0, 100, 100]
    assert rates["Cauchy, one chain shifted by 2"] == [0, 100, 100]


def test_psis_finds_the_known_elpd_where_k_hat_is_quiet(study):
    rates = figures(k_hat_rates, study)
    (flagged, error), (often_flagged, large_error) = rates["k = 0.1"], rates["k = 0.99"]
    assert flagged == 0 and error < 0.03
    assert often_flagged > 50 and large_error > 0.5


def test_right_draws_that_are_correlated_pass_only_once_thinned(study):
    rates = figures(rank_rates, study)
    assert rates["Right"] == rates["Right, correlation 0.9, thinned"] == [0, 0]
    assert rates["Right, correlation 0.9"] == rates["2× too narrow"] == [100, 100]


@pytest.mark.slow
def test_psis_matches_refits_and_flags_the_outlier(study):
    rows = outlier.run(study).set_index("row")
    assert rows.flagged[0] and rows.refit.idxmin() == 0
    calm = rows[rows.k_hat < 0.5]
    assert len(calm) >= 4
    np.testing.assert_allclose(calm.PSIS, calm.refit, atol=0.2)
    whole, single = outlier.tables(study).values()
    assert whole["Outlier flagged"].item() == "1 of 1" and single.Rows.sum() == len(rows)


@pytest.mark.slow
def test_sbc_fails_a_last_layer_laplace_and_draws_it(study):
    (table,) = sbc.tables(study).values()
    assert table.Status.item() == "fail" and "too narrow" in table["Faulty predictions"].item()
    assert (study.directory / "diagnostics_sbc.png").read_bytes().startswith(b"\x89PNG")
