import json

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from uqflax.data.schema import Schema
from uqflax.errors import InputError
from uqflax.tables.reader import as_table, read_table
from uqflax.tables.roles import Columns, Feature
from uqflax.tables.table import join

NAN = np.nan
ROWS = 40
MIXED = {"size": [1.5, NAN, 3.5, 4], "Kind": ["b", "None", "NA", "b "], "y": [1, 2, NAN, 4]}


def infer(data, target="y", **roles):
    return Schema.infer(as_table(data), Columns(target=target, **roles))


def with_column(name, cells):
    rng = np.random.default_rng(0)
    return {name: cells, "a": rng.normal(size=ROWS), "y": rng.normal(size=ROWS)}


def test_codes_and_expansion():
    schema, table = infer(MIXED), as_table(MIXED)
    assert schema.features == (Feature("size", None, True), Feature("Kind", ("b", "None"), True))
    codes = schema.codes(table)
    assert_array_equal(codes, [[1.5, 0], [NAN, 1], [3.5, NAN], [4, 0]])
    assert schema.input_names == ("Kind=b", "Kind=None", "size", "Kind missing", "size missing")
    assert schema.indicators.tolist() == [True, True, False, True, True]
    expected = [[1, 0, 1.5, 0, 0], [0, 1, NAN, 0, 1], [0, 0, 3.5, 1, 0], [1, 0, 4, 0, 0]]
    assert_array_equal(schema.expand(codes), expected)
    assert_array_equal(jax.jit(jax.vmap(lambda row: schema.expand(row, jnp)))(codes), expected)
    assert_array_equal(schema.target_values(table), [[1], [2], [NAN], [4]])


def test_gradients_reach_numbers_only():
    schema = infer(MIXED)
    gradient = jax.grad(lambda row: schema.expand(row, jnp).sum())(jnp.array([2.0, 1.0]))
    assert gradient.tolist() == [1, 0]


@pytest.mark.parametrize("seed", range(5))
def test_format_order_and_case_never_change_the_inputs(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(ROWS, 4)), columns=["b", "a", "c", "y"])
    frame = frame.assign(kind=rng.choice(["p", "q"], ROWS), flag=rng.random(ROWS) < 0.5)
    frame = frame.assign(level=rng.integers(3, size=ROWS))
    frame.loc[rng.integers(ROWS, size=3), ["a", "kind"]] = None
    other = frame[rng.permutation(frame.columns)].rename(columns=str.upper)
    other.astype({"LEVEL": float}).to_csv(tmp_path / "a.csv", sep=";", decimal=",")
    other.to_parquet(tmp_path / "a.parquet")
    tables = [as_table(frame), read_table(tmp_path / "a.csv"), read_table(tmp_path / "a.parquet")]
    schemas = [infer(table, categorical="level") for table in tables]
    expected = schemas[0].expand(schemas[0].codes(tables[0]))
    for schema in schemas:
        for table in tables:
            assert_array_equal(schema.expand(schema.codes(table)), expected)


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_json_round_trip(task):
    schema = infer(MIXED, task=task)
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema


