"""Scores and their standard errors as text: for the report's tables, and for the terminal."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from uqflax.data.rare_classes import thin_note
from uqflax.data.reduction import MANY_TARGETS
from uqflax.diagnostics.evaluation import Scores
from uqflax.plots.style import format_number
from uqflax.report.typeset import Cell, Column, Table

SCORE_LABELS = {
    "accuracy": "Accuracy",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R²",
    "nll": "NLL",
    "crps": "CRPS",
    "brier": "Brier score",
    "ece": "ECE (top label, 15 bins)",
    "calibration_error": "Calibration error",
    "z_mean": "Mean error / σ (ideal 0)",
    "z_std": "Sd of error / σ (ideal 1)",
    "sigma_mean": "Mean σ",
    "sigma_min": "Least σ",
    "sigma_max": "Greatest σ",
}
OVERVIEW_SCORES = "rmse", "r2", "nll", "z_mean", "z_std"
PERCENTAGES = "accuracy", "coverage", "worst_class_coverage", "flagged", "fpr95"
TARGETS_PER_TABLE = 5


class ScoreRow(NamedTuple):
    label: str
    cells: list[tuple[str, str]]  # a value and its error, or no value and the reason
    is_detail: bool = False  # of the row above


class ScoreTable(NamedTuple):
    head: list[str]
    rows: list[ScoreRow]


class ScoreSection(NamedTuple):
    """The part of the page that holds the scores."""

    caption: str
    overview: ScoreTable | None  # a row for each target, if they are too many for one table
    full: list[list[ScoreTable]]  # for a few targets at a time, their scores and their coverage
    notes: list[str]
    curve: Table | None = None  # in place of the others, for many targets


def score_section(scores: Scores) -> ScoreSection:
    """From an evaluation's scores, or all of metrics.json."""
    targets = list((scores.get("targets") or {}).items())
    caption = f"On {scored_rows(scores)}. " if scores.get("rows") else ""
    caption += "± is one standard error."
    if len(targets) >= MANY_TARGETS:
        caption = f"On {scored_rows(scores)}. metrics.json has every score of every target."
        return ScoreSection(
            caption, None, [], list(level_notes(targets[0][1])), curve_table(scores)
        )
    starts = range(0, len(targets), TARGETS_PER_TABLE)
    full = [_full_tables(dict(targets[start : start + TARGETS_PER_TABLE])) for start in starts]
    overview = _overview(dict(targets), scores.get("level") or 0.9) if len(full) > 1 else None
    notes = dict.fromkeys(note for _, target in targets for note in level_notes(target))
    return ScoreSection(caption, overview, full, list(notes))


def curve_table(scores: Scores) -> Table:
    """How each score ranges over many targets, leaving out any that are constant."""
    found = pd.DataFrame(list(scores["targets"].values()))
    found = found[found.r2.notna()] if found.r2.notna().any() else found
    rows = {
        "RMSE, % of the target's sd": 100 * np.sqrt(1 - found.r2.astype(float)),
        **{SCORE_LABELS[key]: found[key] for key in ("rmse", "crps", "nll", "z_mean", "z_std")},
        f"{100 * scores['level']:g}% interval covers, %": 100 * found.coverage.astype(float),
    }
    levels = {"Least": 0, "Median": 0.5, "Greatest": 1}
    values = (
        pd.DataFrame(rows).astype(float).dropna(axis=1, how="all").quantile(list(levels.values()))
    )
    columns = [
        Column("", label, [Cell(format_number(value)) for value in row])
        for label, row in zip(levels, values.to_numpy(), strict=True)
    ]
    together = {
        "90% intervals for sums of neighbours cover": scores.get("sum_coverage"),
        "90% joint bands hold the whole curve in": scores.get("band_coverage"),
    }
    note = " ".join(
        f"{words} {share:.1%}." for words, share in together.items() if share is not None
    )
    title = f"Among the {len(scores['targets']):,} targets"
    return Table(title, "Score", list(values), columns, note)


def scored_rows(scores: Scores) -> str:
    """How many rows were scored, and how many of them were not new."""
    rows, seen = scores["rows"], scores.get("rows_seen_in_fit")
    text = f"{rows:,} rows ({seen:,} seen in the fit)" if seen else f"{rows:,} held-out rows"
    if scored := scores.get("positions"):
        unmasked = scores["unmasked_positions"]
        sample = f"a random {scored:,} of " if scored < unmasked else ""
        text = f"{sample}the {unmasked:,} unmasked positions of {text}"
    return f"{text}, with a label drawn from each soft label" if "labels_drawn" in scores else text


