"""The report's tables of scores and their standard errors, from what `metrics.json` holds."""

import math
from collections.abc import Iterator
from typing import Any

from uqflax.data.rare_classes import thin_note
from uqflax.plots.labels import LABELS, number
from uqflax.report.markup import Html, table, tag

Scores = dict[str, Any]

TARGETS_A_TABLE = 5
MAX_TARGETS = 100
HEADLINES = ("rmse", "r2", "nll", "z_mean", "z_std")


def score_tables(metrics: dict[str, Any]) -> Iterator[Html]:
    every = list((metrics.get("targets") or {}).items())
    targets = every[:MAX_TARGETS]
    rows = f"On {scored_rows(metrics)}. " if metrics.get("rows") else ""
    rest = f" The first {MAX_TARGETS} of {len(every):,} targets." if targets != every else ""
    yield tag("p", f"{rows}± is one standard error.{rest}", class_="note")
    starts = range(0, len(targets), TARGETS_A_TABLE)
    full = [_in_full(dict(targets[start : start + TARGETS_A_TABLE])) for start in starts]
    if len(full) > 1:
        yield _in_brief(dict(targets), f"{metrics.get('level') or 0.9:g}")
        yield tag("details", tag("summary", "Every score of every target"), *full)
    else:
        yield from full
    for note in dict.fromkeys(note for _, scores in targets for note in level_notes(scores)):
        yield tag("p", note, class_="note")


def level_notes(scores: Scores) -> Iterator[str]:
    """What the rows could not support. Thin classes are named at the first level that has them."""
    named: set = set()
    for level, at in _levels(scores).items():
        if at.get("note"):
            yield at["note"]
        thin = [label for label in at.get("thin_classes", ()) if label not in named]
        yield from thin_note(thin, float(level))
        named.update(thin)


def worst_class(at: Scores) -> str:
    """Which class that is at one level, and on how many rows."""
    return f"{str(at['worst_class'])!r} ({at['worst_class_rows']:,} rows checked)"


def scored_rows(metrics: dict[str, Any]) -> str:
    rows, seen = metrics["rows"], metrics.get("rows_seen_in_fit")
    return f"{rows:,} rows ({seen:,} seen in the fit)" if seen else f"{rows:,} held-out rows"


def with_error(value: float, error: float | None) -> tuple[str, str]:
    """Both as text, down to the error's second digit, so that 0.9993 ± 0.0001 is not 1.00."""
    if error is None or not math.isfinite(error):
        return number(value), ""
    if not error or not 1e-7 <= error < 1e7 or abs(value) >= 1e7:
        return number(value), f"{error:.2g}"
    decimals = max(1 - math.floor(math.log10(error)), 0)
    return f"{value:,.{decimals}f}", f"{error:,.{decimals}f}"


def plus_minus(value: float, error: float | None) -> str:
    return " ± ".join(filter(None, with_error(value, error)))


def _in_brief(targets: dict[str, Scores], level: str) -> Html:
    keys = [key for key in HEADLINES if any(key in scores for scores in targets.values())]
    head = ["Target", *(LABELS[key] for key in keys), f"{_percent(level)} interval covers"]
    rows = [
        [name, *(_cell(s, key) for key in keys), _cell(_levels(s).get(level, {}), "coverage")]
        for name, s in targets.items()
    ]
    return tag("div", table(head, rows), class_="scores brief")


def _in_full(targets: dict[str, Scores]) -> Html:
    columns, covers = list(targets.values()), []
    scores = [
        [label, *(_cell(column, key) for column in columns)]
        for key, label in LABELS.items()
        if any(key in column for column in columns)
    ]
    for level in dict.fromkeys(level for column in columns for level in _levels(column)):
        at = [_levels(column).get(level, {}) for column in columns]
        kind, extent = ("set", "size") if "size" in at[0] else ("interval", "width")
        covers.append([f"{_percent(level)} {kind} covers", *(_cell(a, "coverage") for a in at)])
        if any(a.get(extent) is not None for a in at):
            covers.append([tag("i", f"mean {extent}"), *(_cell(a, extent) for a in at)])
        if "worst_class" in at[0]:
            label = tag("i", f"worst class: {worst_class(at[0])}")
            covers.append([label, _cell(at[0], "worst_class_coverage")])
    parts = {"Score": scores, "Coverage": covers}
    tables = [table([head, *targets], rows) for head, rows in parts.items() if rows]
    return tag("div", *tables, class_="scores")


def _cell(scores: Scores, key: str) -> Html:
    value, error = scores.get(key), scores.get(f"{key}_se")
    if value is None:
        return tag("small", "too few rows" if scores.get("note") else "undefined")
    scale, unit = (100, "%") if key.endswith(("coverage", "accuracy")) else (1, "")
    text, spread = with_error(scale * value, None if error is None else scale * error)
    return Html(tag("b", text + unit) + (tag("small", f" ± {spread}{unit}") if spread else ""))


def _levels(scores: Scores) -> dict[str, Scores]:
    return {level: at or {} for level, at in (scores.get("levels") or {}).items()}


def _percent(level: str) -> str:
    return f"{100 * float(level):g}%"