@pytest.mark.parametrize(
    ("name", "cells", "why"),
    [
        ("Unnamed: 0", range(ROWS), "no name"),
        ("Sample Number", list(range(ROWS // 2)) * 2, "identifier"),
        ("galaxyID", range(7, 7 + ROWS), "identifier"),
        ("random_seed", [1, 2] * (ROWS // 2), "identifier"),
        ("star", [f"{3 * i:04}" for i in range(ROWS)], "identifier"),
        ("source", [2**62 + 4096 * i for i in range(ROWS)], "identifier"),
        ("star", [f"HD{i}" for i in range(ROWS)], "identifier"),
        ("run", range(100, 100 + ROWS), "row numbers"),
        ("Nummer", range(1, ROWS + 1), "row numbers"),
        ("Comments", ["ok", "broken"] * (ROWS // 2), "free text"),
        ("log", ["The nest was empty.", None] * (ROWS // 2), "free text"),
        ("laid", ["2007-11-11", "2007-11-12"] * (ROWS // 2), "dates"),
        ("laid", pd.date_range("2020", periods=ROWS), "dates"),
        ("g", [9.81] * ROWS, "constant"),
        ("site", ["here"] * ROWS, "constant"),
        ("spare", [None] * ROWS, "empty"),
    ],
)
def test_left_out_with_a_reason(name, cells, why):
    schema = infer(with_column(name, cells))
    assert schema.input_names == ("a",)
    assert why in schema.left_out[name]


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("year", range(1952, 1952 + ROWS)),
        ("Reynolds number", range(100, 100 + ROWS)),
        ("NO", [3, 5] * (ROWS // 2)),
        ("index", np.linspace(1.3, 1.6, ROWS)),
        ("treated", ["yes", None] * (ROWS // 2)),
        ("savings", ["< 100 DM", "< 100 DM", "101 - 500 DM", "> 500 DM"] * (ROWS // 4)),
    ],
)
def test_real_features_are_kept(name, cells):
    assert infer(with_column(name, cells)).left_out == {}


def test_asking_overrides_the_screening():
    schema = infer(with_column("id", range(ROWS)), features=("ID",))
    assert (schema.input_names, schema.left_out) == (("id",), {"a": "not in --features"})
    assert infer({"t": range(ROWS), "y": range(ROWS)}).input_names == ("t",)


def test_arrays_pass_through_in_order_without_a_copy():
    x = np.column_stack(
        [np.arange(ROWS), np.ones(ROWS), np.random.default_rng(0).random((ROWS, 10))]
    )
    schema = infer(join(as_table(x), as_table(x[:, 3], prefix="y")))
    inputs = schema.expand(schema.codes(as_table(x)))
    assert_array_equal(inputs, x)
    assert np.shares_memory(inputs, x)
    with pytest.raises(InputError, match=r"11 column.*12"):
        schema.codes(as_table(x[:, 1:]))


def test_arrays_after_a_fit_on_names_go_by_position():
    schema = infer({"b": [1, 2], "a": [3, 4], "y": [5, 6]})
    table = join(as_table([[7, 8]]), as_table([9], prefix="y"))
    assert schema.expand(schema.codes(table)).tolist() == [[8, 7]]
    assert schema.target_values(table).tolist() == [[9]]


def test_a_target_never_stands_in_for_a_feature_of_another_case():
    schema = infer({"t": [1, 2], "T": [3, 4]}, target="T")
    with pytest.raises(InputError, match="no column 't'"):
        schema.codes(as_table({"T": [3, 4]}))


@pytest.mark.parametrize(
    ("cells", "task", "classes", "indices"),
    [
        (["dog", "cat", None, "dog"], None, ("cat", "dog"), [1, 0, NAN, 1]),
        ([True, False, True, True], None, (False, True), [1, 0, 1, 1]),
        ([10.0, 2.0, NAN, 2.0], "classification", (2, 10), [1, 0, NAN, 0]),
    ],
)
def test_classes(cells, task, classes, indices):
    data = {"a": [1, 2, 3, 5], "y": cells}
    schema = infer(data, task=task)
    assert repr(schema.classes) == repr(classes)
    assert_array_equal(schema.target_values(as_table(data))[:, 0], indices)


def test_labels_that_differ_only_in_case_need_a_decision():
    data = {"gene": ["Aa", "AA", "NA", "Aa"], "y": [1, 2, 3, 4]}
    with pytest.raises(InputError, match=r"row 2, has 'AA'.*row 1 has 'Aa'.*--categorical"):
        infer(data)
    assert infer(data, categorical="gene").features[0].categories == ("AA", "Aa", "NA")


def test_new_tables_are_held_to_the_fit():
    schema = infer({"a": [1, 2, 4], "kind": ["thé", "café", "the\u0301"], "y": [1, 2, 3]})
    assert schema.codes(as_table({"KIND ": ["THÉ"], "A": [5], "z": ["?"]})).tolist() == [[5, 1]]
    with pytest.raises(InputError, match=r"'kind', row 2, has 'cafe'.*Did you mean 'café'"):
        schema.codes(as_table({"a": [1, 2], "kind": ["thé", "cafe"]}))
    with pytest.raises(InputError, match=r"'a', row 2.*no missing value"):
        schema.codes(as_table({"a": [1, NAN], "kind": ["thé", "thé"]}))


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["1", "2", "oops", "4"], r"'b', row 3, has 'oops'.*--missing='oops'"),
        (["1", "n.d.", "n.d.", "4"], "has 'n.d.' .and 1 more"),
        (["1 kg", "2 kg", "1 kg", "2 kg"], "no units"),
        (["(1.5)", "(2)", "(3)", "-4"], "brackets"),
        ([1, -np.inf, 3, 4], r"row 2.*infinite.*--missing=-inf"),
        ([1j, 2, 3, 4], "cannot be read as a number"),
    ],
)
def test_bad_cells_matter_only_in_columns_that_are_used(cells, message):
    data = {"a": [1, 2, 3, 5], "b": cells, "y": [1, 2, 3, 4]}
    with pytest.raises(InputError, match=message):
        infer(data)
    assert infer(data, drop="b").input_names == ("a",)


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"target": "sise"}, "Did you mean 'size'"),
        ({"target": ()}, "--target"),
        ({"features": ("size", "y")}, "'y' only once"),
        ({"drop": ("size", "Kind")}, "No column is left"),
        ({"target": ("y", "Kind")}, "only --target"),
        ({"target": "Kind", "task": "regression"}, "cannot be read as a number"),
        ({"errors": ("size", "Kind")}, "one column for each"),
        ({"task": "ranking"}, "task must be one of"),
    ],
)
def test_conflicting_roles(roles, message):
    with pytest.raises(InputError, match=message):
        infer(MIXED, **roles)


def test_a_target_of_garbled_numbers_is_not_taken_for_classes():
    with pytest.raises(InputError, match="neither a number nor a class"):
        infer({"a": range(ROWS), "y": [f"{i}.5±0.1" for i in range(ROWS)]})


def test_too_many_categories():
    with pytest.raises(InputError, match="limit of 1000"):
        infer({"a": range(1001), "y": range(1001)}, categorical="a")


def test_known_errors():
    data = {"a": [1, 2, 4], "y": [1, NAN, 3], "sd": [0.1, NAN, 0]}
    schema = infer(data, errors="sd")
    assert schema.input_names == ("a",)
    assert_array_equal(schema.error_values(as_table(data)), [[0.1], [NAN], [0]])
    for bad in (-1, NAN, np.inf):
        with pytest.raises(InputError, match="'sd', row 3"):
            schema.error_values(as_table(data | {"sd": [0.1, NAN, bad]}))
