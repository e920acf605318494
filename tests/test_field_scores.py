"""Detection, risk against coverage, joint NLL and single members, against independent answers."""

import itertools

import numpy as np
import pytest
from scipy import special, stats
from sklearn import metrics

import uqflax as uq
from uqflax import scores


def classes(draws=4, rows=8):
    rng = np.random.default_rng(0)
    return rng.dirichlet(np.ones(3), (draws, rows)), rng.integers(3, size=rows)


@pytest.mark.parametrize("decimals", [8, 1, 0, -2])
@pytest.mark.parametrize("rows", [1, 7, 20, 100, 333])
def test_detection_matches_scikit_learn_with_any_ties(rows, decimals):
    rng = np.random.default_rng(rows)
    usual, odd = rng.normal(size=150).round(decimals), rng.normal(1, size=rows).round(decimals)
    labelled = np.repeat([0, 1], [150, rows]), np.append(usual, odd)
    false, true, _ = metrics.roc_curve(*labelled, drop_intermediate=False)
    expected = {
        "auroc": metrics.roc_auc_score(*labelled),
        "aupr": metrics.average_precision_score(*labelled),
        "fpr95": false[np.argmax(true >= 0.95)],
    }
    for side in scores.ood_terms(usual, odd):
        assert {name: terms.mean() for name, terms in side.items()} == pytest.approx(expected)


def test_the_error_of_the_auroc_is_delongs():
    rng = np.random.default_rng(0)
    usual, odd = rng.integers(5, size=30), rng.integers(2, 7, size=20)
    wins = (odd > usual[:, None]) + (odd == usual[:, None]) / 2
    expected = np.hypot(stats.sem(wins.mean(axis=0)), stats.sem(wins.mean(axis=1)))
    assert scores.ood_scores(usual, odd)["auroc_se"] == pytest.approx(expected)


def test_ties_in_risk_are_the_mean_over_every_order():
    doubt, loss = np.array([2, 1, 1, 3, 1, 2]), np.array([0.5, 0, 1, 4, 0, 2])
    orders = [o for o in map(list, itertools.permutations(range(6))) if min(np.diff(doubt[o])) >= 0]
    expected = np.mean([loss[order].cumsum() / np.arange(1, 7) for order in orders], axis=0)
    coverage, risk = scores.risk_coverage(doubt, loss)
    np.testing.assert_allclose([coverage, risk], [np.arange(1, 7) / 6, expected])
    assert scores.aurc(doubt, loss)["aurc"] == pytest.approx(expected.mean())


def test_scores_of_a_class_prediction():
    probs, y = classes()
    p, mean = uq.ClassPredictive.from_probs(probs), probs.mean(axis=0)
    pairs = itertools.combinations(probs.argmax(axis=-1), 2)
    expected = {
        "member_nll": np.mean([metrics.log_loss(y, each, labels=range(3)) for each in probs]),
        "member_accuracy": (probs.argmax(axis=-1) == y).mean(),
        "member_brier": ((probs - np.eye(3)[y]) ** 2).sum(axis=-1).mean(),
        "diversity": np.mean([a != b for a, b in pairs]),
    }
    (found,) = scores.member_scores(p.tempered(3), y)
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    joint = -np.log(probs[:, range(8), y].prod(axis=1).mean()) / 8
    assert scores.joint_nll(p, y)["joint_nll"] == pytest.approx(joint)
    assert scores.aurc(p, y) == pytest.approx(scores.aurc(-mean.max(1), mean.argmax(1) != y))
    np.testing.assert_allclose(scores.uncertainty(p), stats.entropy(mean, axis=1))


