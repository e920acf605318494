"""Shifted and unfamiliar sets: reading them, and scoring them in and after a fit."""

import json

import jax
import numpy as np
import pytest
from flax import nnx
from scipy import ndimage, stats
from sklearn import metrics

import uqflax as uq
from tests import small
from tests.model import test_positions as positions
from tests.model.test_released_runs_2 import calls, released  # noqa: F401
from uqflax.cli.main import main
from uqflax.data.dataset import Dataset
from uqflax.data.sources import Source
from uqflax.model import named_sets
from uqflax.model.config import Config
from uqflax.model.named_sets import read_sets
from uqflax.model.predictor import Predictor
from uqflax.model.shifts import Shifted
from uqflax.predictive import distribution

IMAGES = np.random.default_rng(0).integers(0, 256, (8, 12, 16, 2), np.uint8)
PICTURES = Dataset.read(IMAGES, np.array(list("abababab")))
X, Y = small.curve()
SETS = {"shifted": {"wide_2": small.curve(20, seed=1)}, "ood": {"far": X[:20] + 1}}
slow = pytest.mark.slow


class Headed(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        self.trunk, self.head = nnx.Linear(2, 16, rngs=rngs), nnx.Linear(16, outputs, rngs=rngs)

    def __call__(self, x):
        return self.head(nnx.tanh(self.trunk(x)))


class Hears(uq.Listener):
    def __init__(self):
        self.heard = []

    def scores(self, block, scores):
        self.heard.append((block.step, scores))


def test_names_and_severities(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("fog_3", "copy"):
        np.savez(name, x=IMAGES, y=list("abababab"))
    np.savez("digits", x=IMAGES[:3], y=[7, 8, 9])
    sets = read_sets(PICTURES.schema, "noisy=copy.npz, fog_3.npz,soft=blur:2,rotate", "digits.npz")
    assert [(each.name, each.kind, each.shift, each.severity) for each in sets] == [
        ("noisy", "shifted", None, None),
        ("fog_3", "shifted", "fog", 3),
        ("soft", "shifted", "blur", 2),
        *((f"rotate_{k}", "shifted", "rotate", k) for k in range(1, 6)),
        ("digits", "ood", None, None),
    ]
    assert sets[0].digest == sets[1].digest
    assert len({each.digest for each in sets}) == len(sets) - 1


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"shifted": "blur:6"}, "'blur_6': A severity is 1 to 5"),
        ({"shifted": "blur,blur:2"}, "Two sets are called 'blur_2'"),
        ({"shifted": "test=blur:2"}, "called 'test'"),
        ({"ood": "noise"}, "among the shifted"),
        ({"ood": "lost=nowhere.npz"}, "ood set 'lost'"),
        ({"ood": {"small": IMAGES[:, :4]}}, "'small': x has shape"),
        ({"shifted": {"bare": IMAGES}}, "'bare': Give the targets"),
        ({"shifted": {"new": (IMAGES, list("abababaz"))}}, "'new'.*'z'"),
        ({"shifted": (IMAGES, list("abababab"))}, "a dict of sets by name"),
        ({"ood": IMAGES}, "a dict of sets by name"),
    ],
)
def test_a_bad_set_is_refused_by_name(given, message):
    with pytest.raises(uq.InputError, match=message):
        read_sets(PICTURES.schema, **given)


