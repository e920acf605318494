import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import special, stats

from experiments.diagnostics import verdict_rates
from uqflax.diagnostics import RegressionEvidence, Verdict, check_gaussian, check_probs, judge


def quantiles(rows, distribution=stats.norm):
    """A sample with no sampling noise, in a random order."""
    return np.random.default_rng(0).permutation(distribution.ppf((np.arange(rows) + 0.5) / rows))


def evidence_of(z, std=1.0, **more):
    mean = np.random.default_rng(1).normal(0, 20, z.shape)
    return RegressionEvidence.from_gaussian(mean + std * z, mean, std, **more)


def failed(verdict):
    return {check.name for check in verdict.checks if check.failed}


def simulated(simulate, runs, *arguments, **case):
    rng = np.random.default_rng(0)
    return [simulate(rng, *arguments, **case) for _ in range(runs)]


def labels_and_probs(rows, classes=3, power=1.0):
    rng = np.random.default_rng(2)
    logits = rng.normal(0, 2, (rows, classes))
    y = np.argmax(logits + rng.gumbel(size=logits.shape), axis=1)
    return y, special.softmax(power * logits, axis=1)


@pytest.mark.parametrize("temperature_rows", [None, 100])
@pytest.mark.parametrize(
    ("rows", "targets", "runs"), [(20, 1, 100), (200, 1, 100), (5000, 1, 40), (200, 20, 20)]
)
def test_calibrated_numbers_seldom_fail(rows, targets, runs, temperature_rows):
    verdicts = simulated(verdict_rates.numbers, runs, rows, targets, temperature_rows)
    assert np.mean([verdict.status == "fail" for verdict in verdicts]) <= 0.05


@pytest.mark.parametrize("temperature_rows", [None, 100])
@pytest.mark.parametrize(("narrow", "word"), [(1.5, "overconfident"), (1 / 1.5, "underconfident")])
def test_200_rows_catch_and_name_a_factor_of_one_and_a_half(narrow, word, temperature_rows):
    verdicts = simulated(verdict_rates.numbers, 200, 200, 1, temperature_rows, narrow)
    assert np.mean([v.status == "fail" and word in v.sentence for v in verdicts]) >= 0.95


@pytest.mark.parametrize(("rows", "temperature_rows"), [(20, None), (200, None), (300, 30)])
def test_calibrated_classes_seldom_fail(rows, temperature_rows):
    verdicts = simulated(verdict_rates.classes, 40, rows, 3, temperature_rows)
    assert np.mean([verdict.status == "fail" for verdict in verdicts]) <= 0.05


@pytest.mark.parametrize(("power", "word"), [(2.25, "overconfident"), (0.44, "underconfident")])
def test_200_rows_catch_and_name_wrong_confidence(power, word):
    verdicts = simulated(verdict_rates.classes, 40, 200, 3, power=power)
    assert np.mean([v.status == "fail" and word in v.sentence for v in verdicts]) >= 0.95


def test_a_million_rows_pass_with_trivial_flaws_of_every_kind():
    rng, rows = np.random.default_rng(0), 1_000_000
    x = rng.uniform(-1, 1, rows)
    z = 1.02 * rng.standard_t(30, rows) * (28 / 30) ** 0.5 * (1 + 0.02 * x) + 0.02
    z[::10_000] = 50
    assert judge(evidence_of(z, 2 + x, inputs={"x": x})).status == "pass"
    y, probs = labels_and_probs(rows, 2, power=1.04)
    y[::2000] = 0
    assert check_probs(y, probs).status == "pass"


def test_many_rows_catch_an_error_just_beyond_the_tolerance():
    assert failed(judge(evidence_of(1.13 * quantiles(20_000)))) == {"scale"}


def test_shapiro_wilk_is_blind_to_scale_but_the_verdict_is_not():
    z = quantiles(100)
    assert check_gaussian(z, 0 * z, 1).status == "pass"
    verdict = check_gaussian(3 * z, 0 * z, 1)
    assert verdict.status == "fail"
    assert "overconfident" in verdict.sentence
    assert {"scale", "coverage"} <= failed(verdict)
    assert "normality" not in failed(verdict)
    assert "--" not in verdict.sentence


