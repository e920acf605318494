import numpy as np
import pytest

from uqflax.data.rare_classes import calibration_rows_for


@pytest.mark.parametrize(
    ("counts", "wanted"),
    [
        ([8955, 45], [0, 19]),
        ([8970, 30], [0, 9]),
        ([8990, 10, 0], [0, 0, 0]),
        ([800] * 11 + [30], [0] * 11 + [19]),
        ([45] * 200, [0] * 200),
    ],
)
def test_a_rare_class_calibrates_more_of_its_rows_if_it_can_spare_them(counts, wanted):
    assert calibration_rows_for(np.array(counts), 1 / 9).tolist() == wanted
    assert not calibration_rows_for(np.array(counts), 0).any()


@pytest.mark.parametrize("seed", range(20))
def test_few_rows_leave_training_however_many_classes_are_rare(seed):
    rng = np.random.default_rng(seed)
    counts = rng.lognormal(4, 1.5, rng.choice([3, 30, 1000])).astype(int)
    wanted = calibration_rows_for(counts, 0.1)
    assert (3 * wanted <= 2 * counts).all()
    assert np.maximum(wanted - 0.1 * counts, 0).sum() <= 0.03 * counts.sum()
