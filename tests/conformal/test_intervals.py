import math

import numpy as np
import pytest
from mapie import regression as mapie
from mapie.subsample import Subsample
from scipy import stats
from sklearn.linear_model import LinearRegression, QuantileRegressor
from sklearn.model_selection import KFold

import uqflax as uq
from tests import small
from tests.predictive.scaled import scaled
from uqflax import conformal

X, Y = small.curve(200)
NEW = small.curve(50, seed=1)[0]


def normal(mean, std):
    return uq.RegressionPredictive.from_normals([mean], [std])


def covers(bounds, y):
    return (bounds[0] <= y) & (y <= bounds[1])


def wrong_model(score, rng, *shape):
    """What a score takes, and a skewed, heavy-tailed truth that it describes badly."""
    mean, std = rng.normal(size=shape), rng.uniform(1, 3, shape)
    given = {"absolute": mean, "scaled": (mean, std), "quantile": (mean - std, mean + 2 * std)}
    return given[score], mean + std**2 * rng.lognormal(size=shape)


@pytest.mark.parametrize("score", ["absolute", "scaled", "quantile"])
def test_coverage_is_k_in_n_plus_one_however_wrong_the_model(score):
    rng = np.random.default_rng(0)  # Each target is a trial of its own.
    (held_out, y), (new, truth) = (wrong_model(score, rng, rows, 4000) for rows in (14, 20))
    bounds = conformal.interval(new, held_out, y, 0.9, score=score)
    assert covers(bounds, truth).mean() == pytest.approx(14 / 15, abs=0.005)


@pytest.mark.parametrize(("joint", "each", "both"), [(False, 0.9, 0.81), (True, 0.95, 0.9025)])
def test_targets_are_covered_on_their_own_or_together(joint, each, both):
    rng = np.random.default_rng(0)
    (held_out, y), (new, truth) = (wrong_model("scaled", rng, 20_000, 2) for _ in range(2))
    is_covered = covers(conformal.interval(new, held_out, y, joint=joint), truth)
    assert is_covered.mean(axis=0) == pytest.approx([each, each], abs=0.01)
    assert is_covered.all(axis=1).mean() == pytest.approx(both, abs=0.01)


def test_groups_mend_what_marginal_coverage_hides():
    rng, zeros = np.random.default_rng(0), np.zeros(20_000)
    groups = tuple(rng.choice(["calm", "wild"], (2, 20_000)))
    y, truth = (rng.normal(0, np.where(group == "calm", 1, 100)) for group in groups)
    for given, expected in (None, [1, 0.8]), (groups, [0.9, 0.9]):
        hit = covers(conformal.interval(zeros, zeros, y, score="absolute", groups=given), truth)
        by_group = [hit[groups[1] == name].mean() for name in ("calm", "wild")]
        assert by_group == pytest.approx(expected, abs=0.015)


def test_each_group_has_its_own_rank():
    groups = [1] * 9 + [2] * 8, [2, 1, np.nan]
    with pytest.warns(uq.UqflaxWarning) as caught:
        _, upper = conformal.interval(
            np.zeros(3), np.zeros(17), np.arange(1, 18), score="absolute", groups=groups
        )
    assert upper.tolist() == [np.inf, 9, np.inf]
    assert "needs 9 calibration rows in the group 2 and there are 8" in str(caught[0].message)


def test_weights_restore_coverage_under_a_covariate_shift():
    rng, zeros = np.random.default_rng(0), np.zeros(40_000)
    x = rng.normal([[0], [1]], 1, (2, 40_000))
    (y, truth), weights = rng.normal(0, np.exp(x)), tuple(np.exp(x))
    plain, weighted = (
        covers(conformal.interval(zeros, zeros, y, score="absolute", weights=w), truth).mean()
        for w in (None, weights)
    )
    assert plain < 0.75
    assert weighted == pytest.approx(0.9, abs=0.01)


