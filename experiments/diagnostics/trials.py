"""Seeded runs of a check, for each case and each sample size."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal

from experiments.study import Study

Rng = np.random.Generator
Trial = Callable[[Rng, int], dict[str, Any]]  # one run at a sample size -> what the check said
QUICK_RUNS = 5


def run(
    study: Study, name: str, cases: dict[str, Trial], sizes: Sequence[int], runs: int
) -> pd.DataFrame:
    """One row a run, with its `case` and `size`. A quick study takes only the largest size."""
    if study.is_quick:
        sizes, runs = sizes[-1:], QUICK_RUNS

    def compute() -> pd.DataFrame:
        rows = []
        for (case, trial), size in itertools.product(cases.items(), sizes):
            rng = np.random.default_rng(size)
            rows += [{"case": case, "size": size, **trial(rng, size)} for _ in range(runs)]
        return pd.DataFrame(rows)

    return study.step(name, (list(cases), sizes, runs), compute)


def tabulate(runs: pd.DataFrame, cell: Callable[[pd.DataFrame], str], unit: str) -> pd.DataFrame:
    """A row for each case and a column for each size, where `cell` sums up the runs."""
    return pd.DataFrame(
        {"Case": case} | {f"{size:,} {unit}": cell(each) for size, each in of_case.groupby("size")}
        for case, of_case in runs.groupby("case", sort=False)
    )


def percentages(*events: pd.Series) -> str:
    """How often each happened. One that seldom did, or seldom did not, keeps a decimal."""
    shares = [100 * event.mean() for event in events]
    return " / ".join(f"{s:.1f}" if 0 < min(s, 100 - s) < 10 else f"{s:.0f}" for s in shares)


def correlated_normals(rng: Rng, shape: tuple[int, ...], correlation: float) -> np.ndarray:
    """Standard normals, each with this correlation to the one before it on axis 1."""
    values = rng.normal(size=shape)
    values[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], values, axis=1)
