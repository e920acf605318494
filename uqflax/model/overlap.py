"""Rows that are given as new, but that the fit has used."""

from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from uqflax.data.dataset import Dataset


class Overlap(NamedTuple):
    repeats: int
    rows: int
    by_chance: float  # the share of the training rows that repeat each other

    @classmethod
    def of(cls, data: Dataset, trained: np.ndarray, *others: np.ndarray) -> Self:
        """From the hashes of the training rows, and of any others that count as used."""
        repeats = np.isin(data.row_hashes[data.usable], np.concatenate([trained, *others])).sum()
        return cls(int(repeats), len(data.usable), pd.Series(trained).duplicated(keep=False).mean())

    @property
    def is_most(self) -> bool:
        """With few distinct values, new rows repeat old ones as often as those do each other."""
        return bool(self.repeats / self.rows - self.by_chance > 0.5)

    def notes(self, did: str) -> list[str]:
        seen = f"{self.repeats:,} of the {self.rows:,} rows also {did} this model"
        return [f"{seen}, which flatters it."] if self.repeats else []
