"""What goes under which key in W&B. docs/scaling.md lists them, and the dashboard shares them."""

import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from uqflax.diagnostics.evaluation import Evaluation, Scores
from uqflax.engine.callbacks import Block
from uqflax.model.evaluate import COVERAGE
from uqflax.model.model import Model
from uqflax.plots.shift import mean_over_sets
from uqflax.report.comparison import ComparisonReport
from uqflax.report.page import Report, report_for
from uqflax.report.set_tables import MAIN, OOD, by_target, frame_of

Row = dict[str, Any]  # what one call logs, by key

STEP, THROUGHPUT = "total_step", "throughput/replica_steps_per_second"
ENSEMBLE, MEMBERS, SCORES, CONFORMAL = "ensemble", "members", "scores", "conformal"
CALIBRATION, VERDICT, PICTURES, TABLES = "calibration", "verdict", "pictures", "tables"
SHIFTED, OOD_SETS, DURING, FILES = "shifted", "ood", "during", "files"
LABEL = "label"  # of the config: the name of a study's method, or else the method
CALIBRATION_SCORES = "calibration_error", "ece", "z_mean", "z_std"

MAX_TARGETS, MAX_SETS = 20, 20  # that get keys of their own


class File(NamedTuple):
    name: str
    text: str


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


def scores_so_far(block: Block, scores: dict[str, float]) -> Row:
    """Those taken during training, whose names are such as "rotate_3/accuracy"."""
    keys = ("/".join([DURING, *map(_slug, name.split("/"))]) for name in scores)
    return {STEP: int(block.total_step), **dict(zip(keys, scores.values(), strict=True))}


def last_row(model: Model | None, given: pd.DataFrame | ComparisonReport | None) -> Row:
    """A model's results, or those that a comparison gives in their place."""
    if isinstance(given, ComparisonReport):
        return _comparison_keys(given)
    assert model is not None
    row = _evaluation_keys(model.evaluation) if given is None else _seed_keys(given)
    return row | {f"{CALIBRATION}/temperature": float(np.mean(model.temperature))}


def _evaluation_keys(evaluation: Evaluation) -> Row:
    """Numbers, sentences, pictures, and tables as lists of rows."""
    metrics, verdict = evaluation.metrics, evaluation.verdict
    targets = metrics.get("targets", {})
    row = _score_keys(metrics)
    for name in list(targets)[:MAX_TARGETS] if len(targets) > 1 else ():
        row |= {f"{key}/{_slug(name)}": value for key, value in _score_keys(targets[name]).items()}
    row[f"{VERDICT}/passed"] = int(verdict.status == "pass")
    row[f"{VERDICT}/failed_checks"] = sum(check.failed for check in verdict.checks)
    for part in (VERDICT, "convergence", "loo"):
        row |= {f"{part}/{key}": value for key, value in _scalars(metrics.get(part, {})).items()}
    tables = {
        "scores": [{"target": name, **_scalars(scores)} for name, scores in targets.items()],
        "conformal": [
            {"target": name, "level": float(level), **_scalars(at_level)}
            for name, scores in targets.items()
            for level, at_level in scores["levels"].items()
        ],
        "checks": metrics["verdict"]["checks"],
    }
    row |= {f"{TABLES}/{name}": rows for name, rows in tables.items() if rows}
    row |= _set_keys(frame_of(evaluation.sets)) if evaluation.sets else {}
    return row | (_picture_keys(report_for(evaluation)) if evaluation.saved_report is None else {})


def _seed_keys(scores: pd.DataFrame) -> Row:
    """From one method's and seed's rows of a comparison's `by_seed`, under the keys of a fit."""
    test, row = scores[scores.kind == "test"], Row()
    for own in test.drop(columns=["seed", "severity"]).head(MAX_TARGETS).to_dict("records"):
        numbers = {k: v for k, v in own.items() if isinstance(v, int | float) and not np.isnan(v)}
        level = {key: numbers[key] for key in ("coverage", "width", "size") if key in numbers}
        keys = _score_keys(numbers | {"levels": {COVERAGE: level}})
        end = f"/{_slug(own['target'])}" if len(test) > 1 else ""
        row |= {key + end: value for key, value in keys.items()}
    return row | _set_keys(scores)


def _comparison_keys(report: ComparisonReport) -> Row:
    """A comparison's table, pictures and files."""
    files = {f"{FILES}/{_slug(name)}": File(name, text) for name, text in report.files().items()}
    return {f"{TABLES}/comparison": _records(report.table)} | _picture_keys(report.page) | files


def _set_keys(scores: pd.DataFrame) -> Row:
    """From a row for each set of data and target: means over each kind, and a few sets' own."""
    row: Row = {f"{TABLES}/sets": _records(scores)}
    targets = list(by_target(scores).items())
    for target, rows in targets[:MAX_TARGETS]:
        end = f"/{_slug(target)}" if len(targets) > 1 else ""
        for kind, keys in (SHIFTED, [*MAIN, "raw_nll", "raw_ece", "coverage"]), (OOD_SETS, OOD):
            own = rows[rows.kind == kind].reindex(columns=["set", *keys]).assign(method="")
            parts = {"": own} | {f"/{_slug(str(name))}": each for name, each in own.groupby("set")}
            for name, part in list(parts.items())[: 1 if len(own) > MAX_SETS else None]:
                for mean in mean_over_sets(part).dropna(axis=1).to_dict("records"):
                    row |= {f"{kind}{name}/{key}{end}": value for key, value in mean.items()}
    return row


def _records(table: pd.DataFrame) -> list[Any]:
    """With None for what is missing, since a column of W&B's cannot hold both text and NaN."""
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _score_keys(scores: Scores) -> Row:
    row = {
        f"{CALIBRATION if key.removesuffix('_se') in CALIBRATION_SCORES else SCORES}/{key}": value
        for key, value in _numbers(scores).items()
    }
    for level, at_level in scores.get("levels", {}).items():
        percent = _slug(f"{100 * float(level):g}")  # To W&B, a dot in a key means nesting.
        row |= {f"{CONFORMAL}/{key}_{percent}": value for key, value in _numbers(at_level).items()}
    return row


def _picture_keys(report: Report) -> Row:
    found, targets = {}, {section.target for section in report.sections} - {None}
    for section in report.sections:
        target = section.target if len(targets) > 1 else None
        for i, row in enumerate(section.rows):
            for picture in row.pictures:
                parts = [row.heading if i else "", picture.title, target]  # Rows share titles.
                found["/".join([PICTURES, *(_slug(p).lower() for p in parts if p)])] = picture
    return found


def _scalars(values: Scores) -> Row:
    plain = {k: v.item() if isinstance(v, np.generic) else v for k, v in values.items()}
    return {key: value for key, value in plain.items() if isinstance(value, int | float | str)}


def _numbers(scores: Scores) -> Row:
    """The scalars less the worst class's label, which may look like a score."""
    return {key: value for key, value in _scalars(scores).items() if key != "worst_class"}


def _slug(text: str) -> str:
    return re.sub(r"\W+", "_", text).strip("_")
