"""Can these error bars be believed? Pass, fail, or too little data to say.

docs/verdict.md gives the method and the tolerances, and docs/results.md the error rates.
"""

import dataclasses
import math
from collections.abc import Callable, Collection, Sequence
from types import ModuleType
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike

from uqflax.diagnostics import classification_checks, regression_checks
from uqflax.diagnostics.advice import advise
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.findings import (
    FALSE_ALARMS,
    FOLDS,
    MAIN_SHARE,
    MIN_ROWS,
    MISSES,
    Finding,
    Remedy,
    Setting,
)
from uqflax.diagnostics.independence import (
    LEAST_EXAMPLES,
    IndependentRows,
    detect_dependence,
    find_independent_rows,
)

Status = Literal["pass", "fail", "too little data"]
TargetFinding = tuple[str, Finding]  # with the name of its target
Outcome = tuple[Status, str, Remedy | None]  # with a clause that says why, and what to try

BROKEN_FIT = "fit"  # the name of the check that a broken fit fails
SHIFT_CHECKS = "mean", "scale", "confidence", "class shares"  # those that drift would fail
FOLLOW_DRIFT = Remedy("an input that explains the change, or recalibrating as new rows come in")


@dataclasses.dataclass(frozen=True)
class Check:
    """One test within a verdict."""

    name: str
    target: str | None
    failed: bool
    p_value: float  # allows for the tolerance and for all other checks, so below 0.05 fails
    sentence: str
    column: str | None = None  # the input or group that the sentence is about, if any

    def to_json(self) -> dict[str, Any]:
        saved = dataclasses.asdict(self)
        if self.column is None:
            del saved["column"]
        return saved

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        check = cls(**saved)
        # JSON has no NaN.
        return dataclasses.replace(check, p_value=math.nan) if saved["p_value"] is None else check


@dataclasses.dataclass(frozen=True)
class Verdict:
    """Whether error bars can be believed, with the checks behind that, and advice."""

    status: Status
    sentence: str  # what is wrong and what to try: of a broken fit, or else of the first failure
    rows: int  # that count as independent: a group of rows counts once
    checks: tuple[Check, ...]
    advice: tuple[str, ...]  # findings that are no fault of calibration

    @property
    def further_failures(self) -> list[str]:
        """What the failed checks say beyond `sentence`, the clearest first."""
        failed = [check for check in self.checks if check.failed]
        further = sorted(failed, key=lambda check: check.name != BROKEN_FIT)[1:]
        has_several = len({check.target for check in self.checks} - {None}) > 1
        return [
            (f"{check.target!r}: " if has_several and check.target else "") + check.sentence
            for check in sorted(further, key=lambda check: check.p_value)
        ]

    def to_json(self) -> dict[str, Any]:
        checks = [check.to_json() for check in self.checks]
        return vars(self) | {"checks": checks, "advice": list(self.advice)}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        checks, advice = tuple(map(Check.from_json, saved["checks"])), tuple(saved["advice"])
        return cls(saved["status"], saved["sentence"], saved["rows"], checks, advice)


def check_gaussian(y: ArrayLike, mean: ArrayLike, std: ArrayLike, **more: Any) -> Verdict:
    """The verdict on anyone's normal predictions, all (rows,) or all (rows, targets).

    `more` may give `inputs` and `groups`, as dicts of (rows,) columns, and `names` of targets.
    Repeats and order are looked for; (rows,) `units` and `times` give them outright.
    """
    evidence = RegressionEvidence.from_gaussian(y, mean, std, **more)
    return judge(detect_dependence(evidence), own_fit=False)


def check_probs(
    y: ArrayLike, probs: ArrayLike, classes: Sequence | None = None, **more: Any
) -> Verdict:
    """The verdict on anyone's (rows, classes) probabilities, against (rows,) labels."""
    evidence = ClassEvidence.from_probs(y, probs, classes, **more)
    return judge(detect_dependence(evidence), own_fit=False)


def judge(
    evidence: Evidence,
    broken: Sequence[str] = (),
    *,
    own_fit: bool = True,
    in_use: Collection[str] = (),
    accepts: Callable[[Setting], bool] | None = None,
    is_later: bool = False,
    independent: IndependentRows | None = None,
) -> Verdict:
    """The verdict on predictions for rows that they never learned from.

    Args:
        broken: Sentences about a broken fit, such as a diverged member. Any of them fails it.
        own_fit: Whether `uqflax fit` made the predictions, so that its flags are remedies.
        in_use: Flags not to suggest, such as "--folds" or "--likelihood=student_t".
        accepts: Whether the fit would take a setting, which has an `option` and a `value`. It is
            asked only of those about to be suggested.
        is_later: Whether these rows come after all that the predictions learned from.
        independent: The result of `find_independent_rows`, if the caller has it already.
    """
    independent = independent or find_independent_rows(evidence)
    sample, lines = _independent_sample(evidence, independent), evidence.lines_not_finite()
    if len(lines):
        found_in = f"{len(lines):,} prediction(s) are not finite, as in line {lines[0]}"
        broken = [*broken, f"{found_in}: the fit is broken, or those inputs are far out of range."]

    found: list[TargetFinding] = []
    advice: tuple[str, ...] = ()
    if not len(lines) and len(sample) >= MIN_ROWS:
        found = list(_checks_for(sample).check(sample))
        advice = tuple(advise(dataclasses.replace(evidence, units=independent.units)))
    checks = _share_budget(found)
    if independent.drift:
        found, checks = [independent.drift, *found], [_check(*independent.drift, share=1), *checks]
    failures = [pair for pair, check in zip(found, checks, strict=True) if check.failed]
    checks += [Check(BROKEN_FIT, None, True, 0.0, fault) for fault in broken]

    rows = _examples(evidence, independent) if evidence.has_positions else len(sample)
    if broken:
        return Verdict("fail", broken[0], rows, tuple(checks), advice)
    if failures:
        status, clause, remedy = _explain_failure(failures, len(evidence.names), is_later)
    else:
        status, clause, remedy = _pass_if_enough_rows(sample, found, independent, evidence)
    if remedy is not None:
        unused = [s for s in remedy.settings if own_fit and not s.is_among(in_use)]
        flags = " or ".join(setting.flag for setting in filter(accepts, unused))
        clause += f"; try {remedy.words}" + (f" ({flags})" if flags else "")
    return Verdict(status, _sentence(clause), rows, tuple(checks), advice)


