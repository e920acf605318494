"""The same rows in any container, column order or index order are the same data, or refused."""

import dataclasses
from collections import namedtuple

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse
import xarray as xr
from numpy.testing import assert_array_equal

import uqflax as uq
from tests import small
from uqflax.data.dataset import Dataset


def structured(frame):
    return np.ma.array(
        frame.fillna(dict.fromkeys(frame.select_dtypes("number"), -7.0)).to_records(index=False),
        mask=list(frame.isna().itertuples(index=False, name=None)),
    )


CONTAINERS = {
    "pandas": lambda frame: frame,
    "nullable": pd.DataFrame.convert_dtypes,
    "arrow": lambda frame: pa.Table.from_pandas(frame),
    "record batch": lambda frame: pa.RecordBatch.from_pandas(frame, preserve_index=False),
    "polars": pl.from_pandas,
    "xarray": pd.DataFrame.to_xarray,
    "structured": lambda frame: frame.to_records(index=False),
    "masked": structured,
    "lists": lambda frame: frame.to_dict("list"),
    "series": lambda frame: frame.to_dict("series"),
    "dicts": pd.DataFrame.to_dict,
    "records": lambda frame: frame.to_dict("records"),
    "named rows": lambda frame: list(frame.itertuples(index=False)),
    "series rows": lambda frame: [row for _, row in frame.iterrows()],
    "named columns": lambda frame: namedtuple("Columns", list(frame))(**frame.to_dict("list")),
    "dataclass": lambda f: dataclasses.make_dataclass("Columns", list(f))(**f.to_dict("list")),
}
NUMERIC = CONTAINERS | {"data array": lambda frame: xr.DataArray(frame, dims=("row", "column"))}
TARGETS = ["energy", "spin"]


def runs(seed=0, rows=30):
    """Inputs of every kind with a gap, two targets and their sds, under a shuffled index."""
    rng = np.random.default_rng(seed)
    index = pd.Index(rng.permutation(rows) + 5)
    x = pd.DataFrame(rng.normal(size=(rows, 2)), index, ["mass", "radius"])
    x = x.assign(kind=rng.choice(["p", "q"], rows), is_hot=rng.random(rows) < 0.5)
    x.iloc[3, 0] = np.nan
    y = pd.DataFrame(rng.normal(size=(rows, 2)), index, TARGETS)
    return x, y, pd.DataFrame(rng.random((rows, 2)), index, TARGETS)


def infer(x, y, errors=None, groups=None, **roles):
    return Dataset.read(x, y, columns=uq.Columns(**roles), errors=errors, groups=groups)


def shuffled(frame, rng):
    return frame[list(rng.permutation(frame.columns))]


@pytest.fixture(scope="module")
def model():
    return small.fit(small.table(), "energy")


@pytest.mark.parametrize(("seed", "name"), list(enumerate(CONTAINERS)))
def test_any_container_and_column_order_is_the_same_data(seed, name):
    (x, y, sds), rng = runs(seed), np.random.default_rng(seed)
    expected, other = infer(x, y, sds), NUMERIC[rng.choice(list(NUMERIC))]
    given = CONTAINERS[name](shuffled(x, rng))
    sds_given = other(shuffled(sds, rng))
    assert infer(given, CONTAINERS[name](y), sds_given).fingerprint == expected.fingerprint
    later = Dataset.read_like(expected.schema, given, other(shuffled(y, rng)), sds_given)
    assert later.fingerprint == expected.fingerprint
    inputs, errors = expected.schema.read_inputs(given, sds_given)
    assert_array_equal(inputs, expected.x)
    assert_array_equal(errors, sds)


@pytest.mark.parametrize("name", ["pandas", "xarray", "series", "dicts", "data array"])
@pytest.mark.parametrize("role", ["y", "errors", "groups"])
def test_rows_in_another_order_are_refused(name, role):
    x, y, sds = runs()
    given = {"y": y, "errors": sds, "groups": x[["mass"]]}
    given[role] = NUMERIC[name](given[role].sort_index())
    with pytest.raises(uq.InputError, match="indexes"):
        infer(x, **given)


