"""Can these error bars be believed? Pass, fail, or too little data to say.

docs/verdict.md gives the method and the tolerances, and docs/results.md the error rates.
"""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from uqflax.diagnostics import class_checks, regression_checks
from uqflax.diagnostics.advice import advise
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.findings import FALSE_ALARMS, MAIN_SHARE, MIN_ROWS, MISSES, Finding, Remedy
from uqflax.diagnostics.independence import Independent, with_dependence

Status = Literal["pass", "fail", "too little data"]
MORE_ROWS = Remedy("more held-out rows", ("--folds=5",))
FOLLOW = Remedy("an input that explains the change, or recalibrating as new rows come in")


@dataclasses.dataclass(frozen=True)
class Check:
    """One test within a verdict."""

    name: str
    target: str | None
    failed: bool
    p_value: float  # allows for the tolerance and for all other checks, so below 0.05 fails
    sentence: str


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether error bars can be believed, with the checks behind that, and advice."""

    status: Status
    sentence: str  # what is wrong and what to try
    rows: int  # that count as independent: a group of rows counts once
    checks: tuple[Check, ...]
    advice: tuple[str, ...]  # findings that are no fault of calibration

    @property
    def further_failures(self) -> list[str]:
        """What the failed checks say beyond `sentence`, the clearest first."""
        has_several = len({check.target for check in self.checks} - {None}) > 1
        return [
            (f"{check.target!r}: " if has_several and check.target else "") + check.sentence
            for check in sorted(self.checks, key=lambda check: check.p_value)
            if check.failed and check.sentence[1:-1] not in self.sentence
        ]

    def to_json(self) -> dict[str, Any]:
        checks = [dataclasses.asdict(check) for check in self.checks]
        return vars(self) | {"checks": checks, "advice": list(self.advice)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Verdict":
        checks = tuple(Check(**check) for check in saved["checks"])
        return cls(
            saved["status"], saved["sentence"], saved["rows"], checks, tuple(saved["advice"])
        )


def judge(
    evidence: Evidence,
    broken: Sequence[str] = (),
    *,
    own_fit: bool = True,
    in_use: Collection[str] = (),
    accepts: Callable[[str], bool] | None = None,
    is_later: bool = False,
) -> Verdict:
    """The verdict on predictions for rows that they never learned from.

    Args:
        broken: Sentences about a broken fit, such as a diverged member. Any of them fails it.
        own_fit: Whether `uqflax fit` made the predictions, so that its flags are remedies.
        in_use: Flags not to suggest, such as "--folds" or "--likelihood=student_t".
        accepts: Whether the fit would take a flag. It is asked only of those about to be suggested.
        is_later: Whether these rows come after all that the predictions learned from.
    """
    checker: Any = regression_checks if isinstance(evidence, RegressionEvidence) else class_checks
    lines = evidence.lines_not_finite()
    independent = Independent.of(evidence)
    every_row, rows = dataclasses.replace(evidence, units=independent.units), len(independent.rows)
    counted, why_few = _in_words(independent, len(evidence))
    if rows < len(evidence):
        fitted_on = evidence.temperature_rows  # Those rows depend on each other as these do.
        fitted_on = fitted_on and max(round(fitted_on * rows / len(evidence)), 2)
        evidence = evidence.at(np.sort(independent.rows))
        evidence = dataclasses.replace(evidence, temperature_rows=fitted_on)

    def suggest(remedy: Remedy) -> str:
        flags = [f for f in remedy.flags if own_fit and not {f, f.split("=")[0]} & set(in_use)]
        flags = list(filter(accepts, flags))
        return f"try {remedy.words}" + (f" ({' or '.join(flags)})" if flags else "")

    if len(lines):
        found_in = f"{len(lines):,} prediction(s) are not finite, as in line {lines[0]}"
        broken = [*broken, f"{found_in}: the fit is broken, or those inputs are far out of range."]
    can_check = not len(lines) and rows >= MIN_ROWS
    found = list(checker.check(evidence)) if can_check else []
    checks = _share_budget(found)
    if independent.drift:
        target, drift = independent.drift
        found, checks = [(target, drift), *found], [_check(target, drift, share=1), *checks]
    failures = [pair for pair, check in zip(found, checks, strict=True) if check.failed]
    checks += [Check("fit", None, True, 0.0, fault) for fault in broken]
    advice = tuple(advise(every_row)) if can_check else ()

    def verdict(status: Status, clause: str) -> Verdict:
        return Verdict(status, _sentence(clause), rows, tuple(checks), advice)

    if broken:
        return Verdict("fail", broken[0], rows, tuple(checks), advice)
    if failures:
        (target, worst), others = failures[0], len({name for name, _ in failures}) - 1
        where = f"for {target!r}" + (f" (the first of {others + 1} that fail)" if others else "")
        clause, remedy = f"{worst.fault}: {worst.measured}", worst.remedy
        if worst.name == "drift" and len(failures) > 1:
            clause += f", and {failures[1][1].fault}"
        elif is_later and worst.name in ("mean", "scale", "confidence", "class shares"):
            clause, remedy = f"the errors drift with time, so on the latest rows {clause}", FOLLOW
        clause += f"; {suggest(remedy)}"
        return verdict("fail", f"{where}, {clause}" if len(evidence.names) > 1 else clause)
    if not rows:
        return verdict("too little data", f"there are no rows to check; {suggest(MORE_ROWS)}")

    # A noisy temperature blunts the checks, which is no matter if the rows rule the flaw out.
    is_ruled_out = all((finding.p_if_flawed or 0) <= MISSES for _, finding in found)
    needed = checker.rows_needed(evidence, None if is_ruled_out else evidence.temperature_rows)
    if needed and rows < needed:
        clause = f"ruling out {checker.FLAW} takes {needed:,} {counted}, not {rows:,}"
    elif is_ruled_out:
        return verdict("pass", f"no check failed, and {rows:,} {counted} rule out {checker.FLAW}")
    else:
        clause = (
            f"these {rows:,} {counted} do not rule out {checker.FLAW}, though the noise in a "
            f"temperature fitted on {evidence.temperature_rows} {counted} could explain it"
        )
    more = MORE_ROWS if counted == "rows" else MORE_ROWS._replace(words=f"more {counted}")
    return verdict("too little data", f"{why_few}{clause}; {suggest(more)}")


def _in_words(independent: Independent, rows: int) -> tuple[str, str]:
    """What the verdict counts, and a clause to say why those are fewer than the rows."""
    if independent.span > 1:
        return "stretches of rows", (
            "the errors drift or are correlated along the order of the rows, so a stretch of "
            f"about {round(rows / len(independent.rows)):,} counts once, and "
        )
    if independent.units is not None:
        return "groups of rows", f"the {rows:,} rows come in groups that each count once, and "
    return "rows", ""


def check_gaussian(y: ArrayLike, mean: ArrayLike, std: ArrayLike, **more: Any) -> Verdict:
    """The verdict on anyone's normal predictions, all (rows,) or all (rows, targets).

    `more` may give `inputs` and `groups`, as dicts of (rows,) columns, and `names` of targets.
    Repeats and order are looked for; (rows,) `units` and `times` give them outright.
    """
    evidence = RegressionEvidence.from_gaussian(y, mean, std, **more)
    return judge(with_dependence(evidence), own_fit=False)


def check_probs(
    y: ArrayLike, probs: ArrayLike, classes: Sequence | None = None, **more: Any
) -> Verdict:
    """The verdict on anyone's (rows, classes) probabilities, against (rows,) labels."""
    evidence = ClassEvidence.from_probs(y, probs, classes, **more)
    return judge(with_dependence(evidence), own_fit=False)


def _share_budget(found: list[tuple[str, Finding]]) -> list[Check]:
    """Weighted Bonferroni: the main checks divide their share, and the others the rest."""
    mains, checks = sum(finding.p_if_flawed is not None for _, finding in found), []
    for target, finding in found:
        is_main = finding.p_if_flawed is not None
        share = MAIN_SHARE / mains if is_main else (1 - MAIN_SHARE) / (len(found) - mains)
        checks.append(_check(target, finding, share))
    return checks


def _check(target: str, finding: Finding, share: float) -> Check:
    p_value = min(float(finding.p_value) / share, 1.0)
    failed = not p_value >= FALSE_ALARMS  # NaN must not pass.
    clause = f"{finding.fault}: {finding.measured}" if failed else finding.measured
    return Check(finding.name, target, failed, p_value, _sentence(clause))


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
