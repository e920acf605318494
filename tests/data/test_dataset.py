import numpy as np
import pandas as pd
import pytest

import uqflax as uq
from tests import small
from uqflax.data.dataset import Dataset


def test_every_way_to_give_the_data_is_the_same_data(tmp_path):
    frame = small.table().round(6)
    frame.to_csv(tmp_path / "runs.csv", index=False)
    x, y = frame[["mass", "radius"]], frame.energy
    ways = (
        (x, y),
        (x.to_numpy(), y.tolist()),
        (frame, "energy"),
        (tmp_path / "runs.csv", ["energy"]),
    )
    (fingerprint,) = {small.dataset(*way).fingerprint for way in ways}
    assert fingerprint != small.dataset(x[::-1], y[::-1]).fingerprint
    assert small.dataset(x, y).schema.is_flat
    assert not small.dataset(x, y.to_frame()).schema.is_flat


def test_rows_with_no_target_are_left_out_with_a_note():
    x, y = small.curve(12)
    y[[2, 5]] = np.nan
    data = small.dataset(x, y)
    assert data.usable.tolist() == [0, 1, 3, 4, 6, 7, 8, 9, 10, 11]
    assert data.notes == ("Left out 2 row(s) with no target: row 3, 6.",)


def test_further_targets_are_matched_by_name():
    frame = small.table().assign(spin=np.linspace(0, 1, small.ROWS))
    data = small.dataset(frame, ["energy", "spin"])
    for given in (
        (frame.iloc[:, ::-1],),
        (frame, frame[["spin", "energy"]]),
        (frame, ["energy", "spin"]),
    ):
        assert Dataset.read_like(data.schema, *given).fingerprint == data.fingerprint


def test_labels_keep_their_type():
    x, y = small.curve(20)
    for labels in (y > 50, small.labels(y)):
        assert small.dataset(x, labels).truth(np.arange(20)).tolist() == labels.tolist()


def test_row_hashes_tell_rows_apart():
    grid = np.mgrid[-5:5, -5:5, -5:5].reshape(3, -1).T
    assert len(set(small.dataset(grid[:, :2], grid[:, 2]).row_hashes)) == 1000


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (np.eye(5), np.arange(4), "x has 5 rows but y has 4"),
        (np.eye(3), [1, 2, np.inf], "infinite"),
        (np.full((3, 2, 2), np.nan), [1, 2, 3], "finite numbers"),
        (pd.DataFrame({"a": [1, 3]}), pd.Series([1, 2], index=[1, 0]), "different pandas indexes"),
    ],
)
def test_data_that_cannot_be_paired_are_refused(x, y, message):
    with pytest.raises(uq.InputError, match=message):
        small.dataset(x, y)
