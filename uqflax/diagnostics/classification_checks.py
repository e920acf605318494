"""Checks of class probabilities.

Raising a normal density to the power k² narrows it k times. So probabilities raised to k², and
normalised, are the counterpart of error bars that are k times too narrow.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from uqflax.diagnostics import findings
from uqflax.diagnostics.evidence import ClassEvidence
from uqflax.diagnostics.findings import MCMC, Finding, Remedy, SliceTest, Slicing

FLAW = "clear over- or underconfidence"
TOLERANCE, MUST_CATCH = findings.TOLERANCE**2, findings.MUST_CATCH**2
# Powers hardly move probabilities near 0, 1 or uniform, so each also has a floor in log loss.
LOSS_TOLERANCE, LOSS_MUST_CATCH = 0.02, 0.1
LEAST_PROB = 1e-3  # caps the loss, so that one wrong label is an outlier and not a verdict
LABEL_NOISE = 0.002  # is tolerated, so that a probability of 0 can be wrong now and then
ODDS_TOLERANCE, SHARE_TOLERANCE = 1.5, 0.01  # in one slice: on the odds, and then on top
LEAST_ROWS = 100  # to pass, even where little power is needed, as for near-uniform probabilities
SAMPLE_ROWS = 10_000  # enough for the cumulants

RECALIBRATE = Remedy("recalibrating on rows like these, or a fuller posterior", (MCMC,))
LOCALISE = Remedy("more training rows like those, or training for longer")


class Excess(NamedTuple):
    """A row's log loss less what its probabilities expect: the cumulants, averaged over rows."""

    mean: float
    variance: float
    third: float

    def of_mean(self, rows: int, temperature_rows: int | None = None) -> tuple[float, ...]:
        """The skewness, mean and sd of its mean, as `scipy.stats.pearson3` takes them.

        A temperature passes on the luck of its own rows, with the sign reversed.
        """
        others = temperature_rows or np.inf
        sd = np.sqrt(max(self.variance, 1e-12) * (1 / rows + 1 / others))
        return self.third * (rows**-2.0 - others**-2.0) / sd**3, self.mean, sd


def check(evidence: ClassEvidence) -> Iterator[tuple[str, Finding]]:
    """The findings, in the order in which their faults best explain a failure."""
    probs, (name,) = evidence.probs, evidence.names
    top = probs.argmax(axis=1)
    is_right, versions = top == evidence.y, _plausible(evidence)
    confidences = [p[np.arange(len(p)), top] for p in versions]
    yield name, _confidence(evidence, confidences[0].mean(), is_right.mean())
    yield name, _class_shares(evidence, versions)
    predicted = Slicing(top, lambda i: f"the prediction is {str(evidence.classes[i])!r}")
    families = [
        ("confidence", [Slicing.by_size("the confidence", confidences[0])]),
        ("classes", [predicted]),
        *findings.slicings(evidence),
    ]
    for family, slicings in families:
        tests = [_reliability(slicing, is_right, confidences) for slicing in slicings]
        fault = "the probabilities are wrong for some of the rows"
        yield name, findings.worst_slice(f"reliability across {family}", tests, fault, LOCALISE)


def rows_needed(evidence: ClassEvidence, temperature_rows: int | None) -> int | None:
    """How many rows like these catch probabilities that are off by the power MUST_CATCH."""
    from scipy.stats import pearson3  # slow to import

    (least, most), flawed = _hypotheses(evidence.probs)
    tail = findings.FALSE_ALARMS * findings.MAIN_SHARE

    def is_enough(rows: int) -> bool:
        low = pearson3.ppf(tail, *least.of_mean(rows, temperature_rows))
        high = pearson3.isf(tail, *most.of_mean(rows, temperature_rows))
        return rows >= LEAST_ROWS and _chance_if(flawed, rows, low, high) <= findings.MISSES

    return findings.least_rows(is_enough)


def excess_loss(evidence: ClassEvidence) -> np.ndarray:
    """(rows,) each one's log loss, less what its probabilities expect."""
    loss = _capped_loss(evidence.probs)
    return loss[np.arange(len(loss)), evidence.y] - np.vecdot(evidence.probs, loss)


def _confidence(evidence: ClassEvidence, confidence: float, accuracy: float) -> Finding:
    """The log loss against what the probabilities expect of it: the best test of a temperature."""
    from scipy.stats import pearson3

    probs, rows = evidence.probs, len(evidence)
    by_row = excess_loss(evidence)
    excess, ((least, most), flawed) = by_row.mean(), _hypotheses(probs)
    if evidence.temperature_rows and by_row.var() > most.variance:
        # A temperature that luck made too sharp also understates its own noise.
        most = most._replace(variance=by_row.var(), third=np.mean((by_row - excess) ** 3))
    too_sure = pearson3.sf(excess, *most.of_mean(rows, evidence.temperature_rows))
    too_unsure = pearson3.cdf(excess, *least.of_mean(rows, evidence.temperature_rows))
    measured = f"predictions are {confidence:.1%} sure on average, and {accuracy:.1%} are right"
    if (confidence - accuracy) * excess < 0:  # A few rows outweigh the average, so say that.
        side = "above" if excess > 0 else "below"
        measured += f", but the log loss is {abs(excess):.2f} {side} what they expect"
    fault = f"the probabilities are {'over' if too_sure < too_unsure else 'under'}confident"
    if_flawed = _chance_if(flawed, rows, excess, excess)
    return Finding("confidence", min(too_sure, too_unsure), measured, fault, RECALIBRATE, if_flawed)


