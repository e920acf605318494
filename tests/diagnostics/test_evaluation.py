import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

from uqflax.diagnostics import ClassEvidence, Evaluation, RegressionEvidence, judge
from uqflax.diagnostics.evaluation import score_evidence


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
def test_stored_metrics_come_back_unchanged(stored):
    metrics = json.loads((Path(__file__).parents[1] / f"model/{stored}/metrics.json").read_text())
    evaluation = Evaluation.from_metrics(metrics, targets=("energy",))
    assert json.dumps(evaluation.metrics) == json.dumps(metrics)
    assert not {"verdict", "convergence"} & evaluation.scores.keys()


def test_regression_is_scored_by_target_with_a_note_for_a_level_that_it_lacks():
    y = np.array([[1.0, 2], [-1, -2], [3, 6], [-3, -6]])
    bounds = {"lower": {0.9: np.full((4, 2), -2.0)}, "upper": {0.9: np.full((4, 2), 2.0)}}
    evidence = RegressionEvidence.from_gaussian(y, 0 * y, 1, names=["a", "b"], **bounds)
    scores = score_evidence(evidence, 0.9, {0.99: "Too few.", 0.9: "Unused."}, None)
    a, b = scores["targets"].values()
    assert (a["rmse"], b["rmse"]) == pytest.approx((5**0.5, 20**0.5))
    assert (a["coverage"], a["width"]) == (0.5, 4)
    assert list(a["levels"]) == ["0.9", "0.99"] and "note" not in a["levels"]["0.9"]
    assert a["levels"]["0.99"] == {"coverage": None, "width": None, "note": "Too few."}
    assert scores["nll"] == pytest.approx(np.log(2 * np.pi) + 12.5) and "rmse" not in scores


def test_one_target_is_at_the_top_level_and_an_infinite_score_is_none():
    sets = {0.9: np.array([[True, False], [True, False]])}
    evidence = ClassEvidence.from_probs([0, 1], [0.0, 0.0], sets=sets)
    scores = score_evidence(evidence, 0.9, {}, None)
    assert (scores["accuracy"], scores["nll"], scores["size"]) == (0.5, None, 1)
    assert (scores["worst_class"], scores["worst_class_coverage"]) == (1, 0)


def test_a_p_value_that_is_not_a_number_survives_saving():
    verdict = judge(RegressionEvidence.from_gaussian([0], [0], 1), ["Diverged.", "Stuck."])
    checks = tuple(dataclasses.replace(check, p_value=np.nan) for check in verdict.checks)
    verdict = dataclasses.replace(verdict, checks=checks * 2)
    metrics = Evaluation(targets=("y",), verdict=verdict, scores={"rows": 1}).metrics
    loaded = Evaluation.from_metrics(json.loads(json.dumps(metrics, allow_nan=False)), targets=())
    assert loaded.verdict.further_failures == ["Stuck.", "Diverged.", "Stuck."]
