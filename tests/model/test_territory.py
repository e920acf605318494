"""The flag on inputs that are no table."""

import dataclasses

import numpy as np
import pandas as pd
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from uqflax.cli.main import main


class Reader(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.embed, self.dropout = nnx.Embed(40, 8, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(8, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(self.embed(x["ids"]).mean(axis=1)))


def sentences(rows, seed, topics=(0, 2)):
    """Each topic has every fourth word, so an unseen topic's ids lie among the known ones."""
    rng = np.random.default_rng(seed)
    y = rng.choice(topics, rows)
    return {"ids": (4 * rng.integers(10, size=(rows, 12)) + y[:, None]).astype(np.int32)}, y


FRESH, UNSEEN = sentences(2000, 1)[0], sentences(2000, 2, topics=(1, 3))[0]
pytestmark = pytest.mark.filterwarnings("ignore:No temperature was fitted")


def fit(rows=1500, **changes):
    return small.fit(*sentences(rows, 0), network=Reader, task="classification", **changes)


def assert_flags_the_unseen(model, most=0.025):
    assert model.extrapolating(FRESH).mean() < most
    assert model.extrapolating(UNSEEN).mean() > 0.9


@pytest.fixture(scope="module")
def model():
    return fit()


def test_unseen_words_are_flagged_and_fresh_rows_seldom(model):
    assert_flags_the_unseen(model)
    held_out = {"ids": sentences(1500, 0)[0]["ids"][model.rows.calibration]}
    assert model.extrapolating(held_out).sum() == len(model.rows.calibration) // 100


def test_raw_numbers_out_of_range_are_flagged_though_the_network_is_blind_to_them():
    class Blind(Reader):
        def __call__(self, x):
            return super().__call__(x) + 0 * x["length"]

    (x, y), rng = sentences(1500, 0), np.random.default_rng(0)
    x["length"] = rng.random((1500, 1), np.float32)
    model = small.fit(x, y, network=Blind, task="classification")
    fresh = FRESH | {"length": rng.random((2000, 1), np.float32)}
    assert model.extrapolating(fresh).mean() < 0.025
    assert model.extrapolating(fresh | {"length": fresh["length"] + 2}).all()


def test_the_features_are_those_of_the_first_network(model):
    expected = model.networks()[0].embed(FRESH["ids"]).mean(axis=1)
    np.testing.assert_allclose(model.predictor.features(FRESH), expected, atol=1e-5)


def test_one_pass_gives_what_two_do(model):
    p, flags = model.predictor.predict_and_flag(UNSEEN)
    np.testing.assert_allclose(p.probs, model.predictor.predict(UNSEEN).probs, atol=1e-6)
    np.testing.assert_allclose(flags.distance, model.predictor.flags(UNSEEN).distance, rtol=1e-3)


@pytest.mark.slow
def test_a_saved_model_flags_alike(model, tmp_path):
    model.save(tmp_path / "run")
    ids = np.vstack([FRESH["ids"][:200], UNSEEN["ids"][:200]])
    np.savez(tmp_path / "new.npz", ids=ids)
    flags = [f"--workdir={tmp_path}/run", f"--data={tmp_path}/new.npz", "--trust_code"]
    assert main(["predict", *flags, f"--output={tmp_path}/p.csv"]) == 0
    written = pd.read_csv(tmp_path / "p.csv").extrapolating
    assert written.tolist() == model.extrapolating({"ids": ids}).tolist() and written.any()


@pytest.mark.slow
@pytest.mark.parametrize(
    "method",
    [
        "ensemble(members=2, prior_function=1)",
        "bootstrap(members=2)",
        "dropout(passes=4)",
        "laplace(draws=4)",
        "sngp(draws=4, random_features=64)",
        "swag(draws=4)",
        "variational(draws=4)",
    ],
)
def test_every_method_has_the_flag(method):
    assert_flags_the_unseen(fit(method=method))


@pytest.mark.slow
@pytest.mark.parametrize("splits", [{"folds": 3}, {"calibration_fraction": 0.0}])
def test_a_fit_with_no_calibration_split_has_a_threshold(splits):
    assert_flags_the_unseen(fit(400, splits=uq.Splits(**splits)), most=0.04)


@pytest.mark.slow
def test_networks_from_elsewhere_have_the_flag(model):
    x, y = sentences(600, 3)
    external = uq.Model.from_networks(
        model.networks(), x, y, likelihood="categorical", classes=[0, 2]
    )
    assert_flags_the_unseen(external, most=0.04)


@pytest.mark.slow
def test_sharded_weights_and_draws_that_take_turns_give_the_same_distances(model):
    expected = model.predictor.flags(UNSEEN).distance
    for hardware in uq.Hardware(model_axis=3), uq.Hardware(memory_gb=1e-5, model_axis=1):
        predictor = model.predictor.replace(hardware=hardware)
        assert bool(predictor._plan.groups) == (hardware.model_axis != 3)
        _, flags = predictor.predict_and_flag(UNSEEN)
        np.testing.assert_allclose(flags.distance, expected, rtol=1e-3)


class Doubled(uq.Method):
    """Its draws are not laid out as weights."""

    def fit(self, data, tasks, runtime):
        fitted = super().fit(data, tasks, runtime)
        return [dataclasses.replace(draws, arrays={"own": draws.arrays}) for draws in fitted]

    def outputs(self, recipe, arrays, x, key):
        return 2 * super().outputs(recipe, arrays["own"], x, key)


@pytest.mark.slow
def test_a_method_of_your_own_has_the_flag():
    assert fit(method=Doubled()).extrapolating(UNSEEN).mean() > 0.5


@pytest.mark.slow
def test_sequences_of_another_frequency_are_flagged_in_a_regression():
    def waves(rows, seed, frequency):
        rng = np.random.default_rng(seed)
        size, phase = rng.uniform(1, 2, (2, rows, 1))
        x = size * np.sin(frequency * np.arange(16) + 6.3 * phase) + rng.normal(0, 0.2, (rows, 16))
        return x[..., None], size[:, 0] + rng.normal(0, 0.1, rows)

    model = small.fit(*waves(1500, 0, 0.5))
    assert model.extrapolating(waves(2000, 1, 0.5)[0]).mean() < 0.025
    assert model.extrapolating(waves(2000, 2, 0.8)[0]).mean() > 0.9
