"""`report.html`: one self-contained page, with no scripts and no outside requests."""

from __future__ import annotations

import base64
import dataclasses
import functools
import re
import weakref
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np

from uqflax.diagnostics.elpd import Elpd
from uqflax.diagnostics.evaluation import Evaluation
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.loo import Loo
from uqflax.diagnostics.ranks import RankCheck
from uqflax.diagnostics.verdict import Check, Verdict
from uqflax.report import gallery
from uqflax.report.canvas import Picture
from uqflax.report.markup import Html, bullets, escaped, table, tag
from uqflax.report.score_tables import score_tables

if TYPE_CHECKING:
    import pandas as pd

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
MAX_FAILED, MAX_CHECKS = 5, 300
FLAG = re.compile(r"(?<![\w-])(--[a-z_]+(?:=\w+)?)")
MARKS = {"pass": "✓", "fail": "✕"}


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Report:
    """What a page can show. Only the parts that are given are drawn."""

    title: str
    verdict: Verdict | None = None
    evidence: Evidence | None = None
    metrics: dict[str, Any] | None = None  # as in metrics.json
    facts: dict[str, str] = dataclasses.field(default_factory=dict)  # what was read and fitted
    notes: tuple[str, ...] = ()
    history: pd.DataFrame | None = None  # member, step, training_loss; maybe validation_nll, kept
    convergence: tuple[str, str] | None = None  # a status and a sentence
    chains: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)  # (chains, draws)
    loo: Loo | None = None
    loo_lines: np.ndarray | None = None  # in the user's file, of the rows in `loo` and `elpds`
    elpds: dict[str, Elpd] = dataclasses.field(default_factory=dict)
    ranks: RankCheck | None = None
    comparison: tuple[Html, ...] = ()  # of several methods

    @functools.cached_property
    def sections(self) -> list[gallery.Section]:
        """The pictures, drawn once for both the page and the logs."""
        return [section for section in _sections(self, _failed(self)) if not section.is_empty]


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
    _reports[evaluation] = report = Report(
        title=", ".join(targets[:5]) + (", ..." if targets[5:] else ""),
        verdict=evaluation.verdict,
        evidence=evaluation.evidence,
        metrics=evaluation.scores if evaluation.scores.get("rows") else None,
        facts=evaluation.facts | loo_facts,
        notes=evaluation.notes,
        history=evaluation.history,
        convergence=(convergence["status"], convergence["summary"]) if convergence else None,
        chains=evaluation.chains,
        loo=evaluation.pointwise_loo,
        loo_lines=evaluation.loo_lines,
    )
    return report


def render(report: Report) -> str:
    checks = report.verdict.checks if report.verdict else ()
    failed = _failed(report)
    parts = [
        *([("Comparison", report.comparison)] if report.comparison else []),
        *([("Scores", score_tables(report.metrics))] if report.metrics else []),
        *((section.heading, _gallery(section, failed)) for section in report.sections),
        *([("Checks", _checks(checks))] if checks else []),
        *([("About this run", _about(report))] if report.facts or report.notes else []),
    ]
    links = [tag("a", heading, href=f"#part-{i}") for i, (heading, _) in enumerate(parts)]
    body = tag(
        "main",
        tag("header", tag("p", "uqflax report", class_="eyebrow"), tag("h1", report.title)),
        tag("div", *_statuses(report), class_="statuses"),
        tag("nav", *links) if len(links) > 1 else "",
        *(
            tag("section", tag("h2", heading), *content, id=f"part-{i}")
            for i, (heading, content) in enumerate(parts)
        ),
    )
    css = resources.files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    return (
        '<!doctype html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">\n'
        f"{tag('title', report.title)}\n<style>\n{css}</style>\n</head>\n"
        f"<body>\n{body}\n</body>\n</html>\n"
    )


def _failed(report: Report) -> list[Check]:
    checks = report.verdict.checks if report.verdict else ()
    return sorted((check for check in checks if check.failed), key=lambda check: check.p_value)


def _sections(report: Report, failed: Sequence[Check]) -> Iterator[gallery.Section]:
    if isinstance(report.evidence, RegressionEvidence) and len(report.evidence):
        yield from gallery.of_numbers(report.evidence, failed)
    if isinstance(report.evidence, ClassEvidence) and len(report.evidence):
        yield gallery.of_classes(report.evidence)
    if report.ranks is not None:
        yield gallery.of_ranks(report.ranks)
    if report.chains:
        yield gallery.of_chains(report.chains)
    yield gallery.of_held_out(report.loo, report.elpds, report.loo_lines)
    if report.history is not None:
        yield gallery.of_training(report.history)