def test_errors_and_y_must_agree_even_where_x_has_no_index():
    x, y, sds = runs()
    with pytest.raises(uq.InputError, match="indexes"):
        infer(x.to_dict("list"), y, sds.sort_index())


@pytest.mark.parametrize("make", NUMERIC.values(), ids=NUMERIC)
def test_predictions_follow_the_names(model, make):
    new = small.table(seed=1)
    expected = model.predict(new[["mass", "radius"]].to_numpy()).mean
    assert_array_equal(model.predict(make(new.iloc[:, ::-1])).mean, expected)


def test_errors_and_truths_are_held_to_the_index_of_x(model):
    x = small.table().rename(index=str)
    sds = pd.Series(np.linspace(0.1, 5, len(x)), x.index)
    p = model.predict(x, errors=sds)
    np.testing.assert_allclose(p.measurement_std, sds)
    for call in (
        lambda: model.predict(x, errors=sds[::-1]),
        lambda: model.interval(x, errors=sds[::-1]),
        lambda: model.evaluate(x, x.energy[::-1]),
        lambda: p.log_prob(x.energy[::-1]),
        lambda: small.fit(x, "energy", errors=sds[::-1]),
        lambda: small.fit(x, "energy", splits=uq.Splits(groups=sds[::-1])),
        lambda: uq.studies.kfold(x, "energy", groups=sds[::-1]),
    ):
        with pytest.raises(uq.InputError, match="indexes"):
            call()


def test_one_row_is_read_by_its_names(model):
    row = pd.Series({"energy": 0.0, "radius": 0.25, "mass": 0.5})
    record = row.to_frame().T.to_records(index=False)[0]
    for given in (row, row.rename(7), row.to_dict(), row.to_xarray(), record):
        assert model.inputs(given).tolist() == [[0.5, 0.25]]


def test_a_row_is_no_column_for_a_model_of_one_input():
    data = small.dataset(small.table()[["mass", "energy"]], "energy")
    later = Dataset.read_like(data.schema, pd.Series({"energy": 2, "mass": 1}))
    assert (later.x.tolist(), later.y.tolist()) == ([[1]], [[2]])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pd.DataFrame(np.eye(2), ["radius", "mass"]), "Transpose"),
        (xr.DataArray(np.eye(2), dims=("feature", "row")), "transpose"),
        (scipy.sparse.csr_array(np.eye(2)), r"\.toarray\(\)"),
        (scipy.sparse.dok_array(np.eye(2)), r"\.toarray\(\)"),
        (pl.LazyFrame({"mass": [1.0], "radius": [2.0]}), "Collect"),
        (np.ma.masked_equal([[1, -999]], -999), "missing value"),
        ([np.ma.masked_equal([1, -999], -999)], "missing value"),
        ([{"mass": 1, "radius": 2}, [1, 2]], "Only some rows"),
    ],
)
def test_what_cannot_be_read_by_name_is_refused(model, x, message):
    with pytest.raises(uq.InputError, match=message):
        model.predict(x)


def test_numbers_as_column_names():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(9, 2)))
    data = small.dataset(frame[[1, 0]], np.arange(9.0))
    assert_array_equal(data.schema.read_inputs(frame, None)[0], data.x)


def test_errors_go_to_the_target_that_they_are_named_after():
    x, y, sds = runs()
    named = sds.set_axis(["energy_err", "sd spin"], axis=1).iloc[:, ::-1]
    data = infer(x, y, named)
    assert_array_equal(data.errors, sds)
    by_name = data.schema.read_inputs(x.join(named), list(named)[::-1])
    assert_array_equal(by_name[1], sds)
    with pytest.raises(uq.InputError, match="Cannot tell which"):
        infer(x, y, sds.set_axis(["a", "b"], axis=1))


def test_masked_errors_and_pixels_are_refused():
    x, y = small.curve(9)
    with pytest.raises(uq.InputError, match="measurement sd"):
        infer(x, y, np.ma.array(np.ones(9), mask=np.arange(9) == 2))
    with pytest.raises(uq.InputError, match="no gaps"):
        infer(np.ma.masked_equal(np.arange(36).reshape(9, 2, 2), 5), y)


