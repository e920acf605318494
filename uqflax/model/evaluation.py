"""From predictions for held-out rows to evidence, and from that to `metrics.json`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from uqflax import scores
from uqflax.conformal.thresholds import rows_needed, shortfall
from uqflax.data.dataset import Dataset
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.independence import Independent
from uqflax.diagnostics.verdict import Verdict, judge
from uqflax.model.calibrating import Conformal, Fold
from uqflax.model.config import Config
from uqflax.model.overlap import Overlap
from uqflax.predictive import ClassPredictive

LEVELS = (0.68, 0.9, 0.95, 0.99)


def supported_levels(folds: Sequence[Fold], coverage: float) -> list[float]:
    rows = sum(len(fold.x) for fold in folds)
    return [level for level in sorted({*LEVELS, coverage}) if rows_needed(level) <= rows]


def evidence_of(
    p: Any, conformal: Conformal, levels: list[float], data: Dataset, rows: np.ndarray, **more: Any
) -> Evidence:
    """`p` is the calibrated prediction for these rows of the data."""
    schema, y, before = data.schema, data.truth(rows), p.uncalibrated()
    features = {} if schema.shape else dict(schema.frame(data.x[rows]).items())
    is_number = {feature.name: feature.categories is None for feature in schema.features}
    common = {
        "names": schema.targets,
        "lines": data.table.lines[rows],
        "joint_log_prob": p.joint_log_prob(y),
        "inputs": {name: column.to_numpy() for name, column in features.items() if is_number[name]},
        "groups": {
            n: c.fillna("missing").to_numpy(str) for n, c in features.items() if not is_number[n]
        },
        **more,
    }
    if isinstance(p, ClassPredictive):
        return ClassEvidence(
            classes=p.classes,
            y=data.y[rows, 0].astype(int),
            probs=p.probs,
            probs_before=before.probs,
            mutual_information=p.mutual_information if p.draws > 1 else None,
            sets={level: conformal.sets(level) for level in levels},
            thin_classes={level: conformal.thin_classes(level) for level in levels},
            **common,
        )
    bounds = {level: conformal.interval(level) for level in levels}
    arrays = {"y": y, "mean": p.mean, "std": p.std, "aleatoric_std": p.aleatoric_std}
    arrays |= {"pit": p.cdf(y), "pit_before": before.cdf(y), "log_prob": p.log_prob(y)}
    arrays |= {"crps": p.crps(y)} | ({"epistemic_std": p.epistemic_std} if p.draws > 1 else {})
    arrays |= {} if p.units.logged is None else {"median": p.quantile(0.5)}
    return RegressionEvidence(
        lower={level: p.as_matrix(lower) for level, (lower, _) in bounds.items()},
        upper={level: p.as_matrix(upper) for level, (_, upper) in bounds.items()},
        **{name: p.as_matrix(array) for name, array in arrays.items()},
        **common,
    )


def metrics_of(
    evidence: Evidence | None,
    config: Config,
    calibration_rows: int,
    coverage: float,
    draws: dict[str, Any],
    overlap: Overlap | None,
    accepts: Callable[[str], bool] | None = None,
) -> dict[str, Any]:
    """The scores and the verdict, with the metrics of the `draws`, which can break that."""
    chains = draws.get("convergence", {})
    broken = [chains["summary"]] if chains.get("is_broken") else []
    metrics = {"rows": 0} if evidence is None else _scores(evidence, calibration_rows, coverage)
    if evidence is None:
        sentence = "No rows were held out to check it on. Evaluate it on new rows."
        verdict = Verdict(
            "fail" if broken else "too little data", (*broken, sentence)[0], 0, (), ()
        )
    elif overlap and overlap.is_most and not broken:
        sentence = "Most of these rows trained or calibrated the model. Evaluate it on new rows."
        verdict = Verdict("too little data", sentence, len(evidence), (), ())
    else:
        is_later = config.splits.time_ordered and not config.splits.folds and overlap is None
        verdict = judge(
            evidence, broken, in_use=config.flags_in_use(), accepts=accepts, is_later=is_later
        )
    seen = {"rows_seen_in_fit": overlap.repeats} if overlap else {}
    return finite(metrics | {"verdict": verdict.to_json()}) | draws | seen


def _scores(evidence: Evidence, calibration_rows: int, coverage: float) -> dict[str, Any]:
    """By target, and at the top level for a single one. None marks what the rows cannot give."""
    by_target, extent = _by_target(
        dataclasses.replace(evidence, units=Independent.of(evidence).units)
    )
    for target in by_target:
        at = {
            level: target["levels"].get(level)
            or {"coverage": None, extent: None, "note": _why_unscored(calibration_rows, level)}
            for level in sorted({*LEVELS, coverage})
        }
        target |= {"coverage": at[coverage]["coverage"], extent: at[coverage][extent]}
        target |= {k: v for k, v in at[coverage].items() if k.startswith("worst_class")}
        target["levels"] = {f"{level:g}": values for level, values in at.items()}
    top = by_target[0] if len(by_target) == 1 else {"nll": float(-evidence.joint_log_prob.mean())}
    targets = dict(zip(evidence.names, by_target, strict=True))
    return {"rows": len(evidence), "level": coverage, **top, "targets": targets}


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _why_unscored(calibration_rows: int, level: float) -> str:
    if calibration_rows < (needed := rows_needed(level)):
        return shortfall(calibration_rows, level)
    return (
        f"The model can give {100 * level:g}% coverage, but scoring that out of fold needs "
        f"{needed} rows to rank each row among."
    )


def _by_target(e: Any) -> tuple[list[dict[str, Any]], str]:
    """Each target's scores with those of its `levels`, and the name of a region's extent."""
    if isinstance(e, ClassEvidence):
        levels = {
            level: scores.set_scores(sets, e.y, e.units)
            | scores.worst_class(sets, e.y, e.classes, e.units)
            | {"thin_classes": list(e.thin_classes.get(level, ()))}
            for level, sets in e.sets.items()
        }
        overall = scores.of_classes(e.y, e.probs, e.joint_log_prob, e.units)
        return [{**overall, "levels": levels}], "size"

    def of_target(t: int) -> dict[str, Any]:
        columns = (array[:, t] for array in (e.y, e.mean, e.std, e.log_prob, e.crps, e.pit))
        levels = {
            level: scores.interval_scores(
                e.lower[level][:, t], e.upper[level][:, t], e.y[:, t], e.units
            )
            for level in e.lower
        }
        return {**scores.of_numbers(*columns, units=e.units), "levels": levels}

    return [of_target(t) for t in range(len(e.names))], "width"
