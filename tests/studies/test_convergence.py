import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests.small import curve, with_draws
from tests.studies.linear import SETTINGS, Conjugate, X, Y
from uqflax.cli.printing import print_results
from uqflax.diagnostics.chains import check_chains
from uqflax.methods import Draws
from uqflax.studies import convergence


def verdict(draws, divergences=0):
    return check_chains(draws, divergences * len(draws))


def exact(chains=4, length=250, quantities=50, seed=0):
    return np.random.default_rng(seed).normal(size=(chains, length, quantities))


@pytest.mark.slow
def test_a_linear_model_converges(chains, path, capsys):
    result = convergence(chains, path, "y")
    assert result.status == "pass"
    assert result.rhat.shape == (1 + len(chains.rows.train),)  # The known sd is left out.
    assert result.rhat[0] == uq.diagnostics.rhat(chains.predictor.draws.arrays["log_density"])
    assert result.step_size.tolist() == chains.report["step_size"]
    assert chains.metrics["convergence"]["rhat"] == result.rhat.max()
    print_results(chains.evaluation)
    assert "3 chains of 500 draws agree" in capsys.readouterr().out


def test_a_chain_that_predicts_otherwise_fails(chains, path):
    arrays = chains.predictor.draws.arrays
    bias = arrays["params"]["head.bias"] + 0.1 * (np.arange(1500) < 500)[:, None]
    moved = arrays | {"params": arrays["params"] | {"head.bias": np.float32(bias)}}
    result = convergence(with_draws(chains, arrays=moved), path)
    assert result.status == "fail"
    assert result.rhat[0] < result.rhat_limit < result.rhat[1:].min()


def test_the_data_may_come_in_any_form_but_must_be_the_fits(chains, path):
    frame = pd.DataFrame({"x": X, "y": Y})
    forms = [(frame, ["y"]), (frame[["x"]], Y), (path,)]
    assert {convergence(chains, *form).status for form in forms} == {"pass"}
    for other in (frame[::-1], frame[1:], frame.assign(y=Y + 1)):
        with pytest.raises(uq.InputError, match="not the data of the fit"):
            convergence(chains, other)


def test_members_and_independent_draws_get_no_number(model):
    approximation = uq.fit(X, Y, method=Conjugate(), **SETTINGS)
    for result in (convergence(model, *curve()), convergence(approximation, X, Y)):
        assert result.status == "not assessable"
        assert result.rhat is None
        assert "K-fold" in result.summary


@pytest.mark.parametrize("shape", [(4, 100), (4, 250), (2, 200), (16, 25)])
def test_exact_draws_seldom_fail(shape):
    statuses = [verdict(exact(*shape, quantities=200, seed=seed)).status for seed in range(10)]
    assert "fail" not in statuses and statuses.count("pass") >= 8


def test_each_fault_fails_and_is_named():
    frozen, shifted, narrow = exact(), exact(), exact()
    frozen[1] = 0
    shifted[1, :, 7] += 1
    narrow[1] *= 1e-3
    slow = np.tile(np.sin(np.linspace(0, 2 * np.pi, 125))[:, None], (4, 2, 1))  # halves agree
    for result, words in [
        (verdict(frozen), "1 of 4 chains never moved"),
        (verdict(np.zeros((4, 100, 1))), "4 of 4 chains never moved"),
        (verdict(shifted), "disagree on 1 of 50"),
        (verdict(narrow), "disagree on 50 of 50"),
        (verdict(slow), "worth only"),
        (verdict(exact(), divergences=5), "20 steps diverged"),
    ]:
        assert result.status == "fail"
        assert words in result.summary


@pytest.mark.parametrize("shape", [(1, 1000), (2, 30), (4, 19)])
def test_too_few_draws_or_chains_never_pass(shape):
    assert verdict(exact(*shape)).status == "not assessable"


@pytest.mark.slow
def test_a_fit_with_many_short_chains_is_not_taken_to_be_transposed():
    model = uq.fit(X, Y, method=uq.MCMC(chains=24, draws=2, warmup=200), **SETTINGS)
    assert model.metrics["convergence"]["summary"] == "Each chain has 2 draws, and needs 24."


class Gibbs(Conjugate):
    """Chains from a method that has no step size and no divergences to report."""

    kind = "chains"

    def _fit(self, data, place, task):
        arrays = super()._fit(data, place, task).arrays
        return Draws(
            {"params": arrays["params"], "log_density": arrays["log_q"].reshape(4, -1)}, {}
        )


def test_chains_need_not_report_on_their_sampler(capsys):
    model = uq.fit(X, Y, method=Gibbs(), **SETTINGS)
    assert convergence(model, X, Y).step_size is None
    print_results(model.evaluation)
    assert "Convergence: pass" in capsys.readouterr().out
