import numpy as np
import pytest
from scipy import special

import uqflax as uq
from tests import small


def test_soft_labels_train_by_cross_entropy_and_are_scored_on_drawn_labels():
    x, _ = small.curve()
    probs = special.softmax(np.column_stack([2 * x, np.zeros(len(x))]), axis=1)
    model = small.fit(x, probs, likelihood=uq.Categorical(), recalibration="none")
    # Hard labels on this few rows would leave errors several times as large.
    assert np.abs(model.predict(x).probs - probs).mean() < 0.015
    new, _ = small.curve(2000, seed=1)
    truth = special.softmax(np.column_stack([2 * new, np.zeros(len(new))]), axis=1)
    metrics = model.evaluate(new, truth)
    expected = -(truth * np.log(model.predict(new).probs)).sum(axis=1).mean()
    assert metrics["nll"] == pytest.approx(expected, abs=3 * metrics["nll_se"])
    assert (metrics["labels_drawn"], metrics["verdict"]["status"]) == (True, "pass")
