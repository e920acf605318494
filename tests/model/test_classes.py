"""A fitted classifier: its sets, its temperature and its likelihood."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import uqflax as uq
from tests import small
from uqflax.calibration import fit_temperature, robust_temperature
from uqflax.cli.printing import print_results
from uqflax.report import Report, render

pytestmark = pytest.mark.filterwarnings("ignore:Sets of")


def one_in_200(seed):
    """10,000 rows, of which 50 are moved by 1.2 sd in each of four inputs."""
    rng = np.random.default_rng(seed)
    is_rare = rng.permutation(10_000) < 50
    return rng.normal(size=(10_000, 4)) + 1.2 * is_rare[:, None], np.where(is_rare, "rare", "usual")


X, Y = one_in_200(0)
USUAL = np.random.default_rng(1).normal(size=(2000, 4))
TRAINING = small.SETTINGS["training"].replace(batch_size=1024, learning_rate=0.1)
OPTIONS = {"splits": uq.Splits(), "training": TRAINING}


@pytest.fixture(scope="module")
def rare():
    return small.fit(X, Y, **OPTIONS)


def test_default_sets_cover_a_rare_class_that_marginal_sets_miss(rare):
    assert rare.prediction_set(USUAL + 1.2)[:, 0].mean() > 0.75
    assert rare.prediction_set(USUAL)[:, 1].mean() == pytest.approx(0.9, abs=0.03)
    assert rare.prediction_set(USUAL).sum(axis=1).mean() < 1.3
    assert rare.prediction_set(USUAL + 1.2, per_class=False)[:, 0].mean() < 0.1


def test_a_class_with_too_few_rows_for_a_level_is_named(rare):
    with pytest.warns(uq.UqflaxWarning, match="99% or more .* may not cover 'rare'"):
        assert rare.prediction_set(USUAL, 0.99)[:, 0].mean() < 0.9
    assert [rare.metrics["levels"][at]["thin_classes"] for at in ("0.9", "0.99")] == [[], ["rare"]]


def test_rows_moved_to_calibration_set_neither_the_temperature_nor_the_overall_threshold(rare):
    (fold,) = rare.calibration.folds
    rows = rare.rows.calibration[fold.is_random]
    assert (Y[rare.rows.calibration] == "rare").sum() == 19 > (Y[rows] == "rare").sum()
    again = rare.recalibrate(X[rows], Y[rows])
    assert again.temperature == pytest.approx(rare.temperature)
    marginal = [model.prediction_set(USUAL, 0.99, per_class=False) for model in (rare, again)]
    np.testing.assert_array_equal(*marginal)


def test_probabilities_allow_for_the_rows_that_left_training(rare):
    plain = rare.predictor.replace(logit_offsets=None)
    moved, trained = rare.calibration.folds[0].is_extra.sum(), (Y[rare.rows.train] == "rare").sum()
    each = softmax(plain.predict(USUAL).outputs.read(slice(None)), -1) * [1 + moved / trained, 1]
    expected = (each / each.sum(axis=-1, keepdims=True)).mean(axis=0)
    np.testing.assert_allclose(rare.predict(USUAL).uncalibrated().probs, expected, rtol=1e-4)
    np.testing.assert_allclose(
        rare.as_function()(USUAL).probs, rare.predict(USUAL).probs, atol=1e-5
    )


def test_sets_and_probabilities_survive_saving(rare, tmp_path):
    rare.save(tmp_path / "run")
    for loaded in uq.load(tmp_path / "run"), pickle.loads(pickle.dumps(rare)):
        np.testing.assert_array_equal(loaded.predict(USUAL).probs, rare.predict(USUAL).probs)
        for at in 0.9, 0.99:
            np.testing.assert_array_equal(*(m.prediction_set(USUAL, at) for m in (loaded, rare)))


def test_the_worst_class_is_told_everywhere(capsys):
    model = small.fit(X, Y, **OPTIONS, sets="marginal").tested(*one_in_200(1))
    assert (model.metrics["worst_class"], model.metrics["worst_class_coverage"]) == ("rare", 0)
    print_results(model.evaluation)
    assert "90% sets cover 0.0% of 'rare' (50 rows checked)" in capsys.readouterr().out
    assert "worst class: " in render(Report(title="", metrics=model.metrics))


def test_cross_fitted_sets_cover_a_class_that_is_thin_in_each_fold():
    x, y = small.curve()[0], np.where(np.arange(small.ROWS) < 14, "rare", "usual")
    model = small.fit(x, y, splits=uq.Splits())
    assert model.metrics["worst_class_coverage"] >= 0.9
    assert model.prediction_set(small.curve(seed=1)[0])[:, 0].mean() > 0.7


def test_a_few_mild_mistakes_leave_the_temperature_near_one(rare):
    margins = np.r_[np.full(200, 4.0), np.full(20, 0.5), np.full(5, -0.05)]
    for copies, (low, high) in {1: (0.5, 1), 100: (0, 0.2)}.items():
        p = uq.ClassPredictive.from_logits([np.tile(margins, copies)])
        assert fit_temperature(p, np.ones(len(p), int)) < 0.15
        assert low < robust_temperature(p, np.ones(len(p), int)) < high


class Ordered(uq.Categorical):
    def parameters(self, outputs, targets):
        return jax.nn.log_softmax(jnp.cumsum(outputs, axis=-1))


def test_prediction_uses_the_likelihood_of_the_fit():
    x, y = small.curve()
    labels = np.digitize(y, [46, 54])
    model = small.fit(x, labels, task="classification", likelihood=Ordered(), recalibration="none")
    standard = model.predictor.standardised(x).astype(np.float32)
    each = [softmax(np.cumsum(network(standard), axis=-1), -1) for network in model.networks()]
    for probs in model.predict(x).probs, model.as_function()(x).probs:
        np.testing.assert_allclose(probs, np.mean(each, axis=0), atol=1e-5)
    assert model.metrics["accuracy"] > 0.75


def test_a_comparison_gives_the_mean_of_each_seeds_calibration_error():
    x, y = small.curve()
    settings = {name: small.SETTINGS[name] for name in ("network", "training")}
    found = uq.studies.compare(
        x, small.labels(y), methods=[small.SETTINGS["method"]], seeds=2, folds=2, **settings
    )
    (scored,), each = found.scored.values(), []
    for models in scored.models[:2], scored.models[2:]:
        parts = [m.predict(x[s.test]).probs for m, s in zip(models, found.splits, strict=True)]
        p = uq.ClassPredictive.from_probs([np.vstack(parts)], models[0].schema.classes)
        truth = small.labels(y)[np.concatenate([s.test for s in found.splits])]
        each.append(uq.scores.class_scores(p, truth)["ece"])
    assert found.table.ece[0] == pytest.approx(np.mean(each))
