import dataclasses

import numpy as np
import pytest

from uqflax.diagnostics import check_chains, check_loo, loo, rhat
from uqflax.diagnostics.convergence import rhat_limit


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
