"""The verdict's rates, and conformal coverage, where an example's positions depend on each other.

python -m experiments.diagnostics.position_rates [trials]
"""

import sys
from collections import Counter

import numpy as np
from scipy import special

from uqflax.conformal.sets import SetRule
from uqflax.diagnostics.evidence import ClassEvidence, Evidence, RegressionEvidence
from uqflax.diagnostics.verdict import judge

MOST_STEPS, CLASSES = 60, 4


def noise(rng: np.random.Generator, units: np.ndarray, correlation: float) -> np.ndarray:
    """(positions,) standard normal values with this correlation within a unit."""
    shared = rng.normal(size=units[-1] + 1)[units]
    return correlation**0.5 * shared + (1 - correlation) ** 0.5 * rng.normal(size=len(units))


def simulate(
    rng: np.random.Generator, kind: str, examples: int, correlation: float, flaw: float = 1.0
) -> Evidence:
    """Examples of 4 to 60 positions, whose error bars are `flaw` times too narrow."""
    units = np.repeat(np.arange(examples), rng.integers(4, MOST_STEPS + 1, examples))
    z, more = noise(rng, units, correlation), {"lines": units + 1, "units": units}
    if kind == "numbers":
        return RegressionEvidence.from_gaussian(z, 0 * z, 1 / flaw, **more, has_positions=True)
    logits = 2 * np.column_stack([noise(rng, units, correlation) for _ in range(CLASSES)])
    below = special.softmax(logits, axis=1).cumsum(axis=1)[:, :-1] < special.ndtr(z)[:, None]
    stated = special.softmax(flaw**2 * logits, axis=1)
    return ClassEvidence.from_probs(below.sum(axis=1), stated, **more, has_positions=True)


def rates(kind: str, examples: int, correlation: float, flaw: float, trials: int) -> Counter:
    """How many of the trials had each status."""
    rng = np.random.default_rng(0)
    drawn = (simulate(rng, kind, examples, correlation, flaw) for _ in range(trials))
    return Counter(judge(evidence, own_fit=False).status for evidence in drawn)


def coverage(examples: int, correlation: float, trials: int) -> float:
    """Of 90% sets that this many examples calibrated, on the positions of new ones."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(trials):
        own, new = (simulate(rng, "classes", n, correlation) for n in (examples, 200))
        assert isinstance(own, ClassEvidence)
        assert isinstance(new, ClassEvidence)
        sets = SetRule(per_class=False).sets(
            [new.probs], [own.probs], [own.y], 0.9, units=own.units
        )
        covered.append(sets[np.arange(len(new)), new.y].mean())
    return float(np.mean(covered))


def main(trials: int = 100) -> None:
    print("| Target | Examples | Correlation | Right: pass | 1.1× off: fail | 1.5× off: pass |")
    print("| --- | --- | --- | --- | --- | --- |")
    outcomes = (1.0, "pass"), (1.1, "fail"), (1.5, "pass")
    for kind in ("classes", "numbers"):
        for examples in (100, 300):
            for correlation in (0.0, 0.3, 1.0):
                counts = (rates(kind, examples, correlation, f, trials)[s] for f, s in outcomes)
                shares = (f"{count / trials:.0%}" for count in counts)
                print(f"| {kind} | {examples} | {correlation} | {' | '.join(shares)} |")
    for correlation in (0.0, 1.0):
        covered = coverage(30, correlation, trials)
        print(f"90% sets from 30 examples, correlation {correlation}: {covered:.1%} covered")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