@pytest.mark.slow
def test_scores_of_a_weighted_mixture_of_numbers():
    rng = np.random.default_rng(0)
    means, sds, y = (
        rng.normal(size=(3, 8, 2)),
        rng.uniform(1, 2, (3, 8, 2)),
        rng.normal(size=(8, 2)),
    )
    parts = [uq.RegressionPredictive.from_normals(means[s], sds[s]) for s in np.s_[:1, 1:]]
    p, weights = uq.Predictive.mix(parts, [0.8, 0.2]), np.array([0.8, 0.1, 0.1])
    log_probs = stats.norm.logpdf(y, means, sds)
    variance = np.average((means - np.average(means, 0, weights)) ** 2, 0, weights)
    for t, found in enumerate(scores.member_scores(p, y)):
        assert found["member_nll"] == pytest.approx(-weights @ log_probs[..., t].mean(axis=1))
        assert found["member_rmse"] ** 2 == pytest.approx(
            weights @ ((y - means)[..., t] ** 2).mean(1)
        )
        assert found["diversity"] == pytest.approx(np.sqrt(variance[:, t]).mean())
    joint = -special.logsumexp(log_probs.sum(axis=(1, 2)), b=weights) / 8
    assert scores.joint_nll(p, y)["joint_nll"] == pytest.approx(joint)
    np.testing.assert_allclose(scores.uncertainty(p), np.sqrt(variance.sum(axis=1)))
    np.testing.assert_allclose(scores.uncertainty(parts[0]), np.sqrt(sds[0].prod(axis=1)))
    assert np.isnan(scores.member_scores(parts[0], y)[0]["diversity"])


def test_the_joint_nll_of_one_draw_or_one_row_is_the_nll():
    log_probs = np.log(np.random.default_rng(0).random((3, 25)))
    np.testing.assert_allclose(scores.joint_nll_terms(log_probs[:1]), -log_probs[0])
    alone = -np.log(np.exp(log_probs).mean(axis=0))
    np.testing.assert_allclose(scores.joint_nll_terms(log_probs, rows=1), alone)


def test_batches_are_random_and_survive_a_draw_that_rules_a_row_out():
    """Two draws each suit half of the sorted rows, so batches in order would look far better."""
    log_probs = np.log(np.repeat([[0.9, 0.1], [0.1, 0.9]], 500, axis=1))
    k = np.arange(11)
    expected = -stats.binom.pmf(k, 10, 0.5) @ np.log((9.0**k + 9.0 ** (10 - k)) / 2e10) / 10
    assert scores.joint_nll(log_probs)["joint_nll"] == pytest.approx(expected, abs=0.02)
    log_probs[0, 0] = -np.inf
    assert np.isfinite(scores.joint_nll_terms(log_probs)).all()


def simulated(rng, decimals):
    """Scores and errors on one sample, and the paired difference of two detectors."""
    usual, odd = rng.normal(size=(2, 400)), rng.normal(1.5, size=(2, 300))
    first, second = (
        scores.ood_terms(
            (usual[0] + k * usual[1]).round(decimals), (odd[0] + k * odd[1]).round(decimals)
        )
        for k in (0, 0.3)
    )
    found = scores.two_sided(first, None, None)
    for name in first[0]:
        sides = [a[name] - b[name] for a, b in zip(first, second, strict=True)]
        found |= {f"d_{name}": sides[0].mean(), f"d_{name}_se": np.hypot(*map(stats.sem, sides))}
    is_wrong = rng.random(400) < special.expit(2 * usual[0] - 1)
    log_probs = stats.norm.logpdf(usual[1], np.linspace(-1.5, 1.5, 4)[:, None])
    return found | scores.aurc(usual[0].round(decimals), is_wrong) | scores.joint_nll(log_probs)


@pytest.mark.parametrize("decimals", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_standard_errors_match_the_scatter_of_repeated_samples(decimals):
    rng = np.random.default_rng(0)
    samples = [simulated(rng, decimals) for _ in range(200)]
    for name in (name for name in samples[0] if not name.endswith("_se")):
        values, errors = (np.array([each[n] for each in samples]) for n in (name, f"{name}_se"))
        assert np.sqrt((errors**2).mean()) / values.std() == pytest.approx(1, abs=0.2), name


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scores.ood_scores([1, np.nan], [2]), "familiar is missing"),
        (lambda: scores.ood_scores([1], np.ones((2, 2))), "one value for each row"),
        (lambda: scores.aurc([1, 2], [1]), "2 uncertainties, but 1 losses"),
        (lambda: scores.joint_nll(np.zeros(3)), r"\(draws, rows\)"),
        (lambda: scores.joint_nll(np.zeros((2, 3)), rows=0), "1 or more"),
    ],
)
def test_bad_arrays_are_refused(call, message):
    with pytest.raises(uq.InputError, match=message):
        call()