def level_notes(target: Scores) -> Iterator[str]:
    """What the rows could not support. Thin classes are named at the first level that has them."""
    named: set = set()
    for level, scores in _levels(target).items():
        if scores.get("note"):
            yield scores["note"]
        thin = [label for label in scores.get("thin_classes", ()) if label not in named]
        yield from thin_note(thin, float(level))
        named.update(thin)


def describe_worst_class(scores: Scores) -> str:
    """The class that the sets of one level cover least, and on how many rows."""
    return f"{str(scores['worst_class'])!r} ({scores['worst_class_rows']:,} rows checked)"


def candidate_table(stack: Scores) -> Table:
    """Each candidate of a stack, with its held-out score and its weight."""
    candidates = stack["candidates"]

    def score(each: Scores) -> Cell:
        if each["nll"] is not None:
            return Cell(*format_estimate(each["nll"], each["nll_se"]))
        return Cell("failed" if each["support"] is None else "not comparable")

    weights = [
        Cell(f"{each['weight']:.2f}" if each["weight"] else "dropped") for each in candidates
    ]
    note = ""
    if len({each["support"] for each in candidates} - {None}) > 1:
        kept = next(each["support"] for each in candidates if each["weight"])
        note = f"By their CRPS, the candidates that allow {kept} are kept, and no others."
    return Table(
        f"Each on its own, before calibration, on {stack['weighed_on']:,} rows that it never saw",
        "Candidate",
        [each["name"] for each in candidates],
        [Column("", "NLL", list(map(score, candidates))), Column("", "Weight", weights)],
        note,
    )


def plus_minus(value: float, error: float | None) -> str:
    """A value with its standard error, such as "0.312 ± 0.021"."""
    return " ± ".join(filter(None, format_estimate(value, error)))


def format_estimate(value: float, error: float | None, like: float = 0) -> tuple[str, str]:
    """Both as text, down to the error's second digit, so that 0.9993 ± 0.0001 is not 1.00.

    `like` is an error that is typical of a column. Its digits are used if the two are alike.
    """
    if error is None or not math.isfinite(error):
        return format_number(value), ""
    if not error or not 1e-7 <= error < 1e7 or abs(value) >= 1e7:
        return format_number(value), f"{error:.2g}"
    decimals = max(1 - math.floor(math.log10(like if 0.1 < like / error < 10 else error)), 0)
    return f"{value:,.{decimals}f}", f"{error:,.{decimals}f}"


def _overview(targets: dict[str, Scores], level: float) -> ScoreTable:
    keys = [key for key in OVERVIEW_SCORES if any(key in scores for scores in targets.values())]
    head = ["Target", *(SCORE_LABELS[key] for key in keys), f"{100 * level:g}% interval covers"]
    rows = []
    for name, scores in targets.items():
        coverage = _cell(_levels(scores).get(f"{level:g}", {}), "coverage")
        rows.append(ScoreRow(name, [*(_cell(scores, key) for key in keys), coverage]))
    return ScoreTable(head, rows)


def _full_tables(targets: dict[str, Scores]) -> list[ScoreTable]:
    columns = list(targets.values())
    scores = [
        ScoreRow(label, [_cell(column, key) for column in columns])
        for key, label in SCORE_LABELS.items()
        if any(key in column for column in columns)
    ]
    coverage = [
        row
        for level in dict.fromkeys(level for column in columns for level in _levels(column))
        for row in _coverage_rows(float(level), [_levels(c).get(level, {}) for c in columns])
    ]
    tables = {"Score": scores, "Coverage": coverage}
    return [ScoreTable([name, *targets], rows) for name, rows in tables.items() if rows]


def _coverage_rows(level: float, columns: list[Scores]) -> Iterator[ScoreRow]:
    """From each target's scores at one level."""

    def row(label: str, key: str, is_detail: bool = False) -> ScoreRow:
        return ScoreRow(label, [_cell(column, key) for column in columns], is_detail)

    kind, extent = ("set", "size") if "size" in columns[0] else ("interval", "width")
    yield row(f"{100 * level:g}% {kind} covers", "coverage")
    if any(column.get(extent) is not None for column in columns):
        yield row(f"mean {extent}", extent, is_detail=True)
    if "worst_class" in columns[0]:
        label = f"worst class: {describe_worst_class(columns[0])}"
        yield row(label, "worst_class_coverage", is_detail=True)


def _cell(scores: Scores, key: str) -> tuple[str, str]:
    value, error = scores.get(key), scores.get(f"{key}_se")
    if value is None:
        return "", "too few rows" if scores.get("note") else "undefined"
    scale, unit = (100, "%") if key in PERCENTAGES else (1, "")
    text, spread = format_estimate(scale * value, None if error is None else scale * error)
    return text + unit, f"± {spread}{unit}" if spread else ""


def _levels(target: Scores) -> dict[str, Scores]:
    return {level: scores or {} for level, scores in (target.get("levels") or {}).items()}
