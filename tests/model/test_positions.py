"""A label or a number for each token or pixel, from the fit to the saved run."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from scipy import special

import uqflax as uq
from uqflax import calibration, conformal, scores, studies
from uqflax.cli.main import main
from uqflax.errors import InputError
from uqflax.methods import curvature
from uqflax.model import calibrate, evaluate
from uqflax.model.config import Config
from uqflax.predictive import distribution
from uqflax.report.score_tables import scored_rows

STEPS, WORDS, TAGS = 10, 12, 3
TABLE = 1.5 * np.random.default_rng(5).normal(size=(2, WORDS, TAGS))


class Tagger(nnx.Module):
    """One transformer block."""

    def __init__(self, inputs, outputs, rngs):
        self.embed = nnx.Embed(WORDS, 16, rngs=rngs)
        self.place = nnx.Param(0.1 * jax.random.normal(rngs.params(), (STEPS, 16)))
        self.attend = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.norm = nnx.LayerNorm(16, rngs=rngs)
        self.head = nnx.Linear(16, outputs, rngs=rngs)

    def __call__(self, x):
        h = self.embed(x["ids"]) + self.place
        return self.head(self.norm(h + self.attend(h, mask=x["mask"][:, None, None, :])))


class Lookup(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.head = nnx.Linear(WORDS, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(jax.nn.one_hot(x["ids"], WORDS))


class Segmenter(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.first = nnx.Conv(inputs[-1], 8, (3, 3), rngs=rngs)
        self.last = nnx.Conv(8, outputs, (1, 1), rngs=rngs)

    def __call__(self, x):
        return self.last(nnx.relu(self.first(x)))


def sentences(rows=300, seed=0, context=0.0):
    """Each tag depends on its word, and with `context` on the sentence's first word too."""
    rng = np.random.default_rng(seed)
    ids = rng.integers(WORDS, size=(rows, STEPS))
    mask = np.arange(STEPS) < rng.integers(3, STEPS + 1, size=(rows, 1))
    logits = TABLE[0][ids] + context * TABLE[1][ids[:, :1]]
    return {"ids": ids, "mask": mask}, (logits + rng.gumbel(size=logits.shape)).argmax(axis=-1)


def lengths(rows=300, seed=0):
    x, _ = sentences(rows, seed)
    return x, 50 + 4 * TABLE[0][x["ids"], 0] + np.random.default_rng(seed).normal(
        size=(rows, STEPS)
    )


def images(rows, seed=0):
    """Noisy pictures of a bright square."""
    rng = np.random.default_rng(seed)
    down, across = abs(np.arange(8) - rng.integers(8, size=(2, rows, 1))) < 3
    labels = (down[:, :, None] & across[:, None, :]).astype(np.uint8)
    return labels[..., None] + rng.normal(size=(rows, 8, 8, 1)), labels


def fit(x, y, **changes):
    settings = {
        "network": Lookup,
        "method": uq.Ensemble(members=2),
        "training": uq.Training(steps=200, batch_size=32, check_every=50, learning_rate=0.05),
        "splits": uq.Splits(test_fraction=0.2, calibration_fraction=0.2, independent=True),
    }
    return uq.fit(x, y, **settings | changes)


@pytest.fixture(scope="module")
def tagger():
    return fit(*sentences())


def test_results_are_shaped_by_position(tagger):
    x, tags = sentences(7, seed=1)
    p, sets = tagger.predict(x), tagger.prediction_set(x)
    assert len(p) == 7
    assert p.probs.shape == sets.shape == (7, STEPS, TAGS)
    assert p.predicted.shape == p.entropy.shape == p.mutual_information.shape == (7, STEPS)
    assert p.sample(jax.random.key(0), 4).shape == (4, 7, STEPS)
    np.testing.assert_allclose(tagger.as_function()(x).probs, p.probs, atol=1e-5)
    np.testing.assert_allclose(p.at(x["mask"]).probs, p.probs[x["mask"]])
    np.testing.assert_allclose(type(p).mix([p, p]).probs, p.probs)
    of_truth = np.log(np.take_along_axis(p.probs, tags[..., None], axis=-1)[..., 0])
    padded = np.where(x["mask"], tags, -100)
    np.testing.assert_allclose(p.log_prob(padded), np.where(x["mask"], of_truth, np.nan))


def test_scores_are_of_unmasked_positions_and_their_errors_of_examples(tagger):
    x, tags = sentences(60, seed=2)
    metrics, mask = tagger.evaluate(x, tags), x["mask"]
    is_right = (tagger.predict(x).predicted == tags) & mask
    accuracy = is_right.sum() / mask.sum()
    # The standard error of a ratio of two totals.
    error = (is_right.sum(1) - accuracy * mask.sum(1)).std(ddof=1) / mask.sum(1).mean() / 60**0.5
    assert (metrics["accuracy"], metrics["accuracy_se"]) == pytest.approx((accuracy, error))
    assert (metrics["rows"], metrics["verdict"]["rows"]) == (60, 60)
    assert (metrics["positions"], metrics["masks"]) == (mask.sum(), ["x['mask']"])


