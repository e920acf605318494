import numpy as np
import pytest
from scipy.spatial.distance import pdist

import uqflax as uq
from tests import small
from uqflax.studies import candidates_within, suggest
from uqflax.studies.suggest import _greedy, _shortlist

GRID = np.random.default_rng(5).uniform(-1, 1, (500, 2))


@pytest.fixture(scope="module")
def mixed():
    """Two targets, from a number with gaps, a whole number and a category."""
    rng, frame = np.random.default_rng(0), small.table()
    frame = frame.assign(stars=rng.integers(3, 9, 200), metal=rng.choice(["iron", "tin"], 200))
    frame.loc[:5, ["mass", "stars"]] = np.nan
    return frame, small.fit(frame, ["energy", "radius"])


def test_each_pick_lowers_the_exact_posterior_variance_most():
    rng = np.random.default_rng(0)
    root, weights = rng.normal(size=(12, 12)), rng.uniform(1, 5, 12)
    k, expected = root @ root.T, []

    def left(seen):
        return weights @ np.diag(k - k[:, seen] @ np.linalg.solve(k[np.ix_(seen, seen)], k[seen]))

    for _ in range(6):
        expected.append(min({*range(12)} - {*expected}, key=lambda i: left([*expected, i])))
    assert _greedy(k.copy(), weights, 6) == expected


def test_a_shortlist_stands_for_all_rows_and_keeps_a_rare_uncertain_one():
    variance = np.r_[1e4, np.random.default_rng(1).uniform(0.1, 1, 999_999)]
    kept, weights = _shortlist(variance, 2048, seed=0)
    assert (len(kept), kept[0], weights[0]) == (2048, 0, 1)
    assert weights @ variance[kept] == pytest.approx(variance.sum(), rel=0.07)


def test_it_goes_where_rows_are_lacking_and_not_where_they_are_noisy():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, [0, 1], (200, 2))
    y = np.sin(3 * x[:, 0]) + rng.normal(0, np.where(x[:, 0] < -0.5, 0.5, 0.05))
    model = small.fit(x, y, method="ensemble", network=uq.MLP(width=16, depth=2))
    assert (GRID[suggest(model, GRID, 10), 0] > 0).sum() >= 8


def test_a_batch_far_above_the_rank_of_the_ensemble_spreads_out(model):
    picks = suggest(model, GRID, 40)
    most_uncertain = np.argsort(-model.predict(GRID).epistemic_std)[:40]
    assert pdist(GRID[picks]).min() > 3 * pdist(GRID[most_uncertain]).min()
    assert list(suggest(model, GRID, 5)) == list(picks[:5])


def test_no_row_comes_twice_and_none_that_is_known(model):
    x, _ = small.curve()
    candidates = np.vstack([x, GRID[:30], GRID[:30]])
    assert sorted(suggest(model, candidates, 30, exclude=x[model.rows.test])) == [*range(200, 230)]
    with pytest.raises(uq.InputError, match="Only 30 of the 260 candidates"):
        suggest(model, candidates, 31, exclude=x[model.rows.test])
    assert list(suggest(model, GRID[:1], 1)) == [0]


def test_a_cdf_map_changes_nothing(model):
    mapped = small.with_recalibration(model, cdf_map=np.array([[0.3, 0.7]]))
    assert list(suggest(mapped, GRID)) == list(suggest(model, GRID))


def test_classes_are_sought_where_the_members_disagree():
    x, y = small.curve()
    model = small.fit(x, np.digitize(y, [50, 58]), task="classification", recalibration="none")
    picks, information = suggest(model, GRID, 10), model.predict(GRID).mutual_information
    assert information[picks].mean() > 2 * information.mean()


def test_bounds_keep_whole_numbers_and_categories(mixed):
    frame, model = mixed
    grid = candidates_within(model, training_range=True)
    assert {*grid.stars} == {*range(3, 9)} and {*grid.metal} == {"iron", "tin"}
    assert frame.mass.min() < grid.mass.min() < grid.mass.max() < frame.mass.max()
    grid = candidates_within(model, {"Mass": (2, 3), "stars": (4.0, 5), "metal": "Tin"})
    assert grid.mass.between(2, 3).all() and grid.mass.is_unique and grid.stars.nunique() > 2
    assert {*grid.metal} == {"tin"}
    grid = candidates_within(model, {"mass": 0.5, "stars": (1, 4)})
    picks = grid.iloc[suggest(model, grid, 8)]
    assert len(picks.drop_duplicates()) == 8


def test_a_constant_feature_is_not_rounded():
    x, y = small.curve()
    model = small.fit(np.c_[x[:, 0], np.full(200, 0.4)], y)
    assert {*candidates_within(model, training_range=True).x1} == {0.4}


@pytest.mark.parametrize(
    ("bounds", "message"),
    [
        ({"mass": (0, 1)}, "'stars' need bounds"),
        ({"mas": (0, 1)}, "Did you mean 'mass'"),
        ({"mass": (1, 0), "stars": 3}, "a low and then a high"),
        ({"mass": (0, "inf"), "stars": 3}, "a low and then a high"),
        ({"mass": 0, "stars": 3, "metal": "gold"}, "labels among 'iron', 'tin'"),
    ],
)
def test_bad_bounds_are_refused(mixed, bounds, message):
    with pytest.raises(uq.InputError, match=message):
        candidates_within(mixed[1], bounds)
