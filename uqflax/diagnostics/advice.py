"""Findings that are no fault of calibration, so they never change the verdict."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import special

from uqflax.data.reduction import MANY_TARGETS
from uqflax.diagnostics.evidence import (
    ClassEvidence,
    Evidence,
    RegressionEvidence,
    hat_values,
    z_scores,
)
from uqflax.tables.names import few, listing

CHANCE = 0.01  # of each kind of advice, where nothing is amiss
LEAST_SKILL = 0.02  # the share of a constant prediction's squared error that must go
LEAST_LOG_SKILL = 0.05
LEAST_UNLEARNED = 0.05  # the share of a target's variance that a pattern in the errors must hold
PATTERN_ROWS = 2000
MAX_LEVERAGE_INPUTS = 500
LINES_SHOWN = 5
LEAST_COPY_ROWS = 20
NOISY_COPY, ROUNDED_COPY = 0.9999, 0.999  # rank correlations
COPY_MISTAKES = 0.02
UNSTABLE_MEAN = 5  # times the median. There, an sd that is 10% off moves the mean by 40%.


def advise(evidence: Evidence) -> Iterator[str]:
    """A sentence or two on each finding."""
    if isinstance(evidence, RegressionEvidence):
        yield from _for_regression(evidence)
    elif isinstance(evidence, ClassEvidence):
        yield from _for_classification(evidence)
    yield from _high_leverage(evidence)


def _for_regression(evidence: RegressionEvidence) -> Iterator[str]:
    chance = CHANCE / len(evidence.names)
    limit = max(4, -special.ndtri(chance / 2 / len(evidence)))
    count = len(evidence.names)
    for target in evidence.suspects(1) if count >= MANY_TARGETS else range(count):
        name, y, mean = evidence.names[target], evidence.y[:, target], evidence.mean[:, target]
        z = z_scores(evidence.pit[:, target])
        yield from _copies(evidence, name, y, is_ordered=True)
        if unstable := _unstable_mean(evidence, target):
            yield unstable  # Its errors then say nothing of the model's skill.
        else:
            if np.ptp(y) and (skill := 1 - np.mean((y - mean) ** 2) / y.var()) < LEAST_SKILL:
                yield _no_skill(name, f"R² {skill:z.2f}")
            yield from _unlearned(name, y[:, None], mean[:, None], evidence, chance)
        # Error bars that are all too narrow do not make outliers of ordinary rows.
        typical = max(1, np.median(np.abs(z)) / special.ndtri(0.75))
        if outliers := _lines(evidence, np.abs(z), limit * typical):
            yield f"{name!r} has outliers, with |z| above {limit:.1f}, in {outliers}. Check them."


def _for_classification(evidence: ClassEvidence) -> Iterator[str]:
    probs, y, (name,) = evidence.probs, evidence.y, evidence.names
    yield from _copies(evidence, name, y, is_ordered=False)
    of_truth = probs[np.arange(len(y)), y]
    brier = np.mean(np.vecdot(probs, probs) - 2 * of_truth + 1)
    shares = np.bincount(y) / len(y)
    of_constant = 1 - np.sum(shares**2)
    # Telling a rare class from the rest shows in the log loss, and hardly in the Brier score.
    has_skill = evidence.joint_log_prob.mean() > (1 - LEAST_LOG_SKILL) * np.log(shares[y]).mean()
    if of_constant and brier > (1 - LEAST_SKILL) * of_constant and not has_skill:
        yield _no_skill(name, f"Brier score {brier:.3f} against {of_constant:.3f}")
    is_true = y[:, None] == np.arange(probs.shape[1])
    yield from _unlearned(name, is_true, probs, evidence, CHANCE)
    limit = CHANCE / len(y)
    if outliers := _lines(evidence, -of_truth, -limit):
        yield f"The true {name!r} has a probability below {limit:.1g} in {outliers}. Check them."


def _no_skill(name: str, score: str) -> str:
    return (
        f"Predictions of {name!r} are no better than a constant ({score}). "
        "The inputs may say little about it, or the model is undertrained."
    )


def _unlearned(
    name: str, y: np.ndarray, mean: np.ndarray, evidence: Evidence, chance: float
) -> Iterator[str]:
    """Do rows that are neighbours along an input err alike? Arrays are (rows, outcomes).

    The mean product of their errors is the variance of the pattern, since noise cancels from it.
    """
    rows = _sample(evidence)  # Ties fall at random.
    errors, variance = y[rows] - mean[rows], y[rows].var(axis=0).sum()
    errors -= errors.mean(axis=0)
    along = {repr(n): x for n, x in evidence.inputs.items()} | {"the prediction": mean.max(axis=1)}
    limit, found = -special.ndtri(chance / len(along)), {}
    for label, x in along.items():
        ordered = errors[np.argsort(x[rows], kind="stable")]
        products = np.vecdot(ordered[1:], ordered[:-1])
        if variance and products.sum() > limit * np.linalg.norm(products):
            found[label] = products.mean() / variance
    if found and found[worst := max(found, key=found.__getitem__)] > LEAST_UNLEARNED:
        yield (
            f"Errors in {name!r} follow a pattern along {worst}, which holds about "
            f"{min(found[worst], 1):.0%} of its variance. Unless the model fits its training rows "
            "far better, it is undertrained: try more steps, or a larger network."
        )


def _copies(evidence: Evidence, name: str, y: np.ndarray, is_ordered: bool) -> Iterator[str]:
    """Inputs that are the (rows,) target again: under other labels, or on another scale."""
    rows = _sample(evidence)
    y, columns = y[rows], evidence.inputs | evidence.groups

    def is_copy(label: str, x: np.ndarray) -> bool:
        known = ~np.isnan(x) if label in evidence.inputs else np.ones(len(x), bool)
        x, target = x[known], y[known]
        if len(x) < LEAST_COPY_ROWS:
            return False
        if len(columns) == 1:  # The target may well be a function of its only input.
            return np.array_equal(x, target) and is_ordered
        is_numeric = is_ordered and label in evidence.inputs
        return (is_numeric and _has_same_order(x, target)) or _has_same_labels(x, target)

    if copies := [label for label, x in columns.items() if is_copy(label, x[rows])]:
        yield (
            f"The input {listing(copies, 3)} copies the target {name!r}, so the scores may say "
            "nothing of new rows. Leave it out, unless it is known before the target is."
        )


def _has_same_order(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether x rises or falls with y almost perfectly; or without fail, as if it were rounded."""
    from scipy.stats import rankdata  # slow to import

    x, y = rankdata([x, y], axis=1) - (len(x) + 1) / 2
    correlation = x @ y / (np.linalg.norm(x) * np.linalg.norm(y) or 1)
    if abs(correlation) < ROUNDED_COPY:
        return False
    x = x * np.sign(correlation)
    return bool(abs(correlation) > NOISY_COPY or (np.diff(x[np.lexsort([x, y])]) >= 0).all())


