"""Findings that are no fault of calibration, so they never change the verdict."""

from collections.abc import Iterator

import numpy as np
from scipy import special

from uqflax.data.names import few
from uqflax.diagnostics.evidence import ClassEvidence, Columns, Evidence, RegressionEvidence
from uqflax.diagnostics.residuals import autocorrelation, leverage, z_scores

CHANCE = 0.01  # of each kind of advice, where nothing is amiss
LEAST_SKILL = 0.02  # the share of a constant prediction's squared error that must go
LEAST_CORRELATION = 0.2
LEAST_UNLEARNED = 0.05  # the share of a target's variance that a pattern in the errors must hold
PATTERN_ROWS = 2000
MAX_LEVERAGE_INPUTS = 500
LINES_SHOWN = 5


def advise(evidence: Evidence) -> Iterator[str]:
    """A sentence or two on each finding."""
    if isinstance(evidence, RegressionEvidence):
        yield from _for_numbers(evidence)
    elif isinstance(evidence, ClassEvidence):
        yield from _for_classes(evidence)
    yield from _high_leverage(evidence)


def _for_numbers(evidence: RegressionEvidence) -> Iterator[str]:
    chance = CHANCE / len(evidence.names)
    limit = max(4, -special.ndtri(chance / 2 / len(evidence)))
    columns = zip(evidence.names, evidence.y.T, evidence.mean.T, evidence.pit.T, strict=True)
    for name, y, mean, pit in columns:
        z = z_scores(pit)
        if np.ptp(y) and (skill := 1 - np.mean((y - mean) ** 2) / y.var()) < LEAST_SKILL:
            yield _no_skill(name, f"R² {skill:z.2f}")
        yield from _unlearned(name, y[:, None], mean[:, None], evidence.inputs, chance)
        yield from _serial(name, z, chance)
        # Error bars that are all too narrow do not make outliers of ordinary rows.
        typical = max(1, np.median(np.abs(z)) / special.ndtri(0.75))
        if outliers := _lines(evidence, np.abs(z), limit * typical):
            yield f"{name!r} has outliers, with |z| above {limit:.1f}, in {outliers}. Check them."


def _for_classes(evidence: ClassEvidence) -> Iterator[str]:
    probs, y, (name,) = evidence.probs, evidence.y, evidence.names
    of_truth = probs[np.arange(len(y)), y]
    brier = np.mean(np.vecdot(probs, probs) - 2 * of_truth + 1)
    of_constant = 1 - np.sum((np.bincount(y) / len(y)) ** 2)
    if of_constant and brier > (1 - LEAST_SKILL) * of_constant:
        yield _no_skill(name, f"Brier score {brier:.3f} against {of_constant:.3f}")
    is_true = y[:, None] == np.arange(probs.shape[1])
    yield from _unlearned(name, is_true, probs, evidence.inputs, CHANCE)
    yield from _serial(name, (probs.argmax(axis=1) == y) - probs.max(axis=1), CHANCE)
    limit = CHANCE / len(y)
    if outliers := _lines(evidence, -of_truth, -limit):
        yield f"The true {name!r} has a probability below {limit:.1g} in {outliers}. Check them."


def _no_skill(name: str, score: str) -> str:
    return (
        f"Predictions of {name!r} are no better than a constant ({score}). "
        "The inputs may say little about it, or the model is undertrained."
    )


def _unlearned(
    name: str, y: np.ndarray, mean: np.ndarray, inputs: Columns, chance: float
) -> Iterator[str]:
    """Do rows that are neighbours along an input err alike? Arrays are (rows, outcomes).

    The mean product of their errors is the variance of the pattern, since noise cancels from it.
    """
    rows = np.random.default_rng(0).permutation(len(y))[:PATTERN_ROWS]  # Ties fall at random.
    errors, variance = y[rows] - mean[rows], y[rows].var(axis=0).sum()
    errors -= errors.mean(axis=0)
    along = {repr(n): x for n, x in inputs.items()} | {"the prediction": mean.max(axis=1)}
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


def _serial(name: str, residuals: np.ndarray, chance: float) -> Iterator[str]:
    (correlation,) = autocorrelation(residuals, lags=1)
    by_chance = -special.ndtri(chance / 2) / len(residuals) ** 0.5
    if abs(correlation) > max(LEAST_CORRELATION, by_chance):
        yield (
            f"Errors in {name!r} are correlated from row to row ({correlation:+.2f}). The checks "
            "take rows as independent; if these are a series, test on a later stretch of it."
        )


def _high_leverage(evidence: Evidence) -> Iterator[str]:
    rows, inputs = len(evidence), len(evidence.inputs)
    if not 0 < inputs <= min(rows / 3, MAX_LEVERAGE_INPUTS):
        return
    # Three times the mean is the usual rule, but alone it flags some rows of any large table.
    beyond_chance = min(0.5, 2 * special.chdtri(inputs, CHANCE / rows) / rows)
    limit = max(3 * (inputs + 1) / rows, beyond_chance)
    if unusual := _lines(evidence, leverage(evidence.inputs), limit):
        yield f"The inputs are far from the rest (high leverage) in {unusual}. Check them."


def _lines(evidence: Evidence, scores: np.ndarray, limit: float) -> str:
    """The rows whose scores are above the limit, worst first; empty if there are none."""
    rows = np.flatnonzero(scores > limit)
    listed = few(evidence.lines[rows[np.argsort(-scores[rows], kind="stable")]], LINES_SHOWN)
    return listed and f"line{'s' * (len(rows) > 1)} {listed}"
