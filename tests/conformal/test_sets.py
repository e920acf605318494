import numpy as np
import pytest
from mapie.classification import CrossConformalClassifier, SplitConformalClassifier
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

import uqflax as uq
from tests import small
from uqflax import conformal, scores

X, Y = small.curve(400)
Y = np.unique(small.labels(Y), return_inverse=True)[1]


def wrong_model(rng, rows):
    """Probabilities that ignore how rare the last classes are, and the true classes."""
    probs = rng.dirichlet([0.7] * 4, rows)
    return probs, np.argmax(np.log(probs * [8, 4, 2, 1]) + rng.gumbel(size=probs.shape), axis=1)


def hits(trials, rows, **options):
    """Whether each new row's set holds its class, and that class, over fresh calibrations."""
    rng, found = np.random.default_rng(0), []
    for _ in range(trials):
        (held_out, y), (new, truth) = wrong_model(rng, rows), wrong_model(rng, 200)
        sets = conformal.prediction_set(new, held_out, y, **options)
        found.append((sets[np.arange(200), truth], truth))
    return np.hstack(found)


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("score", ["lac", "aps", "raps"])
def test_coverage_is_k_in_n_plus_one_however_wrong_the_model(score, seed):
    is_covered, _ = hits(400, 24, score=score, seed=seed, per_class=False)
    assert is_covered.mean() == pytest.approx(23 / 25, abs=0.012)


def test_per_class_sets_cover_the_class_that_the_model_neglects():
    is_covered, truth = hits(60, 1000, per_class=False)
    assert is_covered[truth == 0].mean() < 0.88
    is_covered, truth = hits(60, 1000, per_class=True)
    assert np.bincount(truth, is_covered) / np.bincount(truth) == pytest.approx(0.9, abs=0.025)


def test_each_group_and_class_has_its_own_rank():
    rng = np.random.default_rng(0)
    (held_out, y), (new, _) = wrong_model(rng, 600), wrong_model(rng, 50)
    own, theirs = rng.integers(2, size=600), rng.integers(2, size=50)
    found = conformal.prediction_set(new, held_out, y, 0.7, per_class=True, groups=(own, theirs))
    for group, c in np.ndindex(2, 4):
        limit = conformal.threshold(1 - held_out[(own == group) & (y == c), c], 0.7)
        assert (found[theirs == group, c] == (1 - new[theirs == group, c] <= limit)).all()


def test_cross_conformal_sets_cover():
    rng, found = np.random.default_rng(0), []
    for _ in range(300):  # Each fold's model is wrong in its own way.
        parts, (new, truth) = [wrong_model(rng, 8) for _ in range(3)], wrong_model(rng, 100)
        tilts = rng.uniform(0.5, 2, (3, 4))
        held_out, y = zip(*parts, strict=True)
        tilted = new * tilts[:, None], np.array(held_out) * tilts[:, None]
        sets = conformal.cross_set(
            *(p / p.sum(axis=-1, keepdims=True) for p in tilted), y, per_class=False
        )
        found.append(sets[np.arange(100), truth].mean())
    assert np.mean(found) == pytest.approx(23 / 25, abs=0.025)


def test_adaptive_scores_are_the_mass_ranked_above():
    held_out, new = [[0.5, 0.3, 0.2, 0]] * 9, [[0.1, 0.45, 0.15, 0.3]]  # Class 2 scores 0.8.
    aps = conformal.prediction_set(new, held_out, [2] * 9, score="aps")
    assert aps.tolist() == [[False, True, True, True]]
    flat = [[0.25] * 4]
    assert conformal.prediction_set(flat, held_out, [2] * 9, score="aps").sum() == 4
    assert conformal.prediction_set(flat, held_out, [2] * 9, score="raps", penalty=0.1).sum() == 3


def test_sets_match_mapie():
    classifier = LogisticRegression().fit(X[:100], Y[:100])
    held_out, new = map(classifier.predict_proba, np.split(X[200:], 2))
    peer = SplitConformalClassifier(classifier, 0.8).conformalize(X[200:300], Y[200:300])
    # MAPIE rounds its quantile up to the next score: the 82nd of 100, where 81 is enough.
    found = conformal.prediction_set(new, held_out, Y[200:300], 82 / 101, per_class=False)
    np.testing.assert_array_equal(found, peer.predict_set(X[300:])[1][..., 0])


def test_cross_conformal_sets_match_mapie():
    x, y = X[:199], Y[:199]
    folds = [(LogisticRegression().fit(x[a], y[a]).predict_proba, b) for a, b in KFold(5).split(x)]
    parts = [(predict(X[200:]), predict(x[rows]), y[rows]) for predict, rows in folds]
    peer = CrossConformalClassifier(LogisticRegression(), 0.8, cv=KFold(5)).fit_conformalize(x, y)
    expected = peer.predict_set(X[200:], agg_scores="crossval")[1][..., 0]
    found = conformal.cross_set(*zip(*parts, strict=True), 0.8, per_class=False)
    np.testing.assert_array_equal(found, expected)


