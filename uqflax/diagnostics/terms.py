"""Each prediction's term in each score, from which differences between models are paired."""

from typing import Any

import numpy as np

from uqflax import scores
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.scores import Terms


def terms_of(evidence: Evidence, coverage: float = 0.9) -> Terms:
    """(predictions, targets) floats whose means are the scores, and any (predictions,) `terms`.

    Some scores are no plain means, so join the evidence of folds first, and not their terms.
    Coverage and its extent are NaN if too few rows calibrated for them.
    """
    of_target: Any = _of_classes if isinstance(evidence, ClassEvidence) else _of_numbers
    by_target = []
    for t in range(len(evidence.names)):
        given = {name: values[:, t] for name, values in evidence.terms.items() if values.ndim > 1}
        given["aurc"] = scores.aurc_terms(*doubt_and_loss(evidence, t))
        by_target.append(scores.with_roots(of_target(evidence, t, coverage) | given))
    by_row = {name: values for name, values in evidence.terms.items() if values.ndim == 1}
    return {
        n: np.stack([each[n] for each in by_target], 1, dtype=float) for n in by_target[0]
    } | by_row


def doubt_and_loss(e: Any, target: int) -> tuple[np.ndarray, np.ndarray]:
    """(predictions,) what `scores.risk_coverage` takes, from some evidence."""
    if isinstance(e, ClassEvidence):
        return -e.probs.max(axis=1), e.probs.argmax(axis=1) != e.y
    return e.std[:, target], (e.y - e.mean)[:, target] ** 2


def detection_terms(test: Terms, unfamiliar: Terms) -> tuple[Terms, Terms]:
    """`scores.ood_terms` of two sets' "uncertainty", with the AUROCs of their other measures."""
    sides = scores.ood_terms(test["uncertainty"], unfamiliar["uncertainty"])
    for name in filter(test.__contains__, ("information", "distance")):
        values: tuple = test[name], unfamiliar[name]
        if not np.isnan(test[name]).all():  # as the information of a single draw is
            values = tuple(side["auroc"] for side in scores.ood_terms(*values))
        for side, terms in zip(sides, values, strict=True):
            side[f"{name}_auroc"] = terms
    return sides


def _of_classes(e: ClassEvidence, _: int, coverage: float) -> Terms:
    terms = scores.class_terms(e.y, e.probs, e.joint_log_prob)
    terms |= dict.fromkeys(("coverage", "size"), np.full(len(e), np.nan))
    if coverage in e.sets:
        terms |= scores.set_terms(e.sets[coverage], e.y)
    if e.probs_before is not None and "raw_nll" in e.terms:
        raw = scores.class_terms(e.y, e.probs_before, -e.terms["raw_nll"][:, 0])
        terms |= {f"raw_{name}": values for name, values in raw.items()}
    return terms


def _of_numbers(e: RegressionEvidence, t: int, coverage: float) -> Terms:
    terms = {
        "nll": -e.log_prob[:, t],
        "mse": (e.y[:, t] - e.mean[:, t]) ** 2,
        "crps": e.crps[:, t],
        "calibration_error": scores.coverage_gaps(e.pit[:, t]),
        **dict.fromkeys(("coverage", "width"), np.full(len(e), np.nan)),
    }
    if coverage in e.lower:
        terms |= scores.interval_terms(e.lower[coverage][:, t], e.upper[coverage][:, t], e.y[:, t])
    if e.pit_before is not None:
        terms["raw_calibration_error"] = scores.coverage_gaps(e.pit_before[:, t])
    return terms