def test_a_set_with_other_groups_is_another_set():
    config = Config(splits=uq.Splits(groups="g"))
    schema = config.read(small.table().assign(g=range(200)), "energy").schema
    sets = {str(size): small.table(20, 1).assign(g=np.arange(20) // size) for size in (1, 5)}
    first, second = read_sets(schema, sets, configs=[config])
    assert first.digest != second.digest


def test_what_cannot_be_scored_is_refused_before_training(monkeypatch):
    monkeypatch.setattr("uqflax.model.fit.train", None)
    with pytest.raises(uq.InputError, match="takes images"):
        small.fit(X, Y, shifted="rotate")
    with pytest.raises(uq.InputError, match="'far' needs test rows"):
        small.fit(X, Y, splits=uq.Splits(), **SETS)
    with pytest.raises(uq.InputError, match="'low': The log target"):
        small.fit(X, Y, scaling=uq.Scaling(log_targets="y"), shifted={"low": (X, -Y)})


@slow
def test_the_corrupted_sets_of_tfds(monkeypatch):
    opened = []
    monkeypatch.setattr(Source, "open", lambda s, *_: opened.append(s.data) or (IMAGES, ["a"] * 8))
    sets = {each.name: each for each in read_sets(PICTURES.schema, "tfds:cifar10_corrupted")}
    assert len(sets) == 95 and "tfds:cifar10_corrupted/frosted_glass_blur_5:test" in opened
    assert (sets["shot_noise_2"].shift, sets["shot_noise_2"].severity) == ("shot_noise", 2)
    (own,) = read_sets(PICTURES.schema, "mist=tfds:imagenet2012_corrupted/fog_3")
    assert (own.shift, own.severity) == ("fog", 3) and opened[-1].endswith("fog_3:validation")


@slow
def test_a_prepared_corrupted_set_numbers_the_classes_that_the_fit_names(tmp_path, monkeypatch):
    from tests.data import test_tfds as toy

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    source = Source(
        data="tfds:toy", data_dir=str(toy.prepare(tmp_path, list(toy.pngs(toy.IMAGES))))
    )
    data = Dataset.read(*source.open(uq.Reading()))
    monkeypatch.setattr(toy, "NAMES", np.array(list("012")))
    folder = tmp_path / "cifar10_corrupted/fog_3"
    folder.parent.mkdir()
    (toy.prepare(tmp_path / "other", list(toy.pngs(toy.IMAGES))) / "toy").rename(folder)
    info = folder / "1.0.0/dataset_info.json"
    names = {"name": "cifar10_corrupted", "configName": "fog_3"}
    info.write_text(json.dumps(json.loads(info.read_text()) | names))
    for shard in folder.glob("*/toy-*"):
        shard.rename(shard.with_name(shard.name.replace("toy", "cifar10_corrupted")))
    (fog,) = read_sets(data.schema, "tfds:cifar10_corrupted/fog_3", source=source)
    np.testing.assert_array_equal(fog.read().y[:, 0], toy.CODES[::-1])
    with pytest.raises(uq.InputError, match=r"'brightness_1': .*not been prepared"):
        read_sets(data.schema, "tfds:cifar10_corrupted", source=source)


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_shifts_match_scipy(dtype):
    data, rows = Dataset.read(IMAGES.astype(dtype), np.arange(8.0)), np.arange(8)
    how = {"axes": (1, 2), "reshape": False, "order": 1, "mode": "grid-constant"}
    rotated = ndimage.rotate(IMAGES.astype(float), 30, **how)
    sd = (0, 12 / 16, 12 / 16, 0)
    total, weight = (
        ndimage.gaussian_filter(a, sd, mode="constant", truncate=9)
        for a in (IMAGES.astype(float), np.ones(IMAGES.shape))
    )
    for shift, expected in ("rotate", rotated), ("blur", total / weight):
        found = Shifted.of(data, shift, 4).inputs_of(rows)
        assert found.dtype == dtype
        np.testing.assert_allclose(found, expected, atol=0.51 if dtype == np.uint8 else 0.01)


def test_noise_scales_with_the_range_and_belongs_to_its_row():
    x = np.zeros(IMAGES.shape, np.float32)
    x[0, 0, :2] = [[-5], [5]]
    noisy = Shifted.of(Dataset.read(x, np.arange(8.0)), "noise", 2)
    whole = noisy.inputs_of(np.arange(8))
    assert whole[1:].std() == pytest.approx(1, abs=0.05)
    np.testing.assert_array_equal(noisy.inputs_of(np.array([5, 2])), whole[[5, 2]])


def test_sets_are_scored_and_change_nothing_else(model, tmp_path):
    log = Hears()
    scored = small.fit(X, Y, **SETS, score_every=100, log=log, workdir=tmp_path)
    jax.tree.map(
        np.testing.assert_array_equal, *(m.predictor.draws.arrays for m in (model, scored))
    )
    found = dict(scored.metrics)
    sets = found.pop("sets")
    assert found == model.metrics and scored.provenance == model.provenance

    for name, expected in ("test", found), ("wide_2", model.evaluate(*small.curve(20, seed=1))):
        for key in ("nll", "nll_se", "rmse", "rmse_se", "crps", "coverage", "width"):
            assert sets[name][key] == pytest.approx(expected[key])
    test, far = X[model.rows.test], SETS["ood"]["far"]
    sds = np.concatenate([model.predict(x).uncalibrated().epistemic_std for x in (test, far)])
    assert sets["far"]["auroc"] == pytest.approx(metrics.roc_auc_score(np.arange(40) >= 20, sds))
    assert sets["far"]["flagged"] == model.extrapolating(far).mean()
    raw = model.predict(test).uncalibrated().log_prob(Y[model.rows.test])
    assert sets["test"]["raw_nll"] == pytest.approx(-raw.mean())

    lines = map(json.loads, (tmp_path / "log.jsonl").read_text().splitlines())
    assert [(line["step"], line["scores"]) for line in lines if "scores" in line] == log.heard
    assert [step for step, _ in log.heard] == [100, 200]
    assert uq.load(tmp_path).metrics == scored.metrics


@slow
def test_a_finished_fit_gains_a_set_without_training(tmp_path, monkeypatch):
    whole = small.fit(X, Y, **SETS)
    small.fit(X, Y, shifted=SETS["shifted"], workdir=tmp_path)
    log = (tmp_path / "log.jsonl").read_text()
    monkeypatch.setattr("uqflax.model.fit.train", None)
    small.fit(X, Y, ood=SETS["ood"], workdir=tmp_path)
    assert uq.load(tmp_path).metrics == whole.metrics
    assert (tmp_path / "log.jsonl").read_text() == log
    moved = small.fit(X, Y, ood={"far": X[:20] + 9}, workdir=tmp_path)
    assert moved.metrics["sets"]["far"]["flagged"] == 1
    monkeypatch.setattr("uqflax.model.fit.evaluate", None)
    assert small.fit(X, Y, shifted=SETS["shifted"], workdir=tmp_path).metrics == moved.metrics


@slow
@pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
@pytest.mark.parametrize("name", ["outliers_and_groups", "rare_class", "own_network_on_bytes"])
def test_a_run_of_format_2_gains_a_set(released, name):  # noqa: F811
    expected, call = released(name)[name], calls.FINISHED[name]
    if name == "own_network_on_bytes":
        with pytest.raises(uq.InputError, match="read its data otherwise"):
            call.fit(workdir=name, shifted={"new": call.new()})
        return
    call.fit(workdir=name, shifted={"new": call.new()})
    found = call.fit(workdir=name).metrics
    assert found["nll"] == pytest.approx(expected["metrics"]["nll"], rel=1e-3)
    assert found["sets"]["new"]["nll"] == pytest.approx(expected["scores"]["nll"], rel=1e-3)


@slow
def test_a_set_that_fails_does_not_cost_the_model(model, tmp_path, monkeypatch):
    def fail(*_):
        raise uq.FitError("Not finite.")

    monkeypatch.setattr(named_sets.NamedSet, "doubts", fail)
    with pytest.raises(uq.FitError, match="'wide_2': Not finite"):
        small.fit(X, Y, **SETS, workdir=tmp_path)
    assert uq.load(tmp_path).metrics == model.metrics


@pytest.mark.parametrize("held", [1 << 26, pytest.param(30, marks=slow)])
def test_the_network_sees_each_row_once(model, monkeypatch, held):
    rows, run = [], Predictor._run
    monkeypatch.setattr(distribution, "HELD_VALUES", held)
    monkeypatch.setattr(Predictor, "_run", lambda *a: rows.append(len(a[3])) or run(*a))
    found = small.fit(X, Y, **SETS)
    assert sum(rows) == 40 + 3 * 20
    assert found.metrics["nll"] == pytest.approx(model.metrics["nll"])


@slow
def test_scores_during_training_are_those_of_the_members_even_if_some_have_stopped():
    log, training = Hears(), small.SETTINGS["training"].replace(steps=2000, patience=3)
    model = small.fit(X, Y, training=training, score_every=20, log=log)
    history, test = model.history, model.rows.test
    last = history.groupby("member").step.max()
    assert last.nunique() > 1 and log.heard[-1][0] == last.max()

    class Keeps(uq.Listener):
        def networks(self, block, networks):
            self.last = dict(zip(map(int, block.names), networks, strict=True))

    small.fit(X, Y, training=training, log=(kept := Keeps()))
    networks, predictor = (dict(enumerate(model.networks())) | kept.last).values(), model.predictor
    means = [each(predictor.x_scaler.to_float32(X[test]))[:, :1] for each in networks]
    errors = predictor.y_scaler.undo(np.mean(means, axis=0))[:, 0] - Y[test]
    assert log.heard[-1][1]["test/rmse"] == pytest.approx(stats.pmean(abs(errors), 2), rel=1e-4)


@slow
@pytest.mark.parametrize(
    "method", [uq.Dropout(passes=3), uq.SNGP(random_features=16), uq.Variational(draws=4)]
)
def test_other_methods_on_soft_labels(method):
    soft, log = 0.1 + 0.7 * np.eye(3)[np.digitize(Y, [46, 54])], Hears()
    sets = {"shifted": {"same": (X[:20] + 0.01, soft[:20])}, "ood": SETS["ood"]}
    model = small.fit(
        X, soft, task="classification", method=method, score_every=200, log=log, **sets
    )
    found = model.metrics["sets"]
    assert found["test"]["nll"] == pytest.approx(model.metrics["nll"])
    assert found["test"]["member_nll"] >= found["test"]["raw_nll"]
    sides = (model.predict(x).mutual_information for x in (X[model.rows.test], X[:20] + 1))
    assert found["far"]["information_auroc"] == pytest.approx(uq.scores.ood_scores(*sides)["auroc"])
    assert log.heard[0][1].keys() >= {"test/ece", "same/accuracy", "far/auroc"}


@slow
def test_members_that_train_on_a_frozen_trunks_features_are_scored_on_inputs():
    training = small.SETTINGS["training"].replace(trainable=["head.*"], validation_fraction=0)
    model = small.fit(
        X, Y, network=Headed, training=training, score_every=200, log=(log := Hears()), **SETS
    )
    ((_, heard),) = log.heard
    for name in ("test", "wide_2"):
        assert heard[f"{name}/nll"] == pytest.approx(model.metrics["sets"][name]["raw_nll"], 1e-4)


@slow
def test_positions_with_a_mask():
    (x, y), new, (odd, _) = (positions.sentences(n, seed) for seed, n in enumerate([300, 40, 30]))
    sets = {"shifted": {"new": new}, "ood": {"odd": odd}, "score_every": 200, "log": Hears()}
    model = small.fit(x, y, network=positions.Lookup, **sets)
    found, expected = model.metrics["sets"], model.evaluate(*new)
    assert [found["new"][key] for key in ("rows", "nll", "nll_se")] == pytest.approx(
        [40, expected["nll"], expected["nll_se"]]
    )
    test = jax.tree.map(lambda a: a[model.rows.test], x)
    sides = [model.predict(each).entropy[each["mask"]] for each in (test, odd)]
    assert found["odd"]["auroc"] == pytest.approx(uq.scores.ood_scores(*sides)["auroc"], abs=0.01)


@slow
def test_the_commands_with_two_targets(tmp_path, monkeypatch, capsys, real_report):
    monkeypatch.chdir(tmp_path)
    for name, seed in ("runs", 0), ("new", 1), ("hot_2", 2):
        small.table(seed=seed).eval("twice = 2 * energy + radius").to_csv(
            f"{name}.csv", index=False
        )
    (small.table(30)[["mass", "radius"]] + 2).to_csv("far.csv", index=False)
    fit = ["fit", "--data=runs.csv", "--target=energy,twice", "--workdir=out"]
    assert main([*fit, *small.FLAGS[:-2], "--shifted=hot_2.csv"]) == 0  # cross-fitted
    assert "twice: Shifted data" in capsys.readouterr().out
    assert "hot_2" in (tmp_path / "out/report.html").read_text()
    assert main(["evaluate", "--workdir=out", "--data=new.csv", "--ood=far.csv", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sets"]["far"]["auroc"] > 0.9
