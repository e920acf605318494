"""The tables, their splits, and the loss of each test row."""

from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

# The stack's candidates were chosen on these, so the other tables are reported apart.
TUNING = (
    *("band_gap", "california", "doctor_visits", "gas_turbine_co", "pendulum", "puma32h"),
    *("solubility", "tecator_fat", "german_credit", "phoneme", "steel_faults"),
)
LEVELS = (np.arange(50) + 0.5) / 50  # of the quantiles that each contender gives
MOST_TEST_ROWS = 2000
LEAST_PROBABILITY = 1e-6


class Problem(NamedTuple):
    """All that a contender sees of one split."""

    x: pd.DataFrame  # of numbers and categoricals
    y: np.ndarray  # (rows,) numbers, or class indices
    new: pd.DataFrame  # the test rows' inputs
    classes: int  # 0 for numbers


class Table(NamedTuple):
    x: pd.DataFrame
    y: np.ndarray
    classes: int

    @classmethod
    def read(cls, directory: Path, name: str) -> Self:
        cells = pd.read_csv(directory / f"{name}.csv", keep_default_na=False)
        x, y = cells.iloc[:, :-1], cells.iloc[:, -1]
        if tasks_in(directory)[name] == "regression":
            return cls(x, y.to_numpy(float), 0)
        classes, indices = np.unique(y, return_inverse=True)
        return cls(x, indices, len(classes))

    def split(self, seed: int, most_rows: int) -> tuple[Problem, pd.Series]:
        """A quarter of the rows test. The second result is their targets, indexed by row."""
        order = np.random.default_rng(seed).permutation(len(self.y))
        test, train = np.split(order, [min(len(order) // 4, MOST_TEST_ROWS)])
        train = train[:most_rows]
        x, new = (self.x.iloc[rows].reset_index(drop=True) for rows in (train, test))
        for name in x.select_dtypes(exclude="number"):
            # Some contenders refuse a label that they have not seen, so all get the commonest.
            new[name] = new[name].where(new[name].isin(x[name]), x[name].mode()[0])
            labels = pd.CategoricalDtype(sorted(x[name].unique()))
            x[name], new[name] = x[name].astype(labels), new[name].astype(labels)
        return Problem(x, self.y[train], new, self.classes), pd.Series(self.y[test], test)


def tasks_in(directory: Path) -> dict[str, str]:
    """By table, "regression" or "classification"."""
    return pd.read_csv(directory / "INDEX.tsv", sep="\t", index_col="name")["task"].to_dict()


def losses(prediction: np.ndarray, y: np.ndarray, classes: int) -> np.ndarray:
    """(rows,) the log loss of (rows, classes) probabilities, or the CRPS of (rows, 50) quantiles.

    The CRPS is twice the mean pinball loss, which treats counts, piles and densities alike.
    """
    if classes:
        return -np.log(np.maximum(prediction[np.arange(len(y)), y], LEAST_PROBABILITY))
    error = y[:, None] - np.sort(prediction, axis=1)
    return 2 * (error * (LEVELS - (error < 0))).mean(axis=1)
