import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests import small
from uqflax.calibration import fit_temperature
from uqflax.studies import Curve, enough
from uqflax.studies.enough import _table


@pytest.mark.parametrize(
    ("method", "of", "most", "size", "groups"),
    [
        (uq.Ensemble(members=4), "members", 4, 2, [0, 0, 1, 1]),
        (uq.Dropout(members=2, passes=20), "passes", 20, 10, ([0] * 10 + [1] * 10) * 2),
    ],
)
@pytest.mark.slow
def test_a_size_scores_as_its_groups_of_draws_do(method, of, most, size, groups):
    x, y = small.curve()
    (curve,) = enough(x, y, of=of, **small.SETTINGS | {"method": method, f"most_{of}": most})
    model = small.fit(x, y, method=method)

    def each_group(rows):
        p = model.predict(x[rows]).uncalibrated()
        masks = [np.tile(np.equal(groups, g)[:, None], len(rows)) for g in (0, 1)]
        return [p.including(mask) for mask in masks]

    _, calibration, test = model.rows
    temperature = fit_temperature(each_group(calibration), [y[calibration]] * 2)
    nll = -np.mean([p.tempered(temperature).log_prob(y[test]) for p in each_group(test)])
    assert list(curve.table.nll) == pytest.approx([nll, model.metrics["nll"]], abs=1e-5)
    assert curve.table.gain[size] == pytest.approx(nll - model.metrics["nll"], abs=1e-5)
    for name in ("nll_se", "rmse", "rmse_se"):
        assert curve.table[name][most] == pytest.approx(model.metrics[name], rel=1e-4)


def test_one_wild_row_sets_the_temperature_no_more_than_in_a_fit(model):
    x, y = small.curve()
    y[model.rows.calibration[0]] += 1000
    settings = small.SETTINGS | {"method": uq.Ensemble(members=4)}
    (curve,) = enough(x, y, of="members", most_members=4, **settings)
    assert curve.table.nll[4] == pytest.approx(uq.fit(x, y, **settings).metrics["nll"], abs=1e-5)


def test_more_rows_shrink_the_doubt_about_classes():
    x, y = small.curve()
    (curve,) = enough(x, small.labels(y), of="rows", recalibration="none", **small.SETTINGS)
    assert list(curve.table.index) == [17, 35, 70, 140]
    assert curve.table.epistemic[140] < curve.table.epistemic[17]
    assert 0 < curve.table.error_rate[140] < 2 / 3


def test_the_error_of_a_gain_counts_both_the_test_rows_and_the_fits():
    rng = np.random.default_rng(0)

    def line():
        shared, by_fit = rng.normal(size=(1, 50, 1)), rng.normal(0, 0.2, (3, 1, 1))
        more = {1: {"nll": shared + by_fit + rng.normal(size=(50, 1))}, 2: {"nll": shared}}
        return _table(more, 0, "rows", are_squares=True, clusters=np.arange(50)).loc[1]

    lines = pd.DataFrame([line() for _ in range(400)])
    assert (lines.gain_se**2).mean() == pytest.approx(1 / 50 + 0.2**2 / 3, rel=0.1)


@pytest.mark.parametrize(
    ("gains", "error", "size", "words"),
    [
        ([0.1, 0.01, 0.0], 0.001, 4, "4 members are enough"),
        ([0.0, 0.1, 0.01], 0.001, 8, "8 members are enough"),
        ([0.3, 0.2, 0.1], 0.01, None, "More members still help"),
        ([0.0, 0.0, 0.0], 0.1, None, "cannot tell"),
    ],
)
def test_enough_needs_evidence_at_every_larger_size(gains, error, size, words):
    table = pd.DataFrame({"gain": [*gains, 0], "gain_se": [error] * 3 + [0]}, [2, 4, 8, 16])
    curve = Curve("members", "y", table, tolerance=0.02)
    assert curve.enough == size and words in curve.summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"of": "passes"}, "members or rows here"),
        ({"of": "members", "method": "mcmc"}, "must be rows here"),
        ({"splits": uq.Splits(test_fraction=0.05)}, "20 test rows"),
        ({"splits": uq.Splits(folds=3, test_fraction=0.2)}, "no folds"),
    ],
)
def test_questions_that_cannot_be_answered_are_refused(options, message):
    with pytest.raises(uq.InputError, match=message):
        enough(*small.curve(), **options)
