import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests import small
from tests.studies.linear import ROWS, SETTINGS, Conjugate, X, Y, predictive
from uqflax.studies import kfold

EXACT = SETTINGS | {"method": Conjugate(), "splits": uq.Splits(calibration_fraction=0.0)}
GROUPS = np.repeat(np.arange(10), [2, 4, 6, 8, 10, 10, 8, 6, 4, 2])


def seen(model):
    return np.concatenate(model.rows)


def test_each_row_is_scored_as_the_closed_form_of_the_other_folds_scores_it():
    result = kfold(X, Y, folds=3, **EXACT)
    assert result.rows.tolist() == list(range(ROWS))
    assert np.bincount(result.fold).tolist() == [20, 20, 20]
    others = [np.flatnonzero(result.fold != k) for k in result.fold]
    expected = np.array([predictive(o, o, row).logpdf(Y[row]) for row, o in enumerate(others)])
    likely = expected > -6  # Draws cannot reach a far tail.
    assert likely.sum() > 50
    np.testing.assert_allclose(result.pointwise[likely], expected[likely], atol=0.1)


def test_folds_share_one_batch_and_never_see_their_own_rows(monkeypatch):
    batches, fit = [], uq.Ensemble.fit
    monkeypatch.setattr(uq.Ensemble, "fit", lambda *a: batches.append(len(a[2])) or fit(*a))
    x, y = small.curve(152)
    settings = small.SETTINGS | {"training": uq.Training(steps=20), "folds": 3}
    result = kfold(x, y, **settings)
    changed = kfold(x, np.where(result.fold == 0, y + 30, y), **settings)
    assert batches == [3, 3]
    before, after = (each.models[0].predict(x) for each in (result, changed))
    np.testing.assert_array_equal([before.mean, before.std], [after.mean, after.std])
    assert result.models[0].temperature != 1
    np.testing.assert_allclose(
        result.pointwise[result.fold == 0], before.log_prob(y)[result.fold == 0], rtol=1e-5
    )


def test_a_group_stays_in_one_fold_and_counts_as_one_point():
    frame = pd.DataFrame({"x": X, "site": [f"site {g}" for g in GROUPS], "y": Y})
    result = kfold(frame, "y", groups="site", folds=3, **EXACT)
    assert [feature.name for feature in result.models[0].schema.features] == ["x"]
    assert np.bincount(result.fold).tolist() == [20, 20, 20]
    for k, model in enumerate(result.models):
        assert not set(GROUPS[seen(model)]) & set(GROUPS[result.fold == k])
    totals = pd.Series(result.log_prob).groupby(GROUPS).sum()
    assert result.se == pytest.approx(np.sqrt(10) * totals.std())
    assert kfold(X, Y, groups=GROUPS, folds=3, **EXACT).elpd == pytest.approx(result.elpd)


@pytest.mark.parametrize("groups", [None, GROUPS])
def test_time_ordered_folds_train_on_the_past_alone(groups):
    result = kfold(X, Y, folds=2, groups=groups, time_ordered=True, **EXACT)
    assert result.rows.tolist() == list(range(20, ROWS))
    for k, model in enumerate(result.models):
        assert sorted(seen(model)) == list(range(result.rows[result.fold == k].min()))


def test_a_row_with_no_target_is_not_scored():
    with pytest.warns(uq.UqflaxWarning, match="no target"):
        result = kfold(X, np.where(np.arange(ROWS) == 4, np.nan, Y), folds=3, **EXACT)
    assert result.rows.tolist() == [row for row in range(ROWS) if row != 4]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"folds": 1}, "from 2 to 60"),
        ({"folds": 11, "groups": GROUPS}, "from 2 to 10"),
        ({"groups": GROUPS[1:]}, r"shape \(59,\)"),
        ({"groups": np.where(GROUPS == 1, np.nan, GROUPS)}, "missing in row 3"),
        ({"groups": np.arange(ROWS) % 10, "time_ordered": True}, "rows together"),
    ],
)
def test_impossible_folds_are_refused(arguments, words):
    with pytest.raises(uq.InputError, match=words):
        kfold(X, Y, **arguments, **EXACT)


def test_a_failed_fold_gives_no_partial_score():
    with pytest.raises(uq.FitError, match="Fold 2: It failed"):
        kfold(X, Y, folds=3, **EXACT | {"method": Conjugate(fails_every=3)})


def test_only_scores_of_the_same_rows_are_compared():
    def without(row, x=X):
        with pytest.warns(uq.UqflaxWarning, match="no target"):
            return kfold(x, np.where(np.arange(ROWS) == row, np.nan, Y), folds=3, **EXACT)

    table = uq.diagnostics.compare({"noise": without(0, X[::-1]), "signal": without(0)})
    assert list(table) == ["signal", "noise"]
    with pytest.raises(uq.InputError, match="different rows"):
        uq.diagnostics.compare({"one": without(0), "other": without(1)})


def test_columns_that_are_left_out_unasked_are_named():
    frame = pd.DataFrame({"x": X, "run--id": np.arange(ROWS), "spare": X, "site": GROUPS, "y": Y})
    with pytest.warns(uq.UqflaxWarning) as warned:
        kfold(frame, "y", groups="site", folds=3, columns=uq.Columns(drop="spare"), **EXACT)
    assert [str(each.message) for each in warned] == ["Left out 'run--id': identifier."]
    assert warned[0].filename == __file__


@pytest.mark.parametrize("study", [kfold, uq.studies.enough])
def test_the_hardware_reaches_the_engine(study):
    with pytest.raises(uq.InputError, match="data_axis must divide"):
        study(*small.curve(), hardware=uq.Hardware(data_axis=7), **small.SETTINGS)
