"""Summaries for the terminal. Users' text is never read as markup."""

import sys
from collections.abc import Callable
from typing import Any

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from uqflax.data.dataset import Dataset
from uqflax.data.names import few, listing
from uqflax.model import Model
from uqflax.model.summary import facts_of
from uqflax.plots.labels import LABELS, number
from uqflax.report.score_tables import level_notes, plus_minus, scored_rows, worst_class
from uqflax.reporting.verdict import paragraph, verdict_text

TARGETS_A_TABLE = 3


def say(line: str, error: bool = False) -> None:
    print(_printable(line), file=sys.stderr if error else sys.stdout)


def print_data(name: str, data: Dataset) -> None:
    """What was read, what was left out, and why."""
    schema = data.schema
    say(f"Read {len(data.x):,} rows from {name}{_dialect(data.table)}")
    classes = (
        f", with the classes {listing(list(map(str, schema.classes)))}" if schema.classes else ""
    )
    say(f"  Target    {listing(schema.targets, 30)}{classes}")
    features = [
        f"{f.name!r} ({len(f.categories)} categories)" if f.categories else repr(f.name)
        for f in schema.features
    ]
    say(f"  Features  {few(features, 30)}" if features else f"  Inputs    {schema.shape}")
    if schema.errors:
        say(f"  Errors    {listing(schema.errors)}")
    if gaps := [feature.name for feature in schema.features if feature.has_missing]:
        say(f"  Gaps      in {listing(gaps)}: marked as missing; numbers take the training mean")
    for why in dict.fromkeys(schema.left_out.values()):
        say(f"  Left out  {listing([n for n, w in schema.left_out.items() if w == why])}: {why}")
    for note in data.notes:
        say(f"  Note      {note}")


def print_fit(model: Model) -> None:
    say("\nFitted")
    for label, text in (*facts_of(model).items(), *(("Note", note) for note in model.notes)):
        say(f"  {label:12}{text}")
    say("")
    print_results(model)


def print_results(model: Model) -> None:
    """The scores, the status of any posterior draws, and last the verdict."""
    metrics = model.metrics
    if metrics["rows"]:
        _print_scores(metrics)
        say("")
    if model.config.method.kind != "members" and (chains := metrics.get("convergence")):
        say(f"Convergence: {chains['status']}\n{paragraph(chains['summary'])}")
        if {"step_size", "divergences"} <= chains.keys():
            sizes = ", ".join(f"{size:.2g}" for size in chains["step_size"][:8])
            divergences = ", ".join(map(str, chains["divergences"][:8]))
            say(f"  Step sizes {sizes}; divergences {divergences}")
    if loo := metrics.get("loo"):
        elpd = plus_minus(loo["elpd"], loo["se"])
        found = (
            f"The elpd of {loo['rows']:,} training rows is {elpd}. "
            if loo["status"] == "pass"
            else ""
        )
        say(f"Leave-one-out: {loo['status']}\n{paragraph(found + loo['summary'])}")
        if lines := loo["influential_lines"]:
            say(f"  Most influential lines: {', '.join(map(str, lines[:8]))}")
    say(verdict_text(model.verdict))


def _print_scores(metrics: dict[str, Any]) -> None:
    say(f"Scores on {scored_rows(metrics)}, ± one standard error")
    targets = list(metrics["targets"].items())
    for start in range(0, len(targets), TARGETS_A_TABLE):
        Console(width=100).print(_score_table(dict(targets[start : start + TARGETS_A_TABLE])))
    if len(targets) > 1:
        say(f"Coverage holds for each target on its own. Joint NLL: {number(metrics['nll'])}")
    if "width" in targets[0][1] and metrics["verdict"]["status"] == "fail":
        say("These intervals are conformal. The verdict's are the predicted distribution's own.")
    if "worst_class" in metrics:
        share, level = metrics["worst_class_coverage"], 100 * metrics["level"]
        say(f"Worst class: {level:g}% sets cover {share:.1%} of {worst_class(metrics)}")
    for note in level_notes(targets[0][1]):
        say(note)


def print_written(x: Any, frame: pd.DataFrame, output: str) -> None:
    for note in getattr(x, "notes", ()):
        say(note, error=True)
    flagged = frame["extrapolating"].sum()
    far = f"; {flagged:,} lie far from the training rows (extrapolating)" if flagged else ""
    say(f"Wrote {len(frame):,} rows to {output or 'standard output'}{far}.", error=True)


def _dialect(table: Any) -> str:
    marks = f"delimiter {table.delimiter!r}, decimal mark {table.notation.decimal!r}"
    return f" ({table.encoding}, {marks})" if table.delimiter else ""


def _score_table(targets: dict[str, dict]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for name in targets:
        table.add_column(Text(_printable(name)), justify="right", overflow="fold")

    def add(label: str, cell: Callable[[dict], str]) -> None:
        table.add_row(label, *map(cell, targets.values()))

    first = next(iter(targets.values()))
    for key in filter(first.__contains__, LABELS):
        add(LABELS[key], lambda scores, key=key: _score(scores, key))  # type: ignore[misc]
    kind, extent = ("interval", "width") if "width" in first else ("set", "size")
    for level in first["levels"]:
        add(
            f"{100 * float(level):g}% {kind}: covers, {extent}",
            lambda scores, level=level: _coverage(scores["levels"][level], extent),  # type: ignore[misc]
        )
    return table


def _score(scores: dict[str, Any], key: str) -> str:
    return "undefined" if scores[key] is None else plus_minus(scores[key], scores.get(f"{key}_se"))


def _coverage(scores: dict[str, Any], extent: str) -> str:
    if scores["coverage"] is None:
        return "too few rows"
    return f"{scores['coverage']:.1%}, {number(scores[extent]):>7}"


def _printable(text: str) -> str:
    """Control characters in a name could drive the terminal, so spell them out."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
