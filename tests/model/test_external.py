"""Networks that were trained elsewhere, against their own outputs."""

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from scipy import special

import uqflax as uq

RNG = np.random.default_rng(0)
X = RNG.normal(size=(400, 3)).astype(np.float32) * [1, 3, 0] + [0, 2, 1]
NAMES = ["oak", "ash", "elm"]


class Net(nnx.Module):
    def __init__(self, outputs, seed, activation=nnx.tanh):
        rngs, self.activation = nnx.Rngs(seed), activation
        self.norm, self.drop = nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.head = nnx.Linear(3, outputs, kernel_init=nnx.initializers.he_normal(), rngs=rngs)
        self.norm.mean[...] += seed

    def __call__(self, x):
        return 4 * self.head(self.drop(self.activation(self.norm(x))))


def outputs_of(nets, x):
    """(members, rows, outputs), in NumPy."""
    return np.array(
        [
            4
            * np.tanh((x - np.array(net.norm.mean)) / (1 + 1e-5) ** 0.5)
            @ np.array(net.head.kernel)
            for net in nets
        ]
    )


@pytest.fixture(scope="module")
def classifier():
    nets = [Net(3, seed) for seed in range(2)]
    probs = special.softmax(outputs_of(nets, X), axis=-1).mean(axis=0)
    labels = (probs.cumsum(axis=1) < RNG.random((len(X), 1))).sum(axis=1)
    return nets, probs, labels


def test_with_no_rows_the_networks_predict_as_they_do_and_stay_as_they_are(classifier):
    nets, probs, _ = classifier
    before = jax.tree.map(np.array, nnx.state(nets[1], nnx.Not(nnx.RngKey)))
    model = uq.Model.from_networks(nets, likelihood="categorical")
    assert isinstance(model, uq.Model)
    np.testing.assert_allclose(model.predict(X).probs, probs, atol=1e-5)
    jax.tree.map(np.testing.assert_array_equal, nnx.state(nets[1], nnx.Not(nnx.RngKey)), before)
    assert not nets[1].drop.deterministic
    with pytest.raises(uq.NotAssessableError, match=r"recalibrate\(x, y\)"):
        model.prediction_set(X)


def test_held_out_rows_calibrate_and_judge_with_columns_and_classes_in_their_order(classifier):
    nets, probs, labels = classifier
    # A fit would sort these columns, and leave out the constant one.
    x, y = (
        pd.DataFrame(X, columns=["z", "id", "a"]),
        pd.Series(np.array(NAMES)[labels], name="tree"),
    )
    model = uq.Model.from_networks(nets, x, y, likelihood="categorical", classes=NAMES)
    assert tuple(map(len, model.rows)) == (0, 200, 200)
    p = model.predict(x[["a", "id", "z"]])
    assert list(p.classes) == NAMES
    np.testing.assert_allclose(p.uncalibrated().probs, probs, atol=1e-5)
    test = model.rows.test
    assert model.metrics["nll"] == pytest.approx(-np.log(p.probs[test, labels[test]]).mean())
    assert model.verdict.status == "pass"
    assert model.extrapolating(x).mean() < 0.05
    assert model.extrapolating(x + 50).all()


def test_recalibrate_and_tested_give_the_rows_afterwards():
    nets = [Net(2, seed) for seed in range(2)]
    means, raw = outputs_of(nets, X).T
    mean, variance = means.mean(axis=1), means.var(axis=1) + (np.logaddexp(0, raw) ** 2).mean(1)
    y = mean + 3 * variance**0.5 * RNG.normal(size=len(X))
    given = uq.Model.from_networks(nets, likelihood="gaussian")
    model = given.recalibrate(X[:200], y[:200]).tested(X[200:], y[200:])
    p = model.predict(X)
    np.testing.assert_allclose(p.mean, mean, atol=1e-4)
    np.testing.assert_allclose(p.uncalibrated().std, variance**0.5, atol=1e-3)
    assert 2 < model.temperature.item() < 5
    assert (model.calibration_rows, model.metrics["rows"]) == (200, 200)
    with pytest.warns(uq.UqflaxWarning, match="flatters"):
        assert model.tested(X[:200], y[:200]).verdict.status == "too little data"
    assert given.evaluate(X[200:], y[200:])["verdict"]["status"] == "fail"


