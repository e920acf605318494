import numpy as np
import pytest

import uqflax as uq
from tests import small

VARYING = [uq.Gaussian(), uq.StudentT(), uq.GaussianMixture(), uq.FullCovariance()]


@pytest.mark.parametrize("likelihood", VARYING, ids=lambda each: type(each).__name__)
def test_no_rating_gets_a_probability_above_one(likelihood):
    rating = np.arange(60.0) % 4
    adapted = likelihood.adapted(np.c_[rating, np.linspace(0, 1, 60)], np.ones(2))
    p = adapted.parameters(np.full(adapted.outputs(2) + adapted.shared(2), -20, "f4"), 2)
    assert adapted.floors == (0.5, 0)
    assert np.exp(adapted.log_prob(p, adapted.mean(p))[0]) < 1


def test_a_fine_grid_and_a_few_rows_have_no_floor():
    for values in np.arange(500.0) % 50, np.arange(12.0):
        assert uq.Gaussian().adapted(values[:, None], np.ones(1)).floors == (0,)


def test_a_fit_to_ratings_keeps_its_floor_when_saved(tmp_path, monkeypatch):
    x, _ = small.curve()
    model = small.fit(x, [10, 20] * np.round(x), recalibration="none")
    monkeypatch.setattr("uqflax.report.page.render", lambda *_, **__: "")
    model.save(tmp_path / "run")
    p = uq.load(tmp_path / "run", likelihood=uq.Gaussian()).predict(x)
    assert p.aleatoric_std.min(axis=0) == pytest.approx([5, 10], rel=0.05)