def _statuses(report: Report) -> Iterator[Html]:
    if verdict := report.verdict:
        advice = [tag("h4", "Advice"), bullets(verdict.advice)] if verdict.advice else []
        subject = f"Calibration, on {verdict.rows:,} rows"
        others = _failures(verdict.further_failures)
        yield _status(subject, verdict.status, verdict.sentence, others, *advice)
    if (ranks := report.ranks) is not None:
        wrong = [f"{name} is {shape}" for name, shape in ranks.shapes.items() if shape != "uniform"]
        found = f"{len(wrong):,} of {len(ranks.shapes):,} quantities have uneven ranks"
        sentence = (
            f"{found if wrong else 'No quantity has uneven ranks'}, in {len(ranks.ranks):,} "
            f"replicates of {ranks.draws:,} draws."
        )
        sentence += f" Failed fits, left out: {ranks.failed_fits:,}." if ranks.failed_fits else ""
        yield _status("Simulation-based calibration", ranks.status, sentence, bullets(wrong[:10]))
    if report.convergence:
        yield _status("Convergence", *report.convergence)


def _status(subject: str, status: str, sentence: str, *more: Html) -> Html:
    parts = FLAG.split(sentence)  # Every second part is a flag, which must not break over lines.
    words = [tag("code", part) if i % 2 else part for i, part in enumerate(parts)]
    return tag(
        "div",
        tag("p", subject, class_="eyebrow"),
        tag("p", tag("span", MARKS.get(status, "?")), status.capitalize(), class_="outcome"),
        tag("p", *words, class_="sentence"),
        *more,
        class_=f"status {status if status in MARKS else 'unsure'}",
    )


def _failures(sentences: Sequence[str]) -> Html:
    more = len(sentences) - MAX_FAILED
    rest = [f"{more:,} more failed: see Checks, below."] if more > 0 else []
    return bullets([*sentences[:MAX_FAILED], *rest], class_="failures")


def _gallery(section: gallery.Section, failed: Sequence[Check]) -> Iterator[Html]:
    if section.target is not None:
        yield _failures([check.sentence for check in failed if check.target == section.target])
    yield from (tag("p", note, class_="note") for note in section.notes if note)
    for row in section.rows:
        captions = [picture.caption for picture in row.pictures]
        is_shared = len(captions) > 1 and len(set(captions)) == 1
        if row.heading and (captions or row.note):
            yield tag("h3", row.heading)
        if note := f"{captions[0] if is_shared else ''} {row.note}".strip():
            yield tag("p", note, class_="note")
        if row.pictures:
            figures = [_figure(picture, not is_shared) for picture in row.pictures]
            least_width = f"--least: {round(84 * row.pictures[0].shape.width)}px"
            yield tag("div", *figures, class_="pictures", style=least_width)


def _figure(picture: Picture, has_caption: bool) -> Html:
    source = base64.b64encode(picture.png).decode()
    alt = escaped(f"{picture.title}. {picture.caption}")
    image = Html(f'<img src="data:image/png;base64,{source}" alt="{alt}">')
    caption = tag("figcaption", picture.caption) if has_caption else ""
    return tag("figure", tag("h4", picture.title, title=picture.title), image, caption)


def _checks(checks: Sequence[Check]) -> Iterator[Html]:
    note = "Each p allows for the tolerance and for all other checks, so below 0.05 fails."
    yield tag("p", note, class_="note")
    for has_failed, word in [(True, "failed"), (False, "did not fail")]:
        own = sorted((c for c in checks if c.failed == has_failed), key=lambda c: c.p_value)
        rows = [[c.name, c.target or "", f"{c.p_value:.2g}", c.sentence] for c in own[:MAX_CHECKS]]
        cut = f"; the {MAX_CHECKS} with the least p are listed" if len(own) > MAX_CHECKS else ""
        if own:
            yield tag(
                "details",
                tag("summary", f"{len(own):,} of {len(checks):,} {word}{cut}"),
                table(["Check", "Target", "p", "Finding"], rows),
                **({"class_": "checks failed", "open": ""} if has_failed else {"class_": "checks"}),
            )


def _about(report: Report) -> Iterator[Html]:
    facts = (Html(tag("dt", label) + tag("dd", text)) for label, text in report.facts.items())
    yield tag("dl", *facts)
    yield bullets(report.notes)
