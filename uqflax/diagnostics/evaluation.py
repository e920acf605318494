"""All that is known of how good a model is. The report, the terminal and W&B only show it."""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd

from uqflax.data.reduction import MANY_TARGETS
from uqflax.diagnostics.combinations import covered
from uqflax.diagnostics.elpd import Loo
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.response import Response
from uqflax.diagnostics.verdict import Verdict
from uqflax.scores import interval_scores, of_classes, of_numbers, set_scores, worst_class

Scores = dict[str, Any]  # by name, as in metrics.json
WORST_CLASS = "worst_class", "worst_class_coverage", "worst_class_coverage_se", "worst_class_rows"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation:
    """A model's scores and verdict on held-out rows, and the state of its posterior draws."""

    targets: tuple[str, ...]
    verdict: Verdict
    scores: Scores  # from `score_evidence`, or {"rows": 0}
    evidence: Evidence | None = None  # the rows behind both, which are not saved
    sets: Scores = dataclasses.field(default_factory=dict)  # by name, as in metrics.json

    has_posterior: bool = False  # whether the draws are of a posterior, and not ensemble members
    convergence: Scores | None = None  # status, summary and any figures, as in metrics.json
    loo: Scores | None = None  # likewise
    chains: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # (chains, draws)
    pointwise_loo: Loo | None = None
    loo_lines: np.ndarray | None = None  # in the user's file, of the rows in `pointwise_loo`

    responses: tuple[Response, ...] = ()  # of a few targets, to their main inputs
    response_notes: tuple[str, ...] = ()

    history: pd.DataFrame | None = None  # member, step, training_loss; maybe validation_nll, kept
    facts: dict[str, str] = dataclasses.field(default_factory=dict)  # what was fitted, in words
    notes: tuple[str, ...] = ()  # what the fit had to settle for
    stack: Scores | None = None  # its "candidates", and the rows that they were "weighed_on"
    saved_report: str | None = None  # a loaded run's page, which stands in for its evidence

    @functools.cached_property
    def metrics(self) -> Scores:
        """What metrics.json holds."""
        parts = {"convergence": self.convergence, "loo": self.loo, "sets": self.sets or None}
        parts["stack"] = self.stack
        assessed = {name: figures for name, figures in parts.items() if figures is not None}
        return non_finite_to_none(self.scores | {"verdict": self.verdict.to_json()} | assessed)

    @classmethod
    def from_metrics(cls, metrics: Scores, **other_fields: Any) -> Self:
        """From a saved metrics.json, and the fields that it does not hold, such as `targets`."""
        scores = dict(metrics)
        verdict = Verdict.from_json(scores.pop("verdict"))
        names = "convergence", "loo", "sets", "stack"
        parts = {name: scores.pop(name) for name in names if name in scores}
        return cls(verdict=verdict, scores=scores, **parts | other_fields)


def score_evidence(
    evidence: Evidence, coverage: float, unscored: Mapping[float, str], units: np.ndarray | None
) -> Scores:
    """Each target's scores, and at the top level too if there is only one. None is undefined.

    Args:
        coverage: The level whose coverage, and width or size, stand beside the other scores.
        unscored: Levels to list even if the evidence has no intervals or sets there, and why not.
        units: (rows,) labels of dependent rows, from `find_independent_rows`, for standard errors.
    """
    if isinstance(evidence, ClassEvidence):
        extent, by_target = "size", [_classification_scores(evidence, units)]
    else:
        assert isinstance(evidence, RegressionEvidence)
        extent = "width"
        by_target = [_regression_scores(evidence, t, units) for t in range(len(evidence.names))]
    blank = {level: {"coverage": None, extent: None, "note": n} for level, n in unscored.items()}

    targets = {}
    for name, (overall, by_level) in zip(evidence.names, by_target, strict=True):
        levels = blank | by_level
        headline = ("coverage", extent, *WORST_CLASS)
        targets[name] = {
            **overall,
            "levels": {f"{level:g}": levels[level] for level in sorted(levels)},
            **{key: levels[coverage][key] for key in headline if key in levels[coverage]},
        }
    joint: Scores = {"nll": float(-evidence.joint_log_prob.mean())}
    if isinstance(evidence, RegressionEvidence) and len(targets) >= MANY_TARGETS:
        joint |= _curve_scores(evidence)
    top = targets[evidence.names[0]] if len(targets) == 1 else joint
    counts = {"rows": len(evidence)}
    if evidence.has_positions:
        counts = {"rows": len(pd.unique(evidence.lines)), "positions": len(evidence)}
    return non_finite_to_none({**counts, "level": coverage, **top, "targets": targets})


def non_finite_to_none(value: Any) -> Any:
    """A copy of nested dicts and lists that JSON can hold, since it has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: non_finite_to_none(item) for key, item in value.items()}
    if isinstance(value, list):
        return [non_finite_to_none(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _curve_scores(evidence: RegressionEvidence) -> Scores:
    """What holds for many targets together. Both coverages are of 90% intervals."""
    sums, in_band = evidence.combined.get("sums"), evidence.in_band
    return {
        "sum_coverage": None if sums is None else covered(sums),
        "band_coverage": None if in_band is None else float(in_band.mean()),
    }


def _regression_scores(
    evidence: RegressionEvidence, target: int, units: np.ndarray | None
) -> tuple[Scores, dict[float, Scores]]:
    """One target's scores, and those of its intervals by level."""
    arrays = evidence.y, evidence.mean, evidence.std, evidence.log_prob, evidence.crps, evidence.pit
    y = evidence.y[:, target]
    by_level = {
        level: interval_scores(lower[:, target], evidence.upper[level][:, target], y, units)
        for level, lower in evidence.lower.items()
    }
    return of_numbers(*(array[:, target] for array in arrays), units=units), by_level


def _classification_scores(
    evidence: ClassEvidence, units: np.ndarray | None
) -> tuple[Scores, dict[float, Scores]]:
    """The scores of the probabilities, and those of the sets by level."""
    by_level = {
        level: set_scores(sets, evidence.y, units)
        | worst_class(sets, evidence.y, evidence.classes, units)
        | {"thin_classes": list(evidence.thin_classes.get(level, ()))}
        for level, sets in evidence.sets.items()
    }
    for scores in by_level.values() if evidence.has_positions else ():
        is_worst = evidence.y == evidence.classes.index(scores["worst_class"])
        scores["worst_class_rows"] = len(pd.unique(evidence.lines[is_worst]))
    return of_classes(evidence.y, evidence.probs, evidence.joint_log_prob, units), by_level