def test_what_lies_under_the_mask_changes_nothing(tagger):
    x, tags = sentences()
    other = fit(x, np.where(x["mask"], tags, 77))
    for ours, theirs in zip(
        *(jax.tree.leaves(m.predictor.draws.arrays) for m in (tagger, other)), strict=True
    ):
        np.testing.assert_array_equal(ours, theirs)
    assert other.metrics == tagger.metrics


def test_a_saved_run_predicts_recalibrates_and_writes_a_row_for_each_position(tagger, tmp_path):
    x, tags = sentences(60, seed=3)
    tagger.save(tmp_path / "run")
    loaded = uq.load(tmp_path / "run", network=Lookup)
    np.testing.assert_array_equal(loaded.prediction_set(x), tagger.prediction_set(x))
    assert loaded.evaluate(x, tags) == tagger.evaluate(x, tags)
    assert "unmasked positions of 60 held-out rows" in scored_rows(loaded.metrics)
    assert loaded.recalibrate(x, tags).calibration_rows == 60

    np.savez(tmp_path / "new.npz", **x)
    paths = {"workdir": "run", "data": "new.npz", "output": "out.csv"}
    main(
        [
            "predict",
            "--trust_code",
            *(f"--{flag}={tmp_path / name}" for flag, name in paths.items()),
        ]
    )
    written = pd.read_csv(tmp_path / "out.csv")
    expected = tagger.predict(x).probs[written.example, written.position_0, 1]
    assert len(written) == 60 * STEPS
    np.testing.assert_allclose(written.y_p_1, expected)


def test_outputs_too_large_to_hold_give_the_same(tagger, monkeypatch):
    x, _ = sentences(7, seed=1)
    expected = tagger.predict(x).probs
    monkeypatch.setattr(distribution, "HELD_VALUES", 2 * 2 * STEPS * TAGS)
    monkeypatch.setattr(distribution, "CHUNK_VALUES", 8 * 2 * TAGS)
    np.testing.assert_allclose(tagger.predict(x).probs, expected, atol=1e-6)
    np.testing.assert_allclose(
        tagger.predict(x).at(x["mask"]).probs, expected[x["mask"]], atol=1e-6
    )


def test_a_sample_of_very_many_positions_stands_for_them_and_says_so(tagger, monkeypatch):
    x, tags = sentences(60, seed=2)
    monkeypatch.setattr(calibrate, "MOST_POSITIONS", 200)
    monkeypatch.setattr(evaluate, "MOST_POSITIONS", 300)
    assert len(tagger.recalibrate(x, tags).calibration.folds[0].y) == 200
    metrics = tagger.evaluate(x, tags)
    assert (metrics["positions"], metrics["unmasked_positions"]) == (300, x["mask"].sum())


def test_what_takes_plain_rows_refuses_positions(tagger):
    x, tags = sentences(7, seed=1)
    p = tagger.predict(x)
    for call in (
        lambda: scores.class_scores(p, tags),
        lambda: calibration.fit_temperature(p, tags),
        lambda: conformal.prediction_set(p, p, tags),
        lambda: studies.suggest(tagger, x, 2),
        lambda: studies.enough(*sentences(), network=Lookup),
    ):
        with pytest.raises(InputError, match="one prediction for each row"):
            call()


@pytest.mark.slow
def test_several_numbers_for_each_position_with_a_log_target_and_a_test_set():
    (x, y), (new, truth) = lengths(), lengths(200, seed=1)
    y, truth = (np.stack([values, values**2], axis=-1) for values in (y, truth))
    splits, scaling = uq.Splits(folds=2), uq.Scaling(log_targets=("y1",))
    model = fit(x, y, splits=splits, scaling=scaling, test=(new, truth))
    p = model.predict(new)
    assert p.covariance.shape == (200, STEPS, 2, 2)
    assert p.quantile([0.1, 0.9]).shape == p.draw_means.shape == (2, *truth.shape)
    assert model.interval(new, joint=True)[0].shape == truth.shape
    assert model.metrics["nll"] == pytest.approx(-p.joint_log_prob(truth)[new["mask"]].mean())


