"""Scores and standard errors for rows that several fits have predicted."""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from uqflax import scores
from uqflax.diagnostics.evidence import ClassEvidence, Evidence

COVERAGE = 0.9


class Repeats(NamedTuple):
    """Where each prediction comes from. Only points are independent data."""

    point: np.ndarray  # (predictions,) its row, or its group of rows, counted from 0
    seed: np.ndarray  # (predictions,) counted from 0

    def pointwise(self, terms: np.ndarray) -> np.ndarray:
        return scores.by_unit(terms, self.point)

    def terms_of(self, evidence: Evidence, target: int) -> scores.Terms:
        """Each seed is scored alone: pooled, their errors of calibration would partly cancel."""
        rows = [np.flatnonzero(self.seed == seed) for seed in np.unique(self.seed)]
        each = [terms_of(evidence.at(own), target) for own in rows]
        order = np.argsort(np.concatenate(rows))
        return {name: np.concatenate([terms[name] for terms in each])[order] for name in each[0]}

    def estimate(self, name: str, terms: np.ndarray) -> dict[str, float]:
        """The mean, with an error that adds the scatter of the seeds to that of the points."""
        variance = sum(part for part, _ in self._variances(terms))
        return {name: float(terms.mean()), f"{name}_se": math.sqrt(variance)}

    def is_above_zero(self, terms: np.ndarray, risk: float) -> bool:
        """A one-sided t test, with Welch's degrees of freedom: two seeds say little of seeds."""
        parts, freedoms = np.transpose(self._variances(terms))
        if not parts.sum() > 0:
            return False
        freedom = parts.sum() ** 2 / (parts**2 / freedoms).sum()
        return special.stdtr(freedom, -terms.mean() / math.sqrt(parts.sum())) < risk

    def _variances(self, terms: np.ndarray) -> list[tuple[float, int]]:
        """Of the mean, over points and over seeds if there are several; with degrees of freedom."""
        seeds = np.bincount(self.seed, terms) / np.bincount(self.seed)
        samples = [self.pointwise(terms), *([seeds] if len(seeds) > 1 else [])]
        return [(pd.Series(each).var(skipna=False) / len(each), len(each) - 1) for each in samples]


def terms_of(e: Any, target: int) -> scores.Terms:
    """Of some evidence. Coverage and its extent are NaN if too few rows calibrated for them."""
    unknown = np.full(len(e), np.nan)
    if isinstance(e, ClassEvidence):
        terms = scores.class_terms(e.y, e.probs, e.joint_log_prob)
        terms |= {"coverage": unknown, "size": unknown}
        if COVERAGE in e.sets:
            terms |= scores.set_terms(e.sets[COVERAGE], e.y)
    else:
        squared = (e.y - e.mean)[:, target] ** 2
        rmse = np.sqrt(squared.mean())
        terms = {
            "nll": -e.log_prob[:, target],
            "rmse": (rmse + squared / rmse) / 2,  # to first order in each row
            "crps": e.crps[:, target],
            "calibration_error": scores.coverage_gaps(e.pit[:, target]),
            "coverage": unknown,
            "width": unknown,
        }
        if COVERAGE in e.lower:
            columns = (array[:, target] for array in (e.lower[COVERAGE], e.upper[COVERAGE], e.y))
            terms |= scores.interval_terms(*columns)
    return {name: values.astype(float) for name, values in terms.items()}
