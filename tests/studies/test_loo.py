import sys

import jax
import numpy as np
import pytest

import uqflax as uq
from tests.small import curve, with_draws, with_recalibration
from tests.studies.linear import NOISE, OUTLIER, SETTINGS, Conjugate, X, Y, held_out
from uqflax.cli.printing import print_results
from uqflax.data import scaling
from uqflax.data.dataset import Dataset
from uqflax.model.posterior_checks import Posterior
from uqflax.studies import loo, to_arviz

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")


def test_psis_matches_the_closed_form_and_names_the_line_where_it_cannot(chains, path, capsys):
    hot = with_recalibration(chains, temperature=np.array([3.0]))  # which must play no part
    with pytest.warns(uq.UqflaxWarning, match=f"most of all for line {OUTLIER + 3}"):
        result = loo(hot, path)
    assert result.influential_lines.tolist() == [OUTLIER + 3]
    (log_prob, pit), sound = held_out(chains), result.rows != OUTLIER
    np.testing.assert_allclose(result.pointwise[sound], log_prob[sound], atol=0.1)
    np.testing.assert_allclose(result.waic.pointwise[sound], log_prob[sound], atol=0.1)
    np.testing.assert_allclose(result.pit[sound, 0], pit[sound], atol=0.02)
    assert chains.metrics["loo"]["elpd"] == pytest.approx(result.elpd)
    print_results(chains.evaluation)
    assert f"Most influential lines: {OUTLIER + 3}\n" in capsys.readouterr().out


def test_a_refit_is_the_same_model_with_one_row_less(monkeypatch):
    model = uq.fit(X, Y, method=Conjugate(), **SETTINGS)
    too_few = jax.tree.map(
        lambda draws: draws[:10], model.predictor.draws.arrays
    )  # Every k-hat is inf.
    batches, fit = [], Conjugate.fit
    monkeypatch.setattr(Conjugate, "fit", lambda *a: batches.append(a[2]) or fit(*a))
    result = loo(with_draws(model, arrays=too_few), X, Y, refit=True, max_refits=100)
    assert result.refitted.all() and not result.notes
    (log_prob, pit), sound = held_out(model), result.rows != OUTLIER
    np.testing.assert_allclose(result.pointwise[sound], log_prob[sound], atol=0.03)
    np.testing.assert_allclose(result.pit[:, 0], pit, atol=0.005)
    (tasks,) = batches
    assert {task.recipe for task in tasks} == {model.predictor.recipe}


def test_a_failed_refit_leaves_its_row_flagged():
    model = uq.fit(X, Y, method=Conjugate(fails_every=OUTLIER + 1), **SETTINGS)
    result = loo(model, X, Y, refit=True)
    assert result.rows[result.influential].tolist() == [OUTLIER]


def test_weights_that_have_no_distribution_are_owned_up_to():
    model = uq.fit(X, Y, method=Conjugate(), **SETTINGS)
    model = with_draws(model, report={"weights": ["head.bias"]})
    assert "flatters" in loo(model, X, Y).notes[0]
    with pytest.raises(uq.NotAssessableError, match="another model"):
        loo(model, X, Y, refit=True)


def test_an_approximation_is_corrected_for_its_own_density():
    model = uq.fit(X, Y, method=Conjugate(spread=2.0), **SETTINGS)
    result = loo(model, X, Y)
    (log_prob, pit), sound = held_out(model), result.rows != OUTLIER
    np.testing.assert_allclose(result.pointwise[sound], log_prob[sound], atol=0.05)
    np.testing.assert_allclose(result.pit[sound, 0], pit[sound], atol=0.01)
    assert result.waic is None
    plain = uq.diagnostics.loo(Posterior(model.predictor, Dataset.read(X, Y)).log_lik(result.rows))
    assert plain.pointwise[sound].sum() < log_prob[sound].sum() - 1


def test_refits_stop_at_their_limit_and_take_the_worst_rows():
    model = uq.fit(X, Y, method=Conjugate(spread=0.05), **SETTINGS)
    result = loo(model, X, Y, refit=True, max_refits=1)
    assert result.refitted.sum() == 1
    assert result.pareto_k[result.refitted] == result.pareto_k.max()


def test_chunks_change_nothing(chains, path, monkeypatch):
    whole = loo(chains, path)
    monkeypatch.setattr(scaling, "CHUNK_VALUES", 1500 * 20)
    assert len(Posterior(chains.predictor, Dataset.read(path, "y"))._chunks()) == 2
    chunked = loo(chains, path)
    for name in ("pointwise", "pareto_k", "pit"):
        np.testing.assert_allclose(getattr(chunked, name), getattr(whole, name), atol=1e-4)


def test_the_likelihood_is_in_the_targets_units_with_its_known_errors():
    errors = np.linspace(1, 5, len(Y))
    model = uq.fit(X, Y, errors=errors, method=Conjugate(), **SETTINGS)
    posterior = Posterior(model.predictor, Dataset.read(X, Y, errors=errors))
    rows = posterior.rows
    mean, variance = posterior.predictions(rows)["mean"][..., 0], NOISE**2 + errors[rows] ** 2
    expected = -((Y[rows] - mean) ** 2 / variance + np.log(2 * np.pi * variance)) / 2
    np.testing.assert_allclose(posterior.log_lik(rows), expected, rtol=1e-6)
    with pytest.raises(uq.InputError, match="not the data of the fit"):
        loo(model, X, Y, errors=2 * errors)


@pytest.mark.parametrize("study", [loo, to_arviz])
def test_draws_that_are_no_posterior_are_refused(study, model):
    with pytest.raises(uq.NotAssessableError, match=r"no posterior draws.*K-fold"):
        study(model, *curve())
    unknown = uq.fit(X, Y, method=Conjugate(has_density=False), **SETTINGS)
    with pytest.raises(uq.NotAssessableError, match=r"no known density.*K-fold"):
        study(unknown, X, Y)


def test_arviz_agrees_on_the_export(chains, path):
    pytest.importorskip("arviz_base")
    import arviz_stats

    tree, ours = to_arviz(chains, path), loo(chains, path)
    assert tree["log_likelihood"]["y"].shape == (3, 500, len(ours.rows))
    np.testing.assert_array_equal(tree["observed_data"]["y"], Y[ours.rows])
    sound = ours.rows != OUTLIER
    theirs = arviz_stats.loo(tree, pointwise=True, reff=1.0)
    np.testing.assert_allclose(theirs.elpd_i[sound], ours.pointwise[sound], atol=5e-3)
    rhat = arviz_stats.rhat(tree, var_names="mean")["mean"].sel(row=chains.rows.train)
    np.testing.assert_allclose(rhat[:, 0], uq.studies.convergence(chains, path).rhat[1:], atol=1e-4)


def test_the_export_says_what_to_install(chains, path, monkeypatch):
    monkeypatch.setitem(sys.modules, "arviz_base", None)
    with pytest.raises(ImportError, match="pip install"):
        to_arviz(chains, path)
