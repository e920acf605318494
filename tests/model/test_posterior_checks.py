import html
import json

import jax
import numpy as np
import pytest

import uqflax as uq
from tests import small
from uqflax.cli.printing import print_fit
from uqflax.model.evaluate import evaluate
from uqflax.model.posterior_checks import check_posterior

CHAINS, DRAWS = 3, 100


@pytest.fixture(scope="module")
def chains():
    method = uq.MCMC(chains=CHAINS, draws=DRAWS, thin=5, warmup=200)
    return small.fit(*small.curve(), method=method, network=uq.MLP(width=4, depth=1))


@pytest.mark.usefixtures("real_report")
@pytest.mark.slow
def test_every_status_is_in_the_summary_the_metrics_and_the_report(chains, tmp_path, capsys):
    chains.save(tmp_path / "run")
    print_fit(uq.load(tmp_path / "run").evaluation)
    summary, page = capsys.readouterr().out, (tmp_path / "run/report.html").read_text()
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    for key, label in {"verdict": "Verdict", "convergence": "Convergence", "loo": "-out"}.items():
        assert f"{label}: {metrics[key]['status']}" in summary
        assert (metrics[key].get("summary") or metrics[key]["sentence"])[:30] in html.unescape(page)
    assert metrics["convergence"]["rhat"] >= 1
    assert metrics["loo"]["rows"] == len(chains.rows.train)


def test_a_stuck_chain_fails_the_verdict_on_any_rows(chains):
    def freeze_first_chain(array):
        by_chain = np.array(array).reshape(CHAINS, DRAWS, -1)
        by_chain[0] = by_chain[0, 0]
        return by_chain.reshape(array.shape)

    arrays = jax.tree.map(freeze_first_chain, chains.predictor.draws.arrays)
    predictor, data = (
        small.with_draws(chains, arrays=arrays).predictor,
        small.dataset(*small.curve()),
    )
    posterior = check_posterior(predictor, data)
    evaluation = evaluate(predictor, chains.calibration, data, chains.rows, posterior)
    stuck, new = uq.Model(predictor, chains.calibration, evaluation), small.curve(20, seed=1)
    assert "loo" not in stuck.metrics
    for model in stuck, stuck.tested(*new), stuck.recalibrate(*new):
        assert model.verdict.status == "fail"
        assert "1 of 3 chains never moved" in model.verdict.sentence


def test_an_ensemble_has_no_chains_to_judge(model):
    assert model.metrics["convergence"]["status"] == "not assessable"
    assert "loo" not in model.metrics
