"""Checks of what no single prediction shows: targets together, and the parts of the error."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import special

from uqflax.diagnostics.evidence import RegressionEvidence
from uqflax.diagnostics.findings import MIN_ROWS, Finding, Remedy

BANDS = 1, 4, 16  # The targets are summed in so many equal stretches.
STEPS = 8  # differences between neighbours


class Kind(NamedTuple):
    subject: str
    tolerance: float  # the factor by which the predicted sd may be off
    fault: str
    remedy: Remedy


TOGETHER = "the targets do not err together as predicted", Remedy("more rows")
APART = "the error is not divided as predicted", Remedy("more repeated rows, or noiseless left off")
KINDS = {
    "sums": Kind("sums of neighbouring targets", 1.25, *TOGETHER),
    "differences": Kind("differences of neighbouring targets", 1.5, *TOGETHER),
    "noise": Kind("differences between repeated rows", 1.5, *APART),
    "epistemic": Kind("means of repeated rows", 1.5, *APART),
}


def weights_for(varies: np.ndarray) -> dict[str, np.ndarray]:
    """(targets, any) for the "sums" and "differences" of those targets that vary."""
    place, count = np.cumsum(varies) - 1, max(int(varies.sum()), 2)
    sums = [
        place * parts // count == k for parts in BANDS if 2 * parts <= count for k in range(parts)
    ]
    firsts = np.unique(np.linspace(0, count - 2, STEPS).round())
    steps = [1.0 * (place == first + 1) - (place == first) for first in firsts]
    return {"sums": (np.array(sums) * varies).T * 1.0, "differences": (np.array(steps) * varies).T}


def check(evidence: RegressionEvidence) -> Iterator[Finding]:
    """Whether each kind has the predicted variance. They need not be normal."""
    for name, z in evidence.combined.items():
        kind, z = KINDS[name], z[np.isfinite(z).all(axis=1)]
        if len(z) < MIN_ROWS:
            continue
        squares = np.square(z)
        mean = np.maximum(squares.mean(axis=0), 1e-12)
        error = np.maximum(squares.std(axis=0) / mean, 2**0.5) / len(z) ** 0.5
        excess = (np.abs(np.log(mean)) - 2 * np.log(kind.tolerance)) / error
        worst = excess.argmax()
        p_value = 2 * len(mean) * special.stdtr(len(z) - 1, -excess[worst])
        measured = (
            f"90% intervals for {kind.subject} cover {covered(z):.1%}, and at worst the errors are "
            f"{mean[worst] ** 0.5:.2f} times the predicted sd"
        )
        yield Finding(name, min(p_value, 1.0), measured, kind.fault, kind.remedy)


def covered(z: np.ndarray) -> float:
    """The share of the finite values that a normal 90% interval holds."""
    return float(np.mean(np.abs(z[np.isfinite(z)]) <= special.ndtri(0.95)))
