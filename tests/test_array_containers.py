"""Functions on arrays give one answer for the same values in any container, or refuse them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from matplotlib.figure import Figure
from scipy import stats

import uqflax as uq
from tests import small
from uqflax import conformal, diagnostics, scores
from uqflax.calibration import fit_cdf_map, fit_temperature
from uqflax.predictive import distribution

ROWS, NAMES = 30, ["a", "b", "c"]
RNG = np.random.default_rng(0)
MEAN, NEW = RNG.normal(size=(2, ROWS, 3)) * [1, 10, 100]
STD = RNG.uniform(1, 2, (ROWS, 3)) * [1, 3, 9]
Y = RNG.normal(MEAN, STD)
PROBS, NEW_PROBS = RNG.dirichlet([1, 2, 4], (2, ROWS))
LABELS = RNG.choice(NAMES, ROWS)
INDICES = np.searchsorted(NAMES, LABELS)
DRAWS = RNG.normal(size=(4, 200, 3)) / 5

TABLES = {
    "pandas": lambda frame: frame,
    "arrow": pa.Table.from_pandas,
    "polars": pl.from_pandas,
    "dict": lambda frame: frame.to_dict("list"),
    "structured": lambda frame: frame.to_records(index=False),
    "xarray": lambda frame: xr.DataArray(frame, dims=("row", "target")),
}


def frame(values):
    return pd.DataFrame(values, columns=NAMES)


def normals():
    return uq.RegressionPredictive.from_normals([frame(MEAN)], [frame(STD)])


def one_normal(mean=MEAN[:, 0], std=STD[:, 0]):
    return uq.RegressionPredictive.from_normals([mean], [std])


@pytest.fixture(params=TABLES)
def table(request):
    """Puts an array in a container, with its named columns in another order each time."""
    rng = np.random.default_rng(list(TABLES).index(request.param))
    return lambda values: TABLES[request.param](frame(values)[list(rng.permutation(NAMES))])


def test_a_predictive_reads_targets_by_name(table):
    p, close = normals(), np.testing.assert_allclose
    close(p.log_prob(table(Y)), stats.norm.logpdf(Y, MEAN, STD))
    close(p.cdf(table(Y)), stats.norm.cdf(Y, MEAN, STD))
    close(p.with_errors(table(2 * STD)).std, 5**0.5 * STD)
    assert scores.regression_scores(p, table(Y)) == scores.regression_scores(p, Y)


@pytest.mark.parametrize("kind", [dict, pd.Series])
def test_a_value_for_each_target_is_read_by_name(kind):
    given = kind({"c": 300.0, "a": 100.0, "b": 200.0})
    np.testing.assert_allclose(normals().tempered(given).std, STD * [100, 200, 300])
    np.testing.assert_allclose(normals().floored(given).std[0], [100, 200, 300])
    with pytest.raises(uq.InputError, match="no column 'b'"):
        normals().tempered(kind({"a": 1.0, "c": 2.0, "z": 3.0}))


def test_intervals_read_targets_by_name(table):
    expected = conformal.interval((NEW, STD), (MEAN, STD), Y)
    found = conformal.interval((frame(NEW), table(STD)), (table(MEAN), table(STD)), table(Y))
    np.testing.assert_array_equal(found, expected)


def test_sets_read_classes_by_name(table):
    expected = conformal.prediction_set(NEW_PROBS, PROBS, INDICES, 0.7)
    found = conformal.prediction_set(frame(NEW_PROBS), table(PROBS), LABELS, 0.7)
    np.testing.assert_array_equal(found, expected)
    with pytest.raises(uq.InputError):
        conformal.prediction_set(table(NEW_PROBS), table(PROBS), INDICES)


def test_evidence_reads_columns_by_name(table):
    e = diagnostics.RegressionEvidence.from_gaussian(
        frame(Y), table(MEAN), table(STD), inputs=table(NEW)
    )
    assert e.names == tuple(NAMES)
    np.testing.assert_allclose(e.pit, stats.norm.cdf(Y, MEAN, STD))
    np.testing.assert_array_equal(e.inputs["b"], NEW[:, 1])
    for classes in None, NAMES:
        e = diagnostics.ClassEvidence.from_probs(LABELS, table(PROBS), classes)
        np.testing.assert_allclose(e.joint_log_prob, np.log(PROBS[np.arange(ROWS), INDICES]))


def test_probabilities_keep_the_names_of_their_classes():
    shuffled = frame(PROBS)[["c", "a", "b"]]
    for given in [shuffled], [pa.table(shuffled)]:
        assert uq.ClassPredictive.from_probs(given).classes == ("c", "a", "b")
        np.testing.assert_allclose(uq.ClassPredictive.from_probs(given, NAMES).probs, PROBS)
    for unclear in shuffled, [shuffled, frame(PROBS)]:
        with pytest.raises(uq.InputError):
            uq.ClassPredictive.from_probs(unclear)


def test_ranks_keep_the_names_of_their_quantities(table):
    ranks = np.column_stack([np.arange(ROWS) % 10, np.zeros(ROWS), np.arange(ROWS) % 10])
    given = table(ranks)
    given = given.rename(row="replicate").T if isinstance(given, xr.DataArray) else given
    shapes = [diagnostics.check_ranks(given, 9, names).shapes for names in (None, NAMES)]
    assert shapes == 2 * [{"a": "uniform", "b": "biased high", "c": "uniform"}]


# Each takes `first` and `second`, which wrap two of its arguments for the same rows.
M, S, T = MEAN[:, 0], STD[:, 0], Y[:, 0]
BY_ROW = {
    "log_prob": lambda first, second: one_normal(first(M)).log_prob(second(T)),
    "crps": lambda first, second: one_normal(first(M)).crps(second(T)),
    "errors": lambda first, second: one_normal(first(M)).with_errors(second(S)).std,
    "from_normals": lambda first, second: one_normal(first(M), second(S)).std,
    "labels": lambda first, second: uq.ClassPredictive.from_probs(
        [first(PROBS[:, 0])], ["x", "y"]
    ).log_prob(second(np.where(T > 0, "x", "y"))),
    "temperature": lambda first, second: fit_temperature(one_normal(first(M)), second(T)),
    "cdf_map": lambda first, second: fit_cdf_map(one_normal(first(M)), second(T)),
    "scores": lambda f, s: scores.regression_scores(one_normal(f(M)), s(T))[0]["rmse"],
    "interval_scores": lambda f, s: scores.interval_scores(f(M - S), M + S, s(T))["coverage"],
    "set_scores": lambda f, s: scores.set_scores(f(PROBS > 0.3), s(INDICES))["coverage"],
    "ece": lambda f, s: scores.expected_calibration_error(f(PROBS[:, 0]), s(T > 0)),
    "interval": lambda first, second: conformal.interval((M, S), (first(M), S), second(T)),
    "interval_sd": lambda first, second: conformal.interval((first(M), second(S)), (M, S), T),
    "weights": lambda f, s: conformal.interval((M, S), (M, S), f(T), 0.7, weights=(s(S), S)),
    "weighted": lambda f, s: conformal.weighted_threshold(f(T), s(S), S, 0.7),
    "sets": lambda first, second: conformal.prediction_set(PROBS, first(PROBS), second(INDICES)),
    "jackknife": lambda first, second: conformal.jackknife_plus_after_bootstrap(
        [M, S], [first(M), first(S)], second(T), [T > 0, T <= 0]
    ),
    "check_gaussian": lambda f, s: diagnostics.check_gaussian(f(T), s(M), S).sentence,
    "check_probs": lambda f, s: diagnostics.check_probs(s(INDICES), f(PROBS)).sentence,
    "compare": lambda f, s: diagnostics.compare({"f": f(M), "s": s(S)})["f"].difference_se,
}


def indexed(values):
    kind = pd.Series if values.ndim == 1 else pd.DataFrame
    return kind(values, index=[f"row {i}" for i in range(len(values))])


def masked(values):
    return np.ma.array(values, mask=np.arange(values.size).reshape(values.shape) == 2)


@pytest.mark.parametrize("call", BY_ROW.values(), ids=BY_ROW)
def test_rows_in_another_order_are_refused(call):
    np.testing.assert_array_equal(call(indexed, indexed), call(np.asarray, np.asarray))
    with pytest.raises(uq.InputError, match="different"):
        call(indexed, lambda values: indexed(values).sample(frac=1, random_state=0))


@pytest.mark.parametrize("name", BY_ROW)
def test_a_masked_value_is_missing(name):
    if name in ("log_prob", "crps"):
        assert np.isnan(BY_ROW[name](np.asarray, masked)).nonzero()[0].tolist() == [2]
    else:
        with pytest.raises((uq.InputError, uq.FitError)):
            BY_ROW[name](np.asarray, masked)


def test_groups_and_inputs_in_another_order_are_refused():
    backwards = indexed(T > 0)[::-1]
    with pytest.raises(uq.InputError, match="different"):
        conformal.interval((M, S), (M, S), indexed(T), 0.5, groups=(backwards, T > 0))
    with pytest.raises(uq.InputError, match="different"):
        conformal.interval((indexed(M), S), (M, S), T, 0.5, groups=(T > 0, backwards))
    for field in "inputs", "groups":
        with pytest.raises(uq.InputError, match="different"):
            diagnostics.check_gaussian(indexed(T), M, S, **{field: {"x": backwards}})


OF_DRAWS = {
    "rhat": diagnostics.rhat,
    "ess_tail": diagnostics.ess_tail,
    "mcse_sd": diagnostics.mcse_sd,
    "stuck": diagnostics.stuck_chains,
    "check_chains": lambda draws: diagnostics.check_chains(draws).summary,
    "loo": lambda draws: diagnostics.loo(draws).pointwise,
    "waic": lambda draws: diagnostics.waic(draws).pointwise,
}
NAMED = xr.DataArray(DRAWS, dims=("chain", "draw", "point"), coords={"point": NAMES})


@pytest.mark.parametrize("call", OF_DRAWS.values(), ids=OF_DRAWS)
def test_dimensions_are_read_by_name(call):
    for order in (1, 0, 2), (2, 1, 0), (2, 0, 1):
        turned = NAMED.transpose(*(NAMED.dims[i] for i in order))
        np.testing.assert_array_equal(call(turned), call(DRAWS))
    for unclear in xr.DataArray(DRAWS), NAMED.to_dataset(name="x"):
        with pytest.raises(uq.InputError):
            call(unclear)


def test_other_functions_of_draws_read_dimensions_by_name():
    equal, turned = np.testing.assert_array_equal, NAMED.transpose("point", "draw", "chain")
    pooled = DRAWS.reshape(-1, 3)
    equal(diagnostics.pareto_smooth(turned).pareto_k, diagnostics.pareto_smooth(pooled).pareto_k)
    cdf = stats.norm.cdf(DRAWS)
    equal(diagnostics.loo_pit(turned, NAMED.copy(data=cdf)), diagnostics.loo_pit(DRAWS, cdf))
    by_replicate = turned.rename(point="replicate")
    equal(diagnostics.thin_to_ess(by_replicate), diagnostics.thin_to_ess(DRAWS.transpose(2, 0, 1)))
    truths = pd.Series([0, 0.1, 9], NAMES)
    equal(diagnostics.rank_truths(truths, by_replicate), (pooled < truths.to_numpy()).sum(axis=0))
    equal(diagnostics.rhat(turned[0].to_pandas()), diagnostics.rhat(DRAWS[..., 0]))
    captions = [uq.plots.chain_ranks(Figure().subplots(), d) for d in (turned[0], DRAWS[..., 0])]
    assert captions[0] == captions[1]
    means = xr.DataArray(MEAN[None], dims=("member", "row", "target")).transpose()
    equal(uq.RegressionPredictive.from_normals(means, abs(means)).mean, MEAN)


@pytest.mark.parametrize(
    "call",
    [
        lambda: diagnostics.loo(NAMED, r_eff=pd.Series([1, 0.5, 0.1], NAMES[::-1])),
        lambda: diagnostics.loo_pit(NAMED, abs(NAMED[..., ::-1]).clip(0, 1)),
        lambda: diagnostics.compare(
            {"x": diagnostics.waic(NAMED), "y": diagnostics.waic(NAMED[..., ::-1])}
        ),
        lambda: diagnostics.rhat(frame(DRAWS[:, 0])),
        lambda: diagnostics.loo(pd.DataFrame({"chain": [0, 0, 1], "x": [1.0, 2, 3]})),
        lambda: diagnostics.loo(masked(DRAWS)),
        lambda: conformal.threshold(masked(T)),
    ],
)
def test_draws_that_may_not_line_up_are_refused(call):
    with pytest.raises(uq.InputError):
        call()


def test_a_masked_draw_is_not_assessable():
    assert np.isnan(diagnostics.rhat(masked(DRAWS))).tolist() == [False, False, True]


@pytest.mark.parametrize("held", [distribution.HELD_VALUES, 0])
def test_predictions_and_models_survive_pickle(model, held, monkeypatch):
    monkeypatch.setattr(distribution, "HELD_VALUES", held)
    x = MEAN[:20, :2] / 10
    p, again = model.predict(x), pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(p)).std, p.std)
    np.testing.assert_array_equal(again.interval(x), model.interval(x))


def test_given_predictions_survive_pickle():
    mapped = one_normal().mapped(fit_cdf_map(one_normal(), T))
    classes = uq.ClassPredictive.from_probs([frame(PROBS)]).tempered(2)
    for p, y in (normals().with_errors(STD), Y), (mapped, T), (classes, LABELS):
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(p)).log_prob(y), p.log_prob(y))


def test_shuffled_column_numbers_are_read_as_places():
    def shuffled(values):
        return pd.DataFrame(values)[[2, 0, 1]]

    expected = conformal.interval((NEW, STD), (MEAN, STD), Y)
    sets = conformal.prediction_set(NEW_PROBS, PROBS, INDICES, 0.7)
    for first, second in (np.asarray, shuffled), (pd.DataFrame, shuffled), (shuffled, np.asarray):
        found = conformal.interval((first(NEW), STD), (first(MEAN), STD), second(Y))
        np.testing.assert_array_equal(found, expected)
        e = diagnostics.RegressionEvidence.from_gaussian(second(Y), first(MEAN), STD)
        np.testing.assert_array_equal(e.y - e.mean, Y - MEAN)
        found = conformal.prediction_set(first(NEW_PROBS), second(PROBS), INDICES, 0.7)
        np.testing.assert_array_equal(found, sets)
    p = uq.RegressionPredictive.from_normals(MEAN[None], STD[None])
    found = [each["rmse"] for each in scores.regression_scores(p, shuffled(Y))]
    np.testing.assert_allclose(found, np.sqrt(np.mean((Y - MEAN) ** 2, axis=0)), rtol=1e-5)


@pytest.mark.parametrize("kind", [np.array, lambda labels: pd.Series(labels, dtype="category")])
def test_labels_of_bytes_are_utf8_or_refused(kind):
    def read(encoding):
        labels = kind([name.encode(encoding) for name in ("Müller", "Möller")] * 15)
        yield lambda: small.dataset(MEAN, labels).schema.classes
        yield lambda: diagnostics.RegressionEvidence.from_gaussian(
            Y, MEAN, STD, groups={"g": labels}
        ).groups["g"]

    for good, bad in zip(read("utf-8"), read("latin-1"), strict=True):
        assert set(good()) == {"Müller", "Möller"}
        with pytest.raises(uq.InputError, match="not UTF-8"):
            bad()
