"""A paper's tables, from a frame with a row for each method and set of data, of one target."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from uqflax.diagnostics.evaluation import Scores
from uqflax.plots.shift import has_common_severities, mean_over_sets
from uqflax.report.score_tables import PERCENTAGES, SCORE_LABELS, format_estimate
from uqflax.report.typeset import Cell, Column, Table

LABELS = SCORE_LABELS | {
    "brier": "Brier",
    "ece": "ECE",
    "calibration_error": "Calib. error",
    "coverage": "Coverage",
    "width": "Width",
    "size": "Set size",
    "aurc": "AURC",
    "joint_nll": "Joint NLL of 10 rows",
    "diversity": "Diversity",
    "flagged": "Flagged",
    "auroc": "AUROC",
    "aupr": "AUPR",
    "information_auroc": "AUROC by mutual information",
    "distance_auroc": "AUROC by distance",
    "fpr95": "FPR95",
}
HIGHER_IS_BETTER = "accuracy", "auroc", "aupr", "information_auroc", "distance_auroc"
UNRANKED = "coverage", "width", "size", "diversity", "flagged"
MAIN = "accuracy", "rmse", "nll", "ece", "calibration_error"
COVERED = "coverage", "width", "size", "flagged"
OOD = "auroc", "aupr", "fpr95", "information_auroc", "distance_auroc", "flagged"
MOST_TARGETS = 20  # with tables of their own
NOTES = {
    "coverage": "Coverage is of the 90% conformal intervals or sets.",
    "flagged": "Flagged rows are those marked as extrapolating.",
    "raw_nll": "Raw scores are before calibration.",
}
MEAN_NOTE = "A mean over sets has the mean of their errors, an upper bound, as they may share rows."


def main_table(rows: pd.DataFrame) -> Table:
    """The main scores on the test set and under shift, and the AUROC of unfamiliar inputs."""
    if (rows.kind == "test").all():  # There is room for more.
        keys = [*MAIN, "brier", "crps", "coverage", "width", "size"]
        return _table("Main scores", rows, {"": _test(rows)}, keys)
    parts = _test_and_shifted(rows) | _mean_of(rows, "ood", "OOD")
    return _table("Main scores", rows, parts, [*MAIN, "auroc"])


def further_tables(rows: pd.DataFrame) -> Iterator[Table]:
    """Every other score. Shifted sets are averaged, and their main scores broken down."""
    both, test = _test_and_shifted(rows), {"": _test(rows)}
    members = [f"member_{key}" for key in (*MAIN, "brier", "crps")]
    covered: Sequence[str] = COVERED
    further: Sequence[str] = "brier", "raw_brier", "crps", "raw_crps", "aurc", "joint_nll"
    if (rows.kind == "test").all():
        covered, further = (), ("raw_brier", "raw_crps", "aurc", "joint_nll", "flagged")
    tables = [
        _table("Before calibration", rows, both, [f"raw_{key}" for key in MAIN]),
        _table("Coverage and flags", rows, both, covered),
        _table("Further scores on the test set", rows, test, further),
        _table("Single members on the test set", rows, test, [*members, "diversity"]),
        *(
            _table(f"Unfamiliar inputs: {name}", rows, {"": own.set_index("method")}, OOD)
            for name, own in rows[rows.kind == "ood"].groupby("set", sort=False)
        ),
    ]
    yield from (table for table in [*tables, *_by_shift(rows)] if table.columns)


def frame_of(sets: Scores) -> pd.DataFrame:
    """An evaluation's `sets`, in the form of a comparison's table with one method."""
    keys = ["method", "set", "kind", "shift", "severity", "target"]
    rows = [
        dict(zip(keys, ["", name, s["kind"], s["shift"], s["severity"], target], strict=True)) | own
        for name, s in sets.items()
        for target, own in s["targets"].items()
    ]
    frame = pd.DataFrame(rows, columns=None if rows else keys)
    numbers = frame.columns.difference(keys).union(["severity"])
    return frame.astype(dict.fromkeys(numbers, float))


def tables_of_sets(rows: pd.DataFrame) -> Iterator[Table]:
    """For one method, with a row for each set."""
    shifted = [*MAIN, "raw_nll", *COVERED]
    for title, kind, keys in (
        ("Shifted data", "shifted", shifted),
        ("Unfamiliar inputs", "ood", OOD),
    ):
        if (rows.kind == kind).any():
            own = rows[rows.kind.isin(["test", kind] if kind == "shifted" else [kind])]
            known = (key for key in keys if not np.isnan(_get(own, key)).all())
            columns = [Column("", label_of(k), cells_of(own, k, scale_of(k))) for k in known]
            yield Table(title, "Set", list(own["set"]), columns, _note(columns, rows))


def by_target(table: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """The rows of each target. A method that failed has none."""
    return {str(target): rows for target, rows in table.groupby("target", sort=False)}


def without_idle_raw(table: pd.DataFrame) -> pd.DataFrame:
    """Less the scores before calibration, if nothing was calibrated and so they are the same."""
    if np.allclose(_get(table, "raw_nll"), _get(table, "nll"), 1e-9, 0, equal_nan=True):
        return table.loc[:, ~table.columns.str.startswith("raw_")]
    return table


def scale_of(key: str) -> int:
    """100 for a score that is shown as a percentage."""
    return 100 if _score_of(key) in PERCENTAGES else 1


def label_of(key: str) -> str:
    """Such as "Raw NLL" or "Accuracy (%)"."""
    score = _score_of(key)
    label = LABELS[score] + (" (%)" if score in PERCENTAGES else "")
    return {"raw": "Raw ", "member": "Member "}.get(key.partition("_")[0], "") + label


def cells_of(scores: pd.DataFrame, key: str, scale: float = 1) -> list[Cell]:
    """A column of estimates, to the same decimal place where their errors are alike."""
    values, errors = (scale * _get(scores, name) for name in (key, f"{key}_se"))
    typical = np.median(errors[errors > 0]) if (errors > 0).any() else np.nan
    return [
        Cell("n/a") if np.isnan(value) else Cell(*format_estimate(value, error, typical))
        for value, error in zip(values, errors, strict=True)
    ]


def _test(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[rows.kind == "test"].set_index("method")


def _test_and_shifted(rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    return {"Test set": _test(rows)} | _mean_of(rows, "shifted", "Shifted")


def _mean_of(rows: pd.DataFrame, kind: str, word: str) -> dict[str, pd.DataFrame]:
    """Under its heading, or nothing if there is no set of this kind."""
    sets = (own := rows[rows.kind == kind])["set"].unique()
    if not len(sets):
        return {}
    heading = f"{word}, mean of {len(sets)}" if len(sets) > 1 else f"{word}: {sets[0]}"
    return {heading: mean_over_sets(own)}


def _table(
    title: str, rows: pd.DataFrame, parts: Mapping[str, pd.DataFrame], keys: Sequence[str]
) -> Table:
    """A row for each method, and for each part those of the scores that it has."""
    methods = list(rows.method.unique())
    columns = [
        Column(group if len(parts) > 1 or group != "Test set" else "", _heading(key), cells)
        for group, scores in parts.items()
        for key in keys
        if (cells := _ranked(scores.reindex(methods), key))
    ]
    return Table(title, "Method", methods, columns, _note(columns, rows))


def _by_shift(rows: pd.DataFrame) -> Iterator[Table]:
    """With the methods across, since there may be a score of shifts."""
    shifted, methods = rows[rows.kind == "shifted"], list(rows.method.unique())
    if shifted["set"].nunique() < 2:
        return
    parts = []
    if (names := shifted["shift"].fillna(shifted["set"])).nunique() > 1:
        for name, own in shifted.groupby(names, sort=False):
            parts.append((str(name), own))
    if has_common_severities(shifted):
        parts += [(f"Severity {level:g}", own) for level, own in shifted.groupby("severity")]
    means = [mean_over_sets(own).reindex(methods) for _, own in parts]
    note = ""
    if len(parts) < shifted["set"].nunique():
        note = "A shift is the mean of its severities, and a severity the mean of its shifts."
    for key in MAIN:
        if (grid := [_ranked(scores, key) for scores in means]) and all(grid):
            columns = [Column("", m, [row[i] for row in grid]) for i, m in enumerate(methods)]
            yield Table(f"{_heading(key)} under shift", "", [n for n, _ in parts], columns, note)


def _ranked(scores: pd.DataFrame, key: str) -> list[Cell]:
    """Each method's cell, with the best and those tied with it marked. Empty if none has one."""
    score = _score_of(key)
    losses = _get(scores, key) * (-1 if score in HIGHER_IS_BETTER else 1)
    if np.isnan(losses).all():
        return []
    cells = cells_of(scores, key, scale_of(key))
    if score in UNRANKED or (~np.isnan(losses)).sum() < 2:
        return cells
    best = np.nanargmin(losses)
    # Differences are paired with one method, whose margin is 0. For two others, the sum is a bound.
    margins = _get(scores, f"{key}_difference_margin")
    is_tied = np.isfinite(losses) & ~(losses > losses[best] + margins + margins[best])
    marks = np.select([losses == losses[best], is_tied], ["best", "tied"], "")
    return [cell._replace(mark=str(mark)) for cell, mark in zip(cells, marks, strict=True)]


def _note(columns: Sequence[Column], rows: pd.DataFrame) -> str:
    labels = {column.label.rstrip(" ↑↓") for column in columns}
    doubt = "entropy" if "accuracy" in rows else "epistemic sd, or a single network's learned sd"
    notes = {"auroc": f"Unfamiliar rows are the positives, and are told by the {doubt}."} | NOTES
    return " ".join(note for key, note in notes.items() if label_of(key) in labels)


def _heading(key: str) -> str:
    score = _score_of(key)
    return label_of(key) + (
        "" if score in UNRANKED else " ↑" if score in HIGHER_IS_BETTER else " ↓"
    )


def _score_of(key: str) -> str:
    return key.removeprefix("raw_").removeprefix("member_")


def _get(scores: pd.DataFrame, key: str) -> np.ndarray:
    return scores[key].to_numpy(float) if key in scores else np.full(len(scores), np.nan)
