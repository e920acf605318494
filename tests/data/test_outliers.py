import numpy as np
import pytest

from uqflax.data import outliers as module
from uqflax.data.outliers import find_outliers

HONEST = {
    "uniform": lambda rng, shape: rng.uniform(-2, 2, shape),
    "normal": lambda rng, shape: rng.normal(5, 2, shape),
    "skewed": lambda rng, shape: rng.lognormal(size=shape),
    "heavy": lambda rng, shape: rng.standard_t(3, shape),
    "sparse": lambda rng, shape: (rng.random(shape) < 0.05) * rng.lognormal(size=shape),
    "counts": lambda rng, shape: rng.poisson(0.3, shape).astype(float),
    "switch": lambda rng, shape: (rng.random(shape) < 0.2).astype(float),
    "gaps": lambda rng, shape: np.where(rng.random(shape) < 0.5, np.nan, rng.normal(size=shape)),
}


def cells(found):
    return list(zip(found.rows.tolist(), found.columns.tolist(), strict=True))


@pytest.mark.parametrize("kind", HONEST)
@pytest.mark.parametrize("rows", [200, 5000])
def test_honest_columns_seldom_have_outliers(kind, rows):
    found = find_outliers(HONEST[kind](np.random.default_rng(0), (rows, 100)))
    assert found is None or (kind in ("heavy", "sparse") and len(found.rows) <= 3)


@pytest.mark.parametrize("kind", HONEST)
def test_outliers_of_any_size_are_found_at_both_ends(kind):
    x = HONEST[kind](np.random.default_rng(0), (2000, 3))
    x[[3, 5, 8, 13], 0], x[8, 2] = [-9999, 1e30, -9999, 99999], -1e300
    found = find_outliers(x)
    assert cells(found) == [(3, 0), (5, 0), (8, 0), (8, 2), (13, 0)]
    others = np.delete(x[:, 0], [3, 5, 8, 13])
    assert found.bounds().tolist() == [
        [np.nanmin(others), -np.inf, np.nanmin(np.delete(x[:, 2], 8))],
        [np.nanmax(others), np.inf, np.inf],
    ]


@pytest.mark.parametrize("kind", ["uniform", "normal"])
def test_twenty_sds_are_outlying_and_six_are_not(kind):
    x = HONEST[kind](np.random.default_rng(0), (1000, 2))
    x[7] = x.mean(axis=0) + [20, 6] * x.std(axis=0)
    assert cells(find_outliers(x)) == [(7, 0)]


@pytest.mark.parametrize(
    "column",
    [
        [0.0] * 999 + [5000.0],  # a rare switch
        [0.0] * 990 + [1, 1, 2, 3, 5, 8, 13, 21, 34, 9000],  # too sparse to judge
        [*np.linspace(0, 1, 900), *np.linspace(1000, 1001, 100)],  # two populations
        [0, 1, 2, 1e12],
        [np.nan] * 100,
    ],
)
def test_these_hold_no_outliers(column):
    assert find_outliers(np.array(column, float)[:, None]) is None


def test_a_step_of_a_sequence_is_found_in_any_chunk(monkeypatch):
    monkeypatch.setattr(module, "CHUNK_VALUES", 10)
    x = np.random.default_rng(0).normal(size=(3000, 6, 2)).astype(np.float32)
    x[[10, 2990], [4, 0], 1] = -9999
    assert cells(find_outliers(x)) == [(10, 1), (2990, 1)]


@pytest.mark.parametrize("kind", HONEST)
@pytest.mark.parametrize("count", [21, 200, 450])
def test_a_repeated_far_value_is_an_outlier_in_any_minority(kind, count):
    x = HONEST[kind](np.random.default_rng(0), (2000, 2))
    x[:count, 0], x[:count, 1], x[count : 2 * count, 1], x[-1, 1] = -9999, -32768, 99999, 1e30
    found = find_outliers(x)
    assert found.rows[found.columns == 0].tolist() == list(range(count))
    assert found.rows[found.columns == 1].tolist() == [*range(2 * count), 1999]


def test_a_grid_of_decades_has_no_outliers():
    assert find_outliers(np.repeat([0.001, 0.01, 0.1, 1], 100)[:, None]) is None