def _has_same_labels(x: np.ndarray, y: np.ndarray) -> bool:
    """Whether each value of x stands for one value of y, and they repeat too often for chance."""
    (labels, x), (outcomes, y) = (np.unique(a, return_inverse=True) for a in (x, y))
    if not len(labels) <= len(outcomes) <= len(y) / 2:
        return False
    counts = np.bincount(x * len(outcomes) + y, minlength=len(labels) * len(outcomes))
    wrong = len(y) - counts.reshape(len(labels), -1).max(axis=1).sum()
    to_tell = len(y) - np.bincount(y).max()  # the rows that a constant gets wrong
    return bool(to_tell >= LEAST_COPY_ROWS / 4 and wrong <= COPY_MISTAKES * to_tell)


def _unstable_mean(evidence: RegressionEvidence, target: int) -> str:
    """The mean of a log target grows as exp(sd² / 2), so a wide error bar sets it alone."""
    if evidence.median is None:
        return ""
    median = evidence.median[:, target]
    ratio = evidence.mean[:, target] / np.where(median > 0, median, np.inf)
    lines = _lines(evidence, ratio, UNSTABLE_MEAN)
    return lines and (
        f"The predicted mean of {evidence.names[target]!r} is unstable: a far tail puts it at up "
        f"to {ratio.max():,.0f} times the median, in {lines}. Use the median and the interval, "
        "and not the mean, the sd or the RMSE."
    )


def _sample(evidence: Evidence) -> np.ndarray:
    """Rows in a random order, and only one of each unit, since those are alike anyway."""
    rows = np.random.default_rng(0).permutation(len(evidence))
    if evidence.units is not None:
        rows = rows[np.sort(np.unique(evidence.units[rows], return_index=True)[1])]
    return rows[:PATTERN_ROWS]


def _high_leverage(evidence: Evidence) -> Iterator[str]:
    rows, inputs = len(evidence), len(evidence.inputs)
    if not 0 < inputs <= min(rows / 3, MAX_LEVERAGE_INPUTS):
        return
    # Three times the mean is the usual rule, but alone it flags some rows of any large table.
    beyond_chance = min(0.5, 2 * special.chdtri(inputs, CHANCE / rows) / rows)
    limit = max(3 * (inputs + 1) / rows, beyond_chance)
    if unusual := _lines(evidence, hat_values(evidence.inputs), limit):
        yield f"The inputs are far from the rest (high leverage) in {unusual}. Check them."


def _lines(evidence: Evidence, scores: np.ndarray, limit: float) -> str:
    """The rows whose scores are above the limit, worst first; empty if there are none."""
    rows = np.flatnonzero(scores > limit)
    lines = pd.unique(evidence.lines[rows[np.argsort(-scores[rows], kind="stable")]])
    listed = few(lines, LINES_SHOWN)
    return listed and f"line{'s' * (len(lines) > 1)} {listed}"
