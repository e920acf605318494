"""Scores with errors over rows and seeds, and their paired differences between methods."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from uqflax import scores
from uqflax.model.scoring import SHARES
from uqflax.report.comparison import BEST, TIED, WORSE

FALSE_ALARMS = 0.05  # the chance of calling any of several equal methods worse
Variance = tuple[float, int]  # with its degrees of freedom


class SetTerms(NamedTuple):
    """The terms that one seed's fits give on one set. All methods have them in the same order."""

    terms: scores.Terms  # (predictions, targets) for each score, which is their mean
    point: np.ndarray  # (predictions,) its row, or its group of rows, counted from 0
    # A score of unfamiliar rows rests on the test rows too, so it also has their terms and points.
    familiar: tuple[scores.Terms, np.ndarray] | None = None
    notes: Sequence[str] = ()  # on what may flatter them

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

    def estimate(
        self, name: str, terms: np.ndarray, more: Sequence[Variance] = ()
    ) -> dict[str, float]:
        """The mean. Its error adds the seeds' scatter and any `more` to the points'."""
        variance = sum(part for part, _ in [*self.variances(terms), *more])
        return {name: float(terms.mean()), f"{name}_se": math.sqrt(variance)}

    def margin(self, terms: np.ndarray, methods: int, more: Sequence[Variance] = ()) -> float:
        """How far from 0 chance can put a mean difference between any two of so many methods.

        It is a t interval with Welch's degrees of freedom: two seeds say little of seeds.
        """
        parts, freedoms = np.transpose([*self.variances(terms), *more])
        if not parts.sum() > 0:
            return float(parts.sum())
        freedom = parts.sum() ** 2 / (parts**2 / freedoms).sum()
        risk = FALSE_ALARMS / max(2 * math.comb(methods, 2), 1)  # Any might have come first.
        return float(-special.stdtrit(freedom, risk) * math.sqrt(parts.sum()))

    def variances(self, terms: np.ndarray) -> list[Variance]:
        """Of the mean, over points and over seeds if there are several."""
        seeds = np.bincount(self.seed, terms) / np.bincount(self.seed)
        samples = [self.pointwise(terms), *([seeds] if len(seeds) > 1 else [])]
        return [(pd.Series(each).var(skipna=False) / len(each), len(each) - 1) for each in samples]


def paired_scores(
    by_method: Mapping[str, Sequence[SetTerms]], target: int
) -> Iterator[tuple[str, dict[str, float]]]:
    """Each method's scores on one set from its seeds' terms, and how they differ from the first's.

    Each seed is scored alone: pooled, their errors of calibration would partly cancel. Where the
    first method lacks a score, as a single draw does some, the next that has it stands in.
    """
    best = next(iter(by_method.values()))
    repeats, familiar = Repeats.for_seeds(best[0].point, len(best)), best[0].familiar
    of_tests = familiar and Repeats.for_seeds(familiar[1], len(best))

    def sides(seeds: Sequence[SetTerms], score: str) -> list[np.ndarray]:
        own = [each.terms[score][:, target] for each in seeds]
        tests = [e.familiar[0][score] for e in seeds if e.familiar and score in e.familiar[0]]
        return [np.concatenate(side, dtype=float) for side in (own, tests) if side]

    def first_with(score: str) -> Sequence[SetTerms]:
        having = (each for each in by_method.values() if not np.isnan(each[0].terms[score]).all())
        return next(having, best)

    def of_familiar(tests: Sequence[np.ndarray]) -> list[Variance]:
        # The seeds' scatter is the same on both sides, so it counts once.
        return of_tests.variances(tests[0])[:1] if of_tests and tests else []

    for method, seeds in by_method.items():
        row: dict[str, float] = {}
        for score in seeds[0].terms:
            terms, *tests = own = sides(seeds, score)
            row |= repeats.estimate(score, terms, of_familiar(tests))
            if score in (*SHARES, "fpr95") and row[f"{score}_se"] == 0:  # as in `scores.estimates`
                counted = of_tests if of_tests and tests else repeats
                row[f"{score}_se"] = 1 / (len(np.unique(counted.point)) + 1)
            terms, *tests = map(np.subtract, own, sides(first_with(score), score))
            row |= repeats.estimate(f"{score}_difference", terms, more := of_familiar(tests))
            row[f"{score}_difference_margin"] = repeats.margin(terms, len(by_method), more)
        yield method, row


def standings(log_probs: Mapping[str, np.ndarray], repeats: Repeats) -> dict[str, dict[str, Any]]:
    """Each method's gap in NLL from the first, the best, and whether it is more than noise."""
    best = next(iter(log_probs.values()))

    def standing(own: np.ndarray) -> str:
        is_worse = np.mean(best - own) > repeats.margin(best - own, len(log_probs))
        return BEST if own is best else WORSE if is_worse else TIED

    return {
        method: repeats.estimate("gap", best - own) | {"standing": standing(own)}
        for method, own in log_probs.items()
    }
