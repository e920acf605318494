"""Exported files against `predict`, under onnxruntime."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from uqflax.model.candidates import PERIODIC, PIECEWISE, SMOOTH
from uqflax.to_onnx.operators import OPERATORS

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
X, Y = small.curve()
NEW = small.curve(50, seed=1)[0]
RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(small.ROWS, 6, 6, 2)) + Y[:, None, None, None] / 5
TOKENS = {"ids": RNG.integers(9, size=(small.ROWS, 5)), "mask": RNG.random((small.ROWS, 5)) < 0.9}
SHORT = uq.Training(steps=40, batch_size=32, learning_rate=0.02)
# An amount that is often 0, a count, and a positive number.
SUPPORTED = pd.DataFrame({"a": (Y - 48).clip(0), "n": RNG.poisson(Y / 9), "m": np.exp(Y / 9)})
HUGE = pd.DataFrame({"plain": 1e34 * Y, "logged": 1e33 * SUPPORTED.m, "tiny": 1e-34 * Y[::-1]})


class Exported:
    def __init__(self, model, folder, **options):
        model.export(path := folder / "model.onnx", **options)
        onnx.checker.check_model(path, full_check=True)
        self.session = onnxruntime.InferenceSession(path)
        described = self.session.get_modelmeta().custom_metadata_map
        self.metadata = {key: json.loads(value) for key, value in described.items()}

    def __call__(self, x):
        names = [output.name for output in self.session.get_outputs()]
        given = x if isinstance(x, dict) else {"x": x}
        return dict(zip(names, self.session.run(None, given), strict=True))


def assert_agrees(found, model, x, coverage=None):
    p = model.predict(x)
    bounds = {}
    if coverage:
        bounds = dict(zip(("lower", "upper"), model.interval(x, coverage), strict=True))
    assert bounds.keys() <= found.keys()
    for name, values in found.items():
        expected = bounds[name] if name in bounds else getattr(p, name)
        unit = 1 if model.schema.classes else p.std
        unit = unit[..., None] * unit[..., None, :] if name == "covariance" else unit
        assert values.shape == expected.shape
        assert np.abs((values - expected) / unit).max() < 1e-3, name


def fit(x=X, y=Y, **changes):
    return small.fit(x, y, **{"training": SHORT} | changes)


@pytest.fixture(scope="module")
def exported(model, tmp_path_factory):
    return Exported(model, tmp_path_factory.mktemp("export"), coverage=0.8)


def test_it_equals_predict_for_any_number_of_rows(model, exported):
    found = exported(NEW)
    assert set(found) == {"mean", "std", "epistemic_std", "aleatoric_std", "lower", "upper"}
    assert_agrees(found, model, NEW, 0.8)
    assert exported(NEW[:1])["std"] == pytest.approx(found["std"][:1], rel=1e-5)
    assert exported(NEW[:0])["std"].shape == (0,)


def test_a_row_that_predict_refuses_is_nan(exported):
    for values in exported(np.array([[0, np.nan], [np.inf, 0], [0, 0]])).values():
        assert np.isnan(values).tolist() == [True, True, False]


def test_the_file_describes_itself(model, exported):
    assert [feature["name"] for feature in exported.metadata["features"]] == ["x0", "x1"]
    assert exported.metadata["temperature"] == model.temperature.tolist()
    assert exported.metadata["verdict"]["status"] == model.verdict.status
    assert (exported.metadata["targets"], exported.metadata["coverage"]) == (["y"], 0.8)


def test_refusals_write_nothing(model, tmp_path, monkeypatch):
    (old := tmp_path / "old.onnx").write_text("kept")
    mapped = small.with_recalibration(model, cdf_map=np.full((1, 4), 0.25))
    for each, name, coverage, message in [
        (model, "old.onnx", None, "exists"),
        (model, "new.csv", None, r"End its name in \.onnx"),
        (model, "new.onnx", 0.999, "needs 999 calibration rows"),
        (model, "new.onnx", 90, "coverage"),
        (mapped, "new.onnx", None, "A CDF map"),
    ]:
        with pytest.raises(uq.InputError, match=message):
            each.export(tmp_path / name, coverage=coverage)
    monkeypatch.setitem(OPERATORS, "tanh", OPERATORS["sin"])
    with pytest.raises(uq.FitError, match="differs from that of predict"):
        model.export(old, overwrite=True)
    assert list(tmp_path.iterdir()) == [old] and old.read_text() == "kept"


def mixed_stack():
    """What the default stack may hold, whichever candidates a short fit would keep."""
    shared = {"members": 2, "likelihood": "mixture(components=4, objective='crps')"}
    candidates = {
        "smooth": shared | {"network": SMOOTH.replace(width=8), "whiten": True},
        "piecewise": shared | {"network": PIECEWISE.replace(width=8), "log_targets": "y"},
        "periodic": shared | {"network": PERIODIC.replace(width=8), "unskew": True},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("uqflax.model.stacking.LEAST_WEIGHT", 0)
        stack = uq.Stack(candidates=candidates)
        model = uq.fit(np.exp(4 * X), Y, method=stack, training=SHORT, splits=uq.Splits(folds=2))
    assert model.predictor.parts[2].x_scaler.bends is not None
    return model, np.exp(4 * NEW)


def huge():
    scaling = uq.Scaling(log_targets="logged")
    return fit(X * [1e34, 1e-30], HUGE, scaling=scaling), NEW * [1e34, 1e-30]


def supported(likelihood, columns, **scaling):
    support = [{"a": "a=0:", "n": "n=counts", "m": "m=0:9000"}[name] for name in columns]
    scaling = uq.Scaling(support=support, **scaling)
    return fit(X, SUPPORTED[list(columns)], likelihood=likelihood, scaling=scaling), NEW


def with_method(method, **changes):
    return lambda: (fit(method=method, **changes), NEW)


def of_images(network, method):
    return lambda: (fit(IMAGES, small.labels(Y), network=network, method=method), IMAGES[:9])


CASES = {
    "stack": mixed_stack,
    "huge": huge,
    "supports": lambda: supported("mixture", "anm", log_targets="m"),
    "student": lambda: supported("student_t", "a"),
    "correlated": lambda: (fit(X, SUPPORTED, likelihood="full_covariance"), NEW),
    "single": with_method("ensemble(members=1)", splits=uq.Splits(calibration_fraction=0)),
    "dropout": with_method("dropout(members=2, passes=5)"),
    "mcmc": with_method("mcmc(chains=2, draws=10, thin=1, warmup=30)"),
    "laplace": with_method("laplace(curvature='diagonal')"),
    "swag": with_method("swag"),
    "variational": with_method("variational"),
    "sngp": with_method("sngp"),
    "cnn": of_images("cnn(channels=4, dense_units=16)", "dropout(passes=3)"),
    "resnet": of_images("resnet(layers=10, widen=1)", "ensemble(members=2)"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_built_in_models(name, tmp_path):
    model, x = CASES[name]()
    coverage = 0.8 if model.calibration_rows and not model.schema.classes else None
    assert_agrees(Exported(model, tmp_path, coverage=coverage)(x), model, x, coverage)


@pytest.mark.slow
def test_classes_categories_and_gaps(tmp_path):
    frame = small.table().assign(alloy=["tin", "brass"] * 100)
    frame.loc[::7, "radius"] = np.nan
    model = small.fit(frame, small.labels(frame.pop("energy")))
    exported = Exported(model, tmp_path)
    assert exported.metadata["classes"] == list(model.schema.classes)
    index = frame.alloy.map(exported.metadata["features"][2]["categories"].index)
    assert_agrees(exported(frame.assign(alloy=index).to_numpy(float)), model, frame)
    assert np.isnan(exported(np.array([[0.0, 0, 2]]))["probs"]).all()
    with pytest.raises(uq.InputError, match="Classes have no intervals"):
        model.export(tmp_path / "sets.onnx", coverage=0.9)


@pytest.mark.slow
def test_many_targets_have_no_covariance(tmp_path):
    model = fit(X, Y[:, None] + RNG.normal(size=(len(Y), 40)))
    found = Exported(model, tmp_path)(NEW)
    assert "covariance" not in found
    assert_agrees(found, model, NEW)


class Tagger(nnx.Module):
    def __init__(self, last=jnp.tanh):
        rngs, self.last = nnx.Rngs(0), last
        self.embed, self.norm = nnx.Embed(9, 4, rngs=rngs), nnx.LayerNorm(4, rngs=rngs)
        self.attend = nnx.MultiHeadAttention(2, 4, decode=False, rngs=rngs)
        self.head = nnx.Linear(4, 2, rngs=rngs)

    def __call__(self, x):
        attended = self.attend(self.embed(x["ids"]), mask=x["mask"][:, None, None])
        return self.head(self.last(self.norm(attended)))


@pytest.mark.slow
def test_a_network_of_your_own(tmp_path):
    y = RNG.normal(size=TOKENS["ids"].shape)
    model = uq.Model.from_networks(Tagger(), TOKENS, y, likelihood="gaussian")
    given = {"x.ids": np.int32(TOKENS["ids"]), "x.mask": TOKENS["mask"]}
    assert_agrees(Exported(model, tmp_path, coverage=0.8)(given), model, TOKENS, 0.8)
    odd = uq.Model.from_networks(Tagger(jax.lax.bessel_i0e), TOKENS, y, likelihood="gaussian")
    with pytest.raises(uq.InputError, match="'bessel_i0e'"):
        odd.export(tmp_path / "odd.onnx")
