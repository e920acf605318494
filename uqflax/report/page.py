"""`report.html`: one self-contained page, with no scripts and no outside requests."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from uqflax.diagnostics.elpd import Elpd, Loo
from uqflax.diagnostics.evaluation import Evaluation, Scores
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.independence import find_independent_rows
from uqflax.diagnostics.ranks import RankCheck
from uqflax.diagnostics.response import Response
from uqflax.diagnostics.verdict import Verdict
from uqflax.report import gallery
from uqflax.report.score_tables import candidate_table, score_section
from uqflax.report.set_tables import (
    MOST_TARGETS,
    by_target,
    frame_of,
    tables_of_sets,
    without_idle_raw,
)
from uqflax.report.typeset import Table, spell_controls

if TYPE_CHECKING:
    import jinja2

FLAG = re.compile(r"(?<![\w-])(--[a-z_]+(?:=\w+)?)")


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Report:
    """What a page can show. Only the parts that are given are drawn."""

    title: str
    verdict: Verdict | None = None
    evidence: Evidence | None = None
    metrics: Scores | None = None  # as in metrics.json
    facts: dict[str, str] = dataclasses.field(default_factory=dict)  # what was read and fitted
    notes: tuple[str, ...] = ()
    history: pd.DataFrame | None = None  # member, step, training_loss; maybe validation_nll, kept
    convergence: tuple[str, str] | None = None  # a status and a sentence
    chains: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # (chains, draws)
    loo: Loo | None = None
    loo_lines: np.ndarray | None = None  # in the user's file, of the rows in `loo` and `elpds`
    elpds: dict[str, Elpd] = dataclasses.field(default_factory=dict)
    ranks: RankCheck | None = None
    stack: Scores | None = None  # as in metrics.json
    responses: Sequence[Response] = ()
    response_notes: Sequence[str] = ()
    indices: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)  # Sobol's
    corners: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)  # draws, by title

    caption: str = ""  # of the tables
    tables: Sequence[Table] = ()  # of methods, or of sets of data
    findings: Sequence[str] = ()
    further_tables: Sequence[Table] = ()
    sets: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)  # scores, by target
    risk_curves: Mapping[str, tuple[np.ndarray, np.ndarray]] = dataclasses.field(
        default_factory=dict
    )

    @functools.cached_property
    def sections(self) -> list[gallery.Section]:
        """The pictures, drawn once for both the page and the logs."""
        return [section for section in _sections(self) if not section.is_empty]


# A report lives as long as its evaluation, so that its pictures are drawn only once.
_reports: weakref.WeakKeyDictionary[Evaluation, Report] = weakref.WeakKeyDictionary()


def report_html(evaluation: Evaluation) -> str:
    """A model's page: the verdict, the scores and the pictures."""
    if evaluation.saved_report is not None:
        return evaluation.saved_report
    return render(report_for(evaluation))


def report_for(evaluation: Evaluation) -> Report:
    """What a model's page shows."""
    if evaluation in _reports:
        return _reports[evaluation]
    targets, convergence, loo = evaluation.targets, evaluation.convergence, evaluation.loo
    loo_facts = {"Leave-one-out": f"{loo['status']}: {loo['summary']}"} if loo else {}
    sets = by_target(without_idle_raw(frame_of(evaluation.sets)))
    tables = [
        table._replace(title=f"{target}: {table.title}") if len(sets) > 1 else table
        for target, rows in list(sets.items())[:MOST_TARGETS]
        for table in tables_of_sets(rows)
    ]
    _reports[evaluation] = report = Report(
        title=", ".join(targets[:5]) + (", ..." if targets[5:] else ""),
        verdict=evaluation.verdict,
        evidence=_to_draw(evaluation.evidence),
        metrics=evaluation.scores if evaluation.scores.get("rows") else None,
        facts=evaluation.facts | loo_facts,
        notes=evaluation.notes,
        history=evaluation.history,
        convergence=(convergence["status"], convergence["summary"]) if convergence else None,
        chains=evaluation.chains,
        loo=evaluation.pointwise_loo,
        loo_lines=evaluation.loo_lines,
        stack=evaluation.stack,
        responses=evaluation.responses,
        response_notes=evaluation.response_notes,
        caption="± is one standard error.",
        tables=tables,
        sets=sets,
    )
    return report


def render(report: Report) -> str:
    """The HTML of a page."""
    checks = report.verdict.checks if report.verdict else ()
    by_p_value = sorted(checks, key=lambda check: check.p_value)
    scores = score_section(report.metrics) if report.metrics else None
    candidates = candidate_table(report.stack) if report.stack else None
    html = _template().render(
        report=report, scores=scores, checks=by_p_value, candidates=candidates
    )
    return html.strip() + "\n"


def _sections(report: Report) -> Iterator[gallery.Section]:
    checks = report.verdict.checks if report.verdict else ()
    if isinstance(report.evidence, RegressionEvidence) and len(report.evidence):
        yield from gallery.regression_sections(report.evidence, [c for c in checks if c.failed])
    if isinstance(report.evidence, ClassEvidence) and len(report.evidence):
        yield gallery.classification_section(report.evidence)
    yield gallery.response_section(report.responses, report.indices, report.response_notes)
    yield gallery.corner_section(report.corners)
    yield from gallery.shift_sections(report.sets)
    yield gallery.risk_section(report.risk_curves)
    if report.ranks is not None:
        yield gallery.ranks_section(report.ranks)
    if report.chains:
        yield gallery.chains_section(report.chains)
    yield gallery.elpd_section(report.loo, report.elpds, report.loo_lines)
    if report.history is not None:
        yield gallery.training_section(report.history)


@functools.cache
def _template() -> jinja2.Template:
    import jinja2  # Most commands write no page.

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        finalize=_spell_control_characters,
        extensions=["jinja2.ext.do"],
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"commas": "{:,}".format, "split_at_flags": _split_at_flags}
    return environment.get_template("page.html.jinja", globals={"describe_ranks": _describe_ranks})


def _spell_control_characters(value: object) -> object:
    if not isinstance(value, str) or hasattr(value, "__html__") or value.isprintable():
        return value
    return spell_controls(value)


def _split_at_flags(sentence: str) -> Iterator[tuple[str, str | None]]:
    """Words, each with the flag that follows. A browser would break a flag at its hyphens."""
    parts = FLAG.split(sentence)
    return itertools.zip_longest(parts[::2], parts[1::2])


def _describe_ranks(check: RankCheck) -> tuple[str, list[str]]:
    """A sentence, and what is wrong with each quantity that fails."""
    faults = [f"{name} is {shape}" for name, shape in check.shapes.items() if shape != "uniform"]
    found = f"{len(faults):,} of {len(check.shapes):,} quantities have uneven ranks"
    sentence = (
        f"{found if faults else 'No quantity has uneven ranks'}, in {len(check.ranks):,} "
        f"replicates of {check.draws:,} draws."
    )
    sentence += f" Failed fits, left out: {check.failed_fits:,}." if check.failed_fits else ""
    return sentence, faults


def _to_draw(evidence: Evidence | None) -> Evidence | None:
    """Of positions, those that the verdict checked, for which the pictures' bands hold."""
    if evidence is None or not evidence.has_positions:
        return evidence
    return evidence.take(np.sort(find_independent_rows(evidence).rows))
