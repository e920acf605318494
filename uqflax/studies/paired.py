"""Scores with errors over rows and seeds, and their paired differences between methods."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from uqflax import scores
from uqflax.report.comparison import BEST, TIED, WORSE

FALSE_ALARMS = 0.05  # the chance of calling any of several equal methods worse


class SetTerms(NamedTuple):
    """The terms that one seed's fits give on one set. All methods have them in the same order."""

    terms: scores.Terms  # (predictions, targets) for each score, which is their mean
    point: np.ndarray  # (predictions,) its row, or its group of rows, counted from 0
    # A score of unfamiliar rows rests on the test rows too, so it also has their terms and points.
    familiar: tuple[scores.Terms, np.ndarray] | None = None

    def means(self, target: int) -> dict[str, float]:
        return {name: float(terms[:, target].mean()) for name, terms in self.terms.items()}


class Repeats(NamedTuple):
    """Where each prediction comes from. Only points are independent data."""

    point: np.ndarray  # (predictions,) its row, or its group of rows, counted from 0
    seed: np.ndarray  # (predictions,) counted from 0

    @classmethod
    def for_seeds(cls, point: np.ndarray, seeds: int) -> "Repeats":
        """The same predictions, made by each seed in turn."""
        return cls(np.tile(point, seeds), np.repeat(np.arange(seeds), len(point)))

    def pointwise(self, terms: np.ndarray) -> np.ndarray:
        return scores.by_unit(terms, self.point)

    def estimate(self, name: str, terms: np.ndarray, variance: float = 0) -> dict[str, float]:
        """The mean. Its error adds the seeds' scatter and any other `variance` to the points'."""
        variance += sum(part for part, _ in self.variances(terms))
        return {name: float(terms.mean()), f"{name}_se": math.sqrt(variance)}

    def is_above_zero(self, terms: np.ndarray, risk: float) -> bool:
        """A one-sided t test, with Welch's degrees of freedom: two seeds say little of seeds."""
        parts, freedoms = np.transpose(self.variances(terms))
        if not parts.sum() > 0:
            return False
        freedom = parts.sum() ** 2 / (parts**2 / freedoms).sum()
        return special.stdtr(freedom, -terms.mean() / math.sqrt(parts.sum())) < risk

    def variances(self, terms: np.ndarray) -> list[tuple[float, int]]:
        """Of the mean, over points and over seeds if there are several; with degrees of freedom."""
        seeds = np.bincount(self.seed, terms) / np.bincount(self.seed)
        samples = [self.pointwise(terms), *([seeds] if len(seeds) > 1 else [])]
        return [(pd.Series(each).var(skipna=False) / len(each), len(each) - 1) for each in samples]


def paired_scores(
    by_method: Mapping[str, Sequence[SetTerms]], target: int
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each method's scores on one set from its seeds' terms, and how they differ from the first's.

    Each seed is scored alone: pooled, their errors of calibration would partly cancel.
    """
    best = next(iter(by_method.values()))
    repeats, familiar = Repeats.for_seeds(best[0].point, len(best)), best[0].familiar
    of_tests = familiar and Repeats.for_seeds(familiar[1], len(best))

    def sides(seeds: Sequence[SetTerms], score: str) -> list[np.ndarray]:
        own = [each.terms[score][:, target] for each in seeds]
        tests = [e.familiar[0][score] for e in seeds if e.familiar and score in e.familiar[0]]
        return [np.concatenate(side, dtype=float) for side in (own, tests) if side]

    def estimate(name: str, own: np.ndarray, tests: np.ndarray | None = None) -> dict[str, float]:
        # The seeds' scatter is the same on both sides, so it counts once.
        variance = of_tests.variances(tests)[0][0] if of_tests and tests is not None else 0
        return repeats.estimate(name, own, variance)

    for method, seeds in by_method.items():
        row: dict[str, float] = {}
        for score in seeds[0].terms:
            row |= estimate(score, *(own := sides(seeds, score)))
            row |= estimate(f"{score}_difference", *map(np.subtract, own, sides(best, score)))
        yield method, row


def standings(log_probs: Mapping[str, np.ndarray], repeats: Repeats) -> dict[str, dict[str, Any]]:
    """Each method's gap in NLL from the first, the best, and whether it is more than noise."""
    best = next(iter(log_probs.values()))
    # Any method might have come first, so the risk is shared among all pairs.
    risk = FALSE_ALARMS / max(2 * math.comb(len(log_probs), 2), 1)

    def standing(own: np.ndarray) -> str:
        return BEST if own is best else WORSE if repeats.is_above_zero(best - own, risk) else TIED

    return {
        method: repeats.estimate("gap", best - own) | {"standing": standing(own)}
        for method, own in log_probs.items()
    }