def test_bounds_are_the_threshold_in_sds():
    new, held_out = normal([10, 20], [1, 2]), normal(np.zeros(19), np.ones(19))
    bounds = conformal.interval(new, held_out, np.arange(1, 20))
    assert np.ravel(bounds).tolist() == [-8, -16, 28, 56]


def test_a_predictive_stands_for_its_arrays():
    rng = np.random.default_rng(0)
    (mean, std), y = wrong_model("scaled", rng, 19)
    arrays = {"absolute": mean, "quantile": stats.norm.interval(0.8, mean, std)}
    for score, given in arrays.items():
        p = normal(mean, std)
        expected = conformal.interval(given, given, y, 0.8, score=score)
        np.testing.assert_allclose(conformal.interval(p, p, y, 0.8, score=score), expected)


def test_a_log_target_is_scored_on_the_log_scale():
    (mean, std), y = wrong_model("scaled", np.random.default_rng(0), 19)
    p = scaled(normal(mean, std), logged=True)
    for folds in 1, 2:
        of_logs = conformal.cv_plus(*[[(mean, std)] * folds] * 2, [y] * folds)
        found = conformal.cv_plus([p] * folds, [p] * folds, [np.exp(y)] * folds)
        np.testing.assert_allclose(found, np.exp(of_logs))
    with pytest.raises(uq.InputError, match="above 0"):
        conformal.interval(p, p, -1.0)


