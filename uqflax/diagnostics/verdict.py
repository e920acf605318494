"""Can these error bars be believed? Pass, fail, or too little data to say.

docs/verdict.md gives the method and the tolerances, and docs/results.md the error rates.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, Literal

from numpy.typing import ArrayLike

from uqflax.diagnostics import class_checks, regression_checks
from uqflax.diagnostics.advice import advise
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.findings import FALSE_ALARMS, MAIN_SHARE, MIN_ROWS, MISSES, Finding, Remedy

Status = Literal["pass", "fail", "too little data"]
MORE_ROWS = Remedy("more held-out rows", ("--folds=5",))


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
    rows: int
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
) -> Verdict:
    """The verdict on predictions for rows that they never learned from.

    Args:
        broken: Sentences about a broken fit, such as a diverged member. Any of them fails it.
        own_fit: Whether `uqflax fit` made the predictions, so that its flags are remedies.
        in_use: Flags not to suggest, such as "--folds" or "--likelihood=student_t".
    """
    checker: Any = regression_checks if isinstance(evidence, RegressionEvidence) else class_checks
    rows = len(evidence)

    def suggest(remedy: Remedy) -> str:
        flags = [f for f in remedy.flags if own_fit and not {f, f.split("=")[0]} & set(in_use)]
        return f"try {remedy.words}" + (f" ({' or '.join(flags)})" if flags else "")

    if len(lines := evidence.lines_not_finite()):
        found_in = f"{len(lines):,} prediction(s) are not finite, as in line {lines[0]}"
        broken = [*broken, f"{found_in}: the fit is broken, or those inputs are far out of range."]
    can_check = not len(lines) and rows >= MIN_ROWS
    found = list(checker.check(evidence)) if can_check else []
    checks = _share_budget(found)
    failures = [pair for pair, check in zip(found, checks, strict=True) if check.failed]
    checks += [Check("fit", None, True, 0.0, fault) for fault in broken]
    advice = tuple(advise(evidence)) if can_check else ()

    def verdict(status: Status, clause: str) -> Verdict:
        return Verdict(status, _sentence(clause), rows, tuple(checks), advice)

    if broken:
        return Verdict("fail", broken[0], rows, tuple(checks), advice)
    if failures:
        (target, worst), others = failures[0], len({name for name, _ in failures}) - 1
        where = f"for {target!r}" + (f" (the first of {others + 1} that fail)" if others else "")
        clause = f"{worst.fault}: {worst.measured}; {suggest(worst.remedy)}"
        return verdict("fail", f"{where}, {clause}" if len(evidence.names) > 1 else clause)
    if not rows:
        return verdict("too little data", f"there are no rows to check; {suggest(MORE_ROWS)}")

    # A noisy temperature blunts the checks, which is no matter if the rows rule the flaw out.
    is_ruled_out = all((finding.p_if_flawed or 0) <= MISSES for _, finding in found)
    needed = checker.rows_needed(evidence, None if is_ruled_out else evidence.temperature_rows)
    if needed and rows < needed:
        clause = f"ruling out {checker.FLAW} takes {needed:,} rows, not {rows:,}"
    elif is_ruled_out:
        return verdict("pass", f"no check failed, and {rows:,} rows rule out {checker.FLAW}")
    else:
        clause = (
            f"these {rows:,} rows do not rule out {checker.FLAW}, though the noise in a "
            f"temperature fitted on {evidence.temperature_rows} rows could explain it"
        )
    return verdict("too little data", f"{clause}; {suggest(MORE_ROWS)}")


def check_gaussian(y: ArrayLike, mean: ArrayLike, std: ArrayLike, **more: Any) -> Verdict:
    """The verdict on anyone's normal predictions, all (rows,) or all (rows, targets).

    `more` may give `inputs` and `groups`, as dicts of (rows,) columns, and `names` of targets.
    """
    return judge(RegressionEvidence.from_gaussian(y, mean, std, **more), own_fit=False)


def check_probs(
    y: ArrayLike, probs: ArrayLike, classes: Sequence | None = None, **more: Any
) -> Verdict:
    """The verdict on anyone's (rows, classes) probabilities, against (rows,) labels."""
    return judge(ClassEvidence.from_probs(y, probs, classes, **more), own_fit=False)


def _share_budget(found: list[tuple[str, Finding]]) -> list[Check]:
    """Weighted Bonferroni: the main checks divide their share, and the others the rest."""
    mains, checks = sum(finding.p_if_flawed is not None for _, finding in found), []
    for target, finding in found:
        is_main = finding.p_if_flawed is not None
        share = MAIN_SHARE / mains if is_main else (1 - MAIN_SHARE) / (len(found) - mains)
        p_value = min(float(finding.p_value) / share, 1.0)
        failed = not p_value >= FALSE_ALARMS  # NaN must not pass.
        clause = f"{finding.fault}: {finding.measured}" if failed else finding.measured
        checks.append(Check(finding.name, target, failed, p_value, _sentence(clause)))
    return checks


def _sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
