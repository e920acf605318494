import dataclasses
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx

import uqflax as uq
from tests import small
from uqflax.cli.sensitivity import summary
from uqflax.errors import FitError, InputError
from uqflax.model import responses
from uqflax.model.kept_rows import correlation_note, kept_rows
from uqflax.studies import sensitivity

close = np.testing.assert_allclose
SQUARE = {"x0": (-1, 1), "x1": (-1, 1)}
SHARE = (100 / 3 + 16 / 45) / (100 / 3 + 16 / 45 + 3)  # of x0 in `small.curve`


def totals(found, target=None):
    rows = found.indices if target is None else found.indices.query("target == @target")
    return dict(zip(rows["input"], rows["total"], strict=True))


def test_errors_cover_the_true_indices(model):
    for found in sensitivity(model, samples=512), sensitivity(model, SQUARE, samples=512):
        table = found.indices
        assert list(table) == ["target", "input", "first", "first_se", "total", "total_se"]
        for kind in "first", "total":
            assert (abs(table[kind] - [SHARE, 1 - SHARE]) < 3 * table[f"{kind}_se"]).all()
        assert table.total_se.max() < 0.03 and not found.notes


def test_bounds_fix_inputs_and_say_when_they_extrapolate(model):
    with pytest.warns(uq.UqflaxWarning, match="100% of the points lie far"):
        found = sensitivity(model, {"x0": 9.0}, samples=512)
    close(found.indices.total, [0, 1], atol=0.03)
    assert "'x0' uniform within bounds, and each other as in the training rows" in found.over
    with pytest.warns(uq.UqflaxWarning, match="Constant or not finite here"):
        found = sensitivity(model, {"x0": 0.0, "x1": 0.0}, samples=512)
    assert found.indices.total.isna().all()


def test_a_response_is_the_mean_prediction_and_follows_the_truth(model):
    curve = sensitivity(model, {"x1": 0.5}, samples=512).response("y", "x0")
    p = model.predict(np.column_stack([curve.values, np.full(len(curve.values), 0.5)]))
    close([curve.mean, curve.std], [p.mean, p.epistemic_std], atol=1e-4)
    close(curve.mean, 51.5 + 10 * curve.values + 2 * curve.values**2, atol=1)


@pytest.mark.usefixtures("model", "real_report")
def test_a_fit_traces_its_main_inputs_with_no_new_program_and_a_study_does_not(compilations):
    assert [each.input for each in small.fit(*small.curve()).evaluation.responses] == ["x0", "x1"]
    assert not compilations
    data, config = small.dataset(*small.curve()), small.config()
    (fitted,) = small.fit_each(data, [(config, config.split(data))])
    assert not fitted.evaluation.responses


def test_a_curve_that_is_not_finite_costs_no_fit(model, monkeypatch):
    def fail(p):
        raise FitError("not finite")

    monkeypatch.setattr(responses, "mean_and_sd", fail)
    found = responses.main_responses(model.predictor, model.calibration, model.rows)
    assert not found["responses"] and "not finite" in found["response_notes"][0]


def test_kept_rows_are_the_training_rows_even_after_recalibration(model):
    x, y = small.curve(300, seed=1)
    moved = model.calibration.folds[0]._replace(x=x + 5, y=y, hashes=np.arange(300, dtype="u8"))
    kept = kept_rows(model.predictor, model.calibration._replace(folds=(moved,)))
    close(np.sort(kept, axis=0), np.sort(small.curve()[0][model.rows.train], axis=0), atol=1e-6)


def test_correlation_is_named_and_independence_is_not():
    rng = np.random.default_rng(0)

    def note(frame):
        data = small.dataset(frame, np.arange(len(frame)) / 7)
        codes = data.schema.contract(data.x)
        close(data.schema.expand(codes), data.x)
        return correlation_note(data.schema, codes)

    frame = pd.DataFrame(rng.normal(size=(300, 8)), columns=list("abcdefgh"))
    frame["metal"] = rng.choice(["iron", "tin", "lead", None], 300)
    frame["h"] = frame.h.mask(frame.index < 30)
    assert note(frame) == note(frame[:40]) == ""
    paired = note(frame.assign(b=np.exp(frame.a + frame.b)))
    assert [name for name in frame if repr(name) in paired] == ["a", "b"]
    assert "'metal'" in note(frame.assign(c=frame.c + 3 * (frame.metal == "lead")))
    assert "and 6 more" in note(pd.DataFrame(rng.dirichlet([9] * 12, 300)))  # They add up to 1.


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": {"x9": 1}}, "no column 'x9'"),
        ({"bounds": {"x0": (2, 1)}}, "a low and then a high one"),
        ({"targets": "z"}, "no column 'z'"),
        ({"samples": 3}, "samples must be at least 128"),
    ],
)
def test_bad_options(model, options, message):
    with pytest.raises(InputError, match=message):
        sensitivity(model, **options)