@pytest.mark.slow
def test_small_sds_get_no_floor(tmp_path):
    def given(sd):
        net = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        net.kernel[...], net.bias[...] = 0 * net.kernel[...], np.float32([0, np.log(sd)])
        y = RNG.normal(0, sd, len(X))
        return net, uq.Model.from_networks(net, X, y, likelihood="gaussian", recalibration="none")

    for sd in 1e-5, 3e-9:
        net, model = given(sd)
        model.save(tmp_path, overwrite=True)
        for each in model, uq.load(tmp_path, network=net):
            np.testing.assert_allclose(each.predict(X).std, sd, rtol=2e-3)
        np.testing.assert_allclose(model.as_function()(X).std, sd, rtol=1e-2)
    with pytest.raises(uq.InputError, match="smaller units"):
        given(1e-12)


class Reader(nnx.Module):
    def __init__(self, seed):
        self.embed = nnx.Embed(7, 3, rngs=nnx.Rngs(seed))

    def __call__(self, x):
        return (self.embed(x["ids"]) * x["mask"][..., None]).sum(axis=1)


@pytest.mark.slow
def test_dict_inputs_and_a_class_that_the_rows_lack_are_saved_and_loaded(tmp_path):
    x = {"ids": RNG.integers(7, size=(200, 6)), "mask": RNG.random((200, 6)) < 0.8}
    nets = [Reader(0), Reader(1)]
    model = uq.Model.from_networks(nets, x, RNG.integers(2, size=200), likelihood="categorical")
    probs = np.mean([special.softmax(net(x), axis=-1) for net in nets], axis=0)
    np.testing.assert_allclose(model.predict(x).uncalibrated().probs, probs, atol=1e-5)
    model.save(tmp_path)
    for network in Reader(5), lambda rngs: Reader(rngs.params()):
        loaded = uq.load(tmp_path, network=network)
        np.testing.assert_array_equal(loaded.predict(x).probs, model.predict(x).probs)
        assert loaded.metrics == model.metrics
    with pytest.raises(uq.InputError, match="pass network="):
        uq.load(tmp_path)


@pytest.mark.slow
def test_means_alone_take_a_known_noise_in_the_units_of_the_targets(tmp_path):
    nets = [Net(2, 0)]
    y = outputs_of(nets, X)[0] + RNG.normal(0, 5, (len(X), 2))
    table = pd.DataFrame(np.c_[y, X], columns=["u", "v", "c", "b", "a"])
    model = uq.Model.from_networks(nets, table, ["u", "v"], likelihood=uq.Gaussian(noise_sd=5.0))
    model.save(tmp_path)
    p = uq.load(tmp_path, network=nets[0]).predict(X)
    np.testing.assert_allclose(p.mean, outputs_of(nets, X)[0], atol=1e-4)
    np.testing.assert_allclose(p.uncalibrated().std, 5, rtol=1e-5)
    np.testing.assert_allclose(model.temperature, 1, atol=0.2)


@pytest.mark.parametrize(
    ("nets", "options", "message"),
    [
        (lambda: [Net], {}, "a list of trained"),
        (lambda: [Net(3, 0), Net(3, 1, nnx.relu)], {}, "Network 1 differs from the first"),
        (lambda: [Net(3, 0), Net(4, 1)], {}, "head.bias"),
        (lambda: [Net(1, 0)], {}, "one logit"),
        (lambda: nnx.Sequential(Net(3, 0), nnx.softmax), {}, "give probabilities"),
        (lambda: [Net(3, 0)], {"classes": ["a", "b"]}, "2 classes, but 3 logits"),
        (lambda: [Net(3, 0)], {"y": ["a", "b"] * 200}, "as classes="),
        (lambda: [Net(3, 0)], {"splits": uq.Splits(folds=3)}, "folds"),
        (lambda: [Net(1, 0)], {"likelihood": "gaussian"}, "takes 2 for 1 target"),
        (lambda: [Net(1, 0)], {"likelihood": "gaussian(noise='constant')"}, "noise_sd="),
    ],
)
def test_networks_that_cannot_serve_are_refused(nets, options, message):
    options = {"y": np.arange(400) % 2, "likelihood": "categorical"} | options
    with pytest.raises(uq.InputError, match=message):
        uq.Model.from_networks(nets(), X, **options)


@pytest.mark.slow
def test_networks_may_label_each_token():
    ids, mask = RNG.integers(7, size=(200, 6)), RNG.random((200, 6)) < 0.8
    net = nnx.Embed(7, 3, rngs=nnx.Rngs(0))
    labels = (4 * np.array(net(ids)) + RNG.gumbel(size=(200, 6, 3))).argmax(axis=-1)
    model = uq.Model.from_networks(net, ids, labels, mask=mask, likelihood="categorical")
    probs = special.softmax(net(ids), axis=-1)
    np.testing.assert_allclose(model.predict(ids).uncalibrated().probs, probs, atol=1e-5)
    assert model.temperature.item() == pytest.approx(1 / 4, rel=0.2)