def _independent_sample(evidence: Evidence, independent: IndependentRows) -> Evidence:
    rows = len(independent.rows)
    if rows == len(evidence):
        return evidence
    fitted_on = evidence.temperature_rows  # Those rows depend on each other as these do.
    fitted_on = fitted_on and max(round(fitted_on * rows / len(evidence)), 2)
    return dataclasses.replace(evidence.take(np.sort(independent.rows)), temperature_rows=fitted_on)


def _examples(evidence: Evidence, independent: IndependentRows) -> int:
    """How many independent examples, or groups of them, some positions come from."""
    return len(evidence) if independent.units is None else int(independent.units.max()) + 1


def _checks_for(evidence: Evidence) -> ModuleType:
    """The module with `check`, `rows_needed` and `FLAW` for this kind of evidence."""
    return regression_checks if isinstance(evidence, RegressionEvidence) else classification_checks


def _share_budget(found: list[TargetFinding]) -> list[Check]:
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
    return Check(finding.name, target or None, failed, p_value, _sentence(clause), finding.column)


def _explain_failure(failures: list[TargetFinding], targets: int, is_later: bool) -> Outcome:
    """Explain the first failure, since the checks come in the order that explains best."""
    target, first = failures[0]
    clause, remedy = f"{first.fault}: {first.measured}", first.remedy
    if first.name == "drift" and len(failures) > 1:
        clause += f", and {failures[1][1].fault}"
    elif is_later and first.name in SHIFT_CHECKS:
        clause, remedy = f"the errors drift with time, so on the latest rows {clause}", FOLLOW_DRIFT
    if targets > 1 and target:
        failing = len({name for name, _ in failures if name})
        among = f" (the first of {failing} that fail)" if failing > 1 else ""
        clause = f"for {target!r}{among}, {clause}"
    return "fail", clause, remedy


def _pass_if_enough_rows(
    sample: Evidence, found: list[TargetFinding], independent: IndependentRows, evidence: Evidence
) -> Outcome:
    """No check failed. That is a pass only if these rows would have shown a clear flaw."""
    rows, all_rows, checks = len(sample), len(evidence), _checks_for(sample)
    counted, why_few, more_rows = "rows", "", Remedy("more held-out rows", (FOLDS,))
    if not rows:
        return "too little data", "there are no rows to check", more_rows
    if evidence.has_positions:
        if (examples := _examples(evidence, independent)) < LEAST_EXAMPLES:
            clause = f"a verdict on positions takes {LEAST_EXAMPLES} independent rows"
            return "too little data", f"{clause}, not {examples}", more_rows
        counted = "nearly independent positions"
        why_few = f"the positions come from {examples:,} independent rows, and "
    elif independent.span > 1:
        counted, more_rows = "stretches of rows", Remedy("more stretches of rows", (FOLDS,))
        why_few = (
            "the errors drift or are correlated along the order of the rows, so a stretch of "
            f"about {round(all_rows / rows):,} counts once, and "
        )
    elif independent.units is not None:
        counted, more_rows = "groups of rows", Remedy("more groups of rows", (FOLDS,))
        why_few = f"the {all_rows:,} rows come in groups that each count once, and "

    # A noisy temperature blunts the checks, which is no matter if the rows rule the flaw out.
    is_ruled_out = all((finding.p_if_flawed or 0) <= MISSES for _, finding in found)
    needed = checks.rows_needed(sample, None if is_ruled_out else sample.temperature_rows)
    if needed and rows < needed:
        clause = f"ruling out {checks.FLAW} takes {needed:,} {counted}, not {rows:,}"
    elif is_ruled_out:
        return "pass", f"no check failed, and {rows:,} {counted} rule out {checks.FLAW}", None
    else:
        clause = (
            f"these {rows:,} {counted} do not rule out {checks.FLAW}, though the noise in a "
            f"temperature fitted on {sample.temperature_rows} {counted} could explain it"
        )
    return "too little data", why_few + clause, more_rows


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
