import re
import warnings

import numpy as np
import pytest

import uqflax as uq
from tests import small
from uqflax.cli.main import main
from uqflax.studies import candidates_within

X, Y = small.curve()
NEW_X, NEW_Y = small.curve(500, seed=1)
FAR = np.array([[20.0, 0], [-20, 0], [-9999, 0]])


def rmse(model):
    return np.sqrt(np.mean((model.predict(NEW_X).mean - NEW_Y) ** 2))


@pytest.fixture(scope="module")
def clean():
    return small.fit(X, Y)


@pytest.fixture(scope="module")
def tamed():
    """Too many rows have an outlier to leave them out."""
    x = X.copy()
    x[np.arange(12), np.arange(12) % 2] = [-9999, 1e30, 99999] * 4
    with pytest.warns(uq.UqflaxWarning, match="Input outlier.* Each is clipped"):
        return small.fit(x, Y)


@pytest.mark.parametrize("value", [-9999, 12, 1e30])
def test_outlying_inputs_cost_nothing_and_are_named_wherever_they_fell(clean, value):
    x, rows = X.copy(), [part[0] for part in clean.rows]  # The first also stops a member early.
    x[rows, [0, 1, 0]] = value, value, -value
    with pytest.warns(uq.UqflaxWarning, match=r"Input outlier.* Left out 3 row\(s\)"):
        model = small.fit(x, Y)
    assert f"'x0' is {value:g} in row {rows[0] + 1}" in model.notes[0]
    assert sorted(map(int, re.findall(r"in row (\d+)", model.notes[0]))) == sorted(np.add(rows, 1))
    assert rmse(model) < 1.1 * rmse(clean) and model.metrics["rmse"] < 1.15 * clean.metrics["rmse"]
    assert model.predict(NEW_X).std.mean() < 1.15 * clean.predict(NEW_X).std.mean()
    assert model.extrapolating(FAR).all() and model.extrapolating(NEW_X).mean() < 0.05


def test_many_outliers_are_clipped_and_their_rows_kept(clean, tamed):
    assert sum(map(len, tamed.rows[:3])) == len(X) and tamed.notes[0].count(" in row ") == 12
    assert rmse(tamed) < 1.5 * rmse(clean)
    assert tamed.extrapolating(FAR).all() and tamed.extrapolating(NEW_X).mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("cells", [2, 8])