def _chance_if(flawed: tuple[Excess, Excess], rows: int, low: float, high: float) -> float:
    """That underconfidence gives an excess above `low`, or overconfidence one below `high`."""
    from scipy.stats import pearson3

    unsure, sure = (excess.of_mean(rows) for excess in flawed)
    return max(pearson3.sf(low, *unsure), pearson3.cdf(high, *sure))


def _class_shares(evidence: ClassEvidence, versions: list[np.ndarray]) -> Finding:
    counts = np.bincount(evidence.y, minlength=len(evidence.classes))
    shares = np.array([probs.mean(axis=0) for probs in versions])
    worst, p_value = findings.worst_count(counts, np.array(len(evidence)), *_allowed(shares))
    measured = (
        f"{str(evidence.classes[worst])!r} has a mean probability of {shares[0, worst]:.1%}, "
        f"and makes up {counts[worst] / len(evidence):.1%} of {evidence.noun}"
    )
    remedy = Remedy("training on rows with the same mix of classes as these")
    return Finding("class shares", p_value, measured, "a class is misjudged", remedy)


def _reliability(
    slicing: Slicing, is_right: np.ndarray, confidences: list[np.ndarray]
) -> SliceTest:
    rows, hits = slicing.sums(), slicing.sums(is_right)
    stated = np.array([slicing.sums(c) for c in confidences]) / np.maximum(rows, 1)
    part, p_value = findings.worst_count(hits, rows, *_allowed(stated))
    measured = (
        f"where {slicing.describe(part)}, {rows[part]:,} predictions are "
        f"{stated[0, part]:.1%} sure on average, and {hits[part] / rows[part]:.1%} are right"
    )
    return SliceTest(p_value, measured, slicing.column)


def _allowed(chances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """(versions, counts) chances, the stated ones first -> the least and greatest true chances."""
    logit, reach = special.logit(chances[0].clip(0, 1)), np.log(ODDS_TOLERANCE)
    ends = np.vstack([chances, special.expit([logit - reach, logit + reach])])
    low, high = ends.min(axis=0) - SHARE_TOLERANCE, ends.max(axis=0) + SHARE_TOLERANCE
    return low.clip(0, 1), high.clip(0, 1)


def _plausible(evidence: ClassEvidence) -> list[np.ndarray]:
    """The probabilities, then those at 3 standard errors either side of a fitted temperature."""
    probs = evidence.probs
    if not evidence.temperature_rows:
        return [probs]
    sample = _sample(probs)
    information = evidence.temperature_rows * _excess(sample, sample).variance
    reach = np.exp(3 / np.sqrt(max(information, 4)))  # With less, a standard error means little.
    return [probs, _powered(probs, reach), _powered(probs, 1 / reach)]


def _hypotheses(probs: np.ndarray) -> Iterator[tuple[Excess, Excess]]:
    """The excess if under- and if overconfident: first by the tolerance, then by MUST_CATCH."""
    probs = _sample(probs)
    for power, floor in (TOLERANCE, LOSS_TOLERANCE), (MUST_CATCH, LOSS_MUST_CATCH):
        softer = (1 - LABEL_NOISE) * _powered(probs, 1 / power) + LABEL_NOISE / probs.shape[1]
        low, high = _excess(probs, _powered(probs, power)), _excess(probs, softer)
        yield low._replace(mean=min(low.mean, -floor)), high._replace(mean=max(high.mean, floor))


def _excess(probs: np.ndarray, truth: np.ndarray) -> Excess:
    loss = _capped_loss(probs)
    loss -= np.vecdot(truth, loss)[:, None]
    squares = truth * loss * loss
    sums = -np.vdot(probs, loss), squares.sum(), np.vdot(squares, loss)
    return Excess(*np.divide(sums, len(probs)))


def _capped_loss(probs: np.ndarray) -> np.ndarray:
    return -np.log(np.maximum(probs, LEAST_PROB))


def _powered(probs: np.ndarray, power: float) -> np.ndarray:
    powered = probs**power
    return powered / np.einsum("ij->i", powered)[:, None]


def _sample(probs: np.ndarray) -> np.ndarray:
    if len(probs) <= SAMPLE_ROWS:
        return probs
    return probs[np.random.default_rng(0).integers(len(probs), size=SAMPLE_ROWS)]
