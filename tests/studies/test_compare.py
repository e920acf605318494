import numpy as np
import pytest

import uqflax as uq
from tests import small
from uqflax.studies import compare, kfold
from uqflax.studies.kfold import fits_within
from uqflax.studies.paired import Repeats

pytestmark = pytest.mark.filterwarnings("ignore::uqflax.errors.UqflaxWarning")
X, Y = small.curve()
GOOD, SLOW, WILD = (
    small.config(learning_rate=rate).replace(splits=uq.Splits()) for rate in (0.02, 1e-4, 1e30)
)
OPTIONS = {"network": GOOD.network, "training": GOOD.training}
THIRDS = list(np.arange(198).reshape(3, 66))


def scores(method=GOOD, y=Y, x=X, **more):
    return compare(x, y, methods={"it": method}, **more)


@pytest.fixture(scope="module")
def result():
    return compare(X, Y, methods={"slow": SLOW, "wild": WILD, "good": GOOD, "twin": GOOD}, folds=3)


def test_methods_are_ranked_and_one_that_fails_ends_nothing(result):
    table = result.table.set_index("method")
    assert list(table.index) == ["good", "twin", "slow", "wild"]
    assert list(table.standing[:3]) == ["best", "cannot be told from noise", "worse"]
    assert "diverged" in table.failure["wild"] and np.isnan(table.nll["wild"])
    gap = result.elpds["good"].pointwise - result.elpds["slow"].pointwise
    assert table.gap["slow"] == pytest.approx(gap.mean())
    assert table.gap_se["slow"] == pytest.approx(gap.std(ddof=1) / 200**0.5)


def test_scores_are_those_of_kfold_and_of_the_plain_formulas(result):
    folds = kfold(X, Y, folds=3, method=GOOD.method, **OPTIONS)
    np.testing.assert_allclose(result.elpds["good"].pointwise, folds.pointwise, rtol=1e-4)
    e, row = result.scored["good"].evidence, result.table.iloc[0]
    columns = (a[:, 0] for a in (e.y, e.mean, e.std, e.log_prob, e.crps, e.pit))
    plain = uq.scores.of_numbers(*columns)
    plain |= uq.scores.interval_scores(e.lower[0.9][:, 0], e.upper[0.9][:, 0], Y)
    for name in ("nll", "rmse", "crps", "calibration_error", "coverage", "width"):
        assert [row[name], row[f"{name}_se"]] == pytest.approx([plain[name], plain[f"{name}_se"]])


def test_a_task_in_a_batch_matches_it_alone(result):
    data = small.dataset(X, Y)
    (alone,) = small.fit_each(data, [fits_within(GOOD, data, result.splits)[2]])
    together = result.scored["good"].models[2]
    np.testing.assert_allclose(alone.predict(X).mean, together.predict(X).mean, rtol=1e-4)
    np.testing.assert_allclose(alone.predict(X).std, together.predict(X).std, rtol=1e-3)


def test_no_scaling_stopping_or_calibration_sees_its_own_test_rows(result):
    tests = [split.test for split in result.splits]
    x, y = X.copy(), Y.copy()
    x[tests[0]], y[tests[0]] = 3 * X[tests[0]] + 1, Y[tests[0]] + 20
    before = result.scored["good"].models
    after = scores(x=x, y=y, test_rows=tests).scored["it"].models
    np.testing.assert_array_equal(before[0].predictor.x_scaler[:2], after[0].predictor.x_scaler[:2])
    np.testing.assert_allclose(
        before[0].history.astype(float), after[0].history.astype(float), 1e-3
    )
    np.testing.assert_allclose(before[0].interval(X), after[0].interval(X), rtol=1e-4)
    assert not np.allclose(before[1].interval(X), after[1].interval(X), rtol=1e-2)


