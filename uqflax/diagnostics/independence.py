"""The checks take rows as independent. Which rows are, and do the errors drift over time?"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

import numpy as np
from scipy import special

from uqflax.data.repeats import Features, numbered
from uqflax.data.serial import (
    FALSE_ALARMS,
    MIN_ROWS,
    SearchData,
    chance_of_order,
    few_outcomes,
    search_rows,
)
from uqflax.diagnostics.classification_checks import excess_loss
from uqflax.diagnostics.evidence import (
    ClassEvidence,
    Evidence,
    RegressionEvidence,
    autocorrelations,
    z_scores,
)
from uqflax.diagnostics.findings import FALSE_ALARMS as VERDICT_ALARMS
from uqflax.diagnostics.findings import TIME_ORDERED, TOLERANCE, Finding, Remedy
from uqflax.diagnostics.regression_checks import BIAS_TOLERANCE, CAP

LEAST_CORRELATION = 0.02  # A slow error with this share of the variance costs next to no coverage.
MAX_SERIES = 64  # targets. Of more, as along a curve, evenly spaced ones stand for the rest.
SORT_TARGETS = 8  # that are searched for a sort
DRIFT_SHARE = 0.1  # The test of drift has this much of a verdict's false alarms, on top of those.
# Correlation among the positions that are checked may add up to this share to the variance of a
# mean. The checks' own tolerances absorb it.
ADDED_VARIANCE = 0.25
LEAST_EXAMPLES = 50  # Fewer may all lack a flaw that one in 20 has, whatever their positions show.
MAX_CLASSES = 32  # the commonest, whose errors are searched for correlation
DRIFT = Remedy(
    "an input that explains the change, or calibrating and testing on the latest rows",
    (TIME_ORDERED,),
)

AnyEvidence = TypeVar("AnyEvidence", bound=Evidence)


class IndependentRows(NamedTuple):
    """Which rows of some evidence depend on each other, and a subset that do not."""

    units: np.ndarray | None  # (rows,) from 0, equal for dependent rows; None if there are none
    rows: np.ndarray  # those to check: one from each unit at random, or some of its positions
    span: int = 1  # how many of the groups or rows that are neighbours in time make a unit
    drift: tuple[str, Finding] | None = None  # the clearest, and its target, if rows have an order


def find_independent_rows(evidence: Evidence) -> IndependentRows:
    """From the evidence's `units`, and from how its errors correlate along its `times`."""
    rng = np.random.default_rng(0)
    units = None if evidence.units is None else numbered(evidence.units)[0]
    rows = _one_row_per_unit(units, len(evidence), rng)
    units = None if len(rows) == len(evidence) else units
    if evidence.has_positions and units is not None and len(rows) >= LEAST_EXAMPLES:
        return IndependentRows(units, _nearly_independent_positions(evidence, units, rng))
    if evidence.times is None or len(rows) < MIN_ROWS or len(evidence.lines_not_finite()):
        return IndependentRows(units, rows)

    order = rng.permutation(len(rows))  # Ties in time fall at random.
    order = order[np.argsort(evidence.times[rows[order]], kind="stable")]
    names, errors, sizes = _error_series(evidence, rows[order])
    drifts = zip(names, _drifts(errors, sizes), strict=True)
    name, drift = min(drifts, key=lambda pair: pair[1].p_value)
    drift = drift._replace(p_value=min(1.0, drift.p_value * len(names) / DRIFT_SHARE))

    span = _span(np.hstack([errors, sizes]))
    if span == 1:
        return IndependentRows(units, rows, 1, (name, drift))
    stretch = np.argsort(order) // span
    units = stretch if units is None else stretch[units]
    if drift.p_value < VERDICT_ALARMS:  # It fails anyway, and all rows say best what else does.
        return IndependentRows(units, rows, 1, (name, drift))
    return IndependentRows(units, _one_row_per_unit(units, len(evidence), rng), span, (name, drift))


def detect_dependence(evidence: AnyEvidence) -> AnyEvidence:
    """Anyone's evidence, with the `units` and `times` that its rows show, unless it has them."""
    is_known = evidence.units is not None and evidence.times is not None
    if is_known or len(evidence) < MIN_ROWS or len(evidence.lines_not_finite()):
        return evidence
    rows, (predicted, truth) = np.arange(len(evidence)), _sort_keys(evidence)
    outcomes = few_outcomes(_error_series(evidence, rows)[1], are_classes=False)
    codes = [numbered(labels)[0] for labels in evidence.groups.values()]
    x = np.column_stack([*codes, *evidence.inputs.values(), predicted]).astype(float, copy=False)
    inputs = x[:, : -predicted.shape[1]]
    features = Features(inputs.__getitem__, np.arange(inputs.shape[1]) < len(codes))
    search = SearchData(x, outcomes.__getitem__, inputs, (predicted, truth), features)
    found = search_rows(search, rows, evidence.units, find_groups=bool(evidence.inputs))
    times = rows if evidence.times is None and found.order.is_telling else evidence.times
    return dataclasses.replace(evidence, units=found.groups, times=times)


def _sort_keys(evidence: Evidence) -> tuple[np.ndarray, np.ndarray]:
    """(rows, any) columns that a file may be sorted by: of the prediction, and of the truth."""
    if isinstance(evidence, ClassEvidence):
        top = evidence.probs.argmax(axis=1)
        predicted = np.column_stack([top, evidence.probs.max(axis=1), evidence.probs[:, :2]])
        truth = np.column_stack([evidence.y, top == evidence.y, np.exp(evidence.joint_log_prob)])
        return predicted, truth
    assert isinstance(evidence, RegressionEvidence)
    y, mean, std = (array[:, :SORT_TARGETS] for array in (evidence.y, evidence.mean, evidence.std))
    errors = np.hstack([y - mean, (y - mean) / std])
    return np.hstack([mean, std]), np.hstack([y, errors, np.abs(errors)])


