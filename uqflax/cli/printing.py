"""What several commands print: an evaluation, and a verdict. Users' text is never markup."""

import sys
import textwrap

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from uqflax.data.reduction import MANY_TARGETS
from uqflax.diagnostics.evaluation import Evaluation, Scores
from uqflax.diagnostics.verdict import Verdict
from uqflax.plots.style import format_number
from uqflax.report.score_tables import (
    SCORE_LABELS,
    candidate_table,
    curve_table,
    describe_worst_class,
    level_notes,
    plus_minus,
    scored_rows,
)
from uqflax.report.set_tables import by_target, frame_of, tables_of_sets
from uqflax.report.typeset import as_text

WIDTH = 100  # characters
TARGETS_A_TABLE = 3
MOST_SENTENCES = 5  # of failures, and of advice
MOST_LISTED = 8  # chains, or influential lines


def print_fit(evaluation: Evaluation) -> None:
    """What was fitted, and then how good it is."""
    say("\nFitted")
    for label, text in (*evaluation.facts.items(), *(("Note", n) for n in evaluation.notes)):
        say(f"  {label:12}{text}")
    say("")
    if evaluation.stack:
        table = candidate_table(evaluation.stack)
        say("\n".join(filter(None, [as_text(table, WIDTH), paragraph(table.note)])) + "\n")
    print_results(evaluation)


def print_results(evaluation: Evaluation) -> None:
    """The scores, the status of any posterior draws, and last the verdict."""
    if evaluation.scores["rows"]:
        _print_scores(evaluation.scores, evaluation.verdict)
        say("")
    for target, rows in list(by_target(frame_of(evaluation.sets)).items())[: MANY_TARGETS - 1]:
        for table in tables_of_sets(rows):
            lead = f"{target}: " if len(evaluation.targets) > 1 else ""
            say(as_text(table._replace(title=lead + table.title), WIDTH) + "\n")
    if evaluation.has_posterior and evaluation.convergence:
        _print_convergence(evaluation.convergence)
    if evaluation.loo:
        _print_loo(evaluation.loo)
    is_curve = len(evaluation.targets) >= MANY_TARGETS
    say(verdict_text(evaluation.verdict, 1 if is_curve else MOST_SENTENCES))


def verdict_text(verdict: Verdict, most: int = MOST_SENTENCES) -> str:
    """The status and its sentence, then the other checks that failed, then the advice."""
    lines = [f"Verdict: {verdict.status}", paragraph(verdict.sentence)]
    for label, sentences in ("Also", verdict.further_failures), ("Advice", verdict.advice):
        lines += [paragraph(sentence, label) for sentence in sentences[:most]]
        if (more := len(sentences) - most) > 0:
            lines.append(paragraph(f"{more:,} more, in the JSON.", label))
    return "\n".join(lines)


def say(line: str, error: bool = False) -> None:
    print(_printable(line), file=sys.stderr if error else sys.stdout)


def paragraph(text: str, label: str = "") -> str:
    """Text wrapped under a heading, after an optional label."""
    lead = f"  {label:10}" if label else "  "
    return textwrap.fill(
        text,
        WIDTH,
        initial_indent=lead,
        subsequent_indent=" " * len(lead),
        break_long_words=False,
        break_on_hyphens=False,
    )


def _print_scores(scores: Scores, verdict: Verdict) -> None:
    targets = list(scores["targets"].items())
    if len(targets) >= MANY_TARGETS:
        table = curve_table(scores)
        say(as_text(table._replace(title=f"{table.title}, on {scored_rows(scores)}"), WIDTH))
        say(paragraph(table.note))
        return
    say(f"Scores on {scored_rows(scores)}, ± one standard error")
    for start in range(0, len(targets), TARGETS_A_TABLE):
        Console(width=WIDTH).print(_score_table(dict(targets[start : start + TARGETS_A_TABLE])))
    _, first = targets[0]
    if len(targets) > 1:
        say(f"Coverage holds for each target on its own. Joint NLL: {format_number(scores['nll'])}")
    if "width" in first and verdict.status == "fail":
        say("These intervals are conformal. The verdict's are the predicted distribution's own.")
    if "worst_class" in scores:
        share, level = scores["worst_class_coverage"], 100 * scores["level"]
        say(f"Worst class: {level:g}% sets cover {share:.1%} of {describe_worst_class(scores)}")
    for note in level_notes(first):
        say(note)


def _score_table(targets: dict[str, Scores]) -> Table:
    table = Table("", box=box.SIMPLE_HEAD, show_edge=False)
    for name in targets:
        table.add_column(Text(_printable(name)), justify="right", overflow="fold")
    columns = list(targets.values())
    for key, label in SCORE_LABELS.items():
        if key in columns[0]:
            table.add_row(label, *(_score_cell(scores, key) for scores in columns))
    kind, extent = ("interval", "width") if "width" in columns[0] else ("set", "size")
    for level in columns[0]["levels"]:
        cells = (_coverage_cell(scores["levels"][level], extent) for scores in columns)
        table.add_row(f"{100 * float(level):g}% {kind}: covers, {extent}", *cells)
    return table


def _score_cell(scores: Scores, key: str) -> str:
    return "undefined" if scores[key] is None else plus_minus(scores[key], scores.get(f"{key}_se"))


def _coverage_cell(scores: Scores, extent: str) -> str:
    if scores["coverage"] is None:
        return "too few rows"
    return f"{scores['coverage']:.1%}, {format_number(scores[extent]):>7}"


def _print_convergence(convergence: Scores) -> None:
    say(f"Convergence: {convergence['status']}\n{paragraph(convergence['summary'])}")
    if {"step_size", "divergences"} <= convergence.keys():
        sizes = ", ".join(f"{size:.2g}" for size in convergence["step_size"][:MOST_LISTED])
        divergences = ", ".join(map(str, convergence["divergences"][:MOST_LISTED]))
        say(f"  Step sizes {sizes}; divergences {divergences}")


def _print_loo(loo: Scores) -> None:
    text = loo["summary"]
    if loo["status"] == "pass":
        elpd = plus_minus(loo["elpd"], loo["se"])
        text = f"The elpd of {loo['rows']:,} training rows is {elpd}. {text}"
    say(f"Leave-one-out: {loo['status']}\n{paragraph(text)}")
    if lines := loo["influential_lines"]:
        say(f"  Most influential lines: {', '.join(map(str, lines[:MOST_LISTED]))}")


def _printable(text: str) -> str:
    """Control characters in a name could drive the terminal, so spell them out."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
