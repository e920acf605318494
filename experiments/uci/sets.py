"""The nine tables, their standard splits, and the figures that others have reached on them."""

import hashlib
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

SMALL = ("boston", "concrete", "energy", "wine-red", "yacht")
LARGE = ("kin8nm", "naval", "power", "protein")

# Mean test NLL. The first two have one hidden layer of 50 units, or 100 for protein.
OTHERS = pd.DataFrame(
    {
        "Deep Ensembles (2017)": [2.41, 3.06, 1.38, 0.94, 1.18, -1.20, -5.63, 2.79, 2.83],
        "MC dropout (2018)": [2.40, 2.93, 1.21, 0.93, 1.25, -1.14, -4.45, 2.80, 2.87],
        "plain JAX MCMC": [2.21, 2.44, 0.27, 0.84, -1.00, -1.45, -8.21, 2.57, 2.19],
    },
    index=SMALL + LARGE,
)


class Table(NamedTuple):
    x: np.ndarray  # (rows, features)
    y: np.ndarray  # (rows,)
    test: np.ndarray  # (splits, test rows) indices; all other rows train

    @classmethod
    def read(cls, directory: Path, name: str) -> Self:
        files = sorted(directory.glob(f"{name}.csv*"))
        if not files:
            raise SystemExit(f"No {name}.csv in {directory}. See experiments/uci/README.md.")
        values = pd.read_csv(files[0]).to_numpy(float)
        return cls(values[:, :-1], values[:, -1], np.load(directory / f"{name}.splits.npz")["test"])

    def train(self, split: int) -> np.ndarray:
        return np.setdiff1d(np.arange(len(self.y)), self.test[split])

    def for_tuning(self, splits: int) -> Self:
        """Without the test rows of the first `splits`. Its one split holds out a fifth."""
        kept = np.setdiff1d(np.arange(len(self.y)), self.test[:splits])
        fifth = np.random.default_rng(0).permutation(len(kept))[: len(kept) // 5]
        return type(self)(self.x[kept], self.y[kept], fifth[None])

    def repeats(self, split: int) -> np.ndarray:
        """(test rows,) whether a training row has the same inputs."""
        _, kinds = np.unique(self.x, axis=0, return_inverse=True)
        return np.isin(kinds[self.test[split]], kinds[self.train(split)])

    def __repr__(self) -> str:
        """It names the contents, since finished steps are kept by their settings' `repr`."""
        return hashlib.sha256(b"".join(array.tobytes() for array in self)).hexdigest()

    @property
    def resolution(self) -> float:
        """Half the usual spacing of the target's values: how far rounding can have moved one."""
        return float(np.median(np.diff(np.unique(self.y)))) / 2