@pytest.mark.parametrize("folds", [1, 2])
def test_too_few_rows_give_an_infinite_interval(folds):
    held_out = [np.zeros(8 // folds)] * folds
    with pytest.warns(uq.UqflaxWarning, match="needs 9 calibration rows and there are 8"):
        bounds = conformal.cv_plus([[0]] * folds, held_out, held_out, score="absolute")
    assert np.ravel(bounds).tolist() == [-np.inf, np.inf]


def test_crossed_bounds_are_flagged_empty():
    held_out = -np.ones(9), np.ones(9)  # Every score is -1.
    with pytest.warns(uq.UqflaxWarning, match="1 interval.* empty"):
        bounds = conformal.interval(([4, 4], [5, 8]), held_out, np.zeros(9), score="quantile")
    np.testing.assert_array_equal(bounds, [[np.nan, 5], [np.nan, 7]])
    found = uq.scores.interval_scores(*bounds, np.array([4.5, 6]))
    assert (found["coverage"], found["width"]) == (0.5, 1)


@pytest.mark.parametrize("sizes", [[7, 30, 1, 0], [40] * 5, [1] * 25])
@pytest.mark.parametrize("coverage", [0.6, 0.9, 0.95])
def test_cv_plus_is_its_definition(sizes, coverage):
    rng = np.random.default_rng(0)
    new = [wrong_model("scaled", rng, 30, 2)[0] for _ in sizes]
    y = [rng.integers(3, 12, (size, 2)) for size in sizes]  # with ties
    found = conformal.cv_plus(new, [(0 * part, 0 * part + 1) for part in y], y, coverage)
    each = [(m - s * r, m + s * r) for (m, s), part in zip(new, y, strict=True) for r in part]
    lows, highs = np.sort(each, axis=0).swapaxes(0, 1)
    k = math.ceil((sum(sizes) + 1) * coverage)
    np.testing.assert_allclose(found, (lows[-k], highs[k - 1]))


def test_the_plus_methods_cover_for_an_unstable_learner():
    rng, hits = np.random.default_rng(0), []
    for _ in range(200):  # Least squares, with nearly as many inputs as rows.
        x = rng.normal(size=(80, 20))
        y = x.sum(axis=1) + rng.standard_t(3, 80)

        def fitted(rows, x=x, y=y):
            return x @ np.linalg.lstsq(x[rows], y[rows])[0]

        folds, bags = np.split(np.arange(30), 5), rng.integers(30, size=(20, 30))
        means = [fitted(np.setdiff1d(range(30), fold)) for fold in folds]
        held_out = [mean[fold] for mean, fold in zip(means, folds, strict=True)]
        crossed = conformal.cv_plus([m[30:] for m in means], held_out, y[folds], score="absolute")
        means, unseen = np.array([fitted(bag) for bag in bags]), (bags[..., None] != range(30))
        bagged = conformal.jackknife_plus_after_bootstrap(
            means[:, 30:], means[:, :30], y[:30], unseen.all(axis=1)
        )
        hits.append([covers(bounds, y[30:]).mean() for bounds in (crossed, bagged)])
    assert all(0.9 < coverage < 0.99 for coverage in np.mean(hits, axis=0))


def assert_matches(bounds, peer, **options):
    np.testing.assert_allclose(bounds, peer.predict_interval(NEW, **options)[1][..., 0].T)


def test_split_intervals_match_mapie():
    line = LinearRegression().fit(X[:100], Y[:100])
    bounds = conformal.interval(line.predict(NEW), line.predict(X[100:]), Y[100:], score="absolute")
    assert_matches(bounds, mapie.SplitConformalRegressor(line).conformalize(X[100:], Y[100:]))


def test_cqr_is_within_one_rank_of_mapie():
    lines = [
        QuantileRegressor(quantile=q, alpha=0).fit(X[:100], Y[:100]) for q in (0.05, 0.95, 0.5)
    ]
    peer = mapie.ConformalizedQuantileRegressor(lines, prefit=True).conformalize(X[100:], Y[100:])
    theirs = peer.predict_interval(NEW, symmetric_correction=True)[1][:, 1, 0]
    new, held_out = ((lines[0].predict(x), lines[1].predict(x)) for x in (NEW, X[100:]))
    ours, next_up = (
        conformal.interval(new, held_out, Y[100:], coverage, score="quantile")[1]
        for coverage in (0.9, 0.91)
    )
    assert ((ours - 1e-9 <= theirs) & (theirs <= next_up + 1e-9)).all()


def test_cv_plus_matches_mapie():
    folds = [(LinearRegression().fit(X[a], Y[a]), b) for a, b in KFold(5).split(X)]
    parts = [(line.predict(NEW), line.predict(X[rows]), Y[rows]) for line, rows in folds]
    peer = mapie.CrossConformalRegressor(LinearRegression(), cv=KFold(5)).fit_conformalize(X, Y)
    assert_matches(conformal.cv_plus(*zip(*parts, strict=True), score="absolute"), peer)


def test_jackknife_plus_after_bootstrap_matches_mapie():
    resampling = Subsample(30, random_state=0)
    bags = [bag for bag, _ in resampling.split(X)]
    lines = [LinearRegression().fit(X[bag], Y[bag]) for bag in bags]
    new, training = ([line.predict(x) for line in lines] for x in (NEW, X))
    unseen = [~np.isin(range(len(X)), bag) for bag in bags]
    peer = mapie.JackknifeAfterBootstrapRegressor(LinearRegression(), resampling=resampling)
    bounds = conformal.jackknife_plus_after_bootstrap(new, training, Y, unseen)
    assert_matches(bounds, peer.fit_conformalize(X, Y))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": (np.ones(9), [1])}, "each of 3 new rows"),
        ({"weights": np.ones(9)}, "as a pair"),
        ({"groups": np.ones(3)}, "as a pair"),
        ({"new": [0, np.nan, 0]}, "missing or infinite"),
        ({"y": np.zeros((9, 2))}, "one value for each"),
        ({"score": "scaled"}, "means, sds"),
    ],
)
def test_bad_input_is_refused(changes, message):
    usual = {"new": np.zeros(3), "calibration": np.zeros(9), "y": np.ones(9), "score": "absolute"}
    with pytest.raises(uq.InputError, match=message):
        conformal.interval(**usual | changes)
