"""What a person is told of a `Model`, in the terminal and in its report."""

import dataclasses
from typing import Any

from uqflax.diagnostics.evidence import Evidence
from uqflax.report import Report


def facts_of(model: Any) -> dict[str, str]:
    """What was fitted, in words."""
    train, _, test = map(len, model.rows)
    facts = model.config.in_words()
    calibrate = f"{model.calibration_rows:,} to calibrate"
    if len(model.folds) > 1:
        calibrate = f"the same to calibrate by cross-fitting in {len(model.folds)} folds"
    facts["Rows"] = f"{train:,} to train, {calibrate}" + (f", {test:,} to test" if test else "")
    if "kept" in model.history:
        kept = model.history.step[model.history.kept]
        span = " to ".join(f"{step:,}" for step in sorted({kept.min(), kept.max()}))
        facts["Trained"] = f"to step {span}, of at most {model.config.training.steps:,}"
    then = "" if model.predictor.cdf_map is None else ", then a map of the CDF"
    return facts | {"Temperature": ", ".join(f"{t:.2f}" for t in model.temperature) + then}


def page_of(model: Any, evidence: Evidence | None, **parts: Any) -> Report:
    """The report on the model's metrics. Any earlier page lends it the pictures of the draws."""
    metrics, targets, facts = model.metrics, model.schema.targets, facts_of(model)
    if "loo" in metrics:
        facts["Leave-one-out"] = "{status}: {summary}".format(**metrics["loo"])
    chains = metrics.get("convergence")
    return dataclasses.replace(
        model.page if isinstance(model.page, Report) else Report(title=""),
        title=", ".join(targets[:5]) + (", ..." if targets[5:] else ""),
        verdict=model.verdict,
        evidence=evidence,
        metrics=None if evidence is None else metrics,
        facts=facts,
        notes=model.notes,
        history=model.history if "training_loss" in model.history else None,
        convergence=(chains["status"], chains["summary"]) if chains else None,
        **parts,
    )
