import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from uqflax.errors import InputError
from uqflax.tables.reader import Reading, as_table, read_table
from uqflax.tables.table import join


@pytest.mark.parametrize("make", [list, np.array, jnp.array, pd.DataFrame])
def test_arrays_get_names_and_remember_it(make):
    table = as_table(make([[1.0, 2.0], [3.0, 4.0]]))
    assert table.names == table.unnamed == ("x0", "x1")
    assert table.numbers("x1").values.tolist() == [2, 4]
    assert table.where(1) == "row 2"


def test_names_of_targets():
    assert as_table([1, 2], prefix="y").names == ("y",)
    assert as_table([[1, 2]], prefix="y").names == ("y0", "y1")
    assert as_table(pd.Series([1, 2], name="mass"), prefix="y").unnamed == ()


def test_a_mask_means_missing():
    table = as_table(np.ma.array([1, 2, 3], mask=[False, True, False]))
    np.testing.assert_array_equal(table.numbers("x0").values, [1, np.nan, 3])


@pytest.mark.parametrize(
    "cells",
    [
        ["1", "-200", "-200.0", "-999.9"],
        np.float32([1, -200, -200, -999.9]),
        pd.Series([1, -200, None, None], dtype="Int64"),
    ],
)
def test_sentinels_match_by_value(cells):
    table = as_table({"a": cells}, Reading(missing=("-200", "-999,9")))
    np.testing.assert_array_equal(table.numbers("a").values, [1, np.nan, np.nan, np.nan])
    assert float(table.frame["a"][1]) == -200


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.zeros((2, 2, 2)), r"shape \(2, 2, 2\)"),
        (3.0, r"shape \(\)"),
        ([[1, 2], [3]], "differ in length"),
        ({"a": [1, 2], "b": [1]}, "a has 2, b has 1"),
        ({"a": pd.Series([1, 2]), "b": pd.Series([1, 2], index=[1, 0])}, "indexes"),
        (np.zeros((0, 3)), "0 rows"),
        (np.zeros((1, 20_001)), "limit"),
    ],
)
def test_unusable_data_is_refused(data, message):
    with pytest.raises(InputError, match=message):
        as_table(data)


def test_join_is_by_position():
    x = pd.DataFrame({"a": [1, 2, 3]}, index=[2, 0, 1])
    table = join(as_table(x), as_table([10, 20, 30], prefix="y"))
    assert table.frame.to_numpy().tolist() == [[1, 10], [2, 20], [3, 30]]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        ([1, 2], "3 rows but y has 2"),
        (pd.Series([1, 2, 3]), "indexes"),
        ({"a": [1, 2, 3]}, "column 'a'"),
    ],
)
def test_join_refuses_doubtful_pairs(y, message):
    x = as_table(pd.DataFrame({"a": [1, 2, 3]}, index=[2, 0, 1]))
    with pytest.raises(InputError, match=message):
        join(x, as_table(y, prefix="y"))


def test_parquet_keeps_long_integers_and_a_named_index(tmp_path):
    frame = pd.DataFrame({"t": [0.5, 1.5], "id": pd.array([2**62 + 1, None], dtype="Int64")})
    frame.set_index("t").to_parquet(tmp_path / "a.PARQUET")
    table = read_table(tmp_path / "a.PARQUET")
    assert table.names == ("t", "id")
    assert table.frame["id"][0] == 2**62 + 1


def test_npz(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.eye(2), kind=np.array([b"p", b"q"]))
    table = read_table(tmp_path / "a.npz")
    assert table.frame.to_dict("list") == {"x_0": [1, 0], "x_1": [0, 1], "kind": ["p", "q"]}


def test_npz_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([{}, {}]))
    with pytest.raises(InputError, match="Python objects"):
        read_table(tmp_path / "a.npz")


@pytest.mark.parametrize("name", ["a.npz", "a.parquet", "a.csv.gz", "a.xlsx"])
def test_unreadable_files_are_named(tmp_path, name):
    (tmp_path / name).write_text("not what it claims to be")
    for path in (tmp_path / name, tmp_path / "absent" / name, tmp_path):
        with pytest.raises(InputError, match=path.name):
            read_table(path)