def test_seeds_and_overlapping_splits_add_no_data():
    once, over = scores(test_rows=THIRDS), scores(test_rows=THIRDS[:1], seeds=3)
    again = scores(test_rows=THIRDS[:1] * 3)
    assert once.scored["it"].verdict.rows == 198
    for repeated in (over, again):
        assert repeated.scored["it"].verdict.rows == len(repeated.elpds["it"].pointwise) == 66
        by_row = repeated.scored["it"].evidence.crps.reshape(66, 3)
        variance = by_row.mean(axis=1).var(ddof=1) / 66
        variance += by_row.mean(axis=0).var(ddof=1) / 3 if repeated is over else 0
        assert np.ptp(by_row, axis=1).all()
        assert repeated.table.crps_se[0] == pytest.approx(variance**0.5)


def test_the_error_is_right_where_rows_recur_unequally():
    rng = np.random.default_rng(0)
    point = np.repeat(np.arange(100), rng.integers(1, 6, 100))
    repeats = Repeats(point, np.zeros_like(point))
    draws = 5 + rng.normal(size=(2000, 100))[:, point] + rng.normal(size=(2000, len(point))) / 2
    errors = [repeats.estimate("it", terms)["it_se"] for terms in draws]
    assert np.mean(errors) == pytest.approx(draws.mean(axis=1).std(), rel=0.05)


@pytest.mark.parametrize("luck", [0, 0.3])
def test_an_equal_method_is_seldom_called_worse_even_if_seeds_matter(luck):
    rng = np.random.default_rng(0)
    repeats = Repeats(np.repeat(np.arange(100), 3), np.tile(np.arange(3), 100))
    rows, seeds = rng.normal(size=(500, 100)), luck * rng.normal(size=(500, 3))
    gaps = rows[:, repeats.point] + seeds[:, repeats.seed]
    assert np.mean([gap.mean() > repeats.margin(gap, 2) for gap in gaps]) < 0.06
    assert np.mean([gap.mean() + 1.5 > repeats.margin(gap, 2) for gap in gaps]) > 0.9


def test_a_group_counts_as_one_point():
    found = scores(folds=3, groups=np.arange(200) // 5)
    totals = found.scored["it"].evidence.joint_log_prob.reshape(40, 5).sum(axis=1)
    np.testing.assert_allclose(found.elpds["it"].pointwise, totals)
    assert found.scored["it"].verdict.rows == 40


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"test_rows": [[0, 200]]}, "indices from 0 to 199"),
        ({"test_rows": [[-1, 3]]}, "indices from 0 to 199"),
        ({"test_rows": [Y > 50]}, "indices from 0 to 199"),
        ({"test_rows": "absent.npz"}, "NPZ file"),
        ({"test_rows": THIRDS, "folds": 3}, "Leave out folds"),
        ({"test_rows": [np.arange(195)]}, "Every method failed. it: Too few rows"),
        ({"seeds": 0}, "at least 1"),
    ],
)
def test_impossible_studies_are_refused(arguments, words):
    with pytest.raises(uq.InputError, match=words):
        scores(**arguments)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_input_that_no_fold_sees_vary_is_ignored_everywhere(tmp_path):
    x, y = small.curve()
    x = np.c_[x, np.where(np.arange(len(x)) < 50, 9000.0, 300.0)]
    options = {"network": small.SETTINGS["network"], "training": small.SETTINGS["training"]}
    result = compare(x, y, methods=[small.SETTINGS["method"]], test_rows=[range(50)], **options)
    ((model,),) = (each.models for each in result.scored.values())
    mean = model.predict(x[:50]).mean
    np.testing.assert_array_equal(model.predict(np.c_[x[:50, :-1], x[-50:, -1]]).mean, mean)
    np.testing.assert_allclose(model.as_function()(x[:50]).mean, mean, atol=1e-4)
    assert (uq.studies.candidates_within(model, training_range=True).iloc[:, -1] == 300).all()
    model.save(tmp_path)
    np.testing.assert_array_equal(uq.load(tmp_path).predict(x[:50]).mean, mean)


def test_notes_that_differ_only_in_a_digit_are_both_given(monkeypatch):
    notes = ["x1 is odd.", "x2 is odd."]
    monkeypatch.setattr("uqflax.model.train._scaling_notes", lambda *_: notes)
    assert scores(folds=3).scored["it"].notes == [f"In one fit or more: {note}" for note in notes]
