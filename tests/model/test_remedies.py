import numpy as np
import pytest

import uqflax as uq
from tests import small
from uqflax.data.dataset import Dataset
from uqflax.data.splits import Split
from uqflax.diagnostics.findings import Setting
from uqflax.model.remedies import accepts, ruled_out_by

X, Y = small.curve()
LOGGED = {"scaling": uq.Scaling(log_targets="y")}
COUNTS = {"scaling": uq.Scaling(support="counts")}


@pytest.mark.parametrize(
    ("setting", "changes", "errors", "rows"),
    [
        (("log_targets", "y"), {}, np.ones(len(X)), 140),
        (("log_targets", "y"), {"likelihood": "student_t"}, None, 140),
        (("likelihood", "student_t"), {}, np.ones(len(X)), 140),
        (("likelihood", "student_t"), LOGGED, None, 140),
        (("log_targets", "y"), LOGGED, None, 140),
        (("log_targets", "y"), COUNTS, None, 140),
        (("support", "y=0:"), COUNTS, None, 140),
        (("support", "y=0:"), {}, np.ones(len(X)), 140),
        (("support", "y=0:"), {"likelihood": "full_covariance"}, None, 140),
        (("support", "y=0:"), {"recalibration": "cdf"}, None, 140),
        (("method", "mcmc"), {}, None, 10**7),
        (("folds", 5), {"splits": uq.Splits(calibration_fraction=0.2)}, None, 140),
        (("folds", 5), {}, None, 10),
        (("time_ordered", True), {"splits": uq.Splits(independent=True)}, None, 140),
    ],
)
def test_a_setting_is_accepted_unless_something_rules_it_out(model, setting, changes, errors, rows):
    def is_accepted(changes, errors, rows):
        data = Dataset.read(X, Y, errors=errors)
        config = small.config().replace(**{"splits": uq.Splits(folds=0)} | changes)
        split = Split(np.broadcast_to(0, rows), np.arange(2), np.arange(2), config.splits)
        fitted = {"config": config.resolve(data, [split]), "schema": data.schema, "split": split}
        return accepts(model.predictor.replace(**fitted), Setting(*setting))

    assert is_accepted({}, None, 140)
    assert not is_accepted(changes, errors, rows)


def test_streamed_data_and_few_groups_rule_flags_out():
    data = small.dataset(X, Y)
    assert ruled_out_by(data, uq.Hardware(), 200) == ()
    assert {"--folds", "--method=mcmc"} <= set(ruled_out_by(data, uq.Hardware(stream=True), 4))


@pytest.mark.parametrize("has_zero", [False, True])
def test_one_zero_in_training_rules_out_logs_even_after_loading(has_zero, tmp_path):
    rows = small.fit(X, Y).rows.train
    lowest = rows[Y[rows].argmin()]
    y = np.maximum(Y - Y[lowest], 0.01)
    y[lowest] *= not has_zero
    small.fit(X, y).save(tmp_path / "run")
    model, new_x = uq.load(tmp_path / "run"), small.curve(2000, seed=1)[0]
    p, skewed = model.predict(new_x), np.random.default_rng(0).choice([-0.5, 2], 2000, p=[0.8, 0.2])
    sentence = model.tested(new_x, np.maximum(p.mean + skewed * p.std, 0.01)).verdict.sentence
    assert "transformed target" in sentence
    assert ("--log_targets" in sentence) != has_zero