def _one_row_per_unit(units: np.ndarray | None, count: int, rng: np.random.Generator) -> np.ndarray:
    """In the order of the units' numbers."""
    if units is None:
        return np.arange(count)
    rows, shuffled = np.empty(units.max() + 1, int), rng.permutation(count)
    rows[units[shuffled]] = shuffled
    return rows


def _nearly_independent_positions(
    evidence: Evidence, units: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """An even sample of each unit's positions, as large as the correlation of their errors allows.

    With k from each, and a correlation ρ, a mean has 1 + (k - 1)ρ times its variance (Kish 1965).
    """
    sizes = np.bincount(units)
    correlation = max(_correlation_within(terms, units) for terms in _checked_terms(evidence))
    each = 1 + ADDED_VARIANCE * (1 - correlation) / max(correlation, 1e-9)
    step = max(np.average(sizes, weights=sizes) / each, 1)
    shuffled = rng.permutation(len(units))
    by_unit = shuffled[np.argsort(units[shuffled], kind="stable")]
    return by_unit[np.arange(0, len(units) - 0.5, step).astype(int)]


def _checked_terms(evidence: Evidence) -> Iterator[np.ndarray]:
    """(rows,) values whose means the checks test."""
    _, errors, sizes = _error_series(evidence, np.arange(len(evidence)))
    yield from (*errors.T, *sizes.T)
    if isinstance(evidence, ClassEvidence):
        yield excess_loss(evidence)
        for label in np.argsort(-np.bincount(evidence.y))[:MAX_CLASSES]:
            yield (evidence.y == label) - evidence.probs[:, label]
    else:
        yield from errors.T**2


def _correlation_within(terms: np.ndarray, units: np.ndarray) -> float:
    """Between two terms of one unit, plus one standard error. It is 1 if any is not finite."""
    terms = (terms - terms.mean()) / max(terms.std(), 1e-12)
    sizes = np.bincount(units).astype(float)
    products = np.bincount(units, terms) ** 2 - np.bincount(units, terms**2)
    pairs = sizes * (sizes - 1)
    estimate = products.sum() / pairs.sum()
    return float(np.fmin(estimate + np.linalg.norm(products - estimate * pairs) / pairs.sum(), 1))


def _error_series(evidence: Evidence, rows: np.ndarray) -> tuple[list[str], np.ndarray, np.ndarray]:
    """Targets' names, (rows, targets) errors in sds, and (rows, any) sizes with a mean of 1."""
    if isinstance(evidence, ClassEvidence):
        scores = few_outcomes(np.arange(len(evidence.classes))[:, None], are_classes=True)
        probs, y = evidence.probs[rows], evidence.y[rows]
        surprise = (probs.argmax(axis=1) == y) - probs.max(axis=1)
        errors = np.column_stack([surprise, scores[y] - probs @ scores])
        errors = errors / errors.std(axis=0).clip(1e-12)
        return list(evidence.names) * errors.shape[1], errors, errors[:, :0]
    assert isinstance(evidence, RegressionEvidence)
    step = -(-len(evidence.names) // MAX_SERIES)
    z = z_scores(evidence.pit[rows, ::step]).clip(-CAP, CAP)
    sizes = np.abs(z - z.mean(axis=0))
    return list(evidence.names[::step]), z, sizes / sizes.mean(axis=0).clip(1e-12)


def _span(series: np.ndarray) -> int:
    """The longest integrated autocorrelation time of (rows, series), if any is beyond chance."""
    if not chance_of_order(series[:: 1 + len(series) // 100_000]) < FALSE_ALARMS / 2:
        return 1
    return round(max(_correlation_time(column) for column in series.T))


def _correlation_time(values: np.ndarray) -> float:
    """The sum runs over lags in bands of doubling width, until one has no correlation left."""
    excess = autocorrelations(values, len(values) // 2) - LEAST_CORRELATION
    bands = np.add.reduceat(excess, 2 ** np.arange(int(np.log2(len(excess))) + 1) - 1)
    return 1 + 2 * bands[np.logical_and.accumulate(bands > 0)].sum()


def _drifts(errors: np.ndarray, sizes: np.ndarray) -> Iterator[Finding]:
    """For each series, whether a trend takes its last rows beyond the tolerance."""
    for t, error in enumerate(errors.T):
        change, p_value = _trend(error, BIAS_TOLERANCE * max(error.std(), 1))
        measured = f"the mean error moves by {2 * change:+.2f} sd from the first rows to the last"
        if sizes.size and (of_size := _trend(sizes[:, t], TOLERANCE - 1))[1] < p_value:
            change, p_value = of_size
            first, last = max(1 - change, 0), max(1 + change, 0)
            measured = f"the errors' size goes from {first:.2f} to {last:.2f} times its mean"
        fault = "the errors drift with the order of the rows"
        yield Finding("drift", min(1.0, 2 * p_value), measured, fault, DRIFT)


def _trend(values: np.ndarray, tolerance: float) -> tuple[float, float]:
    """A fitted line's rise over the second half, and the p-value of its being within tolerance."""
    line = np.linspace(-1, 1, len(values))
    rise = line @ values / (line @ line)
    rest = values - values.mean() - rise * line
    span = _correlation_time(rest)
    error = max(rest.std() * np.sqrt(span / (line @ line)), 1e-12)
    return rise, 2 * special.stdtr(max(len(values) / span - 2, 1), (tolerance - abs(rise)) / error)