def test_a_set_may_be_empty_or_full():
    new, held_out = [[0.4, 0.35, 0.25]], [[0.8, 0.1, 0.1]] * 9
    found = scores.set_scores(conformal.prediction_set(new, held_out, [0] * 9), np.array([0]))
    assert (found["coverage"], found["size"]) == (0, 0)
    assert conformal.prediction_set(new, held_out, [0] * 9, never_empty=True).tolist() == [
        [1, 0, 0]
    ]
    with pytest.warns(uq.UqflaxWarning, match="needs 9"):
        assert conformal.prediction_set(new, held_out[:8], [0] * 8).all()


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("score", ["lac", "aps", "raps"])
def test_a_certain_model_gets_no_other_class(score, seed):
    p = uq.ClassPredictive.from_probs([[[1, 0, 0]] * 19], classes="abc")
    sets = conformal.prediction_set(p, p, ["a"] * 19, score=score, seed=seed)
    assert sets[:, 0].mean() > 0.7
    assert not sets[:, 1:].any()


def test_bad_input_is_refused():
    probs = [[0.8, 0.2]] * 9
    for new, y, message in [
        ([[2, -1]], [0] * 9, "add up to 1"),
        ([[np.nan, 1]], [0] * 9, "add up to 1"),
        ([[0.5, 0.3, 0.2]], [0] * 9, "same classes"),
        (probs, [-1] * 9, "class index"),
        (probs, ["a"] * 9, "class index"),
    ]:
        with pytest.raises(uq.InputError, match=message):
            conformal.prediction_set(new, probs, y)
    one, other = (uq.ClassPredictive.from_probs([probs], classes) for classes in ("ab", "ba"))
    with pytest.raises(uq.InputError, match="same order"):
        conformal.prediction_set(one, other, ["a"] * 9)


@pytest.mark.parametrize("coverage", [0.1, 0.5, 0.8, 0.96])
def test_cross_conformal_sets_count_the_scores_of_uneven_folds_with_ties(coverage):
    rng, sizes = np.random.default_rng(0), (1, 7, 21)
    new, held_out = (
        rng.integers(11, size=(3, 500)) / 10,
        [rng.integers(11, size=n) / 10 for n in sizes],
    )
    below = sum(
        (own > probs[:, None]).sum(axis=1) for own, probs in zip(held_out, new, strict=True)
    )
    sets = conformal.cross_set(
        list(new), held_out, [[1] * n for n in sizes], coverage, per_class=False
    )
    np.testing.assert_array_equal(sets[:, 1], below < np.ceil(30 * coverage - 1e-9))


def normal_classes(rng, y, classes, distance=3.0):
    """The probabilities of a model that knows the first two classes, and nothing of the others."""
    logits = rng.normal(size=(len(y), classes)) - 12 * (np.arange(classes) >= 2)
    logits[np.arange(len(y)), y] += distance * (y < 2)
    return softmax(logits, axis=1)


@pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
@pytest.mark.parametrize("folds", [1, 3])
def test_auto_covers_all_rows_and_each_class_with_enough(folds):
    rng, found = np.random.default_rng(0), []
    for _ in range(150):
        y, truth = (rng.choice(6, n, p=[0.5, 0.2, 0.2, 0.04, 0.03, 0.03]) for n in (120, 100))
        parts = np.split(normal_classes(rng, y, 6), folds), np.split(y, folds)
        sets = conformal.cross_set(
            [normal_classes(rng, truth, 6)] * folds, *parts, per_class="auto"
        )
        found.append((sets[np.arange(100), truth], truth))
    is_covered, truth = np.hstack(found)
    assert min(is_covered.mean(), *(is_covered[truth == c].mean() for c in range(3))) > 0.89


def test_the_default_is_per_class_where_every_class_has_enough():
    (held_out, y), (new, _) = (wrong_model(np.random.default_rng(s), 1000) for s in (0, 1))
    strict = conformal.prediction_set(new, held_out, y, per_class=True)
    np.testing.assert_array_equal(conformal.prediction_set(new, held_out, y), strict)
    np.testing.assert_array_equal(conformal.cross_set([new], [held_out], [y]), strict)


@pytest.mark.parametrize("rows_each", [0, 1, 9])
def test_a_thousand_thin_classes_are_named_and_swell_no_set(rows_each):
    rng = np.random.default_rng(0)
    y = np.arange(1002).repeat([100, 100, *[rows_each] * 1000])
    held_out, new = normal_classes(rng, y, 1002), normal_classes(rng, y[:200], 1002)
    with pytest.warns(uq.UqflaxWarning, match="may not cover '2', '3'.* and 992 more"):
        sets = conformal.prediction_set(new, held_out, y, per_class="auto")
    marginal = conformal.prediction_set(new, held_out, y, per_class=False)
    np.testing.assert_array_equal(sets[:, 2:], marginal[:, 2:])
    assert (sets >= marginal).all()


@pytest.mark.filterwarnings("ignore::uqflax.UqflaxWarning")
@pytest.mark.parametrize("seed", range(10))
def test_a_higher_coverage_takes_no_class_out_of_a_set(seed):
    rng = np.random.default_rng(seed)
    classes = rng.choice([3, 12])
    y = np.arange(classes).repeat([2000, *rng.integers(40, size=classes - 1)])
    held_out, new = normal_classes(rng, y, classes), normal_classes(rng, y[-100:], classes)
    levels = 0.5, 0.68, 0.9, 0.95, 0.99
    sets = [conformal.prediction_set(new, held_out, y, c, per_class="auto") for c in levels]
    assert (np.diff(np.array(sets, int), axis=0) >= 0).all()


def test_a_class_that_is_thin_in_one_group_is_named():
    y, probs = np.repeat([0, 1, 0, 1], [20, 20, 37, 3]), np.full((80, 2), 0.5)
    groups = np.arange(80) < 40
    with pytest.warns(uq.UqflaxWarning, match="may not cover '1':"):
        conformal.prediction_set(probs, probs, y, per_class="auto", groups=(groups, groups))