def test_a_column_of_groups_is_neither_feature_nor_target():
    x, y, _ = runs()
    assert "kind" in infer(x, y, groups="KIND").schema.left_out
    assert infer(x, y, groups=pd.Index(x.kind)).schema.targets == tuple(TARGETS)
    data = infer(np.ones((30, 2, 2)), y.assign(specimen=x.kind), groups="specimen")
    assert data.schema.targets == tuple(TARGETS)


@pytest.mark.parametrize("fitted", [[True, False], ["TRUE", "FALSE"], [1, 0]])
@pytest.mark.parametrize("later", [[True, False], [1, 0], [1.0, 0.0]])
def test_true_is_one(fitted, later):
    data = infer({"on": fitted}, {"y": fitted}, categorical=("on", "y"))
    again = Dataset.read_like(data.schema, {"on": later, "y": later})
    assert again.fingerprint == data.fingerprint


def test_an_empty_column_of_categories_is_left_out():
    x, y, _ = runs()
    empty = pd.Categorical([None] * 30, ["a"])
    assert infer(x.assign(spare=empty), y).schema.left_out == {"spare": "empty"}


def test_bytes_are_utf8_or_refused():
    names = np.array(["Müller", "Möller"] * 2)
    x = np.arange(4.0)
    assert infer(x, np.char.encode(names, "utf-8")).schema.classes == ("Möller", "Müller")
    for labels in (np.char.encode(names, "latin-1"), pa.array(n.encode("latin-1") for n in names)):
        with pytest.raises(uq.InputError, match="not UTF-8"):
            infer(x, labels)


def test_only_written_numbers_are_taken_for_sentinels(tmp_path):
    frame = pd.DataFrame({"t": [-200, 20, 50, 100] * 3, "y": np.arange(12.0)})
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    for typed in (frame, tmp_path / "a.parquet"):
        assert_array_equal(infer(typed, "y").x[:, 0], frame.t)
    assert infer(tmp_path / "a.csv", "y").schema.reading.missing == ("-200",)


def test_ordered_classes_keep_their_order_and_answer_to_their_numbers():
    ids, x = np.array([0, 1, 3, 3]), np.arange(4.0)
    y = pd.Series(pd.Categorical.from_codes(ids, ["owl", "cat", "bee", "ant"], ordered=True))
    data = infer(x, y)
    assert data.schema.classes == ("owl", "cat", "bee", "ant")
    for given in (ids, y.tolist()):
        assert_array_equal(Dataset.read_like(data.schema, x, given).y[:, 0], ids)

    by_name = infer(x, y.astype(str).to_numpy())
    assert data.reread(by_name.schema).fingerprint == by_name.fingerprint
    with pytest.raises(uq.InputError, match="no such category"):
        Dataset.read_like(by_name.schema, x, ids % 3)


@pytest.mark.parametrize(
    ("name", "is_identifier"),
    [(name, True) for name in ("kepid", "OBJID", "source_id_dr3", "KIC", "Patient No", "uid")]
    + [(name, False) for name in ("population", "amount_paid", "bid", "centroid", "fluid", "Re")],
)
def test_long_integers_are_identifiers_only_by_their_name(name, is_identifier):
    x, y, _ = runs()
    x[name] = np.random.default_rng(0).choice(9_000_000, 30, replace=False) + 1_000_000
    assert (name in infer(x, y).schema.left_out) == is_identifier


@pytest.mark.parametrize("name", ["medicaid", "finaid", "maxbid", "Madrid"])
def test_amounts_are_no_identifiers_for_a_name_that_ends_in_id(name):
    x, y, _ = runs()
    rng = np.random.default_rng(0)
    short, long = rng.integers(10_000, 90_000, 30), rng.integers(10**6, 10**7, 30)
    for amounts in short, 100 * short, rng.lognormal(15, 2, 30).round(), rng.choice(long[:5], 30):
        assert name not in infer(x.assign(**{name: amounts}), y).schema.left_out
