import numpy as np
import pytest

from uqflax import InputError, Splits


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        (60, [36, 12, 12]),
        (100, [60, 20, 20]),
        (700, [500, 100, 100]),
        (2000, [1600, 200, 200]),
        (10**6, [960_000, 20_000, 20_000]),
    ],
)
def test_every_row_has_one_use(rows, sizes):
    parts = Splits().divide(np.arange(rows), 0)
    assert list(map(len, parts)) == sizes
    assert (np.sort(np.concatenate(parts)) == np.arange(rows)).all()


def test_the_seed_sets_the_split():
    first, again, other = (Splits().divide(np.arange(100), seed).test for seed in (0, 0, 1))
    assert first.tolist() == again.tolist() != other.tolist()


def test_fractions_are_kept_or_refused():
    splits = Splits(test_fraction=0, calibration_fraction=0.5)
    assert list(map(len, splits.divide(np.arange(100), 0))) == [50, 50, 0]
    with pytest.raises(InputError, match="Too few rows: 100 leave 0 for training"):
        splits.replace(test_fraction=0.6).divide(np.arange(100), 0)


def test_small_tables_are_cross_fitted_unless_a_fraction_is_given():
    assert [Splits().resolve(rows).folds for rows in (499, 500)] == [5, 0]
    for given in ({"test_fraction": 0.1}, {"calibration_fraction": 0.0}, {"folds": 0}):
        assert Splits(**given).resolve(100).folds == 0
    assert list(map(len, Splits().resolve(100).divide(np.arange(100), 0))) == [100, 0, 0]
