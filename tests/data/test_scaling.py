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


@pytest.mark.parametrize("value", [5, 0.1])
def test_a_constant_column_is_ignored_and_measured_at_scale_one(value):
    column, scaler = fitted([value] * 3)
    assert not scaler.apply(column).any() and not scaler.finite.apply(column).any()
    assert scaler.apply(value + 1) == 0
    assert scaler.finite.apply(value + 1) == pytest.approx(1)


def test_merged_values_are_found():
    assert merged_columns(*fitted([0, 1, 2, 1e12])).tolist() == [True]
    assert merged_columns(*fitted([0, 1, 1, 1e3])).tolist() == [False]


def test_gaps_chunks_and_skipped_columns(monkeypatch):
    monkeypatch.setattr(scaling, "CHUNK_VALUES", 20)
    values = np.random.default_rng(0).normal(5, 3, (50, 2, 3))
    values[::3, 0, 0] = np.nan
    shift, scale = Scaler.fit(values, np.arange(50), skip=np.array([False, False, True]))
    assert shift == pytest.approx([*np.nanmean(values, (0, 1))[:2], 0])
    assert scale == pytest.approx([*np.nanstd(values, (0, 1))[:2], 1])
