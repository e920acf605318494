"""Raw inputs keep their dtypes, and later ones are held to them. No network is trained."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import uqflax as uq
from uqflax.data.dataset import Dataset
from uqflax.data.inputs import MAX_DEPTH
from uqflax.data.preprocessing import fit_x_scaler, outlier_rows
from uqflax.data.schema import Schema

ROWS = 200
RNG = np.random.default_rng(0)
IDS = RNG.integers(100, size=(ROWS, 6), dtype=np.int16)
X = {"ids": IDS, "mask": IDS > 20, "more": {"age": RNG.normal(size=ROWS)}}
Y = RNG.normal(size=ROWS)


def read(x=X, y=Y, **options):
    return Dataset.read(x, y, own_network=True, **options)


def test_a_dict_is_kept_as_it_is():
    data = read()
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, data.x, X))
    assert (len(data), data.schema.is_raw, data.warnings) == (ROWS, True, ())
    assert data.schema.input_spec == jax.eval_shape(lambda x: jax.tree.map(lambda a: a[0], x), X)
    saved = json.loads(json.dumps(data.schema.to_json()))
    assert Schema.from_json(saved, is_flat=True) == data.schema
    assert (
        Dataset.read_like(data.schema, dict(reversed(X.items())), Y).fingerprint == data.fingerprint
    )


@pytest.mark.parametrize(
    ("x", "dtype", "shape"),
    [
        (IDS, "int16", (6,)),
        (IDS.tolist(), "int32", (6,)),
        (jnp.asarray(IDS > 20), "bool", (6,)),
        (IDS[:, 0], "int16", (1,)),
        (IDS.reshape(-1, 2, 3).astype(np.uint8), "uint8", (2, 3, 1)),
    ],
)
def test_one_array_of_integers_is_raw_unless_it_is_standardised(x, dtype, shape):
    data = read(x, standardise=False)
    assert data.schema.input_spec == jax.ShapeDtypeStruct(shape, dtype)
    assert_array_equal(data.x, np.reshape(x, (ROWS, *shape)), strict=dtype != "int32")
    assert_array_equal(data.schema.read_inputs(x)[0], data.x, strict=True)
    assert read(x).schema.input_spec == jax.ShapeDtypeStruct(shape, np.float32)
    assert read(x).fingerprint == data.fingerprint


def test_these_stay_tables():
    for data in (
        Dataset.read({"ids": IDS}, Y),
        read({"a": IDS[:, 0], "b": IDS[:, 1]}),
        read({"ids": IDS, "y": Y}, "y"),
        read(IDS.astype(float), standardise=False),
        read(pd.DataFrame(IDS), standardise=False),
        read(IDS, "x0", standardise=False),
        read(IDS, standardise=False, columns=uq.Columns(categorical="x0")),
    ):
        assert data.schema.is_table
        assert data.x.dtype == np.float64
        assert list(data.schema.to_json()) == [
            *("features", "targets", "classes", "errors", "left_out", "unnamed", "shape")
        ]


@pytest.mark.parametrize("x", [{"ids": IDS, "mask": X["mask"]}, IDS, IDS.reshape(-1, 2, 3)])
def test_raw_inputs_can_be_read_as_older_runs_read_them(x):
    old = Dataset.read(x, Y)
    assert read(x, standardise=False).reread(old.schema).fingerprint == old.fingerprint


def test_other_widths_are_cast():
    given = {"ids": IDS.tolist(), "mask": X["mask"].astype(int), "more": {"age": np.arange(ROWS)}}
    inputs, _ = read().schema.read_inputs(given)
    assert_array_equal(inputs["ids"], IDS, strict=True)
    assert_array_equal(inputs["mask"], X["mask"], strict=True)
    assert_array_equal(inputs["more"]["age"], np.arange(ROWS, dtype=float), strict=True)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ({"ids": IDS, "more": X["more"]}, r"x\['mask'\] is missing"),
        (X | {"more": X["more"] | {"sex": Y}}, r"x\['more'\]\['sex'\] was not given"),
        (IDS, r"not a dict of arrays.*x\['ids'\], x\['mask'\]"),
        (X | {"ids": IDS[:, :5]}, r"x\['ids'\] has shape \(200, 5\).*\(rows, 6\)"),
        (X | {"ids": IDS.astype(float)}, r"x\['ids'\] holds float64.*int16"),
        (X | {"ids": np.full_like(IDS, 40_000, int)}, r"x\['ids'\] holds 40000.*int16"),
        (X | {"mask": IDS}, r"x\['mask'\] holds 99.*bool"),
        (X | {"mask": X["mask"][1:]}, r"x\['mask'\] has 199 rows, but x\['ids'\] has 200"),
        (X | {"ids": pd.DataFrame(IDS, columns=list("abcdef"))}, r"x\['ids'\] is a table"),
        (X | {"more": {"age": np.r_[0, np.inf, Y[2:]]}}, r"\['age'\] has .* infinite .* row 2"),
    ],
)
def test_later_inputs_are_held_to_the_fit(x, message):
    with pytest.raises(uq.InputError, match=message):
        read().schema.read_inputs(x)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (IDS.astype(int) + 2**31, "gets it as int32"),
        (np.full(ROWS, 1e300), "gets it as float32"),
        (np.where(Y > 0, np.nan, 1).astype(jnp.bfloat16), "has a missing"),
        (np.ma.masked_equal(IDS, 3), "has a missing"),
        (["word"] * ROWS, "must hold real numbers"),
        (3, r"has shape \(\)"),
        ({}, "has shape"),
        ({0: IDS}, "not a string"),
        ([[1, 2], [3]], "differ in length"),
    ],
)
def test_an_array_that_no_network_can_take_is_named(other, message):
    with pytest.raises(uq.InputError, match=rf"x\['other'\].*{message}"):
        read({"ids": IDS, "other": other})


def test_nesting_has_a_limit():
    x = IDS
    for _ in range(MAX_DEPTH):
        x = {"a": x}
    assert read(x).schema.is_raw
    with pytest.raises(uq.InputError, match=f"limit of {MAX_DEPTH}"):
        read({"a": x})


def test_rows_are_paired_with_their_targets():
    with pytest.raises(uq.InputError, match="x has 200 rows but y has 199"):
        read(y=Y[1:])
    with pytest.raises(uq.InputError, match="indexes"):
        read({"ids": IDS, "age": pd.Series(Y)}, pd.Series(Y)[::-1])


def test_every_array_counts_in_a_hash():
    a, b = np.mgrid[:15, :15].reshape(2, -1, 1)
    assert len(set(read({"a": a, "b": b}, np.arange(225.0)).input_hashes)) == 225


def test_a_rare_large_id_is_no_outlier():
    ids = IDS.copy()
    ids[7, 0] = 30_000
    assert outlier_rows(read(ids)).tolist() == [7]
    data = read({"ids": ids})
    assert not len(outlier_rows(data))
    assert fit_x_scaler(data, data.usable) is None


@pytest.mark.parametrize("length", [6, 100])
def test_equal_sequences_are_repeats_but_near_ids_are_not(length):
    rng, group = np.random.default_rng(0), np.arange(50).repeat(4)
    ids, y = rng.integers(30_000, size=(50, length))[group], Y[group] + 0.1 * Y
    order = rng.permutation(ROWS)
    blocks = uq.Splits().dependence(read({"ids": ids[order]}, y[order])).blocks
    assert_array_equal(blocks, pd.factorize(group[order])[0])
    near = (ids + np.arange(ROWS)[:, None] % 4)[order]
    assert uq.Splits().dependence(read(near, y[order])).blocks is not None
    assert uq.Splits().dependence(read({"ids": near}, y[order])).blocks is None


def test_a_few_ids_are_not_held_out_but_a_drift_is_found():
    x = {"kind": IDS[:, :1] % 8}
    assert uq.Splits().dependence(read(x)).blocks is None
    assert uq.Splits().dependence(read(y=Y + np.linspace(0, 5, ROWS))).is_serial
