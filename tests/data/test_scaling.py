import jax
import numpy as np
import pytest

from uqflax.data import scaling
from uqflax.data.scaling import Scaler, merged_columns


def fitted(values):
    column = np.array(values, float)[:, None]
    return column, Scaler.fit(column, np.arange(len(column)))


@pytest.mark.parametrize(
    ("shift", "step"), [(1e40, 1e40), (2459000.12345, 1e-4), (1e-12, 1e-12), (1e200, 1e200)]
)
def test_any_magnitude_is_standardised_in_float64(shift, step):
    column, scaler = fitted(shift + step * np.arange(3))
    standard = scaler.to_float32(column)
    assert standard.ravel() == pytest.approx([-1.2247, 0, 1.2247], abs=5e-5)
    assert np.abs(scaler.undo(standard) - column).max() < 1e-5 * step


def test_only_the_training_rows_count():
    column = np.array([[0.0], [2.0], [100.0]])
    assert Scaler.fit(column, np.arange(2)).apply(column).ravel().tolist() == [-1, 1, 99]


@pytest.mark.parametrize(("value", "other"), [(5, 6), (0.1, 1e9), (1.7e-27, 3e-25), (0, 1e-9)])
def test_a_constant_column_is_ignored_but_any_other_value_is_far(value, other):
    _, scaler = fitted([value] * 3)
    new = np.array([[value], [np.float32(value)], [other]])
    assert not scaler.apply(new).any()
    assert scaler.for_distances(new).ravel().tolist() == [0, 0, 1]


def test_merged_values_are_found():
    assert merged_columns(*fitted([0, 1, 2, 1e12])).tolist() == [True]
    assert merged_columns(*fitted([0, 1, 1, 1e3])).tolist() == [False]


def test_gaps_chunks_and_skipped_columns(monkeypatch):
    monkeypatch.setattr(scaling, "CHUNK_VALUES", 20)
    values = np.random.default_rng(0).normal(5, 3, (50, 2, 3))
    values[::3, 0, 0] = np.nan
    shift, scale, *_ = Scaler.fit(values, np.arange(50), skip=np.array([False, False, True]))
    assert shift == pytest.approx([*np.nanmean(values, (0, 1))[:2], 0])
    assert scale == pytest.approx([*np.nanstd(values, (0, 1))[:2], 1])


def test_logs_are_undone_alike_in_numpy_and_jax():
    scaler = Scaler(np.array([1.0, 5.0]), np.array([2.0, 10.0]), logged=np.array([True, False]))
    values, standard = np.array([np.exp(3), -1005]), np.array([1.0, -101.0])
    slopes = np.log([2 * np.exp(3), 10])
    for wrap in (lambda method: method, jax.jit):
        assert wrap(Scaler.apply)(scaler, values) == pytest.approx(standard)
        assert wrap(Scaler.undo)(scaler, standard) == pytest.approx(values)
        assert wrap(Scaler.log_slope)(scaler, standard) == pytest.approx(slopes)
    assert isinstance(scaler.undo(standard), np.ndarray)


def test_moments_that_are_merged_from_chunks_are_those_of_the_whole(monkeypatch):
    monkeypatch.setattr("uqflax.data.scaling.CHUNK_VALUES", 40)
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4)) * [1, 1e-3, 1, 1] + [0, 1e6, 0, 0]
    x[:100, 2], x[:150, 3] = np.nan, 5  # Whole chunks are empty, or constant.
    rows = rng.permutation(300)[:250]
    scaler = Scaler.fit(x, rows)
    np.testing.assert_allclose(scaler.shift, np.nanmean(x[rows], axis=0), rtol=1e-12)
    np.testing.assert_allclose(scaler.scale, np.nanstd(x[rows], axis=0), rtol=1e-9)