@pytest.mark.parametrize("stream", [False, True])
def test_cross_fitting_and_streaming_take_outliers_too(cells, stream):
    x, y = small.curve(110)
    x[np.arange(cells), np.arange(cells) % 2] = [-9999, 1e12] * (cells // 2)
    with pytest.warns(uq.UqflaxWarning, match="Input outlier"):
        model = small.fit(x, y, splits=uq.Splits(folds=5), hardware=uq.Hardware(stream=stream))
    assert rmse(model) < (1.3 if cells == 2 else 2) and model.extrapolating(FAR).all()


def test_every_use_of_the_scaler_agrees(tamed, tmp_path):
    rows = np.vstack([NEW_X[:3], FAR])
    mean = tamed.predict(rows).mean
    assert np.asarray(tamed.as_function()(rows).mean) == pytest.approx(mean, rel=1e-4)
    tamed.save(tmp_path / "run")
    loaded = uq.load(tmp_path / "run")
    assert loaded.predict(rows).mean.tolist() == mean.tolist()
    assert loaded.extrapolating(FAR).all()
    assert candidates_within(tamed, training_range=True).abs().max().max() < 1


def test_clean_columns_are_scaled_as_ever(clean, tamed):
    train = X[clean.rows.train]
    assert clean.predictor.x_scaler.limits is None and not clean.notes
    assert clean.predictor.x_scaler.scale == pytest.approx(train.std(axis=0), rel=1e-12)
    assert tamed.predictor.x_scaler.scale == pytest.approx(train.std(axis=0), rel=0.05)


def test_without_robust_scaling_a_outlier_sets_the_scale(clean):
    x = X.copy()
    x[clean.rows.train[50], 0] = -9999
    model = small.fit(x, Y, scaling=uq.Scaling(robust=False))
    assert model.predictor.x_scaler.scale[0] == pytest.approx(x[clean.rows.train, 0].std())
    assert not model.notes and not model.extrapolating(FAR[:1]).any()


@pytest.mark.parametrize("part", ["train", "calibration", "test"])
def test_an_outlying_target_is_named_by_its_line_and_kept(clean, part, tmp_path):
    frame, row = small.table(), getattr(clean.rows, part)[3]
    frame.loc[row, "energy"] = -9999
    frame.to_csv(tmp_path / "runs.csv", index=False)
    with pytest.warns(uq.UqflaxWarning) as warned:
        model = small.fit(tmp_path / "runs.csv", "energy")
    assert f"'energy' is -9999 in line {row + 2}." in str(warned[0].message)
    assert model.metrics["rows"] == clean.metrics["rows"]


def test_new_rows_are_all_scored_and_their_outliers_named(clean):
    x = NEW_X.copy()
    x[6, 1] = 99999
    with pytest.warns(uq.UqflaxWarning, match="'x1' is 99999 in row 7"):
        assert clean.evaluate(x, NEW_Y)["rows"] == len(x)


def test_a_gap_is_flagged_and_the_flag_is_saved(tmp_path):
    x = X.copy()
    x[:, 0] += 0.4 * np.sign(x[:, 0])
    small.fit(x, Y).save(tmp_path / "run")
    within = NEW_X * [0.4, 1]
    assert uq.load(tmp_path / "run").extrapolating(within).mean() > 0.85
    assert small.fit(x, Y, scaling=uq.Scaling(robust=False)).predictor.territory.gaps is None


@pytest.mark.parametrize("trained_on", ["images", "sequences"])
def test_another_scale_is_flagged_and_said(trained_on, tmp_path, capsys):
    rng = np.random.default_rng(0)
    pixels = (rng.random((220, 2, 2, 1)) * rng.uniform(40, 255, (220, 1, 1, 1))).astype(np.uint8)
    steps = pixels.reshape(-1, 4, 1).astype(float)
    x, other, message = {
        "images": (pixels, pixels / 255, r"to 0\.\d+, but .* from 0 to 2\d\d,"),
        "sequences": (steps / 255, steps, r"to \d+, but .* from 0 to 0\.9"),
    }[trained_on]
    model = small.fit(x[:200], Y)
    for wrong in other[200:], np.zeros_like(x[200:]):
        with pytest.warns(uq.UqflaxWarning, match="range from"):
            assert model.extrapolating(wrong).all()
    with pytest.warns(uq.UqflaxWarning, match=message):
        model.predict(other[200:])
    with pytest.warns(uq.UqflaxWarning, match=message):
        model.evaluate(other[200:], Y[:20])
    with warnings.catch_warnings(action="error"):
        assert model.extrapolating(x[200:]).mean() < 0.2
    model.save(tmp_path / "run")
    np.savez(tmp_path / "new.npz", x=other[200:])
    assert main(["predict", f"--workdir={tmp_path}/run", f"--data={tmp_path}/new.npz"]) == 0
    said = capsys.readouterr().err
    assert re.search(message, said) and "20 lie far" in said


def test_an_unstable_mean_points_to_the_median():
    rng = np.random.default_rng(0)
    jumps = 8 * (X[:, 0] > 0.4) * (rng.random(len(X)) < 0.5)
    for log_y, is_unstable in (jumps, True), (X[:, 0], False):
        y = np.exp(log_y + rng.normal(0, 0.3, len(X)))
        advice = small.fit(X, y, scaling=uq.Scaling(log_targets="y")).verdict.advice
        assert any("Use the median" in sentence for sentence in advice) == is_unstable


def kept(x, y):
    return len(x) - len(small.config().rows_left_out(small.dataset(x, y)))


@pytest.mark.parametrize("shift", [25, 1e4])
def test_far_rows_stay_only_if_their_targets_stand_apart(shift):
    x, y = small.curve(4000)
    is_far = np.arange(4000) < 20
    x[is_far, 0] += shift
    assert kept(x, y) == kept(x, small.labels(y)) == 3980
    assert kept(x, np.where(is_far, "fault", "ok")) == kept(x, y + 15 * is_far) == 4000
    assert small.dataset(x, y + 100 * x[:, 0]).outliers is None  # Clipping would hide the trend.
    x[is_far, 0] = y[is_far] = -9999
    assert kept(x, y) == 3980


def test_strays_never_cost_a_class_much():
    x, labels = X.copy(), np.where(np.arange(len(X)) < 6, "rare", "usual")
    x[[0, 1, 100], [0, 1, 1]] = -9999, 9999, -9999
    assert kept(x, labels) == len(X) - 1


def test_a_far_class_is_learned():
    x, new, is_far = X.copy(), np.add(NEW_X, [1e3, 0]), np.arange(len(X)) % 25 == 0
    x[is_far, 0] += 1e3
    with pytest.warns(uq.UqflaxWarning, match="its row is used"):
        model = small.fit(x, np.where(is_far, "fault", "ok"))
    assert model.predict(new).probs[:, 0].mean() > 0.8 > 0.05 > model.predict(X).probs[:, 0].mean()


def test_a_repeated_sentinel_is_clipped_and_named_once(clean):
    x = X.copy()
    x[:15, 0] = -9999
    with pytest.warns(uq.UqflaxWarning, match=r"'x0' is -9999 in row 1 and 14 more\. Each is clip"):
        model = small.fit(x, Y)
    assert rmse(model) < 1.5 * rmse(clean) and model.extrapolating(FAR).all()


def test_zeros_beside_large_values_are_learned_and_not_flagged():
    def rows(x, y):
        is_off = np.arange(len(x)) % 5 == 0
        return np.where(is_off[:, None] & [True, False], 0, np.add(x, [100, 0])), np.where(
            is_off, 30, y
        )

    with pytest.warns(uq.UqflaxWarning, match="its row is used"):
        model = small.fit(*rows(X, Y))
    x, y = rows(NEW_X, NEW_Y)
    assert np.std(model.predict(x).mean - y) < 1.6 and model.extrapolating(x).mean() < 0.1
    assert model.extrapolating([[50.0, 0], [120, 0]]).all()
    x, y = small.curve(2000)
    x[:, 0] = np.where(np.arange(2000) < 8, 0, x[:, 0] + 1000)
    assert kept(x, y) == 2000
