"""What W&B is sent. docs/logging.md lists the keys, which scripts/wandb_dashboard.py shares."""

import re
from typing import Any

import numpy as np

from uqflax.engine.listeners import Block
from uqflax.report import Report

STEP, THROUGHPUT = "total_step", "throughput/replica_steps_per_second"
ENSEMBLE, MEMBERS, SCORES, CONFORMAL = "ensemble", "members", "scores", "conformal"
CALIBRATION, VERDICT, PICTURES, TABLES = "calibration", "verdict", "pictures", "tables"
MAX_TARGETS = 20
OF_CALIBRATION = ("calibration_error", "ece", "z_mean", "z_std")

Row = dict[str, Any]


def curves(block: Block, members: set[str]) -> Row:
    """The ensemble's values in one block, and those of the named members."""
    row: Row = {STEP: int(block.total_step), "stage": int(block.stage)}
    row[THROUGHPUT] = float(block.replica_steps_per_second)
    row[f"{ENSEMBLE}/active"] = len(block.names)
    shown = {i: _slug(name) for i, name in enumerate(block.names) if name in members}
    for key, given in block.values.items():
        values = np.asarray(given, float)
        finite = values[np.isfinite(values)]
        finite = finite if finite.size else np.array([np.nan])
        for end, value in {"": finite.mean(), "_min": finite.min(), "_max": finite.max()}.items():
            row[f"{ENSEMBLE}/{key}{end}"] = float(value)
        row |= {f"{MEMBERS}/{key}/{name}": float(values[i]) for i, name in shown.items()}
    return row


def results(model: Any) -> Row:
    """Numbers, sentences, pictures, and tables as lists of rows."""
    metrics, verdict = model.metrics, model.metrics["verdict"]
    targets = metrics.get("targets", {})
    row = _scores(metrics)
    for name in list(targets)[:MAX_TARGETS] if len(targets) > 1 else ():
        row |= {f"{key}/{_slug(name)}": value for key, value in _scores(targets[name]).items()}
    row[f"{CALIBRATION}/temperature"] = float(np.mean(model.temperature))
    row[f"{VERDICT}/passed"] = int(verdict["status"] == "pass")
    row[f"{VERDICT}/failed_checks"] = sum(check["failed"] for check in verdict["checks"])
    for part in (VERDICT, "convergence", "loo"):
        row |= {f"{part}/{key}": value for key, value in _scalars(metrics.get(part, {})).items()}
    tables = {
        "scores": [{"target": name, **_scalars(scores)} for name, scores in targets.items()],
        "conformal": [
            {"target": name, "level": float(level), **_scalars(at)}
            for name, scores in targets.items()
            for level, at in scores["levels"].items()
        ],
        "checks": verdict["checks"],
    }
    row |= {f"{TABLES}/{name}": rows for name, rows in tables.items() if rows}
    return row | (_pictures(model.page, len(targets) > 1) if isinstance(model.page, Report) else {})


def _scores(scores: Row) -> Row:
    row = {
        f"{CALIBRATION if key.removesuffix('_se') in OF_CALIBRATION else SCORES}/{key}": value
        for key, value in _numbers(scores).items()
    }
    for level, at in scores.get("levels", {}).items():
        percent = _slug(f"{100 * float(level):g}")  # To W&B, a dot in a key means nesting.
        row |= {f"{CONFORMAL}/{key}_{percent}": value for key, value in _numbers(at).items()}
    return row


def _pictures(report: Report, by_target: bool) -> Row:
    found = {}
    for section in report.sections:
        target = section.target if by_target else None
        for i, row in enumerate(section.rows):
            for picture in row.pictures:
                # Later rows repeat titles, and what follows a "·" differs between runs.
                parts = [row.heading if i else "", picture.title.split(" · ")[0], target]
                found["/".join([PICTURES, *(_slug(p).lower() for p in parts if p)])] = picture
    return found


def _scalars(values: Row) -> Row:
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
    return {key: value for key, value in plain.items() if isinstance(value, int | float | str)}


def _numbers(scores: Row) -> Row:
    """Less the worst class's label, which may look like a score."""
    return {key: value for key, value in _scalars(scores).items() if key != "worst_class"}


def _slug(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")