def test_images_are_refused(model):
    schema = model.schema.replace(features=(), shape=(8, 8, 1))
    with pytest.raises(InputError, match="needs a table"):
        sensitivity(dataclasses.replace(model, predictor=model.predictor.replace(schema=schema)))


@pytest.mark.slow
@pytest.mark.usefixtures("real_report")
def test_categories_and_missing_values():
    rng = np.random.default_rng(0)
    metal = rng.choice(["$iron$", "<tin>"], 1000, p=[0.8, 0.2])
    mass, is_gap = rng.uniform(-1, 1, 1000), rng.random(1000) < 0.25
    y = 2.0 * (metal == "<tin>") + np.where(is_gap, 2, mass) + rng.normal(0, 0.1, 1000)
    frame = pd.DataFrame({"metal": metal, "mass": np.where(is_gap, np.nan, mass)})
    model = small.fit(frame, y)
    found = sensitivity(model)
    close(list(totals(found).values()), np.array([0.64, 1]) / 1.64, atol=0.05)
    close(totals(sensitivity(model, training_range=True))["metal"], 0.75, atol=0.03)
    curve = found.response("y", "metal")
    assert list(curve.values) == ["$iron$", "<tin>"]
    close(np.diff(curve.mean), 2, atol=0.1)
    assert all("y along its main inputs" in each.report_html() for each in (found, model))


@pytest.mark.slow
def test_classes_have_the_indices_of_their_probabilities():
    x, y = small.curve()
    model = small.fit(x, small.labels(y))
    found = sensitivity(model, {"x1": 0.0})
    assert list(found.indices.target.unique()) == ["y=high", "y=low", "y=middle"]
    curve = found.response("y=low", "x0")
    close(curve.mean, model.predict(np.outer(curve.values, [1, 0])).probs[:, 1], atol=1e-5)
    assert totals(sensitivity(model), "y=high")["x0"] > 0.7


@pytest.mark.slow
def test_a_log_target_keeps_its_units_unless_asked():
    x, _ = small.curve(1000)
    y = np.exp(x @ [2, 1] + np.random.default_rng(1).normal(0, 0.02, 1000))
    model = small.fit(x, y, scaling=uq.Scaling(log_targets=("y",)))
    ratios = np.array([2, 1]) / np.tanh([2, 1])  # of each factor's mean square to its squared mean
    close(
        sensitivity(model, SQUARE).indices["first"], (ratios - 1) / (ratios.prod() - 1), atol=0.02
    )
    close(sensitivity(model, SQUARE, log=True).indices["first"], [0.8, 0.2], atol=0.02)
    curve = sensitivity(model, SQUARE, samples=512).response("y", "x0")
    close(np.log(curve.mean), 2 * curve.values, atol=0.1)  # It is geometric.
    with pytest.raises(InputError, match="no logarithm"):
        sensitivity(small.fit(x, x[:, 0] + y / 9), log=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
def test_a_long_chain_is_thinned():
    model = small.fit(*small.curve(), method=uq.MCMC(chains=2, draws=500, warmup=100, thin=1))
    table = sensitivity(model, SQUARE).indices
    assert (abs(table.total - [SHARE, 1 - SHARE]) < 3 * table.total_se).all()


@pytest.mark.slow
def test_one_network_from_elsewhere():
    network, (x, _) = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), small.curve()
    network.kernel[...] = np.array([[1.0, 0], [2, 0]], np.float32)
    y = x @ [1, 2] + np.random.default_rng(1).normal(0, 0.7, len(x))
    model = uq.Model.from_networks(network, x, y, likelihood="gaussian")
    with pytest.warns(uq.UqflaxWarning, match="With one member"):
        close(sensitivity(model, SQUARE).indices.total, [0.2, 0.8], atol=0.003)


@pytest.mark.slow
def test_ten_thousand_targets_take_little_memory_and_one_screen(model):
    predictor = model.predictor
    schema = model.schema.replace(targets=tuple(f"D{t}" for t in range(10_000)), is_flat=False)
    recipe = model.config.recipe(schema).replace(likelihood=predictor.recipe.likelihood)
    arrays = predictor.draws.arrays
    params = {k: a.repeat(10_000, 1) if "head" in k else a for k, a in arrays["params"].items()}
    arrays = arrays | {"params": params}
    draws = dataclasses.replace(predictor.draws, arrays=arrays)
    y_scaler = jax.tree.map(lambda array: np.repeat(array, 10_000), predictor.y_scaler)
    predictor = predictor.replace(schema=schema, recipe=recipe, draws=draws, y_scaler=y_scaler)
    wide = small.with_recalibration(
        dataclasses.replace(model, predictor=predictor), temperature=1.0
    )
    tracemalloc.start()
    found = sensitivity(wide, SQUARE)
    curves = responses.main_responses(predictor, wide.calibration, wide.rows)["responses"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    close(found.indices.total, [SHARE, 1 - SHARE] * 10_000, atol=0.03)
    assert peak < 1e9 and len(curves) == 6 and len(summary(found).splitlines()) < 24
