"""A comparison of methods as CSV, Markdown, LaTeX and a page, and for the terminal."""

import dataclasses
import functools
import textwrap
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np
import pandas as pd

from uqflax.diagnostics.elpd import Elpd
from uqflax.diagnostics.verdict import Verdict
from uqflax.files import PAGE
from uqflax.report import typeset
from uqflax.report.page import Report, render
from uqflax.report.set_tables import (
    MEAN_NOTE,
    MOST_TARGETS,
    by_target,
    cells_of,
    further_tables,
    main_table,
    without_idle_raw,
)
from uqflax.report.typeset import Cell, Column, Table
from uqflax.tables.notation import escaped

BEST, WORSE, TIED = "best", "worse", "cannot be told from noise"
SCREEN_WIDTH, SCREEN_LINES = 100, 15  # After this many lines, no further target is shown.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ComparisonReport:
    """What `compare` found, as plain data, and the forms in which it is shown."""

    FILES: ClassVar = "comparison.csv", "comparison.md", "comparison.tex", PAGE

    table: pd.DataFrame  # a row for each method, set and target, with the best method first
    rows: int  # distinct test rows
    splits: int
    seeds: int
    elpds: dict[str, Elpd]  # by row, or by group
    lines: np.ndarray | None = None  # of the test rows, in the user's file
    verdicts: Mapping[str, Verdict] = dataclasses.field(default_factory=dict)
    descriptions: Mapping[str, str] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    devices: str = ""  # on which the times were taken
    risk_curves: Mapping[str, tuple[np.ndarray, np.ndarray]] = dataclasses.field(
        default_factory=dict
    )  # (coverage, risk)

    def files(self) -> dict[str, str]:
        """The text of each of `FILES`."""
        csv = escaped(self.table).to_csv(index=False)
        texts = csv, self._markdown(), self._latex(), render(self.page)
        return dict(zip(self.FILES, texts, strict=True))

    def summary(self) -> str:
        """The main scores and the ranking, on about a screen."""
        tables: list[str] = []
        for main, *_ in self._tables:
            if sum(each.count("\n") for each in tables) < SCREEN_LINES:
                tables.append(typeset.as_text(main, SCREEN_WIDTH))
        notes = [self._caption("*", "~", len(tables)), *self._findings(brief=True)]
        wrap = textwrap.TextWrapper(SCREEN_WIDTH, break_on_hyphens=False).fill
        words = "\n".join(wrap(typeset.spell_controls(note)) for note in notes)
        return "\n" + "\n\n".join([*tables, typeset.as_text(self._ranking, SCREEN_WIDTH), words])

    @functools.cached_property
    def page(self) -> Report:
        """What report.html shows."""
        caption = self._caption("Bold", "Underlined")
        if self.seeds > 1 and len(self.elpds) > 1:
            caption += " The errors under the plots of elpd leave out the seeds."
        targets = list(self._by_target)
        return Report(
            title=", ".join(targets[:5]) + (", ..." if targets[5:] else ""),
            caption=caption,
            tables=[*(main for main, *_ in self._tables), self._ranking],
            findings=self._findings(),
            further_tables=[table for _, *further in self._tables for table in further],
            sets=self._by_target,
            risk_curves=self.risk_curves,
            elpds=self.elpds,
            loo_lines=self.lines if self._points == self.rows else None,
            facts=dict(self.descriptions),
            notes=tuple(self.notes),
        )

    def _markdown(self) -> str:
        findings = "\n".join(f"- {typeset.escape_markdown(each)}" for each in self._findings())
        first = map(typeset.as_markdown, self.page.tables)
        further = map(typeset.as_markdown, self.page.further_tables)
        return "\n\n".join([self._caption("Bold", "Italic"), *first, findings, *further]) + "\n"

    def _latex(self) -> str:
        """Each target ends its page, since LaTeX holds only so many floats at once."""
        (main, *further), *others = self._tables
        failed = [f"{name} failed, and is left out." for name in self._failures]
        main = main._replace(
            note=" ".join([self._caption("Bold", "Underlined"), main.note, *failed])
        )
        chapters = [[main, self._ranking, *further], *others]
        texts = ("\n\n".join(map(typeset.as_latex, tables)) for tables in chapters)
        return f"{typeset.TEX_PREAMBLE}\n\n" + "\n\n\\clearpage\n".join(texts) + "\n"

    @functools.cached_property
    def _by_target(self) -> dict[str, pd.DataFrame]:
        return by_target(without_idle_raw(self.table))

    @functools.cached_property
    def _tables(self) -> list[list[Table]]:
        """For each target, the main table and then the rest."""
        has_several = len(self._by_target) > 1
        return [
            [
                table._replace(title=f"{target}: {table.title}") if has_several else table
                for table in (main_table(rows), *further_tables(rows))
            ]
            for target, rows in list(self._by_target.items())[:MOST_TARGETS]
        ]

    @functools.cached_property
    def _methods(self) -> pd.DataFrame:
        """A row for each method that worked."""
        return self.table.dropna(subset="standing").drop_duplicates("method").set_index("method")

    @property
    def _failures(self) -> dict[str, str]:
        failed = self.table.reindex(columns=["method", "failure"]).dropna()
        return dict(zip(failed.method, failed.failure, strict=True))

    @property
    def _points(self) -> int:
        return len(next(iter(self.elpds.values())).pointwise)

    @property
    def _ranking(self) -> Table:
        methods, joint = self._methods, "Joint " if len(self._by_target) > 1 else ""
        gaps = [
            Cell(BEST) if standing == BEST else cell._replace(mark="tied" * (standing == TIED))
            for cell, standing in zip(cells_of(methods, "gap"), methods.standing, strict=True)
        ]
        columns = {
            f"{joint}NLL above the best": gaps,
            "Verdict": list(map(Cell, methods.verdict)),
            "Training, s a fit": cells_of(methods, "train_seconds"),
            f"Prediction, ms a {'split' if self.splits > 1 else 'test set'}": cells_of(
                methods, "predict_seconds", 1000
            ),
        }
        named = [Column("", label, cells) for label, cells in columns.items()]
        note = f"Times are on {self.devices}." if self.devices else ""
        return Table("Ranking and cost", "Method", list(methods.index), named, note)

    def _caption(self, best: str, tied: str, targets: int = MOST_TARGETS) -> str:
        """`best` and `tied` say how those are marked, and `targets` how many are shown."""
        over = "those rows" if self._points == self.rows else f"their {self._points:,} groups"
        seeds = f" and {self.seeds} seeds"
        if self.seeds == 1:
            seeds = ", with one seed, which leaves out the luck of training"
        splits = f", from {self.splits:,} splits" if self.splits > 1 else ""
        sentences = [
            f"Test scores are on {self.rows:,} distinct held-out rows{splits}.",
            f"± is one standard error over {over}{seeds}.",
        ]
        if "raw_nll" in self.table and "raw_nll" not in next(iter(self._by_target.values())):
            sentences.append("No model was recalibrated, so all scores are raw.")
        if (self.table[self.table.kind != "test"].groupby("kind")["set"].nunique() > 1).any():
            sentences.append(MEAN_NOTE)
        if len(self._methods) > 1:
            sentences.append(
                f"{best}: the best. {tied}: tied, by a paired t test at 5% for all pairs."
            )
        if (count := len(self._by_target)) > targets:
            sentences.append(f"Of {count:,} targets, {count - targets:,} more are in the CSV file.")
        return " ".join(sentences)

    def _findings(self, brief: bool = False) -> list[str]:
        """If `brief`, without the verdicts that pass."""
        standing, best = self._methods.standing, self._methods.index[0]
        seeds = f"With {self.seeds} seeds" if self.seeds > 1 else "With one seed"
        sentences = {TIED: seeds + ", {} cannot be told from {}.", WORSE: "{} did worse than {}."}
        ranking = [f"{best} has the lowest NLL."] + [
            sentence.format(_listed(list(standing.index[standing == each])), best)
            for each, sentence in sentences.items()
            if (standing == each).any()
        ]
        found = [" ".join(ranking)] if len(standing) > 1 else []
        alike: dict[str, list[str]] = {}
        for name, verdict in self.verdicts.items():
            if verdict.status != "pass" or not brief:
                alike.setdefault(f"{verdict.status}. {verdict.sentence}", []).append(name)
        found += [f"Verdict on {_listed(names)}: {text}" for text, names in alike.items()]
        return found + [f"{name} failed. {why}" for name, why in self._failures.items()]


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