@pytest.mark.slow
def test_numbers_are_cross_fitted_and_covered(tmp_path):
    x, y = lengths(200)
    model = fit(
        x, y, splits=uq.Splits(), likelihood=uq.Gaussian(noise="constant"), workdir=tmp_path
    )
    assert (model.verdict.status, model.verdict.rows) == ("pass", 200)
    new, truth = lengths(400, seed=1)
    lower, upper = uq.load(tmp_path, network=Lookup).interval(new)
    assert lower.shape == model.predict(new).std.shape == truth.shape
    assert ((lower < truth) & (truth < upper)).mean() == pytest.approx(0.91, abs=0.025)
    assert model.interval(new, score="quantile")[0].shape == truth.shape
    assert model.evaluate(new, truth)["rmse"] == pytest.approx(1, abs=0.06)
    np.testing.assert_allclose(model.as_function()(new).mean, model.predict(new).mean, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "data"), [(Tagger, sentences(1500, context=0.5)), (Segmenter, images(1500))]
)
def test_a_transformer_and_a_segmenter_fit_load_and_pass(network, data, tmp_path):
    training = uq.Training(steps=400, learning_rate=0.01)
    model = fit(*data, network=network, training=training, splits=uq.Splits(), workdir=tmp_path)
    assert model.verdict.status == "pass", model.verdict.sentence
    probs = uq.load(tmp_path, network=network).predict(data[0]).probs
    assert probs.shape[:-1] == data[1].shape
    np.testing.assert_array_equal(probs, model.predict(data[0]).probs)


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        uq.Laplace(prior_scale=5.0),
        uq.Laplace(prior_scale=5.0, curvature="diagonal"),
        uq.MCMC(prior_scale=5.0, chains=2, warmup=200, draws=300),
        uq.Variational(prior_scale=5.0),
    ],
    ids=["laplace", "diagonal", "mcmc", "variational"],
)
def test_a_posterior_counts_every_unmasked_position(method):
    """With a known noise sd of 1, a word's mean is known to 1 / √(how often the word came)."""

    class Means(nnx.Module):
        def __init__(self, inputs, outputs, rngs):
            self.head = nnx.Linear(WORDS, outputs, use_bias=False, rngs=rngs)

        __call__ = Lookup.__call__

    x, y = lengths()
    training = uq.Training(steps=1500, learning_rate=0.02, validation_fraction=0.0)
    settings = {"likelihood": uq.Gaussian(noise_sd=1.0), "recalibration": "none"}
    model = fit(x, y, network=Means, method=method, training=training, **settings)
    rows = model.rows.train
    seen = np.bincount(x["ids"][rows][x["mask"][rows]])
    ratios = model.predict(x).epistemic_std * seen[x["ids"]] ** 0.5
    assert ratios.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_the_curvature_of_many_positions_is_close_to_the_exact_one(monkeypatch):
    x, tags = sentences()
    exact = fit(x, tags, method=uq.Laplace(prior_scale=2.0))
    monkeypatch.setattr(curvature, "POSITION_GROUPS", 2)
    jax.clear_caches()
    estimated = fit(x, tags, method=uq.Laplace(prior_scale=2.0))
    assert estimated.report["log_evidence"] != exact.report["log_evidence"]
    ratios = estimated.predict(x).mutual_information / exact.predict(x).mutual_information
    assert ratios.mean() == pytest.approx(1, abs=0.1)


@pytest.mark.slow
def test_studies_score_positions_by_example():
    x, tags = sentences()
    options = {
        "training": uq.Training(steps=200, batch_size=32, check_every=50, learning_rate=0.05),
        "splits": uq.Splits(calibration_fraction=0.2),
    }
    folded = studies.kfold(
        x, tags, folds=2, network=Lookup, method=uq.Ensemble(members=2), **options
    )
    assert folded.pointwise.shape == (300,)
    truth = special.log_softmax(TABLE[0][x["ids"]], axis=-1)
    best = np.take_along_axis(truth, tags[..., None], axis=-1)[x["mask"]].sum()
    assert folded.elpd == pytest.approx(best, rel=0.05)

    config = Config(network=Lookup, method=uq.Ensemble(members=2), **options)
    compared = studies.compare(x, tags, methods={"own": config}, folds=2)
    assert compared.elpds["own"].elpd == pytest.approx(folded.elpd)
    assert compared.table.nll[0] == pytest.approx(-folded.elpd / x["mask"].sum())
    with pytest.raises(InputError, match="Give every fit a network of your own"):
        studies.compare(x, tags, methods={"own": config, "built in": "ensemble"})

    swept = studies.sweep(x, tags, search={"network": [Lookup]}, method=config.method, **options)
    assert swept.model.schema.positions == (STEPS,)
    with pytest.raises(InputError, match="not a dict"):
        studies.sbc(x, network=Lookup)


@pytest.mark.slow
def test_soft_labels_for_each_position_train_with_recipes():
    x, _ = sentences()
    probs = special.softmax(TABLE[0][x["ids"]], axis=-1)
    training = uq.Training(steps=400, learning_rate=0.05, label_smoothing=0.01, accumulate=2)
    method = uq.Ensemble(members=2, prior_function=0.1)
    model = fit(
        x, probs, task="classification", training=training, recalibration="none", method=method
    )
    assert jnp.abs(model.predict(x).probs - probs).max() < 0.05