def test_groups_covered_100_and_80_percent_fail_though_the_total_is_90():
    edge = special.ndtri(0.95)
    z = np.concatenate([0.45 * quantiles(1000), edge / special.ndtri(0.9) * quantiles(1000)])
    assert np.mean(abs(z) < edge) == 0.9
    verdict = judge(evidence_of(z, groups={"site": np.repeat(["a", "b"], 1000)}))
    assert verdict.status == "fail"
    assert "coverage across groups" in failed(verdict)
    assert "where 'site' is 'a'" in verdict.sentence


def test_error_bars_that_are_right_only_on_average_fail():
    x = np.random.default_rng(3).uniform(-1, 1, 1000)
    z = quantiles(1000) * np.where(x > 0, 1.35, 0.45)
    assert "coverage across inputs" in failed(judge(evidence_of(z, inputs={"x": x})))
    assert "coverage across inputs" in failed(judge(evidence_of(z, distance=x)))
    assert "coverage across σ" in failed(judge(evidence_of(z, std=2 - x)))
    gaps = np.where(x > 0, x, np.nan)
    assert "where 'x' is missing" in judge(evidence_of(z, inputs={"x": gaps})).sentence
    assert "where 'x' is 0," in judge(evidence_of(z, inputs={"x": x > 0})).sentence


@pytest.mark.parametrize(
    ("distribution", "check", "words"),
    [
        (stats.norm(0.7), "mean", "too low"),
        (stats.norm(-100), "uniformity", "too high"),
        (stats.t(3, scale=0.62), "coverage", "--likelihood=student_t"),
        (stats.expon(-1), "normality", "--log_targets"),
        (stats.dgamma(12, scale=0.08), "normality", "--likelihood=mixture"),
    ],
)
def test_a_wrong_shape_gets_its_remedy(distribution, check, words):
    verdict = judge(evidence_of(quantiles(2000, distribution)))
    assert check in failed(verdict)
    assert words in verdict.sentence


def test_it_passes_with_the_rows_that_it_asks_for():
    verdict = judge(evidence_of(quantiles(64)))
    assert verdict.status == "too little data"
    assert "takes 65 rows" in verdict.sentence
    assert "--folds=5" in verdict.sentence
    assert "--folds" not in judge(evidence_of(quantiles(64)), in_use=["--folds"]).sentence
    assert judge(evidence_of(quantiles(65), temperature_rows=100)).status == "pass"
    assert check_gaussian([1], [1], [1]).status == "too little data"
    assert check_probs(*labels_and_probs(60)).status == "too little data"


def test_a_noisy_temperature_excuses_a_flaw_but_does_not_pass_it():
    z = quantiles(5000)
    statuses = [judge(evidence_of(s * z, temperature_rows=10)).status for s in (1, 1.5, 3)]
    assert statuses == ["pass", "too little data", "fail"]


def test_the_sentence_names_the_target_that_fails():
    z = quantiles(200)[:, None] * [1, 0.3]
    verdict = judge(evidence_of(z, names=["a", "b"]))
    assert verdict.sentence.startswith("For 'b', the error bars are underconfident")
    assert {check.target for check in verdict.checks if check.failed} == {"b"}


def test_a_broken_fit_fails_whatever_the_rows_say():
    evidence = evidence_of(quantiles(200))
    verdict = judge(evidence, ["Member 1 diverged."])
    assert (verdict.status, verdict.sentence) == ("fail", "Member 1 diverged.")
    with_nan = judge(dataclasses.replace(evidence, pit=np.full((200, 1), np.nan)))
    assert json.loads(json.dumps(with_nan.to_json(), allow_nan=False))["status"] == "fail"


def test_advice_names_lines_and_leaves_the_verdict_alone():
    z, x = quantiles(200), quantiles(200)[::-1].copy()
    assert judge(evidence_of(z, inputs={"x": x})).advice == ()
    z[7], x[9] = 1000, 30
    verdict = judge(evidence_of(z, 0.01, inputs={"x": x}, lines=np.arange(2, 202)))
    outliers, leverage = verdict.advice
    assert verdict.status == "pass"
    assert "outliers" in outliers and "line 9." in outliers
    assert "leverage" in leverage and "line 11." in leverage


def test_advice_on_no_skill():
    z = np.random.default_rng(0).permutation(quantiles(200))
    verdict = check_gaussian(z, 0 * z, 1)
    (no_skill,) = verdict.advice
    assert verdict.status == "pass"
    assert "no better than a constant" in no_skill
    y = np.random.default_rng(0).integers(2, size=200)
    assert "no better than a constant" in check_probs(y, np.full(200, 0.5)).advice[0]


