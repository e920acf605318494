"""A comparison of methods as one table: for the terminal, and as CSV, Markdown and a report."""

import re
from typing import Any

import numpy as np
import pandas as pd

from uqflax.data.formulas import escaped
from uqflax.files import PAGE
from uqflax.plots.labels import LABELS
from uqflax.report import Report, render
from uqflax.report.markup import bullets, table, tag
from uqflax.report.score_tables import plus_minus
from uqflax.reporting.terminal import say
from uqflax.reporting.verdict import paragraph
from uqflax.studies.compare import BEST, WORSE, Compared
from uqflax.studies.paired import COVERAGE

CSV, MARKDOWN = "comparison.csv", "comparison.md"
FILES = CSV, MARKDOWN, PAGE
METHODS_A_TABLE = 3
MARKUP = r"[<>&|\\`*~$\[\]]|(?<![^\W_])_|_(?![^\W_])|^#"  # An underscore within a word is none.
SCORES = {"nll": "NLL", **LABELS, "coverage": f"Coverage at {COVERAGE:.0%}"}
SCORES |= {"width": "Interval width", "size": "Set size"}


def print_comparison(result: Compared) -> None:
    cells = _cells(result)
    say(f"\n{paragraph(_caption(result))}")
    for start in range(0, cells.shape[1], METHODS_A_TABLE):
        say(f"\n{cells.iloc[:, start : start + METHODS_A_TABLE].to_string(col_space=20)}")
    say("\n" + "\n".join(map(paragraph, _findings(result))))


def files_of(result: Compared) -> dict[str, str]:
    cells, caption, findings = _cells(result), _caption(result), _findings(result)
    head, body = ["", *cells.columns], cells.reset_index().to_numpy().tolist()
    lines = [
        f"| {' | '.join(map(_as_markdown, row))} |" for row in (head, ["---"] * len(head), *body)
    ]
    markdown = "\n".join(
        [caption, "", *lines, "", *(f"- {_as_markdown(each)}" for each in findings), ""]
    )
    evidence, elpd = next(iter(result.scored.values())).evidence, next(iter(result.elpds.values()))
    if result.seeds > 1:
        caption += " The errors under the plots leave out the seeds, so quote those of the table."
    report = Report(
        title=", ".join(evidence.names[:5]),
        comparison=(tag("p", caption, class_="note"), table(head, body), bullets(findings)),
        elpds=result.elpds,
        loo_lines=np.unique(evidence.lines) if len(elpd.pointwise) == len(result.rows) else None,
        facts={
            n: ", ".join(s.models[0].config.in_words().values()) for n, s in result.scored.items()
        },
        notes=tuple(f"{n}: {note}" for n, each in result.scored.items() for note in each.notes),
    )
    return {
        CSV: escaped(result.table).to_csv(index=False),
        MARKDOWN: markdown,
        PAGE: render(report),
    }


def _as_markdown(text: str) -> str:
    """On one line, with character references for all that could be markup."""
    return re.sub(MARKUP, lambda match: f"&#{ord(match[0])};", " ".join(text.split()))


def _cells(result: Compared) -> pd.DataFrame:
    """Text, with a column for each method that worked."""
    columns: dict[str, dict[str, str]] = {name: {} for name in result.scored}
    for name, cells in columns.items():
        rows = result.table[result.table.method == name].to_dict("records")
        for row in rows:
            prefix = f"{row['target']}: " if len(rows) > 1 else ""
            cells |= {prefix + SCORES[key]: _cell(row, key) for key in SCORES if key in row}
        gap = "Joint NLL above the best" if len(rows) > 1 else "NLL above the best"
        cells[gap] = BEST if row["standing"] == BEST else _cell(row, "gap")
        cells["Verdict"] = row["verdict"]
        cells["Training, s a fit"] = _cell(row, "train_seconds")
        cells["Prediction, ms a split"] = _cell(row, "predict_seconds", scale=1000)
    return pd.DataFrame(columns)


def _cell(row: dict[str, Any], key: str, scale: float = 1) -> str:
    value, error = scale * row[key], scale * row.get(f"{key}_se", np.nan)
    return "too few rows" if np.isnan(value) else plus_minus(value, error)


def _caption(result: Compared) -> str:
    seeds = "with one seed, which leaves out the luck of training"
    if result.seeds > 1:
        seeds = f"and {result.seeds} seeds"
    points = len(next(iter(result.elpds.values())).pointwise)
    over = "those rows" if points == len(result.rows) else f"their {points:,} groups"
    return (
        f"Scores on {len(result.rows):,} distinct held-out rows, from {len(result.splits):,} "
        f"split(s). ± is one standard error over {over}, {seeds}."
    )


def _findings(result: Compared) -> list[str]:
    best, *others = (
        result.table.dropna(subset="standing").drop_duplicates("method").to_dict("records")
    )
    found = [f"{best['method']} has the lowest NLL."] if others else []
    for row in others:
        words = "is worse than" if row["standing"] == WORSE else "cannot be told from"
        found.append(
            f"{row['method']} {words} {best['method']}: its NLL is higher by {_cell(row, 'gap')}."
        )
    for name, each in result.scored.items():
        found.append(f"Verdict on {name}: {each.verdict.status}. {each.verdict.sentence}")
    return found + [f"{name} failed. {why}" for name, why in result.failures.items()]