def test_classes_that_are_wrong_in_one_group_or_for_one_class_fail():
    y, probs = labels_and_probs(4000)
    site = np.where(np.arange(4000) < 200, "a", "b")
    assert check_probs(y, probs, groups={"site": site}).status == "pass"
    verdict = check_probs(np.where(site == "a", y[::-1], y), probs, groups={"site": site})
    assert "reliability across groups" in failed(verdict)
    assert "class shares" in failed(check_probs(y % 2, probs))
    assert "class shares" in failed(check_probs(np.arange(1000) % 5 == 0, np.full(1000, 0.5)))


def test_probability_0_is_legal_and_one_wrong_label_is_advice():
    y = np.arange(2000) % 2
    probs = y.astype(float)
    y[4] = 1
    verdict = check_probs(y, probs)
    assert verdict.status == "pass"
    assert "line 5." in verdict.advice[0]
    assert "overconfident" in check_probs(np.where(np.arange(2000) < 200, 0, y), probs).sentence


def test_the_diagnostics_import_neither_jax_nor_scipy_stats():
    script = "import sys, uqflax.diagnostics; print({'jax', 'scipy.stats'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_a_few_sure_mistakes_are_explained_by_the_log_loss():
    probs = np.r_[np.full(900, 0.6), np.full(100, 0.999)]
    verdict = check_probs(np.r_[np.arange(900) < 700, np.zeros(100)].astype(int), probs)
    assert "overconfident" in verdict.sentence
    assert "70.0% are right, but the log loss is" in verdict.sentence


def test_a_check_of_slices_carries_its_column_into_json():
    x, other = np.random.default_rng(3).uniform(-1, 1, (2, 1000))
    z = quantiles(1000) * np.where(x > 0, 1.35, 0.45)
    verdict = judge(evidence_of(z, inputs={"other": other, "x": x}, groups={"side": x > 0}))
    columns = {check.name: check.column for check in verdict.checks if check.column}
    assert columns == {"coverage across inputs": "x", "coverage across groups": "side"}
    assert sum("column" in check for check in verdict.to_json()["checks"]) == 2
    assert Verdict.from_json(verdict.to_json()) == verdict


def test_further_failures_are_all_but_the_one_in_the_sentence():
    evidence = evidence_of(3 * quantiles(100))
    verdict = judge(evidence)
    first, *rest = (check.sentence for check in verdict.checks if check.failed)
    assert verdict.sentence.startswith(first[:-1])
    assert rest and sorted(verdict.further_failures) == sorted(rest)
    broken = judge(evidence, ["Member 1 diverged."])
    assert sorted(broken.further_failures) == sorted([first, *rest])


def test_only_the_settings_that_a_fit_accepts_are_suggested():
    evidence, asked = evidence_of(3 * quantiles(100)), []

    def accepts(setting):
        asked.append((setting.option, setting.value))
        return setting.option == "method"

    assert judge(evidence, accepts=accepts).sentence.endswith(" (--method=mcmc).")
    assert asked == [("likelihood", "student_t"), ("method", "mcmc")]
    assert "--" not in judge(evidence, accepts=accepts, in_use=["--method=mcmc"]).sentence
    assert "--method=mcmc" in judge(evidence, in_use=["--method=swag"]).sentence


@pytest.mark.parametrize(("burstiness", "status"), [(1e-6, "pass"), (3, "fail")])
def test_sparse_counts_are_judged_by_their_randomised_pit(burstiness, status):
    rng = np.random.default_rng(0)
    rate = np.exp(rng.uniform(-3, 1.5, (3000, 1)))
    y, poisson = rng.poisson(rng.gamma(1 / burstiness, rate * burstiness)), stats.poisson(rate)
    evidence = dataclasses.replace(
        RegressionEvidence.from_gaussian(y, rate, rate**0.5, inputs={"x": np.log(rate[:, 0])}),
        pit=rng.uniform(poisson.cdf(y - 1), poisson.cdf(y)),
    )
    verdict = judge(evidence)
    assert verdict.status == status
    assert status == "fail" or not verdict.advice


def test_recalibrating_is_no_remedy_without_a_temperature():
    y = 2 * np.random.default_rng(0).normal(size=300)
    assert "recalibrating" in check_gaussian(y, 0 * y, 1.0).sentence
    assert "a spread of its own" in check_gaussian(y, 0 * y, 1.0, has_temperature=False).sentence
